"""Laws at a lattice of times and starts, and between them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sdeprob.laws import files
from sdeprob.laws.empirical import graded_levels, on_levels
from sdeprob.laws.quantiles import QuantileFunction, concatenated, mean_magnitude, relative, wasserstein
from sdeprob.pde.mesh import stencil

_BLOCK = 64  # stencils blended at a time
_SMALL = 2e-4  # an error of interpolating that is not worth a slower way
_WORST = 1e6  # stands for an infinite error, which cannot be interpolated


@dataclass(frozen=True, eq=False)
class LawTable:
    """The first axis is time.

    Attributes:
        breaks: For each axis, the places across which a law may not be smooth.
    """

    axes: tuple[np.ndarray, ...]
    breaks: tuple[np.ndarray, ...]
    laws: QuantileFunction
    errors: np.ndarray

    def at(self, points: np.ndarray) -> tuple[QuantileFunction, np.ndarray, np.ndarray]:
        """The law at each row; its error as solved; and the error of interpolating."""
        stencils = [_weights(*each) for each in zip(self.axes, self.breaks, points.T, strict=True)]
        nodes, weights, cruder = _tensor_product(stencils, self.errors.shape)
        solved = (abs(weights) * self._absolute_errors[nodes]).sum(-1) / abs(weights).sum(-1)
        if nodes.shape[-1] == 1:
            law = self._flat.map(lambda array: array[nodes[:, 0]])
            added = np.zeros(len(points))
        else:
            law, added = self._by_quantiles(nodes, weights, cruder)
            if (is_rough := ~(added <= np.maximum(_SMALL * law.scale(), solved / 4))).any():
                rough, added[is_rough] = self._axis_by_axis([[part[is_rough] for part in one] for one in stencils])
                rows = np.where(is_rough, len(points) + np.cumsum(is_rough) - 1, np.arange(len(points)))
                law = concatenated([law, rough]).map(lambda array: array[rows])
        scale = law.scale()
        return law, relative(solved, scale), relative(added, scale)

    def variables(self) -> files.Variables:
        dims = [f"axis_{axis}" for axis in range(len(self.axes))]
        variables = {**files.law_arrays(self.laws, dims), "error": (dims, self.errors)}
        for dim, nodes, breaks in zip(dims, self.axes, self.breaks, strict=True):
            variables[f"{dim}_nodes"] = ([dim], nodes)
            variables[f"{dim}_is_break"] = ([dim], np.isin(nodes, breaks).astype("i1"))
        return variables

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "LawTable":
        axes = tuple(arrays[f"axis_{axis}_nodes"] for axis in range(arrays["error"].ndim))
        breaks = tuple(nodes[arrays[f"axis_{axis}_is_break"] > 0] for axis, nodes in enumerate(axes))
        return cls(axes, breaks, QuantileFunction(arrays["edges"], arrays["low"], arrays["high"]), arrays["error"])

    @cached_property
    def _flat(self) -> QuantileFunction:
        return self.laws.map(lambda array: array.reshape(-1, array.shape[-1]))

    @cached_property
    def _absolute_errors(self) -> np.ndarray:
        return np.minimum(self.errors.ravel(), _WORST) * self._flat.scale()

    def _by_quantiles(self, nodes: np.ndarray, weights: np.ndarray, cruder: np.ndarray) -> tuple[Any, np.ndarray]:
        """The quick way, on the same levels for all. It would blur an atom, so there its error is infinite."""
        used, nodes = np.unique(nodes, return_inverse=True)
        laws = self._flat.map(lambda array: array[used])
        has_atom = ((laws.low == laws.high) * laws.mass > 1e-9).any(-1)
        even = on_levels(laws, laws.for_each_law(graded_levels(laws.low.shape[-1])))
        lost = np.where(has_atom, np.inf, 0.0)
        lost[~has_atom] = wasserstein(*(one.map(lambda array: array[~has_atom]) for one in (even, laws)))
        blocks = np.array_split(np.arange(len(nodes)), nodes.size * laws.low.shape[-1] // 2**18 + 1)
        parts = [
            by_quantiles(
                QuantileFunction(even.edges[nodes[at, :1]], even.low[nodes[at]], even.high[nodes[at]]),
                weights[at],
                cruder[at],
            )
            for at in blocks
            if len(at)
        ]
        added = np.concatenate([error for _, error in parts]) + lost[nodes].max(-1)
        return concatenated([law for law, _ in parts]), added

    def _axis_by_axis(self, stencils: list[Any]) -> tuple[QuantileFunction, np.ndarray]:
        """Time comes first. Points that share their place on the axes so far share those blends."""
        cells = self._flat.low.shape[-1] + FURTHER_CELLS
        laws = self._flat
        added = np.zeros(self.errors.size)
        rows = _tensor_product(stencils, self.errors.shape)[0]
        for _, weights, cruder in stencils:
            count, width = weights.shape
            rows = rows.reshape(count, width, -1).swapaxes(1, 2)
            if width == 1:
                continue
            both = np.broadcast_to(np.c_[weights, cruder][:, None], (*rows.shape[:2], 2 * width))
            asked, rows = np.unique(
                np.concatenate([rows, both], -1).reshape(-1, 3 * width), axis=0, return_inverse=True
            )
            sources, weights, cruder = np.split(asked, 3, axis=1)
            groups, member = np.unique(sources.astype(int), axis=0, return_inverse=True)
            parts = []
            for first in range(0, len(groups), _BLOCK):
                own = (first <= member) & (member < first + _BLOCK)
                chosen = groups[first : first + _BLOCK]
                found = QuantileFunction(*(array[chosen] for array in laws))
                parts.append(blended(found, member[own] - first, weights[own], cruder[own], cells))
            inherited = (abs(weights) * added[groups[member]]).sum(-1) / abs(weights).sum(-1)
            laws = concatenated([law for law, _ in parts])
            added = inherited + np.concatenate([one for _, one in parts])
        return laws.map(lambda array: array[rows.ravel()]), added[rows.ravel()]


def _tensor_product(stencils: list[Any], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`[point, node]`: flat indices, weights and cruder weights."""
    count = len(stencils[0][0])
    nodes = np.zeros((count, 1), int)
    weights = np.ones((count, 1))
    cruder = np.ones((count, 1))
    for (index, own, own_cruder), size in zip(stencils, shape, strict=True):
        nodes = (size * nodes[..., None] + index[:, None]).reshape(count, -1)
        weights = (weights[..., None] * own[:, None]).reshape(count, -1)
        cruder = (cruder[..., None] * own_cruder[:, None]).reshape(count, -1)
    return nodes, weights, cruder


def _weights(axis: np.ndarray, breaks: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Indices of nearby nodes, their cubic weights, and their quadratic ones."""
    if np.isin(places, axis).all():
        return np.searchsorted(axis, places)[:, None], np.ones((len(places), 1)), np.ones((len(places), 1))
    (index, weights), (fewer, cruder) = (stencil(axis, breaks, places, width) for width in (4, 3))
    slots = (fewer - index[:, :1])[..., None] == np.arange(4)
    return index, weights, (cruder[..., None] * slots).sum(1)


# MERGED:
# Interpolating between the laws at nearby starts.
#
# The laws of a stencil are first put on common levels, and on common returns. A blend is then a weighted sum, so the
# many points that share a stencil share nearly all of the work.


_KEPT = 8  # of each law's heaviest atoms, and of its widest gaps
FURTHER_CELLS = 3 * 4 * _KEPT  # that a blend needs for those


def blended(
    laws: QuantileFunction, stencils: np.ndarray, weights: np.ndarray, cruder: np.ndarray, cells: int
) -> tuple[QuantileFunction, np.ndarray]:
    """For each point, one law from its stencil of `laws[stencil, node]`, and its W₁ error as `cruder` weights show it.

    Quantiles interpolate a law that slides, and CDFs one whose mass moves between fixed places.
    Each law takes the way on which the two sets of weights agree better.
    """
    sliding = on_levels(laws, _common_levels(laws, cells))
    fixed = _on_returns(laws, _common_returns(laws, cells))
    lost = [wasserstein(one, laws) for one in (sliding, fixed)]
    parts = []
    errors = []
    for block in np.array_split(np.arange(len(stencils)), len(stencils) * cells // 2**15 + 1):
        own = stencils[block]
        both = (weights[block], cruder[block])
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
    low = ends[:, ::2]
    high = ends[:, 1::2]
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
    rising = np.maximum.accumulate(levels, -1).clip(0, 1)
    low = laws.low[stencils, 0]
    high = laws.high[stencils, 0]
    misses = 1.5 * abs(misses) + abs(rising - levels)
    rising[:, 0] = 0
    rising[:, -1] = 1
    return QuantileFunction(rising, low, high), ((high - low) * (misses[:, 1:] + misses[:, :-1])).sum(-1) / 2


def _summed(values: np.ndarray, weights: np.ndarray, cruder: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """And how far the cruder sum is from it. It starts from one of the terms, so that an atom keeps its very place."""
    sums = np.stack([weights, cruder - weights], 1) @ (values - values[:, :1])
    return values[:, 0] + sums[:, 0], sums[:, 1]


def _common_levels(laws: QuantileFunction, cells: int) -> np.ndarray:
    atoms = _largest(laws.mass * (laws.low == laws.high))
    gaps = _largest(laws.low[..., 1:] - laws.high[..., :-1])
    kept = np.take_along_axis(laws.edges, np.concatenate([atoms, atoms + 1, gaps + 1], -1), -1)
    return np.broadcast_to(_thinned(laws.edges, kept, cells + 1)[:, None], (*laws.batch_shape, cells + 1))


def _common_returns(laws: QuantileFunction, cells: int) -> np.ndarray:
    """An atom's place comes twice."""
    atoms = _largest(laws.mass * (laws.low == laws.high))
    gaps = _largest(laws.low[..., 1:] - laws.high[..., :-1])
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
