"""The rare event, and what is measured of a path to tell how near it is."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.state import ALIVE, PathState
from sdeprob.solvers.monte_carlo.saved import observe

MOST_COMPONENTS = 64  # that are measured one by one


class RareEvent(NamedTuple):
    """The event that a path's outcome is above `level`. The outcome is its return, or the time of some endings."""

    sign: Array  # of the return
    level: Array
    endings: Array | None = None  # for each absorber, and then the horizon: whether it counts

    def outcome(self, problem: FullProblem, value: Array, ending: Array, elapsed: Array) -> Array:
        if self.endings is None:
            return self.sign * value
        counts = jnp.asarray(self.endings)[jnp.where(ending < len(problem.absorbers), ending, ALIVE)]
        return jnp.where(counts, elapsed, -jnp.inf)


def leading(problem: FullProblem) -> int:
    """How many of the features grow towards the event, or may. The rest have no direction."""
    return 2 + len(problem.absorbers)


def features(problem: FullProblem, event: RareEvent, state: PathState) -> Array:
    """The return if the path ended now, its rate, the excess at each absorber, the discount, and the state."""
    seen = observe(problem, state)
    point = state.point(problem)
    paying = event.sign * jnp.stack([seen.value, problem.reward(problem.confined(point))]) * (event.endings is None)
    towards = 1.0 if event.endings is None else jnp.where(event.endings[-1], -1.0, 1.0)
    drawn = [jnp.ravel(value) for _, value in sorted(state.origin.params.items())]
    rest = jnp.hstack([point.flat, *drawn])[:MOST_COMPONENTS]
    found = jnp.hstack([paying, towards * seen.excess, point.discount, rest])
    return jnp.where(jnp.isfinite(found), found, 0)


def ends_at_once(problem: FullProblem, event: RareEvent, state: PathState) -> tuple[Array, Array]:
    """Whether a path that lands here is absorbed, and if so whether that is the event."""
    point: Point = problem.floored(state.point(problem))
    ending = jnp.int32(ALIVE)
    value = point.accrued
    for which, absorber in reversed(list(enumerate(problem.absorbers))):
        if absorber.schedule is None:
            paid = point.accrued + point.discount * absorber.payment.draw(point, jnp.stack(state.origin.key_data))
            is_beyond = absorber.excess(point) > 0
            ending = jnp.where(is_beyond, np.int32(which), ending)
            value = jnp.where(is_beyond, paid, value)
    return ending >= 0, event.outcome(problem, value, ending, state.elapsed) > event.level
