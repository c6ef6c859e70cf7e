"""Sums that stand in for the mean over a random payment, or over a jump's size."""

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, graded, namespace
from sdeprob.problem.parts import Jump
from sdeprob.problem.tracing import Point

_KOLMOGOROV = 2.5  # draws differ from their own law by more than this over √n once in 10⁵ times
_DRAWS = 2**15


def numbered_words(count: int) -> np.ndarray:
    """Keys that depend on the count, so that the error of the draws shows between two counts."""
    return np.stack([np.full(count, count), np.arange(count)], axis=-1).astype(np.uint32)


def weighed_cells(weighed: Array) -> tuple[Array, Array, Array]:
    """The edges, lows and highs of the law behind each row of `weighed_draw`s, to order 1/n rather than 1/√n.

    Draws only place the cells, and the density weighs them. A row whose density does not
    explain its draws, as with a censored law, keeps equal weights.
    """
    xp = namespace(weighed)
    draws = weighed[..., 0]
    log_densities = weighed[..., -1]
    if weighed.shape[-1] == 1:
        quantiles = xp.sort(draws)
        edges = graded(np.linspace(0, 1, draws.shape[-1] + 1))
        steps = xp.diff(quantiles, prepend=quantiles[..., :1], append=quantiles[..., -1:])
        reach = xp.minimum(steps[..., 1:], steps[..., :-1]) / 2
        return xp.broadcast_to(edges, steps.shape), quantiles - reach, quantiles + reach
    order = xp.argsort(draws, axis=-1)
    count = draws.shape[-1]
    draws = xp.take_along_axis(draws, order, -1)
    log_densities = xp.take_along_axis(log_densities, order, -1)
    gaps = xp.diff(draws, append=draws[..., -1:])
    is_discrete = (gaps == 0).mean(-1, keepdims=True) > 0.25
    is_last = (gaps > 0) | (np.arange(count) == count - 1)
    with np.errstate(all="ignore"):
        sparsity = xp.exp(-log_densities)
        # The harmonic mean stays finite where the density does not.
        mass = xp.where(is_discrete, is_last / sparsity, 2 * gaps / (sparsity + xp.roll(sparsity, -1, -1)))
        edges = xp.cumsum(mass, -1) / mass.sum(-1, keepdims=True)
    even = np.arange(1, count + 1) / count
    fits = (is_last * abs(edges - even)).max(-1, keepdims=True) < _KOLMOGOROV / np.sqrt(count)
    inner = xp.minimum(xp.where(fits, edges, even), 1)[..., :-1]
    edges = xp.pad(inner, [(0, 0)] * (inner.ndim - 1) + [(1, 1)], constant_values=(0, 1))
    return edges, draws, draws + gaps * (fits & ~is_discrete)


def jump_sizes(jump: Jump, point: Point) -> tuple[Array, Array]:
    """Sizes of a jump from one point, on a first axis, and the chance of each."""
    size = jump.size
    key_data = numbered_words(_DRAWS if jump.size.is_random else 1)
    if size.weighed is None:
        return jax.vmap(size.draw, (None, 0))(point, key_data), jnp.full(len(key_data), 1 / len(key_data))
    edges, low, high = weighed_cells(jax.vmap(size.weighed, (None, 0))(point, key_data))
    return ((low + high) / 2).reshape(-1, *size.draw.shape), jnp.diff(edges)
