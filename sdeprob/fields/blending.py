"""Interpolating between the laws at nearby starts.

The laws of a stencil are first put on common levels, and on common returns. A blend is then a weighted sum, so the
many points that share a stencil share nearly all of the work.
"""

import numpy as np

from sdeprob.laws.empirical import on_levels
from sdeprob.laws.quantiles import QuantileFunction, concatenated, mean_magnitude, wasserstein

_KEPT = 8  # of each law's heaviest atoms, and of its widest gaps
FURTHER_CELLS = 3 * 4 * _KEPT  # that a blend needs for those


def blended(
    laws: QuantileFunction, stencils: np.ndarray, weights: np.ndarray, cruder: np.ndarray, cells: int
) -> tuple[QuantileFunction, np.ndarray]:
    """For each point, one law from its stencil of `laws[stencil, node]`, and its W₁ error as `cruder` weights show it.

    Quantiles interpolate a law that slides, and CDFs one whose mass moves between fixed places.
    Each law takes the way on which the two sets of weights agree better.
    """
    sliding, fixed = on_levels(laws, _common_levels(laws, cells)), _on_returns(laws, _common_returns(laws, cells))
    lost = [wasserstein(one, laws) for one in (sliding, fixed)]
    parts, errors = [], []
    for block in np.array_split(np.arange(len(stencils)), len(stencils) * cells // 2**15 + 1):
        own, both = stencils[block], (weights[block], cruder[block])
        results = by_quantiles(sliding.map(lambda array, own=own: array[own]), *both), _by_cdfs(fixed, own, *both)  # type: ignore[misc]
        found = [error + (abs(both[0]) * one[own]).sum(-1) for (_, error), one in zip(results, lost, strict=True)]
        slides = (found[0] <= found[1])[:, None]
        parts.append(QuantileFunction(*map(np.where, [slides] * 3, results[0][0], results[1][0])))
        errors.append(np.minimum(*found))
    return concatenated(parts), np.concatenate(errors)


def by_quantiles(
    laws: QuantileFunction, weights: np.ndarray, cruder: np.ndarray
) -> tuple[QuantileFunction, np.ndarray]:
    """From `[point, node]` laws, whose nodes have the same levels."""
    edges = laws.edges[:, 0]
    (low, low_miss), (high, high_miss) = (_summed(ends, weights, cruder) for ends in laws[1:])
    ends = np.maximum.accumulate(np.stack([low, high], -1).reshape(len(low), -1), -1)
    misses = 1.5 * mean_magnitude(low_miss, high_miss) + (ends[:, ::2] - low + ends[:, 1::2] - high) / 2
    low, high = ends[:, ::2], ends[:, 1::2]
    if (is_flat := low == high).any():
        # Keeping the sum in order flattens stretches too. Only what is an atom at every node is one between them.
        is_atom = (laws.low == laws.high).all(1)
        below = np.maximum.accumulate(np.where(is_atom, low, -np.inf), -1)
        above = np.minimum.accumulate(np.where(is_atom, low, np.inf)[:, ::-1], -1)[:, ::-1]
        low = np.where(is_flat & (below != low) & (above != low), np.nextafter(low, -np.inf), low)
    return QuantileFunction(edges, low, high), (np.diff(edges) * misses).sum(-1)


def _by_cdfs(
    laws: QuantileFunction, stencils: np.ndarray, weights: np.ndarray, cruder: np.ndarray
) -> tuple[QuantileFunction, np.ndarray]:
    levels, misses = _summed(laws.edges[stencils], weights, cruder)
    rising, low, high = np.maximum.accumulate(levels, -1).clip(0, 1), laws.low[stencils, 0], laws.high[stencils, 0]
    misses = 1.5 * abs(misses) + abs(rising - levels)
    rising[:, 0], rising[:, -1] = 0, 1
    return QuantileFunction(rising, low, high), ((high - low) * (misses[:, 1:] + misses[:, :-1])).sum(-1) / 2


def _summed(values: np.ndarray, weights: np.ndarray, cruder: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """And how far the cruder sum is from it. It starts from one of the terms, so that an atom keeps its very place."""
    sums = np.stack([weights, cruder - weights], 1) @ (values - values[:, :1])
    return values[:, 0] + sums[:, 0], sums[:, 1]


def _common_levels(laws: QuantileFunction, cells: int) -> np.ndarray:
    atoms, gaps = _largest(laws.mass * (laws.low == laws.high)), _largest(laws.low[..., 1:] - laws.high[..., :-1])
    kept = np.take_along_axis(laws.edges, np.concatenate([atoms, atoms + 1, gaps + 1], -1), -1)
    return np.broadcast_to(_thinned(laws.edges, kept, cells + 1)[:, None], (*laws.batch_shape, cells + 1))


def _common_returns(laws: QuantileFunction, cells: int) -> np.ndarray:
    """An atom's place comes twice."""
    atoms, gaps = _largest(laws.mass * (laws.low == laws.high)), _largest(laws.low[..., 1:] - laws.high[..., :-1])
    kept = [np.take_along_axis(*pair, -1) for pair in ((laws.low, atoms), (laws.high, atoms), (laws.high, gaps))]
    return _thinned(np.concatenate(laws[1:], -1), np.concatenate(kept, -1), cells + 1)


def _on_returns(laws: QuantileFunction, knots: np.ndarray) -> QuantileFunction:
    is_before_an_atom = np.diff(knots, append=np.inf) == 0
    sides = np.where(is_before_an_atom, np.nextafter(knots, -np.inf), knots)[:, None]
    levels = laws.cdf(np.broadcast_to(sides, (*laws.batch_shape, knots.shape[-1])))
    levels[..., 0] = 0
    knots = np.broadcast_to(knots[:, None], levels.shape)
    return QuantileFunction(levels, knots[..., :-1], knots[..., 1:])


def _largest(sizes: np.ndarray) -> np.ndarray:
    return np.argsort(-sizes, -1, kind="stable")[..., :_KEPT]


def _thinned(values: np.ndarray, kept: np.ndarray, count: int) -> np.ndarray:
    """For each stencil, so many in order: those to be kept, and others of evenly spaced rank from first to last."""
    values, kept = (np.sort(one.reshape(len(one), -1)) for one in (values, kept))
    ranks = np.rint(np.linspace(0, values.shape[-1] - 1, count - kept.shape[-1])).astype(int)
    return np.sort(np.c_[values[:, ranks], kept])
