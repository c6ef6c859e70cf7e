"""The weighted outcomes of replicas, counted into bins, and the law and the errors that they give."""

from typing import NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtr, ndtri

from sdeprob._runtime.arrays import divide
from sdeprob.laws.empirical import graded_levels
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.monte_carlo.splitting.replicas import Replica

_IN_A_DECADE = 24
_DECADES = 15
# a relative standard error, and the cells that replace such a stretch
_NOISY = 0.08
_BRIDGING = 96


class Tail(NamedTuple):
    """Bin `k` has the outcomes above knot `k`, up to the next. Replicas are stacked on a first axis."""

    masses: np.ndarray  # [level, bin]
    sums: np.ndarray  # of the excess over the bin's knot
    least: np.ndarray  # [bin]
    most: np.ndarray
    so_far: np.ndarray  # as in `Replica`

    @classmethod
    def of(cls, replica: Replica, knots: np.ndarray) -> "Tail":
        masses = list[np.ndarray]()
        sums = []
        least = np.full(len(knots), np.inf)
        most = np.full(len(knots), -np.inf)
        for outcomes, weights in zip(replica.outcomes, replica.weights, strict=True):
            outcomes, weights = outcomes[outcomes > knots[0]], weights[outcomes > knots[0]]
            bins = np.searchsorted(knots, outcomes) - 1
            if not masses:
                np.minimum.at(least, bins, outcomes)
                np.maximum.at(most, bins, outcomes)
            masses.append(np.bincount(bins, weights, len(knots)))
            sums.append(np.bincount(bins, weights * (outcomes - knots[bins]), len(knots)))
        return cls(np.array(masses), np.array(sums), least, most, replica.so_far)

    def beyond(self, knots: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
        """`[replica, level]`: the chance of an outcome above the nearest knot, and the mean excess over it."""
        first = abs(knots - level).argmin() if level not in knots else np.searchsorted(knots, level)
        masses = self.masses[..., first:]
        return masses.sum(-1), (self.sums[..., first:] + masses * (knots[first:] - knots[first])).sum(-1)

    def cells(self, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of all replicas together: the mass and the ends of each bin that has any. Each keeps its mean."""
        masses = self.masses[:, 0].mean(0)
        least = self.least.min(0)
        most = self.most.max(0)
        means = knots + divide(self.sums[:, 0].mean(0), masses)
        own = masses > 0
        means = np.clip(means[own], least[own], most[own])
        reach = np.minimum(means - least[own], most[own] - means)
        # One outcome alone is no atom.
        is_lone = (reach == 0) & ((self.masses[:, 0] > 0).sum(0)[own] == 1)
        return masses[own], np.where(is_lone, np.nextafter(means, -np.inf), means - reach), means + reach


def bridged(body: QuantileFunction, tail: Tail, knots: np.ndarray, aimed: int) -> tuple[np.ndarray, ...]:
    """The tail's cells. Paths that fall short of the knot `aimed` can have huge weights, so that replicas disagree.

    Up to where they agree, the normal score of the chance is interpolated from the body's.
    """
    each = tail.masses[:, 0, ::-1].cumsum(1)[:, ::-1]
    chances = each.mean(0)
    own = body.sf(knots[:1])[0]
    is_noisy = each.std(0, ddof=1) > _NOISY * len(each) ** 0.5 * chances
    first = np.flatnonzero(is_noisy[:aimed]).max(initial=-1) + 1
    if not first or not 0 < chances[first] < own < 1:
        return tail.cells(knots)
    further = min(np.searchsorted(-chances, -chances[first] / 3), len(knots) - 1)
    nearer = body.quantile(np.array([1 - min(8 * own, (1 + own) / 2)]))
    places, kept = np.unique(np.r_[knots[[0, first, further]], nearer], return_index=True)
    scores = PchipInterpolator(
        places, ndtri(np.clip(np.r_[own, chances[[first, further]], body.sf(nearer)][kept], 1e-300, 1 - 1e-9))
    )
    masses, low, high = tail.cells(knots)
    count = np.count_nonzero(tail.masses[:, 0, :first].any(0))
    if count and np.all(high[:count] <= np.nextafter(low[:count], np.inf)):  # a lattice keeps its atoms
        lows = highs = high[:count]
        ends = np.r_[knots[0], highs[:-1], knots[first]]
    else:
        ends = np.linspace(knots[0], knots[first], _BRIDGING + 1)
        lows = ends[:-1]
        highs = ends[1:]
    return np.r_[-np.diff(ndtr(scores(ends))), masses[count:]], np.r_[lows, low[count:]], np.r_[highs, high[count:]]


def weighted_levels(replicas: list[Replica], chances: np.ndarray) -> np.ndarray:
    """The outcomes that are passed with these chances, or the furthest that was reached."""
    outcomes, weights = (
        np.concatenate([getattr(one, name)[0] for one in replicas]) for name in ("outcomes", "weights")
    )
    order = np.argsort(-outcomes)
    passed = weights[order].cumsum() / len(replicas)
    return outcomes[order][np.minimum(np.searchsorted(passed, chances), len(order) - 1)]


def knots_of(replicas: list[Replica], first: float, level: float) -> np.ndarray:
    """From `first`, evenly in the log of the chance. A knot just below an atom gives it a bin of its own."""
    whole = np.mean([one.weights[0] @ (one.outcomes[0] > first) for one in replicas])
    chances = np.r_[np.logspace(0, -_DECADES, _IN_A_DECADE * _DECADES + 1), 1 - graded_levels(64)]
    found = weighted_levels(replicas, whole * chances)
    places, counts = np.unique(found, return_counts=True)
    knots = np.r_[places, np.nextafter(places[counts > 1], -np.inf), first, level]
    return np.unique(knots[knots >= first])


def spliced(
    body: QuantileFunction, at: float, masses: np.ndarray, low: np.ndarray, high: np.ndarray
) -> QuantileFunction:
    """One law up to `at`, scaled to leave room for these cells beyond it."""
    levels = np.minimum(body.edges, body.cdf(np.array([at]))[0])
    own = np.diff(levels) > 0
    beyond = np.minimum(masses[::-1].cumsum()[::-1], 1)
    edges = np.r_[divide(levels[:-1][own], levels[-1]) * (1 - beyond[:1].sum()), 1 - beyond, 1]
    edges[0] = 0
    return QuantileFunction(edges, np.r_[body.low[own], low], np.r_[np.minimum(body.high[own], at), high])
