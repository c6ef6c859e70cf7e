"""The Wasserstein proximal step of Jordan, Kinderlehrer and Otto (1998)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdeprob.arrays import Array
from sdeprob.solvers.flows.descent import Descent, Energy, padded
from sdeprob.solvers.flows.estimator import TransitionPlan
from sdeprob.solvers.flows.history import Recorder
from sdeprob.solvers.flows.particles import Flow
from sdeprob.solvers.flows.solver import ParticleSolver

STEP = 4.0
_MOST_ITERATIONS = 60
_SHARES = (1.0, 0.5, 0.1, 0.0)  # of a Newton step


@jax.jit
@jax.vmap
def proximal_step(z: Array, energy: Energy) -> Array:
    """`argmin |y - z|² / (2 STEP) + energy(y)`. On a line, the first term is the squared W₂ distance."""
    entropy_weight = energy.entropy_weight

    def objective(y: Array) -> Array:
        return ((y - z) ** 2).sum() / (2 * STEP) + energy.energy(y)

    def newton(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        y, _, count = carry
        gaps = jnp.diff(y)
        force, stiffness = entropy_weight / gaps, entropy_weight / gaps**2
        gradient = (y - z) / STEP + y + padded(force, 0, 1) - padded(force, 1, 0)
        below, above = padded(stiffness, 1, 0), padded(stiffness, 0, 1)
        move = -lax.linalg.tridiagonal_solve(-below, 1 + 1 / STEP + below + above, -above, gradient[:, None])[:, 0]
        strain = jnp.diff(move) / gaps
        # No gap may close, and the objective may not rise.
        trials = y + jnp.array(_SHARES)[:, None] * 0.9 / jnp.maximum(0.9, -strain.min()) * move
        best = jnp.nanargmin(jax.vmap(objective)(trials))
        return trials[best], (abs(strain).max() > 1e-3) & (best < len(_SHARES) - 1), count + 1

    # Gaps can differ from the answer's by many decades, unless they start from the minimum point's.
    guess = jnp.where(objective(energy.minimum) < objective(z), energy.minimum, z)
    return lax.while_loop(lambda carry: carry[1] & (carry[2] < _MOST_ITERATIONS), newton, (guess, True, 0))[0]


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class JKO(ParticleSolver):
    """Moves each state's particles by Wasserstein proximal steps towards their Bellman target (Wiltzer, 2021).

    The target comes from simulated transitions, and it sets the temperature. Choose it for particles
    and their history, in one or two state dimensions; for the law alone, `HJB` is quicker.

    Args:
        particles: The number of particles at each state.
        nodes: The number of nodes along each axis of the state.
        steps: The number of time steps within a transition.
        initial: Returns whose quantiles are the first particles. By default all start at 0.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.JKO(), tol=0.05).mean():.1f}")
        0.5
    """

    _transition_plan = TransitionPlan(seconds=5e-7)

    def _flow(self, particles: np.ndarray, recorder: Recorder) -> Flow:
        return Descent(proximal_step, particles, recorder, records_energy=True)
