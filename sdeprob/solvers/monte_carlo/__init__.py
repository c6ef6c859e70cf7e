"""Monte Carlo: the solver, one run of it with its error estimate, and the choice of its sizes."""

from sdeprob.solvers.monte_carlo.solver import MonteCarlo

__all__ = ["MonteCarlo"]
