"""The flow of Stein variational gradient descent (Liu and Wang, 2016), with the Stein operator of a diffusion.

The particles move explicitly down the gradient of an energy `E`, smoothed by a positive definite kernel `K`:

    dzₖ/ds = -Σₗ K(k, l) ∂E/∂zₗ.

So they come to rest at the minimum of `E`, as those of `JKO` do. With the masses `m` and the gaps `gⱼ = zⱼ₊₁ - zⱼ`, the
energy and the kernel in each form are

    generator (`svgd_step`):      E(z) = Σₖ mₖ (κ zₖ² / 2 - sourceₖ zₖ) - Σⱼ cⱼ log gⱼ,
                                  K(k, l) ∝ exp(-|scoreₖ - scoreₗ| / width) / max(mₖ, mₗ),

    transitions (`stein_steps`):  E(z) = ½ Σₖ zₖ² - Σⱼ cⱼ log gⱼ,
                                  K(k, l) = exp(-|zₖ - zₗ|).

In the first the model's generator sets `κ`, the source and the weights `c`, and a score is a particle's place in a
standard Gaussian. In the second `c` is such that the minimum is the Bellman target.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide
from sdeprob._runtime.compiling import jit
from sdeprob.solvers.bellman.transitions.operator import TransitionPlan
from sdeprob.solvers.flows.descent import DescendingPopulation, TargetEnergy
from sdeprob.solvers.flows.flow import Flow, FlowCoefficients, GaussianCells, padded
from sdeprob.solvers.flows.solver import ParticleSolver

_SAFETY = 0.8  # the share of the longest stable step that is taken

# These are for the generator form.
_KERNEL_WIDTH = 0.6  # in normal scores
_STIFFEST = 10.0  # the fastest rate at which a gap relaxes, times the length of the step

# This is for the transitions form.
STEPS = 30  # in one move towards a target


def svgd_step(
    z: Float[jax.Array, "node particle"], coefficients: FlowCoefficients, cells: GaussianCells, length: Array
) -> Float[Array, "node particle"]:
    """Returns the particles after one Stein step in generator form: `z - S K S ∇E(z)`.

    The diagonal `S` holds the root of each particle's own step length, `_SAFETY / (1 / length + κ + stiffness)`. There
    `κ` is the rate at which the potential relaxes, and `stiffness` is that of the entropy, which is the term in
    `log gⱼ`. So the step is nearly `_SAFETY * length` where the equation is not stiff, and never too long to be stable.
    With `S` on both sides the matrix stays positive definite, so the particles still rest only where `∇E` is 0.
    """
    weights = coefficients.entropy_weight(cells)
    gaps = jnp.diff(z)
    gaussian_gaps = np.diff(cells.scores)

    # The narrowest gap is that at which the entropy's stiffness reaches about `_STIFFEST / length`.
    narrowest = gaussian_gaps * jnp.sqrt(length * weights / cells.gap_masses / _STIFFEST)
    # Below that gap the pressure `c / g` follows its tangent. Otherwise its stiffness would shorten the steps of all
    # particles within the kernel's reach, until they hardly moved.
    eased_gaps = jnp.maximum(gaps, narrowest)
    pressures = weights * (2 * eased_gaps - gaps) / eased_gaps**2
    forces = cells.masses * (coefficients.source - coefficients.rate * z) - jnp.diff(padded(pressures, 1, 1))  # `-∇E`

    # The stiffness is the curvature of the entropy for a move on the kernel's scale, averaged over the kernel.
    kernel = _kernel_in_scores(cells)
    gap_stiffness = weights * (gaussian_gaps / _KERNEL_WIDTH / eased_gaps) ** 2
    particle_stiffness = (padded(gap_stiffness, 1, 0) + padded(gap_stiffness, 0, 1)) / 2
    stiffness = particle_stiffness @ (kernel / (cells.masses @ kernel))

    root_lengths = jnp.sqrt(_SAFETY * length / (1 + length * (coefficients.rate + stiffness)))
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


@jit
def stein_steps(z: Float[jax.Array, "node particle"], energy: TargetEnergy) -> Float[jax.Array, "node particle"]:
    """Returns the particles after `STEPS` Stein steps down the energy, in the transitions form.

    Each particle's velocity is divided by the rate at which it relaxes: its sum over the kernel for the potential, and
    the pressures beside it for the entropy.
    """
    weights = energy.entropy_weight
    stiffness = padded(energy.pressure, 1, 0) + padded(energy.pressure, 0, 1)

    def step(_index: jax.Array, z: jax.Array) -> jax.Array:
        velocity, kernel_sums = stein_velocity(z, weights)
        moved = z + _SAFETY * velocity / (kernel_sums + stiffness)
        have_crossed = (jnp.diff(moved) < 0).any()
        return lax.cond(have_crossed, _uncrossed, lambda z: z, moved)

    return lax.fori_loop(0, STEPS, step, z)


def stein_velocity(
    z: Float[jax.Array, "*node particle"], entropy_weight: Float[Array, "*node gap"]
) -> tuple[Float[jax.Array, "*node particle"], Float[jax.Array, "*node particle"]]:
    """Returns the velocity of each sorted particle, and its sum `Σₗ K(k, l)` over the kernel `K = exp(-|zₖ - zₗ|)`.

    After summation by parts, the velocity `-Σₗ K(k, l) ∂E/∂zₗ` is SVGD's usual attraction and repulsion:

        -Σₗ K(k, l) zₗ + Σⱼ cⱼ (K(k, j + 1) - K(k, j)) / gⱼ.

    This kernel is `exp(zₗ) / exp(zₖ)` for `l ≤ k`, and the inverse for `l ≥ k`. So two running sums replace the sum
    over all pairs, and the cost is linear.
    """
    gaps = jnp.diff(z)
    # A gap's term is this times the kernel at its end that is nearer to particle `k`, with a minus if it is above `k`.
    repulsion = entropy_weight * divide(-jnp.expm1(-gaps), gaps, 1.0)
    ones = jnp.ones_like(z)
    terms_below = jnp.stack([padded(repulsion, 1, 0) - z, ones])
    terms_above = jnp.stack([-padded(repulsion, 0, 1) - z, ones])

    exp_z = jnp.exp(z)
    velocity_below, sums_below = jnp.cumsum(terms_below * exp_z, axis=-1) / exp_z
    velocity_above, sums_above = lax.cumsum(terms_above / exp_z, axis=terms_above.ndim - 1, reverse=True) * exp_z
    # Both running sums include the particle itself, so its own term is taken out once.
    return velocity_below + velocity_above + z, sums_below + sums_above - 1


def _uncrossed(z: Float[jax.Array, "node particle"]) -> Float[jax.Array, "node particle"]:
    """Returns the particles in order. Those that have crossed meet halfway, which costs less than a sort."""
    return (lax.cummax(z, axis=1) + lax.cummin(z, axis=1, reverse=True)) / 2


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
        step_seconds=2e-8,
        stationary_steps=96,
        sweeps=4,
        population=partial(DescendingPopulation, stein_steps),
        transitions=TransitionPlan(seconds=1.5e-6),
    )
