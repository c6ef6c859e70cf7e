"""The transitions form of a flow that descends the energy distance to a sample of the backed-up law.

For particles `q` of equal mass at the levels `u`, and draws `Y`, that distance is, but for a constant,

    E(q) = mean over k of E ρ(Y - qₖ; uₖ),        ρ(y; u) = y (u - 1{y < 0}),

where `ρ` is the pinball loss. Its Wasserstein gradient is `F(qₖ) - uₖ`, for the CDF `F` of the draws. A flow's step
sees only the draws, and the particles are whatever that step makes of them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import count_below, divide, middle_levels
from sdeprob.solvers.bellman.transitions.operator import TransitionOperator
from sdeprob.solvers.flows.flow import first_of_equals
from sdeprob.solvers.flows.history import HistoryRecorder

_ARRIVED = 3e-4  # the mean distance from rest, over the law's spread, within which a node takes no more steps
_MOST_STEPS = 24  # towards one sample


class BackedUpSample(NamedTuple):
    """Draws of the backed-up law at each node, and the energy that they define.

    Attributes:
        draws: They are sorted, and those that differ only by rounding are equal.
        smaller: For each draw, how many are smaller.
    """

    draws: Float[np.ndarray, "node draw"]
    smaller: Int[np.ndarray, "node draw"]

    @classmethod
    def of(cls, draws: Float[np.ndarray, "node draw"]) -> "BackedUpSample":
        ordered = np.sort(draws)
        smaller = first_of_equals(ordered)
        return cls(np.take_along_axis(ordered, smaller, -1), smaller)

    def at(self, nodes: Int[np.ndarray, " chosen"]) -> "BackedUpSample":
        return BackedUpSample(self.draws[nodes], self.smaller[nodes])

    def levels(self, count: int) -> Float[np.ndarray, " particle"]:
        """Returns the levels `u` of so many particles, whose number must divide that of the draws.

        Each lies within the jump that `F` makes at one draw, so that the energy has a single minimum. Where the middle
        of a cell lies between two draws, the lower and the higher take turns.
        """
        draw_count = self.draws.shape[-1]
        is_between_draws = draw_count // count % 2 == 0
        return middle_levels(count) - is_between_draws * (-1) ** np.arange(count) / (2 * draw_count)

    def span(self, particles: Float[np.ndarray, "node particle"]) -> Float[np.ndarray, "node 1"]:
        """Returns the length of the interval that holds the draws and these sorted particles."""
        return np.maximum(self.draws[:, -1:], particles[:, -1:]) - np.minimum(self.draws[:, :1], particles[:, :1])

    def gradient(self, particles: Float[np.ndarray, "node particle"]) -> Float[np.ndarray, "node particle"]:
        """Returns `F(q) - u`. On a draw `F` jumps, and this is the subgradient that is nearest to 0."""
        draw_count = self.draws.shape[-1]
        not_above = count_below(self.draws, particles, inclusive=True)
        last = np.maximum(not_above - 1, 0)
        is_on_a_draw = np.take_along_axis(self.draws, last, -1) == particles
        below = np.where(is_on_a_draw, np.take_along_axis(self.smaller, last, -1), not_above)
        levels = self.levels(particles.shape[-1])
        return np.clip(levels, below / draw_count, not_above / draw_count) - levels

    def held_by_atoms(
        self, before: Float[np.ndarray, "node particle"], after: Float[np.ndarray, "node particle"]
    ) -> Float[np.ndarray, "node particle"]:
        """Returns where the particles end, if each stops at an atom that it meets and whose mass holds its level.

        The force points at such an atom from both sides, so the exact flow stays there. An explicit step would swing
        about it, and the atom would never be one value.
        """
        ranks = self._ranks(before.shape[-1])
        places = self.draws[:, ranks]
        next_ranks = np.minimum(ranks + 1, self.draws.shape[-1] - 1)
        is_atom = (self.smaller[:, ranks] < ranks) | (self.smaller[:, next_ranks] < next_ranks)
        if not is_atom.any():
            return after
        is_met = (np.minimum(before, after) <= places) & (places <= np.maximum(before, after))
        return np.where(is_atom & is_met, places, after)

    def energy(self, particles: Float[np.ndarray, "node particle"]) -> Float[np.ndarray, " node"]:
        """Returns `E(q)`."""
        draws = self.draws - self.draws[:, :1]  # sums from the lowest keep their digits far from 0
        offsets = particles - self.draws[:, :1]
        below = count_below(draws, offsets, inclusive=True)
        sums = np.take_along_axis(np.pad(draws.cumsum(-1), ((0, 0), (1, 0))), np.asarray(below), -1)
        shortfalls = (below * offsets - sums) / draws.shape[-1]
        return (shortfalls + self.levels(particles.shape[-1]) * (draws.mean(-1, keepdims=True) - offsets)).mean(-1)

    def distance_from_rest(self, particles: Float[np.ndarray, "node particle"]) -> Float[np.ndarray, " node"]:
        """Returns how far the particles still have to go, on average. It tells when to stop, and moves none of them."""
        return np.abs(particles - self.draws[:, self._ranks(particles.shape[-1])]).mean(-1)

    def spread(self) -> Float[np.ndarray, " node"]:
        """Returns the mean absolute deviation of the draws from their median."""
        return np.abs(self.draws - self.draws[:, [self.draws.shape[-1] // 2]]).mean(-1)

    def _ranks(self, count: int) -> Int[np.ndarray, " particle"]:
        """Returns the draw at which `F` passes the level of each of so many particles."""
        return (self.levels(count) * self.draws.shape[-1]).astype(int)


# `step(particles, sample)` takes sorted particles `[node, particle]`, and returns them moved down the energy.
# The docstring of `flow.py` has its contract.
DescentStep: TypeAlias = Callable[[np.ndarray, BackedUpSample], np.ndarray]


class DescendingPopulation:
    """The `ParticlePopulation` of a flow whose `step` descends the energy.

    Args:
        particles: The first particles at each node.
        records_energy: Whether the diagnostics show the energy before and after each move.
    """

    def __init__(
        self,
        step: DescentStep,
        particles: Float[np.ndarray, "node particle"],
        recorder: HistoryRecorder,
        *,
        records_energy: bool = False,
    ):
        self._step = step
        self._recorder = recorder
        self._records_energy = records_energy
        self._particles = particles
        self.residual = 0.0

    def sweep(self, operator: TransitionOperator) -> Float[np.ndarray, "node particle"]:
        """Takes one step towards the backed-up law, and returns the particles.

        One step is enough, since the next sweep changes that law, and sweeps go on until the particles settle.
        """
        self.residual = self._move(BackedUpSample.of(operator(self._particles)), most_steps=1)
        return self._particles

    def step_back(self, operator: TransitionOperator) -> Float[np.ndarray, "node particle"]:
        """Steps until the particles reach the backed-up law, and returns them. Any miss adds to the `residual`."""
        self.residual += self._move(BackedUpSample.of(operator(self._particles)), _MOST_STEPS)
        return self._particles

    def read(self, returns: Float[np.ndarray, "state path"]) -> Float[np.ndarray, "state particle"]:
        """Returns particles that have descended to each row's law, from even spacing. The `residual` covers a miss."""
        sample = BackedUpSample.of(returns)
        evenly = np.linspace(sample.draws[:, 0], sample.draws[:, -1], self._particles.shape[-1], axis=-1)
        particles = self._descended(evenly, sample, _MOST_STEPS)
        # The misses of steps in time add up, since each feeds the next. A reading feeds nothing, so the worst counts.
        self.residual = max(self.residual, divide(sample.distance_from_rest(particles), sample.spread()).max())
        return particles

    def _move(self, sample: BackedUpSample, most_steps: int) -> float:
        """Moves the population's own particles, records the move, and returns how far it leaves them from rest."""
        before = self._particles
        self._particles = self._descended(before, sample, most_steps)
        shown = self._recorder.shown_nodes
        energies = None
        if self._records_energy:
            energies = np.column_stack([sample.at(shown).energy(each[shown]) for each in (before, self._particles)])
        self._recorder.add(self._particles, energies)
        return self._recorder.average(sample.distance_from_rest(self._particles))

    def _descended(
        self, start: Float[np.ndarray, "node particle"], sample: BackedUpSample, most_steps: int
    ) -> Float[np.ndarray, "node particle"]:
        """Returns the particles after up to so many steps. A node stops once it has come to rest."""
        particles = np.array(self._step(start, sample))
        near_enough = _ARRIVED * sample.spread() if most_steps > 1 else 0.0
        for _ in range(most_steps - 1):
            moving = np.flatnonzero(sample.distance_from_rest(particles) > near_enough)
            if not len(moving):
                break
            particles[moving] = self._step(particles[moving], sample.at(moving))
        return particles
