"""What all solvers on a grid share: the survey, the estimate from coarser runs, and the choice of sizes."""

import abc
import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sdeprob.grid.marching import Grid, changes_in_time, means
from sdeprob.grid.starts import ended_laws, place
from sdeprob.grid.survey import Survey, take_survey
from sdeprob.laws.empirical import repooled
from sdeprob.laws.quantiles import QuantileFunction, concatenated, point_masses, relative, wasserstein
from sdeprob.problem.problem import Problem
from sdeprob.solvers.base import Attempt, Report, Solver, Task

MOST_BYTES = 2**31
_MOST_STARTS = 2**17
_MOST_NUMBERS = 2**23  # cells of all the laws together
_BLOCK = 2048  # starts read at a time

# The laws at points within the boundaries, at one of `Grid.kept_times`.
Solution = Callable[[np.ndarray, int], QuantileFunction]


class Size(NamedTuple):
    """An argument of a solver that controls one source of error."""

    name: str
    source: str
    order: float
    least: int


class Run(NamedTuple):
    grid: Grid
    solution: Solution


class Findings(NamedTuple):
    survey: Survey | None  # none is needed if every start has ended
    read: Callable[[np.ndarray, np.ndarray], Attempt]  # the same solution at other starts and times


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class GridSolver(Solver):
    """Solves for all starts at once. Each size in turn is halved, and half the change estimates its error."""

    nodes: int | None = None
    steps: int | None = None

    _SIZES: ClassVar[tuple[Size, ...]]

    @abc.abstractmethod
    def _first_sizes(self, task: Task) -> dict[str, Any]:
        """The sizes to start from. One that this task does not use is `None`."""

    @abc.abstractmethod
    def _cost(self, problem: Problem) -> tuple[float, float]:
        """The nominal seconds and the bytes of one solve."""

    @abc.abstractmethod
    def _prepare(self, survey: Survey, task: Task) -> Any:
        """Whatever the solves at all sizes share."""

    @abc.abstractmethod
    def _solve(self, grid: Grid, prepared: Any, report: Report) -> Solution: ...

    def _objection(self, task: Task) -> str | None:
        problem = task.problem
        if problem.dimension > 2:
            return f"a grid needs one or two state dimensions, and there are {problem.dimension}"
        if problem.reads("accrued", "discount"):
            return "the policy reads accrued or discount, so the state alone does not fix the law"
        if len(task.starts) > _MOST_STARTS:
            return f"there are {len(task.starts)} starts, and the limit is {_MOST_STARTS}; use model.solve()"
        plan = self._first(task, math.inf)
        if (needed := plan._cost(problem)[1]) > MOST_BYTES:
            return f"{plan!r} needs {needed / 2**30:.3g} GB, and the limit is {MOST_BYTES / 2**30:g}; lower its sizes"
        return None

    def _first(self, task: Task, budget: float) -> Self:
        sizes = self._first_sizes(task)
        return self._resized({name: size and (self._size(name) or size) for name, size in sizes.items()})

    def _seconds(self, task: Task) -> float:
        return sum(plan._cost(task.problem)[0] for plan in self._ladder().values()) + 2e-4 * len(task.starts)

    def _run(self, task: Task, report: Report, previous: Attempt | None) -> Attempt:
        problem = task.problem
        placed = place(problem, task.starts, task.start_times)
        is_going = placed.ending < 0
        going = task._replace(starts=placed.points[is_going], times=task.start_times[is_going])
        survey = previous.findings.survey if previous else None
        if survey is None and is_going.any():
            survey = take_survey(problem, *_some(going))
        runs: dict[str, Run | None] = dict.fromkeys(self._ladder())
        cut_error = 0.0
        if survey is not None:
            prepared, total = self._prepare(survey, going) if problem.is_random else None, self._seconds(task)
            for source, plan in self._ladder().items():
                grid, error = survey.grid(plan.nodes or 0, plan.steps)
                cut_error = cut_error or error * survey.pilot.scales.min()
                share = partial(_report_share, report, plan._cost(problem)[0] / total)
                runs[source] = Run(grid, plan._solve(grid, prepared, share) if problem.is_random else certain(grid))

        def read(starts: np.ndarray, times: np.ndarray) -> Attempt:
            return self._read(problem, runs, cut_error, starts, times)._replace(findings=Findings(survey, read))

        return read(task.starts, task.start_times)

    def _next(self, given: Self, task: Task, attempt: Attempt, budget: float) -> Self | None:
        worst = {source: error.max() for source, error in attempt.errors.items()}
        free = [size for size in self._SIZES if size.source in worst and given._size(size.name) is None]
        stuck = worst["unseen outcomes"] + (worst["region"] if worst["region"] > 30 * task.tol else 0)
        if not free or stuck:
            return None
        worst[self._SIZES[0].source] += worst["region"]
        goal = 0.7 * task.tol / len(free)
        factors = {size.name: min((worst[size.source] / goal) ** (1 / size.order), 3) for size in free}
        for restraint in np.linspace(1, 0.2, 9):
            growth = {name: max(factor, 1.4) ** restraint for name, factor in factors.items() if factor > 1}
            plan = self._resized({name: 2 * math.ceil(self._size(name) * factor / 2) for name, factor in growth.items()})
            if max(growth.values(), default=0) < 1.2:
                break
            if plan._seconds(task) <= budget and plan._cost(task.problem)[1] <= MOST_BYTES:
                return plan
        return None

    def _advice(self, given: Self, task: Task, attempt: Attempt) -> str:
        source = max(attempt.errors, key=lambda name: attempt.errors[name].max())
        if source == "unseen outcomes":
            return "The grid gave one return, but the model may allow others that are rarer than it can see."
        if source == "region":
            return "Far states matter too much: the mean return may be infinite. Give a horizon or more discount."
        name = next((size.name for size in self._SIZES if size.source == source), None)
        return f"Raise {name}, or leave it out." if name and given._size(name) else "Raise budget or tol."

    def _size(self, name: str) -> Any:
        return getattr(self, name)

    def _resized(self, sizes: dict[str, Any]) -> Self:
        return dataclasses.replace(self, **sizes)

    def _ladder(self) -> dict[str, Self]:
        """This solver, and then for each source of error the one before with that size halved."""
        ladder = {"": self}
        for size in self._SIZES[::-1]:
            if count := self._size(size.name):
                ladder[size.source] = list(ladder.values())[-1]._resized({size.name: max(count // 2, size.least // 2)})
        return ladder

    def _read(
        self, problem: Problem, runs: dict[str, Run | None], cut_error: float, starts: np.ndarray, times: np.ndarray
    ) -> Attempt:
        distinct, index = np.unique(np.c_[starts, times], axis=0, return_inverse=True)
        cells = max(_MOST_NUMBERS // len(starts), 64)
        parts = [
            self._read_block(problem, runs, cut_error, block[:, :-1], block[:, -1], cells)
            for block in np.split(distinct, range(_BLOCK, len(distinct), _BLOCK))
        ]
        law = concatenated([part.law for part in parts]).map(lambda array: array[index])
        errors = {source: np.concatenate([part.errors[source] for part in parts])[index] for source in parts[0].errors}

        def bias() -> np.ndarray:
            shifts = [part.bias() for part in parts]
            widths = [((0, 0), (0, 0), (0, law.low.shape[-1] - shift.shape[-1])) for shift in shifts]
            return np.concatenate([np.pad(shift, width) for shift, width in zip(shifts, widths, strict=True)])[index]

        return Attempt(law, errors, bias)

    def _read_block(
        self,
        problem: Problem,
        runs: dict[str, Run | None],
        cut_error: float,
        starts: np.ndarray,
        times: np.ndarray,
        cells: int,
    ) -> Attempt:
        placed, ladder = place(problem, starts, times), self._ladder()
        groups, member = np.unique(np.c_[placed.ending, times], axis=0, return_inverse=True)

        def laws(run: Run | None, nodes: int) -> QuantileFunction:
            parts = []
            for group, (ending, t) in enumerate(groups):
                points = placed.points[member == group]
                if ending >= 0 or run is None:
                    parts.append(ended_laws(problem, int(ending), t, points, draws=min(256 * nodes, 2**17)))
                else:
                    parts.append(run.solution(points, int(abs(run.grid.kept_times - t).argmin())))
            back = np.argsort(np.argsort(member, kind="stable"))
            return concatenated(parts).map(lambda array: array[back]).shifted(placed.paid)

        rungs = [laws(run, ladder[source].nodes or 0) for source, run in runs.items()]
        law = repooled(rungs[0], min(cells, 2048))
        scale, is_going = law.scale(), placed.ending < 0
        pairs = dict(zip(list(runs)[1:], zip(rungs, rungs[1:], strict=False), strict=True))
        errors = {source: relative(wasserstein(*pair) / 2, scale) for source, pair in pairs.items()}
        errors["region"] = relative(cut_error * is_going, scale)
        errors["storage"] = relative(wasserstein(law, rungs[0]), scale) if law is not rungs[0] else 0 * scale
        finest = runs[""]
        may_hide = finest is not None and _may_hide_outcomes(finest.grid)
        errors["unseen outcomes"] = 1.0 * ((law.spread() == 0) & is_going & may_hide)
        shifts = np.stack([law.cell_shifts(*pair) for pair in pairs.values()] + [law.low * 0 + (cut_error * is_going)[:, None]], -2)
        return Attempt(law, errors, lambda: shifts)


def depends_on_time(problem: Problem) -> bool:
    return problem.horizon is not None or changes_in_time(problem)


def _some(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Few enough starts for a survey, with the outermost among them."""
    starts = task.starts
    chosen = np.r_[starts.argmin(0), starts.argmax(0), np.linspace(0, len(starts) - 1, 128).astype(int)]
    distinct = np.unique(np.c_[starts, task.start_times][chosen], axis=0)
    return distinct[:, :-1], distinct[:, -1]


def certain(grid: Grid) -> Solution:
    """With nothing random, the equation of the law is that of its mean."""
    values = means(grid)
    return lambda points, time: point_masses(grid.interpolation(points) @ values[time])


def _may_hide_outcomes(grid: Grid) -> bool:
    problem = grid.problem
    paying = [problem.reward, *(payment.draw for payment in problem.payments)]
    is_patchy = problem.absorbers or problem.reflectors or any(one.is_piecewise and one.follows_path for one in paying)
    return bool(is_patchy and problem.noise is not None and grid.is_cut.any())


def _report_share(report: Report, weight: float, share: float) -> None:
    report(weight * share)
