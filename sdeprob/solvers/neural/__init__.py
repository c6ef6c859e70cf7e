"""A quantile network over the state, for dimensions that no grid reaches."""

from sdeprob.solvers.neural.solver import NeuralQuantiles

__all__ = ["NeuralQuantiles"]
