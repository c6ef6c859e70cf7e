"""Counter-based random numbers, which need no state and so can be computed in any lane of a vector.

A number depends only on the key, its channel, its path and its step, so results do not depend on how paths are shared
among threads, devices or back ends. A *channel* is one of the several normals that a path needs in each step.
"""

import math
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Float32, UInt32

from sdeprob._runtime.arrays import Array, ArrayLike, polynomial

Key: TypeAlias = tuple[UInt32[Array, ""], UInt32[Array, ""]]  # the two 32-bit words of a key
Word = TypeVar("Word", bound=Any)  # a `uint32`, as an array or as a `Scalar` of the native compiler

# These define Threefry-2x32: the bits by which each round rotates, and the constant of the key schedule.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)

# These are the Taylor series of `sin(x) / x` and of `cos(x)` in `x²`, with float32's precision up to `x = π / 2`.
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(7)]

# These are Giles's two polynomials for `erfinv(x) / x`, from the constant term up.
# fmt: off
_CENTRAL = [
    1.50140941, 0.246640727, -4.17768164e-3, -1.25372503e-3, 2.1858087e-4,
    -4.39150654e-6, -3.5233877e-6, 3.43273939e-7, 2.81022636e-8,
]
_TAIL = [
    2.83297682, 1.00167406, 9.43887047e-3, -7.6224613e-3, 5.73950773e-3,
    -3.67342844e-3, 1.34934322e-3, 1.00950558e-4, -2.00214257e-4,
]
# fmt: on

LEAST_LEVEL = 2.0**-25  # the lowest level for which `normal_quantile` has its precision


def rounds(key: tuple[Word, Word], first: Word, second: Word) -> tuple[Word, Word]:
    """Returns two words of random bits for a counter of two words.

    This is Threefry-2x32 with 20 rounds (Salmon and others, 2011). A word of the key is added after every four rounds.
    """
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    first = first + key[0]
    second = second + key[1]
    for group in range(5):
        for rotation in _ROTATIONS[group % 2]:
            first = first + second
            rotated = (second << np.uint32(rotation)) | (second >> np.uint32(32 - rotation))
            second = rotated ^ first
        first = first + schedule[(group + 1) % 3]
        second = second + schedule[(group + 2) % 3] + np.uint32(group + 1)
    return first, second


hashed = jax.jit(rounds)  # so that its hundred operations are traced once, and not at each use


def scrambled(key: UInt32[Array, "2"]) -> Key:
    """Returns a hash of the key. Channels are added to a key, so without this, nearby seeds would share channels."""
    return hashed((key[0], key[1]), jnp.uint32(0), jnp.uint32(0))


def normal_pairs(
    key: Key, channel: ArrayLike, path: ArrayLike, counter: ArrayLike
) -> tuple[Float32[jax.Array, "..."], Float32[jax.Array, "..."]]:
    """Returns two independent standard normals for each channel, path and counter, which broadcast together.

    By Box and Muller's method they are `r cos θ` and `r sin θ`, where `r = √(-2 log U)` and the angle `θ` is uniform.
    """
    radial_bits, angular_bits = hashed((key[0], key[1] + channel), path, counter)
    radius = jnp.sqrt(-2 * jnp.log(uniform(radial_bits)))
    # Half the angle is within π / 2 of 0, where a short series will do. The double-angle formulas give the rest.
    signed_bits = lax.bitcast_convert_type(angular_bits, jnp.int32)
    half_angle = signed_bits.astype(jnp.float32) * (math.pi / 2**32)
    sine = half_angle * polynomial(_SINE, half_angle * half_angle)
    cosine = polynomial(_COSINE, half_angle * half_angle)
    return radius * (1 - 2 * sine * sine), radius * 2 * sine * cosine


def uniform(bits: UInt32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Returns a uniform number in (0, 1] from the highest 31 of 32 random bits. It reaches 1 only by rounding.

    One bit is dropped so that the integer fits a signed type: before AVX-512, x86 converts only those to floats in
    vector form. The added half keeps the result above 0, so that its logarithm is finite.
    """
    whole_number = (bits >> np.uint32(1)).astype(jnp.int32)
    return (whole_number.astype(jnp.float32) + 0.5) * 2.0**-31


def normal_quantile(level: Float[Array, "*shape"]) -> Float[jax.Array, "*shape"]:
    """Returns the standard normal quantile `√2 erfinv(x)`, where `x = 2 level - 1`, to float32's precision.

    Giles (2010) gives `erfinv(x) / x` as a polynomial in `w = -log(1 - x²)`, or in the tails as one in `√w`. The
    numbers 5, 2.5 and 3 belong to his fits. The level must be strictly between 0 and 1: see also `LEAST_LEVEL`.
    """
    w = -jnp.log(4 * level * (1 - level))
    is_central = w < 5
    central = polynomial(_CENTRAL, w - 2.5)
    tail = polynomial(_TAIL, jnp.sqrt(abs(w)) - 3)
    ratio = jnp.where(is_central, central, tail)
    return math.sqrt(2) * (2 * level - 1) * ratio
