"""The actions that are taken at a point, each with its share of the time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, as_float, is_traced
from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.actions import Interval
from sdeprob.problem.binding import evaluate
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.scope import policy_scope, state_scope
from sdeprob.problem.tracing import Point


class Override(NamedTuple):
    """An action that overrides the policy: for the time `hold` from the start, or with none for ever.

    For ever, it may also be `Open`, or a function of the model and the point.
    """

    action: Any
    hold: Array | None = None


class Choices(NamedTuple):
    actions: list[Array]
    shares: list[Array]
    is_random: bool = False


def held(model: Declaration, action: Any, hold: Any) -> Override | None:
    """The arguments of `evaluate_returns`, checked."""
    if action is None and hold is None:
        return None
    if action is None or hold is None:
        raise ValueError("action and hold go together: give the action, and the time for which it is held.")
    if model.policy is None:
        raise ModelError("action is held and then the policy follows, but the model has none: give policy=.")
    action = values.numbers("action", action)
    hold = values.number("hold", hold)
    if not is_traced(hold) and hold < 0:
        raise ValueError(f"hold must be at least 0; got {hold:g}.")
    actions = model.actions
    if actions is not None and not is_traced(action, actions):
        if isinstance(actions, Interval):
            ends = [(sign, end) for sign, end in ((-1, actions.low), (1, actions.high)) if isinstance(end, np.ndarray)]
            is_allowed = all(np.all(sign * (action - end) <= 0) for sign, end in ends)
        else:
            is_allowed = any(action.shape == one.shape and np.allclose(action, one) for one in actions)
        if not is_allowed:
            raise ValueError(f"action must be one of the model's actions, not its index; got {action}.")
    return Override(action, hold)


def interval_ends(model: Any, point: Point) -> tuple[Array, Array]:
    """`model` needs only `actions`, `params` and `_layout`."""
    scope = state_scope(model, point)
    low, high = (as_float(evaluate(f"Interval's {end}", getattr(model.actions, end), scope)) for end in ("low", "high"))
    return tuple(jnp.broadcast_arrays(low, high))  # type: ignore[return-value]


def choices(model: Declaration, point: Point, override: Override | None = None) -> Choices:
    """With no policy it is any allowed action, which serves to check shapes."""
    allowed = _allowing(model, point)
    if override is not None and override.hold is None:
        action = override.action(model, point) if callable(override.action) else override.action
        return Choices([allowed("action", getattr(action, "typical", action))], [1.0])
    if model.policy is None:
        example = interval_ends(model, point)[0] if isinstance(model.actions, Interval) else model.actions[0]
        return Choices([example], [1.0])
    chosen = evaluate("policy", model.policy, policy_scope(model, point))
    if values.is_distribution(chosen):
        chances = _chances(model, chosen)
        own = Choices(list(model.actions), list(chances), is_random=True)
    else:
        own = Choices([allowed("policy", chosen)], [1.0])
    if override is None:
        return own
    is_held = point.t < model.t0 + override.hold
    shares = [1.0 * is_held, *(jnp.where(is_held, 0, share) for share in own.shares)]
    return Choices([allowed("action", override.action), *own.actions], shares, own.is_random)


def _allowing(model: Declaration, point: Point) -> Callable[[str, Any], Array]:
    ends = interval_ends(model, point) if isinstance(model.actions, Interval) else None
    shape = ends[0].shape if ends else None if model.actions is None else model.actions.shape[1:]

    def allowed(argument: str, action: Any) -> Array:
        action = as_float(action)
        if shape is not None and action.shape != shape:
            if action.size != np.prod(shape):
                raise ModelError(f"{argument} gives shape {action.shape}, but actions have shape {shape}.")
            action = action.reshape(shape)
        return jnp.clip(action, *ends) if ends else action

    return allowed


def _chances(model: Declaration, distribution: Any) -> Array:
    is_listed = model.actions is not None and not isinstance(model.actions, Interval)
    if not is_listed or not type(distribution).__name__.startswith("Categorical"):
        raise ModelError("A random policy must give a Categorical that indexes a list of actions: give actions=[...].")
    if distribution.probs.shape != model.actions.shape[:1]:
        raise ModelError(
            f"policy gives chances of shape {distribution.probs.shape}, but there are {len(model.actions)} actions."
        )
    return distribution.probs
