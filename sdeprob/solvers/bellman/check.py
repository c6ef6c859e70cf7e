"""Checking a solve on scattered states against Monte Carlo, since two random bases may well miss the same thing.

Monte Carlo runs at a few of the starts: first at the most central and the most remote, and after a solve at those whose
own estimate of error is worst. If the solve misses it by more than that estimate and Monte Carlo's own error explain,
the error at every start is raised to that miss. The first laws also show whether the return has an atom, a gap or a
heavy tail.
"""

import dataclasses
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob._runtime.host_or_compiled import held_constant
from sdeprob.accuracy.error_rules import distance_beyond_chance
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solution import Errors, ErrorSource, Task
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.quantiles import QuantileFunction, concatenated, relative, wasserstein
from sdeprob.laws.statistics import may_lack_variance
from sdeprob.laws.tails import tails_of
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import simulate_traced
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.time_grid import FIRST_PAIRS, TimeGrid
from sdeprob.solvers.monte_carlo.planning import TRACED_LIFETIMES
from sdeprob.solvers.monte_carlo.saved import observe
from sdeprob.solvers.reference import Reference, reference_for

STEP_GROWTH = 4.0  # with no horizon, the last step in time is this many times as long as the first

MISS = ErrorSource("miss of Monte Carlo", "basis")

ALL_CHECKED = 4  # starts, up to which the first look takes them all
_WORST_STARTS = 2  # that are checked after a solve
_MOST_LOOKS = 3
_NEARLY_CONVERGED = 2  # tolerances, of a solve whose worst starts are worth checking
_TOLERANCE_SHARE = 0.6  # Monte Carlo's tolerance, as a share of the task's
_LOOSEST_TOLERANCE = 0.02  # of Monte Carlo, which must draw enough paths to show a tail
_CLOSER_SHARE = 0.4  # of that tolerance, where a miss is confirmed
_BUDGET_SHARE = 0.05  # of the task's budget, that Monte Carlo may take for each start

_TYPICAL_NOISE = 0.75  # Monte Carlo's usual true error, as a share of its estimated error
_LARGEST_NOISE = 2  # the same, at the most
_LEAST_VISIBLE_MISS = 0.4  # the least miss that Monte Carlo could show, as a share of its estimated error
_UNCHECKED_FACTOR = 1.25  # the worst start may miss by this many times as much as those that are checked

# Under `jit` no size can be chosen, so the check has fixed ones.
_TRACED_PATHS = 4096
_TRACED_STEPS = 8 * FIRST_PAIRS
_SAMPLING_MARGIN = 1.5  # the sampling error that those paths are charged with, over their typical one
_CLEAR_MISS = 1.3  # the least distance that they count as a miss, over their estimated error

_LEAST_HEAVY_INDEX = 0.42
_LEAST_ATOM = 0.003  # the least probability that counts as an atom
_LEAST_GAP = 0.4  # in spreads; a law has a gap where the probability `_LEAST_ATOM` covers more than this
_CENTRAL_LEVELS = 0.47  # gaps are sought within this of the median's level, since any tail is sparse


class CheckedLaws(NamedTuple):
    """The laws by Monte Carlo at some `rows` of the task's starts, and the estimated `errors` of those laws."""

    rows: Int[np.ndarray, " checked"]
    laws: QuantileFunction
    errors: Float[Array, " checked"]


class Correction(NamedTuple):
    """What the check makes of any other start's error: it multiplies that by `growth`, and raises it to `floor`."""

    floor: Float[Array, ""]
    growth: Float[Array, ""]


@dataclasses.dataclass(eq=False)
class MonteCarloCheck:
    """The check of one task. The paths from a start are simulated once, and serve all runs.

    Attributes:
        budget: That of the whole solve, in nominal seconds. The estimator sets it before the paths are needed.
        searches: As in `reference_for`.
    """

    task: Task
    budget: float = DEFAULT_BUDGET
    searches: bool = True

    def __post_init__(self) -> None:
        self._later_looks: list[Reference] = []
        self._closer_looks: dict[int, Reference] = {}  # by row

    @cached_property
    def reference(self) -> Reference:
        """Monte Carlo's solution at the first starts that are checked. The task must not be traced."""
        return self._look_at(_first_rows(self.task))

    def _look_at(self, rows: Int[np.ndarray, " checked"], share: float = 1.0) -> Reference:
        tolerance = share * min(_TOLERANCE_SHARE * self.task.tol, _LOOSEST_TOLERANCE)
        return reference_for(
            self.task, tolerance, _BUDGET_SHARE * max(len(rows), 2) * self.budget, rows, searches=self.searches
        )

    def checked_laws(self, rate: Array, errors: Errors) -> CheckedLaws:
        """Returns the laws by Monte Carlo, with those at the starts whose `errors` are worst if it may matter.

        Under `jit` the discount `rate` sets how long paths are followed.
        """
        if self.task.is_traced:
            return _traced_laws(self.task, rate)
        looks = [self.reference, *self._later_looks]
        total = np.sum(list(errors.values()), 0)
        worst = np.setdiff1d(np.argsort(-total)[:_WORST_STARTS], np.concatenate([look.rows for look in looks]))
        is_telling = self.reference.errors.max() < self.task.tol  # rougher paths could not overturn the verdict
        is_near = total.max() <= _NEARLY_CONVERGED * self.task.tol
        if len(worst) and len(looks) < _MOST_LOOKS and is_telling and is_near:
            self._later_looks.append(self._look_at(worst))
            looks.append(self._later_looks[-1])
        rows = np.concatenate([look.rows for look in looks])
        laws = concatenated([look.laws for look in looks])
        return CheckedLaws(rows, laws, np.concatenate([look.errors for look in looks]))

    def confirmed(self, law: QuantileFunction, errors: Errors, checked: CheckedLaws) -> CheckedLaws:
        """Returns the checked laws, with more paths at any start whose miss would be all that fails the solve.

        Monte Carlo's noise is over half the tolerance, so it often carries a small true error beyond that. Where all
        the starts are checked, a miss is not magnified for the others, and stands.
        """
        known = np.sum(list(errors.values()), 0)
        if len(known) <= ALL_CHECKED or known.max() > self.task.tol:
            return checked
        would_fail = _UNCHECKED_FACTOR * self.misses(law, known, checked) > self.task.tol
        is_affordable = checked.errors <= _TOLERANCE_SHARE * self.task.tol
        laws = [checked.laws.map(itemgetter([place])) for place in range(len(checked.rows))]
        their_errors = np.array(checked.errors)
        for place in np.flatnonzero(would_fail & is_affordable):
            row = int(checked.rows[place])
            if row not in self._closer_looks:
                self._closer_looks[row] = self._look_at(np.array([row]), _CLOSER_SHARE)
            closer = self._closer_looks[row]
            if closer.errors[0] < their_errors[place]:
                laws[place] = closer.laws
                their_errors[place] = closer.errors[0]
        return CheckedLaws(checked.rows, concatenated(laws), their_errors)

    def misses(self, law: QuantileFunction, known: Array, checked: CheckedLaws) -> Float[Array, " checked"]:
        """Returns the distance to Monte Carlo beyond its noise, or 0 where the `known` errors cover that."""
        law_at_rows = held_constant(law).map(lambda array: array[checked.rows])
        distance = relative(wasserstein(law_at_rows, checked.laws), checked.laws.scale())
        miss = distance_beyond_chance(distance, _TYPICAL_NOISE * checked.errors)

        is_unexplained = miss > known[checked.rows]
        if self.task.is_traced:
            # Paths at fixed sizes are too few to vouch for a small error, so they only show a clear miss.
            is_unexplained &= distance > _CLEAR_MISS * checked.errors
        else:
            # Where Monte Carlo has missed its own tolerance, its error alone could fail a right answer.
            is_accurate = checked.errors <= _TOLERANCE_SHARE * self.task.tol
            is_unexplained &= is_accurate | (distance > _LARGEST_NOISE * checked.errors)
        return namespace(miss).where(is_unexplained, miss, 0)

    def with_check(self, law: QuantileFunction, errors: Errors, checked: CheckedLaws) -> tuple[Errors, Correction]:
        """Returns the errors with one more source, and the correction that gives it to starts that are not checked.

        A miss at a start that had claimed to meet the tolerance raises every error to that miss. One at a start that
        was known to be poor shows only that the estimates are too small, so they all grow in that proportion.

        Unless the task is traced, an error that is too small for Monte Carlo to have shown is raised too, though never
        to the tolerance.
        """
        xp = namespace(law, checked)
        known = xp.stack(list(errors.values())).sum(0)
        misses = self.misses(law, known, checked)
        was_poor = known[checked.rows] > self.task.tol
        growth = xp.maximum(divide(misses * was_poor, known[checked.rows]).max(), 1)
        worst_miss = xp.where(was_poor, 0, misses).max()
        least_visible = 0.0
        if not self.task.is_traced:
            least_visible = min(_LEAST_VISIBLE_MISS * float(checked.errors.max()), _TOLERANCE_SHARE * self.task.tol)

        checked_floor = xp.maximum(worst_miss, least_visible)
        unchecked_floor = xp.maximum(_UNCHECKED_FACTOR * worst_miss, least_visible)
        is_checked = np.isin(np.arange(law.batch_shape[0]), checked.rows)
        least = xp.maximum(xp.where(is_checked, checked_floor, unchecked_floor), growth * known)
        return errors | {MISS: shortfall(known, least)}, Correction(unchecked_floor, growth)


def shortfall(known: Float[Array, " start"], least: Float[Array, " start"]) -> Float[Array, " start"]:
    """Returns the further source of error that raises the `known` total to `least`. Either may be infinite."""
    xp = namespace(known, least)
    return xp.where(known < least, least - xp.where(known < least, known, 0), 0)


def irregularities(law: QuantileFunction, paths: int = _TRACED_PATHS) -> dict[str, Array | np.bool]:
    """Returns whether any of some laws from so many paths has an atom, a gap or a heavy tail, keyed by those words.

    The generator form can hold none of these, so they decide whether it is tried and whether its result is trusted.
    """
    # An atom makes the quantile function flat, and a gap makes it steep. The intervals overlap by half, so an atom with
    # 1.5 times `_LEAST_ATOM` covers one of them wherever it lies among these levels.
    levels = np.arange(0.001, 1, _LEAST_ATOM / 2)
    quantiles = law.quantile(law.for_each_law(levels))
    widths = quantiles[:, 2:] - quantiles[:, :-2]  # of overlapping intervals, each with the probability `_LEAST_ATOM`
    is_central = np.abs(levels[1:-1] - 0.5) < _CENTRAL_LEVELS
    # A few quantiles alone often look heavy by chance, so a tail whose fitted index is well below a half is not.
    index = tails_of(law, paths).tail_index.max(-1)
    looks_light = (index != 0) & (index < _LEAST_HEAVY_INDEX)
    return {
        "an atom": (widths == 0).any(),
        "a gap": (widths[:, is_central] > _LEAST_GAP * law.spread()[:, None]).any(),
        "a heavy tail": (may_lack_variance(law, None) & ~looks_light).any(),
    }


def _first_rows(task: Task) -> Int[np.ndarray, " checked"]:
    """Returns all the rows if they are few, and otherwise those of the most central start and the most remote one."""
    starts = task.starts
    if len(starts) <= ALL_CHECKED:
        return np.arange(len(starts))
    scaled_offsets = relative(np.abs(starts - starts.mean(0)), starts.std(0))
    remoteness = (scaled_offsets**2).sum(1)
    return np.array([remoteness.argmin(), remoteness.argmax()])


def _traced_laws(task: Task, rate: Array) -> CheckedLaws:
    """Returns the laws from fixed numbers of paths at the first and last starts, in pure JAX with no gradient.

    Traced starts have no values by which to choose among them, as `_first_rows` does.
    """
    rows = np.unique([0, len(task.starts) - 1])
    problem, starts, rate = jax.lax.stop_gradient((task.problem, task.starts[rows], rate))
    if problem.horizon is None:
        grid = TimeGrid.graded(TRACED_LIFETIMES / rate, _TRACED_STEPS, STEP_GROWTH)
    else:
        grid = TimeGrid.graded(problem.horizon - problem.t0, _TRACED_STEPS)
    simulation = Simulation(problem, grid, NoiseSource(~task.key), grid.pairs[None])
    fine_draws, coarse_draws = simulate_traced(simulation, starts, _TRACED_PATHS, Platen(), observe).value[0]

    laws = from_draws(fine_draws)
    sampling_error = _SAMPLING_MARGIN * laws.sampling_distance(_TRACED_PATHS)
    # The coarse paths have half the steps. Richardson's factor is 1 at first order and 1/3 at second, and 1/2 lies
    # between.
    step_error = wasserstein(laws, from_draws(coarse_draws)) / 2
    return CheckedLaws(rows, laws, relative(sampling_error + step_error, laws.scale()))
