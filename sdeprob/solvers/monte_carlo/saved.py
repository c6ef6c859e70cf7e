"""What Monte Carlo keeps of each path at a save time: its return, and what the estimates of error need."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, ArrayLike, divide
from sdeprob.problem.branches import branches_of, margins_of
from sdeprob.problem.parts import Absorber, Level
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.state import PathState, terminal_payment

_MOST_MARGINS = 32  # that are kept of each path


class SavedPath(NamedTuple):
    """What is kept of one path at one time, or of many paths on further axes.

    Within a run it is in the form that `essentials` gives. `value` then has the axes `[save, level, start, path]`,
    where level 0 is the fine path and level 1 the coarse one. The other fields end in the axes `[start, path]`.

    Attributes:
        value: The return. With no horizon, the part that is still to come is extrapolated.
        absorber: The path's `ending`, which is negative while it goes on.
        elapsed: The time since `t0`, up to the path's end.
        weight: The discount factor, or 0 once the path has ended.
        pending: With no horizon, the most by which a later ending could change the return.
        state_norm: The L¹ norm of the state, which serves only to tell whether paths differ at all.
        excess: How far the path is beyond each absorber, on a first axis. It is negative within.
        margins: Those of the branches in the terminal reward, on a first axis, if it `shows_terminal_margins`.
    """

    value: Array
    absorber: Array
    elapsed: Array
    weight: Array
    pending: Array
    state_norm: Array
    excess: Array
    margins: Array

    def essentials(self) -> "SavedPath":
        """Returns all the returns, and the other fields only for the fine paths at the last save time.

        Every field must have the first axes `[save, level]`.
        """
        return SavedPath(self.value, *(array[-1, 0] for array in self[1:]))


def observe(problem: FullProblem, state: PathState) -> SavedPath:
    """Returns what to keep of one path. This is the `Observer` of Monte Carlo.

    With no horizon and a constant discount rate `β`, a path that goes on is taken to keep its present reward `r` for
    ever, which is worth `r / β`. The return is NaN if the state is not finite.
    """
    point = state.point(problem)
    key_data = jnp.stack(state.origin.key_data)
    weight = jnp.where(state.is_alive, point.discount, 0)
    zero = jnp.zeros(())
    continuation: Array = zero
    if problem.horizon is not None:
        value = point.accrued + terminal_payment(problem, state)
    else:
        if problem.has_constant_discount:
            continuation = divide(state.reward, problem.rate(point))
        value = point.accrued + jnp.where(state.is_alive, weight * continuation, 0)
    excess = jnp.array([absorber.excess(point) for absorber in problem.absorbers])

    margins = jnp.zeros(0)
    if problem.terminal is not None and shows_terminal_margins(problem):
        margins = margins_of(problem.terminal.draw, (), jax.lax.stop_gradient(problem.floored(point)), key_data)

    pending = zero
    if problem.absorbers and problem.horizon is None:
        # With no discount, a path that has moved away from a boundary may never come back, and its weight never
        # falls. To count it would leave an error that no later cut removes.
        is_discounted = problem.discount_rate is not None
        may_end = is_still_watched(problem, state) & (is_nearer(problem, state) | is_discounted)
        effects = [_ending_effect(problem, absorber, point, key_data, continuation) for absorber in problem.absorbers]
        # XLA hands an array's own max to a library that is slow on so short an axis.
        pending = weight * reduce(jnp.maximum, jnp.array(effects) * may_end)
    value = jnp.where(jnp.isfinite(point.flat).all(), value, jnp.nan)
    return SavedPath(value, state.ending, state.elapsed, weight, pending, jnp.abs(point.x).sum(), excess, margins)


def shows_terminal_margins(problem: FullProblem) -> bool:
    """Returns whether `observe` gives the margins of the terminal reward, so that its common sides need no search.

    That takes a reward which depends on the state alone, and has few sides.
    """
    terminal = problem.terminal
    if terminal is None or terminal.is_random or problem.priors:
        return False
    return branches_of(terminal.draw, ()).count <= _MOST_MARGINS


def _ending_effect(
    problem: FullProblem, absorber: Absorber, point: Point, key_data: Array, continuation: Array
) -> Float[jax.Array, ""]:
    """Returns how far the absorber's payment is from the value of going on, or 0 if it is not defined at this point.

    It is only an estimate, for the error from endings that may follow the cut.
    """
    if isinstance(absorber.excess, Level):
        # The payment is read on the boundary, where a path that ended there would be.
        point = absorber.excess.onto(point)
    change = absorber.payment.draw(problem.floored(point), key_data) - continuation
    return jnp.where(jnp.isfinite(change), jnp.abs(change), 0)


def is_nearer(problem: FullProblem, state: PathState) -> Bool[jax.Array, " absorber"]:
    """Returns, for each absorber, whether the path is nearer to it than it was at its start.

    With no discount, this is the test of whether a path that was cut may still be absorbed.
    """
    now = state.point(problem)
    at_start = problem.point(problem.t0, state.origin.start)
    return jnp.array([absorber.excess(now) > absorber.excess(at_start) for absorber in problem.absorbers], bool)


def is_still_watched(problem: FullProblem, state: PathState) -> Bool[jax.Array, " absorber"]:
    """Returns, for each absorber, whether it can still end the path. It cannot once its last listed date has passed."""

    def is_watched(absorber: Absorber) -> ArrayLike:
        if absorber.schedule is None or absorber.schedule.times is None:
            return True
        return (absorber.schedule.times > problem.t0 + state.elapsed).any()

    return jnp.array([is_watched(absorber) for absorber in problem.absorbers], bool)
