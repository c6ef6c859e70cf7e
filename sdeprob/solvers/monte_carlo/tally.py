"""Draws counted into fixed bins. Tallies add exactly, so any number of draws fits in bounded memory."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, count_below, divide, is_traced, namespace
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction


class Bins(NamedTuple):
    """The cells of a batch of laws, with a bin of its own for each atom."""

    tops: np.ndarray
    centre: np.ndarray  # sums are taken from here, to keep their digits

    @classmethod
    def of(cls, laws: QuantileFunction) -> "Bins":
        below_atoms = np.where(laws.low == laws.high, np.nextafter(laws.low, -np.inf), laws.high)
        return cls(np.sort(np.c_[below_atoms, laws.high]), laws.median()[:, None])

    def tally(self, ordered: Array) -> "Tally":
        """Counts draws with axes `[law, row, draw]`, of which each row is sorted. They may be traced."""
        xp = namespace(ordered)
        count = ordered.shape[-1]
        tops = xp.broadcast_to(self.tops[:, None], (*ordered.shape[:-1], self.tops.shape[-1]))
        below = count_below(ordered, tops, inclusive=True)
        ranks = xp.pad(below, ((0, 0), (0, 0), (1, 1)), constant_values=(0, count))
        counts = xp.diff(ranks)
        least = xp.where(counts > 0, xp.take_along_axis(ordered, ranks[..., :-1] % count, -1), np.inf)
        most = xp.where(counts > 0, xp.take_along_axis(ordered, (ranks[..., 1:] - 1) % count, -1), -np.inf)
        sums = _sums_between(ordered - self.centre[:, None], ranks)
        return Tally(counts.sum(1), sums.sum(1), least.min(1), most.max(1))

    def laws(self, tally: "Tally") -> QuantileFunction:
        counts, sums, least, most = tally
        top = np.maximum(np.maximum.accumulate(most, -1), least.min(-1, keepdims=True))
        least = np.minimum(least, top)
        means = np.clip(self.centre + divide(sums, counts), least, top)
        reach = np.minimum(means - least, top - means)
        edges = np.pad(np.cumsum(counts, -1) / counts.sum(-1, keepdims=True), ((0, 0), (1, 0)))
        return rebinned(QuantileFunction(edges, means - reach, means + reach), self.tops.shape[-1] // 2)


class Tally(NamedTuple):
    counts: np.ndarray
    sums: np.ndarray
    least: np.ndarray
    most: np.ndarray

    def merged(self, other: "Tally") -> "Tally":
        joins = (np.add, np.add, np.minimum, np.maximum)
        return Tally(*(join(*pair) for join, *pair in zip(joins, self, other, strict=True)))

    def emptied(self) -> "Tally":
        """Returns a tally that adds nothing when it is merged with this one."""
        return self._replace(counts=0 * self.counts, sums=0 * self.sums)


def _sums_between(values: Array, ranks: Array) -> Array:
    """Returns the sums of the values between consecutive ranks. A running sum would lose the small ones' digits."""
    count = values.shape[-1]
    if is_traced(values):
        bins = count_below(ranks[..., 1:], jnp.broadcast_to(jnp.arange(count), values.shape), inclusive=True)
        laws, rows, _ = jnp.indices(values.shape, sparse=True)
        return jnp.zeros(ranks[..., 1:].shape, values.dtype).at[laws, rows, bins].add(values)
    is_used = np.diff(ranks) > 0
    firsts = ranks[..., :-1] + np.arange(0, values.size, count).reshape(*values.shape[:-1], 1)
    sums = np.zeros(is_used.shape)
    sums[is_used] = np.add.reduceat(values.ravel(), firsts[is_used])
    return sums
