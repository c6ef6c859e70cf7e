"""The flow of noisy Langevin steps, at the temperature that the model sets.

In generator form (`langevin_step`) the standardised particles at a node take Euler steps of

    dz = (source - κ z) ds + √D dW,

where the model's generator sets the source, `κ` and the temperature `D`. Nothing is drawn at random: a step computes
the law that its increments would give.

In the transitions form (`_SnapshotPopulation`) a particle `q` is a quantile of the return itself, and follows

    dq = (L q + r - βq) dτ + σᵀ∇q·dW.

By Itô's formula that is the change in `gain + factor * q(X)` along a path `X` of the state. So each particle takes one
short simulated transition, whose noise is the particle's own.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, renewed, root
from sdeprob._runtime.compiling import jit_linear_algebra
from sdeprob._runtime.host_or_compiled import compiled_over_nodes
from sdeprob.pde.marching import SLICES
from sdeprob.solvers.bellman.transitions.operator import TransitionOperator, TransitionPlan
from sdeprob.solvers.flows.flow import (
    Flow,
    FlowCoefficients,
    GaussianCells,
    cell_means,
    cells_of,
    mean_positive_part,
    ordered,
    padded,
)
from sdeprob.solvers.flows.history import HistoryRecorder
from sdeprob.solvers.flows.solver import ParticleSolver

# These are for the generator form.
_PARTICLES_PER_STEP = 12  # a move has one more Euler step for each so many particles
_LONGEST_STEP = 0.2  # the most that an Euler step may be, times the stiffness and the root of the number of particles
_NARROWEST_PEAK = 0.3  # as a share of the particles' root mean square; no narrower peak shortens the step further

# This is for the transitions form.
_SNAPSHOTS = 32  # of the particles, which are pooled to average their noise


def langevin_step(
    z: Float[Array, "node particle"], coefficients: FlowCoefficients, cells: GaussianCells, length: Array
) -> Float[Array, "node particle"]:
    """Returns the particles after a few Euler steps, in generator form.

    The steps' bias falls with their length, which falls as particles are added. So halving the particles shows it.
    """
    return compiled_over_nodes(partial(_euler_steps, length), z, *coefficients)


@jit_linear_algebra
def _euler_steps(length: Array, z: Float[jax.Array, "node particle"], *fields: Array) -> Float[Array, "node particle"]:
    """This is compiled even on a CPU, since in NumPy it would take ten times as long."""
    coefficients = FlowCoefficients(*fields)
    cells = renewed(cells_of(z.shape[-1]))
    steps = len(cells.scores) // _PARTICLES_PER_STEP + 1

    def euler_step(z: jax.Array, _: None) -> tuple[jax.Array, None]:
        z = jnp.asarray(ordered(z, cells))
        short_length = _shortened(length / steps, z, coefficients, cells)
        drift = coefficients.source - coefficients.rate * z
        return z + short_length * drift + _change_by_noise(z, coefficients.temperature, cells, short_length), None

    moved, _ = lax.scan(euler_step, z, length=steps)
    return moved


def _shortened(
    length: Array, z: Float[jax.Array, "node particle"], coefficients: FlowCoefficients, cells: GaussianCells
) -> Float[Array, "node 1"]:
    """Returns a step for each node that is at most `length`, and short beside the node's own time scales.

    Those are `1 / κ`, and the time `2 width² / D` that the noise takes to cross a peak of the law.

    The step also falls as one over the root of the number of particles, so that halving them shows its bias. The band
    in `_change_by_noise` relies on that bound too. A shortened step covers less time than was asked for.
    """
    local_deviations = jnp.diff(z) / np.diff(cells.scores)  # those of the Gaussians that have these gaps
    root_mean_square = root(z**2 @ cells.masses)[:, None]
    # Without this floor, a nearly closed gap would shorten the node's step to nothing.
    widths = jnp.maximum(local_deviations, _NARROWEST_PEAK * root_mean_square)
    mean_temperature = coefficients.temperature @ cells.gap_masses
    crossing_rate = mean_temperature * (widths**-2 @ cells.gap_masses) / 2
    stiffness = jnp.maximum(crossing_rate[:, None], coefficients.rate)
    # This is a smooth minimum of `length` and `_LONGEST_STEP / (stiffness √count)`.
    return length / (1 + length * stiffness * len(cells.scores) ** 0.5 / _LONGEST_STEP)


def _change_by_noise(
    z: Float[jax.Array, "node particle"],
    temperature: Float[Array, "node gap"],
    cells: GaussianCells,
    length: Float[Array, "node 1"],
) -> Float[jax.Array, "node particle"]:
    """Returns the change in each particle, which is the mean of its cell, when the law takes the noise of one step.

    The mass between two particles is spread evenly, and a third of it takes each of the increments `0` and
    `±√(1.5 D h)`, which have the variance `D h`. So there is no sampling noise. The *flux* at the edge `e` between two
    cells is the rise in `E max(Z - e, 0)`. The cell above gains that much in mass times mean, and the one below loses
    it, so nothing needs sorting. The fluxes at two lengths are extrapolated (Durmus and others, 2016).
    """
    count = len(cells.scores)
    # Each edge is in the middle of a gap. It looks at a band of gaps to either side, beyond which no increment of so
    # short a step reaches. The arrays below have the axes `[node, gap in the band, edge]`.
    # In such a step an increment falls as `count ** -0.25` and a gap about as `1 / count`, which gives the power. The
    # factor must grow with the root of `_LONGEST_STEP`.
    reach = round(0.37 * count**0.75)
    band = np.arange(-reach, reach + 1)[:, None] + np.arange(count - 1)
    near = band.clip(0, count - 2)
    near_masses = cells.gap_masses[near] * (band == near)  # which are 0 where the band passes the outer gaps
    edges = (z[:, 1:] + z[:, :-1]) / 2
    half_gaps = jnp.diff(z)[:, near] / 2
    distances = jnp.abs(edges[:, near] - edges[:, None])

    def mean_overshoot(increment: Array | float) -> jax.Array:
        """Returns the mean of how far a gap's mass lands beyond the edge, after this increment towards the edge.

        It serves the gaps above the edge too: `max(x, 0)` and `max(-x, 0)` differ by `x`, whose mean the increments do
        not change.
        """
        return mean_positive_part(increment - distances, half_gaps)

    def flux_per_mass(length: Array) -> jax.Array:
        increment = root(1.5 * length * temperature)[:, near]
        return (mean_overshoot(increment) + mean_overshoot(-increment) - 2 * mean_overshoot(0)) / 3

    # For a flux `f(h) = a h + b h²`, `(16 f(h) - f(4h)) / 12` is `a h`. The longer increment is twice the shorter,
    # since at any other ratio some ripple in the law would grow.
    extrapolated = 16 * flux_per_mass(length) - flux_per_mass(4 * length)
    flux = (near_masses * extrapolated / 12).sum(1)
    return -jnp.diff(padded(flux, 1, 1)) / cells.masses


class _SnapshotPopulation:
    """The `ParticlePopulation` of Langevin's flow. It holds `_SNAPSHOTS` sets of particles, and gives their pooled law.

    The operator's paths are split into a block for each snapshot, in which each particle takes one path.
    """

    residual = 0.0  # the particles are draws of their target, so they never stop short of it

    def __init__(self, particles: Float[np.ndarray, "node particle"], recorder: HistoryRecorder):
        self._recorder = recorder
        self._count = particles.shape[-1]
        self._snapshots = [particles] * _SNAPSHOTS

    def sweep(self, operator: TransitionOperator) -> Float[np.ndarray, "node particle"]:
        """Takes one set of particles through all the blocks in turn, with a snapshot after each. Returns the pool."""
        particles = self._snapshots[-1]
        for index, block in enumerate(operator.blocks(self._count)):
            particles = np.sort(block(particles))
            self._snapshots[index] = particles
            self._recorder.add(particles)
        return self.read(np.hstack(self._snapshots))

    def step_back(self, operator: TransitionOperator) -> Float[np.ndarray, "node particle"]:
        """Takes each snapshot through one block, and returns the pool.

        A snapshot moves on to the next block at each step in time, so that it does not meet the same noise again.
        """
        blocks = operator.blocks(self._count)
        self._snapshots = [np.sort(block(self._snapshots[index - 1])) for index, block in enumerate(blocks)]
        self._recorder.add(self._snapshots[0])
        return self.read(np.hstack(self._snapshots))

    def read(self, returns: Float[np.ndarray, "state path"]) -> Float[np.ndarray, "state particle"]:
        """Returns the particles that are nearest to each row of draws."""
        return cell_means(returns, self._count)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Langevin(ParticleSolver):
    """Moves each particle by Euler steps of `dq = (L q + r - βq) dτ + σᵀ∇q·dW` (after Wiltzer, 2021).

    The temperature is `|σᵀ∇q|²`, as the equation of the quantiles requires. In the transitions form each step follows
    one short path of the state, so no particle falls into a gap of the law. It is the slowest of the flows: in
    generator form its work grows as the particles to the power 2.5. Choose it to study or compare the method.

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
        population=_SnapshotPopulation,
        transitions=TransitionPlan(
            seconds=1e-6,
            paths=_SNAPSHOTS,
            length=0.2,
            per_sweep=_SNAPSHOTS,
            paths_in_a_field=_SNAPSHOTS,
            per_horizon=SLICES,
        ),
        cost_exponent=2.5,
    )
