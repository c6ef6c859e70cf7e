"""A law as sorted particles of equal mass, one row for each state, and what moves them."""

from typing import Protocol

import numpy as np

from sdeprob.solvers.bellman.operators import TransitionOperator

_ROUNDING = 1e-13


class Flow(Protocol):
    """Holds the particles at all points of a basis. `residual` is its largest miss of a target."""

    residual: float

    def sweep(self, operator: TransitionOperator) -> np.ndarray:
        """One step towards the operator's fixed point."""

    def step_back(self, operator: TransitionOperator) -> np.ndarray:
        """Move to the backed-up law, one transition earlier in time."""

    def read(self, returns: np.ndarray) -> np.ndarray:
        """The particles at other states, from draws of their backed-up law."""


def cell_means(draws: np.ndarray, count: int) -> np.ndarray:
    """The `count` particles nearest in W₂ to each row. Those that differ only by rounding are made equal."""
    means = np.sort(draws, axis=-1).reshape(len(draws), count, -1).mean(-1)
    is_new = np.diff(means, prepend=-np.inf) > _ROUNDING * abs(means)
    return np.take_along_axis(means, np.maximum.accumulate(is_new * np.arange(count), axis=-1), -1)
