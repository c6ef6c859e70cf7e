"""Draws counted into fixed bins. Tallies add exactly, so any number of draws fits in bounded memory."""

from typing import NamedTuple

import numpy as np

from sdeprob.arrays import count_below, divide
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

    def tally(self, draws: np.ndarray) -> "Tally":
        ordered, count = np.sort(draws), draws.shape[-1]
        ranks = np.pad(count_below(ordered, self.tops, inclusive=True), ((0, 0), (1, 1)), constant_values=(0, count))
        least, most = (np.take_along_axis(ordered, at % count, -1) for at in (ranks[:, :-1], ranks[:, 1:] - 1))
        ordered -= self.centre
        counts, sums = np.diff(ranks), np.zeros(least.shape)
        sums[counts > 0] = np.add.reduceat(
            ordered.ravel(), (ranks[:, :-1] + count * np.arange(len(ranks))[:, None])[counts > 0]
        )
        return Tally(counts, sums, np.where(counts, least, np.inf), np.where(counts, most, -np.inf))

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
