"""Merton's (1969) investor chooses the share of wealth to hold in a stock, and the rate at which to consume it."""

import jax.numpy as jnp

import sdeprob as sp

model = sp.Model(
    x0=1.0,
    drift=lambda x, action, interest, premium: x * (interest + premium * action[0] - action[1]),
    diffusion=lambda x, action, sigma: x * sigma * action[0],
    reward=lambda x, action: 2 * jnp.sqrt(action[1] * x),
    discount_rate=0.2,
    nonnegative=True,
    actions=sp.Interval([0.0, 0.0], [2.0, 1.0]),
    policy=jnp.array([0.5, 0.1]),  # a first guess, which optimize_policy replaces
    params={"interest": 0.03, "premium": 0.04, "sigma": 0.3},
)
