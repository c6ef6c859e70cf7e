"""The mean return from its own linear equation, which a grid solves far sooner than the whole law.

The equation is `-∂V/∂t = (L - β) V + r`, and `pde.marching.means` solves it. A run does so at five *levels* of nodes
and steps. They give Richardson's extrapolation of the mean, and the errors of both sizes. The whole law is solved for
once, coarsely, and is then adjusted to have that mean. Sensitivities and future values use the same levels.
"""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide
from sdeprob._runtime.progress import OnProgress, no_progress
from sdeprob.accuracy.error_rules import richardson_factor
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.growth import MOST_STEP_GROWTH, grown_sizes
from sdeprob.accuracy.halving import MOST_BYTES, Cost, Halving
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import MEAN, Errors, ErrorSource, Shifts, Solution
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.marching import Grid, means
from sdeprob.pde.payouts import MOST_DRAWS
from sdeprob.pde.starts import ended_laws, place
from sdeprob.problem.problem import FullProblem
from sdeprob.solvers.grid_solution import REGION, nearest_kept_time
from sdeprob.solvers.hjb.method import cdf_estimator, has_dense_factors

NODES = ErrorSource("nodes", "nodes")
STEPS = ErrorSource("steps", "steps")

_DIVISORS = ((1, 1), (2, 1), (4, 1), (2, 2), (2, 4))  # by which the nodes and the steps are divided, at each level
_FIRST_NODES = {1: 192, 2: 64}  # along each axis, by the dimension
_FIRST_STEPS = 48
_FEWEST_NODES = 8  # at any level
_CELLS_FACTOR = 3  # on the coarse law's cells, for a law whose tails are compared with steered paths
_LAW_TOL = 0.02  # the tolerance that sets the sizes of the coarse law
_ROUNDING = 1e-12  # a law whose mean is off by less than this share of its size is not moved


class MeanTable(NamedTuple):
    """The mean return on one grid.

    Attributes:
        grid: It is `None` if every start has ended.
        values: The mean return from each node, at each of the grid's kept times.
    """

    problem: FullProblem
    grid: Grid | None
    values: Float[np.ndarray, "kept node"]

    @classmethod
    def on(cls, problem: FullProblem, grid: Grid | None) -> "MeanTable":
        """Solves the problem on a grid, which may have been made for the same problem with other parameters.

        Sensitivities use that: finite differences on one mesh are not disturbed by a mesh that moves with a parameter.
        """
        if grid is None:
            return cls(problem, None, np.zeros(0))
        if grid.problem is not problem:
            grid = dataclasses.replace(grid, problem=problem)
        return cls(problem, grid, means(grid))

    def at(self, states: Float[Array, "state d"], t: float) -> Float[np.ndarray, " state"]:
        """Returns the mean return from each state at time `t`. A state that has ended gets the mean of its payment.

        It reads the kept time that is nearest to `t`, and does not interpolate in time. With no grid, every state must
        have ended.
        """
        placed = place(self.problem, np.asarray(states), np.full(len(states), t))
        # `paid` is what a reflector pays for pushing a state back inside. An `ending` is negative if the path goes on.
        values = placed.paid.copy()
        for ending in np.unique(placed.ending):
            has_this_ending = placed.ending == ending
            points = placed.points[has_this_ending]
            if ending >= 0:
                values[has_this_ending] += ended_laws(self.problem, int(ending), t, points, MOST_DRAWS).mean()
            elif self.grid is not None:
                at_nodes = self.values[nearest_kept_time(self.grid, t)]
                values[has_this_ending] += self.grid.interpolation(points) @ at_nodes
        return values


def richardson_mean(values: Float[np.ndarray, "level ..."]) -> tuple[Float[np.ndarray, "..."], Errors]:
    """Returns Richardson's extrapolation of the values at the five levels, and the errors of the finest level.

    Both sizes have order 2. So halving both makes the error four times as large, and the extrapolation is
    `finest + (finest - both_halved) / 3`. The errors are in the values' own units.
    """
    finest, half_nodes, quarter_nodes, both_halved, quarter_steps = values
    errors: Errors = {
        NODES: _error_of_finest(finest, half_nodes, quarter_nodes),
        # The steps are varied at half the nodes, which is cheaper. Their error is taken not to depend on the nodes.
        STEPS: _error_of_finest(half_nodes, both_halved, quarter_steps),
    }
    return finest + (finest - both_halved) / 3, errors


def _error_of_finest(finest: np.ndarray, halved: np.ndarray, quartered: np.ndarray) -> np.ndarray:
    """Returns the error that a size causes, from the values at that size, at half of it and at a quarter of it.

    At order 2 each change is a quarter of the one before. Where it is over a third, or has the other sign, the order is
    taken to be 1.
    """
    change = finest - halved
    earlier_change = halved - quartered
    has_order_two = change * earlier_change >= 3 * change**2
    by_change = abs(change) * np.where(has_order_two, richardson_factor(2), richardson_factor(1))
    # Two levels can agree by chance, so the error is at least what the earlier change predicts at order 2.
    by_earlier_change = richardson_factor(2) * abs(earlier_change) / 4
    return np.maximum(by_change, by_earlier_change)


@dataclasses.dataclass(eq=False)
class MeanEstimator(Estimator):
    """The estimator of `HJB` for `target=sp.Mean()`. Its `nodes` and `steps` are those of the mean's equation.

    Attributes:
        law_estimator: It gives the coarse law, and the plan from which all grids are made.
    """

    def __post_init__(self) -> None:
        self.law_estimator = cdf_estimator(self.given, self.task._replace(tol=_LAW_TOL, target=None, bound=None))
        self._coarse_solution: Solution | None = None  # which the first run finds, and later runs keep

    @cached_property
    def _sizes_of_the_law(self) -> dict[str, Size]:
        """The sizes of the whole law, with their usual first values, by name."""
        return {size.name: size for size in self.law_estimator.method.sizes}

    @cached_property
    def _halving(self) -> Halving:
        """The rule by which the nodes and the steps grow. Its levels go unused, since the mean has its own."""
        nodes = self._sizes_of_the_law["nodes"]._replace(first=_FIRST_NODES[self.task.problem.dimension])
        steps = self._sizes_of_the_law["steps"]
        if steps.first:  # a stationary problem has none
            steps = steps._replace(first=_FIRST_STEPS)
        return Halving(self, [nodes, steps], self._cost)

    def unsupported(self) -> str | None:
        """Returns the reason why a grid cannot take the task, or why the mean's would not fit in memory, if any."""
        return self.law_estimator.unsupported() or self._halving.unsupported()

    def first(self, budget: float) -> Sizes:
        """Returns the mean's first nodes and steps, with the cells of the coarse law if that needs any."""
        cells = self._sizes_of_the_law["cells"].first
        if cells:
            cells = count_of(self.given, "cells") or cells
        return self._halving.first().replace(cells=cells)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns the sizes, with the nodes and the steps grown as their errors ask, if that fits the budget."""
        return self._halving.finer(sizes, solution, budget)

    def grown(self, sizes: Sizes, excess: Mapping[str, float], damping: float) -> Sizes:
        """Returns what `grown_sizes` does, or the same sizes if those would not fit in memory.

        Sensitivities and future values call this in place of `finer`, since they judge errors of their own. `excess`
        and `damping` are as in `grown_sizes`.
        """
        most_growth = MOST_STEP_GROWTH ** (1 / self.task.problem.dimension)  # since `nodes` counts along each axis
        finer = grown_sizes(sizes, excess, damping, most_growth=most_growth)
        return finer if self._cost(finer).memory <= MOST_BYTES else sizes

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of the next run, which includes that of the coarse law if it is the first."""
        for_the_law = 0.0 if self._coarse_solution else self.law_estimator.seconds(self._coarse_sizes(sizes))
        return for_the_law + self.seconds_of_means(sizes)

    def seconds_of_means(self, sizes: Sizes) -> float:
        """Returns the nominal time of solving the mean's equation at all the levels."""
        return sum(self._cost(level).seconds for level in levels_of(sizes))

    def forecast(self) -> float:
        """Returns the nominal time of planning the grid, of the first run, and of later runs' solves of the mean."""
        first = self.first(np.inf)
        # Both the time of planning and the three further runs' worth of solves are empirical.
        planning = 0.1 * 4 ** (self.task.problem.dimension - 1)
        return planning + self.seconds(first) + 3 * self.seconds_of_means(first)

    def _cost(self, sizes: Sizes) -> Cost:
        """Returns the time and the memory of one solve of the mean's equation. The coefficients are empirical."""
        problem = self.task.problem
        step_factor, dates, kept_times = self.law_estimator.work.in_time
        landings, _ = self.law_estimator.work.jump_terms(sizes.nodes)
        nodes = sizes.nodes**problem.dimension
        linear_solves = 2 * sizes.steps * step_factor if sizes.steps else 1  # a step of SDIRK2 has two stages
        chains = linear_solves if problem.between_dates().reads("t") else 1
        # The LU factors have about so many entries for each node.
        entries = 6 * nodes if has_dense_factors(problem) else 4 * sizes.nodes ** ((problem.dimension - 1) / 2)

        building = chains * (3e-3 + 2e-6 * (nodes + landings)) + dates * (3e-3 + 5e-6 * nodes)
        factorising = max(chains, 1 + dates) * 1e-7 * nodes * min(entries, 60)
        solving = linear_solves * (1e-4 + 3e-9 * nodes * min(entries, sizes.nodes))
        return Cost(building + factorising + solving, 8 * nodes * (40 * entries + kept_times + 200))

    def grids(self, sizes: Sizes) -> tuple[list[Grid | None], Errors]:
        """Returns the grid of each level, and the errors that all the levels share, in the return's units.

        Each grid is `None` if every start has ended.
        """
        plan = self.law_estimator.plan
        if plan is None:
            return [None] * len(_DIVISORS), {}
        grids, cut_errors = zip(*(plan.grid(level.nodes, level.steps) for level in levels_of(sizes)), strict=True)
        shared = self.law_estimator.shared_errors(sizes, grids[0], plan) | {REGION: cut_errors[0]}
        # The smallest scale turns the plan's errors into the return's units, as `GridEstimator._solve_levels` explains.
        scale = plan.pilot.scales.min()
        return list(grids), {source: error * scale for source, error in shared.items()}

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Returns the coarse law, adjusted to the extrapolated mean. The mean's errors are in `target_errors`."""
        task = self.task
        grids, shared_errors = self.grids(sizes)
        if self._coarse_solution is None:
            self._coarse_solution = self.law_estimator.run(self._coarse_sizes(sizes), report)
        coarse = self._coarse_solution

        t0 = float(task.problem.t0)
        by_level = np.array([MeanTable.on(task.problem, grid).at(task.starts, t0) for grid in grids])
        mean, errors = richardson_mean(by_level)
        # Adding `0 * mean` gives it an entry for each start. The other shared errors arrive among the coarse law's
        # faults.
        errors[REGION] = shared_errors.get(REGION, 0.0) + 0 * mean
        law = _with_mean(coarse.law, mean)
        shifts = _shifts_given_the_mean(coarse, law, errors)

        # The coarse law's own errors no longer count, except for the faults that no size mends, which have advice.
        faults = {source: error for source, error in coarse.errors.items() if source.advice and source is not REGION}
        # With no faults, an error of 0 at each start keeps the errors from being empty.
        return Solution(law, faults or {MEAN: 0 * by_level[0]}, lambda: shifts, target_errors=errors)

    def finer_law(self, sizes: Sizes, budget: float) -> QuantileFunction | None:
        """Returns the whole law on the mean's own grid, or `None` if the budget is too small for that.

        Its tails show what that grid sees, whereas those of the coarse law may be off by more than the mean's error.
        """
        sizes = sizes.replace(cells=sizes.cells and _CELLS_FACTOR * sizes.cells)
        if self.law_estimator.seconds(sizes) > budget:
            return None
        return self.law_estimator.run(sizes, no_progress).law

    def _coarse_sizes(self, sizes: Sizes) -> Sizes:
        """Returns the sizes for the whole law, which are no finer than its usual first ones."""
        for name in ("nodes", "steps"):
            usual = self._sizes_of_the_law[name].first
            sizes = sizes.replace(**{name: min(sizes[name], usual) if usual else None})
        return sizes


def levels_of(sizes: Sizes) -> list[Sizes]:
    """Returns the sizes of the five levels, in the order in which `richardson_mean` takes their values."""
    levels = []
    for node_divisor, step_divisor in _DIVISORS:
        nodes = max(sizes.nodes // node_divisor, _FEWEST_NODES)
        steps = max(sizes.steps // step_divisor, 1) if sizes.steps else None
        levels.append(sizes.replace(nodes=nodes, steps=steps))
    return levels


def _with_mean(law: QuantileFunction, mean: Float[np.ndarray, " start"]) -> QuantileFunction:
    """Returns the laws, changed so as to have these means.

    The mass at the level `u` is multiplied by `1 + tilt (u - ½)`, which leaves atoms where they are. The tilt is at
    most 1 either way, so that each mass keeps between half and 1.5 times its size. The law is shifted only by what that
    cannot do, since a shift moves the atoms and the ends of the support, which may be exact.
    """
    centred_levels = law.edges[:, :-1] + law.mass / 2 - 0.5
    # The mean is linear in the tilt, with this slope. Subtracting the median changes only the rounding.
    mean_per_tilt = (law.mass * centred_levels * (law.middle - law.median()[:, None])).sum(-1)
    tilt = np.clip(divide(mean - law.mean(), mean_per_tilt), -1, 1)[:, None]
    # The new level of an edge at `u` is the integral of `1 + tilt (v - ½)` over `v` from 0 to `u`.
    tilted = law._replace(edges=law.edges - tilt * law.edges * (1 - law.edges) / 2)

    remainder = mean - tilted.mean()
    is_significant = abs(remainder) > _ROUNDING * (abs(mean) + law.spread())
    return tilted.shifted(np.where(is_significant, remainder, 0))


def _shifts_given_the_mean(coarse: Solution, law: QuantileFunction, mean_errors: Errors) -> Shifts:
    """Returns how far each source of error may have moved each cell of the coarse law, now that its mean is known.

    Each source's shifts are centred so that they leave the mean alone. The mean's own error shifts all the cells alike.
    """
    shifts: Shifts = {}
    for source, shift in coarse.shifts().items():
        shifts[source] = shift - (shift * law.mass[:, None]).sum(-1, keepdims=True)
    mean_error = np.asarray(sum(mean_errors.values()))
    shifts[MEAN] = np.broadcast_to(mean_error[:, None, None], law.low[:, None].shape)
    return shifts
