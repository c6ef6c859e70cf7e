"""Monte Carlo: the solver, one run of it with its error estimate, and the choice of its sizes.

`solver.py` is what users see. `estimator.py` and `sizing.py` choose the sizes, `planning.py` turns those into a
simulation, `sampling.py` makes one run, and `errors.py` estimates its errors. `splitting/` takes rare events.

A path's *coarse path* takes double steps through the same noise. A *scramble* is one independent randomisation of the
Sobol points. The *cut* is the time `until`, for which paths with no horizon are followed. A *switch* is a time at which
a coefficient is discontinuous. *Nominal* seconds are computed from the sizes, and not read from a clock.
"""

from sdeprob.solvers.monte_carlo.solver import MonteCarlo

__all__ = ["MonteCarlo"]
