"""The breakpoints of a problem: every date, switch and edge of a pulse, in one order."""

from typing import NamedTuple

import jax
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.caching import cached_by_value
from sdeprob.errors import ModelError
from sdeprob.problem.dates import Schedule, rounding_of
from sdeprob.problem.priors import is_open
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.clocks import MOST_CLOCK_STARTS, find_clocks, may_have_clocks
from sdeprob.problem.time.probe import Probe, shaping_constants
from sdeprob.problem.time.pulses import smooth_cells
from sdeprob.problem.time.switches import MOST_SWITCHES, find_switches, last_switch

_FEW_KINKS = 32  # all get an edge; of more, only those that a smooth curve does not pass through
_COARSEST = 1e-4  # of the span: the rounding of time past which a window could be lost in it
_TOO_FAR = "The span of time is too short beside t0 for switches to be placed in this precision: count time from t0."
_TOO_FAST = (
    f"A coefficient switches or turns more than {MOST_SWITCHES:,} times, so the steps cannot follow it. "
    "Shorten the span of time, or replace the fast part by its average."
)
_TOO_MANY_CLOCKS = (
    f"A coefficient switches with a component that keeps time, and starts and updates set that in over "
    f"{MOST_CLOCK_STARTS} ways, so the steps cannot follow every switch. Give fewer starts at a time, or use t."
)


class Timeline(NamedTuple):
    """Between neighbouring `times` there is no date, and every coefficient is smooth in time.

    Attributes:
        times: From the start to the end.
        is_sharp: Whether each is a date, a switch or a kink, and not just the edge of a smooth pulse.
        passed: `[time, schedule]`: how many of its dates are not later.
        inset: A coefficient is read this far inside a step, which clears the rounding of a switch at its end.
        velocity: Of the components that are clocks.
        warning: What could not be resolved, and what to do about it.
    """

    times: np.ndarray
    is_sharp: np.ndarray
    passed: np.ndarray
    side_offset: float
    velocity: np.ndarray | None = None
    warning: str | None = None

    @property
    def pieces(self) -> int:
        return len(self.times) - 1

    @property
    def is_date(self) -> np.ndarray:
        return np.r_[False, np.diff(self.passed, axis=0).any(-1)]

    def only(self, kept: np.ndarray) -> "Timeline":
        """With the chosen times, and both ends."""
        kept = np.r_[True, kept[1:-1], True]
        return self._replace(times=self.times[kept], is_sharp=self.is_sharp[kept], passed=self.passed[kept])

    def until(self, end: float) -> "Timeline":
        whole, (last,) = self.split(np.array([end]), 0)
        return whole._replace(**{name: getattr(whole, name)[: last + 1] for name in ("times", "is_sharp", "passed")})

    def split(self, times: np.ndarray, rounding: float = rounding_of(float)) -> tuple["Timeline", np.ndarray]:
        """With edges at these times too, and the index of each of them. One that is a date but for rounding is it."""
        snapped = _snapped(times, self.times, np.maximum(rounding * abs(times), self.side_offset / 2))
        merged = np.union1d(self.times, snapped)
        passed = self.passed[np.searchsorted(self.times, merged, "right") - 1]
        is_sharp = np.isin(merged, self.times[self.is_sharp])
        return self._replace(times=merged, is_sharp=is_sharp, passed=passed), np.searchsorted(merged, snapped)


def find_timeline(
    problem: FullProblem, end: Array, starts: np.ndarray, *, with_clocks: bool = False, rounding: float = 0.0
) -> Timeline:
    """From `t0` to `end`. Constants that are traced are ignored, so none of them may move a feature.

    Clocks are for paths that all begin at `t0`, from these `starts`. `rounding` is that of `end`.
    """
    plain = Timeline(np.array([problem.t0, end], float), np.zeros(2, bool), np.zeros((2, 0), int), 0.0)
    if not problem.changes_in_time and not (with_clocks and may_have_clocks(problem)):
        return plain
    with jax.core.eval_context(), jax.enable_x64(True):
        clocks = find_clocks(problem, starts) if with_clocks else None
        settings = starts if clocks is None else clocks.settings(problem, starts, float(end))
        probe = Probe.of(problem, settings, clocks)
        if not probe.coefficients and not problem.schedules:
            return plain
        dtypes = [np.asarray(leaf).dtype for leaf in jax.tree.leaves((problem.t0, end, problem.schedules))]
        timeline = _found(probe, problem.schedules, float(end), max(map(rounding_of, dtypes)), rounding)
    if clocks and clocks.is_crowded(starts, settings) and timeline.pieces > find_timeline(problem, end, starts).pieces:
        return timeline._replace(warning=_TOO_MANY_CLOCKS)
    return timeline


def waits_for_values(problem: FullProblem, end: Array) -> bool:
    """Whether a traced number may move a breakpoint."""
    if not problem.changes_in_time:
        return False
    shaping = shaping_constants(problem.continuous)
    return is_traced(problem.t0, end, problem.schedules, shaping, problem.priors if any(map(is_open, shaping)) else {})


def last_breakpoint(problem: FullProblem, starts: np.ndarray, *, with_switches: bool) -> float:
    """The time from `t0` to the last listed date, or switch if they come to an end."""
    latest = [float(one.times.max(initial=-np.inf) - problem.t0) for one in problem.schedules if one.times is not None]
    if with_switches and (probe := Probe.of(problem, starts, find_clocks(problem, starts))).coefficients:
        latest.append(last_switch(probe))
    return max([0.0, *latest])


@cached_by_value
def _found(probe: Probe, schedules: list[Schedule], end: float, rounding: float, end_rounding: float) -> Timeline:
    start = float(probe.t0)
    resolution = 1e-12 * (end - start) + 4 * probe.time_rounding * max(abs(start), abs(end))
    ends = np.array([start, end])
    dates = {}
    times = np.unique(ends)
    for which, schedule in sorted(enumerate(schedules), key=lambda entry: entry[1].rounding):
        first, listed = schedule.between(start, end)
        tolerance = max(schedule.rounding, rounding) * np.maximum(abs(listed), 1e-3 * abs(ends).max())
        listed = _snapped(
            _snapped(listed, ends, max(end_rounding, _rounding_of_ends(ends)) * abs(listed)), times, tolerance
        )
        dates[which] = first, _merged(listed, tolerance)
        times = np.union1d(times, dates[which][1].clip(start, end))

    sharp = times
    warning = None
    if probe.coefficients and end - start > 64 * resolution:
        probe = jax.device_put(probe)
        cells = None
        if switches := find_switches(probe, start, end, resolution):
            landed = np.r_[switches.jumps, switches.kinks if len(switches.kinks) <= _FEW_KINKS else ()]
            sharp = times = np.union1d(times, _snapped(landed, times, resolution))
            cells = smooth_cells(probe, times, switches, resolution) if switches.signals.size else times
        times, warning = (times, _TOO_FAST) if cells is None else (np.union1d(times, cells), None)
        if switches and len(switches.jumps) and resolution > _COARSEST * (end - start):
            warning = _TOO_FAR

    times = ends if start == end else times
    passed = np.zeros((len(times), len(schedules)), np.int32)
    for which, (first, listed) in dates.items():
        passed[:, which] = first + np.searchsorted(listed, times, "right")
        if np.diff(passed[:, which]).max() > schedules[which].repeats:
            raise ModelError(f"{schedules[which].argument} has dates too close to tell apart in this precision.")
    is_sharp = np.isin(times, sharp[1:-1])
    is_sharp[-1] = (passed[-1] != passed[-2]).any()
    return Timeline(times, is_sharp, passed, 2 * resolution, probe.velocity, warning)


def _rounding_of_ends(ends: np.ndarray) -> float:
    """A start or a horizon that float32 holds exactly, and is no short binary fraction, was rounded to float32."""
    return rounding_of(np.float32) if ((ends.astype(np.float32) == ends) & (ends * 1024 % 1 != 0)).any() else 0.0


def _snapped(times: np.ndarray, anchors: np.ndarray, tolerance: Array) -> np.ndarray:
    nearest = anchors[np.searchsorted((anchors[1:] + anchors[:-1]) / 2, times)]
    return np.where(abs(nearest - times) <= tolerance, nearest, times)


def _merged(times: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Each of these sorted times, or the first of a run that differs by rounding alone."""
    is_new = np.diff(times, prepend=-np.inf) > tolerance
    return times[np.maximum.accumulate(is_new * np.arange(len(times)))]
