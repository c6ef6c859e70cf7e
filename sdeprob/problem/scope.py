"""The names that a user's function may ask for, and their values at a point.

Each kind of function has its scope: a correlation sees only parameters, a boundary's level also sees the time, and a
drift sees the state too. `binding.evaluate` calls a function with the names that it picks from its scope.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn, Protocol

from sdeprob._runtime.arrays import Array
from sdeprob.errors import ModelError
from sdeprob.problem.binding import STATE, Scope
from sdeprob.problem.priors import Open
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function


class ScopeSource(Protocol):
    """What a scope reads of a model. A policy or a stopping rule keeps its own copy of just these."""

    @property
    def params(self) -> Mapping[str, Any]: ...

    @property
    def _layout(self) -> Layout: ...


def parameter_scope(model: ScopeSource) -> Scope:
    """Returns a scope of the parameters alone."""
    return given({name: unwrapped(value) for name, value in model.params.items()})


def time_scope(model: ScopeSource, point: Point) -> Scope:
    """Returns a scope of `t`, the running extremes and the parameters."""
    extremes = {
        name: partial(_running_extreme, model._layout, point, index) for index, name in enumerate(model._layout.tracked)
    }
    return {**given({"t": point.t}), **extremes, **parameter_scope(model)}


def state_scope(model: ScopeSource, point: Point) -> Scope:
    """Returns `time_scope` with the state added: as a whole under `x`, and if it is a dict also under each key."""
    layout = model._layout
    state = layout.unflatten(layout.wrapped(point.x))
    parts = state if isinstance(state, dict) else {}
    return {**given({STATE: state, "x": state, **parts}), **time_scope(model, point)}


def untracked_scope(model: ScopeSource, point: Point) -> Scope:
    """Returns `state_scope` without the running extremes.

    It serves the functions to which the generator is applied, whose points have a time and a state alone.
    """
    return {name: value for name, value in state_scope(model, point).items() if name not in model._layout.tracked}


def track_scope(which: int, model: ScopeSource, point: Point) -> Scope:
    """Returns the scope of the running extreme with the index `which`. It may name only those listed before it."""
    refused = {name: partial(_refuse_later_extreme, name) for name in model._layout.tracked[which:]}
    return {**state_scope(model, point), **refused}


def policy_scope(model: ScopeSource, point: Point) -> Scope:
    """Returns `state_scope` with `accrued` and `discount` added. Naming an uncertain parameter is an error."""
    refused = {
        name: partial(_refuse_uncertain_parameter, name)
        for name, value in model.params.items()
        if isinstance(value, Open)
    }
    history = given({"accrued": point.accrued, "discount": point.discount})
    return {**state_scope(model, point), **refused, **history}


def given(named: Mapping[str, Any]) -> dict[str, Callable[[], Any]]:
    """Returns a scope of values that are known already.

    Each is wrapped in a function, since a `Scope` computes a value only when it is asked for.
    """
    return {name: partial(_identity, value) for name, value in named.items()}


def unwrapped(parameter: Any) -> Any:
    """Returns a stored parameter as the user's functions see it.

    While a coefficient is traced, the `typical` value of an `Open` is an input of its jaxpr. So a path's own draw takes
    its place later.
    """
    if isinstance(parameter, Function):
        return parameter.original
    if isinstance(parameter, Open):
        return parameter.typical
    return parameter


def _identity(value: object) -> object:
    return value


def _running_extreme(layout: Layout, point: Point, index: int) -> Array:
    if point.tracked is None:  # on a grid, the running extremes follow the state in `x`
        return point.x[layout.size + index]
    return point.tracked[index]


def _refuse_later_extreme(name: str) -> NoReturn:
    raise ModelError(f"A function in track asks for {name!r}, and may name only those that are listed before it.")


def _refuse_uncertain_parameter(name: str) -> NoReturn:
    raise ModelError(
        f"policy asks for {name!r}, which is uncertain, and no policy sees a path's draw of it. "
        "Give the policy a fixed parameter of its own."
    )
