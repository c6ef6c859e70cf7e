"""A CDF as a polynomial on each cell of the return's axis: the discontinuous Galerkin method.

Within a cell, a local coordinate runs from -1 to 1, and the CDF is a sum of Legendre polynomials in it, which are
called modes. The state's mesh has a CDF at each node, so arrays of coefficients have the axes `[node, cell, mode]`.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.polynomial import legendre
from scipy import sparse

from sdeprob._runtime.arrays import Array
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.jump_operator import JumpPayments
from sdeprob.pde.payouts import Ending
from sdeprob.solvers.hjb.cdfs import from_cdf

MODES = 3  # so each cell has a quadratic
AT_LOW = (-1.0) ** np.arange(MODES)  # the value of each mode at the low end of its cell
AT_HIGH = np.ones(MODES)  # and at the high end
_NORMS = np.arange(MODES) + 0.5  # one over the integral of each mode's square

_GAUSS_POINTS, _GAUSS_WEIGHTS = legendre.leggauss(MODES)  # they integrate a product of two modes exactly
_MODE_VALUES = legendre.legvander(_GAUSS_POINTS, MODES - 1)  # the axes are [point, mode]
_MODE_SLOPES = legendre.legval(_GAUSS_POINTS, legendre.legder(np.eye(MODES))).T
# A cell's block of the transport operator is a weighted sum of these four matrices, with axes [test mode, mode].
_TRANSPORT_FORMS = _NORMS[:, None] * np.array(
    [
        _MODE_VALUES.T * _GAUSS_WEIGHTS @ _MODE_SLOPES,  # the slope
        _MODE_VALUES.T * _GAUSS_WEIGHTS * _GAUSS_POINTS @ _MODE_SLOPES,  # the slope times the local coordinate
        np.outer(AT_LOW, AT_LOW),  # the value at the low end
        np.outer(AT_HIGH, AT_HIGH),  # the value at the high end
    ]
)
# Column `k` is the Legendre series, in the place of a unit step within a cell, of that step's coefficient of mode `k`.
_UNIT_STEP = -legendre.legint(np.diag(_NORMS), lbnd=1)

_LEAST_FACTOR = 1e-9  # the least discount factor of a remap, so that the images of the edges stay distinct
_LEAST_WIDTH = np.finfo(float).tiny ** 0.5  # stands in for a cell's width where that has rounded to 0
_LAW_PIECES = 1024  # a law that is read from the polynomials gets about this many linear pieces,
_PIECES_PER_CELL = (4, 32)  # but at least and at most so many in each cell
_RAMP = 1e-6  # the share of a cell's half width over which a jump of the CDF at its edge is spread
_BEYOND_SUPPORT = 1e-9  # the factor by which the axis beyond a law's support is shrunk


class Transport(NamedTuple):
    """The term `(r - βz) ∂F/∂z`, with upwind fluxes between the cells.

    In one cell it is `blocks @ F`, less `from_below` times the CDF at the high end of the cell below, and less
    `from_above` times the CDF at the low end of the cell above.
    """

    blocks: Float[np.ndarray, "cell node mode mode"]
    from_below: Float[np.ndarray, "cell node mode"]
    from_above: Float[np.ndarray, "cell node mode"]


def transport(
    edges: Float[np.ndarray, " cell+1"], reward: Float[np.ndarray, " node"], rate: Float[np.ndarray, " node"]
) -> Transport:
    """Returns the transport term on the cells between these edges, for each node's reward `r` and discount rate `β`.

    Backwards in time, the CDF moves along the return's axis at the speed `r - βz`. So a cell takes in the value of the
    cell below where the speed at its low end is positive, and that of the cell above where the speed at its high end is
    negative.

    Let `s` be the speed in the local coordinate `ξ`, and `Pᵢ` a mode. The term's coefficient of that mode is
    `_NORMS[i]` times

        ∫ s ∂F/∂ξ Pᵢ dξ + max(s(-1), 0) (F(-1) - F_below) Pᵢ(-1) + max(-s(1), 0) (F(1) - F_above) Pᵢ(1),

    where `F_below` and `F_above` are the neighbouring cells' values at the shared edges. Since `s` is linear in `ξ`,
    the integral gives the first two of `_TRANSPORT_FORMS`, and the cell's own values at its ends give the other two.
    """
    speed = reward - rate * edges[:, None]
    half_width = np.diff(edges)[:, None] / 2
    # These are the speeds in the local coordinate at each cell's ends. The speed is linear between them.
    at_low = speed[:-1] / half_width
    at_high = speed[1:] / half_width
    inflow_below = np.maximum(at_low, 0)
    inflow_above = np.maximum(-at_high, 0)
    form_weights = np.stack([(at_low + at_high) / 2, (at_high - at_low) / 2, inflow_below, inflow_above], axis=-1)
    blocks = form_weights @ _TRANSPORT_FORMS.reshape(len(_TRANSPORT_FORMS), -1)
    return Transport(
        blocks=blocks.reshape(*at_low.shape, MODES, MODES),
        from_below=inflow_below[..., None] * (_NORMS * AT_LOW),
        from_above=inflow_above[..., None] * (_NORMS * AT_HIGH),
    )


class _Overlaps(NamedTuple):
    """The intervals from `start` to `end` in which, at one node, a new cell overlaps the image of an old cell.

    The old and the new cells have the same edges. An image is where `Remap` takes a cell: `gain + factor * edges`.
    An `old_cell` that is one past the last stands for all that lies above the last cell's image.
    """

    node: Int[np.ndarray, " overlap"]
    new_cell: Int[np.ndarray, " overlap"]
    old_cell: Int[np.ndarray, " overlap"]
    start: Float[np.ndarray, " overlap"]
    end: Float[np.ndarray, " overlap"]

    @classmethod
    def of(cls, edges: Float[np.ndarray, " cell+1"], images: Float[np.ndarray, "node cell+1"]) -> "_Overlaps":
        """Returns the overlaps, by merging the edges with their images at each node. They are in the cells' order."""
        cell_count = len(edges) - 1
        both = np.c_[np.broadcast_to(edges, images.shape), images]
        order = np.argsort(both, axis=-1, kind="stable")
        cuts = np.take_along_axis(both, order, -1)
        # Between two neighbouring cuts, the edges passed so far give the new cell, and the images passed the old one.
        is_edge = order <= cell_count
        new_cell = np.cumsum(is_edge, axis=-1)[:, :-1] - 1
        old_cell = np.cumsum(~is_edge, axis=-1)[:, :-1] - 1
        # Below the first cell's image the CDF is 0, so nothing comes from there.
        is_needed = (new_cell >= 0) & (new_cell < cell_count) & (old_cell >= 0) & (np.diff(cuts) > 0)
        node, cut = np.nonzero(is_needed)
        return cls(node, new_cell[node, cut], old_cell[node, cut], cuts[node, cut], cuts[node, cut + 1])

    def modes(
        self, low: Float[np.ndarray, " overlap"], high: Float[np.ndarray, " overlap"]
    ) -> Float[np.ndarray, "point overlap mode"]:
        """Returns, at the Gauss points of each overlap, the modes of a cell that runs from `low` to `high`."""
        width = np.maximum(high - low, _LEAST_WIDTH)
        local = (self.start - low + self.end - high + np.outer(_GAUSS_POINTS, self.end - self.start)) / width
        return legendre.legvander(local, MODES - 1)


class Remap(NamedTuple):
    """Exact transport: the map from the CDF of `G` at each node to that of `gain + factor * G`, projected on the cells.

    It is affine, since the CDF is 1 above the last cell. `from_above` is the constant part that this brings in.
    """

    matrix: sparse.bsr_array
    from_above: Float[np.ndarray, "node cell mode"]

    @classmethod
    def of(
        cls, edges: Float[np.ndarray, " cell+1"], gain: Float[np.ndarray, " node"], factor: Float[np.ndarray, " node"]
    ) -> "Remap":
        """Returns the map, from the integrals of each new mode times each old one over the overlaps of their cells.

        The new CDF is `F((z - gain) / factor)`, so each old cell's polynomial is stretched over that cell's image. The
        coefficient of the new mode `Pᵢ` is `_NORMS[i]` times the integral of that CDF times `Pᵢ`, in the new cell's
        local coordinate. Both are polynomials within an overlap, so Gauss' rule is exact there.
        """
        node_count = len(gain)
        cell_count = len(edges) - 1
        images = gain[:, None] + np.maximum(factor, _LEAST_FACTOR)[:, None] * edges
        overlaps = _Overlaps.of(edges, images)
        node = overlaps.node
        new_cell = overlaps.new_cell
        is_above = overlaps.old_cell == cell_count
        # The minimum only keeps an index in range. Those overlaps have the CDF 1, and go to `from_above` alone.
        old_cell = np.minimum(overlaps.old_cell, cell_count - 1)

        # The axes are `q` for the Gauss point, `p` for the overlap, `i` for the new mode and `j` for the old one.
        weights = np.outer(_GAUSS_WEIGHTS, (overlaps.end - overlaps.start) / np.diff(edges)[new_cell])
        tests = overlaps.modes(edges[new_cell], edges[new_cell + 1]) * weights[..., None] * _NORMS
        old_modes = overlaps.modes(images[node, old_cell], images[node, old_cell + 1])
        blocks = np.einsum("qpi,qpj->pij", tests, old_modes)

        rows = node * cell_count + new_cell
        columns = node * cell_count + old_cell
        from_above = np.zeros((node_count * cell_count, MODES))
        np.add.at(from_above, rows[is_above], tests[:, is_above].sum(0))
        # The overlaps come in the order of their rows, so a search finds where each row's blocks begin.
        row_starts = np.searchsorted(rows[~is_above], np.arange(node_count * cell_count + 1))
        shape = (from_above.size, from_above.size)
        matrix = sparse.bsr_array((blocks[~is_above], columns[~is_above], row_starts), shape)
        return cls(matrix, from_above.reshape(node_count, cell_count, MODES))

    def __call__(self, cdfs: Float[np.ndarray, "node cell mode"]) -> Float[np.ndarray, "node cell mode"]:
        return (self.matrix @ cdfs.ravel()).reshape(cdfs.shape) + self.from_above


class PayingJumps(NamedTuple):
    """What the jumps that pay add to the equation: their rates, times the CDFs where they land, shifted by the amounts.

    Attributes:
        links: The rates of the jumps, as in `JumpPayments`.
        shifts: For each of its terms, the linear part of the mean shift of one node's coefficients.
        from_above: The constant part of the whole, which comes from the CDF being 1 above the last cell.
    """

    links: sparse.csr_array
    shifts: Float[np.ndarray, "term old new"]
    from_above: Float[np.ndarray, "node cell mode"]

    @classmethod
    def of(cls, edges: Float[np.ndarray, " cell+1"], payments: JumpPayments) -> "PayingJumps":
        """Returns the operator, by averaging the exact shift for each amount over each term's chances."""
        amount_count = len(payments.amounts)
        cell_count = len(edges) - 1
        size = MODES * cell_count
        # Each amount takes the place of a node, so this matrix has one block on its diagonal for each.
        remap = Remap.of(edges, payments.amounts, np.ones(amount_count))
        entries = remap.matrix.tocoo()
        amount, new = np.divmod(entries.row, size)
        old = entries.col % size
        # Each row is one amount's block, transposed and flattened, so that one product averages the blocks for all
        # terms.
        by_amount = sparse.csr_array((entries.data, (amount, old * size + new)), (amount_count, size**2))
        shifts = (sparse.csr_array(payments.chances) @ by_amount).toarray().reshape(-1, size, size)

        constant_by_term = payments.chances @ remap.from_above.reshape(-1, size)
        # `links` has a column for each pair of a term and a landing node, and the constant is the same at all nodes.
        from_above = payments.links @ np.repeat(constant_by_term, payments.links.shape[0], 0)
        return cls(payments.links, shifts, from_above.reshape(-1, cell_count, MODES))

    def __call__(self, cdfs: Float[np.ndarray, "node cell mode"]) -> Float[np.ndarray, "node cell mode"]:
        """Returns the linear part alone, without `from_above`."""
        # `shifted` has the axes `[term, node, cell * mode]`, and its first two match the columns of `links`.
        shifted = cdfs.reshape(len(cdfs), -1) @ self.shifts
        return (self.links @ shifted.reshape(-1, shifted.shape[-1])).reshape(cdfs.shape)


def projected(edges: Float[np.ndarray, " cell+1"], ending: Ending) -> Float[np.ndarray, "node cell mode"]:
    """Returns, for each node, the weighted sum of the CDFs of what the ending pays, projected on the cells.

    Each piece of a law is taken as an atom at its middle, whose CDF is a step.
    """
    cell_count = len(edges) - 1
    law_count, piece_count = ending.laws.low.shape
    places = ending.laws.middle.ravel()
    masses = ending.laws.mass.ravel()
    law = np.repeat(np.arange(law_count), piece_count)
    cell = np.clip(np.searchsorted(edges, places, "right") - 1, 0, cell_count - 1)
    local = np.clip(2 * (places - edges[cell]) / np.diff(edges)[cell] - 1, -1, 1)

    def sum_by_cell(by_atom: Float[Array, " atom"]) -> Float[np.ndarray, "law cell"]:
        return np.bincount(law * cell_count + cell, by_atom, law_count * cell_count).reshape(law_count, cell_count)

    # An atom adds a step to its own cell, and its whole mass to the constant mode of every cell above.
    cdfs = np.stack([sum_by_cell(masses * step) for step in legendre.legval(local, _UNIT_STEP)], axis=-1)
    cdfs[:, 1:, 0] += np.cumsum(sum_by_cell(masses), axis=1)[:, :-1]
    return (ending.weights @ cdfs.reshape(law_count, -1)).reshape(-1, cell_count, MODES)


def as_laws(
    edges: Float[np.ndarray, " cell+1"],
    jump_edges: Float[np.ndarray, " jump"],
    cdfs: Float[np.ndarray, "law cell mode"],
    support: Float[np.ndarray, " 2"],
) -> QuantileFunction:
    """Returns the laws whose CDFs are nearest to these polynomials, and lie within the support.

    A CDF may jump only at the edges in `jump_edges`. At every other edge, the two cells are given a common value.
    """
    pieces = int(np.clip(_LAW_PIECES // cdfs.shape[1], *_PIECES_PER_CELL))
    local = np.linspace(-1, 1, pieces + 1)
    local[[0, -1]] *= 1 - _RAMP  # a jump becomes a steep ramp, since only a true atom may have a flat quantile function
    values = cdfs @ legendre.legvander(local, MODES - 1).T

    widths = np.diff(edges)
    from_below = values[:, :-1, -1]  # these two are views, of the values on either side of each inner edge
    from_above = values[:, 1:, 0]
    share_below = widths[1:] / (widths[1:] + widths[:-1])  # the narrower cell is the more accurate
    common = share_below * from_below + (1 - share_below) * from_above
    is_continuous = ~np.isin(edges[1:-1], jump_edges)
    from_below[:, is_continuous] = common[:, is_continuous]
    from_above[:, is_continuous] = common[:, is_continuous]

    inner_knots = edges[:-1, None] + widths[:, None] * (1 + local) / 2
    knots = np.r_[edges[0], inner_knots.ravel(), edges[-1]]
    # The axes become `[law, knot]`, with the values 0 and 1 added at the two ends of the return's axis.
    levels = np.pad(values.reshape(len(values), -1), ((0, 0), (1, 1)), constant_values=(0, 1))
    # Knots beyond the support move very close to its ends. On the ends themselves they would make atoms.
    inside = np.clip(knots, *support)
    return from_cdf(inside + _BEYOND_SUPPORT * (knots - inside), levels)
