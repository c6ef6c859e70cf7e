"""Laws from a user's own draws or quantiles, with the error that those alone reveal."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, as_float, divide, is_traced, namespace, root
from sdeprob._runtime.labels import in_one_order, is_pandas, is_series
from sdeprob.errors import InvalidLawError
from sdeprob.laws.empirical import MOST_CELLS, from_draws, from_particles, from_quantile_function, rebinned
from sdeprob.laws.estimate import DEFAULT_TOL, Estimate
from sdeprob.laws.quantiles import QuantileFunction, relative, stretches, wasserstein
from sdeprob.laws.statistics import Sample, sampling_distance


def of_draws(draws: Any, weights: Any) -> Estimate:
    draws, weights = in_one_order(draws, weights)
    if is_series(weights) and np.ndim(draws) == 2 and is_pandas(draws):
        weights = in_one_order(draws.T, weights)[1]
    draws = _checked("draws", draws)
    law, count = (from_draws(draws), draws.shape[-1]) if weights is None else _weighted(draws, weights)
    error = relative(sampling_distance(law, count), law.scale())
    return _estimate(law, error, 0 * error, draws if weights is None else None, Sample(count), draws.shape[-1])


def of_quantiles(quantiles: Any) -> Estimate:
    quantiles = _checked("quantiles", quantiles)
    xp = namespace(quantiles)
    count = quantiles.shape[-1]
    law = from_particles(xp.sort(quantiles, axis=-1))
    fewer = -(-count // 2)
    # Half as many would have twice the error, so the distance to them is the error of these.
    totals = law.integral(law.for_each_law(np.linspace(0, 1, fewer + 1)), law.median())
    coarse = from_particles(xp.sort(law.median()[..., None] + fewer * xp.diff(totals), axis=-1))
    error = relative(wasserstein(law, coarse), law.scale())
    return _estimate(law, error, error, None, None, count)


def of_an_exact_law(law: QuantileFunction) -> Estimate:
    return _estimate(law, np.zeros(law.batch_shape), np.zeros(law.batch_shape), None, None, law.low.shape[-1])


def _estimate(
    law: QuantileFunction, error: Array, bias: Array, draws: Array, sample: Sample | None, values: int
) -> Estimate:
    index = np.arange(math.prod(law.batch_shape), dtype=float).reshape(*law.batch_shape, 1)
    error = namespace(error).asarray(error)
    shifts = stretches(law, bias)
    return Estimate(
        law, shifts, error, error <= DEFAULT_TOL, draws, index, ("index",), None, sample, given_values=values
    )


def _weighted(draws: Array, weights: Any) -> tuple[QuantileFunction, int]:
    """The law, and the number of unweighted draws that would have its error."""
    weights = _checked("weights", weights)
    xp = namespace(draws, weights)
    count = draws.shape[-1]
    if weights.shape not in (draws.shape, draws.shape[-1:]):
        raise InvalidLawError(f"weights has shape {weights.shape}, and needs one for each of the draws: {draws.shape}.")
    if xp is np and not (weights.min() >= 0 and weights.max(-1).min() > 0):
        raise InvalidLawError("weights must be at least 0, and not all 0. For log weights, give exp(w - w.max()).")
    order = xp.argsort(draws, axis=-1)
    ordered, shares = (xp.take_along_axis(xp.broadcast_to(one, draws.shape), order, -1) for one in (draws, weights))
    shares = shares / shares.max(-1, keepdims=True)
    totals = xp.cumsum(xp.concatenate([0 * shares[..., :1], shares], -1), -1)
    edges = totals / totals[..., -1:]
    if xp is not np:
        return QuantileFunction(edges, ordered, ordered), count
    # A draw with no weight must not be the law's lowest or highest return.
    lowest = np.where(shares > 0, ordered, np.inf).min(-1, keepdims=True)
    ordered = np.maximum.accumulate(np.where(shares > 0, ordered, lowest), -1)
    # The variance of a self-normalised CDF is `Σ w² (1{draw ≤ z} - F)²`.
    squares = np.cumsum((shares / totals[..., -1:]) ** 2, -1)
    levels = edges[..., 1:-1]
    variance = (1 - levels) ** 2 * squares[..., :-1] + levels**2 * (squares[..., -1:] - squares[..., :-1])
    own, plain = ((root(one) * np.diff(ordered)).sum(-1) for one in (variance, levels * (1 - levels)))
    effective = max(round(np.min(divide(plain, own, 1 / squares[..., -1] ** 0.5)) ** 2), 1)
    # A cell that is not quite flat keeps a lone draw with a large weight from counting as an atom.
    is_tied = (np.diff(ordered, prepend=np.nan) == 0) | (np.diff(ordered, append=np.nan) == 0) | (count == 1)
    return rebinned(
        QuantileFunction(edges, np.where(is_tied, ordered, np.nextafter(ordered, -np.inf)), ordered), MOST_CELLS
    ), effective


def _checked(name: str, values: Any) -> Array:
    try:
        array = as_float(values)
    except (TypeError, ValueError) as error:
        raise InvalidLawError(f"{name} must be real numbers, equally many for each law.") from error
    if not (array.ndim and array.size):
        raise InvalidLawError(f"{name} must have at least one value on its last axis; got shape {array.shape}.")
    if is_traced(array):  # sorting would move NaN to the top, where quantiles would not show it
        return namespace(array).where(namespace(array).isfinite(array).all(-1, keepdims=True), array, np.nan)
    if count := (~np.isfinite(array)).sum():
        raise InvalidLawError(f"{name} has {count} NaN or infinite values among {array.size}, and none may be dropped.")
    return array


# MERGED:
# SciPy's and NumPyro's distributions as laws, with their batches.


_MISSING = (NotImplementedError, ImportError)  # NumPyro leaves some quantile functions to TensorFlow Probability
_DRAWS = 2**20  # over a batch


def from_distribution(name: str, law: Any) -> QuantileFunction | None:
    """Or `None`, if it is no distribution."""
    if hasattr(law, "log_prob") and hasattr(law, "batch_shape"):
        if law.event_shape:
            raise ValueError(f"{name} draws arrays of shape {law.event_shape}, and a return is one number.")
        with jax.enable_x64(True):
            return _from_numpyro(law)
    for method in () if hasattr(law, "__array__") else ("quantile", "ppf", "icdf"):
        if quantile := getattr(law, method, None):
            medians = np.asarray(quantile(np.array([0.5])))
            return _from_quantiles(quantile, medians.ndim * (medians.size > 1))
    return None


def _from_quantiles(quantile: Callable[[np.ndarray], Array], batch_axes: int) -> QuantileFunction:
    return from_quantile_function(lambda levels: np.moveaxis(quantile(levels.reshape(-1, *[1] * batch_axes)), 0, -1))


def _from_numpyro(law: Any) -> QuantileFunction:
    """By the first that it has of its masses, its quantiles, its CDF and its draws."""
    axes = len(law.batch_shape)
    count = max(_DRAWS // int(np.prod(law.batch_shape)), 2**14)
    with contextlib.suppress(*_MISSING):
        if not law.is_discrete:
            return _from_quantiles(law.icdf, axes)
    draws = np.asarray(law.sample(jax.random.key(0), (count,)), float)
    with contextlib.suppress(*_MISSING):
        if not law.is_discrete:
            return _from_quantiles(lambda levels: _inverted(law, levels, np.median(draws, axis=0)), axes)
        if np.ptp(draws) < count / 4:
            return _from_masses(law, np.arange(draws.min() - np.ptp(draws) - 8, draws.max() + np.ptp(draws) + 8))
    return from_draws(np.moveaxis(draws, 0, -1))


def _from_masses(law: Any, places: np.ndarray) -> QuantileFunction:
    places = places.reshape(-1, *[1] * len(law.batch_shape)).astype(int)
    is_possible = np.broadcast_to(law.support(places), (len(places), *law.batch_shape))
    possible = np.where(is_possible, places, places.ravel()[is_possible.argmax(0)])
    totals = np.moveaxis(np.cumsum(np.exp(law.log_prob(possible)) * is_possible, 0, float), 0, -1)
    cells = np.broadcast_to(places.ravel().astype(float), totals.shape)
    return QuantileFunction(np.insert(totals / totals[..., -1:], 0, 0, axis=-1), cells, cells)


def _inverted(law: Any, levels: Array, median: Array) -> Array:
    """By bisection, on a scale that is logarithmic far from the median."""
    unit = 1e-9 * (abs(median) + 1e-20)

    def halved(turn: Array, low: Array) -> Array:
        middle = low + 128 / 2.0**turn
        z = median + unit * jnp.sinh(middle)
        return jnp.where(jnp.where(law.support(z), law.cdf(z) < levels, middle < 0), middle, low)

    return median + unit * jnp.sinh(jax.lax.fori_loop(0, 48, halved, -128 + 0 * (levels + median)))
