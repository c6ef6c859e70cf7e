"""The actions that are taken at a point, each with its share of the time.

A policy that is not random takes one action. A random one takes each listed action for a share of every instant, and
the coefficients are averaged with those shares.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, as_float, is_traced
from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.actions import Interval
from sdeprob.problem.binding import evaluate
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.priors import Open
from sdeprob.problem.scope import ScopeSource, policy_scope, state_scope
from sdeprob.problem.tracing import Point


class Override(NamedTuple):
    """An action that is taken in place of the policy's.

    Attributes:
        action: An array. If it is held for ever, it may also be `Open`, or a function of the model and the point.
        hold: The time from the start for which it is taken. `None` means for ever.
    """

    action: Any
    hold: Array | None = None


class Choices(NamedTuple):
    """The actions that are taken at a point, and their shares, which sum to 1.

    Unless the policy `is_random`, one share is 1 and any other is 0.
    """

    actions: list[Array]
    shares: list[ArrayLike]
    is_random: bool = False


class _HasActions(ScopeSource, Protocol):
    """What `interval_ends` reads of a model."""

    @property
    def actions(self) -> Any: ...


def held(model: Declaration, action: object, hold: object) -> Override | None:
    """Checks the arguments `action` and `hold` of `evaluate_returns`, and returns the override that they ask for."""
    if action is None and hold is None:
        return None
    if action is None or hold is None:
        raise ValueError("action and hold go together: give the action, and the time for which it is held.")
    if model._policy is None:
        raise ModelError("action is held and then the policy follows, but the model has none: give policy=.")
    held_action = values.numbers("action", action)
    duration = values.number("hold", hold)
    if not is_traced(duration) and duration < 0:
        raise ValueError(f"hold must be at least 0; got {duration:g}.")
    can_be_checked = model.actions is not None and not is_traced(held_action, model.actions)
    if can_be_checked and not _is_among(held_action, model.actions):
        raise ValueError(f"action must be one of the model's actions, not its index; got {held_action}.")
    return Override(held_action, duration)


def _is_among(action: Array, actions: Interval | Array) -> bool:
    """Returns whether a concrete action is listed, or within an interval. An end that is a function is not checked."""
    if not isinstance(actions, Interval):
        return any(action.shape == listed.shape and np.allclose(action, listed) for listed in actions)
    is_too_low = isinstance(actions.low, np.ndarray) and np.any(action < actions.low)
    is_too_high = isinstance(actions.high, np.ndarray) and np.any(action > actions.high)
    return not (is_too_low or is_too_high)


def interval_ends(model: _HasActions, point: Point) -> tuple[jax.Array, jax.Array]:
    """Returns the two ends of the model's `Interval` of actions at a point, broadcast to one shape."""
    scope = state_scope(model, point)
    low = as_float(evaluate("Interval's low", model.actions.low, scope))
    high = as_float(evaluate("Interval's high", model.actions.high, scope))
    broadcast_low, broadcast_high = jnp.broadcast_arrays(low, high)
    return broadcast_low, broadcast_high


def choices(model: Declaration, point: Point, override: Override | None = None) -> Choices:
    """Returns the actions that the policy, or an override of it, takes at a point.

    A model with neither takes an arbitrary allowed action, which serves to check the shapes of its coefficients.
    It must then have `actions`. An override that is held for ever replaces the policy, which is not run. One with a
    `hold` is taken until `t0 + hold`, and the policy follows.
    """
    as_allowed = _action_checker(model, point)
    if override is not None and override.hold is None:
        action = override.action(model, point) if callable(override.action) else override.action
        # During tracing this leaf is an input of the jaxpr, so an environment can supply each action later.
        if isinstance(action, Open):
            action = action.typical
        return Choices([as_allowed("action", action)], [1.0])
    if model._policy is None:
        example = interval_ends(model, point)[0] if isinstance(model.actions, Interval) else model.actions[0]
        return Choices([example], [1.0])

    decision = evaluate("policy", model._policy, policy_scope(model, point))
    if values.is_distribution(decision):
        probabilities = _action_probabilities(model, decision)
        by_policy = Choices(list(model.actions), list(probabilities), is_random=True)
    else:
        by_policy = Choices([as_allowed("policy", decision)], [1.0])
    if override is None or override.hold is None:
        return by_policy

    # The time is traced, so both the held action and the policy's are listed, and their shares switch between them.
    is_held = point.t < model.t0 + override.hold
    held_share = 1.0 * is_held  # as a float
    policy_shares = [jnp.where(is_held, 0, share) for share in by_policy.shares]
    held_action = as_allowed("action", override.action)
    return Choices([held_action, *by_policy.actions], [held_share, *policy_shares], by_policy.is_random)


def _action_checker(model: Declaration, point: Point) -> Callable[[str, object], Array]:
    """Returns a function of `(argument, action)` that gives an action its declared shape, and clips it to any ends.

    It does not check that an action is among the listed ones, since the action may be traced. If the model declares no
    `actions`, any shape will do.
    """
    ends = None
    shape = None
    if isinstance(model.actions, Interval):
        ends = interval_ends(model, point)
        shape = ends[0].shape
    elif model.actions is not None:
        shape = model.actions.shape[1:]

    def as_allowed(argument: str, value: object) -> Array:
        action = as_float(value)
        if shape is not None and action.shape != shape:
            if action.size != np.prod(shape):
                hint = " Give the action itself, and not its index." if ends is None and action.size == 1 else ""
                raise ModelError(f"{argument} gives shape {action.shape}, but actions have shape {shape}.{hint}")
            action = action.reshape(shape)
        return action if ends is None else jnp.clip(action, *ends)

    return as_allowed


def _action_probabilities(model: Declaration, distribution: Any) -> Float[Array, " action"]:
    """Checks the distribution that a random policy gave, and returns its probability of each listed action."""
    are_listed = model.actions is not None and not isinstance(model.actions, Interval)
    is_categorical = type(distribution).__name__.startswith("Categorical")  # NumPyro has one for probs, one for logits
    if not (are_listed and is_categorical):
        raise ModelError("A random policy must give a Categorical that indexes a list of actions: give actions=[...].")
    if distribution.probs.shape != model.actions.shape[:1]:
        raise ModelError(
            f"policy gives chances of shape {distribution.probs.shape}, but there are {len(model.actions)} actions."
        )
    return distribution.probs
