"""Munos' problem, with the random exit rewards of Wiltzer (2021): walk to the better exit."""

import math

import jax.numpy as jnp
from numpyro.distributions import Normal

import sdeprob as sp

model = sp.Model(
    x0=0.5,
    drift=lambda action: action,
    discount_factor=0.3,
    boundaries=[
        sp.Absorb(below=0.0, reward=Normal(1.0, 1.0), name="left"),
        sp.Absorb(above=1.0, reward=Normal(2.0, math.sqrt(2)), name="right"),
    ],
    actions=[-1.0, 1.0],
    policy=lambda x, switch: jnp.where(x < switch, -1.0, 1.0),
    params={"switch": 0.5 + math.log(2) / (2 * math.log(0.3))},  # where both exits are worth the same
)
