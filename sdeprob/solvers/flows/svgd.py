"""Stein variational gradient descent (Liu and Wang, 2016), with the Stein operator of a diffusion."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdeprob.arrays import Array, divide
from sdeprob.solvers.flows.descent import Descent, Energy, padded
from sdeprob.solvers.flows.estimator import TransitionPlan
from sdeprob.solvers.flows.history import Recorder
from sdeprob.solvers.flows.particles import Flow
from sdeprob.solvers.flows.solver import ParticleSolver

STEPS = 30  # towards each target
_RATE = 0.8


def stein_velocity(z: Array, entropy_weight: Array) -> tuple[Array, Array]:
    """`Σₗ -K(zₖ, zₗ) zₗ + cₗ ∂K(zₖ, zₗ)`, and `Σₗ K(zₖ, zₗ)`, for sorted `z` and `K = exp(-|zₖ - zₗ|)`.

    The kernel's slope is averaged over each gap. This kernel factors, so running sums replace all pairs.
    """
    gaps, growth = jnp.diff(z), jnp.exp(z)
    repulsion = entropy_weight * divide(-jnp.expm1(-gaps), gaps, 1.0)
    ones = jnp.ones_like(z)
    below = jnp.cumsum(jnp.stack([padded(repulsion, 1, 0) - z, ones]) * growth, -1) / growth
    above = lax.cumsum(jnp.stack([-padded(repulsion, 0, 1) - z, ones]) / growth, z.ndim, reverse=True) * growth
    return below[0] + above[0] + z, below[1] + above[1] - 1


@jax.jit
def stein_steps(z: Array, energy: Energy) -> Array:
    entropy_weight, stiffness = energy.entropy_weight, padded(energy.pressure, 1, 0) + padded(energy.pressure, 0, 1)

    def step(_: Array, z: Array) -> Array:
        velocity, weight = stein_velocity(z, entropy_weight)
        z = z + _RATE * velocity / (weight + stiffness)
        return lax.cond((jnp.diff(z) < 0).any(), _untangled, lambda z: z, z)

    return lax.fori_loop(0, STEPS, step, z)


def _untangled(z: Array) -> Array:
    """Particles that have crossed meet halfway, which unlike a sort keeps the cost linear."""
    return (lax.cummax(z, 1) + lax.cummin(z, 1, reverse=True)) / 2


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SVGD(ParticleSolver):
    """Moves each state's particles by kernelised Stein steps towards their Bellman target (Wiltzer, 2021).

    A step costs time in proportion to the particles. It has the targets of `JKO`, and so the same
    limit, which it takes longer to reach.

    Args:
        particles: The number of particles at each state.
        nodes: The number of nodes along each axis of the state.
        steps: The number of time steps within a transition.
        initial: Returns whose quantiles are the first particles. By default all start at 0.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.SVGD(), tol=0.05).mean():.1f}")
        0.5
    """

    _transition_plan = TransitionPlan(seconds=1.5e-6)

    def _flow(self, particles: np.ndarray, recorder: Recorder) -> Flow:
        return Descent(stein_steps, particles, recorder)
