"""The average of a stock price over a year, under Heston's stochastic volatility."""

import jax.numpy as jnp

import sdeprob as sp

model = sp.Model(
    x0={"s": 100.0, "v": 0.04},
    drift=lambda s, v, kappa: {"s": 0.02 * s, "v": kappa * (0.04 - v)},
    diffusion=lambda s, v: {"s": s * jnp.sqrt(v), "v": 0.5 * jnp.sqrt(v)},
    correlation=-0.7,
    nonnegative="v",
    reward=lambda s: s,
    horizon=1.0,
    params={"kappa": 1.5},
)
