"""The law of what an ending or a jump pays, at many points."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from sdeprob._runtime.arrays import Array, divide
from sdeprob._runtime.compiling import jit
from sdeprob.laws.empirical import graded_levels
from sdeprob.laws.quantiles import QuantileFunction, point_masses
from sdeprob.pde.coefficients import evaluated_in_chunks, tabulate
from sdeprob.problem.expectations import numbered_words, weighed_cells
from sdeprob.problem.parts import Payment
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point, Traced

SAMPLES = {1: 16, 2: 4}  # along each axis of a cell, by dimension
_MOST_NUMBERS = 2**20
_FEWER = 32  # a quantile function serves with this many times fewer values than draws do


class Ending(NamedTuple):
    """One way to end: from each node, the rate or chance of each payment law."""

    weights: sparse.csr_array
    laws: QuantileFunction

    @classmethod
    def unpaid(cls, weights: np.ndarray) -> "Ending":
        return cls(sparse.csr_array(weights[:, None]), point_masses(np.zeros(1)))

    def mean(self) -> np.ndarray:
        return self.weights @ self.laws.mean()

    def mean_square_from(self, values: np.ndarray) -> np.ndarray:
        """The weighted mean of `(payment - values[node])²`."""
        links = self.weights.tocoo()
        squares = (self.laws.mean()[links.col] - values[links.row]) ** 2 + self.laws.central_moment(2)[links.col]
        return np.bincount(links.row, links.data * squares, len(values))


def payout(
    problem: FullProblem,
    payment: Payment | None,
    t: float,
    points: np.ndarray,
    draws: int,
    marks: np.ndarray | None = None,
) -> QuantileFunction:
    """A law for each point, or a batch of one if the state does not matter. No payment pays 0.

    That of a jump or a date also takes its `marks`, one for each point.
    """
    if payment is None:
        return point_masses(np.zeros(1))
    points = points if payment.draw.reads("x") or marks is not None else points[:1]
    if payment.draw.reads("tracked"):
        # An extreme that is short of its state is mirrored, as the solution is. Clipping it would make an atom.
        flat = tabulate(problem, t, points).flat
        points = 2 * flat - points if points.shape == flat.shape else flat
    if problem.nonnegative:
        points = np.where(np.isin(np.arange(points.shape[1]), problem.nonnegative), np.maximum(points, 0), points)
    count = 1 if payment.weighed is None else min(draws, max(_MOST_NUMBERS // len(points), draws // 128, 16))
    if payment.has_quantiles and len(points) > 1:
        count = min(count, max(draws // _FEWER, 64))
    rows = [np.full(len(points) * count, t, float), np.repeat(points, count, 0)]
    rows.append(np.tile(numbered_words(count), (len(points), 1)))
    if marks is not None:
        rows.append(np.repeat(marks, count).reshape(-1, *payment.draw.program.jaxpr.invars[-1].aval.shape))
    (drawn,) = evaluated_in_chunks(_drawn, payment.weighed or payment.draw, *rows)
    if payment.weighed is None:
        return point_masses(drawn.ravel())
    return QuantileFunction(*weighed_cells(drawn.reshape(len(points), count, -1)))


def drawn_states(problem: FullProblem, update: Payment, t: float, points: np.ndarray, index: int) -> np.ndarray:
    """What an update that is not random makes of each point."""
    rows = np.full(len(points), t), tabulate(problem, t, points).flat if problem.tracks else points
    return evaluated_in_chunks(
        _drawn, update.draw, *rows, np.zeros((len(points), 2), np.uint32), np.full(len(points), index)
    )[0]


def jump_outcomes(laws: QuantileFunction, count: int, cuts: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Each law as the means and chances of about so many cells, which also end at its row of `cuts`."""
    rows = len(laws.low) if cuts is None else len(cuts)
    is_atom = (laws.low == laws.high) & (laws.mass > 0)
    if laws.low.shape[-1] == 1 or (
        is_atom.any() and (is_atom | (laws.mass == 0)).all() and is_atom.sum(-1).max() <= count
    ):
        kept = np.argsort(~is_atom, kind="stable")[:, : max(is_atom.sum(-1).max(), 1)]
        values, chances = (np.take_along_axis(array, kept, -1) for array in (laws.low, laws.mass))
        return np.broadcast_to(values, (rows, kept.shape[1])), np.broadcast_to(chances, (rows, kept.shape[1]))
    shape = (len(laws.low), -1)
    edges = np.tile(graded_levels(count), (rows, 1))
    if cuts is not None:
        edges = np.sort(np.c_[edges, laws.cdf(cuts.reshape(shape)).reshape(cuts.shape)])
    centre = laws.median()
    chances = np.diff(edges)
    sums = np.diff(laws.integral(edges.reshape(shape), centre).reshape(edges.shape))
    return centre[:, None] + divide(sums, chances * (chances > 1e-13)), chances


@jit
def _drawn(draw: Traced, times: Array, points: Array, *extra: Array) -> tuple[Array]:
    return (jax.vmap(lambda t, x, *extra: jnp.asarray(draw(Point(t, x), *extra)))(times, points, *extra),)
