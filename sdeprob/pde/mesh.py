"""Meshes: axes whose nodes are unevenly spaced, the product of such axes, and interpolation between their nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.special import exprel

from sdeprob._runtime.arrays import middle_levels
from sdeprob._runtime.interpolation import lagrange_weights

_LEAST_SHARE = 1e-12  # of the nodes between two knots, which keeps the spacing there finite
_NODES_PER_ANCHOR = 4  # an axis takes at most one anchor for this many nodes


class Grading(NamedTuple):
    """The spacing of nodes along an axis, up to a factor. It is given at some knots, and is linear between them."""

    knots: Float[np.ndarray, " knot"]
    spacing: Float[np.ndarray, " knot"]

    @classmethod
    def sharing(
        cls, knots: Float[np.ndarray, " knot"], shares: Float[np.ndarray, " knot-1"], steepest: float
    ) -> "Grading":
        """Returns a grading that puts about these shares of the nodes between neighbouring knots.

        The slope of the spacing is held to `steepest`. So with `n` nodes, neighbouring cells differ by a factor of at
        most about `exp(steepest / n)`.
        """
        between_knots = np.diff(knots) / np.maximum(shares / shares.sum(), _LEAST_SHARE)
        on_the_left = np.r_[between_knots[0], between_knots]
        on_the_right = np.r_[between_knots, between_knots[-1]]
        # A knot takes the geometric mean of the spacings on its two sides. The minimum below then gives the largest
        # spacing that is nowhere above those and nowhere steeper than allowed.
        at_knots = np.sqrt(on_the_left * on_the_right)
        distances = abs(knots[:, None] - knots)
        return cls(knots, (at_knots + steepest * distances).min(-1))

    def nodes(
        self, low: float, high: float, count: int, anchors: np.ndarray | Sequence[float] = ()
    ) -> Float[np.ndarray, " count"]:
        """Returns `count` nodes from `low` to `high`, with one exactly on each anchor between them.

        From one anchor to the next, the nodes are evenly spaced in the stretched coordinate `∫ dx / spacing(x)`. Only
        the first `count // _NODES_PER_ANCHOR` anchors are taken, so that most nodes still follow the grading.
        """
        stretching = _Stretching.of(self, low, high)
        inner_anchors = [anchor for anchor in anchors if low < anchor < high]
        fixed = np.unique(np.r_[low, inner_anchors[: count // _NODES_PER_ANCHOR], high])
        fixed_stretched = stretching.forward(fixed)

        # Each fixed position takes the nearest node, but no two may take the same one.
        nearest = np.rint(fixed_stretched / stretching.stretched[-1] * (count - 1)).astype(int)
        # The indices differ if the number of other nodes before each never falls. So (0, 3, 3, 9) becomes (0, 3, 4, 9).
        fixed_before = np.arange(len(fixed))
        free_before = np.minimum(np.maximum.accumulate(nearest - fixed_before), count - len(fixed))
        fixed_indices = free_before + fixed_before

        nodes = stretching.inverse(np.interp(np.arange(count), fixed_indices, fixed_stretched))
        nodes[fixed_indices] = fixed
        return nodes


class _Stretching(NamedTuple):
    """The coordinate `s(x) = ∫ dx / spacing(x)` of a grading, in which its nodes are evenly spaced.

    Where the spacing goes linearly from `h` to `h exp(g)` over a length `l`, `s` rises by `l / (h exprel(g))`.

    Attributes:
        knots: The grading's knots within a range, and the ends of that range.
        spacing: The spacing at each knot.
        log_growth: The change `g` in the logarithm of the spacing, from each knot to the next.
        stretched: The coordinate `s` of each knot.
    """

    knots: Float[np.ndarray, " knot"]
    spacing: Float[np.ndarray, " knot"]
    log_growth: Float[np.ndarray, " knot-1"]
    stretched: Float[np.ndarray, " knot"]

    @classmethod
    def of(cls, grading: Grading, low: float, high: float) -> "_Stretching":
        """Returns that of a grading from `low`, where `s` is 0, to `high`."""
        knots = np.r_[low, grading.knots[(grading.knots > low) & (grading.knots < high)], high]
        spacing = np.interp(knots, grading.knots, grading.spacing)
        log_growth = np.diff(np.log(spacing))
        rises = np.diff(knots) / (spacing[:-1] * exprel(log_growth))
        return cls(knots, spacing, log_growth, np.r_[0, np.cumsum(rises)])

    def forward(self, x: np.ndarray) -> np.ndarray:
        """Returns the coordinate `s` of these positions."""
        piece = np.minimum(np.searchsorted(self.knots, x, "right"), len(self.log_growth)) - 1
        log_growth = np.log(np.interp(x, self.knots, self.spacing) / self.spacing[piece])
        return self.stretched[piece] + (x - self.knots[piece]) / (self.spacing[piece] * exprel(log_growth))

    def inverse(self, s: np.ndarray) -> np.ndarray:
        """Returns the positions that have the coordinates `s`."""
        piece = np.minimum(np.searchsorted(self.stretched, s, "right"), len(self.log_growth)) - 1
        rise = s - self.stretched[piece]
        log_growth = self.log_growth[piece] * rise / np.diff(self.stretched)[piece]
        return self.knots[piece] + self.spacing[piece] * rise * exprel(log_growth)


@dataclass(frozen=True)
class Mesh:
    """The tensor product of some axes. Its nodes are numbered with the last axis varying fastest.

    Attributes:
        axes: For each axis, the positions of the nodes in increasing order.
        breaks: For each axis, the positions across which a solution may not be smooth.
    """

    axes: tuple[np.ndarray, ...]
    breaks: tuple[np.ndarray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def size(self) -> int:
        """The number of nodes."""
        return math.prod(self.shape)

    @cached_property
    def indices(self) -> Int[np.ndarray, "node d"]:
        """The index of each node along each axis."""
        return np.indices(self.shape).reshape(len(self.axes), -1).T

    @cached_property
    def points(self) -> Float[np.ndarray, "node d"]:
        """The coordinates of each node."""
        return self.at(self.indices)

    def at(self, indices: Int[np.ndarray, "point d"]) -> Float[np.ndarray, "point d"]:
        """Returns the coordinates of the nodes that have these indices along the axes."""
        return np.stack([axis[index] for axis, index in zip(self.axes, indices.T, strict=True)], axis=-1)

    def number(self, indices: Int[np.ndarray, "point d"]) -> Int[np.ndarray, " point"]:
        """Returns the numbers of the nodes that have these indices along the axes."""
        return np.ravel_multi_index(tuple(indices.T), self.shape)

    def samples(self, count: int) -> Float[np.ndarray, "sample d"]:
        """Returns `count ** d` points in each node's cell, for one node after another.

        A node's cell reaches halfway to its neighbours. Half of the points are spread evenly on each side of the node.
        At an edge of the mesh, those of the outer side all fall on the node.
        """
        dimension = len(self.axes)
        offsets = middle_levels(count) - 0.5
        combinations = np.indices((count,) * dimension).reshape(dimension, -1)
        columns = []
        for axis, nodes in enumerate(self.axes):
            fractional_indices = self.indices[:, axis, None] + offsets[combinations[axis]]
            columns.append(np.interp(fractional_indices, np.arange(len(nodes)), nodes))
        return np.stack(columns, axis=-1).reshape(-1, dimension)

    def interpolation(
        self, points: Float[np.ndarray, "point d"], width: int = 4, *, one_sided: bool = False
    ) -> sparse.csr_array:
        """Returns the matrix that takes values at the nodes to values at these points.

        It is the tensor product of each axis's `stencil`: a polynomial through `width` nodes that crosses no break.
        With `one_sided`, a node on a break serves only a point on that break.
        """
        count = len(points)
        stencils = [
            stencil(axis, breaks, coordinates, width, one_sided=one_sided)
            for axis, breaks, coordinates in zip(self.axes, self.breaks, points.T, strict=True)
        ]
        columns, weights = stencils[0]
        for size, (axis_indices, axis_weights) in zip(self.shape[1:], stencils[1:], strict=True):
            # Each node of the stencil so far is paired with each along this axis, and numbered as in `number`.
            columns = (columns[:, :, None] * size + axis_indices[:, None]).reshape(count, -1)
            weights = (weights[:, :, None] * axis_weights[:, None]).reshape(count, -1)
        rows = np.repeat(np.arange(count), columns.shape[1])
        return sparse.csr_array((weights.ravel(), (rows, columns.ravel())), (count, self.size))


def stencil(
    axis: Float[np.ndarray, " node"],
    breaks: np.ndarray,
    places: Float[np.ndarray, " place"],
    width: int,
    *,
    one_sided: bool = False,
) -> tuple[Int[np.ndarray, "place width"], Float[np.ndarray, "place width"]]:
    """Returns, for each place, the indices of `width` nearby nodes and their Lagrange weights.

    The nodes are all between the same two breaks. Where there are too few of those, the last is repeated with the
    weight 0. With `one_sided`, a node on a break serves only a place on that break, except where there are three or
    fewer nodes from one break to the next. A place beyond the axis is read at the nearer end.
    """
    places = np.clip(places, axis[0], axis[-1])
    cell = np.clip(np.searchsorted(axis, places, "right") - 1, 0, max(len(axis) - 2, 0))
    # The nodes depend only on the cell, and on whether the place is past the cell's first node.
    case = 2 * cell + (places > axis[cell])
    indices, counts = _stencil_nodes(axis, breaks, width, one_sided)

    weights = np.zeros((len(places), width))
    distinct_counts = np.unique(counts)
    for count in distinct_counts:
        # Nearly always every stencil has the full width, and a slice then saves copying.
        rows = slice(None) if len(distinct_counts) == 1 else np.flatnonzero(counts[case] == count)
        nodes = [axis[indices[:, slot]][case[rows]] for slot in range(count)]
        for slot, weight in enumerate(lagrange_weights(nodes, places[rows])):
            weights[rows, slot] = weight
    return indices.take(case, axis=0), weights


def _stencil_nodes(
    axis: Float[np.ndarray, " node"], breaks: np.ndarray, width: int, one_sided: bool
) -> tuple[Int[np.ndarray, "case width"], Int[np.ndarray, " case"]]:
    """Returns the indices of the nodes of each stencil, and how many of them are distinct.

    Case `2 i` is for a place on the first node of cell `i`, and case `2 i + 1` for a place further into that cell.

    For example, take a width of 4 and a break on node 4. A place between nodes 3 and 4 gets the nodes 1 to 4, where
    with no break it would get 2 to 5. With `one_sided` it gets 0 to 3, and is extrapolated from them.
    """
    last_node = len(axis) - 1
    cells = max(last_node, 1)
    cell, is_past_node = np.divmod(np.arange(2 * cells), 2)

    # The breaks cut the axis into pieces, and each stencil stays between the first and the last node of its piece.
    piece_ends = np.unique(np.r_[0, np.flatnonzero(np.isin(axis, breaks)), cells])
    piece = np.searchsorted(piece_ends, cell, "right")
    first = piece_ends[piece - 1]
    last = np.minimum(piece_ends[piece], last_node)
    if one_sided:
        # The node on a break holds the value of only one side, so a piece of four or more nodes leaves it out.
        has_nodes_to_spare = last - first > 2
        is_past_break = (first > 0) & ((cell > first) | (is_past_node > 0))
        first = first + (has_nodes_to_spare & is_past_break)
        last = last - (has_nodes_to_spare & (last < last_node))

    # A stencil is centred on its cell, and is then moved as far as it must be to stay within its piece.
    centred = cell - (width - 2) // 2
    lowest = np.maximum(np.minimum(centred, last - width + 1), first)
    indices = np.minimum(lowest[:, None] + np.arange(width), last[:, None])
    return indices, np.minimum(last - lowest + 1, width)
