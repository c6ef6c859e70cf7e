"""Interpolating between the laws at nearby starts."""

import numpy as np

from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction, padded, wasserstein


def blended(laws: QuantileFunction, weights: np.ndarray, cruder: np.ndarray) -> tuple[QuantileFunction, np.ndarray]:
    """One law from those on the last batch axis, and its W₁ error as `cruder` weights show it.

    Quantiles interpolate a law that slides, and CDFs one whose mass moves between fixed places.
    Each law takes the way on which the two sets of weights agree better.
    """
    cells, both = laws.low.shape[-1], np.array([weights, cruder])[..., None]
    results, errors = [], []
    for fine, crude in (_by_quantiles(laws, both), _by_cdfs(laws, both)):
        results.append(padded(rebinned(fine, cells), cells))
        errors.append(1.5 * wasserstein(fine, crude) + wasserstein(fine, results[-1]))
    slides = errors[0] <= errors[1]
    chosen = (np.where(slides[..., None], *arrays) for arrays in zip(*results, strict=True))
    return QuantileFunction(*chosen), np.minimum(*errors)


def _by_quantiles(laws: QuantileFunction, weights: np.ndarray) -> list[QuantileFunction]:
    edges = np.sort(laws.edges.reshape(*laws.batch_shape[:-1], -1))
    mass = np.diff(edges)
    early, late = (laws.quantile(_for_each(laws, edges[..., :-1] + share * mass)) for share in (0.25, 0.75))
    ends = np.stack([early - (late - early) / 2, late + (late - early) / 2], axis=-1).reshape(*laws.batch_shape, -1)
    return [QuantileFunction(edges, sums[..., ::2], sums[..., 1::2]) for sums in _rising_sums(ends, weights)]


def _by_cdfs(laws: QuantileFunction, weights: np.ndarray) -> list[QuantileFunction]:
    knots = np.sort(np.concatenate([laws.low, laws.high], -1).reshape(*laws.batch_shape[:-1], -1)).repeat(2, -1)
    sides = np.where(np.arange(knots.shape[-1]) % 2, knots, np.nextafter(knots, -np.inf))
    levels = np.clip(_rising_sums(laws.cdf(_for_each(laws, sides)), weights), 0, 1)
    levels[..., 0], levels[..., -1] = 0, 1
    return [QuantileFunction(edges, knots[..., :-1], knots[..., 1:]) for edges in levels]


def _for_each(laws: QuantileFunction, values: np.ndarray) -> np.ndarray:
    return np.broadcast_to(values[..., None, :], (*laws.batch_shape, values.shape[-1]))


def _rising_sums(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Summed from one of the terms, so that equal terms, as of an atom, give that very number."""
    return np.maximum.accumulate(values[..., 0, :] + (weights * (values - values[..., :1, :])).sum(-2), axis=-1)
