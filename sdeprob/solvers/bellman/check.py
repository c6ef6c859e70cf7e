"""Checking a solve on scattered states against Monte Carlo, since two random bases may well miss the same thing."""

import math
from functools import cached_property
from typing import Any

import jax
import numpy as np

from sdeprob._runtime.arrays import Array, namespace, root
from sdeprob._runtime.compiling import jit
from sdeprob.accuracy.estimator import Outcome, S
from sdeprob.accuracy.halving import Halving
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.sizes import count_of, resized
from sdeprob.accuracy.solution import Errors, ErrorSource, Solution
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.quantiles import QuantileFunction, relative, wasserstein
from sdeprob.laws.statistics import may_lack_variance
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import simulate_traced
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.time_grid import FIRST_PAIRS, TimeGrid
from sdeprob.solvers.monte_carlo.saved import observe
from sdeprob.solvers.reference import Reference, reference_for

CHECK = ErrorSource("miss of Monte Carlo", "basis")
# of the reference: as shares of the task's; loose enough to show a tail
_TOLERANCE = 0.6
_LOOSEST = 0.02
_BUDGET = 0.3
# of its estimated error: its usual true error; the least miss that it could show
_TYPICAL = 0.75
_UNRESOLVED = 0.4
_UNCHECKED = 1.25  # the worst start may miss by more than those that are checked
_TRACED_PATHS = 4096
_TRACED_LIFETIMES = 8
# the least mass of an atom; the spreads that such a mass covers across a gap
_ATOM = 0.003
_GAP = 0.4
_NODES = 16  # for each function of the basis
_PROGRESS = 0.85  # the factor by which two refinements must lower the error


class Checked(Halving[S]):
    """Its solver has the sizes `basis` and `nodes`. The second follows the first, unless it is given."""

    nodes_each: int = _NODES
    fewest_nodes: int = 4096
    floor: Array = 0.0  # the error that the last check left at a start that it did not see

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self.budget = DEFAULT_BUDGET
        self._errors = list[float]()

    def solve(self, budget: float, progress: bool | None) -> Outcome:
        self.budget = budget
        return super().solve(budget, progress)

    def nodes(self, solver: S) -> int:
        return count_of(self.given, "nodes") or max(self.nodes_each * count_of(solver, "basis"), self.fewest_nodes)

    def most_functions(self) -> float:
        return max(count_of(self.given, "nodes") // 6, 4) if count_of(self.given, "nodes") else math.inf

    def first(self, budget: float) -> S:
        self.require_fixed([*self.first_sizes(), "nodes"])
        return resized(solver := super().first(budget), {"nodes": self.nodes(solver)})

    def grown(self, name: str, count: int, factor: float) -> int:
        """By doubling, so that sizes recur and their programs are compiled once."""
        if name == "basis":
            return int(max(min(2 * count, self.most_functions()), count))
        return count * (2 if factor < 3 else 4)

    def finer(self, solver: S, solution: Solution, budget: float) -> S | None:
        self._errors.append(solution.error.max())
        if len(self._errors) > 2 and not self._errors[-1] < _PROGRESS * self._errors[-3]:
            return None
        finer = super().finer(solver, solution, budget)
        return finer and resized(finer, {"nodes": self.nodes(finer)})

    @cached_property
    def reference(self) -> Reference:
        """At the start nearest to the middle of them all, at the furthest, and at the two that pay least and most."""
        task = self.task
        away = (relative(abs(task.starts - task.starts.mean(0)), task.starts.std(0)) ** 2).sum(1)
        with jax.enable_x64(True):
            paid = np.asarray(_paid(task.problem, task.starts[:4096])) if len(away) > 4 else np.arange(len(away))
        rows = np.array([away.argmin(), away.argmax(), paid.argmin(), paid.argmax()]) if len(away) > 4 else paid
        return reference_for(task, min(_TOLERANCE * task.tol, _LOOSEST), _BUDGET * self.budget, rows)

    def checked_laws(self, rate: Array) -> tuple[np.ndarray, QuantileFunction, Array]:
        """Some rows of the starts, their laws by Monte Carlo, and the errors of those."""
        if not self.task.is_traced:
            return self.reference[:3]
        rows = np.unique([0, len(self.task.starts) - 1])
        problem, starts, rate = jax.lax.stop_gradient((self.task.problem, self.task.starts[rows], rate))
        span = _TRACED_LIFETIMES / rate if problem.horizon is None else problem.horizon - problem.t0
        grid = TimeGrid.graded(span, 8 * FIRST_PAIRS, 4.0 if problem.horizon is None else 1.0)
        simulation = Simulation(problem, grid, NoiseSource(~self.task.key), grid.pairs[None])
        draws = simulate_traced(simulation, starts, _TRACED_PATHS, Platen(), observe).value[0]
        fine, coarse = map(from_draws, draws)
        return (
            rows,
            fine,
            relative(1.5 * fine.sampling_distance(_TRACED_PATHS) + wasserstein(fine, coarse) / 2, fine.scale()),
        )

    def with_check(self, law: QuantileFunction, errors: Errors, checked: tuple[Any, ...]) -> Errors:
        """With whatever the worst checked start misses by, beyond what the other sources and chance explain."""
        (rows, reference, noise) = checked
        xp = namespace(law, checked)
        distance = relative(
            wasserstein(jax.lax.stop_gradient(law).map(lambda array: array[rows]), reference), reference.scale()
        )
        miss = root(distance**2 - (_TYPICAL * noise) ** 2)
        known = xp.stack(list(errors.values())).sum(0)
        is_checked = np.isin(np.arange(law.batch_shape[0]), rows)
        # Paths at fixed sizes are too few to vouch for a small error, so they only show a clear miss.
        least, clear = (0, 1.3 * noise) if self.task.is_traced else (_UNRESOLVED * noise.max(), 0)
        unexplained = xp.where((miss > known[rows]) & (distance > clear), miss, 0).max()
        self.floor = xp.maximum(_UNCHECKED * unexplained, least)
        floor = xp.where(is_checked, xp.maximum(unexplained, least), self.floor)
        return errors | {CHECK: xp.where(known < floor, floor - xp.minimum(known, floor), 0)}


def irregularities(law: QuantileFunction) -> dict[str, Array]:
    """Whether any of the laws has each of these."""
    levels = np.arange(0.001, 1, _ATOM / 2)
    quantiles = law.quantile(law.for_each_law(levels))
    steps = quantiles[:, 2:] - quantiles[:, :-2]
    is_central = abs(levels[1:-1] - 0.5) < 0.47
    return {
        "an atom": (steps == 0).any(),
        "a gap": (steps[:, is_central] > _GAP * law.spread()[:, None]).any(),
        "a heavy tail": may_lack_variance(law, None).any(),
    }


@jit
def _paid(problem: Any, starts: Array) -> Array:
    def at(x: Array) -> Array:
        point = problem.confined(problem.point(problem.t0, x))
        return problem.reward(point) + (
            0 if problem.terminal is None else problem.terminal.draw(point, np.zeros(2, np.uint32))
        )

    return jax.vmap(at)(starts)
