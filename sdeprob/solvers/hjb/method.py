"""The equation for the CDF as a `GridMethod`: its first sizes, its cost, and the call that solves it on one grid.

The coefficients of the costs are empirical. Times are nominal seconds on two CPU cores.
"""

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
from sdeprob.pde.time_steps import SHORT_PIECES
from sdeprob.problem.problem import FullProblem
from sdeprob.solvers.grid_estimator import GridEstimator, GridWork
from sdeprob.solvers.grid_solution import GridSolution
from sdeprob.solvers.hjb.cells import MODES
from sdeprob.solvers.hjb.equation import Axis, certain, choose_axis, solve_cdfs
from sdeprob.solvers.hjb.sweeps import RESTART

LEAST_FINENESS = 0.7  # however loose the tolerance is, a first size is at least this share of its usual value
_MOST_FINENESS = 4  # however tight it is, a first size is at most this many times its usual value


def cdf_estimator(given: Solver, task: Task) -> GridEstimator:
    """Returns the estimator that solves backwards for the CDF at every node. `given` is an `HJB`."""
    return GridEstimator(given, task, partial(_CdfMethod, sizes_of(given)))


def fineness_for(tol: float, most: float) -> float:
    """Returns the factor on the usual first sizes that a tolerance asks for, up to `most`.

    Errors are of order 2 or more, so that factor is the square root of the accuracy, relative to the default.
    """
    return min(math.sqrt(DEFAULT_TOL / tol), most)


def has_dense_factors(problem: FullProblem) -> bool:
    """Returns whether a jump of random size links each node to all others, so that a matrix has dense LU factors."""
    return any(jump.size.is_random for jump in problem.jumps)


@dataclasses.dataclass
class _CdfMethod:
    """The `GridMethod` of `HJB`. Its levels share the axis of the return.

    Attributes:
        declared: The sizes that `HJB` declares, by name.
    """

    declared: dict[str, Size]
    work: GridWork

    most_starts = 2**17
    uses_grid_steps = True

    @property
    def sizes(self) -> list[Size]:
        """The nodes, cells and steps. A return that is not random needs no cells, and a stationary one no steps."""
        task = self.work.task
        problem = task.problem
        fineness = fineness_for(task.tol, _MOST_FINENESS)
        # The counts and the powers are empirical. Each size is made even below, so that it can be halved exactly.
        if problem.dimension == 1:
            nodes = 48 * max(fineness, LEAST_FINENESS)
            cells = 24 * max(fineness, LEAST_FINENESS) ** 0.5
        else:  # `nodes` counts along each of two axes, so it starts lower and grows more slowly
            nodes = 32 * max(fineness**0.5, LEAST_FINENESS)
            cells = 18 * max(fineness, LEAST_FINENESS) ** 0.5
        # Even when they are halved, the steps must give one to each short piece of time, or to each slice of a field.
        is_field_in_time = task.times is not None
        half_steps = SLICES if is_field_in_time else round(SHORT_PIECES * max(fineness, 1))
        return [
            self.declared["nodes"]._replace(first=2 * round(nodes / 2)),
            self.declared["cells"]._replace(first=2 * round(cells / 2) if problem.is_random else None),
            self.declared["steps"]._replace(first=2 * half_steps if problem.is_timed else None),
        ]

    def prepare(self, sizes: Sizes, plan: GridPlan) -> Axis | None:
        """Returns the axis of the return, graded by coarse solves, or `None` if the return is not random."""
        problem = self.work.task.problem
        if not problem.is_random:
            return None
        # The coarse solves have a third of the nodes, a quarter of the steps and half of the cells, each with a floor.
        nodes = min(sizes.nodes, max(sizes.nodes // 3, 32 // problem.dimension))
        steps = max(sizes.steps // 4, 8) if sizes.steps else None
        cells = max((sizes.cells or 0) // 2, 12)
        grid, _ = plan.grid(nodes, steps)
        return choose_axis(plan.pilot, grid, cells, plan.starts, plan.times)

    def solve(self, sizes: Sizes, grid: Grid, axis: Axis | None, report: OnProgress, /) -> GridSolution:
        """Solves for the CDFs on one grid. With no axis the return is certain, and its mean's equation is enough."""
        if axis is None:
            return GridSolution(certain(grid))
        return GridSolution(solve_cdfs(grid, axis, sizes.cells or 0, report))

    def cost(self, sizes: Sizes) -> Cost:
        """Returns the time and the memory of one solve."""
        return Cost(self._seconds(sizes), self._bytes(sizes))

    def _seconds(self, sizes: Sizes) -> float:
        """Returns the time of one solve, which mostly goes to factorising a matrix for each cell and to sweeps.

        It is a forecast for the budget and for the choice of a solver, and has no effect on a solve at given sizes. The
        three cases follow `_CdfEquation._new_sweeps`: a stationary problem has all the transport in its linear solve,
        one in time has only what reflection pays, and without reflection none is left there.
        """
        problem = self.work.task.problem
        step_factor, dates, _ = self.work.in_time
        nodes = sizes.nodes**problem.dimension
        cells = sizes.cells or 1
        linear_solves = 2 * sizes.steps * step_factor if sizes.steps else 1  # a step of SDIRK2 has two stages
        # These are the distinct matrices: one for each stage if a coefficient reads `t`, and else one for each length
        # of step, which can change at each date.
        matrices = linear_solves if problem.between_dates().reads("t") else 1 + dates

        # In time, the transport along the return is split off, unless reflection pays. All cells then share factors.
        if not sizes.steps:
            factorings = matrices
            sweeps_per_solve = 25.0
        elif problem.reflectors:
            factorings = matrices
            sweeps_per_solve = 4.0
        else:
            factorings = 0
            sweeps_per_solve = 0.3
        sweeps = linear_solves * sweeps_per_solve

        # These are for each node of each cell.
        factoring_nanoseconds = 3e3 * nodes**0.3 if problem.dimension == 2 else 500.0
        sweep_nanoseconds = 300 * nodes**0.2 if problem.dimension == 2 else 150.0
        seconds = 1e-9 * cells * (nodes + 60) * (factorings * factoring_nanoseconds + sweeps * sweep_nanoseconds)
        seconds += matrices * (5e-3 + 1e-6 * nodes * cells) + 5e-4 * linear_solves  # building them, and overheads
        if has_dense_factors(problem):
            seconds += 1e-9 * cells * nodes**2 * (factorings * (50 + 0.5 * nodes) + sweeps * 10)

        landings, terms = self.work.jump_terms(sizes.nodes)
        building_jumps = 2e-6 * landings * matrices
        applying_jumps = 6e-10 * linear_solves * max(sweeps_per_solve, 8) * terms * nodes * cells**2
        seconds += building_jumps + applying_jumps
        if dates:
            date_terms = Resolution.of(problem, sizes.nodes).terms
            seconds += dates * (5e-3 + 1e-6 * nodes * (16 + cells * date_terms))
        return seconds

    def _bytes(self, sizes: Sizes) -> float:
        """Returns the memory of one solve, which holds the operators and several copies of the CDFs."""
        problem = self.work.task.problem
        in_time = self.work.in_time
        nodes = sizes.nodes**problem.dimension
        cells = sizes.cells or 1

        # The operators have so many entries for each node of each cell: first in LU factors, then for jumps and dates.
        if has_dense_factors(problem):
            entries = 6.0 * nodes
        elif problem.dimension == 2:
            entries = 90 * nodes**0.2
        else:
            entries = 60.0
        landings, terms = self.work.jump_terms(sizes.nodes)
        entries += terms * (3 + 6 * cells / nodes) + 20 * landings / nodes / cells
        if in_time.dates:
            entries += 80 * Resolution.of(problem, sizes.nodes).terms

        kept_times = in_time.kept_times if sizes.steps else 1
        copies = RESTART + 20 + 2 * kept_times  # the basis of GMRES, temporary arrays, and the solutions that are kept
        return nodes * cells * (12 * entries + 8 * MODES * copies)  # a sparse entry has an index beside its value
