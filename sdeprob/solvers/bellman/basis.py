"""Functions of the state, placed to suit some scattered states: polynomials of degree 2, and random ridges."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, root
from sdeprob.problem.state import Period

_PRODUCTS = 0.75  # of the basis, that polynomials may fill if they are to include the products of components
_STEEPNESS = 0.45  # steeper ridges gave larger errors on oscillators
_FAR = 4.0  # the mean square of a state's coordinates, beyond which it counts for less


class Coordinates(eqx.Module):
    """Two maps from the state to numbers of order 1. A periodic component gives its cosine and its sine."""

    centre: Float[Array, " e"]
    scale: Float[Array, " e"]
    origin: Float[Array, " e"]
    width: Float[Array, " e"]
    warped_centre: Float[Array, " e"]
    warped_scale: Float[Array, " e"]
    periods: tuple[Period, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, states: Float[Array, "node d"], periods: tuple[Period, ...]) -> "Coordinates":
        embedded = jax.vmap(lambda x: _embedded(x, periods))(states[:1024])
        least, low, centre, high = jnp.quantile(embedded, np.array([0.02, 0.1, 0.5, 0.9]), axis=0)
        scale = jnp.maximum((high - low) / 2.5, embedded.std(0) / 4)
        scale = jnp.where(scale > 0, scale, 1)
        is_positive = (embedded >= 0).all(0) & (centre > 0)
        origin = jnp.where(is_positive, 0, centre)
        width = jnp.where(is_positive, jnp.maximum(least, centre / 4), 3 * scale)
        warped = jnp.arcsinh((embedded - origin) / width)
        spread = warped.std(0)
        return cls(centre, scale, origin, width, warped.mean(0), jnp.where(spread > 0, spread, 1), periods)

    def plain(self, x: Float[Array, " d"]) -> Float[Array, " e"]:
        return (_embedded(x, self.periods) - self.centre) / self.scale

    def warped(self, x: Float[Array, " d"]) -> Float[Array, " e"]:
        """With the tails drawn in, and nearly the logarithm of a positive component."""
        return (
            jnp.arcsinh((_embedded(x, self.periods) - self.origin) / self.width) - self.warped_centre
        ) / self.warped_scale

    def weight(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        """In a regression. Without it a few far states, where polynomials are large, would decide the fit."""
        return 1 / (1 + (jnp.mean(self.plain(x) ** 2) / _FAR) ** 2) ** 2


class Ridges(eqx.Module):
    """`tanh(w·u + b)`. The last inputs `u` are summaries of the state, on which a law may mostly depend."""

    directions: Float[Array, "input ridge"]
    offsets: Float[Array, " ridge"]

    @classmethod
    def drawn(cls, inputs: Array, slopes: Array, count: int, steepness: float) -> "Ridges":
        """Through random ones of the `inputs`. `slopes` are those of the first summary in the coordinates.

        In turn they point anywhere, in a plane of two coordinates, along a slope, and along the summaries.
        """
        (nodes, size) = inputs.shape
        width = slopes.shape[1]
        rng = np.random.default_rng(count)
        normal = rng.standard_normal((count, size))
        uniform = rng.random((count, 4))
        through, along = rng.integers(nodes, size=(2, count))
        importance = root((slopes**2).mean(0))
        importance = 0.3 + divide(importance, importance.max())
        shares = jnp.cumsum(importance) / importance.sum()
        plane = jax.nn.one_hot((uniform[:, :2, None] > shares[:-1]).sum(-1), size).sum(1)
        anywhere = _unit(normal * jnp.pad(importance, (0, size - width)))
        is_summary = np.arange(size) >= width
        kinds = [
            anywhere,
            normal * plane,
            _unit(jnp.pad(slopes[along], ((0, 0), (0, size - width)))) + 0.3 * anywhere,
            _unit(normal * is_summary) + 0.5 * uniform[:, :1] ** 2 * anywhere,
        ]
        directions = jnp.stack(kinds)[np.arange(count) % 4, np.arange(count)]
        directions = divide(
            directions, jnp.sqrt(((inputs[:256] @ directions.T).var(0) + (directions**2).sum(1)) / 2)[:, None]
        )
        directions *= (steepness * (0.3 + 0.7 * uniform[:, 2]))[:, None]
        return cls(directions.T, 2 * uniform[:, 3] - 1 - 1.2 * (directions * inputs[through]).sum(1))

    def __call__(self, inputs: Float[Array, " input"]) -> Float[Array, " ridge"]:
        return jnp.tanh(inputs @ self.directions + self.offsets)


class ScatteredBasis(eqx.Module):
    """Polynomials, and then ridges. Their summary is the polynomial `pilot`, a first guess at the mean return."""

    coordinates: Coordinates
    pilot: Float[Array, " polynomial"]
    ridges: Ridges

    @classmethod
    def around(cls, coordinates: Coordinates, pilot: Array, states: Array, count: int) -> "ScatteredBasis":
        def summary(x: Array) -> Array:
            return polynomials(coordinates, len(pilot), x) @ pilot

        states = states[:1024]
        values = jax.vmap(summary)(states)
        ridges = count - len(pilot)
        pilot = divide(pilot.at[0].add(-values.mean()), values.std())
        inputs = jax.vmap(cls(coordinates, pilot, Ridges(None, None))._inputs)(states)
        steepness = steepness_for(ridges, states.shape[1])
        return cls(coordinates, pilot, Ridges.drawn(inputs, slopes_of(summary, coordinates, states), ridges, steepness))

    @property
    def count(self) -> int:
        return len(self.pilot) + len(self.ridges.offsets)

    def kept(self, is_coarse: Array) -> Float[Array, " function"]:
        """1 for each function in use. A coarse level drops half of the ridges, or with none, of the polynomials."""
        half = (self.count + len(self.pilot) * (self.count > len(self.pilot))) // 2
        return jnp.where(is_coarse & (np.arange(self.count) >= half), 0.0, 1.0)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " function"]:
        return jnp.concatenate([polynomials(self.coordinates, len(self.pilot), x), self.ridges(self._inputs(x))])

    def _inputs(self, x: Array) -> Array:
        summary = polynomials(self.coordinates, len(self.pilot), x) @ self.pilot
        return jnp.append(self.coordinates.warped(x), 2 * jnp.arcsinh(summary / 2))


def polynomial_count(size: int, count: int) -> int:
    """Among `count` functions of so many coordinates."""
    with_products = math.comb(size + 2, 2)
    return with_products if with_products <= _PRODUCTS * count else min(1 + 2 * size, count)


def polynomials(coordinates: Coordinates, count: int, x: Array) -> Array:
    y = coordinates.plain(x)
    first, second = np.triu_indices(len(y) * (count > 1 + 2 * len(y)), 1)
    return jnp.concatenate([jnp.ones(1, y.dtype), y, (y**2 - 1) / 2, y[first] * y[second]])[:count]


def steepness_for(ridges: int, dimension: int) -> float:
    """More ridges along each axis can resolve finer detail."""
    return _STEEPNESS * max(ridges, 1) ** (0.5 / dimension)


def slopes_of(function: Callable[[Array], Array], coordinates: Coordinates, states: Array) -> Array:
    """In the warped coordinates."""

    def at(x: Array) -> Array:
        # Each coordinate follows one component, so the Jacobian's columns are orthogonal.
        stretch = jax.jvp(coordinates.warped, (x,), (jnp.ones_like(x),))[1]
        sizes = jax.vjp(coordinates.warped, x)[1](stretch)[0]
        return jax.jvp(coordinates.warped, (x,), (divide(jax.grad(function)(x), sizes),))[1]

    return jax.vmap(at)(states)


def _embedded(x: Array, periods: tuple[Period, ...]) -> Array:
    if not periods:
        return x
    components = np.array([period.component for period in periods])
    angles = x[components] * np.array([2 * np.pi / (period.high - period.low) for period in periods])
    return jnp.concatenate([x.at[components].set(jnp.cos(angles)), jnp.sin(angles)])


def _unit(rows: Array) -> Array:
    return divide(rows, jnp.linalg.norm(rows, axis=1, keepdims=True))
