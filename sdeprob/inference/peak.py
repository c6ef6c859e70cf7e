"""The posterior's peak, its curvature there, and the resolution that the likelihood needs."""

import contextlib
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from scipy.optimize import minimize

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.threads import in_threads
from sdeprob.inference.likelihood import Likelihood, Params
from sdeprob.inference.unknowns import Unknowns

_TRIED = 32  # draws from the priors, of which the best starts the search
_BIAS = 0.15  # that the resolution may leave, in posterior standard deviations
_MOST_FORWARD = 12  # unknowns whose gradient is taken in forward mode, where other steps compile nothing
# unknowns that may do without a gradient, and the step of their differences
_MOST_WITHOUT = 10
_NUDGE = 1e-4
_MOST_ROUNDS = 8
_IMPOSSIBLE = 1e100


class Target(NamedTuple):
    likelihood: Likelihood
    unknowns: Unknowns

    @property
    def is_costly(self) -> bool:
        """Whether to do without gradients."""
        return self.likelihood.is_costly and sum(one.size for one in self.unknowns.blank().values()) <= _MOST_WITHOUT

    def params(self, position: Array) -> Params:
        return self.unknowns.for_the_likelihood(self.unknowns.constrained(position)[0])

    def potential(self, position: Array, steps: Any) -> tuple[Array, Array]:
        """And the terms of the log likelihood."""
        terms = self.likelihood.terms(self.params(position), steps)
        return -self.unknowns.constrained(position)[1] - terms.sum(), terms


class Peak(NamedTuple):
    target: Target
    position: np.ndarray
    factor: np.ndarray | None  # of the covariance of Laplace's approximation, which sampled states do without
    steps: int
    is_resolved: bool  # whether those steps are enough


class Impossible(Exception):
    """No draw from the priors has a finite likelihood. Its argument holds the terms at one of them."""


def find_peak(target: Target, key: Array) -> Peak:
    steps = target.likelihood.first_steps
    tried = np.asarray(_from_the_priors(target.unknowns, key))
    tried = tried[: _TRIED // 2 if target.likelihood.is_costly else None]
    first = _anywhere(target, tried[0], steps)  # which compiles, before threads share it
    values, terms = zip(first, *in_threads(lambda one: _anywhere(target, one, steps), list(tried[1:])), strict=True)
    position = tried[best := np.argmin(np.nan_to_num(values, nan=np.inf))]
    if not np.isfinite(values[best]):
        raise Impossible(np.asarray(terms[np.argmin([(~np.isfinite(one)).sum() for one in terms])]))
    if target.unknowns.hidden:  # the peak of the states and the parameters together is where the noise vanishes
        return Peak(
            target,
            np.median(tried, axis=0)
            if np.isfinite(_anywhere(target, np.median(tried, axis=0), steps)[0])
            else position,
            None,
            steps,
            True,
        )

    target, position = _climbed(target, position, steps)
    if target.unknowns.measured:
        unknowns, position = target.unknowns.pooled(position, np.diag(_hessian(target, position, steps)))
        target, position = _climbed(target._replace(unknowns=unknowns), position, steps)
    for _ in range(2):
        enough = next((count for count in target.likelihood.ladder if _is_enough(target, position, count)), None)
        if (needed := enough or target.likelihood.ladder[-1]) == steps:
            break
        target, position = _climbed(target, position, steps := needed)
    value, terms = evaluated(target, position, _held(target, steps))
    if not np.isfinite(value):
        raise Impossible(np.asarray(terms))
    hessian = _hessian(target, position, steps)
    scales = (abs(np.diag(hessian)) + 1e-12) ** -0.5
    sizes, directions = np.linalg.eigh(hessian * np.outer(scales, scales))
    return Peak(
        target, position, scales[:, None] * directions / np.maximum(abs(sizes), 1e-6) ** 0.5, steps, bool(enough)
    )


def _climbed(target: Target, position: np.ndarray, steps: int) -> tuple[Target, np.ndarray]:
    """A grid holds only near the parameters that it was laid for, so it is laid again until they stop moving."""
    options: dict[str, Any] = (
        {"gtol": 0.1, "maxiter": 12} if target.likelihood.is_costly else {"gtol": 1e-3, "maxiter": 300}
    )
    for _ in range(_MOST_ROUNDS):
        target = target._replace(likelihood=target.likelihood.adapted(_params(target.unknowns, position)))
        before, slope = _potential(position, target, steps)
        # A first step along a steep gradient could leave for where the likelihood is flat.
        options.setdefault("hess_inv0", np.eye(len(position)) / max(float(np.linalg.norm(slope)), 1))
        found = minimize(_potential, position, (target, steps), "BFGS", jac=True, options=options)
        position = found.x
        del options["hess_inv0"]
        with contextlib.suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(inverse := (found.hess_inv + found.hess_inv.T) / 2)
            options["hess_inv0"] = inverse
        if before - found.fun < 0.5:
            break
    return target, position


def _hessian(target: Target, position: np.ndarray, steps: int) -> np.ndarray:
    nudges = np.diag(_NUDGE + 0 * position if target.is_costly else 1e-5 * np.maximum(abs(position), 1e-2))
    slopes = np.array(
        [slope for _, slope in in_threads(lambda one: _potential(position + one, target, steps), [*nudges, *-nudges])]
    )
    hessian = (slopes[: len(nudges)] - slopes[len(nudges) :]) / (2 * np.diag(nudges)[:, None])
    return (hessian + hessian.T) / 2


def _is_enough(target: Target, position: np.ndarray, steps: int) -> bool:
    few, many = (np.asarray(evaluated(target, position, _held(target, count))[1]) for count in (steps, 2 * steps))
    return bool((few - many).std() * len(few) ** 0.5 < _BIAS)


def _potential(position: np.ndarray, target: Target, steps: int) -> tuple[float, np.ndarray]:
    if target.is_costly:  # differences spare the compiling of a gradient
        nudges = _NUDGE * np.eye(len(position))
        value = float(evaluated(target, position, steps)[0])  # alone, in case it compiles
        ends = list(in_threads(lambda one: float(evaluated(target, position + one, steps)[0]), [*nudges, *-nudges]))
        slope = np.subtract(*np.reshape(ends, (2, -1))) / (2 * _NUDGE) if np.isfinite(ends).all() else np.nan * position
        return (value, slope) if np.isfinite(value + slope).all() else (_IMPOSSIBLE, np.zeros_like(position))
    is_forward = target.likelihood.has_loop and len(position) <= _MOST_FORWARD
    value, slope = jax.device_get(_sloped(target, position, np.asarray(steps) if is_forward else steps))
    return (float(value), slope) if np.isfinite(value + slope).all() else (_IMPOSSIBLE, np.zeros_like(position))


def _held(target: Target, steps: int) -> Any:
    return np.asarray(steps) if target.likelihood.has_loop and not target.is_costly else steps


def _anywhere(target: Target, position: np.ndarray, steps: int) -> tuple[Array, Array]:
    is_plain = type(target.likelihood).unadapted_terms is Likelihood.unadapted_terms
    return jax.device_get((evaluated if is_plain else unadapted)(target, position, _held(target, steps)))


evaluated = eqx.filter_jit(Target.potential)


@eqx.filter_jit
def unadapted(target: Target, position: Array, steps: Any) -> tuple[Array, Array]:
    terms = target.likelihood.unadapted_terms(target.params(position), steps)
    return -target.unknowns.constrained(position)[1] - terms.sum(), terms


@eqx.filter_jit
def _sloped(target: Target, position: Array, steps: Any) -> tuple[Array, Array]:
    def potential(position: Array) -> tuple[Array, Array]:
        return (target.potential(position, steps)[0],) * 2

    return (jax.grad if isinstance(steps, int) else jax.jacfwd)(potential, has_aux=True)(position)[::-1]


@jit
def _params(unknowns: Unknowns, position: Array) -> Params:
    return unknowns.for_the_likelihood(unknowns.constrained(position)[0])


@jit
def _from_the_priors(unknowns: Unknowns, key: Array) -> Array:
    return jax.vmap(unknowns.drawn)(jax.random.split(key, _TRIED))
