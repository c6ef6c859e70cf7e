"""One row of the table: a number's derivatives, with their errors."""

from typing import Any, NamedTuple

import numpy as np

from sdeprob.accuracy.solution import Errors
from sdeprob.laws.targets import Bound

_ROUNDING = 1e-8  # of a derivative's natural size, below which an error bar is met whatever the value


class Row(NamedTuple):
    """Each array has an entry for each order."""

    value: np.ndarray
    errors: Errors
    size: np.ndarray  # that the derivatives would have, if they changed the statistic by its spread over a few bumps
    method: str

    @classmethod
    def of(cls, readings: list[tuple[float, Errors]], size: np.ndarray, method: str) -> "Row":
        errors = {source: np.array([one[source] for _, one in readings]) for source in readings[0][1]}
        return cls(np.array([value for value, _ in readings]), errors, size[: len(readings)], method)

    @property
    def bar(self) -> np.ndarray:
        return np.nan_to_num(sum(self.errors.values()), nan=np.inf, posinf=np.inf)

    def shares(self, bound: Bound, errors: Any = None) -> np.ndarray:
        """The error bars, or these errors, over what the bound allows."""
        allowed = np.maximum(bound.allowed(self.value, self.bar), _ROUNDING * self.size + np.finfo(float).tiny)
        with np.errstate(over="ignore"):
            return np.nan_to_num((self.bar if errors is None else errors) / allowed, nan=np.inf, posinf=np.inf)

    def is_open(self, bound: Bound) -> np.ndarray:
        """Whether more work is of use."""
        return (self.shares(bound) > 1) & ~bound.is_out_of_reach(self.value, self.bar, self.size)

    def excess(self, bound: Bound) -> dict[Any, float]:
        """For each source, its largest share of the bound among the open orders."""
        is_open = self.is_open(bound)
        return {
            source: min(self.shares(bound, error)[is_open].max(initial=0), 1e6) for source, error in self.errors.items()
        }


class Rows(NamedTuple):
    """As `refine` takes a result: its tolerance is 1."""

    rows: list[Row]
    bound: Bound

    @property
    def error(self) -> np.ndarray:
        return np.array([row.shares(self.bound)[row.is_open(self.bound)].max(initial=0) for row in self.rows])
