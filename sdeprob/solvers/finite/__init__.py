"""Solvers for finite Markov chains."""

from sdeprob.solvers.finite.categorical import CategoricalDP
from sdeprob.solvers.finite.monte_carlo import ChainMonteCarlo
from sdeprob.solvers.finite.sketches import ChainSketchDP, SketchTD

__all__ = ["CategoricalDP", "ChainMonteCarlo", "ChainSketchDP", "SketchTD"]
