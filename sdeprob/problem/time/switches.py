"""Finding each time at which a coefficient changes its branch: a comparison, a rounding, a look-up or a kink.

The span is scanned at many times, and each interval whose ends take different branches is bisected. Two switches may
hide between neighbouring times, so the scan is also searched for inequalities that nearly changed.

A switch is a jump if a signal is discontinuous there, and otherwise a kink. A margin is the difference between the two
sides of an inequality, or the argument of an exponential or a sigmoid. `_tracing/time_dependence.py` finds the signals
and the margins.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob.problem.time.probe import Probe, ProbeReadings

MOST_SWITCHES = 100_000  # that steps will follow
_SCAN_SIZES = (2**14, 2**17, 2**20)  # times in a scan; the next size is taken if one is too coarse
_JITTER = (0.2, 0.8)  # the range of the share of the way through its cell at which each of those times lies
_CROWDED = 0.25  # the share of a scan's cells with a switch, past which pairs of switches could hide in others
_DIP_SHARE = 0.41  # of the margins at the neighbouring times together, below which a margin may hide a crossing
_ZOOM = 8  # intervals into which the bracket of a near miss is cut at each turn
_MOST_NEAR_MISSES = 2**14  # that are followed up
_STEEP_CHANGE = 2.0  # of a margin between two times of the scan, past which a pulse could lie between them
_PULSE_OFFSETS = 4.0 ** -np.arange(1, 12)  # in cells of the scan: where signals are read on each side of such a place
_MOST_PULSES = 2**11  # such places that are read
_JUMP_RATIO = 4  # a jump changes a signal by more than this many times the sum of its changes on either side
_EARLIEST = 1e-3  # the time after `t0` at which the search for the last switch begins
_LATEST = 1e7  # the time after `t0` at which it ends
_LATE_SCAN_SIZE = 2048  # times between those two, in geometric progression


class Switches(NamedTuple):
    """The times at which coefficients change their branch, and the scan that found them."""

    jumps: np.ndarray  # the times at which a signal jumps
    kinks: np.ndarray  # the times at which none does
    scan: Float[np.ndarray, " time"]  # the times that were read, which are dense where a narrow pulse may lie
    signals: Float[np.ndarray, "time signal"]  # at those times


def find_switches(probe: Probe, start: float, end: float, resolution: float) -> Switches | None:
    """Returns the switches between two times, each to well within `resolution`, or `None` if there are too many."""
    # The scan is refined until it is not `_CROWDED`. A finest scan that still is has more than `MOST_SWITCHES`.
    for count in _SCAN_SIZES:
        scan = _scan_times(start, end, count, resolution)
        samples = probe(scan)
        change_count = np.count_nonzero(np.diff(samples.branches))
        if change_count > MOST_SWITCHES:
            return None
        if change_count < _CROWDED * count:
            break
    times = scan
    branches = samples.branches
    # The times of near misses join the scan for the bisection alone, so that a window between two samples shows.
    near_misses = _near_misses(probe, scan, samples, resolution)
    if len(near_misses):
        times, order = np.unique(np.r_[scan, near_misses], return_index=True)
        branches = np.r_[branches, probe(near_misses).branches][order]
    # `_is_jump` reads one resolution to each side of a switch, so the switch must be placed more closely than that.
    switches = _bisected(probe, times, branches, resolution / 4)
    if switches is None:
        return None
    is_jump = _is_jump(probe, switches, resolution) if len(switches) else np.zeros(0, bool)
    signals = samples.signals
    centres = _pulse_centres(scan, samples.margins, near_misses)
    if len(centres):
        offsets = (end - start) / count * np.r_[-_PULSE_OFFSETS, _PULSE_OFFSETS]
        close = np.add.outer(centres, offsets).ravel().clip(scan[0], scan[-1])
        scan, order = np.unique(np.r_[scan, close], return_index=True)
        signals = np.r_[signals, probe(close).signals][order]
    return Switches(switches[is_jump], switches[~is_jump], scan, signals)


def last_switch(probe: Probe) -> float:
    """Returns the time after `t0` by which the switches are over, or 0 if there are none or they never are."""
    elapsed = np.geomspace(_EARLIEST, _LATEST, _LATE_SCAN_SIZE)
    has_switched = np.diff(probe(np.asarray(probe.t0) + elapsed).branches) != 0
    last = elapsed[1:][has_switched].max(initial=0)
    goes_on_for_ever = last >= elapsed[-1] / 10  # a switch in the last decade of the scan is taken to show that
    return 0.0 if goes_on_for_ever else float(last)


def _scan_times(start: float, end: float, count: int, resolution: float) -> np.ndarray:
    """Returns a time in each of so many equal cells, and a time just inside each end."""
    # Even times could all fall on one phase of a period.
    shares = np.random.default_rng(0).uniform(*_JITTER, count)
    inner = start + (end - start) * (np.arange(count) + shares) / count
    first = start + resolution
    last = end - resolution
    return np.r_[first, inner.clip(first, last), last]


def _bisected(
    probe: Probe, times: Float[np.ndarray, " time"], branches: Int[np.ndarray, " time"], width: float
) -> np.ndarray | None:
    """Returns each time at which the branches change, to within `width`, or `None` if there are too many.

    Both halves of a bracket are kept if each holds a change, so a narrow window beside a switch is found too.
    """
    changes = np.flatnonzero(np.diff(branches))
    low = times[changes]
    high = times[changes + 1]
    at_low = branches[changes]
    at_high = branches[changes + 1]
    while len(low) and (high - low).max() > width:
        middle = (low + high) / 2
        at_middle = probe(middle).branches
        # The lower halves come first, and then the upper ones.
        holds_a_change = np.r_[at_low != at_middle, at_middle != at_high]
        low = np.r_[low, middle][holds_a_change]
        high = np.r_[middle, high][holds_a_change]
        at_low = np.r_[at_low, at_middle][holds_a_change]
        at_high = np.r_[at_middle, at_high][holds_a_change]
        if len(low) > 2 * MOST_SWITCHES:  # one switch may have two brackets until they are joined below
            return None
    switches = np.sort((low + high) / 2)
    # Changes in neighbouring brackets, as on both sides of one exact tie, are one switch.
    is_distinct = np.diff(switches, prepend=-np.inf) > 2 * width
    switches = switches[is_distinct]
    return switches if len(switches) <= MOST_SWITCHES else None


def _near_misses(probe: Probe, scan: np.ndarray, samples: ProbeReadings, resolution: float) -> np.ndarray:
    """Returns the times at which the two sides of an inequality come closest, where they may cross between samples.

    Such a place shows in the scan as a sharp dip of the margin towards 0. Its bracket is narrowed about the least
    margin, until it is no wider than `resolution`. If the sides do cross, as in `abs(t - 1) < 1e-9`, the time then
    lies inside that window, and bisection finds both of its ends.
    """
    rows, columns = _dips(samples.margins)
    low = scan[rows - 1]
    high = scan[rows + 1]
    signs = np.sign(samples.margins[rows, columns])
    dips = np.arange(len(rows))
    while len(rows) and (high - low).max() > resolution:
        times = np.linspace(low, high, _ZOOM + 1, axis=-1)
        # The axes are (dip, time, margin). Each dip follows its own margin, signed so that a crossing is negative.
        all_margins = probe(times.ravel()).margins.reshape(*times.shape, -1)
        margins = signs[:, None] * all_margins[dips, :, columns]
        nearest = margins.argmin(-1).clip(1, _ZOOM - 1)
        low = times[dips, nearest - 1]
        high = times[dips, nearest + 1]
    return (low + high) / 2


def _dips(margins: Float[np.ndarray, "time margin"]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and the columns at which a margin is nearer to 0 than both its neighbours in time.

    It must also be less than `_DIP_SHARE` of their sum, so a shallow dip far from 0 does not count. The scan's gaps are
    from 0.4 to 1.6 cells long, so a margin that reaches 0 in the shape of a V gives at most 0.8 / (0.8 + 1.2).

    A margin that changes its sign beside the time is no dip, since the scan shows that switch anyway. Of two equal
    neighbours only the first counts. Only the earliest `_MOST_NEAR_MISSES` dips are returned.
    """
    with np.errstate(all="ignore"):
        signs = np.sign(margins[1:-1])
        before = signs * margins[:-2]
        here = signs * margins[1:-1]
        after = signs * margins[2:]
        rows, columns = np.nonzero((here < before) & (here <= after) & (here < _DIP_SHARE * (before + after)))
    return rows[:_MOST_NEAR_MISSES] + 1, columns[:_MOST_NEAR_MISSES]


def _pulse_centres(scan: np.ndarray, margins: Float[np.ndarray, "time margin"], near_misses: np.ndarray) -> np.ndarray:
    """Returns the times at which a margin passes or nears 0 so fast that the scan could miss a pulse there."""
    with np.errstate(all="ignore"):
        changes = np.diff(margins, axis=0)
        is_steep = np.isfinite(changes) & (abs(changes) > _STEEP_CHANGE)
        rows, columns = np.nonzero(is_steep & (margins[:-1] * margins[1:] <= 0))
    crossings = scan[rows] - np.diff(scan)[rows] * margins[rows, columns] / changes[rows, columns]
    # A margin may be equal at the two ends of the cell that holds its dip, so the cells beside that one count too.
    is_near_a_steep_cell = np.convolve(is_steep.any(-1), np.ones(3), "same") > 0
    cells = (np.searchsorted(scan, near_misses) - 1).clip(0, len(changes) - 1)
    return np.unique(np.r_[crossings, near_misses[is_near_a_steep_cell[cells]]])[:_MOST_PULSES]


def _is_jump(probe: Probe, times: Float[np.ndarray, " time"], resolution: float) -> Bool[np.ndarray, " time"]:
    """Returns whether any signal changes far more across each time than over equal intervals on either side of it."""
    offsets = resolution * np.array([-3, -1, 1, 3])
    signals = probe(np.add.outer(offsets, times).ravel()).signals
    signals = signals.reshape(len(offsets), len(times), signals.shape[-1])
    before, across, after = abs(np.diff(signals, axis=0))
    rounding = probe.signal_rounding * abs(signals).max(0)
    return (across > _JUMP_RATIO * (before + after) + rounding).any(-1)
