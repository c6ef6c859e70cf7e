"""Walking a jaxpr to tell what it computes, and refusing a gradient that would miss a term."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from sdeprob._runtime.arrays import ArrayLike
from sdeprob._runtime.casts import own_casts
from sdeprob._tracing.primitives import JUMPS, KINKS, KNOWN, RANKINGS, TO_INTEGER, UNKNOWN
from sdeprob.errors import SolverError

Atom: TypeAlias = Var | Literal  # an argument of an equation, or a result of a jaxpr
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
Tree = TypeVar("Tree")

PATH_AXIS = "paths"  # the name of the axis over which `lax.pmax` may ask whether a condition holds for any path

# JAX computes these with a maximum, but they have no kink.
_SMOOTH_FUNCTIONS = ("softplus", "logaddexp", "log_sigmoid", "log_softmax")


def traced_for_one_path(function: Callable[..., Any], *arguments: Any) -> tuple[ClosedJaxpr, Any]:
    """Returns the function's closed jaxpr, and the shapes of its results.

    The function may call `lax.pmax` over `PATH_AXIS`, so that axis is declared. Its size here is only a placeholder,
    since the back end that evaluates the jaxpr decides how many paths are stepped together.
    """
    with own_casts():
        return jax.make_jaxpr(function, axis_env=[(PATH_AXIS, 2)], return_shape=True)(*arguments)


def without_constants(function: AnyJaxpr) -> Jaxpr:
    """Returns the jaxpr that a closed jaxpr holds, or the jaxpr itself."""
    return cast(Jaxpr, getattr(function, "jaxpr", function))


def giving_only(closed: ClosedJaxpr, place: int) -> ClosedJaxpr:
    """Returns the jaxpr with only the result at this place, and only the equations that it needs. Its inputs stay."""
    jaxpr = without_constants(closed)
    jaxpr = jaxpr.replace(outvars=[jaxpr.outvars[place]])
    needed = needed_variables(jaxpr)
    kept = [equation for equation in jaxpr.eqns if not needed.isdisjoint(equation.outvars)]
    return ClosedJaxpr(jaxpr.replace(eqns=kept), closed.consts)


def array_type(atom: Atom) -> ShapedArray:
    """Returns the shape and the dtype of a variable or a literal."""
    return cast(ShapedArray, atom.aval)


def variables_among(atoms: Iterable[Atom]) -> set[Var]:
    """Returns the atoms that are not literals. A literal cannot be hashed, so it cannot be looked up in a set."""
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def scan_layout(params: Mapping[str, Any]) -> tuple[int, int]:
    """Returns how many of a scan's inputs are constants, and how many after those are carried."""
    if "ft_in" in params:  # newer versions of JAX give the inputs' structure in place of the two counts
        constants, carried, _ = params["ft_in"].unpack()
        return len(constants), len(carried)
    return params["num_consts"], params["num_carry"]


def equations(function: AnyJaxpr) -> Iterator[JaxprEqn]:
    """Yields every equation, with those inside calls, branches and loops."""
    for equation in function.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def needed_variables(jaxpr: Jaxpr) -> set[Var]:
    """Returns the variables from which the results are computed."""
    needed = variables_among(jaxpr.outvars)
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            needed |= variables_among(equation.invars)
    return needed


def gives_literal_zero(jaxpr: Jaxpr) -> bool:
    """Returns whether the first result is a 0 that is written in the jaxpr."""
    result = jaxpr.outvars[0]
    return isinstance(result, Literal) and not np.any(result.val)


def written_numbers(function: AnyJaxpr) -> Iterator[ArrayLike]:
    """Yields every number and array that is written in the jaxpr, or in one within it."""
    for equation in equations(function):
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        for parameter in jax.tree.leaves(equation.params):
            yield from getattr(parameter, "consts", ())


def arithmetic_cost(jaxpr: Jaxpr) -> int:
    """Returns a rough count of arithmetic operations: one for each entry of each result, or each term of a product.

    It serves only the estimates of time and memory in `simulation/costs.py`. A loop's body counts once, and so does
    every branch.
    """
    total = 0
    for equation in equations(jaxpr):
        count = sum(math.prod(getattr(result.aval, "shape", ())) for result in equation.outvars)
        if equation.primitive.name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            left_shape = array_type(equation.invars[0]).shape
            count *= math.prod(left_shape[axis] for axis in contracted_axes)
        total += count
    return total


def operations_on(
    jaxpr: Jaxpr, sources: Iterable[Var], skip: Callable[[JaxprEqn], bool] | None = None
) -> Iterator[str]:
    """Yields the name of each primitive that lies between the `sources` and the results.

    It looks inside calls, branches and loops, but not at an equation for which `skip` is true. Some operations are
    named by their effect on smoothness: a conversion to an integer or the order of a sort is `TO_INTEGER`, and a
    division by a constant is `mul`. Sorted values are `max`, and so is a jump inside a function with its own
    derivative. A primitive that is not `KNOWN` is `UNKNOWN`, which counts as a jump.

    Callers compare these names with the groups in `primitives.py`, to tell whether a function is smooth in the sources.
    """
    reached = set(sources)
    needed = needed_variables(jaxpr)
    for equation in jaxpr.eqns:
        if reached.isdisjoint(variables_among(equation.invars)) or needed.isdisjoint(equation.outvars):
            continue
        is_reached = [not isinstance(atom, Literal) and atom in reached for atom in equation.invars]
        reached.update(equation.outvars)
        if skip is None or not skip(equation):
            yield from _operations_of(equation, is_reached, needed, skip)


def _operations_of(
    equation: JaxprEqn, is_reached: list[bool], needed: set[Var], skip: Callable[[JaxprEqn], bool] | None
) -> Iterator[str]:
    """Yields the operations that one equation applies to those of its arguments that are flagged as reached."""
    name = equation.primitive.name
    bodies = list(jaxprs_in_params(equation.params))
    # A function of integers alone jumps only where they do, which the operation that made them has reported.
    reads_a_real = any(
        jax.dtypes.issubdtype(getattr(atom.aval, "dtype", float), np.inexact)
        for atom in itertools.compress(equation.invars, is_reached)
    )
    if name in RANKINGS and reads_a_real:
        # The first result is the ranked values. Any other is their indices, or other values in their order.
        yield "max" if needed.isdisjoint(equation.outvars[1:]) else TO_INTEGER
    elif name not in KNOWN and reads_a_real:
        yield UNKNOWN
    elif name == "custom_jvp_call":
        # Its author vouches for its derivative, whatever branches compute it (softplus, relu), so at worst it bends.
        for operation in operations_on(bodies[0], bodies[0].invars, skip):
            yield "max" if operation in JUMPS else operation
    elif name == "jit":
        yield from operations_on(bodies[0], itertools.compress(bodies[0].invars, is_reached), skip)
    elif bodies:
        # In a loop or a branch every input counts as reached, which may report too many operations, but never too few.
        for body in bodies:
            yield from operations_on(body, body.invars, skip)
    elif name == "convert_element_type" and np.dtype(equation.params["new_dtype"]).kind in "biu":
        yield TO_INTEGER
    elif name == "div" and not is_reached[1] and array_type(equation.outvars[0]).dtype.kind == "f":
        # This is linear in the sources, so `x / a` must pass for a polynomial. A division of integers rounds, and is
        # not linear.
        yield "mul"
    else:
        yield name


def may_jump(function: Callable[[Any], Any], example: ArrayLike) -> bool:
    """Returns whether the function's value may jump as its argument changes. `example` gives that argument's type."""
    jaxpr = jax.make_jaxpr(function)(example).jaxpr
    return not JUMPS.isdisjoint(operations_on(jaxpr, jaxpr.invars))


def may_bend(function: Callable[[Any], Any], example: ArrayLike) -> bool:
    """Returns whether the function's value or its slope may jump. `example` gives the type of its argument."""
    jaxpr = jax.make_jaxpr(function)(example).jaxpr
    return has_kink(jaxpr, jaxpr.invars)


def has_kink(jaxpr: Jaxpr, sources: Iterable[Var]) -> bool:
    """Returns whether the results, or their slope in these variables, may jump."""
    return not (KINKS | JUMPS).isdisjoint(operations_on(jaxpr, sources, skip=_calls_a_smooth_function))


def _calls_a_smooth_function(equation: JaxprEqn) -> bool:
    names = (body.debug_info.func_name for body in jaxprs_in_params(equation.params))
    return any(name.lstrip("_").startswith(_SMOOTH_FUNCTIONS) for name in names)


def without_gradient(values: Tree, refusal: Exception) -> Tree:
    """Returns the same values, which raise this error when they are differentiated."""

    def refuse(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        raise refusal

    return _with_jvp_rule(values, refuse)


def first_order_only(values: Tree, reason: str) -> Tree:
    """Returns the same values, which raise an error when they are differentiated twice.

    This is for values that go on to meet a kink, where autodiff gets the first derivative right and misses a term of
    the second. `reason` names that kink in the message.
    """
    refusal = SolverError(
        f"A second derivative would miss a term: {reason}. Take finite differences of the gradient, with a fixed seed."
    )

    def pass_once(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        # A second derivative differentiates this rule too, and so meets the refusal.
        return without_gradient(primals[0], refusal), tangents[0]

    return _with_jvp_rule(values, pass_once)


def _with_jvp_rule(values: Tree, rule: Callable[..., tuple[jax.Array, jax.Array]]) -> Tree:
    """Passes each traced leaf through an identity function that has this rule of differentiation."""
    identity = jax.custom_jvp(lambda value: value)
    identity.defjvp(rule)
    return jax.tree.map(lambda leaf: identity(leaf) if isinstance(leaf, jax.core.Tracer) else leaf, values)
