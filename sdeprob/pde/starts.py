"""What the boundaries do at once to a state: it may have ended already, or be pushed inside first.

This applies to the starts that a user gives, and to the states that jumps and updates land in.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import ArrayLike
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.coefficients import not_finite, tabulate
from sdeprob.pde.payouts import payout
from sdeprob.problem.problem import FullProblem


class ConfinedStates(NamedTuple):
    """Some states, after the boundaries have acted on them.

    Attributes:
        points: The states after reflection, with any running extremes.
        paid: What the reflectors pay for that push.
        ending: The index in `problem.absorbers` of the absorber that ends the path at once. It is one past the last of
            them if the horizon does so, and -1 if the path goes on.
    """

    points: Float[np.ndarray, "start d"]
    paid: Float[np.ndarray, " start"]
    ending: Int[np.ndarray, " start"]


def place(
    problem: FullProblem,
    starts: Float[np.ndarray, "start d"],
    times: Float[np.ndarray, " start"],
    *,
    has_horizon: bool = True,
) -> ConfinedStates:
    """Returns what the boundaries do at once to each start at its time. Without `has_horizon`, no time is too late.

    An absorber comes before the horizon, and a path that is absorbed is not reflected. Jumps and updates pass
    `has_horizon=False`, since their landings at the horizon are paid later, by the grid's final ending.

    A start that is exactly on an absorber ends only if it would cross it at once. One at the horizon is still
    reflected, and paid for that, before it ends.
    """
    table = tabulate(problem, times, starts)
    is_absorbed = (table.excess > 0) | ((table.excess == 0) & table.outward)
    if has_horizon:  # these are true starts, and no landings
        for index, absorber in enumerate(problem.absorbers):
            is_absorbed[:, index] |= np.logical_and(absorber.is_due_at_start(times), table.on_dates[:, index] > 0)
    horizon = problem.horizon if has_horizon and problem.horizon is not None else np.inf
    # There is a column for each absorber, and a last one for the horizon. The first that is true ends the path.
    has_ended = np.c_[is_absorbed, times >= horizon]
    ending = np.where(has_ended.any(-1), has_ended.argmax(-1), -1)

    size = problem.layout.size
    # The running extremes come from the table, which has them even if the starts do not.
    points = np.c_[starts[:, :size], table.flat[:, size:]]
    paid = np.zeros(len(starts))
    positions = table.levels[:, len(problem.levels) - len(problem.reflectors) :]  # the reflectors' levels come last
    for index, reflector in enumerate(problem.reflectors):
        axis = reflector.level.component
        distance_beyond = reflector.level.sign * (points[:, axis] - positions[:, index])
        is_pushed = (distance_beyond > 0) & ~is_absorbed.any(-1)
        points[is_pushed, axis] = positions[is_pushed, index]
        paid[is_pushed] += (distance_beyond * table.push_reward[:, index])[is_pushed]
    return ConfinedStates(points, paid, ending)


def ended_laws(
    problem: FullProblem, ending: int, t: ArrayLike, points: Float[np.ndarray, "point d"], draws: int
) -> QuantileFunction:
    """Returns the law of what is paid at each point to a path that ends there. `ending` is as in `ConfinedStates`."""
    payments = [*(absorber.payment for absorber in problem.absorbers), problem.terminal]
    laws = payout(problem, payments[ending], t, points, draws)
    is_finite = np.isfinite(laws.low).all(-1)
    if not is_finite.all():
        raise not_finite(problem, points[is_finite.argmin()], "What an ending pays")
    # A payment that does not read the state has one law, which all the points then share.
    return laws.map(lambda array: np.broadcast_to(array, (len(points), array.shape[-1])))
