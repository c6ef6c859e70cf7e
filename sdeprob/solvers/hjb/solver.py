"""The HJB solver's public face."""

import dataclasses
import math
from typing import Any

from sdeprob.arrays import whole_number
from sdeprob.grid.dates import Resolution
from sdeprob.grid.marching import SLICES, Grid
from sdeprob.grid.planning import GridPlan
from sdeprob.solvers.base import OnProgress, Task
from sdeprob.solvers.gridded import Found, GridSolver
from sdeprob.solvers.hjb.cells import MODES
from sdeprob.solvers.hjb.equation import Axis, certain, choose_axis, solve_cdfs
from sdeprob.solvers.hjb.sweeps import RESTART
from sdeprob.solvers.ladder import Cost, Size


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class HJB(GridSolver):
    """Solves the distributional HJB equation for the CDF: `∂F/∂t + L F - (r - βz) ∂F/∂z = 0` (Wiltzer, 2021).

    Choose it in one or two state dimensions, for many starts or more than two digits. It has no
    sampling noise, and each further digit costs about tenfold in one dimension.

    Args:
        nodes: The number of nodes along each axis of the state.
        cells: The number of cells along the return's axis, each with a quadratic of its own.
        steps: The number of time steps, where the law depends on time. Dates and switches add more.
    """

    cells: int | None = None
    steps: int | None = None

    _TAKES_DATES = True
    _SIZES = (Size("nodes", "mesh", 2.2, 8), Size("cells", "return grid", 2.5, 4), Size("steps", "time step", 2, 1))

    def __post_init__(self) -> None:
        self._check(whole_number, "nodes", least=8)
        self._check(whole_number, "cells", least=4)
        self._check(whole_number, "steps")

    def _first_sizes(self, task: Task) -> dict[str, Any]:
        problem, digits = task.problem, min(math.sqrt(0.01 / task.tol), 4)
        nodes, cells = (48, 24) if problem.dimension == 1 else (32, 18)
        steps = 2 * SLICES if task.times is not None else 2 * round(11 * max(digits, 1))
        return {
            "nodes": 2 * round(nodes * max(digits if problem.dimension == 1 else digits**0.5, 0.7) / 2),
            "cells": 2 * round(cells * max(digits, 0.7) ** 0.5 / 2) if problem.is_random else None,
            "steps": steps if problem.is_timed else None,
        }

    def _cost(self, task: Task) -> Cost:
        problem = task.problem
        (each, dates, kept), nodes, cells = self._in_time(task), (self.nodes or 0) ** problem.dimension, self.cells or 1
        solves = 2 * (self.steps or 0) * each or 1
        # Nanoseconds for each node of each cell, and entries in the factors.
        factor, sweep, fill = 500.0, 150.0, 60.0
        if problem.dimension == 2:
            factor, sweep, fill = 3e3 * nodes**0.3, 300 * nodes**0.2, 90 * nodes**0.2
        factorings = solves if problem.between_dates().reads("t") else 1 + dates
        has_transport = not self.steps or bool(problem.reflectors)
        sweeps = 25 if not self.steps else 4 if problem.reflectors else 0.3
        seconds = 1e-9 * cells * (nodes + 60) * (factorings * factor * has_transport + solves * sweeps * sweep)
        seconds += factorings * (5e-3 + 1e-6 * nodes * cells) + 5e-4 * solves
        landings, terms = self._jump_terms(task)
        if any(jump.size.is_random for jump in problem.jumps):  # the factors are dense
            fill = 6.0 * nodes
            seconds += (
                1e-9 * cells * nodes**2 * (factorings * (50 + 0.5 * nodes) * has_transport + solves * sweeps * 10)
            )
        seconds += 2e-6 * landings * factorings + 6e-10 * solves * max(sweeps, 8) * terms * nodes * cells**2
        fill += terms * (3 + 6 * cells / nodes) + 20 * landings / nodes / cells
        if dates:
            outcomes = Resolution.of(problem, self.nodes or 0).terms
            seconds += dates * (5e-3 + 1e-6 * nodes * (16 + cells * outcomes))
            fill += 80 * outcomes
        kept = kept if self.steps else 1
        return Cost(seconds, 8 * nodes * cells * (1.5 * fill + MODES * (RESTART + 20 + 2 * kept)))

    def _grid(self, survey: GridPlan) -> tuple[Grid, float]:
        return survey.grid(self.nodes or 0, self.steps)

    def _prepare(self, survey: GridPlan, task: Task) -> Axis | None:
        if not task.problem.is_random:
            return None
        nodes = min(self.nodes or 0, max((self.nodes or 0) // 3, 32 // task.problem.dimension))
        grid, _ = survey.grid(nodes, self.steps and max(self.steps // 4, 8))
        return choose_axis(survey.pilot, grid, max((self.cells or 0) // 2, 12), survey.starts, survey.times)

    def _solve(self, grid: Grid, prepared: Axis | None, report: OnProgress) -> Found:
        return Found(certain(grid) if prepared is None else solve_cdfs(grid, prepared, self.cells or 0, report))
