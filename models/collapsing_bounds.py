"""A drift-diffusion decision whose bounds close in as time passes. The return is 1 for the right choice."""

import jax.numpy as jnp

import sdeprob as sp

model = sp.Model(
    x0=0.0,
    drift=lambda evidence: evidence,
    diffusion=1.0,
    boundaries=[
        sp.Absorb(above=lambda t, bound, collapse: bound * jnp.exp(-collapse * t), reward=1.0, name="right"),
        sp.Absorb(below=lambda t, bound, collapse: -bound * jnp.exp(-collapse * t), name="wrong"),
    ],
    params={"evidence": 0.8, "bound": 1.2, "collapse": 0.6},
)
