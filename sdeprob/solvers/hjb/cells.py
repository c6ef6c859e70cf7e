"""A CDF as a polynomial on each cell of the return's axis: the discontinuous Galerkin method.

Arrays of coefficients have axes `[node, cell, degree]`, in the Legendre basis.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre
from scipy import sparse

from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.jump_operator import JumpPayments
from sdeprob.pde.payouts import Ending
from sdeprob.solvers.hjb.cdfs import from_cdf

MODES = 3
# each mode at the ends of its cell
AT_LOW = (-1.0) ** np.arange(MODES)
AT_HIGH = np.ones(MODES)
_NORMS = np.arange(MODES) + 0.5

_POINTS, _WEIGHTS = legendre.leggauss(MODES)
_VALUES = legendre.legvander(_POINTS, MODES - 1)
_SLOPES = legendre.legval(_POINTS, legendre.legder(np.eye(MODES))).T
# Tested against each mode: the slope, the slope times the position, and the value at each end.
_FORMS = _NORMS[:, None] * np.array(
    [
        _VALUES.T * _WEIGHTS @ _SLOPES,
        _VALUES.T * _WEIGHTS * _POINTS @ _SLOPES,
        np.outer(AT_LOW, AT_LOW),
        np.outer(AT_HIGH, AT_HIGH),
    ]
)
_STEPS = -legendre.legint(np.diag(_NORMS), lbnd=1)  # the modes of a unit step, as polynomials in its place


class Transport(NamedTuple):
    """`(r - βz) ∂F/∂z` with upwind fluxes: `blocks @ F`, less the inflows times the neighbours' end values."""

    blocks: np.ndarray  # [cell, node, degree, degree]
    from_below: np.ndarray
    from_above: np.ndarray


def transport(edges: np.ndarray, reward: np.ndarray, rate: np.ndarray) -> Transport:
    speed = reward - rate * edges[:, None]
    half = np.diff(edges)[:, None] / 2
    low = speed[:-1] / half
    high = speed[1:] / half
    rising = np.maximum(low, 0)
    falling = np.maximum(-high, 0)
    factors = np.stack([(low + high) / 2, (high - low) / 2, rising, falling], axis=-1)
    blocks = (factors @ _FORMS.reshape(4, -1)).reshape(*low.shape, MODES, MODES)
    return Transport(blocks, rising[..., None] * (_NORMS * AT_LOW), falling[..., None] * (_NORMS * AT_HIGH))


class Remap(NamedTuple):
    """Exact transport: the CDFs of `gain + factor * G` at each node, projected back onto the cells."""

    matrix: sparse.bsr_array
    from_above: np.ndarray  # beyond the last cell the CDF is 1

    @classmethod
    def of(cls, edges: np.ndarray, gain: np.ndarray, factor: np.ndarray) -> "Remap":
        nodes = len(gain)
        count = len(edges) - 1
        images = gain[:, None] + np.maximum(factor, 1e-9)[:, None] * edges
        both = np.c_[np.broadcast_to(edges, images.shape), images]
        order = np.argsort(both, axis=-1, kind="stable")
        cuts = np.take_along_axis(both, order, -1)
        # Each piece lies in one new cell, and in the image of one old cell.
        new = np.cumsum(order <= count, axis=-1)[:, :-1] - 1
        old = np.arange(new.shape[1]) - new - 1
        node, piece = np.nonzero((new >= 0) & (new < count) & (old >= 0) & (np.diff(cuts) > 0))
        new = new[node, piece]
        old = old[node, piece]
        start = cuts[node, piece]
        end = cuts[node, piece + 1]
        is_above = old == count
        old = np.minimum(old, count - 1)

        def modes(low: np.ndarray, high: np.ndarray) -> np.ndarray:
            width = np.maximum(high - low, np.finfo(float).tiny ** 0.5)
            within = (start - low + end - high + np.outer(_POINTS, end - start)) / width
            return legendre.legvander(within, MODES - 1)

        weights = np.outer(_WEIGHTS, (end - start) / np.diff(edges)[new])
        tests = modes(edges[new], edges[new + 1]) * weights[..., None] * _NORMS
        blocks = np.einsum("qpi,qpj->pij", tests, modes(images[node, old], images[node, old + 1]))
        rows = node * count + new
        from_above = np.zeros((nodes * count, MODES))
        np.add.at(from_above, rows[is_above], tests[:, is_above].sum(0))
        starts = np.searchsorted(rows[~is_above], np.arange(nodes * count + 1))
        matrix = sparse.bsr_array((blocks[~is_above], (node * count + old)[~is_above], starts), (from_above.size,) * 2)
        return cls(matrix, from_above.reshape(nodes, count, MODES))

    def __call__(self, modes: np.ndarray) -> np.ndarray:
        return (self.matrix @ modes.ravel()).reshape(modes.shape) + self.from_above


class Paying(NamedTuple):
    """What the jumps that pay bring in: their rates, times the CDFs where they land, shifted by the amounts."""

    links: sparse.csr_array
    shifts: np.ndarray  # [term, old coefficient, new coefficient]
    from_above: np.ndarray

    @classmethod
    def of(cls, edges: np.ndarray, payments: JumpPayments) -> "Paying":
        remap = Remap.of(edges, payments.amounts, np.ones(len(payments.amounts)))
        size = MODES * (len(edges) - 1)
        entries = remap.matrix.tocoo()
        amount, new = np.divmod(entries.row, size)
        each = sparse.csr_array(
            (entries.data, (amount, entries.col % size * size + new)), (len(payments.amounts), size**2)
        )
        above = np.repeat(payments.chances @ remap.from_above.reshape(-1, size), payments.links.shape[0], 0)
        shifts = (sparse.csr_array(payments.chances) @ each).toarray().reshape(-1, size, size)
        return cls(payments.links, shifts, (payments.links @ above).reshape(-1, len(edges) - 1, MODES))

    def __call__(self, modes: np.ndarray) -> np.ndarray:
        """Without `from_above`, so it is linear."""
        shifted = modes.reshape(len(modes), -1) @ self.shifts
        return (self.links @ shifted.reshape(-1, shifted.shape[-1])).reshape(modes.shape)


def projected(edges: np.ndarray, ending: Ending) -> np.ndarray:
    """For each node, the weighted sum of the CDFs of what the ending pays."""
    count = len(edges) - 1
    (laws, _) = ending.laws.low.shape
    places = ending.laws.middle.ravel()
    mass = ending.laws.mass.ravel()
    cell = np.clip(np.searchsorted(edges, places, "right") - 1, 0, count - 1)
    within = np.clip(2 * (places - edges[cell]) / np.diff(edges)[cell] - 1, -1, 1)
    rows = np.repeat(np.arange(laws), len(places) // laws)

    def summed(values: np.ndarray) -> np.ndarray:
        return np.bincount(rows * count + cell, values, laws * count).reshape(laws, count)

    modes = np.stack([summed(mass * mode) for mode in legendre.legval(within, _STEPS)], axis=-1)
    modes[:, 1:, 0] += np.cumsum(summed(mass), axis=1)[:, :-1]
    return (ending.weights @ modes.reshape(laws, -1)).reshape(-1, count, MODES)


def as_laws(edges: np.ndarray, sharp: np.ndarray, modes: np.ndarray, bounds: np.ndarray) -> QuantileFunction:
    """The monotone laws nearest to these CDFs. A CDF may jump only at the edges listed in `sharp`."""
    pieces = int(np.clip(1024 // modes.shape[1], 4, 32))
    within = np.linspace(-1, 1, pieces + 1)
    within[[0, -1]] *= 1 - 1e-6  # a jump becomes a steep ramp, since only a true atom may be flat
    values = modes @ legendre.legvander(within, MODES - 1).T
    is_joined = ~np.isin(edges[1:-1], sharp)
    widths = np.diff(edges)
    # The narrower cell knows the value at their common edge better.
    share = widths[1:] / (widths[1:] + widths[:-1])
    common = (share * values[:, :-1, -1] + (1 - share) * values[:, 1:, 0])[:, is_joined]
    values[:, :-1, -1][:, is_joined] = values[:, 1:, 0][:, is_joined] = common
    knots = np.r_[edges[0], (edges[:-1, None] + widths[:, None] * (1 + within) / 2).ravel(), edges[-1]]
    values = np.pad(values.reshape(len(values), -1), ((0, 0), (1, 1)), constant_values=(0, 1))
    inside = np.clip(knots, *bounds)
    return from_cdf(inside + 1e-9 * (knots - inside), values)
