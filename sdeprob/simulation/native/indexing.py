"""JAX's primitives that move elements about.

Each rule takes the form of its result, or a list of them if it has several, and then the primitive's inputs. Its
keyword arguments are the parameters that it knows.

A rule runs while the kernel is written. It says how to compute the element at one position, and `viewed` or `tabulated`
makes a tensor of that. A number after that function is the rough count of instructions for one element.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from sdeprob.simulation.native.program import Unsupported
from sdeprob.simulation.native.scalars import BOOL, Scalar, constant, maximum, minimum, where
from sdeprob.simulation.native.tensors import (
    MOST_IN_REGISTERS,
    Index,
    InMemory,
    InRegisters,
    Position,
    Tensor,
    TensorSpec,
    as_scalar,
    clamped,
    copied,
    fold,
    fold_cost,
    for_each,
    ravelled,
    scaled,
    tabulated,
    unravelled,
    viewed,
)

Axes = Sequence[int]
_MOST_SCATTERED = 2**12  # pairs of an element and an update, which are all compared
_MODES = (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)


def replaced(position: Position, axis: int, index: Index) -> Position:
    """Returns the position with another index along one axis."""
    return (*position[:axis], index, *position[axis + 1 :])


def _iota(result: TensorSpec, *, dtype: Any, shape: Axes, dimension: int) -> Tensor:
    return viewed(result, lambda position: as_scalar(result.code, position[dimension]).astype(result.dtype))


def _empty(result: TensorSpec, *, dtype: Any, shape: Axes) -> Tensor:
    """JAX leaves the elements unspecified, so zeros will do."""
    return viewed(result, lambda _: result.constant(0))


def _broadcast(result: TensorSpec, x: Tensor, *, shape: Axes, broadcast_dimensions: Axes) -> Tensor:
    # An index along an axis of length 1 is clamped to 0.
    return viewed(result, lambda position: x[tuple(position[axis] for axis in broadcast_dimensions)])


def _with_shape(result: TensorSpec, x: Tensor) -> Tensor:
    """Returns the same elements in another shape. They are copied only if they must first be put in row-major order."""
    if isinstance(x, InRegisters):
        return InRegisters(result, x.elements)
    # If only axes of length 1 come or go, each index carries over, and even an `OnDemand` tensor needs no copy.
    if [size for size in x.shape if size != 1] == [size for size in result.shape if size != 1]:

        def element(position: Position) -> Scalar:
            kept = (index for index, size in zip(position, result.shape, strict=True) if size != 1)
            return x[tuple(0 if size == 1 else next(kept) for size in x.shape)]

        return viewed(result, element)
    stored = x if isinstance(x, InMemory) else copied(x)
    return InMemory(stored.spec._replace(shape=result.shape), stored.address, is_input=stored.is_input)


def _reshape(result: TensorSpec, x: Tensor, *, new_sizes: Axes, dimensions: Axes | None) -> Tensor:
    if dimensions is not None:
        x = _transpose(x.spec._replace(shape=tuple(x.shape[axis] for axis in dimensions)), x, permutation=dimensions)
    return _with_shape(result, x)


def _squeeze(result: TensorSpec, x: Tensor, *, dimensions: Axes) -> Tensor:
    return _with_shape(result, x)


def _transpose(result: TensorSpec, x: Tensor, *, permutation: Axes) -> Tensor:
    return viewed(result, lambda position: x[tuple(position[axis] for axis in np.argsort(permutation))])


def _reverse(result: TensorSpec, x: Tensor, *, dimensions: Axes) -> Tensor:
    def element(position: Position) -> Scalar:
        for axis in dimensions:
            position = replaced(position, axis, scaled(position[axis], -1, x.shape[axis] - 1))
        return x[position]

    return viewed(result, element)


def _tile(result: TensorSpec, x: Tensor, *, reps: Axes) -> Tensor:
    """Along each axis, an element of the result is that of `x` at the remainder of its index by the length of `x`."""

    def element(position: Position) -> Scalar:
        sizes = zip(position, reps, x.shape, strict=True)
        return x[tuple(unravelled(index, (copies, size))[1] for index, copies, size in sizes)]

    return tabulated(result, element)


def _slice(result: TensorSpec, x: Tensor, *, start_indices: Axes, limit_indices: Axes, strides: Axes | None) -> Tensor:
    steps = strides or [1] * len(x.shape)
    return viewed(result, lambda position: x[tuple(map(scaled, position, map(int, steps), map(int, start_indices)))])


def _split(results: list[TensorSpec], x: Tensor, *, sizes: Axes, axis: int) -> list[Tensor]:
    def piece(result: TensorSpec, start: int) -> Tensor:
        return viewed(result, lambda position: x[replaced(position, axis, scaled(position[axis], 1, start))])

    return list(map(piece, results, itertools.accumulate(map(int, sizes), initial=0)))


def _unstack(results: list[TensorSpec], x: Tensor, *, axis: int) -> list[Tensor]:
    def piece(result: TensorSpec, index: int) -> Tensor:
        return viewed(result, lambda position: x[(*position[:axis], index, *position[axis:])])

    return list(map(piece, results, itertools.count()))


def _concatenate(result: TensorSpec, *pieces: Tensor, dimension: int) -> Tensor:
    """Joins the pieces along one axis: in registers if the result is small, and otherwise by copying each to memory."""
    starts = list(itertools.accumulate((piece.shape[dimension] for piece in pieces), initial=0))

    def placed(start: int, position: Position) -> Position:
        return replaced(position, dimension, scaled(position[dimension], 1, start))

    if result.size <= MOST_IN_REGISTERS:
        elements = {}
        for start, piece in zip(starts, pieces, strict=False):
            for position in np.ndindex(piece.shape):
                elements[placed(start, position)] = piece[position]
        return tabulated(result, elements.__getitem__)
    joined = InMemory(result)

    def copy(start: int, piece: Tensor, position: Position) -> None:
        joined[placed(start, position)] = piece[position]

    for start, piece in zip(starts, pieces, strict=False):
        for_each(result.code, piece.shape, functools.partial(copy, start, piece))
    return joined


def _stack(result: TensorSpec, *pieces: Tensor, axis: int) -> Tensor:
    shape = (*result.shape[:axis], 1, *result.shape[axis + 1 :])
    with_new_axis = [_with_shape(piece.spec._replace(shape=shape), piece) for piece in pieces]
    return _concatenate(result, *with_new_axis, dimension=axis)


def _pad(result: TensorSpec, x: Tensor, padding: Tensor, *, padding_config: Sequence[Axes]) -> Tensor:
    """For each axis, `padding_config` has the amounts of padding before, after and between the elements of `x`."""

    def element(position: Position) -> Scalar:
        is_inside = constant(result.code, True, BOOL)
        source = []
        for index, size, (before, _, between) in zip(position, x.shape, padding_config, strict=True):
            # Along this axis, element `k` of `x` lands at `before + k (between + 1)`. This solves that for `k`.
            offset = as_scalar(result.code, index) - before
            index_in_x = offset / (between + 1) if between else offset
            is_inside = is_inside & (offset >= 0) & (index_in_x < size)
            is_on_an_element = (index_in_x * (between + 1)).compare("eq", offset)
            is_inside = is_inside & is_on_an_element
            # In the padding there is no such element, so the nearest one is read, and `where` discards it.
            source.append(clamped(index_in_x, max(size - 1, 0)))
        return where(is_inside, x[tuple(source)], padding[()])

    return tabulated(result, element)


def _dynamic_slice(result: TensorSpec, x: Tensor, *starts: Tensor, slice_sizes: Axes) -> Tensor:
    corner = _corner(x, starts, result.shape)
    return tabulated(result, lambda position: x[tuple(map(_added, position, corner))])


def _dynamic_update(result: TensorSpec, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    """Each element comes from the update if the update's window covers it, and otherwise from `x`."""
    corner = _corner(x, starts, update.shape)

    def element(position: Position) -> Scalar:
        within = tuple(scaled(start, -1, index) for start, index in zip(corner, position, strict=True))
        is_updated = constant(result.code, True, BOOL)
        for index, size in zip(within, update.shape, strict=True):
            is_updated = is_updated & _is_between(as_scalar(result.code, index), size - 1)
        return where(is_updated, update[within], x[position])

    return tabulated(result, element, 4)


def _gather(
    result: TensorSpec,
    x: Tensor,
    starts: Tensor,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Axes,
    mode: lax.GatherScatterMode,
    fill_value: float | None,
    unique_indices: bool,
    indices_are_sorted: bool,
) -> Tensor:
    """Reads windows of `x`. One that is out of bounds is moved inside, or in the mode that fills gives `fill_value`."""
    windows = _IndexedWindows(x, starts, slice_sizes, mode, *dimension_numbers)

    def element(position: Position) -> Scalar:
        source, is_within = windows.locate(position)
        if mode != lax.GatherScatterMode.FILL_OR_DROP:
            return x[source]
        if fill_value is None:
            raise Unsupported("a gather that has no value to fill with")
        return where(is_within, x[source], np.asarray(fill_value).item())

    return tabulated(result, element, 4)


def _scatter(
    combine: Callable[[Scalar, Scalar], Scalar],
    result: TensorSpec,
    x: Tensor,
    starts: Tensor,
    updates: Tensor,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any,
    update_consts: Any,
    unique_indices: bool,
    indices_are_sorted: bool,
) -> Tensor:
    """Returns `x` with the updates applied in their order, each as `combine(old, update)`, as `x.at[i].add(u)` does.

    Each element looks through all the updates for its own, since lanes cannot write to different places. The work is
    the product of the two sizes, so a large scatter is left to XLA.
    """
    # A plain scatter has an `update_jaxpr` only for `.at[].apply`. In the others it is what `combine` already does.
    if combine is _overwritten and update_jaxpr is not None:
        raise Unsupported("a scatter that applies a function")
    if result.size * updates.spec.size > _MOST_SCATTERED:
        raise Unsupported("a large scatter")
    window_axes, dropped_axes, _, batch_axes, _ = dimension_numbers
    # A gather is told the sizes of its window. Here they are those of the updates' window axes, and 1 on other axes.
    lengths = (updates.shape[axis] for axis in window_axes)
    sizes = [1 if axis in (*dropped_axes, *batch_axes) else next(lengths) for axis in range(len(x.shape))]
    windows = _IndexedWindows(x, starts, sizes, mode, *dimension_numbers)

    def element(position: Position) -> Scalar:
        place = as_scalar(result.code, ravelled(position, x.shape))

        def step(number: Index, totals: Sequence[Scalar]) -> list[Scalar]:
            update = unravelled(number, updates.shape)
            target, is_within = windows.locate(update)
            is_target = as_scalar(result.code, ravelled(target, x.shape)).compare("eq", place)
            # As in XLA, an update that is out of bounds is dropped, unless the mode moves it inside.
            if mode != lax.GatherScatterMode.CLIP:
                is_target = is_target & is_within
            return [where(is_target, combine(totals[0], updates[update]), totals[0])]

        return fold(updates.spec.size, [x[position]], step, result.varies)[0]

    return tabulated(result, element, fold_cost(updates.spec.size, 4))


def _overwritten(old: Scalar, new: Scalar) -> Scalar:
    return new


class _IndexedWindows:
    """The windows of an array that a gather reads or a scatter writes, as StableHLO specifies them.

    A position in the gather's result, or in the scatter's updates, has `window_axes` that run within a window. Its
    other axes choose the window, whose first corner is then a row of `starts`.

    The last five arguments are the fields of JAX's dimension numbers, in their order. For `x[rows]` with a matrix `x`,
    each window is one row: `sizes` is `(1, width)`, the result's axis 1 is the window's, and axis 0 of `x` is both
    indexed and dropped.
    """

    def __init__(
        self,
        x: Tensor,
        starts: Tensor,
        sizes: Axes,
        mode: lax.GatherScatterMode,
        window_axes: Axes,
        dropped_axes: Axes,
        indexed_axes: Axes,
        batch_axes: Axes,
        batch_axes_of_starts: Axes,
    ):
        if mode not in _MODES:
            raise Unsupported(f"indexing in the mode {mode}")
        self._starts = starts
        self._last_corner = [length - size for length, size in zip(x.shape, sizes, strict=True)]
        kept_axes = [axis for axis in range(len(x.shape)) if axis not in (*dropped_axes, *batch_axes)]
        self._within_window = dict(zip(window_axes, kept_axes, strict=True))
        self._batched = dict(zip(batch_axes_of_starts, batch_axes, strict=True))
        self._indexed_axes = indexed_axes

    def locate(self, position: Position) -> tuple[Position, Scalar]:
        """Returns the position in the array once the window is moved inside it, and whether it was inside already."""
        window = tuple(index for axis, index in enumerate(position) if axis not in self._within_window)
        located: list[Index] = [0] * len(self._last_corner)
        for position_axis, axis in self._within_window.items():
            located[axis] = position[position_axis]
        for position_axis, axis in self._batched.items():
            located[axis] = window[position_axis]
        is_within = constant(self._starts.spec.code, True, BOOL)
        for column, axis in enumerate(self._indexed_axes):
            start = self._starts[(*window, column)]
            is_within = is_within & _is_between(start, self._last_corner[axis])
            located[axis] = _added(located[axis], clamped(start, self._last_corner[axis]))
        return tuple(located), is_within


def _corner(x: Tensor, starts: Sequence[Tensor], sizes: Axes) -> Position:
    """Returns the first corner of a window, moved so that all of the window is inside the array."""
    return tuple(clamped(start[()], length - size) for start, length, size in zip(starts, x.shape, sizes, strict=True))


def _added(first: Index, second: Index) -> Index:
    return scaled(first, 1, second)


def _is_between(index: Scalar, highest: int) -> Scalar:
    """Returns whether the index is from 0 to `highest`. A bound beyond the index's type would wrap, so it is capped."""
    return (index >= 0) & (index <= min(highest, np.iinfo(index.dtype).max))


RULES: dict[str, Callable[..., Any]] = {
    "iota": _iota,
    "empty": _empty,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "rev": _reverse,
    "tile": _tile,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "concatenate": _concatenate,
    "stack": _stack,
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "scatter": functools.partial(_scatter, _overwritten),
    "scatter-add": functools.partial(_scatter, operator.add),
    "scatter-sub": functools.partial(_scatter, operator.sub),
    "scatter-mul": functools.partial(_scatter, operator.mul),
    "scatter-max": functools.partial(_scatter, maximum),
    "scatter-min": functools.partial(_scatter, minimum),
}
