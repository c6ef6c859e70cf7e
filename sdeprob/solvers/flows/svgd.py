"""The flow of Stein variational gradient descent (Liu and Wang, 2016), with the Stein operator of a diffusion.

The particles move explicitly down the gradient of an energy `E`, smoothed by a positive definite kernel `K`:

    dzₖ/ds = -Σₗ K(k, l) ∂E/∂zₗ.

So they come to rest at the minimum of `E`, as those of `JKO` do. With the masses `m` and the gaps `gⱼ = zⱼ₊₁ - zⱼ`, the
energy and the kernel in each form are

    generator (`svgd_step`):      E(z) = Σₖ mₖ (κ zₖ² / 2 - sourceₖ zₖ) - Σⱼ cⱼ log gⱼ,
                                  K(k, l) ∝ exp(-|scoreₖ - scoreₗ| / width) / max(mₖ, mₗ),

    transitions (`stein_steps`):  E(z) = Σₖ mₖ E ρ(Y - zₖ; uₖ),
                                  K(k, l) = min(lengthₖ, lengthₗ) times 1 for k = l, and 0.4 for neighbours.

In the first the model's generator sets `κ`, the source and the weights `c`, and a score is a particle's place in a
standard Gaussian. The second is the energy distance to draws `Y` of the backed-up law, which `descent.py` describes.
"""

import dataclasses
from functools import partial

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, count_below, namespace
from sdeprob.solvers.bellman.transitions.operator import TransitionPlan
from sdeprob.solvers.flows.descent import BackedUpSample, DescendingPopulation
from sdeprob.solvers.flows.flow import Flow, FlowCoefficients, GaussianCells, padded
from sdeprob.solvers.flows.solver import ParticleSolver

# These are for the generator form.
_SAFETY = 0.8  # the share of the longest stable step that is taken
_KERNEL_WIDTH = 0.6  # in normal scores
_STIFFEST = 10.0  # the fastest rate at which a gap relaxes, times the length of the step

# These are for the transitions form.
_STEPS = 20  # in one move towards a sample
_NEIGHBOURS = 0.4  # the kernel between adjacent ranks; below a half it is positive definite
_LEAST_LENGTH = 0.1  # of a first step, over the gap between evenly spaced particles
_LENGTHENING = 1.6
_SHORTENING = 0.4


def svgd_step(
    z: Float[Array, "node particle"], coefficients: FlowCoefficients, cells: GaussianCells, length: Array
) -> Float[Array, "node particle"]:
    """Returns the particles after one Stein step in generator form: `z - S K S ∇E(z)`.

    The diagonal `S` holds the root of each particle's own step length, `_SAFETY / (1 / length + κ + stiffness)`. There
    `κ` is the rate at which the potential relaxes, and `stiffness` is that of the entropy, which is the term in
    `log gⱼ`. So the step is nearly `_SAFETY * length` where the equation is not stiff, and never too long to be stable.
    With `S` on both sides the matrix stays positive definite, so the particles still rest only where `∇E` is 0.
    """
    xp = namespace(z, coefficients, length)
    weights = coefficients.entropy_weight(cells)
    gaps = xp.diff(z)
    gaussian_gaps = np.diff(cells.scores)

    # The narrowest gap is that at which the entropy's stiffness reaches about `_STIFFEST / length`.
    narrowest = gaussian_gaps * xp.sqrt(length * weights / cells.gap_masses / _STIFFEST)
    # Below that gap the pressure `c / g` follows its tangent. Otherwise its stiffness would shorten the steps of all
    # particles within the kernel's reach, until they hardly moved.
    eased_gaps = xp.maximum(gaps, narrowest)
    pressures = weights * (2 * eased_gaps - gaps) / eased_gaps**2
    forces = cells.masses * (coefficients.source - coefficients.rate * z) - xp.diff(padded(pressures, 1, 1))  # `-∇E`

    # The stiffness is the curvature of the entropy for a move on the kernel's scale, averaged over the kernel.
    kernel = _kernel_in_scores(cells)
    gap_stiffness = weights * (gaussian_gaps / _KERNEL_WIDTH / eased_gaps) ** 2
    particle_stiffness = (padded(gap_stiffness, 1, 0) + padded(gap_stiffness, 0, 1)) / 2
    stiffness = particle_stiffness @ (kernel / (cells.masses @ kernel))

    root_lengths = xp.sqrt(_SAFETY * length / (1 + length * (coefficients.rate + stiffness)))
    return z + root_lengths * ((root_lengths * forces) @ kernel)


def _kernel_in_scores(cells: GaussianCells) -> Float[np.ndarray, "particle particle"]:
    """Returns the generator form's kernel `K(k, l) ∝ exp(-|scoreₖ - scoreₗ| / width) / max(mₖ, mₗ)`.

    The force on a particle is proportional to its mass, so without a division by mass the light particles in the tails
    would hardly move. The larger of the two masses keeps `K` symmetric and positive definite, and keeps the force on a
    heavy particle from being magnified at a light one.

    The scale is such that `Σₗ K(k, l) mₗ ≤ 1` in each row. The potential then relaxes no faster than at the rate `κ`,
    which the stable step length in `svgd_step` assumes.
    """
    laplace = np.exp(-np.abs(cells.scores - cells.scores[:, None]) / _KERNEL_WIDTH)
    larger_masses = np.maximum(cells.masses[:, None], cells.masses)
    return laplace / laplace.sum(1).max() / larger_masses


def stein_steps(
    particles: Float[np.ndarray, "node particle"], sample: BackedUpSample
) -> Float[np.ndarray, "node particle"]:
    """Returns the particles after `_STEPS` Stein steps down the energy, in the transitions form.

    The gradient jumps at each draw, so no one length of step is stable. Each particle has its own, which grows while
    its force keeps its sign and shrinks when that turns (Riedmiller and Braun, 1993). A force counts for at most one
    cell of probability, so that a particle moves by about its length.
    """
    count = particles.shape[-1]
    gaps = np.diff(particles)
    lengths = (padded(gaps, 1, 0) + padded(gaps, 0, 1)) / 2 + _LEAST_LENGTH * sample.span(particles) / count
    earlier_forces = np.zeros_like(particles)
    for _ in range(_STEPS):
        forces = np.clip(-count * sample.gradient(particles), -1, 1)
        if not forces.any():
            break
        agreement = forces * earlier_forces
        lengths = lengths * np.where(agreement > 0, _LENGTHENING, np.where(agreement < 0, _SHORTENING, 1))
        # Each particle keeps its level while it moves, so they are sorted only at the end.
        particles = sample.held_by_atoms(particles, particles + stein_velocity(forces, lengths))
        earlier_forces = forces
    return _on_near_draws(particles, sample, lengths)


def stein_velocity(
    forces: Float[np.ndarray, "node particle"], lengths: Float[np.ndarray, "node particle"]
) -> Float[np.ndarray, "node particle"]:
    """Returns `Σₗ K(k, l) forceₗ`, where `K(k, l)` is the lesser of the two lengths times a kernel in their ranks."""
    shared = _NEIGHBOURS * np.minimum(lengths[:, 1:], lengths[:, :-1])
    return lengths * forces + padded(shared * forces[:, 1:], 0, 1) + padded(shared * forces[:, :-1], 1, 0)


def _on_near_draws(
    particles: Float[np.ndarray, "node particle"], sample: BackedUpSample, lengths: Float[np.ndarray, "node particle"]
) -> Float[np.ndarray, "node particle"]:
    """Returns the particles with each on its nearest draw, if that is within a step.

    Explicit steps only swing about a draw, so without this the particles would take far more of them to rest.
    """
    draws = sample.draws
    above = np.minimum(count_below(draws, particles, inclusive=False), draws.shape[-1] - 1)
    higher = np.take_along_axis(draws, above, -1)
    lower = np.take_along_axis(draws, np.maximum(above - 1, 0), -1)
    nearest = np.where(higher - particles < particles - lower, higher, lower)
    return np.sort(np.where(np.abs(nearest - particles) <= lengths, nearest, particles))


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SVGD(ParticleSolver):
    """Moves each state's particles by kernelised Stein steps (Wiltzer, 2021).

    It solves the same equation of the quantiles as `JKO`, and has the same limit. Its steps are explicit, so they are
    cheaper, and it needs more of them. Choose it to study or compare the method; otherwise `JKO` serves.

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
        step_seconds=8e-8,
        stationary_steps=96,
        sweeps=4,
        population=partial(DescendingPopulation, stein_steps),
        transitions=TransitionPlan(seconds=1.5e-6),
    )
