"""Laws from a user's own draws or quantiles, with the error that those alone reveal."""

import math
from typing import Any

import numpy as np

from sdeprob.arrays import Array, as_float, divide, is_traced, namespace, root
from sdeprob.errors import InvalidLawError
from sdeprob.labels import in_one_order, is_pandas, is_series
from sdeprob.laws.empirical import MOST_CELLS, from_draws, from_particles, rebinned
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import QuantileFunction, relative, stretches, wasserstein
from sdeprob.laws.statistics import Sample, sampling_distance
from sdeprob.refinement import DEFAULT_TOL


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
    xp, count = namespace(quantiles), quantiles.shape[-1]
    law, fewer = from_particles(xp.sort(quantiles, axis=-1)), -(-count // 2)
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
    error, shifts = namespace(error).asarray(error), stretches(law, bias)
    return Estimate(
        law, shifts, error, error <= DEFAULT_TOL, draws, index, ("index",), None, sample, given_values=values
    )


def _weighted(draws: Array, weights: Any) -> tuple[QuantileFunction, int]:
    """The law, and the number of unweighted draws that would have its error."""
    weights = _checked("weights", weights)
    xp, count = namespace(draws, weights), draws.shape[-1]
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
    squares, levels = np.cumsum((shares / totals[..., -1:]) ** 2, -1), edges[..., 1:-1]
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
