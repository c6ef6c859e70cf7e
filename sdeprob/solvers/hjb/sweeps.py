"""Solving `(shift - L + transport) F = source` by sweeps along the return's axis.

A sweep goes up the cells and then down, and solves each cell for all nodes of the state at once: it is a symmetric
block Gauss-Seidel step. It is exact for paths whose return turns round at most once. GMRES accounts for the others,
and for jumps that pay.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.linalg import block_diag, lapack, lu_factor, lu_solve
from scipy.sparse.linalg import LinearOperator, gmres

from sdeprob._runtime.clock import check_the_clock
from sdeprob.errors import SolverError
from sdeprob.pde.marching import NEVER_FADES, factorised
from sdeprob.solvers.hjb.cells import AT_HIGH, AT_LOW, MODES, PayingJumps, Transport

RESTART = 30  # the iterations of GMRES between restarts
_RESTART_WITH_JUMPS = 4 * RESTART  # where jumps pay, each iteration follows only one more of them
_MOST_RESTARTS = 8
_WIDEST_BAND = 4  # in nodes; beyond it a sparse factorisation is quicker than a banded one
_DENSE_ONE_IN = 10  # a matrix is factorised as a dense one if more than one in this many entries is not 0

# It solves one cell's equations. Its argument and its result are flat, with the axes `[node, mode]`.
CellSolver = Callable[[np.ndarray], np.ndarray]


class Sweeps:
    """The factorised equation of the CDFs, for one generator `L` and one shift.

    Args:
        transport: The term `(r - βz) ∂F/∂z`. With `None`, all cells and modes are independent and share one matrix.
        paying: The jumps that pay, whose landings the generator leaves out. They need a `transport`, even if it is 0.
    """

    def __init__(
        self, generator: sparse.csr_array, shift: float, transport: Transport | None, paying: PayingJumps | None
    ):
        operator = sparse.coo_array(shift * sparse.eye_array(generator.shape[0]) - generator)
        self._shared_factors = None
        self._paying = paying
        if transport is None:
            self._shared_factors = factorised(operator)
            return
        self._transport = transport
        self._cell_solvers = _cell_solvers(operator, transport.blocks)
        # These are the cells into which the CDF flows from below, and from above, at any node.
        self._fed_from_below = np.flatnonzero(transport.from_below.any((1, 2)))
        self._fed_from_above = np.flatnonzero(transport.from_above.any((1, 2)))

    def solve(
        self, source: Float[np.ndarray, "node cell mode"], guess: Float[np.ndarray, "node cell mode"], accuracy: float
    ) -> Float[np.ndarray, "node cell mode"]:
        """Returns the CDFs that solve the equation, to this root-mean-square accuracy.

        `guess` is where the iteration starts. The arrays are reordered with the cell first, since a sweep takes one
        cell at a time.
        """
        if self._shared_factors is not None:
            return self._shared_factors.solve(source.reshape(len(source), -1)).reshape(source.shape)
        if self._paying is not None:
            source = source + self._paying.from_above
        source_by_cell = source.swapaxes(0, 1).copy()
        source_by_cell[-1] += self._transport.from_above[-1]  # above the last cell the CDF is 1
        return self._iterate(source_by_cell, guess.swapaxes(0, 1), accuracy).swapaxes(0, 1)

    def _iterate(
        self, source: Float[np.ndarray, "cell node mode"], guess: Float[np.ndarray, "cell node mode"], accuracy: float
    ) -> Float[np.ndarray, "cell node mode"]:
        """Returns the fixed point of the sweep.

        A sweep is an affine map `F -> S F + b`, so the guess must change by the solution of
        `(I - S) change = sweep(guess) - guess`.
        """
        swept = self._sweep(source, guess)
        # An edge is two-way if the CDF flows up through it at some nodes, and down through it at others.
        has_two_way_edge = np.isin(self._fed_from_below, self._fed_from_above + 1).any()
        if self._paying is None and not has_two_way_edge:
            return swept  # no cell depends on a neighbour that depends on it, so one sweep is exact

        def identity_less_sweep(flat: np.ndarray) -> np.ndarray:
            return flat - self._sweep(np.zeros_like(source), flat.reshape(source.shape)).ravel()

        change, has_failed = gmres(
            LinearOperator((source.size, source.size), identity_less_sweep, dtype=float),
            (swept - guess).ravel(),
            rtol=0,
            # GMRES bounds the Euclidean norm, and `accuracy` is a root mean square.
            atol=accuracy * source.size**0.5,
            restart=RESTART if self._paying is None else _RESTART_WITH_JUMPS,
            maxiter=_MOST_RESTARTS,
        )
        if has_failed:
            raise SolverError("HJB's linear solve did not converge. Give other sizes, or use another solver.")
        if not change.any():
            return swept  # the guess was already accurate enough, and the sweep has improved on it
        return guess + change.reshape(source.shape)

    def _sweep(
        self, source: Float[np.ndarray, "cell node mode"], old: Float[np.ndarray, "cell node mode"]
    ) -> Float[np.ndarray, "cell node mode"]:
        """Returns the CDFs after solving each cell on the way up, and again on the way down.

        On the way up, the inflow from above is that of the `old` CDFs. So are the jumps that pay, both ways.

        With `F` for the CDFs, one cell's equation is

            matrix[cell] F[cell] = source[cell] + from_below[cell] F[cell - 1](1) + from_above[cell] F[cell + 1](-1),

        where `(1)` and `(-1)` are the values at a cell's high and low end. The cells above `turning_cell` take nothing
        from below, so the way down alone solves them. Those below `lowest_cell` take nothing from above, so the way up
        alone does.
        """
        check_the_clock()
        _, from_below, from_above = self._transport
        if self._paying is not None:
            source = source + self._paying(old.swapaxes(0, 1)).swapaxes(0, 1)
        cell_count = len(source)
        new = np.empty_like(source)
        # The way down gets its inflow from above from the new CDFs, so it needs a source without that of the old ones.
        downward_source = source.copy()
        upward_source = source.copy()
        upward_source[:-1] += from_above[:-1] * (old[1:] @ AT_LOW)[..., None]

        # The way up ends at the last cell that is fed from below.
        turning_cell = self._fed_from_below.max(initial=0)
        for cell in range(min(turning_cell + 1, cell_count)):
            if cell > 0:
                inflow = from_below[cell] * (new[cell - 1] @ AT_HIGH)[:, None]
                downward_source[cell] += inflow
                upward_source[cell] += inflow
            new[cell] = self._cell_solvers[cell](upward_source[cell].ravel()).reshape(-1, MODES)

        # The way down covers the cells that are still unsolved, and ends at the first that is fed from above.
        lowest_cell = min(self._fed_from_above.min(initial=cell_count), turning_cell + 1)
        for cell in reversed(range(lowest_cell, cell_count)):
            if cell < cell_count - 1:
                downward_source[cell] += from_above[cell] * (new[cell + 1] @ AT_LOW)[:, None]
            new[cell] = self._cell_solvers[cell](downward_source[cell].ravel()).reshape(-1, MODES)
        return new


def _cell_solvers(operator: sparse.coo_array, blocks: Float[np.ndarray, "cell node mode mode"]) -> list[CellSolver]:
    """Returns a solver for each cell's matrix, factorised in the way that suits the operator's pattern.

    That matrix applies the operator to each mode alike, and adds the cell's block of transport at each node.
    """
    if _bandwidth(operator) <= _WIDEST_BAND:
        return _banded_solvers(operator, blocks)
    if operator.nnz > operator.shape[0] ** 2 / _DENSE_ONE_IN:
        return _dense_solvers(operator, blocks)
    return _sparse_solvers(operator, blocks)


def _bandwidth(operator: sparse.coo_array) -> int:
    """Returns the largest distance of an entry from the diagonal."""
    return abs(operator.row - operator.col).max(initial=0)


def _banded_solvers(operator: sparse.coo_array, blocks: Float[np.ndarray, "cell node mode mode"]) -> list[CellSolver]:
    """Returns each cell's solver, by LAPACK's banded LU.

    With `width` diagonals on each side, LAPACK keeps the entry `(i, j)` at place `2 width + i - j` of column `j`. The
    first `width` places are room for pivoting.
    """
    cell_count, node_count = blocks.shape[:2]
    # The unknowns are ordered `[node, mode]`, so neighbouring nodes are `MODES` apart. The blocks of transport need a
    # band even if the operator is diagonal.
    width = MODES * max(_bandwidth(operator), 1)
    diagonal = 2 * width
    shared = np.zeros((node_count, MODES, 3 * width + 1))  # the first two axes number the columns
    shared[operator.col, :, diagonal + MODES * (operator.row - operator.col)] = operator.data[:, None]
    bands = np.tile(shared, (cell_count, 1, 1, 1))
    for column in range(MODES):
        top = diagonal - column  # the place of a block's first row, in this column of the block
        bands[:, :, column, top : top + MODES] += blocks[..., column]

    solvers: list[CellSolver] = []
    for band in bands.reshape(cell_count, node_count * MODES, -1):
        factors, pivots, is_singular = lapack.dgbtrf(band.T, width, width, overwrite_ab=True)
        if is_singular:
            raise SolverError(NEVER_FADES)
        solvers.append(partial(_solve_banded, factors, pivots, width))
    return solvers


def _solve_banded(factors: np.ndarray, pivots: np.ndarray, width: int, right_side: np.ndarray) -> np.ndarray:
    """Returns the solution of a banded system, from the factors and the pivots that LAPACK's `dgbtrf` gave."""
    solution, _ = lapack.dgbtrs(factors, width, width, right_side, pivots)
    return solution


def _dense_solvers(operator: sparse.coo_array, blocks: Float[np.ndarray, "cell node mode mode"]) -> list[CellSolver]:
    """Returns each cell's solver, by dense LU."""
    shared = np.kron(operator.toarray(), np.eye(MODES))
    solvers: list[CellSolver] = []
    for cell_blocks in blocks:
        factors = lu_factor(shared + block_diag(*cell_blocks), overwrite_a=True, check_finite=False)
        solvers.append(partial(lu_solve, factors, check_finite=False))
    return solvers


def _sparse_solvers(operator: sparse.coo_array, blocks: Float[np.ndarray, "cell node mode mode"]) -> list[CellSolver]:
    """Returns each cell's solver, by sparse LU."""
    shared = sparse.kron(operator, sparse.eye_array(MODES), "csc")
    node_count = blocks.shape[1]
    solvers: list[CellSolver] = []
    for cell_blocks in blocks:
        block_diagonal = sparse.bsr_array((cell_blocks, np.arange(node_count), np.arange(node_count + 1)))
        solvers.append(factorised(shared + block_diagonal.tocsc()).solve)
    return solvers
