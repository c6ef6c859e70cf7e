"""A call on the geometric average of twelve monthly fixings. The mean return is its price."""

import jax.numpy as jnp

import sdeprob as sp

model = sp.Model(
    x0={"s": 100.0, "log_average": 0.0},
    drift=lambda s: {"s": 0.05 * s},
    diffusion=lambda s, sigma: {"s": sigma * s},
    discount_rate=0.05,
    events=[sp.At(every=1 / 12, update=lambda s, log_average: {"log_average": log_average + jnp.log(s) / 12})],
    horizon=1.0,
    terminal_reward=lambda log_average, strike: jnp.maximum(jnp.exp(log_average) - strike, 0),
    params={"sigma": 0.25, "strike": 100.0},
)
