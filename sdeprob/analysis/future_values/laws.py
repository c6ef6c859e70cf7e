"""The law of `V(t, X_t)` on each of some dates, which `Model.value_at` returns.

Outer paths go from the start through all the dates. A value function from `remaining.py` values each path's state on
each date, and those values are the draws of that date's law. The sizes of the outer paths and those of the value
function grow together, until every date's law meets the tolerance.
"""

from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.capabilities import MARKOV, not_taken
from sdeprob.accuracy.growth import grown_sizes
from sdeprob.accuracy.refinement import Refined, first_run_limit, refine, try_in_turn
from sdeprob.accuracy.save_times import checked_times, saving_at, timeline_through
from sdeprob.accuracy.sizes import Sizes, even
from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.analysis.future_values.rare_values import SteeredStates, sampler_for, steered_states
from sdeprob.analysis.future_values.remaining import (
    NESTED_PATHS,
    GridValueFunction,
    NestedValueFunction,
    OuterStates,
    ValueFunction,
    ValuesOnADate,
    observe_outer_state,
)
from sdeprob.errors import BudgetError, SolverError, warn
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.joint import SCRAMBLES
from sdeprob.laws.quantiles import relative, shift_and_dilation
from sdeprob.laws.returns import Returns
from sdeprob.laws.statistics import Mean, Sample
from sdeprob.laws.tails import SampleSummary
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline
from sdeprob.simulation.costs import forecast
from sdeprob.simulation.failure import explain_failure
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.sobol import SobolBridge
from sdeprob.solvers import choice
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.hjb.mean import MeanEstimator, richardson_mean
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.errors import SAMPLING, TIME_STEP, replicates_of, sampling_error
from sdeprob.solvers.monte_carlo.sizing import span_of
from sdeprob.solvers.monte_carlo.steering.outcomes import TYPICAL_ERRORS
from sdeprob.solvers.monte_carlo.steering.sampler import TailSampler
from sdeprob.solvers.monte_carlo.steering.splicing import Tail, bars_of, with_tails

_MOST_TIMES = 2000
_MOST_NUMBERS = 2**26  # in the states and the values of all the fine outer paths on all the dates
_FIRST_PATHS = 4096
_FEWEST_STEPS = 16  # of the outer paths

# A pilot run finds the law of the return itself, and with it the steps that paths need. With no horizon it also finds
# the cut, which is the time at which paths are stopped.
_PILOT_TOL = 0.03
_PILOT_SHARE = 1 / 8  # of the budget
_UNRESOLVED_ERROR = 0.5  # of the spread: if the pilot run errs by more, no mean of the return can be trusted

_BIAS_SHARE = 0.2  # of the tolerance, for each source of bias
_LEAST_SAMPLING_SHARE = 0.4  # of the tolerance, however many sources of bias there are
_LARGEST_EXCESS = 1e6  # it stands for an infinite one
_LEAST_SCALE = 0.05  # of the largest spread among the dates, so that a law that has all but vanished needs no more work
_LEAST_COVERED_WEIGHT = 1e-3  # of a typical steered path's; the grid need not cover the states of lighter ones
_TAIL_SECONDS = 0.05  # nominal, to measure both tails on one date
_DAMPINGS = (1.0, 0.6, 0.3)  # for `grown_sizes`; they are tried in turn until the next run fits the budget

_RARE_VALUES = ErrorSource("rare values", "paths", is_of_tails=True)


class _NestedSizes(NamedTuple):
    """The sizes of one run. Its `repr` names the run in progress bars and in warnings."""

    outer: Sizes  # the paths and the steps, from the start to the last date
    inner: Sizes  # those of the value function
    solver: Solver  # that of the value function, with the inner sizes filled in

    def __repr__(self) -> str:
        return f"{self.outer.paths} paths of {self.outer.steps} steps, valued by {self.solver!r}"


@dataclass(frozen=True, eq=False)
class _OuterPaths:
    """The paths from the task's start through all the dates.

    Attributes:
        times: The distinct dates, in increasing order.
        timeline: The problem's breakpoints, up to the last date.
        first_steps: The number of steps to try first.
        sampler: That of the return's rare outcomes, if those matter.
    """

    task: Task
    times: Float[np.ndarray, " time"]
    timeline: Timeline
    first_steps: int
    sampler: TailSampler | None

    @property
    def most_paths(self) -> int:
        """The largest number of paths that is held in memory."""
        return _MOST_NUMBERS // len(self.times) // (self.task.problem.dimension + 1)

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of `simulate`. Each date and each breakpoint may add a pair of steps."""
        steps = sizes.steps + 2 * (len(self.times) + self.timeline.pieces)
        ordinary = forecast(self.task.problem, Platen(), sizes.paths, steps).seconds
        if self.sampler is None:
            return ordinary
        return 2 * ordinary + self.sampler.search.paths.seconds_of(sizes.paths) + _TAIL_SECONDS * len(self.times)

    def steered(self, sizes: Sizes) -> SteeredStates:
        """Returns as many paths that are steered towards the rare outcomes."""
        assert self.sampler is not None
        ordinary = saving_at(self.task.problem, self.timeline, self.times, sizes.steps, self.task.key)
        return steered_states(self.sampler, ordinary, sizes.paths)

    def simulate(self, sizes: Sizes) -> tuple[list[OuterStates], list[OuterStates]]:
        """Returns the states on each date, of the fine paths and of the coarse ones.

        Coarse paths take double steps through the same noise, so the two together show the error of the time step.
        """
        problem = self.task.problem
        starts = np.asarray(self.task.starts)
        simulation = saving_at(problem, self.timeline, self.times, sizes.steps, self.task.key)
        bridge = SobolBridge.on(simulation.grid, problem.motions, decay=0.5, scrambles=SCRAMBLES)
        simulation = simulation._replace(noise=simulation.noise._replace(bridge=bridge))
        # The axes of `flat` are (date, level, component, start, path), and there is one start.
        flat, is_alive = simulate_levels(simulation, starts, range(sizes.paths), Platen(), observe_outer_state)
        if not np.isfinite(flat).all():
            raise explain_failure(simulation, starts, sizes.paths, Platen(), np.isfinite(flat).all((0, 1, 2, 3)))

        def of_level(level: int) -> list[OuterStates]:
            dates = range(len(self.times))
            return [OuterStates(flat[date, level, :, 0].T, is_alive[date, level, 0]) for date in dates]

        return of_level(0), of_level(1)


@dataclass(frozen=True, eq=False)
class _FutureValueMethod:
    """The outer paths with one value function. `seconds`, `run` and `finer` are the arguments of `refine`."""

    outer: _OuterPaths
    value_function: ValueFunction

    def solve(self, budget: float, progress: bool | None) -> Refined[_NestedSizes, Solution]:
        """Grows the sizes until every date's law meets the tolerance, or the budget is spent."""
        task = self.outer.task
        power_of_two_that_fits = 2 ** self.outer.most_paths.bit_length() // 2
        paths = min(_FIRST_PATHS, power_of_two_that_fits) if task.problem.is_random else 2
        first = self._sizes(Sizes(paths=paths, steps=self.outer.first_steps), self.value_function.first)
        limit = first_run_limit(budget)
        if (needed := self.seconds(first)) > limit:
            raise BudgetError(f"value_at needs about {needed:.2g} s for so many times: raise budget, or give fewer.")
        return refine(
            first,
            self.run,
            self.finer,
            task.tol,
            seconds=self.seconds,
            budget=budget,
            progress=progress,
            first_limit=limit,
        )

    def seconds(self, sizes: _NestedSizes) -> float:
        """Returns the nominal time of a run."""
        return self.outer.seconds(sizes.outer) + self.value_function.seconds(sizes.inner, sizes.outer.paths)

    def run(self, sizes: _NestedSizes, report: OnProgress) -> Solution:
        """Returns the laws at these sizes, as a batch over the dates."""
        times = self.outer.times
        fine_states, coarse_states = self.outer.simulate(sizes.outer)
        by_date = []
        for t, fine, coarse in zip(times, fine_states, coarse_states, strict=True):
            by_date.append(self.value_function.at(sizes.inner, t, fine, coarse))
            report(1 / len(times))
        if self.outer.sampler is None or not isinstance(self.value_function, GridValueFunction):
            return _solution_of(by_date, [[]] * len(times))

        steered = self.outer.steered(sizes.outer)
        tails = []
        for t, fine, coarse, values in zip(times, steered.fine, steered.coarse, by_date, strict=True):
            by_grid = self.value_function.values_by_grid(sizes.inner, t, fine)
            coarse_values = self.value_function.values_by_grid(sizes.inner, t, coarse)[0]
            tails.append(steered.tails(self.outer.task.problem, by_grid[0], coarse_values, from_draws(values.draws)))
            # The grid may be far worse at the rare states than at the ordinary ones.
            for source, by_state in richardson_mean(by_grid)[1].items():
                values.errors[source] = max(values.errors[source], (steered.weights * by_state).mean())
        return _solution_of(by_date, tails)

    def finer(self, sizes: _NestedSizes, solution: Solution, budget: float) -> _NestedSizes | None:
        """Returns better sizes that fit the budget that is left, if there are any.

        Outer paths that would not fit in memory stay at their number, and the other sizes may still grow.
        """
        outer_excess, inner_excess = _excesses(solution, self.outer.task.tol)
        for damping in _DAMPINGS:
            outer = grown_sizes(sizes.outer, outer_excess, damping)
            inner = self.value_function.grown(sizes.inner, inner_excess, damping)
            if outer == sizes.outer and inner == sizes.inner:  # no error is too large alone, and yet their sum is
                outer = outer.replace(paths=2 * outer.paths)
            if outer.paths > self.outer.most_paths:
                outer = outer.replace(paths=sizes.outer.paths)
            has_grown = outer != sizes.outer or inner != sizes.inner
            option = self._sizes(outer, inner)
            if has_grown and self.seconds(option) <= budget:
                return option
        return None

    def _sizes(self, outer: Sizes, inner: Sizes) -> _NestedSizes:
        return _NestedSizes(outer, inner, self.value_function.solver_at(inner))


def future_values(task: Task, times: ArrayLike, budget: float, progress: bool | None) -> Returns:
    """Returns the result of `Model.value_at`: a batch of laws with the shape of the user's `times`."""
    problem = task.problem
    if reason := not_taken((*MARKOV, "dates", "track", "random_start"), task):
        raise SolverError(f"value_at needs a value that the time and the state fix, so {reason}.")
    if np.size(times) > _MOST_TIMES:
        raise ValueError(f"times has {np.size(times):,} entries, and the limit is {_MOST_TIMES:,}.")
    exact_times = checked_times(problem, times)
    starts = np.asarray(task.starts)
    timeline, dates, date_indices = timeline_through(problem, starts, exact_times, np.asarray(times).dtype)

    pilot = choice.solve(MonteCarlo(), task._replace(tol=max(task.tol, _PILOT_TOL)), _PILOT_SHARE * budget, False)
    sampler = sampler_for(pilot, _PILOT_SHARE * budget)
    outer = _OuterPaths(task, dates, timeline, _first_steps(problem, timeline, pilot.sizes), sampler)
    methods = [_FutureValueMethod(outer, value_function) for value_function in _value_functions(outer, pilot.sizes)]
    attempts, failures = try_in_turn([partial(method.solve, progress=progress) for method in methods], budget)
    if not attempts:
        # The last method, which nests paths, applies most widely, so its error is the one to show.
        raise failures[max(failures)]
    sizes, solution, _, converged = min(attempts, key=lambda attempt: attempt.result.error.max())

    # A value is a mean of the remaining return. If the pilot run could not resolve the return, as with a heavy tail,
    # the errors that were measured for those means cannot be trusted, however small they are.
    is_met = solution.error <= task.tol
    if pilot.warning and pilot.solution.error.max() > _UNRESOLVED_ERROR:
        warn(f"value_at rests on the return itself. {pilot.warning}")
        if is_met.all():  # the result must not count as converged
            is_met = np.zeros_like(is_met)
    elif sampler is not None and NESTED_PATHS in solution.errors:
        warn(
            f"value_at leaves out an outcome that ordinary paths hardly meet, through {sampler.place}. Only a grid can "
            "value it, and none serves here. evaluate_returns from a later t0 gives the value at one state."
        )
        is_met = np.zeros_like(is_met)
    elif not converged:
        warn(_missed_tolerance(task.tol, sizes, solution, dates))
    estimate = Estimate(
        law=solution.law,
        bias=np.concatenate(list(solution.shifts().values()), -2),
        error=solution.error,
        converged=is_met,
        draws=solution.draws,
        starts=dates[:, None],  # the dates label the batch, as starts usually do
        names=("t",),
        sample=solution.sample,
    )
    return Returns(estimate.select(date_indices.reshape(np.shape(times))), sizes.solver)


def _first_steps(problem: FullProblem, timeline: Timeline, pilot_sizes: Sizes) -> int:
    """Returns how many steps of the pilot run's mean length reach the last date.

    It is the outer paths' first number of steps, and is even and at least `_FEWEST_STEPS`.
    """
    pilot_span = span_of(problem, pilot_sizes.until) or 1
    steps = (pilot_sizes.steps or 0) * np.ptp(timeline.times) / pilot_span
    return even(max(steps, _FEWEST_STEPS))


def _value_functions(outer: _OuterPaths, pilot_sizes: Sizes) -> list[ValueFunction]:
    """Returns the value functions to try in turn: a grid if one applies, and then nested paths."""
    problem = outer.task.problem
    # A grid covers the states that matter to the return from the start, weighted by the discount. With no horizon, the
    # states on a late date may have almost no such weight, so the grid must be told to cover them. The states that are
    # lowest or highest in some component stand for all.
    fine_states, _ = outer.simulate(Sizes(paths=_FIRST_PATHS, steps=outer.first_steps))
    if outer.sampler is not None:
        steered = outer.steered(Sizes(paths=_FIRST_PATHS, steps=outer.first_steps))
        is_likely_enough = steered.weights > _LEAST_COVERED_WEIGHT * np.median(steered.weights)
        fine_states += [states._replace(is_alive=states.is_alive & is_likely_enough) for states in steered.fine]
    visited = np.concatenate([states.flat[states.is_alive] for states in fine_states])
    outermost = None
    if (problem.horizon is None or outer.sampler is not None) and len(visited):
        outermost = visited[np.r_[visited.argmin(0), visited.argmax(0)]]
    grid_task = outer.task._replace(
        problem=problem.restarted(problem.t0),  # which leaves out a random start
        target=Mean(),
        kept=np.union1d(problem.t0, outer.times) if problem.is_timed else None,
        extra_starts=outermost,
    )
    estimator = choice.estimator_or_reason(HJB(), grid_task)
    nested = NestedValueFunction(outer.task, pilot_sizes, outer.times)
    return [GridValueFunction(estimator, outer.times), nested] if isinstance(estimator, MeanEstimator) else [nested]


def _solution_of(by_date: list[ValuesOnADate], tails: list[list[Tail]]) -> Solution:
    """Returns the law of the values on each date, with its errors as shares of its scale, which has a floor."""
    draws = np.array([values.draws for values in by_date])
    body = law = from_draws(draws)
    sample = Sample(draws.shape[-1], replicates_of(draws))
    if any(tails):
        joined = with_tails(Solution(law, {}, dict, sample=sample), tails)
        assert joined.sample is not None and joined.sample.tails is not None
        measured = joined.sample.tails
        law = joined.law
        body = measured.body(body)
        sample = Sample(
            sample.count, replicates_of(draws.clip(measured.limits[:, :1], measured.limits[:, 1:])), measured
        )
    own_scale = law.scale()
    floored_scale = np.maximum(own_scale, _LEAST_SCALE * law.spread().max())

    errors = {}
    shifts = {}
    for source in by_date[0].errors:
        distances = np.array([values.errors[source] for values in by_date])
        errors[source] = relative(distances, floored_scale)
        # `shift_and_dilation` takes a share of the law's own scale, so the floor is taken out again.
        shifts[source] = shift_and_dilation(law, errors[source] * divide(floored_scale, own_scale))
    over_own_scale = sampling_error(body, sample, SampleSummary.of(body, sample.count))
    errors[SAMPLING] = over_own_scale * relative(body.scale(), floored_scale)
    if not any(tails):
        return Solution(law, errors, lambda: shifts, draws, sample=sample)
    laws = [law.map(itemgetter(date)) for date in range(len(tails))]
    bars = [bars_of(one, own, noise=TYPICAL_ERRORS).distance(one) for one, own in zip(laws, tails, strict=True)]
    errors[_RARE_VALUES] = relative(np.array(bars), floored_scale)
    return Solution(law, errors, lambda: shifts, sample=sample)  # the ordinary paths' draws would lack the tails


def _excesses(solution: Solution, tol: float) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the excess of each outer size and of each inner one, at its worst over the dates that missed `tol`.

    An *excess* is an error over its allowed share of the tolerance, and a size whose excess is over 1 must grow.
    Each bias may have a fixed share of the tolerance. The sampling error may have what they leave, once all are mended.

    The keys are the names of sizes, such as `"paths"` and `"steps"`, as `grown_sizes` takes them. An error that no size
    mends goes under its label, and only uses up its share. At least one date must have missed `tol`.
    """
    has_missed = solution.error > tol
    outer: dict[str, float] = {}
    inner: dict[str, float] = {}
    errors = dict(solution.errors)
    errors[SAMPLING] = errors[SAMPLING] + errors.pop(_RARE_VALUES, 0)  # the same number of paths sets both
    for source, error in errors.items():
        excesses = outer if source in (SAMPLING, TIME_STEP) else inner
        worst_error = float(error[has_missed].max())
        excesses[source.size or source.label] = min(worst_error / tol / _BIAS_SHARE, _LARGEST_EXCESS)

    bias_excesses = [outer["steps"], *inner.values()]
    # A bias whose excess is over 1 is about to be mended, and will then use just its share.
    share_of_biases = _BIAS_SHARE * sum(min(excess, 1) for excess in bias_excesses)
    sampling_share = max(1 - share_of_biases, _LEAST_SAMPLING_SHARE)
    outer["paths"] *= _BIAS_SHARE / sampling_share  # above, it was measured against the share of a bias
    return outer, inner


def _missed_tolerance(tol: float, sizes: _NestedSizes, solution: Solution, dates: Float[np.ndarray, " time"]) -> str:
    """Returns the warning for a missed tolerance, with the errors on the worst date."""
    worst = solution.error.argmax()
    parts = ", ".join(f"{source.label} {error[worst]:.2g}" for source, error in solution.errors.items() if error[worst])
    return (
        f"value_at missed tol={tol:g} with {sizes!r}: at t = {dates[worst]:g} its estimated error is "
        f"{solution.error[worst]:.2g} ({parts}). Raise budget or tol, or give fewer times."
    )
