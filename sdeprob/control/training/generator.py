"""The updates of the policy gradient from the generator: their paths, their exploration and their critic.

`gains.py` has the gradient's formula.
"""

import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, as_key
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.networks import Adam, TrainingState
from sdeprob.control.task import ControlTask
from sdeprob.control.training.critic import Critic, fitted
from sdeprob.control.training.features import Features, Scaling
from sdeprob.control.training.first_policy import Start
from sdeprob.control.training.gains import Gains
from sdeprob.control.training.rollouts import Paths, can_be_kicked
from sdeprob.control.training.trainable import Trainable
from sdeprob.errors import ModelError
from sdeprob.problem.expectations import numbered_words
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function
from sdeprob.simulation.time_grid import TimeGrid

_LEARNING_RATE = 0.005  # from a policy that is a feedback already
_RATE_FROM_A_CONSTANT = 0.015
_UPDATES = 480  # in all, at an effort of 1
# A continuous feedback that is tuned for a CVaR outruns its critic at the usual rate, so it takes more, smaller steps.
_RATE_FOR_A_TAIL = 0.003
_UPDATES_FOR_A_TAIL = 960
_PATHS = 64  # in each update, for the mean
_TAIL_SHARE = 0.2  # a CVaR gets enough paths for its tail to hold this share of that number
_MOST_PATHS = 1024  # in each update, however small the CVaR's level
_SCALED_PATHS = 512  # on which a critic's scales and first threshold are measured

_WARM_UP = 80  # batches of paths that a new critic is fitted to, before the policy moves
_CRITIC_RATE = 4e-3  # which falls to a tenth over the training
_STALE_SCALE = 3.0  # a critic is replaced once a scale of the paths has changed by this factor
_THRESHOLD_MEMORY = 0.9  # the decay of the running average of a CVaR's threshold
_KICKED_ENDINGS = 0.3  # the share of the kicked paths that should meet an absorber
_KICK_ADAPTATION = 0.5  # the change in the kicks' size after an update, for each unit by which that share is off
_LARGEST_KICK = 4.0  # as a multiple of the noise
_EXPLORATION = 0.3 * 2.0 ** -np.arange(6)  # in the action's scale; the first that costs little is taken
_AFFORDABLE = 0.03  # the share of the returns' size by which exploring may change them, on average
_LAST_EXPLORATION = 0.3  # the share of that exploration which is left at the end


class GeneratorGradient:
    """Fits the critic to fresh paths for each update, and applies the generator to it at their states."""

    def __init__(self, task: ControlTask, start: Start, rng: np.random.Generator):
        _refuse_unseen_effects(task)
        tunes_a_tail = not (task.objective.is_mean or start.is_constant or task.has_listed_actions)
        self.updates = _UPDATES_FOR_A_TAIL if tunes_a_tail else _UPDATES
        self.largest_rate = _RATE_FOR_A_TAIL if tunes_a_tail else np.inf
        rate = min(_RATE_FROM_A_CONSTANT if start.is_constant else _LEARNING_RATE, self.largest_rate)
        # The rare large gradients are those that keep paths from a crash, so none is clipped.
        self.adam = Adam(rate=rate, memory=0.99)
        self._task = task
        self._start = start
        self._rng = rng
        self._paths = min(round(_PATHS * max(_TAIL_SHARE / task.objective.alpha, 1)), _MOST_PATHS)
        self._kicked_paths = _PATHS if can_be_kicked(task.open_problem) else 0
        self._kick = 1.0
        self._critic: Critic | None = None
        self._compiled = eqx.filter_jit(lambda *arguments: _update(task, *arguments))

    def begin_stage(self, policy: Function, share_done: float) -> None:
        """Lowers the exploration and the critic's learning rate, and replaces a critic whose scales no longer fit."""
        share = 1.0 if self._task.has_listed_actions else self._affordable(policy) * _LAST_EXPLORATION**share_done
        self._spread = share * self._start.action_scale
        self._rate = np.float32(_CRITIC_RATE * 0.1**share_done)

        rollouts = self._start.rollouts
        paths = rollouts.paths(policy, _SCALED_PATHS, self._rng, self._spread)
        features = Features(self._task.model._layout.periods, self._task.timed.is_timed, rollouts.reads_return)
        critic = Critic.new(
            features, self._task.objective, paths, _payments(self._task, paths), rollouts.timeline.times, self._rng
        )
        if self._critic is None or _is_stale(self._critic, critic):
            self._critic = critic
            self._state = TrainingState.new(critic.network)
            self._updates_to_warm_up = _WARM_UP

    def _affordable(self, policy: Function) -> float:
        """Returns an exploration that hardly changes the returns, since the policy adapts to it as to noise."""

        def returns_with(share: float) -> np.ndarray:
            spread = share * self._start.action_scale
            return self._start.rollouts.returns(policy, _PATHS, np.random.default_rng(0), spread)

        with np.errstate(all="ignore"):
            plain = returns_with(0.0)
            size = abs(np.median(plain)) + Scaling.of(plain).scale
            is_cheap = (np.median(abs(returns_with(share) - plain)) < _AFFORDABLE * size for share in _EXPLORATION)
            return next(itertools.compress(_EXPLORATION, is_cheap), _EXPLORATION[-1])

    def __call__(self, trainable: Trainable, weights: Any) -> Any:
        while self._updates_to_warm_up:
            self._updates_to_warm_up -= 1
            self._updated(trainable, weights)
        return self._updated(trainable, weights)

    def _updated(self, trainable: Trainable, weights: Any) -> Any:
        """Fits the critic to one more batch of paths, and returns the gradient on them."""
        assert self._critic is not None
        rollouts = self._start.rollouts
        kicks = np.repeat([0.0, self._kick], [self._paths, self._kicked_paths])
        policy = trainable.with_weights(jax.device_get(weights))
        paths = rollouts.paths(policy, len(kicks), self._rng, self._spread, kicks)
        if self._kicked_paths:
            ended = (paths.saves.ending[-1, self._paths :] >= 0).mean()
            self._kick = float(np.clip(self._kick + _KICK_ADAPTATION * (_KICKED_ENDINGS - ended), 0, _LARGEST_KICK))
        objective = self._task.objective
        if not objective.is_mean and paths.is_finite[: self._paths].all():
            latest = objective.threshold(objective.sense * paths.returns[: self._paths])
            threshold = np.asarray(latest + _THRESHOLD_MEMORY * (self._critic.threshold - latest))
            self._critic = eqx.tree_at(lambda critic: critic.threshold, self._critic, threshold)
        key_data = self._rng.integers(2**32, size=2, dtype=np.uint32)
        arguments = (
            trainable,
            weights,
            self._critic,
            self._state,
            paths,
            self._paths,
            rollouts.grid,
            self._rate,
            key_data,
        )
        gradient, self._state = self._compiled(*arguments)
        return gradient


def _refuse_unseen_effects(task: ControlTask) -> None:
    """Refuses an action that has an effect which the generator lacks."""
    problem = task.open_problem
    if task.reads_action(problem.reflectors):
        raise ModelError(
            "A Reflect's reward names action, which no policy gradient sees here: pay it in reward instead."
        )
    # The conversion to Itô's form would need the slope of the policy.
    if problem.is_stratonovich and task.reads_action(problem.noise):
        raise ModelError("diffusion names action, so the best policy needs calculus='ito': convert the drift.")


def _payments(task: ControlTask, paths: Paths) -> Float[np.ndarray, " absorber"]:
    """Returns each absorber's mean gain where these paths met it, or if none did, where they all ended."""
    problem = task.open_problem
    if not problem.absorbers:
        return np.zeros(0)
    endings = paths.saves.ending[-1]
    ends = jax.tree.map(lambda array: array[-1], paths.saves.point)
    amounts = np.asarray(_all_payments(problem, ends, paths.params))
    is_met = endings[:, None] == np.arange(len(problem.absorbers))
    counts = (is_met | ~is_met.any(0)) & np.isfinite(amounts)
    return task.objective.sense * np.where(counts, amounts, 0).sum(0) / np.maximum(counts.sum(0), 1)


@jit
def _all_payments(problem: FullProblem, points: Point, params: dict[str, Array]) -> Float[Array, "path absorber"]:
    def at_point(point: Point, params: dict[str, Array], key_data: Array) -> Array:
        absorbers = problem.given(params).absorbers
        return jnp.stack([absorber.payment.draw(problem.floored(point), key_data) for absorber in absorbers])

    return jax.vmap(at_point)(points, params, numbered_words(len(points.x)))


def _is_stale(old: Critic, new: Critic) -> bool:
    if not np.array_equal(old.edges, new.edges) and old.features.has_time:
        return True
    ratios = np.r_[new.inputs.scale / old.inputs.scale, new.values.scale / old.values.scale]
    return bool(abs(np.log(ratios)).max() > np.log(_STALE_SCALE))


def _update(
    task: ControlTask,
    trainable: Trainable,
    weights: Any,
    critic: Critic,
    state: TrainingState,
    paths: Paths,
    unkicked: int,
    grid: TimeGrid,
    rate: Array,
    key_data: Array,
) -> tuple[Any, TrainingState]:
    """Returns the gradient of the objective, and the critic's state after it has been fitted to the paths.

    The gradient is taken on the first paths alone, which are `unkicked`.
    """
    problem = task.open_problem
    critic_key, running_key, dated_key, ending_key = jax.random.split(as_key(key_data), 4)
    state, risks = fitted(critic, state, paths, problem.horizon is not None, rate, critic_key)
    gains = Gains(task, eqx.tree_at(lambda critic: critic.network, critic, state.weights), paths.first(unkicked), grid)

    def objective(weights: Any) -> Array:
        policy = trainable.with_weights(weights)
        total = jnp.zeros(())
        if task.reads_action(
            (problem.declared_drift, problem.noise, problem.reward, problem.discount_rate, problem.jumps)
        ):
            total += gains.between_dates(policy, risks[:, :unkicked], running_key)
        if task.reads_action(problem.dated):
            total += gains.on_dates(policy, dated_key)
        if task.reads_action((problem.terminal, problem.absorbers)):
            total += gains.at_endings(policy, ending_key)
        return total

    return jax.grad(objective)(weights), state
