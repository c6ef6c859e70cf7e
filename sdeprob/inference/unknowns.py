"""The numbers that are sampled, as one unconstrained vector.

A parameter that varies has a value for each series, which is normal on the unconstrained scale. Its prior is that of
their centre, and their spread is half-normal, as wide as that prior.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm
from numpyro.distributions import biject_to

from sdeprob._runtime.arrays import Array
from sdeprob.errors import ModelError
from sdeprob.inference.complete import HIDDEN
from sdeprob.inference.likelihood import Params
from sdeprob.problem.priors import Draws
from sdeprob.problem.values import suggestion

SPREAD = "{}_spread"
BY_SERIES = "{}_by_series"


class Unknowns(eqx.Module):
    """Each series' value is sampled given the centre and the spread, as if its data were a Gaussian measurement."""

    priors: dict[str, Any]
    widths: dict[str, Array]  # of the prior of each spread
    measured: dict[str, Array]  # [2, series]: that measurement, and its precision
    hidden: int = eqx.field(static=True, default=0)  # states that are sampled

    @classmethod
    def of(cls, priors: dict[str, Any], varying: tuple[str, ...], series: int, hidden: int = 0) -> "Unknowns":
        widths = {}
        for name in varying:
            low, high = np.quantile(_free_draws(priors[name], jax.random.key(0), (1000,)), [0.16, 0.84])
            widths[name] = np.asarray((high - low) / 2)
        return cls(priors, widths, {name: np.zeros((2, series)) for name in varying}, hidden)

    def blank(self) -> dict[str, Array]:
        free = {name: jnp.zeros(biject_to(one.support).inverse_shape(one.shape())) for name, one in self.priors.items()}
        for name, measured in self.measured.items():
            free |= {SPREAD.format(name): jnp.zeros(()), BY_SERIES.format(name): jnp.zeros(measured.shape[1])}
        return free | ({HIDDEN: jnp.zeros(self.hidden)} if self.hidden else {})

    def constrained(self, position: Array) -> tuple[Params, Array]:
        """Every variable of the posterior, and their log prior density in the unconstrained space."""
        free = ravel_pytree(self.blank())[1](position)
        total = jnp.zeros(())
        values = dict(free)
        for name, prior in self.priors.items():
            transform = biject_to(prior.support)
            values[name] = transform(free[name])
            total += prior.log_prob(values[name]).sum() + transform.log_abs_det_jacobian(free[name], values[name]).sum()
        for name, (measurement, precision) in self.measured.items():
            spread = values[SPREAD.format(name)] = self.widths[name] * jax.nn.softplus(free[SPREAD.format(name)])
            shrinking = 1 / (1 + precision * spread**2)
            apart = (1 - shrinking) * (measurement - free[name]) / spread + shrinking**0.5 * free[
                BY_SERIES.format(name)
            ]
            values[BY_SERIES.format(name)] = biject_to(self.priors[name].support)(free[name] + spread * apart)
            total += (norm.logpdf(apart) + jnp.log(shrinking) / 2).sum() + norm.logpdf(spread / self.widths[name])
            total += jax.nn.log_sigmoid(free[SPREAD.format(name)])
        return values, total

    def for_the_likelihood(self, values: Params) -> Params:
        own = {name: values[BY_SERIES.format(name) if name in self.measured else name] for name in self.priors}
        return own | ({HIDDEN: values[HIDDEN]} if self.hidden else {})

    def drawn(self, key: Array) -> Array:
        """A position from the priors, with every series at the centre."""
        keys = jax.random.split(key, len(self.priors))
        free = {name: _free_draws(prior, own) for (name, prior), own in zip(self.priors.items(), keys, strict=True)}
        return ravel_pytree(self.blank() | free)[0]

    def pooled(self, position: Array, curvatures: Array) -> tuple["Unknowns", np.ndarray]:
        """With what the data say of each series, from a peak found with none of that; and the same point."""
        unravel = ravel_pytree(self.blank())[1]
        free = unravel(position)
        curvature = unravel(curvatures)
        measured = {}
        for name, width in self.widths.items():
            spread = width * jax.nn.softplus(free[SPREAD.format(name)])
            apart = free[BY_SERIES.format(name)]
            ratio = jnp.maximum(curvature[BY_SERIES.format(name)] - 1, 1e-3)
            measured[name] = np.array([free[name] + spread * apart * (1 + 1 / ratio), ratio / spread**2])
            free[BY_SERIES.format(name)] = 0 * apart
        return dataclasses.replace(self, measured=measured), np.asarray(ravel_pytree(free)[0])

    def of_a_new_series(self, name: str, values: Params, key: Array) -> np.ndarray:
        transform = biject_to(self.priors[name].support)
        normals = jax.random.normal(key, values[name].shape)
        return np.asarray(transform(transform.inv(values[name]) + values[SPREAD.format(name)] * normals))


def checked_priors(method: str, priors: dict[str, Any], vary: Any, series: int) -> tuple[str, ...]:
    """The names in `vary`."""
    if not priors:
        raise ModelError(
            f"{method} estimates the params that are NumPyro distributions, and there are none: give priors."
        )
    for name, prior in priors.items():
        if isinstance(prior, Draws) or prior.is_discrete:
            raise ModelError(
                f"params[{name!r}] is discrete, or a posterior's draws: give it a continuous prior, or fix it."
            )
    varying = tuple(dict.fromkeys([vary] if isinstance(vary, str) else vary or ()))
    if varying and series < 2:
        raise ValueError("vary needs several series: name the column that tells them apart as by, or give a list.")
    for name in varying:
        if name not in priors or priors[name].shape():
            raise ValueError(f"vary names {name!r}, which is no single number with a prior. {suggestion(name, priors)}")
        for taken in {SPREAD.format(name), BY_SERIES.format(name)} & set(priors):
            raise ValueError(f"vary needs the name {taken!r} for itself: rename that parameter.")
    return varying


def _free_draws(prior: Any, key: Array, shape: tuple[int, ...] = ()) -> Array:
    """Uniform near 0, for a prior that cannot be sampled."""
    transform = biject_to(prior.support)
    try:
        return transform.inv(prior.sample(key, shape))
    except NotImplementedError:
        return jax.random.uniform(key, shape + transform.inverse_shape(prior.shape()), minval=-2, maxval=2)
