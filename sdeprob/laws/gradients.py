"""Quantiles and the CDF with usable gradients, for a law that is made of draws.

The derivative of the one draw at a quantile is far too noisy, and a count of draws has no derivative. So both
functions keep the law's own value, and take their derivative from a window of neighbouring ranks. With `Q` the quantile
function, `F` the CDF and `θ` any parameter,

    dQ(u) = E[∂G/∂θ | G near Q(u)] dθ + s du,        dF(z) = (dz - E[∂G/∂θ | G near z] dθ) / s,

where the sparsity `s = ∂Q/∂u` is one over the density.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide
from sdeprob._tracing.jaxprs import first_order_only
from sdeprob.laws.quantiles import QuantileFunction

# This is the reason that an error message gives for refusing a second derivative.
REORDERING = "quantiles, the CDF and CVaR have kinks where draws change places"

# A window's half-width is a share of the nearer tail's probability. For `m` draws in that tail, it is `0.8 m^(-1/5)`.
_BANDWIDTH_FACTOR = 0.8
_BANDWIDTH_EXPONENT = -0.2  # the usual rate for a kernel estimate, which balances bias against variance
_WIDEST_BANDWIDTH = 0.5  # of the tail's probability
_FEWEST_TAIL_DRAWS = 2  # a tail counts as at least so many draws, so that the window is never empty


def quantile(law: QuantileFunction, u: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    """Returns `law.quantile(u)`, with the smoothed first derivative that the module describes."""
    fixed_law, fixed_level = jax.lax.stop_gradient((law, u))
    window_mean, sparsity = _window(law, fixed_level)
    value = fixed_law.quantile(fixed_level) + _differential(window_mean) + sparsity * _differential(u)
    return first_order_only(value, REORDERING)


def cdf(law: QuantileFunction, z: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    """Returns `law.cdf(z)`, with the smoothed first derivative that the module describes.

    The derivative is 0 where the CDF is 0 or 1, and where the window lies within an atom.
    """
    fixed_law, fixed_z = jax.lax.stop_gradient((law, z))
    level = fixed_law.cdf(fixed_z)
    window_mean, sparsity = _window(law, level)
    finite_z = jnp.where(jnp.isfinite(z), z, 0)  # the differential of an infinite value would be NaN
    is_inside_support = level % 1 > 0  # the level is neither 0 nor 1
    change = divide(_differential(finite_z) - _differential(window_mean), sparsity * is_inside_support)
    return first_order_only(level + change, REORDERING)


def _window(law: QuantileFunction, u: Float[Array, "*batch n"]) -> tuple[Array, Array]:
    """Returns the mean return over a window of levels around each `u`, less the median; and the sparsity there.

    Only the mean carries a derivative in the law.
    """
    # A traced law that is made from draws has one cell for each of them.
    draws = law.low.shape[-1]
    fixed_law = jax.lax.stop_gradient(law)
    tail_share = jnp.maximum(jnp.minimum(u, 1 - u), _FEWEST_TAIL_DRAWS / draws)
    bandwidth = jnp.minimum(_BANDWIDTH_FACTOR * (draws * tail_share) ** _BANDWIDTH_EXPONENT, _WIDEST_BANDWIDTH)
    half_width = tail_share * bandwidth
    low = jnp.maximum(u - half_width, 0)
    high = jnp.minimum(u + half_width, 1)
    centre = fixed_law.median()
    mean = (law.integral(high, centre) - law.integral(low, centre)) / (high - low)
    sparsity = (fixed_law.quantile(high) - fixed_law.quantile(low)) / (high - low)
    return mean, sparsity


def _differential(value: Array) -> Array:
    """Returns zeros that have the value's derivative."""
    return value - jax.lax.stop_gradient(value)
