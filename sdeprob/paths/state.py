"""All that a path is. In a batch every array has the paths on its last axis, so `take` copies or resamples them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sdeprob.arrays import Array
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

GOING = -1  # the `ending` of a path that has not ended


class Origin(NamedTuple):
    """What is fixed when a path starts."""

    number: Array  # which keys its Brownian increments
    start: Array  # flat
    params: dict[str, Array]  # its draws of the uncertain ones
    words: tuple[Array, Array]  # the key of its random payments, jumps and updates
    survival: Array  # a uniform: it is absorbed when its chance of having survived falls below this
    crossing: tuple[Array, Array]  # two uniforms that place the crossing within its step
    first_jump: Array  # a uniform that sets the wait for it
    spare: Array  # a uniform that the path itself does not use
    block_sums: Array | None  # that the Sobol bridge passes through


class PathState(NamedTuple):
    """A path. One that ends within a step stays at that step's start, until it is saved."""

    elapsed: Array  # since `t0`
    x: Array
    accrued: Array
    discount: Array
    tracked: Array | None
    reward: Array  # the rate at `x`
    log_weight: Array
    ending: Array  # an index into the problem's absorbers, or `GOING`
    memory: tuple[Any, ...]  # of each event
    interruptions: Array  # of its steps so far, which keys the next one's randomness
    # The loop keeps these three to itself.
    pair: Array = None  # of steps, that it takes next
    remainder: Array = None  # what the Sobol bridge's current sum still lacks
    origin: Any = None

    @property
    def is_going(self) -> Array:
        return self.ending < 0

    def point(self, problem: FullProblem) -> Point:
        return Point(problem.t0 + self.elapsed, self.x, self.accrued, self.discount, self.tracked)

    def moved_to(self, point: Point) -> "PathState":
        return self._replace(x=point.x, accrued=point.accrued, discount=point.discount, tracked=point.tracked)

    def take(self, indices: Array) -> "PathState":
        """These paths of a batch. Copies go on alike, unless each is given a new `origin`."""
        return jax.tree.map(lambda array: array[..., indices], self)


def terminal_payment(problem: FullProblem, state: PathState) -> Array:
    """What the horizon pays a path that is saved there, discounted."""
    if problem.terminal is None:
        return jnp.zeros(())
    payment = problem.terminal.draw(problem.floored(state.point(problem)), jnp.stack(state.origin.words))
    return jnp.where(state.is_going, state.discount * payment, 0)


def choose(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda one, other: one if one is other else jnp.where(condition, one, other), chosen, otherwise)
