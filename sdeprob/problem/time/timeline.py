"""The breakpoints of a problem: every date, switch and edge of a pulse, in one order.

Solvers end their steps on these, since a step across one would be less accurate, and might pass over a narrow feature.
`_tracing/time_dependence.py` defines a switch, a kink and a pulse, and `clocks.py` a clock.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import ArrayLike, is_traced
from sdeprob._runtime.caching import cached_by_value
from sdeprob.errors import ModelError
from sdeprob.problem.dates import Schedule, rounding_of
from sdeprob.problem.priors import is_open
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.clocks import MOST_CLOCK_STARTS, find_clocks, may_have_clocks
from sdeprob.problem.time.probe import Probe, shaping_constants
from sdeprob.problem.time.pulses import smooth_cells
from sdeprob.problem.time.switches import MOST_SWITCHES, find_switches, last_switch

# The resolution, within which a switch is placed, is the sum of these two.
_RESOLUTION_IN_SPANS = 1e-12
_RESOLUTION_IN_ROUNDINGS = 4  # of the time that is furthest from 0

_SHORTEST_SEARCHED = 64  # resolutions: no switch is looked for in a span that is no longer
_COARSEST = 1e-4  # of the span: the resolution past which a window could be lost in the rounding of time
_FEW_KINKS = 32  # up to so many all get an edge; of more, only those that a smooth curve does not pass through
_LEAST_DATE_SIZE = 1e-3  # of the end that is furthest from 0: a date nearer to 0 is taken to have this one's rounding
_SHORT_DENOMINATOR = 1024  # a multiple of its reciprocal, such as 0.25, is taken to have been typed exactly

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
        times: The breakpoints, from the start to the end.
        is_sharp: Whether each is a date, a switch or a kink, and not just the edge of a smooth pulse.
        passed: For each time and each schedule, how many of the schedule's dates are not later.
        side_offset: A coefficient is read this far inside a step, which clears the rounding of a switch at its end.
        velocity: The drift of the components that are clocks, if there are any.
        warning: What could not be resolved, and what to do about it.
    """

    times: Float[np.ndarray, " time"]
    is_sharp: Bool[np.ndarray, " time"]
    passed: Int[np.ndarray, "time schedule"]
    side_offset: float
    velocity: np.ndarray | None = None
    warning: str | None = None

    @property
    def pieces(self) -> int:
        """The number of intervals between the times."""
        return len(self.times) - 1

    @property
    def is_date(self) -> Bool[np.ndarray, " time"]:
        """Whether a date of any schedule falls on each time. One at the start has passed, and does not count."""
        return np.r_[False, np.diff(self.passed, axis=0).any(-1)]

    def only(self, kept: Bool[np.ndarray, " time"]) -> "Timeline":
        """Returns the timeline with only the chosen times, and both ends."""
        return self._rows(np.r_[True, kept[1:-1], True])

    def until(self, end: float) -> "Timeline":
        """Returns the timeline cut short at this time."""
        whole, (last,) = self.split(np.array([end]), 0)
        return whole._rows(slice(last + 1))

    def split(self, times: np.ndarray, rounding: float = rounding_of(float)) -> tuple["Timeline", np.ndarray]:
        """Returns the timeline with edges at these times too, and the index of each of them in it.

        A time that differs from a breakpoint by no more than the relative `rounding` is taken to be that breakpoint.
        So is one within half of `side_offset`, which is the resolution to which a switch is placed. The times must lie
        between the two ends. New edges are not sharp.
        """
        snapped = _snapped(times, self.times, np.maximum(rounding * abs(times), self.side_offset / 2))
        merged = np.union1d(self.times, snapped)
        passed = self.passed[np.searchsorted(self.times, merged, "right") - 1]
        is_sharp = np.isin(merged, self.times[self.is_sharp])
        return self._replace(times=merged, is_sharp=is_sharp, passed=passed), np.searchsorted(merged, snapped)

    def _rows(self, rows: np.ndarray | slice) -> "Timeline":
        return self._replace(times=self.times[rows], is_sharp=self.is_sharp[rows], passed=self.passed[rows])


class _Dates(NamedTuple):
    """Consecutive dates of one schedule, which include all of those between the ends of a timeline."""

    first_position: int  # in the schedule
    times: np.ndarray


def find_timeline(
    problem: FullProblem,
    end: ArrayLike,
    starts: Float[np.ndarray, "start d"],
    *,
    with_clocks: bool = False,
    rounding: float = 0.0,
) -> Timeline:
    """Returns the breakpoints from `t0` to `end`.

    Constants that are traced are ignored, so none of them may move a breakpoint: see `waits_for_values`.

    Args:
        starts: The coefficients are read at states near these.
        with_clocks: Whether to follow the clocks too. That is right for paths that all begin at `t0`, from `starts`.
        rounding: The relative rounding of `end`. A date that is so near to it is taken to fall on it.
    """
    plain = Timeline(np.array([problem.t0, end], float), np.zeros(2, bool), np.zeros((2, 0), int), 0.0)
    if not problem.changes_in_time and not (with_clocks and may_have_clocks(problem)):
        return plain
    # The search branches on what it reads, so it must compute at once, even within an enclosing `jit`.
    with jax.core.eval_context(), jax.enable_x64(True):
        clocks = find_clocks(problem, starts) if with_clocks else None
        settings = starts if clocks is None else clocks.settings(problem, starts, float(end))
        probe = Probe.of(problem, settings, clocks)
        if not probe.coefficients and not problem.schedules:
            return plain
        given_times = jax.tree.leaves((problem.t0, end, problem.schedules))
        date_rounding = max(rounding_of(np.asarray(leaf).dtype) for leaf in given_times)
        timeline = _searched_timeline(probe, problem.schedules, float(end), date_rounding, rounding)
    # Only some settings were searched. That deserves a warning only if the clocks are seen to cause breakpoints.
    if clocks is not None and clocks.is_crowded(starts, settings):
        clocks_add_breakpoints = timeline.pieces > find_timeline(problem, end, starts).pieces
        if clocks_add_breakpoints:
            return timeline._replace(warning=_TOO_MANY_CLOCKS)
    return timeline


def waits_for_values(problem: FullProblem, end: ArrayLike | None) -> bool:
    """Returns whether a traced number may move a breakpoint, so that the timeline cannot be found yet.

    Other traced numbers, such as the height of a payment, do not keep `find_timeline` from running.
    """
    if not problem.changes_in_time:
        return False
    shaping = shaping_constants(problem.continuous)
    shaping_priors = problem.priors if any(map(is_open, shaping)) else {}
    return is_traced(problem.t0, end, problem.schedules, shaping, shaping_priors)


def last_breakpoint(problem: FullProblem, starts: Float[np.ndarray, "start d"], *, with_switches: bool) -> float:
    """Returns the time from `t0` to the last listed date, or to the last switch if the switches come to an end.

    With no horizon, paths must be cut off somewhere, and this tells a solver how far they must at least be followed.
    """
    candidates = [0.0]
    for schedule in problem.schedules:
        if schedule.times is not None:
            candidates.append(float(schedule.times.max(initial=-np.inf) - problem.t0))
    if with_switches:
        probe = Probe.of(problem, starts, find_clocks(problem, starts))
        if probe.coefficients:
            candidates.append(last_switch(probe))
    return max(candidates)


@cached_by_value
def _searched_timeline(
    probe: Probe, schedules: list[Schedule], end: float, date_rounding: float, end_rounding: float
) -> Timeline:
    """Returns the timeline of the schedules' dates, and of the switches and pulses that the probe shows.

    `date_rounding` and `end_rounding` are the relative differences that rounding explains, between two dates and
    between a date and an end. The result is cached by value, so the arguments hold all that it depends on.
    """
    start = float(probe.t0)
    span = end - start
    ends = np.array([start, end])
    furthest = max(abs(start), abs(end))
    resolution = _RESOLUTION_IN_SPANS * span + _RESOLUTION_IN_ROUNDINGS * probe.time_rounding * furthest

    times, dates = _placed_dates(schedules, ends, date_rounding, end_rounding)
    sharp_times = times
    warning = None
    if probe.coefficients and span > _SHORTEST_SEARCHED * resolution:
        probe = jax.device_put(probe)
        times, sharp_times, warning = _with_switches_and_pulses(probe, times, start, end, resolution)
    if start == end:  # a timeline has at least one piece, even if that is empty
        times = ends

    passed = _passed_counts(schedules, dates, times)
    # `sharp_times` begins and ends with the two ends, which are there whether or not anything happens at them.
    is_sharp = np.isin(times, sharp_times[1:-1])
    is_sharp[-1] = (passed[-1] != passed[-2]).any()  # the end is sharp only if a date falls on it
    # A switch is placed to within one resolution, so an offset of two is sure to be on the right side of it.
    return Timeline(times, is_sharp, passed, 2 * resolution, probe.velocity, warning)


def _placed_dates(
    schedules: list[Schedule], ends: np.ndarray, date_rounding: float, end_rounding: float
) -> tuple[np.ndarray, dict[int, _Dates]]:
    """Returns the ends and all dates between them, in order, and the dates of each schedule by its place in the list.

    Dates that differ by rounding alone are made equal. The most precise schedule is placed first, so that the dates of
    the others move to its own.
    """
    start, end = ends.tolist()
    end_rounding = max(end_rounding, _rounding_of_ends(ends))
    times = np.unique(ends)
    dates = {}
    for which in sorted(range(len(schedules)), key=lambda which: schedules[which].rounding):
        schedule = schedules[which]
        first_position, listed = schedule.between(start, end)
        sizes = np.maximum(abs(listed), _LEAST_DATE_SIZE * abs(ends).max())
        tolerance = max(schedule.rounding, date_rounding) * sizes
        listed = _snapped(listed, ends, end_rounding * abs(listed))
        listed = _snapped(listed, times, tolerance)
        listed = _merged(listed, tolerance)
        dates[which] = _Dates(first_position, listed)
        times = np.union1d(times, listed.clip(start, end))
    return times, dates


def _with_switches_and_pulses(
    probe: Probe, times: np.ndarray, start: float, end: float, resolution: float
) -> tuple[np.ndarray, np.ndarray, str | None]:
    """Adds the switches and the edges of pulses to the times. Returns them all, the sharp ones, and any warning.

    The sharp ones are the given times, the jumps, and the kinks if those are few. Many kinks, as of a long table for
    `jnp.interp`, get an edge only where `smooth_cells` needs one.

    `times` must be sorted, and include `start` and `end`. With too many switches nothing is added, and with too many
    pulses only the switches are. Both cases give a warning.
    """
    switches = find_switches(probe, start, end, resolution)
    if switches is None:
        return times, times, _TOO_FAST
    sharp_switches = switches.jumps
    if len(switches.kinks) <= _FEW_KINKS:
        sharp_switches = np.r_[switches.jumps, switches.kinks]
    # A switch on a date is found only to within the resolution, so it is moved onto the date to leave no tiny piece.
    sharp_times = np.union1d(times, _snapped(sharp_switches, times, resolution))

    edges = smooth_cells(probe, sharp_times, switches, resolution) if switches.signals.size else sharp_times
    warning = None
    if len(switches.jumps) and resolution > _COARSEST * (end - start):
        warning = _TOO_FAR
    elif edges is None:
        warning = _TOO_FAST
    all_times = sharp_times if edges is None else np.union1d(sharp_times, edges)
    return all_times, sharp_times, warning


def _passed_counts(
    schedules: list[Schedule], dates: dict[int, _Dates], times: Float[np.ndarray, " time"]
) -> Int[np.ndarray, "time schedule"]:
    """Returns how many of each schedule's dates are not later than each time."""
    passed = np.zeros((len(times), len(schedules)), np.int32)
    for which, placed in dates.items():
        passed[:, which] = placed.first_position + np.searchsorted(placed.times, times, "right")
        # Solvers apply at most `repeats` of a schedule's dates at one time, so any more would be lost.
        if np.diff(passed[:, which]).max() > schedules[which].repeats:
            raise ModelError(f"{schedules[which].argument} has dates too close to tell apart in this precision.")
    return passed


def _rounding_of_ends(ends: np.ndarray) -> float:
    """Returns the rounding of float32 if the start or the end seems to have been rounded to float32, and otherwise 0.

    That is so if float32 holds the number exactly, although it is no short binary fraction. For example, a horizon of
    `jnp.float32(0.7)` is 0.69999999, and a date that was typed as 0.7 must still fall on it.
    """
    is_exact_in_float32 = ends.astype(np.float32) == ends
    is_long_fraction = ends * _SHORT_DENOMINATOR % 1 != 0
    return rounding_of(np.float32) if (is_exact_in_float32 & is_long_fraction).any() else 0.0


def _snapped(times: np.ndarray, anchors: np.ndarray, tolerance: np.ndarray | float) -> np.ndarray:
    """Returns the times, with each moved to the nearest of the sorted anchors if that is within the tolerance."""
    nearest = anchors[np.searchsorted((anchors[1:] + anchors[:-1]) / 2, times)]
    return np.where(abs(nearest - times) <= tolerance, nearest, times)


def _merged(times: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Returns the sorted times, with each run that differs by rounding alone set to the first of the run."""
    begins_a_run = np.diff(times, prepend=-np.inf) > tolerance
    first_of_run = np.maximum.accumulate(np.where(begins_a_run, np.arange(len(times)), 0))
    return times[first_of_run]
