"""The estimator of a rare event: its search from each start, and the sizes of those searches."""

import dataclasses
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
from sdeprob.solvers.monte_carlo.planning import given_path_sizes, path_sizes
from sdeprob.solvers.monte_carlo.sizing import fewest_steps, first_cut, last_step, span_of
from sdeprob.solvers.monte_carlo.splitting.search import (
    FEWEST_REPLICAS,
    FEWEST_STAGES,
    MOST_STAGES,
    NOT_MET,
    ROUTES,
    UNSTEERED,
    Measurement,
    Search,
    paths_in_a_replica,
    seconds_of_a_path,
)

MOST_STARTS = 64
FAR = 2e-3  # a chance above which ordinary paths serve for a quantile
_ORDINARY_TOL = 0.03  # for the ordinary paths, which give the rest of the law
_LEARNING_SECONDS = 4.0  # nominal, to learn the importance function for each cut
_PREPARING = 10  # replicas that are spent on that
_BIAS_SHARE = 0.3  # of the tolerance, for the steps and for the cut
_MOST_CUTS = 14  # that exploring tries
_MOST_PATH_GROWTH = 8
_LEAST_PATH_GROWTH = 0.15  # as a share of the paths so far


class RareTarget(Protocol):
    """What is rare, and how its measurements join the results of ordinary paths."""

    def search(self, task: Task, scheme: Scheme, ordinary: Solution, start: int) -> Search:
        """Returns the search from one start, whose own task this is."""

    def solution(self, task: Task, ordinary: Solution, measurements: list[Measurement]) -> Solution:
        """Returns the solution from a measurement at each start."""


@dataclasses.dataclass(eq=False)
class RareEstimator(Estimator):
    """It has one search from each start, all at the same sizes. `paths` counts those of all the replicas.

    Attributes:
        plain: The estimator that would take the same task with ordinary paths alone.
    """

    plain: PathEstimator
    target: RareTarget

    def __post_init__(self) -> None:
        self._fixed = given_path_sizes(self.given)
        self._searches: list[Search] = []
        self._learned_cuts: set[float | None] = set()

    def unsupported(self) -> str | None:
        if len(self.task.starts) > MOST_STARTS:
            return f"a rare event is searched for from each start, and the limit is {MOST_STARTS} starts"
        return dataclasses.replace(self.plain, sample_exits=None).unsupported()

    def solver_at(self, sizes: Sizes) -> Solver:
        return resized(self.given, sizes.replace(splitting=True))

    def first(self, budget: float) -> Sizes:
        """Runs the ordinary paths. With no horizon, it then explores for how long paths must be followed."""
        task = self.task
        self._ordinary = self._ordinary_paths(budget / 8)
        self._searches = [self._search(start) for start in range(len(task.starts))]
        until = self._fixed.until if task.problem.horizon is None else None
        if until is None and task.problem.horizon is None:
            until = self._ordinary.sizes.until
            if task.problem.is_open_ended:
                jump_rate = rates_at(task.problem, task.starts).jumps
                until = max(first_cut(task, 0.0, is_noisy=True), float(divide(16.0, jump_rate)))
            for search in self._searches:
                until = self._explored_cut(search, until, budget)
        return self._sizes(until)

    def seconds(self, sizes: Sizes) -> float:
        paths = sizes.paths
        learning = 0.0
        if sizes.until not in self._learned_cuts:
            paths += _PREPARING * paths_in_a_replica(self.task)
            learning = _LEARNING_SECONDS
        return len(self.task.starts) * (learning + paths * seconds_of_a_path(self.task, sizes, self.plain.scheme))

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        self._learned_cuts.add(sizes.until)
        measurements = [search.measure(sizes, scaled(report, 1 / len(self._searches))) for search in self._searches]
        return self.target.solution(self.task, self._ordinary.solution, measurements)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Mends the cut, or else the steps, or else adds replicas."""
        tol = self.task.tol
        mendable = solution.error - solution.errors.get(UNSTEERED, 0)
        if solution.worst(NOT_MET) or mendable.max() <= tol:
            return None
        noise = solution.errors[SAMPLING] + solution.errors[ROUTES]
        options = []
        if solution.worst(HORIZON_CUT) > max(2 * _BIAS_SHARE * tol, noise.max() / 4) and not self._fixed.until:
            later = with_a_later_cut(sizes)
            least = self._sizes(later.until)
            options.append(least.replace(steps=self._fixed.steps or max(least.steps, later.steps)))
        if solution.worst(TIME_STEP) > max(_BIAS_SHARE * tol, noise.max() / 4) and not self._fixed.steps:
            steps = even(step_factor(solution.worst(TIME_STEP) / (_BIAS_SHARE * tol)) * sizes.steps)
            options.append(sizes.replace(steps=steps, paths=self._sizes(sizes.until).paths))
        for option in options:
            if self.seconds(option) <= budget:
                return option
        if self._fixed.paths:
            return None
        # Earlier replicas are kept, so only the further ones need the budget.
        excess = np.max(noise / np.maximum(tol - (mendable - noise), tol / 3))
        share = min(growth_factor(excess, INDEPENDENT_ORDER, _MOST_PATH_GROWTH) - 1, 0.5 * budget / self.seconds(sizes))
        unit = paths_in_a_replica(self.task)
        further = int(share * sizes.paths // unit * unit)
        return sizes.replace(paths=sizes.paths + further) if further > _LEAST_PATH_GROWTH * sizes.paths else None

    def advice(self, sizes: Sizes, solution: Solution) -> str:
        largest = max(solution.errors, key=solution.worst)
        if largest is HORIZON_CUT:
            return f"The event still happens after until={sizes.until:g}. Raise budget, or give a horizon."
        return largest.advice or super().advice(sizes, solution._replace(errors={largest: solution.errors[largest]}))

    def _ordinary_paths(self, budget: float) -> Outcome:
        """Returns a rough solution for the whole law, at sizes of its own."""
        solver = resized(self.given, dict.fromkeys([*self._fixed, "splitting"]))
        task = self.task._replace(target=None, bound=None, tol=max(self.task.tol, _ORDINARY_TOL))
        return solve(dataclasses.replace(self.plain, given=solver, task=task), budget, False)

    def _search(self, start: int) -> Search:
        key = np.random.SeedSequence([*self.task.key, start]).generate_state(2)
        task = self.task._replace(starts=self.task.starts[[start]], key=key)
        return self.target.search(task, self.plain.scheme, self._ordinary.solution, start)

    def _explored_cut(self, search: Search, until: float, budget: float) -> float:
        """Returns the first cut, from `until` on, after which little of the event's chance is still to come."""
        task = self.task
        is_open_ended = task.problem.is_open_ended
        accuracy = task.bound.rtol if task.bound and task.bound.rtol else task.tol
        chance = 0.0
        for _ in range(_MOST_CUTS):
            earlier_chance = chance
            chance, to_come = search.explore(self._sizes(until))
            is_settled = to_come < 0.8 * _BIAS_SHARE * accuracy * chance or not (chance or is_open_ended)
            # A few early hits show nothing of the cut, so a shorter run must have found much the same.
            is_confirmed = not is_open_ended or chance > FAR or earlier_chance > chance / 8
            if to_come >= chance / 2:
                later = rounded(4 * until)
            else:
                later = rounded((2 if to_come > 0.1 * chance else 1.5) * until)
            if (is_settled and is_confirmed) or self.seconds(self._sizes(later)) > (1.5 if chance else 0.5) * budget:
                break
            until = later
        return until

    def _sizes(self, until: float | None) -> Sizes:
        """Returns the least sizes for this cut. Their steps are stable, and as fine as those of the ordinary paths."""
        task = self.task
        fixed = self._fixed
        ordinary = self._ordinary.sizes
        rates = rates_at(task.problem, task.starts)
        span = span_of(task.problem, until)
        growth = fixed.growth or (3.0 if task.problem.is_open_ended else min(ordinary.growth, 8.0))
        steps = max(
            2 * np.clip(2 * rates.drift * span, FEWEST_STAGES, MOST_STAGES),
            span * max(2 * rates.drift, rates.jumps / 24) * last_step(growth),
            fewest_steps(task, until, growth),
            0 if task.problem.is_open_ended else ordinary.steps * (until / ordinary.until if until else 1),
        )
        paths = fixed.paths or FEWEST_REPLICAS * paths_in_a_replica(task)
        return path_sizes(paths, fixed.steps or even(steps), until, growth)


def stacked(bars: list[dict[ErrorSource, float]]) -> Errors:
    """Returns the error bars of all the starts, from those of each."""
    return {source: np.array([of_a_start[source] for of_a_start in bars]) for source in bars[0]}
