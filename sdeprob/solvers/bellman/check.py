"""Checking a solve on scattered states against Monte Carlo, since two random bases may well miss the same thing."""

import dataclasses
from functools import cached_property
from typing import Any

import jax
import numpy as np

from sdeprob._runtime.arrays import Array, namespace
from sdeprob._runtime.compiling import jit
from sdeprob.accuracy.error_rules import distance_beyond_chance
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solution import Errors, ErrorSource, Task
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


@dataclasses.dataclass(eq=False)
class MonteCarloCheck:
    """Paths are simulated once, when they are first needed, within a share of the `budget` that is set by then."""

    task: Task
    budget: float = DEFAULT_BUDGET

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

    def with_check(self, law: QuantileFunction, errors: Errors, checked: tuple[Any, ...]) -> tuple[Errors, Array]:
        """Adds whatever the worst checked start misses by, beyond what the other sources and chance explain.

        It also returns the least error that is left at a start which the check did not see.
        """
        (rows, reference, noise) = checked
        xp = namespace(law, checked)
        distance = relative(
            wasserstein(jax.lax.stop_gradient(law).map(lambda array: array[rows]), reference), reference.scale()
        )
        miss = distance_beyond_chance(distance, _TYPICAL * noise)
        known = xp.stack(list(errors.values())).sum(0)
        is_checked = np.isin(np.arange(law.batch_shape[0]), rows)
        # Paths at fixed sizes are too few to vouch for a small error, so they only show a clear miss.
        least, clear = (0, 1.3 * noise) if self.task.is_traced else (_UNRESOLVED * noise.max(), 0)
        unexplained = xp.where((miss > known[rows]) & (distance > clear), miss, 0).max()
        elsewhere = xp.maximum(_UNCHECKED * unexplained, least)
        floor = xp.where(is_checked, xp.maximum(unexplained, least), elsewhere)
        return errors | {CHECK: xp.where(known < floor, floor - xp.minimum(known, floor), 0)}, elsewhere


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
