"""What a traced function computes, and refusing a gradient that would miss a term."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from sdeprob.errors import SolverError

PATH_AXIS = "paths"  # the name of the axis over which `lax.pmax` may ask whether a condition holds for any path
JUMPS = {"gt", "ge", "lt", "le", "eq", "ne", "sign", "floor", "ceil", "round", "rem", "argmax", "argmin", "to_integer"}
KINKS = {"max", "min", "abs", "clamp", "reduce_max", "reduce_min"}


def traced_for_one_path(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Returns the function's closed jaxpr, and the shapes of its results. It may ask about the other paths."""
    return jax.make_jaxpr(function, axis_env=[(PATH_AXIS, 2)], return_shape=True)(*arguments)


def scan_layout(params: Mapping[str, Any]) -> tuple[int, int]:
    """Returns how many of a scan's inputs are constants, and how many after those are carried."""
    if "ft_in" in params:  # newer versions of JAX give the inputs' structure in place of the two counts
        constants, carried, _ = params["ft_in"].unpack()
        return len(constants), len(carried)
    return params["num_consts"], params["num_carry"]


def may_jump(function: Callable[[Any], Any], example: Any) -> bool:
    jaxpr = jax.make_jaxpr(function)(example).jaxpr
    return not JUMPS.isdisjoint(operations_on(jaxpr, set(jaxpr.invars)))


def may_bend(function: Callable[[Any], Any], example: Any) -> bool:
    jaxpr = jax.make_jaxpr(function)(example).jaxpr
    return has_kink(jaxpr, set(jaxpr.invars))


def has_kink(jaxpr: Any, reached: set[Any]) -> bool:
    """Whether the slope of the outputs in these variables may jump."""
    return not (KINKS | JUMPS).isdisjoint(operations_on(jaxpr, set(reached), _is_smooth))


def without_gradient(values: Any, refusal: Exception) -> Any:
    """The same values, which raise this error when they are differentiated."""

    def refuse(primals: Any, tangents: Any) -> Any:
        raise refusal

    return _with_rule(values, refuse)


def first_order_only(values: Any, reason: str) -> Any:
    """The same values, which raise an error when they are differentiated twice."""
    refusal = SolverError(
        f"A second derivative would miss a term: {reason}. Take finite differences of the gradient, with a fixed seed."
    )
    return _with_rule(values, lambda primals, tangents: (without_gradient(primals[0], refusal), tangents[0]))


def _with_rule(values: Any, rule: Callable[[Any, Any], Any]) -> Any:
    same = jax.custom_jvp(lambda value: value)
    same.defjvp(rule)
    return jax.tree.map(lambda leaf: same(leaf) if isinstance(leaf, jax.core.Tracer) else leaf, values)


def is_continuous_lookup(equation: Any) -> bool:
    """`jnp.interp` with no `left`, `right` or `period`. Its search jumps, and its value does not."""
    return equation.primitive.name == "jit" and equation.params["name"] == "_interp" and len(equation.invars) == 3


def _is_smooth(equation: Any) -> bool:
    """These are computed with a maximum, and have no kink."""
    names = (one.debug_info.func_name for one in jaxprs_in_params(equation.params))
    return any(name.lstrip("_").startswith(("softplus", "logaddexp", "log_sigmoid", "log_softmax")) for name in names)


def _variables(atoms: Any) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def needed_variables(jaxpr: Any) -> set[Any]:
    """The variables that the outputs are computed from."""
    needed = _variables(jaxpr.outvars)
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            needed |= _variables(equation.invars)
    return needed


def operations_on(jaxpr: Any, reached: set[Any], skip: Callable[[Any], bool] | None = None) -> Iterator[str]:
    """The primitives that lie between the variables in `reached` and the outputs, but for calls to `skip`."""
    needed = needed_variables(jaxpr)
    for equation in jaxpr.eqns:
        if reached.isdisjoint(_variables(equation.invars)) or needed.isdisjoint(equation.outvars):
            continue
        is_reached = [not isinstance(atom, Literal) and atom in reached for atom in equation.invars]
        reached |= set(equation.outvars)
        name = equation.primitive.name
        inner = list(jaxprs_in_params(equation.params))
        if skip and skip(equation):
            continue
        if name == "custom_jvp_call":
            # Its author vouches for its derivative, whatever branches compute it (softplus, relu).
            inside = operations_on(inner[0], set(inner[0].invars), skip)
            yield from ("max" if operation in JUMPS else operation for operation in inside)
        elif name == "jit":
            yield from operations_on(inner[0], set(itertools.compress(inner[0].invars, is_reached)), skip)
        elif inner:
            for body in inner:
                yield from operations_on(body, set(body.invars), skip)
        elif name == "convert_element_type" and np.dtype(equation.params["new_dtype"]).kind in "biu":
            yield "to_integer"
        elif name == "div" and not is_reached[1] and equation.outvars[0].aval.dtype.kind == "f":
            yield "mul"
        else:
            yield name
