"""Graded axes, and their product."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import exprel

from sdeprob._runtime.arrays import middle_levels


class Grading(NamedTuple):
    """A relative spacing of nodes that is linear between knots."""

    knots: np.ndarray
    spacing: np.ndarray

    @classmethod
    def sharing(cls, knots: np.ndarray, shares: np.ndarray, steepest: float) -> "Grading":
        """About this share of the nodes between each two knots.

        With `n` nodes, neighbouring cells differ by a factor of at most about `exp(steepest / n)`.
        """
        wanted = np.diff(knots) / np.maximum(shares / shares.sum(), 1e-12)
        at_knots = np.sqrt(np.r_[wanted[0], wanted] * np.r_[wanted, wanted[-1]])
        return cls(knots, (at_knots + steepest * abs(knots[:, None] - knots)).min(-1))

    def nodes(self, low: float, high: float, count: int, anchors: np.ndarray | tuple[()] = ()) -> np.ndarray:
        """`count` nodes from `low` to `high`, with one on each anchor between them."""
        knots = np.r_[low, self.knots[(self.knots > low) & (self.knots < high)], high]
        spacing = np.interp(knots, self.knots, self.spacing)
        growth = np.diff(np.log(spacing))
        ranks = np.r_[0, np.cumsum(np.diff(knots) / (spacing[:-1] * exprel(growth)))]

        fixed = np.unique(np.r_[low, [anchor for anchor in anchors if low < anchor < high][: count // 4], high])
        piece = np.minimum(np.searchsorted(knots, fixed, "right"), len(growth)) - 1
        there = np.log(np.interp(fixed, knots, spacing) / spacing[piece])
        fixed_ranks = ranks[piece] + (fixed - knots[piece]) / (spacing[piece] * exprel(there))
        order = np.arange(len(fixed))
        spare = np.rint(fixed_ranks / ranks[-1] * (count - 1)).astype(int) - order
        places = np.minimum(np.maximum.accumulate(spare), count - len(fixed)) + order

        wanted = np.interp(np.arange(count), places, fixed_ranks)
        piece = np.minimum(np.searchsorted(ranks, wanted, "right"), len(growth)) - 1
        beyond = wanted - ranks[piece]
        nodes = knots[piece] + spacing[piece] * beyond * exprel(growth[piece] * beyond / np.diff(ranks)[piece])
        nodes[places] = fixed
        return nodes


@dataclass(frozen=True)
class Mesh:
    """Nodes are numbered with the last axis fastest.

    Attributes:
        breaks: For each axis, the positions across which a solution may not be smooth.
    """

    axes: tuple[np.ndarray, ...]
    breaks: tuple[np.ndarray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def indices(self) -> np.ndarray:
        return np.indices(self.shape).reshape(len(self.axes), -1).T

    @cached_property
    def points(self) -> np.ndarray:
        return self.at(self.indices)

    def at(self, indices: np.ndarray) -> np.ndarray:
        return np.stack([axis[index] for axis, index in zip(self.axes, indices.T, strict=True)], axis=-1)

    def number(self, indices: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index(tuple(indices.T), self.shape)

    def samples(self, count: int) -> np.ndarray:
        """Points spread evenly over each node's cell, half on each side: `count ** d` for each node in turn."""
        offsets = middle_levels(count) - 0.5
        index = np.indices((count,) * len(self.axes)).reshape(len(self.axes), -1)
        columns = [
            np.interp(self.indices[:, which, None] + offsets[index[which]], np.arange(len(axis)), axis)
            for which, axis in enumerate(self.axes)
        ]
        return np.stack(columns, axis=-1).reshape(-1, len(self.axes))

    def interpolation(self, points: np.ndarray, width: int = 4, *, one_sided: bool = False) -> sparse.csr_array:
        """The matrix from values at nodes to values at points, by polynomials through `width` nodes an axis.

        No polynomial crosses a break. With `one_sided`, a node on a break serves only a point on it.
        """
        stencils = [
            stencil(axis, breaks, column, width, one_sided=one_sided)
            for axis, breaks, column in zip(self.axes, self.breaks, points.T, strict=True)
        ]
        columns = np.zeros((len(points), 1), int)
        for size, (index, _) in zip(self.shape, stencils, strict=True):
            columns = (columns[:, :, None] * size + index[:, None]).reshape(len(points), -1)
        weights = reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), [w for _, w in stencils])
        rows = np.repeat(np.arange(len(points)), columns.shape[1])
        return sparse.csr_array((weights.ravel(), (rows, columns.ravel())), (len(points), self.size))


def stencil(
    axis: np.ndarray, breaks: np.ndarray, places: np.ndarray, width: int, *, one_sided: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """For each place, the indices of nearby nodes and their Lagrange weights."""
    places = np.clip(places, axis[0], axis[-1])
    cell = np.clip(np.searchsorted(axis, places, "right") - 1, 0, max(len(axis) - 2, 0))
    # The nodes depend only on the cell, and on whether the place is past the cell's first node.
    kind = 2 * cell + (places > axis[cell])
    (left, is_past) = np.divmod(np.arange(2 * max(len(axis) - 1, 1)), 2)
    ends = np.unique(np.r_[0, np.flatnonzero(np.isin(axis, breaks)), max(len(axis) - 1, 1)])
    piece = np.searchsorted(ends, left, "right")
    first = ends[piece - 1]
    last = np.minimum(ends[piece], len(axis) - 1)
    if one_sided:
        has_room = last - first > 2
        first = first + (has_room & (first > 0) & ((left > first) | (is_past > 0)))
        last = last - (has_room & (last < len(axis) - 1))
    index = np.maximum(np.minimum(left - (width - 2) // 2, last - width + 1), first)[:, None] + np.arange(width)
    is_used = index <= last[:, None]
    index = np.minimum(index, last[:, None])
    nodes = axis[index]
    is_other = is_used[:, None] & is_used[:, :, None] & ~np.eye(width, dtype=bool)
    scale = is_used / np.where(is_other, nodes[:, :, None] - nodes[:, None], 1).prod(-1)
    away = [np.where(is_used[kind, slot], places - nodes[kind, slot], 1) for slot in range(width)]
    weights = [math.prod(away[:slot] + away[slot + 1 :], start=scale[kind, slot]) for slot in range(width)]
    return index[kind], np.stack(weights, axis=-1)
