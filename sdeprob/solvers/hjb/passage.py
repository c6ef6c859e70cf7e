"""The estimator for first passage between two barriers: how long to march, and the law that the exits make.

Where no reward or discount reads the state, a path's return is a function of when and where it ends.
`pde.passage.march` gives the chance of leaving through each barrier in each step. The law is then a mixture, in which
each of those chances is spread evenly between the returns of an exit at the step's start and at its end.

The error is Richardson's, from halving the steps and the nodes, plus a bound on the effect of paths that are still
going when the march stops.
"""

import dataclasses
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost, Halving, with_richardson_errors
from sdeprob.accuracy.sizes import Sizes, sizes_of
from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import from_ranges
from sdeprob.laws.quantiles import QuantileFunction, concatenated, relative
from sdeprob.pde.passage import Passage, barriers_of, march, motion_at, walls_at
from sdeprob.pde.ranges import accrual
from sdeprob.pde.time_steps import SHORT_PIECES, is_followed, step_times
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.simulation.time_grid import TimeGrid, piece_weights
from sdeprob.solvers.hjb.method import LEAST_FINENESS, cdf_estimator, fineness_for

_CUT = ErrorSource("paths still going", advice="Give cells=, which solves on a grid of returns too.")

# Past either of these limits, solving backwards on a grid of returns is as quick.
_MOST_STARTS = 64
_MOST_PIECES = 64  # of the timeline

_FIRST_NODES = 24  # at the default tolerance
_FIRST_STEPS = 48  # at the default tolerance
_MOST_FINENESS = 8  # however tight the tolerance is, a first size is at most this many times those
_AT_A_BARRIER = 1e-6  # a start that is within this share of the interval from a barrier is left to the CDF's equation
_FIRST_STEP = 0.1  # of the shortest time scale at a start, as the length that the steps grow from
_NEGLIGIBLE = 1e-9  # the chance of still going at which the march stops
_CUT_REACH = 10  # a path that is still going may miss by this many times the range of the returns so far

# With no horizon, coarse marches find how long paths last.
_PILOT_NODES = 12
_PILOT_STEPS = 32
_PILOT_SPANS = (32, 2**11, 2**17)  # which are tried in turn, in times of diffusing across the interval
_PILOT_NEGLIGIBLE = 1e-4  # the chance of still going at which a coarse march counts as over


class _MarchPlan(NamedTuple):
    """The time over which to march, and about how many times longer the last step is than the first."""

    timeline: Timeline
    growth: float


class _ExitReturns(NamedTuple):
    """What a path is paid in all, for each way of ending.

    Attributes:
        at_barriers: The returns of an exit at the start and at the end of a step. The rows are for the lower and the
            upper barrier in the first step, then for both in the second, and so on.
        accrued: The return so far of a path that lasts until the last time.
        discount: Its discount factor then.
        barriers: The places of the lower and the upper barrier then.
    """

    at_barriers: Float[np.ndarray, "exit 2"]
    accrued: float
    discount: float
    barriers: Float[np.ndarray, " 2"]


@dataclasses.dataclass(eq=False)
class PassageEstimator(Estimator):
    """The estimator of `HJB` by the forward equation. It finds its errors by halving the nodes and the steps."""

    @classmethod
    def if_suitable(cls, given: Solver, task: Task) -> "PassageEstimator | None":
        """Returns the estimator, or `None` if the task needs the equation for the CDF.

        A field always does, since it needs the laws from every node.
        """
        is_field = task.times is not None or task.extra_starts is not None
        if is_field or not barriers_of(task.problem):
            return None
        estimator = cls(given, task)
        # A traced task has no numbers to plan with yet. If it proves unsuitable, `run` falls back on the CDF's
        # equation.
        return estimator if task.is_traced or estimator._plan else None

    def __post_init__(self) -> None:
        declared = sizes_of(self.given)
        fineness = max(fineness_for(self.task.tol, _MOST_FINENESS), LEAST_FINENESS)
        nodes = declared["nodes"]._replace(first=_grown_by_fours(_FIRST_NODES, fineness), grown=_grown_by_fours)
        steps = declared["steps"]._replace(first=_grown_by_fours(_FIRST_STEPS, fineness), grown=_grown_by_fours)
        self._halving = Halving(self, [nodes, steps], self._cost)

    @cached_property
    def _plan(self) -> _MarchPlan | None:
        """The plan that all runs share, or `None` if the starts do not suit this method. It needs concrete numbers."""
        return _plan_march(self.task.problem, np.asarray(self.task.starts))

    def unsupported(self) -> str | None:
        """Returns a reason if the first run would need too much memory."""
        return self._halving.unsupported()

    def first(self, budget: float) -> Sizes:
        """Returns the sizes that the tolerance is likely to need, or those that were given."""
        return self._halving.first()

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of the marches at all the levels."""
        return self._halving.seconds(sizes)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns the sizes, each grown by what its own error asks for, if that fits the budget."""
        return self._halving.finer(sizes, solution, budget)

    def forecast(self) -> float:
        """Returns little more than the time of the first run, whose sizes already follow the tolerance."""
        return 1.5 * self.seconds(self.first(math.inf))

    def _cost(self, sizes: Sizes) -> Cost:
        """Returns the time and the memory of one march. The coefficients are empirical."""
        steps = sizes.steps
        if not self.task.is_traced and self._plan:  # short pieces of time add steps
            steps *= piece_weights(self._plan.timeline, self._plan.growth, SHORT_PIECES).sum()
        entries = 2 * sizes.nodes * steps * len(self.task.starts)  # a step has two stages
        return Cost(1e-3 + 2e-5 * steps + 1.5e-7 * entries, 160 * entries)

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Marches at every level, and returns the finest level's laws with their errors."""
        task = self.task
        if self._plan is None:  # the call is under `jit`, where the starts are known only now
            backward = cdf_estimator(self.given, task)
            return backward.run(backward.first(math.inf), report)

        starts = np.asarray(task.starts)[:, 0]
        laws = {}
        cut_errors = {}
        for halved, level in self._halving.levels(sizes).items():
            laws[halved], cut_errors[halved] = _marched_laws(task.problem, starts, self._plan, level)
        solution = with_richardson_errors(laws[None], laws)
        return solution.with_error(_CUT, relative(cut_errors[None], laws[None].scale()))


def _plan_march(problem: FullProblem, starts: Float[np.ndarray, "start 1"]) -> _MarchPlan | None:
    """Returns how far to march, and how the steps grow.

    It returns `None` if the starts are many, if one has ended or has no noise, if paths hardly ever end, or if too much
    happens in time.
    """
    t0 = float(problem.t0)
    if len(starts) > _MOST_STARTS:
        return None
    x = starts[:, 0]
    walls = walls_at(problem, np.array([t0]))
    low, high = walls.place[0]
    drift, half_variance, _ = motion_at(problem, np.array([t0]), x[None])
    to_barrier = np.minimum(x - low, high - x)
    are_inside = np.all(to_barrier > _AT_A_BARRIER * (high - low))
    if not are_inside or not np.all(half_variance > 0) or problem.horizon == t0:
        return None

    # The first step must resolve both the discount and the reaching of the nearer barrier, by noise or by drift.
    reaching_rate = np.max(half_variance / to_barrier**2 + abs(drift) / to_barrier)
    first_step = _FIRST_STEP / max(reaching_rate, abs(walls.rate[0]))
    if problem.horizon is None:
        crossing_time = (high - low) ** 2 / half_variance.min()
        end = _end_of_paths(problem, x, crossing_time, first_step)
    else:
        end = float(problem.horizon)
    if end is None:
        return None

    timeline = find_timeline(problem, end, starts)
    if not is_followed(timeline) or timeline.pieces > _MOST_PIECES:
        return None
    return _MarchPlan(timeline, max((end - t0) / first_step, 1))


def _end_of_paths(
    problem: FullProblem, starts: Float[np.ndarray, " start"], crossing_time: float, first_step: float
) -> float | None:
    """Returns the time at which only `_NEGLIGIBLE` of the paths are left, or `None` if they outlast every coarse march.

    A coarse march finds when `_PILOT_NEGLIGIBLE` of them are left. That share falls exponentially, which gives the
    rest.

    For example, if 1e-4 of them are left after a time `T`, then 1e-9 are left after `9 T / 4`. `crossing_time` is the
    time that diffusing from one barrier to the other takes.
    """
    t0 = float(problem.t0)
    for crossings in _PILOT_SPANS:
        span = crossings * crossing_time
        steps = TimeGrid.graded(span, _PILOT_STEPS, span / first_step)
        times = t0 + np.asarray(steps.elapsed(np.arange(_PILOT_STEPS + 1)))
        with np.errstate(all="ignore"):
            pilot = march(problem, starts, _PILOT_NODES, times, 0.0)
        still_going = 1 - pilot.exits.sum(-1).cumsum(-1)
        # The coarse steps are long, and can overshoot to a negative mass. The maximum is over the starts.
        is_over = abs(still_going).max(0) < _PILOT_NEGLIGIBLE
        if is_over.any():
            elapsed = times[1 + is_over.argmax()] - t0
            return t0 + math.log(_NEGLIGIBLE) / math.log(_PILOT_NEGLIGIBLE) * elapsed
    return None


def _marched_laws(
    problem: FullProblem, starts: Float[np.ndarray, " start"], plan: _MarchPlan, sizes: Sizes
) -> tuple[QuantileFunction, Float[np.ndarray, " start"]]:
    """Returns the law from each start by one march, and how far the paths that it leaves going could move each law."""
    side_offset = plan.timeline.side_offset
    times = step_times(plan.timeline, sizes.steps, plan.growth)
    returns = _exit_returns(problem, times, side_offset)
    passage = march(problem, starts, sizes.nodes, times, side_offset)

    # Each part of the mixture has a mass, and a range of returns.
    masses = passage.exits.reshape(len(starts), -1)
    ranges = np.broadcast_to(returns.at_barriers, (len(starts), *returns.at_barriers.shape))
    if problem.horizon is None:
        # The paths that are still going are left out of the law, and count only in its error.
        cut_errors = _CUT_REACH * abs(passage.left).sum(-1) * np.ptp(returns.at_barriers)
    else:
        masses = np.c_[masses, passage.left]
        ranges = np.concatenate([ranges, _ranges_at_the_horizon(problem, passage, returns, times[-1])], 1)
        cut_errors = np.zeros(len(starts))

    if not (np.isfinite(masses).all() and np.isfinite(ranges).all()):
        raise SolverError("A coefficient or a payment is not finite between the barriers: check where it is defined.")
    return concatenated(list(map(from_ranges, masses, ranges))), cut_errors


def _exit_returns(problem: FullProblem, times: Float[np.ndarray, " time"], side_offset: float) -> _ExitReturns:
    """Returns what a path is paid in all if it ends at one of these times: `accrued + discount * payment`.

    Neither the reward rate nor the discount rate reads the state (`barriers_of`), so all paths that are still going at
    a time share their `accrued` return and their `discount`. `side_offset` is the timeline's: how far from a switch a
    coefficient is read, to get its value on one side.
    """
    # A coefficient may switch at the end of a step, so each step reads it just within both of its ends.
    lengths = np.diff(times)
    margin = np.minimum(side_offset, lengths / 4)
    walls = walls_at(problem, np.c_[times[:-1] + margin, times[1:] - margin].ravel())
    # The first axis of `walls` is `[step, end of the step]`, flattened. A step takes the mean of its two ends.
    reward_rates = walls.reward.reshape(-1, 2).mean(-1)
    discount_rates = walls.rate.reshape(-1, 2).mean(-1)
    gains, factors = accrual(reward_rates, discount_rates, lengths)
    discount = np.r_[1, factors.cumprod()]
    accrued = np.r_[0, (discount[:-1] * gains).cumsum()]

    # Each inner time is the end of one step and the start of the next, and so is repeated to match `walls`.
    at_step_ends = accrued.repeat(2)[1:-1, None] + discount.repeat(2)[1:-1, None] * walls.payment
    # The axes go from `[step, end of the step, barrier]` to `[step, barrier, end of the step]`.
    by_step_and_barrier = at_step_ends.reshape(-1, 2, 2).swapaxes(1, 2)
    return _ExitReturns(by_step_and_barrier.reshape(-1, 2), accrued[-1], discount[-1], walls.place[-1])


def _ranges_at_the_horizon(
    problem: FullProblem, passage: Passage, returns: _ExitReturns, horizon: float
) -> Float[np.ndarray, "start inner 2"]:
    """Returns, for the cell around each inner node, the returns of a path that is at its two edges at the horizon."""
    low, high = returns.barriers
    # Moving barriers may have crossed by the horizon, which leaves an interval of no width.
    edges = low + max(high - low, 0) * (passage.nodes[:, 1:] + passage.nodes[:, :-1]) / 2
    _, _, terminal_reward = motion_at(problem, np.array([horizon]), edges[None])
    at_edges = returns.accrued + returns.discount * terminal_reward[0]
    return np.stack([at_edges[:, :-1], at_edges[:, 1:]], -1)


def _grown_by_fours(count: int, factor: float) -> int:
    """Returns `count * factor`, rounded up to a multiple of 4, so that half of it is still even.

    The march needs an even number of cells at every level, since the start is the middle node of its mesh.
    """
    return 4 * math.ceil(count * factor / 4)
