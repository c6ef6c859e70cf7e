"""What a policy's or a critic's network reads at a point, and the scales that make it of order 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.problem.state import Period
from sdeprob.problem.tracing import Point

_ONE_DEVIATION = (0.16, 0.84)  # the levels that lie one standard deviation from the mean of a normal law
_LEAST_SHARE_OF_RANGE = 0.05  # a feature that is seldom far from its median is scaled by this share of its range
_ROUNDING = 1e-6  # a feature that varies by less than this share of its size counts as constant


class Features(NamedTuple):
    """Says what a network reads: the state, and perhaps the time, and the return so far with its discount factor."""

    periods: tuple[Period, ...]
    has_time: bool
    has_return: bool

    def at(self, point: Point) -> Float[jax.Array, " feature"]:
        """Returns the features, which begin with one for each component of the flat state.

        A periodic component has its sine there, and its cosine afterwards, so that a network is continuous at the seam.
        """
        state = jnp.asarray(point.flat)
        others: list[ArrayLike] = []
        for period in self.periods:
            angle = 2 * np.pi * point.x[period.component] / (period.high - period.low)
            state = jnp.where(np.arange(len(state)) == period.component, jnp.sin(angle), state)
            others.append(jnp.cos(angle))
        if self.has_time:
            others.append(point.t)
        if self.has_return:
            others += [point.accrued, point.discount]
        return jnp.hstack([state, *others])


class Scaling(NamedTuple):
    """The typical value of each of some quantities, and its typical distance from that."""

    shift: Float[Array, "..."]
    scale: Float[Array, "..."]

    @classmethod
    def of(cls, sample: Float[np.ndarray, "draw ..."]) -> "Scaling":
        """Measures a sample by its quantiles, which a few runaway paths do not move.

        A quantity that never varies is scaled by its own size, or by 1.
        """
        shift = np.median(sample, 0)
        low, high = np.quantile(sample, _ONE_DEVIATION, 0)
        scale = np.maximum((high - low) / 2, _LEAST_SHARE_OF_RANGE * np.ptp(sample, 0))
        return cls(shift, np.where(scale > _ROUNDING * abs(shift), scale, np.maximum(abs(shift), 1)))

    def __call__(self, values: Array) -> Array:
        """Returns the standardised values in float32, in which networks run."""
        return ((values - self.shift) / self.scale).astype(np.float32)
