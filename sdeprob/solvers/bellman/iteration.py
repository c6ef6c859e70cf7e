"""Iterating a Bellman backup to its fixed point."""

import math
from collections.abc import Callable

import numpy as np

_MOST_LIFETIMES = 100
_SLOWEST = 0.99  # the largest contraction factor that is believed


def fixed_point(
    backup: Callable[[np.ndarray], np.ndarray],
    values: np.ndarray,
    distance: Callable[[np.ndarray, np.ndarray], float],
    accuracy: float,
    lifetimes: float,
    least: float = 0.0,
) -> tuple[np.ndarray, float]:
    """The last values, and their distance from the fixed point if the changes go on shrinking as they did.

    Args:
        lifetimes: The time that one backup covers, over the mean discounted life of a path.
        least: The lifetimes to cover before it may stop.
    """
    last = remaining = math.inf
    for elapsed in np.arange(0, _MOST_LIFETIMES, lifetimes):
        before, values = values, backup(values)
        change = distance(values, before)
        contraction = np.clip(change / (last or math.inf), math.exp(-lifetimes), _SLOWEST)
        last, remaining = change, float(change * contraction / (1 - contraction))
        if not remaining >= accuracy and elapsed >= least:
            break
    return values, remaining
