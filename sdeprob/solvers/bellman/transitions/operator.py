"""The distributional Bellman operator, from simulated transitions."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.solution import ErrorSource
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import half_widths
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.returns import Diagnostics
from sdeprob.pde.transitions import Transitions, simulate_transitions
from sdeprob.problem.problem import FullProblem
from sdeprob.solvers.bellman.transitions.bases import Basis


class TransitionPlan(NamedTuple):
    """The transitions that a solver needs."""

    seconds: float  # to move one particle through one sweep
    paths: int = 16  # for each particle or feature
    length: float = 0.7  # of a transition, in lifetimes
    per_sweep: int = 1
    per_horizon: int = 4


class TransitionSetting(NamedTuple):
    """Where and when a solver simulates transitions."""

    problem: FullProblem
    basis: Basis
    times: Float[Array, " time"]  # between which they run; two if stationary
    is_stationary: bool
    pays_terminal: bool
    weights: Float[Array, " point"]  # turn a distance at each point into a share of the starts' spread
    starts: Float[Array, "start d"]
    key: Array
    groups: int = 1  # of points, each with noise of its own, which a regression then averages
    extra_paths: int = 1  # a factor on the paths from the starts, whose noise nothing averages

    def simulated(self, states: np.ndarray, index: int, paths: int, steps: int) -> Transitions:
        span = self.times[index : index + 2]
        at_points = states is self.basis.points
        groups = np.array_split(states, min(self.groups, len(states)) if at_points else 1)
        paths *= 1 if at_points else self.extra_paths
        parts = [
            simulate_transitions(self.problem, group, span, paths, steps, self.key + np.array([number, 0], np.uint32))
            for number, group in enumerate(groups)
        ]
        transitions = parts[0] if len(parts) == 1 else Transitions.joined(parts)
        is_last = index == len(self.times) - 2 and not self.is_stationary
        return transitions.as_last(self.pays_terminal) if is_last else transitions


class TransitionSolution(NamedTuple):
    """The outcome of one solve through transitions.

    Attributes:
        laws: Returns the laws at some states, and at one of the setting's times, by its index.
        errors: Those that no coarser level would show. Reading laws may add to them.
        particles: The number of cells of equal mass in each law, if it is made of particles.
    """

    laws: Callable[[np.ndarray, int], QuantileFunction]
    errors: dict[ErrorSource, float]
    diagnostics: Diagnostics
    particles: int | None = None


class TransitionOperator:
    """Each transition goes on with a quantile of the law where it ends, which the basis interpolates."""

    def __init__(self, basis: Basis, transitions: Transitions):
        self._basis = basis
        self._transitions = transitions
        self._blocks: dict[int, list[TransitionOperator]] = {}

    def __call__(self, particles: Float[Array, "point particle"]) -> Float[Array, "state path"]:
        """Draws of the backed-up law at the states from which the transitions start."""
        if not np.isfinite(particles).all():
            raise SolverError(
                "The particles overflowed, so the return may diverge: raise discount_rate, or give a horizon."
            )
        going, factor, read = self._continuation
        cell, share = np.divmod(self._transitions.level * particles.shape[-1], 1)
        middles, widths = (array.take(cell.astype(int), axis=-1) for array in (particles, half_widths(particles)))
        returns = self._transitions.gain.flatten()
        returns[going] += factor * read(middles + (2 * share - 1) * widths)
        return returns.reshape(self._transitions.gain.shape)

    def blocks(self, count: int) -> list["TransitionOperator"]:
        """Split into operators on `count` paths, of which each of so many particles takes exactly one."""
        if count not in self._blocks:
            paths = len(self._transitions.level)
            blocks = [self._transitions.block(slice(at, at + count)) for at in range(0, paths, count)]
            ranked = (block._replace(level=(block.level.argsort().argsort() + 0.5) / count) for block in blocks)
            self._blocks[count] = [TransitionOperator(self._basis, block) for block in ranked]
        return self._blocks[count]

    @cached_property
    def _continuation(self) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        _, factor, ends, level, _ = self._transitions
        is_alive = (factor > 0) & ~self._basis.has_left(ends)
        going = np.flatnonzero(is_alive)
        return going, factor[is_alive], self._basis.interpolator(ends[:, is_alive], going % len(level), len(level))
