"""Paths saved at chosen times."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.refinement import Measured, refine
from sdeprob.errors import warn
from sdeprob.laws.empirical import paired_distance
from sdeprob.problem.dates import rounding_of
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState, terminal_payment
from sdeprob.simulation.time_grid import FIRST_PAIRS, TimeGrid, piece_weights

_PILOT_PATHS = 2048
_PILOT_TIMES = 8
_PILOT_STARTS = 3
_MOST_TO_MEND_NAN = 10_000  # steps; paths that are NaN with more are the model's fault


def checked_times(problem: FullProblem, times: Any) -> np.ndarray:
    given = np.atleast_1d(np.asarray(times))
    if given.dtype.kind not in "iuf" or given.ndim != 1 or not given.size or not np.isfinite(given).all():
        raise ValueError("times must be a list of finite numbers, in the model's unit of time.")
    first = problem.t0
    last = np.inf if problem.horizon is None else problem.horizon
    exact = given.astype(float)
    for end in (first, last):  # jnp.linspace gives its ends in float32
        exact[np.isclose(exact, end, rtol=2e-7 if given.dtype == np.float32 else 1e-14, atol=0)] = end
    if exact.min() < first or exact.max() > last:
        raise ValueError(
            f"times must lie from t0 = {first:g} to the horizon, {last:g}; got {exact.min():g} to {exact.max():g}."
        )
    return exact


def timeline_through(
    problem: FullProblem, starts: np.ndarray, times: np.ndarray, dtype: Any
) -> tuple[Timeline, np.ndarray, np.ndarray]:
    """Up to the last time; the distinct times, each on any date that it misses by rounding; and each time's index."""
    (distinct, order) = np.unique(times, return_inverse=True)
    rounding = rounding_of(dtype)
    timeline = find_timeline(problem, distinct[-1], starts, with_clocks=True, rounding=rounding)
    if timeline.warning:
        warn(timeline.warning)
    whole, places = timeline.split(distinct, rounding if timeline.side_offset else 0)
    return timeline, whole.times[places], order


def saving_at(problem: FullProblem, timeline: Timeline, times: np.ndarray, steps: int, key: Array) -> Simulation:
    """With `steps` over the whole span, and more where breakpoints and save times need them."""
    if timeline.times[-1] == timeline.times[0]:
        return Simulation(problem, TimeGrid.of(timeline, np.ones(1)), NoiseSource(key), np.zeros(len(times), int))
    finer, saved = timeline.split(times, 0)
    wanted = np.interp(finer.times, timeline.times, np.r_[0, piece_weights(timeline).cumsum()]) * steps / 2
    grid = TimeGrid.of(finer, np.maximum(np.ceil(np.diff(wanted) - 1e-6), 1))
    return Simulation(problem, grid, NoiseSource(key), grid.indices[saved] // 2)


def _observe(problem: FullProblem, state: PathState) -> Array:
    accrued = state.accrued
    if problem.horizon is not None:
        accrued += jnp.where(state.elapsed >= problem.horizon - problem.t0, terminal_payment(problem, state), 0)
    return jnp.append(problem.floored(state.point(problem)).flat, accrued)


def saved_states(simulation: Simulation, starts: np.ndarray, paths: int, levels: int) -> np.ndarray:
    """Axes `(time, level, component, path)`, with the return as the last component."""
    values = simulate_levels(simulation, starts, range(paths), Platen(), _observe, levels=levels)
    return values.reshape(*values.shape[:3], -1)


def accurate_steps(
    problem: FullProblem, starts: np.ndarray, timeline: Timeline, times: np.ndarray, key: Array, tol: float
) -> Measured[int]:
    """So many steps over the timeline that half as many hardly change the law of any component, at these times."""
    if times[-1] == problem.t0:
        return Measured(2, 0.0)
    checked = times[np.linspace(len(times) - 1, 0, _PILOT_TIMES).astype(int)[::-1]]
    starts = starts[np.unique(np.linspace(0, len(starts) - 1, _PILOT_STARTS).astype(int))]
    paths, first = (_PILOT_PATHS, 2 * FIRST_PAIRS) if problem.is_random else (1, 32 * FIRST_PAIRS)
    simulation = partial(saving_at, problem, timeline, checked, key=key)

    def run(steps: int, _: OnProgress) -> Measured[bool]:
        """Whether the fine paths stayed finite, and their error."""
        values = saved_states(simulation(steps), starts, paths, levels=2)
        fine, coarse = np.moveaxis(values, 1, 0).reshape(2, len(checked), -1, len(starts), paths)
        if not np.isfinite(values).all():
            return Measured(bool(np.isfinite(fine).all()), np.inf)
        spread = np.abs(fine - np.median(fine, axis=-1, keepdims=True)).mean(-1).max(0)
        size = np.abs(fine).mean(-1).max(0)
        scale = np.where(spread > 1e-10 * size, spread, size) + np.finfo(float).tiny
        return Measured(True, (paired_distance(fine, coarse).max(0) / scale).max())

    def seconds(steps: int) -> float:
        return 2 * int(simulation(steps).grid.pairs) * max(paths * len(starts) * step_seconds(problem, Platen()), 5e-6)

    def finer(steps: int, last: Measured[bool], budget: float) -> int | None:
        return 2 * steps if seconds(2 * steps) <= budget and (last.value or steps < _MOST_TO_MEND_NAN) else None

    refined = refine(first, run, finer, tol, seconds=seconds)
    return Measured(refined.sizes, refined.result.error)
