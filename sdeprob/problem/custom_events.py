"""Events that bring their own behaviour, which only the path engine can follow."""

from typing import Any

import equinox as eqx

from sdeprob.errors import ModelError
from sdeprob.problem.dates import At
from sdeprob.problem.values import Function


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
