"""An upper bound on the value of any rule, by duality (Rogers, 2002; Haugh and Kogan, 2004).

No rule beats the mean of each path's best stop, in hindsight, once any martingale is subtracted. Here that is
the rule's own value less its mean one date ahead, which nested paths give without bias.
"""

import math

import numpy as np

from sdeprob._runtime.progress import OnProgress
from sdeprob.control.stopping.problem import Solved, StoppingProblem
from sdeprob.solvers.monte_carlo.restarts import arrivals

_TRANSITIONS = 2**22  # of nested paths, over all dates
# the ranges of their numbers
_OUTER = (96, 512)
_INNER = (128, 1024)


def values_at(
    stopping: StoppingProblem, solved: Solved, date: int, states: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """At one of the times: the most that stopping pays, and the value."""
    paid = np.where(solved.is_due[date], stopping.rewards(solved.times[date], states), -np.inf).max(1)
    return paid, np.maximum(paid, solved.going_on(date, states))


def mean_value_ahead(
    stopping: StoppingProblem, solved: Solved, date: int, states: np.ndarray, paths: int, steps: int, stream: int
) -> np.ndarray:
    """From the time before this one: the mean of what is paid until then, and of the value there."""
    start = np.r_[stopping.task.problem.t0, solved.times][date]
    is_last = date == len(solved.times)
    if is_last:
        left = stopping.timeline.times[-1] - start
        if not left and stopping.task.problem.terminal is None:
            return np.zeros(len(states))
        steps *= max(round(left / max(start - stopping.timeline.times[0], left / 64, 1e-300) * date), 1)
    found = arrivals(stopping.leg(start, None if is_last else solved.times[date], steps, stream), states, paths)
    if is_last:
        return found.paid.mean(1)
    values = values_at(stopping, solved, date, found.flat.reshape(-1, found.flat.shape[-1]))[1].reshape(
        found.paid.shape
    )
    return (found.paid + found.weight * np.where(found.weight > 0, values, 0)).mean(1)


def upper_bound(
    stopping: StoppingProblem, solved: Solved, steps: int, effort: float, report: OnProgress
) -> tuple[float, float]:
    """And three standard errors. `steps` is for the whole span."""
    problem = stopping.task.problem
    dates = len(solved.times)
    rng = np.random.default_rng(~stopping.task.key)
    outer = round(effort * np.clip(_TRANSITIONS / (dates + 1) / _INNER[0] / 2, *_OUTER)) if problem.is_random else 2
    inner = (
        2 ** round(math.log2(np.clip(effort * _TRANSITIONS / (dates + 1) / outer, *_INNER))) if problem.is_random else 1
    )
    times = np.r_[problem.t0, solved.times]
    start = stopping.task.starts[0]
    steps = 2 * max(math.ceil(steps / 2 * (times[-1] - times[0]) / max(dates, 1) / stopping.span), 1)
    states = np.tile(problem.point(problem.t0, start).flat, (outer, 1))
    discount = np.ones(outer)
    # Between the times, a right that is watched pays no more than the value, which then stands for it.
    is_watched = any(solved.rule.is_watched)
    best = np.where(stopping.is_anytime, stopping.rewards(times[0], states), -np.inf).max(1)
    level = mean_value_ahead(
        stopping, solved, 0, states, inner, steps, 2**21
    )  # the return and the value, less the martingale
    for date in range(dates):
        order = rng.permutation(outer)
        found = arrivals(stopping.leg(times[date], times[date + 1], steps, 2**22 + date), states[order], 1)
        states, _, weight = (array[np.argsort(order), 0] for array in found)
        discount = discount * weight
        (paid, value) = values_at(stopping, solved, date, states)
        is_alive = discount > 0
        best = np.maximum(best, level + discount * np.where(is_alive & (not is_watched), paid - value, 0))
        ahead = mean_value_ahead(stopping, solved, date + 1, states, inner, steps, 2**21 + date + 1)
        level = level + discount * np.where(is_alive, ahead - value, 0)
        report(1 / dates)
    best = np.maximum(best, level)
    return float(best.mean()), float(3 * best.std(ddof=1) / math.sqrt(outer))
