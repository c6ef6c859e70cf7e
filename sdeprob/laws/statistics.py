"""Statistics of a law, each with its error bar."""

import abc
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sdeprob.arrays import Array, divide, is_traced, namespace, root
from sdeprob.laws.quantiles import QuantileFunction

_STANDARD_ERRORS = 3


class Statistic(abc.ABC):
    @abc.abstractmethod
    def of(self, law: QuantileFunction) -> Array:
        """The value for each law of the batch."""

    @abc.abstractmethod
    def standard_error(self, law: QuantileFunction, draws: int) -> Array:
        """The standard deviation of the value, when the law is made of so many draws."""

    def error_bar(self, law: QuantileFunction, bias: Array, draws: int | None) -> Array:
        """Three standard errors, plus the effect of each source of bias.

        `bias[..., source, cell]` is how far that source may have moved the cell.
        """
        value = self.of(law)
        bar = _STANDARD_ERRORS * self.standard_error(law, draws) if draws else 0 * value
        for source in range(bias.shape[-2]):
            shift = bias[..., source, :]
            bar = bar + abs(self.of(QuantileFunction(law.edges, law.low + shift, law.high + shift)) - value)
        return bar


@dataclass(frozen=True)
class Mean(Statistic):
    def of(self, law: QuantileFunction) -> Array:
        return law.mean()

    def standard_error(self, law: QuantileFunction, draws: int) -> Array:
        return root(law.central_moment(2) / draws)


@dataclass(frozen=True)
class StandardDeviation(Statistic):
    def of(self, law: QuantileFunction) -> Array:
        return root(law.central_moment(2))

    def standard_error(self, law: QuantileFunction, draws: int) -> Array:
        variance = law.central_moment(2)
        of_variance = root((law.central_moment(4) - variance**2 * (draws - 3) / max(draws - 1, 1)) / draws)
        return divide(of_variance, 2 * root(variance))


@dataclass(frozen=True)
class Quantile(Statistic):
    """The quantile of the return at level `u`."""

    u: float

    def __post_init__(self) -> None:
        check_levels("u", self.u)

    def of(self, law: QuantileFunction) -> Array:
        return law.quantile(law.for_each_law(self.u))[..., 0]

    def standard_error(self, law: QuantileFunction, draws: int) -> Array:
        reach = _STANDARD_ERRORS * np.sqrt(self.u * (1 - self.u) / draws)
        ends = law.quantile(law.for_each_law(np.clip([self.u - reach, self.u + reach], 0, 1)))
        return abs(ends - self.of(law)[..., None]).max(-1) / _STANDARD_ERRORS


@dataclass(frozen=True)
class CVaR(Statistic):
    """The mean of the worst share `alpha` of returns. For costs, `tail="upper"`."""

    alpha: float
    tail: Literal["lower", "upper"] = "lower"

    def __post_init__(self) -> None:
        check_tail(self.alpha, self.tail)

    def of(self, law: QuantileFunction) -> Array:
        return tail_mean(law, law.for_each_law(self.alpha), self.tail)[..., 0]

    def standard_error(self, law: QuantileFunction, draws: int) -> Array:
        law = law if self.tail == "lower" else law.negated()
        shortfall = namespace(law).maximum(law.quantile(law.for_each_law(self.alpha)) - law.middle, 0)
        variance = (law.mass * shortfall**2).sum(-1) - (law.mass * shortfall).sum(-1) ** 2
        return root(variance / draws) / self.alpha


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
        warnings.warn(
            f"alpha is the share in the tail, and {np.max(alpha):g} looks like a confidence level. "
            f"For the worst {1 - np.max(alpha):.3g} of outcomes, pass that number.",
            stacklevel=3,
        )


SUMMARY: dict[str, Statistic] = {
    "mean": Mean(),
    "std": StandardDeviation(),
    "5%": Quantile(0.05),
    "median": Quantile(0.5),
    "95%": Quantile(0.95),
    "cvar 5%": CVaR(0.05),
}
