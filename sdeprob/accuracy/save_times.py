"""Simulating paths that are saved at chosen times, with as many steps between those as accuracy needs.

`Model.simulate` and `Model.value_at` use this, and `Problem.simulate` uses its pilot run, `accurate_steps`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import DTypeLike

from sdeprob._runtime.arrays import KeyData
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.refinement import Measured, refine
from sdeprob.errors import warn
from sdeprob.laws.empirical import paired_distance
from sdeprob.problem.dates import rounding_of
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.simulation.costs import XLA_LATENCY, step_seconds
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState, terminal_payment
from sdeprob.simulation.time_grid import FIRST_PAIRS, TimeGrid, piece_weights

# The pilot run follows so many paths from each of so many starts, and checks them at so many of the save times.
_PILOT_PATHS = 2048
_PILOT_STARTS = 3
_PILOT_TIMES = 8

_FIRST_STEPS = 2 * FIRST_PAIRS
_FIRST_STEPS_OF_ONE_PATH = 32 * FIRST_PAIRS  # a model with nothing random needs only one path, whose steps are cheap
_MOST_STEPS_AGAINST_NAN = 10_000  # paths that are still NaN with more steps are the model's fault
_NEGLIGIBLE_SPREAD = 1e-10  # of a component's magnitude: a smaller spread is rounding error
_PAIR_ROUNDING = 1e-6  # pairs of steps, by which a count may pass a whole number without being rounded up

# A time within this relative distance of `t0` or of the horizon is taken to be that end.
_END_ROUNDING = 1e-14
_END_ROUNDING_IN_FLOAT32 = 2e-7  # `jnp.linspace` gives its ends in float32


def checked_times(problem: FullProblem, times: object) -> Float[np.ndarray, " time"]:
    """Checks the user's times, and returns them in float64. One that misses an end by rounding is moved onto it."""
    given = np.atleast_1d(np.asarray(times))
    is_list_of_numbers = given.dtype.kind in "iuf" and given.ndim == 1 and given.size > 0
    if not (is_list_of_numbers and np.isfinite(given).all()):
        raise ValueError("times must be a list of finite numbers, in the model's unit of time.")
    first = problem.t0
    last = np.inf if problem.horizon is None else problem.horizon
    rounding = _END_ROUNDING_IN_FLOAT32 if given.dtype == np.float32 else _END_ROUNDING
    exact = given.astype(float)
    for end in (first, last):
        exact[np.isclose(exact, end, rtol=rounding, atol=0)] = end
    if exact.min() < first or exact.max() > last:
        raise ValueError(
            f"times must lie from t0 = {first:g} to the horizon, {last:g}; got {exact.min():g} to {exact.max():g}."
        )
    return exact


def timeline_through(
    problem: FullProblem, starts: Float[np.ndarray, "start d"], times: Float[np.ndarray, " time"], dtype: DTypeLike
) -> tuple[Timeline, Float[np.ndarray, " distinct"], Int[np.ndarray, " time"]]:
    """Returns the timeline up to the last time, the distinct times in order, and each time's index among those.

    `dtype` is the type in which the user gave the times. One that misses a date by that type's rounding is moved onto
    the date.

    The timeline is returned without the save times in it, since `saving_at` adds those.
    """
    distinct, index_among_distinct = np.unique(times, return_inverse=True)
    rounding = rounding_of(dtype)
    timeline = find_timeline(problem, distinct[-1], starts, with_clocks=True, rounding=rounding)
    if timeline.warning:
        warn(timeline.warning)
    # A timeline has a side offset only if something depends on time. If nothing does, it has no date or switch to move
    # a time onto.
    depends_on_time = bool(timeline.side_offset)
    with_save_times, places = timeline.split(distinct, rounding if depends_on_time else 0)
    return timeline, with_save_times.times[places], index_among_distinct


def saving_at(
    problem: FullProblem, timeline: Timeline, times: Float[np.ndarray, " time"], steps: int, key: KeyData
) -> Simulation:
    """Returns the simulation of independent paths that are saved at these sorted times.

    It has so many `steps` over the whole timeline, and more where breakpoints and save times need them.
    """
    if timeline.times[-1] == timeline.times[0]:  # no time passes, so every save comes before the first step
        grid = TimeGrid.of(timeline, np.ones(1))
        return Simulation(problem, grid, NoiseSource(key), save_pairs=np.zeros(len(times), int))

    # A save time cuts a piece of the timeline in two, which share its pairs of steps in proportion to their lengths.
    with_save_times, save_edges = timeline.split(times, 0)
    weight_before_edge = np.r_[0, piece_weights(timeline).cumsum()]
    pairs_before_edge = np.interp(with_save_times.times, timeline.times, weight_before_edge) * steps / 2
    # Paths can be saved only after a whole pair of steps, so every piece needs at least one.
    pairs = np.maximum(np.ceil(np.diff(pairs_before_edge) - _PAIR_ROUNDING), 1)
    grid = TimeGrid.of(with_save_times, pairs)
    return Simulation(problem, grid, NoiseSource(key), save_pairs=grid.indices[save_edges] // 2)


def saved_states(
    simulation: Simulation, starts: Float[np.ndarray, "start d"], paths: int, levels: int
) -> Float[np.ndarray, "time level component path"]:
    """Returns the states of so many paths from each start in turn, with the return so far as a last component.

    Level 0 has the fine paths. If there are two `levels`, level 1 takes double steps through the same noise.
    """
    values = simulate_levels(simulation, starts, range(paths), Platen(), _state_and_return, levels=levels)
    # The last two axes, `(start, path)`, become one.
    return values.reshape(*values.shape[:3], -1)


def _state_and_return(problem: FullProblem, state: PathState) -> Float[jax.Array, " component"]:
    """Returns one path's flat state, and then its return so far, which at the horizon includes what that pays."""
    accrued = state.accrued
    if problem.horizon is not None:
        is_at_the_horizon = state.elapsed >= problem.horizon - problem.t0
        accrued += jnp.where(is_at_the_horizon, terminal_payment(problem, state), 0)
    return jnp.append(problem.floored(state.point(problem)).flat, accrued)


def accurate_steps(
    problem: FullProblem,
    starts: Float[np.ndarray, "start d"],
    timeline: Timeline,
    times: Float[np.ndarray, " time"],
    key: KeyData,
    tol: float,
) -> Measured[int]:
    """Returns the number of steps that paths need over the timeline, with the error that this leaves.

    A pilot run doubles the steps until half as many change the law of no component by more than `tol`, at a few of
    the sorted `times` and a few of the starts, or until the default budget is spent.
    """
    if times[-1] == problem.t0:
        return Measured(2, 0.0)
    # Both are spread evenly. The times are counted back from the last one, and may repeat.
    pilot_times = times[np.linspace(len(times) - 1, 0, _PILOT_TIMES).astype(int)[::-1]]
    pilot_starts = starts[np.unique(np.linspace(0, len(starts) - 1, _PILOT_STARTS).astype(int))]
    paths = _PILOT_PATHS if problem.is_random else 1

    def run(steps: int, report: OnProgress) -> Measured[bool]:
        """Returns whether the fine paths stayed finite, with their error."""
        simulation = saving_at(problem, timeline, pilot_times, steps, key)
        values = saved_states(simulation, pilot_starts, paths, levels=2)
        # Each has the axes `(time, component, start, path)`.
        fine, coarse = np.moveaxis(values, 1, 0).reshape(2, _PILOT_TIMES, -1, len(pilot_starts), paths)
        # An unstable step can overflow at either level, so the error counts as infinite, and more steps are tried.
        if not np.isfinite(values).all():
            return Measured(bool(np.isfinite(fine).all()), np.inf)
        return Measured(True, _largest_distance(fine, coarse))

    def seconds(steps: int) -> float:
        """Returns the nominal time of a run."""
        pairs = int(saving_at(problem, timeline, pilot_times, steps, key).grid.pairs)
        one_step_of_all_paths = paths * len(pilot_starts) * step_seconds(problem, Platen())
        return 2 * pairs * max(one_step_of_all_paths, XLA_LATENCY)

    def finer(steps: int, last_run: Measured[bool], budget: float) -> int | None:
        """Returns twice the steps, unless those do not fit the budget or could not help."""
        stayed_finite = last_run.value
        may_help = stayed_finite or steps < _MOST_STEPS_AGAINST_NAN
        return 2 * steps if may_help and seconds(2 * steps) <= budget else None

    first_steps = _FIRST_STEPS if problem.is_random else _FIRST_STEPS_OF_ONE_PATH
    refined = refine(first_steps, run, finer, tol, seconds=seconds)
    return Measured(refined.sizes, refined.result.error)


def _largest_distance(
    fine: Float[np.ndarray, "time component start path"], coarse: Float[np.ndarray, "time component start path"]
) -> float:
    """Returns the largest W₁ between the laws of the fine and the coarse paths, as a share of the component's scale.

    The scale is the component's largest spread over the times, or if it has no spread, its largest magnitude.
    """
    deviations = np.abs(fine - np.median(fine, axis=-1, keepdims=True))
    spread = deviations.mean(-1).max(0)
    magnitude = np.abs(fine).mean(-1).max(0)
    scale = np.where(spread > _NEGLIGIBLE_SPREAD * magnitude, spread, magnitude) + np.finfo(float).tiny
    return float((paired_distance(fine, coarse).max(0) / scale).max())
