"""Statistics of a law, each with its error bar."""

import abc
from dataclasses import dataclass
from typing import Any, Literal

import equinox as eqx
import numpy as np

from sdeprob._runtime.arrays import Array, divide, is_traced, namespace, root
from sdeprob.errors import warn
from sdeprob.laws.empirical import from_particles
from sdeprob.laws.quantiles import QuantileFunction, equal_atoms
from sdeprob.laws.tails import Tails, tails_of

_STANDARD_ERRORS = 3
_RESOLVED = 0.02  # the least share of a tail on which replicates are trusted
UNRESOLVED = 0.15  # of independent draws' error: what remains within the replicates' cells
_TRUSTED = 2**14  # a law that was not sampled is taken to know its tails as well as so many draws would
_TAIL_LEVELS = 0.0005 * 4.0 ** np.arange(4)


class Sample(eqx.Module):
    """How a law was sampled. Where draws are not independent, independent `replicates` show the error."""

    count: int = eqx.field(static=True)
    replicates: Array | None = None  # [replicate, cell]: the means of cells of equal mass


class Statistic(abc.ABC):
    @abc.abstractmethod
    def _of(self, law: QuantileFunction) -> Array:
        """The value for each law of the batch."""

    @abc.abstractmethod
    def _plain_error(self, law: QuantileFunction, draws: int) -> Array:
        """The standard deviation of the value, when the law is made of so many independent draws."""

    @property
    @abc.abstractmethod
    def _share(self) -> float:
        """Of the outcomes that decide the value."""

    def _scale(self, law: QuantileFunction) -> Array:
        """What `tol` is a share of."""
        return law.scale()

    def _reach(self, law: QuantileFunction) -> Array:
        """How far an error of the whole law, of 1 in the measure of `distance`, typically moves the value."""
        return law.scale()

    def _floor(self, draws: int) -> float:
        """The least share of independent draws' error that is reported, however well the replicates agree."""
        return UNRESOLVED

    def _of_cells(self, means: Array) -> Array:
        return self._of(equal_atoms(means))

    def _terms(self, draws: Array) -> Array | None:
        """What it is the mean of, if it is one."""
        return None

    def _unseen(self, law: QuantileFunction, tails: Tails) -> Array:
        """The effect of the returns beyond all draws."""
        return 0.0

    def _sampling_error(self, law: QuantileFunction, sample: Sample, standard_errors: float) -> Array:
        """Heavy tails skew the error: most samples lack the largest returns, and so understate their own noise."""
        unseen = self._unseen(law, tails_of(law, sample.count))
        return standard_errors * (self._standard_error(law, sample) + unseen)

    def _standard_error(self, law: QuantileFunction, sample: Sample) -> Array:
        plain = self._plain_error(law, sample.count)
        if sample.replicates is None or self._share < _RESOLVED:
            return plain
        values = self._of_cells(sample.replicates)
        # So few replicates give a t distribution, whose tails are half as wide again.
        scatter = 1.5 * values.std(-1, ddof=1) / values.shape[-1] ** 0.5
        return namespace(plain).minimum(root(scatter**2 + (self._floor(sample.count) * plain) ** 2), plain)

    def _moved(self, law: QuantileFunction, bias: Array) -> Array:
        """The effect of `bias[..., source, cell]`, which is how far each source may have moved each cell."""
        shifts = namespace(bias).moveaxis(bias, -2, 0)
        moved = (self._of(QuantileFunction(law.edges, law.low + shift, law.high + shift)) for shift in shifts)
        return abs(namespace(law, bias).stack(list(moved)) - self._of(law)).sum(0)

    def _error_bar(self, law: QuantileFunction, bias: Array, sample: Sample | None) -> Array:
        return self._moved(law, bias) + (self._sampling_error(law, sample, _STANDARD_ERRORS) if sample else 0)


@dataclass(frozen=True)
class Mean(Statistic):
    """The mean return, such as a price: as the `target` of `evaluate_returns`, or what `sensitivities` are `of`.

    Example:
        >>> print(f"{model.evaluate_returns(target=sp.Mean(), atol=1e-4).mean():.3f}")
        0.500
    """

    _share = 1.0

    def _floor(self, draws: int) -> float:
        """Cells keep their means. What remains is that one draw of each replicate may fall either side of a jump."""
        return min(8 / draws**0.5, UNRESOLVED)

    def _of(self, law: QuantileFunction) -> Array:
        return law.mean()

    def _terms(self, draws: Array) -> Array:
        return draws

    def _plain_error(self, law: QuantileFunction, draws: int) -> Array:
        return root(law.central_moment(2) / draws)

    def _unseen(self, law: QuantileFunction, tails: Tails) -> Array:
        return namespace(law).where(tails.index < 1, tails.excess, np.inf).max(-1)


@dataclass(frozen=True)
class StandardDeviation(Statistic):
    _share = 0.0

    def _of(self, law: QuantileFunction) -> Array:
        return root(law.central_moment(2))

    def _plain_error(self, law: QuantileFunction, draws: int) -> Array:
        variance = law.central_moment(2)
        of_variance = root((law.central_moment(4) - variance**2 * (draws - 3) / max(draws - 1, 1)) / draws)
        return divide(of_variance, 2 * root(variance))

    def _unseen(self, law: QuantileFunction, tails: Tails) -> Array:
        return root(law.central_moment(2) + tails.square.sum(-1)) - self._of(law)

    def _error_bar(self, law: QuantileFunction, bias: Array, sample: Sample | None) -> Array:
        # A law that was not sampled still ends somewhere, and all sizes may end it at the same place.
        cut_off = 0.0 if sample else self._unseen(law, tails_of(law, _TRUSTED))
        return np.where(may_lack_variance(law, sample), np.inf, super()._error_bar(law, bias, sample) + cut_off)


@dataclass(frozen=True)
class Quantile(Statistic):
    """The quantile of the return at level `u`, as the `target` of `evaluate_returns`."""

    u: float

    def __post_init__(self) -> None:
        if not isinstance(self.u, float | np.floating) or not 0 < self.u < 1:
            raise ValueError(f"u must be one number between 0 and 1, as in 0.995 for 99.5%; got {self.u!r}.")

    @property
    def _share(self) -> float:
        return min(self.u, 1 - self.u)

    def _of(self, law: QuantileFunction) -> Array:
        return law.quantile(law.for_each_law(self.u))[..., 0]

    def _plain_error(self, law: QuantileFunction, draws: int) -> Array:
        reach = _STANDARD_ERRORS * np.sqrt(self.u * (1 - self.u) / draws)
        ends = law.quantile(law.for_each_law(np.clip([self.u - reach, self.u + reach], 0, 1)))
        beyond_all_draws = law.spread() * np.exp(-draws * self._share)
        return abs(ends - self._of(law)[..., None]).max(-1) / _STANDARD_ERRORS + beyond_all_draws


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
        if np.ndim(self.alpha) or np.asarray(self.alpha).dtype.kind not in "iuf":
            raise ValueError(f"alpha must be one number, as in 0.05 for the worst 5%; got {self.alpha!r}.")
        check_tail(self.alpha, self.tail)

    @property
    def _share(self) -> float:
        return self.alpha

    def _of(self, law: QuantileFunction) -> Array:
        return tail_mean(law, law.for_each_law(self.alpha), self.tail)[..., 0]

    def _plain_error(self, law: QuantileFunction, draws: int) -> Array:
        law = law if self.tail == "lower" else law.negated()
        shortfall = namespace(law).maximum(law.quantile(law.for_each_law(self.alpha)) - law.middle, 0)
        variance = (law.mass * shortfall**2).sum(-1) - (law.mass * shortfall).sum(-1) ** 2
        # With few draws in the tail its spread is itself unknown, unless the law has none.
        return root(variance / draws) / self.alpha + law.spread() * np.exp(-draws * self.alpha / 3)

    def _unseen(self, law: QuantileFunction, tails: Tails) -> Array:
        return namespace(law).where(tails.index < 1, tails.excess, np.inf)[..., int(self.tail == "upper")] / self.alpha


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

    _share = 1.0

    def __post_init__(self) -> None:
        if (self.below is None) == (self.above is None):
            raise ValueError("Probability takes exactly one of below and above.")
        level: Any = self._level
        if np.ndim(level) or np.asarray(level).dtype.kind not in "iuf" or not np.isfinite(level):
            raise ValueError(f"Probability's {self._side} must be one finite number; got {level!r}.")
        object.__setattr__(self, self._side, float(level))

    def __repr__(self) -> str:
        return f"Probability({self._side}={self._level!r})"

    @property
    def _side(self) -> str:
        return "above" if self.below is None else "below"

    @property
    def _level(self) -> float:
        return getattr(self, self._side)

    def _of(self, law: QuantileFunction) -> Array:
        return (law.sf if self.below is None else law.cdf)(law.for_each_law(self._level))[..., 0]

    def _of_cells(self, means: Array) -> Array:
        return self._of(from_particles(means))

    def _terms(self, draws: Array) -> Array:
        return 1.0 * (draws > self.above if self.below is None else draws <= self.below)

    def _scale(self, law: QuantileFunction) -> Array:
        return namespace(law).minimum(chance := self._of(law), 1 - chance)

    def _reach(self, law: QuantileFunction) -> Array:
        return root(self._scale(law)) / 2

    def _plain_error(self, law: QuantileFunction, draws: int) -> Array:
        return root((chance := self._of(law)) * (1 - chance) / draws)

    def _standard_error(self, law: QuantileFunction, sample: Sample) -> Array:
        plain = self._plain_error(law, sample.count)
        is_rare = self._scale(law) < _RESOLVED
        return namespace(law).where(is_rare, plain, super()._standard_error(law, sample)) + 1.5 / sample.count

    def _moved(self, law: QuantileFunction, bias: Array) -> Array:
        """The area between two CDFs around the level, over its width. Unlike a shift, that holds beside an atom."""
        xp = namespace(law, bias)
        level = law.cdf(law.for_each_law(self._level))
        reach = self._scale(law)[..., None] / 4
        is_near = (law.edges[..., 1:] >= level - reach) & (law.edges[..., :-1] <= level + reach) & (law.mass > 0)
        width = xp.where(is_near, law.high, -np.inf).max(-1) - xp.where(is_near, law.low, np.inf).min(-1)
        areas = abs((bias * (law.mass * is_near)[..., None, :]).sum(-1)).sum(-1)
        return xp.minimum(divide(areas, width), 1) * (reach[..., 0] > 0)


def sampling_distance(law: QuantileFunction, draws: int) -> Array:
    """The typical W₁ from the true law to so many independent draws, with what lies beyond them all."""
    return law.sampling_distance(draws) + tails_of(law, draws).excess.sum(-1)


def may_lack_mean(law: QuantileFunction, sample: Sample | None) -> np.ndarray:
    """Whether a tail falls about as slowly as `1 / z`."""
    return (tails_of(law, sample.count if sample else _TRUSTED).index > 0.9).any(-1)


def may_lack_variance(law: QuantileFunction, sample: Sample | None) -> np.ndarray:
    """Whether a tail falls about as slowly as `z⁻²`: its quantiles' steps then double as the share is quartered."""
    steps = abs(namespace(law).diff(law.quantile(law.for_each_law([_TAIL_LEVELS, 1 - _TAIL_LEVELS])).reshape(-1, 2, 4)))
    is_heavy = (steps[..., :-1] > 1.85 * steps[..., 1:]).all(-1) & (steps[..., -1] > 0.5 * law.spread().reshape(-1, 1))
    return is_heavy.any(-1).reshape(law.batch_shape) & (sample is None or sample.count >= 4000)


def tail_mean(law: QuantileFunction, alpha: Array, tail: str) -> Array:
    return law.lower_tail_mean(alpha) if tail == "lower" else -law.negated().lower_tail_mean(alpha)


def check_levels(name: str, levels: Any) -> None:
    if not is_traced(levels) and not np.all((np.asarray(levels) >= 0) & (np.asarray(levels) <= 1)):
        raise ValueError(f"{name} must be from 0 to 1, as in 0.05 for 5%; got {levels!r}.")


def check_tail(alpha: Any, tail: str) -> None:
    if tail not in ("lower", "upper"):
        raise ValueError(f"tail must be 'lower' or 'upper'; got {tail!r}.")
    if is_traced(alpha):
        return
    if not np.all((np.asarray(alpha) > 0) & (np.asarray(alpha) <= 1)):
        raise ValueError(f"alpha must be above 0 and at most 1, as in 0.05 for the worst 5%; got {alpha!r}.")
    if np.max(alpha, initial=0) > 0.5:
        warn(
            f"alpha is the share in the tail, and {np.max(alpha):g} looks like a confidence level. "
            f"For the worst {1 - np.max(alpha):.3g} of outcomes, pass that number.",
            UserWarning,
        )


SUMMARY: dict[str, Statistic] = {
    "mean": Mean(),
    "std": StandardDeviation(),
    "5%": Quantile(0.05),
    "median": Quantile(0.5),
    "95%": Quantile(0.95),
    "cvar 5%": CVaR(0.05),
}
