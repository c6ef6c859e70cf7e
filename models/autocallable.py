"""A three-year note that is called, with 8 a year, on the first anniversary on which the stock is above its start.

If it never is, it pays back 100, or the stock if that has fallen below 70. The mean return is its price.
"""

import jax.numpy as jnp

import sdeprob as sp

model = sp.Model(
    x0=100.0,
    drift=lambda x: 0.03 * x,
    diffusion=lambda x, sigma: sigma * x,
    discount_rate=0.03,
    boundaries=[sp.Absorb(above=100.0, at=[1, 2, 3], reward=lambda t: 100 + 8 * t, name="called")],
    horizon=3.0,
    terminal_reward=lambda x: jnp.where(x < 70, x, 100.0),
    params={"sigma": 0.25},
)
