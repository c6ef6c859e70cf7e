"""Drawing from a user's distribution by inversion, so that Sobol points can choose the draw."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._tracing.fingerprints import is_library_code
from sdeprob.problem.tracing import Point, Traced
from sdeprob.simulation import threefry


def drawn_by_inversion(draw: Traced, bits: Array, point: Point, key_data: Array, *mark: Array) -> Array:
    """A draw whose first normal, exponential or uniform number is monotone in these bits, so Sobol points stay even.

    The law is the same. A sampler that has no such number, as one by rejection, does not use the bits.
    """
    jaxpr = draw.program.jaxpr
    inputs = draw.inputs(point, key_data, *mark)
    keys = [atom for equation in jaxpr.eqns for atom in equation.invars if str(atom.aval.dtype).startswith("key")]
    for place, equation in enumerate(jaxpr.eqns):
        if (name := _name(equation)) not in ("_normal", "_exponential", "_uniform"):
            continue
        (output,) = equation.outvars
        (key, *bounds) = equation.invars
        if output.aval.size != 1 or output.aval.dtype.kind != "f" or keys.count(key) > 1:
            continue
        if key not in _from_words(jaxpr, jaxpr.invars[len(inputs) - len(mark) - 1], place):
            continue
        if name == "_uniform":
            low, high = jax.core.eval_jaxpr(jaxpr.replace(eqns=jaxpr.eqns[:place], outvars=bounds), (), *inputs)
            value = low + (high - low) * _level(bits, key_data[0], output.aval.dtype)
        else:
            value = _normal(bits) if name == "_normal" else _exponential(bits)
        rest = jaxpr.replace(invars=[*jaxpr.invars, output], eqns=jaxpr.eqns[:place] + jaxpr.eqns[place + 1 :])
        return jax.core.eval_jaxpr(rest, (), *inputs, value.astype(output.aval.dtype).reshape(output.aval.shape))[0]
    return draw(point, key_data, *mark)


def _name(equation: Any) -> str:
    is_call = equation.primitive.name == "jit"
    if is_call and is_library_code(equation.params["jaxpr"].jaxpr.debug_info.func_filename):
        return equation.params["name"]
    return equation.primitive.name


def _from_words(jaxpr: Any, key_data: Any, end: int) -> list[Any]:
    """The variables that follow the path's key. One of the user's own gives the same number at every jump."""
    reached = [key_data]
    for equation in jaxpr.eqns[:end]:
        if any(atom in reached for atom in equation.invars):
            reached += equation.outvars
    return reached


def _exponential(bits: Array) -> Array:
    # The logarithm alone is 0 once in 30 million draws, which then get their mean.
    return jnp.maximum(-jnp.log(threefry.uniform(bits)), 1.5e-8)


def _normal(bits: Array) -> Array:
    """Both tails come from levels near 0, where float32 is finest."""
    is_upper = bits >= np.uint32(2**31)
    lower = threefry.normal_quantile(threefry.uniform(jnp.where(is_upper, ~bits, bits)))
    return jnp.where(is_upper, -lower, lower)


def _level(high: Array, low: Array, dtype: Any) -> Array:
    """In [0, 1), to the precision of the type."""
    level = ((high >> np.uint32(1)).astype(np.int32).astype(dtype) + threefry.uniform(low)) * 2.0**-31
    return jnp.minimum(level, 1 - jnp.finfo(dtype).epsneg)
