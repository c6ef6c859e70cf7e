"""Noisy Langevin steps, at the temperature that the model sets."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdeprob._runtime.arrays import Array, root
from sdeprob.pde.marching import SLICES
from sdeprob.solvers.bellman.transitions.operator import TransitionOperator, TransitionPlan
from sdeprob.solvers.flows.descent import cell_means, padded
from sdeprob.solvers.flows.flow import Flow
from sdeprob.solvers.flows.generator import Cells, Dynamics, ordered
from sdeprob.solvers.flows.history import Recorder
from sdeprob.solvers.flows.solver import ParticleSolver

_SNAPSHOTS = 32
_PARTICLES_A_STEP = 12  # in generator form, for which a move has one more Euler step
_LONGEST = 0.2  # the most that the stiffness times an Euler step may be, times the root of the number of particles


def langevin_step(z: Array, dynamics: Dynamics, cells: Cells, length: Array) -> Array:
    """Several Euler steps. Their bias falls with their length, which falls as particles are added."""
    steps = len(cells.scores) // _PARTICLES_A_STEP + 1

    def step(z: Array, _: None) -> tuple[Array, None]:
        return _euler_step(ordered(z, cells), dynamics, cells, length / steps), None

    return lax.scan(step, z, length=steps)[0]


def _euler_step(z: Array, dynamics: Dynamics, cells: Cells, length: Array) -> Array:
    """With increments of three values, at two lengths, extrapolated (Durmus and others, 2016).

    The mass between two particles takes every increment, so there is no sampling noise. What those carry across each
    edge of a cell gives the cells' new means, with no sorting.
    """
    count = len(cells.scores)
    gaps = jnp.diff(z)
    edges = (z[:, 1:] + z[:, :-1]) / 2
    # The step is short beside the time that the noise takes to cross a peak of the law.
    width = jnp.maximum(gaps / np.diff(cells.scores), 0.3 * root(z**2 @ cells.masses)[:, None])
    stiffness = (dynamics.temperature @ cells.entropy) * (width**-2 @ cells.entropy) / 2
    length = length / (1 + length * jnp.maximum(stiffness[:, None], dynamics.rate) * count**0.5 / _LONGEST)
    reach = round(0.37 * count**0.75)  # in cells, which that noise then does not pass
    band = np.arange(-reach, reach + 1)[:, None] + np.arange(count - 1)
    near = band.clip(0, count - 2)
    half = gaps[:, near] / 2
    apart = abs(edges[:, near] - edges[:, None])

    def beyond(move: Array) -> Array:
        """`[node, gap nearby, edge]`: the mean of how far past the edge the gap's mass lands, if it moves that way."""
        return jnp.clip(move - apart + half, 0, 2 * half) ** 2 / (4 * half) + jnp.maximum(move - apart - half, 0)

    def carried(length: Array) -> Array:
        """By increments of `±√(1.5 length)`, each with a chance of a third, and of 0 otherwise."""
        move = root(1.5 * length * dynamics.temperature)[:, near]
        return (beyond(move) + beyond(-move) - 2 * beyond(0)) / 3

    # The longer increment is twice the shorter. At any other ratio some ripple in the law would grow.
    flux = (cells.entropy[near] * (band == near) * (16 * carried(length) - carried(4 * length)) / 12).sum(1)
    return z + length * (dynamics.source - dynamics.rate * z) - jnp.diff(padded(flux, 1, 1)) / cells.masses


class _Snapshots:
    """A stationary law pools the snapshots of one population. In time there is a population for each snapshot."""

    residual = 0.0

    def __init__(self, particles: np.ndarray, recorder: Recorder):
        self._recorder = recorder
        self._count = particles.shape[-1]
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


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Langevin(ParticleSolver):
    """Moves each particle by Euler steps of `dq = (L q + r - βq) dτ + σᵀ∇q·dW` (after Wiltzer, 2021).

    The temperature is `|σᵀ∇q|²`, as the equation of the quantiles requires. In the transitions form each step follows
    one short path of the state, so no particle falls into a gap of the law. It is the slowest of the flows.

    Args:
        form: `"generator"` or `"transitions"`. By default the first, wherever it can hold the law and neither
            `nodes` nor `steps` is given.
        basis: The number of functions of the state. With transitions, it replaces a mesh by scattered states.
        nodes: The number of scattered states; on a mesh, that along each axis.
        steps: Of the flow, or in time if the law depends on it; with transitions, the steps within one.
        particles: The number of particles at each state.
        initial: Returns whose quantiles are the first particles. By default a Gaussian, or with transitions 0.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.Langevin(), tol=0.05).mean():.1f}")
        0.5
    """

    flow = Flow(
        step=langevin_step,
        step_seconds=3e-7,
        stationary_steps=48,
        sweeps=3,
        population=_Snapshots,
        transitions=TransitionPlan(1e-6, paths=_SNAPSHOTS, length=0.2, per_sweep=_SNAPSHOTS, per_horizon=SLICES),
        power=2.5,
    )
