"""The times at which a field is tabulated."""

from typing import NamedTuple

import numpy as np

from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline

MOST_PIECES = 64
_CHECKED = np.array([0, 0.25, 0.5, 0.75])  # the shares of the way to the horizon at which the tolerance is met


class TimeAxis(NamedTuple):
    """The law jumps on a date, so there is a time just before each as well.

    Attributes:
        breaks: The times across which no law is interpolated.
        restarts: For each of `times`, one from which paths meet the same dates whatever their rounding.
    """

    times: np.ndarray
    breaks: np.ndarray
    restarts: np.ndarray
    warning: str | None = None

    @classmethod
    def of(cls, problem: FullProblem, over: np.ndarray, slices: int) -> "TimeAxis":
        if problem.horizon is None or problem.horizon == problem.t0:
            return cls(np.array([problem.t0], float), np.zeros(0), np.array([problem.t0], float))
        even = np.linspace(problem.t0, problem.horizon, slices + 1)
        timeline = find_timeline(problem, problem.horizon, over)
        if timeline.pieces > MOST_PIECES:
            warning = (
                f"It holds later times for up to {MOST_PIECES} dates, switches and turns in time, and there are "
                f"{timeline.pieces}. Only t0 can be trusted: for another t, list the dates and solve "
                "model.replace(t0=t)."
            )
            return cls(even, np.zeros(0), even, warning)
        dates = timeline.times[timeline.is_date]
        before = dates - 2 * timeline.side_offset
        times = with_breaks(even, np.r_[timeline.times, before]) if timeline.pieces > 1 or len(dates) else even
        rounding = max((schedule.rounding for schedule in problem.schedules), default=0)
        restarts = np.maximum(times - np.isin(times, before) * 4 * rounding * abs(even).max(), problem.t0)
        return cls(times, np.r_[timeline.times[timeline.is_sharp], before], restarts)

    @property
    def checked(self) -> np.ndarray:
        """None is just before a date, where a law may jump with the state too."""
        times = self.times[np.diff(self.times, append=np.inf) > 1e-6 * np.ptp(self.times)]
        return np.unique(times[abs(times[:, None] - times[0] - _CHECKED * np.ptp(times)).argmin(0)])


def with_breaks(nodes: np.ndarray, breaks: np.ndarray) -> np.ndarray:
    """Each piece between breaks has nodes enough for a cubic."""
    ends = np.union1d(nodes[[0, -1]], breaks)
    spacing = nodes[1] - nodes[0]
    counts = np.where(np.diff(ends) < 1e-6 * spacing, 1, np.maximum(np.ceil(np.diff(ends) / spacing - 1e-6), 3))
    return np.unique([*np.concatenate(list(map(np.linspace, ends, ends[1:], counts.astype(int) + 1)))])
