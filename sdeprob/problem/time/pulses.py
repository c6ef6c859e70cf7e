"""Cutting time into cells on which every signal is close to a cubic, so that no step can pass over a pulse.

A signal is a value within a coefficient that depends on the time, and a pulse is a smooth but narrow feature of one.
See `_tracing/time_dependence.py`. The scan is the dense set of times at which `switches.py` has read the signals.
"""

import numpy as np
from jaxtyping import Bool, Float
from numpy.polynomial import chebyshev

from sdeprob.problem.time.probe import Probe
from sdeprob.problem.time.switches import MOST_SWITCHES, Switches

# A cubic is fitted to a signal at these shares of the way through a cell.
_FITTED_SHARES = np.array([0.04, 0.31, 0.69, 0.96])
# It is checked at these shares, and at the times of the scan.
_CHECKED_SHARES = np.array([0.153, 0.471, 0.862])
# The first matrix gives the cubic's Chebyshev coefficients, and the second gives its values at the checked shares.
_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(2 * _FITTED_SHARES - 1, 3))
_TO_CHECKED_VALUES = chebyshev.chebvander(2 * _CHECKED_SHARES - 1, 3)

_UNEXPLAINED = 0.05  # the share of its own bend that a cubic may miss, since a step's error estimate sees that bend
_NEGLIGIBLE = 1e-6  # the share of the area between a signal and its median that a cell may miss in any case
_NARROWEST = 16  # resolutions: a cell that is no wider is not examined
_WIDEST = 1 / 32  # of the span: a wider cell's bend could hide a small pulse
_WIDTH_SLACK = 1.01  # so that rounding does not split a cell of just the widest width
_MOST_EVENED = 4  # the greatest multiple of the least width that `_evened` cuts up


def smooth_cells(probe: Probe, edges: np.ndarray, switches: Switches, resolution: float) -> np.ndarray | None:
    """Returns the given edges with those that pulses need between them, or `None` if too many are needed.

    Cells are split in two, at a kink if they hold one, until each is smooth and narrow. Only a rough cell leaves edges,
    which are its ends and the time at which it was split. A cell is rough if no cubic fits it. One that is merely wide
    is split only so that its halves are examined.

    `edges` must be sorted, and must include both ends and every jump, since no cubic fits across one.
    """
    span = np.ptp(edges)
    kinks = switches.kinks
    # An end may be a pole, so both are left out.
    deviations = abs(switches.signals - np.median(switches.signals, axis=0))[1:-1]
    # For each signal, a miss with less area than this is ignored, so that the far tail of a pulse gets no edges.
    least_area = _NEGLIGIBLE * np.trapezoid(deviations, switches.scan[1:-1], axis=0)
    times, signals = _scan_with_kinks(probe, switches)

    low = edges[:-1]
    high = edges[1:]
    new_edges = [np.zeros(0)]
    while True:
        is_examined = high - low > _NARROWEST * resolution
        if not is_examined.any():
            break
        low = low[is_examined]
        high = high[is_examined]
        is_rough = _is_rough(probe, low, high, times, signals, least_area, resolution)
        middle = _split_times(low, high, kinks, resolution)
        new_edges.append(np.r_[low[is_rough], middle[is_rough], high[is_rough]])
        is_split = is_rough | (high - low > _WIDTH_SLACK * _WIDEST * span)
        # The halves are interleaved, so that the cells stay in order.
        low = np.stack([low, middle], -1)[is_split].ravel()
        high = np.stack([middle, high], -1)[is_split].ravel()
        if len(low) > MOST_SWITCHES:
            return None

    needed = np.union1d(np.concatenate(new_edges), edges)
    # The given edges, and the kinks that became edges, divide the span into pieces that are evened separately.
    fixed = np.union1d(edges, needed[np.isin(needed, kinks)])
    needed = _evened(needed, fixed)
    return needed if len(needed) <= len(edges) + MOST_SWITCHES else None


def _scan_with_kinks(probe: Probe, switches: Switches) -> tuple[np.ndarray, np.ndarray]:
    """Returns the times of the scan and of the kinks, in order, and the signals at those times.

    A narrow pulse that peaks at a kink then shows, even if it lies between two times of the scan.
    """
    if not len(switches.kinks):
        return switches.scan, switches.signals
    times, order = np.unique(np.r_[switches.scan, switches.kinks], return_index=True)
    return times, np.r_[switches.signals, probe(switches.kinks).signals][order]


def _is_rough(
    probe: Probe,
    low: Float[np.ndarray, " cell"],
    high: Float[np.ndarray, " cell"],
    times: Float[np.ndarray, " time"],
    signals: Float[np.ndarray, "time signal"],
    least_area: Float[np.ndarray, " signal"],
    resolution: float,
) -> Bool[np.ndarray, " cell"]:
    """Returns whether, in each cell, a cubic misses some signal by too much, and over more than its `least_area`.

    `times` and `signals` are the scan, which shows a pulse that falls between the cell's own nodes. A cell is rough if,
    for some signal, the largest miss is above both `_UNEXPLAINED * bend + rounding` and `least_area / width`.
    """
    widths = (high - low)[:, None]
    nodes = low[:, None] + widths * np.r_[_FITTED_SHARES, _CHECKED_SHARES]
    # The axes are `(cell, node, signal)`. In `cubics`, the middle one holds the four Chebyshev coefficients.
    at_nodes = probe(nodes.ravel()).signals.reshape(*nodes.shape, signals.shape[-1])
    fitted, checked = np.split(at_nodes, [len(_FITTED_SHARES)], axis=1)
    cubics = _TO_COEFFICIENTS @ fitted
    miss = abs(_TO_CHECKED_VALUES @ cubics - checked).max(1)
    miss = np.maximum(miss, _miss_on_the_scan(low, high, cubics, times, signals, resolution))
    bend = abs(cubics[:, 2:]).sum(1)  # the size of the quadratic and the cubic terms
    allowed = _UNEXPLAINED * bend + probe.signal_rounding * abs(at_nodes).max(1)
    return ((miss > allowed) & (miss * widths > least_area)).any(-1)


def _miss_on_the_scan(
    low: Float[np.ndarray, " cell"],
    high: Float[np.ndarray, " cell"],
    cubics: Float[np.ndarray, "cell 4 signal"],
    times: Float[np.ndarray, " time"],
    signals: Float[np.ndarray, "time signal"],
    resolution: float,
) -> Float[np.ndarray, "cell signal"]:
    """Returns the furthest that the scan's values well within each cell are from its cubic.

    The cells must be in order and must not overlap, but there may be gaps between them. Times within `resolution` of an
    end are left out, since they may lie on the other side of a jump there.
    """
    cell_count, _, signal_count = cubics.shape
    miss = np.zeros((cell_count, signal_count))
    # This is the last cell that begins well before each time, or -1. The time may still lie in a gap after that cell.
    cells = np.searchsorted(low + resolution, times) - 1
    inside = np.flatnonzero((cells >= 0) & (times < high[cells] - resolution))
    if not len(inside):
        return miss
    cells = cells[inside]
    positions = 2 * (times[inside] - low[cells]) / (high - low)[cells] - 1  # from -1 to 1 across the cell
    # Each time is evaluated on its own cell's cubics, whose axes here are `(coefficient, time, signal)`.
    fitted = chebyshev.chebval(positions[:, None], cubics.swapaxes(0, 1)[:, cells], tensor=False)
    # The times are sorted, so those of one cell are consecutive. A cell that holds none keeps the miss 0.
    first_of_each_cell = np.flatnonzero(np.diff(cells, prepend=-1))
    miss[cells[first_of_each_cell]] = np.maximum.reduceat(abs(fitted - signals[inside]), first_of_each_cell)
    return miss


def _split_times(
    low: Float[np.ndarray, " cell"], high: Float[np.ndarray, " cell"], kinks: np.ndarray, resolution: float
) -> Float[np.ndarray, " cell"]:
    """Returns the kink nearest to the middle of each cell if that is well within the cell, and otherwise the middle.

    A cubic does not fit across a kink, so one split there saves many halvings.
    """
    middle = (low + high) / 2
    if not len(kinks):
        return middle
    nearest = kinks[np.searchsorted((kinks[1:] + kinks[:-1]) / 2, middle)]
    is_within = (low + resolution < nearest) & (nearest < high - resolution)
    return np.where(is_within, nearest, middle)


def _evened(edges: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Returns the edges, with each cell of a few times the least width between two `fixed` edges cut to that width.

    Over even steps the trapezoid rule errs far less on a pulse, and so does its gradient in the pulse's place.
    """
    widths = np.diff(edges)
    piece_of_cell = np.searchsorted(fixed, edges[:-1], "right") - 1
    least_width_of_piece = np.minimum.reduceat(widths, np.searchsorted(edges, fixed[:-1]))
    ratios = widths / least_width_of_piece[piece_of_cell]
    part_counts = np.where(ratios < _MOST_EVENED + 0.5, np.rint(ratios), 1)
    # Each old edge is numbered by the parts before it, so interpolating at every whole number cuts each cell evenly.
    return np.interp(np.arange(part_counts.sum() + 1), np.r_[0, part_counts.cumsum()], edges)
