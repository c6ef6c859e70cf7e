"""The discounted integral of the reward over one step."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from sdeprob._runtime.arrays import Array, ArrayLike, polynomial
from sdeprob.simulation.loops import Loops

_SMALL_DECAY = 0.5  # below which the closed form would lose digits, and the series has them all
_EARLY_WEIGHT_SERIES = [(-1) ** k / math.factorial(k + 2) for k in range(14)]  # of `(exp(-z) - 1 + z) / z²`


class Discounting(NamedTuple):
    """The discount over a step, and the weights of the rewards at the step's two ends.

    With `z` the integral of the discount rate over it, a step of length `h` earns `h (early r₀ + late r₁)`. This rule
    takes the reward to be linear in time, so it is exact for a constant reward at any length of step.

    Attributes:
        factor: `exp(-z)`.
        early: `∫₀¹ exp(-z s) (1 - s) ds`.
        late: `∫₀¹ exp(-z s) s ds`.
    """

    factor: Array | float
    early: Array | float
    late: Array | float


def discounting(decay: ArrayLike, loops: Loops) -> Discounting:
    """Returns the discount and the weights for a step over which the discount rate has the integral `decay`.

    Both forms go by way of the mean discount over the step, which is `(1 - exp(-z)) / z = early + late`. Each gets a
    harmless argument where the other applies, so that no NaN reaches a gradient.
    """
    is_small = jnp.abs(decay) < _SMALL_DECAY
    small_decay = jnp.where(is_small, decay, 0)
    early = polynomial(_EARLY_WEIGHT_SERIES, small_decay)
    mean_discount = 1 - small_decay * early
    is_large = ~is_small
    by_series = Discounting(1 - small_decay * mean_discount, early, mean_discount - early)

    def in_closed_form(_: Discounting) -> Discounting:
        large_decay = jnp.where(is_small, 1, decay)
        factor = jnp.exp(-large_decay)
        mean_discount = (1 - factor) / large_decay
        late = (mean_discount - factor) / large_decay
        return Discounting(factor, mean_discount - late, late)

    return loops.only_where(is_large, in_closed_form, by_series)
