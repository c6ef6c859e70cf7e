"""Tracing a function afresh, and telling whether two traces are the same program, so that compiled code is reused."""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.extend.core.primitives import jit_p

from sdeprob._runtime.arrays import ArrayLike
from sdeprob._runtime.casts import own_casts
from sdeprob._runtime.interception import Interception
from sdeprob._tracing.evaluation import bind
from sdeprob._tracing.jaxprs import Atom, array_type, equations, without_constants
from sdeprob._tracing.primitives import CUSTOM_DERIVATIVES
from sdeprob._tracing.sources import JAX_EXPERIMENTAL_FOLDER, is_library_code

# These are the jitted functions of `jax.numpy` that take a user's function: `piecewise`, and those of `frompyfunc`.
_CALLING_A_USERS_FUNCTION = frozenset({"_piecewise", "_call_vectorized", "reduce", "accumulate", "outer"})
_JAX_RECTIFIERS = ("relu", "relu6")  # networks hold many of these, and their rules come from `defjvps`
_ADDRESS = re.compile(" at 0x[0-9a-fX]+")  # in the text of an object; JAX masks it with X in some versions
_DERIVATIVE_ORDERS = 3  # of a custom rule that are compared: the generator takes two, and its gradient one more
_KEPT_LITERALS = (0.0, 0.5, 1.0, 2.0, np.inf)  # absolute values for which XLA makes shorter code
_MOST_LIFTED = 48  # literals that may become inputs, since each is one more argument of every compiled call

_cache_context = jax.make_user_context(0)  # JAX reuses no trace that was made under another value of this
_serial_numbers = itertools.count(1)
_JIT_CALL = Interception(jit_p, "bind")


class Fingerprint(NamedTuple):
    """Two jaxprs with equal fingerprints compute the same thing, and have the same derivatives."""

    digest: str
    opaque: tuple[object, ...]  # Python objects that tracing does not look into, such as host callbacks


def fresh_jaxpr(function: Callable[..., Any], *arguments: Any) -> ClosedJaxpr:
    """Traces a function so that all of a user's code within it runs again, and reads its arrays as they are now.

    JAX reuses the trace of a named branch, loop body or jitted helper, even if a global in it has changed. Bypassing
    its caches is slow, so that is done in a second trace, and only if the first one met such a part.
    """
    jitted: list[ClosedJaxpr] = []

    # The jaxpr does not show a function that `jit(inline=True)` has written out, so each call is noted as it is made.
    def note_a_call(*inputs: Any, **params: Any) -> None:
        jitted.append(params["jaxpr"])

    with own_casts(), _JIT_CALL.noted(note_a_call):
        closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments)
    bodies = [without_constants(body) for body in jitted]
    for equation in equations(closed):
        if equation.primitive.name not in CUSTOM_DERIVATIVES:  # JAX traces these again at each call
            bodies += jaxprs_in_params(equation.params)
    if not any(map(_may_hold_a_users_code, bodies)):
        return closed
    with own_casts(), _cache_context(next(_serial_numbers)):
        return jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments)


def _may_hold_a_users_code(body: Jaxpr) -> bool:
    """Returns whether an inner jaxpr is a user's function, or a library's that calls one, as `odeint` does."""
    path = body.debug_info.func_filename
    if not is_library_code(path) or path.startswith(JAX_EXPERIMENTAL_FOLDER):  # type: ignore[union-attr]
        return True
    return body.debug_info.func_name in _CALLING_A_USERS_FUNCTION


def with_constants_as_inputs(closed: ClosedJaxpr, constants: Sequence[ArrayLike], *arguments: Any) -> Jaxpr:
    """Returns a jaxpr that takes the arrays and tracers that `closed` holds, and then its own arguments.

    `constants` stand for those, and `arguments` are the ones that `closed` was traced with. The jaxpr then holds none
    of their values, so one compiled program serves for any.
    """
    if not closed.consts:
        return closed.jaxpr

    def opened(constants: list[jax.Array], *arguments: Any) -> list[jax.Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *jax.tree.leaves(arguments))

    return jax.make_jaxpr(opened)(constants, *arguments).jaxpr


def with_numbers_as_inputs(jaxpr: Jaxpr) -> tuple[Jaxpr, list[np.ndarray]]:
    """Returns a jaxpr whose first inputs replace the real numbers that are written in this one, and those numbers.

    A function that differs only in such numbers then has the same program, and compiles nothing. The numbers in a
    `pow` and in inner jaxprs stay. If more than `_MOST_LIFTED` would be replaced, the jaxpr is returned as it is.
    """
    new_inputs: list[Var] = []
    numbers: list[np.ndarray] = []

    def lifted(atom: Atom) -> Atom:
        if not isinstance(atom, Literal) or not _is_worth_lifting(atom):
            return atom
        new_inputs.append(Var(atom.aval))
        numbers.append(np.asarray(atom.val, array_type(atom).dtype))
        return new_inputs[-1]

    new_equations = []
    for equation in jaxpr.eqns:
        if equation.primitive.name != "pow":
            equation = equation.replace(invars=[lifted(atom) for atom in equation.invars])
        new_equations.append(equation)
    results = [lifted(atom) for atom in jaxpr.outvars]
    if not 0 < len(new_inputs) <= _MOST_LIFTED:
        return jaxpr, []
    return jaxpr.replace(invars=[*new_inputs, *jaxpr.invars], eqns=new_equations, outvars=results), numbers


def _is_worth_lifting(literal: Literal) -> bool:
    """Returns whether the literal is one real number, of which XLA would not make shorter code."""
    literal_type = array_type(literal)
    if literal_type.shape or not jnp.issubdtype(literal_type.dtype, jnp.floating):
        return False
    number = float(literal.val)
    return abs(number) not in _KEPT_LITERALS and not np.isnan(number)


def fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    """Returns the jaxpr's fingerprint. It covers the constants of inner jaxprs, but not those of this one."""
    digest = hashlib.sha256()
    opaque = []
    for part in _identifying_parts(jaxpr, _DERIVATIVE_ORDERS):
        if isinstance(part, bytes):
            digest.update(part)
        else:
            opaque.append(part)
    return Fingerprint(digest.hexdigest(), tuple(opaque))


def _identifying_parts(jaxpr: Jaxpr, orders: int) -> Iterator[object]:
    """Yields the jaxpr's text, and what that hides: arrays, opaque objects, and so many orders of a user's rules.

    All but the opaque objects are given as bytes. A rule is that of a `custom_jvp` or a `custom_vjp`. The derivative
    that it gives may call another such function, or the same one, so `orders` bounds the recursion.
    """
    # Addresses differ between equal traces, so they are removed. An object that only its address identifies is yielded
    # itself, to be compared by equality.
    text, address_count = _ADDRESS.subn("", str(jaxpr))
    yield text.encode()
    for equation in equations(jaxpr):
        has_custom_rule = equation.primitive.name in CUSTOM_DERIVATIVES
        # A custom rule is held in Python objects that each trace makes anew, so they would never compare equal. The
        # jaxpr of its derivative identifies it instead.
        if not has_custom_rule:
            for name, value in equation.params.items():
                if name == "callback" or (address_count and _is_opaque(value)):
                    yield value
        yield from map(array_bytes, _arrays_in(equation))
        if has_custom_rule and orders and not _has_a_librarys_rule(equation):
            yield from _parts_of_the_rule(equation, orders)


def _is_opaque(parameter: object) -> bool:
    """Returns whether a parameter of an equation is printed by its address, so that the text does not identify it."""
    holds_a_jaxpr = any(jaxprs_in_params({"": parameter}))
    return not holds_a_jaxpr and _ADDRESS.search(repr(parameter)) is not None


def _arrays_in(equation: JaxprEqn) -> list[ArrayLike]:
    """Returns the arrays whose entries are not printed: literals with an axis, and the constants of inner jaxprs."""
    arrays = [atom.val for atom in equation.invars if isinstance(atom, Literal) and np.ndim(atom.val)]
    for parameter in jax.tree.leaves(equation.params):
        arrays += getattr(parameter, "consts", ())
    return arrays


def array_bytes(array: ArrayLike) -> bytes:
    """Returns the array's entries as bytes. A tracer's are not known, so it gets new bytes at each call."""
    if isinstance(array, jax.core.Tracer):
        return str(next(_serial_numbers)).encode()
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).tobytes()


def _has_a_librarys_rule(equation: JaxprEqn) -> bool:
    """Returns whether the custom rule, of a `custom_jvp` or a `custom_vjp`, is no user's, and so cannot change."""
    rule = equation.params.get("jvp_jaxpr_fun") or equation.params["fwd_jaxpr_thunk"]
    body = without_constants(equation.params["call_jaxpr"])
    # `defjvps` puts a rule of JAX's own around the user's. So it is trusted only around one of JAX's plain rectifiers.
    if os.path.basename(rule.debug_info.func_filename or "") == "custom_derivatives.py":
        is_plain = not any(inner.primitive.name in CUSTOM_DERIVATIVES for inner in equations(body))
        return is_plain and body.debug_info.func_name in _JAX_RECTIFIERS and not _may_hold_a_users_code(body)
    return is_library_code(rule.debug_info.func_filename) and not _may_hold_a_users_code(body)


def _parts_of_the_rule(equation: JaxprEqn, orders: int) -> Iterator[object]:
    """Yields what identifies a custom rule of differentiation, which is the jaxpr of the derivative that it gives."""
    try:
        derivative = _traced_derivative(equation)
    except Exception as error:  # a rule may refuse, which matters only if a gradient is asked for
        yield type(error).__name__.encode()
        return
    yield from map(array_bytes, derivative.consts)
    yield from _identifying_parts(derivative.jaxpr, orders - 1)


def _traced_derivative(equation: JaxprEqn) -> ClosedJaxpr:
    """Traces the product of the equation's Jacobian, in its real arguments, with its own real results.

    The jaxpr serves only to identify the rule, so any cotangent of the right shape will do. It uses reverse mode, which
    a `custom_jvp` and a `custom_vjp` both allow.
    """
    input_types = [jax.ShapeDtypeStruct(array_type(atom).shape, array_type(atom).dtype) for atom in equation.invars]
    # The first inputs are values that the function closed over, in which a custom rule gives no derivative.
    places = range(equation.params.get("num_consts", 0), len(input_types))
    varied_places = [place for place in places if jnp.issubdtype(input_types[place].dtype, jnp.inexact)]

    def derivative(*inputs: jax.Array) -> Any:
        def real_results(varied: dict[int, jax.Array]) -> list[jax.Array]:
            outputs = bind(equation, [varied.get(place, value) for place, value in enumerate(inputs)])
            return [output for output in outputs if jnp.issubdtype(output.dtype, jnp.inexact)]

        outputs, pull_back = jax.vjp(real_results, {place: inputs[place] for place in varied_places})
        return pull_back(outputs)

    # JAX keeps the first trace of a rule, so that one must already bypass its caches.
    with own_casts(), _cache_context(next(_serial_numbers)):
        return jax.make_jaxpr(derivative)(*input_types)
