"""A stopping rule in any dimension, by regression on the scattered basis (Longstaff and Schwartz, 2001).

What is regressed is each path's own later return, less a martingale made from the values that are already fitted. That
keeps its mean, and removes most of its noise.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.error_rules import geometric_tail
from sdeprob.control.stopping.bounds import advance, best_reward, mean_value_ahead
from sdeprob.control.stopping.problem import JUST_BEFORE, SolvedRule, StoppingProblem, at_states
from sdeprob.problem.feedback import View
from sdeprob.problem.stopping import StoppingRule
from sdeprob.problem.tracing import Point
from sdeprob.solvers.bellman.basis import ScatteredBasis
from sdeprob.solvers.bellman.transitions.bases import fitted_basis
from sdeprob.solvers.monte_carlo.restarts import arrivals

# These sizes are for an effort of 1.
_ALL_STATES = 2**19  # the states over all dates
_FEWEST_STATES = 2**12  # on one date
_MOST_STATES = 2**15  # on one date
_FUNCTIONS = 320  # in the basis
_EVEN_DATES = 64  # the dates that stand for a right to stop at any time; with no horizon there are twice as many

_FEWEST_EVEN_DATES = 8  # at any effort, so that a quarter of them can still be compared with all
_STATES_PER_FUNCTION = 32  # at least, on each date
_INNER_PATHS = 16  # the nested paths from each state, which give the martingale
_POOLED_DATES = 16  # the dates from whose states the basis is placed
_POOLED_STATES = 1024  # the states that are drawn from those for it
_PENALTY = 1e-7  # the ridge penalty, as a share of the states' total weight
_TIE = 1e-6  # a gain from stopping below this share of the returns' spread is no reason to stop
_THINNING = 4  # with no horizon, the gaps between the even dates grow by the exponential of this
_WARM_UP = 1 / 16  # the share of the span for which half of the starts are first left to spread
_WARM_UP_STREAM = 2**20  # the stream of noise for that; the legs take the streams from 0 on, two each
_BEYOND_COVERED = 0.005  # the share of the spread starts beyond each side of the box in which the rule is trusted

# These give the nominal time of a fit.
_SECONDS_PER_DATE = 0.02
_SECONDS_PER_EVALUATION = 4e-9  # of one function of the basis, at the end of one nested path


class Regression(eqx.Module):
    """The continuation value on each date, as a function of the state followed by each right's reward.

    With the rewards among its inputs, the basis has their kinks.

    Attributes:
        floors: The least `mean_value_ahead` of the sampled states on each date. The fit is not allowed below it.
    """

    basis: ScatteredBasis
    weights: Float[Array, "date function"]
    floors: Float[Array, " date"]

    def __call__(self, date: ArrayLike, features: Float[Array, " feature"]) -> Float[jax.Array, ""]:
        # In float32 the basis is several times as quick, and its rounding is far below the error of the fit.
        basis, weights, features = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, np.float32), (self.basis, self.weights, features)
        )
        fitted = (basis(features) @ weights[date]).astype(float)
        return jnp.maximum(fitted, jnp.asarray(self.floors)[date])


class RegressionRule(StoppingRule):
    """Stops on a date if a right pays more than the fitted continuation value, by more than `tie`."""

    continuation: Regression
    tie: ArrayLike

    def _gains(self, date: Array, point: Point) -> Float[Array, " right"]:
        """Returns, for each right, what it pays on this date less the continuation value."""
        rewards = self.rights(point)
        return rewards - self.continuation(date, jnp.concatenate([point.flat, rewards])) - self.tie


class _DateSample(NamedTuple):
    """The states of the paths on one date.

    Attributes:
        discount: Each path's discount factor since the date before, or 0 if it ended and was replaced.
    """

    states: Float[np.ndarray, "path d"]
    discount: Float[np.ndarray, " path"]


def by_regression(
    stopping: StoppingProblem, over: Float[np.ndarray, "2 d"] | None, steps: int, effort: float, report: OnProgress
) -> SolvedRule:
    """Returns the rule that is fitted backwards along simulated paths. `steps` is for the whole span.

    On date `k`, the continuation value `C[k]` is the regression of `Y[k]` on the paths' states `X[k]`, where

        Y[k] = A(X[k]) + e[k],
        e[k - 1] = d[k] (Y[k] - C[k](X[k])),    or 0 if the path stops on date `k`.

    `A` is `mean_value_ahead` over the next leg, `d[k]` is the discount over the leg into date `k`, and `e` is 0 on the
    last date. So `Y[k]` has the mean of the path's own return from going on under the rule that is fitted so far.
    """
    problem = stopping.task.problem
    rng = np.random.default_rng(stopping.task.key)
    even_dates = _even_dates(stopping, effort)
    just_after_events = stopping.events + JUST_BEFORE * stopping.span  # a payment or a switch may make stopping best
    dates, is_due = stopping.decision_dates(np.r_[even_dates, just_after_events])
    path_count = _path_count(len(dates), effort)
    times = np.r_[problem.t0, dates]
    # A leg runs from one date to the next. All take the steps of one of mean length, which come in pairs.
    leg_steps = 2 * max(round(steps / 2 * np.diff(times).mean() / stopping.span), 1)
    starts = _starts(stopping, over, path_count, rng)
    samples = _simulate(stopping, starts, times, leg_steps, rng)

    pooled = _pooled_features(stopping, dates, samples, rng)
    pooled_states = pooled[:, : problem.dimension]
    pooled_rewards = pooled[:, problem.dimension :]
    function_count = round(min(_FUNCTIONS * effort**0.5, path_count / _STATES_PER_FUNCTION))
    basis = fitted_basis(pooled, pooled_rewards.max(1), function_count, problem.layout.periods)

    # The loop below fills these in from the last date back, and reads only the dates that it has filled. It writes
    # in place, so `continuation` and `rule`, which hold these same arrays, see each date as soon as it is fitted.
    weights = np.zeros((len(dates), basis.count))
    floors = np.zeros(len(dates))

    def continuation(date: int, states: np.ndarray) -> np.ndarray:
        one_date = Regression(basis, weights[[date]], floors[[date]])
        (values,) = at_states(_value_on_only_date, one_date, _features(stopping, dates[date], states))
        return values

    centre = np.asarray(problem.point(problem.t0, stopping.task.starts[0]).flat)
    view = View(problem.layout, centre, np.quantile(pooled_states, [0.01, 0.99], axis=0), problem.t0, dates[-1])
    parts = stopping.rule_fields(dates, is_due, is_watched=False)
    rule = RegressionRule(view, **parts, continuation=Regression(basis, weights, floors), tie=0.0)
    solved = SolvedRule(rule, dates, is_due, continuation, _covered_box(stopping, over, starts))

    # This is what each path goes on to earn beyond the fitted value on the next date, discounted to the current one.
    later_residual = np.zeros(path_count)
    is_skipped = _skipped_dates(stopping, dates, even_dates)
    later_loss = np.zeros((len(is_skipped), path_count))  # what each path goes on to lose if those dates are skipped
    for date in reversed(range(len(dates))):
        states, discount = samples[date]
        # Nested paths give the mean of the next date's fitted value, in place of the path's own noisy draw of it.
        # Adding the residual corrects that fit by what the path really went on to earn. The nested paths take the odd
        # streams of noise, since `_simulate` has taken the even ones.
        ahead = mean_value_ahead(stopping, solved, date + 1, states, _INNER_PATHS, leg_steps, 2 * date + 1)
        returns = ahead + later_residual
        design, state_weights = at_states(_basis_and_weight, basis, _features(stopping, dates[date], states))
        weights[date] = _ridge_regression(design, state_weights, returns)
        floors[date] = ahead.min()

        fitted = np.maximum(design @ weights[date], floors[date])
        reward = best_reward(stopping, dates[date], is_due[date], states)
        stops = reward > fitted
        # A path that stops earns exactly its reward, which is also the value there, so it leaves no residual.
        later_residual = discount * np.where(stops, 0, returns - fitted)
        # On a skipped date, a path that would have stopped gives up its gain, and goes on.
        loss_if_stopping = is_skipped[:, [date]] * (np.where(stops, reward - returns, 0) + later_loss)
        if dates[date] > problem.t0:
            later_loss = discount * np.where(stops, loss_if_stopping, later_loss)
        report(1 / len(dates))
    # `returns` is left from the loop's last pass, and so is that of the first date.
    rule = dataclasses.replace(rule, tie=_TIE * returns.std())
    from_x0 = later_loss[:, 1::2]
    return solved._replace(rule=rule, loss_from_dates=_loss_from_dates(*from_x0.mean(1)))


def regression_seconds(stopping: StoppingProblem, effort: float) -> float:
    """Returns the nominal time of `by_regression`, which is mostly that of evaluating the basis on nested paths."""
    dates, _ = stopping.decision_dates(_even_dates(stopping, effort))
    states = len(dates) * _path_count(len(dates), effort)
    return _SECONDS_PER_DATE * len(dates) + _SECONDS_PER_EVALUATION * states * _INNER_PATHS * _FUNCTIONS * effort**0.5


def _path_count(date_count: int, effort: float) -> int:
    """Returns the number of paths, which is that of the states on each date."""
    return max(round(effort * np.clip(_ALL_STATES / date_count, _FEWEST_STATES, _MOST_STATES)), _STATES_PER_FUNCTION)


def _skipped_dates(
    stopping: StoppingProblem, dates: Float[np.ndarray, " date"], even_dates: Float[np.ndarray, " even"]
) -> Bool[np.ndarray, "2 date"]:
    """Marks the dates that a rule would lack if it had only every second of the even dates, or only every fourth."""
    is_skipped = np.zeros((2, len(dates)), bool)
    if stopping.is_anytime.any():
        # An even date that falls on a date of the model may have been moved by a rounding.
        places = abs(dates - even_dates[:, None]).argmin(1)
        for row, stride in enumerate((2, 4)):
            is_skipped[row, places] = np.arange(len(places)) % stride != 0
    return is_skipped


def _loss_from_dates(with_half: float, with_a_quarter: float) -> float:
    """Returns what a rule loses by having only dates, from what it loses further with half or a quarter of them.

    Each halving of the gaps gains a fixed share of what the one before did. That share is 1/2 for a smooth reward, and
    up to 1/√2 for one with a ridge, such as a put on the best of several assets.
    """
    if with_half <= 0:
        return 0.0
    return with_half * max(float(geometric_tail(with_half, max(with_a_quarter - with_half, 0), 0.5**0.5)), 1)


def _covered_box(
    stopping: StoppingProblem, over: Float[np.ndarray, "2 d"] | None, starts: Float[np.ndarray, "path d"]
) -> Float[np.ndarray, "2 d"]:
    """Returns the box of starts for which the regression has data: `x0`, any `over`, and most of the spread starts."""
    spread = starts[::2, : stopping.task.problem.layout.size]
    corners = [stopping.task.starts, np.quantile(spread, [_BEYOND_COVERED, 1 - _BEYOND_COVERED], axis=0)]
    points = np.concatenate(corners if over is None else [*corners, over])
    return np.array([points.min(0), points.max(0)])


def _even_dates(stopping: StoppingProblem, effort: float) -> Float[np.ndarray, " date"]:
    """Returns the dates that stand for a right to stop at any time. The first is the start itself.

    With no horizon, they thin out as the discount makes them matter less.
    """
    if stopping.task.problem.horizon is not None:
        shares = np.linspace(0, 1, max(round(effort * _EVEN_DATES), _FEWEST_EVEN_DATES) + 1)[
            :-1
        ]  # the horizon is a date in any case
    else:
        even = np.linspace(0, 1, max(round(effort * _EVEN_DATES * 2), _FEWEST_EVEN_DATES) + 1)
        shares = np.expm1(_THINNING * even) / np.expm1(_THINNING)
    return stopping.timeline.times[0] + stopping.span * shares


def _starts(
    stopping: StoppingProblem, over: Float[np.ndarray, "2 d"] | None, count: int, rng: np.random.Generator
) -> Float[np.ndarray, "path d"]:
    """Returns the states from which the paths start. Half are at `x0`.

    The others are spread, so that the rule holds around `x0` too. They are drawn evenly from `over` if that is given,
    and then follow the model for a short time.
    """
    problem = stopping.task.problem
    starts = np.tile(stopping.task.starts[0], (count, 1))
    if over is not None:
        starts[::2] = rng.uniform(over[0], over[1], starts[::2].shape)
    unmoved = starts
    if problem.tracks:  # a leg of no length appends the running extremes
        unmoved = np.asarray(arrivals(stopping.leg(problem.t0, problem.t0, 2, 0), starts, 1).flat[:, 0])

    warm_up = _WARM_UP * stopping.span
    if problem.horizon is None:
        warm_up /= 10  # the span is then at least `state_grid.LIFETIMES`, or 10, times `1 / discount rate`
    # Two steps are enough, since these states only say where the regression looks, and need not have the right law.
    moved = arrivals(stopping.leg(problem.t0, problem.t0 + warm_up, 2, _WARM_UP_STREAM), starts, 1)
    is_spread = np.arange(count)[:, None] % 2 == 0  # these are the rows of `starts[::2]` above
    # The spread states count as starts at `t0`. A path that ended during the warm-up keeps its first state.
    return np.where(is_spread & (moved.weight > 0), moved.flat[:, 0], unmoved)


def _simulate(
    stopping: StoppingProblem,
    states: Float[np.ndarray, "path d"],
    times: Float[np.ndarray, " time"],
    leg_steps: int,
    rng: np.random.Generator,
) -> list[_DateSample]:
    """Returns, for each of the times after the first, where paths from these states are if they never stop."""
    samples = []
    for date in range(len(times) - 1):
        states, discount = advance(stopping.leg(times[date], times[date + 1], leg_steps, 2 * date), states, rng)
        alive = np.flatnonzero(discount > 0)
        if alive.size:
            # A path that has ended takes a live one's place, so that every date has a full sample.
            states = np.where(discount[:, None] > 0, states, states[rng.choice(alive, len(states))])
        samples.append(_DateSample(states, discount))
    return samples


def _features(
    stopping: StoppingProblem, t: float, states: Float[np.ndarray, "state d"]
) -> Float[np.ndarray, "state feature"]:
    """Returns the inputs of the basis: each state, followed by each right's reward, or 0 where that is not defined."""
    return np.c_[states, np.nan_to_num(stopping.rewards(t, states), neginf=0)]


def _pooled_features(
    stopping: StoppingProblem, dates: Float[np.ndarray, " date"], samples: list[_DateSample], rng: np.random.Generator
) -> Float[np.ndarray, "state feature"]:
    """Returns a random sample of the basis's inputs, from dates that are spread over the whole span."""
    picked = np.unique(np.linspace(0, len(dates) - 1, _POOLED_DATES).astype(int))
    by_date = [_features(stopping, dates[date], samples[date].states[:_POOLED_STATES]) for date in picked]
    return rng.permutation(np.concatenate(by_date))[:_POOLED_STATES]


def _ridge_regression(
    design: Float[np.ndarray, "state function"],
    state_weights: Float[np.ndarray, " state"],
    targets: Float[np.ndarray, " state"],
) -> Float[np.ndarray, " function"]:
    """Returns the `w` that minimises `Σ weight (design @ w - target)² + _PENALTY Σ weight |w|²`."""
    weighted = design * state_weights[:, None]
    gram = weighted.T @ design + _PENALTY * state_weights.sum() * np.eye(design.shape[1])
    return np.linalg.solve(gram, weighted.T @ targets)


def _value_on_only_date(fit: Regression, features: Float[Array, " feature"]) -> tuple[jax.Array]:
    """Returns the continuation value of a fit that holds one date, in the form that `at_states` takes."""
    return (fit(0, features),)


def _basis_and_weight(basis: ScatteredBasis, features: Float[Array, " feature"]) -> tuple[Array, Array]:
    """Returns one state's row of the design matrix, and its weight in the regression."""
    return basis(features), basis.coordinates.weight(features)
