"""All that a path is. In a batch every array has the paths on its last axis, so `take` copies or resamples them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int32, UInt32

from sdeprob._runtime.arrays import Array
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

Scalar = Float[Array, ""]
ALIVE = -1  # the `ending` of a path that has not ended
STOPPED = 2**30  # that of one which a custom event ended


class Origin(NamedTuple):
    """What is fixed when a path starts."""

    number: UInt32[Array, ""]  # which keys its Brownian increments
    start: Float[Array, " d"]
    params: dict[str, Array]  # its draws of the uncertain ones
    key_data: tuple[UInt32[Array, ""], UInt32[Array, ""]]  # the key of its random payments, jumps and updates
    survival: Scalar  # a uniform: it is absorbed when its chance of having survived falls below this
    crossing: tuple[Scalar, Scalar]  # two uniforms that place the crossing within its step
    first_jumps: tuple[Scalar, ...]  # for each kind: the integral of its rate up to the first one
    spare: Scalar  # a uniform that the path itself does not use
    block_sums: Float[Array, "block motion"] | None  # that the Sobol bridge passes through
    early_jumps: UInt32[Array, " word"] | None = None  # from a Sobol point: for a size, the next gap, a size and so on
    tilt: Any = None  # for importance sampling: a `Tilt`

    @classmethod
    def at(cls, start: Array, key_data: Array = (0, 0)) -> "Origin":
        """Of a path that takes no step, to see what its start alone does."""
        return cls(0, start, {}, tuple(jnp.asarray(key_data, np.uint32)), 0.5, (0.5, 0.5), (), 0.5, None)


class PathState(NamedTuple):
    """A path. One that ends within a step stays at that step's start, until it is saved."""

    elapsed: Scalar  # since `t0`
    x: Float[Array, " d"]  # the flat state, in the order of `x0`
    accrued: Scalar  # the discounted return so far
    discount: Scalar  # the factor by which a payment now counts in the return
    tracked: Float[Array, " track"] | None
    reward: Scalar  # per unit time, at `x`
    log_weight: Scalar  # of the likelihood ratio, under a tilt
    ending: Int32[Array, ""]  # an index into the problem's absorbers, `ALIVE` or `STOPPED`
    memory: tuple[Any, ...]  # of each event
    interruptions: UInt32[Array, ""]  # of its steps so far, which keys the next one's randomness
    remainder: Float[Array, " motion"] | None = None  # what the Sobol bridge's current sum still lacks
    origin: Any = None  # which the loop leaves out, since it never changes

    @property
    def is_alive(self) -> Array:
        return self.ending < 0

    def point(self, problem: FullProblem) -> Point:
        return Point(problem.t0 + self.elapsed, self.x, self.accrued, self.discount, self.tracked)

    def moved_to(self, point: Point) -> "PathState":
        return self._replace(x=point.x, accrued=point.accrued, discount=point.discount, tracked=point.tracked)

    def paid(self, amount: Scalar) -> "PathState":
        """With this amount paid now."""
        return self._replace(accrued=self.accrued + self.discount * amount)

    def stopped(self, where: Array = True) -> "PathState":
        """Ended here, with no terminal reward. The event that calls this must set `can_end`."""
        return self._replace(ending=jnp.where(where & self.is_alive, jnp.int32(STOPPED), self.ending))

    def take(self, indices: Array) -> "PathState":
        """These paths of a batch. Copies go on alike, unless each is given a new `origin`."""
        return jax.tree.map(lambda array: array[..., indices], self)


def terminal_payment(problem: FullProblem, state: PathState) -> Array:
    """What the horizon pays a path that is still alive there, discounted."""
    if problem.terminal is None:
        return jnp.zeros(())
    payment = problem.terminal.draw(problem.floored(state.point(problem)), jnp.stack(state.origin.key_data))
    return jnp.where(state.is_alive, state.discount * payment, 0)


def choose(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda one, other: one if one is other else jnp.where(condition, one, other), chosen, otherwise)
