"""Two ways to read a law at any state, from the laws at some points: on a mesh, and by regression on scattered states.

A basis is told once at which states and levels it will be read. It prepares an `Interpolator` for those, which each
sweep then applies to new quantiles.
"""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from sdeprob._runtime.host_or_compiled import in_batches
from sdeprob.pde.marching import Grid
from sdeprob.problem.state import Period
from sdeprob.solvers.bellman.basis import Coordinates, ScatteredBasis, polynomial_count, polynomials

_ROWS_PER_MATRIX = 2**15  # of a mesh's sparse interpolation matrices, which are built one at a time
_MIXTURE_ADVANTAGE = 2  # a node uses the mixture if that predicts its law this many times as well as the average does
_PLASTIC_NUMBER = 1.324717957244746  # its inverse powers spread points evenly over a square (Roberts, 2018)

_PILOT_PENALTY = 1e-3  # on the squared weights of the polynomial that is fitted to a first guess
_RIDGE_PENALTY = 3e-4  # on the ridges' weights; transitions end beyond the nodes too, where large ones would show
_POLYNOMIAL_PENALTY = _RIDGE_PENALTY**2
_MOST_EXTRAPOLATION = 1.5  # a fitted quantile stays within this many times its range at the nodes, of its mean there
_STATES_AT_ONCE = 2**10  # so that their tables stay in a processor's cache

# It takes a row of quantiles for each point of a basis, and returns one quantile at each of some fixed states.
Interpolator: TypeAlias = Callable[[Float[np.ndarray, "point level"]], Float[np.ndarray, " state"]]


class TransitionBasis(Protocol):
    """Interpolates laws to the states where transitions end, from the `points` at which a solver holds them."""

    points: Float[np.ndarray, "point d"]

    def adapt(self, particles: Float[np.ndarray, "point particle"]) -> None:
        """Chooses how to interpolate laws like these, each of which is a row of sorted particles."""

    def has_left(self, states: Float[np.ndarray, " d *batch"]) -> Bool[np.ndarray, " *batch"]:
        """Returns whether a path at each state counts as having left for good, so that it earns no more."""

    def interpolator(
        self, states: Float[np.ndarray, "d state"], columns: Int[np.ndarray, " state"], count: int
    ) -> Interpolator:
        """Returns the map from `count` quantiles at each point to one at each state: the one that `columns` names."""


class MeshBasis:
    """The `TransitionBasis` of a mesh. It interpolates either the quantiles of nearby nodes, or their probabilities.

    Cubics through the quantiles suit a law that slides with the state. They would fill the gap between two modes. So
    where mass moves between modes it takes a mixture of the nearby nodes' laws, by picking one node at random.
    """

    def __init__(self, grid: Grid):
        self.points = grid.mesh.points
        self._grid = grid
        self._uses_mixture = np.zeros(grid.mesh.size, bool)

    def adapt(self, particles: Float[np.ndarray, "point particle"]) -> None:
        """Marks the nodes whose law is far nearer to the mixture of their neighbours' than to the average quantiles."""
        shape = self._grid.mesh.shape
        table = particles.reshape(*shape, -1)
        miss_of_average = np.zeros(shape)
        miss_of_mixture = np.zeros(shape)
        for axis, size in enumerate(shape):
            inner = np.clip(np.arange(size), 1, size - 2)  # a node on an edge follows the one beside it
            before, own, after = (table.take(inner + offset, axis) for offset in (-1, 0, 1))
            # The equal mixture of two laws has the particles of both. Averaging them in pairs restores their number.
            pooled = np.sort(np.concatenate([before, after], -1))
            mixture = (pooled[..., ::2] + pooled[..., 1::2]) / 2
            miss_of_mixture += np.abs(mixture - own).mean(-1)
            miss_of_average += np.abs((before + after) / 2 - own).mean(-1)
        self._uses_mixture = (_MIXTURE_ADVANTAGE * miss_of_mixture < miss_of_average).ravel()

    def has_left(self, states: Float[np.ndarray, " d *batch"]) -> Bool[np.ndarray, " *batch"]:
        """Returns whether each state is beyond an edge where the mesh is cut, if there is no discount and no horizon.

        Such a path counts as one that never ends, as it does in the grid's own chain.
        """
        grid = self._grid
        has_left = np.zeros(states.shape[1:], bool)
        if not grid.problem.is_open_ended:
            return has_left
        for places, nodes, (is_cut_below, is_cut_above) in zip(states, grid.mesh.axes, grid.is_cut.T, strict=True):
            has_left |= (places < nodes[0]) & is_cut_below
            has_left |= (places > nodes[-1]) & is_cut_above
        return has_left

    def interpolator(
        self, states: Float[np.ndarray, "d state"], columns: Int[np.ndarray, " state"], count: int
    ) -> Interpolator:
        """Prepares both kinds of interpolation. At each reading, a state takes the kind that its nearest node uses.

        The states are the ends of transitions, and a state's column is the number of its path, which has one level. The
        quantile at that level is then a draw from the law at the state. It is read either by cubics through the nearby
        nodes' quantiles, or at one nearby node alone, which makes it a draw from the mixture of their laws. The choice
        is left until the reading, since `adapt` changes it between sweeps.
        """
        mesh = self._grid.mesh
        blocks = [slice(first, first + _ROWS_PER_MATRIX) for first in range(0, len(columns), _ROWS_PER_MATRIX)]
        matrices = [self._cubic_matrix(states[:, block], columns[block], count) for block in blocks]

        # A place is a fractional index along an axis. Adding a uniform number and rounding down picks either neighbour
        # with the weight that linear interpolation gives it.
        places = np.array([np.interp(x, nodes, range(len(nodes))) for x, nodes in zip(states, mesh.axes, strict=True)])
        increments = _PLASTIC_NUMBER ** -np.arange(1, len(states) + 1)
        # The numbers follow from the column and are not drawn, so each sweep applies the same map, and can settle.
        uniforms = (increments[:, None] * (columns + 0.5)) % 1
        picked_nodes = mesh.number((places + uniforms).astype(int).T)
        # The flattened table of quantiles has the axes `[point, column]`.
        picked_entries = picked_nodes * count + columns
        nearest_nodes = mesh.number(np.rint(places).astype(int).T)

        def interpolate(quantiles: np.ndarray) -> np.ndarray:
            entries = quantiles.ravel()
            by_cubics = np.concatenate([matrix @ entries for matrix in matrices]) if matrices else np.zeros(0)
            if not self._uses_mixture.any():
                return by_cubics
            return np.where(self._uses_mixture[nearest_nodes], entries[picked_entries], by_cubics)

        return interpolate

    def _cubic_matrix(
        self, states: Float[np.ndarray, "d state"], columns: Int[np.ndarray, " state"], count: int
    ) -> sparse.csr_array:
        """Returns the matrix that takes the flattened table of quantiles to each state's own quantile, by cubics."""
        weights = self._grid.interpolation(states.T)
        column_of_weight = np.repeat(columns, np.diff(weights.indptr))
        # The table is `[point, column]`, so each weight on a point moves to that point's entry in the state's column.
        entries = weights.indices * count + column_of_weight
        shape = (len(columns), len(self.points) * count)
        return sparse.csr_array((weights.data, entries.astype(np.int32), weights.indptr.astype(np.int32)), shape)


def fitted_basis(
    states: Float[np.ndarray, "node d"], pilot: Float[np.ndarray, " node"], count: int, periods: tuple[Period, ...]
) -> ScatteredBasis:
    """Returns `count` functions that suit these states, and `pilot`, a first guess at the mean return from each."""
    coordinates = Coordinates.of(states, periods)
    size = polynomial_count(len(coordinates.centre), count)
    values = polynomials(coordinates.plain(states), size)
    weights = np.linalg.solve(values.T @ values + _PILOT_PENALTY * np.eye(size), values.T @ pilot)
    return ScatteredBasis.around(coordinates, weights, states, count)


def penalties_of(functions: ScatteredBasis) -> Float[np.ndarray, " function"]:
    """Returns the penalty on each squared weight in a regression, beside a mean square error."""
    return np.where(np.arange(functions.count) < len(functions.pilot), _POLYNOMIAL_PENALTY, _RIDGE_PENALTY)


def values_in_float32(
    functions: ScatteredBasis, states: Float[np.ndarray, "state d"]
) -> Float[np.ndarray, "state function"]:
    """Returns the functions at these states. They are in float32, since there may be a row for each transition."""
    ridges = jax.tree.map(lambda array: array.astype(np.float32), functions.ridges)
    in_float32 = ScatteredBasis(functions.coordinates, functions.pilot, ridges)
    return in_batches(in_float32, states, _STATES_AT_ONCE)


class RegressionBasis:
    """The `TransitionBasis` of scattered states. It fits each quantile by penalised least squares.

    Attributes:
        fit: The matrix that takes values at the points to the weights of the functions.
    """

    def __init__(self, functions: ScatteredBasis, points: Float[np.ndarray, "point d"]):
        self.points = points
        self.functions = functions
        values = functions(points)
        self.fit = np.linalg.solve(values.T @ values + len(values) * np.diag(penalties_of(functions)), values.T)

    def values(self, states: Float[np.ndarray, "state d"]) -> Float[np.ndarray, "state function"]:
        return values_in_float32(self.functions, states)

    def adapt(self, particles: Float[np.ndarray, "point particle"]) -> None:
        """Does nothing, since it treats all laws alike."""

    def has_left(self, states: Float[np.ndarray, " d *batch"]) -> Bool[np.ndarray, " *batch"]:
        """Returns false for each state, since the functions are defined everywhere."""
        return np.zeros(states.shape[1:], bool)

    def interpolator(
        self, states: Float[np.ndarray, "d state"], columns: Int[np.ndarray, " state"], count: int
    ) -> Interpolator:
        """Tabulates the functions at the states, grouped by column, so that a reading is one batched product."""
        group_sizes = np.bincount(columns, minlength=count)
        group_starts = np.cumsum(group_sizes) - group_sizes
        by_column = np.argsort(columns, kind="stable")
        rank_in_group = np.empty_like(by_column)
        rank_in_group[by_column] = np.arange(len(columns)) - np.repeat(group_starts, group_sizes)
        # The axes are `[column, rank in group, function]`. Smaller groups are padded with zeros, which are never read.
        table = np.zeros((count, group_sizes.max(), self.functions.count), np.float32)
        table[columns, rank_in_group] = self.values(states.T)

        def interpolate(quantiles: np.ndarray) -> np.ndarray:
            # Only the offsets from the mean are fitted, so that float32 and the penalty do not touch a large common
            # part.
            centre = quantiles.mean(0)
            weights = (self.fit @ (quantiles - centre)).T  # `[column, function]`
            fitted = (table @ weights[..., None].astype(np.float32))[..., 0]  # `[column, rank in group]`
            limit = _MOST_EXTRAPOLATION * np.ptp(quantiles, axis=0)[:, None]
            bounded = centre[:, None] + fitted.clip(-limit, limit)
            return bounded[columns, rank_in_group]

        return interpolate
