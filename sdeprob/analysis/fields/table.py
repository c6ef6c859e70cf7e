"""Laws at a lattice of times and starts, and interpolation between them.

A law between the nodes is a weighted sum of the laws at nearby nodes, with the weights of a cubic along each axis. The
change when those of a quadratic are used instead is the estimate of its error. There are two things to sum:

- the quantiles at common levels, which suits a law that slides as the start moves;
- the CDFs at common returns, which suits a law whose mass moves between fixed places.

Every point first takes the quick way, which sums quantiles over all axes at once, on levels that serve all laws. Points
for which that is too inaccurate take the careful way. It goes one axis at a time, chooses levels and returns that keep
the atoms and the gaps of the laws at hand, and takes whichever sum errs less.

As in `QuantileFunction`, a *level* is a probability, an atom is a flat cell, and a *gap* is a range of returns that has
no mass. A *stencil* is the few nodes along one axis from which a point is interpolated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import Array
from sdeprob.laws import files
from sdeprob.laws.empirical import graded_levels, on_levels
from sdeprob.laws.quantiles import QuantileFunction, concatenated, mean_magnitude, relative, wasserstein
from sdeprob.pde.mesh import stencil

_CUBIC_NODES = 4
_SAFETY = 1.5  # the error of a cubic is taken to be this many times its distance from the quadratic
_LARGEST_ERROR = 1e6  # of the scale; it stands for an infinite error, which could not be interpolated
_LEAST_ATOM = 1e-9  # a flat cell with no more mass than this does not count as an atom

# The quick way is good enough if its error is below either of these.
_NEGLIGIBLE_ERROR = 2e-4  # of the law's scale
_SHARE_OF_SOLVER_ERROR = 0.25

# The careful way keeps so many of each law's heaviest atoms, and as many of its widest gaps. An atom needs two further
# edges and a gap needs one, for each law of a stencil.
_KEPT_FEATURES = 8
_FURTHER_CELLS = 3 * _KEPT_FEATURES * _CUBIC_NODES

# The work is done in blocks, which bound the memory that it takes.
_QUICK_BLOCK_CELLS = 2**18  # over all the nodes of all the points in a block
_CAREFUL_BLOCK_CELLS = 2**15  # over all the points in a block
_CAREFUL_BLOCK_STENCILS = 64


class FieldLaws(NamedTuple):
    """A field's laws at some points, with their two errors as shares of each law's scale."""

    laws: QuantileFunction
    solver_error: Float[Array, " point"]  # of the laws that the field holds
    interpolation_error: Float[np.ndarray, " point"]  # of reading between those

    @property
    def error(self) -> Float[Array, " point"]:
        return self.solver_error + self.interpolation_error


class _NodeWeights(NamedTuple):
    """For each point, the nodes from which it is interpolated, and two sets of Lagrange weights for them."""

    nodes: Int[np.ndarray, "point node"]  # indices along one axis, or into the flattened lattice
    cubic: Float[np.ndarray, "point node"]  # these give the result
    quadratic: Float[np.ndarray, "point node"]  # these give its error

    def select(self, points: np.ndarray) -> "_NodeWeights":
        """Returns the rows that an array of indices or a mask picks."""
        return _NodeWeights(self.nodes[points], self.cubic[points], self.quadratic[points])


class _Interpolated(NamedTuple):
    """Interpolated laws, with the estimated W₁ distance from each to the true law, in the return's units."""

    laws: QuantileFunction
    distance: Float[np.ndarray, " point"]

    @classmethod
    def joined(cls, blocks: Sequence["_Interpolated"]) -> "_Interpolated":
        """Returns the points of all the blocks, in order."""
        laws = concatenated([block.laws for block in blocks])
        return cls(laws, np.concatenate([block.distance for block in blocks]))


@dataclass(frozen=True, eq=False)
class LawTable:
    """A law at each node of a lattice, whose first axis is time and whose others are the components of the start.

    Attributes:
        axes: For each axis, its nodes in increasing order.
        breaks: For each axis, the nodes across which a law may not be smooth. No cubic crosses one.
        laws: The laws, as a batch with the shape of the lattice.
        errors: The solver's error in each law, as a share of its scale.
    """

    axes: tuple[np.ndarray, ...]
    breaks: tuple[np.ndarray, ...]
    laws: QuantileFunction
    errors: Float[np.ndarray, " *lattice"]

    def at(self, points: Float[np.ndarray, "point 1+d"]) -> FieldLaws:
        """Returns the law and its errors at each row, which is a time followed by a state."""
        by_axis = [
            _weights_along(axis, breaks, places)
            for axis, breaks, places in zip(self.axes, self.breaks, points.T, strict=True)
        ]
        weights = _tensor_product(by_axis, self.errors.shape)
        solver_distance = _mean_error(self._flat_distances[weights.nodes], weights.cubic)
        if weights.nodes.shape[-1] == 1:  # every point is a node
            laws = _select(self._flat_laws, weights.nodes[:, 0])
            distance = np.zeros(len(points))
        else:
            laws, distance = self._the_quick_way(weights)
            # Both terms are in the return's units. The careful way costs more, and cannot lower the solver's error.
            allowed = np.maximum(_NEGLIGIBLE_ERROR * laws.scale(), _SHARE_OF_SOLVER_ERROR * solver_distance)
            needs_care = ~(distance <= allowed)  # which includes NaN
            if needs_care.any():
                careful = self._the_careful_way([along_axis.select(needs_care) for along_axis in by_axis])
                laws = _with_rows_replaced(laws, needs_care, careful.laws)
                distance[needs_care] = careful.distance
        scale = np.asarray(laws.scale())
        return FieldLaws(laws, relative(solver_distance, scale), relative(distance, scale))

    def variables(self) -> files.Variables:
        """Returns the variables that store the table in a file."""
        dims = [f"axis_{axis}" for axis in range(len(self.axes))]
        variables = files.law_arrays(self.laws, dims)
        variables["error"] = (dims, self.errors)
        for dim, nodes, breaks in zip(dims, self.axes, self.breaks, strict=True):
            variables[f"{dim}_nodes"] = ([dim], nodes)
            variables[f"{dim}_is_break"] = ([dim], np.isin(nodes, breaks).astype("i1"))
        return variables

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "LawTable":
        """Returns the table whose `variables` a file holds."""
        axes = tuple(arrays[f"axis_{axis}_nodes"] for axis in range(arrays["error"].ndim))
        breaks = tuple(nodes[arrays[f"axis_{axis}_is_break"] > 0] for axis, nodes in enumerate(axes))
        laws = QuantileFunction(arrays["edges"], arrays["low"], arrays["high"])
        return cls(axes, breaks, laws, arrays["error"])

    @cached_property
    def _flat_laws(self) -> QuantileFunction:
        """The laws as a batch with one axis."""
        return self.laws.map(lambda array: array.reshape(-1, array.shape[-1]))

    @cached_property
    def _flat_distances(self) -> Float[np.ndarray, " node"]:
        """The solver's error in each of `_flat_laws`, in the return's units."""
        return np.minimum(self.errors.ravel(), _LARGEST_ERROR) * self._flat_laws.scale()

    def _the_quick_way(self, weights: _NodeWeights) -> _Interpolated:
        """Interpolates the quantiles at one fixed set of levels, with weights over the flattened lattice.

        Fixed levels would blur an atom, so the distance is infinite at a point that has a node with one.
        """
        used_nodes, rows = np.unique(weights.nodes, return_inverse=True)
        laws = _select(self._flat_laws, used_nodes)
        cells = laws.low.shape[-1]
        aligned = on_levels(laws, laws.for_each_law(graded_levels(cells)))
        is_continuous = np.asarray(_atom_masses(laws).max(-1) <= _LEAST_ATOM)
        # This is the W₁ distance by which the fixed levels move each law. An infinite one sends the points that use
        # that law the careful way.
        alignment_loss = np.full(len(used_nodes), np.inf)
        alignment_loss[is_continuous] = wasserstein(_select(aligned, is_continuous), _select(laws, is_continuous))

        block_count = rows.size * cells // _QUICK_BLOCK_CELLS + 1
        blocks = []
        for points in np.array_split(np.arange(len(rows)), min(block_count, len(rows))):
            own_rows = rows[points]
            # All nodes have the same levels, so those of the first are enough.
            at_nodes = QuantileFunction(aligned.edges[own_rows[:, :1]], aligned.low[own_rows], aligned.high[own_rows])
            blocks.append(_sum_of_quantiles(at_nodes, weights.cubic[points], weights.quadratic[points]))
        interpolated, distance = _Interpolated.joined(blocks)
        return _Interpolated(interpolated, distance + alignment_loss[rows].max(-1))

    def _the_careful_way(self, by_axis: Sequence[_NodeWeights]) -> _Interpolated:
        """Interpolates along one axis after another, with time first.

        Each pass replaces the known laws by those that lie at the points' own places along one more axis. `rows` says
        which of the known laws each point still needs, and in the end that is a single one.
        """
        cells = self._flat_laws.low.shape[-1] + _FURTHER_CELLS
        known = _Interpolated(self._flat_laws, np.zeros(self.errors.size))
        rows = _tensor_product(by_axis, self.errors.shape).nodes
        for weights in by_axis:
            point_count, node_count = weights.nodes.shape
            if node_count > 1:
                # This axis varies slowest in `rows`. A line fixes a node on each later axis, which gives the axes
                # [point, line, node].
                lines = rows.reshape(point_count, node_count, -1).swapaxes(1, 2)
                known, rows = _interpolate_lines(known, lines, weights, cells)
        return _Interpolated(_select(known.laws, rows.ravel()), known.distance[rows.ravel()])


def _weights_along(axis: np.ndarray, breaks: np.ndarray, places: Float[np.ndarray, " point"]) -> _NodeWeights:
    """Returns the weights of four nearby nodes of one axis for each place, or of one if every place is a node."""
    if np.isin(places, axis).all():
        whole = np.ones((len(places), 1))
        return _NodeWeights(np.searchsorted(axis, places)[:, None], cubic=whole, quadratic=whole)
    nodes, cubic = stencil(axis, breaks, places, _CUBIC_NODES)
    three_nodes, three_weights = stencil(axis, breaks, places, _CUBIC_NODES - 1)
    # The quadratic's three nodes are among the cubic's four, and the remaining one gets the weight 0.
    positions = three_nodes - nodes[:, :1]
    is_at_position = positions[..., None] == np.arange(_CUBIC_NODES)
    quadratic = (three_weights[..., None] * is_at_position).sum(1)
    return _NodeWeights(nodes, cubic, quadratic)


def _tensor_product(by_axis: Sequence[_NodeWeights], shape: tuple[int, ...]) -> _NodeWeights:
    """Returns the weights over a flattened lattice of this shape, which are the products of those along its axes."""
    point_count = len(by_axis[0].nodes)
    nodes = np.zeros((point_count, 1), int)
    cubic = np.ones((point_count, 1))
    quadratic = np.ones((point_count, 1))
    for along_axis, size in zip(by_axis, shape, strict=True):
        nodes = (size * nodes[..., None] + along_axis.nodes[:, None]).reshape(point_count, -1)
        cubic = (cubic[..., None] * along_axis.cubic[:, None]).reshape(point_count, -1)
        quadratic = (quadratic[..., None] * along_axis.quadratic[:, None]).reshape(point_count, -1)
    return _NodeWeights(nodes, cubic, quadratic)


def _interpolate_lines(
    known: _Interpolated, lines: Int[np.ndarray, "point line node"], weights: _NodeWeights, cells: int
) -> tuple[_Interpolated, Int[np.ndarray, "point line"]]:
    """Interpolates along one axis. Each point has lines of known laws that run along it, and needs a law on each line.

    Points with the same line and the same weights share one result. Returns the distinct results, and the index among
    them of each point's result on each of its lines.
    """
    point_count, line_count, node_count = lines.shape
    both_weights = np.c_[weights.cubic, weights.quadratic][:, None]
    on_each_line = np.broadcast_to(both_weights, (point_count, line_count, 2 * node_count))
    # Each row of `requests` is one line of one point: its laws' indices, its cubic weights, and its quadratic ones.
    requests = np.concatenate([lines, on_each_line], -1).reshape(-1, 3 * node_count)
    distinct_requests, result_indices = np.unique(requests, axis=0, return_inverse=True)
    sources, cubic, quadratic = np.split(distinct_requests, 3, axis=1)

    # Requests that differ only in their weights share a stencil of laws. They are sorted by stencil, so the blocks'
    # results come in the requests' own order.
    stencils, stencil_indices = np.unique(sources.astype(int), axis=0, return_inverse=True)
    blocks = []
    for first in range(0, len(stencils), _CAREFUL_BLOCK_STENCILS):
        end = first + _CAREFUL_BLOCK_STENCILS
        is_own = (first <= stencil_indices) & (stencil_indices < end)
        laws = _select(known.laws, stencils[first:end])
        blocks.append(_better_sum(laws, stencil_indices[is_own] - first, cubic[is_own], quadratic[is_own], cells))

    laws, added_distance = _Interpolated.joined(blocks)
    inherited_distance = _mean_error(known.distance[stencils[stencil_indices]], cubic)
    return _Interpolated(laws, inherited_distance + added_distance), result_indices.reshape(point_count, line_count)


def _better_sum(
    laws: QuantileFunction,
    stencil_indices: Int[np.ndarray, " point"],
    cubic: Float[np.ndarray, "point node"],
    quadratic: Float[np.ndarray, "point node"],
    cells: int,
) -> _Interpolated:
    """Returns, for each point, the sum of quantiles or the sum of CDFs over its stencil, whichever errs less.

    `laws` has the batch axes `(stencil, node)`. Each stencil's laws are put on common levels and on common returns just
    once, so the many points that share a stencil share nearly all of the work. What that loses counts in the error.
    """
    on_common_levels = on_levels(laws, _common_levels(laws, cells))
    on_common_returns = _on_returns(laws, _common_returns(laws, cells))
    loss_on_levels = wasserstein(on_common_levels, laws)
    loss_on_returns = wasserstein(on_common_returns, laws)

    block_count = len(stencil_indices) * cells // _CAREFUL_BLOCK_CELLS + 1
    blocks = []
    for points in np.array_split(np.arange(len(stencil_indices)), block_count):
        stencils = stencil_indices[points]
        by_quantiles = _sum_of_quantiles(_select(on_common_levels, stencils), cubic[points], quadratic[points])
        by_cdfs = _sum_of_cdfs(on_common_returns, stencils, cubic[points], quadratic[points])
        magnitudes = np.abs(cubic[points])
        distance_by_quantiles = by_quantiles.distance + (magnitudes * loss_on_levels[stencils]).sum(-1)
        distance_by_cdfs = by_cdfs.distance + (magnitudes * loss_on_returns[stencils]).sum(-1)
        better = _where(distance_by_quantiles <= distance_by_cdfs, by_quantiles.laws, by_cdfs.laws)
        blocks.append(_Interpolated(better, np.minimum(distance_by_quantiles, distance_by_cdfs)))
    return _Interpolated.joined(blocks)


def _sum_of_quantiles(
    laws: QuantileFunction, cubic: Float[np.ndarray, "point node"], quadratic: Float[np.ndarray, "point node"]
) -> _Interpolated:
    """Returns `Q(u) = Σ w Q_node(u)`, for laws with the batch axes `(point, node)` whose nodes have the same levels.

    Negative weights can make the sum fall, so it is raised to its running maximum. That counts in the error.
    """
    edges = laws.edges[:, 0]
    summed_low, change_in_low = _weighted_sum(laws.low, cubic, quadratic)
    summed_high, change_in_high = _weighted_sum(laws.high, cubic, quadratic)
    # Each row runs through the low end and the high end of one cell after another, which must never fall.
    interleaved = np.stack([summed_low, summed_high], -1).reshape(len(edges), -1)
    rising = np.maximum.accumulate(interleaved, -1)
    low = rising[:, ::2]
    high = rising[:, 1::2]

    mean_raise = (low - summed_low + high - summed_high) / 2
    cell_errors = _SAFETY * mean_magnitude(change_in_low, change_in_high) + mean_raise
    summed = _without_false_atoms(QuantileFunction(edges, low, high), at_nodes=laws)
    return _Interpolated(summed, (np.diff(edges) * cell_errors).sum(-1))


def _without_false_atoms(summed: QuantileFunction, at_nodes: QuantileFunction) -> QuantileFunction:
    """Returns the summed laws, with the least possible width given to each flat cell that is no true atom.

    A running maximum flattens cells too, and those would give a continuous law a point mass. A true atom is a cell that
    is flat at every node, or a flat cell that lies at the same return as such a one.
    """
    low = summed.low
    is_flat = low == summed.high
    if not is_flat.any():
        return summed
    is_atom = (at_nodes.low == at_nodes.high).all(1)
    # For each cell, these are the returns of the nearest true atom on each side.
    atom_below = np.maximum.accumulate(np.where(is_atom, low, -np.inf), -1)
    atom_above = np.minimum.accumulate(np.where(is_atom, low, np.inf)[:, ::-1], -1)[:, ::-1]
    is_false_atom = is_flat & (low != atom_below) & (low != atom_above)
    return summed._replace(low=np.where(is_false_atom, np.nextafter(low, -np.inf), low))


def _sum_of_cdfs(
    laws: QuantileFunction,
    stencil_indices: Int[np.ndarray, " point"],
    cubic: Float[np.ndarray, "point node"],
    quadratic: Float[np.ndarray, "point node"],
) -> _Interpolated:
    """Returns `F(z) = Σ w F_node(z)`, for laws with the batch axes `(stencil, node)` whose nodes have the same returns.

    The sum is made to rise from 0 to 1, which counts in the error. The error is integrated by the trapezoid rule.
    """
    summed_levels, change = _weighted_sum(laws.edges[stencil_indices], cubic, quadratic)
    levels = np.maximum.accumulate(summed_levels, -1).clip(0, 1)
    edge_errors = _SAFETY * np.abs(change) + np.abs(levels - summed_levels)
    levels[:, 0] = 0
    levels[:, -1] = 1
    low = laws.low[stencil_indices, 0]
    high = laws.high[stencil_indices, 0]
    distance = np.sum((high - low) * (edge_errors[:, 1:] + edge_errors[:, :-1]), axis=-1) / 2
    return _Interpolated(QuantileFunction(levels, low, high), distance)


def _weighted_sum(
    values: Float[Array, "point node entry"],
    cubic: Float[np.ndarray, "point node"],
    quadratic: Float[np.ndarray, "point node"],
) -> tuple[Float[np.ndarray, "point entry"], Float[np.ndarray, "point entry"]]:
    """Returns the sum over the nodes with the cubic weights, and how much the quadratic weights would change it.

    It sums differences from the first node, so that a value that all nodes share, as an atom's place, stays exact.
    """
    values = np.asarray(values)
    sums = np.stack([cubic, quadratic - cubic], 1) @ (values - values[:, :1])
    return values[:, 0] + sums[:, 0], sums[:, 1]


def _mean_error(
    errors: Float[np.ndarray, "point node"], weights: Float[np.ndarray, "point node"]
) -> Float[np.ndarray, " point"]:
    """Returns the error that a weighted sum inherits from its nodes, `Σ |w| error / Σ |w|`.

    It is a weighted mean and no worst-case bound, which would be `Σ |w| error`.
    """
    magnitudes = np.abs(weights)
    return (magnitudes * errors).sum(-1) / magnitudes.sum(-1)


def _common_levels(laws: QuantileFunction, cells: int) -> Float[np.ndarray, "stencil node edge"]:
    """Returns edges for so many cells, which all nodes of a stencil share. They keep each node's atoms and gaps."""
    atoms, gaps = _atoms_and_gaps(laws)
    kept_edges = np.concatenate([atoms, atoms + 1, gaps + 1], -1)  # both edges of an atom, and the one at a gap
    kept = np.take_along_axis(laws.edges, kept_edges, -1)
    levels = _thinned(laws.edges, kept, cells + 1)
    return np.broadcast_to(levels[:, None], (*laws.batch_shape, cells + 1))


def _common_returns(laws: QuantileFunction, cells: int) -> Float[np.ndarray, "stencil knot"]:
    """Returns, for each stencil, the returns that bound so many cells.

    The place of each atom comes twice, which makes a flat cell for it. `_FURTHER_CELLS` allows a gap only one return,
    and that is its start. Its end is among the returns only if `_thinned` happens to pick it. Otherwise the mass just
    after the gap is spread over it, and `_better_sum` counts that loss in the error.
    """
    atoms, gaps = _atoms_and_gaps(laws)
    kept = [
        np.take_along_axis(laws.low, atoms, -1),
        np.take_along_axis(laws.high, atoms, -1),
        np.take_along_axis(laws.high, gaps, -1),
    ]
    return _thinned(np.concatenate([laws.low, laws.high], -1), np.concatenate(kept, -1), cells + 1)


def _on_returns(laws: QuantileFunction, knots: Float[np.ndarray, "stencil knot"]) -> QuantileFunction:
    """Returns the laws, whose batch axes are `(stencil, node)`, in new cells between these sorted returns."""
    # The first of two equal knots takes the CDF's limit from the left, so the flat cell between them gets the atom.
    is_repeated = np.diff(knots, append=np.inf) == 0
    read_at = np.where(is_repeated, np.nextafter(knots, -np.inf), knots)
    shape = (*laws.batch_shape, knots.shape[-1])
    levels = np.asarray(laws.cdf(np.broadcast_to(read_at[:, None], shape)))
    levels[..., 0] = 0
    at_each_node = np.broadcast_to(knots[:, None], shape)
    return QuantileFunction(levels, at_each_node[..., :-1], at_each_node[..., 1:])


def _atoms_and_gaps(laws: QuantileFunction) -> tuple[Int[np.ndarray, "*batch kept"], Int[np.ndarray, "*batch kept"]]:
    """Returns the indices of each law's heaviest atoms, and of the cells after which it has its widest gaps.

    Every law gets the same number of each, so that the batch stays rectangular. A law with fewer has the rest filled
    with ordinary cells, which does no harm: the callers then merely keep a few more of its edges.
    """

    def largest(sizes: Array) -> np.ndarray:
        return np.argsort(-sizes, -1, kind="stable")[..., :_KEPT_FEATURES]

    gap_widths = laws.low[..., 1:] - laws.high[..., :-1]
    return largest(_atom_masses(laws)), largest(gap_widths)


def _atom_masses(laws: QuantileFunction) -> Float[Array, "*batch cell"]:
    """Returns the mass of each cell that is flat, and 0 for the others."""
    return laws.mass * (laws.low == laws.high)


def _thinned(
    values: Float[Array, "stencil node value"], kept: Float[np.ndarray, "stencil node kept"], count: int
) -> Float[np.ndarray, "stencil count"]:
    """Returns so many sorted numbers for each stencil: all of `kept`, and its `values` at evenly spaced ranks.

    The values of all nodes are pooled first, so the result is dense wherever any node's are. Numbers may repeat, and
    `count` must exceed the number kept.
    """
    stencil_count = len(values)
    pooled = np.sort(values.reshape(stencil_count, -1))
    kept = kept.reshape(stencil_count, -1)
    ranks = np.rint(np.linspace(0, pooled.shape[-1] - 1, count - kept.shape[-1])).astype(int)
    return np.sort(np.c_[pooled[:, ranks], kept])


def _select(laws: QuantileFunction, index: Array) -> QuantileFunction:
    """Returns the laws that an array of indices or a mask picks from the first axis of the batch."""
    return laws.map(lambda array: array[index])


def _where(is_first: Bool[np.ndarray, " point"], first: QuantileFunction, second: QuantileFunction) -> QuantileFunction:
    """Returns each point's law from one of two batches that have the same number of cells."""
    return QuantileFunction(*(np.where(is_first[:, None], *arrays) for arrays in zip(first, second, strict=True)))


def _with_rows_replaced(
    laws: QuantileFunction, is_replaced: Bool[np.ndarray, " point"], replacements: QuantileFunction
) -> QuantileFunction:
    """Returns the batch with the marked laws replaced, in order. The replacements may have more cells."""
    count = len(is_replaced)
    rows = np.arange(count)
    rows[is_replaced] = count + np.arange(is_replaced.sum())
    return _select(concatenated([laws, replacements]), rows)
