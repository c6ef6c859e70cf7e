"""The estimator of the solvers that work on a grid of states, and so solve for all starts at once."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from sdeprob._runtime.progress import OnProgress, scaled
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost, Halving
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.pde.dates import unsupported_dates
from sdeprob.pde.marching import SLICES, Grid
from sdeprob.pde.planning import GridPlan, follows_the_clocks, plan_grid
from sdeprob.pde.starts import place
from sdeprob.pde.time_steps import MOST_PIECES, SHORT_PIECES, is_followed, likely_timeline, too_many
from sdeprob.simulation.time_grid import piece_weights
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.grid_solution import GridSolution, MeshLevel, MeshLevels

_SWITCHES = ErrorSource(
    "switches",
    advice="A coefficient has a pole, or changes too fast with t or an age for the grid. Use sp.MonteCarlo().",
)
_FAR_PAYMENT = ErrorSource(
    "rare events",
    advice="Far more is paid where paths go too rarely for a grid to tell how often. Use sp.MonteCarlo().",
)
_MOST_PAYING_JUMPS = 100_000
_PILOT_SECONDS = {1: 0.1, 2: 0.5}  # by dimension


@dataclasses.dataclass(eq=False)
class GridWork:
    """What a task adds to the cost of any solve on a grid."""

    task: Task

    @cached_property
    def in_time(self) -> tuple[float, int, int]:
        """How many steps are taken for each of `steps`, how many dates there are, and how many times are kept."""
        task = self.task
        kept = SLICES + 1 if task.kept is None else len(task.kept)
        if task.is_traced or not task.problem.changes_in_time:
            return 1.0, 0, kept
        timeline = likely_timeline(task.problem, task.starts)
        factor = max(piece_weights(timeline, fewest=SHORT_PIECES).sum(), (kept - 1) / SLICES)
        return factor, int(timeline.is_date.sum()), kept

    @cached_property
    def paying_jumps(self) -> float:
        """Roughly how many a path has while they count."""
        problem = self.task.problem
        if self.task.is_traced or not problem.jumps:
            return 0.0
        if all(jump.reward.draw.is_zero for jump in problem.jumps):
            return 0.0
        rates = rates_at(problem, self.task.starts)
        fading = (
            rates.discount
            if problem.horizon is None
            else max(rates.discount, 1 / max(problem.horizon - problem.t0, 1e-300))
        )
        return rates.jumps / (fading or 1.0)

    def jump_terms(self, nodes: int) -> tuple[int, int]:
        """For one chain: how many landings its jumps have, and how many terms those that pay make."""
        problem = self.task.problem
        landings = 0
        terms = 0
        for jump in problem.jumps:
            is_entangled = jump.reward.draw.reads("x", "mark") or bool(problem.reflectors)
            landings += nodes * (min(2 * nodes, 384) if jump.size.is_random or jump.reward.is_random else 1)
            terms += min(nodes, 128) if is_entangled else 1
        return landings, terms


class GridMethod(Protocol):
    """A solver's own part on a grid, for one task.

    Attributes:
        uses_grid_steps: Whether its size `steps` counts the steps of the grid.
    """

    most_starts: int
    uses_grid_steps: bool

    @property
    def sizes(self) -> list[Size]:
        """They include `nodes` and `steps`."""

    def cost(self, sizes: Sizes) -> Cost:
        """Returns that of one solve."""

    def prepare(self, sizes: Sizes, plan: GridPlan) -> Any:
        """Returns whatever the solves at all levels share, given the finest level's sizes."""

    def solve(self, sizes: Sizes, grid: Grid, shared: Any, report: OnProgress, /) -> GridSolution: ...


@dataclasses.dataclass(eq=False)
class GridEstimator(Estimator):
    """It finds its errors by halving each size. Its solution's `details` are `MeshLevels`, which read at any start.

    Attributes:
        method_for: Returns the solver's own part for the task.
    """

    method_for: Callable[[GridWork], GridMethod]

    def __post_init__(self) -> None:
        self.work = GridWork(self.task)
        self.method = self.method_for(self.work)

    @cached_property
    def _halving(self) -> Halving:
        return Halving(self, self.method.sizes, self.method.cost)

    def unsupported(self) -> str | None:
        task = self.task
        problem = self.task.problem
        if problem.dimension > 2:
            counted = ", counting the running extremes" * bool(problem.tracks)
            return f"a grid needs one or two state dimensions, and there are {problem.dimension}{counted}"
        if reason := unsupported_dates(problem):
            return reason
        if problem.jumps and problem.dimension > 1:
            return "a grid takes jumps in one state dimension only"
        if self.work.paying_jumps > _MOST_PAYING_JUMPS:
            return (
                f"a path has about {self.work.paying_jumps:.2g} jumps that pay, and the limit is {_MOST_PAYING_JUMPS:,}; "
                "declare many small payments as a reward and a diffusion"
            )
        if len(task.starts) > self.method.most_starts:
            return f"there are {len(task.starts)} starts, and the limit is {self.method.most_starts}; use model.solve()"
        if task.times is not None and 0 < count_of(self.given, "steps") <= SLICES and self.method.uses_grid_steps:
            return f"a field over time needs more than {SLICES} steps"
        if not task.is_traced and (timeline := likely_timeline(problem, task.starts)).pieces > MOST_PIECES:
            return too_many(timeline)
        return self._halving.unsupported()

    def first(self, budget: float) -> Sizes:
        """Returns the usual first sizes, or down to half of them if those would overrun the budget."""
        usual = self._halving.first()
        sizes = usual
        if self.task.is_traced:
            return sizes
        free = [size for size in self._halving.sizes if usual[size.name] and not count_of(self.given, size.name)]
        for share in (0.75, 0.5):
            if self.seconds(sizes) <= 1.5 * budget:
                break
            fewer = {size.name: _lowered(size, usual[size.name], share) for size in free if size.name != "steps"}
            sizes = usual.replace(**fewer)
        return sizes

    def seconds(self, sizes: Sizes) -> float:
        return self._halving.seconds(sizes)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        return self._halving.finer(sizes, solution, budget)

    def forecast(self) -> float:
        problem = self.task.problem
        return _PILOT_SECONDS[problem.dimension] * (1 + 3 * len(problem.jumps)) + super().forecast()

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        task = self.task
        plan = self.plan
        level_sizes = self._halving.levels(sizes)
        levels = {size: MeshLevel(level.nodes) for size, level in level_sizes.items()}
        errors = {}
        if plan is not None:
            shared = self.method.prepare(sizes, plan)
            total = self.seconds(sizes)
            for size, level in level_sizes.items():
                grid, cut_error = plan.grid(level.nodes, level.steps if self.method.uses_grid_steps else 2 * SLICES)
                solution = self.method.solve(
                    level, grid, shared, scaled(report, self.method.cost(level).seconds / total)
                )
                levels[size] = MeshLevel(level.nodes, grid, solution, cut_error * plan.pilot.scales.min())
            errors = self.shared_errors(sizes, levels[None].grid, plan)
        solved = MeshLevels(task.problem, levels, errors)
        return solved.read(task.starts, task.start_times)._replace(details=solved)

    @cached_property
    def plan(self) -> GridPlan | None:
        """There is none if every start has ended."""
        task = self.task
        starts = self.task.starts
        times = self.task.start_times
        if task.extra_starts is not None:
            starts = np.r_[task.extra_starts, starts]
            times = np.r_[np.full(len(task.extra_starts), task.problem.t0), times]
        placed = place(task.problem, starts, times)
        going = np.c_[placed.points, times][placed.ending < 0]
        if not len(going):
            return None
        # Few enough starts for a pilot run, with the outermost among them.
        chosen = np.r_[
            going[:, :-1].argmin(0), going[:, :-1].argmax(0), np.linspace(0, len(going) - 1, 128).astype(int)
        ]
        distinct = np.unique(going[chosen], axis=0)
        return plan_grid(task.problem, distinct[:, :-1], distinct[:, -1], task.kept)

    def shared_errors(self, sizes: Sizes, grid: Grid, plan: GridPlan) -> dict[ErrorSource, float]:
        """Those that every level would share."""
        return self._errors_in_time(sizes, grid, plan) | ({_FAR_PAYMENT: 1.0} if plan.has_a_far_payment() else {})

    def _errors_in_time(self, sizes: Sizes, grid: Grid, plan: GridPlan) -> dict[ErrorSource, float]:
        if not (is_followed(grid.timeline) and follows_the_clocks(grid.problem, grid.mesh, plan.pilot.grid.mesh)):
            return {_SWITCHES: 1.0}
        is_uneven = self.method.uses_grid_steps and grid.timeline is not None and grid.timeline.pieces > 1
        # Halving so few would leave a short piece with its one step.
        return {ErrorSource("steps", "steps"): 1.0} if is_uneven and (sizes.steps or 0) <= SHORT_PIECES else {}


def _lowered(size: Size, count: int, share: float) -> int:
    """Returns about this share of a count, and no fewer than can still be halved."""
    return min(max(size.grown(count, share), 2 * size.least), count)
