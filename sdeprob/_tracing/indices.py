"""Evaluating a jaxpr while checking each index that a user's code takes.

`jax.experimental.checkify` with `index_checks` finds indices out of range too, but it would refuse sound models.
`tests/_tracing/test_unit_indices.py` shows two things that it lacks:

- It reports an entry that `jnp.where` then discards, as in `jnp.where(t < 0.5, table[index], 0)`. Here the entry is
  changed, to see whether the result depends on it.
- It reports an index for which the user has asked for `mode="clip"` or `mode="fill"`.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.lax import GatherScatterMode

from sdeprob._runtime.arrays import Array
from sdeprob._tracing.evaluation import bind_inline, evaluate
from sdeprob._tracing.jaxprs import AnyJaxpr
from sdeprob._tracing.loops import LOOPS, run_watched
from sdeprob._tracing.primitives import CALLS
from sdeprob._tracing.serial import bind_serially
from sdeprob._tracing.sources import is_library_code, source_of

_INDEXING = ("dynamic_slice", "dynamic_update_slice", "gather", "scatter")  # the beginnings of primitives' names
_INLINED = CALLS | {"cond"}
_MOST_TURNS_AFTER_A_MISREAD = 10_000


class IndexOutOfRange(NamedTuple):
    """The first index that is out of range. Each field is a scalar, or has an entry for each point that was tried."""

    lookup: Array  # the place of its equation in `indexing_equations`, or -1 if every index is in range
    value: Array  # the index, after JAX has added the size to a negative one
    size: Array  # of the axis
    matters: Array  # whether the result depends on what was read there


class _FirstMisread(NamedTuple):
    """The fields of `IndexOutOfRange` that are known while a jaxpr is being evaluated."""

    lookup: jax.Array
    value: jax.Array
    size: jax.Array
    later_turns: jax.Array  # how many bodies and conditions of loops have been evaluated since


class _RangeCheck(NamedTuple):
    """What one equation's indices were found to be."""

    value: jax.Array  # the first index that is out of range, or else the first of all
    size: jax.Array  # of its axis
    is_outside: jax.Array  # whether any is out of range
    is_affected: jax.Array  # for each entry of the equation's result: whether it comes from such an index


def indexing_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations in which a user's own code takes an index, without asking for it to be clipped.

    These are the equations whose indices `first_misread` checks, and `IndexOutOfRange.lookup` is a place among them. A
    read with `mode="fill"` is left out too, and so is all that lies inside a library's function.
    """
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in _INLINED or name in LOOPS:
            for body in jaxprs_in_params(equation.params):
                # A library's body of a loop, such as that of `lax.map`, calls the user's function.
                if name in LOOPS or not is_library_code(body.debug_info.func_filename):
                    yield from indexing_equations(body)
        elif name.startswith(_INDEXING):
            is_exempt = _allows_any_index(equation) or is_library_code(source_of(equation))
            if not is_exempt:
                yield equation


def _allows_any_index(equation: JaxprEqn) -> bool:
    """Returns whether the user chose what happens out of range. Dropping a write is JAX's default, and so no choice."""
    mode = equation.params.get("mode")
    # JAX has one mode for both: a read fills, which is taken for the user's choice, and a write is dropped.
    is_filled_read = equation.primitive.name == "gather" and mode == GatherScatterMode.FILL_OR_DROP
    return mode == GatherScatterMode.CLIP or is_filled_read


def first_misread(jaxpr: Jaxpr, inputs: Sequence[jax.Array]) -> IndexOutOfRange:
    """Returns the first index that is out of range for these inputs.

    To tell whether it matters, the jaxpr is evaluated twice more, with all that such indices give moved up and down.
    Both directions are needed, since a `maximum` or a comparison may hide a move in one of them.
    """
    places = {id(equation): place for place, equation in enumerate(indexing_equations(jaxpr))}
    none_yet = _FirstMisread(*jnp.array([-1, 0, 0, 0], int))
    (plain, *_), first = _evaluate_checking(places, 0, jaxpr, inputs, none_yet)
    (raised, *_), _ = _evaluate_checking(places, 1, jaxpr, inputs, none_yet)
    (lowered, *_), _ = _evaluate_checking(places, -1, jaxpr, inputs, none_yet)
    is_number = plain == plain  # NaN would differ from any result, even itself
    matters = (first.lookup >= 0) & ((jnp.array([raised, lowered]) != plain) & is_number).any()
    return IndexOutOfRange(first.lookup, first.value, first.size, matters)


def _evaluate_checking(
    places: Mapping[int, int], direction: int, jaxpr: AnyJaxpr, inputs: Sequence[jax.Array], first: _FirstMisread
) -> tuple[list[jax.Array], _FirstMisread]:
    """Returns the jaxpr's results, and the first misread, which stays `first` if that is one already.

    All that comes from an index out of range is moved up if `direction` is 1, or down if it is -1. With 0 nothing is
    moved. Every branch of a `cond` is evaluated and checked, but a move in one that is not taken leaves the result as
    it is. `places` has the place of each of the `indexing_equations`, by its `id`.
    """

    def checking_rule(equation: JaxprEqn, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        nonlocal first
        name = equation.primitive.name
        if name in LOOPS:
            watch = partial(_evaluate_checking, places, direction)
            outputs, first = run_watched(equation, arguments, watch, first, _is_worth_going_on)
            return outputs
        if name in _INLINED:
            return bind_inline(equation, arguments, checking_rule)
        outputs = bind_serially(equation, arguments)
        check = _check_range(equation, arguments) if id(equation) in places else None
        if check is None:
            return outputs
        this = _FirstMisread(*jnp.array([places[id(equation)], check.value, check.size, 0], int))
        is_first = check.is_outside & (first.lookup < 0)
        first = _FirstMisread(*jnp.where(is_first, jnp.array(this), jnp.array(first)))
        if direction == 0:
            return outputs
        (output,) = outputs
        return [jnp.where(check.is_affected, _moved(output, direction), output)]

    outputs = evaluate(jaxpr, inputs, checking_rule)
    return outputs, first._replace(later_turns=first.later_turns + (first.lookup >= 0))


def _is_worth_going_on(first: _FirstMisread) -> jax.Array:
    """Returns whether a `while` may take another turn. One that reads a wrong entry may otherwise never end."""
    return first.later_turns < _MOST_TURNS_AFTER_A_MISREAD


def _moved(values: jax.Array, direction: int) -> jax.Array:
    """Returns other values of the same dtype. The move exceeds their size, so no rounding can lose it."""
    if values.dtype == bool:
        return ~values
    return (values + direction * (1 + 2 * abs(values))).astype(values.dtype)


def _check_range(equation: JaxprEqn, arguments: Sequence[jax.Array]) -> _RangeCheck | None:
    """Compares the equation's indices with their range, or returns `None` if it takes no index."""
    indices, sizes, slice_lengths = _indices_and_axes(equation, arguments)
    if not indices.size:
        return None
    # An index is the start of a slice, and the whole slice must fit within the axis.
    is_outside = (indices < 0) | (indices > sizes - slice_lengths)
    # A gather reads one slice for each row of indices, so only some may be affected. Other results count as a whole.
    # `offset_dims` are the axes of a gather's result that run within a slice, over which a row's flag is broadcast.
    if equation.primitive.name == "gather":
        is_affected = jnp.expand_dims(is_outside.any(-1), equation.params["dimension_numbers"].offset_dims)
    else:
        is_affected = is_outside.any()
    first = is_outside.argmax()
    size = jnp.broadcast_to(sizes, indices.shape).ravel()[first]
    return _RangeCheck(indices.ravel()[first], size, is_outside.any(), is_affected)


def _indices_and_axes(equation: JaxprEqn, arguments: Sequence[jax.Array]) -> tuple[jax.Array, np.ndarray, np.ndarray]:
    """Returns the indices at which slices start, the size of each indexed axis, and the slices' length along it.

    The last axis of the indices runs over the indexed axes. The first argument is always the array that is indexed:

        dynamic_slice           (array, *starts), with one start for each axis
        dynamic_update_slice    (array, update, *starts)
        gather                  (array, indices), with one row of indices for each slice
        scatter, scatter-add…   (array, indices, updates)

    A scatter's slices are taken to have the length 1, so only their starts are checked.
    """
    name = equation.primitive.name
    params = equation.params
    shape = np.array(arguments[0].shape, int)
    if name == "dynamic_slice":
        return jnp.array(arguments[1:]), shape, np.array(params["slice_sizes"], int)
    if name == "dynamic_update_slice":
        return jnp.array(arguments[2:]), shape, np.array(arguments[1].shape, int)
    if name == "gather":
        axes = list(params["dimension_numbers"].start_index_map)
        return jnp.asarray(arguments[1]), shape[axes], np.array(params["slice_sizes"], int)[axes]
    axes = list(params["dimension_numbers"].scatter_dims_to_operand_dims)
    return jnp.asarray(arguments[1]), shape[axes], np.ones(len(axes), int)
