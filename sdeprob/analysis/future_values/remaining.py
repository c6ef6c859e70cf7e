"""Two ways to find `V(t, x)`, the mean remaining return, at the states that the outer paths reach on each date.

`GridValueFunction` solves the equation of the mean once, and interpolates. `NestedValueFunction` averages inner paths
from each state, which works in any dimension and costs far more.

The states come at two levels: those of the fine outer paths, and those of the coarse ones, which take double steps
through the same noise. The distance between the values at the two levels is the error of the outer time step.

The *outer* paths run from the start through the dates, and the *inner* ones from an outer path's state on one date.
With no horizon, inner paths are stopped at a time called the *cut*.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.growth import grown_sizes
from sdeprob.accuracy.sizes import Sizes, resized
from sdeprob.accuracy.solution import Errors, ErrorSource, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import paired_distance
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.solvers.grid_solution import REGION
from sdeprob.solvers.hjb.mean import MeanEstimator, MeanTable, richardson_mean
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, TIME_STEP
from sdeprob.solvers.monte_carlo.planning import timeline_of
from sdeprob.solvers.monte_carlo.restarts import restarted
from sdeprob.solvers.monte_carlo.saved import observe
from sdeprob.solvers.monte_carlo.sizing import span_of

NESTED_PATHS = ErrorSource("nested paths", "paths")
NESTED_STEPS = ErrorSource("nested steps", "steps")

_STUDIED_STATES = 2048  # the biases are estimated at so many of the first states
_FIRST_INNER_PATHS = 32  # from each state
_MOST_HELD_PATHS = 2**21  # inner paths that are in memory at a time
_PATH_NUMBERS = 2**30  # the numbers of inner paths wrap around here, so that they fit in 32 bits
_STEP_MULTIPLE = 16  # inner steps are rounded up to a multiple, so that all dates share a few sizes of Sobol bridge
_INNER_PATH_ORDER = 1.25  # the error from the inner paths' noise falls as their number to the power of minus this
_CUT_FACTOR = 3  # the error of cutting inner paths short, over the change that an earlier cut makes

# These give the nominal seconds on which the budget is spent.
_INTERPOLATION_SECONDS = 4e-6  # for each component of each state that is read from a grid
_PATH_SECONDS = 1e-7  # for each inner path, beside its steps
_INNER_STEP_COST = 0.7  # of the usual `step_seconds`
_JUMPS_PER_STEP = 0.1  # that are assumed in that cost, if the model has jumps


class OuterStates(NamedTuple):
    """Where the outer paths of one level are on one date."""

    flat: Float[np.ndarray, "path d"]
    is_alive: Bool[np.ndarray, " path"]  # whether the path goes on; if not, its value is 0

    def select(self, paths: slice) -> "OuterStates":
        """Returns the states of a range of the paths."""
        return OuterStates(self.flat[paths], self.is_alive[paths])


def observe_outer_state(problem: FullProblem, state: PathState) -> tuple[Array, Array]:
    """Returns what is kept of an outer path on a date: its flat state, and whether it goes on."""
    return problem.floored(state.point(problem)).flat, jnp.asarray(state.is_alive)


class ValuesOnADate(NamedTuple):
    """The value at each fine outer path's state on one date."""

    draws: Float[np.ndarray, " path"]
    errors: Errors  # for each source, the W₁ distance by which it may move the law of the draws, in the return's units


class GridValueFunction:
    """Reads `V` from a grid, whose sizes are its nodes and its steps.

    Args:
        estimator: It solves for the mean, and keeps the solution on each date.
        times: The dates.

    Attributes:
        first: The sizes to try first.
    """

    def __init__(self, estimator: MeanEstimator, times: Float[np.ndarray, " time"]):
        self.first = estimator.first(math.inf)
        self._estimator = estimator
        self._times = times
        self._last_solve: dict[Sizes, tuple[list[MeanTable], Errors]] = {}

    def solver_at(self, sizes: Sizes) -> Solver:
        """Returns the solver with these sizes, as the result shows it."""
        return self._estimator.solver_at(sizes)

    def seconds(self, sizes: Sizes, outer_paths: int) -> float:
        """Returns the nominal time to value so many paths on all the dates. A grid that is already solved is free."""
        reading = _INTERPOLATION_SECONDS * self._estimator.task.problem.dimension * outer_paths * len(self._times)
        solving = 0.0 if sizes in self._last_solve else self._estimator.seconds_of_means(sizes)
        return reading + solving

    def at(self, sizes: Sizes, t: float, fine: OuterStates, coarse: OuterStates) -> ValuesOnADate:
        """Returns the values at the fine states on the date `t`. Coarser grids give the errors of the grid's sizes."""
        tables, shared_errors = self._solved(sizes)
        finest_table = tables[0]
        draws = _interpolated(finest_table, t, fine)

        studied = fine.select(slice(_STUDIED_STATES))
        _, errors_by_state = richardson_mean(self.values_by_grid(sizes, t, studied))
        errors = {source: error.mean() for source, error in errors_by_state.items()} | shared_errors

        compared = slice(max(_STUDIED_STATES, len(draws) // 8))
        errors[TIME_STEP] = paired_distance(draws[compared], _interpolated(finest_table, t, coarse.select(compared)))
        return ValuesOnADate(draws, errors)

    def values_by_grid(self, sizes: Sizes, t: float, states: OuterStates) -> Float[np.ndarray, "grid path"]:
        """Returns the values at these states on the date `t`, from the finest grid and then from the coarser ones."""
        tables, _ = self._solved(sizes)
        return np.array([_interpolated(table, t, states) for table in tables])

    def grown(self, sizes: Sizes, excess: Mapping[str, float], damping: float) -> Sizes:
        """Returns finer sizes. The arguments are those of `grown_sizes`."""
        return self._estimator.grown(sizes, excess, damping)

    def _solved(self, sizes: Sizes) -> tuple[list[MeanTable], Errors]:
        """Returns the mean on the finest grid and on the coarser ones, and the errors that all of those share."""
        if sizes not in self._last_solve:
            grids, shared_errors = self._estimator.grids(sizes)
            for source in shared_errors:
                if source != REGION:  # any other marks something in the model that the grid cannot follow
                    raise SolverError(source.advice)
            tables = [MeanTable.on(self._estimator.task.problem, grid) for grid in grids]
            # Only the latest solve is kept. It serves every date, and any later run that changes only the outer sizes.
            self._last_solve = {sizes: (tables, shared_errors)}
        return self._last_solve[sizes]


class NestedValueFunction:
    """Estimates `V` at each state as the mean return of inner paths from there.

    Its sizes are those of Monte Carlo from one state at `t0`. Each state has noise of its own, so the noise shifts no
    law, and only widens it. The inner paths come in two halves, whose means show by how much.

    Args:
        pilot_sizes: Those of a run from the model's start, which supply the first steps and the first cut.
        times: The dates.

    Attributes:
        first: The sizes to try first.
    """

    def __init__(self, task: Task, pilot_sizes: Sizes, times: Float[np.ndarray, " time"]):
        self.first = pilot_sizes.replace(paths=_FIRST_INNER_PATHS if task.problem.is_random else 2)
        self._task = task
        self._times = times

    def solver_at(self, sizes: Sizes) -> Solver:
        """Returns the solver with these sizes, as the result shows it."""
        return resized(MonteCarlo(), sizes)

    def seconds(self, sizes: Sizes, outer_paths: int) -> float:
        """Returns the nominal time to value so many paths on all the dates."""
        problem = self._task.problem
        # Each piece of the timeline takes at least a pair of steps.
        least_steps = 2 * timeline_of(self._task, sizes.until).pieces
        steps = sum(max(self._steps_from(t, sizes), least_steps * self._share_left(t)) for t in self._times)
        per_step = step_seconds(problem, Platen(), jumps=_JUMPS_PER_STEP if problem.jumps else 0.0)
        per_inner_path = _INNER_STEP_COST * steps * per_step + _PATH_SECONDS * len(self._times)
        # The studied states are valued again from the coarse outer paths, and with half the inner steps.
        states = outer_paths + 1.5 * _STUDIED_STATES
        return states * sizes.paths * per_inner_path

    def at(self, sizes: Sizes, t: float, fine: OuterStates, coarse: OuterStates) -> ValuesOnADate:
        """Returns the values at the fine states on the date `t`. The first few states give the errors of the steps.

        Each error is a W₁ distance between two sets of values that differ in one respect:

        - `NESTED_STEPS`: the inner paths take double steps.
        - `TIME_STEP`: the states are those of the coarse outer paths.
        - `HORIZON_CUT`: the inner paths stop at the previous cut.
        - `NESTED_PATHS`: only half of the inner paths are used. This one takes all states.

        The first three reuse the same inner noise, which therefore mostly cancels. `t` must be one of the dates, and
        `sizes.paths` must be even.
        """
        date_index = int(np.searchsorted(self._times, t))
        simulation = restarted(self._task, t, sizes.replace(steps=self._steps_from(t, sizes)), stream=date_index)
        studied = slice(_STUDIED_STATES)

        studied_halves = _means_of_halves(simulation, fine.select(studied), sizes.paths, levels=2)
        halves = studied_halves[-1, 0]  # of the fine inner paths, at their last save time
        if len(fine.flat) > _STUDIED_STATES:
            others = fine.select(slice(_STUDIED_STATES, None))
            other_halves = _means_of_halves(simulation, others, sizes.paths, earlier_states=_STUDIED_STATES)
            halves = np.concatenate([halves, other_halves[-1, 0]], -1)
        if not np.isfinite(halves).all():
            raise SolverError(
                "Nested paths became NaN or infinite. If a component cannot go below 0, declare it in nonnegative."
            )
        draws = halves.mean(0)

        # The axes are [save time, fine or coarse inner steps, state].
        by_save_time = studied_halves.mean(2)
        with_fine_steps, with_coarse_steps = by_save_time[-1]
        from_coarse_states = _means_of_halves(simulation, coarse.select(studied), sizes.paths)[-1, 0].mean(0)
        errors = {
            NESTED_STEPS: paired_distance(with_fine_steps, with_coarse_steps),
            TIME_STEP: paired_distance(with_fine_steps, from_coarse_states),
        }
        if len(by_save_time) > 1:  # with no horizon, the inner paths are saved at earlier cuts too
            errors[HORIZON_CUT] = _CUT_FACTOR * paired_distance(with_fine_steps, by_save_time[-2, 0])

        is_one_state = fine.is_alive.all() and not np.ptp(fine.flat, axis=0).any()
        if is_one_state:  # as it is at `t0`; all the inner paths then estimate one number
            # The true law is one atom, and the scatter of the draws is only noise. So their mean replaces them, and
            # its error is two standard errors.
            errors[NESTED_PATHS] = 2 * draws.std() / len(draws) ** 0.5
            return ValuesOnADate(np.full_like(draws, draws.mean()), errors)
        errors[NESTED_PATHS] = _inner_noise_error(halves)
        return ValuesOnADate(draws, errors)

    def grown(self, sizes: Sizes, excess: Mapping[str, float], damping: float) -> Sizes:
        """Returns finer sizes. The arguments are those of `grown_sizes`."""
        return grown_sizes(sizes, excess, damping, path_order=_INNER_PATH_ORDER)

    def _share_left(self, t: float) -> float:
        """Returns the length of an inner path from `t`, as a share of that of one from `t0`.

        With no horizon, paths from any time run for the same span until their cut.
        """
        problem = self._task.problem
        if problem.horizon is None:
            return 1.0
        return (problem.horizon - t) / (span_of(problem, None) or 1)

    def _steps_from(self, t: float, sizes: Sizes) -> int:
        """Returns the steps of an inner path from `t`, which are no longer than those of one from `t0`."""
        multiples = max(math.ceil(sizes.steps * self._share_left(t) / _STEP_MULTIPLE), 1)
        return min(_STEP_MULTIPLE * multiples, sizes.steps)


ValueFunction = GridValueFunction | NestedValueFunction


def _interpolated(table: MeanTable, t: float, states: OuterStates) -> Float[np.ndarray, " path"]:
    """Returns the table's value at each state on the date `t`, and 0 for a path that has ended."""
    values = np.zeros(len(states.flat))
    if states.is_alive.any():
        values[states.is_alive] = table.at(states.flat[states.is_alive], t)
    return values


def _means_of_halves(
    simulation: Simulation, states: OuterStates, inner_paths: int, *, levels: int = 1, earlier_states: int = 0
) -> Float[np.ndarray, "save level 2 state"]:
    """Returns the mean return of each half of the inner paths from each state, and 0 for an outer path that has ended.

    Args:
        levels: With 2, the inner paths are also run with double steps.
        earlier_states: How many outer paths come before these. A state's position decides its random numbers, so the
            fine and the coarse state of one outer path get the same.
    """
    block_size = max(_MOST_HELD_PATHS // inner_paths, 1)
    blocks = []
    for begin in range(0, len(states.flat), block_size):
        first_number = (earlier_states + begin) * inner_paths % _PATH_NUMBERS
        returns = simulate_levels(
            simulation,
            states.flat[begin : begin + block_size],
            range(first_number, first_number + inner_paths),
            Platen(),
            observe,
            lambda saved: saved.value,
            levels=levels,
            shares_noise=False,
        )
        # The last axes go from [state, path] to [state, half], and are then swapped.
        means = returns.reshape(*returns.shape[:-1], 2, -1).mean(-1)
        blocks.append(means.swapaxes(-1, -2))
    return np.where(states.is_alive, np.concatenate(blocks, -1), 0)


def _inner_noise_error(halves: Float[np.ndarray, "2 state"]) -> np.ndarray:
    """Returns the W₁ distance by which the inner paths' noise may have moved the law of the values.

    Noise moves a smooth law in proportion to its variance, so that halving the paths changes the law by as much as its
    error. It moves an atom in proportion to its deviation, which falls more slowly, and so the change is enlarged. In
    no case can the law have moved by more than the mean size of the noise, which is half the gap between the halves.
    """
    change_by_halving = np.abs(np.sort(halves) - np.sort(halves.mean(0))).mean()
    mean_noise = np.abs(halves[0] - halves[1]).mean() / 2
    return np.minimum(1.5 * change_by_halving, mean_noise)
