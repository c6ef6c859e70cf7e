"""The models of the speed benchmark, as their users would declare them."""

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Exponential, TransformedDistribution
from numpyro.distributions.transforms import AffineTransform

import sdeprob as sp


def quadratic_cost(x0, diffusion):
    return sp.Model(x0=x0, drift=lambda x: -x, diffusion=diffusion, reward=lambda x: jnp.sum(x**2), discount_rate=0.5)


def heston():
    return sp.Model(
        x0={"s": 1.0, "v": 0.04},
        drift=lambda v: {"v": 1.5 * (0.04 - v)},
        diffusion=lambda s, v: {"s": s * jnp.sqrt(v), "v": 0.5 * jnp.sqrt(v)},
        correlation=-0.7,
        nonnegative="v",
        horizon=1.0,
        terminal_reward=lambda s: jnp.log(s),
    )


def two_barriers():
    walls = [sp.Absorb(below=-1.0, reward=-1.0), sp.Absorb(above=1.0, reward=2.0)]
    return sp.Model(x0=0.0, drift=0.5, diffusion=1.0, reward=-0.1, discount_rate=0.3, boundaries=walls)


def ou_with_jumps():
    kicks = [sp.Jumps(2.0, size=Exponential(2.0))]
    return sp.Model(x0=0.0, drift=lambda x: -x, diffusion=0.5, reward=lambda x: x, discount_rate=0.8, jumps=kicks)


def ruin():
    claims = sp.Jumps(1.0, size=TransformedDistribution(Exponential(1.0), AffineTransform(0.0, -1.0)))
    wall = sp.Absorb(below=0.0, reward=1.0)
    return sp.Model(x0=2.0, drift=1.5, jumps=[claims], boundaries=[wall], discount_rate=0.1, horizon=20.0)


DECLARATIONS = {
    "quadratic": lambda: quadratic_cost(1.0, 0.5),
    "heston": heston,
    "two-barrier": two_barriers,
    "quadratic-50d": lambda: quadratic_cost(np.ones(50), 1.0),
    "ou-jumps": ou_with_jumps,
    "ruin": ruin,
}
TITLES = {
    "quadratic": "Quadratic cost",
    "heston": "Heston",
    "two-barrier": "Two barriers",
    "quadratic-50d": "Quadratic cost, d = 50",
    "ou-jumps": "OU with jumps",
    "ruin": "Ruin, with no diffusion",
}


def declared(name):
    return DECLARATIONS[name]()
