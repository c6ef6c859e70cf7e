"""A grid's steps in time.

The dates and switches of a timeline cut time into pieces, and each piece gets a whole number of steps. Each date and
switch also ends an instant: a step so short that nothing else happens in it. A *switch* is a time at which a
coefficient jumps or has a kink, and the times of dates and switches are called *sharp*.
"""

import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import ArrayLike
from sdeprob.errors import SolverError
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.simulation.time_grid import TimeGrid, piece_weights
from sdeprob.simulation.time_scales import rates_at

MOST_PIECES = 2000  # of a timeline that a grid takes
SHORT_PIECES = 11  # a piece gets at least one in this many steps, so two at the first size and one at half of it

_USUAL_LIFETIMES = 16  # a grid with no horizon is usually solved for this many times `1 / discount rate`
_COUNT_ROUNDING = 1e-6  # a number of steps that is above a whole number by less than this is not rounded up
_TINY_PIECE = 10  # a piece that is shorter than this many side offsets is at the limit of the precision of time


def grid_timeline(problem: FullProblem, end: ArrayLike, starts: Float[np.ndarray, "start d"]) -> Timeline:
    """Returns the problem's timeline up to `end`, or raises a `SolverError` if it has too many pieces for a grid."""
    timeline = find_timeline(problem, end, starts)
    if timeline.pieces > MOST_PIECES:
        raise SolverError(f"A grid cannot take this: {too_many(timeline)}. Use sp.MonteCarlo().")
    return timeline


def likely_timeline(
    problem: FullProblem, starts: Float[np.ndarray, "start d"], *, with_clocks: bool = False
) -> Timeline:
    """Returns the timeline that a grid will probably have to follow, for estimating costs and refusing problems.

    With no horizon its end is a guess, since only a pilot run can tell how long the paths matter. If nothing can
    change in time either, there is nothing to find, and the timeline ends at `t0`. `with_clocks` is as in
    `find_timeline`.
    """
    end = problem.t0 if problem.horizon is None else problem.horizon
    if problem.horizon is None and (problem.changes_in_time or with_clocks):
        discount = rates_at(problem, starts).discount
        # With no discount nothing suggests a span, so one unit of time is searched.
        usual_span = _USUAL_LIFETIMES / discount if discount > 0 else 1
        # Twice as many dates as a grid takes are enough to refuse the problem, so no more are listed.
        periods = [float(schedule.every) for schedule in problem.schedules if schedule.every is not None]
        end = end + min([usual_span, *(2 * MOST_PIECES * period for period in periods)])
    return find_timeline(problem, end, starts, with_clocks=with_clocks)


def too_many(timeline: Timeline) -> str:
    """Returns the reason for refusing a timeline that has more than `MOST_PIECES` pieces."""
    return f"it has {timeline.pieces:,} dates, switches and turns in time, and the limit is {MOST_PIECES:,}"


def step_times(
    timeline: Timeline, steps: float, growth: float = 1.0, fewest: float = SHORT_PIECES
) -> Float[np.ndarray, " time"]:
    """Returns the ends of about `steps` steps over a timeline, with an instant before each date and switch.

    Args:
        growth: About how many times longer the last step is than the first.
        fewest: However short a piece is, it gets at least `steps / fewest` steps, which are then added to the total.
    """
    counts = np.ceil(steps * piece_weights(timeline, growth, fewest) - _COUNT_ROUNDING).astype(int)
    # A `TimeGrid` counts its steps in pairs, and each of its pairs is one step here.
    elapsed = TimeGrid.of(timeline, counts, growth).elapsed(2 * np.arange(counts.sum() + 1))
    times = timeline.times[0] + elapsed
    piece_ends = counts.cumsum()
    times[np.r_[0, piece_ends]] = timeline.times  # exactly, without the rounding of the sum above

    sharp = piece_ends[timeline.is_sharp[1:]]
    # An instant is cut from the end of the step before its sharp time, and never takes more than half of that step.
    instant_lengths = np.minimum(2 * timeline.side_offset, np.diff(times)[sharp - 1] / 2)
    return np.insert(times, sharp, times[sharp] - instant_lengths)


def instants_among(times: Float[np.ndarray, " time"], timeline: Timeline | None) -> Bool[np.ndarray, " step"]:
    """Returns, for each step between these times, whether it is an instant."""
    sharp_times = () if timeline is None else timeline.times[timeline.is_sharp]
    return np.isin(times[1:], sharp_times)


def is_followed(timeline: Timeline | None) -> bool:
    """Returns whether a grid's steps can follow all that happens in a timeline.

    They cannot if the search for its times gave up, which its `warning` shows, or if a coefficient has a pole. No cubic
    fits near a pole, so `pulses.smooth_cells` halves the cells there down to the precision of time. A pole therefore
    shows as two or more tiny pieces. One between two sharp times does not count, since dates and switches may truly be
    so close. Callers warn, mark the result as not converged, or decline the problem.
    """
    if timeline is None:
        return True
    is_between_sharp_times = timeline.is_sharp[1:] & timeline.is_sharp[:-1]
    is_tiny = np.diff(timeline.times) < _TINY_PIECE * timeline.side_offset
    return timeline.warning is None and (is_tiny & ~is_between_sharp_times).sum() < 2
