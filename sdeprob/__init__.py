"""The probability law of an SDE's discounted return, with an honest error estimate."""

import importlib
from typing import TYPE_CHECKING, Any

from sdeprob import threads  # noqa: F401  (it notes the process, before any fork)

if TYPE_CHECKING:
    from sdeprob import agents, sketch
    from sdeprob.errors import AccuracyWarning, ModelError, SolverError
    from sdeprob.exit_times import ExitTimes
    from sdeprob.fields.field import ReturnField
    from sdeprob.inference.fit import Fit
    from sdeprob.laws.comparison import compare
    from sdeprob.laws.returns import Returns, distance
    from sdeprob.laws.statistics import CVaR, Mean, Probability, Quantile
    from sdeprob.loading import load
    from sdeprob.markov_chain import MarkovChain
    from sdeprob.model import Model
    from sdeprob.problem.actions import Interval
    from sdeprob.problem.boundaries import Absorb, Periodic, Reflect, Stop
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
    "Mean",
    "Min",
    "Model",
    "ModelError",
    "MonteCarlo",
    "NeuralQuantiles",
    "Periodic",
    "Probability",
    "Problem",
    "Quantile",
    "Reflect",
    "ReturnField",
    "Returns",
    "SketchDP",
    "SketchTD",
    "Solver",
    "SolverError",
    "Stop",
    "agents",
    "compare",
    "distance",
    "load",
    "size",
    "sketch",
]

# A module is imported when one of its names is first used.
_MODULES = {
    "errors": ("AccuracyWarning", "ModelError", "SolverError"),
    "exit_times": ("ExitTimes",),
    "fields.field": ("ReturnField",),
    "inference.fit": ("Fit",),
    "laws.comparison": ("compare",),
    "laws.returns": ("Returns", "distance"),
    "laws.statistics": ("CVaR", "Mean", "Probability", "Quantile"),
    "loading": ("load",),
    "markov_chain": ("MarkovChain",),
    "model": ("Model",),
    "problem.actions": ("Interval",),
    "problem.boundaries": ("Absorb", "Periodic", "Reflect", "Stop"),
    "problem.dates": ("At",),
    "problem.extremes": ("Max", "Min"),
    "problem.jumps": ("Jumps",),
    "solvers.finite.categorical": ("CategoricalDP",),
    "solvers.finite.sketches": ("SketchTD",),
    "solvers.flows": ("JKO", "SVGD", "Langevin"),
    "solvers.hjb": ("HJB",),
    "solvers.monte_carlo": ("MonteCarlo",),
    "solvers.neural": ("NeuralQuantiles",),
    "solvers.problem": ("Problem",),
    "solvers.protocol": ("Solver",),
    "solvers.sizes": ("size",),
    "solvers.sketch_dp": ("SketchDP",),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'sdeprob' has no attribute {name!r}")
    home = next((module for module, names in _MODULES.items() if name in names), None)
    module = importlib.import_module(f"sdeprob.{home or name}")
    return globals().setdefault(name, getattr(module, name) if home else module)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
