"""The Stein step, by which DEICIDE moves the particles of a return's law towards a target law.

Its kernel is wide, so particles that have come together get the same step, and would stay together as a false atom.
`step_to_a_sample` and `step_to_a_law` each add a term in the particles' ranks, which parts them again.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, middle_levels

_BANDWIDTH = 0.8  # the kernel's half-width, in standard deviations of the particles
_LEAST_BANDWIDTH = 0.01  # in the unit of returns; it is added, so that particles that coincide still have a kernel
_DAMPING = 0.05  # is added to the density, which shortens the steps of the sparse particles in the tails
_RANKED_SHARE = 0.75  # of the step to a sample


def stein_step(
    particles: Float[Array, "batch particle"], targets: Float[Array, "batch target"]
) -> Float[Array, "batch particle"]:
    """Returns how far each particle moves towards the empirical law of the targets.

    A particle at `z` moves by `(F(z) - G(z)) / f(z)`. Here `F` and `G` are the CDFs of the particles and of the
    targets, smoothed by a kernel `K`, and `f` is the particles' smoothed density.

    Where each target is a particle moved by a drift `w` and a noise of variance `D`, the gap `F - G` is
    `Σ K w + ½ D ∂K`. That is the step of Stein variational gradient descent (SVGD), with `D` as its temperature. The
    step is linear in the targets' law, so one sampled transition gives an unbiased estimate of it.
    """
    bandwidth = _bandwidth(particles)
    # The batch goes last, so that its bandwidths broadcast, and `scan` can run over the samples on the first axis.
    scaled_particles = particles.T / bandwidth
    scaled_targets = targets.T / bandwidth
    particle_cdf, density = _smoothed_cdf_and_density(scaled_particles, at=scaled_particles)
    target_cdf, _ = _smoothed_cdf_and_density(scaled_targets, at=scaled_particles)
    step = (bandwidth * (particle_cdf - target_cdf) / (density + _DAMPING)).T

    # A common shift takes the mean exactly to that of the targets, since the mean decides the action.
    shift = targets.mean(-1) - particles.mean(-1) - step.mean(-1)
    return step + shift[:, None]


def step_to_a_sample(
    particles: Float[Array, "batch particle"], targets: Float[Array, "batch target"]
) -> Float[Array, "batch particle"]:
    """Returns the Stein step, mixed with its limit for a sharp kernel, in which `F` is each particle's own level.

    Both are linear in the targets' law, so the targets may come from one sampled transition.
    """
    target_cdf = (1 + jnp.sign(particles[..., None] - targets[:, None]).mean(-1)) / 2
    gap = middle_levels(particles.shape[-1]) - target_cdf
    sharp = _bandwidth(particles)[:, None] * gap / (_kernel(particles).mean(-1) + _DAMPING)
    step = stein_step(particles, targets)
    return step + _RANKED_SHARE * _centred(sharp - step)


def step_to_a_law(
    particles: Float[Array, "batch particle"], targets: Float[Array, "batch 2*particle"]
) -> Float[Array, "batch particle"]:
    """Returns the Stein step, plus what its kernel smooths out of each particle's move to the targets of its rank.

    That move is not linear in the targets' law, so they must be the whole law, with two points for each particle.
    """
    moves = jnp.sort(targets).reshape(*particles.shape, 2).mean(-1) - particles
    kernel = _kernel(particles)
    smoothed = (kernel * moves[:, None]).sum(-1) / kernel.sum(-1)
    return stein_step(particles, targets) + _centred(moves - smoothed)


def _bandwidth(particles: Float[Array, "batch particle"]) -> Float[Array, " batch"]:
    return _BANDWIDTH * particles.std(-1) + _LEAST_BANDWIDTH


def _kernel(particles: Float[Array, "batch particle"]) -> Float[Array, "batch particle particle"]:
    scaled = particles / _bandwidth(particles)[:, None]
    return jnp.maximum(1 - jnp.abs(scaled[..., None] - scaled[:, None]), 0)


def _centred(steps: Float[Array, "batch particle"]) -> Float[Array, "batch particle"]:
    """Returns the steps less their mean, so that they leave the law's mean to the Stein step."""
    return steps - steps.mean(-1, keepdims=True)


def _smoothed_cdf_and_density(
    samples: Float[Array, "sample batch"], at: Float[Array, "point batch"]
) -> tuple[Float[jax.Array, "point batch"], Float[jax.Array, "point batch"]]:
    """Returns kernel estimates of the samples' CDF less ½, and of their density, at the given points.

    The kernel is the triangle `1 - |u|` on `[-1, 1]`, whose integral from 0 is `u (1 - |u| / 2)`.

    The ½ cancels in the difference of two CDFs. Both arguments are in units of the bandwidth.
    """

    def add_sample(sums: tuple[jax.Array, jax.Array], sample: Array) -> tuple[tuple[jax.Array, jax.Array], None]:
        cdf_sum, density_sum = sums
        u = jnp.clip(at - sample, -1, 1)
        return (cdf_sum + u * (1 - abs(u) / 2), density_sum + 1 - abs(u)), None

    zeros = jnp.zeros_like(at)
    (cdf_sum, density_sum), _ = jax.lax.scan(add_sample, (zeros, zeros), samples)
    return cdf_sum / len(samples), density_sum / len(samples)
