"""The policy gradient from the generator, which needs no path to be differentiated.

Let `U` be the utility that the policy expects from a point, which holds the return and the discount so far. With the
critic `U` held fixed, and `Aᵃ` the generator of the point under the action `a`,

    ∇J = E ∫ ∇ (Aᵃ U)(point) dt + Σ over dates and endings of E ∇ U(the point after the action),

where `∇` is in the policy's weights, through `a`. For the mean, `Aᵃ U` is the discount times the Hamiltonian
`r + Lᵃ V - βV`, but for a term with no action. Barriers, jumps and instability all enter through the critic.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, as_key, divide
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.networks import Adam, TrainingState
from sdeprob.control.task import ACTION, ControlTask
from sdeprob.control.training.critic import Critic, drawn_by_weight, fitted
from sdeprob.control.training.features import Features, Scaling
from sdeprob.control.training.first_policy import Start
from sdeprob.control.training.rollouts import Paths, can_be_kicked
from sdeprob.control.training.trainable import Trainable
from sdeprob.errors import ModelError
from sdeprob.problem.expectations import numbered_words
from sdeprob.problem.generator import slope_and_curvature
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function
from sdeprob.simulation.events.dates import after_dates
from sdeprob.simulation.state import Origin, choose
from sdeprob.simulation.time_grid import TimeGrid

_PATHS = 64  # in each update, for the mean
_TAIL_SHARE = 0.2  # a CVaR gets enough paths for its tail to hold this share of that number
_MOST_PATHS = 1024  # in each update, however small the CVaR's level
_SCALED_PATHS = 512  # on which a critic's scales and first threshold are measured
_STATES = 1024  # at which the gradient is taken in each update, between dates and again on them
_REGRET_WEIGHT = 0.3  # of the term that revives a listed action, beside the gradient itself
_JUMP_DRAWS = 4  # for each state and each kind of jump
_TIME_ROUNDING = 1e-6  # the share of an interval by which a path that has reached its end may fall short of it
_INTO_THE_INTERVAL = 0.01  # the share by which a state is moved on in time, so that it is not taken for a date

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

    updates = 480  # in all, at an effort of 1
    # The rare large gradients are those that keep paths from a crash, so none is clipped.
    adam = Adam(rate=0.005, memory=0.99)

    def __init__(self, task: ControlTask, start: Start, rng: np.random.Generator):
        _refuse_unseen_effects(task)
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


class _Context(NamedTuple):
    """What is known at a state besides its point: the path's parameters, the piece ahead, and a random key."""

    params: dict[str, Array]
    piece: Array
    key: jax.Array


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
    gains = _Gains(task, eqx.tree_at(lambda critic: critic.network, critic, state.weights), paths.first(unkicked), grid)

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


class _Gains(NamedTuple):
    """The three terms of the module's formula, as functions of the policy. Only their gradients have a meaning."""

    task: ControlTask
    critic: Critic
    paths: Paths
    grid: TimeGrid

    def between_dates(self, policy: Function, risks: Float[Array, "interval path"], key: jax.Array) -> Array:
        """Half of the states are drawn by their risk, since a few near a rare ending may hold most of the gradient."""
        paths = self.paths
        occupancy = jnp.where(paths.is_finite, paths.occupancy, 0)
        risks = jnp.where(occupancy > 0, jnp.nan_to_num(risks), 0)
        emphasis = 1 + divide(risks, (risks * occupancy).sum() / occupancy.sum())
        saves, columns = drawn_by_weight(occupancy * emphasis, _STATES, key)
        points = paths.points((saves, columns))
        points = points._replace(t=points.t + _INTO_THE_INTERVAL * jnp.diff(paths.times)[saves])
        rates = self._under_policy(policy, self._generator, points, self._contexts(saves, columns, key))
        # The draws are weighted by the discount, which the generator holds already.
        return (occupancy * emphasis).sum(0).mean() * (rates / (points.discount * emphasis[saves, columns])).mean()

    def on_dates(self, policy: Function, key: jax.Array) -> Array:
        paths = self.paths
        before = paths.saves.before_date
        assert before is not None
        ends_a_piece = jnp.append(jnp.diff(paths.pieces)[:-1] > 0, True)
        has_a_date = ends_a_piece & jax.vmap(lambda piece: self.grid.due(piece).count.sum() > 0)(paths.pieces[:-1])
        # A path that the date itself ends has reached it too.
        time_left = jnp.subtract(paths.times[:, None], paths.saves.point.t)[1:]
        has_reached = (paths.saves.ending[:-1] < 0) & (time_left <= _TIME_ROUNDING * jnp.diff(paths.times)[:, None])
        weights = jnp.where(has_a_date[:, None] & has_reached & paths.is_finite, jnp.asarray(before.discount)[1:], 0)
        intervals, columns = drawn_by_weight(weights, _STATES, key)
        points = jax.tree.map(lambda array: array[intervals + 1, columns], before)
        contexts = self._contexts(intervals, columns, key)
        points = points._replace(t=jax.vmap(self.grid.due)(contexts.piece).t)
        utilities = self._under_policy(policy, self._after_date, points, contexts)
        return weights.sum(0).mean() * (utilities / points.discount).mean()

    def at_endings(self, policy: Function, key: jax.Array) -> Array:
        paths = self.paths
        columns = jnp.arange(len(paths.returns))
        last = jnp.full_like(columns, len(paths.times) - 1)
        # In this term the place of the piece is taken by how the path ended.
        contexts = self._contexts(last, columns, key)._replace(piece=paths.saves.ending[-1])
        points = paths.points((last, columns))
        payments = self._under_policy(policy, _final_payment, points, contexts)
        slopes = jax.vmap(jax.grad(lambda total: self.critic.utility(self.critic.outcome(total))))(paths.returns)
        return jnp.where(paths.is_finite, slopes * points.discount * payments, 0).mean()

    def _contexts(self, saves: Array, columns: Array, key: jax.Array) -> _Context:
        params = jax.tree.map(lambda array: array[columns], self.paths.params)
        return _Context(params, self.paths.pieces[saves], jax.random.split(jax.random.fold_in(key, 1), len(saves)))

    def _under_policy(
        self, policy: Function, gain: Callable[[FullProblem, Point, _Context], Array], points: Point, contexts: _Context
    ) -> Float[Array, " point"]:
        """Returns the gain of the policy's action at each point, or its mean over the actions of a random policy."""

        def at_point(point: Point, context: _Context) -> Array:
            def of_action(action: Array) -> Array:
                return gain(self.task.open_problem.given(context.params | {ACTION: action}), point, context)

            taken = self.task.choices(policy, self.task.open_problem.floored(point))
            if not taken.is_random:
                return of_action(taken.actions[0])
            shares = jnp.stack(taken.shares)
            gains = jax.vmap(of_action)(jnp.stack(taken.actions))
            # A share near 0 has no gradient, however good its action has become. Its logarithm has one.
            regrets = jax.lax.stop_gradient(jnp.maximum(gains - shares @ gains, 0))
            return shares @ gains + _REGRET_WEIGHT * regrets @ jnp.log(shares + np.finfo(np.float32).tiny)

        return jax.vmap(at_point)(points, contexts)

    def _expected(self, context: _Context, point: Point) -> Array:
        """Returns the critic's utility `U`."""
        predictions = self.critic.predictions(point, context.params, context.piece)
        return self.critic.utility(self.critic.expectations(point, predictions))

    def _expected_or_paid(self, problem: FullProblem, context: _Context, point: Point, is_watched: list[Any]) -> Array:
        """Returns `U` at a point that a path has jumped to. Beyond a boundary that is what the ending pays."""
        utility = self._expected(context, point)
        for absorber, is_due in reversed(list(zip(problem.absorbers, is_watched, strict=True))):
            payment = absorber.payment.draw(point, jax.random.key_data(context.key))
            ended = self.critic.utility(self.critic.outcome(point.accrued + point.discount * payment))
            utility = jnp.where(is_due & (absorber.excess(point) > 0), ended, utility)
        return utility

    def _generator(self, problem: FullProblem, point: Point, context: _Context) -> Array:
        """Returns the terms of `Aᵃ U` that depend on the action."""
        inside = problem.confined(point)
        unknown = self.task.open_problem

        def expected_at(x: Array, accrued: ArrayLike = point.accrued, discount: ArrayLike = point.discount) -> Array:
            return self._expected(context, problem.tracking(Point(point.t, x, accrued, discount, point.tracked)))

        velocity = (
            problem.drift(inside),
            point.discount * problem.reward(inside),
            -problem.rate(inside) * point.discount,
        )
        here, total = jax.jvp(expected_at, (point.x, point.accrued, point.discount), velocity)
        if problem.noise is not None and self.task.reads_action(unknown.noise):
            _, curvatures = jax.vmap(partial(slope_and_curvature, expected_at, point.x), 1)(
                problem.noise.matrix(inside)
            )
            total += curvatures.sum() / 2

        is_watched = [absorber.schedule is None for absorber in problem.absorbers]
        for jump, with_unknown_action in zip(problem.jumps, unknown.jumps, strict=True):
            if not self.task.reads_action(with_unknown_action):
                continue

            def after_jump(keys: Array, jump: Any = jump) -> Array:
                displacement, reward = jump.outcome(inside, *jax.random.key_data(keys))
                landed = point._replace(x=point.x + displacement, accrued=point.accrued + point.discount * reward)
                return self._expected_or_paid(problem, context, problem.tracking(problem.floored(landed)), is_watched)

            landings = jax.vmap(after_jump)(jax.random.split(context.key, (_JUMP_DRAWS, 2)))
            total += jump.rate(inside) * (landings.mean() - here)
        return total

    def _after_date(self, problem: FullProblem, point: Point, context: _Context) -> Array:
        """Returns `U` after the dates at the end of the context's piece have acted."""
        due = self.grid.due(context.piece)
        origin = Origin.at(point.x, jax.random.key_data(context.key))
        for schedule in range(len(problem.dated)):
            point = after_dates(problem, schedule, due, origin, point)

        counts = iter(due.count[len(problem.dated) :])
        is_watched = [absorber.schedule is None or next(counts) > 0 for absorber in problem.absorbers]
        last_piece = self.paths.pieces[-1]
        ahead = context._replace(piece=jnp.minimum(context.piece + 1, last_piece))
        utility = self._expected_or_paid(problem, ahead, point, is_watched)
        if problem.horizon is None:
            return utility
        payment = 0.0 if problem.terminal is None else problem.terminal.draw(point, jax.random.key_data(context.key))
        at_horizon = self.critic.utility(self.critic.outcome(point.accrued + point.discount * payment))
        return choose(context.piece == last_piece, at_horizon, utility)


def _final_payment(problem: FullProblem, point: Point, context: _Context) -> Array:
    """Returns what the ending pays that `context.piece` indexes. A path that is alive is at the horizon, if any."""
    payments = [absorber.payment for absorber in problem.absorbers] + [problem.terminal]
    key_data = jax.random.key_data(context.key)
    amounts = [
        jnp.zeros(()) if payment is None else payment.draw(problem.floored(point), key_data) for payment in payments
    ]
    return jnp.stack(amounts)[context.piece]
