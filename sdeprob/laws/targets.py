"""Which statistics may be a target, and the bound that a target's error bar must meet.

A target is the one statistic that a solver is asked to make accurate, in place of the whole law.
"""

from typing import Any, NamedTuple

import numpy as np

from sdeprob._runtime.arrays import Array, ArrayLike, namespace, positive_number
from sdeprob.laws.statistics import CVaR, Mean, Probability, Quantile

_NEGLIGIBLE_BAR = 2e-3  # of the spread: a value that is 0 to within this is known as closely as anyone would need
_ROUNDING = 1e-10  # of the spread: how far rounding may move a value that is exactly 0

Target = Mean | Probability | Quantile | CVaR


def checked_target(target: object, argument: str = "target") -> Target:
    """Returns the user's target, or raises an error that names the `argument` in which it was given."""
    if not isinstance(target, Target):
        kinds = "sp.Mean(), sp.Probability(above=z), sp.Quantile(u) or sp.CVaR(alpha)"
        raise ValueError(f"{argument} must be {kinds}; got {target!r}.")
    return target


class Bound(NamedTuple):
    """The tolerances for a statistic's error bar, in the statistic's own units.

    The bar must be at most `atol`, or at most `rtol * |value|`. A tolerance that was not given is 0.
    """

    atol: float
    rtol: float

    @classmethod
    def of(cls, atol: float | None, rtol: float | None) -> "Bound":
        """Checks the user's tolerances, of which at least one must be given."""
        if atol is None and rtol is None:
            raise ValueError("atol and rtol are both None: give one of them.")
        bound = cls(
            atol=0.0 if atol is None else positive_number("atol", atol),
            rtol=0.0 if rtol is None else positive_number("rtol", rtol),
        )
        if bound.rtol >= 1:
            raise ValueError(f"rtol is a share of the value, as in 0.01 for 1%, so it must be below 1; got {rtol!r}.")
        return bound

    def allowed(self, value: ArrayLike, bar: ArrayLike) -> Array:
        """Returns the largest error bar that meets the bound, for a value that now has this bar.

        A value within its bar of 0 is taken to be as large as the bar. It then still fails `rtol`, which is below 1,
        but by a finite factor.
        """
        xp = namespace(value, bar)
        finite_bar = xp.where(xp.isfinite(bar), bar, 0)
        magnitude = xp.maximum(xp.abs(value), finite_bar)
        return xp.maximum(self.atol, self.rtol * magnitude)

    def is_out_of_reach(self, value: Array, bar: Array, scale: Array) -> Array:
        """Returns whether more work is futile: only `rtol` is given, and the value is 0 to within a negligible bar.

        A share of a true value of 0 is 0, which no positive bar meets, so refinement would go on until its budget ran
        out. A bar of exactly 0 meets any bound. `scale` is as for `may_be_share_of_zero`.
        """
        return self.may_be_share_of_zero(value, bar, scale) & (bar > 0) & (bar < _NEGLIGIBLE_BAR * scale)

    def may_be_share_of_zero(self, value: Array | float, bar: Array | float, scale: Array | float) -> Array:
        """Returns whether the bound may be a share of 0: only `rtol` is given, and the value is within its bar of 0.

        `scale` is the size of the law in the value's units, against which rounding error is measured.
        """
        may_be_zero = namespace(value).abs(value) <= bar + _ROUNDING * scale
        return may_be_zero & (bar < np.inf) & (self.atol == 0)

    def __str__(self) -> str:
        return " and ".join(f"{name}={value:g}" for name, value in self._asdict().items() if value)


def checked_goal(target: object, atol: float | None, rtol: float | None) -> dict[str, Any]:
    """Checks these arguments of `evaluate_returns`, and returns them as the fields `target` and `bound` of a `Task`."""
    bound = None if atol is None and rtol is None else Bound.of(atol, rtol)
    if target is None and bound is not None:
        raise ValueError(f"{bound} needs a target, such as target=sp.Mean(). For the whole law, give tol.")
    return {"target": None if target is None else checked_target(target), "bound": bound}
