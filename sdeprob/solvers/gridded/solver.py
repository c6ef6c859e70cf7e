"""The base of the solvers that work on a grid of states."""

import abc
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from sdeprob.grid.clocks import follows_the_clocks
from sdeprob.grid.dates import unsupported_dates
from sdeprob.grid.marching import SLICES, Grid
from sdeprob.grid.planning import GridPlan, plan_grid
from sdeprob.grid.starts import place
from sdeprob.grid.time_steps import MOST_PIECES, SHORT_PIECES, is_followed, likely_timeline, too_many
from sdeprob.paths.time_grid import piece_weights
from sdeprob.solvers.base import OnProgress, Solution, Task, part_of
from sdeprob.solvers.gridded.reading import Findings, Found, Run
from sdeprob.solvers.ladder import LadderSolver

_SURVEY_SECONDS = {1: 0.1, 2: 0.5}


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class GridSolver(LadderSolver):
    """Solves for all starts at once."""

    nodes: int | None = None

    _MOST_STARTS: ClassVar[int] = 2**17
    _FINE_IN_TIME: ClassVar[bool] = True  # whether `steps` are those of the grid
    _TAKES_DATES: ClassVar[bool] = False  # and running extremes
    _DEAD_ENDS: ClassVar[Mapping[str, str]] = {
        "switches": "A coefficient has a pole, or changes too fast with t or an age for the grid. Use sp.MonteCarlo().",
        "unseen outcomes": "The grid gave one return, but the model may allow others that are rarer than it can see.",
        "region": "Far states matter too much: the mean return may be infinite. Give a horizon or more discount.",
    }

    @abc.abstractmethod
    def _prepare(self, survey: GridPlan, task: Task) -> Any:
        """Whatever the solves at all sizes share."""

    @abc.abstractmethod
    def _solve(self, grid: Grid, prepared: Any, report: OnProgress) -> Found: ...

    @abc.abstractmethod
    def _grid(self, survey: GridPlan) -> tuple[Grid, float]:
        """As `GridPlan.grid` gives it, at this solver's sizes."""

    def _objection(self, task: Task) -> str | None:
        problem = task.problem
        if (problem.schedules or problem.tracks) and not self._TAKES_DATES:
            return "it takes no dates (At, or an Absorb with at or every) and no running extremes (track)"
        if problem.dimension > 2:
            counted = ", counting the running extremes" * bool(problem.tracks)
            return f"a grid needs one or two state dimensions, and there are {problem.dimension}{counted}"
        if unsupported := unsupported_dates(problem):
            return unsupported
        if problem.priors:
            return f"params has uncertain values ({', '.join(problem.priors)}), which paths draw and a grid cannot"
        if problem.hold is not None:
            return "a held action gives way to the policy at one instant, which its time steps would blur"
        if problem.jumps and problem.dimension > 1:
            return "a grid takes jumps in one state dimension only"
        if problem.reads("accrued", "discount"):
            return "the policy reads accrued or discount, so the state alone does not fix the law"
        if len(task.starts) > self._MOST_STARTS:
            return f"there are {len(task.starts)} starts, and the limit is {self._MOST_STARTS}; use model.solve()"
        if task.times is not None and (getattr(self, "steps", None) or np.inf) <= SLICES and self._FINE_IN_TIME:
            return f"a field over time needs more than {SLICES} steps"
        if not task.is_traced and (timeline := likely_timeline(problem, task.starts)).pieces > MOST_PIECES:
            return too_many(timeline)
        return super()._objection(task)

    def _in_time(self, task: Task) -> tuple[float, int, int]:
        """How many steps are taken for each of `steps`, how many dates there are, and how many times are kept."""
        kept = SLICES + 1 if task.kept is None else len(task.kept)
        if task.is_traced or not task.problem.changes_in_time:
            return 1.0, 0, kept
        timeline = likely_timeline(task.problem, task.starts)
        factor = max(piece_weights(timeline, fewest=SHORT_PIECES).sum(), (kept - 1) / SLICES)
        return factor, int(timeline.is_date.sum()), kept

    def _jump_terms(self, task: Task) -> tuple[int, int]:
        """For one chain: how many landings its jumps have, and how many terms those that pay make."""
        nodes, landings, terms = self.nodes or 0, 0, 0
        for jump in task.problem.jumps:
            is_entangled = jump.reward.draw.reads("x", "mark") or bool(task.problem.reflectors)
            landings += nodes * (min(2 * nodes, 384) if jump.size.is_random or jump.reward.is_random else 1)
            terms += min(nodes, 128) if is_entangled else 1
        return landings, terms

    def _forecast(self, task: Task) -> float:
        return _SURVEY_SECONDS[task.problem.dimension] * (1 + 3 * len(task.problem.jumps)) + super()._forecast(task)

    def _climb(self, task: Task, report: OnProgress, previous: Solution | None) -> Solution:
        starts, times = task.starts, task.start_times
        if task.covered is not None:
            starts, times = np.r_[task.covered, starts], np.r_[np.full(len(task.covered), task.problem.t0), times]
        placed = place(task.problem, starts, times)
        is_going = placed.ending < 0
        going = task._replace(starts=placed.points[is_going], times=times[is_going])
        survey = previous.findings.survey if previous else None
        if survey is None and is_going.any():
            survey = plan_grid(task.problem, *_some(going), task.kept)
        runs = {source: Run(plan.nodes or 0) for source, plan in self._ladder().items()}
        if survey is not None:
            prepared, total = self._prepare(survey, going), self._seconds(task)
            for source, plan in self._ladder().items():
                grid, cut_error = plan._grid(survey)
                found = plan._solve(grid, prepared, partial(part_of, report, plan._cost(task).seconds / total))
                runs[source] = Run(plan.nodes or 0, grid, found, cut_error * survey.pilot.scales.min())
        doubts = {} if survey is None else self._doubts(runs[""].grid, survey)
        return Findings(task.problem, survey, runs, self._compared, doubts).read(task.starts, task.start_times)

    def _doubts(self, grid: Grid, survey: GridPlan) -> dict[str, float]:
        """The errors in time that every rung would share."""
        if not (is_followed(grid.timeline) and follows_the_clocks(grid.problem, grid.mesh, survey.pilot.grid.mesh)):
            return {"switches": 1.0}
        is_uneven = self._FINE_IN_TIME and grid.timeline is not None and grid.timeline.pieces > 1
        # Halving so few would leave a short piece with its one step.
        return {"time step": 1.0} if is_uneven and self._size("steps") <= SHORT_PIECES else {}


def _some(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Few enough starts for a survey, with the outermost among them."""
    starts = task.starts
    chosen = np.r_[starts.argmin(0), starts.argmax(0), np.linspace(0, len(starts) - 1, 128).astype(int)]
    distinct = np.unique(np.c_[starts, task.start_times][chosen], axis=0)
    return distinct[:, :-1], distinct[:, -1]
