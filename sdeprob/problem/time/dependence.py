"""Which parts of a traced coefficient depend on the time and on parameters alone."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

from sdeprob._runtime.arrays import Array
from sdeprob._tracing.jaxprs import KINKS, needed_variables
from sdeprob.problem.tracing import Program, Traced

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_STAIRS = {"sign", "floor", "ceil", "round", "rem"}
# No chain of these makes a narrow feature, wherever a parameter enters it.
AFFINE = {"add", "add_any", "sub", "mul", "neg", "select_n", "dot_general", "reduce_sum", "cumsum", "copy", "gather"}
AFFINE |= {"reshape", "broadcast_in_dim", "squeeze", "slice", "dynamic_slice", "concatenate", "stack", "transpose"}
AFFINE |= {"convert_element_type", "pad", "rev", "scatter", "scatter-add", "unstack", "split", "stop_gradient"}
_TIME = "time"
_PATH = "path"
_UNKNOWN = "unknown"
_UNSEARCHED = "unsearched time"


class Dependence(NamedTuple):
    """Of one coefficient.

    Attributes:
        closed: Its jaxpr, with calls and branches written out.
        branching: The equations that choose a branch by the time.
        signals: The values that depend on time, as the rest of the coefficient receives them.
        shaping: The constants that may move a switch or a pulse.
        switching: Those that may move a jump.
    """

    closed: Any
    branching: list[Any]
    signals: list[Any]
    shaping: frozenset[int]
    switching: frozenset[int]


def unsearched(t: Array) -> Array:
    """The same time, in which no switch is looked for."""
    return checkpoint_name(t, _UNSEARCHED)


def dependence_of(traced: Traced, *, has_clocks: bool = False) -> Dependence:
    """A constant that is `None` is taken as unknown. With clocks, the state is taken to follow the time."""
    return _dependence(traced.program, tuple(constant is None for constant in traced.constants), has_clocks)


def values_in(closed: Any, inputs: list[Array], *, inlining: bool = False) -> Any:
    """Evaluates a jaxpr, and gives a function from each of its variables to its value."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(closed, "consts", ()), *inputs), strict=True))

    def read(atom: Any) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive = equation.primitive
        params = equation.params
        arguments = list(map(read, equation.invars))
        if inlining and primitive.name in _CALLS:
            outputs = _inlined(params.get("jaxpr") or params["call_jaxpr"], *arguments)
        elif inlining and primitive.name == "cond":
            branches = [_inlined(branch, *arguments[1:]) for branch in params["branches"]]
            outputs = [jax.lax.select_n(arguments[0], *options) for options in zip(*branches, strict=True)]
        else:
            outputs = primitive.bind(*arguments, **primitive.get_bind_params(params))
            outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return read


def branch_taken(equation: Any, read: Any) -> Array:
    """Whole numbers that change wherever one of the `branching` equations changes its branch."""
    name = equation.primitive.name
    inputs = list(map(read, equation.invars))
    output = read(equation.outvars[0])
    if name == "rem":
        return jnp.round((inputs[0] - output) / inputs[1])
    if name in ("reduce_max", "reduce_min"):
        return inputs[0] == jnp.expand_dims(output, equation.params["axes"])
    if name == "clamp":
        return jnp.sign(inputs[1] - output)
    if name in KINKS:
        return inputs[0] > (inputs[1] if len(inputs) > 1 else 0)
    whole = [read(one) for one in equation.outvars if name in _STAIRS or not _is_real(one)]
    return jnp.hstack([jnp.ravel(one) for one in whole])


def _inlined(closed: Any, *inputs: Array) -> list[Array]:
    return list(map(values_in(closed, list(inputs), inlining=True), getattr(closed, "jaxpr", closed).outvars))


def _is_real(atom: Any) -> bool:
    return jax.dtypes.issubdtype(atom.aval.dtype, jnp.inexact)


@functools.lru_cache(256)
def _dependence(program: Program, is_unknown: tuple[bool, ...], has_clocks: bool) -> Dependence:
    slots = [jax.ShapeDtypeStruct(slot.aval.shape, slot.aval.dtype) for slot in program.jaxpr.invars]
    with jax.enable_x64(True):
        closed = jax.make_jaxpr(functools.partial(_inlined, program.jaxpr))(*slots)
    jaxpr = closed.jaxpr
    needed = needed_variables(closed.jaxpr)
    given: list[set[Any]] = [{_PATH, _UNKNOWN} if unknown else {index} for index, unknown in enumerate(is_unknown)]
    given += [{_TIME}, {_TIME if has_clocks else _PATH}]
    sources = dict(zip(jaxpr.invars, given + [{_PATH, _UNKNOWN}] * len(slots), strict=False))

    def of(*atoms: Any) -> set[Any]:
        return set().union(*(sources.get(atom, ()) for atom in atoms if not isinstance(atom, Literal)))

    def follows_time(atom: Any) -> bool:
        return _TIME in of(atom) and _PATH not in of(atom)

    branching = []
    signals = dict[Any, None]()
    shaping = set()
    switching = set()
    is_smooth = True
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        found = of(*equation.invars)
        if name == "name" and equation.params["name"] == _UNSEARCHED:
            found = {_PATH, _UNKNOWN}
        sources |= dict.fromkeys(equation.outvars, found)
        if _TIME not in found or needed.isdisjoint(equation.outvars):
            continue
        reads_real = any(_TIME in of(atom) and _is_real(atom) for atom in equation.invars)
        gives_whole = name != "bitcast_convert_type" and not all(map(_is_real, equation.outvars))
        jumps = reads_real and (gives_whole or name in _STAIRS)
        branches = jumps or (reads_real and name in KINKS)
        if _PATH in found:
            signals |= dict.fromkeys(filter(follows_time, equation.invars))
            is_smooth &= not branches
            # Such a switch moves with the state. An edge near it still keeps a narrow window from being missed.
            branching += [equation] * (jumps and _UNKNOWN not in found)
            continue
        branching += [equation] * branches
        switching |= found if jumps else set()
        if jumps or not (name in AFFINE or (name == "div" and _TIME not in of(equation.invars[1]))):
            shaping |= found
    # Where it also depends on the state it is read at a few states, unless its branches would differ between them.
    if _TIME in (found := of(output := jaxpr.outvars[0])) and is_smooth and _UNKNOWN not in found:
        signals[output] = None
    numeric = [one for one in signals if not jax.dtypes.issubdtype(one.aval.dtype, jax.dtypes.extended)]
    return Dependence(closed, branching, numeric, frozenset(shaping - {_TIME}), frozenset(switching - {_TIME}))
