"""A cart-pole whose policy is a network, as a control researcher would bring it.

python -m tests.plants    # stores its laws by Monte Carlo again
"""

import json
from functools import cache

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from scipy.linalg import solve_continuous_are

import sdeprob as sp
from tests import DATA
from tests.families import LEVELS
from tests.smooth_models import RANKS

STORED = DATA / "cart_pole_quantiles.json"
GRAVITY = 9.8
MASS = 1.1
POLE_MASS = 0.1
HALF_LENGTH = 0.5
STATE_COSTS = np.array([1.0, 0.1, 5.0, 0.1])
FORCE_COST = 0.02
DISCOUNT_RATE = 0.5
NOISE = np.array([0.0, 0.15, 0.0, 0.3])
REGION = np.array([0.3, 0.3, 0.08, 0.3])
CRASH = sp.Absorb(where=lambda x: jnp.abs(x[2]) - 0.13, reward=-5.0, name="crash")


def drift(x, action):
    sine = jnp.sin(x[2])
    cosine = jnp.cos(x[2])
    push = (action + POLE_MASS * HALF_LENGTH * x[3] ** 2 * sine) / MASS
    turn = (GRAVITY * sine - cosine * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cosine**2 / MASS))
    return jnp.array([x[1], push - POLE_MASS * HALF_LENGTH * turn * cosine / MASS, x[3], turn])


@cache
def riccati():
    """The matrix of the linearised plant's cost, and its best gain."""
    inertia = HALF_LENGTH * (4 / 3 - POLE_MASS / MASS)
    turn = np.array([GRAVITY, -1 / MASS]) / inertia
    cart = np.array([0, 1 / MASS]) - POLE_MASS * HALF_LENGTH * turn / MASS
    a = np.array([[0, 1, 0, 0], [0, 0, cart[0], 0], [0, 0, 0, 1], [0, 0, turn[0], 0]])
    b = np.array([[0], [cart[1]], [0], [turn[1]]])
    cost = solve_continuous_are(a - DISCOUNT_RATE / 2 * np.eye(4), b, np.diag(STATE_COSTS), [[FORCE_COST]])
    return cost, -(b.T @ cost)[0] / FORCE_COST


class Network(eqx.Module):
    first: np.ndarray
    second: np.ndarray
    last: np.ndarray

    def __call__(self, x):
        return jnp.clip(jnp.tanh(jnp.tanh(x @ self.first) @ self.second) @ self.last, -10, 10)


@cache
def network():
    """A 4-32-32-1 network, whose last layer is fitted to the best gain."""
    rng = np.random.default_rng(0)
    first = rng.normal(size=(4, 32)) * np.array([[0.2], [0.2], [0.8], [0.2]])
    second = rng.normal(size=(32, 32)) / 32**0.5
    states = rng.normal(size=(4096, 4)) * 1.5 * REGION
    hidden = np.tanh(np.tanh(states @ first) @ second)
    return Network(first, second, np.linalg.lstsq(hidden, states @ riccati()[1], rcond=1e-3)[0])


def cart_pole(**changes):
    arguments = {
        "x0": np.zeros(4),
        "drift": drift,
        "diffusion": NOISE,
        "reward": lambda x, action: -STATE_COSTS @ x**2 - FORCE_COST * action**2,
        "discount_rate": DISCOUNT_RATE,
        "policy": network(),
    }
    return sp.Model(**arguments | changes)


def unseen_starts():
    """Ten starts at random in the region, and its two most remote corners."""
    return np.r_[np.random.default_rng(7).uniform(-1, 1, (10, 4)), [[1, 1, 1, 1], [-1, -1, 1, 1]]] * REGION


@cache
def true_quantiles(name):
    """The midpoint quantiles from each of `unseen_starts`, for the plant that is `"plain"` or has a `"crash"`."""
    return np.array([np.interp(np.arange(4000), RANKS, row) for row in json.loads(STORED.read_text())[name]])


def finely(model):
    solver = sp.MonteCarlo(paths=2**15, steps=640, until=10.0, growth=2.0)
    return model.evaluate_returns(unseen_starts(), solver=solver, tol=0.1).quantile(LEVELS)[:, RANKS].round(6).tolist()


if __name__ == "__main__":
    STORED.write_text(json.dumps({"plain": finely(cart_pole()), "crash": finely(cart_pole(boundaries=[CRASH]))}))
