"""Control problems that the benchmarks and the tests share."""

import jax.numpy as jnp
import numpy as np
from scipy import stats

import sdeprob as sp
from models import balancing
from models.regulator import model as regulator

CRASH = sp.Absorb(below=-0.13, above=0.13, on=2, reward=-5.0, name="crash")


def cart_pole(crashes=False):
    """The cart-pole under its network."""
    return balancing.model.replace(x0=[0.3, 0.0, 0.05, 0.0], boundaries=[CRASH] * crashes)


def quadrotor():
    """A planar quadrotor that should hover just above a floor, in gusts. The actions are its two thrusts."""

    def drift(x, action):
        lift = action.sum()
        return jnp.array([*x[3:], -lift * jnp.sin(x[2]), lift * jnp.cos(x[2]) - 9.8, 10 * (action[0] - action[1])])

    def reward(x, action):
        return -(
            x[0] ** 2 + (x[1] - 0.2) ** 2 + x[2] ** 2 + 0.1 * (x[3:] ** 2).sum() + 0.05 * ((action - 4.9) ** 2).sum()
        )

    return sp.Model(
        x0=[0.5, 0.5, 0.0, 0.0, 0.0, 0.0],
        drift=drift,
        diffusion=np.array([0.0, 0.0, 0.0, 0.3, 0.5, 0.5]),
        reward=reward,
        discount_rate=0.5,
        boundaries=[sp.Absorb(below=0.0, on=1, reward=-10.0, name="floor")],
        actions=sp.Interval(np.zeros(2), 10.0),
    )


def regulators(d):
    return regulator.replace(x0=np.ones(d), actions=sp.Interval(np.full(d, -50), 50), policy=None)


def swing_option(days=31, most=6.0, least_total=140.0, most_total=200.0):
    """The contract of Lemaire, Pagès and Yeo (2023), with time in years. `bought` is the volume so far."""
    day = 1 / 365

    def spot(t, factor):
        return 20 * jnp.exp(factor - 0.7**2 * (1 - jnp.exp(-8 * t)) / 16)

    def least(t, bought):
        return jnp.clip(least_total - bought - most * (days - t / day), 0, most)

    return sp.Model(
        x0={"factor": 0.0, "bought": 0.0},
        drift=lambda factor: {"factor": -4 * factor, "bought": 0.0},
        diffusion={"factor": 0.7},
        horizon=days * day,
        events=[
            sp.At(
                day * np.arange(1, days + 1),
                reward=lambda t, factor, action: action * (spot(t, factor) - 20),
                update=lambda bought, action: {"bought": bought + action},
            )
        ],
        actions=sp.Interval(least, lambda bought: jnp.clip(most_total - bought, 0, most)),
    )


def logged_pushes(rows, seed, dt=0.05):
    """A log of `dx = a dt + dW / 2`, which pays `x`, from random states under the noisy policy `-x / 4`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 0.7, rows)
    action = -x / 4 + rng.normal(0, 1, rows)
    after = x + action * dt + rng.normal(0, dt**0.5 / 2, rows)
    reward = dt * (x + np.exp(-dt) * after) / 2
    constants = {"dt": np.full(rows, dt), "discount": np.full(rows, np.exp(-dt))}
    return {"observation": x, "action": action, "reward": reward, "next_observation": after, **constants}


def pushed_law(x, dt=0.05):
    """The law of that log's return under the policy `-x`, which is normal since all is linear."""
    discount = np.exp(-dt)
    slope = dt * (1 + discount * (1 - dt)) / 2 / (1 - discount * (1 - dt))
    shock = discount * (dt / 2 + slope) * dt**0.5 / 2
    return stats.norm(slope * x, shock / (1 - discount**2) ** 0.5)
