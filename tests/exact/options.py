"""Options with closed forms. Each price takes the model's start and parameters by name."""

import jax.numpy as jnp
import numpy as np
from scipy import integrate
from scipy.stats import norm

import sdeprob as sp

STOCK = {"drift": lambda x, r: r * x, "diffusion": lambda x, vol: vol * x, "discount_rate": lambda r: r}
CALL = sp.Model(
    x0=100.0, **STOCK, horizon=1.0, terminal_reward=lambda x: jnp.maximum(x - 100, 0), params={"r": 0.05, "vol": 0.2}
)
DIGITAL = CALL.replace(terminal_reward=lambda x: jnp.where(x > 100, 1.0, 0.0))
KNOCK_OUT = CALL.replace(boundaries=[sp.Absorb(below=90.0)])
HESTON = sp.Model(
    x0={"s": 100.0, "v": 0.04},
    drift=lambda s, v, kappa: {"s": 0.05 * s, "v": kappa * (0.04 - v)},
    diffusion=lambda s, v, xi: {"s": s * jnp.sqrt(v), "v": xi * jnp.sqrt(v)},
    correlation=-0.7,
    nonnegative="v",
    discount_rate=0.05,
    horizon=1.0,
    terminal_reward=lambda s: jnp.maximum(s - 100, 0),
    params={"kappa": 2.0, "xi": 0.3},
)


def digital(x0=100.0, r=0.05, vol=0.2, left=1.0):
    return np.exp(-r * left) * norm.cdf((np.log(x0 / 100) + (r - vol**2 / 2) * left) / (vol * left**0.5))


def call(x0=100.0, r=0.05, vol=0.2, left=1.0):
    above = norm.cdf((np.log(x0 / 100) + (r + vol**2 / 2) * left) / (vol * left**0.5))
    return x0 * above - 100 * digital(x0, r, vol, left)


def knock_out(x0=100.0, r=0.05, vol=0.2):
    return call(x0, r, vol) - (90 / x0) ** (2 * r / vol**2 - 1) * call(90**2 / x0, r, vol)


def heston(s=100.0, v=0.04, kappa=2.0, xi=0.3):
    """By Lewis' formula."""

    def integrand(u):
        z = u - 0.5j
        b = kappa + 0.7j * xi * z
        d = np.sqrt(b**2 + xi**2 * (z**2 + 1j * z))
        g, fade = (b - d) / (b + d), np.exp(-d)
        level = kappa * 0.04 * (b - d - 2 * np.log((1 - g * fade) / (1 - g)))
        exponent = (level + v * (b - d) * (1 - fade) / (1 - g * fade)) / xi**2
        return np.exp(1j * u * (np.log(s / 100) + 0.05) + exponent).real / (u**2 + 0.25)

    return s - np.sqrt(100 * s) * np.exp(-0.025) / np.pi * integrate.quad(integrand, 0, 400, limit=400, epsabs=1e-12)[0]


def derivatives(price, name, value):
    """The first and the second."""
    low, middle, high = (price(**{name: value * (1 + share)}) for share in (-1e-3, 0, 1e-3))
    return (high - low) / (2e-3 * value), (high - 2 * middle + low) / (1e-3 * value) ** 2


def put_on_a_tree(dates, steps=2000):
    """Longstaff and Schwartz's, on a binomial tree. With no dates it may be used at every step."""
    up, fade = np.exp(0.2 / steps**0.5), np.exp(-0.06 / steps)
    chance, values = (1 / fade - 1 / up) / (up - 1 / up), np.zeros(steps + 1)
    for step in range(steps, 0, -1):
        if not dates or step * dates % steps == 0:
            values = np.maximum(values, 40 - 36 * up ** np.arange(-step, step + 1, 2))
        values = fade * (chance * values[1:] + (1 - chance) * values[:-1])
    return values[0]
