"""Finite sums that stand in for the expectation over a random payment, or over a jump's size.

`finishing.weighed_draw` takes one sample of such a distribution for each of the `numbered_words`. `weighed_cells` turns
the samples into a piecewise uniform law.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from sdeprob._runtime.arrays import Array, graded, namespace
from sdeprob.problem.parts import Jump
from sdeprob.problem.tracing import Point

# These are a law's cells: the cumulative probability at their edges, and each cell's lowest and highest value.
_Cells = tuple[Float[Array, "*batch n+1"], Float[Array, "*batch n"], Float[Array, "*batch n"]]

_KOLMOGOROV = 2.5  # the distribution function of n draws is off by more than this over √n once in 10⁵ times
_DISCRETE_TIES = 0.25  # a law counts as discrete if more than this share of its sorted draws equal the next one
_JUMP_SAMPLES = 2**15  # the terms in the sum over a random jump's size


def numbered_words(count: int) -> UInt32[np.ndarray, "count 2"]:
    """Returns the key data `(count, index)` for each index below `count`.

    The keys depend on the count, so that the sampling error shows in the difference between two counts.
    """
    return np.stack([np.full(count, count), np.arange(count)], axis=-1).astype(np.uint32)


def weighed_cells(weighed: Float[Array, "*batch n entry"]) -> _Cells:
    """Returns the edges, lows and highs of `n` uniform cells that approximate the law behind `n` `weighed_draw`s.

    Each sample is a quantile alone, or a draw and its log density. The error is of order `1/n`, where that of equally
    weighted draws is of order `1/√n`.
    """
    if weighed.shape[-1] == 1:
        return _cells_from_quantiles(weighed[..., 0])
    return _cells_from_draws(weighed[..., 0], weighed[..., -1])


def _cells_from_quantiles(quantiles: Float[Array, "*batch n"]) -> _Cells:
    """Returns a cell around each quantile, which reaches half way to the nearer of its neighbours on both sides.

    The quantiles are those at the `graded` middle levels. Each cell is symmetric, so its mean is its quantile, and no
    two overlap. The first and the last have one neighbour, and are atoms.
    """
    xp = namespace(quantiles)
    quantiles = xp.sort(quantiles)
    edges = graded(np.linspace(0, 1, quantiles.shape[-1] + 1))
    gaps = xp.diff(quantiles, prepend=quantiles[..., :1], append=quantiles[..., -1:])
    half_widths = xp.minimum(gaps[..., 1:], gaps[..., :-1]) / 2
    return xp.broadcast_to(edges, gaps.shape), quantiles - half_widths, quantiles + half_widths


def _cells_from_draws(draws: Float[Array, "*batch n"], log_densities: Float[Array, "*batch n"]) -> _Cells:
    """Returns cells that the draws only place, and that get their probabilities from the density.

    For a continuous law, each cell runs from one draw to the next. For a discrete law, each value is an atom. A row
    whose density does not explain its draws, as with a censored law, keeps them as atoms of equal probability.

    With sorted draws `xᵢ` and the density `p`, cell `i` has a mass in proportion to

        2 (xᵢ₊₁ - xᵢ) / (1 / p(xᵢ) + 1 / p(xᵢ₊₁))    for a continuous law, and 0 for the last cell,
        p(xᵢ)                                        for a discrete law, and 0 if the next draw is the same.

    The masses are scaled to sum to 1, which shares out the probability of all that the draws did not reach.
    """
    xp = namespace(draws, log_densities)
    count = draws.shape[-1]
    order = xp.argsort(draws, axis=-1)
    draws = xp.take_along_axis(draws, order, -1)
    log_densities = xp.take_along_axis(log_densities, order, -1)

    gaps = xp.diff(draws, append=draws[..., -1:])
    is_discrete = (gaps == 0).mean(-1, keepdims=True) > _DISCRETE_TIES
    is_last_of_its_value = (gaps > 0) | (np.arange(count) == count - 1)
    with np.errstate(all="ignore"):
        inverse_densities = xp.exp(-log_densities)
        atom_masses = is_last_of_its_value / inverse_densities  # each value's probability is counted once
        # A gap's mass uses the harmonic mean of the densities at its ends, which stays finite where one does not.
        gap_masses = 2 * gaps / (inverse_densities + xp.roll(inverse_densities, -1, -1))
        masses = xp.where(is_discrete, atom_masses, gap_masses)
        density_cdf = xp.cumsum(masses, -1) / masses.sum(-1, keepdims=True)

    # This is the Kolmogorov-Smirnov test of the density against the draws. An unknown density, NaN, fails it.
    # Among equal draws only the last is compared, since only there have both functions counted the whole atom.
    empirical_cdf = np.arange(1, count + 1) / count
    distance = (is_last_of_its_value * abs(density_cdf - empirical_cdf)).max(-1, keepdims=True)
    density_fits = distance < _KOLMOGOROV / np.sqrt(count)

    inner_edges = xp.minimum(xp.where(density_fits, density_cdf, empirical_cdf), 1)[..., :-1]
    padding = [(0, 0)] * (inner_edges.ndim - 1) + [(1, 1)]
    edges = xp.pad(inner_edges, padding, constant_values=(0, 1))
    fills_gaps = density_fits & ~is_discrete
    return edges, draws, draws + gaps * fills_gaps


def jump_sizes(jump: Jump, point: Point) -> tuple[Float[Array, " n *size"], Float[jax.Array, " n"]]:
    """Returns sizes that a jump from this point may have, and the probability of each.

    They are the nodes and the weights of the sum that stands for the expectation in the generator. A random size with
    several components gets equally weighted draws.
    """
    size = jump.size
    count = _JUMP_SAMPLES if size.is_random else 1
    key_data = numbered_words(count)
    if size.weighed is None:  # the size is certain, or has several components
        draws = jax.vmap(size.draw, in_axes=(None, 0))(point, key_data)
        return draws, jnp.full(count, 1 / count)
    samples = jax.vmap(size.weighed, in_axes=(None, 0))(point, key_data)
    edges, low, high = weighed_cells(samples)
    midpoints = (low + high) / 2
    return midpoints.reshape(-1, *size.draw.shape), jnp.diff(edges)
