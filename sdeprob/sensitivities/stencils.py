"""Differences through seven evenly spaced points, with their error from those through five."""

import functools
import math
from typing import NamedTuple

import numpy as np

from sdeprob.errors import SolverError
from sdeprob.sensitivities.inputs import Bumps, Input

_POINTS, _CENTRED = 7, 3
_MOST_HALVINGS = 24


class Stencil(NamedTuple):
    bump: float
    below: int = _CENTRED  # how many of its points are below the number itself

    @classmethod
    def fitting(cls, bumps: Bumps, one: Input, bump: float) -> "Stencil":
        """With valid points. One side alone is far noisier, so a centred stencil may be up to eight times as narrow."""
        for halvings in range(_MOST_HALVINGS):
            options = [cls(bump / 2**halvings)]
            options += [cls(bump / 2 ** (halvings - 3), below) for below in (0, _POINTS - 1)] * (halvings >= 3)
            for option in options:
                if all(bumps.moved(one, by) for by in option.moves[[0, -1]]):
                    return option
        raise SolverError(f"wrt names {one.label!r}, and the model is not valid on either side of its value.")

    @property
    def moves(self) -> np.ndarray:
        return self.bump * (np.arange(_POINTS) - self.below)

    @property
    def weights(self) -> np.ndarray:
        """`[kind, order, point]`. The kinds give the derivative, its error, and what a kink would add to that."""
        return _weights(self.below) / self.bump ** np.array([1, 2])[:, None]


@functools.cache
def _weights(below: int) -> np.ndarray:
    offsets = np.arange(_POINTS) - below

    def through(count: int) -> np.ndarray:
        used, weights = np.argsort(abs(offsets), kind="stable")[:count], np.zeros((2, _POINTS))
        weights[:, used] = np.linalg.inv(np.vander(offsets[used], increasing=True))[1:3] * [[1], [2]]
        return weights

    # Centred differences of odd order cannot see a kink at the centre. For |x| the sixth difference is 12.
    sixth = np.array([(-1) ** point * math.comb(6, point) for point in range(_POINTS)]) / 12
    return np.array([through(7), through(7) - through(5), [sixth * (below == _CENTRED), 0 * sixth]])
