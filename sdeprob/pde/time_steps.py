"""A grid's steps in time. Each date and switch ends an instant: a step so short that nothing else happens in it."""

import numpy as np

from sdeprob.errors import SolverError
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.simulation.time_grid import TimeGrid, piece_weights
from sdeprob.simulation.time_scales import rates_at

MOST_PIECES = 2000
SHORT_PIECES = 11  # a piece gets at least one in this many steps, so two at the first size and one at half of it
_USUAL_LIFETIMES = 16  # for which a grid with no horizon is solved


def grid_timeline(problem: FullProblem, end: float, starts: np.ndarray) -> Timeline:
    timeline = find_timeline(problem, end, starts)
    if timeline.pieces > MOST_PIECES:
        raise SolverError(f"A grid cannot take this: {too_many(timeline)}. Use sp.MonteCarlo().")
    return timeline


def likely_timeline(problem: FullProblem, starts: np.ndarray, *, with_clocks: bool = False) -> Timeline:
    """For costs and refusals, before a pilot run has found how long a problem with no horizon lasts."""
    end = problem.t0 if problem.horizon is None else problem.horizon
    if problem.horizon is None and (problem.changes_in_time or with_clocks):
        discount = rates_at(problem, starts).discount
        periods = [2 * MOST_PIECES * float(one.every) for one in problem.schedules if one.every is not None]
        end = end + min([_USUAL_LIFETIMES / discount if discount > 0 else 1, *periods])
    return find_timeline(problem, end, starts, with_clocks=with_clocks)


def too_many(timeline: Timeline) -> str:
    return f"it has {timeline.pieces:,} dates, switches and turns in time, and the limit is {MOST_PIECES:,}"


def step_times(timeline: Timeline, steps: float, growth: float = 1.0, fewest: float = SHORT_PIECES) -> np.ndarray:
    """The ends of `steps` steps over the span, and of more where pieces are short."""
    counts = np.ceil(steps * piece_weights(timeline, growth, fewest) - 1e-6).astype(int)
    times = timeline.times[0] + TimeGrid.of(timeline, counts, growth).elapsed(2 * np.arange(counts.sum() + 1))
    times[np.r_[0, counts.cumsum()]] = timeline.times
    sharp = counts.cumsum()[timeline.is_sharp[1:]]
    return np.insert(times, sharp, times[sharp] - np.minimum(2 * timeline.side_offset, np.diff(times)[sharp - 1] / 2))


def instants_among(times: np.ndarray, timeline: Timeline | None) -> np.ndarray:
    """For each step, whether it is an instant."""
    return np.isin(times[1:], () if timeline is None else timeline.times[timeline.is_sharp])


def is_followed(timeline: Timeline | None) -> bool:
    """Whether a grid's steps can follow it. They cannot follow a pole, towards which its pieces shrink without end."""
    if timeline is None:
        return True
    is_smooth = ~(timeline.is_sharp[1:] & timeline.is_sharp[:-1])
    return timeline.warning is None and ((np.diff(timeline.times) < 10 * timeline.side_offset) & is_smooth).sum() < 2
