"""Bases over the state. They take a row of sorted particles at each of their points, and give quantiles anywhere."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from sdeprob.arrays import Array
from sdeprob.grid.marching import Grid

_BLOCK = 2**15
_PLASTIC = 1.324717957244746  # its inverse powers spread points evenly over a square (Roberts, 2018)

Interpolator = Callable[[Float[Array, "point level"]], Float[Array, " n"]]


class Basis(Protocol):
    points: Float[Array, "point d"]

    def adapt(self, particles: Float[Array, "point particle"]) -> None:
        """Choose how to interpolate laws like these."""

    def has_left(self, states: Float[Array, "d ..."]) -> Bool[Array, "..."]:
        """Where a path counts as having left for good, so that it earns no more."""

    def interpolator(self, states: Float[Array, "d n"], columns: Int[Array, " n"], count: int) -> Interpolator:
        """From `count` quantiles at each point, to the one in `columns` at each of the states."""


class MeshBasis:
    """Cubics through the quantiles at the nodes suit a law that slides with the state.

    They would fill the gap between two modes, so where mass moves between those, one nearby node is picked at random.
    """

    def __init__(self, grid: Grid):
        self._grid, self.points = grid, grid.mesh.points
        self._uses_mixture = np.zeros(grid.mesh.size, bool)

    def adapt(self, particles: np.ndarray) -> None:
        """A node mixes if mixing the laws of its neighbours predicts its own far better than averaging them."""
        shape = self._grid.mesh.shape
        table, misses = particles.reshape(*shape, -1), np.zeros((2, *shape))
        for axis, size in enumerate(shape):
            inner = np.clip(np.arange(size), 1, size - 2)
            before, own, after = (table.take(inner + offset, axis) for offset in (-1, 0, 1))
            mixed = np.sort(np.concatenate([before, after], -1))
            misses += abs(np.array([before + after, mixed[..., ::2] + mixed[..., 1::2]]) / 2 - own).mean(-1)
        self._uses_mixture = (2 * misses[1] < misses[0]).ravel()

    def has_left(self, states: np.ndarray) -> np.ndarray:
        """As in the grid's chain: with no discount or horizon, a path that passes a cut never ends."""
        grid, has_left = self._grid, np.zeros(states.shape[1:], bool)
        for places, nodes, is_cut in zip(
            states, grid.mesh.axes, grid.is_cut.T & grid.problem.is_open_ended, strict=True
        ):
            has_left |= ((places < nodes[0]) & is_cut[0]) | ((places > nodes[-1]) & is_cut[1])
        return has_left

    def interpolator(self, states: np.ndarray, columns: np.ndarray, count: int) -> Interpolator:
        mesh, blocks = self._grid.mesh, range(0, len(columns), _BLOCK)
        matrices = [self._matrix(states[:, at : at + _BLOCK], columns[at : at + _BLOCK], count) for at in blocks]
        places = np.array([np.interp(x, nodes, range(len(nodes))) for x, nodes in zip(states, mesh.axes, strict=True)])
        uniforms = (_PLASTIC ** -np.arange(1, len(states) + 1))[:, None] * (columns + 0.5) % 1
        nearest = mesh.number(np.rint(places).astype(int).T)
        picked = mesh.number((places + uniforms).astype(int).T) * count + columns

        def read(quantiles: np.ndarray) -> np.ndarray:
            values = quantiles.ravel()
            smooth = np.concatenate([np.zeros(0), *(matrix @ values for matrix in matrices)])
            return np.where(self._uses_mixture[nearest], values[picked], smooth) if self._uses_mixture.any() else smooth

        return read

    def _matrix(self, states: np.ndarray, columns: np.ndarray, count: int) -> sparse.csr_array:
        weights = self._grid.interpolation(states.T)
        indices = weights.indices * count + np.repeat(columns, np.diff(weights.indptr))
        parts = (weights.data, indices.astype(np.int32), weights.indptr.astype(np.int32))
        return sparse.csr_array(parts, (len(columns), len(self.points) * count))
