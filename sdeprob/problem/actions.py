"""The set of actions that a user declares."""

from typing import Any

import equinox as eqx
import numpy as np

from sdeprob._runtime.arrays import is_traced
from sdeprob._runtime.labels import in_one_order
from sdeprob.errors import ModelError
from sdeprob.problem.values import Function, coefficient, numbers


class Interval(eqx.Module):
    """All actions from `low` to `high`: numbers, arrays or functions of the state.

    A policy's action is clipped to the interval.
    """

    low: Any
    high: Any

    def __init__(self, low: Any, high: Any):
        low, high = in_one_order(low, high)
        self.low = _end("Interval's low", low)
        self.high = _end("Interval's high", high)
        ends = (self.low, self.high)
        if is_traced(ends) or any(isinstance(end, Function) for end in ends):
            return
        if len({end.shape for end in ends} - {()}) > 1 or np.any(self.low > self.high):
            raise ModelError(f"Interval needs low <= high, with equal shapes; got {low!r} and {high!r}.")


def action_set(actions: Any) -> Any:
    """An `Interval`, or the listed actions stacked on a first axis."""
    if actions is None or isinstance(actions, Interval):
        return actions
    listed = numbers("actions", actions)
    if listed.ndim == 0 or listed.size == 0:
        raise ModelError(f"actions must be a list of actions or an Interval; got {actions!r}.")
    return listed


def _end(argument: str, value: Any) -> Any:
    return coefficient(argument, value) if callable(value) else numbers(argument, value)
