"""One Monte Carlo run at fixed sizes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.gradients import guarded
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import ALL_SOURCES, Solution, Task
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import Sample
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.failure import explain_failure
from sdeprob.simulation.orders import has_exact_steps, has_order_two
from sdeprob.simulation.runs import SavedResults, simulate_all, simulate_traced
from sdeprob.simulation.scheme import Platen, Scheme
from sdeprob.simulation.stress import FIRST_STRESSED
from sdeprob.solvers.monte_carlo.blocks import with_later_blocks
from sdeprob.solvers.monte_carlo.errors import (
    ROUNDING,
    TIME_STEP,
    StepDistance,
    estimate_errors,
    fading_power,
    replicates_of,
    without_false_atoms,
)
from sdeprob.solvers.monte_carlo.parameters import by_draw
from sdeprob.solvers.monte_carlo.planning import PathPlan, plan_simulation
from sdeprob.solvers.monte_carlo.rare import Stressed, stressed_count, with_stress
from sdeprob.solvers.monte_carlo.return_sampler import ReturnSampler
from sdeprob.solvers.monte_carlo.saved import SavedPath, observe

BLOCK = 2**23  # draws held at a time, over all starts
MOST_STARTS_IN_BLOCKS = 2**11
_TAIL = 0.02  # a share of the law, well beyond which stressed paths begin to count
_STUDIED = 2**19  # errors other than sampling are estimated from up to this many paths, over all starts


class Endings(NamedTuple):
    """How the paths ended, which shows where to cut the next run."""

    unfinished: float = 0.0  # the largest share of paths still going at the end
    weight: float = 0.0  # their mean discount
    typical_end: float = math.inf
    last_end: float = 0.0
    last_exit: float = 0.0  # among the paths that ended
    is_growing: bool = False  # whether a typical path's return changes ever faster
    mean_is_growing: bool = False  # whether the mean size of those changes grows, which a few paths can cause
    power: float = math.inf  # of `1 / t`, at which returns change; only where there is no horizon or discount

    @classmethod
    def of(cls, is_alive: np.ndarray, elapsed: np.ndarray) -> "Endings":
        if is_alive.all():
            return cls(1.0, 1.0, last_end=float(elapsed.max()))
        ends = np.where(is_alive | (elapsed == 0), np.inf, elapsed)
        ended = np.isfinite(ends).sum(-1, keepdims=True)
        medians = np.take_along_axis(np.sort(ends), ended // 2 * (ended > 1), axis=-1) if ended.any() else np.inf
        unfinished = float(is_alive.mean(-1).max())
        return cls(
            unfinished, unfinished, float(np.min(medians)), float(elapsed.max()), float((elapsed * ~is_alive).max())
        )


class Run(NamedTuple):
    sizes: Sizes
    solution: Solution
    endings: Endings = Endings()
    saved: SavedPath | None = None  # of the first paths, on which the biases are estimated
    stressed: Stressed | None = None
    step_distance: StepDistance | None = None
    numbered: int = 0  # how many of the saved paths are numbered from 0 with no gap

    def paths_kept_for(self, sizes: Sizes) -> int:
        """Returns how many of its paths serve for a run at these sizes, which they do if only their number differs."""
        draws = self.solution.draws
        if draws is None or self.sizes.replace(paths=sizes.paths) != sizes:
            return 0
        return min(draws.shape[-1], sizes.paths)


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
    """A run of about so many seconds. It keeps the paths of the previous one, if only their number has changed."""
    problem = task.problem
    starts = task.starts
    simulation = plan.simulation

    def done(paths: int) -> None:
        report(paths / sizes.paths / len(starts))

    held = sizes.paths
    if len(starts) <= MOST_STARTS_IN_BLOCKS:
        held = min(held, BLOCK >> (len(starts) - 1).bit_length())
    earlier = previous.step_distance if previous else None
    studied = _studied(task, held, earlier is not None and earlier.is_second_order)
    draws: Any = np.empty((len(starts), 0))
    saved: Any = None
    if previous and previous.paths_kept_for(sizes):
        draws = previous.solution.draws
        saved = previous.saved
    first = draws.shape[-1]
    if paths := range(first, min(first + studied - (saved.value.shape[-1] if saved else 0), held)):
        more = _with_coarse_paths(simulation, starts, paths, scheme, done)
        saved = more if saved is None else jax.tree.map(lambda *parts: np.concatenate(parts, -1), saved, more)
        draws = np.concatenate([draws, more.value[-1, 0]], -1)
    left = sizes.paths - draws.shape[-1]
    numbered = previous.numbered if previous and first else saved.value.shape[-1]
    known = saved.value[-1, 0, :, :numbered]
    bulk = ReturnSampler.chosen(task, simulation, scheme, known, left, seconds * left / sizes.paths, precision)
    is_rounded = precision == "float32" and bulk.rounding is not None
    if is_rounded:  # then every draw is, so that an atom stays one
        draws = draws[:, :first]
    if paths := range(draws.shape[-1], held):
        draws = np.concatenate([draws, bulk.returns(starts, paths, done)], -1)
    if not np.isfinite(draws).all():
        if bulk.rounding is not None and np.isinf(bulk.rounding).any() and np.isfinite(saved.value[-1, 0]).all():
            raise SolverError("Paths overflow or become NaN in float32, and not in float64: leave precision out.")
        return failed(simulation, task, sizes, scheme, np.isfinite(draws))

    law = from_draws(draws)
    replicates = replicates_of(draws)
    if held < sizes.paths:
        law, replicates = with_later_blocks(bulk, starts, sizes.paths, done, draws, law)
    sampled = Sample(sizes.paths, replicates)
    # A small bias hardly moves a far tail, so stressed paths serve for later runs too.
    is_alike = previous and previous.sizes.until == sizes.until and previous.solution.worst(TIME_STEP) < 0.1
    stressed = previous.stressed if previous and is_alike else None
    if stressed is None and (count := stressed_count(simulation, len(starts), sizes.paths)):
        numbers = range(FIRST_STRESSED, FIRST_STRESSED + count)
        (tilted, weights) = with_stress(simulation)
        stressed = _stressed(tilted, starts, numbers, scheme, weights, law)
    with np.errstate(all="ignore"):  # coarse paths may have overflowed, which counts as an infinite error
        errors, bias, step_distance = estimate_errors(
            problem, simulation, law, sampled, saved, stressed, isinstance(scheme, Platen), earlier
        )
        law = law if problem.horizon is not None else without_false_atoms(law, saved, 1e-5 if is_rounded else 1e-11)
        endings = _endings(simulation, saved)
    solution = Solution(law, errors | plan.errors(len(starts)), bias, unfinished=_unfinished(task, saved))
    if task.target and problem.is_random and (terms := task.target._terms(saved.value[-1])) is not None:
        with np.errstate(invalid="ignore"):
            noise = np.nan_to_num(2 * (terms[1] - terms[0]).std(-1) / terms.shape[-1] ** 0.5)
        solution = solution._replace(noise_of_bias={TIME_STEP: noise})
    if bulk.rounding is not None:
        solution = solution.with_error(ROUNDING, bulk.rounding)
    if not problem.is_random:
        return Run(sizes, solution, endings, step_distance=step_distance)
    split = partial(by_draw, simulation, starts, scheme, sizes.steps, draws) if problem.priors else None
    solution = solution._replace(draws=draws, sample=sampled, by_draw=split)
    return Run(sizes, solution, endings, saved, stressed, step_distance, numbered)


def _with_coarse_paths(
    simulation: Simulation, starts: np.ndarray, paths: range, scheme: Scheme, done: Callable[[int], object] = bool
) -> SavedPath:
    """Returns what `SavedPath.essentials` keeps. Where steps are exact, the fine paths stand for the coarse ones."""

    def essentials(saved: SavedResults) -> SavedPath:
        return saved.last._replace(value=saved.always.value)

    fine = simulate_all(simulation.at_level(0), starts, paths, scheme, observe, essentials, done)
    coarse = fine.value
    if not has_exact_steps(simulation.problem):
        coarse = simulate_all(simulation.at_level(1), starts, paths, scheme, observe, lambda saved: saved.always.value)
    return fine._replace(value=np.stack([fine.value, coarse], 1))


def _stressed(
    simulation: Simulation, starts: np.ndarray, paths: range, scheme: Scheme, weights: np.ndarray, law: QuantileFunction
) -> Stressed:
    """Only the paths that end in a tail of the law can count, so the others need no coarse paths."""

    def returns(level: int, numbers: range | np.ndarray) -> np.ndarray:
        return simulate_all(
            simulation.at_level(level), starts, numbers, scheme, observe, lambda saved: saved.last.value
        )

    fine = returns(0, paths)
    coarse = fine.copy()
    low, high = law.quantile(law.for_each_law([_TAIL, 1 - _TAIL])).T[..., None]
    (far,) = np.nonzero(((fine < low) | (fine > high)).any(0))
    if len(far) and not has_exact_steps(simulation.problem):
        coarse[:, far] = returns(1, paths.start + far)
    return Stressed(fine, coarse, weights[: len(paths)])


def _studied(task: Task, paths: int, has_shown_order_two: bool = False) -> int:
    """Returns how many of the paths have coarse paths beside them."""
    # Where the step has order 2, the two stay so close that fewer show the bias above their noise.
    share = 2 if (has_shown_order_two or has_order_two(task.problem)) and not task.target else 1
    return min(paths, max(min(max(paths // 4, 2**14) // share, _STUDIED // len(task.starts)), 2**11))


def failed(simulation: Simulation, task: Task, sizes: Sizes, scheme: Scheme, is_finite: np.ndarray) -> Run:
    """A run with NaN paths, which finer steps may mend."""
    explain = partial(explain_failure, simulation, task.starts, is_finite.shape[-1], scheme, is_finite.ravel())
    nothing = from_draws(np.zeros((len(is_finite), 1)))
    errors = {ALL_SOURCES: np.full(len(is_finite), np.inf)}
    return Run(sizes, Solution(nothing, errors, failure=explain))


def _unfinished(task: Task, saved: SavedPath) -> Array | None:
    return None if task.problem.horizon is not None else (saved.absorber < 0).mean(-1)


def _endings(simulation: Simulation, saved: SavedPath) -> Endings:
    is_growing = False
    mean_is_growing = False
    if simulation.problem.horizon is None:
        early, middle, last = saved.value[:, 0, :, :2048]
        sizes = np.sort(np.abs([middle - early, last - middle, last]))
        earlier_change, later_change, size = sizes[..., sizes.shape[-1] // 2]
        is_growing = bool(np.any((later_change > earlier_change) & (later_change > 1e-6 * size)))
        earlier_mean, later_mean = np.abs(np.diff(saved.value[:, 0], axis=0)).mean(-1)
        mean_is_growing = bool(np.any(later_mean > earlier_mean))
    weight = float(saved.weight.mean(-1).max())
    endings = Endings.of(saved.absorber < 0, saved.elapsed)
    endings = endings._replace(weight=weight, is_growing=is_growing, mean_is_growing=mean_is_growing)
    if not simulation.problem.is_open_ended:
        return endings
    return endings._replace(
        power=float(fading_power(saved, simulation.grid.elapsed(2 * simulation.save_pairs))[0].min())
    )


def sample_traced(task: Task, sizes: Sizes, scheme: Scheme) -> Solution:
    problem, starts = guarded(task.problem, task.starts)
    plan = plan_simulation(task, sizes)
    paths = sizes.paths
    simulation = plan.simulation._replace(problem=problem)
    plain = simulation._replace(noise=simulation.noise._replace(stress=None))
    draws = simulate_traced(plain, starts, paths, scheme, observe, plan.pairs).value[0, 0]
    # A run of its own, which `jit` drops if the error is not read.
    tilted, weights = with_stress(simulation) if simulation.noise.stress else (simulation, np.zeros(0))
    fixed = jax.lax.stop_gradient((tilted, starts))
    studied = _studied(task, paths)
    count = stressed_count(simulation, len(starts), paths)
    both = simulate_traced(*fixed, studied + count, scheme, observe, stressed=count).essentials()
    saved, rest = (jax.tree.map(lambda array, part=part: array[..., part], both) for part in np.s_[:studied, studied:])
    # Sorting would move NaN paths to the top, where quantiles would not show them.
    draws = jnp.where(jnp.isfinite(draws).all(-1, keepdims=True), draws, jnp.nan)
    law = from_draws(draws)
    sampled = Sample(paths, replicates_of(jax.lax.stop_gradient(draws)))
    known = (task.problem, simulation, law, sampled, saved, Stressed.of(rest, weights) if count else None)
    errors, bias, _ = estimate_errors(*jax.lax.stop_gradient(known), isinstance(scheme, Platen))
    errors |= plan.errors(len(starts))
    return Solution(law, errors, bias, draws, sample=sampled, unfinished=_unfinished(task, saved))
