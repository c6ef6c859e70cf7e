"""The Wasserstein proximal step of Jordan, Kinderlehrer and Otto (1998)."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.pde.tridiagonal import tridiagonal_solve
from sdeprob.solvers.bellman.transitions.operator import TransitionPlan
from sdeprob.solvers.flows.descent import Descent, Energy, padded
from sdeprob.solvers.flows.flow import Flow
from sdeprob.solvers.flows.generator import Cells, Dynamics
from sdeprob.solvers.flows.solver import ParticleSolver

STEP = 4.0
_MOST_ITERATIONS = 60
_NEWTON_STEPS = 4
_SHARES = (1.0, 0.5, 0.1, 0.0)  # of a Newton step


@jit
@jax.vmap
def proximal_step(z: Array, energy: Energy) -> Array:
    """`argmin |y - z|² / (2 STEP) + energy(y)`. On a line, the first term is the squared W₂ distance."""
    entropy_weight = energy.entropy_weight

    def objective(y: Array) -> Array:
        return ((y - z) ** 2).sum() / (2 * STEP) + energy.energy(y)

    def newton(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        y, _, count = carry
        gaps = jnp.diff(y)
        force = entropy_weight / gaps
        stiffness = entropy_weight / gaps**2
        gradient = (y - z) / STEP + y + padded(force, 0, 1) - padded(force, 1, 0)
        below = padded(stiffness, 1, 0)
        above = padded(stiffness, 0, 1)
        move = -tridiagonal_solve(-below, 1 + 1 / STEP + below + above, -above, gradient)
        strain = jnp.diff(move) / gaps
        # No gap may close, and the objective may not rise.
        trials = y + jnp.array(_SHARES)[:, None] * 0.9 / jnp.maximum(0.9, -strain.min()) * move
        best = jnp.nanargmin(jax.vmap(objective)(trials))
        return trials[best], (abs(strain).max() > 1e-3) & (best < len(_SHARES) - 1), count + 1

    # Gaps can differ from the answer's by many decades, unless they start from the minimum point's.
    guess = jnp.where(objective(energy.minimum) < objective(z), energy.minimum, z)
    return lax.while_loop(lambda carry: carry[1] & (carry[2] < _MOST_ITERATIONS), newton, (guess, True, 0))[0]


def jko_step(z: Array, dynamics: Dynamics, cells: Cells, length: Array) -> Array:
    """`argmin W₂²(y, z) / (2 length) + energy(y)`, by Newton's method on the gaps and on the pressures across them.

    At the minimum each gap times its pressure is the entropy's weight there, and the gaps are linear in the pressures.
    """
    shrinking = 1 / (1 + length * dynamics.rate)
    weight = dynamics.entropy_weight(cells).T
    free = (shrinking * (z + length * dynamics.source)).T
    mobility = (shrinking * length / cells.masses).T

    def newton(carry: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, Array, Array], None]:
        gaps, pressure, _ = carry
        diagonal = mobility[1:] + mobility[:-1] + gaps / pressure
        solved = _thomas(diagonal, mobility[:-1], gaps + weight / pressure - jnp.diff(free, axis=0))
        moved = free - mobility * jnp.diff(jnp.pad(solved, ((1, 1), (0, 0))), axis=0)
        return (jnp.maximum(jnp.diff(moved, axis=0), gaps / 8), jnp.maximum(solved, pressure / 8), moved), None

    gaps = jnp.diff(z).T
    return lax.scan(newton, (gaps, weight / gaps, free), length=_NEWTON_STEPS)[0][2].T


def _thomas(diagonal: Array, coupling: Array, right: Array) -> Array:
    """Thomas' algorithm for each column, with `-coupling[k]` between rows `k - 1` and `k`.

    Over many short systems it is several times as fast as LAPACK.
    """

    def forward(before: tuple[Array, Array], row: tuple[Array, Array, Array]) -> Any:
        inverse = 1 / (row[0] - row[1] ** 2 * before[0])
        return ((inverse, inverse * (row[2] + row[1] * before[1])),) * 2

    def backward(after: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        solved = row[1] + row[0] * after
        return row[2] * solved, solved

    zero = jnp.zeros_like(right[0])
    eliminated = lax.scan(forward, (zero, zero), (diagonal, coupling, right))[1]
    return lax.scan(backward, zero, (*eliminated, coupling), reverse=True)[1]


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class JKO(ParticleSolver):
    """Moves each state's particles by Wasserstein proximal steps (Wiltzer, 2021).

    The generator sets their drift and their temperature. Choose it for many starts or a field, in three or more
    dimensions. For barriers and jumps, the particles move towards a target from simulated transitions.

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
        population=partial(Descent, proximal_step, records_energy=True),
        transitions=TransitionPlan(seconds=5e-7),
        lowers_energy=True,
    )
