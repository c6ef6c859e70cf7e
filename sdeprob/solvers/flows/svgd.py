"""Stein variational gradient descent (Liu and Wang, 2016), with the Stein operator of a diffusion."""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdeprob._runtime.arrays import Array, divide
from sdeprob._runtime.compiling import jit
from sdeprob.solvers.bellman.transitions.operator import TransitionPlan
from sdeprob.solvers.flows.descent import Descent, Energy, padded
from sdeprob.solvers.flows.flow import Flow
from sdeprob.solvers.flows.generator import Cells, Dynamics
from sdeprob.solvers.flows.solver import ParticleSolver

STEPS = 30  # towards each target
_RATE = 0.8
_WIDTH = 0.6  # of the kernel in generator form, in normal scores
_STIFFEST = 10.0  # the fastest rate at which a gap relaxes, times the step
_SAFETY = 0.8  # of the longest stable step


def stein_velocity(z: Array, entropy_weight: Array) -> tuple[Array, Array]:
    """`Σₗ -K(zₖ, zₗ) zₗ + cₗ ∂K(zₖ, zₗ)`, and `Σₗ K(zₖ, zₗ)`, for sorted `z` and `K = exp(-|zₖ - zₗ|)`.

    The kernel's slope is averaged over each gap. This kernel factors, so running sums replace all pairs.
    """
    gaps = jnp.diff(z)
    growth = jnp.exp(z)
    repulsion = entropy_weight * divide(-jnp.expm1(-gaps), gaps, 1.0)
    ones = jnp.ones_like(z)
    below = jnp.cumsum(jnp.stack([padded(repulsion, 1, 0) - z, ones]) * growth, -1) / growth
    above = lax.cumsum(jnp.stack([-padded(repulsion, 0, 1) - z, ones]) / growth, z.ndim, reverse=True) * growth
    return below[0] + above[0] + z, below[1] + above[1] - 1


@jit
def stein_steps(z: Array, energy: Energy) -> Array:
    entropy_weight = energy.entropy_weight
    stiffness = padded(energy.pressure, 1, 0) + padded(energy.pressure, 0, 1)

    def step(_: Array, z: Array) -> Array:
        velocity, weight = stein_velocity(z, entropy_weight)
        z = z + _RATE * velocity / (weight + stiffness)
        return lax.cond((jnp.diff(z) < 0).any(), _untangled, lambda z: z, z)

    return lax.fori_loop(0, STEPS, step, z)


def _untangled(z: Array) -> Array:
    """Particles that have crossed meet halfway, which unlike a sort keeps the cost linear."""
    return (lax.cummax(z, 1) + lax.cummin(z, 1, reverse=True)) / 2


def svgd_step(z: Array, dynamics: Dynamics, cells: Cells, length: Array) -> Array:
    """One Stein step, with Laplace's kernel in the particles' normal scores.

    The kernel is divided by the larger of the two particles' masses, so that the tails move as fast as the middle.
    """
    weight = dynamics.entropy_weight(cells)
    gaps = jnp.diff(z)
    # Across a gap that has nearly closed the repulsion grows only linearly, or it would stop its neighbours too.
    eased = jnp.maximum(gaps, np.diff(cells.scores) * jnp.sqrt(length * weight / cells.entropy / _STIFFEST))
    repulsion = weight * (2 * eased - gaps) / eased**2
    force = cells.masses * (dynamics.source - dynamics.rate * z) - jnp.diff(padded(repulsion, 1, 1))
    laplace = np.exp(-abs(cells.scores - cells.scores[:, None]) / _WIDTH)
    kernel = laplace / laplace.sum(1).max() / np.maximum(cells.masses[:, None], cells.masses)
    # The step is shorter where the repulsion is stiff on the kernel's scale.
    stiffness = weight * (np.diff(cells.scores) / _WIDTH / eased) ** 2
    stiffness = (padded(stiffness, 1, 0) + padded(stiffness, 0, 1)) / 2 @ (kernel / (cells.masses @ kernel))
    scaling = jnp.sqrt(_SAFETY * length / (1 + length * (dynamics.rate + stiffness)))
    return z + scaling * ((scaling * force) @ kernel)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SVGD(ParticleSolver):
    """Moves each state's particles by kernelised Stein steps (Wiltzer, 2021).

    It has the limit of `JKO`. Its steps are cheaper, and it needs more of them.

    Args:
        form: `"generator"` or `"transitions"`. By default the first, wherever it can hold the law and neither
            `nodes` nor `steps` is given.
        basis: The number of functions of the state. With transitions, it replaces a mesh by scattered states.
        nodes: The number of scattered states; on a mesh, that along each axis.
        steps: Of the flow, or in time if the law depends on it; with transitions, the steps within one.
        particles: The number of particles at each state.
        initial: Returns whose quantiles are the first particles. By default a Gaussian, or with transitions 0.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.SVGD(), tol=0.05).mean():.1f}")
        0.5
    """

    flow = Flow(
        step=svgd_step,
        step_seconds=2e-8,
        stationary_steps=96,
        sweeps=4,
        population=partial(Descent, stein_steps),
        transitions=TransitionPlan(seconds=1.5e-6),
    )
