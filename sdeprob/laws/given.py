"""Laws that a user gives: as draws, as quantiles, or as a SciPy or NumPyro distribution.

Draws and quantiles get the error that they alone reveal. A distribution is taken to be exact.
"""

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, as_float, count_below, divide, is_traced, namespace, root
from sdeprob._runtime.labels import in_one_order, is_pandas, is_series
from sdeprob.errors import InvalidLawError
from sdeprob.laws.empirical import MOST_CELLS, from_draws, from_particles, from_quantile_function, rebinned
from sdeprob.laws.estimate import DEFAULT_TOL, Estimate
from sdeprob.laws.quantiles import Numbers, QuantileFunction, relative, shift_and_dilation, wasserstein
from sdeprob.laws.statistics import Sample, sampling_distance

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

# NumPyro raises these for a method that it lacks. It leaves some quantile functions to TensorFlow Probability.
_MISSING_METHOD = (NotImplementedError, ImportError)
_BATCH_DRAWS = 2**20  # of a NumPyro distribution with no quantile function, over its whole batch
_FEWEST_DRAWS = 2**14  # of each law of that batch
_DRAWS_PER_INTEGER = 4  # of a discrete law's range; a wider law is left as draws, and its masses are not listed
_INTEGER_MARGIN = 8  # integers that are listed beyond each end of the draws, besides their range once more

# A CDF is inverted by bisection in `t`, where the return is `median + unit * sinh(t)`.
_BISECTION_UNIT = 1e-9  # of the median's magnitude
_LEAST_MAGNITUDE = 1e-20  # it is added to that magnitude, since the median may be 0
_BISECTION_LIMIT = 128  # the search covers `t` from minus this to this, which is over 55 powers of ten each way
_BISECTIONS = 48  # they find `t`, and so the distance from the median relative to itself, to within 1e-12


def estimate_of_draws(draws: Numbers, weights: Numbers | None) -> Estimate:
    """Returns the law of the draws on the last axis, with the error of independent draws that have no bias."""
    draws, weights = _with_matching_labels(draws, weights)
    values = _checked_array("draws", draws)
    count = values.shape[-1]
    if weights is None:
        law = from_draws(values)
        effective_count = count
    else:
        law, effective_count = _weighted_law(values, _checked_weights(weights, values))
    error = relative(sampling_distance(law, effective_count), law.scale())
    # `Estimate.draws` has no weights, so weighted draws would be exported as a sample of the wrong law.
    kept_draws = values if weights is None else None
    return _estimate(law, error, bias=0 * error, given_values=count, draws=kept_draws, sample=Sample(effective_count))


def estimate_of_quantiles(quantiles: Numbers) -> Estimate:
    """Returns the law with `m` quantiles at the levels `(k + 0.5) / m`, and the error of having only so many.

    Half as many would have twice the error, so the distance to a law with half as many is the error of these.
    """
    values = _checked_array("quantiles", quantiles)
    xp = namespace(values)
    count = values.shape[-1]
    law = from_particles(xp.sort(values, axis=-1))

    # The coarse law has a particle at the law's mean over each of half as many slices of equal mass.
    coarse_count = math.ceil(count / 2)
    centre = law.median()
    integrals = law.integral(law.for_each_law(np.linspace(0, 1, coarse_count + 1)), centre)
    coarse_means = centre[..., None] + coarse_count * xp.diff(integrals)
    coarse_law = from_particles(xp.sort(coarse_means, axis=-1))
    error = relative(wasserstein(law, coarse_law), law.scale())
    return _estimate(law, error, bias=error, given_values=count)


def estimate_of_exact_law(law: QuantileFunction) -> Estimate:
    """Returns the law with an error of 0."""
    no_error = np.zeros(law.batch_shape)
    return _estimate(law, no_error, bias=no_error, given_values=law.low.shape[-1])


def _estimate(
    law: QuantileFunction,
    error: Float[Array, " *batch"],
    *,
    bias: Float[Array, " *batch"],
    given_values: int,
    draws: Float[Array, "*batch draw"] | None = None,
    sample: Sample | None = None,
) -> Estimate:
    """Returns the estimate for a user's law. `bias` is the part of `error` that is not sampling noise.

    Such a law has no start, so its position in the batch stands in for one, under the name "index".
    """
    positions = np.arange(math.prod(law.batch_shape), dtype=float).reshape(*law.batch_shape, 1)
    error = namespace(error).asarray(error)
    return Estimate(
        law=law,
        bias=shift_and_dilation(law, bias),
        error=error,
        converged=error <= DEFAULT_TOL,
        draws=draws,
        starts=positions,
        names=("index",),
        sample=sample,
        given_values=given_values,
    )


def _with_matching_labels(draws: Any, weights: Any) -> tuple[Numbers, Numbers | None]:
    """Returns both, with weights from pandas put in the order of the draws that have the same labels."""
    draws, weights = in_one_order(draws, weights)
    if is_series(weights) and np.ndim(draws) == 2 and is_pandas(draws):
        _, weights = in_one_order(draws.T, weights)  # the draws of a DataFrame are its columns
    return draws, weights


def _checked_array(name: str, values: Numbers) -> Array:
    """Returns the argument `name` as a float array, which must be finite and not empty.

    Traced values cannot raise an error, so a law that has any value that is not finite gets NaN for them all.
    """
    try:
        array = as_float(values)
    except (TypeError, ValueError) as error:
        raise InvalidLawError(f"{name} must be real numbers, equally many for each law.") from error
    if array.ndim == 0 or array.size == 0:
        raise InvalidLawError(f"{name} must have at least one value on its last axis; got shape {array.shape}.")
    if is_traced(array):
        # Sorting would move a lone NaN to the top, where quantiles would not show it.
        return jnp.where(jnp.isfinite(array).all(-1, keepdims=True), array, np.nan)
    bad_count = (~np.isfinite(array)).sum()
    if bad_count:
        raise InvalidLawError(
            f"{name} has {bad_count} NaN or infinite values among {array.size}, and none may be dropped."
        )
    return array


def _checked_weights(weights: Numbers, draws: Float[Array, "*batch draw"]) -> Array:
    """Returns the weights as an array, which has either the draws' shape, or one row for all the laws."""
    array = _checked_array("weights", weights)
    if array.shape not in (draws.shape, draws.shape[-1:]):
        raise InvalidLawError(f"weights has shape {array.shape}, and needs one for each of the draws: {draws.shape}.")
    if not is_traced(draws, array) and (array.min() < 0 or array.max(-1).min() == 0):
        raise InvalidLawError("weights must be at least 0, and not all 0. For log weights, give exp(w - w.max()).")
    return array


def _weighted_law(draws: Float[Array, "*batch draw"], weights: Array) -> tuple[QuantileFunction, int]:
    """Returns the law of weighted draws, and the number of unweighted draws that would have its error.

    That number cannot depend on traced values, so for those it is the number of draws.
    """
    xp = namespace(draws, weights)
    count = draws.shape[-1]
    order = xp.argsort(draws, axis=-1)
    ordered = xp.take_along_axis(draws, order, -1)
    ordered_weights = xp.take_along_axis(xp.broadcast_to(weights, draws.shape), order, -1)
    ordered_weights = ordered_weights / ordered_weights.max(-1, keepdims=True)  # so that their sum cannot overflow
    running_weight = xp.cumsum(xp.concatenate([0 * ordered_weights[..., :1], ordered_weights], -1), -1)
    total_weight = running_weight[..., -1:]
    edges = running_weight / total_weight
    # The rest runs on the host, so traced draws each stay an atom.
    if xp is not np:
        return QuantileFunction(edges, ordered, ordered), count

    # A draw with no weight must not be the law's lowest or highest return, so it moves onto a neighbour with weight.
    has_weight = ordered_weights > 0
    lowest = np.where(has_weight, ordered, np.inf).min(-1, keepdims=True)
    ordered = np.maximum.accumulate(np.where(has_weight, ordered, lowest), -1)

    # A cell that is not quite flat keeps a lone draw with a large weight from counting as an atom. An atom takes
    # two equal draws that have weight, or else the only draw that has any. `density.atoms` relies on this.
    # `weighted_before[k]` counts the draws with weight among the first `k`. The draws equal to a given one have the
    # ranks from `first_tie` up to `after_ties`, so `weighted_ties` counts those of them that have weight.
    weighted_before = np.cumsum(np.concatenate([0 * has_weight[..., :1], has_weight], -1), -1)
    first_tie = np.asarray(count_below(ordered, ordered, inclusive=False))
    after_ties = np.asarray(count_below(ordered, ordered, inclusive=True))
    weighted_ties = np.take_along_axis(weighted_before, after_ties, -1)
    weighted_ties -= np.take_along_axis(weighted_before, first_tie, -1)
    is_atom = (weighted_ties > 1) | (weighted_before[..., -1:] == 1)
    low = np.where(is_atom, ordered, np.nextafter(ordered, -np.inf))
    law = rebinned(QuantileFunction(edges, low, ordered), MOST_CELLS)
    return law, _effective_count(ordered, ordered_weights / total_weight, edges[..., 1:-1])


def _effective_count(
    ordered: Float[np.ndarray, "*batch draw"],
    weights: Float[np.ndarray, "*batch draw"],
    levels: Float[np.ndarray, "*batch gap"],
) -> int:
    """Returns the number of unweighted draws whose CDF has the same integrated standard error as the weighted CDF.

    With weights `w` that sum to 1, the weighted CDF `F(z)` has the variance `Σ w² (1{draw <= z} - F)²`. That of `n`
    unweighted draws has `F (1 - F) / n`. `levels` is `F` between neighbouring draws. A batch gets its least number.

    `Sample.count` is one number for the whole batch, and the least one understates no law's error.
    """
    running_squares = np.cumsum(weights**2, -1)
    squares_below = running_squares[..., :-1]
    squares_above = running_squares[..., -1:] - squares_below
    variance = (1 - levels) ** 2 * squares_below + levels**2 * squares_above
    gaps = np.diff(ordered)
    weighted_error = (root(variance) * gaps).sum(-1)
    error_of_one_draw = (root(levels * (1 - levels)) * gaps).sum(-1)
    # A point mass has neither error, and gets the usual effective sample size, `1 / Σ w²`.
    root_of_count = divide(error_of_one_draw, weighted_error, otherwise=1 / running_squares[..., -1] ** 0.5)
    return max(round(np.min(root_of_count) ** 2), 1)


def law_of_distribution(name: str, distribution: Any) -> QuantileFunction | None:
    """Returns the law, or the batch of laws, of a distribution that the user gave as the argument `name`.

    A distribution is NumPyro's, or any object with a method `quantile`, `ppf` or `icdf`. Anything else gives `None`.
    """
    is_numpyro = hasattr(distribution, "log_prob") and hasattr(distribution, "batch_shape")
    if is_numpyro:
        if distribution.event_shape:
            raise ValueError(f"{name} draws arrays of shape {distribution.event_shape}, and a return is one number.")
        with jax.enable_x64(True):
            return _from_numpyro(distribution)
    if hasattr(distribution, "__array__"):  # a pandas Series has a method `quantile` too, but it holds draws
        return None
    for method in ("quantile", "ppf", "icdf"):
        quantile = getattr(distribution, method, None)
        if quantile:
            # One level broadcasts against the parameters, so the result shows the batch's shape.
            medians = np.asarray(quantile(np.array([0.5])))
            # A single median is taken as one law with no batch, since the level's own axis gives it the shape `(1,)`.
            batch_axes = medians.ndim if medians.size > 1 else 0
            return _from_broadcasting_quantile(quantile, batch_axes)
    return None


def _from_broadcasting_quantile(quantile: Callable[[np.ndarray], Any], batch_axes: int) -> QuantileFunction:
    """Returns the laws of a quantile function whose levels broadcast against so many last axes, as SciPy's do."""

    def with_levels_last(levels: np.ndarray) -> np.ndarray:
        column = levels.reshape((-1,) + (1,) * batch_axes)
        return np.moveaxis(quantile(column), 0, -1)

    return from_quantile_function(with_levels_last)


def _from_numpyro(distribution: "Distribution") -> QuantileFunction:
    """Returns the laws of a NumPyro distribution, from the most exact description that it implements.

    For a continuous one that is its quantile function, or else its CDF. For a discrete one it is its masses. The last
    resort for both is draws.
    """
    batch_axes = len(distribution.batch_shape)
    with contextlib.suppress(*_MISSING_METHOD):
        if not distribution.is_discrete:
            return _from_broadcasting_quantile(distribution.icdf, batch_axes)

    # Draws are needed in all the remaining cases: they also centre the bisection, and show which integers to list.
    count = max(_BATCH_DRAWS // math.prod(distribution.batch_shape), _FEWEST_DRAWS)
    draws = np.asarray(distribution.sample(jax.random.key(0), (count,)), float)
    with contextlib.suppress(*_MISSING_METHOD):
        if not distribution.is_discrete:
            median = np.median(draws, axis=0)
            return _from_broadcasting_quantile(lambda levels: _inverse_cdf(distribution, levels, median), batch_axes)
        extent = np.ptp(draws)
        if extent < count / _DRAWS_PER_INTEGER:
            integers = np.arange(draws.min() - extent - _INTEGER_MARGIN, draws.max() + extent + _INTEGER_MARGIN)
            return _from_integer_masses(distribution, integers)
    return from_draws(np.moveaxis(draws, 0, -1))


def _from_integer_masses(distribution: "Distribution", integers: Float[np.ndarray, " place"]) -> QuantileFunction:
    """Returns the laws of a discrete distribution, restricted to these integers, with an atom at each."""
    batch_shape = distribution.batch_shape
    places = integers.astype(int)
    column = places.reshape((-1,) + (1,) * len(batch_shape))
    is_in_support = np.broadcast_to(distribution.support(column), (len(places), *batch_shape))
    # `log_prob` may be NaN outside the support, so it is asked about the first valid place instead, and then masked.
    first_valid = places[is_in_support.argmax(0)]
    valid_places = np.where(is_in_support, column, first_valid)
    masses = np.exp(distribution.log_prob(valid_places)) * is_in_support
    totals = np.moveaxis(np.cumsum(masses, axis=0, dtype=float), 0, -1)
    edges = np.insert(totals / totals[..., -1:], 0, 0, axis=-1)
    atoms = np.broadcast_to(places.astype(float), totals.shape)
    return QuantileFunction(edges, atoms, atoms)


def _inverse_cdf(distribution: "Distribution", levels: np.ndarray, median: np.ndarray) -> jax.Array:
    """Returns the quantiles at these levels, by bisection on the CDF, given a rough median.

    It bisects in `t`, where the return is `median + unit * sinh(t)`. That scale is logarithmic far from the median, so
    one bracket serves a law of any width.
    """
    unit = _BISECTION_UNIT * (abs(median) + _LEAST_MAGNITUDE)

    def halve(iteration: jax.Array, low: jax.Array) -> jax.Array:
        """Returns the lower end of the half of the bracket that holds the quantile."""
        # The bracket is `2 * _BISECTION_LIMIT / 2**iteration` wide for every level, so only its lower end is carried.
        middle = low + _BISECTION_LIMIT / 2.0**iteration
        z = median + unit * jnp.sinh(middle)
        # Outside the support the CDF may be NaN. There `z` is too low just if it is below the median.
        is_too_low = jnp.where(distribution.support(z), distribution.cdf(z) < levels, middle < 0)
        return jnp.where(is_too_low, middle, low)

    lowest = -_BISECTION_LIMIT + 0 * (levels + median)  # the second term gives it the result's shape
    return median + unit * jnp.sinh(jax.lax.fori_loop(0, _BISECTIONS, halve, lowest))
