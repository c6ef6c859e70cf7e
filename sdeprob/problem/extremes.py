"""The running extremes that a user declares."""

import numbers
from typing import Any, ClassVar

import equinox as eqx

from sdeprob.errors import ModelError
from sdeprob.problem.values import Function


class Extreme(eqx.Module):
    function: Function | None
    component: str | int | None = eqx.field(static=True)

    sign: ClassVar[int]

    def __init__(self, of: Any = None):
        if not (of is None or callable(of) or isinstance(of, str | numbers.Integral)):
            raise ModelError(
                f"{type(self).__name__}'s of must be a component's name or index, or a function; got {of!r}."
            )
        self.function, self.component = (Function(of), None) if callable(of) else (None, of)


class Max(Extreme):
    """For a model's `track`: the highest value since the start, in continuous time.

    Args:
        of: A component's name or index, or a function of the state and of earlier names in `track`.

    Example:
        >>> peak = sp.Model(x0=0, diffusion=1, track={"top": sp.Max()}, horizon=1, terminal_reward=lambda top: top)
        >>> print(f"{peak.evaluate_returns().mean():.1f}")
        0.8
    """

    sign = 1


class Min(Extreme):
    """For a model's `track`: the lowest value since the start, in continuous time.

    Args:
        of: As for `Max`. By default it is the only component.
    """

    sign = -1
