"""The mean remaining return at many states and times: from a grid, or from nested paths."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sdeprob.accuracy.growth import grown_sizes
from sdeprob.accuracy.sizes import Sizes, resized
from sdeprob.accuracy.solution import Errors, ErrorSource, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import paired_distance
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.solvers.grid_solution import REGION
from sdeprob.solvers.hjb.mean import MeanEstimator, MeanTable, extrapolated
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, TIME_STEP
from sdeprob.solvers.monte_carlo.planning import timeline_of
from sdeprob.solvers.monte_carlo.restarts import restarted
from sdeprob.solvers.monte_carlo.saved import observe
from sdeprob.solvers.monte_carlo.sizing import span_of

NESTED_PATHS = ErrorSource("nested paths", "paths")
NESTED_STEPS = ErrorSource("nested steps", "steps")
_STUDIED = 2048  # states, at which the biases are estimated
_MOST_HELD = 2**21  # nested paths
_FIRST_NESTED = 32
_BLUR_ORDER = 1.25  # at which the blur of a law falls with the nested paths


class Values(NamedTuple):
    """At one time. The errors are distances, in the return's units."""

    values: np.ndarray
    errors: Errors


class FromAGrid:
    def __init__(self, estimator: MeanEstimator, times: np.ndarray):
        self.first = estimator.first(math.inf)
        self._estimator = estimator
        self._times = times
        self._solved = dict[Sizes, tuple[list[MeanTable], Errors]]()

    def solver_at(self, sizes: Sizes) -> Solver:
        return self._estimator.solver_at(sizes)

    def seconds(self, sizes: Sizes, paths: int) -> float:
        reading = 4e-6 * self._estimator.task.problem.dimension * paths * len(self._times)
        return reading + (sizes not in self._solved) * self._estimator.seconds_of_means(sizes)

    def at(self, sizes: Sizes, t: float, states: np.ndarray, is_alive: np.ndarray) -> Values:
        if sizes not in self._solved:
            grids, shared = self._estimator.grids(sizes)
            for source in shared.keys() - {REGION}:
                raise SolverError(source.advice)
            self._solved = {sizes: ([MeanTable.on(self._estimator.task.problem, grid) for grid in grids], shared)}
        tables, shared = self._solved[sizes]

        def read(table: MeanTable, level: int, count: int | None = None) -> np.ndarray:
            values = np.zeros(len(is_alive[level, :count]))
            own = is_alive[level, :count]
            if own.any():
                values[own] = table.at(states[level, :count][own], t)
            return values

        fine = read(tables[0], 0)
        studied = max(_STUDIED, states.shape[1] // 8)
        errors = extrapolated(np.array([read(table, 0, _STUDIED) for table in tables]))[1]
        errors = {source: error.mean() for source, error in errors.items()} | shared
        return Values(fine, errors | {TIME_STEP: paired_distance(fine[:studied], read(tables[0], 1, studied))})

    def grown(self, sizes: Sizes, excess: Mapping[str, float], damping: float) -> Sizes:
        return self._estimator.grown(sizes, excess, damping)


class FromNestedPaths:
    """Each state has noise of its own, which only blurs the law. Half as many paths show by how much."""

    def __init__(self, task: Task, pilot: Sizes, times: np.ndarray):
        self._task = task
        self.first = pilot.replace(paths=_FIRST_NESTED if task.problem.is_random else 2)
        self._times = times

    def solver_at(self, sizes: Sizes) -> Solver:
        return resized(MonteCarlo(), sizes)

    def seconds(self, sizes: Sizes, paths: int) -> float:
        problem = self._task.problem
        pieces = timeline_of(self._task, sizes.until).pieces
        steps = sum(max(self._steps(sizes, t), 2 * pieces * self._share(t)) for t in self._times)
        each = 0.7 * steps * step_seconds(problem, Platen(), 0.1 * bool(problem.jumps)) + 1e-7 * len(self._times)
        return (paths + 1.5 * _STUDIED) * sizes.paths * each

    def at(self, sizes: Sizes, t: float, states: np.ndarray, is_alive: np.ndarray) -> Values:
        from_here = sizes.replace(steps=self._steps(sizes, t))
        inner = sizes.paths
        simulation = restarted(self._task, t, from_here, int(np.searchsorted(self._times, t)))

        def means(level: int, first: int, last: int | None, has_coarse: bool) -> np.ndarray:
            """`[save, level, half, state]`"""
            blocks = []
            width = max(_MOST_HELD // inner, 1)
            for begin in range(first, len(states[level, :last]), width):
                own = states[level, :last][begin : begin + width]
                paths = range(begin * inner % 2**30, begin * inner % 2**30 + inner)
                draws = simulate_levels(
                    simulation,
                    own,
                    paths,
                    Platen(),
                    observe,
                    lambda saved: saved.value,
                    levels=1 + has_coarse,
                    shares_noise=False,
                )
                blocks.append(np.moveaxis(draws.reshape(*draws.shape[:-1], 2, -1).mean(-1), -1, -2))
            return np.where(is_alive[level, first:last], np.concatenate(blocks, -1), 0)

        studied = means(0, 0, _STUDIED, True)
        halves = np.concatenate(
            [studied[:, :1], *[means(0, _STUDIED, None, False) for _ in states[0, _STUDIED:][:1]]], -1
        )[-1, 0]
        if not np.isfinite(halves).all():
            raise SolverError(
                "Nested paths became NaN or infinite. If a component cannot go below 0, declare it in nonnegative."
            )
        fine = halves.mean(0)
        whole = studied.mean(2)
        moved = means(1, 0, _STUDIED, False)[-1, 0].mean(0)
        errors = {NESTED_STEPS: paired_distance(*whole[-1]), TIME_STEP: paired_distance(whole[-1, 0], moved)}
        if len(whole) > 1:
            errors[HORIZON_CUT] = 3 * paired_distance(whole[-1, 0], whole[-2, 0])
        if not np.ptp(states[0], axis=0).any() and is_alive[0].all():  # all paths serve the one state
            return Values(0 * fine + fine.mean(), errors | {NESTED_PATHS: 2 * fine.std() / len(fine) ** 0.5})
        # A blur moves a smooth law by its variance, and an atom by its deviation, which is the slower.
        blur = abs(np.sort(halves) - np.sort(fine)).mean()
        return Values(fine, errors | {NESTED_PATHS: min(1.5 * blur, abs(halves[0] - halves[1]).mean() / 2)})

    def grown(self, sizes: Sizes, excess: Mapping[str, float], damping: float) -> Sizes:
        return grown_sizes(sizes, excess, damping, path_order=_BLUR_ORDER)

    def _share(self, t: float) -> float:
        problem = self._task.problem
        return 1.0 if problem.horizon is None else (problem.horizon - t) / (span_of(problem, None) or 1)

    def _steps(self, sizes: Sizes, t: float) -> int:
        """A multiple of 16, so that every time has a Sobol bridge of one of few sizes."""
        steps = sizes.steps
        return min(16 * max(math.ceil(steps * self._share(t) / 16), 1), steps)


# Both have `first` sizes, `seconds`, `grown` sizes, and the values `at` some states. Those states have the axes
# `[level, path]`, where the levels are the fine paths and the coarse ones.
RemainingReturn = FromAGrid | FromNestedPaths
