"""A basis of functions of the state, placed to suit some scattered states.

It has polynomials of degree 2, and then random *ridges* `tanh(w·u + b)`. A ridge's inputs `u` are the state's
coordinates, followed by *summaries*: functions of the state, such as a first guess at the mean return, on which the
solution may mostly depend.

A saved field keeps only the arrays of these classes. So their field names and their formulas are part of the file
format.
"""

import math
from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, divide, root
from sdeprob.problem.state import Period

PLACING_STATES = 1024  # a basis is placed to suit at most this many of the states
_SCALING_STATES = 256  # over which the variance of a ridge's argument is measured

_GAUSSIAN_DECILE_RANGE = 2.5  # about the distance from a Gaussian's 10% to its 90% quantile, in standard deviations
_FAR = 4.0  # the mean square of a state's plain coordinates, beyond which the state counts for less in a fit
_MOST_POLYNOMIAL_SHARE = 0.75  # of the basis; products of coordinates are left out if they would take it beyond this

_STEEPNESS = 0.45  # of a single ridge, for inputs of order 1; steeper ridges gave larger errors on oscillators
_LEAST_STEEPNESS = 0.3  # of a ridge, as a share of that of the steepest
_LEAST_IMPORTANCE = 0.3  # of a coordinate in which the summary is flat; the one in which it is steepest has 1 more
_SLOPE_SCATTER = 0.3  # the length of the random vector that is added to a unit direction along a slope
_MOST_SUMMARY_SCATTER = 0.5  # the same for a unit direction among the summaries, at the most
_CENTRE_SPREAD = 1.2  # the centres of the ridges are this many times as spread out as the states


class Coordinates(eqx.Module):
    """Two maps from the state to numbers of order 1: a linear one for polynomials, and a warped one for ridges.

    Both start from the *embedded* state, in which a periodic component is replaced by its cosine and its sine.

    Attributes:
        centre: The median of each embedded component.
        scale: A measure of its spread that far states hardly affect.
        origin: The value about which the warp is linear.
        width: The distance from `origin` beyond which the warp is logarithmic.
        warped_centre: The mean of each component after the warp.
        warped_scale: Its standard deviation after the warp.
        periods: The periodic components.
    """

    centre: Float[Array, " coordinate"]
    scale: Float[Array, " coordinate"]
    origin: Float[Array, " coordinate"]
    width: Float[Array, " coordinate"]
    warped_centre: Float[Array, " coordinate"]
    warped_scale: Float[Array, " coordinate"]
    periods: tuple[Period, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, states: Float[Array, "node d"], periods: tuple[Period, ...]) -> "Coordinates":
        """Returns the coordinates in which these states are centred on 0, with a spread of about 1.

        The quantiles and the factors here are heuristics. Any positive scale and width give valid coordinates, and a
        poor choice only makes a fit less accurate. A component that never varies gets the scale 1.
        """
        embedded = jax.vmap(partial(_embedded, periods=periods))(states[:PLACING_STATES])
        near_least, low, median, high = jnp.quantile(embedded, np.array([0.02, 0.1, 0.5, 0.9]), axis=0)
        # The standard deviation takes over where most states share one value, so that the deciles nearly coincide.
        scale = jnp.maximum((high - low) / _GAUSSIAN_DECILE_RANGE, embedded.std(0) / 4)
        scale = jnp.where(scale > 0, scale, 1)

        # The warp of a positive component is nearly its logarithm. Of any other it draws in only the tails.
        is_positive = (embedded >= 0).all(0) & (median > 0)
        origin = jnp.where(is_positive, 0, median)
        # Below the width the warp is linear. Its floor keeps a few states near 0 from taking up most of the range.
        width = jnp.where(is_positive, jnp.maximum(near_least, median / 4), 3 * scale)
        warped = jnp.arcsinh((embedded - origin) / width)
        warped_scale = warped.std(0)
        warped_scale = jnp.where(warped_scale > 0, warped_scale, 1)
        return cls(median, scale, origin, width, warped.mean(0), warped_scale, periods)

    def plain(self, x: Float[Array, " d"]) -> Float[Array, " coordinate"]:
        """Returns the embedded state, centred and scaled."""
        return (_embedded(x, self.periods) - self.centre) / self.scale

    def warped(self, x: Float[Array, " d"]) -> Float[jax.Array, " coordinate"]:
        """Returns `arcsinh((x - origin) / width)` of the embedded state, centred and scaled."""
        warped = jnp.arcsinh((_embedded(x, self.periods) - self.origin) / self.width)
        return (warped - self.warped_centre) / self.warped_scale

    def weight(self, x: Float[Array, " d"]) -> Float[jax.Array, ""]:
        """Returns a state's weight in a fit, which is near 1 among the usual states and falls quickly beyond them.

        Without it a few far states, where polynomials are large, would decide the fit.
        """
        remoteness = jnp.mean(self.plain(x) ** 2) / _FAR
        return 1 / (1 + remoteness**2) ** 2


class Ridges(eqx.Module):
    """The functions `tanh(u @ directions + offsets)`. The inputs `u` are warped coordinates, and then summaries."""

    directions: Float[Array, "input ridge"]
    offsets: Float[Array, " ridge"]

    @classmethod
    def drawn(
        cls, inputs: Float[Array, "node input"], slopes: Float[Array, "node coordinate"], count: int, steepness: float
    ) -> "Ridges":
        """Returns `count` random ridges, each of which is steepest near one of the nodes. The count is the seed.

        A ridge is `tanh(w·(u - _CENTRE_SPREAD u₀) + s)`, for the inputs `u₀` at a random node and a shift `s` that is
        uniform from -1 to 1. The steepnesses of the ridges differ at random, so that they resolve several scales.

        Args:
            inputs: Those at each node.
            slopes: The gradient of a summary in the warped coordinates, at each node.
            steepness: About the largest standard deviation of a ridge's argument over the nodes.
        """
        node_count, input_count = inputs.shape
        rng = np.random.default_rng(count)
        normals = rng.standard_normal((count, input_count))
        uniforms = rng.random((count, 4))  # two for a ridge's direction, one for its steepness and one for its offset
        centre_nodes, slope_nodes = rng.integers(node_count, size=(2, count))
        directions = _random_directions(slopes, slope_nodes, normals, uniforms[:, :2])

        # The inputs may hardly vary along a direction. So its scale averages their variance with that of white noise.
        # Their variance alone would make such a ridge nearly a step, for states that lie off the nodes.
        variance_at_nodes = (inputs[:_SCALING_STATES] @ directions.T).var(0)
        deviation = jnp.sqrt((variance_at_nodes + (directions**2).sum(1)) / 2)
        steepnesses = steepness * (_LEAST_STEEPNESS + (1 - _LEAST_STEEPNESS) * uniforms[:, 2])
        scaled = divide(directions, deviation[:, None]) * steepnesses[:, None]

        shifts = 2 * uniforms[:, 3] - 1
        offsets = shifts - _CENTRE_SPREAD * (scaled * inputs[centre_nodes]).sum(1)
        return cls(scaled.T, offsets)

    def __call__(self, inputs: Float[Array, " input"]) -> Float[jax.Array, " ridge"]:
        return jnp.tanh(inputs @ self.directions + self.offsets)


class ScatteredBasis(eqx.Module):
    """Polynomials of the plain coordinates, and then ridges whose one summary is a first guess at the mean return.

    Attributes:
        pilot: The weights of that guess on the polynomials, scaled to a mean of 0 and a variance of 1 over the nodes.
    """

    coordinates: Coordinates
    pilot: Float[Array, " polynomial"]
    ridges: Ridges

    @classmethod
    def around(
        cls,
        coordinates: Coordinates,
        guess: Float[jax.Array, " polynomial"],
        states: Float[Array, "node d"],
        count: int,
    ) -> "ScatteredBasis":
        """Returns `count` functions that suit these states, from the weights of a `guess` at the mean return."""
        states = states[:PLACING_STATES]
        guessed_means = jax.vmap(partial(_polynomial_at, coordinates, guess))(states)
        centred_guess = guess.at[0].add(-guessed_means.mean())  # the first polynomial is the constant
        pilot = divide(centred_guess, guessed_means.std())

        inputs = jax.vmap(partial(_ridge_inputs, coordinates, pilot))(states)
        slopes = warped_gradients(partial(_polynomial_at, coordinates, pilot), coordinates, states)
        ridge_count = count - len(pilot)
        ridges = Ridges.drawn(inputs, slopes, ridge_count, steepness_for(ridge_count, states.shape[1]))
        return cls(coordinates, pilot, ridges)

    @property
    def count(self) -> int:
        """The number of functions."""
        return len(self.pilot) + len(self.ridges.offsets)

    def kept(self, is_coarse: ArrayLike) -> Float[jax.Array, " function"]:
        """Returns 1 for each function in use, and 0 for the others.

        A coarse level drops the later half of the ridges, or if there are none, of the polynomials. It has a mask in
        place of a smaller basis, so that it runs the same compiled program as the fine level.
        """
        has_ridges = self.count > len(self.pilot)
        coarse_count = (self.count + len(self.pilot)) // 2 if has_ridges else self.count // 2
        is_later = np.arange(self.count) >= coarse_count
        return jnp.where(jnp.logical_and(is_coarse, is_later), 0.0, 1.0)

    def __call__(self, x: Float[Array, " d"]) -> Float[jax.Array, " function"]:
        """Returns the value of each function at one state."""
        polynomial_values = polynomials(self.coordinates, len(self.pilot), x)
        ridge_values = self.ridges(_ridge_inputs(self.coordinates, self.pilot, x))
        return jnp.concatenate([polynomial_values, ridge_values])


def polynomial_count(coordinate_count: int, function_count: int) -> int:
    """Returns how many functions of a basis are polynomials: all of degree 2 if there is room, or else no products.

    With no products there are the constant, each coordinate and each square, as far as `function_count` allows.
    """
    with_products = math.comb(coordinate_count + 2, 2)
    if with_products <= _MOST_POLYNOMIAL_SHARE * function_count:
        return with_products
    return min(1 + 2 * coordinate_count, function_count)


def polynomials(coordinates: Coordinates, count: int, x: Float[Array, " d"]) -> Float[jax.Array, " polynomial"]:
    """Returns the first `count` of `1`, `yᵢ`, `(yᵢ² - 1) / 2` and `yᵢ yⱼ` for `i < j`, in the plain coordinates `y`."""
    y = coordinates.plain(x)
    has_products = count > 1 + 2 * len(y)
    first, second = np.triu_indices(len(y) if has_products else 0, 1)
    return jnp.concatenate([jnp.ones(1, y.dtype), y, (y**2 - 1) / 2, y[first] * y[second]])[:count]


def steepness_for(ridge_count: int, dimension: int) -> float:
    """Returns the steepness of so many ridges. More of them along each axis can resolve finer detail.

    The rule is empirical: it grows as the square root of `ridge_count ** (1 / dimension)`, the number along one axis.
    """
    return _STEEPNESS * max(ridge_count, 1) ** (0.5 / dimension)


def warped_gradients(
    function: Callable[[Array], Array], coordinates: Coordinates, states: Float[Array, "node d"]
) -> Float[jax.Array, "node coordinate"]:
    """Returns the gradient of a scalar function of the state with respect to the warped coordinates, at each state.

    That is `J (JᵀJ)⁻¹ ∇f`, where `J` is the Jacobian of the warp. Each coordinate follows one component of the state,
    so `JᵀJ` is diagonal, and its diagonal is `JᵀJ 1`.

    Ridges take those coordinates as inputs, so this is the direction in which a ridge follows the function.
    """

    def gradient_at(x: jax.Array) -> jax.Array:
        def times_jacobian(direction: Array) -> jax.Array:
            _, image = jax.jvp(coordinates.warped, (x,), (direction,))
            return image

        _, times_transpose = jax.vjp(coordinates.warped, x)
        diagonal = times_transpose(times_jacobian(jnp.ones_like(x)))[0]
        return times_jacobian(divide(jax.grad(function)(x), diagonal))

    return jax.vmap(gradient_at)(jnp.asarray(states))


def _polynomial_at(
    coordinates: Coordinates, weights: Float[Array, " polynomial"], x: Float[Array, " d"]
) -> Float[jax.Array, ""]:
    """Returns the value at one state of the polynomial with these weights."""
    return polynomials(coordinates, len(weights), x) @ weights


def _ridge_inputs(
    coordinates: Coordinates, pilot: Float[Array, " polynomial"], x: Float[Array, " d"]
) -> Float[jax.Array, " input"]:
    """Returns the warped coordinates of a state, followed by the pilot's value, with its tails drawn in likewise."""
    summary = _polynomial_at(coordinates, pilot, x)
    return jnp.append(coordinates.warped(x), 2 * jnp.arcsinh(summary / 2))


def _random_directions(
    slopes: Float[Array, "node coordinate"],
    slope_nodes: np.ndarray,
    normals: Float[np.ndarray, "ridge input"],
    uniforms: Float[np.ndarray, "ridge 2"],
) -> Float[jax.Array, "ridge input"]:
    """Returns a direction of no particular length for each ridge, from its random numbers.

    The ridges take four kinds in turn. They point anywhere, within a plane of two coordinates, along the summary's
    slope at one of the `slope_nodes`, or along the summaries themselves. The first two kinds favour the coordinates in
    which the summary is steep. The last two are scattered a little, so that their ridges are not all parallel.

    The mixture is a heuristic, which affects only the accuracy of a fit. A ridge has one kind, so the plane and the
    scatter can both use its first uniform.
    """
    ridge_count, input_count = normals.shape
    coordinate_count = slopes.shape[1]
    summary_count = input_count - coordinate_count

    typical_slopes = root((slopes**2).mean(0))
    importance = _LEAST_IMPORTANCE + divide(typical_slopes, typical_slopes.max())
    anywhere = _unit_rows(normals * jnp.pad(importance, (0, summary_count)))

    cumulative_chances = jnp.cumsum(importance) / importance.sum()
    # Each ridge draws two coordinates, with chances in proportion to their importance. They may be the same one.
    plane_axes = (uniforms[:, :, None] > cumulative_chances[:-1]).sum(-1)
    in_a_plane = normals * jax.nn.one_hot(plane_axes, input_count).sum(1)

    chosen_slopes = jnp.pad(slopes[slope_nodes], ((0, 0), (0, summary_count)))
    along_a_slope = _unit_rows(chosen_slopes) + _SLOPE_SCATTER * anywhere

    is_summary = np.arange(input_count) >= coordinate_count
    scatter = _MOST_SUMMARY_SCATTER * uniforms[:, :1] ** 2
    along_the_summaries = _unit_rows(normals * is_summary) + scatter * anywhere

    # The axes are `(kind, ridge, input)`. The kinds alternate, so the half that a coarse level keeps has all four.
    kinds = jnp.stack([anywhere, in_a_plane, along_a_slope, along_the_summaries])
    ridges = np.arange(ridge_count)
    return kinds[ridges % len(kinds), ridges]


def _embedded(x: Float[Array, " d"], periods: tuple[Period, ...]) -> Float[Array, " coordinate"]:
    """Returns the state with each periodic component replaced by its cosine, and with their sines appended."""
    if not periods:
        return x
    components = np.array([period.component for period in periods])
    frequencies = np.array([2 * np.pi / (period.high - period.low) for period in periods])
    angles = x[components] * frequencies.astype(x.dtype)
    with_cosines = jnp.asarray(x).at[components].set(jnp.cos(angles))
    return jnp.concatenate([with_cosines, jnp.sin(angles)])


def _unit_rows(rows: Float[Array, "row column"]) -> Float[Array, "row column"]:
    """Returns each row over its length. A row of zeros stays as it is."""
    return divide(rows, jnp.linalg.norm(rows, axis=1, keepdims=True))
