"""Finding an index that is out of range. JAX reads the nearest entry instead, or drops the write."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params
from jax.extend.source_info_util import summarize

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.compiling import jit
from sdeprob._tracing.fingerprints import is_library_code
from sdeprob.errors import ModelError
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Program, Traced

_CALLS = ("jit", "closed_call", "custom_jvp_call", "checkpoint", "remat2", "cond")
_SCATTERED = 256  # points at which a coefficient is tried before any path is known


class Misread(NamedTuple):
    """The first index that is out of range."""

    lookup: Array  # its place in `lookups_of`, or -1 if there is none
    value: Array
    size: Array
    matters: Array  # whether the coefficient depends on what was read there


def lookups_of(program: Program) -> list[Any]:
    """The equations in which a user's own code takes an index, without asking for it to be clipped."""
    return list(_lookups(program.jaxpr))


def misread(traced: Traced, problem: FullProblem, t: Array, x: Array, key_data: Array, mark: Array = None) -> Misread:
    program = traced.program
    found = list[Misread]()
    slots = program.jaxpr.invars[len(traced.constants) + 5 :]
    inputs = traced.inputs(problem.point(t, x), *[key_data, mark][: len(slots)])
    plain, *others = (_evaluate(program.jaxpr, inputs, lookups_of(program), sign, found)[0] for sign in (0, 1, -1))
    lookups, values, sizes, is_outside = (jnp.array(column) for column in zip(*found, strict=True))
    first = is_outside.argmax()
    matters = is_outside.any() & ((jnp.array(others) != plain) & (plain == plain)).any()
    return Misread(jnp.where(is_outside.any(), lookups[first], -1), values[first], sizes[first], matters)


def check_at(traced: Traced, problem: FullProblem, times: Array, states: Array) -> None:
    if lookups_of(traced.program):
        refuse(traced, _at_points(traced, problem, times, states, np.zeros(len(times), np.int32)), times)


def check_fixed_indices(problem: FullProblem, start: Array) -> None:
    """Those that are out of range in every state, at all times or on a date."""
    for traced in problem.coefficients:
        if lookups_of(traced.program) and not is_traced(traced, problem.t0, problem.horizon, start):
            found = scattered(traced, problem, start)
            if (found.lookup >= 0).all() and np.ptp(found.value) == 0:
                refuse(traced, found, None)


def check_dates(problem: FullProblem, start: Array, end: float) -> None:
    """An index that is out of range on a date, whatever the state."""
    for dated in problem.dated:
        first, times = dated.schedule.between(float(problem.t0), end)
        comes = (times > problem.t0) & (times <= end + 1e-12 * abs(end))
        times = times[comes]
        marks = dated.schedule.index(first + np.flatnonzero(comes)).astype(np.int32)
        for traced in (part.draw for part in (dated.reward, dated.update) if part and len(times)):
            if lookups_of(traced.program):
                states = (np.tile(state, (len(times), 1)) for state in (start, 3 * start + 7.3))
                one, other = (_at_points(traced, problem, times, each, marks) for each in states)
                is_fixed = (one.lookup == other.lookup) & (one.value == other.value)
                refuse(traced, one._replace(matters=is_fixed & (one.matters | other.matters)), times)


def scattered(traced: Traced, problem: FullProblem, start: Array) -> Misread:
    """At points of every size about the start."""
    rng = np.random.default_rng(0)
    sizes = np.geomspace(1e-3, 1e6, _SCATTERED)
    states = start + sizes[:, None] * (1 + abs(start)) * rng.normal(size=(_SCATTERED, len(start)))
    span = 1e6 if problem.horizon is None else problem.horizon - problem.t0
    times = problem.t0 + span * np.linspace(1e-9, 1 - 1e-9, _SCATTERED)
    return _at_points(traced, problem, times, states, np.arange(_SCATTERED, dtype=np.int32))


def refuse(traced: Traced, found: Misread, times: Array | None) -> None:
    for at in np.flatnonzero(found.matters)[:1]:
        lookup, value, size, _ = (np.ravel(part)[at] for part in found)
        place = os.path.basename(summarize(lookups_of(traced.program)[lookup].source_info)).partition(" (")[0]
        when = "" if times is None else f" at t = {np.ravel(times)[at]:.4g}"
        raise ModelError(
            f"{traced.program.argument} takes the index {value - size if value < 0 else value} of an axis of {size} "
            f"entries{when}, in {place}. Lengthen the array, or if the last entry is meant to hold, jnp.clip the index."
        )


def _at_points(traced: Traced, problem: FullProblem, times: Array, states: Array, marks: Array) -> Misread:
    with jax.core.eval_context():
        known = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype) if is_traced(leaf) else leaf, problem)
        return jax.tree.map(np.asarray, _compiled(traced, known, times, states, marks))


@jit
def _compiled(traced: Traced, problem: FullProblem, times: Array, states: Array, marks: Array) -> Misread:
    def at(t: Array, x: Array, mark: Array) -> Misread:
        slot = traced.program.jaxpr.invars[-1].aval
        return misread(traced, problem, t, x, jnp.full(2, mark, np.uint32), jnp.full(slot.shape, mark))

    return jax.vmap(at)(times, states, marks)


def _lookups(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        mode = equation.params.get("mode")
        if name in _CALLS:
            for inner in jaxprs_in_params(equation.params):
                yield from () if is_library_code(inner.debug_info.func_filename) else _lookups(inner)
        elif name.startswith(("dynamic_slice", "dynamic_update_slice", "gather", "scatter")):
            is_meant = mode == lax.GatherScatterMode.CLIP or (
                name == "gather" and mode == lax.GatherScatterMode.FILL_OR_DROP
            )
            yield from () if is_meant or is_library_code(summarize(equation.source_info)) else [equation]


def _evaluate(closed: Any, inputs: list[Array], lookups: list[Any], sign: int, found: list[Misread]) -> list[Array]:
    """With all that comes from an index out of range changed, upwards or downwards."""
    jaxpr = getattr(closed, "jaxpr", closed)
    places = {id(one): place for place, one in enumerate(lookups)}
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(closed, "consts", ()), *inputs), strict=True))

    def read(atom: Any) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive = equation.primitive
        params = equation.params
        arguments = list(map(read, equation.invars))
        if primitive.name == "cond":
            branches = [_evaluate(branch, arguments[1:], lookups, sign, found) for branch in params["branches"]]
            outputs = [lax.select_n(arguments[0], *options) for options in zip(*branches, strict=True)]
        elif primitive.name in _CALLS:
            outputs = _evaluate(params.get("jaxpr") or params["call_jaxpr"], arguments, lookups, sign, found)
        else:
            outputs = primitive.bind(*arguments, **primitive.get_bind_params(params))
            outputs = outputs if primitive.multiple_results else [outputs]
        if id(equation) in places and (checked := _range_of(equation, arguments)):
            found.append(Misread(places[id(equation)], *checked[:3]))
            (output,) = outputs
            is_outside = checked[3]
            changed = ~output if output.dtype == bool else (output + sign * (1 + 2 * abs(output))).astype(output.dtype)
            outputs = [jnp.where(is_outside, changed, output)] if sign else outputs
        values.update(zip(equation.outvars, outputs, strict=True))
    found += [] if found else [Misread(-1, 0, 0, False)]
    return list(map(read, jaxpr.outvars))


def _range_of(equation: Any, arguments: list[Array]) -> tuple[Array, Array, Array, Array] | None:
    """The worst index, its axis's size, whether that is out of range, and which entries of the result it reaches."""
    name = equation.primitive.name
    params = equation.params
    shape = np.array(arguments[0].shape, int)
    if name.startswith("dynamic"):
        lengths = params["slice_sizes"] if name == "dynamic_slice" else arguments[1].shape
        indices = jnp.array(arguments[len(arguments) - len(shape) :])
        last = shape - np.array(lengths, int)
    else:
        numbers = params["dimension_numbers"]
        axes = list(numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims)
        lengths = np.array(params["slice_sizes"], int)[axes] if name == "gather" else 1
        indices, shape, last = jnp.asarray(arguments[1]), shape[axes], shape[axes] - lengths
    if not indices.size:
        return None
    is_outside = (indices < 0) | (indices > last)
    worst = is_outside.argmax()
    reached = is_outside.any()
    if name == "gather":
        reached = jnp.expand_dims(is_outside.any(-1), numbers.offset_dims)
    return indices.ravel()[worst], jnp.broadcast_to(shape, indices.shape).ravel()[worst], is_outside.any(), reached
