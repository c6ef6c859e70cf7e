"""The names that a user's function may ask for, and their values at a point."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp

from sdeprob.arrays import Array, as_float
from sdeprob.errors import ModelError
from sdeprob.problem.actions import Interval
from sdeprob.problem.binding import STATE, Scope, evaluate
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function, is_distribution


def parameter_scope(model: Declaration) -> Scope:
    return _given({name: _unwrapped(value) for name, value in model.params.items()})


def time_scope(model: Declaration, point: Point) -> Scope:
    return {**_given({"t": point.t}), **parameter_scope(model)}


def state_scope(model: Declaration, point: Point) -> Scope:
    state = model._layout.unflatten(point.x)
    parts = state if isinstance(state, dict) else {}
    return {**_given({STATE: state, "x": state, **parts}), **time_scope(model, point)}


def coefficient_scope(model: Declaration, point: Point) -> Scope:
    """Everything, with the action chosen by the model's policy."""
    if model.actions is None and model.policy is None:
        return state_scope(model, point)
    return {**state_scope(model, point), "action": partial(policy_action, model, point)}


def policy_action(model: Declaration, point: Point) -> Array:
    """The policy's action. With no policy it is any allowed action, which serves to check shapes."""
    scope, actions = state_scope(model, point), model.actions
    example: Array
    if isinstance(actions, Interval):
        low = as_float(evaluate("Interval's low", actions.low, scope))
        high = as_float(evaluate("Interval's high", actions.high, scope))
        example = jnp.minimum(low, high)
    else:
        example = None if actions is None else actions[0]
    if model.policy is None:
        return example

    history = _given({"accrued": point.accrued, "discount": point.discount})
    action = evaluate("policy", model.policy, {**scope, **history})
    if is_distribution(action):
        raise ModelError("policy gives a distribution: return the action itself.")
    action = as_float(action)
    if example is not None and action.shape != example.shape:
        if action.size != example.size:
            raise ModelError(f"policy gives shape {action.shape}, but actions have shape {example.shape}.")
        action = action.reshape(example.shape)
    return jnp.clip(action, low, high) if isinstance(actions, Interval) else action


def _given(named: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    return {name: partial(lambda value: value, value) for name, value in named.items()}


def _unwrapped(value: Any) -> Any:
    return value.original if isinstance(value, Function) else value
