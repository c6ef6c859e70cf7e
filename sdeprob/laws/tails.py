"""What lies beyond the most extreme of some draws, extrapolated by a generalised Pareto law for each tail.

Let `z(r)` be the return that `r` of the draws are expected to pass, measured outwards, and call `r` its rank. In a
generalised Pareto tail with index `ξ` and scale `σ`,

    z(r) = z(1) + σ (r^-ξ - 1) / ξ,    and so    z(r) - z(2r) = σ r^-ξ (1 - 2^-ξ) / ξ.

A straight line through the logarithms of those gaps, against `log r`, therefore gives both `ξ` and `σ`.

Error bars use this for what a sample of a heavy tail has missed. The law itself is never extended.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, namespace
from sdeprob.laws.quantiles import QuantileFunction

_RANKS = 4 * 2 ** np.arange(8)  # at which each tail is read, counted from its end; each is twice the one before
_DRAWS_PER_RANK = 16  # a rank is used only if it lies in the outer sixteenth of the draws
_FEWEST_RANKS = 4  # with fewer, nothing is extrapolated
_MOST_RESOLVED_DRAWS = 2**22  # a law's cells do not resolve the highest ranks among more
_WORST_FIT = 25  # chi-squared, past which a tail has a gap or a shoulder, and its slope means little
_LEAST_INDEX = 1e-3  # the formulas divide by the index, so lighter tails count as nearly exponential
_GREATEST_INDEX = 0.9  # of a tail that fits; at 1 the mean excess would be infinite
_GREATEST_INDEX_WITHOUT_FIT = 0.35  # of a tail that does not fit


class Tails(NamedTuple):
    """The extrapolated tails of each law. The last axis has the lower tail and then the upper one.

    A tail's threshold is `z(1)`, the return that one of the draws is expected to pass.

    Attributes:
        tail_index: The fitted `ξ`, for which the tail's probability falls as `z ** (-1 / ξ)`. It is 0 where no power
            law fits.
        excess: The expected excess over the threshold, `E[(G - threshold)⁺]`, measured outwards.
        added_variance: What the returns beyond the threshold add to the variance, over returns at the threshold.
    """

    tail_index: Float[Array, "*batch 2"]
    excess: Float[Array, "*batch 2"]
    added_variance: Float[Array, "*batch 2"]


class SampleSummary(NamedTuple):
    """Statistics of a law that was made from draws. Several estimates of error need them, so they are found once."""

    median: Float[Array, " *batch"]
    spread: Float[Array, " *batch"]
    scale: Float[Array, " *batch"]  # as `QuantileFunction.scale` gives it
    tails: Tails

    @classmethod
    def of(cls, law: QuantileFunction, draws: int) -> "SampleSummary":
        """Returns the statistics of a law that was made from this number of draws."""
        median = law.median()
        spread = law.spread()
        scale = namespace(law).where(spread > 0, spread, abs(median))
        return cls(median, spread, scale, tails_of(law, draws))


class _LineFit(NamedTuple):
    """The line `log gap = mean_log_gap - tail_index * (log rank - mean_log_rank)`, for each tail."""

    tail_index: Float[Array, "*batch 2"]
    standard_error: float  # of the index
    mean_log_rank: float
    mean_log_gap: Float[Array, "*batch 2"]
    is_good: Bool[Array, "*batch 2"]  # whether the gaps lie near the line


def tails_of(law: QuantileFunction, draws: int) -> Tails:
    """Fits and extrapolates both tails of a law that was made from this number of draws, as the module describes.

    The results are 0 if there are too few draws, and for a tail that has an atom among the ranks that are read.
    """
    xp = namespace(law)
    resolved_draws = min(draws, _MOST_RESOLVED_DRAWS)
    rank_count = int((resolved_draws >= _DRAWS_PER_RANK * _RANKS).sum())
    if rank_count < _FEWEST_RANKS:
        zeros = xp.zeros((*law.batch_shape, 2))
        return Tails(zeros, zeros, zeros)

    ranks = _RANKS[:rank_count]
    levels = law.for_each_law([ranks / resolved_draws, 1 - ranks / resolved_draws])
    # The axes are (*batch, lower or upper tail, rank), with the outermost rank first.
    quantiles = law.quantile(levels).reshape(*law.batch_shape, 2, -1)
    gaps = xp.abs(quantiles[..., 1:] - quantiles[..., :-1])
    is_continuous = (gaps > 0).all(-1)
    log_gaps = xp.log(xp.where(is_continuous[..., None], gaps, 1))
    gap_ranks = ranks[:-1]
    log_ranks = np.log(gap_ranks * draws / resolved_draws)  # these are ranks among all the draws
    # The gap from rank `r` to `2r` spans `r` draws, so its logarithm has a variance of about `1 / r`.
    fit = _fit_line(log_ranks, log_gaps, weights=gap_ranks)

    # The index is taken one standard error heavier, since a tail that looks light is one whose large draws have not
    # come yet.
    greatest_index = xp.where(fit.is_good, _GREATEST_INDEX, _GREATEST_INDEX_WITHOUT_FIT)
    index = xp.clip(fit.tail_index + fit.standard_error, _LEAST_INDEX, greatest_index)
    # The line with that index is followed to rank 1, where the module's formula gives the gap `σ (1 - 2^-ξ) / ξ`. An
    # atom makes this 0, and with it the scale and the excess.
    gap_at_rank_one = is_continuous * xp.exp(fit.mean_log_gap + index * fit.mean_log_rank)
    scale = gap_at_rank_one * index / (1 - 2.0**-index)

    # The threshold is measured from the mean, by way of the outermost quantile that was read.
    outermost = abs(quantiles[..., 0] - law.mean()[..., None])
    threshold = outermost + scale * (1 - np.exp(log_ranks[0]) ** -index) / index
    # With the chance `1 / draws` there is an excess `Y`, with `E[Y] = σ / (1 - ξ)` and `E[Y²] = 2 E[Y] σ / (1 - 2ξ)`.
    # It adds `2 threshold Y + Y²` to the squared distance from the mean.
    excess = scale / (1 - index) / draws
    added_variance = 2 * excess * (threshold + scale / xp.maximum(1 - 2 * index, 1e-3))
    # From an index of 1/2 on, `E[Y²]` is infinite. The `maximum` above only keeps its formula finite there.
    added_variance = xp.where(index < 0.5, added_variance, np.inf)
    return Tails(
        tail_index=xp.where(fit.is_good & is_continuous, fit.tail_index, 0),
        excess=excess,
        added_variance=xp.where(is_continuous, added_variance, 0),
    )


def _fit_line(
    log_ranks: Float[np.ndarray, " gap"], log_gaps: Float[Array, "*batch 2 gap"], weights: np.ndarray
) -> _LineFit:
    """Fits `log_gaps` against `log_ranks` by weighted least squares. Each weight is one over its gap's variance."""
    mean_log_rank = log_ranks @ weights / weights.sum()
    mean_log_gap = log_gaps @ weights / weights.sum()
    centred_log_ranks = log_ranks - mean_log_rank
    information = weights @ centred_log_ranks**2
    tail_index = -log_gaps @ (weights * centred_log_ranks) / information
    residuals = log_gaps - mean_log_gap[..., None] + tail_index[..., None] * centred_log_ranks
    chi_squared = residuals**2 @ weights
    return _LineFit(tail_index, information**-0.5, mean_log_rank, mean_log_gap, chi_squared < _WORST_FIT)
