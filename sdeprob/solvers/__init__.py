"""The built-in solvers, and the choice among them.

Each solver is a small record of arguments that hands an `Estimator` to `sdeprob.accuracy`, which runs it to a
tolerance.

- `choice.py` is the way in. It finds a solver's estimator, or picks a solver if the user gave none.
- `monte_carlo/`, `hjb/`, `flows/`, `sketch_dp/` and `neural/` each hold one method.
- `chains/` holds what solvers share on a finite Markov chain, and `CategoricalDP`.
- `bellman/` and `iteration.py` hold what the flows and Sketch-DP share.
- `grid_estimator.py` runs any solver that works on a mesh, and `grid_solution.py` finds the errors of its laws.
- `reference.py` runs Monte Carlo at a few starts, for solvers that measure their error against it.
"""
