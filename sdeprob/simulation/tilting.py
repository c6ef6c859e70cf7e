"""Importance sampling within the engine: a drift for a path's Brownian motions, and other intensities for its jumps.

A jump's size, or else its reward, is drawn through its quantile function, from bins that reach far into both tails.
Each bin has an intensity of its own, so rare and large jumps can both be made common.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, divide
from sdeprob.problem.parts import Jump, Payment
from sdeprob.problem.tracing import Point
from sdeprob.simulation import threefry

# The edges of the bins are quantile levels, and those above the median mirror those below it.
_LOW_EDGES = np.array([0, 1e-11, 1e-9, 1e-8, 1e-7, 6e-7, 3e-6, 1.6e-5, 8e-5, 4e-4, 2e-3, 0.01, 0.03, 0.1, 0.25, 0.5])
_EDGES = np.r_[_LOW_EDGES, 1 - _LOW_EDGES[-2::-1]]
_LEAST_LEVEL = 1e-15  # which a reflected distribution can still subtract from 1
_LEVEL_COUNT = 2**31  # of the levels that `Payment.weighed` is asked to choose from
_BIN_COUNTER = (np.uint32(1), np.uint32(2**32 - 1))  # at which the key of a jump's size gives its bin and its level


class JumpTilt(NamedTuple):
    """The intensities of one kind of jump, summed over the bins: those up to `k` have `rate * scaled[k] + added[k]`."""

    scaled: Float[Array, " bin"]
    added: Float[Array, " bin"]


class Tilt(NamedTuple):
    """A change of measure: the drift of each Brownian motion, and the intensities of each kind of jump."""

    brownian: Float[Array, " motion"]
    jumps: tuple[JumpTilt, ...]


def is_steered(jump: Jump) -> bool:
    """Whether a tilt reaches all that is random in a jump, which must then be one part with a quantile function.

    The search for a rare target asks this, to learn whether a path has randomness that no tilt can make more
    favourable.
    """
    random_parts = [part for part in (jump.size, jump.reward) if part.is_random]
    return len(random_parts) <= 1 and all(part.has_quantiles for part in random_parts)


def bin_edges(jump: Jump) -> Float[np.ndarray, " bin+1"]:
    """Returns the quantile levels that bound a jump's bins. With no quantile function it has only one bin."""
    if jump.size.has_quantiles or jump.reward.has_quantiles:
        return _EDGES
    return np.array([0.0, 1.0])


def outcome_at(jump: Jump, point: Point, level: ArrayLike, size_key: Array, reward_key: Array) -> tuple[Array, Array]:
    """Returns a jump's displacement and reward, as `Jump.outcome` does, with the binned one at this quantile level.

    The binned one is the size if that has a quantile function, and otherwise the reward. The other is drawn from its
    key.
    """
    numbered_level = _numbered(level)
    # If the size is binned, this draw gives only its shape.
    size: Array = jump.size.draw(point, size_key)
    if jump.size.has_quantiles:
        size = _quantile(jump.size, point, numbered_level).reshape(size.shape)
    displacement = jump.displacement(size, point.x.size)
    if jump.reward.has_quantiles and not jump.size.has_quantiles:
        return displacement, _quantile(jump.reward, point, numbered_level, size)[0]
    return displacement, jump.reward.draw(point, reward_key, size)


def _numbered(level: ArrayLike) -> jax.Array:
    """Returns a level as `Payment.weighed` takes it: a count of levels, and an index among them.

    That spaces its levels by `arrays.graded`, which is `u³ / (u³ + (1 - u)³)` for an even `u`, and is inverted here.
    """
    level = jnp.clip(level, _LEAST_LEVEL, 1 - _LEAST_LEVEL)
    even = 1 / (1 + jnp.exp(jnp.log(1 / level - 1) / 3))
    index = jnp.minimum(even * _LEVEL_COUNT, _LEVEL_COUNT - 1)
    return jnp.stack([_LEVEL_COUNT, index]).astype(np.uint32)


def _quantile(part: Payment, point: Point, numbered_level: Array, *size: Array) -> Float[Array, "1"]:
    """Returns the quantile of a jump's size, or of its reward given its size."""
    assert part.weighed is not None
    return part.weighed(point, numbered_level, *size)


def tilted_outcome(
    jump: Jump, tilt: JumpTilt, point: Point, size_key: Array, reward_key: Array
) -> tuple[Array, Array, Array]:
    """Draws a jump under the tilt, and returns its displacement, its reward and the log of its likelihood ratio.

    A bin is chosen in proportion to its tilted intensity, and then a level uniformly within it. The likelihood ratio
    is the bin's true intensity, which is the rate times its width, over its tilted one.
    """
    rate = jump.rate(point)
    edges = bin_edges(jump)
    bin_bits, level_bits = threefry.hashed(tuple(size_key), *_BIN_COUNTER)
    bin_uniform = threefry.uniform(bin_bits)
    level_uniform = threefry.uniform(level_bits)
    cumulative = [rate * tilt.scaled[index] + tilt.added[index] for index in range(len(edges) - 1)]

    # Each bin in turn replaces the one before if the draw reaches it, since XLA vectorises choices but not a search.
    low: ArrayLike = 0.0
    width = edges[1]
    intensity = cumulative[0]
    for index in range(1, len(cumulative)):
        bin_intensity = cumulative[index] - cumulative[index - 1]
        is_reached = cumulative[index - 1] < bin_uniform * cumulative[-1]
        low = jnp.where(is_reached, edges[index], low)
        width = jnp.where(is_reached, edges[index + 1] - edges[index], width)
        intensity = jnp.where(is_reached, bin_intensity, intensity)

    displacement, reward = outcome_at(jump, point, low + level_uniform * width, size_key, reward_key)
    return displacement, reward, jnp.log(divide(rate * width, intensity))
