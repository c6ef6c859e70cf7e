"""The noisy, continuous-time cart-pole of Wiltzer (2021). It earns 1 for each second that the pole stays up.

The physical constants are those of Barto, Sutton and Anderson (1983). To train on it, use
`model.to_gymnasium(dt, over=(-0.05, 0.05))`.
"""

import jax.numpy as jnp
from numpyro.distributions import Exponential, TransformedDistribution
from numpyro.distributions.transforms import AffineTransform

import sdeprob as sp

GRAVITY, MASS, POLE_MASS, HALF_LENGTH = 9.8, 1.1, 0.1, 0.5

dt = TransformedDistribution(Exponential(100.0), AffineTransform(0.001, 1.0))
MEAN_STEP = 0.011


def accelerations(x, force):
    """Of the cart and of the pole. `x` is the position, the speed, the angle and the spin."""
    sine, cosine = jnp.sin(x[2]), jnp.cos(x[2])
    push = (force + POLE_MASS * HALF_LENGTH * x[3] ** 2 * sine) / MASS
    turn = (GRAVITY * sine - cosine * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cosine**2 / MASS))
    return push - POLE_MASS * HALF_LENGTH * turn * cosine / MASS, turn


def drift(x, action):
    cart, pole = accelerations(x, action)
    return jnp.array([x[1], cart, x[3], pole])


def diffusion(x, noise):
    """White noise on the force, whose mean over a typical step is N(0, noise²)."""
    return (drift(x, 1.0) - drift(x, 0.0))[:, None] * noise * MEAN_STEP**0.5


model = sp.Model(
    x0=[0.0, 0.0, 0.02, 0.0],
    drift=drift,
    diffusion=diffusion,
    reward=1.0,
    discount_rate=1.0,
    boundaries=[
        sp.Absorb(where=lambda x: jnp.abs(x[0]) - 2.4, name="off the track"),
        sp.Absorb(where=lambda x: jnp.abs(x[2]) - jnp.radians(12), name="fallen"),
    ],
    actions=[-20.0, -10.0, 0.0, 10.0, 20.0],
    policy=0.0,
    params={"noise": 1.0},
)
