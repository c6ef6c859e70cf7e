"""The equation for the CDF as a method on a grid: its first sizes, its cost, and the call that solves it."""

import dataclasses
import math
from functools import partial

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import Size, Sizes, sizes_of
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver
from sdeprob.laws.estimate import DEFAULT_TOL
from sdeprob.pde.dates import Resolution
from sdeprob.pde.marching import SLICES, Grid
from sdeprob.pde.planning import GridPlan
from sdeprob.solvers.grid_estimator import GridEstimator, GridWork
from sdeprob.solvers.grid_solution import GridSolution
from sdeprob.solvers.hjb.cells import MODES
from sdeprob.solvers.hjb.equation import Axis, certain, choose_axis, solve_cdfs
from sdeprob.solvers.hjb.sweeps import RESTART


def cdf_estimator(given: Solver, task: Task) -> GridEstimator:
    """Returns the estimator that solves backwards for the CDF at every node. `given` is an `HJB`."""
    return GridEstimator(given, task, partial(_CdfMethod, sizes_of(given)))


@dataclasses.dataclass
class _CdfMethod:
    """The `GridMethod` of `HJB`. Its levels share the axis of the return."""

    declared: dict[str, Size]
    work: GridWork

    most_starts = 2**17
    uses_grid_steps = True

    @property
    def sizes(self) -> list[Size]:
        task = self.work.task
        problem = task.problem
        # The errors are of order 2 or more, so the first sizes grow as the root of the accuracy that is asked for.
        fineness = min(math.sqrt(DEFAULT_TOL / task.tol), 4)
        if problem.dimension == 1:
            nodes = 48 * max(fineness, 0.7)
            cells = 24 * max(fineness, 0.7) ** 0.5
        else:
            nodes = 32 * max(fineness**0.5, 0.7)
            cells = 18 * max(fineness, 0.7) ** 0.5
        steps = 2 * SLICES if task.times is not None else 2 * round(11 * max(fineness, 1))
        return [
            self.declared["nodes"]._replace(first=2 * round(nodes / 2)),
            self.declared["cells"]._replace(first=2 * round(cells / 2) if problem.is_random else None),
            self.declared["steps"]._replace(first=steps if problem.is_timed else None),
        ]

    def cost(self, sizes: Sizes) -> Cost:
        problem = self.work.task.problem
        (each, dates, kept) = self.work.in_time
        side = sizes.nodes
        cells = sizes.cells or 1
        steps = sizes.steps or 0
        nodes = side**problem.dimension
        solves = 2 * steps * each or 1
        # Nanoseconds for each node of each cell, and entries in the factors.
        factor = 500.0
        sweep = 150.0
        fill = 60.0
        if problem.dimension == 2:
            factor = 3e3 * nodes**0.3
            sweep = 300 * nodes**0.2
            fill = 90 * nodes**0.2
        factorings = solves if problem.between_dates().reads("t") else 1 + dates
        has_transport = not steps or bool(problem.reflectors)
        sweeps = 25 if not steps else 4 if problem.reflectors else 0.3
        seconds = 1e-9 * cells * (nodes + 60) * (factorings * factor * has_transport + solves * sweeps * sweep)
        seconds += factorings * (5e-3 + 1e-6 * nodes * cells) + 5e-4 * solves
        landings, terms = self.work.jump_terms(side)
        if any(jump.size.is_random for jump in problem.jumps):  # the factors are dense
            fill = 6.0 * nodes
            seconds += (
                1e-9 * cells * nodes**2 * (factorings * (50 + 0.5 * nodes) * has_transport + solves * sweeps * 10)
            )
        seconds += 2e-6 * landings * factorings + 6e-10 * solves * max(sweeps, 8) * terms * nodes * cells**2
        fill += terms * (3 + 6 * cells / nodes) + 20 * landings / nodes / cells
        if dates:
            outcomes = Resolution.of(problem, side).terms
            seconds += dates * (5e-3 + 1e-6 * nodes * (16 + cells * outcomes))
            fill += 80 * outcomes
        kept = kept if steps else 1
        return Cost(seconds, 8 * nodes * cells * (1.5 * fill + MODES * (RESTART + 20 + 2 * kept)))

    def prepare(self, sizes: Sizes, plan: GridPlan) -> Axis | None:
        problem = self.work.task.problem
        nodes = sizes.nodes
        if not problem.is_random:
            return None
        grid, _ = plan.grid(
            min(nodes, max(nodes // 3, 32 // problem.dimension)), sizes.steps and max(sizes.steps // 4, 8)
        )
        return choose_axis(plan.pilot, grid, max((sizes.cells or 0) // 2, 12), plan.starts, plan.times)

    def solve(self, sizes: Sizes, grid: Grid, shared: Axis | None, report: OnProgress) -> GridSolution:
        return GridSolution(certain(grid) if shared is None else solve_cdfs(grid, shared, sizes.cells or 0, report))
