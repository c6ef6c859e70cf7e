"""Laws of a standardised return `Z = (G - mean) / deviation`, read from the numbers that a solver holds."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, count_below, divide, is_traced, namespace, renewed
from sdeprob.laws.empirical import graded_levels
from sdeprob.laws.quantiles import QuantileFunction, relative

EDGES = graded_levels(128)  # between which quantiles are linear
LEVELS = np.clip(EDGES, EDGES[1] / 4, 1 - EDGES[1] / 4)  # at which they are read, since the ends may be infinite
SHARES = np.convolve(np.diff(EDGES), [0.5, 0.5])  # the mean is these times the quantiles


class Readout(NamedTuple):
    """`gaussian + values @ matrix` gives the quantiles at `LEVELS`, or the CDF at the `places` if there are any."""

    gaussian: Float[Array, " out"]
    matrix: Float[Array, "value out"]
    places: Float[Array, " out"] | None = None

    def __call__(self, values: Float[Array, "n value"]) -> Float[Array, "n edge"]:
        read = self.gaussian + values @ self.matrix
        # A dip is filled half from either side, which moves the law far less than a running maximum does.
        rising = (_running_maximum(read) - _running_maximum(-read[:, ::-1])[:, ::-1]) / 2
        if self.places is not None:
            xp = namespace(rising)
            levels = np.broadcast_to(LEVELS, (len(rising), len(LEVELS)))
            cell = xp.clip(count_below(rising, levels, inclusive=False), 1, len(self.places) - 1)
            low, high = (xp.take_along_axis(rising, index, 1) for index in (cell - 1, cell))
            left, right = (xp.asarray(self.places)[index] for index in (cell - 1, cell))
            rising = left + (right - left) * xp.clip(divide(levels - low, high - low), 0, 1)
        return rising - (rising @ renewed(SHARES))[:, None]


def law_through(quantiles: Float[Array, "n edge"]) -> QuantileFunction:
    edges = namespace(quantiles).broadcast_to(renewed(EDGES), quantiles.shape)
    return QuantileFunction(edges, quantiles[:, :-1], quantiles[:, 1:])


def apart(quantiles: Float[Array, "n edge"], others: Float[Array, "n edge"]) -> Float[Array, " n"]:
    """Their `distance`, which is infinite where either is not finite."""
    xp = namespace(quantiles, others)
    median = quantiles[:, len(EDGES) // 2]
    distance = abs(quantiles - others) @ renewed(SHARES)
    spread = abs(quantiles - median[:, None]) @ renewed(SHARES)
    return xp.where(distance < np.inf, relative(distance, xp.where(spread > 0, spread, abs(median))), np.inf)


def _running_maximum(rows: Array) -> Array:
    return jax.lax.cummax(rows, 1) if is_traced(rows) else np.maximum.accumulate(rows, 1)
