"""Regions of starts in any dimension."""

import numpy as np

from sdeprob.analysis.sample_paths import sample_paths
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.simulation.time_scales import rates_at


def visited_region(problem: FullProblem, start: np.ndarray, key: np.ndarray) -> np.ndarray:
    """`[side, axis]`: where 95% of paths from the start are, over the first two lifetimes of the discount."""
    discount = rates_at(problem, start[None]).discount
    span = min(
        2 / discount if discount > 0 else np.inf, np.inf if problem.horizon is None else problem.horizon - problem.t0
    )
    times = problem.t0 + np.linspace(0, span if span < np.inf else 1.0, 9)[:-1]
    states = sample_paths(problem, start, times, 512, key)._flat[..., : len(start)].reshape(-1, len(start))
    low, high = np.quantile(states, [0.025, 0.975], axis=0)
    return np.array([np.minimum(low, start), np.maximum(high, start)])


def spread_over(over: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Even draws in high dimension all lie on one shell, so half are drawn in towards places on the diagonal."""
    even = rng.random((count, over.shape[1]))
    anchors = rng.random((count, 1))
    kept = np.where(np.arange(count)[:, None] % 2, rng.random((count, 1)), 1) if over.shape[1] > 2 else 1
    return over[0] + (over[1] - over[0]) * (anchors + kept * (even - anchors))


def checked_starts(
    problem: FullProblem, over: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """Where a field's error is measured, and if it has a span of time, when."""
    starts = spread_over(over, count, rng)
    if problem.dimension == 1:  # just inside a boundary the spread vanishes
        starts = np.linspace(over[0], over[1], 2 * count + 1)[1::2]
    if problem.horizon is None or problem.horizon == problem.t0:
        return starts, None
    times = problem.t0 + (problem.horizon - problem.t0) * np.resize([0.0, 0.35, 0.7], count)
    # A fast change in time is easily blurred, so a field is also checked where there are any.
    if len(inner := find_timeline(problem, problem.horizon, over).times[1:-1]):
        times[count // 2 :] = np.resize(np.quantile(inner, np.linspace(0, 1, 9), method="nearest"), count - count // 2)
    return starts, times


def spanning_axes(problem: FullProblem, over: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, ...]:
    """The ends of time's range, and of each component's with the start between."""
    span = np.unique([problem.t0, problem.t0 if problem.horizon is None else problem.horizon])
    return (span, *map(np.unique, np.c_[over[0], np.clip(start, over[0], over[1]), over[1]]))
