"""Paths go to each date, where each one's state is valued."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, divide
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.capabilities import MARKOV, not_taken
from sdeprob.accuracy.growth import grown_sizes
from sdeprob.accuracy.refinement import Refined, first_run_limit, refine, try_in_turn
from sdeprob.accuracy.save_times import checked_times, saving_at, timeline_through
from sdeprob.accuracy.sizes import Sizes, even
from sdeprob.accuracy.solution import Solution, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.analysis.future_values.remaining import FromAGrid, FromNestedPaths, RemainingReturn
from sdeprob.errors import BudgetError, SolverError, warn
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.joint import SCRAMBLES
from sdeprob.laws.quantiles import relative, shift_and_dilation
from sdeprob.laws.returns import Returns
from sdeprob.laws.statistics import Mean, Sample
from sdeprob.laws.tails import SampleSummary
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.costs import forecast
from sdeprob.simulation.failure import explain_failure
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.sobol import SobolBridge
from sdeprob.simulation.state import PathState
from sdeprob.solvers import choice
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.hjb.mean import MeanEstimator
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.errors import SAMPLING, TIME_STEP, replicates_of, sampling_error

MOST_TIMES = 2000
_FIRST_PATHS = 4096
_MOST_NUMBERS = 2**26
_BIAS_SHARE = 0.2  # of the tolerance, for each source
_PILOT_TOL = 0.03
_LEAST_SCALE = 0.05  # of the largest among the dates, so that a law that has all but vanished needs no more work


class _NestedSizes(NamedTuple):
    """Those of the paths to each date, and those with which the remaining return is valued there."""

    outer: Sizes
    inner: Sizes
    remaining: RemainingReturn

    @property
    def solver(self) -> Solver:
        return self.remaining.solver_at(self.inner)

    def __repr__(self) -> str:
        return f"{self.outer.paths} paths of {self.outer.steps} steps, valued by {self.solver!r}"


def future_values(task: Task, times: Any, budget: float, progress: bool | None) -> Returns:
    problem = task.problem
    shape = np.shape(times)
    if reason := not_taken((*MARKOV, "dates", "track", "random_start"), task):
        raise SolverError(f"value_at needs a value that the time and the state fix, so {reason}.")
    if np.size(times) > MOST_TIMES:
        raise ValueError(f"times has {np.size(times):,} entries, and the limit is {MOST_TIMES:,}.")
    exact = checked_times(problem, times)
    timeline, distinct, order = timeline_through(problem, task.starts, exact, np.asarray(times).dtype)
    pilot = choice.solve(MonteCarlo(), task._replace(tol=max(task.tol, _PILOT_TOL)), budget / 8, False)
    outer = _Outer(task, timeline, distinct, pilot.sizes)

    methods: list[RemainingReturn] = [FromNestedPaths(task, pilot.sizes, distinct)]
    # A grid must hold where paths are on each date, however little the discount leaves of them by then.
    seen = np.concatenate([states[0, is_alive[0]] for states, is_alive in outer.states(_FIRST_PATHS, outer.steps)])
    reached = seen[np.r_[seen.argmin(0), seen.argmax(0)]] if len(seen) and problem.horizon is None else None
    own = task._replace(
        problem=problem.restarted(problem.t0),
        target=Mean(),
        kept=np.union1d(problem.t0, distinct) if problem.is_timed else None,
        extra_starts=reached,
    )
    if isinstance(grid := choice.estimator_or_reason(HJB(), own), MeanEstimator):
        methods.insert(0, FromAGrid(grid, distinct))

    found, failures = try_in_turn(
        [partial(_refined, outer, remaining, progress=progress) for remaining in methods], budget
    )
    if not found:
        raise failures[max(failures)]
    sizes, solution, _, converged = min(found, key=lambda one: one.result.error.max())
    if pilot.warning and pilot.solution.error.max() > 0.5:
        converged = False
        warn(f"value_at rests on the return itself. {pilot.warning}")
    elif not converged:
        at = solution.error.argmax()
        parts = ", ".join(f"{source.label} {error[at]:.2g}" for source, error in solution.errors.items() if error[at])
        warn(
            f"value_at missed tol={task.tol:g} with {sizes!r}: at t = {distinct[at]:g} its estimated error is "
            f"{solution.error[at]:.2g} ({parts}). Raise budget or tol, or give fewer times."
        )
    bias = np.concatenate(list(solution.shifts().values()), -2)
    is_met = solution.error <= task.tol
    is_met &= converged or not is_met.all()
    estimate = Estimate(
        solution.law, bias, solution.error, is_met, solution.draws, distinct[:, None], ("t",), sample=solution.sample
    )
    return Returns(estimate.select(order.reshape(shape)), sizes.solver)


class _Outer:
    """The paths from the start."""

    def __init__(self, task: Task, timeline: Any, times: np.ndarray, pilot: Sizes):
        self.task = task
        self.times = times
        self._timeline = timeline
        problem = task.problem
        span = pilot.until if problem.horizon is None else problem.horizon - problem.t0
        self.steps = even(max((pilot.steps or 0) * np.ptp(timeline.times) / (span or 1), 16))

    def seconds(self, paths: int, steps: int) -> float:
        return forecast(
            self.task.problem, Platen(), paths, steps + 2 * (len(self.times) + self._timeline.pieces)
        ).seconds

    def states(self, paths: int, steps: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each time: the flat states, and whether each path goes on, with the axes `[level, path]`."""
        task = self.task
        problem = self.task.problem
        simulation = saving_at(problem, self._timeline, self.times, steps, task.key)
        bridge = SobolBridge.on(simulation.grid, problem.motions, 0.5, SCRAMBLES)
        simulation = simulation._replace(noise=simulation.noise._replace(bridge=bridge))
        flat, is_alive = simulate_levels(simulation, task.starts, range(paths), Platen(), _observe)
        if not np.isfinite(flat).all():
            raise explain_failure(simulation, task.starts, paths, Platen(), np.isfinite(flat).all((0, 1, 2, 3)))
        return list(zip(np.moveaxis(flat[:, :, :, 0], 2, -1), is_alive[:, :, 0], strict=True))


def _observe(problem: FullProblem, state: PathState) -> tuple[Array, Array]:
    return problem.floored(state.point(problem)).flat, jnp.asarray(state.is_alive)


def _refined(outer: _Outer, remaining: RemainingReturn, budget: float, progress: bool | None) -> Refined:
    task = outer.task
    problem = outer.task.problem
    most = _MOST_NUMBERS // len(outer.times) // (problem.dimension + 1)

    def seconds(sizes: _NestedSizes) -> float:
        return outer.seconds(sizes.outer.paths, sizes.outer.steps) + remaining.seconds(sizes.inner, sizes.outer.paths)

    def run(sizes: _NestedSizes, report: OnProgress) -> Solution:
        found = []
        for t, arrived in zip(outer.times, outer.states(sizes.outer.paths, sizes.outer.steps), strict=True):
            found.append(remaining.at(sizes.inner, t, *arrived))
            report(1 / len(outer.times))
        draws = np.array([one.values for one in found])
        law = from_draws(draws)
        sample = Sample(sizes.outer.paths, replicates_of(draws))
        scale = np.maximum(law.scale(), _LEAST_SCALE * law.spread().max())
        errors = {
            source: relative(np.array([one.errors[source] for one in found]), scale) for source in found[0].errors
        }
        errors[SAMPLING] = sampling_error(law, sample, SampleSummary.of(law, sample.count)) * relative(
            law.scale(), scale
        )
        shifts = {
            source: shift_and_dilation(law, error * divide(scale, law.scale()))
            for source, error in errors.items()
            if source is not SAMPLING
        }
        return Solution(law, errors, lambda: shifts, draws, sample=sample)

    def finer(sizes: _NestedSizes, solution: Solution, left: float) -> _NestedSizes | None:
        is_open = solution.error > task.tol
        outer_excess = {}
        inner_excess = {}
        for source, error in solution.errors.items():
            of_its_own = outer_excess if source in (SAMPLING, TIME_STEP) else inner_excess
            of_its_own[source.size or source.label] = min(error[is_open].max() / task.tol / _BIAS_SHARE, 1e6)
        # The sampling error has whatever the biases leave of the tolerance, once they are mended.
        biases = [outer_excess["steps"], *inner_excess.values()]
        room = max(1 - _BIAS_SHARE * sum(min(excess, 1) for excess in biases), 0.4)
        outer_excess["paths"] *= _BIAS_SHARE / room
        for damping in (1.0, 0.6, 0.3):
            grown = grown_sizes(sizes.outer, outer_excess, damping)
            option = sizes._replace(outer=grown, inner=remaining.grown(sizes.inner, inner_excess, damping))
            if option == sizes:  # no error is too large alone, and their sum is
                option = option._replace(outer=grown.replace(paths=2 * grown.paths))
            if option.outer.paths > most:
                option = option._replace(outer=grown.replace(paths=sizes.outer.paths))
            if option != sizes and seconds(option) <= left:
                return option
        return None

    first_paths = min(_FIRST_PATHS, 2 ** most.bit_length() // 2) if problem.is_random else 2
    first = _NestedSizes(Sizes(paths=first_paths, steps=outer.steps), remaining.first, remaining)
    limit = first_run_limit(budget)
    if seconds(first) > limit:
        raise BudgetError(
            f"value_at needs about {seconds(first):.2g} s for so many times: raise budget, or give fewer."
        )
    return refine(first, run, finer, task.tol, seconds=seconds, budget=budget, progress=progress, first_limit=limit)
