"""Monte Carlo: the solver, one run of it with its error estimate, and the choice of its sizes.

`solver.py` is what users see. `estimator.py` and `sizing.py` choose the sizes, `planning.py` turns those into a
simulation, `sampling.py` makes one run, and `errors.py` estimates its errors. `splitting/` takes rare events.
"""

from sdeprob.solvers.monte_carlo.solver import MonteCarlo

__all__ = ["MonteCarlo"]
