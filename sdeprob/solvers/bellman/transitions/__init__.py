"""The transitions form, which backs a law up through short simulated paths.

A transition from `x` pays `gain`, is discounted by `factor`, and ends in `X'`. So the return from `x` has the law of
`gain + factor * G(X')`. `operator.py` applies that equation, with `G(X')` interpolated by one of the bases in
`bases.py`. `estimator.py` runs it on scattered states, and `solvers.grid_estimator` on a mesh.
"""
