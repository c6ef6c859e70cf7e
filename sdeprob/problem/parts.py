"""The parts of a `FullProblem`: its noise, boundaries, jumps, dates and running extremes, all of them traced."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, KeyData
from sdeprob._runtime.pytrees import pytree, static
from sdeprob.problem.dates import Schedule
from sdeprob.problem.tracing import Point, Traced

_MOST_UNROLLED = 8  # up to this many columns, XLA fuses sums of products better than a matrix product
_MOST_MARGIN = 0.25  # the largest share of a step that the margin at each of its ends may take


@pytree
class Noise:
    """The noise term `σ dW`, for `count` independent Brownian motions.

    An `amplitude` of shape `(d,)` means `σ = diag(amplitude) @ mixing`, and one of shape `(d, m)` means
    `σ = amplitude @ mixing`. No `mixing` means the identity.

    Attributes:
        amplitude: The diffusion as the user declared it, for the flat state.
        correlated: The mixing matrix. It is a traced function if it depends on uncertain parameters.
    """

    amplitude: Traced
    correlated: Array | Traced | None

    @property
    def mixing(self) -> Float[Array, "m motion"] | None:
        """The matrix that makes correlated Brownian motions from independent ones."""
        if isinstance(self.correlated, Traced):
            return self.correlated.of_no_point()
        return self.correlated

    @property
    def count(self) -> int:
        """The number of independent Brownian motions."""
        return self.amplitude.shape[-1] if self.correlated is None else self.correlated.shape[1]

    @property
    def is_diagonal(self) -> bool:
        """Whether the amplitude is a vector. With a mixing matrix, `σ` itself need not be diagonal."""
        return len(self.amplitude.shape) == 1

    @property
    def is_componentwise(self) -> bool:
        """Whether each component has one Brownian motion, scaled by a function of that component alone.

        The motions may be correlated. The Itô correction and a scheme's step then have cheaper forms, which treat all
        components at once.
        """
        return self.is_diagonal and (self.amplitude.shape == (1,) or self.amplitude.is_elementwise)

    def mix(self, increment: Float[Array, " motion"]) -> Float[Array, " m"]:
        """Returns the increments of the correlated Brownian motions, given those of the independent ones."""
        return increment if self.mixing is None else _product(self.mixing, increment)

    def apply(self, amplitude: Array, increment: Float[Array, " motion"]) -> Float[Array, " d"]:
        """Returns `σ @ increment`, given the amplitude at some point."""
        mixed = self.mix(increment)
        return amplitude * mixed if self.is_diagonal else _product(amplitude, mixed)

    def loading(self, amplitude: Array, direction: Float[Array, " d"]) -> Float[Array, " motion"]:
        """Returns `σᵀ @ direction`, which says how far each Brownian motion moves the state along the direction."""
        unmixed = amplitude * direction if self.is_diagonal else _product(amplitude.T, direction)
        return unmixed if self.mixing is None else _product(self.mixing.T, unmixed)

    def matrix(self, point: Point) -> Float[Array, "d motion"]:
        """Returns `σ` in full."""
        amplitude = self.amplitude(point)
        return jax.vmap(lambda unit: self.apply(amplitude, unit), out_axes=1)(jnp.eye(self.count))

    def ito_correction(self, point: Point) -> Float[Array, " d"]:
        """Returns the Itô drift less the Stratonovich drift, `½ Σⱼ (∂σⱼ/∂x) σⱼ`, where `σⱼ` is column `j` of `σ`."""
        amplitude = self.amplitude(point)

        def amplitude_slope(direction: Float[Array, " d"]) -> jax.Array:
            _, slope = jax.jvp(lambda x: self.amplitude(point._replace(x=x)), (point.x,), (direction,))
            # A square root has an infinite slope where it vanishes, and there the noise does not move.
            return jnp.where(jnp.isfinite(slope), slope, 0)

        def term_of_motion(unit: Float[Array, " motion"]) -> Float[Array, " d"]:
            column = self.apply(amplitude, unit)
            return self.apply(amplitude_slope(column), unit)

        if self.is_componentwise:  # the sum is then `σᵢ ∂σᵢ/∂xᵢ` for each component, which takes one derivative
            return amplitude_slope(amplitude) / 2
        return jax.vmap(term_of_motion)(jnp.eye(self.count)).sum(0) / 2


@pytree
class Level:
    """A bound on one component of the state.

    Attributes:
        position: The value of the bound, which may depend on the time.
        component: The index of the component in the flat state.
        sign: 1 for an upper bound, and -1 for a lower one.
    """

    position: Traced
    component: int = static()
    sign: int = static()

    def __call__(self, point: Point) -> Float[Array, ""]:
        """Returns how far the point is beyond the bound, which is negative within it."""
        return self.sign * (point.x[self.component] - self.position(point))

    def normal(self, dimension: int) -> Float[np.ndarray, " d"]:
        """Returns the unit vector that points out through the bound."""
        return self.sign * _unit_vector(dimension, self.component)

    def onto(self, point: Point, where: ArrayLike = True) -> Point:
        """Returns the point moved exactly onto the bound, or as it is if `where` is false."""
        is_moved = (np.arange(point.x.size) == self.component) & where
        return point._replace(x=jnp.where(is_moved, self.position(point), point.x))


@pytree
class Payment:
    """A quantity that may be random: what an ending, a jump or a date pays, a jump's size, or the state after a date.

    Attributes:
        draw: Gives one draw, from a point, a key's data, and any jump's size or date's index.
        weighed: For a random scalar, gives the sample that `finishing.weighed_draw` describes, from the same arguments.
    """

    draw: Traced
    weighed: Traced | None = None

    @property
    def is_random(self) -> bool:
        """Whether it draws a random number, so that two draws at one point may differ."""
        return self.draw.reads("key")

    @property
    def has_quantiles(self) -> bool:
        """Whether `weighed` gives quantiles, and not draws with their densities."""
        return self.weighed is not None and self.weighed.shape == (1,)


@pytree
class Absorber:
    """An `Absorb`, or a `Stop` under its rule.

    Attributes:
        excess: The path ends when this function of the point turns positive.
        payment: What that ending pays.
        schedule: The dates on which it is watched. With `None` it is watched all the time.
        name: The label of the ending.
        acts_at_start: Whether its listed dates stand for all times, and so include the one at which a path starts.
    """

    excess: Level | Traced
    payment: Payment
    schedule: Schedule | None
    name: str = static()
    acts_at_start: bool = static(default=False)

    def is_due_at_start(self, t: ArrayLike) -> ArrayLike:
        """Returns whether it is watched as a path starts at `t`, although a date at a start has otherwise passed.

        Its first date is the start for which it was made, and stands for any start before the second.
        """
        if not self.acts_at_start:
            return False
        assert self.schedule is not None and self.schedule.times is not None
        return t < self.schedule.times[1]

    def normal(self, point: Point) -> Float[Array, " d"]:
        """Returns the gradient of the excess, which points into the absorbing region and need not have length 1."""
        if isinstance(self.excess, Level):
            return self.excess.normal(point.x.size)
        return _gradient(self.excess, point)


@pytree
class Reflector:
    """A `Reflect`, which keeps the path within `level`, and pays `reward` for each unit that it pushes."""

    level: Level
    reward: Traced


@pytree
class Jump:
    """One kind of jump, which comes at Poisson times.

    Attributes:
        rate: The mean number of jumps in a unit of time.
        size: What a jump adds to `component`, or to the whole flat state if that is `None`.
        reward: What a jump pays. It takes the size as its last argument.
    """

    rate: Traced
    size: Payment
    reward: Payment
    component: int | None = static()

    def displacement(self, size: Array, dimension: int) -> Float[Array, " d"]:
        """Returns the change of the flat state that a jump of this size makes."""
        if self.component is None:
            return size
        return size * _unit_vector(dimension, self.component)

    def outcome(
        self, point: Point, size_key: KeyData, reward_key: KeyData
    ) -> tuple[Float[Array, " d"], Float[Array, ""]]:
        """Returns one draw of the displacement and of the reward, for a jump from this point."""
        size = self.size.draw(point, size_key)
        return self.displacement(size, point.x.size), self.reward.draw(point, reward_key, size)


@pytree
class Dated:
    """An `At`. On each date of the schedule, `reward` is paid and then `update` is applied.

    Both take the date's index as their last argument. The update gives the flat state, and then the running extremes.
    """

    schedule: Schedule
    reward: Payment
    update: Payment | None


@pytree
class Track:
    """A running extreme.

    Attributes:
        of: The function of the point whose extreme is kept.
        component: The index of the component, if `of` is simply one of them.
        sign: 1 for a maximum, and -1 for a minimum.
    """

    of: Traced
    component: int | None = static()
    sign: int = static()

    def normal(self, point: Point) -> Float[Array, " d"]:
        """Returns the gradient of `sign * of`, which is the direction in which the value grows more extreme."""
        if self.component is not None:
            return self.sign * _unit_vector(point.x.size, self.component)
        return self.sign * _gradient(self.of, point)


class OneSidedLimit(NamedTuple):
    """The interval of time within which coefficients are read during one step.

    It is a little shorter than the step. So where a coefficient jumps at an end of the step, the step sees the limit
    from its own side.

    Attributes:
        margin: The time by which the interval keeps away from each end of a step.
        velocity: The rate of each component that is a clock, and so moves with the time, or `None` if there is none.
        low: The start of the interval, which `of_step` sets.
        high: Its end.
    """

    margin: ArrayLike
    velocity: Float[Array, " d"] | None
    low: ArrayLike = -np.inf
    high: ArrayLike = np.inf

    def of_step(self, t: ArrayLike, length: ArrayLike) -> "OneSidedLimit":
        """Returns the interval for the step of this length from `t`.

        In the shortest steps the margin is a share of the length, so that a pole shows as an error of the step.
        """
        margin = jnp.minimum(self.margin, length * _MOST_MARGIN)
        return self._replace(low=t + margin, high=t + length - margin)


def _unit_vector(dimension: int, component: int) -> Float[np.ndarray, " d"]:
    return np.eye(1, dimension, component)[0]


def _gradient(function: Traced, point: Point) -> Float[jax.Array, " d"]:
    """Returns the gradient with respect to the state, with 0 where it is not finite, as for a norm at its centre."""
    gradient = jax.grad(lambda x: function(point._replace(x=x)))(point.x)
    return jnp.where(jnp.isfinite(gradient), gradient, 0)


def _product(matrix: Float[Array, "row column"], vector: Float[Array, " column"]) -> Float[Array, " row"]:
    """Returns `matrix @ vector`, written out as a sum of the columns if there are few."""
    columns = matrix.shape[1]
    if columns > _MOST_UNROLLED:
        return matrix @ vector
    total: Any = 0
    for column in range(columns):
        total = total + matrix[:, column] * vector[column]
    return total
