"""The set of actions that a user declares."""

from typing import Any

import equinox as eqx
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.labels import Labels, in_one_order, in_order_of, labels_of, order_of
from sdeprob.errors import ModelError
from sdeprob.problem.values import Function, coefficient, numbers


class Interval(eqx.Module):
    """The set of all actions from `low` to `high`. A policy's action is clipped to it.

    Args:
        low: The least action. It is a number, an array, or a function of the state.
        high: The greatest action, in any of the same forms.
    """

    low: Array | Function
    high: Array | Function
    _labels: Labels = eqx.field(static=True, repr=False)

    def __init__(self, low: Any, high: Any):
        low, high = in_one_order(low, high)
        self._labels = labels_of(low) or labels_of(high)
        self.low = _stored_end("Interval's low", low)
        self.high = _stored_end("Interval's high", high)
        if isinstance(self.low, Function) or isinstance(self.high, Function) or is_traced(self.low, self.high):
            return  # the ends cannot be compared yet
        shapes_clash = self.low.ndim > 0 and self.high.ndim > 0 and self.low.shape != self.high.shape
        if shapes_clash or np.any(self.low > self.high):
            raise ModelError(f"Interval needs low <= high, with equal shapes; got {low!r} and {high!r}.")


def declared_actions(actions: object, labels: Labels = ()) -> Interval | Array | None:
    """Returns the stored form of a model's `actions`. Listed actions are stacked on the first axis of one array.

    An action whose entries have the state's `labels` is put in the state's order.
    """
    if isinstance(actions, Interval) and (order := order_of(actions._labels, labels)):
        return Interval(
            *(
                end if isinstance(end, Function) or not end.ndim else end[np.array(order)]
                for end in (actions.low, actions.high)
            )
        )
    if actions is None or isinstance(actions, Interval):
        return actions
    listed = numbers("actions", in_order_of(labels, actions))
    if listed.ndim == 0 or listed.size == 0:
        raise ModelError(f"actions must be a list of actions or an Interval; got {actions!r}.")
    return listed


def _stored_end(argument: str, value: object) -> Array | Function:
    """Checks one end of an `Interval`, and returns its stored form. `argument` names it in messages."""
    return coefficient(argument, value) if callable(value) else numbers(argument, value)
