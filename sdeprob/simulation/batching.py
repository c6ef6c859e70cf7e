"""`vmap` with the paths kept on the last axis throughout, along which XLA vectorises.

`jax.vmap` moves them to the first axis whenever a state meets an array of another shape. XLA then
transposes in every step, and loops innermost over the few components of the state.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from sdeprob.arrays import Array
from sdeprob.jaxprs import equations
from sdeprob.simulation.samplers import drawn_quickly

_ELEMENTWISE = {"add", "sub", "mul", "div", "max", "min", "pow", "select_n", "and", "or"}
_ELEMENTWISE |= {"eq", "ne", "lt", "le", "gt", "ge"}
# These rely on values that stay common to all paths, as in Equinox's error_if, or on state.
_NEED_VMAP = ("unvmap", "nonbatchable", "pure_callback", "new_ref")
_MOST_CHOSEN = 8  # components that are joined by choosing among them


def over_paths(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function applied to each path. All arguments and results have the paths on their last axis."""
    leaves = jax.tree.leaves(arguments)
    one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), arguments)
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*one)
    if any(equation.primitive.name.startswith(_NEED_VMAP) for equation in equations(closed.jaxpr)):
        return jax.vmap(function, -1, -1)(*arguments)
    slots, structure = jax.tree.flatten(shapes)
    count = leaves[0].shape[-1]
    return jax.tree.unflatten(structure, _widened(_evaluate(closed, leaves, count), slots, count))


def _evaluate(closed: Any, inputs: list[Array], count: int) -> list[Array]:
    """A value that differs between paths has one axis more than its variable."""
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *inputs), strict=True))

    def read(atom: Any) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        outputs = _apply(equation, [read(atom) for atom in equation.invars], count)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: Any, inputs: list[Array], count: int) -> list[Array]:
    primitive, params, slots = equation.primitive, equation.params, [atom.aval for atom in equation.invars]
    axes = [-1 if jnp.ndim(value) > slot.ndim else None for value, slot in zip(inputs, slots, strict=True)]

    def bind(*inputs: Array) -> list[Array]:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
        return outputs if primitive.multiple_results else [outputs]

    if not any(axes):
        return bind(*inputs)
    if (drawn := drawn_quickly(equation, inputs)) is not None:
        return [drawn]
    if primitive.name == "jit":
        return _evaluate(params["jaxpr"], inputs, count)
    if primitive.name == "while":
        return _loop(params, inputs, count)
    if primitive.name in ("sin", "cos"):
        # XLA takes these for cheap, and would repeat them in every user, which could then not be vectorised.
        return [bind(*inputs)[0] / (1 + 0 * inputs[0])]
    shape = equation.outvars[0].aval.shape if equation.outvars else ()
    if primitive.name == "broadcast_in_dim":
        return [lax.broadcast_in_dim(inputs[0], (*shape, count), (*params["broadcast_dimensions"], len(shape)))]
    if primitive.name in _ELEMENTWISE:
        return bind(*_widened(inputs, slots, count, shape))
    if primitive.name in ("concatenate", "stack"):
        is_short = shape == (len(inputs),) and len(inputs) <= _MOST_CHOSEN and all(slot.size == 1 for slot in slots)
        return [_rows(inputs, count)] if is_short else bind(*_widened(inputs, slots, count))
    return jax.vmap(bind, axes, -1)(*inputs)


def _loop(params: dict[str, Any], inputs: list[Array], count: int) -> list[Array]:
    """Turns go on while any path needs one, and leave the others as they are."""
    split, end, body = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"], params["body_jaxpr"]

    def goes_on(carry: list[Array]) -> Array:
        return jnp.asarray(_evaluate(params["cond_jaxpr"], [*inputs[:split], *carry], count)[0])

    def turn(carry: list[Array]) -> list[Array]:
        moved = _widened(_evaluate(body, [*inputs[split:end], *carry], count), body.out_avals, count)
        return list(map(partial(jnp.where, goes_on(carry)), moved, carry))

    return lax.while_loop(lambda carry: goes_on(carry).any(), turn, _widened(inputs[end:], body.out_avals, count))


def _widened(values: list[Array], slots: list[Any], count: int, shape: tuple[int, ...] | None = None) -> list[Array]:
    """Each with an axis for the paths, after its own shape or the given one."""

    def widen(value: Array, slot: Any) -> Array:
        own = slot.shape if shape is None else shape
        last = [len(own)] * (jnp.ndim(value) > slot.ndim)
        return lax.broadcast_in_dim(value, (*own, count), (*range(slot.ndim), *last))

    return list(map(widen, values, slots))


def _rows(values: list[Array], count: int) -> Array:
    """XLA vectorises a choice among rows, but not their concatenation."""
    index = jnp.arange(len(values))[:, None]
    rows = jnp.broadcast_to(jnp.ravel(values[0]), (len(values), count))
    for place, value in enumerate(values[1:], 1):
        rows = jnp.where(index == place, jnp.ravel(value), rows)
    return rows
