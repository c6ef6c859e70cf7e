"""Interest accumulated over five years at a Cox-Ingersoll-Ross short rate."""

import jax.numpy as jnp

import sdeprob as sp

model = sp.Model(
    x0=0.03,
    drift=lambda x, kappa, level: kappa * (level - x),
    diffusion=lambda x, sigma: sigma * jnp.sqrt(x),
    nonnegative=True,
    reward=lambda x: x,
    horizon=5.0,
    params={"kappa": 0.5, "level": 0.04, "sigma": 0.15},
)
