"""Scrambled Sobol points, computed from a path's number like all other noise."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdeprob.arrays import Array
from sdeprob.simulation import threefry

DIMENSIONS = 38
BITS = 16  # a scramble has this many points, to the power of two; later paths begin a new one


@functools.cache
def directions() -> np.ndarray:
    """`[bit, dimension]`, each with its bits reversed. SciPy's points come in Gray code order."""
    from scipy.stats import qmc

    points = (qmc.Sobol(DIMENSIONS, scramble=False, bits=32).random_base2(BITS) * 2**32).astype(np.uint32)
    steps = 2 ** np.arange(BITS)
    return _reversed(points[steps] ^ points[steps - 1])


def uniforms(key: tuple[Array, Array], paths: Array, scrambles: Array, dimensions: Sequence[int]) -> Array:
    return jnp.minimum(threefry.uniform(words(key, paths, scrambles, dimensions)), 1 - 2.0**-24)


def words(key: tuple[Array, Array], paths: Array, scrambles: Array, dimensions: Sequence[int]) -> Array:
    """`[dimension, path]`. Paths are dealt in turn to independent scrambles of Owen's kind (Burley, 2020).

    Their number is a power of two, since a division would keep XLA from vectorising.
    """
    index, table = paths >> lax.population_count(scrambles - 1), directions()[:, dimensions, None]
    bits = functools.reduce(jnp.bitwise_xor, (jnp.where(index & 1 << bit, table[bit], 0) for bit in range(BITS)))
    scramble = (paths & (scrambles - 1)) + scrambles * (index >> BITS)
    seed, odd = threefry.hashed((key[1], key[0]), scramble, np.array(dimensions, np.uint32)[:, None])
    # Each bit is flipped by a hash of the lower ones, which are the higher ones once reversed.
    bits ^= bits * np.uint32(0x3D20ADEA)
    bits = (bits + seed) * (odd | 1)
    bits ^= bits * np.uint32(0x05526C56)
    bits ^= bits * np.uint32(0x53A22864)
    return _reversed(bits)


def _reversed(bits: Array) -> Array:
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0x0000FFFF)):
        bits = ((bits >> np.uint32(shift)) & np.uint32(mask)) | ((bits & np.uint32(mask)) << np.uint32(shift))
    return bits
