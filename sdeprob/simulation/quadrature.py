"""The discounted integral of the reward over one step."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import ArrayLike

from sdeprob._runtime.arrays import polynomial
from sdeprob.simulation.loops import Loops

_SMALL = 0.5  # a decay below which the closed form would lose digits, and the series has them all
_SERIES = [(-1) ** k / math.factorial(k + 2) for k in range(14)]


class Discounting(NamedTuple):
    """The discount over a step, and `∫₀¹ exp(-decay s) (1 - s, s) ds`.

    The two integrals weigh the rewards at the step's ends, in a rule that is exact for a constant reward at any step.
    """

    factor: ArrayLike
    early: ArrayLike
    late: ArrayLike


def discounting(decay: ArrayLike, loops: Loops) -> Discounting:
    """`decay` is the integral of the discount rate over the step."""
    is_small = jnp.abs(decay) < _SMALL
    small = jnp.where(is_small, decay, 0)
    early = polynomial(_SERIES, small)
    mean = 1 - small * early

    def in_closed_form(_: Discounting) -> Discounting:
        large = jnp.where(is_small, 1, decay)
        factor = jnp.exp(-large)
        mean = (1 - factor) / large
        late = (mean - factor) / large
        return Discounting(factor, mean - late, late)

    return loops.only_where(~is_small, in_closed_form, Discounting(1 - small * mean, early, mean - early))
