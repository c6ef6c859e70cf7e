"""Which statistics may be a target, and the bound that a target's error bar must meet."""

from typing import Any, NamedTuple

import numpy as np

from sdeprob._runtime.arrays import Array, namespace, positive_number
from sdeprob.laws.statistics import CVaR, Mean, Probability, Quantile

# of the spread
_NEGLIGIBLE = 2e-3
_ROUNDING = 1e-10

Target = Mean | Probability | Quantile | CVaR


def checked_target(target: Any, argument: str = "target") -> Target:
    if not isinstance(target, Target):
        kinds = "sp.Mean(), sp.Probability(above=z), sp.Quantile(u) or sp.CVaR(alpha)"
        raise ValueError(f"{argument} must be {kinds}; got {target!r}.")
    return target


class Bound(NamedTuple):
    """On an error bar, in the value's own units. Meeting either part is enough."""

    atol: float
    rtol: float

    @classmethod
    def of(cls, atol: Any, rtol: Any) -> "Bound":
        if atol is None and rtol is None:
            raise ValueError("atol and rtol are both None: give one of them.")
        given = {"atol": atol, "rtol": rtol}
        bound = cls(*(0.0 if one is None else positive_number(name, one) for name, one in given.items()))
        if bound.rtol >= 1:
            raise ValueError(f"rtol is a share of the value, as in 0.01 for 1%, so it must be below 1; got {rtol!r}.")
        return bound

    def allowed(self, value: Array, bar: Array) -> Array:
        """A value within its bar of 0 is taken to be as large as it may be, which still never meets `rtol`."""
        xp = namespace(value, bar)
        return xp.maximum(self.atol, self.rtol * xp.maximum(abs(value), xp.where(xp.isfinite(bar), bar, 0)))

    def is_out_of_reach(self, value: Array, bar: Array, scale: Array) -> Array:
        """Whether `rtol` asks for a share of what is 0, as closely as anyone would need to know."""
        return self.is_of_zero(value, bar, scale) & (bar > 0) & (bar < _NEGLIGIBLE * scale)

    def is_of_zero(self, value: Array, bar: Array, scale: Array) -> Array:
        return (abs(value) <= bar + _ROUNDING * scale) & (bar < np.inf) & (self.atol == 0)

    def __str__(self) -> str:
        return " and ".join(f"{name}={value:g}" for name, value in self._asdict().items() if value)


def checked_goal(target: Any, atol: Any, rtol: Any) -> dict[str, Any]:
    """These arguments of `evaluate_returns`, as the fields of a `Task`."""
    bound = None if atol is None and rtol is None else Bound.of(atol, rtol)
    if target is None and bound:
        raise ValueError(f"{bound} needs a target, such as target=sp.Mean(). For the whole law, give tol.")
    return {"target": None if target is None else checked_target(target), "bound": bound}
