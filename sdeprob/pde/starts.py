"""Starts as a grid takes them: some have ended already, and some are pushed inside first."""

from typing import NamedTuple

import numpy as np

from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.coefficients import not_finite, tabulate
from sdeprob.pde.payouts import payout
from sdeprob.problem.problem import FullProblem


class Placed(NamedTuple):
    points: np.ndarray  # with any running extremes
    paid: np.ndarray  # for the push
    ending: np.ndarray  # an index into `problem.absorbers`, one more for the horizon, or -1


def place(problem: FullProblem, starts: np.ndarray, times: np.ndarray, *, has_horizon: bool = True) -> Placed:
    table = tabulate(problem, times, starts)
    is_late = times >= (np.inf if problem.horizon is None or not has_horizon else problem.horizon)
    has_ended = np.c_[(table.excess > 0) | ((table.excess == 0) & table.outward), is_late]
    ending = np.where(has_ended.any(-1), has_ended.argmax(-1), -1)
    points = np.c_[starts[:, : problem.layout.size], table.flat[:, problem.layout.size :]]
    paid = np.zeros(len(starts))
    positions = table.levels[:, len(problem.levels) - len(problem.reflectors) :]
    for which, reflector in enumerate(problem.reflectors):
        axis = reflector.level.component
        push = reflector.level.sign * (points[:, axis] - positions[:, which])
        is_pushed = (push > 0) & ~has_ended[:, :-1].any(-1)
        points[is_pushed, axis] = positions[is_pushed, which]
        paid[is_pushed] += (push * table.push_reward[:, which])[is_pushed]
    return Placed(points, paid, ending)


def ended_laws(problem: FullProblem, ending: int, t: float, points: np.ndarray, draws: int) -> QuantileFunction:
    """What is paid at once, at each point."""
    payment = [*(absorber.payment for absorber in problem.absorbers), problem.terminal][ending]
    laws = payout(problem, payment, t, points, draws)
    if not (is_finite := np.isfinite(laws.low).all(-1)).all():
        raise not_finite(problem, points[is_finite.argmin()], "What an ending pays")
    return laws.map(lambda array: np.broadcast_to(array, (len(points), array.shape[-1])))
