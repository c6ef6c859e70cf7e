"""The estimator for first passage between two barriers: how long to march, and the law that the exits make."""

import dataclasses
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost, Halving, with_richardson_errors
from sdeprob.accuracy.sizes import Sizes, sizes_of
from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import from_ranges
from sdeprob.laws.estimate import DEFAULT_TOL
from sdeprob.laws.quantiles import QuantileFunction, concatenated, relative
from sdeprob.pde.passage import Passage, barriers_of, march, motion_at, walls_at
from sdeprob.pde.ranges import accrual
from sdeprob.pde.time_steps import SHORT_PIECES, is_followed, step_times
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.simulation.time_grid import TimeGrid, piece_weights
from sdeprob.solvers.hjb.method import cdf_estimator

_CUT = ErrorSource("paths still going", advice="Give cells=, which solves on a grid of returns too.")
# past these, solving backwards on a grid of returns is as quick
_MOST_STARTS = 64
_MOST_PIECES = 64
_NEGLIGIBLE = 1e-9  # a chance of going on, at which the march may stop
# in times of diffusing across the interval
_PILOT_NODES = 12
_PILOT_STEPS = 32
_PILOT_SPANS = (32, 2**11, 2**17)


class _March(NamedTuple):
    timeline: Timeline
    growth: float  # of the steps


@dataclasses.dataclass(eq=False)
class PassageEstimator(Estimator):
    """It finds its errors by halving the nodes and the steps."""

    @classmethod
    def if_suitable(cls, given: Solver, task: Task) -> "PassageEstimator | None":
        """A field is not suitable, since it needs the laws from every node, and so the backward equation."""
        is_field = task.times is not None or task.extra_starts is not None
        if is_field or not barriers_of(task.problem):
            return None
        estimator = cls(given, task)
        return estimator if task.is_traced or estimator._plan else None

    def __post_init__(self) -> None:
        declared = sizes_of(self.given)
        fineness = min(max(math.sqrt(DEFAULT_TOL / self.task.tol), 0.7), 8)
        nodes = declared["nodes"]._replace(first=4 * math.ceil(6 * fineness), grown=_grown_by_fours)
        steps = declared["steps"]._replace(first=4 * math.ceil(12 * fineness), grown=_grown_by_fours)
        self._halving = Halving(self, [nodes, steps], self._cost)

    def unsupported(self) -> str | None:
        return self._halving.unsupported()

    def first(self, budget: float) -> Sizes:
        return self._halving.first()

    def seconds(self, sizes: Sizes) -> float:
        return self._halving.seconds(sizes)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        return self._halving.finer(sizes, solution, budget)

    def forecast(self) -> float:
        return 1.5 * self.seconds(self.first(math.inf))

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        if self._plan is None:  # under jit, this is known only now
            backward = cdf_estimator(self.given, self.task)
            return backward.run(backward.first(math.inf), report)
        levels = self._halving.levels(sizes)
        laws, cuts = zip(*map(self._laws, levels.values()), strict=True)
        solution = with_richardson_errors(laws[0], dict(zip(levels, laws, strict=True)))
        return solution.with_error(_CUT, relative(cuts[0], laws[0].scale()))

    def _cost(self, sizes: Sizes) -> Cost:
        plan = None if self.task.is_traced else self._plan
        steps = sizes.steps * (piece_weights(*plan, SHORT_PIECES).sum() if plan else 1)
        entries = 2 * sizes.nodes * steps * len(self.task.starts)
        return Cost(1e-3 + 2e-5 * steps + 1.5e-7 * entries, 160 * entries)

    @cached_property
    def _plan(self) -> _March | None:
        """None if starts are many or one has ended, if paths hardly ever end, or if too much happens in time."""
        problem = self.task.problem
        starts = self.task.starts[:, 0]
        t0 = float(self.task.problem.t0)
        if len(starts) > _MOST_STARTS:
            return None
        walls = walls_at(problem, np.array([t0]))
        (low, high) = walls.place[0]
        (drift, spread, _) = motion_at(problem, np.array([t0]), starts[None])
        near = np.minimum(starts - low, high - starts)
        if not (np.all(near > 1e-6 * (high - low)) and np.all(spread > 0)) or problem.horizon == t0:
            return None
        first = 0.1 / max(np.max(spread / near**2 + abs(drift) / near), abs(walls.rate[0]))
        end = None if problem.horizon is None else float(problem.horizon)
        for span in () if end is not None else (high - low) ** 2 / spread.min() * np.array(_PILOT_SPANS):
            times = t0 + TimeGrid.graded(span, _PILOT_STEPS, span / first).elapsed(np.arange(_PILOT_STEPS + 1))
            with np.errstate(all="ignore"):
                pilot = march(problem, starts, _PILOT_NODES, times, 0.0)
            if (is_over := abs(1 - pilot.exits.sum(-1).cumsum(-1)).max(0) < 1e-4).any():
                end = t0 + math.log(_NEGLIGIBLE) / math.log(1e-4) * (times[1 + is_over.argmax()] - t0)
                break
        if end is None or not is_followed(timeline := find_timeline(problem, end, self.task.starts)):
            return None
        return _March(timeline, max((end - t0) / first, 1)) if timeline.pieces <= _MOST_PIECES else None

    def _laws(self, sizes: Sizes) -> tuple[QuantileFunction, np.ndarray]:
        """And how far the paths that are still going could move each."""
        assert self._plan is not None
        problem = self.task.problem
        (timeline, growth) = self._plan
        times = step_times(timeline, sizes.steps, growth)
        side_offset = timeline.side_offset
        lengths = np.diff(times)
        margin = np.minimum(side_offset, lengths / 4)
        walls = walls_at(problem, np.c_[times[:-1] + margin, times[1:] - margin].ravel())
        reward, rate = (one.reshape(-1, 2).mean(-1) for one in (walls.reward, walls.rate))
        gain, factor = accrual(reward, rate, lengths)
        discount = np.r_[1, factor.cumprod()]
        accrued = np.r_[0, (discount[:-1] * gain).cumsum()]
        returns = accrued.repeat(2)[1:-1, None] + discount.repeat(2)[1:-1, None] * walls.payment
        passage = march(problem, self.task.starts[:, 0], sizes.nodes, times, side_offset)
        count = len(passage.left)
        ranges = returns.reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1, 2)
        masses = passage.exits.reshape(count, -1)
        ranges = np.broadcast_to(ranges, (count, *ranges.shape))
        cut = 10 * abs(passage.left).sum(-1) * np.ptp(returns)
        if problem.horizon is not None:
            final = accrued[-1] + discount[-1] * self._terminal(passage, walls.place[-1], times[-1])
            masses = np.c_[masses, passage.left]
            cut = 0 * cut
            ranges = np.concatenate([ranges, np.stack([final[:, :-1], final[:, 1:]], -1)], 1)
        if not (np.isfinite(masses).all() and np.isfinite(ranges).all()):
            raise SolverError(
                "A coefficient or a payment is not finite between the barriers: check where it is defined."
            )
        return concatenated(list(map(from_ranges, masses, ranges))), cut

    def _terminal(self, passage: Passage, place: np.ndarray, horizon: float) -> np.ndarray:
        """At the edges of the nodes' cells."""
        edges = place[0] + max(place[1] - place[0], 0) * (passage.nodes[:, 1:] + passage.nodes[:, :-1]) / 2
        return motion_at(self.task.problem, np.array([horizon]), edges[None])[2][0]


def _grown_by_fours(count: int, factor: float) -> int:
    return 4 * math.ceil(count * factor / 4)
