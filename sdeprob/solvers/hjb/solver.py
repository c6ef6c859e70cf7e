"""The HJB solver's public face."""

import dataclasses
import math

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.capabilities import MARKOV
from sdeprob.accuracy.estimator import BuiltIn, Estimator
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import size
from sdeprob.accuracy.solution import Task
from sdeprob.laws.statistics import Mean
from sdeprob.pde.dates import Resolution
from sdeprob.pde.marching import SLICES, Grid
from sdeprob.pde.planning import GridPlan
from sdeprob.solvers.grid_estimator import GridEstimator
from sdeprob.solvers.grid_solution import GridSolution
from sdeprob.solvers.hjb.cells import MODES
from sdeprob.solvers.hjb.equation import Axis, certain, choose_axis, solve_cdfs
from sdeprob.solvers.hjb.mean import MeanEstimator
from sdeprob.solvers.hjb.passage import PassageEstimator
from sdeprob.solvers.hjb.sweeps import RESTART


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class HJB(BuiltIn):
    """Solves the distributional HJB equation for the CDF: `∂F/∂t + L F - (r - βz) ∂F/∂z = 0` (Wiltzer, 2021).

    Choose it in one or two state dimensions, for many starts or more than two digits. It has no
    sampling noise, and each further digit costs about tenfold in one dimension. Where the return depends
    only on when and through which of two barriers a path leaves, it marches the forward equation, and needs no `cells`.
    With `target=sp.Mean()`, `nodes` and `steps` serve the mean's own equation, and the law stays coarse.

    Args:
        nodes: The number of nodes along each axis of the state.
        cells: The number of cells along the return's axis, each with a quadratic of its own.
        steps: The number of time steps, where the law depends on time. Dates and switches add more.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.HJB()).mean():.1f}")
        0.5
    """

    nodes: int | None = size(48, order=2.2, least=8)
    cells: int | None = size(24, order=2.5, least=4)
    steps: int | None = size(22, order=2)

    takes = (*MARKOV, "dates", "track")

    def _estimator(self, task: Task) -> Estimator | None:
        if task.is_chain:
            return None
        if task.target == Mean() and not task.is_traced:
            return MeanEstimator(self, task)
        return PassageEstimator.of(self, task) or self._backward(task)

    def _backward(self, task: Task) -> GridEstimator:
        return _Estimator(self, task)


class _Estimator(GridEstimator[HJB, Axis | None]):
    def first_sizes(self) -> dict[str, int | None]:
        task = self.task
        problem = self.task.problem
        digits = min(math.sqrt(0.01 / self.task.tol), 4)
        nodes, cells = (48, 24) if problem.dimension == 1 else (32, 18)
        steps = 2 * SLICES if task.times is not None else 2 * round(11 * max(digits, 1))
        return {
            "nodes": 2 * round(nodes * max(digits if problem.dimension == 1 else digits**0.5, 0.7) / 2),
            "cells": 2 * round(cells * max(digits, 0.7) ** 0.5 / 2) if problem.is_random else None,
            "steps": steps if problem.is_timed else None,
        }

    def cost(self, solver: HJB) -> Cost:
        problem = self.task.problem
        (each, dates, kept) = self.in_time
        side = solver.nodes or 0
        cells = solver.cells or 1
        steps = solver.steps or 0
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
        landings, terms = self.jump_terms(side)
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

    def prepare(self, solver: HJB, plan: GridPlan) -> Axis | None:
        problem = self.task.problem
        nodes = solver.nodes or 0
        if not problem.is_random:
            return None
        grid, _ = plan.grid(
            min(nodes, max(nodes // 3, 32 // problem.dimension)), solver.steps and max(solver.steps // 4, 8)
        )
        return choose_axis(plan.pilot, grid, max((solver.cells or 0) // 2, 12), plan.starts, plan.times)

    def solve_on(self, solver: HJB, grid: Grid, shared: Axis | None, report: OnProgress) -> GridSolution:
        return GridSolution(certain(grid) if shared is None else solve_cdfs(grid, shared, solver.cells or 0, report))
