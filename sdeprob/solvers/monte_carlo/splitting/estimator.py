"""The estimator of a rare event: its search from each start, and the sizes of those searches.

Ordinary paths first give a rough law, and the steps and the cut that it needs. The searches begin from those sizes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import OnProgress, scaled
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.growth import INDEPENDENT_ORDER, growth_factor, rounded, step_factor, with_a_later_cut
from sdeprob.accuracy.sizes import Sizes, even, resized
from sdeprob.accuracy.solution import Errors, ErrorSource, Solution, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.accuracy.solving import Outcome, solve
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, SAMPLING, TIME_STEP
from sdeprob.solvers.monte_carlo.estimator import PathEstimator
from sdeprob.solvers.monte_carlo.planning import given_path_sizes, independent_key, path_sizes
from sdeprob.solvers.monte_carlo.sizing import fewest_steps, first_cut, last_step, span_of
from sdeprob.solvers.monte_carlo.splitting.search import (
    NOT_MET,
    ROUTES,
    UNSTEERED,
    Measurement,
    Search,
    paths_in_a_replica,
    seconds_of_a_path,
    wanted_stages,
)

MOST_STARTS = 64
FAR = 2e-3  # a chance above which ordinary paths serve for a quantile

_ORDINARY_TOL = 0.03  # for the ordinary paths, which give the rest of the law
_BIAS_SHARE = 0.3  # of the tolerance, for the steps and for the cut
_LEARNING_SECONDS = 4.0  # nominal, to learn the importance function for each cut
_PILOT_REPLICAS = 10  # that are spent on that, roughly

_FEWEST_REPLICAS = 16
_MOST_PATH_GROWTH = 8  # from one run to the next
_LEAST_PATH_GROWTH = 0.15  # as a share of the paths so far; fewer are not worth a run

_MOST_CUTS = 14  # that exploring tries
_FIRST_JUMPS = 16.0  # that a path with no horizon and no discount is expected to make before the first cut
_MOST_JUMPS_IN_A_STEP = 24  # on average
_OPEN_ENDED_GROWTH = 3.0  # of the steps, with no horizon and no discount
_MOST_GROWTH = 8.0  # of the steps, in any other model


class RareTarget(Protocol):
    """What is rare, and how its measurements join the results of ordinary paths."""

    def search(self, task: Task, scheme: Scheme, ordinary: Solution, start: int) -> Search:
        """Returns the search from the start with this index in the `ordinary` solution. The task has it alone."""

    def solution(self, task: Task, ordinary: Solution, measurements: list[Measurement]) -> Solution:
        """Returns the solution from a measurement at each start."""


@dataclasses.dataclass(eq=False)
class RareEstimator(Estimator):
    """It has one search from each start, all at the same sizes. `paths` counts those of all the replicas.

    `first` prepares the ordinary solution and the searches, and so must be called before `run`.

    Attributes:
        plain: The estimator that would take the same task with ordinary paths alone.
        target: What is rare.
    """

    plain: PathEstimator
    target: RareTarget

    def __post_init__(self) -> None:
        self._fixed = given_path_sizes(self.given)
        self._searches: list[Search] = []
        self._learned_cuts: set[float | None] = set()  # for which the searches have their importance functions

    def unsupported(self) -> str | None:
        """Returns a reason if there are too many starts, or if ordinary paths of the return would be refused."""
        if len(self.task.starts) > MOST_STARTS:
            return f"a rare event is searched for from each start, and the limit is {MOST_STARTS} starts"
        # A replica's draws are not held, so the limit on the paths of `exit_times` does not apply.
        return dataclasses.replace(self.plain, sample_exits=None).unsupported()

    def solver_at(self, sizes: Sizes) -> Solver:
        """Returns the given solver with these sizes, and with `splitting=True` so that it repeats this method."""
        return resized(self.given, sizes.replace(splitting=True))

    def first(self, budget: float) -> Sizes:
        """Runs the ordinary paths and returns the first sizes. With no horizon, pilot runs find where to cut."""
        task = self.task
        self._ordinary = ordinary_paths(self.plain, budget / 8)
        self._searches = [self._search(start) for start in range(len(task.starts))]
        if task.problem.horizon is not None:
            return self._least_sizes(None)
        if self._fixed.until is not None:
            return self._least_sizes(self._fixed.until)

        until = self._ordinary.sizes.until
        # With no discount, the ordinary paths' cut says little of when a rare event happens. So exploring starts from
        # an early cut, and moves it out.
        if task.problem.is_open_ended:
            jump_rate = rates_at(task.problem, task.starts).jumps
            until = max(first_cut(task, 0.0, is_noisy=True), float(divide(_FIRST_JUMPS, jump_rate)))
        # All the searches share one cut, so each can only move it later.
        for search in self._searches:
            until = self._explored_cut(search, until, budget)
        return self._least_sizes(until)

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of all the replicas at these sizes, and of learning if their cut is a new one."""
        paths = sizes.paths
        learning = 0.0
        if sizes.until not in self._learned_cuts:
            paths += _PILOT_REPLICAS * paths_in_a_replica(self.task)
            learning = _LEARNING_SECONDS
        return len(self.task.starts) * (learning + paths * seconds_of_a_path(self.task, sizes, self.plain.scheme))

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Measures the event from each start, and returns that joined to the ordinary paths' solution."""
        self._learned_cuts.add(sizes.until)
        report_one_start = scaled(report, 1 / len(self._searches))
        measurements = [search.measure(sizes, report_one_start) for search in self._searches]
        return self.target.solution(self.task, self._ordinary.solution, measurements)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns sizes with a later cut, or else with more steps, or else with more replicas."""
        tol = self.task.tol
        # No size reduces `UNSTEERED`, so it does not drive the sizes. An event that was not met has no estimate to
        # refine.
        mendable = solution.error - solution.errors.get(UNSTEERED, 0)
        if solution.worst(NOT_MET) or mendable.max() <= tol:
            return None
        # More replicas reduce both of these.
        noise = solution.errors[SAMPLING] + solution.errors[ROUTES]
        for less_biased in self._less_biased_sizes(sizes, solution, float(noise.max())):
            if self.seconds(less_biased) <= budget:
                return less_biased
        if self._fixed.paths:
            return None

        biases = mendable - noise
        # The noise may have what the biases leave of the tolerance, and at least a third of it.
        excess = float(np.max(noise / np.maximum(tol - biases, tol / 3)))
        wanted_share = growth_factor(excess, INDEPENDENT_ORDER, _MOST_PATH_GROWTH) - 1
        # Earlier replicas are kept, so only the further ones need the budget. They may have half of it.
        share = min(wanted_share, 0.5 * budget / self.seconds(sizes))
        replica_paths = paths_in_a_replica(self.task)
        further = int(share * sizes.paths // replica_paths * replica_paths)
        return sizes.replace(paths=sizes.paths + further) if further > _LEAST_PATH_GROWTH * sizes.paths else None

    def advice(self, sizes: Sizes, solution: Solution) -> str:
        """Returns what the user should change to reduce the largest error."""
        largest = max(solution.errors, key=solution.worst)
        if largest is HORIZON_CUT:
            return f"The event still happens after until={sizes.until:g}. Raise budget, or give a horizon."
        # The base class is shown only the largest error, so that a smaller source's advice cannot take its place.
        return largest.advice or super().advice(sizes, solution._replace(errors={largest: solution.errors[largest]}))

    def _search(self, start: int) -> Search:
        """Returns a new search from the start with this index, with noise of its own."""
        task = self.task._replace(starts=self.task.starts[[start]], key=independent_key(self.task.key, start))
        return self.target.search(task, self.plain.scheme, self._ordinary.solution, start)

    def _explored_cut(self, search: Search, until: float, budget: float) -> float:
        """Returns the first cut, from `until` on, after which little of the event's chance is still to come.

        It stops short of that if a run with the next cut would take too much of the budget: more than half of it while
        no path has met the event, and otherwise more than 1.5 times it. These factors are rules of thumb.
        """
        task = self.task
        is_open_ended = task.problem.is_open_ended
        relative_tol = task.bound.rtol if task.bound and task.bound.rtol else task.tol
        chance = 0.0
        for _ in range(_MOST_CUTS):
            earlier_chance = chance
            chance, to_come = search.explore(self._least_sizes(until))
            # `to_come` is the chance that may follow the cut. It must be within the cut's share of the tolerance, with
            # a margin. The test fails while no path has met the event.
            is_settled = to_come < 0.8 * _BIAS_SHARE * relative_tol * chance
            if is_open_ended:
                # A few early hits show nothing of the cut, so the run with the cut before must have found at least an
                # eighth of this chance. An event that is not rare has enough hits, and needs no such check.
                is_late_enough = is_settled and (chance > FAR or earlier_chance > chance / 8)
            else:
                # Under a discount the ordinary paths' cut is trusted, even if no path has met the event.
                is_late_enough = is_settled or not chance
            if is_late_enough:
                break
            later = rounded(_cut_growth(chance, to_come) * until)
            most_seconds = (1.5 if chance else 0.5) * budget  # an event that was met is worth more
            if self.seconds(self._least_sizes(later)) > most_seconds:
                break
            until = later
        return until

    def _less_biased_sizes(self, sizes: Sizes, solution: Solution, noise: float) -> list[Sizes]:
        """Returns sizes that mend the cut and sizes that mend the steps, if those errors are large beside the noise.

        No replica can be kept for other steps or another cut, so both begin again with the fewest. The list is in the
        order of preference, and may be empty. A bias under a quarter of the noise is left until more replicas show it.
        """
        allowed = _BIAS_SHARE * self.task.tol
        options = []
        # The cut is allowed twice as much as the steps. A new cut also costs a new importance function.
        if solution.worst(HORIZON_CUT) > max(2 * allowed, noise / 4) and not self._fixed.until:
            later = with_a_later_cut(sizes)
            least = self._least_sizes(later.until)
            options.append(least.replace(steps=self._fixed.steps or max(least.steps, later.steps)))
        step_error = solution.worst(TIME_STEP)
        if step_error > max(allowed, noise / 4) and not self._fixed.steps:
            steps = even(step_factor(step_error / allowed) * sizes.steps)
            options.append(sizes.replace(steps=steps, paths=self._least_sizes(sizes.until).paths))
        return options

    def _least_sizes(self, until: float | None) -> Sizes:
        """Returns the least sizes for this cut. Their steps are stable, and as fine as those of the ordinary paths."""
        task = self.task
        problem = task.problem
        fixed = self._fixed
        ordinary = self._ordinary.sizes
        rates = rates_at(problem, task.starts)
        span = span_of(problem, until)
        growth = fixed.growth or (_OPEN_ENDED_GROWTH if problem.is_open_ended else min(ordinary.growth, _MOST_GROWTH))

        # Each stage needs a pair of steps. For stability, the longest step times the drift's rate is at most a half.
        for_stages = 2 * wanted_stages(rates.drift, span)
        for_stability = span * max(2 * rates.drift, rates.jumps / _MOST_JUMPS_IN_A_STEP) * last_step(growth)
        steps = max(for_stages, for_stability, fewest_steps(task, until, growth))
        # The ordinary paths' steps are scaled to this cut. With no horizon and no discount the cut is unrelated to
        # theirs.
        if not problem.is_open_ended:
            steps = max(steps, ordinary.steps * (until / ordinary.until if until else 1))
        paths = fixed.paths or _FEWEST_REPLICAS * paths_in_a_replica(task)
        return path_sizes(paths, fixed.steps or even(steps), until, growth)


def ordinary_paths(plain: PathEstimator, budget: float) -> Outcome:
    """Returns a rough solution for the whole law. It chooses its own sizes, as the user's are for the rare target."""
    without_sizes = resized(plain.given, dict.fromkeys([*plain.fixed, "splitting"]))
    task = plain.task._replace(target=None, bound=None, tol=max(plain.task.tol, _ORDINARY_TOL))
    return solve(dataclasses.replace(plain, given=without_sizes, task=task), budget, progress=False)


def _cut_growth(chance: float, to_come: float) -> float:
    """Returns the factor by which exploring moves the cut, which is larger if more of the chance is still to come."""
    if to_come >= chance / 2:
        return 4
    return 2 if to_come > 0.1 * chance else 1.5


def stacked_bars(bars: Sequence[dict[ErrorSource, float]]) -> Errors:
    """Returns each source's error bars at all the starts, from the bars of each start."""
    return {source: np.array([of_a_start[source] for of_a_start in bars]) for source in bars[0]}
