"""Fitting a model's parameters to data, and taking posteriors from other tools.

A fit goes through these stages:

1. `observations` and `trials` read the user's data, with the help of `files`, `tables`, `columns`, `times` and
   `inputs`. `impossible` refuses data that the model cannot produce.
2. `fitting` chooses a likelihood for observed series, among `complete`, `kalman`, `grid_filter` and `deterministic`.
   These get the law of a transition from `series`, which builds on `gaps`, `moments`, `families` and `jumps`. `exits`
   has the likelihood of exit times.
3. `unknowns` makes the parameters one unconstrained vector, with the help of `centring`, and `modes` finds the
   posterior's modes, each by `peak`.
4. `sampling` runs chains from there, by NUTS or by `metropolis`, and `posterior` checks them. `shapes` then compares
   the likelihood's transitions with simulated ones.
5. `fit` presents the result, through `current`, `export` and `plots`.

`draws` reads a posterior that came from anywhere else, and `sites/` makes the process a site of a NumPyro program.

The modules share some words. A *row* is one observation, and a *gap* is the time between two neighbouring rows of a
series. A *panel* is several independent series. A value is *hidden* if it is missing or was measured with noise, and a
component is *latent* if it is never observed. A *term* is one row's contribution to the log likelihood. An *input* is a
column that sets a parameter or the action.
"""
