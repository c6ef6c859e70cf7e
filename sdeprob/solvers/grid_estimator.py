"""The estimator of the solvers that work on a grid of states, and so solve for all starts at once."""

import abc
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

import numpy as np

from sdeprob._runtime.progress import OnProgress, scaled
from sdeprob.accuracy.estimator import S
from sdeprob.accuracy.halving import Halving
from sdeprob.accuracy.sizes import count_of, resized
from sdeprob.accuracy.solution import ErrorSource, Solution
from sdeprob.pde.dates import unsupported_dates
from sdeprob.pde.marching import SLICES, Grid
from sdeprob.pde.planning import GridPlan, follows_the_clocks, plan_grid
from sdeprob.pde.starts import place
from sdeprob.pde.time_steps import MOST_PIECES, SHORT_PIECES, is_followed, likely_timeline, too_many
from sdeprob.simulation.time_grid import piece_weights
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.grid_solution import GridSolution, Level, Levels

Shared = TypeVar("Shared")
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


class GridEstimator(Halving[S], Generic[S, Shared]):
    """Its solver has the sizes `nodes` and `steps`."""

    most_starts: ClassVar[int] = 2**17
    uses_grid_steps: ClassVar[bool] = True  # whether `steps` are those of the grid
    last: Levels

    @abc.abstractmethod
    def prepare(self, solver: S, plan: GridPlan) -> Shared:
        """Whatever the solves at all levels share."""

    @abc.abstractmethod
    def solve_on(self, solver: S, grid: Grid, shared: Shared, report: OnProgress) -> GridSolution: ...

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
        if self.paying_jumps > _MOST_PAYING_JUMPS:
            return (
                f"a path has about {self.paying_jumps:.2g} jumps that pay, and the limit is {_MOST_PAYING_JUMPS:,}; "
                "declare many small payments as a reward and a diffusion"
            )
        if len(task.starts) > self.most_starts:
            return f"there are {len(task.starts)} starts, and the limit is {self.most_starts}; use model.solve()"
        if task.times is not None and 0 < count_of(self.given, "steps") <= SLICES and self.uses_grid_steps:
            return f"a field over time needs more than {SLICES} steps"
        if not task.is_traced and (timeline := likely_timeline(problem, task.starts)).pieces > MOST_PIECES:
            return too_many(timeline)
        return super().unsupported()

    def first(self, budget: float) -> S:
        """Down to half the usual sizes, if those would overrun the budget."""
        usual = solver = super().first(budget)
        free = [size for size in self.sizes if size.name != "steps" and not count_of(self.given, size.name)]
        for share in () if self.task.is_traced else (0.75, 0.5):
            if self.seconds(solver) > 1.5 * budget:
                counts = {size: count_of(usual, size.name) for size in free if count_of(usual, size.name)}
                fewer = {
                    one.name: min(max(self.grown(one.name, n, share), 2 * one.least), n) for one, n in counts.items()
                }
                solver = resized(usual, fewer)
        return solver

    def forecast(self) -> float:
        problem = self.task.problem
        return _PILOT_SECONDS[problem.dimension] * (1 + 3 * len(problem.jumps)) + super().forecast()

    def run(self, solver: S, report: OnProgress) -> Solution:
        task = self.task
        plan = self.plan
        solvers = self.levels(solver)
        levels = {size: Level(count_of(one, "nodes")) for size, one in solvers.items()}
        errors = {}
        if plan is not None:
            shared = self.prepare(solver, plan)
            total = self.seconds(solver)
            for size, one in solvers.items():
                steps = (count_of(one, "steps") or None) if self.uses_grid_steps else 2 * SLICES
                grid, cut_error = plan.grid(levels[size].nodes, steps)
                solution = self.solve_on(one, grid, shared, scaled(report, self.cost(one).seconds / total))
                levels[size] = Level(levels[size].nodes, grid, solution, cut_error * plan.pilot.scales.min())
            errors = self.shared_errors(solver, levels[None].grid, plan)
        self.last = Levels(task.problem, levels, errors)
        return self.last.read(task.starts, task.start_times)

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

    def shared_errors(self, solver: S, grid: Grid, plan: GridPlan) -> dict[ErrorSource, float]:
        """Those that every level would share."""
        return self._errors_in_time(solver, grid, plan) | ({_FAR_PAYMENT: 1.0} if plan.has_a_far_payment() else {})

    def _errors_in_time(self, solver: S, grid: Grid, plan: GridPlan) -> dict[ErrorSource, float]:
        if not (is_followed(grid.timeline) and follows_the_clocks(grid.problem, grid.mesh, plan.pilot.grid.mesh)):
            return {_SWITCHES: 1.0}
        is_uneven = self.uses_grid_steps and grid.timeline is not None and grid.timeline.pieces > 1
        # Halving so few would leave a short piece with its one step.
        return {ErrorSource("steps", "steps"): 1.0} if is_uneven and count_of(solver, "steps") <= SHORT_PIECES else {}
