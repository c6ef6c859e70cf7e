"""The check of `inference/shapes.py` for an observed site, whose parameters are traced.

It runs for every draw of the posterior, so it takes fewer paths and steps than a fit's check does. It leaves out jumps.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, middle_levels
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.devices import full_precision
from sdeprob.inference.families import NORMAL, residuals
from sdeprob.inference.moments import moments_after
from sdeprob.inference.shapes import LEAST_POSITIVE, WORST_SHAPE_ERROR, distance_from_normal
from sdeprob.inference.sites import latent
from sdeprob.inference.sites.observed import Plan, squarings_in, states_before
from sdeprob.problem.problem import FullProblem

_CHECKED_GAPS = 6
_PATHS = 512  # over each gap; chance alone then gives at most half of `WORST_SHAPE_ERROR`
_STEPS = 16  # over each gap
_FEWEST_STEPS = 4  # in each piece of a gap that has switches


@partial(jit, static_argnames="plan")
def shape_error(
    problem: FullProblem,
    unit_params: dict[str, Array],
    starts: Float[Array, "unit d"],
    states: Float[Array, "unit time d"],
    edges: Float[Array, "unit time edge"],
    side_offset: Array | None,
    plan: Plan,
) -> Float[jax.Array, ""]:
    """Returns how far a few transitions of the likelihood are from simulated ones, as a share of what is tolerable."""
    before = jax.vmap(states_before)(starts, states)
    is_counted = ~jnp.isnan(states).any(-1) & (edges[..., -1] > edges[..., 0])
    units, rows = jnp.unravel_index(_spread_over(is_counted.ravel()), is_counted.shape)
    pieces = edges.shape[-1] - 1
    steps = max(_STEPS // pieces, _FEWEST_STEPS)
    motion = dataclasses.replace(problem.free_motion(), tracks=())
    normals = _stratified_normals(steps * pieces, latent.normals_in_a_step(motion))

    def scores_of(unit: Array, row: Array, normals: Array) -> Float[jax.Array, "path d"]:
        own = motion.given({name: values[unit] for name, values in unit_params.items()})
        start = before[unit, row]
        own_edges = jnp.asarray(edges, float)[unit, row]
        times = jnp.interp(np.linspace(0, pieces, steps * pieces + 1), np.arange(pieces + 1.0), own_edges)
        ends = jax.vmap(lambda normals: latent.end_of_a_gap(own, start, times, normals, side_offset))(normals)
        ends = jnp.where(np.array(plan.families) != NORMAL, jnp.maximum(ends, LEAST_POSITIVE * start), ends)
        moments = moments_after(own, start, own_edges, plan.steps, squarings_in(ends.dtype), {})
        return residuals(plan.families, jax.tree.map(lambda array: array[..., None], moments), ends.T).T

    with full_precision():
        scores = jax.vmap(scores_of)(units, rows, normals)
    return jnp.where(is_counted.any(), distance_from_normal(scores) / WORST_SHAPE_ERROR, 0)


def _spread_over(is_counted: Array) -> Int[jax.Array, " gap"]:
    """Returns the indices of `_CHECKED_GAPS` of the counted rows, evenly spaced among them."""
    counts = jnp.cumsum(is_counted)
    return jnp.searchsorted(counts, middle_levels(_CHECKED_GAPS) * counts[-1])


def _stratified_normals(steps: int, channels: int) -> Float[np.ndarray, "gap path step channel"]:
    """Returns fixed normals whose sums over the steps are a Latin hypercube, which removes most of the noise."""
    normals = np.random.default_rng(0).normal(size=(_CHECKED_GAPS, _PATHS, steps, channels))
    means = normals.mean(2, keepdims=True)
    ranks = means.argsort(1).argsort(1)
    return normals - means + ndtri(middle_levels(_PATHS))[ranks] / steps**0.5
