"""A law as a NumPyro distribution."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpyro.distributions import Distribution, constraints
from scipy import stats

from sdeprob._runtime.arrays import Array, ArrayLike, namespace
from sdeprob._tracing.jaxprs import first_order_only
from sdeprob.laws import gradients
from sdeprob.laws.quantiles import QuantileFunction

_TAIL_SCORES = 3.0  # normal scores, beyond the last knot, over which a Gaussian tail turns into a lognormal one

# The smooth fit cuts the law into bands of ranks, at bounds that are evenly spaced in the normal score.
_OUTER_BAND_DRAWS = 16  # in each of the two outermost bands
_LARGEST_OUTER_BAND = 0.2  # the most mass in each of them, where draws are few
_BOUNDS_EXPONENT = 0.28  # the number of bounds is this power of the number of draws
_FEWEST_BOUNDS = 3
_UNSAMPLED_BOUNDS = 48  # for a law that was not sampled
_UNSAMPLED_OUTER_SCORE = 3.7  # its outermost bound, beyond which lies a mass of about 1e-4

# An atom would make knots equal, so the least distance between two knots is the sum of these three.
_LEAST_STEP_OF_AVERAGE = 1e-4  # of their average distance
_LEAST_STEP_OF_MEDIAN = 1e-6  # of the median's magnitude, so that float32 tells them apart
_LEAST_STEP = 1e-15  # in the return's units, for a point mass at 0

_Batched = TypeVar("_Batched")  # a pytree whose arrays have the batch's axes, and then one more


class ReturnDistribution(Distribution):
    """A batch of laws for NumPyro. `sample`, `cdf` and `icdf` are the law's own. `log_prob` is that of a smooth fit.

    The fit is a monotone cubic `s(z)` from the return to a normal score, so its density is `φ(s(z)) s'(z)`. Each knot
    pairs the mean return with the mean score over a band of ranks. So it moves smoothly with the model's parameters,
    and a Gaussian is fitted exactly.

    Args:
        draws: The number of draws behind each law, or `None` if it was not sampled.

    Attributes:
        knots: The mean return of each band, for each law.
        scores: The mean normal score of each band.
    """

    support = constraints.real
    has_rsample = True
    pytree_data_fields = ("law", "knots", "scores")

    def __init__(self, law: QuantileFunction, draws: int | None):
        bounds = _band_bounds(draws)
        levels = stats.norm.cdf(bounds)
        self.knots = first_order_only(_band_means(law, levels), gradients.REORDERING)
        # The mean of a standard normal between `a` and `b` is `(φ(a) - φ(b)) / (Φ(b) - Φ(a))`.
        self.scores = jnp.asarray(-np.diff(stats.norm.pdf(bounds)) / np.diff(levels))
        self.law = law.map(jnp.asarray)
        super().__init__(batch_shape=law.batch_shape)

    @property
    def mean(self) -> Array:
        return self.law.mean()

    @property
    def variance(self) -> Array:
        return self.law.central_moment(2)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Returns draws by inversion of the CDF, so that they have gradients."""
        return self.icdf(jax.random.uniform(key, sample_shape + self.batch_shape))

    def cdf(self, value: ArrayLike) -> jax.Array:
        return self._map_over_batch(gradients.cdf, self.law, value)

    def icdf(self, q: ArrayLike) -> jax.Array:
        return self._map_over_batch(gradients.quantile, self.law, q)

    def log_prob(self, value: ArrayLike) -> jax.Array:
        return self._map_over_batch(self._log_density, self.knots, value)

    def _log_density(self, knots: Float[Array, " knot"], z: Float[jax.Array, " n"]) -> Float[jax.Array, " n"]:
        """Returns `log(φ(s(z)) s'(z))` for the one law that has these knots.

        Past an end knot, `s` goes on as an inverse hyperbolic sine with the same slope. That is linear at first, as for
        a Gaussian tail, and then logarithmic, as for a lognormal one. With `k` for that knot and `T` for
        `_TAIL_SCORES`, it is `s(z) = s(k) + T asinh(s'(k) (z - k) / T)`. Between the end knots `beyond` is 0.
        """
        inside = jnp.where(z > knots[-1], knots[-1], z)
        inside = jnp.where(z < knots[0], knots[0], inside)
        score, slope = _monotone_cubic(knots, self.scores, inside)
        beyond = slope * (z - inside) / _TAIL_SCORES
        score += _TAIL_SCORES * jnp.arcsinh(beyond)
        log_slope = jnp.log(slope / jnp.hypot(1, beyond))
        return log_slope - (score**2 + math.log(2 * math.pi)) / 2

    def _map_over_batch(
        self, function: Callable[[_Batched, jax.Array], Array], laws: _Batched, value: ArrayLike
    ) -> jax.Array:
        """Applies `function(one law, a vector of values)` to each law of the batch.

        As in all of NumPyro, the last axes of `value` broadcast against the batch, and the result has their joint
        shape.
        """
        values = jnp.asarray(value, float)
        shape = jnp.broadcast_shapes(values.shape, self.batch_shape)
        # This is larger than the laws' own batch where `value` broadcasts against one of its axes of length 1.
        batch_shape = shape[len(shape) - len(self.batch_shape) :]

        def with_flat_batch(array: jax.Array) -> jax.Array:
            return jnp.broadcast_to(array, batch_shape + array.shape[-1:]).reshape(-1, array.shape[-1])

        # The laws become `(flat batch, cell or knot)`, and the values `(all leading axes, flat batch)`.
        law_in_each_row = jax.tree.map(with_flat_batch, laws)
        values_in_each_column = jnp.broadcast_to(values, shape).reshape(-1, math.prod(batch_shape))
        results = jax.vmap(function, in_axes=(0, 1), out_axes=1)(law_in_each_row, values_in_each_column)
        return jnp.reshape(results, shape)


def _band_bounds(draws: int | None) -> Float[np.ndarray, " bound"]:
    """Returns the normal scores, from -∞ to ∞, that separate the bands. More draws give more bands, farther out."""
    if draws:
        outer_score = stats.norm.isf(min(_OUTER_BAND_DRAWS / draws, _LARGEST_OUTER_BAND))
        count = max(int(draws**_BOUNDS_EXPONENT), _FEWEST_BOUNDS)
    else:
        outer_score = _UNSAMPLED_OUTER_SCORE
        count = _UNSAMPLED_BOUNDS
    return np.r_[-np.inf, np.linspace(-outer_score, outer_score, count), np.inf]


def _band_means(law: QuantileFunction, levels: Float[np.ndarray, " bound"]) -> Float[Array, "*batch knot"]:
    """Returns each law's mean return between neighbouring levels, pushed apart where needed to rise strictly.

    These are the knots of `ReturnDistribution`. Bands within one atom have equal means, and the spline divides by the
    distance between knots.
    """
    centre = law.median()
    integrals = law.integral(law.for_each_law(levels), centre)
    centred_means = jnp.asarray((integrals[..., 1:] - integrals[..., :-1]) / np.diff(levels))

    step_count = centred_means.shape[-1] - 1
    extent = centred_means[..., -1:] - centred_means[..., :1]
    magnitude = namespace(centre).abs(centre)[..., None]
    least_step = _LEAST_STEP_OF_AVERAGE * extent / step_count + _LEAST_STEP_OF_MEDIAN * magnitude + _LEAST_STEP
    steps = jnp.maximum(jnp.diff(centred_means), least_step)
    from_first_knot = jnp.concatenate([0 * least_step, jnp.cumsum(steps, -1)], -1)
    return centre[..., None] + centred_means[..., :1] + from_first_knot


def _monotone_cubic(
    knots: Float[Array, " knot"], scores: Float[jax.Array, " knot"], z: Float[jax.Array, " n"]
) -> tuple[jax.Array, jax.Array]:
    """Returns the value and the slope of a rising cubic Hermite spline through `(knots, scores)`, at `z` among them.

    The slope at a knot is the harmonic mean of the secants on its two sides. That is at most twice either of them,
    which makes every piece rise. An end knot takes its one secant. Knots and scores must both rise strictly.
    """
    widths = jnp.diff(knots)
    inverse_secants = widths / jnp.diff(scores)
    inverse_secant_before = jnp.append(inverse_secants[0], inverse_secants)
    inverse_secant_after = jnp.append(inverse_secants, inverse_secants[-1])
    knot_slopes = 2 / (inverse_secant_before + inverse_secant_after)

    piece = jnp.clip(jnp.searchsorted(knots, z) - 1, 0, len(widths) - 1)
    t = (z - knots[piece]) / widths[piece]  # it runs from 0 to 1 across the piece
    start_slope = knot_slopes[piece]
    end_slope = knot_slopes[piece + 1]
    quadratic = 3 / inverse_secants[piece] - 2 * start_slope - end_slope
    cubic = start_slope + end_slope - 2 / inverse_secants[piece]
    value = scores[piece] + widths[piece] * t * (start_slope + t * (quadratic + t * cubic))
    slope = start_slope + t * (2 * quadratic + 3 * t * cubic)
    return value, slope
