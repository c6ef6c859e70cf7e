"""The cart-pole of `models/balancing.py` as a bare `lax.scan` loop, which is quicker for it than Diffrax."""

import math
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from models import balancing

UNTIL = 12.0
CHUNK = 1024  # paths, which fit the cache


def rates(t, x):
    force = jnp.clip(balancing.network(x), -balancing.STRONGEST_FORCE, balancing.STRONGEST_FORCE)
    return balancing.drift(x, force), jnp.exp(-balancing.DISCOUNT_RATE * t) * balancing.reward(x, force)


def bare_loop(paths, steps, seed):
    """Takes Heun's steps in float32, on two threads."""
    keys = jax.random.split(jax.random.key(seed), math.ceil(paths / CHUNK))
    with ThreadPoolExecutor(2) as pool:
        return np.concatenate(list(pool.map(lambda key: np.asarray(_chunk(key, steps)), keys)))[:paths]


@jax.jit(static_argnums=1)
def _chunk(key, steps):
    length = UNTIL / steps
    all_rates = jax.vmap(rates, (None, 0))

    def step(carry, inputs):
        x, total = carry
        t, key = inputs
        kick = math.sqrt(length) * jax.random.normal(key, (CHUNK, 2)) @ np.float32(balancing.NOISE).T
        drift, reward = all_rates(t, x)
        later_drift, later_reward = all_rates(t + length, x + length * drift + kick)
        return (x + length / 2 * (drift + later_drift) + kick, total + length / 2 * (reward + later_reward)), None

    first = jnp.tile(np.float32(balancing.START), (CHUNK, 1)), jnp.zeros(CHUNK)
    (x, total), _ = jax.lax.scan(step, first, (length * jnp.arange(steps), jax.random.split(key, steps)))
    return total + all_rates(UNTIL, x)[1] / balancing.DISCOUNT_RATE  # the last reward is extended for ever
