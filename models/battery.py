"""A battery buys and sells at a mean-reverting price. It charges more slowly when full, and what is left is sold."""

import jax.numpy as jnp

import sdeprob as sp


def flow(charge, action):
    return 3 * (jnp.maximum(action, 0) * (1 - charge) + jnp.minimum(action, 0) * charge)


model = sp.Model(
    x0={"price": 1.0, "charge": 0.5},
    drift=lambda price, charge, action: {"price": 1.0 - price, "charge": flow(charge, action)},
    diffusion={"price": 0.5},
    reward=lambda price, charge, action: -price * flow(charge, action) - 0.02 * jnp.abs(flow(charge, action)),
    horizon=2.0,
    terminal_reward=lambda price, charge: price * charge,
    actions=[-1.0, 0.0, 1.0],
    policy=0.0,  # idle, until optimize_policy replaces it
)
