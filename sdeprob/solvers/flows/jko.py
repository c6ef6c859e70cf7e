"""The flow of Wasserstein proximal steps (Jordan, Kinderlehrer and Otto, 1998).

A step of length `h` takes the particles `z` to

    argmin over y of  W₂²(y, z) / (2h) + E(y).

On a line, `W₂²(y, z) = Σₖ mₖ (yₖ - zₖ)²` for sorted particles with the masses `m`. So this is the implicit Euler step
of the gradient flow of `E`. It is stable at any length, keeps the particles in order, and never raises `E`. With the
gaps `gⱼ = yⱼ₊₁ - yⱼ`, the energy in each form is

    generator (`jko_step`):         E(y) = Σₖ mₖ (κ yₖ² / 2 - sourceₖ yₖ) - Σⱼ cⱼ log gⱼ,
    transitions (`proximal_step`):  E(y) = ½ Σₖ yₖ² - Σⱼ cⱼ log gⱼ,  with each `mₖ` taken as 1.

In the first the model's generator sets `κ`, the source and the weights `c`. In the second `c` is such that the minimum
is the Bellman target. Only neighbours interact, so each step of Newton's method solves one tridiagonal system.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob._runtime.compiling import jit
from sdeprob.pde.tridiagonal import tridiagonal_solve
from sdeprob.solvers.bellman.transitions.operator import TransitionPlan
from sdeprob.solvers.flows.descent import DescendingPopulation, TargetEnergy
from sdeprob.solvers.flows.flow import Flow, FlowCoefficients, GaussianCells, padded
from sdeprob.solvers.flows.solver import ParticleSolver

# These are for the generator form.
_NEWTON_STEPS = 4  # a fixed number, so that the step can be differentiated in reverse
_MOST_SHRINKING = 8  # the factor by which one of them may lower a gap or a pressure, so that both stay positive

# These are for the transitions form.
STEP = 4.0  # `h`; a step divides the distance to the minimum by at least `1 + h`
_MOST_NEWTON_STEPS = 60
_SETTLED = 1e-3  # Newton's method stops once it would change no gap by more than this share
_MOST_CLOSING = 0.9  # the share of a gap that one Newton step may close
_TRIAL_SHARES = (1.0, 0.5, 0.1, 0.0)  # of a Newton step, which the line search compares; the last stays in place


class _GapIterate(NamedTuple):
    """An iterate of `jko_step`. Its gaps are kept positive, so at first they may differ from its particles'."""

    gaps: Float[Array, "gap node"]
    pressures: Float[Array, "gap node"]
    particles: Float[Array, "particle node"]


def jko_step(
    z: Float[jax.Array, "node particle"], coefficients: FlowCoefficients, cells: GaussianCells, length: Array
) -> Float[Array, "node particle"]:
    """Returns the particles after one proximal step of this length `h`, in generator form.

    Call `pⱼ = cⱼ / gⱼ` the pressure in a gap. The objective is least where

        yₖ = freeₖ - mobilityₖ (pₖ - pₖ₋₁),    freeₖ = (zₖ + h sourceₖ) / (1 + hκ),    mobilityₖ = h / (mₖ (1 + hκ)).

    So the gaps are linear in the pressures, and Newton's method is needed only for `gⱼ pⱼ = cⱼ`. The pressure beyond
    the outer particles is 0. With `μ` for the mobility, each Newton step solves for the new pressures `p'` in

        (μⱼ + μⱼ₊₁ + gⱼ / pⱼ) p'ⱼ - μⱼ p'ⱼ₋₁ - μⱼ₊₁ p'ⱼ₊₁ = gⱼ + cⱼ / pⱼ - (freeⱼ₊₁ - freeⱼ).

    The particles `z` must increase strictly, since the first pressures divide by their gaps.
    """
    # The arrays are transposed, so that the tridiagonal solver runs along the particles for all nodes at once.
    contraction = 1 / (1 + length * coefficients.rate)
    free = (contraction * (z + length * coefficients.source)).T
    mobility = (contraction * length / cells.masses).T
    weights = coefficients.entropy_weight(cells).T

    def newton_step(iterate: _GapIterate, _: None) -> tuple[_GapIterate, None]:
        # Linearised, `g p = c` gives the new gaps as `g + c / p - (g / p) p'`. They must equal the new particles' gaps.
        gaps, pressures, _particles = iterate
        diagonal = mobility[1:] + mobility[:-1] + gaps / pressures
        right = gaps + weights / pressures - jnp.diff(free, axis=0)
        new_pressures = _solve_by_thomas(diagonal, mobility[:-1], right)
        pressure_differences = jnp.diff(jnp.pad(new_pressures, ((1, 1), (0, 0))), axis=0)
        particles = free - mobility * pressure_differences

        positive_gaps = jnp.maximum(jnp.diff(particles, axis=0), gaps / _MOST_SHRINKING)
        positive_pressures = jnp.maximum(new_pressures, pressures / _MOST_SHRINKING)
        return _GapIterate(positive_gaps, positive_pressures, particles), None

    first_gaps = jnp.diff(z).T
    last, _ = lax.scan(newton_step, _GapIterate(first_gaps, weights / first_gaps, free), length=_NEWTON_STEPS)
    return last.particles.T


class _ReducedRow(NamedTuple):
    """Row `k` of a system after elimination: `x[k] = offset + inverse_pivot * coupling[k + 1] * x[k + 1]`."""

    inverse_pivot: Array
    offset: Array


def _solve_by_thomas(
    diagonal: Float[Array, "row system"], coupling: Float[Array, "row system"], right: Float[Array, "row system"]
) -> Float[Array, "row system"]:
    """Solves `diagonal[k] x[k] - coupling[k] x[k - 1] - coupling[k + 1] x[k + 1] = right[k]` for each column.

    It is Thomas' algorithm, which over many short systems is several times as fast as LAPACK.

    `coupling[0]` has no effect. There is no pivoting, so the system must be diagonally dominant, as that of `jko_step`
    is.
    """

    def eliminate(before: _ReducedRow, row: tuple[Array, Array, Array]) -> tuple[_ReducedRow, _ReducedRow]:
        row_diagonal, row_coupling, row_right = row
        inverse_pivot = 1 / (row_diagonal - row_coupling**2 * before.inverse_pivot)
        reduced = _ReducedRow(inverse_pivot, offset=inverse_pivot * (row_right + row_coupling * before.offset))
        return reduced, reduced

    def substitute(coupled_next: Array, row: tuple[_ReducedRow, Array]) -> tuple[Array, Array]:
        """Returns `coupling[k] * x[k]` and `x[k]`, from `coupling[k + 1] * x[k + 1]`."""
        reduced, row_coupling = row
        x = reduced.offset + reduced.inverse_pivot * coupled_next
        return row_coupling * x, x

    zeros: Array = jnp.zeros_like(right[0])
    _, reduced_rows = lax.scan(eliminate, _ReducedRow(zeros, zeros), (diagonal, coupling, right))
    _, solution = lax.scan(substitute, zeros, (reduced_rows, coupling), reverse=True)
    return solution


class _LineSearchIterate(NamedTuple):
    """An iterate of `proximal_step`."""

    particles: Float[jax.Array, " particle"]
    is_moving: ArrayLike  # whether the last Newton step still made progress
    steps: Array | int  # taken so far


@jit
@jax.vmap
def proximal_step(z: Float[jax.Array, " particle"], energy: TargetEnergy) -> Float[jax.Array, " particle"]:
    """Returns `argmin |y - z|² / (2 STEP) + energy.at(y)`: one proximal step in the transitions form.

    It takes Newton steps with a line search. It is written for one node, and mapped over a first axis of nodes. With
    the pressures `pⱼ = cⱼ / gⱼ`, the gradient is `(yₖ - zₖ) / STEP + yₖ + pₖ - pₖ₋₁`. The Hessian is `1 + 1 / STEP` on
    the diagonal, plus a second difference in which each gap has the stiffness `cⱼ / gⱼ²`.
    """
    weights = energy.entropy_weight

    def objective(y: Array) -> Array:
        return ((y - z) ** 2).sum() / (2 * STEP) + energy.at(y)

    def newton_step(iterate: _LineSearchIterate) -> _LineSearchIterate:
        y = iterate.particles
        gaps = jnp.diff(y)
        pressures = weights / gaps
        gradient = (y - z) / STEP + y + padded(pressures, 0, 1) - padded(pressures, 1, 0)
        stiffness = weights / gaps**2
        below = padded(stiffness, 1, 0)
        above = padded(stiffness, 0, 1)
        direction = -tridiagonal_solve(-below, 1 + 1 / STEP + below + above, -above, gradient)

        # The step is shortened so that no gap closes, and then so that the objective does not rise.
        gap_changes = jnp.diff(direction) / gaps
        # `_MOST_CLOSING / closing` is 1, unless the whole step would close more than that share of some gap.
        closing = jnp.maximum(_MOST_CLOSING, -gap_changes.min())
        shares = jnp.array(_TRIAL_SHARES)[:, None] * _MOST_CLOSING / closing
        trials = y + shares * direction
        # A trial in which rounding has made a gap negative has the objective NaN, and is passed over.
        best = jnp.nanargmin(jax.vmap(objective)(trials))
        is_moving = (jnp.abs(gap_changes).max() > _SETTLED) & (best < len(_TRIAL_SHARES) - 1)
        return _LineSearchIterate(trials[best], is_moving, iterate.steps + 1)

    def goes_on(iterate: _LineSearchIterate) -> ArrayLike:
        return jnp.logical_and(iterate.is_moving, iterate.steps < _MOST_NEWTON_STEPS)

    # Gaps can differ from the answer's by many decades, unless they start from those of the energy's minimum.
    guess = jnp.where(objective(energy.minimum) < objective(z), energy.minimum, z)
    return lax.while_loop(goes_on, newton_step, _LineSearchIterate(guess, is_moving=True, steps=0)).particles


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class JKO(ParticleSolver):
    """Moves each state's particles by Wasserstein proximal steps (Wiltzer, 2021).

    It solves the equation of the return's quantiles, `L q + r - βq - ½ ∂/∂u (D / (∂q/∂u)) = 0` with `D = |σᵀ∇q|²`. The
    generator sets the particles' drift and their temperature `D`. For barriers and jumps, the particles move towards a
    target from simulated transitions.

    Choose it for many starts or a field, in three or more dimensions. The work of a step is linear in the particles. In
    generator form the work hardly grows with the starts, but a first call compiles for about 20 seconds.

    Args:
        form: `"generator"` or `"transitions"`. By default the first, wherever it can hold the law and neither
            `nodes` nor `steps` is given.
        basis: The number of functions of the state. With transitions, it replaces a mesh by scattered states.
        nodes: The number of scattered states; on a mesh, that along each axis.
        steps: Of the flow, or in time if the law depends on it; with transitions, the steps within one.
        particles: The number of particles at each state.
        initial: Returns whose quantiles are the first particles. By default a Gaussian, or with transitions 0.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.JKO(), tol=0.05).mean():.1f}")
        0.5
    """

    flow = Flow(
        step=jko_step,
        step_seconds=8e-8,
        stationary_steps=48,
        sweeps=2,
        population=partial(DescendingPopulation, proximal_step, records_energy=True),
        transitions=TransitionPlan(seconds=5e-7),
        lowers_energy=True,
    )
