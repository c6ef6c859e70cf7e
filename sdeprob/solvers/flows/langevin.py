"""Noisy Langevin steps, at the temperature that the model sets."""

import dataclasses

import numpy as np

from sdeprob.grid.marching import SLICES
from sdeprob.solvers.bellman.operators import TransitionOperator
from sdeprob.solvers.flows.estimator import TransitionPlan
from sdeprob.solvers.flows.history import Recorder
from sdeprob.solvers.flows.particles import Flow, cell_means
from sdeprob.solvers.flows.solver import ParticleSolver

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
        steps: The number of time steps within a transition.
        initial: Returns whose quantiles are the first particles. By default all start at 0.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.Langevin(), tol=0.05).mean():.1f}")
        0.5
    """

    _transition_plan = TransitionPlan(
        seconds=1e-6, paths=_SNAPSHOTS, length=0.2, per_sweep=_SNAPSHOTS, per_horizon=SLICES
    )

    def _flow(self, particles: np.ndarray, recorder: Recorder) -> Flow:
        return _Langevin(particles, recorder)


class _Langevin:
    """A stationary law pools the snapshots of one population. In time there is a population for each snapshot."""

    residual = 0.0

    def __init__(self, particles: np.ndarray, recorder: Recorder):
        self._recorder, self._count = recorder, particles.shape[-1]
        self._snapshots = [particles] * _SNAPSHOTS

    def sweep(self, operator: TransitionOperator) -> np.ndarray:
        for index, step in enumerate(operator.blocks(self._count)):
            self._snapshots[index] = np.sort(step(self._snapshots[index - 1]))
            self._recorder.add(self._snapshots[index])
        return self.read(np.hstack(self._snapshots))

    def step_back(self, operator: TransitionOperator) -> np.ndarray:
        steps = operator.blocks(self._count)
        self._snapshots = [np.sort(step(self._snapshots[index - 1])) for index, step in enumerate(steps)]
        self._recorder.add(self._snapshots[0])
        return self.read(np.hstack(self._snapshots))

    def read(self, returns: np.ndarray) -> np.ndarray:
        return cell_means(returns, self._count)
