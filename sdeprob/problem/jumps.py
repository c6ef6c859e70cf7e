"""The jumps that a user declares."""

from typing import Any

import equinox as eqx
import numpy as np

from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.values import coefficient, random_state


class Jumps(eqx.Module):
    """Adds `size` to the state at Poisson times, and pays `reward`. Each sees the state before the jump.

    Args:
        rate: The mean number of jumps in a unit of time: a number or a function.
        size: A number, a NumPyro distribution, or a function giving either. With no `on` it has the state's form.
        on: The name or index of the component that jumps.
        reward: A number, a distribution, or a function giving either. It may name `size`.

    Example:
        >>> claims = sp.Model(x0=0.0, jumps=[sp.Jumps(rate=2.0, reward=-1.5)], horizon=1.0)
        >>> print(f"{claims.evaluate_returns().mean():.1f}")
        -3.0
    """

    rate: Any
    size: Any
    reward: Any
    on: str | int | None = eqx.field(static=True)

    def __init__(self, rate: Any, size: Any = 0.0, on: str | int | None = None, reward: Any = 0.0):
        self.rate = coefficient("Jumps' rate", rate)
        if self.rate is None or (isinstance(self.rate, np.ndarray) and np.any(self.rate < 0)):
            raise ModelError(f"Jumps' rate must be at least 0; got {rate!r}.")
        self.size = random_state("Jumps' size", size)
        self.reward = values.reward("Jumps' reward", reward, may_be_random=True)
        self.on = on
