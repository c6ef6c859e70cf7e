"""A stopping rule in any dimension, by regression on the scattered basis (Longstaff and Schwartz, 2001).

What is regressed is each path's own later return, less a martingale made from the values that are already fitted. That
keeps its mean, and removes most of its noise.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import OnProgress
from sdeprob.control.stopping.bounds import mean_value_ahead
from sdeprob.control.stopping.problem import MOMENT, Solved, StoppingProblem, at_states
from sdeprob.problem.feedback import View
from sdeprob.problem.stopping import StoppingRule
from sdeprob.problem.tracing import Point
from sdeprob.solvers.bellman.basis import ScatteredBasis
from sdeprob.solvers.bellman.transitions.bases import fitted_basis
from sdeprob.solvers.monte_carlo.restarts import arrivals

_FUNCTIONS = 320
_STATES = 2**15
_INNER = 16
# over all dates, and on one
_ALL_STATES = 2**19
_FEWEST_STATES = 2**12
_EVEN_DATES = 64  # that stand for any time
_PENALTY = 1e-7
_TIE = 1e-6  # of the values' spread: a gain so small is no reason to stop
_WARM_UP = 1 / 16  # of the span, for which half of the starts are first let spread


class Regression(eqx.Module):
    """The value of going on. The basis sees each right's reward as one more component, and so has its kinks."""

    basis: ScatteredBasis
    weights: Array  # [date, function]
    least: Array  # for each date: the least that any path went on to earn

    def __call__(self, date: Array, features: Array) -> Array:
        # In float32 the basis is several times as quick, and its rounding is far below the error of the fit.
        basis, weights, features = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, np.float32), (self.basis, self.weights, features)
        )
        return jnp.maximum((basis(features) @ weights[date]).astype(float), jnp.asarray(self.least)[date])


class RegressionRule(StoppingRule):
    going_on: Regression
    tie: Array

    def _gains(self, date: Array, point: Point) -> Array:
        rewards = self.rights(point)
        return rewards - self.going_on(date, jnp.concatenate([point.flat, rewards])) - self.tie


def by_regression(
    stopping: StoppingProblem, over: np.ndarray | None, steps: int, effort: float, report: OnProgress
) -> Solved:
    """`steps` is for the whole span."""
    problem = stopping.task.problem
    rng = np.random.default_rng(stopping.task.key)
    dates, is_due = stopping.chances(_even_dates(stopping, effort))
    count = round(effort * np.clip(_ALL_STATES / len(dates), _FEWEST_STATES, _STATES))
    times = np.r_[problem.t0, dates]
    steps = 2 * max(round(steps / 2 * np.diff(times).mean() / stopping.span), 1)

    states = _starts(stopping, over, count, rng)
    arrived = []
    for date in range(len(dates)):
        order = rng.permutation(count)  # or a path would take related Sobol points on every leg
        found = arrivals(stopping.leg(times[date], times[date + 1], steps, 2 * date), states[order], 1)
        states, _, weight = (array[np.argsort(order), 0] for array in found)
        # A path that has ended takes a live one's place, so that every date has a full sample.
        if (alive := np.flatnonzero(weight > 0)).size:
            states = np.where(weight[:, None] > 0, states, states[rng.choice(alive, count)])
        arrived.append((states, weight))

    def features(date: int, states: np.ndarray) -> np.ndarray:
        return np.c_[states, np.nan_to_num(stopping.rewards(dates[date], states), neginf=0)]

    picks = np.unique(np.linspace(0, len(dates) - 1, 16).astype(int))
    pooled = rng.permutation(np.concatenate([features(date, arrived[date][0][:1024]) for date in picks]))[:1024]
    functions = round(min(_FUNCTIONS * effort**0.5, count / 32))
    basis = fitted_basis(pooled, pooled[:, problem.dimension :].max(1), functions, problem.layout.periods)
    fit = Regression(basis, np.zeros((len(dates), basis.count)), np.zeros(len(dates)))

    def going_on(date: int, states: np.ndarray) -> np.ndarray:
        return at_states(_value, (Regression(basis, fit.weights[[date]], fit.least[[date]])), features(date, states))[0]

    solved, residual = Solved(None, dates, is_due, going_on), np.zeros(count)  # type: ignore[arg-type]
    for date, (states, _) in reversed(list(enumerate(arrived))):
        is_last = date == len(dates) - 1
        ahead = mean_value_ahead(stopping, solved, date + 1, states, _INNER, steps, 2 * date + 1)
        returns = ahead + (0 if is_last else arrived[date + 1][1] * residual)
        values, weights = at_states(_functions, basis, features(date, states))
        weighed = values * weights[:, None]
        gram = weighed.T @ values + _PENALTY * weights.sum() * np.eye(basis.count)
        fit.weights[date] = np.linalg.solve(gram, weighed.T @ returns)
        fit.least[date] = ahead.min()
        fitted = np.maximum(values @ fit.weights[date], fit.least[date])
        best = np.where(is_due[date], stopping.rewards(dates[date], states), -np.inf).max(1)
        residual = np.where(best > fitted, 0, returns - fitted)
        report(1 / len(dates))

    region = np.quantile(pooled[:, : problem.dimension], [0.01, 0.99], axis=0)
    view = View(
        problem.layout,
        np.asarray(problem.point(problem.t0, stopping.task.starts[0]).flat),
        region,
        problem.t0,
        dates[-1],
    )
    parts = stopping.rule_parts(dates, is_due, is_watched=False)
    return solved._replace(rule=RegressionRule(view, **parts, going_on=fit, tie=_TIE * returns.std()))


def _even_dates(stopping: StoppingProblem, effort: float) -> np.ndarray:
    """With one just after the start. With no horizon, they thin out as the discount makes them matter less."""
    has_horizon = stopping.task.problem.horizon is not None
    shares = np.linspace(0, 1, round(effort * _EVEN_DATES * (1 if has_horizon else 2)) + 1)
    shares = shares if has_horizon else np.expm1(4 * shares) / np.expm1(4)
    return stopping.timeline.times[0] + stopping.span * np.maximum(shares, MOMENT)[: -1 if has_horizon else None]


def _starts(stopping: StoppingProblem, over: np.ndarray | None, count: int, rng: np.random.Generator) -> np.ndarray:
    """Half are at `x0`. The others are spread, so that the rule holds around it too."""
    problem = stopping.task.problem
    start = stopping.task.starts[0]
    starts = np.tile(start, (count, 1))
    if over is not None:
        starts[::2] = rng.uniform(over[0], over[1], starts[::2].shape)
    length = _WARM_UP * stopping.span / (1 if problem.horizon is not None else 10)
    still = arrivals(stopping.leg(problem.t0, problem.t0, 2, 0), starts, 1).flat[:, 0] if problem.tracks else starts
    moved = arrivals(stopping.leg(problem.t0, problem.t0 + length, 2, 2**20), starts, 1)
    return np.where((np.arange(count)[:, None] % 2 == 0) & (moved.weight > 0), moved.flat[:, 0], still)


def _value(fit: Regression, features: Array) -> tuple[Array]:
    return (fit(0, features),)


def _functions(basis: ScatteredBasis, features: Array) -> tuple[Array, Array]:
    return basis(features), basis.coordinates.weight(features)
