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

_FIRST_STREAM = 16  # of a path's key; jumps draw from the lower ones


class DatedUpdates(Event):
    def at_breakpoint(self, problem: FullProblem, state: PathState, due: Due, origin: Origin) -> PathState:
        point = state.point(problem)._replace(t=due.t)
        for which, dated in enumerate(problem.dated):
            once = partial(_once, problem, which, due, origin)
            repeats = dated.schedule.repeats
            point = once(0, point) if repeats == 1 else jax.lax.fori_loop(0, repeats, once, point)
        return state.moved_to(point)


def _once(problem: FullProblem, which: int, due: Due, origin: Origin, turn: Array, point: Point) -> Point:
    """A draw is keyed by its date, so the fine and the coarse path share it."""
    dated = problem.dated[which]
    position = due.first[which] + turn
    before = problem.floored(point)
    streams = _FIRST_STREAM + 2 * which + np.arange(2, dtype=np.uint32)
    key_data = [jnp.stack(threefry.hashed(origin.key_data, position.astype(np.uint32), stream)) for stream in streams]
    index = jax.tree.map(jnp.asarray, dated.schedule).index(position)
    after = point._replace(accrued=point.accrued + point.discount * dated.reward.draw(before, key_data[0], index))
    if dated.update is not None:
        updated = problem.floored(problem.point(point.t, dated.update.draw(before, key_data[1], index)))
        after = problem.tracking(after._replace(x=updated.x, tracked=updated.tracked))
    return choose(turn < due.count[which], after, point)
