"""The state of one path, and the random numbers that it draws when it starts.

In a batch every array has the paths on its last axis, so `PathState.take` copies or resamples whole paths.
"""

from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Int32, UInt32

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point, Traced
from sdeprob.simulation.samplers import drawn_by_inversion
from sdeprob.simulation.threefry import Key
from sdeprob.simulation.tilting import Tilt

Scalar: TypeAlias = Float[Array, ""]
Tree = TypeVar("Tree")

ALIVE = -1  # the `ending` of a path that has not ended
STOPPED = 2**30  # the `ending` of a path that a custom event has ended, which is above the index of any absorber


class Origin(NamedTuple):
    """All that is fixed when a path starts.

    Attributes:
        number: The number that, with the seed, determines the path's Brownian increments.
        start: The flat state at `t0`.
        params: The path's draws of the uncertain parameters.
        key_data: The key from which its random payments, jumps and updates are drawn.
        survival: A uniform number. The path is absorbed when its probability of having survived falls below this.
        crossing: Two uniform numbers, which place the time of absorption within its step.
        first_jumps: For each kind of jump, the integral of its rate up to the first jump, which is exponential.
        spare: A uniform number for the caller, which the engine itself does not read.
        block_sums: The standardised Brownian increments over the blocks of a `SobolBridge`, if there is one.
        early_jumps: Bits from the path's Sobol point: for the first jump's size, the wait after it, the second jump's
            size, and so on.
        ending_bits: Bits from the path's Sobol point for what its ending pays, if that is random.
        tilt: The change of measure that the path follows, under importance sampling.
    """

    number: UInt32[ArrayLike, ""]
    start: Float[Array, " d"]
    params: dict[str, Array]
    key_data: Key
    survival: Float[ArrayLike, ""]
    crossing: tuple[Float[ArrayLike, ""], Float[ArrayLike, ""]]
    first_jumps: tuple[Scalar, ...]
    spare: Float[ArrayLike, ""]
    block_sums: Float[Array, "block motion"] | None
    early_jumps: UInt32[Array, " word"] | None = None
    ending_bits: UInt32[Array, ""] | None = None
    tilt: Tilt | None = None

    def final_payment(self, draw: Traced, point: Point) -> jax.Array:
        """Returns the path's draw of what an ending or the horizon pays at this point."""
        key_data = jnp.stack(self.key_data)
        if self.ending_bits is None or not draw.reads("key"):
            return draw(point, key_data)
        return drawn_by_inversion(draw, self.ending_bits, point, key_data)

    @classmethod
    def at(cls, start: Float[Array, " d"], key_data: Array | tuple[int, int] = (0, 0)) -> "Origin":
        """Returns an origin with nothing drawn, for a path that takes no step and only shows what its start does."""
        high, low = jnp.asarray(key_data, np.uint32)
        return cls(
            number=0,
            start=start,
            params={},
            key_data=(high, low),
            survival=0.5,
            crossing=(0.5, 0.5),
            first_jumps=(),
            spare=0.5,
            block_sums=None,
        )


class PathState(NamedTuple):
    """One path at one time. A path that ends within a step stays at that step's start, until it is saved.

    Attributes:
        elapsed: The time since `t0`.
        x: The flat state, in the order of `x0`.
        accrued: The discounted return so far.
        discount: The factor by which a payment now counts in the return.
        tracked: The running extremes.
        reward: The reward per unit time at `x`, which the next step reuses.
        log_weight: The logarithm of the likelihood ratio, under a tilt.
        ending: An index into the problem's absorbers, or `ALIVE`, or `STOPPED`.
        memory: What each event remembers, in the order of the events.
        interruptions: How often an event has cut a step short. It is the counter of the next one's random numbers.
        remainder: What the normals in the current block of the Sobol bridge must still add up to.
        origin: The path's `Origin`. It is `None` within the loop, which need not carry what never changes.
    """

    elapsed: Scalar
    x: Float[Array, " d"]
    accrued: Scalar
    discount: Scalar
    tracked: Float[Array, " track"] | None
    reward: Scalar
    log_weight: Scalar
    ending: Int32[Array, ""]
    memory: tuple[Any, ...]
    interruptions: UInt32[Array, ""]
    remainder: Float[Array, " motion"] | None = None
    origin: Any = None

    @property
    def is_alive(self) -> Bool[Array, ""]:
        return self.ending < 0

    def point(self, problem: FullProblem) -> Point:
        """Returns the part of the state that the problem's coefficients can read."""
        return Point(problem.t0 + self.elapsed, self.x, self.accrued, self.discount, self.tracked)

    def moved_to(self, point: Point) -> "PathState":
        """Returns the path with all that the point holds, except for its time."""
        accrued = jnp.asarray(point.accrued)
        discount = jnp.asarray(point.discount)
        return self._replace(x=point.x, accrued=accrued, discount=discount, tracked=point.tracked)

    def paid(self, amount: Float[ArrayLike, ""]) -> "PathState":
        """Returns the path with this amount paid now, and so added to its return at the current discount."""
        return self._replace(accrued=self.accrued + self.discount * amount)

    def stopped(self, where: Bool[Array, ""] | bool = True) -> "PathState":
        """Returns the path ended here, with no terminal reward. The event that calls this must set `can_end`."""
        return self._replace(ending=jnp.where(where & self.is_alive, jnp.int32(STOPPED), self.ending))

    def take(self, indices: Int[Array, " path"]) -> "PathState":
        """Returns these paths of a batch. Copies of one path go on alike, unless each is given a new `origin`."""
        return jax.tree.map(lambda array: array[..., indices], self)


def terminal_payment(problem: FullProblem, state: PathState) -> Float[jax.Array, ""]:
    """Returns the discounted terminal reward of a path at the horizon, which is 0 if the path has ended before.

    The engine never adds it to `accrued`, since a saved path may go on. An observer adds it at the horizon.
    """
    if problem.terminal is None:
        return jnp.zeros(())
    point = problem.floored(state.point(problem))
    payment = state.origin.final_payment(problem.terminal.draw, point)
    return jnp.where(state.is_alive, state.discount * payment, 0)


def choose(condition: ArrayLike, chosen: Tree, otherwise: Tree) -> Tree:
    """Applies `jnp.where` to two pytrees of one structure. A leaf that they share adds no operation."""

    def choose_leaf(if_true: ArrayLike, if_false: ArrayLike) -> ArrayLike:
        return if_true if if_true is if_false else jnp.where(condition, if_true, if_false)

    return jax.tree.map(choose_leaf, chosen, otherwise)
