"""Components of the state that keep time, such as an age: they have a constant drift, and nothing else moves them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.caching import cached_by_value
from sdeprob._runtime.compiling import jit
from sdeprob.problem.parts import Dated, Payment
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.dependence import AFFINE
from sdeprob.problem.tracing import Point, Traced

MOST_CLOCK_STARTS = 256
# the starts and the dates at which an update is tried
_MOST_RESET = 64
_MOST_UPDATES = 4096
_GENTLE = AFFINE | {"sqrt", "log", "integer_pow", "square"}
# The drift is compared at states and times that are off the start by these shares of its size.
_OFFSETS = np.array([0.0, 0.013, -0.17, 0.31, -0.83, 1.9, 47.0])


class Clocks(NamedTuple):
    """For each component. One that stands still counts too if the model reads `t`, since it may hold a date."""

    is_clock: np.ndarray
    velocity: np.ndarray

    def among(self, starts: np.ndarray) -> np.ndarray:
        """One start for each different setting of the clocks."""
        return starts[np.unique(starts[:, : len(self.is_clock)][:, self.is_clock], axis=0, return_index=True)[1]]

    def is_crowded(self, starts: np.ndarray, settings: np.ndarray) -> bool:
        """Whether there are too many to search. What updates make of a still component is seldom a date."""
        moving = self._replace(is_clock=self.velocity != 0).among(settings) if self.velocity.any() else ()
        return max(len(self.among(starts)), len(moving)) > MOST_CLOCK_STARTS

    def settings(self, problem: FullProblem, starts: np.ndarray, end: float) -> np.ndarray:
        """Those starts, and for each update that sets a clock, a start from which it would then read the same."""
        starts = self.among(starts[:, : len(self.is_clock)])
        if not any(dated.update for dated in problem.dated):
            return starts
        # An update may depend on the other components, so it is tried with several values of them.
        tried = np.where(self.is_clock, starts[:_MOST_RESET, None], _spread(starts[:_MOST_RESET, None]))
        resets = _after_updates(problem.dated, self.velocity, tried.reshape(-1, starts.shape[1]), problem.t0, end)
        resets = np.where(self.is_clock, resets, starts[0])
        return self.among(np.r_[starts, resets[np.isfinite(resets).all(-1)]])


def may_have_clocks(problem: FullProblem) -> bool:
    """Whether some coefficient could turn a clock into a switch or a pulse."""
    if problem.noise is not None and problem.layout.size == 1:
        return False
    return any(one.program.on_paths - _GENTLE for one in _of_the_state(problem))


def may_switch_with_a_clock(problem: FullProblem) -> bool:
    """The likelier case, which is told without any values: a component with no noise, and a jump in the state."""
    is_quiet = problem.noise is None or problem.noise.count < problem.layout.size
    return is_quiet and may_have_clocks(problem) and any(one.may_jump_on_paths for one in _of_the_state(problem))


def find_clocks(problem: FullProblem, starts: np.ndarray) -> Clocks | None:
    """A component that is taken for one by mistake only brings needless edges."""
    if not may_have_clocks(problem):
        return None
    picked = starts[np.linspace(0, len(starts) - 1, len(_OFFSETS)).astype(int), : problem.layout.size]
    states = _spread(picked)
    drifts, is_moved = map(np.asarray, _motion(problem.between_dates(), problem.t0 + abs(_OFFSETS), states))
    may_hold_dates = any(one.reads("t") and one.may_jump_on_paths for one in _of_the_state(problem))
    is_clock = (drifts == drifts[0]).all(0) & ~is_moved.any(0) & ((drifts[0] != 0) | may_hold_dates)
    return Clocks(is_clock, np.where(is_clock, drifts[0], 0.0)) if is_clock.any() else None


def _spread(states: np.ndarray) -> np.ndarray:
    waves = np.cos(np.arange(states.shape[-1]))  # so that components do not move together
    return states + _OFFSETS[:, None] * waves * (1 + abs(states))


@cached_by_value
def _after_updates(events: list[Dated], velocity: np.ndarray, states: np.ndarray, t0: Array, end: float) -> np.ndarray:
    """The states after each update, with their clocks turned back to `t0`."""
    dates = [
        (t, which, position)
        for which, dated in enumerate(events)
        for first, times in [dated.schedule.between(float(t0), end)]
        for position, t in enumerate(times, first)
        if dated.update and t0 < t <= end
    ]
    found = [states]
    for t, which, position in sorted(dates)[:_MOST_UPDATES]:
        now = found[-1] + velocity * (t - t0)
        index = events[which].schedule.index(position)
        after = np.asarray(_updated(events[which].update, t, now, np.int32(index)))[:, : len(velocity)]
        found.append(np.where(after == now, found[-1], after - velocity * (t - t0)))
    return np.concatenate(found)


@jit
def _updated(update: Payment, t: Array, states: Array, index: Array) -> Array:
    tracked = jnp.zeros(update.draw.shape[0] - states.shape[1])
    return jax.vmap(lambda x: update.draw(Point(t, x, tracked=tracked), jnp.zeros(2, np.uint32), index))(states)


def _of_the_state(problem: FullProblem) -> list[Traced]:
    return [one for one in problem.continuous if one.program.reads & {"x", "key"} == {"x"}]


@jit
def _motion(problem: FullProblem, times: Array, states: Array) -> tuple[Array, Array]:
    def at(t: Array, x: Array) -> tuple[Array, Array]:
        point = problem.confined(problem.point(t, x))
        key_data = jnp.zeros(2, np.uint32)
        moves = [jump.outcome(point, key_data, key_data)[0] for jump in problem.jumps]
        if (noise := problem.noise) is not None:
            moves.append(noise.apply(noise.amplitude(point), np.exp(np.cos(np.arange(noise.count)))))
        return problem.declared_drift(point), sum(map(abs, moves), jnp.zeros(len(x))) != 0

    return jax.vmap(at)(times, states)
