"""Noisy Langevin steps, at the temperature that the model sets."""

import dataclasses

import numpy as np

from sdeprob.grid.marching import SLICES, Grid
from sdeprob.grid.transitions import Transitions
from sdeprob.solvers.flows.history import Recorder
from sdeprob.solvers.flows.particles import Cloud, Lookup, cell_means
from sdeprob.solvers.flows.solver import Flow, ParticleSolver

_SNAPSHOTS = 32


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Langevin(ParticleSolver):
    """Moves each particle by `dq = (L q + r - βq) dτ + σᵀ∇q·dW`, with noise of its own (after Wiltzer, 2021).

    The temperature is `|σᵀ∇q|²`, as the equation of the quantiles requires. Each step follows one
    short path of the state, so no particle falls into a gap of the law. Snapshots are pooled. It
    forms no target, so it is a check on `JKO` and `SVGD`.

    Args:
        particles: The number of particles at each state.
        nodes: The number of nodes along each axis of the state.
        steps: The number of time steps within a hop.
        initial: Returns whose quantiles are the first particles. By default all start at 0.
    """

    _HOP, _HOPS_IN_A_SWEEP, _HOPS_TO_THE_HORIZON = 0.2, _SNAPSHOTS, SLICES
    _PATHS_EACH, _SECONDS_EACH = _SNAPSHOTS, 1e-6

    def _flow(self, grid: Grid, particles: np.ndarray, recorder: Recorder) -> Flow:
        return _Langevin(grid, particles, recorder)


class _Langevin:
    """A stationary law pools the snapshots of one population. In time there is a population for each snapshot."""

    lag = 0.0

    def __init__(self, grid: Grid, particles: np.ndarray, recorder: Recorder):
        self._grid, self._recorder, self._count = grid, recorder, particles.shape[-1]
        self._snapshots = [particles] * _SNAPSHOTS

    def use(self, hops: Transitions) -> None:
        blocks = [hops.block(slice(at, at + self._count)) for at in range(0, len(hops.level), self._count)]
        # Within a block, each particle takes exactly one of the paths.
        ranks = [(block.level.argsort().argsort() + 0.5) / self._count for block in blocks]
        self._noises = [
            Lookup(self._grid, block._replace(level=rank)) for block, rank in zip(blocks, ranks, strict=True)
        ]

    def sweep(self, mixes: np.ndarray) -> np.ndarray:
        for index, noise in enumerate(self._noises):
            self._snapshots[index] = np.sort(noise(Cloud(self._snapshots[index - 1], mixes)))
            self._recorder.add(self._snapshots[index])
        return self.read(np.hstack(self._snapshots))

    def step_back(self, mixes: np.ndarray, final: np.ndarray | None) -> np.ndarray:
        if final is None:
            moved = [noise(Cloud(self._snapshots[index - 1], mixes)) for index, noise in enumerate(self._noises)]
        else:
            moved = np.split(final, _SNAPSHOTS, axis=-1)
        self._snapshots = [np.sort(particles) for particles in moved]
        self._recorder.add(self._snapshots[0])
        return self.read(np.hstack(self._snapshots))

    def read(self, returns: np.ndarray) -> np.ndarray:
        return cell_means(returns, self._count)
