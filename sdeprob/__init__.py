"""The probability law of an SDE's discounted return, with an honest error estimate."""

from sdeprob import agents, sketch
from sdeprob.errors import AccuracyWarning, ModelError, SolverError
from sdeprob.exit_times import ExitTimes
from sdeprob.fields.field import ReturnField
from sdeprob.inference.fit import Fit
from sdeprob.laws.returns import Returns, distance
from sdeprob.laws.statistics import CVaR, Quantile
from sdeprob.loading import load
from sdeprob.markov_chain import MarkovChain
from sdeprob.model import Model
from sdeprob.problem.actions import Interval
from sdeprob.problem.boundaries import Absorb, Periodic, Reflect
from sdeprob.problem.dates import At
from sdeprob.problem.extremes import Max, Min
from sdeprob.problem.jumps import Jumps
from sdeprob.solvers.finite.categorical import CategoricalDP
from sdeprob.solvers.finite.sketches import SketchTD
from sdeprob.solvers.flows import JKO, SVGD, Langevin
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.neural import NeuralQuantiles
from sdeprob.solvers.problem import Problem
from sdeprob.solvers.protocol import Solver
from sdeprob.solvers.sizes import size
from sdeprob.solvers.sketch_dp import SketchDP

__all__ = [
    "HJB",
    "JKO",
    "SVGD",
    "Absorb",
    "AccuracyWarning",
    "At",
    "CVaR",
    "CategoricalDP",
    "ExitTimes",
    "Fit",
    "Interval",
    "Jumps",
    "Langevin",
    "MarkovChain",
    "Max",
    "Min",
    "Model",
    "ModelError",
    "MonteCarlo",
    "NeuralQuantiles",
    "Periodic",
    "Problem",
    "Quantile",
    "Reflect",
    "ReturnField",
    "Returns",
    "SketchDP",
    "SketchTD",
    "Solver",
    "SolverError",
    "agents",
    "distance",
    "load",
    "size",
    "sketch",
]
