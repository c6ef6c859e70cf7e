"""What is kept of each path."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp

from sdeprob._runtime.arrays import Array, divide
from sdeprob.problem.parts import Absorber, Level
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.state import PathState, terminal_payment


class SavedPath(NamedTuple):
    """What is kept of a path at one time."""

    value: Array  # the return, with the part still to come extrapolated
    absorber: Array
    elapsed: Array
    weight: Array  # the discount, or 0 once the path has ended
    pending: Array  # what a later ending could change
    position: Array  # any summary of the state, to tell whether paths differ at all
    excess: Array  # for each absorber
    payoff: Array  # for each absorber: what ending there would change

    def essentials(self) -> "SavedPath":
        """From axes `(save, level, ...)`: all of the returns, and the rest for the fine path at the last save time."""
        return SavedPath(self.value, *(array[-1, 0] for array in self[1:]))


def observe(problem: FullProblem, state: PathState) -> SavedPath:
    point = state.point(problem)
    key_data = jnp.stack(state.origin.key_data)
    weight = jnp.where(state.is_alive, point.discount, 0)
    pending = rest = jnp.zeros(())
    if problem.horizon is not None:
        value = point.accrued + terminal_payment(problem, state)
    else:
        if problem.has_constant_discount:
            rest = divide(state.reward, problem.rate(point))
        value = point.accrued + jnp.where(state.is_alive, weight * rest, 0)
    excess = jnp.array([absorber.excess(point) for absorber in problem.absorbers])

    def change(absorber: Absorber, point: Point) -> Array:
        if isinstance(absorber.excess, Level):
            point = absorber.excess.onto(point)
        amount = absorber.payment.draw(problem.floored(point), key_data) - rest
        return jnp.where(jnp.isfinite(amount), abs(amount), 0)

    # An ending could also have come at any earlier time, and paid what it did then.
    earlier = point._replace(t=problem.t0 + state.origin.crossing[0] * state.elapsed)
    payoff = jnp.array([change(one, point) for one in problem.absorbers])
    changes = jnp.maximum(payoff, jnp.array([change(one, earlier) for one in problem.absorbers]))
    if problem.absorbers and problem.horizon is None:
        # With no discount, a path that has moved away from a boundary may never come back.
        matters = is_still_watched(problem, state) & (is_nearer(problem, state) | (problem.discount_rate is not None))
        # XLA hands an array's own max to a library that is slow on so short an axis.
        pending = weight * reduce(jnp.maximum, payoff * matters)
    value = jnp.where(jnp.isfinite(point.flat).all(), value, jnp.nan)
    return SavedPath(value, state.ending, state.elapsed, weight, pending, abs(point.x).sum(), excess, changes)


def is_nearer(problem: FullProblem, state: PathState) -> Array:
    """For each absorber: whether the path is nearer to it than at its start."""
    now = state.point(problem)
    first = problem.point(problem.t0, state.origin.start)
    return jnp.array([one.excess(now) > one.excess(first) for one in problem.absorbers], bool)


def is_still_watched(problem: FullProblem, state: PathState) -> Array:
    """For each absorber: whether it has a date to come, or needs none."""
    listed = [one.schedule and one.schedule.times for one in problem.absorbers]
    return jnp.array([times is None or (times > problem.t0 + state.elapsed).any() for times in listed], bool)
