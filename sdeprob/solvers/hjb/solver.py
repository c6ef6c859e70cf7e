"""The HJB solver's public face."""

import dataclasses
import math
from typing import Any

from sdeprob.arrays import whole_number
from sdeprob.grid.marching import SLICES, Grid, changes_in_time
from sdeprob.grid.survey import Survey
from sdeprob.problem.problem import Problem
from sdeprob.solvers.base import Report, Task
from sdeprob.solvers.gridded import GridSolver, Size, Solution, depends_on_time
from sdeprob.solvers.hjb.cells import MODES
from sdeprob.solvers.hjb.equation import Axis, choose_axis, solve_cdfs
from sdeprob.solvers.hjb.sweeps import RESTART


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class HJB(GridSolver):
    """Solves the distributional HJB equation for the CDF: `∂F/∂t + L F - (r - βz) ∂F/∂z = 0` (Wiltzer, 2021).

    Choose it in one or two state dimensions, for many starts or more than two digits. It has no
    sampling noise, and each further digit costs about tenfold in one dimension.

    Args:
        nodes: The number of nodes along each axis of the state.
        cells: The number of cells along the return's axis, each with a quadratic of its own.
        steps: The number of time steps, where the law depends on time.
    """

    cells: int | None = None

    _SIZES = (Size("nodes", "mesh", 2, 16), Size("cells", "return grid", 2.5, 8), Size("steps", "time step", 2, 2))

    def __post_init__(self) -> None:
        self._check(whole_number, "nodes", least=8)
        self._check(whole_number, "cells", least=4)
        self._check(whole_number, "steps")

    def _first_sizes(self, task: Task) -> dict[str, Any]:
        problem, digits = task.problem, min(math.sqrt(0.01 / task.tol), 4)
        nodes, cells = (48, 24) if problem.dimension == 1 else (28, 14)
        return {
            "nodes": 2 * round(nodes * max(digits if problem.dimension == 1 else digits**0.5, 0.7) / 2),
            "cells": 2 * round(cells * max(digits, 0.7) ** 0.5 / 2) if problem.is_random else None,
            "steps": 2 * round(11 * max(digits, 1)) if depends_on_time(problem) else None,
        }

    def _cost(self, problem: Problem) -> tuple[float, float]:
        nodes, cells, solves = (self.nodes or 0) ** problem.dimension, self.cells or 1, 2 * (self.steps or 0) or 1
        is_flat = problem.reward.is_constant and problem.discount_rate is None and not problem.reflectors
        # Nanoseconds for each node of each cell, and entries in the factors.
        factor, sweep, fill = (500, 150, 60) if problem.dimension == 1 else (2e3 * nodes**0.3, 200 * nodes**0.2, 90 * nodes**0.2)
        factorings = solves if changes_in_time(problem) else 1
        sweeps = 25 if not self.steps else 4 if problem.reflectors else 0.6
        seconds = 1e-9 * cells * (nodes + 60) * (factorings * factor * (not is_flat) + solves * sweeps * sweep)
        kept = SLICES + 1 if self.steps else 1
        return seconds + 2e-3 * factorings + 5e-4 * solves, 8 * nodes * cells * (1.5 * fill + MODES * (RESTART + 20 + 2 * kept))

    def _prepare(self, survey: Survey, task: Task) -> Axis:
        nodes = min(self.nodes or 0, max((self.nodes or 0) // 3, 32 // task.problem.dimension))
        grid, _ = survey.grid(nodes, self.steps and max(self.steps // 4, 8))
        return choose_axis(survey.pilot, grid, max((self.cells or 0) // 2, 12), survey.starts, survey.times)

    def _solve(self, grid: Grid, prepared: Axis, report: Report) -> Solution:
        return solve_cdfs(grid, prepared, self.cells or 0, report)
