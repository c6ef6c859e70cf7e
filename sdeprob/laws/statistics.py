"""Statistics of a law, each with its error bar.

An error bar is the effect of the estimated biases, plus three standard errors if the law was sampled.

Users see `Mean`, `Quantile`, `CVaR` and `Probability` only as names for a target. So their members begin with an
underscore, although the rest of the library calls them.
"""

import abc
from dataclasses import dataclass
from typing import Literal

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, divide, is_traced, namespace, root
from sdeprob.errors import warn
from sdeprob.laws.empirical import from_particles
from sdeprob.laws.measured_tails import MeasuredTails
from sdeprob.laws.quantiles import Numbers, QuantileFunction, equal_atoms
from sdeprob.laws.tails import Tails, tails_of

STANDARD_ERRORS = 3  # the number that an error bar covers
# This share of independent draws' error remains within the replicates' cells, where their scatter cannot show it.
REPLICATE_ERROR_FLOOR = 0.15
_LEAST_RESOLVED_SHARE = 0.02  # the least probability of a tail on which the replicates' scatter is trusted
_T_WIDENING = 1.5  # so few replicates give a t distribution, whose tails are half as wide again as a Gaussian's
_MEAN_FLOOR_DRAWS = 8  # one for each replicate: so many draws may each be wrong by about a standard deviation
_UNSEEN_EVENT_DRAWS = 1.5  # added to the standard error of a count of draws, so that a count of 0 has a bar too
_LEAST_GAP = 0.1  # of the spread, between neighbouring cells; a narrower step is one of the cells' own making
_UNSAMPLED_DRAWS = 2**14  # a law that was not sampled is taken to know its tails as well as so many draws would

# These are the signs of a tail that is too heavy for a mean or a variance.
_INDEX_WITHOUT_MEAN = 0.9  # a fitted tail index above this may truly be 1, from where there is no mean
_TAIL_LEVELS = 0.0005 * 4.0 ** np.arange(4)  # tail probabilities, from the outside in; each is four times the last
_HEAVY_GAP_RATIO = 1.85  # of one gap between those quantiles to the next one in; it is 2 where the variance ends
_LEAST_HEAVY_GAP = 0.5  # of the spread, for the innermost gap: a tail that is narrower than this is not heavy
_FEWEST_DRAWS_FOR_TAIL = 4000  # with fewer, not even two draws lie beyond the outermost of those levels


class Sample(eqx.Module):
    """How a law was sampled.

    Attributes:
        count: The number of draws.
        replicates: Where the draws are not independent, as Sobol points are not, the law from each of some independent
            replicates, whose scatter shows the error. Each law is given by the means of cells of equal mass.
        tails: Where the tails were measured apart, their limits and bars. The rest then describes only the body.
    """

    count: int = eqx.field(static=True)
    replicates: Float[Array, "*batch replicate cell"] | None = None
    tails: MeasuredTails | None = None


def measured_tails(sample: Sample | None) -> MeasuredTails | None:
    """Returns the tails of a law with this sample, if they were measured apart from its body."""
    return None if sample is None else sample.tails


class Statistic(abc.ABC):
    """A real-valued function of a law, with the rules for its error bar. Results have one entry for each law."""

    @abc.abstractmethod
    def _of(self, law: QuantileFunction) -> Float[Array, " *batch"]:
        """Returns the statistic's value."""

    @abc.abstractmethod
    def _plain_error(self, law: QuantileFunction, draws: int) -> Float[Array, " *batch"]:
        """Returns the standard error of the value under plain Monte Carlo, with so many independent draws."""

    @property
    @abc.abstractmethod
    def _share(self) -> float:
        """The probability of the outcomes that decide the value: 1 for the mean, and `alpha` for a CVaR.

        It tells solvers how far out in a tail a target lies, and `_standard_error` whether the replicates resolve it.
        """

    def _scale(self, law: QuantileFunction) -> Float[Array, " *batch"]:
        """Returns the size, in the statistic's units, that `tol` is a share of when this is the target."""
        return law.scale()

    def _reach(self, law: QuantileFunction) -> Float[Array, " *batch"]:
        """Returns how far the value typically moves for each unit of the whole law's error, as `distance` has it.

        Where only the size of an error is known, `Solution._target_bars` converts it to the target's units with this.
        It is a typical value, and no bound.
        """
        return law.scale()

    def _floor(self, draws: int) -> float:
        """Returns the least share of `_plain_error` that is reported, however well the replicates agree.

        The replicates are kept only as the means of cells, so their scatter misses the error within a cell.
        """
        return REPLICATE_ERROR_FLOOR

    def _of_cells(self, means: Float[Array, "*batch cell"]) -> Float[Array, " *batch"]:
        """Returns the value for laws that are given by the sorted means of cells of equal mass, as replicates are."""
        return self._of(equal_atoms(means))

    def _terms(self, draws: Array) -> Array | None:
        """Returns `f(draws)` if the statistic is an expectation `E[f(G)]`, and otherwise `None`.

        With one term for each path, callers get the value without sorting, and the noise of a difference between two
        runs from the paths' own differences.
        """
        return None

    def _unseen(self, law: QuantileFunction, tails: Tails) -> Float[Array, " *batch"] | float:
        """Returns how far the value would move if the law had the extrapolated `tails`, which lie beyond all draws."""
        return 0.0

    def _sampling_error(self, law: QuantileFunction, sample: Sample, standard_errors: float) -> Float[Array, " *batch"]:
        """Returns the part of the error bar that is due to sampling, at this number of standard errors.

        Heavy tails skew the error: most samples lack the largest returns, and so understate their own noise. The effect
        of the returns beyond all draws is therefore added to each standard error.
        """
        body = law if sample.tails is None else sample.tails.body(law)
        unseen = self._unseen(body, tails_of(body, sample.count))
        error = standard_errors * (self._standard_error(body, sample) + unseen)
        if sample.tails is None:
            return error
        share = self._share_of_the_body(law, sample.tails)
        return np.where(share > 0, error, 0) * share

    def _share_of_the_body(self, law: QuantileFunction, tails: MeasuredTails) -> Float[Array, " *batch"]:
        """Returns how far the value moves, for each unit that its value for the body alone does."""
        return np.ones(law.batch_shape)

    def _tail_bar(self, law: QuantileFunction, tails: MeasuredTails) -> Float[Array, " *batch"]:
        """Returns how far the value moves when the chances of each measured tail move by their bars."""
        value = self._of(law)
        changes = [np.abs([self._of(moved) - value for moved in pair]).max(0) for pair in tails.moved(law)]
        return np.sum(changes, 0)

    def _standard_error(self, law: QuantileFunction, sample: Sample) -> Float[Array, " *batch"]:
        """Returns the standard error of the value, from the replicates' scatter where they resolve the statistic.

        It is never more than that of independent draws, and never less than the share `_floor` of that.
        """
        plain = self._plain_error(law, sample.count)
        if sample.replicates is None or self._share < _LEAST_RESOLVED_SHARE:
            return plain
        values = self._of_cells(sample.replicates)
        scatter = _T_WIDENING * values.std(-1, ddof=1) / values.shape[-1] ** 0.5
        floor = self._floor(sample.count) * plain
        return namespace(plain).minimum(root(scatter**2 + floor**2), plain)

    def _moved(self, law: QuantileFunction, bias: Float[Array, "*batch source cell"]) -> Float[Array, " *batch"]:
        """Returns how far the biases may have moved the value: the sum of the absolute effects of their sources.

        `bias` holds how far each source may have moved each cell of the law.
        """
        shifts = namespace(bias).moveaxis(bias, -2, 0)
        values = [self._of(QuantileFunction(law.edges, law.low + shift, law.high + shift)) for shift in shifts]
        changes = namespace(law, bias).stack(values) - self._of(law)
        return abs(changes).sum(0)

    def _error_bar(
        self, law: QuantileFunction, bias: Float[Array, "*batch source cell"], sample: Sample | None
    ) -> Float[Array, " *batch"]:
        """Returns the whole error bar: the effect of the biases, plus three standard errors if the law was sampled."""
        sampling_error = 0 if sample is None else self._sampling_error(law, sample, STANDARD_ERRORS)
        of_tails = 0 if sample is None or sample.tails is None else self._tail_bar(law, sample.tails)
        return self._moved(law, bias) + sampling_error + of_tails


@dataclass(frozen=True)
class Mean(Statistic):
    """The mean return, such as a price: as the `target` of `evaluate_returns`, or what `sensitivities` are `of`.

    Example:
        >>> print(f"{model.evaluate_returns(target=sp.Mean(), atol=1e-4).mean():.3f}")
        0.500
    """

    _share = 1.0  # every outcome counts

    def _floor(self, draws: int) -> float:
        """Returns a floor that falls with the number of draws, since the replicates' cells keep their means.

        What remains is that one draw of each replicate may fall on either side of a jump in the return.
        """
        return min(_MEAN_FLOOR_DRAWS / draws**0.5, REPLICATE_ERROR_FLOOR)

    def _of(self, law: QuantileFunction) -> Float[Array, " *batch"]:
        return law.mean()

    def _terms(self, draws: Array) -> Array:
        """Returns the draws themselves, since the mean is `E[G]`."""
        return draws

    def _plain_error(self, law: QuantileFunction, draws: int) -> Float[Array, " *batch"]:
        """Returns `√(Var G / draws)`."""
        return root(law.central_moment(2) / draws)

    def _unseen(self, law: QuantileFunction, tails: Tails) -> Float[Array, " *batch"]:
        """Returns the larger of the two tails' expected excesses, which move the mean in opposite directions."""
        return _excess_or_infinity(tails).max(-1)


@dataclass(frozen=True)
class StandardDeviation(Statistic):
    """The standard deviation of the return. Summaries show it, and it cannot be a target."""

    _share = 0.0  # the farthest outcomes weigh most, so the replicates are never trusted for it

    def _of(self, law: QuantileFunction) -> Float[Array, " *batch"]:
        return root(law.central_moment(2))

    def _plain_error(self, law: QuantileFunction, draws: int) -> Float[Array, " *batch"]:
        """Returns the standard error of the sample variance over `2σ`, by the delta method.

        The sample variance of `n` draws has the variance `(μ₄ - σ⁴ (n - 3) / (n - 1)) / n`.
        """
        variance = law.central_moment(2)
        fourth_moment = law.central_moment(4)
        error_of_variance = root((fourth_moment - variance**2 * (draws - 3) / max(draws - 1, 1)) / draws)
        return divide(error_of_variance, 2 * root(variance))

    def _unseen(self, law: QuantileFunction, tails: Tails) -> Float[Array, " *batch"]:
        """Returns the rise in the standard deviation when both extrapolated tails add to the variance."""
        return root(law.central_moment(2) + tails.added_variance.sum(-1)) - self._of(law)

    def _share_of_the_body(self, law: QuantileFunction, tails: MeasuredTails) -> Float[Array, " *batch"]:
        """Returns the ratio of the deviations, since it is the variances that add up."""
        return divide(self._of(tails.body(law)), self._of(law))

    def _error_bar(
        self, law: QuantileFunction, bias: Float[Array, "*batch source cell"], sample: Sample | None
    ) -> Float[Array, " *batch"]:
        """Returns the usual bar with the effect of cut-off tails added, or infinity if there may be no variance."""
        bar = super()._error_bar(law, bias, sample)
        if sample is None:
            # A law that was not sampled still ends somewhere. Runs of all sizes may end it at the same place, and then
            # the bias does not show what is missing.
            bar = bar + self._unseen(law, tails_of(law, _UNSAMPLED_DRAWS))
        return np.where(may_lack_variance(law, sample), np.inf, bar)


@dataclass(frozen=True)
class Quantile(Statistic):
    """The quantile of the return at level `u`, as the `target` of `evaluate_returns`."""

    u: float

    def __post_init__(self) -> None:
        if not isinstance(self.u, float | np.floating) or not 0 < self.u < 1:
            raise ValueError(f"u must be one number between 0 and 1, as in 0.995 for 99.5%; got {self.u!r}.")

    @property
    def _share(self) -> float:
        """The probability of the smaller of the two tails that the quantile cuts off."""
        return min(self.u, 1 - self.u)

    def _of(self, law: QuantileFunction) -> Float[Array, " *batch"]:
        return law.quantile(law.for_each_law(self.u))[..., 0]

    def _plain_error(self, law: QuantileFunction, draws: int) -> Float[Array, " *batch"]:
        """Returns a standard error from the confidence interval of order statistics, which needs no density.

        The interval runs between the quantiles at the levels `u ± 3 √(u (1 - u) / draws)`. A third of its longer side
        counts as the standard error.
        """
        margin = STANDARD_ERRORS * np.sqrt(self.u * (1 - self.u) / draws)
        ends = law.quantile(law.for_each_law(np.clip([self.u - margin, self.u + margin], 0, 1)))
        longer_side = namespace(law).abs(ends - self._of(law)[..., None]).max(-1)
        # With about this chance the true quantile lies beyond all the draws, where the interval cannot reach.
        chance_beyond_draws = np.exp(-draws * self._share)
        return longer_side / STANDARD_ERRORS + law.spread() * chance_beyond_draws

    def _share_of_the_body(self, law: QuantileFunction, tails: MeasuredTails) -> Float[Array, " *batch"]:
        return 1.0 * ~tails.hold(self._of(law))

    def _standard_error(self, law: QuantileFunction, sample: Sample) -> Float[Array, " *batch"]:
        """Returns the usual standard error, or a third of a gap that the quantile may lie on either side of.

        Beside a gap the replicates can all agree, and their scatter then says nothing of how nearly they did not.
        """
        gap = self._gap_within(law, STANDARD_ERRORS * np.sqrt(self.u * (1 - self.u) / sample.count))
        return namespace(law).maximum(super()._standard_error(law, sample), gap / STANDARD_ERRORS)

    def _moved(self, law: QuantileFunction, bias: Float[Array, "*batch source cell"]) -> Float[Array, " *batch"]:
        """Returns how far the biases may have moved the quantile, which may be across a gap in the law.

        A bias that moves the mass `m` across a gap of the width `g` shifts the cells by `m g` in all. So the shifts,
        over the width of the gap beside the quantile, bound the doubt in the level at which that gap lies.
        """
        xp = namespace(law, bias)
        distance = (xp.abs(bias).sum(-2) * law.mass).sum(-1, keepdims=True)
        widths = _gap_widths(law)
        is_in_doubt = xp.abs(law.edges[..., 1:-1] - self.u) * widths < distance
        return super()._moved(law, bias) + xp.where(is_in_doubt, widths, 0).max(-1, initial=0)

    def _gap_within(self, law: QuantileFunction, margin: float) -> Float[Array, " *batch"]:
        """Returns the width of the widest gap in the law whose level is within this margin of the quantile's."""
        xp = namespace(law)
        is_near = xp.abs(law.edges[..., 1:-1] - self.u) <= margin
        return xp.where(is_near, _gap_widths(law), 0).max(-1, initial=0)


@dataclass(frozen=True)
class CVaR(Statistic):
    """The mean of the worst share `alpha` of returns, as a `target` or an `objective`. For costs, `tail="upper"`.

    Example:
        >>> print(f"{model.evaluate_returns(target=sp.CVaR(0.05)).cvar(0.05):.1f}")
        0.1
    """

    alpha: float
    tail: Literal["lower", "upper"] = "lower"

    def __post_init__(self) -> None:
        if not _is_real_scalar(self.alpha):
            raise ValueError(f"alpha must be one number, as in 0.05 for the worst 5%; got {self.alpha!r}.")
        check_tail(self.alpha, self.tail)

    @property
    def _share(self) -> float:
        """The probability of the tail that is averaged."""
        return self.alpha

    def _of(self, law: QuantileFunction) -> Float[Array, " *batch"]:
        return tail_mean(law, law.for_each_law(self.alpha), self.tail)[..., 0]

    def _plain_error(self, law: QuantileFunction, draws: int) -> Float[Array, " *batch"]:
        """Returns `√(Var[(q - G)⁺] / draws) / alpha`, where `q` is the quantile at `alpha`, for the lower tail."""
        if self.tail == "upper":
            law = law.negated()
        value_at_risk = law.quantile(law.for_each_law(self.alpha))
        shortfall = namespace(law).maximum(value_at_risk - law.middle, 0)
        variance = (law.mass * shortfall**2).sum(-1) - (law.mass * shortfall).sum(-1) ** 2
        # With few draws in the tail that variance is itself unknown, unless the law has no spread. This term covers
        # that, and fades by a factor of e with every three draws in the tail.
        few_draws_error = law.spread() * np.exp(-draws * self.alpha / 3)
        return root(variance / draws) / self.alpha + few_draws_error

    def _unseen(self, law: QuantileFunction, tails: Tails) -> Float[Array, " *batch"]:
        """Returns the expected excess of the tail that is averaged, over that tail's probability."""
        side = 0 if self.tail == "lower" else 1
        return _excess_or_infinity(tails)[..., side] / self.alpha

    def _share_of_the_body(self, law: QuantileFunction, tails: MeasuredTails) -> Float[Array, " *batch"]:
        level = self.alpha if self.tail == "lower" else 1 - self.alpha
        return 1.0 * ~(tails.hold(law.quantile(law.for_each_law(level))[..., 0]) & (self.alpha < 0.5))


@dataclass(frozen=True, kw_only=True, repr=False)
class Probability(Statistic):
    """The chance that the return is at most `below`, or else more than `above`, as a `target`. Give one of the two.

    With no `atol` or `rtol`, `tol` is a share of that chance or of its complement, whichever is less.

    Example:
        >>> print(f"{model.evaluate_returns(target=sp.Probability(above=0.7), atol=0.002).sf(0.7):.2f}")
        0.13
    """

    below: float | None = None
    above: float | None = None

    _share = 1.0  # how rare the event is depends on the law, so `_standard_error` allows for it instead

    def __post_init__(self) -> None:
        if (self.below is None) == (self.above is None):
            raise ValueError("Probability takes exactly one of below and above.")
        threshold = self._level
        if not (_is_real_scalar(threshold) and np.isfinite(threshold)):
            raise ValueError(f"Probability's {self._side} must be one finite number; got {threshold!r}.")
        object.__setattr__(self, self._side, float(threshold))  # the dataclass is frozen

    def __repr__(self) -> str:
        return f"Probability({self._side}={self._level!r})"

    @property
    def _side(self) -> Literal["above", "below"]:
        """The name of the field that was given."""
        return "above" if self.below is None else "below"

    @property
    def _level(self) -> float:
        """The threshold that the return is compared with: `below` or `above`, whichever was given."""
        return getattr(self, self._side)

    def _of(self, law: QuantileFunction) -> Float[Array, " *batch"]:
        threshold = law.for_each_law(self._level)
        chance = law.sf(threshold) if self._side == "above" else law.cdf(threshold)
        return chance[..., 0]

    def _share_of_the_body(self, law: QuantileFunction, tails: MeasuredTails) -> Float[Array, " *batch"]:
        return 1.0 * ~tails.hold(self._level)

    def _of_cells(self, means: Float[Array, "*batch cell"]) -> Float[Array, " *batch"]:
        """Returns the chance with each cell spread out around its mean. As atoms, they would make it move in steps."""
        return self._of(from_particles(means))

    def _terms(self, draws: Array) -> Array:
        """Returns the event's indicator for each draw, as a float."""
        is_in_event = draws > self._level if self._side == "above" else draws <= self._level
        return 1.0 * is_in_event

    def _scale(self, law: QuantileFunction) -> Float[Array, " *batch"]:
        """Returns the chance of the event or of its complement, whichever is less."""
        chance = self._of(law)
        return namespace(law).minimum(chance, 1 - chance)

    def _reach(self, law: QuantileFunction) -> Float[Array, " *batch"]:
        """Returns `√p / 2`, where `p` is the lesser chance, as the typical change for each unit of the law's error."""
        return root(self._scale(law)) / 2

    def _plain_error(self, law: QuantileFunction, draws: int) -> Float[Array, " *batch"]:
        """Returns the binomial standard error, `√(p (1 - p) / draws)`."""
        chance = self._of(law)
        return root(chance * (1 - chance) / draws)

    def _standard_error(self, law: QuantileFunction, sample: Sample) -> Float[Array, " *batch"]:
        """Returns the usual standard error, or that of independent draws for an event too rare for the replicates.

        A term is added to both, since the binomial error is 0 for an event that no draw met. At three standard errors
        it allows for 4.5 draws in the event.
        """
        is_rare = self._scale(law) < _LEAST_RESOLVED_SHARE
        plain = self._plain_error(law, sample.count)
        error = namespace(law).where(is_rare, plain, super()._standard_error(law, sample))
        return error + _UNSEEN_EVENT_DRAWS / sample.count

    def _moved(self, law: QuantileFunction, bias: Float[Array, "*batch source cell"]) -> Float[Array, " *batch"]:
        """Returns how far the biases may have moved the CDF, on average over the cells near the threshold.

        That is the area between the CDF and the moved CDF across those cells, over their width. Unlike the change at
        the threshold alone, it holds beside an atom.
        """
        xp = namespace(law, bias)
        level = law.cdf(law.for_each_law(self._level))
        margin = self._scale(law)[..., None] / 4  # the cells that are near have levels within this of the threshold's
        is_near = (law.edges[..., 1:] >= level - margin) & (law.edges[..., :-1] <= level + margin) & (law.mass > 0)
        width = xp.where(is_near, law.high, -np.inf).max(-1) - xp.where(is_near, law.low, np.inf).min(-1)
        near_mass = law.mass * is_near
        # Moving a cell by `b` changes the area under the CDF by `b` times its mass. Within one source these changes may
        # cancel, and the sources then add by their sizes.
        area_by_source = (bias * near_mass[..., None, :]).sum(-1)
        # Near an atom the width may be tiny, and a chance cannot move by more than 1.
        change = xp.minimum(divide(abs(area_by_source).sum(-1), width), 1)
        is_uncertain = margin[..., 0] > 0  # a chance of exactly 0 or 1 is not moved
        return change * is_uncertain


def sampling_distance(law: QuantileFunction, draws: int) -> Float[Array, " *batch"]:
    """Returns the typical W₁ from the true law to so many independent draws, with the tails beyond them all."""
    return law.sampling_distance(draws) + tails_of(law, draws).excess.sum(-1)


def may_lack_mean(law: QuantileFunction, sample: Sample | None) -> Bool[Array, " *batch"]:
    """Returns whether the probability of either tail falls about as slowly as `1 / z`.

    The index is fitted to a few extreme quantiles, so this is only grounds for a warning.
    """
    draws = _UNSAMPLED_DRAWS if sample is None else sample.count
    return namespace(law).any(tails_of(law, draws).tail_index > _INDEX_WITHOUT_MEAN, axis=-1)


def may_lack_variance(law: QuantileFunction, sample: Sample | None) -> Bool[Array, " *batch"]:
    """Returns whether the probability of either tail falls about as slowly as `1 / z²`.

    In such a tail the gaps between quantiles double each time that the tail's probability is quartered.

    A sample that is too small to show those quantiles gives false.
    """
    quantiles = law.quantile(law.for_each_law([_TAIL_LEVELS, 1 - _TAIL_LEVELS]))
    # The axes are (flat batch, lower or upper tail, level).
    by_tail = quantiles.reshape(-1, 2, len(_TAIL_LEVELS))
    gaps = abs(namespace(law).diff(by_tail))  # the outermost comes first
    gaps_double = (gaps[..., :-1] > _HEAVY_GAP_RATIO * gaps[..., 1:]).all(-1)
    is_wide = gaps[..., -1] > _LEAST_HEAVY_GAP * law.spread().reshape(-1, 1)
    has_heavy_tail = (gaps_double & is_wide).any(-1).reshape(law.batch_shape)
    has_enough_draws = sample is None or sample.count >= _FEWEST_DRAWS_FOR_TAIL
    return has_heavy_tail & has_enough_draws


def tail_mean(law: QuantileFunction, alpha: Float[Array, "*batch n"], tail: str) -> Float[Array, "*batch n"]:
    """Returns the CVaR: the mean of the lowest share `alpha` of returns, or for the `"upper"` tail of the highest."""
    if tail == "lower":
        return law.lower_tail_mean(alpha)
    return -law.negated().lower_tail_mean(alpha)


def check_levels(name: str, levels: Numbers) -> None:
    """Raises an error that names the argument unless all levels are from 0 to 1. Traced ones cannot be checked."""
    if is_traced(levels):
        return
    values = np.asarray(levels)
    if not np.all((values >= 0) & (values <= 1)):
        raise ValueError(f"{name} must be from 0 to 1, as in 0.05 for 5%; got {levels!r}.")


def check_tail(alpha: Numbers, tail: str) -> None:
    """Checks the arguments of a CVaR, and warns if `alpha` looks like a confidence level, such as 0.95."""
    if tail not in ("lower", "upper"):
        raise ValueError(f"tail must be 'lower' or 'upper'; got {tail!r}.")
    if is_traced(alpha):
        return
    shares = np.asarray(alpha)
    if not np.all((shares > 0) & (shares <= 1)):
        raise ValueError(f"alpha must be above 0 and at most 1, as in 0.05 for the worst 5%; got {alpha!r}.")
    largest = shares.max(initial=0)
    if largest > 0.5:
        warn(
            f"alpha is the share in the tail, and {largest:g} looks like a confidence level. "
            f"For the worst {1 - largest:.3g} of outcomes, pass that number.",
            UserWarning,
        )


def _gap_widths(law: QuantileFunction) -> Float[Array, "*batch inner_edge"]:
    """Returns the width of the gap at each inner edge, or 0. A cell that has no mass is part of the gap before it."""
    xp = namespace(law)
    after = xp.where(law.mass > 0, law.low, law.high)
    widths = after[..., 1:] - law.high[..., :-1]
    return xp.where(widths > _LEAST_GAP * law.spread()[..., None], widths, 0)


def _excess_or_infinity(tails: Tails) -> Float[Array, "*batch 2"]:
    """Returns each tail's expected excess, or infinity where its fitted index is too high for it to have a mean."""
    return namespace(tails).where(tails.tail_index < 1, tails.excess, np.inf)


def _is_real_scalar(value: Numbers) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"


# These are the rows of a summary, by their labels.
def summary_statistics(risk: CVaR) -> dict[str, Statistic]:
    """Returns the statistics of a summary, by their labels."""
    alpha = float(risk.alpha)
    side = "" if risk.tail == "lower" else "upper "
    return {
        "mean": Mean(),
        "std": StandardDeviation(),
        f"{100 * alpha:.12g}%": Quantile(alpha),
        "median": Quantile(0.5),
        f"{100 * (1 - alpha):.12g}%": Quantile(1 - alpha),
        f"{side}cvar {100 * alpha:.12g}%": risk,
    }


SUMMARY = summary_statistics(CVaR(0.05))
