"""What all solvers on a grid share: the survey, the runs at several sizes, and reading them at any start."""

from sdeprob.solvers.gridded.reading import Findings, Found, LawsAt
from sdeprob.solvers.gridded.solver import GridSolver

__all__ = ["Findings", "Found", "GridSolver", "LawsAt"]
