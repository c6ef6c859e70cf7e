"""Solving `(shift - L + transport) F = source` by sweeps along the return's axis.

A sweep up and down solves each cell exactly, and is exact for paths whose return turns round
at most once. GMRES accounts for the others, and for jumps that pay.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag, lapack, lu_factor, lu_solve
from scipy.sparse.linalg import LinearOperator, gmres

from sdeprob._runtime.clock import check_the_clock
from sdeprob.errors import SolverError
from sdeprob.pde.marching import NEVER_FADES, factorised
from sdeprob.solvers.hjb.cells import AT_HIGH, AT_LOW, MODES, Paying, Transport

RESTART = 30
_WIDEST_BAND = 4  # in nodes; beyond it a sparse factorisation is quicker


class Sweeps:
    def __init__(self, generator: sparse.csr_array, shift: float, transport: Transport | None, paying: Paying | None):
        operator = sparse.coo_array(shift * sparse.eye_array(generator.shape[0]) - generator)
        self._factors = None
        self._paying = paying
        if transport is None:
            self._factors = factorised(operator)
            return
        is_narrow = abs(operator.row - operator.col).max(initial=0) <= _WIDEST_BAND
        factored = _banded if is_narrow else _dense if operator.nnz > operator.shape[0] ** 2 / 10 else _sparse
        self._transport = transport
        self._cells = factored(operator, transport.blocks)
        self._rises, self._falls = (np.flatnonzero(flow.any((1, 2))) for flow in transport[1:])

    def solve(self, source: np.ndarray, guess: np.ndarray, accuracy: float) -> np.ndarray:
        """The CDFs, to this root-mean-square accuracy."""
        if self._factors is not None:
            return self._factors.solve(source.reshape(len(source), -1)).reshape(source.shape)
        source = source + self._paying.from_above if self._paying else source
        source = source.swapaxes(0, 1).copy()
        guess = guess.swapaxes(0, 1)
        source[-1] += self._transport.from_above[-1]  # above the last cell the CDF is 1
        swept = self._sweep(source, guess)
        if not (self._paying or np.isin(self._rises, self._falls + 1).any()):
            return swept.swapaxes(0, 1)

        def unexplained(flat: np.ndarray) -> np.ndarray:
            return flat - self._sweep(np.zeros_like(source), flat.reshape(source.shape)).ravel()

        operator = LinearOperator((source.size,) * 2, unexplained, dtype=float)
        tolerance = accuracy * source.size**0.5
        restart = RESTART * (4 if self._paying else 1)  # each turn follows one more jump
        change, failed = gmres(operator, (swept - guess).ravel(), rtol=0, atol=tolerance, restart=restart, maxiter=8)
        if failed:
            raise SolverError("HJB's linear solve did not converge. Give other sizes, or use another solver.")
        return (guess + change.reshape(source.shape) if change.any() else swept).swapaxes(0, 1)

    def _sweep(self, source: np.ndarray, old: np.ndarray) -> np.ndarray:
        check_the_clock()
        _, from_below, from_above = self._transport
        if self._paying:
            source = source + self._paying(old.swapaxes(0, 1)).swapaxes(0, 1)
        new = np.empty_like(source)
        known = source.copy()
        lagged = source.copy()
        lagged[:-1] += from_above[:-1] * (old[1:] @ AT_LOW)[..., None]
        count = len(source)
        last_rising = self._rises.max(initial=0)
        for cell in range(min(last_rising + 1, count)):
            if cell:
                inflow = from_below[cell] * (new[cell - 1] @ AT_HIGH)[:, None]
                known[cell] += inflow
                lagged[cell] += inflow
            new[cell] = self._cells[cell](lagged[cell].ravel()).reshape(-1, MODES)
        first_falling = min(self._falls.min(initial=count), last_rising + 1)
        for cell in range(count - 1, first_falling - 1, -1):
            if cell < count - 1:
                known[cell] += from_above[cell] * (new[cell + 1] @ AT_LOW)[:, None]
            new[cell] = self._cells[cell](known[cell].ravel()).reshape(-1, MODES)
        return new


def _banded(operator: sparse.coo_array, blocks: np.ndarray) -> list[Callable[[np.ndarray], np.ndarray]]:
    cells, nodes = blocks.shape[:2]
    width = MODES * max(abs(operator.row - operator.col).max(initial=0), 1)
    shared = np.zeros((nodes, MODES, 3 * width + 1))
    shared[operator.col, :, 2 * width + MODES * (operator.row - operator.col)] = operator.data[:, None]
    bands = np.tile(shared, (cells, 1, 1, 1))
    for column in range(MODES):
        bands[:, :, column, 2 * width - column :][..., :MODES] += blocks[..., column]
    solvers: list[Callable[[np.ndarray], np.ndarray]] = []
    for band in bands.reshape(cells, nodes * MODES, -1):
        factors, pivots, is_singular = lapack.dgbtrf(band.T, width, width, overwrite_ab=True)
        if is_singular:
            raise SolverError(NEVER_FADES)
        solvers.append(partial(_banded_solve, factors, pivots, width))
    return solvers


def _banded_solve(factors: np.ndarray, pivots: np.ndarray, width: int, values: np.ndarray) -> np.ndarray:
    return lapack.dgbtrs(factors, width, width, values, pivots)[0]


def _dense(operator: sparse.coo_array, blocks: np.ndarray) -> list[Callable[[np.ndarray], np.ndarray]]:
    shared = np.kron(operator.toarray(), np.eye(MODES))
    factors = [lu_factor(shared + block_diag(*block), overwrite_a=True, check_finite=False) for block in blocks]
    return [partial(lu_solve, each, check_finite=False) for each in factors]


def _sparse(operator: sparse.coo_array, blocks: np.ndarray) -> list[Callable[[np.ndarray], np.ndarray]]:
    shared = sparse.kron(operator, sparse.eye_array(MODES), "csc")
    nodes = np.arange(blocks.shape[1] + 1)
    return [factorised(shared + sparse.bsr_array((block, nodes[:-1], nodes)).tocsc()).solve for block in blocks]
