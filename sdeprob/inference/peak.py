"""One peak of the posterior: finding it from a start, its curvature, and the resolution that the likelihood needs.

The potential is minus the log of the unnormalised posterior density, as a function of the unconstrained position.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.threads import in_threads
from sdeprob.inference.likelihood import Likelihood, Steps
from sdeprob.inference.metropolis import Mode
from sdeprob.inference.unknowns import Unknowns

_MOST_BIAS = 0.15  # that the resolution may leave, in posterior standard deviations
_MOST_FORWARD = 12  # unknowns whose gradient is taken in forward mode, where another value of steps compiles nothing
_MOST_WITHOUT_GRADIENTS = 10  # unknowns for which a costly likelihood is never differentiated
_DIFFERENCE_STEP = 1e-4  # of the central differences that then stand in for derivatives
_MOST_ADAPTATIONS = 8  # of a likelihood's grid, in one minimisation
_LEAST_GAIN = 0.5  # the fall of the potential below which the grid is not adapted again
_HUGE_POTENTIAL = 1e100  # what the minimiser sees where the potential or its gradient is not finite

Position = Float[np.ndarray, " unknown"]


class Target(NamedTuple):
    """The posterior density that is to be sampled."""

    likelihood: Likelihood
    unknowns: Unknowns

    @property
    def avoids_gradients(self) -> bool:
        """Whether gradients are costly, and the unknowns are few enough to do without them."""
        return self.likelihood.is_costly and self.unknowns.size <= _MOST_WITHOUT_GRADIENTS

    def potential(self, position: Float[Array, " unknown"], steps: Steps) -> tuple[jax.Array, Float[jax.Array, " row"]]:
        """Returns the potential, and the terms of the log likelihood that are part of it."""
        terms = self.likelihood.terms(self.unknowns.params(position), steps)
        return -self.unknowns.log_prior(position) - terms.sum(), terms

    def unadapted_potential(
        self, position: Float[Array, " unknown"], steps: Steps
    ) -> tuple[jax.Array, Float[jax.Array, " row"]]:
        """Returns the same from the likelihood's `unadapted_terms`, which hold at any position."""
        terms = self.likelihood.unadapted_terms(self.unknowns.params(position), steps)
        return -self.unknowns.log_prior(position) - terms.sum(), terms


compiled_potential = eqx.filter_jit(Target.potential)
compiled_unadapted_potential = eqx.filter_jit(Target.unadapted_potential)


class Peak(NamedTuple):
    """All that a sampler needs to start.

    Attributes:
        target: The density, with its likelihood's grid and its pseudo-observations adapted to the peak.
        position: The mode that has most mass, or just a plausible point if hidden states are sampled.
        factor: A matrix `L` for which `L Lᵀ` is the covariance of Laplace's approximation. It is `None` if hidden
            states are sampled.
        steps: The resolution of the likelihood.
        is_resolved: Whether that resolution is fine enough.
        modes: All the modes that hold some mass, of which the first is at `position`. Hidden states leave none.
        warning: Why the search for modes may have missed one, if it was cut short.
    """

    target: Target
    position: Position
    factor: Float[np.ndarray, "unknown unknown"] | None
    steps: int
    is_resolved: bool
    modes: tuple[Mode, ...] = ()
    warning: str | None = None


class NoFiniteLikelihood(Exception):
    """No position was found at which the likelihood is finite. `terms` are those at the one that came nearest."""

    def __init__(self, terms: Float[Array, " row"]):
        super().__init__(terms)
        self.terms = np.asarray(terms)


def recentred(target: Target, position: Position, steps: int) -> tuple[Target, Position]:
    """Returns a target whose hierarchical priors have the coordinates that suit its peak, and that peak.

    The curvature tells how much the data say of each value. That sets the pseudo-observations which
    `centring` describes, and those change the coordinates, so the peak is found again.
    """
    unknowns, position = target.unknowns.recentred(position, np.diag(_hessian(target, position, steps)))
    target, position, _ = minimised(target._replace(unknowns=unknowns), position, steps)
    return target, position


def minimised(
    target: Target, position: Position, steps: int, first_step: float = 1.0
) -> tuple[Target, Position, float]:
    """Minimises the potential by BFGS. Returns the target as it was last adapted, the minimum, and the value there.

    A likelihood's grid holds only near the parameters to which it was adapted. So adapting and minimising alternate
    until a round lowers the potential by less than `_LEAST_GAIN`, or for at most `_MOST_ADAPTATIONS` rounds. For a
    likelihood with no grid, adapting changes nothing, and a further round only continues the search.
    """
    # A costly likelihood gets a rough search, since the peak only starts the sampler, whose warm-up adapts further.
    limits = {"gtol": 0.1, "maxiter": 12} if target.likelihood.is_costly else {"gtol": 1e-3, "maxiter": 300}
    inverse_hessian = None
    for _ in range(_MOST_ADAPTATIONS):
        params = _compiled_params(target.unknowns, position)
        target = target._replace(likelihood=target.likelihood.adapted(params))
        first_value, gradient = _finite_value_and_gradient(position, target, steps)
        if inverse_hessian is None:
            # A full first step along a steep gradient could leave for where the likelihood is flat.
            inverse_hessian = np.eye(len(position)) * first_step / max(float(np.linalg.norm(gradient)), 1)
        options = {**limits, "hess_inv0": inverse_hessian}
        with np.errstate(all="ignore"):  # the line search overflows on a potential that is huge
            result = minimize(_finite_value_and_gradient, position, (target, steps), "BFGS", jac=True, options=options)
        position = result.x
        # The next round goes on from this curvature. SciPy refuses one that is not symmetric and positive definite.
        inverse_hessian = _if_positive_definite((result.hess_inv + result.hess_inv.T) / 2)
        if first_value - result.fun < _LEAST_GAIN:
            break
    return target, position, result.fun if result.fun < _HUGE_POTENTIAL else np.inf


def _if_positive_definite(matrix: np.ndarray) -> np.ndarray | None:
    """Returns a symmetric matrix if it is positive definite, and otherwise `None`."""
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return None
    return matrix


def _hessian(target: Target, position: Position, steps: int) -> Float[np.ndarray, "unknown unknown"]:
    """Returns the potential's Hessian, by central differences of its gradient."""
    if target.avoids_gradients:
        increments = np.full(len(position), _DIFFERENCE_STEP)
    else:
        increments = 1e-5 * np.maximum(abs(position), 1e-2)  # relative to each coordinate, unless that is near 0

    def gradient_at(offset: Position) -> np.ndarray:
        return _finite_value_and_gradient(position + offset, target, steps)[1]

    offsets = np.diag(increments)
    gradients = np.array(list(in_threads(gradient_at, [*offsets, *-offsets])))
    above, below = np.split(gradients, 2)
    hessian = (above - below) / (2 * increments[:, None])
    return (hessian + hessian.T) / 2


def laplace_factor(target: Target, position: Position, steps: int) -> Float[np.ndarray, "unknown unknown"]:
    """Returns an `L` for which `L Lᵀ` is the inverse of the potential's Hessian.

    The Hessian is first scaled to a unit diagonal. Its eigenvalues are then made positive and kept away from 0, since
    the minimiser may have stopped short of the peak, or the posterior may be flat in some direction.
    """
    hessian = _hessian(target, position, steps)
    scales = (abs(np.diag(hessian)) + 1e-12) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(hessian * np.outer(scales, scales))
    return scales[:, None] * eigenvectors / np.maximum(abs(eigenvalues), 1e-6) ** 0.5


def steps_needed(target: Target, position: Position) -> tuple[int, bool]:
    """Returns the coarsest resolution that is fine enough and `True`, or else the finest that there is and `False`.

    One is fine enough if doubling it changes the terms of the log likelihood so little that the root of the sum of the
    squared changes, about their mean, is below `_MOST_BIAS`. To first order, that root bounds the shift of the peak in
    posterior standard deviations, by the Cauchy-Schwarz inequality. A change that all rows share shifts nothing.
    """

    def terms(steps: int) -> np.ndarray:
        return np.asarray(compiled_potential(target, position, _traced_if_possible(target, steps))[1])

    for steps in target.likelihood.step_counts:
        changes = terms(steps) - terms(2 * steps)
        if changes.std() * len(changes) ** 0.5 < _MOST_BIAS:
            return steps, True
    return target.likelihood.step_counts[-1], False


def _finite_value_and_gradient(position: Position, target: Target, steps: int) -> tuple[float, np.ndarray]:
    """Returns the potential and its gradient, or a huge value and a zero gradient where either is not finite.

    The line search of BFGS steps back from a huge value, whereas a NaN would end the minimisation.
    """
    if target.avoids_gradients:
        value, gradient = _value_and_differences(target, position, steps)
    else:
        # Passing `steps` as an array selects forward mode, whose cost grows with the number of unknowns.
        is_forward = target.likelihood.takes_traced_steps and len(position) <= _MOST_FORWARD
        value, gradient = jax.device_get(
            _value_and_gradient(target, position, np.asarray(steps) if is_forward else steps)
        )
    if not (np.abs(value) < _HUGE_POTENTIAL and np.all(np.abs(gradient) < _HUGE_POTENTIAL)):
        return _HUGE_POTENTIAL, np.zeros_like(position)
    return float(value), gradient


def _value_and_differences(target: Target, position: Position, steps: int) -> tuple[float, np.ndarray]:
    """Returns the potential and its gradient by central differences, which spares the compiling of a gradient."""

    def value_at(point: Position) -> float:
        return float(compiled_potential(target, point, steps)[0])

    value = value_at(position)  # this may compile the potential, so it comes before threads share it
    offsets = _DIFFERENCE_STEP * np.eye(len(position))
    neighbours = np.array(list(in_threads(value_at, [*(position + offsets), *(position - offsets)])))
    if not np.isfinite(neighbours).all():
        return value, np.full(len(position), np.nan)
    above, below = np.split(neighbours, 2)
    return value, (above - below) / (2 * _DIFFERENCE_STEP)


@eqx.filter_jit
def _value_and_gradient(target: Target, position: Array, steps: Steps) -> tuple[jax.Array, jax.Array]:
    """Differentiates the potential. A loop over a traced number of steps allows only forward mode."""

    def potential(position: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, _ = target.potential(position, steps)
        return value, value  # the first is differentiated, and the second is passed through

    if isinstance(steps, int):
        gradient, value = jax.grad(potential, has_aux=True)(position)
    else:
        gradient, value = jax.jacfwd(potential, has_aux=True)(position)
    return value, gradient


def _traced_if_possible(target: Target, steps: int) -> Steps:
    """Returns `steps` as an array, so that one program serves every resolution, or else as an int.

    It stays an int if the likelihood needs one. It also does for a target that avoids gradients, whose differences and
    sampler call the potential with an int, so that they all share one program.
    """
    if target.likelihood.takes_traced_steps and not target.avoids_gradients:
        return np.asarray(steps)
    return steps


def potential_anywhere(target: Target, position: Position, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the potential and the likelihood's terms, at a position to which no grid has been adapted."""
    # For a likelihood with no grid the two potentials are the same, and only one of them should be compiled.
    has_a_grid = type(target.likelihood).unadapted_terms is not Likelihood.unadapted_terms
    potential = compiled_unadapted_potential if has_a_grid else compiled_potential
    return jax.device_get(potential(target, position, _traced_if_possible(target, steps)))


_compiled_params = jit(Unknowns.params)
