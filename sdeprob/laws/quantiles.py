"""The one representation of a law: a piecewise-linear quantile function.

In the formulas, `G` is the return, `F` its CDF and `Q` its quantile function. A level `u` is a cumulative probability.
W₁ is the Wasserstein distance `∫₀¹ |Q₁(u) - Q₂(u)| du`. All that is not marked as host-only runs in NumPy on concrete
arrays, and in JAX on traced ones.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, overload

import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, ArrayLike, HostArrayLike, count_below, divide, namespace, root

Numbers: TypeAlias = ArrayLike | Sequence[Any]  # a scalar, an array, or nested lists of those

# Four Gauss-Legendre nodes on [-1, 1] integrate polynomials up to degree 7 exactly.
_GAUSS_NODES, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(4)
_NEGLIGIBLE_MASS = 1e-12  # a mean over a cell with no more mass than this would be rounding error
_LARGEST_ERROR = 1e6  # of the scale; an infinite error is capped at this, so that shifts stay finite


class QuantileFunction(NamedTuple):
    """A law, or a batch of laws, that is made of cells in increasing order.

    Cell `k` spreads the mass `edges[k + 1] - edges[k]` evenly over the returns from `low[k]` to `high[k]`. So a flat
    cell, with `low == high`, is an atom, and a step from one cell to the next is a gap in the support.

    Leading axes are a batch. Methods take arguments of shape `batch + (n,)`, which `for_each_law` makes.
    """

    edges: Float[Array, "*batch edge"]  # levels that rise from 0 to 1; there is one more than there are cells
    low: Float[Array, "*batch cell"]
    high: Float[Array, "*batch cell"]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.low.shape[:-1]

    @property
    def mass(self) -> Float[Array, "*batch cell"]:
        """The probability of each cell."""
        return self.edges[..., 1:] - self.edges[..., :-1]

    @property
    def middle(self) -> Float[Array, "*batch cell"]:
        """The midpoint of each cell, which is also its mean return."""
        return self.low + (self.high - self.low) / 2

    def map(self, function: Callable[[Any], Array]) -> "QuantileFunction":
        """Applies one operation on the batch's axes, such as indexing, to each of the three arrays."""
        return QuantileFunction(function(self.edges), function(self.low), function(self.high))

    def for_each_law(self, values: Numbers) -> Float[Array, "*batch n"]:
        """Returns the values, flattened and repeated for every law of the batch, as the other methods take them."""
        xp = namespace(values)
        flat = xp.reshape(xp.asarray(values, float), -1)
        shape = self.batch_shape + flat.shape
        if math.prod(self.batch_shape) == 1:
            return flat.reshape(shape)  # this is quicker than broadcasting
        return xp.broadcast_to(flat, shape)

    def quantile(self, u: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
        """Returns `Q(u)`, the least return `z` with `F(z) >= u`."""
        cell, share = self._locate(u)
        low = _pick(self.low, cell)
        high = _pick(self.high, cell)
        # Rounding must not carry the result past the top of its cell.
        return namespace(self, u).minimum(low + share * (high - low), high)

    def cdf(self, z: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
        """Returns `P(G <= z)`."""
        begun_mass, overshoot = self._mass_of_cells_begun(z)
        return begun_mass - overshoot

    def sf(self, z: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
        """Returns `P(G > z)`, without the cancellation that `1 - cdf(z)` has far in the upper tail."""
        begun_mass, overshoot = self._mass_of_cells_begun(z)
        return (1 - begun_mass) + overshoot

    def median(self) -> Float[Array, " *batch"]:
        return self.quantile(self.for_each_law(0.5))[..., 0]

    def mean(self) -> Float[Array, " *batch"]:
        """Returns `E[G]`. It sums distances from the median, which keeps digits when the law lies far from 0."""
        centre = self.median()
        return centre + (self.mass * (self.middle - centre[..., None])).sum(-1)

    def central_moment(self, order: int) -> Float[Array, " *batch"]:
        """Returns `E[(G - E[G]) ** order]`, which is exact up to order 7."""
        centre = self.mean()[..., None, None]
        return self.expect(lambda z: (z - centre) ** order)

    def expect(self, function: Callable[[Array], Array]) -> Float[Array, " *batch"]:
        """Returns `E[function(G)]`, by Gauss-Legendre quadrature within each cell.

        The function is called once, on returns of shape `batch + (cell, node)`.
        """
        nodes = self.low[..., None] + (self.high - self.low)[..., None] * (1 + _GAUSS_NODES) / 2
        weights = self.mass[..., None] * _GAUSS_WEIGHTS / 2
        return (function(nodes) * weights).sum((-2, -1))

    def integral(self, u: Float[Array, "*batch n"], centre: Float[Array, " *batch"]) -> Float[Array, "*batch n"]:
        """Returns `∫₀ᵘ (Q(v) - centre) dv`. A centre near the law keeps digits when the law lies far from 0."""
        xp = namespace(self, u)
        cell, share = self._locate(u)
        cell_integrals = self.mass * (self.middle - centre[..., None])
        over_earlier_cells = _pick(xp.cumsum(cell_integrals, axis=-1) - cell_integrals, cell)

        # The cell that holds `u` counts only up to `u`.
        low = _pick(self.low, cell)
        high = _pick(self.high, cell)
        partial_mass = share * _pick(self.mass, cell)
        partial_mean = low - centre[..., None] + share * (high - low) / 2
        return over_earlier_cells + partial_mass * partial_mean

    def lower_tail_mean(self, share: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
        """Returns the mean of the lowest share `α` of returns, `∫₀^α Q(u) du / α`, which is the lower CVaR."""
        centre = self.median()
        return centre[..., None] + self.integral(share, centre) / share

    def negated(self) -> "QuantileFunction":
        """Returns the law of `-G`."""
        return QuantileFunction(1 - self.edges[..., ::-1], -self.high[..., ::-1], -self.low[..., ::-1])

    def shifted(self, by: Float[Array, " *batch"]) -> "QuantileFunction":
        """Returns the law of `G + by`, where each law of the batch has its own amount."""
        return QuantileFunction(self.edges, self.low + by[..., None], self.high + by[..., None])

    def spread(self) -> Float[Array, " *batch"]:
        """Returns the mean absolute deviation from the median, `E|G - median G|`."""
        centre = self.median()[..., None]
        return (self.mass * mean_magnitude(self.low - centre, self.high - centre)).sum(-1)

    def scale(self) -> Float[Array, " *batch"]:
        """Returns what errors are measured against: the spread, or `|G|` for a point mass, which has no spread."""
        spread = self.spread()
        return namespace(self).where(spread > 0, spread, abs(self.median()))

    def sampling_distance(self, draws: int) -> Float[Array, " *batch"]:
        """Returns `∫ √(F (1 - F) / draws) dz`, the typical W₁ from this law to so many independent draws of it."""
        # Across a cell `F` is taken at the cell's midpoint, and across a gap it is constant.
        cell_levels = self.edges[..., :-1] + self.mass / 2
        gap_levels = self.edges[..., 1:-1]
        over_cells = root(cell_levels * (1 - cell_levels)) * (self.high - self.low)
        over_gaps = root(gap_levels * (1 - gap_levels)) * (self.low[..., 1:] - self.high[..., :-1])
        return (over_cells.sum(-1) + over_gaps.sum(-1)) / np.sqrt(draws)

    def cell_shifts(self, start: "QuantileFunction", end: "QuantileFunction") -> Float[Array, "*batch cell"]:
        """Returns the mean of `end.quantile(u) - start.quantile(u)` over the levels `u` of each of this law's cells.

        A cell of negligible mass gets 0.

        This turns the change between two runs, such as a fine and a coarse one, into a row of `Estimate.bias`.
        """
        centre = self.median()
        integrated_shift = end.integral(self.edges, centre) - start.integral(self.edges, centre)
        has_mass = self.mass > _NEGLIGIBLE_MASS
        return divide(integrated_shift[..., 1:] - integrated_shift[..., :-1], self.mass * has_mass)

    def _locate(self, u: Float[Array, "*batch n"]) -> tuple[Int[Array, "*batch n"], Float[Array, "*batch n"]]:
        """Returns the index of the cell that holds each level, and the share of that cell's mass below the level.

        A level on an edge belongs to the cell below it, so that at a gap `quantile` gives the gap's lower end.
        """
        xp = namespace(self, u)
        last_cell = self.low.shape[-1] - 1
        cell = xp.minimum(count_below(self.edges[..., 1:], u, inclusive=False), last_cell)
        lower_edge = _pick(self.edges, cell)
        upper_edge = _pick(self.edges, cell + 1)
        return cell, xp.clip(divide(u - lower_edge, upper_edge - lower_edge), 0, 1)

    def _mass_of_cells_begun(self, z: Float[Array, "*batch n"]) -> tuple[Array, Array]:
        """Returns the whole mass of the cells that begin at or below `z`, and the part of it that lies above `z`.

        Only the last of those cells can reach past `z`. The first result is NaN where `z` is.

        The two are returned apart so that `cdf` and `sf` can each combine them without cancellation.
        """
        xp = namespace(self, z)
        cells_begun = count_below(self.low, z, inclusive=True)
        has_begun = cells_begun > 0
        cell = xp.maximum(cells_begun - 1, 0)
        low = _pick(self.low, cell)
        high = _pick(self.high, cell)
        share_above = divide(high - xp.clip(z, low, high), high - low)
        begun_mass = xp.where(has_begun, _pick(self.edges, cell + 1), 0)
        overshoot = xp.where(has_begun, share_above * _pick(self.mass, cell), 0)
        return xp.where(xp.isnan(z), xp.nan, begun_mass), overshoot


def point_masses(places: Float[Array, " *batch"]) -> QuantileFunction:
    """Returns a batch of laws, each of which has all its mass at one of the places."""
    edges = np.tile([0.0, 1.0], (*places.shape, 1))
    return QuantileFunction(edges, places[..., None], places[..., None])


def equal_atoms(ordered: Float[Array, "*batch atom"]) -> QuantileFunction:
    """Returns the laws that give equal mass to each value on the last axis, which must be sorted."""
    xp = namespace(ordered)
    count = ordered.shape[-1]
    edges = xp.broadcast_to(xp.arange(count + 1) / count, (*ordered.shape[:-1], count + 1))
    return QuantileFunction(edges, ordered, ordered)


def padded(law: QuantileFunction, cells: int) -> QuantileFunction:
    """Returns the same law in this many cells, by adding empty ones at its highest return. It is host-only.

    Laws must have equally many cells to share a batch. `cells` must be at least the number that the law has.
    """
    old_cells = law.low.shape[-1]
    padding = [(0, 0)] * len(law.batch_shape) + [(0, cells - old_cells)]
    edges = np.pad(law.edges, padding, "edge")
    high = np.pad(law.high, padding, "edge")
    low = np.concatenate([law.low, high[..., old_cells:]], -1)
    return QuantileFunction(edges, low, high)


def concatenated(batches: Sequence[QuantileFunction]) -> QuantileFunction:
    """Returns the batches joined on their first axis, and padded to one number of cells. It is host-only."""
    cells = max(batch.low.shape[-1] for batch in batches)
    padded_batches = [padded(batch, cells) for batch in batches]
    return QuantileFunction(
        np.concatenate([batch.edges for batch in padded_batches]),
        np.concatenate([batch.low for batch in padded_batches]),
        np.concatenate([batch.high for batch in padded_batches]),
    )


def shift_and_dilation(law: QuantileFunction, error: ArrayLike) -> Float[Array, "*batch 2 cell"]:
    """Returns how far each cell may have moved, for an error whose size is known and whose form is not.

    `error` is a W₁ distance as a share of the law's scale, one for each law. The two rows are two forms that it may
    take, each of that size: a shift of the whole law, and a dilation about its median.

    The result serves as `Estimate.bias`. Both forms are needed, since a shift leaves the standard deviation as it is,
    and a dilation leaves the median.
    """
    xp = namespace(law, error)
    dilation = law.middle - law.median()[..., None]
    shift = 0 * dilation + law.scale()[..., None]  # the first term gives it the dilation's shape
    return xp.minimum(error, _LARGEST_ERROR)[..., None, None] * xp.stack([shift, dilation], axis=-2)


def mean_magnitude(start: Array, end: Array) -> Array:
    """Returns the mean of `|y|` as `y` moves linearly from `start` to `end`.

    For magnitudes `a` and `b` at the ends that is `(a + b) / 2`, less `a b / (a + b)` if `y` changes sign.
    """
    xp = namespace(start, end)
    start_magnitude = xp.abs(start)
    end_magnitude = xp.abs(end)
    total = start_magnitude + end_magnitude
    changes_sign = (start < 0) != (end < 0)
    correction = start_magnitude * divide(end_magnitude, total) * changes_sign
    return total / 2 - correction


def wasserstein(first: QuantileFunction, second: QuantileFunction) -> Float[Array, " *batch"]:
    """Returns `W₁ = ∫₀¹ |Q₁(u) - Q₂(u)| du` for two batches that broadcast together.

    It is exact, since `Q₁ - Q₂` is linear between neighbours among the edges of both laws.
    """
    xp = namespace(first, second)
    batch_shape = np.broadcast_shapes(first.batch_shape, second.batch_shape)

    def broadcast(array: Array) -> Array:
        return xp.broadcast_to(array, batch_shape + array.shape[-1:])

    first = first.map(broadcast)
    second = second.map(broadcast)
    edges = xp.sort(xp.concatenate([first.edges, second.edges], axis=-1), axis=-1)
    mass = edges[..., 1:] - edges[..., :-1]

    # A quantile function may jump at an edge. So the difference is read a quarter of the way in from both ends of each
    # interval, and extrapolated to the ends.
    lower_level = edges[..., :-1] + mass / 4
    upper_level = edges[..., 1:] - mass / 4
    lower_difference = first.quantile(lower_level) - second.quantile(lower_level)
    upper_difference = first.quantile(upper_level) - second.quantile(upper_level)
    quarter_change = (upper_difference - lower_difference) / 2
    return (mass * mean_magnitude(lower_difference - quarter_change, upper_difference + quarter_change)).sum(-1)


@overload
def relative(distance: HostArrayLike, scale: HostArrayLike) -> np.ndarray: ...
@overload
def relative(distance: ArrayLike, scale: ArrayLike) -> Array: ...
def relative(distance: ArrayLike, scale: ArrayLike) -> Array:
    """Returns `distance / scale`. Where the scale is 0, that is 0 for a distance of 0, and otherwise infinite."""
    without_scale = namespace(distance).where(distance == 0, 0, np.inf)
    return divide(distance, scale, without_scale)


def _pick(rows: Float[Array, "*batch entry"], index: Int[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    """Returns `take_along_axis(rows, index, axis=-1)`."""
    is_on_host = type(rows) is np.ndarray and type(index) is np.ndarray
    if is_on_host and rows.size == rows.shape[-1] and rows.ndim == index.ndim:
        return rows.ravel()[index]  # for a single row, this is ten times as quick
    return namespace(rows, index).take_along_axis(rows, index, axis=-1)
