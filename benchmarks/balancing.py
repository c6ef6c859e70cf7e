"""The default call on a cart-pole under a network, beside a bare `lax.scan` loop that is sized to the same error.

python -m benchmarks.balancing
"""

import math
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import sdeprob as sp
from benchmarks.speed import least_sizes, timed, true_error
from benchmarks.timing import machine
from models import balancing
from models.balancing import model
from tests.families import LEVELS

UNTIL = 12.0
CHUNK = 1024  # paths, which fit the cache
REFERENCE = sp.MonteCarlo(paths=2**18, steps=2400, until=16, growth=5.33)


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


if __name__ == "__main__":
    print(machine())
    first = timed(model.evaluate_returns)[0]
    times, results = zip(*(timed(model.evaluate_returns, seed=seed) for seed in range(1, 4)), strict=True)
    reference = model.evaluate_returns(solver=REFERENCE, seed=99)
    truth = reference.quantile(LEVELS)
    error = np.mean([true_error(truth, returns.quantile(LEVELS)) for returns in results])
    print(f"sdeprob: {np.median(times):.1f} s warm, {first:.1f} s at first, {results[0].solver}")
    print(f"converged: {[bool(returns.converged) for returns in results]}; true error {error:.4f}")
    print(f"the reference's own error is {reference.error:.4f}", flush=True)
    sizes = least_sizes(truth, bare_loop, error, many=2**16, candidates=(768, 1024, 1536, 2048, 3072, 4096))
    seconds = np.median([timed(bare_loop, *sizes, seed)[0] for seed in range(3)])
    print(f"the bare loop: {seconds:.1f} s warm, with {sizes[0]:,} paths of {sizes[1]:,} steps")
