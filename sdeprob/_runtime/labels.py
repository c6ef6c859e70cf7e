"""Matching the entries of pandas and xarray objects by their labels, and not by their positions.

Nothing here imports either, since they are slow to import. The functions take any value, and leave those without labels
as they are. A DataArray with one or two dimensions is treated as the Series or the DataFrame that `as_pandas` gives.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, TypeVar

import equinox as eqx
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.errors import ModelError

Labels = tuple[str, ...]
_Key = TypeVar("_Key")


class Labelled(eqx.Module):
    """Holds a Series as a pytree, until the state that it belongs to is known.

    A model is a pytree, and JAX cannot take a Series apart. The labels are kept so that `aligned` can later put the
    values in the order of the state's components.
    """

    values: Array
    labels: Labels = eqx.field(static=True)


def is_pandas(value: object) -> bool:
    return hasattr(value, "iloc")


def is_data_array(value: object) -> bool:
    return hasattr(value, "isel") and hasattr(value, "dtype")


def as_pandas(value: Any) -> Any:
    """Returns a DataArray with one or two dimensions as a Series or a DataFrame, and any other value as it is."""
    return value.to_pandas() if is_data_array(value) and value.ndim in (1, 2) else value


def is_series(value: Any) -> bool:
    return is_pandas(value) and value.ndim == 1


def labels_of(value: Any, axis: int = 0) -> Labels:
    """Returns the labels along an axis as text, or `()` if there are none. Pandas' default 0, 1, 2, ... is none."""
    if isinstance(value, Labelled):
        return value.labels
    if is_data_array(value) and value.ndim:
        labels = tuple(map(str, value.get_index(value.dims[axis])))
    elif is_pandas(value):
        labels = tuple(map(str, value.axes[axis]))
    else:
        return ()
    return () if labels == _default_labels(len(labels)) else labels


def labels_by_axis(value: Any) -> tuple[Labels, ...]:
    """Returns the labels of each axis of a pandas object or a DataArray, and `()` for any other value."""
    if not is_pandas(value) and not is_data_array(value):
        return ()
    return tuple(labels_of(value, axis) for axis in range(value.ndim))


def with_labels_last(value: Any, wanted: Collection[str]) -> Any:
    """Returns a batch of vectors with the axis that has the wanted labels last, wherever that axis was."""
    has_them = [bool(wanted) and set(wanted) <= set(labels) for labels in labels_by_axis(value)]
    if not any(has_them) or has_them[-1]:
        return value
    return value.T if is_pandas(value) else value.transpose(..., value.dims[has_them.index(True)])


def _default_labels(size: int) -> Labels:
    return tuple(map(str, range(size)))


def order_of(given: Collection[Hashable], wanted: Collection[Hashable]) -> list[int] | None:
    """Returns the position of each wanted label among the given ones.

    The result is `None` unless both hold the same labels, at least one, and each of them once.

    For example, `order_of("cab", "abc")` is `[1, 2, 0]`: indexing by it puts the given entries in the wanted order.
    """
    positions = {label: position for position, label in enumerate(given)}
    are_distinct = len(positions) == len(given) == len(wanted)
    if positions and are_distinct and positions.keys() == set(wanted):
        return [positions[label] for label in wanted]
    return None


def aligned(argument: str, value: Any, wanted: Labels, axis: int = 0) -> Any:
    """Returns a labelled value with one axis in the order of the wanted labels. A `Labelled` becomes its array.

    If no labels are wanted, labels that are whole numbers count as indices. Labels that have nothing in common with
    the wanted ones are ignored, and a partial match is an error that names `argument`.
    """
    given = labels_of(value, axis)
    if not given:
        return value
    order = order_of(given, wanted or _default_labels(len(given)))
    # Labels that repeat have no `order`, but need none if they are already the wanted ones.
    if order is None and given != wanted and not set(given).isdisjoint(wanted):
        raise ModelError(f"{argument} has the labels {list(given)}, and the model has {list(wanted)}: use the same.")
    if isinstance(value, Labelled):
        return value.values if order is None else value.values[np.array(order)]
    if order is None:
        return value
    return value.isel({value.dims[axis]: order}) if is_data_array(value) else value.take(order, axis=axis % value.ndim)


def in_order_of(labels: Labels, value: Any) -> Any:
    """Returns the value, with each axis that has exactly these labels put in their order."""
    for axis, given in enumerate(labels_by_axis(value)):
        if order_of(given, labels) is not None:
            value = aligned("", value, labels, axis)
    return value


def aligned_with(argument: str, value: Any, wanted: tuple[Labels, ...]) -> Any:
    """Returns a new value of a parameter, with its last axes in the order of the labels that the old value's had."""
    if len(labels_by_axis(value)) < len(wanted):
        return value
    if len(wanted) == 1 or len(set(map(frozenset, wanted))) == len(wanted):  # the labels then tell the axes apart
        for labels in wanted if all(wanted) else ():
            value = with_labels_last(value, labels)
    for axis, labels in enumerate(wanted, -len(wanted)):
        if labels:
            value = aligned(argument, value, labels, axis)
    return value


def in_one_order(*values: Any) -> list[Any]:
    """Returns the values, with the rows of each Series or DataFrame in the order of the first such value.

    One whose row labels are not those of the first stays as it is.

    Callers go on to pair the rows by position, which would be wrong for two Series that are sorted differently.
    """
    values = tuple(map(as_pandas, values))
    first_index = next((index for index in map(_row_index, values) if index is not None), ())

    def reordered(value: Any) -> Any:
        index = _row_index(value)
        order = None if index is None or index.equals(first_index) else order_of(index, first_index)
        if order is None:
            return value
        return value.take(order) if is_pandas(value) else value[order]

    return [reordered(value) for value in values]


def _row_index(value: Any) -> Any:
    """Returns the index of the first axis, or `None` for a value that has no labels."""
    if is_data_array(value) and value.ndim:
        return value.get_index(value.dims[0])
    return value.index if is_pandas(value) else None


def entries_in_one_order(entries: Mapping[_Key, Any]) -> dict[_Key, Any]:
    """Applies `in_one_order` to the values of a dict."""
    return dict(zip(entries, in_one_order(*entries.values()), strict=True))


def columns_in_row_order(matrix: Any) -> Any:
    """Returns a DataFrame with its columns in the order of its rows, if both have the same labels."""
    matrix = as_pandas(matrix)
    if not is_pandas(matrix) or matrix.ndim != 2:
        return matrix
    order = order_of(matrix.columns, matrix.index)
    return matrix if order is None else matrix.take(order, axis=1)
