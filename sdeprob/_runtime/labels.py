"""Matching the entries of a pandas Series or DataFrame by their labels, and not by their positions.

Nothing here imports pandas, which is slow to import. The functions take any value, and leave those without labels as
they are.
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


def is_series(value: Any) -> bool:
    return is_pandas(value) and value.ndim == 1


def labels_of(value: Any, axis: int = 0) -> Labels:
    """Returns the labels along an axis as text, or `()` if there are none. Pandas' default 0, 1, 2, ... is none."""
    if isinstance(value, Labelled):
        return value.labels
    if not is_pandas(value):
        return ()
    labels = tuple(map(str, value.axes[axis]))
    return () if labels == _default_labels(len(labels)) else labels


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
        raise ModelError(f"{argument} has the labels {list(given)}, and the state has {list(wanted)}: use the same.")
    if isinstance(value, Labelled):
        return value.values if order is None else value.values[np.array(order)]
    return value if order is None else value.take(order, axis=axis % value.ndim)


def in_one_order(*values: Any) -> list[Any]:
    """Returns the values, with the rows of each Series or DataFrame in the order of the first such value.

    One whose row labels are not those of the first stays as it is.

    Callers go on to pair the rows by position, which would be wrong for two Series that are sorted differently.
    """
    first_index = next((value.index for value in values if is_pandas(value)), ())

    def reordered(value: Any) -> Any:
        if not is_pandas(value) or value.index.equals(first_index):
            return value
        order = order_of(value.index, first_index)
        return value if order is None else value.take(order)

    return [reordered(value) for value in values]


def entries_in_one_order(entries: Mapping[_Key, Any]) -> dict[_Key, Any]:
    """Applies `in_one_order` to the values of a dict."""
    return dict(zip(entries, in_one_order(*entries.values()), strict=True))


def columns_in_row_order(matrix: Any) -> Any:
    """Returns a DataFrame with its columns in the order of its rows, if both have the same labels."""
    if not is_pandas(matrix) or matrix.ndim != 2:
        return matrix
    order = order_of(matrix.columns, matrix.index)
    return matrix if order is None else matrix.take(order, axis=1)
