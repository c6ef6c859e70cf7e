"""The policy gradient from the generator, which needs no path to be differentiated.

Let `U` be the utility that the policy expects from a point, which holds the return and the discount so far. With the
critic `U` held fixed, and `Aᵃ` the generator of the point under the action `a`,

    ∇J = E ∫ ∇ (Aᵃ U)(point) dt + Σ over dates and endings of E ∇ U(the point after the action),

where `∇` is in the policy's weights, through `a`. For the mean, `Aᵃ U` is the discount times the Hamiltonian
`r + Lᵃ V - βV`, but for a term with no action. Barriers, jumps and instability all enter through the critic.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, divide
from sdeprob.control.task import ACTION, ControlTask
from sdeprob.control.training.critic import Critic, drawn_by_weight
from sdeprob.control.training.rollouts import Paths
from sdeprob.problem.generator import slope_and_curvature
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function
from sdeprob.simulation.events.dates import after_dates
from sdeprob.simulation.state import Origin, choose
from sdeprob.simulation.time_grid import TimeGrid

_STATES = 1024  # at which the gradient is taken in each update, between dates and again on them
_REGRET_WEIGHT = 0.3  # of the term that revives a listed action, beside the gradient itself
_JUMP_DRAWS = 4  # for each state and each kind of jump
_TIME_ROUNDING = 1e-6  # the share of an interval by which a path that has reached its end may fall short of it
_INTO_THE_INTERVAL = 0.01  # the share by which a state is moved on in time, so that it is not taken for a date


class _Context(NamedTuple):
    """What is known at a state besides its point.

    That is the path's parameters, the piece ahead, a random key, and the absorber that has ended the path, or -1.
    """

    params: dict[str, Array]
    piece: Array
    key: jax.Array
    ending: Array


class Gains(NamedTuple):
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
        contexts = self._contexts(last, columns, key)
        points = paths.points((last, columns))
        payments = self._under_policy(policy, _final_payment, points, contexts)
        slopes = jax.vmap(jax.grad(lambda total: self.critic.utility(self.critic.outcome(total))))(paths.returns)
        return jnp.where(paths.is_finite, slopes * points.discount * payments, 0).mean()

    def _contexts(self, saves: Array, columns: Array, key: jax.Array) -> _Context:
        params = jax.tree.map(lambda array: array[columns], self.paths.params)
        keys = jax.random.split(jax.random.fold_in(key, 1), len(saves))
        return _Context(params, self.paths.pieces[saves], keys, self.paths.saves.ending[saves, columns])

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
    """Returns what the path's ending pays. A path that is alive is at the horizon, if any."""
    payments = [absorber.payment for absorber in problem.absorbers] + [problem.terminal]
    key_data = jax.random.key_data(context.key)
    amounts = [
        jnp.zeros(()) if payment is None else payment.draw(problem.floored(point), key_data) for payment in payments
    ]
    return jnp.stack(amounts)[context.ending]
