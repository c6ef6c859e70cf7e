"""The jumps, the running extremes and the custom events that a user declares. `dates.py` has the event `At`."""

import numbers
from collections.abc import Iterable
from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.dates import At
from sdeprob.problem.values import Function, coefficient, random_state


class Jumps(eqx.Module):
    """Adds `size` to the state at Poisson times, and pays `reward`. Each sees the state before the jump.

    An ending sees the overshoot, and a jump beyond a `Reflect` is paid for at once.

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


class Extreme(eqx.Module):
    """The base class of `Max` and `Min`.

    It follows a `function` of the state, or else a `component`. With neither, it follows the state's only component.
    Its `sign` is 1 for a maximum and -1 for a minimum.
    """

    function: Function | None
    component: str | int | None = eqx.field(static=True)

    sign: ClassVar[int]

    def __init__(self, of: Any = None):
        if not (of is None or callable(of) or isinstance(of, str | numbers.Integral)):
            raise ModelError(
                f"{type(self).__name__}'s of must be a component's name or index, or a function; got {of!r}."
            )
        if callable(of):
            self.function = Function(of)
            self.component = None
        else:
            self.function = None
            self.component = of


class Max(Extreme):
    """For a model's `track`: the highest value since the start, in continuous time.

    With `high` for the state's own maximum, the greatest drawdown is `Max(lambda x, high: high - x)`.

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


class CustomEvent(eqx.Module):
    """An event that brings its own behaviour, which only simulated paths can follow.

    This is all that this layer knows of `simulation.events.protocol.Event`, which is the class to subclass.
    """


def declared_events(events: Any) -> tuple[At | Function, ...]:
    """Returns the stored form of a model's `events`.

    A custom event is held in a `Function`, so that its fields may be numbers, functions or anything else hashable.
    """
    stored: list[At | Function] = []
    for event in values.as_tuple(events):
        bare_event = getattr(event, "original", event)  # `Model.replace` passes events in their stored form
        if not isinstance(bare_event, At | CustomEvent):
            raise ModelError(f"events must be a list of instances, such as sp.At([1.0]); got {events!r}.")
        stored.append(Function(event) if isinstance(event, CustomEvent) else event)
    return tuple(stored)


def refuse_custom_events(purpose: str, events: Iterable[At | Function]) -> None:
    """Raises a `ModelError` if any of these stored events is a custom one. `purpose` names what cannot follow it."""
    for event in events:
        if isinstance(event, Function):
            raise ModelError(
                f"{purpose} cannot follow the custom event {type(event.original).__name__}: take it out of events, "
                "or use sp.MonteCarlo() or Model.simulate."
            )
