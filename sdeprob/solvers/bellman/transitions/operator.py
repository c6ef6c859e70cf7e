"""The distributional Bellman operator from simulated transitions, and the records of a solve through them."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import KeyData
from sdeprob.accuracy.solution import ErrorSource
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import half_widths
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.returns import Diagnostics
from sdeprob.pde.transitions import Transitions, simulate_transitions
from sdeprob.problem.problem import FullProblem
from sdeprob.solvers.bellman.transitions.bases import Interpolator, TransitionBasis
from sdeprob.solvers.reference import TRANSITION_LIFETIMES


class TransitionPlan(NamedTuple):
    """The transitions that a solver needs, and the cost of its own step.

    Attributes:
        seconds: The nominal time to move one particle through one sweep.
        paths: The number of transitions from each state, for each particle or feature.
        length: That of a transition in lifetimes, if the problem is stationary. A lifetime is the mean discounted life
            of a path. Errors of fitting are amplified by `1 / (1 - exp(-length))`, which is 2 by default.
        per_sweep: The number of transitions in a row that one sweep towards a stationary law takes.
        paths_in_a_field: `paths` for a field with an `Absorb`, where each simulated path serves many of them.
        per_horizon: The number of transitions in a row into which the time to a horizon is divided.
    """

    seconds: float
    paths: int = 16
    length: float = TRANSITION_LIFETIMES
    per_sweep: int = 1
    paths_in_a_field: int = 1
    per_horizon: int = 4


class TransitionSetting(NamedTuple):
    """Where and when a solver simulates transitions.

    Attributes:
        times: Those between which transitions run. A stationary problem has two.
        pays_terminal: Whether the last time is the horizon, and not a time at which paths are cut short.
        weights: They turn a distance between laws at each point of the basis into one share of the starts' spread.
        groups: The number of groups among the points. Each has noise of its own, which a regression then averages.
        extra_paths: A factor on the number of paths from any other states, whose noise nothing averages.
        prepared: If given, it returns so many transitions from each point, and none are simulated.
    """

    problem: FullProblem
    basis: TransitionBasis
    times: Float[np.ndarray, " time"]
    is_stationary: bool
    pays_terminal: bool
    weights: Float[np.ndarray, " point"]
    starts: Float[np.ndarray, "start d"]
    key: KeyData
    groups: int = 1
    extra_paths: int = 1
    prepared: Callable[[int], Transitions] | None = None

    def simulated(self, states: Float[np.ndarray, "state d"], index: int, paths: int, steps: int) -> Transitions:
        """Returns transitions from each state, from `times[index]` to the next time, in so many steps.

        The basis' points are split into `groups`, and any other states get `extra_paths` times the paths. The `states`
        count as those points only if they are that very array. Unless the problem is stationary, transitions to the
        last time end every path.

        The states of one group share their noise. Each group has another key, so that a regression over the points
        averages that noise. Nothing averages the noise at the other states, where laws are read, hence the extra paths.
        """
        if self.prepared is not None:
            return self.prepared(paths)
        if states is self.basis.points:
            groups = np.array_split(states, min(self.groups, len(states)))
        else:
            groups = [states]
            paths *= self.extra_paths
        span = self.times[index : index + 2]
        parts = []
        for number, group in enumerate(groups):
            key = self.key + np.array([number, 0], np.uint32)
            parts.append(simulate_transitions(self.problem, group, span, paths, steps, key))
        transitions = parts[0] if len(parts) == 1 else Transitions.joined(parts)
        is_last = index == len(self.times) - 2 and not self.is_stationary
        return transitions.as_last(self.pays_terminal) if is_last else transitions


class TransitionSolution(NamedTuple):
    """The outcome of one solve through transitions.

    Attributes:
        laws: Returns the laws at some states, and at one of the setting's times, by its index.
        at_points: Returns the laws at the basis' own points, at the first time.
        errors: Those that no coarser level would show. Reading laws may add to them, so they must be read last.
        diagnostics: What the user gets as `returns.diagnostics`.
        particles: The number of cells of equal mass in each law, if it is made of particles.
    """

    laws: Callable[[np.ndarray, int], QuantileFunction]
    at_points: Callable[[], QuantileFunction]
    errors: dict[ErrorSource, float]
    diagnostics: Diagnostics
    particles: int | None = None


class _Continuations(NamedTuple):
    """The transitions after which a path goes on to earn more.

    Attributes:
        indices: Theirs, in the flattened table `[state, path]`.
        factors: Their discount factors.
        interpolate: Returns the quantile at each one's end and level, from the quantiles at the basis' points.
    """

    indices: Int[np.ndarray, " alive"]
    factors: Float[np.ndarray, " alive"]
    interpolate: Interpolator


class TransitionOperator:
    """The Bellman operator on particles. It gives one draw, `gain + factor * q(end, level)`, for each transition.

    There `q(end, level)` is the quantile, at the transition's own uniform level, of the law where the transition ends.
    """

    def __init__(self, basis: TransitionBasis, transitions: Transitions):
        self._basis = basis
        self._transitions = transitions
        self._blocks: dict[int, list[TransitionOperator]] = {}

    def __call__(self, particles: Float[np.ndarray, "point particle"]) -> Float[np.ndarray, "state path"]:
        """Returns draws of the backed-up law at each state, from the sorted particles at the points of the basis."""
        if not np.isfinite(particles).all():
            raise SolverError(
                "The particles overflowed, so the return may diverge: raise discount_rate, or give a horizon."
            )
        indices, factors, interpolate = self._continuations
        returns = self._transitions.gain.flatten()
        returns[indices] += factors * interpolate(_quantiles_of(particles, self._transitions.level))
        return returns.reshape(self._transitions.gain.shape)

    def blocks(self, count: int) -> list["TransitionOperator"]:
        """Returns operators on `count` of the paths each. In each, every one of `count` particles takes one path.

        `Langevin` takes its steps through them. They are cached, since each prepares its own interpolation.
        """
        if count not in self._blocks:
            path_count = len(self._transitions.level)
            self._blocks[count] = [self._block(first, count) for first in range(0, path_count, count)]
        return self._blocks[count]

    def _block(self, first: int, count: int) -> "TransitionOperator":
        """Returns the operator on `count` paths, whose levels are moved by rank to the middles of equal cells.

        The middle of a cell reads that cell's particle exactly, so each particle is used once.
        """
        block = self._transitions.block(slice(first, first + count))
        ranks = block.level.argsort().argsort()
        return TransitionOperator(self._basis, block._replace(level=(ranks + 0.5) / count))

    @cached_property
    def _continuations(self) -> _Continuations:
        """The transitions that go on. Their interpolation is prepared once, and serves every sweep."""
        transitions = self._transitions
        path_count = len(transitions.level)
        is_alive = (transitions.factor > 0) & ~self._basis.has_left(transitions.ends)
        indices = np.flatnonzero(is_alive)
        # A path has the same level from every state, so its number is its column in the table of quantiles.
        interpolate = self._basis.interpolator(transitions.ends[:, is_alive], indices % path_count, path_count)
        return _Continuations(indices, transitions.factor[is_alive], interpolate)


def _quantiles_of(
    particles: Float[np.ndarray, "point particle"], levels: Float[np.ndarray, " level"]
) -> Float[np.ndarray, "point level"]:
    """Returns the quantiles of each row of sorted particles, with each particle spread evenly over its own cell."""
    cells, share_of_cell = np.divmod(levels * particles.shape[-1], 1)
    indices = cells.astype(int)
    middles = particles.take(indices, axis=-1)
    cell_half_widths = np.take(half_widths(particles), indices, axis=-1)
    return middles + (2 * share_of_cell - 1) * cell_half_widths
