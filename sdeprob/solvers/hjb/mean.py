"""The mean return from its own linear equation, which a grid solves far sooner than the whole law."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.error_rules import richardson_factor
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.growth import MOST_STEP_GROWTH, grown_sizes
from sdeprob.accuracy.halving import MOST_BYTES, Cost, Halving
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import MEAN, Errors, ErrorSource, Solution
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.marching import Grid, means
from sdeprob.pde.starts import ended_laws, place
from sdeprob.problem.problem import FullProblem
from sdeprob.solvers.grid_solution import REGION
from sdeprob.solvers.hjb.method import cdf_estimator

NODES = ErrorSource("nodes", "nodes")
STEPS = ErrorSource("steps", "steps")
_DIVISORS = ((1, 1), (2, 1), (4, 1), (2, 2), (2, 4))  # of the nodes and the steps, at each level
_FIRST = {1: 192, 2: 64}  # nodes, by dimension
_FEWEST_NODES = 8
_FIRST_STEPS = 48
_LAW_TOL = 0.02  # for the first sizes of the law itself


class MeanTable(NamedTuple):
    """The mean return on one grid. It needs none if every start has ended."""

    problem: FullProblem
    grid: Grid | None
    values: np.ndarray  # [kept time, node]

    @classmethod
    def on(cls, problem: FullProblem, grid: Grid | None) -> "MeanTable":
        grid = grid if grid is None or grid.problem is problem else dataclasses.replace(grid, problem=problem)
        return cls(problem, grid, np.zeros(0) if grid is None else means(grid))

    def at(self, states: np.ndarray, t: float) -> np.ndarray:
        placed = place(self.problem, states, np.full(len(states), t))
        values = placed.paid.copy()
        for ending in np.unique(placed.ending):
            points = placed.points[own := placed.ending == ending]
            if ending >= 0:
                values[own] += ended_laws(self.problem, int(ending), t, points, draws=2**17).mean()
            elif self.grid is not None:
                values[own] += self.grid.interpolation(points) @ self.values[abs(self.grid.kept_times - t).argmin()]
        return values


def extrapolated(values: np.ndarray) -> tuple[np.ndarray, Errors]:
    """Richardson's value from those at each level, on the first axis, with the errors of the finest level."""

    def error(change: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """The third level shows an order below 2, and guards against two levels that agree by chance."""
        is_regular = change * earlier >= 3 * change**2
        return np.maximum(
            abs(change) * np.where(is_regular, richardson_factor(2), richardson_factor(1)), abs(earlier) / 8
        )

    fine, half, quarter, longer, longest = values
    errors = {NODES: error(fine - half, half - quarter), STEPS: error(half - longer, longer - longest)}
    return fine + (fine - longer) / 3, errors


@dataclasses.dataclass(eq=False)
class MeanEstimator(Estimator):
    """Its nodes and steps are those of the mean. The law is solved once, coarsely, and weighed to have that mean."""

    def __post_init__(self) -> None:
        self.whole = cdf_estimator(self.given, self.task._replace(tol=_LAW_TOL, target=None, bound=None))
        self._law: Solution | None = None

    @cached_property
    def _sizes_of_the_law(self) -> dict[str, Size]:
        return {size.name: size for size in self.whole.method.sizes}

    @cached_property
    def _halving(self) -> Halving:
        """It serves only to grow the sizes, since the mean has levels of its own."""
        nodes = self._sizes_of_the_law["nodes"]._replace(first=_FIRST[self.task.problem.dimension])
        steps = self._sizes_of_the_law["steps"]
        return Halving(self, [nodes, steps._replace(first=steps.first and _FIRST_STEPS)], self.cost)

    @property
    def most_growth(self) -> float:
        """The largest factor by which the nodes or the steps may grow from one run to the next."""
        return MOST_STEP_GROWTH ** (1 / self.task.problem.dimension)

    def unsupported(self) -> str | None:
        return self.whole.unsupported() or self._halving.unsupported()

    def first(self, budget: float) -> Sizes:
        cells = self._sizes_of_the_law["cells"].first
        return self._halving.first().replace(cells=cells and (count_of(self.given, "cells") or cells))

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        return self._halving.finer(sizes, solution, budget)

    def cost(self, sizes: Sizes) -> Cost:
        problem = self.task.problem
        (each, dates, kept) = self.whole.work.in_time
        side = sizes.nodes
        nodes = side**problem.dimension
        solves = 2 * (sizes.steps or 0) * each or 1
        chains = solves if problem.between_dates().reads("t") else 1
        fill = (
            6 * nodes
            if any(jump.size.is_random for jump in problem.jumps)
            else 4 * side ** (problem.dimension / 2 - 0.5)
        )
        seconds = chains * (3e-3 + 2e-6 * (nodes + self.whole.work.jump_terms(side)[0])) + dates * (3e-3 + 5e-6 * nodes)
        seconds += max(chains, 1 + dates) * 1e-7 * nodes * min(fill, 60) + solves * (
            1e-4 + 3e-9 * nodes * min(fill, side)
        )
        return Cost(seconds, 8 * nodes * (40 * fill + kept + 200))

    def seconds(self, sizes: Sizes) -> float:
        law = 0.0 if self._law else self.whole.seconds(self._coarse(sizes))
        return law + self.seconds_of_means(sizes)

    def seconds_of_means(self, sizes: Sizes) -> float:
        return sum(self.cost(one).seconds for one in self._levels(sizes))

    def forecast(self) -> float:
        first = self.first(np.inf)
        return 0.1 * 4 ** (self.task.problem.dimension - 1) + self.seconds(first) + 3 * self.seconds_of_means(first)

    def grids(self, sizes: Sizes) -> tuple[list[Grid | None], Errors]:
        """One for each level, and the errors that all levels share, in the return's units."""
        if (plan := self.whole.plan) is None:
            return [None] * len(_DIVISORS), {}
        found = [plan.grid(one.nodes or 0, one.steps) for one in self._levels(sizes)]
        shared = self.whole.shared_errors(sizes, found[0][0], plan) | {REGION: found[0][1]}
        return [grid for grid, _ in found], {source: one * plan.pilot.scales.min() for source, one in shared.items()}

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        task = self.task
        (grids, shared) = self.grids(sizes)
        coarse = self._law = self._law or self.whole.run(self._coarse(sizes), report)
        values = np.array([MeanTable.on(task.problem, grid).at(task.starts, float(task.problem.t0)) for grid in grids])
        mean, errors = extrapolated(values)
        law = _with_mean(coarse.law, mean)
        errors = errors | {REGION: shared.get(REGION, 0.0) + 0 * mean}
        # The mean is now known, so what each source may have moved it by is replaced by its own error.
        shifts = {
            source: shift - (shift * law.mass[:, None]).sum(-1, keepdims=True)
            for source, shift in coarse.shifts().items()
        }
        shifts[MEAN] = np.broadcast_to(sum(errors.values())[:, None, None], law.low[:, None].shape)  # type: ignore[index]
        flags = {source: error for source, error in coarse.errors.items() if source.advice and source is not REGION}
        return Solution(law, flags or {MEAN: 0 * values[0]}, lambda: shifts, of_the_target=errors)

    def grown(self, sizes: Sizes, excess: Mapping[str, float], damping: float) -> Sizes:
        """Returns what `grown_sizes` does, or the same sizes if those would not fit in memory."""
        finer = grown_sizes(sizes, excess, damping, most_growth=self.most_growth)
        return finer if self.cost(finer).memory <= MOST_BYTES else sizes

    def _levels(self, sizes: Sizes) -> list[Sizes]:
        levels = []
        for node_divisor, step_divisor in _DIVISORS:
            steps = sizes.steps and max(sizes.steps // step_divisor, 1)
            levels.append(sizes.replace(nodes=max(sizes.nodes // node_divisor, _FEWEST_NODES), steps=steps))
        return levels

    def _coarse(self, sizes: Sizes) -> Sizes:
        """Returns the sizes for the whole law, which are no finer than its usual first ones."""
        usual = {name: self._sizes_of_the_law[name].first for name in ("nodes", "steps")}
        return sizes.replace(**{name: count and min(sizes[name], count) for name, count in usual.items()})


def _with_mean(law: QuantileFunction, mean: np.ndarray) -> QuantileFunction:
    """Masses are tilted, which leaves atoms where they are. Cells move only by what a mild tilt cannot do."""
    ranks = law.edges[:, :-1] + law.mass / 2 - 0.5
    slope = (law.mass * ranks * (law.middle - law.median()[:, None])).sum(-1)
    tilt = np.clip(divide(mean - law.mean(), slope), -1, 1)[:, None]
    tilted = law._replace(edges=law.edges - tilt * law.edges * (1 - law.edges) / 2)
    left = mean - tilted.mean()
    return tilted.shifted(np.where(abs(left) > 1e-12 * (abs(mean) + law.spread()), left, 0))
