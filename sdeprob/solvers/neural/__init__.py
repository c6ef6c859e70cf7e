"""`NeuralQuantiles`: a quantile network over the time and the state, for dimensions that no grid reaches.

- `solver.py` has the solver, and the estimator that sizes its training and measures its error against Monte Carlo.
- `network.py` has the network, whose quantiles increase by construction.
- `training.py` fits it to Bellman targets along simulated transitions.
"""

from sdeprob.solvers.neural.solver import NeuralQuantiles

__all__ = ["NeuralQuantiles"]
