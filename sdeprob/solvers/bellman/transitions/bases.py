"""Bases over the state. They take a row of sorted particles at each of their points, and give quantiles anywhere."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from sdeprob._runtime.arrays import Array, in_chunks
from sdeprob._runtime.compiling import jit_linear_algebra
from sdeprob.pde.marching import Grid
from sdeprob.problem.state import Period
from sdeprob.solvers.bellman.basis import Coordinates, ScatteredBasis, polynomial_count, polynomials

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
        self._grid = grid
        self.points = grid.mesh.points
        self._uses_mixture = np.zeros(grid.mesh.size, bool)

    def adapt(self, particles: np.ndarray) -> None:
        """A node mixes if mixing the laws of its neighbours predicts its own far better than averaging them."""
        shape = self._grid.mesh.shape
        table = particles.reshape(*shape, -1)
        misses = np.zeros((2, *shape))
        for axis, size in enumerate(shape):
            inner = np.clip(np.arange(size), 1, size - 2)
            before, own, after = (table.take(inner + offset, axis) for offset in (-1, 0, 1))
            mixed = np.sort(np.concatenate([before, after], -1))
            misses += abs(np.array([before + after, mixed[..., ::2] + mixed[..., 1::2]]) / 2 - own).mean(-1)
        self._uses_mixture = (2 * misses[1] < misses[0]).ravel()

    def has_left(self, states: np.ndarray) -> np.ndarray:
        """As in the grid's chain: with no discount or horizon, a path that passes a cut never ends."""
        grid = self._grid
        has_left = np.zeros(states.shape[1:], bool)
        for places, nodes, is_cut in zip(
            states, grid.mesh.axes, grid.is_cut.T & grid.problem.is_open_ended, strict=True
        ):
            has_left |= ((places < nodes[0]) & is_cut[0]) | ((places > nodes[-1]) & is_cut[1])
        return has_left

    def interpolator(self, states: np.ndarray, columns: np.ndarray, count: int) -> Interpolator:
        mesh = self._grid.mesh
        blocks = range(0, len(columns), _BLOCK)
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


# MERGED:
# The scattered basis as a `Basis` for transitions: laws at the nodes are regressed on it.


_PENALTY = 3e-4  # on the ridges' weights; transitions end beyond the nodes too, where large ones would show
_STATES_AT_ONCE = 2**13


@partial(jit_linear_algebra, static_argnames=("count", "periods"), is_small=True)
def fitted_basis(states: Array, pilot: Array, count: int, periods: tuple[Period, ...]) -> ScatteredBasis:
    """Whose summary is a polynomial fitted to `pilot`, a first guess at the mean return from each state."""
    coordinates = Coordinates.of(states, periods)
    size = polynomial_count(len(coordinates.centre), count)
    values = jax.vmap(partial(polynomials, coordinates, size))(states)
    weights = jnp.linalg.solve(values.T @ values + 1e-3 * np.eye(size), values.T @ pilot)
    return ScatteredBasis.around(coordinates, weights, states, count)


class RegressionBasis:
    def __init__(self, functions: ScatteredBasis, points: np.ndarray, is_coarse: bool):
        self._functions = functions
        self._kept = int(np.asarray(functions.kept(is_coarse)).sum())
        self.points = points[:: 1 + is_coarse]
        values = self.values(self.points).astype(float)
        penalties = np.where(np.arange(self._kept) < len(functions.pilot), _PENALTY**2, _PENALTY)
        self.fit = np.linalg.solve(values.T @ values + len(values) * np.diag(penalties), values.T)

    def values(self, states: np.ndarray) -> np.ndarray:
        """In float32, since there is a row for each transition."""
        if not len(states):
            return np.zeros((0, self._kept), np.float32)
        with jax.enable_x64(True):
            return in_chunks(partial(_values, self._functions), states, size=_STATES_AT_ONCE)[:, : self._kept]

    def adapt(self, particles: np.ndarray) -> None:
        pass

    def has_left(self, states: np.ndarray) -> np.ndarray:
        return np.zeros(states.shape[1:], bool)

    def interpolator(self, states: np.ndarray, columns: np.ndarray, count: int) -> Interpolator:
        """The states are laid out by column, which makes a reading one batched product."""
        order = np.argsort(columns, kind="stable")
        totals = np.bincount(columns, minlength=count)
        rows = np.empty_like(order)
        rows[order] = np.arange(len(order)) - np.repeat(np.cumsum(totals) - totals, totals)
        table = np.zeros((count, totals.max(), self._kept), np.float32)
        table[columns, rows] = self.values(states.T)

        def read(quantiles: np.ndarray) -> np.ndarray:
            centre = quantiles.mean(0)
            reach = np.ptp(quantiles, axis=0)
            fitted = (table @ (self.fit @ (quantiles - centre)).T[..., None].astype(np.float32))[..., 0]
            return (centre[:, None] + fitted.clip(-1.5 * reach[:, None], 1.5 * reach[:, None]))[columns, rows]

        return read


@jit_linear_algebra
def _values(functions: ScatteredBasis, states: Array) -> Array:
    return jax.vmap(functions)(states).astype(np.float32)
