"""What makes two traced functions the same program, so that JAX may reuse compiled code."""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var, jaxprs_in_params

from sdeprob._tracing.jaxprs import equations

_LIBRARIES = tuple(os.path.join(os.path.dirname(os.path.dirname(jax.__file__)), one, "") for one in ("jax", "numpyro"))
_LIBRARIES += (os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),)
_RULES = ("custom_jvp_call", "custom_vjp_call")
_ADDRESS = re.compile(" at 0x[0-9a-fX]+")  # JAX masks it with X in some versions
_ORDERS = 3  # of a rule's derivatives: the generator takes two, and its gradient one more
_FOLDED = (0.0, 0.5, 1.0, 2.0, np.inf)  # XLA makes shorter code of these
_MOST_LIFTED = 48  # each is one more argument of every compiled call

_context = jax.make_user_context(0)
_serial = itertools.count(1)


def is_library_code(place: str | None) -> bool:
    return bool(place and place.startswith(_LIBRARIES))


def fresh_jaxpr(function: Callable[..., Any], *arguments: Any) -> Any:
    """JAX reuses the trace of a named branch, loop body or jitted helper, even if a global in it has changed."""
    closed = jax.make_jaxpr(function)(*arguments)
    if not any(map(_may_be_remembered, equations(closed.jaxpr))):
        return closed
    with _context(next(_serial)):
        return jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments)


def with_numbers_as_inputs(jaxpr: Any) -> tuple[Any, list[np.ndarray]]:
    """The numbers that are written in a function become its first inputs, so other numbers compile nothing."""
    slots = list[Any]()
    numbers = list[np.ndarray]()

    def lifted(atom: Any) -> Any:
        slot = atom.aval
        if not isinstance(atom, Literal) or slot.shape or not jnp.issubdtype(slot.dtype, jnp.floating):
            return atom
        if abs(float(atom.val)) in _FOLDED or np.isnan(float(atom.val)):
            return atom
        slots.append(Var(slot))
        numbers.append(np.asarray(atom.val, slot.dtype))
        return slots[-1]

    steps = [
        one if one.primitive.name == "pow" else one.replace(invars=list(map(lifted, one.invars))) for one in jaxpr.eqns
    ]
    results = list(map(lifted, jaxpr.outvars))
    if not 0 < len(slots) <= _MOST_LIFTED:
        return jaxpr, []
    return jaxpr.replace(invars=[*slots, *jaxpr.invars], eqns=steps, outvars=results), numbers


class Fingerprint(NamedTuple):
    digest: str
    opaque: tuple[Any, ...]  # Python objects that tracing does not look into, such as host callbacks


def fingerprint(jaxpr: Any) -> Fingerprint:
    digest = hashlib.sha256()
    opaque = []
    for part in _parts(jaxpr, _ORDERS):
        if isinstance(part, bytes):
            digest.update(part)
        else:
            opaque.append(part)
    return Fingerprint(digest.hexdigest(), tuple(opaque))


def _parts(jaxpr: Any, orders: int) -> Iterator[Any]:
    """The printed form, and what that hides: arrays, opaque objects, and a user's rules of differentiation."""
    text, addresses = _ADDRESS.subn("", str(jaxpr))
    yield text.encode()
    for equation in equations(jaxpr):
        if equation.primitive.name not in _RULES:
            for name, value in equation.params.items():
                if name == "callback" or (addresses and _is_opaque(value)):
                    yield value
        arrays = [atom.val for atom in equation.invars if isinstance(atom, Literal) and np.ndim(atom.val)]
        for inner in jax.tree.leaves(equation.params):
            arrays += getattr(inner, "consts", ())
        yield from map(_bytes, arrays)
        if orders and equation.primitive.name in _RULES and not _is_librarys_rule(equation):
            try:
                closed = _derivative(equation)
            except Exception as error:  # a rule may refuse, which matters only if a gradient is asked for
                yield type(error).__name__.encode()
            else:
                yield from (*map(_bytes, closed.consts), *_parts(closed.jaxpr, orders - 1))


def _is_opaque(parameter: Any) -> bool:
    return not any(jaxprs_in_params({"": parameter})) and bool(_ADDRESS.search(repr(parameter)))


def _derivative(equation: Any) -> Any:
    primitive = equation.primitive
    slots = [jax.ShapeDtypeStruct(one.aval.shape, one.aval.dtype) for one in equation.invars]
    varied = [place for place, slot in enumerate(slots) if jnp.issubdtype(slot.dtype, jnp.inexact)]
    varied = [place for place in varied if place >= equation.params.get("num_consts", 0)]

    def derivative(*inputs: Any) -> Any:
        def apply(values: dict[int, Any]) -> Any:
            given = [values.get(place, value) for place, value in enumerate(inputs)]
            outputs = primitive.bind(*given, **primitive.get_bind_params(equation.params))
            return [one for one in outputs if jnp.issubdtype(one.dtype, jnp.inexact)]

        outputs, backward = jax.vjp(apply, {place: inputs[place] for place in varied})
        return backward(outputs)

    return jax.make_jaxpr(derivative)(*slots)


def _is_librarys_rule(equation: Any) -> bool:
    rule = equation.params.get("jvp_jaxpr_fun") or equation.params["fwd_jaxpr_thunk"]
    return is_library_code(rule.debug_info.func_filename)


def _may_be_remembered(equation: Any) -> bool:
    inner = () if equation.primitive.name in _RULES else jaxprs_in_params(equation.params)
    is_users = any(not is_library_code(one.debug_info.func_filename) for one in inner)
    return is_users or equation.params.get("name") == "_piecewise"


def _bytes(array: Any) -> bytes:
    if isinstance(array, jax.core.Tracer):
        return str(next(_serial)).encode()
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()
