"""Finding the posterior's peak, and NumPyro's NUTS from around it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.distributions import biject_to
from numpyro.infer import MCMC, NUTS
from scipy.optimize import minimize

from sdeprob.arrays import Array
from sdeprob.errors import SolverError
from sdeprob.inference.likelihood import Likelihood
from sdeprob.refinement import progress_bar
from sdeprob.threads import in_threads

MOST_STEPS = 64
_TRIED = 32  # draws from the priors, of which the best starts the search
_BIAS = 0.1  # that the steps within a gap may leave, in posterior standard deviations


class Peak(NamedTuple):
    position: np.ndarray  # flat and unconstrained
    factor: np.ndarray  # of the covariance of Laplace's approximation
    steps: int
    is_resolved: bool  # whether those steps are enough


class Chains(NamedTuple):
    """Arrays have axes `[chain, draw]` first."""

    params: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray]


def constrained(priors: dict[str, Any], position: Array) -> tuple[dict[str, Array], Array]:
    """The parameters, and their log prior density in the unconstrained space."""
    maps = {name: biject_to(prior.support) for name, prior in priors.items()}
    free = ravel_pytree({name: jnp.zeros(maps[name].inverse_shape(priors[name].shape())) for name in priors})[1](
        position
    )
    params = {name: maps[name](free[name]) for name in priors}
    terms = [
        priors[name].log_prob(value).sum() + maps[name].log_abs_det_jacobian(free[name], value).sum()
        for name, value in params.items()
    ]
    return params, sum(terms)


def find_peak(data: Likelihood, key: Array, labels: np.ndarray) -> Peak:
    """`labels` name the rows in messages."""

    def potential(position: np.ndarray, steps: int) -> tuple[float, np.ndarray]:
        gradient, (value, _) = _sloped(data, position, steps)
        is_finite = np.isfinite(value) and np.isfinite(gradient).all()
        return (float(value), np.asarray(gradient)) if is_finite else (1e100, np.zeros_like(position))

    def is_enough(position: np.ndarray, steps: int) -> bool:
        few, many = (np.asarray(_sloped(data, position, count)[1][1]) for count in (steps, 2 * steps))
        return abs(few - many).mean() * len(few) ** 0.5 < _BIAS

    position, steps = min(np.asarray(_from_the_priors(data, key)), key=lambda tried: potential(tried, 4)[0]), 4
    if potential(position, steps)[0] == 1e100:
        raise _impossible(data, position, labels)
    for _ in range(2):
        position = minimize(potential, position, (steps,), "BFGS", jac=True, options={"gtol": 1e-3, "maxiter": 300}).x
        steps = next((count for count in (1, 2, 3, 4, 6, 8, 12, 16, 32) if is_enough(position, count)), MOST_STEPS)
    nudges = 1e-6 * np.diag(np.maximum(abs(position), 1e-2))
    hessian = np.array(
        [potential(position + nudge, steps)[1] - potential(position - nudge, steps)[1] for nudge in nudges]
    )
    hessian /= 2 * np.diag(nudges)[:, None]
    scales = (abs(np.diag(hessian)) + 1e-12) ** -0.5
    sizes, directions = np.linalg.eigh((hessian + hessian.T) / 2 * np.outer(scales, scales))
    return Peak(
        position, scales[:, None] * directions / np.maximum(abs(sizes), 1e-6) ** 0.5, steps, is_enough(position, steps)
    )


def _impossible(data: Likelihood, position: np.ndarray, labels: np.ndarray) -> SolverError:
    params = constrained(data.problem.priors, position)[0]
    failed = np.flatnonzero(~np.isfinite(data.log_likelihoods(params, data.moments(params, 4))))
    if not 0 < len(failed) <= max(len(labels) // 2, 2):
        return SolverError(
            "The likelihood is not finite at any draw from the priors. Check that noise reaches every component, "
            "that the states lie where the model can go, and that the priors allow only valid values."
        )
    step = failed[0]
    early, late = (
        f"{', '.join(f'{value:g}' for value in data.states[row])} at {labels[row]} (row {row} of the complete ones)"
        for row in (step, step + 1)
    )
    return SolverError(
        f"The likelihood is not finite for the step of states from {early} to {late}. The model cannot reach one of "
        "these, or has no noise there: mend that row, or make it NaN."
    )


def sample(
    data: Likelihood, peak: Peak, key: Array, chains: int, warmup: int, draws: int, progress: bool | None
) -> Chains:
    def run(key: Array) -> Any:
        return jax.tree.map(np.asarray, _chain(data, peak.position, peak.factor, key, peak.steps, warmup, draws))

    results, seconds = [], 1e-6 * chains * (warmup + draws) * data.states.size * peak.steps
    _chain.lower(data, peak.position, peak.factor, key, peak.steps, warmup, draws).compile()  # not once in each thread
    with progress_bar("NUTS", seconds, progress) as bar:
        for result in in_threads(run, list(jax.random.split(key, chains))):
            results.append(result)
            bar.update(1 / chains)
    return Chains(*jax.tree.map(lambda *arrays: np.stack(arrays), *results))


def _potential(data: Likelihood, position: Array, steps: Array) -> tuple[Array, Array]:
    params, log_prior = constrained(data.problem.priors, position)
    moments = data.moments(params, steps)
    return -log_prior - data.log_likelihoods(params, moments).sum(), jax.vmap(data.residual)(moments, data.states[1:])


@jax.jit
def _sloped(data: Likelihood, position: Array, steps: Array) -> Any:
    """In forward mode, so that other numbers of steps compile nothing."""

    def potential(position: Array) -> Any:
        value, residuals = _potential(data, position, steps)
        return value, (value, residuals)

    return jax.jacfwd(potential, has_aux=True)(position)


@jax.jit
def _from_the_priors(data: Likelihood, key: Array) -> Array:
    """Uniform near 0 in the unconstrained space, for a prior that cannot be sampled."""

    def free(prior: Any, key: Array) -> Array:
        transform = biject_to(prior.support)
        try:
            return transform.inv(prior.sample(key))
        except NotImplementedError:
            return jax.random.uniform(key, transform.inverse_shape(prior.shape()), minval=-2, maxval=2)

    def one(key: Array) -> Array:
        priors = data.problem.priors
        return ravel_pytree(
            dict(zip(priors, map(free, priors.values(), jax.random.split(key, len(priors))), strict=True))
        )[0]

    return jax.vmap(one)(jax.random.split(key, _TRIED))


@partial(jax.jit, static_argnames=("steps", "warmup", "draws"))
def _chain(data: Likelihood, peak: Array, factor: Array, key: Array, steps: int, warmup: int, draws: int) -> Any:
    """It moves in the coordinates in which Laplace's approximation is standard."""
    potential = jax.jit(lambda white: _potential(data, peak + factor @ white, steps)[0])
    kernel, (first, rest) = NUTS(potential_fn=potential, dense_mass=True, max_tree_depth=8), jax.random.split(key)
    start = jax.random.normal(first, peak.shape)
    start = jnp.where(jnp.isfinite(potential(start)), start, 0)
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
    mcmc.run(rest, init_params=start, extra_fields=("energy", "potential_energy"))
    params = jax.vmap(lambda white: constrained(data.problem.priors, peak + factor @ white)[0])(mcmc.get_samples())
    fields = mcmc.get_extra_fields()
    return params, {"diverging": fields["diverging"], "energy": fields["energy"], "lp": -fields["potential_energy"]}
