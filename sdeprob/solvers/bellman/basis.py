"""A basis of functions of the state, placed to suit some scattered states.

It has polynomials of degree 2, and then random *ridges* `tanh(w·u + b)`. A ridge's inputs `u` are the state's
coordinates, followed by *summaries*: functions of the state, such as a first guess at the mean return, on which the
solution may mostly depend.

Functions of a state take a batch of them too, on leading axes.

A saved field keeps only the arrays of these classes. So their field names and their formulas are part of the file
format.
"""

import math
from functools import cached_property
from typing import cast

import equinox as eqx
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, namespace, root
from sdeprob.problem.state import Period
from sdeprob.solvers.bellman.ito import ItoProcess, Values, arcsinh, cosine_and_sine, joined, variances_along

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
        xp = namespace(states)
        embedded = _embedded(states[:PLACING_STATES], periods)
        near_least, low, median, high = xp.quantile(embedded, np.array([0.02, 0.1, 0.5, 0.9]), axis=0)
        # The standard deviation takes over where most states share one value, so that the deciles nearly coincide.
        scale = xp.maximum((high - low) / _GAUSSIAN_DECILE_RANGE, embedded.std(0) / 4)
        scale = xp.where(scale > 0, scale, 1)

        # The warp of a positive component is nearly its logarithm. Of any other it draws in only the tails.
        is_positive = (embedded >= 0).all(0) & (median > 0)
        origin = xp.where(is_positive, 0, median)
        # Below the width the warp is linear. Its floor keeps a few states near 0 from taking up most of the range.
        width = xp.where(is_positive, xp.maximum(near_least, median / 4), 3 * scale)
        warped = xp.arcsinh((embedded - origin) / width)
        warped_scale = warped.std(0)
        warped_scale = xp.where(warped_scale > 0, warped_scale, 1)
        return cls(median, scale, origin, width, warped.mean(0), warped_scale, periods)

    def plain(self, x: Values) -> Values:
        """Returns the embedded state, centred and scaled."""
        return (_embedded(x, self.periods) - self.centre) / self.scale

    def warped(self, x: Values) -> Values:
        """Returns `arcsinh((x - origin) / width)` of the embedded state, centred and scaled."""
        warped = arcsinh((_embedded(x, self.periods) - self.origin) / self.width)
        return (warped - self.warped_centre) / self.warped_scale

    def weight(self, x: Float[Array, "*batch d"]) -> Float[Array, " *batch"]:
        """Returns a state's weight in a fit, which is near 1 among the usual states and falls quickly beyond them.

        Without it a few far states, where polynomials are large, would decide the fit.
        """
        remoteness = (self.plain(x) ** 2).mean(-1) / _FAR
        return 1 / (1 + remoteness**2) ** 2

    def warped_gradients(
        self, states: Float[Array, "node d"], gradients: Float[Array, "node d"]
    ) -> Float[Array, "node coordinate"]:
        """Returns the gradient of a function with respect to the warped coordinates, from that in the state.

        That is `J (JᵀJ)⁻¹ ∇f`, where `J` is the Jacobian of the warp. Each coordinate follows one component of the
        state, so `JᵀJ` is diagonal. Ridges take those coordinates as inputs, so this is the direction in which a ridge
        follows the function.
        """
        transposed = self.warped(ItoProcess.of_gradients(states)).loadings
        return (divide(gradients, (transposed**2).sum(-1))[:, None] @ transposed)[:, 0]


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
        xp = namespace(inputs)
        node_count, input_count = inputs.shape
        rng = np.random.default_rng(count)
        normals = rng.standard_normal((count, input_count))
        uniforms = rng.random((count, 4))  # two for a ridge's direction, one for its steepness and one for its offset
        centre_nodes, slope_nodes = rng.integers(node_count, size=(2, count))
        directions = _random_directions(slopes, slope_nodes, normals, uniforms[:, :2])

        # The inputs may hardly vary along a direction. So its scale averages their variance with that of white noise.
        # Their variance alone would make such a ridge nearly a step, for states that lie off the nodes.
        variance_at_nodes = (inputs[:_SCALING_STATES] @ directions.T).var(0)
        deviation = xp.sqrt((variance_at_nodes + (directions**2).sum(1)) / 2)
        steepnesses = steepness * (_LEAST_STEEPNESS + (1 - _LEAST_STEEPNESS) * uniforms[:, 2])
        scaled = divide(directions, deviation[:, None]) * steepnesses[:, None]

        shifts = 2 * uniforms[:, 3] - 1
        offsets = shifts - _CENTRE_SPREAD * (scaled * inputs[centre_nodes]).sum(1)
        return cls(scaled.T, offsets)

    def __call__(self, inputs: Float[Array, "*batch input"]) -> Float[Array, "*batch ridge"]:
        flat = inputs.reshape(-1, inputs.shape[-1])  # NumPy multiplies one matrix far sooner than a stack of them
        xp = namespace(inputs, self.offsets)
        if xp is np:  # ridges whose numbers are in float32 are far quicker in it
            arguments = flat.astype(self.offsets.dtype, copy=False) @ self.directions + self.offsets
            values = _tanh_in_place(np.asarray(arguments))
        else:
            values = xp.tanh(flat @ self.directions + self.offsets)
        return values.reshape(*inputs.shape[:-1], len(self.offsets))

    def drifts(self, inputs: ItoProcess, values: Float[Array, "node ridge"]) -> Float[Array, "node ridge"]:
        """Returns `L` of each ridge, from its values."""
        return (1 - values**2) * (inputs.drift @ self.directions - values * variances_along(inputs, self.directions))


class ScatteredBasis(eqx.Module):
    """Polynomials of the plain coordinates, and then ridges whose one summary is a first guess at the mean return.

    Attributes:
        pilot: The weights of that guess on the polynomials, scaled to a mean of 0 and a variance of 1 over the nodes.
    """

    coordinates: Coordinates
    pilot: Float[Array, " polynomial"]
    ridges: Ridges

    @classmethod
    def of_polynomials(cls, coordinates: Coordinates, count: int) -> "ScatteredBasis":
        """Returns so many polynomials, and no ridge."""
        return cls(coordinates, np.zeros(count), Ridges(np.zeros((len(coordinates.centre) + 1, 0)), np.zeros(0)))

    @classmethod
    def around(
        cls, coordinates: Coordinates, guess: Float[Array, " polynomial"], states: Float[Array, "node d"], count: int
    ) -> "ScatteredBasis":
        """Returns `count` functions that suit these states, from the weights of a `guess` at the mean return."""
        states = states[:PLACING_STATES]
        plain = coordinates.plain(states)
        guessed_means = polynomials(plain, len(guess)) @ guess
        is_the_constant = np.arange(len(guess)) == 0
        pilot = divide(guess - is_the_constant * guessed_means.mean(), guessed_means.std())

        inputs = _ridge_inputs(coordinates, states, _quadratics(plain, pilot[:, None]))
        gradients = _quadratics(coordinates.plain(ItoProcess.of_gradients(states)), pilot[:, None]).loadings[..., 0]
        slopes = coordinates.warped_gradients(states, gradients)
        ridge_count = count - len(pilot)
        ridges = Ridges.drawn(inputs, slopes, ridge_count, steepness_for(ridge_count, states.shape[1]))
        return cls(coordinates, pilot, ridges)

    @property
    def count(self) -> int:
        """The number of functions."""
        return len(self.pilot) + len(self.ridges.offsets)

    def first(self, count: int) -> "ScatteredBasis":
        """Returns the basis of its first so many functions."""
        kept = max(count - len(self.pilot), 0)
        ridges = Ridges(self.ridges.directions[:, :kept], self.ridges.offsets[:kept])
        return ScatteredBasis(self.coordinates, self.pilot[:count], ridges)

    def coarse(self) -> "ScatteredBasis":
        """Returns the basis without the later half of its ridges, or if there are none, of its polynomials."""
        has_ridges = self.count > len(self.pilot)
        return self.first((self.count + has_ridges * len(self.pilot)) // 2)

    def __call__(self, x: Float[Array, "*batch d"]) -> Float[Array, "*batch function"]:
        """Returns the value of each function."""
        polynomial_values = polynomials(self.coordinates.plain(x), len(self.pilot))
        summary = polynomial_values @ self.pilot
        ridge_values = self.ridges(_ridge_inputs(self.coordinates, x, summary[..., None]))
        return joined([polynomial_values.astype(ridge_values.dtype), ridge_values])

    def combined(self, x: Float[Array, "*batch d"], weights: Float[Array, "function n"]) -> Float[Array, "*batch n"]:
        """Returns the functions that have these weights on the basis."""
        return (self(x).reshape(-1, self.count) @ weights).reshape(*x.shape[:-1], weights.shape[1])


class BasisMotion:
    """How the functions of a basis move with the state. Each table is made only when it is asked for."""

    def __init__(self, basis: ScatteredBasis, state: ItoProcess):
        self._basis = basis
        self._polynomial_count = len(basis.pilot)
        self._plain = basis.coordinates.plain(state)
        self._inputs = _ridge_inputs(basis.coordinates, state, _quadratics(self._plain, basis.pilot[:, None]))
        self._ridge_values = basis.ridges(self._inputs.value)

    @cached_property
    def values(self) -> Float[Array, "node function"]:
        return joined([polynomials(self._plain.value, self._polynomial_count), self._ridge_values])

    def drifts(self) -> Float[Array, "node function"]:
        """Returns `L ψ`, without any jumps."""
        of_ridges = self._basis.ridges.drifts(self._inputs, self._ridge_values)
        return joined([_polynomial_drifts(self._plain, self._polynomial_count), of_ridges])

    def loadings(self, weights: Float[Array, "function n"]) -> Float[Array, "node motion n"]:
        """Returns `σᵀ∇f` of the functions that have these weights on the basis."""
        of_polynomials = self._plain.loadings @ _gradients(self._plain.value, weights[: self._polynomial_count])
        directions = self._basis.ridges.directions
        weighted = directions.T[:, :, None] * weights[self._polynomial_count :, None]
        flat = weighted.reshape(len(weighted), len(directions) * weights.shape[1])
        gradients = ((1 - self._ridge_values**2) @ flat).reshape(-1, len(directions), weights.shape[1])
        return of_polynomials + self._inputs.loadings @ gradients

    def combined(self, weights: Float[Array, "function n"]) -> ItoProcess:
        """Returns the functions that have these weights on the basis."""
        return ItoProcess(self.values @ weights, self.drifts() @ weights, self.loadings(weights))


def polynomial_count(coordinate_count: int, function_count: int) -> int:
    """Returns how many functions of a basis are polynomials: all of degree 2 if there is room, or else no products.

    With no products there are the constant, each coordinate and each square, as far as `function_count` allows.
    """
    with_products = math.comb(coordinate_count + 2, 2)
    if with_products <= _MOST_POLYNOMIAL_SHARE * function_count:
        return with_products
    return min(1 + 2 * coordinate_count, function_count)


def polynomials(y: Float[Array, "*batch coordinate"], count: int) -> Float[Array, "*batch polynomial"]:
    """Returns the first `count` of `1`, `yᵢ`, `(yᵢ² - 1) / 2` and `yᵢ yⱼ` for `i < j`, in the plain coordinates `y`."""
    first, second = _pairs(y.shape[-1], count)
    ones = namespace(y).ones_like(y[..., :1])
    return joined([ones, y, (y**2 - 1) / 2, y[..., first] * y[..., second]])[..., :count]


def _pairs(coordinate_count: int, polynomial_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the two coordinates of each product among so many polynomials."""
    first, second = np.triu_indices(coordinate_count, 1)
    product_count = max(polynomial_count - 1 - 2 * coordinate_count, 0)
    return first[:product_count], second[:product_count]


def _polynomial_drifts(y: ItoProcess, count: int) -> Float[Array, "node polynomial"]:
    """Returns `L` of each of `polynomials`."""
    first, second = _pairs(y.value.shape[-1], count)
    parts = [0 * y.value[:, :1], y.drift, y.value * y.drift + (y.loadings**2).sum(1) / 2]
    if len(first):
        products = y.value[:, first] * y.drift[:, second] + y.value[:, second] * y.drift[:, first]
        parts.append(products + y.covariances()[:, first, second])
    return joined(parts)[:, :count]


def _gradients(
    y: Float[Array, "node coordinate"], weights: Float[Array, "polynomial n"]
) -> Float[Array, "node coordinate n"]:
    """Returns the gradients in the plain coordinates, of the polynomials that have these weights."""
    size = y.shape[-1]
    first, second = _pairs(size, len(weights))
    # One more row of zeros stands for every term that the polynomials lack.
    padded = namespace(weights).pad(weights, ((0, max(1 + 2 * size - len(weights), 0) + 1), (0, 0)))
    gradients = padded[1 : 1 + size] + y[..., None] * padded[1 + size : 1 + 2 * size]
    if not len(first):
        return gradients
    rows = np.full((size, size), len(padded) - 1)
    rows[first, second] = rows[second, first] = 1 + 2 * size + np.arange(len(first))
    return gradients + (y @ padded[rows].reshape(size, -1)).reshape(gradients.shape)


def _quadratics(y: Values, weights: Float[Array, "polynomial n"]) -> Values:
    """Returns the polynomials that have these weights."""
    if not isinstance(y, ItoProcess):
        return polynomials(y, len(weights)) @ weights
    drift = _polynomial_drifts(y, len(weights)) @ weights
    loadings = y.loadings @ _gradients(y.value, weights)
    return cast(Values, ItoProcess(_quadratics(y.value, weights), drift, loadings))


def steepness_for(ridge_count: int, dimension: int) -> float:
    """Returns the steepness of so many ridges. More of them along each axis can resolve finer detail.

    The rule is empirical: it grows as the square root of `ridge_count ** (1 / dimension)`, the number along one axis.
    """
    return _STEEPNESS * max(ridge_count, 1) ** (0.5 / dimension)


def _ridge_inputs(coordinates: Coordinates, x: Values, summary: Values) -> Values:
    """Returns the warped coordinates of a state, followed by the pilot's value, with its tails drawn in likewise."""
    return joined([coordinates.warped(x), arcsinh(summary / 2) * 2])


def _random_directions(
    slopes: Float[Array, "node coordinate"],
    slope_nodes: np.ndarray,
    normals: Float[np.ndarray, "ridge input"],
    uniforms: Float[np.ndarray, "ridge 2"],
) -> Float[Array, "ridge input"]:
    """Returns a direction of no particular length for each ridge, from its random numbers.

    The ridges take four kinds in turn. They point anywhere, within a plane of two coordinates, along the summary's
    slope at one of the `slope_nodes`, or along the summaries themselves. The first two kinds favour the coordinates in
    which the summary is steep. The last two are scattered a little, so that their ridges are not all parallel.

    The mixture is a heuristic, which affects only the accuracy of a fit. A ridge has one kind, so the plane and the
    scatter can both use its first uniform.
    """
    xp = namespace(slopes)
    ridge_count, input_count = normals.shape
    coordinate_count = slopes.shape[1]
    summary_count = input_count - coordinate_count

    typical_slopes = root((slopes**2).mean(0))
    importance = _LEAST_IMPORTANCE + divide(typical_slopes, typical_slopes.max())
    anywhere = _unit_rows(normals * xp.pad(importance, (0, summary_count)))

    cumulative_chances = xp.cumsum(importance) / importance.sum()
    # Each ridge draws two coordinates, with chances in proportion to their importance. They may be the same one.
    plane_axes = (uniforms[:, :, None] > cumulative_chances[:-1]).sum(-1)
    in_a_plane = normals * (plane_axes[..., None] == np.arange(input_count)).sum(1)

    chosen_slopes = xp.pad(slopes[slope_nodes], ((0, 0), (0, summary_count)))
    along_a_slope = _unit_rows(chosen_slopes) + _SLOPE_SCATTER * anywhere

    is_summary = np.arange(input_count) >= coordinate_count
    scatter = _MOST_SUMMARY_SCATTER * uniforms[:, :1] ** 2
    along_the_summaries = _unit_rows(normals * is_summary) + scatter * anywhere

    # The axes are `(kind, ridge, input)`. The kinds alternate, so the half that a coarse level keeps has all four.
    kinds = xp.stack([anywhere, in_a_plane, along_a_slope, along_the_summaries])
    ridges = np.arange(ridge_count)
    return kinds[ridges % len(kinds), ridges]


def _embedded(x: Values, periods: tuple[Period, ...]) -> Values:
    """Returns the state with each periodic component replaced by its cosine, and with their sines appended."""
    if not periods:
        return x
    components = np.array([period.component for period in periods])
    frequencies = np.array([2 * np.pi / (period.high - period.low) for period in periods])
    cosines, sines = cosine_and_sine(x[..., components] * frequencies)
    size = (x.value if isinstance(x, ItoProcess) else x).shape[-1]
    order = np.arange(size)
    order[components] = size + np.arange(len(components))
    return joined([joined([x, cosines])[..., order], sines])


def _unit_rows(rows: Float[Array, "row column"]) -> Float[Array, "row column"]:
    """Returns each row over its length. A row of zeros stays as it is."""
    return divide(rows, namespace(rows).linalg.norm(rows, axis=1, keepdims=True))


def _tanh_in_place(x: np.ndarray) -> np.ndarray:
    """Overwrites `x` with `tanh(x) = 1 - 2 / (exp(2x) + 1)`, which takes half the time of NumPy's own `tanh`."""
    x *= 2
    with np.errstate(over="ignore", under="ignore"):  # an infinite exponential gives 1, which is right
        np.exp(x, out=x)
        x += 1
        np.divide(-2, x, out=x)
    x += 1
    return x
