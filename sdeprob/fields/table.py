"""Laws at a lattice of times and starts, and between them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sdeprob.fields.blending import FURTHER_CELLS, blended, by_quantiles
from sdeprob.grid.mesh import stencil
from sdeprob.laws import files
from sdeprob.laws.empirical import graded_levels, on_levels
from sdeprob.laws.quantiles import QuantileFunction, concatenated, relative, wasserstein

_BLOCK = 64  # stencils blended at a time
_SMALL = 2e-4  # an error of interpolating that is not worth a slower way
_WORST = 1e6  # stands for an infinite error, which cannot be interpolated


@dataclass(frozen=True, eq=False)
class Table:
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
            law, added = self._flat.map(lambda array: array[nodes[:, 0]]), np.zeros(len(points))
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
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Table":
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
        cells, laws, added = self._flat.low.shape[-1] + FURTHER_CELLS, self._flat, np.zeros(self.errors.size)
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
                own, chosen = (first <= member) & (member < first + _BLOCK), groups[first : first + _BLOCK]
                found = QuantileFunction(*(array[chosen] for array in laws))
                parts.append(blended(found, member[own] - first, weights[own], cruder[own], cells))
            inherited = (abs(weights) * added[groups[member]]).sum(-1) / abs(weights).sum(-1)
            laws, added = concatenated([law for law, _ in parts]), inherited + np.concatenate([one for _, one in parts])
        return laws.map(lambda array: array[rows.ravel()]), added[rows.ravel()]


def _tensor_product(stencils: list[Any], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`[point, node]`: flat indices, weights and cruder weights."""
    count = len(stencils[0][0])
    nodes, weights, cruder = np.zeros((count, 1), int), np.ones((count, 1)), np.ones((count, 1))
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
