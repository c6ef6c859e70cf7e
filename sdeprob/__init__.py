"""The probability law of an SDE's discounted return, with an honest error estimate."""

from sdeprob.errors import AccuracyWarning, ModelError, SolverError
from sdeprob.laws.returns import Returns, distance
from sdeprob.loading import load
from sdeprob.model import Model
from sdeprob.problem.actions import Interval
from sdeprob.problem.boundaries import Absorb, Reflect
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo

__all__ = [
    "HJB",
    "Absorb",
    "AccuracyWarning",
    "Interval",
    "Model",
    "ModelError",
    "MonteCarlo",
    "Reflect",
    "Returns",
    "SolverError",
    "distance",
    "load",
]
