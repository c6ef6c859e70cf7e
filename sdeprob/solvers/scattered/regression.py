"""The scattered basis as a `Basis` for transitions: laws at the nodes are regressed on it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.problem.state import Period
from sdeprob.solvers.bellman.basis import Interpolator
from sdeprob.solvers.scattered.basis import Coordinates, ScatteredBasis, polynomial_count, polynomials
from sdeprob.solvers.scattered.compiling import compiled
from sdeprob.solvers.scattered.solution import in_blocks

_PENALTY = 3e-4  # on the ridges' weights; transitions end beyond the nodes too, where large ones would show
_BLOCK = 2**13


@partial(compiled, static_argnames=("count", "periods"), is_small=True)
def fitted_basis(states: Array, pilot: Array, count: int, periods: tuple[Period, ...]) -> ScatteredBasis:
    """Whose summary is a polynomial fitted to `pilot`, a first guess at the mean return from each state."""
    coordinates = Coordinates.of(states, periods)
    size = polynomial_count(len(coordinates.centre), count)
    values = jax.vmap(partial(polynomials, coordinates, size))(states)
    weights = jnp.linalg.solve(values.T @ values + 1e-3 * np.eye(size), values.T @ pilot)
    return ScatteredBasis.around(coordinates, weights, states, count)


class RegressionBasis:
    def __init__(self, functions: ScatteredBasis, points: np.ndarray, is_coarse: bool):
        self._functions, self._kept = functions, int(np.asarray(functions.kept(is_coarse)).sum())
        self.points = points[:: 1 + is_coarse]
        values = self.values(self.points).astype(float)
        penalties = np.where(np.arange(self._kept) < len(functions.pilot), _PENALTY**2, _PENALTY)
        self.fit = np.linalg.solve(values.T @ values + len(values) * np.diag(penalties), values.T)

    def values(self, states: np.ndarray) -> np.ndarray:
        """In float32, since there is a row for each transition."""
        if not len(states):
            return np.zeros((0, self._kept), np.float32)
        return in_blocks(lambda block: _values(self._functions, block), states, _BLOCK)[:, : self._kept]

    def adapt(self, particles: np.ndarray) -> None:
        pass

    def has_left(self, states: np.ndarray) -> np.ndarray:
        return np.zeros(states.shape[1:], bool)

    def interpolator(self, states: np.ndarray, columns: np.ndarray, count: int) -> Interpolator:
        """The states are laid out by column, which makes a reading one batched product."""
        order, totals = np.argsort(columns, kind="stable"), np.bincount(columns, minlength=count)
        rows = np.empty_like(order)
        rows[order] = np.arange(len(order)) - np.repeat(np.cumsum(totals) - totals, totals)
        table = np.zeros((count, totals.max(), self._kept), np.float32)
        table[columns, rows] = self.values(states.T)

        def read(quantiles: np.ndarray) -> np.ndarray:
            centre, reach = quantiles.mean(0), np.ptp(quantiles, axis=0)
            fitted = (table @ (self.fit @ (quantiles - centre)).T[..., None].astype(np.float32))[..., 0]
            return (centre[:, None] + fitted.clip(-1.5 * reach[:, None], 1.5 * reach[:, None]))[columns, rows]

        return read


@compiled
def _values(functions: ScatteredBasis, states: Array) -> Array:
    return jax.vmap(functions)(states).astype(np.float32)
