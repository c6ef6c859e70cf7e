"""The jumps that a user declares."""

import numbers
from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.dates import At
from sdeprob.problem.values import Function, coefficient, random_state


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


# MERGED:
# The running extremes that a user declares.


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


# MERGED:
# Events that bring their own behaviour, which only the path engine can follow.


class CustomEvent(eqx.Module):
    """All that this layer knows of `paths.events.protocol.Event`, which is the class to subclass."""


def declared_events(events: Any) -> tuple[At | Function, ...]:
    """A `Function` holds a custom event, so that its fields may be numbers, functions or anything else hashable."""
    listed = tuple(events) if isinstance(events, list | tuple) else (events,)
    if not all(isinstance(getattr(event, "original", event), At | CustomEvent) for event in listed):
        raise ModelError(f"events must be a list of instances, such as sp.At([1.0]); got {events!r}.")
    return tuple(Function(event) if isinstance(event, CustomEvent) else event for event in listed)


def refuse_custom_events(purpose: str, events: Any) -> None:
    for event in (one.original for one in events if isinstance(one, Function)):
        raise ModelError(
            f"{purpose} cannot follow the custom event {type(event).__name__}: take it out of events, "
            "or use sp.MonteCarlo() or Model.simulate."
        )
