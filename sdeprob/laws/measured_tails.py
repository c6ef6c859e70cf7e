"""The error of a law whose tails were measured apart from its body, by importance sampling or by splitting.

The doubt in such a tail is in its chances, and not in its values: a rare loss of a known size has an uncertain mass.
So the bars are on the levels at the edges of the law's cells, and a statistic's bar is how far it moves with those.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array
from sdeprob.laws.quantiles import QuantileFunction


class MeasuredTails(NamedTuple):
    """Where the tails of each law begin, and how well they are known. The axis of 2 has the lower and the upper one.

    Attributes:
        limits: The returns beyond which the law was measured apart. A tail that was not has an infinite one.
        bars: The error bar of the level at each edge, from each tail.
    """

    limits: Float[Array, "*batch 2"]
    bars: Float[Array, "*batch 2 edge"]

    def body(self, law: QuantileFunction) -> QuantileFunction:
        """Returns the law of the return when it is clipped to the limits, which is all that ordinary paths decide."""
        low = self.limits[..., :1]
        high = self.limits[..., 1:]
        return QuantileFunction(law.edges, np.clip(law.low, low, high), np.clip(law.high, low, high))

    def hold(self, returns: Float[Array, " *batch"] | float) -> Bool[Array, " *batch"]:
        """Returns whether each of these returns lies in a measured tail of its law."""
        return (returns < self.limits[..., 0]) | (returns >= self.limits[..., 1])

    def moved(self, law: QuantileFunction) -> Iterator[tuple[QuantileFunction, QuantileFunction]]:
        """Yields, for each tail, the laws in which all its chances are lower and higher by their bars."""
        for bars in np.moveaxis(np.asarray(self.bars), -2, 0):
            yield _with_levels(law, law.edges - bars), _with_levels(law, law.edges + bars)

    def distance(self, law: QuantileFunction) -> Float[Array, " *batch"]:
        """Returns the W₁ distance by which the bars move the law: the area that they add to its CDF."""
        return (self.bars.sum(-2)[..., 1:-1] * np.diff(law.middle)).sum(-1)


def _with_levels(law: QuantileFunction, levels: Array) -> QuantileFunction:
    """Returns the law with these levels at its edges, made to rise from 0 to 1.

    Each half is made to rise from its own end, so that a small chance is never replaced by a larger one nearer in.
    """
    levels = np.clip(levels, 0, 1)
    from_below = np.maximum.accumulate(levels, -1)
    from_above = np.minimum.accumulate(levels[..., ::-1], -1)[..., ::-1]
    return law._replace(edges=np.maximum.accumulate(np.where(law.edges < 0.5, from_below, from_above), -1))
