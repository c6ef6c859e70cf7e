"""A law as a NumPyro distribution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints
from scipy import stats

from sdeprob._runtime.arrays import Array
from sdeprob._tracing.jaxprs import first_order_only
from sdeprob.laws import gradients
from sdeprob.laws.quantiles import QuantileFunction

_TAIL = 3.0  # normal scores, beyond the last knot, over which a Gaussian tail turns into a lognormal one


class ReturnDistribution(Distribution):
    """`sample`, `cdf` and `icdf` are the law's own. `log_prob` is that of a smooth fit to it.

    The fit is a monotone cubic from the return to a normal score. Each knot is the mean of both over
    a range of ranks, so it moves smoothly with the model's parameters, and a Gaussian is fitted exactly.
    """

    support = constraints.real
    has_rsample = True
    pytree_data_fields = ("law", "knots", "scores")

    def __init__(self, law: QuantileFunction, draws: int | None):
        reach, count = (stats.norm.isf(min(16 / draws, 0.2)), max(int(draws**0.28), 3)) if draws else (3.7, 48)
        bounds = np.r_[-np.inf, np.linspace(-reach, reach, count), np.inf]
        levels = stats.norm.cdf(bounds)
        centre = law.median()
        means = jnp.asarray(_differences(law.integral(law.for_each_law(levels), centre)) / np.diff(levels))
        # An atom would make knots equal.
        least = 1e-4 * (means[..., -1:] - means[..., :1]) / count + 1e-6 * abs(centre)[..., None] + 1e-15
        steps = jnp.cumsum(jnp.maximum(jnp.diff(means), least), -1)
        knots = centre[..., None] + means[..., :1] + jnp.concatenate([0 * least, steps], -1)
        self.knots = first_order_only(knots, gradients.REORDERING)
        self.scores = jnp.asarray(-np.diff(stats.norm.pdf(bounds)) / np.diff(levels))
        self.law = law.map(jnp.asarray)
        super().__init__(batch_shape=law.batch_shape)

    @property
    def mean(self) -> Array:
        return self.law.mean()

    @property
    def variance(self) -> Array:
        return self.law.central_moment(2)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.icdf(jax.random.uniform(key, sample_shape + self.batch_shape))

    def cdf(self, value: Any) -> Array:
        return self._each(gradients.cdf, self.law, value)

    def icdf(self, q: Any) -> Array:
        return self._each(gradients.quantile, self.law, q)

    def log_prob(self, value: Any) -> Array:
        return self._each(self._log_density, self.knots, value)

    def _log_density(self, knots: Array, z: Array) -> Array:
        """For one law."""
        widths = jnp.diff(knots)
        rises = jnp.diff(self.scores)
        runs = widths / rises
        slope = 2 / (jnp.append(runs[0], runs) + jnp.append(runs, runs[-1]))  # at most twice a secant, so it rises
        inside = jnp.where(z < knots[0], knots[0], jnp.where(z > knots[-1], knots[-1], z))
        piece = jnp.clip(jnp.searchsorted(knots, inside) - 1, 0, len(widths) - 1)
        share = (inside - knots[piece]) / widths[piece]
        first = slope[piece]
        last = slope[piece + 1]
        square = 3 / runs[piece] - 2 * first - last
        cube = first + last - 2 / runs[piece]
        score = self.scores[piece] + widths[piece] * share * (first + share * (square + share * cube))
        steepness = first + share * (2 * square + 3 * share * cube)
        beyond = steepness * (z - inside) / _TAIL
        score += _TAIL * jnp.arcsinh(beyond)
        return jnp.log(steepness / jnp.hypot(1, beyond)) - (score**2 + math.log(2 * math.pi)) / 2

    def _each(self, function: Any, laws: Any, value: Any) -> Array:
        """A function of one law and a vector, where NumPyro has the batch's axes last."""
        value = jnp.asarray(value, float)
        shape = jnp.broadcast_shapes(value.shape, self.batch_shape)
        batch = shape[len(shape) - len(self.batch_shape) :]
        rows = jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[-1:]).reshape(-1, a.shape[-1]), laws)
        columns = jnp.broadcast_to(value, shape).reshape(-1, math.prod(batch))
        return jax.vmap(function, (0, 1), 1)(rows, columns).reshape(shape)


def _differences(values: Array) -> Array:
    return values[..., 1:] - values[..., :-1]
