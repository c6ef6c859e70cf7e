"""The law of what an ending pays, at many points."""

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.grid.coefficients import in_chunks
from sdeprob.laws.quantiles import QuantileFunction, point_masses
from sdeprob.problem.problem import Payment, Problem
from sdeprob.problem.tracing import Point, Traced

_MOST_NUMBERS = 2**20
_KOLMOGOROV = 2.5  # draws differ from their own law by more than this over √n once in 10⁵ times


def payout(problem: Problem, payment: Payment | None, t: float, points: np.ndarray, draws: int) -> QuantileFunction:
    """A law for each point, or a batch of one if the state does not matter. No payment pays 0."""
    if payment is None:
        return point_masses(np.zeros(1))
    points = points if payment.draw.reads("x") else points[:1]
    if problem.nonnegative:
        points = np.where(np.isin(np.arange(problem.dimension), problem.nonnegative), np.maximum(points, 0), points)
    count = 1 if payment.weighed is None else min(draws, max(_MOST_NUMBERS // len(points), draws // 128, 16))
    # The key depends on the count, so that the error of the draws shows between two meshes.
    words = np.stack([np.full(count, count), np.arange(count)], axis=-1).astype(np.uint32)
    rows = (np.full(len(points) * count, t, float), np.repeat(points, count, 0), np.tile(words, (len(points), 1)))
    (drawn,) = in_chunks(_drawn, payment.weighed or payment.draw, *rows)
    if payment.weighed is None:
        return point_masses(drawn)
    return weighed_law(*np.moveaxis(drawn.reshape(len(points), count, 2), -1, 0))


def weighed_law(draws: np.ndarray, log_densities: np.ndarray) -> QuantileFunction:
    """The law behind each row of draws, with an error of order 1/n rather than 1/√n.

    The draws only place the cells, and the density weighs them. A row whose density does not
    explain its draws, as with a censored law, keeps equal weights.
    """
    order, count = np.argsort(draws, axis=-1), draws.shape[-1]
    draws, log_densities = np.take_along_axis(draws, order, -1), np.take_along_axis(log_densities, order, -1)
    gaps = np.diff(draws, append=draws[:, -1:])
    is_discrete = (gaps == 0).mean(-1, keepdims=True) > 0.25
    is_last = np.diff(draws, append=np.inf) > 0
    with np.errstate(all="ignore"):
        sparsity = np.exp(-log_densities)
        # The harmonic mean stays finite where the density does not.
        mass = np.where(is_discrete, is_last / sparsity, 2 * gaps / (sparsity + np.roll(sparsity, -1, -1)))
        edges = np.cumsum(mass, -1) / mass.sum(-1, keepdims=True)
    even = np.arange(1, count + 1) / count
    fits = (is_last * abs(edges - even)).max(-1, keepdims=True) < _KOLMOGOROV / np.sqrt(count)
    edges = np.minimum(np.where(fits, edges, even), 1)
    edges[:, -1] = 1
    return QuantileFunction(np.pad(edges, ((0, 0), (1, 0))), draws, draws + gaps * (fits & ~is_discrete))


@jax.jit
def _drawn(draw: Traced, times: Array, points: Array, words: Array) -> tuple[Array]:
    return (jax.vmap(lambda t, x, words: jnp.asarray(draw(Point(t, x), words)))(times, points, words),)
