"""Checking the shape of a likelihood's transition law against simulated transitions.

The likelihood gives a transition an assumed family, and moments that may be approximate. If both are right, transitions
that are simulated from the model have standard normal residuals.
"""

import dataclasses

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, middle_levels, namespace
from sdeprob._runtime.compiling import jit
from sdeprob.inference.families import residuals
from sdeprob.inference.likelihood import Steps
from sdeprob.inference.series import ObservedSeries
from sdeprob.pde.transitions import simulate_transitions

WORST_SHAPE_ERROR = 0.12  # as `distance_from_normal` measures it
LEAST_POSITIVE = 1e-12  # of a typical value: a simulated path may reach 0, where a positive family has no score

_CHECKED_GAPS = 8  # whose transitions are simulated
_CHECK_PATHS = 2048  # over each of those gaps
_CHECK_STEPS = 256  # of each of those paths


def distance_from_normal(scores: Float[Array, "gap path d"]) -> Float[Array, ""]:
    """Returns the Wasserstein-1 distance from the standard normal law, over `E|Z|`, of the worst component.

    It is averaged over the gaps.
    """
    normal_quantiles = ndtri(middle_levels(scores.shape[1]))[:, None]
    distances = abs(namespace(scores).sort(scores, axis=1) - normal_quantiles).mean((0, 1))
    return distances.max() / abs(normal_quantiles).mean()


def shape_error(series: ObservedSeries, states: Float[np.ndarray, "row d"], steps: int, key_data: Array) -> float:
    """Returns the `distance_from_normal` of the residuals of transitions that are simulated over a few of the gaps."""
    later_rows = np.flatnonzero(~series.is_first)
    checked_rows = later_rows[np.unique(np.linspace(0, len(later_rows) - 1, _CHECKED_GAPS).astype(int))]
    floor = LEAST_POSITIVE * states.max(0)[:, None]

    by_gap = []
    for row in checked_rows:
        start = states[row - 1]
        edges = np.asarray(series.edges[:, row])
        inputs = jax.tree.map(lambda array, row=row: array[..., row], (series.row_inputs, series.piece_inputs))
        held = series.in_a_row({}, *inputs).over_a_gap(edges)
        # The transition law knows no boundaries or dates, so the simulation must have none either.
        problem = dataclasses.replace(held.problem.free_motion(), jumps=held.problem.jumps if held.jumps else ())
        simulated = simulate_transitions(problem, start[None], edges[[0, -1]], _CHECK_PATHS, _CHECK_STEPS, key_data)
        # The axes `[d, start, path]` lose that of the one start, so the paths lie where `series.values` has its rows.
        ends = simulated.ends[:, 0]
        ends = np.where(series.is_positive[:, None], np.maximum(ends, floor), ends)
        # The simulated ends take the place of the observations. They are true states, with no noise of measurement.
        as_data = dataclasses.replace(held, values=ends, is_noisy=(False,) * len(ends))
        by_gap.append(_residuals_over_one_gap(as_data, start, edges, steps))
    return float(distance_from_normal(np.array(by_gap)))


@jit
def _residuals_over_one_gap(
    series: ObservedSeries, start: Float[Array, " d"], edges: Float[Array, " edge"], steps: Steps
) -> Float[jax.Array, "path d"]:
    """Returns the residuals of `series.values`, each column of which is an end of this one gap from `start`."""
    law = series.transition(start, edges, steps)
    if not series.jumps:
        return residuals(series.families, law.moments, series.values).T
    # A mixture has no one correlation matrix, so its marginal scores are used.
    # The one law is repeated along an axis of rows, one for each path. The key serves only the draws, which are unused.
    for_each_path = law.map(lambda array: array[..., None] + np.zeros(_CHECK_PATHS))
    _, scores = series.draws_and_scores(for_each_path, 0 * series.values, jax.random.key(0))
    return scores
