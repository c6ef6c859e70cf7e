"""The flow of Wasserstein proximal steps (Jordan, Kinderlehrer and Otto, 1998).

A step of length `h` takes the particles `z` to

    argmin over y of  W₂²(y, z) / (2h) + E(y).

On a line, `W₂²(y, z) = Σₖ mₖ (yₖ - zₖ)²` for sorted particles with the masses `m`. So this is the implicit Euler step
of the gradient flow of `E`. It is stable at any length, keeps the particles in order, and never raises `E`. With the
gaps `gⱼ = yⱼ₊₁ - yⱼ`, the energy in each form is

    generator (`jko_step`):         E(y) = Σₖ mₖ (κ yₖ² / 2 - sourceₖ yₖ) - Σⱼ cⱼ log gⱼ,
    transitions (`proximal_step`):  E(y) = Σₖ mₖ E ρ(Y - yₖ; uₖ).

In the first the model's generator sets `κ`, the source and the weights `c`. Only neighbours interact, so each step of
Newton's method solves one tridiagonal system. The second is the energy distance to draws `Y` of the backed-up law,
which `descent.py` describes.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, count_below, namespace
from sdeprob._runtime.host_or_compiled import scan
from sdeprob.solvers.bellman.transitions.operator import TransitionPlan
from sdeprob.solvers.flows.descent import BackedUpSample, DescendingPopulation
from sdeprob.solvers.flows.flow import Flow, FlowCoefficients, GaussianCells
from sdeprob.solvers.flows.solver import ParticleSolver

# These are for the generator form.
_NEWTON_STEPS = 4  # a fixed number, so that the step can be differentiated in reverse
_MOST_SHRINKING = 8  # the factor by which one of them may lower a gap or a pressure, so that both stay positive

# This is for the transitions form.
_STEPS_ACROSS = 3  # in which the least gradient takes a particle across the whole law


class _GapIterate(NamedTuple):
    """An iterate of `jko_step`. Its gaps are kept positive, so at first they may differ from its particles'."""

    gaps: Float[Array, "gap node"]
    pressures: Float[Array, "gap node"]
    particles: Float[Array, "particle node"]


def jko_step(
    z: Float[Array, "node particle"], coefficients: FlowCoefficients, cells: GaussianCells, length: Array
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
    xp = namespace(z, coefficients, length)
    contraction = 1 / (1 + length * coefficients.rate)
    free = (contraction * (z + length * coefficients.source)).T.copy()
    mobility = (contraction * length / cells.masses).T.copy()
    weights = coefficients.entropy_weight(cells).T.copy()

    def newton_step(iterate: _GapIterate, _: Array) -> tuple[_GapIterate, None]:
        # Linearised, `g p = c` gives the new gaps as `g + c / p - (g / p) p'`. They must equal the new particles' gaps.
        gaps, pressures, _particles = iterate
        diagonal = mobility[1:] + mobility[:-1] + gaps / pressures
        right = gaps + weights / pressures - xp.diff(free, axis=0)
        new_pressures = _solve_by_thomas(diagonal, mobility[:-1], right)
        pressure_differences = xp.diff(xp.pad(new_pressures, ((1, 1), (0, 0))), axis=0)
        particles = free - mobility * pressure_differences

        positive_gaps = xp.maximum(xp.diff(particles, axis=0), gaps / _MOST_SHRINKING)
        positive_pressures = xp.maximum(new_pressures, pressures / _MOST_SHRINKING)
        return _GapIterate(positive_gaps, positive_pressures, particles), None

    first_gaps = xp.diff(z).T.copy()
    last, _ = scan(newton_step, _GapIterate(first_gaps, weights / first_gaps, free), np.arange(_NEWTON_STEPS))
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

    zeros: Array = namespace(right).zeros_like(right[0])
    _, reduced_rows = scan(eliminate, _ReducedRow(zeros, zeros), (diagonal, coupling, right))
    _, solution = scan(substitute, zeros, (reduced_rows, coupling), reverse=True)
    return solution


def proximal_step(
    particles: Float[np.ndarray, "node particle"], sample: BackedUpSample
) -> Float[np.ndarray, "node particle"]:
    """Returns the particles after one proximal step, in the transitions form.

    A step of length `h` takes particle `k` to the `y` for which `y + h F(y) = qₖ + h uₖ`. The left side rises, and
    jumps at each draw, so one search finds `y`, and a particle lands on an atom exactly.
    """
    draws = sample.draws
    draw_count = draws.shape[-1]
    length = step_length(particles, sample)
    levels = sample.levels(particles.shape[-1])
    just_above_draws = draws + length * np.arange(1, draw_count + 1) / draw_count
    passed = count_below(just_above_draws, particles + length * levels, inclusive=False)
    between_draws = particles + length * (levels - passed / draw_count)
    next_draws = np.take_along_axis(draws, np.minimum(passed, draw_count - 1), -1)
    return np.where(passed < draw_count, np.minimum(between_draws, next_draws), between_draws)


def step_length(particles: Float[np.ndarray, "node particle"], sample: BackedUpSample) -> Float[np.ndarray, "node 1"]:
    """Returns the length of `proximal_step`. It is long, since in a gap or a tail the gradient may be half a draw."""
    return 2 * sample.draws.shape[-1] * sample.span(particles) / _STEPS_ACROSS


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class JKO(ParticleSolver):
    """Moves each state's particles by Wasserstein proximal steps (Wiltzer, 2021).

    It solves the equation of the return's quantiles, `L q + r - βq - ½ ∂/∂u (D / (∂q/∂u)) = 0` with `D = |σᵀ∇q|²`. The
    generator sets the particles' drift and their temperature `D`. For barriers, the particles descend the energy
    distance to returns from simulated transitions.

    Choose it for many starts or a field, in three or more dimensions. The work of a step is linear in the particles. In
    generator form the work hardly grows with the starts.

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
        step_seconds=2e-7,
        stationary_steps=48,
        sweeps=2,
        population=partial(DescendingPopulation, proximal_step, records_energy=True),
        transitions=TransitionPlan(seconds=3e-7),
        lowers_energy=True,
    )
