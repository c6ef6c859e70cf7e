"""Payments and updates on dates."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation import threefry
from sdeprob.simulation.events.protocol import Event
from sdeprob.simulation.state import Origin, PathState, choose
from sdeprob.simulation.time_grid import Due

_FIRST_STREAM = 16  # of a path's key, from which each `At` takes two; jumps draw from the lower ones


class DatedUpdates(Event):
    """The payments and updates of all of a problem's `At`s."""

    def at_breakpoint(self, problem: FullProblem, state: PathState, due: Due, origin: Origin) -> PathState:
        point = state.point(problem)._replace(t=due.t)
        for schedule in range(len(problem.dated)):
            point = after_dates(problem, schedule, due, origin, point)
        return state.moved_to(point)


def after_dates(problem: FullProblem, schedule: int, due: Due, origin: Origin, point: Point) -> Point:
    """Returns the point after the `At` with this index has acted, once for each of its dates that are due."""
    after_date = partial(_after_date, problem, schedule, due, origin)
    # `repeats` is the most dates of the schedule that ever fall together. `_after_date` skips those not due.
    repeats = problem.dated[schedule].schedule.repeats
    if repeats == 1:
        return after_date(0, point)
    return jax.lax.fori_loop(0, repeats, after_date, point)


def _after_date(
    problem: FullProblem, schedule: int, due: Due, origin: Origin, repeat: Array | int, point: Point
) -> Point:
    """Returns the point after one date's payment and update, or unchanged if no such date is due.

    `schedule` is the index of the `At`, and `repeat` counts from 0 among those of its dates that fall together. The
    random numbers depend on the date and not on the step, so the fine and the coarse path share them.
    """
    dated = problem.dated[schedule]
    position = due.first[schedule] + repeat  # among all the schedule's dates, in order of time
    # The payment and the update both read the state from before the update.
    before = problem.floored(point)

    def key_of(stream: int) -> jax.Array:
        return jnp.stack(threefry.hashed(origin.key_data, position.astype(np.uint32), np.uint32(stream)))

    reward_key = key_of(_FIRST_STREAM + 2 * schedule)
    update_key = key_of(_FIRST_STREAM + 2 * schedule + 1)
    # The user's functions get `index`, which is the date's place in the list as it was typed.
    index = jax.tree.map(jnp.asarray, dated.schedule).index(position)  # a NumPy array takes no traced position
    reward = dated.reward.draw(before, reward_key, index)
    after = point._replace(accrued=point.accrued + point.discount * reward)
    if dated.update is not None:
        new_state = dated.update.draw(before, update_key, index)
        updated = problem.floored(problem.point(point.t, new_state))
        # An update may set the running extremes too. `tracking` then makes them include the new state.
        after = problem.tracking(after._replace(x=updated.x, tracked=updated.tracked))
    return choose(repeat < due.count[schedule], after, point)
