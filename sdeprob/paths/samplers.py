"""Stand-ins for JAX's samplers within a step. Its own are loops and library calls, which XLA cannot vectorise."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.paths import threefry
from sdeprob.problem.fingerprints import is_library_code


def drawn_quickly(equation: Any, inputs: list[Array]) -> Array | None:
    """What the equation draws from a key for each path, with the paths last; or `None`, if it is no such sampler.

    Bits are JAX's own. Normal and exponential draws have float32's precision, as Brownian increments do.
    """
    if len(inputs) != 1 or str(equation.invars[0].aval.dtype) != "key<fry>" or equation.invars[0].aval.shape:
        return None
    name = equation.primitive.name
    if name == "jit" and is_library_code(equation.params["jaxpr"].jaxpr.debug_info.func_filename):
        name = equation.params["name"]
    if name not in ("random_bits", "_normal", "_exponential") or (slot := equation.outvars[0].aval).dtype.kind == "c":
        return None
    words, zero = jax.random.key_data(inputs[0]), np.uint32(0)
    key, counters = (
        (words[:, 0], words[:, 1]),
        np.arange(math.prod(slot.shape), dtype=np.uint32).reshape(*slot.shape, 1),
    )
    if name == "_normal":
        return threefry.normal_pairs(key, zero, zero, counters).real.astype(slot.dtype)
    high, low = threefry.hashed(key, zero, counters)
    if name == "_exponential":
        # The logarithm alone is 0 once in 30 million draws.
        return (3e-8 * threefry.uniform(low) - jnp.log(threefry.uniform(high))).astype(slot.dtype)
    if slot.dtype == np.uint64:
        return high.astype(np.uint64) << np.uint64(32) | low.astype(np.uint64)
    return (high ^ low).astype(slot.dtype)
