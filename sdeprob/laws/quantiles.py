"""The one representation of a law: a piecewise-linear quantile function."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdeprob._runtime.arrays import Array, count_below, divide, namespace, root

_GAUSS_NODES, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(4)


class QuantileFunction(NamedTuple):
    """Cell `k` spreads the mass `edges[k + 1] - edges[k]` evenly from `low[k]` to `high[k]`.

    A flat cell is an atom, and a step between cells is a gap. Leading axes are a batch. Methods
    take arguments of shape `batch + (n,)`.
    """

    edges: Array
    low: Array
    high: Array

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.low.shape[:-1]

    @property
    def mass(self) -> Array:
        return self.edges[..., 1:] - self.edges[..., :-1]

    @property
    def middle(self) -> Array:
        return self.low + (self.high - self.low) / 2

    def map(self, function: Callable[[Array], Array]) -> "QuantileFunction":
        """The same operation, on the batch axes, applied to each array."""
        return QuantileFunction(*map(function, self))

    def for_each_law(self, values: Any) -> Array:
        """The same arguments for every law of the batch."""
        xp = namespace(values)
        flat = xp.reshape(xp.asarray(values, float), -1)
        shape = self.batch_shape + flat.shape
        return flat.reshape(shape) if math.prod(self.batch_shape) == 1 else xp.broadcast_to(flat, shape)

    def quantile(self, u: Array) -> Array:
        cell, share = self._locate(u)
        low = _pick(self.low, cell)
        high = _pick(self.high, cell)
        return namespace(self, u).minimum(low + share * (high - low), high)

    def cdf(self, z: Array) -> Array:
        through, overshoot = self._through(z)
        return through - overshoot

    def sf(self, z: Array) -> Array:
        through, overshoot = self._through(z)
        return (1 - through) + overshoot

    def _through(self, z: Array) -> tuple[Array, Array]:
        """The mass of the cells that begin at or below `z`, and how much of it is above `z`."""
        xp = namespace(self, z)
        begun = count_below(self.low, z, inclusive=True)
        cell = xp.maximum(begun - 1, 0)
        low = _pick(self.low, cell)
        high = _pick(self.high, cell)
        left = divide(high - xp.clip(z, low, high), high - low)
        through = xp.where(xp.isnan(z), xp.nan, xp.where(begun > 0, _pick(self.edges, cell + 1), 0))
        return through, xp.where(begun > 0, left * _pick(self.mass, cell), 0)

    def median(self) -> Array:
        return self.quantile(self.for_each_law(0.5))[..., 0]

    def mean(self) -> Array:
        centre = self.median()
        return centre + (self.mass * (self.middle - centre[..., None])).sum(-1)

    def central_moment(self, order: int) -> Array:
        """Exact up to order 7."""
        centre = self.mean()[..., None, None]
        return self.expect(lambda z: (z - centre) ** order)

    def expect(self, function: Callable[[Array], Array]) -> Array:
        nodes = self.low[..., None] + (self.high - self.low)[..., None] * (1 + _GAUSS_NODES) / 2
        return (function(nodes) * (self.mass[..., None] * _GAUSS_WEIGHTS / 2)).sum((-2, -1))

    def integral(self, u: Array, centre: Array) -> Array:
        """`∫₀ᵘ (quantile - centre)`. A centre near the law keeps digits when it lies far from 0."""
        xp = namespace(self, u)
        cell, share = self._locate(u)
        whole = self.mass * (self.middle - centre[..., None])
        low = _pick(self.low, cell)
        high = _pick(self.high, cell)
        part = share * _pick(self.mass, cell) * (low - centre[..., None] + share * (high - low) / 2)
        return _pick(xp.cumsum(whole, axis=-1) - whole, cell) + part

    def lower_tail_mean(self, share: Array) -> Array:
        centre = self.median()
        return centre[..., None] + self.integral(share, centre) / share

    def negated(self) -> "QuantileFunction":
        return QuantileFunction(1 - self.edges[..., ::-1], -self.high[..., ::-1], -self.low[..., ::-1])

    def shifted(self, by: Array) -> "QuantileFunction":
        """Each law moved by its own amount."""
        return QuantileFunction(self.edges, self.low + by[..., None], self.high + by[..., None])

    def spread(self) -> Array:
        """`E|G - median G|`."""
        centre = self.median()[..., None]
        return (self.mass * mean_magnitude(self.low - centre, self.high - centre)).sum(-1)

    def scale(self) -> Array:
        """What errors are measured against: the spread, or `|mean|` where there is none."""
        spread = self.spread()
        return namespace(self).where(spread > 0, spread, abs(self.median()))

    def sampling_distance(self, draws: int) -> Array:
        """`∫ √(F (1 - F) / draws) dz`: the typical W₁ from this law to a sample of it."""
        centres = self.edges[..., :-1] + self.mass / 2
        inner = self.edges[..., 1:-1]
        within = root(centres * (1 - centres)) * (self.high - self.low)
        between = root(inner * (1 - inner)) * (self.low[..., 1:] - self.high[..., :-1])
        return (within.sum(-1) + between.sum(-1)) / np.sqrt(draws)

    def cell_shifts(self, start: "QuantileFunction", end: "QuantileFunction") -> Array:
        """The mean of `end`'s quantiles less `start`'s, over each of this law's cells."""
        centre = self.median()
        gain = end.integral(self.edges, centre) - start.integral(self.edges, centre)
        return divide(gain[..., 1:] - gain[..., :-1], self.mass * (self.mass > 1e-12))

    def _locate(self, u: Array) -> tuple[Array, Array]:
        """The cell that holds each level, and the share of that cell below the level."""
        xp = namespace(self, u)
        cell = xp.minimum(count_below(self.edges[..., 1:], u, inclusive=False), self.low.shape[-1] - 1)
        below = _pick(self.edges, cell)
        return cell, xp.clip(divide(u - below, _pick(self.edges, cell + 1) - below), 0, 1)


def point_masses(places: np.ndarray) -> QuantileFunction:
    return QuantileFunction(np.tile([0.0, 1.0], (*places.shape, 1)), places[..., None], places[..., None])


def equal_atoms(ordered: Array) -> QuantileFunction:
    xp = namespace(ordered)
    count = ordered.shape[-1]
    edges = xp.broadcast_to(xp.arange(count + 1) / count, (*ordered.shape[:-1], count + 1))
    return QuantileFunction(edges, ordered, ordered)


def padded(law: QuantileFunction, cells: int) -> QuantileFunction:
    """With empty cells added at the top."""
    widths = [(0, 0)] * len(law.batch_shape) + [(0, cells - law.low.shape[-1])]
    edges = np.pad(law.edges, widths, "edge")
    high = np.pad(law.high, widths, "edge")
    return QuantileFunction(edges, np.concatenate([law.low, high[..., law.low.shape[-1] :]], -1), high)


def concatenated(batches: Sequence[QuantileFunction]) -> QuantileFunction:
    """Batches joined on their first axis."""
    cells = max(law.low.shape[-1] for law in batches)
    return QuantileFunction(*map(np.concatenate, zip(*(padded(law, cells) for law in batches), strict=True)))


def stretches(law: QuantileFunction, error: Array) -> Array:
    """`[source, cell]`: a shift and a dilation of this size, for an error whose form is not known."""
    xp = namespace(law, error)
    away = law.middle - law.median()[..., None]
    moves = xp.stack([0 * away + law.scale()[..., None], away], axis=-2)
    return xp.minimum(error, 1e6)[..., None, None] * moves


def mean_magnitude(start: Array, end: Array) -> Array:
    """The mean of `|y|` along a straight line."""
    total = abs(start) + abs(end)
    crossing = abs(start) * divide(abs(end), total) * ((start < 0) != (end < 0))
    return total / 2 - crossing


def wasserstein(first: QuantileFunction, second: QuantileFunction) -> Array:
    """W₁, exactly: both quantile functions are linear between the merged edges."""
    xp = namespace(first, second)
    batch = np.broadcast_shapes(first.batch_shape, second.batch_shape)
    first, second = (law.map(lambda a: xp.broadcast_to(a, batch + a.shape[-1:])) for law in (first, second))
    edges = xp.sort(xp.concatenate([first.edges, second.edges], axis=-1), axis=-1)
    mass = edges[..., 1:] - edges[..., :-1]
    early, late = (
        first.quantile(u) - second.quantile(u) for u in (edges[..., :-1] + mass / 4, edges[..., 1:] - mass / 4)
    )
    overhang = (late - early) / 2
    return (mass * mean_magnitude(early - overhang, late + overhang)).sum(-1)


def relative(distance: Array, scale: Array) -> Array:
    """A distance over a scale, with 0/0 = 0."""
    return divide(distance, scale, namespace(distance).where(distance == 0, 0, np.inf))


def _pick(rows: Array, index: Array) -> Array:
    if type(rows) is np.ndarray is type(index) and rows.size == rows.shape[-1] and rows.ndim == index.ndim:
        return rows.ravel()[index]  # ten times as quick, for one law
    return namespace(rows, index).take_along_axis(rows, index, axis=-1)
