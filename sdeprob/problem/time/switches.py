"""Finding each time at which a coefficient changes its branch: a comparison, a rounding, a look-up or a kink."""

from typing import NamedTuple

import numpy as np

from sdeprob.problem.time.probe import Probe, Samples

MOST_SWITCHES = 100_000
_SCANS = (2**14, 2**17, 2**20)  # times in each; the next is taken if a scan is too coarse
_CROWDED = 0.25  # the share of a scan's cells with a switch, past which pairs of switches could hide in others
_ZOOM = 8
_MOST_NEAR_MISSES = 2**14


class Switches(NamedTuple):
    jumps: np.ndarray
    kinks: np.ndarray  # where no signal jumps
    scan: np.ndarray  # the times that were read, evenly spread
    signals: np.ndarray  # at those times


def find_switches(probe: Probe, start: float, end: float, resolution: float) -> Switches | None:
    """Those between two times, each to well within `resolution`; or `None` if there are too many."""
    for count in _SCANS:
        # Even times could all fall on one phase of a period.
        inner = start + (end - start) * (np.arange(count) + np.random.default_rng(0).uniform(0.2, 0.8, count)) / count
        scan = np.r_[start + resolution, inner.clip(start + resolution, end - resolution), end - resolution]
        samples = probe(scan)
        if (changes := np.count_nonzero(np.diff(samples.branches))) > MOST_SWITCHES:
            return None
        if changes < _CROWDED * count:
            break
    times = scan
    branches = samples.branches
    if len(closest := _near_misses(probe, scan, samples, resolution)):
        times, order = np.unique(np.r_[scan, closest], return_index=True)
        branches = np.r_[branches, probe(closest).branches][order]
    if (found := _bisected(probe, times, branches, resolution / 4)) is None:
        return None
    is_jump = _is_jump(probe, found, resolution) if len(found) else np.zeros(0, bool)
    return Switches(found[is_jump], found[~is_jump], scan, samples.signals)


def last_switch(probe: Probe) -> float:
    """The time after `t0` by which the switches are over, or 0 if they never are."""
    elapsed = np.geomspace(1e-3, 1e7, 2048)
    last = elapsed[1:][np.diff(probe(probe.t0 + elapsed).branches) != 0].max(initial=0)
    return float(last) if last < elapsed[-1] / 10 else 0.0


def _bisected(probe: Probe, times: np.ndarray, branches: np.ndarray, width: float) -> np.ndarray | None:
    """Both halves of a cell are kept if each holds a change, so a narrow window beside a switch is found too."""
    cells = np.flatnonzero(np.diff(branches))
    (low, high), (before, after) = ((array[cells], array[cells + 1]) for array in (times, branches))
    while len(low) and (high - low).max() > width:
        middle = (low + high) / 2
        there = probe(middle).branches
        differs = np.r_[before != there, there != after]
        low = np.r_[low, middle][differs]
        high = np.r_[middle, high][differs]
        before = np.r_[before, there][differs]
        after = np.r_[there, after][differs]
        if len(low) > 2 * MOST_SWITCHES:
            return None
    found = np.sort((low + high) / 2)
    found = found[np.diff(found, prepend=-np.inf) > 2 * width]
    return found if len(found) <= MOST_SWITCHES else None


def _near_misses(probe: Probe, scan: np.ndarray, samples: Samples, resolution: float) -> np.ndarray:
    """Where the sides of a comparison turn back just short of each other, and so may cross between two samples."""
    with np.errstate(all="ignore"):
        before, own, after = (np.sign(samples.margins[1:-1]) * samples.margins[at:][: len(scan) - 2] for at in range(3))
        rows, columns = np.nonzero((own < before) & (own <= after) & (3 * own < before + after))
    rows = rows[:_MOST_NEAR_MISSES]
    columns = columns[:_MOST_NEAR_MISSES]
    low = scan[rows]
    high = scan[rows + 2]
    sign = np.sign(samples.margins[rows + 1, columns])
    each = range(len(rows))
    while len(rows) and (high - low).max() > resolution:
        times = np.linspace(low, high, _ZOOM + 1, axis=-1)
        margins = probe(times.ravel()).margins.reshape(*times.shape, -1)[each, :, columns]
        nearest = (sign[:, None] * margins).argmin(-1).clip(1, _ZOOM - 1)
        low = times[each, nearest - 1]
        high = times[each, nearest + 1]
    return (low + high) / 2


def _is_jump(probe: Probe, times: np.ndarray, resolution: float) -> np.ndarray:
    values = probe(np.add.outer(resolution * np.array([-3, -1, 1, 3]), times).ravel()).signals
    values = values.reshape(4, len(times), values.shape[-1])
    before, across, after = abs(np.diff(values, axis=0))
    return (across > 4 * (before + after) + 64 * probe.rounding * abs(values).max(0)).any(-1)
