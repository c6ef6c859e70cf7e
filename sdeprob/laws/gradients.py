"""Gradients of quantiles and of the CDF, for a law made of draws.

One draw's derivative is far too noisy, and a count of draws has none. Both come from a window of neighbouring ranks.
"""

import jax
import jax.numpy as jnp

from sdeprob._runtime.arrays import Array, divide
from sdeprob._tracing.jaxprs import first_order_only
from sdeprob.laws.quantiles import QuantileFunction

REORDERING = "quantiles, the CDF and CVaR have kinks where draws change places"


def quantile(law: QuantileFunction, u: Array) -> Array:
    fixed, level = jax.lax.stop_gradient((law, u))
    mean, sparsity = _window(law, level)
    return first_order_only(fixed.quantile(level) + _change(mean) + sparsity * _change(u), REORDERING)


def cdf(law: QuantileFunction, z: Array) -> Array:
    level = jax.lax.stop_gradient(law).cdf(jax.lax.stop_gradient(z))
    mean, sparsity = _window(law, level)
    change = divide(_change(jnp.where(jnp.isfinite(z), z, 0)) - _change(mean), sparsity * (level % 1 > 0))
    return first_order_only(level + change, REORDERING)


def _window(law: QuantileFunction, u: Array) -> tuple[Array, Array]:
    """The mean quantile around each level, less the median; and its slope in the level, held fixed."""
    count = law.low.shape[-1]
    fixed = jax.lax.stop_gradient(law)
    share = jnp.maximum(jnp.minimum(u, 1 - u), 2 / count)
    reach = share * jnp.minimum(0.8 * (count * share) ** -0.2, 0.5)
    low = jnp.maximum(u - reach, 0)
    high = jnp.minimum(u + reach, 1)
    centre = fixed.median()
    mean = (law.integral(high, centre) - law.integral(low, centre)) / (high - low)
    return mean, (fixed.quantile(high) - fixed.quantile(low)) / (high - low)


def _change(value: Array) -> Array:
    """Zero, with the value's derivative."""
    return value - jax.lax.stop_gradient(value)
