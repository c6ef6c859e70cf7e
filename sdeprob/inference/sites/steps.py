"""The steps of a latent path.

A fixed number of *cells* divide the time, and each has one row of the path's standard normal increments. Every time of
the result ends a cell. So does every breakpoint, if the cells are enough. Any other breakpoint cuts its cell into
several steps, which share the cell's increment as if the Brownian path were straight there.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, divide, namespace, root
from sdeprob.errors import ModelError
from sdeprob.problem.dates import rounding_of
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline
from sdeprob.simulation.time_grid import Due


class Steps(NamedTuple):
    """The steps of a path, in order.

    Attributes:
        elapsed: The time from `t0` to the start of each step.
        lengths: Their lengths, which may be 0.
        cells: The cell that each lies in.
        shares: The root of each step's share of its cell, by which the cell's normals are scaled for it.
        due: The dates at the end of each step, if the model has any.
        ends_gap: Whether a time of the result ends each step.
        saved: The number of steps before each time of the result.
    """

    elapsed: Float[Array, " step"]
    lengths: Float[Array, " step"]
    cells: Int[Array, " step"]
    shares: Float[Array, " step"]
    due: Due | None
    ends_gap: Array
    saved: Int[Array, " time"]

    def halved(self) -> "Steps":
        """Returns the steps with each cut in two, through the same cells."""

        def in_pairs(first: Array, second: Array) -> Array:
            return jnp.stack([first, second], 1).reshape(-1, *second.shape[1:])

        due = self.due
        if due is not None:
            due = Due(in_pairs(due.t, due.t), in_pairs(due.first, due.first), in_pairs(0 * due.count, due.count))
        return Steps(
            elapsed=in_pairs(self.elapsed, self.elapsed + self.lengths / 2),
            lengths=jnp.repeat(self.lengths / 2, 2),
            cells=jnp.repeat(self.cells, 2),
            shares=jnp.repeat(self.shares / 2**0.5, 2),
            due=due,
            ends_gap=in_pairs(jnp.zeros_like(self.ends_gap), self.ends_gap),
            saved=2 * self.saved,
        )


def steps_through(
    problem: FullProblem, times: Float[Array, " time"], timeline: Timeline | None, cells: int, by_length: float
) -> Steps:
    """Returns the steps that so many cells make, from `t0` through these times.

    The share `by_length` of the cells is spread evenly over the time, and the rest go equally to the gaps before the
    times.
    """
    xp = namespace(times, problem.t0)
    ends = xp.concatenate([xp.zeros(1), times - problem.t0])
    if timeline is None:
        nodes, saved = _nodes(ends, _weights(ends, ends, by_length), cells)
        return _steps(nodes, nodes, saved[1:], None)

    # Times in float32 miss the dates that they are meant to fall on.
    timeline, places = timeline.split(np.asarray(times), rounding_of(np.float32 if _are_float32(times) else float))
    ends = np.r_[0, timeline.times[places] - problem.t0]
    edges = _edges_that_fit(problem, timeline, ends, cells)
    nodes, _ = _nodes(edges, _weights(edges, ends, by_length), cells)
    timeline, node_places = timeline.split(np.clip(nodes + problem.t0, *timeline.times[[0, -1]]))
    elapsed = timeline.times - problem.t0
    _, saved = timeline.split(ends[1:] + problem.t0)
    due = None
    if problem.dated:
        due = Due(timeline.times[1:], timeline.passed[:-1], np.diff(timeline.passed, axis=0))
    return _steps(elapsed, elapsed[node_places], saved, due)


def _are_float32(times: Array) -> bool:
    return bool((np.asarray(times, np.float32) == times).all())


def _edges_that_fit(problem: FullProblem, timeline: Timeline, ends: np.ndarray, cells: int) -> np.ndarray:
    """Returns the times from `t0` that end cells: `ends`, and those breakpoints that leave half of the cells free."""
    elapsed = timeline.times - problem.t0
    sharp = np.union1d(ends, elapsed[timeline.is_sharp])
    for edges in (np.union1d(ends, elapsed), sharp):
        if 2 * (len(edges) - 1) <= cells:
            return edges
    # Steps that share an increment would miss the variance of a short burst of noise.
    if problem.noise is None or not problem.noise.amplitude.reads("t"):
        return np.unique(ends)
    if len(sharp) - 1 > cells:
        wanted = -(-(len(sharp) - 1) // (len(ends) - 1))
        raise ModelError(f"diffusion switches more often than sample takes steps: give steps={wanted} or more.")
    return sharp


def _weights(edges: Array, ends: Array, by_length: float) -> Array:
    """Returns the share of the cells that the time between each two edges should have. They add up to at most 1."""
    xp = namespace(edges, ends)
    lengths = xp.diff(edges)
    gaps = xp.diff(ends)
    own_gaps = gaps if edges is ends else gaps[np.searchsorted(ends, edges[1:]) - 1]
    return by_length * divide(lengths, ends[-1]) + (1 - by_length) * divide(lengths, own_gaps) / len(gaps)


def _nodes(edges: Array, weights: Array, cells: int) -> tuple[Float[Array, " cell+1"], Int[Array, " edge"]]:
    """Returns the ends of so many cells, and the number of them before each edge.

    Each piece between two edges gets one cell, and the others are dealt so that the pieces' counts follow the weights.
    """
    xp = namespace(edges, weights)
    claims = xp.cumsum(xp.maximum(weights * cells - 1, 0))
    further = xp.rint((cells - len(weights)) * divide(claims, claims[-1], 1.0)).astype(int)
    before = xp.concatenate([xp.zeros(1, int), further + np.arange(1, len(weights) + 1)])
    return xp.interp(np.arange(cells + 1.0), before, edges), before


def _steps(elapsed: Array, nodes: Array, saved: Array, due: Due | None) -> Steps:
    """Returns the steps between these times from `t0`, which include the `nodes` that end the cells."""
    xp = namespace(elapsed, saved)
    lengths = xp.diff(elapsed)
    cells = np.arange(len(lengths))
    if nodes is not elapsed:
        cells = np.minimum(np.searchsorted(nodes, elapsed[:-1], "right"), len(nodes) - 1) - 1
    shares = root(divide(lengths, xp.diff(nodes)[cells]))
    steps_done = np.arange(1, len(lengths) + 1)
    ends_gap = saved[xp.minimum(xp.searchsorted(saved, steps_done), len(saved) - 1)] == steps_done
    return Steps(elapsed[:-1], lengths, cells, shares, due, ends_gap, saved)
