"""Finding the clocks of a model: components of the state that keep time, such as an age.

A clock has a constant drift, and no noise or jump moves it. So a coefficient that switches with a clock switches at a
time that is known from the start.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.caching import cached_by_value
from sdeprob._runtime.compiling import jit
from sdeprob.problem.parts import Dated, Payment
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point, Traced

MOST_CLOCK_STARTS = 256  # different settings of the clocks for which switches are searched
_MOST_UPDATED_STARTS = 64  # from which the updates on dates are tried
_MOST_UPDATES = 4096  # dates on which an update is tried
# The drift is compared at states that are off the start by these shares of its size, and at times as far after `t0`.
_OFFSETS = np.array([0.0, 0.013, -0.17, 0.31, -0.83, 1.9, 47.0])


class Clocks(NamedTuple):
    """Which components are clocks, and how fast each runs.

    A component that stands still counts too if the model reads `t`, since it may hold a date.
    """

    is_clock: Bool[np.ndarray, " d"]
    velocity: Float[np.ndarray, " d"]  # 0 for the other components

    def among(self, starts: Float[np.ndarray, "start d"]) -> Float[np.ndarray, "setting d"]:
        """Returns one of the starts for each different setting of the clocks.

        A setting is a list of the values of all clocks at `t0`. Starts with one setting have the same switches.
        """
        readings = starts[:, : len(self.is_clock)][:, self.is_clock]
        _, first_rows = np.unique(readings, axis=0, return_index=True)
        return starts[first_rows]

    def is_crowded(self, starts: Float[np.ndarray, "start d"], settings: Float[np.ndarray, "setting d"]) -> bool:
        """Returns whether the starts, or the `settings` that updates add, set the clocks in too many ways to search.

        Only running clocks count among the `settings`, since what updates make of a still component is seldom a date.
        """
        if len(self.among(starts)) > MOST_CLOCK_STARTS:
            return True
        if not self.velocity.any():
            return False
        running = self._replace(is_clock=self.velocity != 0)
        return len(running.among(settings)) > MOST_CLOCK_STARTS

    def settings(
        self, problem: FullProblem, starts: Float[np.ndarray, "start d"], end: float
    ) -> Float[np.ndarray, "setting d"]:
        """Returns a start for each setting of the clocks that paths can have up to `end`.

        An update on a date may set a clock. It adds the start from which that clock would read the same afterwards.
        For example, an age that is reset to 0 at `t0 + 3` adds a start with the age -3.
        """
        starts = self.among(starts[:, : len(self.is_clock)])
        if all(dated.update is None for dated in problem.dated):
            return starts
        # An update may depend on the other components, so it is tried with several values of them.
        first_starts = starts[:_MOST_UPDATED_STARTS, None]
        tried = np.where(self.is_clock, first_starts, _spread(first_starts)).reshape(-1, starts.shape[1])
        updated = _after_updates(problem.dated, self.velocity, tried, problem.t0, end)
        # Only the clocks of the results matter, so the other components are taken from a true start.
        updated = np.where(self.is_clock, updated, starts[0])
        return self.among(np.r_[starts, updated[np.isfinite(updated).all(-1)]])


def may_have_clocks(problem: FullProblem) -> bool:
    """Returns whether some coefficient could turn a clock into a switch or a pulse."""
    # The only component has noise, so it is no clock.
    if problem.noise is not None and problem.layout.size == 1:
        return False
    return not all(coefficient.varies_slowly_on_paths for coefficient in _functions_of_the_state(problem))


def may_switch_with_a_clock(problem: FullProblem) -> bool:
    """Returns whether a component may have no noise, and a coefficient may jump with the state.

    This is the likelier case of `may_have_clocks`, and it is told without any values. Monte Carlo asks it when the
    problem is traced, to decide whether the grid of times must be found at run time.
    """
    has_quiet_component = problem.noise is None or problem.noise.count < problem.layout.size
    if not has_quiet_component or not may_have_clocks(problem):
        return False
    return any(coefficient.may_jump_on_paths for coefficient in _functions_of_the_state(problem))


def find_clocks(problem: FullProblem, starts: Float[np.ndarray, "start d"]) -> Clocks | None:
    """Returns the problem's clocks, as its motion at a few points shows them, or `None` if it has none that matter.

    A component that is taken for a clock by mistake only brings needless edges of steps.
    """
    if not may_have_clocks(problem):
        return None
    # Each of the `_OFFSETS` gives one point, with a start and a time of its own. The axes are `(point, component)`.
    rows = np.linspace(0, len(starts) - 1, len(_OFFSETS)).astype(int)
    states = _spread(starts[rows, : problem.layout.size])
    times = problem.t0 + abs(_OFFSETS)
    drifts, is_moved_at_random = map(np.asarray, _motion(problem.between_dates(), times, states))

    # A drift that depends on neither the time nor the state is exactly the same at all points, with no rounding.
    is_steady = (drifts == drifts[0]).all(0) & ~is_moved_at_random.any(0)
    # A component that stands still matters only as a date, as in `jnp.where(t < due, a, b)`.
    may_hold_dates = any(
        coefficient.reads("t") and coefficient.may_jump_on_paths for coefficient in _functions_of_the_state(problem)
    )
    is_clock = is_steady & ((drifts[0] != 0) | may_hold_dates)
    if not is_clock.any():
        return None
    return Clocks(is_clock, np.where(is_clock, drifts[0], 0.0))


def _functions_of_the_state(problem: FullProblem) -> list[Traced]:
    """Returns the coefficients that act at all times, read the state, and draw no random number."""
    return [
        coefficient for coefficient in problem.continuous if coefficient.reads("x") and not coefficient.reads("key")
    ]


def _spread(states: Float[np.ndarray, "... d"]) -> Float[np.ndarray, "... offset d"]:
    """Returns the states moved by each of the `_OFFSETS`, which are broadcast along the axis before the last."""
    directions = np.cos(np.arange(states.shape[-1]))  # so that components do not move together
    return states + _OFFSETS[:, None] * directions * (1 + abs(states))


@jit
def _motion(
    problem: FullProblem, times: Float[jax.Array, " point"], states: Float[jax.Array, "point d"]
) -> tuple[Float[jax.Array, "point d"], Bool[jax.Array, "point d"]]:
    """Returns the drift at each point, and whether the noise or a jump moves each component there.

    The answer for jumps comes from a single draw of each size, with a fixed key.
    """

    def at_point(t: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        point = problem.confined(problem.point(t, x))
        key_data = jnp.zeros(2, np.uint32)
        moves = [jump.outcome(point, key_data, key_data)[0] for jump in problem.jumps]
        noise = problem.noise
        if noise is not None:
            increments = np.exp(np.cos(np.arange(noise.count)))  # all different, so that their effects do not cancel
            moves.append(noise.apply(noise.amplitude(point), increments))
        total_move = jnp.zeros(len(x))
        for move in moves:
            total_move += jnp.abs(move)
        return problem.declared_drift(point), total_move != 0

    return jax.vmap(at_point)(times, states)


@cached_by_value
def _after_updates(
    events: Sequence[Dated],
    velocity: Float[np.ndarray, " d"],
    states: Float[np.ndarray, "state d"],
    t0: Array,
    end: float,
) -> Float[np.ndarray, "later d"]:
    """Returns the states, and what they are after each update in turn, with their clocks turned back to `t0`."""
    history = [states]
    for t, which, position in _updates_in_order(events, t0, end)[:_MOST_UPDATES]:
        event = events[which]
        advance = velocity * (t - t0)
        before = history[-1] + advance
        index = np.int32(event.schedule.index(position))
        after = np.asarray(_updated(event.update, t, before, index))[:, : len(velocity)]
        # A component that the update leaves alone keeps its value exactly, so that rounding makes no new setting.
        history.append(np.where(after == before, history[-1], after - advance))
    return np.concatenate(history)


def _updates_in_order(events: Sequence[Dated], t0: Array, end: float) -> list[tuple[float, int, int]]:
    """Returns, for each update after `t0` and up to `end`, its time, its event, and its position in the schedule."""
    updates = []
    for which, event in enumerate(events):
        first_position, times = event.schedule.between(float(t0), end)
        if event.update is not None:
            updates += [(t, which, position) for position, t in enumerate(times, first_position) if t0 < t <= end]
    return sorted(updates)


@jit
def _updated(update: Payment, t: jax.Array, states: Float[jax.Array, "state d"], index: jax.Array) -> jax.Array:
    """Returns each state after the update, followed by its running extremes. Those and the key are taken to be 0."""
    tracked = jnp.zeros(update.draw.shape[0] - states.shape[1])
    key_data = jnp.zeros(2, np.uint32)
    return jax.vmap(lambda x: update.draw(Point(t, x, tracked=tracked), key_data, index))(states)
