"""What a traced function computes, and refusing a gradient that would miss a term."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

JUMPS = {"gt", "ge", "lt", "le", "eq", "ne", "sign", "floor", "ceil", "round", "rem", "argmax", "argmin", "to_integer"}
KINKS = {"max", "min", "abs", "clamp", "reduce_max", "reduce_min"}


def may_jump(function: Callable[[Any], Any], example: Any) -> bool:
    jaxpr = jax.make_jaxpr(function)(example).jaxpr
    return not JUMPS.isdisjoint(operations_on(jaxpr, set(jaxpr.invars)))


def without_gradient(values: Any, refusal: Exception) -> Any:
    """The same values, which raise this error when they are differentiated."""

    @jax.custom_jvp
    def guarded(values: Any) -> Any:
        return values

    @guarded.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise refusal

    return guarded(values)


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


def operations_on(jaxpr: Any, reached: set[Any]) -> Iterator[str]:
    """The primitives that lie between the variables in `reached` and the outputs."""
    needed = needed_variables(jaxpr)
    for equation in jaxpr.eqns:
        if reached.isdisjoint(_variables(equation.invars)) or needed.isdisjoint(equation.outvars):
            continue
        is_reached = [not isinstance(atom, Literal) and atom in reached for atom in equation.invars]
        reached |= set(equation.outvars)
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        if name == "custom_jvp_call":
            # Its author vouches for its derivative, whatever branches compute it (softplus, relu).
            inside = operations_on(inner[0], set(inner[0].invars))
            yield from ("max" if operation in JUMPS else operation for operation in inside)
        elif name == "jit":
            yield from operations_on(inner[0], set(itertools.compress(inner[0].invars, is_reached)))
        elif inner:
            for body in inner:
                yield from operations_on(body, set(body.invars))
        elif name == "convert_element_type" and np.dtype(equation.params["new_dtype"]).kind in "biu":
            yield "to_integer"
        else:
            yield name
