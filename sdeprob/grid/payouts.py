"""The law of what an ending pays, at many points."""

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.grid.coefficients import in_chunks
from sdeprob.laws.quantiles import QuantileFunction, point_masses
from sdeprob.problem.problem import Payment, Problem
from sdeprob.problem.sizes import numbered_words, weighed_cells
from sdeprob.problem.tracing import Point, Traced

_MOST_NUMBERS = 2**20


def payout(problem: Problem, payment: Payment | None, t: float, points: np.ndarray, draws: int) -> QuantileFunction:
    """A law for each point, or a batch of one if the state does not matter. No payment pays 0."""
    if payment is None:
        return point_masses(np.zeros(1))
    points = points if payment.draw.reads("x") else points[:1]
    if problem.nonnegative:
        points = np.where(np.isin(np.arange(problem.dimension), problem.nonnegative), np.maximum(points, 0), points)
    count = 1 if payment.weighed is None else min(draws, max(_MOST_NUMBERS // len(points), draws // 128, 16))
    words = numbered_words(count)
    rows = (np.full(len(points) * count, t, float), np.repeat(points, count, 0), np.tile(words, (len(points), 1)))
    (drawn,) = in_chunks(_drawn, payment.weighed or payment.draw, *rows)
    if payment.weighed is None:
        return point_masses(drawn)
    return QuantileFunction(*weighed_cells(*np.moveaxis(drawn.reshape(len(points), count, 2), -1, 0)))


@jax.jit
def _drawn(draw: Traced, times: Array, points: Array, words: Array) -> tuple[Array]:
    return (jax.vmap(lambda t, x, words: jnp.asarray(draw(Point(t, x), words)))(times, points, words),)
