"""Importance sampling within the engine: a drift for a path's Brownian motions, and other intensities for its jumps.

A jump's size, or else its reward, is drawn through its quantile function, from bins that reach far into both tails.
Each bin has an intensity of its own, so rare and large jumps can both be made common.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, divide
from sdeprob.problem.parts import Jump
from sdeprob.problem.tracing import Point
from sdeprob.simulation import threefry
from sdeprob.simulation.state import choose

_TAIL = np.array([0, 1e-11, 1e-9, 1e-8, 1e-7, 6e-7, 3e-6, 1.6e-5, 8e-5, 4e-4, 2e-3, 0.01, 0.03, 0.1, 0.25, 0.5])
_EDGES = np.r_[_TAIL, 1 - _TAIL[-2::-1]]
_COUNT = 2**31  # of the levels that `Payment.weighed` numbers


class JumpTilt(NamedTuple):
    """Bins up to each one have the intensity `rate * scaled + added`."""

    scaled: Array
    added: Array


class Tilt(NamedTuple):
    brownian: Array
    jumps: tuple[JumpTilt, ...]


def is_steered(jump: Jump) -> bool:
    """Whether a tilt reaches all that is random in it."""
    random = [one for one in (jump.size, jump.reward) if one.is_random]
    return len(random) <= 1 and all(one.has_quantiles for one in random)


def bin_edges(jump: Jump) -> np.ndarray:
    return _EDGES if jump.size.has_quantiles or jump.reward.has_quantiles else np.array([0.0, 1.0])


def outcome_at(jump: Jump, point: Point, level: Array, size_key: Array, reward_key: Array) -> tuple[Array, Array]:
    """As `Jump.outcome`, with the part that is binned at this level of its quantiles."""
    level = jnp.clip(level, 1e-15, 1 - 1e-15)  # a reflected distribution subtracts it from 1
    even = 1 / (1 + jnp.exp(jnp.log(1 / level - 1) / 3))  # which undoes `graded`
    key_data = jnp.stack([_COUNT, jnp.minimum(even * _COUNT, _COUNT - 1)]).astype(np.uint32)
    size = jump.size.draw(point, size_key)
    if jump.size.has_quantiles:
        size = jump.size.weighed(point, key_data).reshape(size.shape)  # type: ignore[misc]
    elif jump.reward.has_quantiles:
        return jump.displacement(size, point.x.size), jump.reward.weighed(point, key_data, size)[0]  # type: ignore[misc]
    return jump.displacement(size, point.x.size), jump.reward.draw(point, reward_key, size)


def tilted_outcome(
    jump: Jump, tilt: JumpTilt, point: Point, size_key: Array, reward_key: Array
) -> tuple[Array, Array, Array]:
    """The displacement, the reward, and the log of the likelihood ratio."""
    rate = jump.rate(point)
    edges = bin_edges(jump)
    pick, within = map(threefry.uniform, threefry.hashed(tuple(size_key), np.uint32(1), np.uint32(2**32 - 1)))
    totals = [rate * tilt.scaled[at] + tilt.added[at] for at in range(len(edges) - 1)]
    low = 0.0
    width = edges[1]
    intensity = totals[0]
    for at in range(1, len(totals)):  # XLA vectorises choices, but not a search and a look-up
        own = edges[at], edges[at + 1] - edges[at], totals[at] - totals[at - 1]
        low, width, intensity = choose(totals[at - 1] < pick * totals[-1], own, (low, width, intensity))
    outcome = outcome_at(jump, point, low + within * width, size_key, reward_key)
    return *outcome, jnp.log(divide(rate * width, intensity))
