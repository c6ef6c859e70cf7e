"""A noisy cart-pole that a neural network balances. The return is the discounted cost, with its sign reversed.

The state is the cart's position and speed, and the pole's angle and spin. The policy is a 4-32-32-1 network, whose last
layer is fitted to the linear-quadratic regulator. The physical constants are from Barto, Sutton and Anderson (1983).
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import solve_continuous_are

import sdeprob as sp

GRAVITY = 9.8
MASS = 1.1
POLE_MASS = 0.1
HALF_LENGTH = 0.5
STRONGEST_FORCE = 10.0
STATE_COSTS = np.array([1.0, 0.1, 5.0, 0.1])
FORCE_COST = 0.02
DISCOUNT_RATE = 0.5
NOISE = np.array([[0.0, 0.0], [0.15, 0.0], [0.0, 0.0], [0.0, 0.3]])
START = np.array([0.0, 0.0, 0.05, 0.0])


def drift(x, action):
    sine, cosine = jnp.sin(x[2]), jnp.cos(x[2])
    push = (action + POLE_MASS * HALF_LENGTH * x[3] ** 2 * sine) / MASS
    turn = (GRAVITY * sine - cosine * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cosine**2 / MASS))
    return jnp.array([x[1], push - POLE_MASS * HALF_LENGTH * turn * cosine / MASS, x[3], turn])


def reward(x, action):
    return -(STATE_COSTS * x**2).sum() - FORCE_COST * action**2


def regulator_gain():
    """Returns the best linear feedback for the plant, linearised about the upright pole."""
    by_state, by_force = map(np.asarray, jax.jacfwd(drift, (0, 1))(np.zeros(4), 0.0))
    discounted = by_state - DISCOUNT_RATE / 2 * np.eye(4)
    return by_force @ solve_continuous_are(discounted, by_force[:, None], np.diag(STATE_COSTS), FORCE_COST) / FORCE_COST


def fitted_network():
    network = eqx.nn.MLP(4, "scalar", 32, 2, jnp.tanh, key=jax.random.key(0))
    states = np.random.default_rng(0).normal(size=(4096, 4)) * [0.3, 0.4, 0.08, 0.4]
    hidden = jax.vmap(lambda x: jnp.tanh(network.layers[1](jnp.tanh(network.layers[0](x)))))(states)
    weights = np.linalg.lstsq(np.c_[hidden, np.ones(len(states))], -states @ regulator_gain(), rcond=1e-3)[0]
    fitted = (jnp.float32(weights[None, :-1]), jnp.float32(weights[-1:]))
    return eqx.tree_at(lambda network: (network.layers[2].weight, network.layers[2].bias), network, fitted)


network = fitted_network()
model = sp.Model(
    x0=START,
    drift=drift,
    diffusion=NOISE,
    reward=reward,
    discount_rate=DISCOUNT_RATE,
    actions=sp.Interval(-STRONGEST_FORCE, STRONGEST_FORCE),
    policy=network,
)
