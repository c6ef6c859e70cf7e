"""What every method of finding sensitivities is asked, and what it answers: the derivatives in each input, with errors.

An *excess* here is an error over the largest error bar that the user's bound allows, so the bound is met at 1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sdeprob.accuracy.refinement import Measured
from sdeprob.accuracy.solution import UNSEEN, ErrorSource
from sdeprob.analysis.sensitivities.inputs import BumpableModel, Input
from sdeprob.laws.targets import Bound
from sdeprob.solvers.monte_carlo.errors import SAMPLING

ORDERS = np.array([1, 2])  # of the derivatives that can be asked for
DAMPINGS = (1.0, 0.7, 0.4)  # for `grown_sizes`; they are tried in turn until the next run fits the budget

_RARE_ELASTICITY = 10  # by which a rare outcome's share may grow over a natural change, as its chance is so sensitive
_ROUNDING = 1e-8  # of a derivative's natural size: an error bar below this meets any bound
_LARGEST_EXCESS = 1e6  # it stands for an infinite one


class ValueWithErrors(NamedTuple):
    """One number, with the part of its error bar that each source causes, in its own units."""

    value: float
    errors: dict[ErrorSource, float]

    def with_unseen_outcomes(self, least_bar: float) -> "ValueWithErrors":
        """Returns the same value, with a bar for sampling of at least this size."""
        unseen = max(least_bar - self.errors[SAMPLING], 0.0)
        return self._replace(errors=self.errors | {UNSEEN: unseen})


class SensitivityRequest(NamedTuple):
    """What every method is asked.

    Attributes:
        model: The model, whose inputs can be bumped.
        order: 1 for first derivatives, and 2 for second ones too.
        bound: What each derivative's error bar must meet.
        statistic_scale: The typical size of a change in the statistic, such as the spread of the return.
        time_scale: The span of time over which the return is mostly decided.
        rare_effect: The most that one path, unlike all that were seen, may change the statistic, times the number of
            paths. It is 0 if paths can hide nothing.
        missed_by: Returns how much of the statistic lies in measured tails beyond the reach of so many paths.
        progress: Whether to show a bar.
    """

    model: BumpableModel
    order: int
    bound: Bound
    statistic_scale: float
    time_scale: float
    rare_effect: float
    missed_by: Callable[[int], float]
    progress: bool | None

    def unseen_change(self, paths: int) -> float:
        """Returns the change in the statistic, over a natural change in an input, that so many paths may not show.

        All replicates can agree on a wrong value: no path may have met the change, or Sobol points may count it alike
        in all of them. So two paths are allowed for, beside the rare outcomes that are known to be missed.
        """
        return 2 * self.rare_effect / paths + _RARE_ELASTICITY * self.missed_by(paths)

    def first_bump(self, wrt: Input) -> float:
        """Returns the bump with which differences in this input begin."""
        return self.model.first_bump(wrt, self.time_scale)

    def natural_change(self, wrt: Input) -> float:
        """Returns a change in the input that is large enough to matter: the half-width of its first stencil."""
        return 3 * self.first_bump(wrt)

    def natural_sizes(self, wrt: Input) -> Float[np.ndarray, " 2"]:
        """Returns the first and the second derivative that would move the statistic by its scale over that change."""
        return self.statistic_scale / self.natural_change(wrt) ** ORDERS


class Derivatives(NamedTuple):
    """The derivatives of the statistic in one input, which make one row of the user's table.

    Attributes:
        values: The first derivative, and the second if it was asked for.
        errors: The part of their error bars that each source causes.
        natural_sizes: What `SensitivityRequest` gives. A derivative or a bar is negligible if it is far below this.
        method: The name of the method that found them.
    """

    values: Float[np.ndarray, " order"]
    errors: dict[ErrorSource, Float[np.ndarray, " order"]]
    natural_sizes: Float[np.ndarray, " order"]
    method: str

    @classmethod
    def of(cls, by_order: Sequence[ValueWithErrors], natural_sizes: np.ndarray, method: str) -> "Derivatives":
        """Returns the record of a first derivative, and perhaps a second, whose errors have the same sources."""
        values = np.array([derivative.value for derivative in by_order])
        sources = by_order[0].errors
        errors = {source: np.array([derivative.errors[source] for derivative in by_order]) for source in sources}
        return cls(values, errors, natural_sizes[: len(by_order)], method)

    @property
    def bars(self) -> Float[np.ndarray, " order"]:
        """The error bars, which are infinite where they are unknown."""
        return np.nan_to_num(sum(self.errors.values()), nan=np.inf, posinf=np.inf)

    def excess(self, bound: Bound) -> Float[np.ndarray, " order"]:
        """Returns each error bar over what the bound allows."""
        return self._over_the_allowed(self.bars, bound)

    def needs_work(self, bound: Bound) -> Bool[np.ndarray, " order"]:
        """Returns whether each derivative misses the bound, and more work could make it meet that."""
        return (self.excess(bound) > 1) & ~bound.is_out_of_reach(self.values, self.bars, self.natural_sizes)

    def excess_to_remove(self, bound: Bound) -> float:
        """Returns the largest excess among the derivatives that need work, or 0 if none does."""
        return self.excess(bound)[self.needs_work(bound)].max(initial=0)

    def excess_by_source(self, bound: Bound) -> dict[ErrorSource, float]:
        """Returns `excess_to_remove` for each source's part of the error bars."""
        needs_work = self.needs_work(bound)
        return {
            source: min(self._over_the_allowed(errors, bound)[needs_work].max(initial=0), _LARGEST_EXCESS)
            for source, errors in self.errors.items()
        }

    def _over_the_allowed(self, errors: Float[np.ndarray, " order"], bound: Bound) -> Float[np.ndarray, " order"]:
        """Returns these errors over the largest bars that the bound allows. NaN counts as infinite."""
        rounding = _ROUNDING * self.natural_sizes + np.finfo(float).tiny
        allowed = np.maximum(bound.allowed(self.values, self.bars), rounding)
        with np.errstate(over="ignore"):
            return np.nan_to_num(errors / allowed, nan=np.inf, posinf=np.inf)


def with_largest_excess(rows: list[Derivatives], bound: Bound) -> Measured[list[Derivatives]]:
    """Returns the rows as a result for `refine`, whose tolerance must then be 1."""
    return Measured(rows, max(row.excess_to_remove(bound) for row in rows))
