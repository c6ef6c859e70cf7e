"""Reading the quantiles of a standardised return `Z = (G - mean) / deviation` from the values that a solver holds.

All laws of the generator form have their quantiles at the same levels, and are linear between them. Those levels and
the fields of `Readout` are part of the format of a saved field.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, count_below, divide, namespace, renewed, running_maximum
from sdeprob.laws.empirical import graded_levels
from sdeprob.laws.quantiles import QuantileFunction, relative

EDGES = graded_levels(128)  # the levels from 0 to 1 between which a law's quantiles are linear
# The quantiles are read at these levels. They are the edges, but just inside 0 and 1, where a quantile may be infinite.
LEVELS = np.clip(EDGES, EDGES[1] / 4, 1 - EDGES[1] / 4)
_TRAPEZOID_WEIGHTS = np.convolve(np.diff(EDGES), [0.5, 0.5])  # for an integral over the levels


class Readout(NamedTuple):
    """An affine map, `gaussian + values @ matrix`, from a solver's values to the law of `Z`.

    Attributes:
        gaussian: The result for a standard Gaussian, whose values are 0.
        matrix: The change in the result for each unit of each value.
        places: If there are any, the result is the CDF at these points. Otherwise it is the quantiles at `LEVELS`.
    """

    gaussian: Float[Array, " out"]
    matrix: Float[Array, "value out"]
    places: Float[Array, " out"] | None = None

    def __call__(self, values: Float[Array, "law value"]) -> Float[Array, "law level"]:
        """Returns the quantiles of each law at `LEVELS`. They never fall, and their mean is exactly 0."""
        rising = made_monotone(self.gaussian + values @ self.matrix)
        quantiles = rising if self.places is None else _inverse_cdf(self.places, rising)
        # `Z` has the mean 0 by definition. Centring leaves the return's mean to the moments, which have the larger
        # basis.
        means = quantiles @ renewed(_TRAPEZOID_WEIGHTS)
        return quantiles - means[:, None]


def law_through(quantiles: Float[Array, "law level"]) -> QuantileFunction:
    """Returns the laws that have these quantiles at `LEVELS`, and are linear between them."""
    edges = namespace(quantiles).broadcast_to(renewed(EDGES), quantiles.shape)
    return QuantileFunction(edges, quantiles[:, :-1], quantiles[:, 1:])


def relative_distance(quantiles: Float[Array, "law level"], others: Float[Array, "law level"]) -> Float[Array, " law"]:
    """Returns W₁ between each pair of laws, over the first one's scale. It is infinite where either is not finite.

    The scale is that of `QuantileFunction.scale`. The laws share their levels, so the trapezoid rule gives both.
    """
    xp = namespace(quantiles, others)
    distance = xp.abs(quantiles - others) @ renewed(_TRAPEZOID_WEIGHTS)
    median = quantiles[:, len(EDGES) // 2]
    spread = xp.abs(quantiles - median[:, None]) @ renewed(_TRAPEZOID_WEIGHTS)
    # A certain return has no spread, so its size is the scale.
    scale = xp.where(spread > 0, spread, xp.abs(median))
    return xp.where(distance < np.inf, relative(distance, scale), np.inf)


def made_monotone(rows: Float[Array, "law out"]) -> Float[Array, "law out"]:
    """Returns the average of each row's running maximum from the left and its running minimum from the right.

    That fills a dip half from either side, which moves the law far less than the running maximum alone does.
    """
    from_the_left = running_maximum(rows)
    negated_from_the_right = running_maximum(-rows[:, ::-1])[:, ::-1]
    return (from_the_left - negated_from_the_right) / 2


def _inverse_cdf(places: Float[Array, " place"], cdf: Float[Array, "law place"]) -> Float[Array, "law level"]:
    """Returns the quantiles at `LEVELS` of the laws whose CDFs are linear between these values at the `places`."""
    xp = namespace(cdf)
    levels = np.broadcast_to(LEVELS, (len(cdf), len(LEVELS)))
    above = xp.clip(count_below(cdf, levels, inclusive=False), 1, len(places) - 1)
    below = above - 1
    cdf_below = xp.take_along_axis(cdf, below, 1)
    cdf_above = xp.take_along_axis(cdf, above, 1)
    share = xp.clip(divide(levels - cdf_below, cdf_above - cdf_below), 0, 1)
    places = xp.asarray(places)
    left = places[below]
    return left + (places[above] - left) * share
