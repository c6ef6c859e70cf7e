"""Evaluating a jaxpr, or a part of one, an equation at a time. The package's interpreters are all built on this."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import user_context

from sdeprob._runtime.arrays import ArrayLike
from sdeprob._tracing.jaxprs import AnyJaxpr, Atom, array_type, needed_variables, operations_on, without_constants
from sdeprob._tracing.primitives import CALLS, JUMPS
from sdeprob._tracing.sources import calls_a_library

Rule: TypeAlias = Callable[[JaxprEqn, Sequence[jax.Array]], list[jax.Array]]  # gives the results of one equation
Reader: TypeAlias = Callable[[Atom], jax.Array]  # gives the value of a variable or a literal


def bind(equation: JaxprEqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the results of the equation's primitive for these inputs."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def values_in(function: AnyJaxpr, inputs: Sequence[jax.Array], rule: Rule = bind) -> Reader:
    """Evaluates each equation by the rule, and returns a function that gives the value of any variable."""
    jaxpr = without_constants(function)
    values = dict(zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Atom) -> jax.Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        outputs = rule(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, outputs, strict=True))
    return read


def evaluate(function: AnyJaxpr, inputs: Sequence[jax.Array], rule: Rule = bind) -> list[jax.Array]:
    """Evaluates each equation by the rule, and returns the jaxpr's results."""
    read = values_in(function, inputs, rule)
    return [read(atom) for atom in function.outvars]


def bind_inline(equation: JaxprEqn, inputs: Sequence[jax.Array], rule: Rule) -> list[jax.Array]:
    """Is like `bind`, but evaluates the body of a call, and every branch of a `cond`, by the rule.

    The rule thus sees the equations inside them. The results of the branch that the index chooses are then selected.
    """
    name = equation.primitive.name
    params = equation.params
    if name in CALLS:
        return evaluate(params.get("jaxpr") or params["call_jaxpr"], inputs, rule)
    if name == "cond":
        index, *operands = inputs
        branches = [evaluate(branch, operands, rule) for branch in params["branches"]]
        return [lax.select_n(index, *options) for options in zip(*branches, strict=True)]
    return bind(equation, inputs)


def written_out(function: AnyJaxpr, keeps: Callable[[JaxprEqn], bool] = lambda equation: False) -> ClosedJaxpr:
    """Returns the same function, with the bodies of its calls and all its branches written out.

    Every value is then a variable of one jaxpr, which an analysis can follow. Loops stay as they are, and so does any
    equation that `keeps` chooses. Each equation still points to the line that gave rise to it. Within a library's
    function that is the line of the call, since JAX keeps there the line of whichever call it traced first.
    """

    def inline(is_within_a_library: bool, equation: JaxprEqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        with contextlib.nullcontext() if is_within_a_library else user_context(equation.source_info.traceback):
            if keeps(equation):
                return bind(equation, inputs)
            return bind_inline(equation, inputs, partial(inline, is_within_a_library or calls_a_library(equation)))

    def inlined(*inputs: jax.Array) -> list[jax.Array]:
        return evaluate(function, inputs, partial(inline, False))

    with jax.enable_x64(True):
        return jax.make_jaxpr(inlined)(*input_types(function))


def input_types(function: AnyJaxpr) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array_type(atom).shape, array_type(atom).dtype) for atom in function.invars]


def as_input(value: ArrayLike | None, expected: ShapedArray) -> jax.Array:
    """Returns the value in the dtype that a jaxpr expects. `None` stands for an input that is not used."""
    if value is None:
        return jnp.zeros(expected.shape, expected.dtype)
    if isinstance(value, jax.Array) and value.dtype == expected.dtype:
        return value
    return jnp.asarray(value, expected.dtype)


def jumps_outside_tables(jaxpr: Jaxpr, sources: Iterable[Var], known: Mapping[Var, ArrayLike | None]) -> bool:
    """Returns whether the results may jump with the `sources`, other than inside a table that is continuous.

    Such a table is a `jnp.interp` with no `left`, `right` or `period`, on knots that all differ. Its search jumps, but
    its value does not. At a repeated knot the value can jump, so the knots are evaluated and compared. A table whose
    knots do not follow from the inputs whose values are `known` counts as one that may jump.

    A model that may jump with the state is refused a gradient, and this exception lets one that interpolates keep it.
    """

    def is_continuous_table(equation: JaxprEqn) -> bool:
        # With no `left`, `right` or `period`, the arguments are just the point, the knots and the values.
        is_interp = equation.primitive.name == "jit" and equation.params["name"] == "_interp"
        # The knots of a table within an inner jaxpr cannot be evaluated from here.
        if not is_interp or len(equation.invars) != 3 or equation not in jaxpr.eqns:
            return False
        knots = _value_from(known, jaxpr, equation.invars[1])
        return knots is not None and bool((np.diff(knots) > 0).all())

    return not JUMPS.isdisjoint(operations_on(jaxpr, sources, skip=is_continuous_table))


def _value_from(known: Mapping[Var, ArrayLike | None], jaxpr: Jaxpr, atom: Atom) -> np.ndarray | None:
    """Returns the value of one of the jaxpr's variables, or `None` if that needs an input which is not known."""
    needed = needed_variables(jaxpr.replace(outvars=[atom]))
    needed_inputs = [variable for variable in jaxpr.invars if variable in needed]
    if any(variable not in known for variable in needed_inputs):
        return None
    needed_equations = [equation for equation in jaxpr.eqns if not needed.isdisjoint(equation.outvars)]
    part = jaxpr.replace(invars=needed_inputs, eqns=needed_equations, outvars=[atom])
    with jax.core.eval_context(), jax.enable_x64(array_type(atom).dtype.itemsize == 8):
        inputs = [as_input(known[variable], array_type(variable)) for variable in needed_inputs]
        return np.asarray(jax.core.eval_jaxpr(part, (), *inputs)[0])
