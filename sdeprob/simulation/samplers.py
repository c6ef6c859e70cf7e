"""Drawing from a user's distribution by inversion, so that Sobol points can choose the draw.

Most of NumPyro's samplers transform one normal, exponential or uniform number. That number is replaced by its quantile
at a level that the caller chooses.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sdeprob._runtime.arrays import Array
from sdeprob._tracing.random_draws import first_standard_draw
from sdeprob.problem.tracing import Point, Traced
from sdeprob.simulation import threefry

# A float32 level rounds to 1 once in 30 million draws, and its logarithm is then 0. Those draws get their mean instead.
_LEAST_EXPONENTIAL = 1.5e-8


def drawn_by_inversion(draw: Traced, bits: Array, point: Point, key_data: Array, *mark: Array) -> jax.Array:
    """Returns a draw whose first normal, exponential or uniform number is monotone in these 32 bits.

    The law is that of `draw(point, key_data, *mark)`, and evenly spread bits give evenly spread draws. A sampler that
    has no such number, as one by rejection has none, does not use the bits.

    The sampler draws all its other numbers from `key_data` as usual. `mark` holds any further arguments of `draw`, such
    as the jump's size when the draw is that jump's reward.
    """
    standard = first_standard_draw(draw.program.jaxpr, draw.key_variable)
    if standard is None:
        return draw(point, key_data, *mark)
    inputs = draw.inputs(point, key_data, *mark)
    if standard.law == "uniform":
        low, high = standard.bounds(inputs)
        # The bits fill only the leading digits of a double, so a word of the key gives further ones.
        number = low + (high - low) * _unit_uniform(bits, key_data[0], standard.result_type.dtype)
    elif standard.law == "normal":
        number = _standard_normal(bits)
    else:
        number = _standard_exponential(bits)
    return standard.sample_with(number, inputs)


def _standard_exponential(bits: Array) -> jax.Array:
    """Returns `-log(u)`, where `u` is the level in (0, 1] that the bits stand for."""
    return jnp.maximum(-jnp.log(threefry.uniform(bits)), _LEAST_EXPONENTIAL)


def _standard_normal(bits: Array) -> jax.Array:
    """Returns the normal quantile at the level that the bits stand for.

    The upper half is the mirror image of the lower, so both tails come from levels near 0, where float32 is finest.
    """
    is_upper = bits >= np.uint32(2**31)
    lower_level = threefry.uniform(jnp.where(is_upper, ~bits, bits))
    lower_quantile = threefry.normal_quantile(lower_level)
    return jnp.where(is_upper, -lower_quantile, lower_quantile)


def _unit_uniform(leading_bits: Array, further_bits: Array, dtype: DTypeLike) -> jax.Array:
    """Returns a number in [0, 1), to the precision of the dtype.

    The first 31 of the leading bits choose one of 2³¹ equal cells, and the further bits choose a place within it.
    """
    cell = (leading_bits >> np.uint32(1)).astype(np.int32).astype(dtype)
    level = (cell + threefry.uniform(further_bits)) * 2.0**-31
    return jnp.minimum(level, 1 - jnp.finfo(dtype).epsneg)
