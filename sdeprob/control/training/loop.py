"""The loop that trains a policy. Its updates come in *stages*, between which the policy is tried on fixed paths."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.networks import Adam, TrainingState, train
from sdeprob._runtime.progress import OnProgress
from sdeprob.control.task import ControlTask
from sdeprob.control.training import first_policy, pathwise
from sdeprob.control.training.generator import GeneratorGradient
from sdeprob.control.training.network_policy import NetworkPolicy
from sdeprob.control.training.rollouts import Rollouts
from sdeprob.control.training.trainable import Trainable
from sdeprob.problem.feedback import Policy
from sdeprob.problem.values import Function

_STAGES = 8
_SHARPENING = 1.4  # the factor on the logits of listed actions after each stage
_WARM_UP_PARTS = 20  # the learning rate rises over the first of this many equal parts of the updates
_BOLDNESS = 2.0  # the factor on the learning rate after a stage that gained beyond chance, or over it after a loss
_TRIED_PATHS = 1024  # between stages, for the mean
_TAIL_SHARE = 0.4  # a CVaR gets enough paths for its tail to hold this share of that number
_MOST_TRIED_PATHS = 8192  # however small the CVaR's level
_FINALISTS = 3  # the best stages, whose policies are compared with the last one at the end
_FINAL_PATHS_FACTOR = 4  # on the number of paths, in that comparison
_SETBACK_ERRORS = 3  # a stage is undone if it leaves the best score by so many standard errors, and by the next share
_SETBACK_BY_SIZE = 0.1
_CAUTION = 0.4  # the factor on the learning rate after that

# A warning is given if the last two stages moved the objective by more than the sum of these.
_LATE_MOVE_BY_SPREAD = 0.3  # a share of the return's standard deviation
_LATE_MOVE_BY_SIZE = 0.02  # a share of the objective


def has_trainable_module(task: ControlTask) -> bool:
    """Returns whether the model's policy is an Equinox module of the user's own, with arrays that have a gradient."""
    policy = task.model.policy
    is_module = isinstance(policy, eqx.Module) and not isinstance(policy, Policy)
    if not (is_module and any(map(eqx.is_inexact_array, jax.tree.leaves(policy)))):
        return False
    # Among listed actions, only the probabilities of a random policy change smoothly with its arrays.
    return not task.has_listed_actions or task.choices(task.model._policy, task.first_point).is_random


class _Trial(NamedTuple):
    """A policy between two stages, with its gain and its term of the objective on each of some paths."""

    trainable: Trainable
    state: TrainingState
    gains: Float[Array, " path"]
    terms: Float[Array, " path"]

    @property
    def score(self) -> float:
        return float(self.terms.mean()) if np.isfinite(self.gains).all() else -np.inf

    def is_worse_than(self, best: "_Trial", errors: float = _SETBACK_ERRORS, share: float = 0.0) -> bool:
        """Returns whether it is worse by more than so many standard errors, plus this share of the best score."""
        if not np.isfinite([self.score, best.score]).all():
            return self.score < best.score
        error = (best.terms - self.terms).std() / len(self.terms) ** 0.5
        return bool(best.score - self.score > errors * error + share * abs(best.score))


def trained_policy(
    task: ControlTask, effort: float, report: OnProgress, rng: np.random.Generator
) -> tuple[Any, str | None]:
    """Returns the trained policy, and any warning about it."""
    has_a_module = has_trainable_module(task)
    start = (first_policy.from_the_module if has_a_module else first_policy.from_a_network)(task, rng)
    rollouts = start.rollouts
    trainable = start.trainable
    method = pathwise.PathwiseGradient if pathwise.is_sound(task, trainable.policy) else GeneratorGradient
    gradient = method(task, start, rng)
    updates = max(round(effort * gradient.updates / _STAGES), 1)
    total = _STAGES * updates
    adam = gradient.adam._replace(rate=np.asarray(gradient.adam.rate), updates=total, warmup=total / _WARM_UP_PARTS)

    first = _tried(task, rollouts, trainable, TrainingState.new(trainable.no_change))
    latest = first
    best = first
    trials = []
    for stage in range(_STAGES):
        trainable, state, *_ = latest
        gradient.begin_stage(trainable.with_weights(jax.device_get(state.weights)), stage / (_STAGES - 1))
        for _ in range(updates):
            state = _ascended(state, gradient(trainable, state.weights), adam)
        earlier = latest
        latest = _tried(task, rollouts, _sharpened(trainable), state)
        factor = _BOLDNESS ** (best.is_worse_than(latest) - latest.is_worse_than(earlier))
        if latest.is_worse_than(best, share=_SETBACK_BY_SIZE):
            latest = _tried(task, rollouts, best.trainable, best.state._replace(updates=state.updates))
            factor = _CAUTION
        adam = adam._replace(rate=np.asarray(min(factor * float(adam.rate), gradient.largest_rate)))
        if latest.score >= best.score:
            best = latest
        trials.append(latest)
        report(1 / _STAGES)

    final = _winner(task, rollouts, [first, *trials])
    policy = final.trainable.with_weights(jax.device_get(final.state.weights)).original
    if has_a_module:
        policy = _in_the_types_of(task.model.policy, policy)
    else:
        policy = dataclasses.replace(policy, is_mixing=False)
    return policy, rollouts.timeline.warning or _unsettled(task, [trial.score for trial in trials], final)


def _tried(task: ControlTask, rollouts: Rollouts, trainable: Trainable, state: TrainingState) -> _Trial:
    """Adapts the time steps to the policy that has the state's weights, and simulates it on the fixed paths."""
    rollouts.adapt(trainable.with_weights(jax.device_get(state.weights)))
    return _simulated(task, rollouts, trainable, state, _tried_paths(task), seed=1)


def _winner(task: ControlTask, rollouts: Rollouts, trials: list[_Trial]) -> _Trial:
    """Returns the best policy on more paths, which are fresh. The fixed ones may have missed its rare endings."""
    *earlier, last = trials
    finalists = sorted(earlier, key=lambda trial: trial.score)[-_FINALISTS:]
    paths = _FINAL_PATHS_FACTOR * _tried_paths(task)
    *others, last = (_simulated(task, rollouts, one.trainable, one.state, paths, seed=2) for one in (*finalists, last))
    best = max(others, key=lambda trial: trial.score)
    # The last policy has had the smallest steps, so it wins a close comparison.
    return best if last.is_worse_than(best, errors=1) else last


def _tried_paths(task: ControlTask) -> int:
    return min(round(_TRIED_PATHS * max(_TAIL_SHARE / task.objective.alpha, 1)), _MOST_TRIED_PATHS)


def _simulated(
    task: ControlTask, rollouts: Rollouts, trainable: Trainable, state: TrainingState, paths: int, seed: int
) -> _Trial:
    """Simulates the policy that has the state's weights, with no exploration."""
    policy = trainable.with_weights(jax.device_get(state.weights))
    # A user's random policy stays random, whereas the library's takes its likeliest action in the end.
    is_random = task.has_listed_actions and not isinstance(policy.original, NetworkPolicy)
    returns = rollouts.returns(policy, paths, np.random.default_rng(seed), float(is_random))
    gains = task.objective.sense * returns
    with np.errstate(all="ignore"):
        return _Trial(trainable, state, gains, task.objective.terms(gains))


@eqx.filter_jit
def _ascended(state: TrainingState, gradient: Any, adam: Adam) -> TrainingState:
    """Returns the state after one update. A gradient that is not finite counts as 0."""
    descent = jax.tree.map(lambda slope: jnp.where(jnp.isfinite(slope), -slope, 0), gradient)
    state, _ = train(lambda *_: (descent, None), state, None, state.updates + 1, adam)
    return state


def _sharpened(trainable: Trainable) -> Trainable:
    """Returns the library's policy with a sharper mixture of any listed actions, since it takes only one in the end."""
    policy = trainable.policy.original
    if not (isinstance(policy, NetworkPolicy) and policy.action_set.is_listed):
        return trainable
    sharper = dataclasses.replace(policy, gain=np.asarray(policy.gain * _SHARPENING))
    return dataclasses.replace(trainable, policy=Function(sharper))


def _in_the_types_of(given: eqx.Module, trained: eqx.Module) -> eqx.Module:
    """Returns the trained module with each array of the kind and the precision that the user's had."""

    def converted(old: Any, new: Any) -> Any:
        if not eqx.is_inexact_array(old):
            return old
        return (jnp if isinstance(old, jax.Array) else np).asarray(new, old.dtype)

    return jax.tree.map(converted, given, trained)


def _unsettled(task: ControlTask, scores: list[float], final: _Trial) -> str | None:
    """Returns a warning if the last two stages still moved the objective."""
    if not np.isfinite(final.score):
        return "Some paths became NaN or infinite under the trained policy: narrow actions, or give a horizon."
    earlier = task.objective.sense * scores[-3]
    last = task.objective.sense * scores[-1]
    if abs(last - earlier) > _LATE_MOVE_BY_SPREAD * final.gains.std() + _LATE_MOVE_BY_SIZE * abs(last):
        return f"The objective still moved from {earlier:.4g} to {last:.4g} late in training. Raise effort."
    return None
