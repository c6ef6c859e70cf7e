"""Honouring the labels of a pandas Series or DataFrame. Nothing here imports pandas."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.errors import ModelError

Labels = tuple[str, ...]


class Labelled(eqx.Module):
    """A Series as a pytree, until the state that it belongs to is known."""

    values: Array
    labels: Labels = eqx.field(static=True)


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def is_series(value: Any) -> bool:
    return is_pandas(value) and value.ndim == 1


def labels_of(value: Any, axis: int = 0) -> Labels:
    """As text. Those that only count 0, 1, 2, ... are none."""
    if isinstance(value, Labelled):
        return value.labels
    labels = tuple(map(str, value.axes[axis])) if is_pandas(value) else ()
    return () if labels == counted(len(labels)) else labels


def counted(size: int) -> Labels:
    return tuple(map(str, range(size)))


def order_of(given: Sequence[Any], wanted: Sequence[Any]) -> list[int] | None:
    """Where each wanted label is among the given ones, if both are the same distinct labels."""
    places = {label: place for place, label in enumerate(given)}
    is_same = len(places) == len(given) == len(wanted) and places.keys() == set(wanted)
    return [places[label] for label in wanted] if is_same and places else None


def aligned(argument: str, value: Any, wanted: Labels, axis: int = 0) -> Any:
    """A labelled value in the wanted order along one axis. With no labels wanted, whole numbers are indices."""
    if not (given := labels_of(value, axis)):
        return value
    values = value.values
    order = order_of(given, wanted or counted(len(given)))
    if order is None and wanted and given != wanted and not set(given).isdisjoint(wanted):
        raise ModelError(f"{argument} has the labels {list(given)}, and the state has {list(wanted)}: use the same.")
    if isinstance(value, Labelled):
        return values if order is None else values[np.array(order)]
    return value if order is None else value.take(order, axis=axis % value.ndim)


def in_one_order(*values: Any) -> list[Any]:
    """Each Series or DataFrame with its rows in the order of the first one, where both have the same labels."""
    first = next((value.index for value in values if is_pandas(value)), None)

    def reordered(value: Any) -> Any:
        if not is_pandas(value) or value.index.equals(first):
            return value
        order = order_of(value.index, first)  # type: ignore[arg-type]
        return value if order is None else value.take(order)

    return list(map(reordered, values))


def entries_in_one_order(entries: Mapping[Any, Any]) -> dict[Any, Any]:
    return dict(zip(entries, in_one_order(*entries.values()), strict=True))


def squared_up(matrix: Any) -> Any:
    """A DataFrame with its columns in the order of its rows."""
    order = order_of(matrix.columns, matrix.index) if is_pandas(matrix) and matrix.ndim == 2 else None
    return matrix if order is None else matrix.take(order, axis=1)
