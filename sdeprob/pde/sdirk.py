"""The step in time that every equation on a grid or a basis takes.

It is Alexander's (1977) two-stage diagonally implicit Runge-Kutta method, SDIRK2. That has order 2 and is L-stable, so
it damps the ripples that a kink would leave in Crank and Nicolson's method. Both stages solve a system of one form.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

GAMMA = 1 - math.sqrt(0.5)  # the share of the step that each stage takes implicitly
EXTRAPOLATION = 1 / GAMMA - 1  # the weight of the first stage's change in the source of the second

Values = TypeVar("Values", np.ndarray, jax.Array)


def sdirk2_step(solve_stage: Callable[[int, Values], Values], start: Values) -> Values:
    """Returns the solution of `dy/dt = f(t, y)` after one step of length `h` from `start`.

    `solve_stage(stage, source)` returns the `y` for which `y - GAMMA h f(t, y) = source`. For stage 0, `t` is the
    share `GAMMA` of the way through the step. For stage 1 it is the step's end.
    """
    first = solve_stage(0, start)
    return solve_stage(1, start + (first - start) * EXTRAPOLATION)
