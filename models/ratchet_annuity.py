"""The guarantee of a ten-year annuity, whose floor rises to the fund on each anniversary. The mean is its cost."""

import jax.numpy as jnp

import sdeprob as sp

model = sp.Model(
    x0={"fund": 100.0, "floor": 100.0},
    drift=lambda fund, fee: {"fund": (0.03 - fee) * fund},
    diffusion=lambda fund, sigma: {"fund": sigma * fund},
    discount_rate=0.03,
    events=[sp.At(every=1.0, update=lambda fund, floor: {"floor": jnp.maximum(fund, floor)})],
    horizon=10.0,
    terminal_reward=lambda fund, floor: floor - fund,
    params={"sigma": 0.2, "fee": 0.01},
)
