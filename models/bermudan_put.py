"""Longstaff and Schwartz's put with 50 exercise dates, which is worth 4.478. Without `every` it is worth 4.487."""

import jax.numpy as jnp

import sdeprob as sp

model = sp.Model(
    x0=36.0,
    drift=lambda x, rate: rate * x,
    diffusion=lambda x, vol: vol * x,
    discount_rate=lambda rate: rate,
    horizon=1.0,
    boundaries=[sp.Stop(lambda x: jnp.maximum(40 - x, 0), every=1 / 50, name="exercised")],
    params={"rate": 0.06, "vol": 0.2},
)
