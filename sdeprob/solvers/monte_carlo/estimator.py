"""Monte Carlo's estimator: a first guess at the sizes, and then what each run's errors ask for."""

import dataclasses
import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import OnProgress, no_progress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solution import UNSEEN, Solution, Task
from sdeprob.errors import BudgetError, ModelError
from sdeprob.laws.estimate import DEFAULT_TOL
from sdeprob.laws.statistics import Mean, Probability, may_lack_mean
from sdeprob.simulation.costs import chunk_size, forecast
from sdeprob.simulation.orders import has_exact_steps
from sdeprob.simulation.time_grid import FIRST_PAIRS
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, RARE_EVENTS, ROUNDING, SAMPLING, TIME_STEP
from sdeprob.solvers.monte_carlo.parts import parts_of
from sdeprob.solvers.monte_carlo.planning import Sizes, plan_simulation, timeline_of
from sdeprob.solvers.monte_carlo.sampling import MOST_STARTS_IN_BLOCKS, Run, sample, sample_traced
from sdeprob.solvers.monte_carlo.sizing import (
    bias_goal,
    even,
    fewest_steps,
    first_cut,
    last_step,
    less_biased,
    span_of,
    step_growth,
)

if TYPE_CHECKING:
    from sdeprob.solvers.monte_carlo.solver import MonteCarlo

PILOT_PATHS = 8192
FIRST_STEPS = 2 * FIRST_PAIRS
_FEWEST_PATHS = 16
_LIMITS = {"paths": 2**31, "steps": 2**30}  # on what a user gives
_HELD_LIMIT = 2**26  # on paths times starts, where all draws are in memory at once
# of those that are chosen here
_MOST_HELD = 10**7
_MOST_PATHS = 2**30
_MOST_TO_FIND_RARE_EVENTS = 2**20
_MEAN_EXPONENT = 1.5  # on Sobol points, a mean needs about this power of the accuracy in paths
_TYPICAL_NOISE = 1.2  # the sampling error times the root of the paths, which is from 0.9 to 1.2 in the gallery
_TYPICAL_NOISE_WITH_JUMPS = 1.5
_BRIEF = 0.1  # nominal seconds
_LONG = 5.0  # nominal seconds
_DRAW_SECONDS = 6e-8  # to start a path, and to sort its return
_SEARCH_SECONDS = 0.02  # that a few runs take to estimate their errors, however small they are


class PathEstimator(Estimator["MonteCarlo"]):
    """One run gives every error, since each path has a coarse path beside it."""

    is_traceable = True
    last: Run

    def __init__(self, given: "MonteCarlo", task: Task):
        super().__init__(given, task)
        self.scheme = given._scheme
        self._given = Sizes.of(given)
        self.holds_all_draws = task.is_traced or len(task.starts) > MOST_STARTS_IN_BLOCKS

    def unsupported(self) -> str | None:
        for name, limit in _LIMITS.items():
            if (count := getattr(self._given, name) or 0) > limit:
                return f"{name} is {count:.3g}, and the limit is {limit:.3g}"
        draws = len(self.task.starts) * (self._given.paths or _FEWEST_PATHS)
        if draws > _HELD_LIMIT and self.holds_all_draws:
            return f"paths times starts is {draws:.3g}, and the limit is {_HELD_LIMIT:.3g}; lower paths, or split x0"
        if self.given.precision == "float64" and not self.task.problem.is_float64:
            return "under jit, vmap or grad the precision is JAX's, so precision='float64' needs jax_enable_x64"
        return self.scheme.unsupported(self.task.problem)

    def first(self, budget: float) -> "MonteCarlo":
        return self._solver(self._fixed() if self.task.is_traced else self._likely(self._guessed(budget), budget))

    def seconds(self, solver: "MonteCarlo") -> float:
        sizes = Sizes.of(solver)
        return self._seconds(sizes) - self._kept_seconds(sizes)

    def forecast(self) -> float:
        """For a law that is a little skewed, and a bias of order 2."""
        task = self.task
        problem = self.task.problem
        if task.target and (task.bound or isinstance(task.target, Mean | Probability)):
            return self._forecast_by_trial()
        noise = 1.3 / task.target._share**0.5 if task.target else 2.6 if problem.jumps else 1.5
        paths = math.ceil((noise / task.tol) ** 2) if problem.is_random else 1
        steps = FIRST_STEPS * self._likely_refinement()
        steps = 2 if has_exact_steps(problem) and problem.horizon is not None else steps
        if problem.horizon is None and problem.changes_in_time:
            until = first_cut(task, rates_at(problem, task.starts).discount, is_noisy=True)
            steps = max(steps, fewest_steps(task, until, 1.0))
        return 1.5 * self._seconds(Sizes(paths, steps, None, 1.0)) + _SEARCH_SECONDS

    def _likely_refinement(self) -> float:
        """Returns how many times the fewest steps the tolerance is likely to need, for a bias of order 2."""
        return (1 if self.task.problem.horizon is not None else 2) * max(DEFAULT_TOL / self.task.tol, 1) ** 0.5

    def _forecast_by_trial(self) -> float:
        """Nothing else tells the target's size, or what Sobol points gain on it. The next run keeps these paths."""
        try:
            first = self.first(DEFAULT_BUDGET / 8)
        except BudgetError:
            return math.inf
        if self.seconds(first) > DEFAULT_BUDGET / 8:
            return 8 * self.seconds(first)
        seconds = self.seconds(first)
        excess = self.run(first, no_progress).for_target(self.task).error.max() / self.task.tol
        return seconds * min(max(excess, 1), 1e9) ** _MEAN_EXPONENT

    def run(self, solver: "MonteCarlo", report: OnProgress) -> Solution:
        sizes = Sizes.of(solver)
        previous = getattr(self, "last", None)
        if self.task.is_traced:
            return sample_traced(self.task, sizes, self.scheme)
        task = self.task
        plan = plan_simulation(self.task, sizes)
        self.last = sample(task, plan, sizes, self.scheme, solver.precision, self._seconds(sizes), report, previous)
        is_split = task.of_a_part and not task.problem.reads("accrued")
        return self.last.solution._replace(parts=partial(parts_of, task, sizes, self.scheme) if is_split else None)

    def finer(self, solver: "MonteCarlo", solution: Solution, budget: float) -> "MonteCarlo | None":
        """Mends the biases on few paths, and only then buys many."""
        task = self.task
        given = self._given
        sizes = Sizes.of(solver)
        tol = self.task.tol
        if solution.failure:
            finer = sizes._replace(steps=4 * sizes.steps)
            if given.steps or self._seconds(finer) > budget / 10:
                raise solution.failure()
            return self._solver(finer)

        most_paths = self._most_paths(sizes, budget + self._kept_seconds(sizes), sizes.paths)
        least_sampling = solution.worst(SAMPLING) * math.sqrt(sizes.paths / most_paths)
        is_short_of_time = most_paths < self._most_paths(sizes, math.inf, sizes.paths)
        goal = bias_goal(tol, solution.worst(TIME_STEP), least_sampling, is_short_of_time and not given.steps)

        biases = sum(error for source, error in solution.errors.items() if source != SAMPLING)
        better = less_biased(self.last, given, task, solution, goal)
        if better != sizes:
            fitted = self._affordable(better, "steps", budget, sizes.steps)
            if self._seconds(fitted) <= budget and fitted.steps >= min(better.steps, 1.4 * sizes.steps):
                # Where a wrong guess costs little, a run to confirm that the biases are mended would cost more.
                both = fitted._replace(paths=self._more_paths(sizes, solution, 0.75 * tol, most_paths))
                is_near = np.max(biases) < 4 * tol
                return self._solver(both if is_near and self._seconds(both) < min(_BRIEF, budget / 8) else fitted)

        room = np.maximum(tol - biases, tol / 2)
        paths = self._more_paths(sizes, solution, room, most_paths)
        return self._solver(sizes._replace(paths=paths)) if paths > 1.2 * sizes.paths else None

    def _most_paths(self, sizes: Sizes, budget: float, least: int) -> int:
        """Returns how many paths of these steps the budget and the memory allow."""
        if self._given.paths is not None or not self.task.problem.is_random:
            return sizes.paths
        most = max(_MOST_HELD // len(self.task.starts) if self.holds_all_draws else _MOST_PATHS, least)
        return self._affordable(sizes._replace(paths=most), "paths", budget, least).paths

    def _kept_seconds(self, sizes: Sizes) -> float:
        """Returns the work that a run at these sizes saves by keeping the paths of the last one."""
        last = getattr(self, "last", None)
        kept = 0 if last is None else last.paths_kept_for(sizes)
        return self._seconds(sizes._replace(paths=kept)) if kept else 0.0

    def _more_paths(self, sizes: Sizes, solution: Solution, room: Array, most: int) -> int:
        """Returns how many bring the sampling error within `room`."""
        factor = np.max(solution.errors[SAMPLING] / room) ** (_MEAN_EXPONENT if self.task.target == Mean() else 1.9)
        # Go in stages, since each larger run can reveal a bias that the last one could not resolve.
        wanted = math.ceil(sizes.paths * (32 if factor > 64 else max(factor, 1.5 * (factor > 0.6))))
        if solution.worst(UNSEEN) or solution.worst(RARE_EVENTS) > self.task.tol / 2:
            wanted = max(wanted, min(16 * sizes.paths, _MOST_TO_FIND_RARE_EVENTS))
        return max(min(self._rounded_up(sizes, wanted), most), sizes.paths)

    def _rounded_up(self, sizes: Sizes, paths: int) -> int:
        """Sobol points are most even in large powers of two. A long run is rounded up less, since that costs more."""
        digits = 2 if self._seconds(sizes._replace(paths=paths)) < _LONG else 3
        unit = 2 ** max(paths.bit_length() - digits, 4)
        return -(-paths // unit) * unit

    def advice(self, solver: "MonteCarlo", solution: Solution) -> str:
        if warning := timeline_of(self.task, solver.until).warning:
            return warning
        if solution.sample and may_lack_mean(solution.law, solution.sample).any():
            return (
                "The law's tail is so heavy that its mean may be infinite, and then no size converges. Its quantiles "
                "are still of use. For a finite mean, give a horizon or more discount, or bound what is paid."
            )
        source = (
            UNSEEN
            if solution.worst(UNSEEN) and solution.worst(RARE_EVENTS)
            else max(solution.errors, key=solution.worst)
        )
        if source is ROUNDING and source.advice:
            return source.advice
        paths = solver.paths or 0
        size = source.size or "paths"
        text = f"Raise {size}, or leave it out." if getattr(self._given, size) else "Raise budget or tol."
        if size == "paths" and self._given.paths is None and len(self.task.starts) > MOST_STARTS_IN_BLOCKS:
            text = "Raise tol, or ask for more with solver=sp.MonteCarlo(paths=...)."
        causes = {
            UNSEEN: f"All {paths} paths gave one return, but the model may allow others that are rarer. ",
            RARE_EVENTS: f"A jump, ending or payment that matters is too rare for {paths} paths to sample well. ",
            HORIZON_CUT: f"At the cut {100 * self.last.endings.unfinished:.3g}% of paths were unfinished, and the "
            "return had not settled. Give a horizon or more discount. ",
        }
        if solution.worst(SAMPLING) * math.sqrt(paths) > 30:
            causes[SAMPLING] = (
                "The law has a heavy tail or a rare large outcome; central quantiles are better than this. "
            )
        return causes.get(source, "") + text

    def _solver(self, sizes: Sizes) -> "MonteCarlo":
        return dataclasses.replace(self.given, **sizes._asdict())

    def _seconds(self, sizes: Sizes) -> float:
        task = self.task
        problem = self.task.problem
        draws = sizes.paths * len(task.starts)
        steps = max(sizes.steps, 2 * timeline_of(task, sizes.until).pieces)
        jumps = rates_at(problem, task.starts).jumps * span_of(problem, sizes.until) / steps if problem.jumps else 0.0
        share = 2 / 3 if has_exact_steps(problem) else 1  # with no coarse path
        return share * forecast(problem, self.scheme, draws, steps, jumps).seconds + draws * _DRAW_SECONDS

    def _affordable(self, sizes: Sizes, name: str, budget: float, least: int) -> Sizes:
        """The sizes, with one of them lowered to fit the budget."""
        share = min(max(budget, 0) / self._seconds(sizes), 1)
        return sizes._replace(**{name: max(int(getattr(sizes, name) * share) // 2 * 2, least)})

    def _fixed(self) -> Sizes:
        given = self._given
        problem = self.task.problem
        is_steady = problem.discount_rate is not None and problem.has_constant_discount and not problem.schedules
        needed = {"paths": problem.is_random, "steps": True, "until": problem.horizon is None and not is_steady}
        self.require_fixed([name for name, is_needed in needed.items() if is_needed])
        return given._replace(paths=given.paths or 1, growth=given.growth or (4.0 if problem.horizon is None else 1.0))

    def _likely(self, pilot: Sizes, budget: float) -> Sizes:
        """Returns sizes that are likely to meet the tolerance, if they cost less than a search. If not, the pilot's."""
        task = self.task
        problem = self.task.problem
        given = self._given
        if task.target or not problem.is_random:
            return pilot
        noise = _TYPICAL_NOISE_WITH_JUMPS if problem.jumps else _TYPICAL_NOISE
        paths = given.paths or max(self._rounded_up(pilot, math.ceil((noise / task.tol) ** 2)), pilot.paths)
        steps = pilot.steps
        if not (given.steps or has_exact_steps(problem)):
            steps = max(steps, FIRST_STEPS * round(self._likely_refinement()))
        likely = pilot._replace(paths=paths, steps=steps)
        return likely if self._seconds(likely) < min(_SEARCH_SECONDS, budget / 8) else pilot

    def _guessed(self, budget: float) -> Sizes:
        task = self.task
        problem = self.task.problem
        given = self._given
        rates = rates_at(problem, task.starts)
        must_fade = problem.horizon is None and not problem.can_end_early
        must_fade &= not problem.is_open_ended
        if must_fade and problem.has_constant_discount and rates.discount <= 0:
            raise ModelError(f"With no horizon, discount_rate must be positive; got {rates.discount:g}.")
        is_noisy = problem.moves_at_random
        until = (
            None if problem.horizon is not None else given.until or first_cut(task, rates.discount, is_noisy=is_noisy)
        )
        span = span_of(problem, until)
        pilot = min(PILOT_PATHS, max(_MOST_HELD // 16 // len(task.starts), _FEWEST_PATHS))
        growth = given.growth or step_growth(span, rates.discount, math.inf)
        plain_steps = fewest_steps(task, until, growth) * (1 if is_noisy or problem.schedules else 8)
        sizes = Sizes(given.paths or (pilot if problem.is_random else 1), given.steps or plain_steps, until, growth)
        if given.paths is None:
            sizes = self._affordable(sizes, "paths", budget, min(sizes.paths, chunk_size(problem), 256))
        if given.steps:
            return sizes
        if given.paths is None and plain_steps > 8 * FIRST_STEPS:
            sizes = self._affordable(sizes, "paths", budget / 4, min(sizes.paths, 256))
        stable = span * max(rates.drift / 0.9, rates.jumps / 16)  # the coarse path's double steps must be stable too
        if stable * last_step(sizes.growth) > sizes.steps:
            if stable > 4 * plain_steps:
                sizes = sizes._replace(growth=given.growth or 1.0)
            sizes = sizes._replace(steps=even(stable * last_step(sizes.growth)))
            if given.paths is None:
                sizes = self._affordable(sizes, "paths", budget / 8, min(sizes.paths, 256))
            sizes = self._affordable(sizes, "steps", budget / 8, plain_steps)
        if problem.jumps and self._seconds(sizes) > 2 * budget:
            raise BudgetError(
                f"A path has about {span * rates.jumps:.2g} jumps, too many to follow within the budget. "
                f"Raise budget to {math.ceil(8 * self._seconds(sizes)):g}, or declare many small jumps as diffusion."
            )
        return sizes
