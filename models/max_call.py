"""Andersen and Broadie's Bermudan call on the best of five assets, which is worth 26.15. On two it is worth 13.90."""

import jax.numpy as jnp

import sdeprob as sp

model = sp.Model(
    x0=[100.0] * 5,
    drift=lambda x: (0.05 - 0.1) * x,
    diffusion=lambda x: 0.2 * x,
    discount_rate=0.05,
    horizon=3.0,
    boundaries=[sp.Stop(lambda x: jnp.maximum(x.max() - 100, 0), every=1 / 3, name="exercised")],
)
