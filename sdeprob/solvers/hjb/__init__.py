"""The distributional HJB equation: its cells in the return, its linear solve, and the solver."""

from sdeprob.solvers.hjb.solver import HJB

__all__ = ["HJB"]
