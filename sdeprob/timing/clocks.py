"""Components of the state that keep time, such as an age: they have a constant drift, and nothing else moves them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.problem.problem import Problem
from sdeprob.problem.tracing import Traced
from sdeprob.timing.dependence import AFFINE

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


def may_have_clocks(problem: Problem) -> bool:
    """Whether some coefficient could turn a clock into a switch or a pulse."""
    if problem.noise is not None and problem.layout.size == 1:
        return False
    return any(one.program.on_paths - _GENTLE for one in _of_the_state(problem))


def may_switch_with_a_clock(problem: Problem) -> bool:
    """The likelier case, which is told without any values: a component with no noise, and a jump in the state."""
    is_quiet = problem.noise is None or problem.noise.count < problem.layout.size
    return is_quiet and may_have_clocks(problem) and any(one.may_jump_on_paths for one in _of_the_state(problem))


def find_clocks(problem: Problem, starts: np.ndarray) -> Clocks | None:
    """A component that is taken for one by mistake only brings needless edges."""
    if not may_have_clocks(problem):
        return None
    picked = starts[np.linspace(0, len(starts) - 1, len(_OFFSETS)).astype(int), : problem.layout.size]
    waves = np.cos(np.arange(picked.shape[1]))  # so that components do not move together
    states = picked + _OFFSETS[:, None] * waves * (1 + abs(picked))
    drifts, is_moved = map(np.asarray, _motion(problem.between_dates(), problem.t0 + abs(_OFFSETS), states))
    may_hold_dates = any(one.reads("t") and one.may_jump_on_paths for one in _of_the_state(problem))
    is_clock = (drifts == drifts[0]).all(0) & ~is_moved.any(0) & ((drifts[0] != 0) | may_hold_dates)
    return Clocks(is_clock, np.where(is_clock, drifts[0], 0.0)) if is_clock.any() else None


def _of_the_state(problem: Problem) -> list[Traced]:
    return [one for one in problem.between_dates().coefficients() if one.reads("x") and not one.reads("words")]


@jax.jit
def _motion(problem: Problem, times: Array, states: Array) -> tuple[Array, Array]:
    def at(t: Array, x: Array) -> tuple[Array, Array]:
        point, words = problem.confined(problem.point(t, x)), jnp.zeros(2, np.uint32)
        moves = [jump.outcome(point, words, words)[0] for jump in problem.jumps]
        if (noise := problem.noise) is not None:
            moves.append(noise.apply(noise.amplitude(point), np.exp(np.cos(np.arange(noise.count)))))
        return problem.declared_drift(point), sum(map(abs, moves), jnp.zeros(len(x))) != 0

    return jax.vmap(at)(times, states)
