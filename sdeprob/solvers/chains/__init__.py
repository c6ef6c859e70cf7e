"""The solvers' common ground on a finite Markov chain, whose return is `G(x) = R(x) + γ G(X')`.

- `outcomes.py` lists the outcomes of each reward, and gives the return's exact mean and variance.
- `estimator.py` runs any solver that iterates a backup. It finds errors by halving sizes, and checks the mean.
- `categorical.py` has one such solver, `CategoricalDP`. The two that use sketches are in `sketch_dp/chain.py`.
- `paths.py` is `MonteCarlo` on a chain.
"""
