"""The parts of a `FullProblem`: its noise, boundaries, jumps, dates and running extremes, traced."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.pytrees import pytree, static
from sdeprob.problem.dates import Schedule
from sdeprob.problem.tracing import Point, Traced

_UNROLLED = 8  # up to this many columns, XLA fuses sums of products better than a matrix product


@pytree
class Noise:
    """The noise term `σ dW`, for `count` independent Brownian motions.

    An `amplitude` of shape `(d,)` means `σ = diag(amplitude) @ mixing`; one of shape `(d, m)` means
    `σ = amplitude @ mixing`. No `mixing` means the identity.
    """

    amplitude: Traced
    correlated: Array | Traced | None  # the mixing; traced if it depends on uncertain parameters

    @property
    def mixing(self) -> Array | None:
        return self.correlated(Point(0.0, None)) if isinstance(self.correlated, Traced) else self.correlated

    @property
    def count(self) -> int:
        return self.amplitude.shape[-1] if self.correlated is None else self.correlated.shape[1]

    @property
    def is_diagonal(self) -> bool:
        return len(self.amplitude.shape) == 1

    @property
    def is_componentwise(self) -> bool:
        """Whether each component has one Brownian motion, scaled by a function of itself alone."""
        return self.is_diagonal and (self.amplitude.shape == (1,) or self.amplitude.is_elementwise)

    def mix(self, increment: Array) -> Array:
        return increment if self.mixing is None else _product(self.mixing, increment)

    def apply(self, amplitude: Array, increment: Array) -> Array:
        """`σ @ increment`, given the amplitude at some point."""
        mixed = self.mix(increment)
        return amplitude * mixed if self.is_diagonal else _product(amplitude, mixed)

    def loading(self, amplitude: Array, direction: Array) -> Array:
        """`σᵀ @ direction`: how each Brownian motion moves the state along a direction."""
        mixed = amplitude * direction if self.is_diagonal else _product(amplitude.T, direction)
        return mixed if self.mixing is None else _product(self.mixing.T, mixed)

    def matrix(self, point: Point) -> Array:
        """`σ` in full, with shape `(d, count)`."""
        amplitude = self.amplitude(point)
        return jax.vmap(lambda unit: self.apply(amplitude, unit), out_axes=1)(jnp.eye(self.count))

    def ito_correction(self, point: Point) -> Array:
        """`½ Σⱼ (∂σⱼ/∂x) σⱼ`: the Itô drift less the Stratonovich drift."""
        amplitude = self.amplitude(point)

        def slope(direction: Array) -> Array:
            change = jax.jvp(lambda x: self.amplitude(point._replace(x=x)), (point.x,), (direction,))[1]
            # A square root has an infinite slope where it vanishes, and there the noise does not move.
            return jnp.where(jnp.isfinite(change), change, 0)

        if self.is_componentwise:
            return slope(amplitude) / 2
        columns = jax.vmap(lambda unit: self.apply(slope(self.apply(amplitude, unit)), unit))
        return columns(jnp.eye(self.count)).sum(0) / 2


@pytree
class Level:
    """A bound on one component. `sign` is 1 for an upper bound and -1 for a lower one."""

    position: Traced
    component: int = static()
    sign: int = static()

    def __call__(self, point: Point) -> Array:
        """How far the point is beyond the bound."""
        return self.sign * (point.x[self.component] - self.position(point))

    def normal(self, dimension: int) -> np.ndarray:
        return self.sign * np.eye(1, dimension, self.component)[0]

    def onto(self, point: Point, where: Array = True) -> Point:
        """The point moved exactly onto the bound."""
        chosen = (np.arange(point.x.size) == self.component) & where
        return point._replace(x=jnp.where(chosen, self.position(point), point.x))


@pytree
class Payment:
    """What an ending, a jump or a date pays; the size of a jump; or the state after a date."""

    draw: Traced  # of a point and two words of a key
    weighed: Traced | None = None  # if random: as `finishing.weighed_draw` gives it
    components: Array | None = (
        None  # if it was declared as a mixture: each one's chance, and its distance from the mean
    )

    @property
    def is_random(self) -> bool:
        return self.draw.reads("key")

    @property
    def has_quantiles(self) -> bool:
        return self.weighed is not None and self.weighed.shape == (1,)


@pytree
class Absorber:
    excess: Level | Traced  # the path ends when this turns positive
    payment: Payment
    schedule: Schedule | None  # with none, it is watched all the time
    name: str = static()

    def normal(self, point: Point) -> Array:
        if isinstance(self.excess, Level):
            return self.excess.normal(point.x.size)
        return _gradient(self.excess, point)


@pytree
class Reflector:
    level: Level
    reward: Traced


@pytree
class Jump:
    rate: Traced
    size: Payment  # of one component, or with none of the whole state
    reward: Payment  # which also takes the size
    component: int | None = static()

    def displacement(self, size: Array, dimension: int) -> Array:
        return size if self.component is None else size * np.eye(1, dimension, self.component)[0]

    def outcome(self, point: Point, size_key: Array, reward_key: Array) -> tuple[Array, Array]:
        """One draw of the displacement and of the reward, from two words for each."""
        size = self.size.draw(point, size_key)
        return self.displacement(size, point.x.size), self.reward.draw(point, reward_key, size)


@pytree
class Dated:
    """What an `At` does. Both parts also take the date's index."""

    schedule: Schedule
    reward: Payment
    update: Payment | None  # gives the flat state, and then the running extremes


@pytree
class Track:
    """A running extreme. `sign` is 1 for a maximum and -1 for a minimum."""

    of: Traced
    component: int | None = static()  # if `of` is one
    sign: int = static()

    def normal(self, point: Point) -> Array:
        """The direction in which it grows more extreme."""
        if self.component is not None:
            return self.sign * np.eye(1, point.x.size, self.component)[0]
        return self.sign * _gradient(self.of, point)


class OneSidedLimit(NamedTuple):
    """The times within which coefficients are read in one step, so that a switch at its end is seen from inside."""

    margin: Array
    velocity: Array | None  # of the components that are clocks
    low: Array = -np.inf
    high: Array = np.inf

    def of_step(self, t: Array, length: Array) -> "OneSidedLimit":
        """In the shortest steps the margin is a share of the length, so that a pole shows as an error of the step."""
        margin = jnp.minimum(self.margin, length / 4)
        return self._replace(low=t + margin, high=t + length - margin)


def _gradient(function: Traced, point: Point) -> Array:
    gradient = jax.grad(lambda x: function(point._replace(x=x)))(point.x)
    return jnp.where(jnp.isfinite(gradient), gradient, 0)  # a norm has no gradient at its centre


def _product(matrix: Array, vector: Array) -> Array:
    if matrix.shape[1] > _UNROLLED:
        return matrix @ vector
    return sum(matrix[:, column] * vector[column] for column in range(matrix.shape[1]))
