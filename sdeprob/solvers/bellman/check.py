"""Checking a solve on scattered states against Monte Carlo, since two random bases may well miss the same thing.

Monte Carlo runs at a few of the starts. If the solve misses it by more than its own estimate of error and Monte Carlo's
noise explain, the error at every start is raised to that miss. The same laws show whether the return has an atom, a gap
or a heavy tail.
"""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, namespace
from sdeprob._runtime.compiling import jit
from sdeprob.accuracy.error_rules import distance_beyond_chance
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solution import Errors, ErrorSource, Task
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.quantiles import QuantileFunction, relative, wasserstein
from sdeprob.laws.statistics import may_lack_variance
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import simulate_traced
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.time_grid import FIRST_PAIRS, TimeGrid
from sdeprob.solvers.monte_carlo.planning import TRACED_LIFETIMES
from sdeprob.solvers.monte_carlo.saved import observe
from sdeprob.solvers.reference import Reference, reference_for

STEP_GROWTH = 4.0  # with no horizon, the last step in time is this many times as long as the first

_MISS = ErrorSource("miss of Monte Carlo", "basis")

_CHECKED_STARTS = 4
_COMPARED_STARTS = 4096  # among which the starts that pay least and most are sought
_TOLERANCE_SHARE = 0.6  # Monte Carlo's tolerance, as a share of the task's
_LOOSEST_TOLERANCE = 0.02  # of Monte Carlo, which must draw enough paths to show a tail
_BUDGET_SHARE = 0.3  # of the task's budget, that Monte Carlo may take

_TYPICAL_NOISE = 0.75  # Monte Carlo's usual true error, as a share of its estimated error
_LEAST_VISIBLE_MISS = 0.4  # the least miss that Monte Carlo could show, as a share of its estimated error
_UNCHECKED_FACTOR = 1.25  # the worst start may miss by this many times as much as those that are checked

# Under `jit` no size can be chosen, so the check has fixed ones.
_TRACED_PATHS = 4096
_TRACED_STEPS = 8 * FIRST_PAIRS
_SAMPLING_MARGIN = 1.5  # the sampling error that those paths are charged with, over their typical one
_CLEAR_MISS = 1.3  # the least distance that they count as a miss, over their estimated error

_LEAST_ATOM = 0.003  # the least probability that counts as an atom
_LEAST_GAP = 0.4  # in spreads; a law has a gap where the probability `_LEAST_ATOM` covers more than this
_CENTRAL_LEVELS = 0.47  # gaps are sought within this of the median's level, since any tail is sparse


class CheckedLaws(NamedTuple):
    """The laws by Monte Carlo at some `rows` of the task's starts, and the estimated `errors` of those laws."""

    rows: Int[np.ndarray, " checked"]
    laws: QuantileFunction
    errors: Float[Array, " checked"]


@dataclasses.dataclass(eq=False)
class MonteCarloCheck:
    """The check of one task. Its paths are simulated once, when they are first needed, and serve all runs.

    Attributes:
        budget: That of the whole solve, in nominal seconds. The estimator sets it before the paths are needed.
    """

    task: Task
    budget: float = DEFAULT_BUDGET

    @cached_property
    def reference(self) -> Reference:
        """Monte Carlo's solution at the checked starts. The task must not be traced."""
        tolerance = min(_TOLERANCE_SHARE * self.task.tol, _LOOSEST_TOLERANCE)
        return reference_for(self.task, tolerance, _BUDGET_SHARE * self.budget, _rows_to_check(self.task))

    def checked_laws(self, rate: Array) -> CheckedLaws:
        """Returns the laws by Monte Carlo. Under `jit` the discount `rate` sets how long paths are followed."""
        if self.task.is_traced:
            return _traced_laws(self.task, rate)
        return CheckedLaws(self.reference.rows, self.reference.laws, self.reference.errors)

    def with_check(self, law: QuantileFunction, errors: Errors, checked: CheckedLaws) -> tuple[Errors, Array]:
        """Returns the errors with one more source, and the least error that is claimed for a start that is not checked.

        The new source raises each start's total error to the worst miss among the checked starts. A miss is the
        distance to Monte Carlo, less what its noise explains. It counts only if it exceeds the start's own `errors`.

        Unless the task is traced, no error is claimed that is too small for Monte Carlo to have shown, even with no
        miss. A start that is not checked gets `_UNCHECKED_FACTOR` times the worst miss. That least error is returned so
        that a field can apply it to the states at which it is read later (`GeneratorField.floor`).
        """
        xp = namespace(law, checked)
        law_at_rows = jax.lax.stop_gradient(law).map(lambda array: array[checked.rows])
        distance = relative(wasserstein(law_at_rows, checked.laws), checked.laws.scale())
        miss = distance_beyond_chance(distance, _TYPICAL_NOISE * checked.errors)
        known = xp.stack(list(errors.values())).sum(0)

        is_unexplained = miss > known[checked.rows]
        if self.task.is_traced:
            # Paths at fixed sizes are too few to vouch for a small error, so they only show a clear miss.
            is_unexplained &= distance > _CLEAR_MISS * checked.errors
        worst_miss = xp.where(is_unexplained, miss, 0).max()
        least_visible = 0 if self.task.is_traced else _LEAST_VISIBLE_MISS * checked.errors.max()

        checked_floor = xp.maximum(worst_miss, least_visible)
        unchecked_floor = xp.maximum(_UNCHECKED_FACTOR * worst_miss, least_visible)
        is_checked = np.isin(np.arange(law.batch_shape[0]), checked.rows)
        floor = xp.where(is_checked, checked_floor, unchecked_floor)
        # The sources add up to the total error, so the new one is `max(floor - known, 0)`. The minimum keeps an
        # infinite error out of the subtraction.
        shortfall = xp.where(known < floor, floor - xp.minimum(known, floor), 0)
        return errors | {_MISS: shortfall}, unchecked_floor


def irregularities(law: QuantileFunction) -> dict[str, Array | np.bool]:
    """Returns whether any of a batch of laws has an atom, a gap or a heavy tail, keyed by those words.

    The generator form can hold none of these, so they decide whether it is tried and whether its result is trusted.
    """
    # An atom makes the quantile function flat, and a gap makes it steep. The intervals overlap by half, so an atom with
    # 1.5 times `_LEAST_ATOM` covers one of them wherever it lies among these levels.
    levels = np.arange(0.001, 1, _LEAST_ATOM / 2)
    quantiles = law.quantile(law.for_each_law(levels))
    widths = quantiles[:, 2:] - quantiles[:, :-2]  # of overlapping intervals, each with the probability `_LEAST_ATOM`
    is_central = np.abs(levels[1:-1] - 0.5) < _CENTRAL_LEVELS
    return {
        "an atom": (widths == 0).any(),
        "a gap": (widths[:, is_central] > _LEAST_GAP * law.spread()[:, None]).any(),
        "a heavy tail": may_lack_variance(law, None).any(),
    }


def _rows_to_check(task: Task) -> Int[np.ndarray, " checked"]:
    """Returns the rows of the most central start, the most remote one, and the two that pay least and most.

    A fit tends to be worst at the extremes of the state and of the return. A row may appear more than once.
    """
    starts = task.starts
    if len(starts) <= _CHECKED_STARTS:
        return np.arange(len(starts))
    scaled_offsets = relative(np.abs(starts - starts.mean(0)), starts.std(0))
    remoteness = (scaled_offsets**2).sum(1)
    with jax.enable_x64(True):
        payments = np.asarray(_payments(task.problem, starts[:_COMPARED_STARTS]))
    return np.array([remoteness.argmin(), remoteness.argmax(), payments.argmin(), payments.argmax()])


@jit
def _payments(problem: FullProblem, starts: Float[jax.Array, "start d"]) -> Float[Array, " start"]:
    """Returns the reward plus any terminal reward at each start, which serves to rank the starts by their return."""

    def payment_at(x: jax.Array) -> Array:
        point = problem.confined(problem.point(problem.t0, x))
        if problem.terminal is None:
            return problem.reward(point)
        # One fixed draw of a random terminal reward is enough for a ranking.
        any_key_data = np.zeros(2, np.uint32)
        return problem.reward(point) + problem.terminal.draw(point, any_key_data)

    return jax.vmap(payment_at)(starts)


def _traced_laws(task: Task, rate: Array) -> CheckedLaws:
    """Returns the laws from fixed numbers of paths at the first and last starts, in pure JAX with no gradient.

    Traced starts have no values by which to choose among them, as `_rows_to_check` does.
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
