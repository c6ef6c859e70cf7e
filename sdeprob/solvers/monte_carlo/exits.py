"""One Monte Carlo run for `exit_times`: the chance of each ending, and the law of its time, with their errors.

An *ending* is a way in which a path stops: one for each name among the absorbers, and a last one for meeting none.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.error_rules import geometric_tail
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import Exits, Solution, Task
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.joint import SCRAMBLES
from sdeprob.laws.quantiles import QuantileFunction, concatenated, point_masses, relative, wasserstein
from sdeprob.laws.statistics import REPLICATE_ERROR_FLOOR, STANDARD_ERRORS
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.orders import has_exact_steps
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import ALIVE, PathState
from sdeprob.solvers.monte_carlo.errors import (
    FEWEST_IN_A_SCRAMBLE,
    HORIZON_CUT,
    SAMPLING,
    TIME_STEP,
    error_from_scrambles,
)
from sdeprob.solvers.monte_carlo.horizon_cut import EndingSummary
from sdeprob.solvers.monte_carlo.planning import plan_simulation
from sdeprob.solvers.monte_carlo.sampling import Run, failed
from sdeprob.solvers.monte_carlo.saved import is_nearer, is_still_watched

_SOURCES = (SAMPLING, TIME_STEP, HORIZON_CUT)  # in the order of the axis `source`
_CUT = _SOURCES.index(HORIZON_CUT)
COMMON_ENDING = 0.05  # a chance; the law of a rarer ending's time is not refined all the way to the tolerance
_LARGEST_LAW_ERROR = 10  # of the law's scale; a larger error counts as this when sizes are chosen
_FEWEST_TIMES = 16  # with fewer, the law of an ending's time counts as unknown


class _PathEnd(NamedTuple):
    """How one path ended.

    Attributes:
        absorber: The path's `ending`, which is negative if it still goes on.
        elapsed: The path's length, or NaN if its state is not finite.
        may_end: Whether it is nearer than at its start to an absorber that is still watched.
    """

    absorber: Array
    elapsed: Array
    may_end: ArrayLike


class _EndingEstimate(NamedTuple):
    """What the paths from one start show of one ending.

    Attributes:
        law: The law of its time, given that it happens, as a batch of one.
        paths: How many of the fine paths met it.
        chance_errors: The errors of its chance. That of sampling is one standard error.
        law_errors: The errors of the law, over its scale.
    """

    law: QuantileFunction
    paths: int
    chance_errors: Float[np.ndarray, " source"]
    law_errors: Float[np.ndarray, " source"]


def sample_exits(column: int, task: Task, sizes: Sizes, scheme: Scheme, report: OnProgress) -> Run:
    """Simulates the paths of one run, and returns a run whose solution has `exits`.

    Its errors are, for each start, the worst over the endings of the chance's absolute error and of the relative error
    of the time's law. With a bound, which is the user's `atol` or `rtol` on the chance of the ending with the index
    `column`, they are that chance's bars alone.
    """
    problem = task.problem
    plan = plan_simulation(task, sizes)
    # Only the end of a path is saved, since the times of the endings themselves show the error of the cut.
    simulation = plan.simulation._replace(save_pairs=np.array([plan.pairs]))
    total = sizes.paths * len(task.starts)
    saved = simulate_levels(
        simulation,
        task.starts,
        range(sizes.paths),
        scheme,
        _observe,
        report=lambda done: report(done / total),
        levels=1 if has_exact_steps(problem) else 2,
    )
    # These have the axes `[level, start, path]`. Where steps are exact, the fine paths stand for the coarse ones.
    absorber, elapsed, may_end = (array[-1, [0, -1]] for array in saved)
    if not np.isfinite(elapsed[0]).all():
        return failed(simulation, task, sizes, scheme, np.isfinite(elapsed[0]))

    # Absorbers that share a name are one ending. The last entry serves the index -1, of the paths that go on.
    ending_of_absorber = [problem.endings.index(declared.name) for declared in problem.absorbers]
    ending = np.array([*ending_of_absorber, ALIVE])[absorber]
    until = sizes.until if problem.horizon is None else None
    exits, chance_errors, law_errors = _exits(problem, ending, elapsed, may_end[0], until)

    unit = None
    if task.bound:
        # In this unit, a bar that just meets the bound is an error of `tol`.
        unit = task.bound.allowed(exits.chances, exits.bars)[:, column] / task.tol
        # The rows are `_SOURCES`. Only the sampling error is a standard error, which a bar covers several times.
        bars = chance_errors[..., column] * np.array([[STANDARD_ERRORS], [1], [1]])
        by_source = relative(bars, unit)
    else:
        # The time of a rare ending is seen on few paths, and its error grows as one over the root of the chance. The
        # weight undoes that, so that a rare ending asks for no more paths than one of the chance `COMMON_ENDING`.
        law_weights = np.sqrt(np.minimum(exits.chances / COMMON_ENDING, 1))
        by_source = np.maximum(chance_errors, np.minimum(law_errors, _LARGEST_LAW_ERROR) * law_weights).max(-1)
    errors = dict(zip(_SOURCES, by_source, strict=True)) | plan.errors(len(task.starts))
    exits = exits._replace(bars=np.minimum(exits.bars, 1))
    solution = Solution(exits.laws, errors, error_unit=unit, exits=exits)
    return Run(sizes, solution, EndingSummary.of_lengths(ending[0] < 0, elapsed[0]))


def _observe(problem: FullProblem, state: PathState) -> _PathEnd:
    """Returns how one path ended."""
    may_end = (is_nearer(problem, state) & is_still_watched(problem, state)).any()
    elapsed = jnp.where(jnp.isfinite(state.x).all(), state.elapsed, jnp.nan)
    return _PathEnd(state.ending, elapsed, may_end)


def _exits(
    problem: FullProblem,
    ending: Int[np.ndarray, "2 start path"],
    elapsed: Float[np.ndarray, "2 start path"],
    may_end: Bool[np.ndarray, "start path"],
    until: float | None,
) -> tuple[Exits, Float[np.ndarray, "source start ending"], Float[np.ndarray, "source start ending"]]:
    """Returns the exits of the fine and the coarse paths, the errors of their chances, and the errors of their laws.

    `until` is the time at which the paths were cut, or `None` if they reached a horizon. The bars are not capped at 1.
    """
    _, starts, paths = ending.shape
    estimates = []
    for start in range(starts):
        lengths = np.nan_to_num(elapsed[:, start])
        for index in range(len(problem.endings)):
            estimates.append(_estimate_ending(ending[:, start] == index, lengths, until))
        estimates.append(_estimate_ending(ending[:, start] == ALIVE, lengths, None))

    # The estimates are in the order `(start, ending)`, which each reshape below restores.
    shape = (starts, len(problem.endings) + 1)
    counts = np.reshape([estimate.paths for estimate in estimates], shape)
    laws = concatenated([estimate.law for estimate in estimates]).map(lambda array: array.reshape(*shape, -1))
    chance_errors = np.transpose([estimate.chance_errors for estimate in estimates]).reshape(-1, *shape)
    law_errors = np.transpose([estimate.law_errors for estimate in estimates]).reshape(-1, *shape)
    if until is not None:
        # Where no path has ended yet, there is nothing to extrapolate. Those that draw nearer to an absorber still may
        # end, so their share counts as an error of every ending's chance.
        none_has_ended = (ending[0] < 0).all(-1)
        chance_errors[_CUT] += (none_has_ended * may_end.mean(-1))[:, None]
        # The last column stands for never ending. It loses whatever the endings gain, and it has no time.
        chance_errors[_CUT, :, -1] = chance_errors[_CUT, :, :-1].sum(-1)
        law_errors[..., -1] = 0
    # Row 0 is the sampling error, which a model with nothing random lacks. The other rows are biases, and add in full.
    chance_errors[0] *= problem.is_random
    bars = STANDARD_ERRORS * chance_errors[0] + chance_errors[1:].sum(0)
    return Exits(counts / paths, bars, counts, laws, law_errors.sum(0)), chance_errors, law_errors


def _estimate_ending(
    is_met: Bool[np.ndarray, "2 path"], elapsed: Float[np.ndarray, "2 path"], until: float | None
) -> _EndingEstimate:
    """Returns the estimate of one ending, from whether each fine and coarse path met it, and from their lengths.

    `until` is the time of the cut, or `None` to leave out the cut's errors. The step's errors are the whole change from
    the fine paths to the coarse, as for a bias of order 1. If no path met the ending, the law is a placeholder at 0.
    """
    fine_is_met, coarse_is_met = is_met
    paths = len(fine_is_met)
    count = int(fine_is_met.sum())
    chance = count / paths
    chance_noise = np.sqrt(chance * (1 - chance) / paths) + 1 / paths  # so that a count of 0 has an error too
    chance_step_error = abs(coarse_is_met.mean() - chance)
    if not count:
        chance_errors = np.array([chance_noise, chance_step_error, 0])
        return _EndingEstimate(point_masses(np.zeros(1)), 0, chance_errors, np.zeros(len(_SOURCES)))

    times = elapsed[0, fine_is_met]
    law = from_draws(times[None])
    law_noise = _noise_of_the_law(law, fine_is_met, elapsed[0])
    law_step_error = np.inf
    if coarse_is_met.any():
        # A coarse path draws its own crossing within a step, so chance alone sets the two laws somewhat apart.
        coarse_law = from_draws(elapsed[1, coarse_is_met][None])
        law_step_error = max(float(wasserstein(law, coarse_law)[0]) - law_noise / 2, 0)

    chance_after_cut = 0.0
    law_cut_error = 0.0
    if until is not None:
        # The endings in the last two quarters of the time are carried on as a geometric series of further quarters.
        # The added 1 keeps the ratio of the two counts defined where the third quarter has none.
        third_quarter, last_quarter = np.histogram(times, [until / 2, 0.75 * until, np.inf])[0]
        to_come = float(geometric_tail(last_quarter, third_quarter + 1))
        chance_after_cut = last_quarter * to_come / paths
        # In that series an ending after the cut falls, on average, in further quarter number `1 + to_come`, whose end
        # this is. The cut leaves out the share `chance_after_cut / chance` of the law, which lies that far out and not
        # near the median.
        mean_late_time = until * (1 + 0.25 * (1 + to_come))
        law_cut_error = chance_after_cut / chance * (mean_late_time - float(law.median()[0]))

    chance_errors = np.array([chance_noise, chance_step_error, chance_after_cut])
    law_errors = np.array(relative(np.array([law_noise, law_step_error, law_cut_error]), law.scale()))
    # So few times cannot show their own error, so a whole scale is added. A model with nothing random has one path,
    # which is enough if it met the ending.
    if count < min(_FEWEST_TIMES, paths):
        law_errors[0] += 1
    return _EndingEstimate(law, count, chance_errors, law_errors)


def _noise_of_the_law(
    law: QuantileFunction, is_met: Bool[np.ndarray, " path"], elapsed: Float[np.ndarray, " path"]
) -> float:
    """Returns the sampling error of the law of an ending's time, in units of time.

    It comes from the scatter of the scrambles if each has met the ending often, and otherwise from the formula for
    independent draws.
    """
    by_scramble = [elapsed[first::SCRAMBLES][is_met[first::SCRAMBLES]] for first in range(SCRAMBLES)]
    counts = [len(times) for times in by_scramble]
    if_independent = float(law.sampling_distance(sum(counts))[0])
    if min(counts) < FEWEST_IN_A_SCRAMBLE:
        return if_independent
    distances = np.array([wasserstein(from_draws(times[None]), law) for times in by_scramble])
    return max(float(error_from_scrambles(distances.mean())), REPLICATE_ERROR_FLOOR * if_independent)
