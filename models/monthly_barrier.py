"""A down-and-out call whose barrier is watched at the end of each month. The mean return is its price."""

import jax.numpy as jnp

import sdeprob as sp

model = sp.Model(
    x0=100.0,
    drift=lambda x: 0.05 * x,
    diffusion=lambda x, sigma: sigma * x,
    discount_rate=0.05,
    boundaries=[sp.Absorb(below=lambda barrier: barrier, every=1 / 12, name="knocked out")],
    horizon=1.0,
    terminal_reward=lambda x, strike: jnp.maximum(x - strike, 0),
    params={"sigma": 0.25, "strike": 100.0, "barrier": 90.0},
)
