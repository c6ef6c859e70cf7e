"""One Monte Carlo run at fixed sizes.

Its paths are of up to three kinds. The first are *studied*: each has a coarse path, and keeps all that the biases are
estimated from. Later ones give only their return (`return_sampler.py`). Those that memory should not hold are tallied
in blocks (`blocks.py`).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.gradients import guarded
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import ALL_SOURCES, Errors, Solution, Task
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.statistics import Sample
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.failure import explain_failure
from sdeprob.simulation.orders import has_exact_steps, has_order_two
from sdeprob.simulation.runs import SavedResults, simulate_all, simulate_traced
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.blocks import paths_in_a_block, with_later_blocks
from sdeprob.solvers.monte_carlo.errors import ROUNDING, TIME_STEP, StepDistance, estimate_errors, replicates_of
from sdeprob.solvers.monte_carlo.horizon_cut import TIE_IN_FLOAT32, TIE_IN_FLOAT64, EndingSummary, without_false_atoms
from sdeprob.solvers.monte_carlo.parameters import by_draw
from sdeprob.solvers.monte_carlo.planning import PathPlan
from sdeprob.solvers.monte_carlo.return_sampler import ReturnSampler
from sdeprob.solvers.monte_carlo.saved import SavedPath, observe

BLOCK = 2**23  # draws that are held at a time, over all starts
MOST_STARTS_IN_BLOCKS = 2**11  # with more, a block would have too few paths from each, so all draws are held
SMALL_STEP_ERROR = 0.1  # of the law's scale

_USUAL_STUDIED = 2**14  # paths from each start, unless a quarter of all the paths is more
_FEWEST_STUDIED = 2**11  # paths from each start
_MOST_STUDIED = 2**19  # paths over all starts


class Run(NamedTuple):
    """What one run found, with all that the next can reuse.

    Attributes:
        endings: How its paths ended.
        saved: The studied paths. It is `None` if the model is not random.
        step_distance: What it shows of the order of the steps.
        leading_saved: How many of the studied paths are numbered from 0 with no gap. A run that keeps the paths of an
            earlier one studies further paths only after all of those.
    """

    sizes: Sizes
    solution: Solution
    endings: EndingSummary = EndingSummary()
    saved: SavedPath | None = None
    step_distance: StepDistance | None = None
    leading_saved: int = 0

    def paths_kept_for(self, sizes: Sizes) -> int:
        """Returns how many of its paths serve for a run at these sizes, which they do if only their number differs.

        A run has no draws to keep if it failed, or if the model is not random.
        """
        draws = self.solution.draws
        if draws is None or self.sizes.replace(paths=sizes.paths) != sizes:
            return 0
        return min(draws.shape[-1], sizes.paths)


class _FirstPaths(NamedTuple):
    """The paths with which a run begins: those that it keeps from the previous run, and those that it studies.

    Attributes:
        draws: The returns of them all.
        kept: How many of them come from the previous run.
        saved: As in `Run`.
        leading_saved: As in `Run`.
    """

    draws: Float[np.ndarray, "start path"]
    kept: int
    saved: SavedPath
    leading_saved: int


def sample(
    task: Task,
    plan: PathPlan,
    sizes: Sizes,
    scheme: Scheme,
    precision: str | None,
    seconds: float,
    report: OnProgress,
    previous: Run | None,
) -> Run:
    """Simulates the paths of one run, and returns their law with its errors.

    Args:
        precision: As in `MonteCarlo`.
        seconds: The nominal time of the run, which tells whether it is worth compiling more for it.
        previous: The run before. Its paths are kept if only their number has changed.
    """
    problem = task.problem
    starts = task.starts
    simulation = plan.simulation

    def report_paths(paths: int) -> None:
        report(paths / sizes.paths / len(starts))

    held = _held(len(starts), sizes.paths)
    draws, kept, saved, leading_saved = _first_paths(task, simulation, sizes, scheme, report_paths, previous)

    # The rest of the paths give only their returns.
    remaining = sizes.paths - draws.shape[-1]
    # The trial in float32 simulates the paths from number 0 again, so it can be compared only with those.
    known = saved.value[-1, 0, :, :leading_saved]
    remaining_seconds = seconds * remaining / sizes.paths
    sampler = ReturnSampler.chosen(task, simulation, scheme, known, remaining, remaining_seconds, precision)
    is_all_float32 = precision == "float32" and sampler.rounding is not None
    if is_all_float32:  # the studied paths are then drawn again in float32, so that an atom stays one
        draws = draws[:, :kept]
    if numbers := range(draws.shape[-1], held):
        draws = np.concatenate([draws, sampler.returns(starts, numbers, report_paths)], -1)
    if not np.isfinite(draws).all():
        _refuse_if_float32_overflows(sampler, saved)
        return failed(simulation, task, sizes, scheme, np.isfinite(draws))

    law = from_draws(draws)
    replicates = replicates_of(draws)
    if held < sizes.paths:
        law, replicates = with_later_blocks(sampler, starts, sizes.paths, report_paths, draws, law)
    sampled = Sample(sizes.paths, replicates)

    earlier_distance = previous.step_distance if previous else None
    with np.errstate(all="ignore"):  # coarse paths may have overflowed, which counts as an infinite error
        errors, bias, distance = estimate_errors(simulation, scheme, law, sampled, saved, earlier_distance)
        if problem.horizon is None:
            law = without_false_atoms(law, saved, TIE_IN_FLOAT32 if is_all_float32 else TIE_IN_FLOAT64)
        endings = EndingSummary.of(simulation, saved)
    errors |= plan.errors(len(starts))
    solution = Solution(
        law, errors, bias, unfinished=_unfinished(task, saved), noise_of_bias=_noise_of_step_bias(task, saved)
    )
    if sampler.rounding is not None:
        solution = solution.with_error(ROUNDING, sampler.rounding)

    # The law of a model with nothing random is no sample, so it has no draws to show or to keep.
    if not problem.is_random:
        return Run(sizes, solution, endings, step_distance=distance)
    conditional_laws = partial(by_draw, simulation, starts, scheme, sizes.steps, draws) if problem.priors else None
    solution = solution._replace(draws=draws, sample=sampled, by_draw=conditional_laws)
    return Run(sizes, solution, endings, saved, distance, leading_saved)


def _held(starts: int, paths: int) -> int:
    """Returns how many of so many paths from each of so many starts have their returns held in memory."""
    if starts > MOST_STARTS_IN_BLOCKS:
        return paths
    return min(paths, paths_in_a_block(BLOCK, starts))


def studied_count(task: Task, paths: int, has_shown_order_two: bool = False) -> int:
    """Returns how many of so many paths from each start are studied, and so have coarse paths beside them."""
    # The bias must stand out of a sampling error that falls with the paths, so the studied ones grow with them.
    wanted = max(paths // 4, _USUAL_STUDIED)
    # Where the step has order 2, a path and its coarse path stay so close that fewer show the bias above their noise.
    if (has_shown_order_two or has_order_two(task.problem)) and not task.target:
        wanted //= 2
    affordable = min(wanted, _MOST_STUDIED // len(task.starts))
    return min(paths, max(affordable, _FEWEST_STUDIED))


def _first_paths(
    task: Task,
    simulation: Simulation,
    sizes: Sizes,
    scheme: Scheme,
    report: Callable[[int], object],
    previous: Run | None,
) -> _FirstPaths:
    """Takes over the paths of the previous run if they serve, and simulates new ones until enough are studied.

    Column `i` of the draws is always path `i`, but the studied paths can have gaps. For example, if 100 paths are kept
    of which 20 were studied, and 50 are to be, the studied ones are 0 to 19 and 100 to 129, and `leading_saved` is 20.
    A run that keeps paths must have at least as many as the previous one.
    """
    held = _held(len(task.starts), sizes.paths)
    has_shown_order_two = bool(previous and previous.step_distance and previous.step_distance.is_second_order)
    studied = studied_count(task, held, has_shown_order_two)
    if previous is None or not previous.paths_kept_for(sizes):
        saved = _with_coarse_paths(simulation, task.starts, range(studied), scheme, report)
        return _FirstPaths(np.array(saved.value[-1, 0], float), kept=0, saved=saved, leading_saved=studied)

    assert previous.saved is not None  # since it has draws
    draws = np.asarray(previous.solution.draws)
    saved = previous.saved
    kept = draws.shape[-1]
    # The kept paths beyond the studied ones have only their returns, so further studied paths take new numbers.
    missing = studied - saved.value.shape[-1]
    if numbers := range(kept, min(kept + missing, held)):
        more = _with_coarse_paths(simulation, task.starts, numbers, scheme, report)
        saved = jax.tree.map(lambda old, new: np.concatenate([old, new], -1), saved, more)
        draws = np.concatenate([draws, more.value[-1, 0]], -1)
    return _FirstPaths(draws, kept, saved, previous.leading_saved)


def _with_coarse_paths(
    simulation: Simulation,
    starts: Float[Array, "start d"],
    paths: range,
    scheme: Scheme,
    report: Callable[[int], object],
) -> SavedPath:
    """Simulates the paths with these numbers at both levels, and returns what `SavedPath.essentials` keeps.

    Where steps are exact, the fine paths stand for the coarse ones.
    """

    def essentials(saved: SavedResults) -> SavedPath:
        return saved.last._replace(value=saved.always.value)

    fine = simulate_all(simulation.at_level(0), starts, paths, scheme, observe, essentials, report)
    coarse = fine.value
    if not has_exact_steps(simulation.problem):
        coarse = simulate_all(simulation.at_level(1), starts, paths, scheme, observe, lambda saved: saved.always.value)
    # `value` gets the axes `(save, level, start, path)`.
    return fine._replace(value=np.stack([fine.value, coarse], 1))


def _refuse_if_float32_overflows(sampler: ReturnSampler, saved: SavedPath) -> None:
    """Raises an error if the sampler's trial in float32 failed, although the studied paths in float64 are finite."""
    has_failed_its_trial = sampler.rounding is not None and np.isinf(sampler.rounding).any()
    if has_failed_its_trial and np.isfinite(saved.value[-1, 0]).all():
        raise SolverError("Paths overflow or become NaN in float32, and not in float64: leave precision out.")


def failed(
    simulation: Simulation, task: Task, sizes: Sizes, scheme: Scheme, is_finite: Bool[np.ndarray, "start path"]
) -> Run:
    """Returns the run for paths of which some are not finite. It has no law, and finer steps may mend it."""
    starts, paths = is_finite.shape
    explain = partial(explain_failure, simulation, np.asarray(task.starts), paths, scheme, is_finite)
    placeholder = from_draws(np.zeros((starts, 1)))
    errors: Errors = {ALL_SOURCES: np.full(starts, np.inf)}
    return Run(sizes, Solution(placeholder, errors, failure=explain))


def _unfinished(task: Task, saved: SavedPath) -> Float[Array, " start"] | None:
    """Returns the share of the paths that were cut, or `None` if there is a horizon."""
    return None if task.problem.horizon is not None else (saved.absorber < 0).mean(-1)


def _noise_of_step_bias(task: Task, saved: SavedPath) -> Errors | None:
    """Returns two standard errors of the target's change from the fine paths to the coarse, if it is an expectation.

    `Solution.for_target` charges that much of the change to sampling, so that noise buys more paths and not more steps.
    """
    if not (task.target and task.problem.is_random):
        return None
    # These are the numbers whose mean is the target, with the axes `(level, start, path)`. A quantile has none.
    terms = task.target._terms(saved.value[-1])
    if terms is None:
        return None
    fine, coarse = terms
    with np.errstate(invalid="ignore"):
        return {TIME_STEP: np.nan_to_num(2 * (coarse - fine).std(-1) / terms.shape[-1] ** 0.5)}


def sample_traced(task: Task, plan: PathPlan, sizes: Sizes, scheme: Scheme) -> Solution:
    """Returns one run as a computation that JAX can transform. Its law has gradients, and its errors have none."""
    problem, starts = guarded(task.problem, task.starts)
    simulation = plan.simulation._replace(problem=problem)
    draws = simulate_traced(simulation, starts, sizes.paths, scheme, observe, plan.pairs).value[0, 0]
    # The errors come from a simulation of their own, which `jit` drops if they are not read.
    constant = jax.lax.stop_gradient
    saved = simulate_traced(*constant((simulation, starts)), studied_count(task, sizes.paths), scheme, observe)

    # Sorting would move NaN paths to the top, where quantiles would not show them.
    draws = jnp.where(jnp.isfinite(draws).all(-1, keepdims=True), draws, jnp.nan)
    law = from_draws(draws)
    sampled = Sample(sizes.paths, replicates_of(jax.lax.stop_gradient(draws)))
    errors, bias, _ = estimate_errors(constant(plan.simulation), scheme, *constant((law, sampled, saved.essentials())))
    errors |= plan.errors(len(starts))
    return Solution(law, errors, bias, draws, sample=sampled, unfinished=_unfinished(task, saved.essentials()))
