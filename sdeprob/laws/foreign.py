"""SciPy's and NumPyro's distributions as laws, with their batches."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.laws.empirical import from_draws, from_quantile_function
from sdeprob.laws.quantiles import QuantileFunction

_MISSING = (NotImplementedError, ImportError)  # NumPyro leaves some quantile functions to TensorFlow Probability
_DRAWS = 2**20  # over a batch


def from_distribution(name: str, law: Any) -> QuantileFunction | None:
    """Or `None`, if it is no distribution."""
    if hasattr(law, "log_prob") and hasattr(law, "batch_shape"):
        if law.event_shape:
            raise ValueError(f"{name} draws arrays of shape {law.event_shape}, and a return is one number.")
        with jax.enable_x64(True):
            return _from_numpyro(law)
    for method in () if hasattr(law, "__array__") else ("quantile", "ppf", "icdf"):
        if quantile := getattr(law, method, None):
            medians = np.asarray(quantile(np.array([0.5])))
            return _from_quantiles(quantile, medians.ndim * (medians.size > 1))
    return None


def _from_quantiles(quantile: Callable[[np.ndarray], Array], batch_axes: int) -> QuantileFunction:
    return from_quantile_function(lambda levels: np.moveaxis(quantile(levels.reshape(-1, *[1] * batch_axes)), 0, -1))


def _from_numpyro(law: Any) -> QuantileFunction:
    """By the first that it has of its masses, its quantiles, its CDF and its draws."""
    axes, count = len(law.batch_shape), max(_DRAWS // int(np.prod(law.batch_shape)), 2**14)
    with contextlib.suppress(*_MISSING):
        if not law.is_discrete:
            return _from_quantiles(law.icdf, axes)
    draws = np.asarray(law.sample(jax.random.key(0), (count,)), float)
    with contextlib.suppress(*_MISSING):
        if not law.is_discrete:
            return _from_quantiles(lambda levels: _inverted(law, levels, np.median(draws, axis=0)), axes)
        if np.ptp(draws) < count / 4:
            return _from_masses(law, np.arange(draws.min() - np.ptp(draws) - 8, draws.max() + np.ptp(draws) + 8))
    return from_draws(np.moveaxis(draws, 0, -1))


def _from_masses(law: Any, places: np.ndarray) -> QuantileFunction:
    places = places.reshape(-1, *[1] * len(law.batch_shape)).astype(int)
    is_possible = np.broadcast_to(law.support(places), (len(places), *law.batch_shape))
    possible = np.where(is_possible, places, places.ravel()[is_possible.argmax(0)])
    totals = np.moveaxis(np.cumsum(np.exp(law.log_prob(possible)) * is_possible, 0, float), 0, -1)
    cells = np.broadcast_to(places.ravel().astype(float), totals.shape)
    return QuantileFunction(np.insert(totals / totals[..., -1:], 0, 0, axis=-1), cells, cells)


def _inverted(law: Any, levels: Array, median: Array) -> Array:
    """By bisection, on a scale that is logarithmic far from the median."""
    unit = 1e-9 * (abs(median) + 1e-20)

    def halved(turn: Array, low: Array) -> Array:
        middle = low + 128 / 2.0**turn
        z = median + unit * jnp.sinh(middle)
        return jnp.where(jnp.where(law.support(z), law.cdf(z) < levels, middle < 0), middle, low)

    return median + unit * jnp.sinh(jax.lax.fori_loop(0, 48, halved, -128 + 0 * (levels + median)))
