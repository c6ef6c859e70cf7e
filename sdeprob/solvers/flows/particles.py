"""Sorted particles of equal mass, one row for each state. Each stands for the mean of its cell of the law."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from sdeprob.grid.marching import Grid
from sdeprob.grid.mesh import Mesh
from sdeprob.grid.transitions import Transitions
from sdeprob.laws.quantiles import QuantileFunction

_ROUNDING = 1e-13
_BLOCK = 2**15
_PLASTIC = 1.324717957244746  # its inverse powers spread points evenly over a square (Roberts, 2018)


def cell_means(cloud: np.ndarray, count: int) -> np.ndarray:
    """The `count` particles nearest in W₂ to each row. Those that differ only by rounding are made equal."""
    means = np.sort(cloud, axis=-1).reshape(len(cloud), count, -1).mean(-1)
    is_new = np.diff(means, prepend=-np.inf) > _ROUNDING * abs(means)
    return np.take_along_axis(means, np.maximum.accumulate(is_new * np.arange(count), axis=-1), -1)


def reaches(particles: np.ndarray) -> np.ndarray:
    """Half the width of each cell: as wide as it can be without meeting a neighbour, so atoms and gaps stay."""
    gaps = np.diff(particles)
    return np.minimum(np.c_[gaps[:, :1] / 3, gaps], np.c_[gaps, gaps[:, -1:] / 3]) / 2


def as_laws(particles: np.ndarray) -> QuantileFunction:
    (rows, count), reach = particles.shape, reaches(particles)
    high = particles + reach
    low = np.maximum(particles - reach, np.c_[np.full(rows, -np.inf), high[:, :-1]])
    return QuantileFunction(np.tile(np.linspace(0, 1, count + 1), (rows, 1)), low, np.maximum(low, high))


class Cloud(NamedTuple):
    """The particles at all nodes of a mesh."""

    particles: np.ndarray
    mixes: np.ndarray  # for each node: whether mass moves between fixed places there, rather than sliding

    @classmethod
    def on(cls, mesh: Mesh, particles: np.ndarray) -> "Cloud":
        """A node mixes if mixing the laws of its neighbours predicts its own far better than averaging them."""
        table, misses = particles.reshape(*mesh.shape, -1), np.zeros((2, *mesh.shape))
        for axis, size in enumerate(mesh.shape):
            inner = np.clip(np.arange(size), 1, size - 2)
            before, own, after = (table.take(inner + offset, axis) for offset in (-1, 0, 1))
            mixed = np.sort(np.concatenate([before, after], -1))
            misses += abs(np.array([before + after, mixed[..., ::2] + mixed[..., 1::2]]) / 2 - own).mean(-1)
        return cls(particles, (2 * misses[1] < misses[0]).ravel())


class Lookup:
    """The returns of hops that go on with a particle of the law where they end.

    Cubics through the nodes' quantiles suit a law that slides. They would fill the gap between two
    modes, so where mass moves between those a hop takes one nearby node, by chance.
    """

    def __init__(self, grid: Grid, hops: Transitions):
        mesh, self._gain, self._level, count = grid.mesh, hops.gain, hops.level, len(hops.level)
        is_going = hops.factor > 0
        if grid.problem.is_open_ended:  # as in the chain, a path that passes a cut never ends
            for end, nodes, is_cut in zip(hops.ends, mesh.axes, grid.is_cut.T, strict=True):
                is_going &= ~((end < nodes[0]) & is_cut[0]) & ~((end > nodes[-1]) & is_cut[1])
        self._going, self._factor = np.flatnonzero(is_going), hops.factor[is_going]
        ends, path = hops.ends[:, is_going], self._going % count
        blocks = range(0, len(path) + 1, _BLOCK)
        self._weights = [_spread(grid, ends[:, at : at + _BLOCK], path[at : at + _BLOCK], count) for at in blocks]
        places = np.array(
            [np.interp(end, nodes, range(len(nodes))) for end, nodes in zip(ends, mesh.axes, strict=True)]
        )
        chance = (_PLASTIC ** -np.arange(1, len(ends) + 1))[:, None] * (path + 0.5) % 1
        self._nearest = mesh.number(np.rint(places).astype(int).T)
        self._picked = mesh.number((places + chance).astype(int).T) * count + path

    def __call__(self, cloud: Cloud) -> np.ndarray:
        count = cloud.particles.shape[-1]
        cell, share = np.divmod(self._level * count, 1)
        values, reach = (array.take(cell.astype(int), axis=-1) for array in (cloud.particles, reaches(cloud.particles)))
        values = (values + (2 * share - 1) * reach).ravel()
        later = np.concatenate([weights @ values for weights in self._weights])
        if cloud.mixes.any():
            later = np.where(cloud.mixes[self._nearest], values[self._picked], later)
        returns = self._gain.flatten()
        returns[self._going] += self._factor * later
        return returns.reshape(self._gain.shape)


def _spread(grid: Grid, ends: np.ndarray, path: np.ndarray, count: int) -> sparse.csr_array:
    """The matrix from a value for each node and path, to the value for each of these paths at its end."""
    if not len(path):
        return sparse.csr_array((0, grid.mesh.size * count))
    weights = grid.interpolation(ends.T)
    columns = weights.indices * count + np.repeat(path, np.diff(weights.indptr))
    parts = (weights.data, columns.astype(np.int32), weights.indptr.astype(np.int32))
    return sparse.csr_array(parts, (len(path), grid.mesh.size * count))
