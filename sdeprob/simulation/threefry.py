"""Counter-based random numbers, which need no state and so can be computed in any lane of a vector.

A number depends only on the key, its channel, its path and its step, so results do not depend on how paths are shared
among threads, devices or back ends.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdeprob._runtime.arrays import Array, polynomial

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(7)]
_CENTRAL = [1.50140941, 0.246640727, -4.17768164e-3, -1.25372503e-3, 2.1858087e-4]
_CENTRAL += [-4.39150654e-6, -3.5233877e-6, 3.43273939e-7, 2.81022636e-8]
_TAIL = [2.83297682, 1.00167406, 9.43887047e-3, -7.6224613e-3, 5.73950773e-3]
_TAIL += [-3.67342844e-3, 1.34934322e-3, 1.00950558e-4, -2.00214257e-4]


def rounds(key: tuple[Array, Array], first: Array, second: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon and others, 2011), on anything that has the operators of a `uint32`."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    first = first + key[0]
    second = second + key[1]
    for group in range(5):
        for rotation in _ROTATIONS[group % 2]:
            first = first + second
            second = ((second << np.uint32(rotation)) | (second >> np.uint32(32 - rotation))) ^ first
        first = first + schedule[(group + 1) % 3]
        second = second + schedule[(group + 2) % 3] + np.uint32(group + 1)
    return first, second


hashed = jax.jit(rounds)  # so that its hundred operations are traced once, and not at each use


def scrambled(key: Array) -> tuple[Array, Array]:
    """A key whose channels are unrelated to those of nearby seeds."""
    return hashed((key[0], key[1]), jnp.uint32(0), jnp.uint32(0))


def normal_pairs(key: tuple[Array, Array], channel: Array, path: Array, counter: Array) -> tuple[Array, Array]:
    """Returns two independent standard normals in float32, by Box and Muller's method."""
    radial, angular = hashed((key[0], key[1] + channel), path, counter)
    radius = jnp.sqrt(-2 * jnp.log(uniform(radial)))
    # Half the angle is within reach of a short series, with no reduction.
    half = lax.bitcast_convert_type(angular, jnp.int32).astype(jnp.float32) * (math.pi / 2**32)
    sine = half * polynomial(_SINE, half * half)
    cosine = polynomial(_COSINE, half * half)
    return radius * (1 - 2 * sine * sine), radius * 2 * sine * cosine


def uniform(bits: Array) -> Array:
    """A float32 in (0, 1]."""
    return ((bits >> np.uint32(1)).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31


def normal_quantile(level: Array) -> Array:
    """To float32 precision, by the polynomials of Giles (2010)."""
    depth = -jnp.log(4 * level * (1 - level))
    ratio = jnp.where(depth < 5, polynomial(_CENTRAL, depth - 2.5), polynomial(_TAIL, jnp.sqrt(abs(depth)) - 3))
    return math.sqrt(2) * (2 * level - 1) * ratio
