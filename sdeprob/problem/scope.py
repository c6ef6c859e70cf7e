"""The names that a user's function may ask for, and their values at a point."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sdeprob.errors import ModelError
from sdeprob.problem.binding import STATE, Scope
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.priors import Open
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function


def parameter_scope(model: Declaration) -> Scope:
    return given({name: _unwrapped(value) for name, value in model.params.items()})


def time_scope(model: Declaration, point: Point) -> Scope:
    tracked = {name: partial(_tracked, model, point, which) for which, name in enumerate(model._layout.tracked)}
    return {**given({"t": point.t}), **tracked, **parameter_scope(model)}


def state_scope(model: Declaration, point: Point) -> Scope:
    state = model._layout.unflatten(model._layout.wrapped(point.x))
    parts = state if isinstance(state, dict) else {}
    return {**given({STATE: state, "x": state, **parts}), **time_scope(model, point)}


def untracked_scope(model: Declaration, point: Point) -> Scope:
    return {name: value for name, value in state_scope(model, point).items() if name not in model._layout.tracked}


def track_scope(which: int, model: Declaration, point: Point) -> Scope:
    """One running extreme may follow those that are listed before it."""
    later = {name: partial(_not_yet, name) for name in model._layout.tracked[which:]}
    return {**state_scope(model, point), **later}


def policy_scope(model: Declaration, point: Point) -> Scope:
    hidden = {name: partial(_unseen, name) for name, value in model.params.items() if isinstance(value, Open)}
    return {**state_scope(model, point), **hidden, **given({"accrued": point.accrued, "discount": point.discount})}


def given(named: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    return {name: partial(lambda value: value, value) for name, value in named.items()}


def _tracked(model: Declaration, point: Point, which: int) -> Any:
    return point.x[model._layout.size + which] if point.tracked is None else point.tracked[which]


def _not_yet(name: str) -> None:
    raise ModelError(f"A function in track asks for {name!r}, and may name only those that are listed before it.")


def _unseen(name: str) -> None:
    raise ModelError(
        f"policy asks for {name!r}, which is uncertain, and no policy sees a path's draw of it. "
        "Give the policy a fixed parameter of its own."
    )


def _unwrapped(value: Any) -> Any:
    return value.original if isinstance(value, Function) else value.typical if isinstance(value, Open) else value
