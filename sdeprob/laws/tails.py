"""What lies beyond the most extreme of some draws, extrapolated from how their tails fall."""

from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import Array, namespace
from sdeprob.laws.quantiles import QuantileFunction

_RANKS = 4 * 2 ** np.arange(8)
_FINEST = 2**22  # draws; a law's cells do not resolve the highest ranks among more
_WORST_FIT = 25  # chi-squared, past which a tail has a gap or a shoulder, and its slope means little
_HEAVIEST = 0.9, 0.35  # the index of a tail that fits, and of one that does not


class Tails(NamedTuple):
    """The last axis has the lower tail and the upper one. A tail falls as `z ** (-1 / index)`.

    Attributes:
        index: As fitted, and 0 where no power law fits.
        excess: `E[(G - edge)⁺]`, where the edge is the return that one of the draws is expected to pass.
        square: What the returns beyond that edge add to the variance, over returns at the edge.
    """

    index: Array
    excess: Array
    square: Array


class Outline(NamedTuple):
    """What several estimates of error need to know about a law that was made from draws."""

    median: Array
    spread: Array
    scale: Array  # as `QuantileFunction.scale` gives it
    tails: Tails

    @classmethod
    def of(cls, law: QuantileFunction, draws: int) -> "Outline":
        median = law.median()
        spread = law.spread()
        return cls(median, spread, namespace(law).where(spread > 0, spread, abs(median)), tails_of(law, draws))


def tails_of(law: QuantileFunction, draws: int) -> Tails:
    """In a generalised Pareto tail, the distance between the ranks `r` and `2r` is proportional to `r ** -index`."""
    xp = namespace(law)
    resolved = min(draws, _FINEST)
    ranks = _RANKS[: int((resolved >= 16 * _RANKS).sum())]
    if len(ranks) < 4:
        return Tails(*[xp.zeros((*law.batch_shape, 2))] * 3)
    places = law.quantile(law.for_each_law([ranks / resolved, 1 - ranks / resolved])).reshape(*law.batch_shape, 2, -1)
    gaps = abs(places[..., 1:] - places[..., :-1])
    weights = ranks[:-1]
    logs = np.log(weights * draws / resolved)
    is_spread = (gaps > 0).all(-1)
    sizes = xp.log(xp.where(is_spread[..., None], gaps, 1))
    centre = logs @ weights / weights.sum()
    level = sizes @ weights / weights.sum()
    information = weights @ (logs - centre) ** 2
    fitted = -sizes @ (weights * (logs - centre)) / information
    fits = (sizes - level[..., None] + fitted[..., None] * (logs - centre)) ** 2 @ weights < _WORST_FIT
    # One standard error heavier, since a tail that looks light is one whose large draws have not come.
    index = xp.clip(fitted + information**-0.5, 1e-3, xp.where(fits, *_HEAVIEST))
    scale = is_spread * xp.exp(level + index * centre) * index / (1 - 2.0**-index)
    edge = abs(places[..., 0] - law.mean()[..., None]) + scale * (1 - np.exp(logs[0]) ** -index) / index
    excess = scale / (1 - index) / draws
    square = xp.where(index < 0.5, 2 * excess * (edge + scale / xp.maximum(1 - 2 * index, 1e-3)), np.inf)
    return Tails(xp.where(fits & is_spread, fitted, 0), excess, xp.where(is_spread, square, 0))
