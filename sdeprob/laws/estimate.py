"""A computed law, together with what is known of its error."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from sdeprob._runtime.arrays import Array, namespace
from sdeprob.laws.quantiles import QuantileFunction, stretches
from sdeprob.laws.statistics import Sample


class ByDraw(NamedTuple):
    """The return, given each of some draws of the uncertain parameters."""

    params: dict[str, Array]  # [draw, ...]
    cells: Array  # [draw, cell]: the means of the law's cells, which have equal mass
    share: Array  # of the whole variance, that the parameters explain


class Parts(eqx.Module):
    """The return from each key of the rewards. Their draws are from the same paths, in the same order."""

    names: tuple[str, ...] = eqx.field(static=True)
    estimates: tuple["Estimate", ...]
    coarse: Array  # [part, draw]: of the first of those paths, with steps twice as long


class Estimate(eqx.Module):
    """Every array has the batch's axes first."""

    law: QuantileFunction
    bias: Array  # [source, cell]: how far each source of bias may have moved each cell
    error: Array
    converged: Array
    draws: Array | None  # unsorted, where the law was made from draws; of very many, the first
    starts: Array  # flat
    names: tuple[str, ...] = eqx.field(static=True)  # of the flat state's components
    particles: Array | None = None  # sorted, where a flow made the law
    sample: Sample | None = None
    by_draw: ByDraw | None = None
    target: str | None = eqx.field(static=True, default=None)  # the statistic that `error` is about
    given_values: int | None = eqx.field(static=True, default=None)  # the number of a user's draws or quantiles
    unfinished: Array | None = None  # the share of paths that were cut
    error_unit: Array | None = None  # with `atol` or `rtol`: the target's error bar, over `error`
    parts: Parts | None = None

    @classmethod
    def of(
        cls, law: QuantileFunction, error: Array, tol: float, starts: Array, names: tuple[str, ...], **rest: Any
    ) -> "Estimate":
        """With a bias of unknown form."""
        return cls(law, stretches(law, error), error, error <= tol, None, starts, names, **rest)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.law.batch_shape

    @property
    def reported_error(self) -> Array:
        return self.error if self.error_unit is None else self.error * self.error_unit

    @property
    def draw_count(self) -> int | None:
        return None if self.sample is None else self.sample.count

    def in_numpy(self) -> "Estimate":
        return jax.tree.map(lambda array: np.asarray(array, bool if array.dtype == bool else float), self)

    def reshape(self, shape: tuple[int, ...]) -> "Estimate":
        return jax.tree.map(lambda array: array.reshape(shape + array.shape[len(self.shape) :]), self)

    def select(self, index: Any) -> "Estimate":
        """Index the batch's axes alone."""
        size = int(np.prod(self.shape))
        chosen = namespace(index).arange(size).reshape(self.shape)[index]
        return jax.tree.map(lambda array: namespace(array, chosen).asarray(array)[chosen], self.reshape((size,)))

    def start_labels(self) -> list[str]:
        """A short text for each start, naming the components in which the starts differ."""
        starts = self.starts.reshape(-1, len(self.names))
        shown = np.flatnonzero(np.ptp(starts, axis=0) > 0)[:3].tolist() or [0]
        return [", ".join(f"{self.names[index]}={start[index]:.6g}" for index in shown) for start in starts]


DEFAULT_TOL = 0.01
