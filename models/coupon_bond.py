"""A five-year bond with half-yearly coupons, under a Hull-White short rate. The mean return is its price."""

import jax.numpy as jnp

import sdeprob as sp

model = sp.Model(
    x0=0.03,
    drift=lambda x, t, kappa: kappa * (jnp.interp(t, jnp.array([0.0, 2.0, 5.0]), jnp.array([0.03, 0.04, 0.045])) - x),
    diffusion=lambda sigma: sigma,
    discount_rate=lambda x: x,
    events=[sp.At(every=0.5, reward=2.5)],
    horizon=5.0,
    terminal_reward=100.0,
    params={"kappa": 0.3, "sigma": 0.01},
)
