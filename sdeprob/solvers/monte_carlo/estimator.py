"""Monte Carlo's estimator: a first guess at the sizes, and then what each run's errors ask for."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from sdeprob._runtime.arrays import ArrayLike
from sdeprob._runtime.progress import OnProgress, no_progress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.growth import MOST_STEP_GROWTH, SOBOL_LAW_ORDER, SOBOL_MEAN_ORDER, growth_factor
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.sizes import Sizes, even
from sdeprob.accuracy.solution import UNSEEN, Solution, Task
from sdeprob.errors import BudgetError, ModelError
from sdeprob.laws.estimate import DEFAULT_TOL
from sdeprob.laws.statistics import Mean, Probability, may_lack_mean
from sdeprob.simulation.costs import chunk_size, forecast
from sdeprob.simulation.orders import has_exact_steps
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.time_grid import FIRST_PAIRS
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, RARE_EVENTS, ROUNDING, SAMPLING, TIME_STEP
from sdeprob.solvers.monte_carlo.parts import parts_of
from sdeprob.solvers.monte_carlo.planning import given_path_sizes, path_sizes, plan_simulation, timeline_of
from sdeprob.solvers.monte_carlo.sampling import MOST_STARTS_IN_BLOCKS, Run, sample, sample_traced
from sdeprob.solvers.monte_carlo.sizing import (
    bias_goal,
    fewest_steps,
    first_cut,
    last_step,
    less_biased,
    span_of,
    step_growth,
)

PILOT_PATHS = 8192
FIRST_STEPS = 2 * FIRST_PAIRS
_FEWEST_PATHS = 16
_FEWEST_IN_A_PILOT = 256  # paths, however small the budget
_LIMITS = {"paths": 2**31, "steps": 2**30}  # on what a user gives
_HELD_LIMIT = 2**26  # on paths times starts, where all draws are in memory at once
_MOST_HELD = 10**7  # the same, where the paths are chosen here
_MOST_PATHS = 2**30  # that are chosen here
_MOST_TO_FIND_RARE_EVENTS = 2**20
_MOST_PATH_GROWTH = 32  # since each larger run can reveal a bias that the last one could not resolve
_TYPICAL_NOISE = 1.2  # the sampling error times the root of the paths, which is from 0.9 to 1.2 in the gallery
_TYPICAL_NOISE_WITH_JUMPS = 1.5
_BRIEF = 0.1  # nominal seconds, within which a wrong guess at the sizes costs less than a run to confirm them
_LONG = 5.0  # nominal seconds, from which paths are rounded up less
_DRAW_SECONDS = 6e-8  # to start a path, and to sort its return
_SEARCH_SECONDS = 0.02  # that a few runs take to estimate their errors, however small they are


@dataclasses.dataclass(eq=False)
class PathEstimator(Estimator):
    """One run gives every error, since each path has a coarse path beside it. Its solution's `details` are a `Run`.

    Attributes:
        precision: As in `MonteCarlo`.
        sample_exits: For `exit_times`: makes a run that studies how paths end, in place of their returns.
    """

    scheme: Scheme
    precision: str | None = None
    sample_exits: Callable[[Task, Sizes, Scheme, OnProgress], Run] | None = None

    is_traceable = True

    def __post_init__(self) -> None:
        self.fixed = given_path_sizes(self.given)
        is_crowded = len(self.task.starts) > MOST_STARTS_IN_BLOCKS
        self._holds_all_draws = self.task.is_traced or is_crowded or self.sample_exits is not None
        self._previous: Run | None = None  # whose paths the next run keeps, if it only adds to them

    def unsupported(self) -> str | None:
        for name, limit in _LIMITS.items():
            if (count := self.fixed[name] or 0) > limit:
                return f"{name} is {count:.3g}, and the limit is {limit:.3g}"
        draws = len(self.task.starts) * (self.fixed.paths or _FEWEST_PATHS)
        if draws > _HELD_LIMIT and self._holds_all_draws:
            return f"paths times starts is {draws:.3g}, and the limit is {_HELD_LIMIT:.3g}; lower paths, or split x0"
        if self.precision == "float64" and not self.task.problem.is_float64:
            return "under jit, vmap or grad the precision is JAX's, so precision='float64' needs jax_enable_x64"
        return self.scheme.unsupported(self.task.problem)

    def first(self, budget: float) -> Sizes:
        return self._traced_sizes() if self.task.is_traced else self._likely(self._pilot(budget), budget)

    def seconds(self, sizes: Sizes) -> float:
        return self.seconds_afresh(sizes) - self._kept_seconds(sizes)

    def seconds_afresh(self, sizes: Sizes) -> float:
        """Returns the nominal time of a run that keeps no path of an earlier one."""
        task = self.task
        problem = task.problem
        draws = sizes.paths * len(task.starts)
        steps = max(sizes.steps, 2 * timeline_of(task, sizes.until).pieces)
        jumps_in_a_step = 0.0
        if problem.jumps:
            jumps_in_a_step = rates_at(problem, task.starts).jumps * span_of(problem, sizes.until) / steps
        share = 2 / 3 if has_exact_steps(problem) else 1  # exact steps need no coarse path
        return share * forecast(problem, self.scheme, draws, steps, jumps_in_a_step).seconds + draws * _DRAW_SECONDS

    def forecast(self) -> float:
        """Returns the time for a law that is a little skewed, and a bias of order 2."""
        task = self.task
        problem = task.problem
        if task.target and (task.bound or isinstance(task.target, Mean | Probability)):
            return self._forecast_by_trial()
        noise = 2.6 if problem.jumps else 1.5
        if task.target:
            noise = 1.3 / task.target._share**0.5
        paths = math.ceil((noise / task.tol) ** 2) if problem.is_random else 1
        steps = FIRST_STEPS * self._likely_refinement()
        if has_exact_steps(problem) and problem.horizon is not None:
            steps = 2
        if problem.horizon is None and problem.changes_in_time:
            until = first_cut(task, rates_at(problem, task.starts).discount, is_noisy=True)
            steps = max(steps, fewest_steps(task, until, 1.0))
        return 1.5 * self.seconds_afresh(path_sizes(paths, steps)) + _SEARCH_SECONDS

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        task = self.task
        if task.is_traced:
            return sample_traced(task, sizes, self.scheme)
        if self.sample_exits is not None:
            run = self.sample_exits(task, sizes, self.scheme, report)
        else:
            plan = plan_simulation(task, sizes)
            seconds = self.seconds_afresh(sizes)
            run = self._previous = sample(
                task, plan, sizes, self.scheme, self.precision, seconds, report, self._previous
            )
        has_parts = task.of_a_part and not task.problem.reads("accrued")
        parts = partial(parts_of, task, sizes, self.scheme) if has_parts else None
        return run.solution._replace(parts=parts, details=run)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Mends the biases on few paths, and only then buys many."""
        tol = self.task.tol
        if solution.failure:
            finer = sizes.replace(steps=MOST_STEP_GROWTH * sizes.steps)
            if self.fixed.steps or self.seconds_afresh(finer) > budget / 10:
                raise solution.failure()
            return finer

        most_paths = self._most_paths(sizes, budget + self._kept_seconds(sizes))
        least_sampling = solution.worst(SAMPLING) * math.sqrt(sizes.paths / most_paths)
        is_short_of_time = most_paths < self._most_paths(sizes, math.inf)
        goal = bias_goal(tol, solution.worst(TIME_STEP), least_sampling, is_short_of_time and not self.fixed.steps)

        biases = sum(error for source, error in solution.errors.items() if source != SAMPLING)
        wanted = less_biased(solution.details, self.fixed, self.task, solution, goal)
        if wanted != sizes:
            finer = self._affordable(wanted, "steps", budget, sizes.steps)
            if self.seconds_afresh(finer) <= budget and finer.steps >= min(wanted.steps, 1.4 * sizes.steps):
                with_paths = finer.replace(paths=self._more_paths(sizes, solution, 0.75 * tol, most_paths))
                is_brief = self.seconds_afresh(with_paths) < min(_BRIEF, budget / 8)
                return with_paths if is_brief and np.max(biases) < 4 * tol else finer

        paths = self._more_paths(sizes, solution, np.maximum(tol - biases, tol / 2), most_paths)
        return sizes.replace(paths=paths) if paths > 1.2 * sizes.paths else None

    def advice(self, sizes: Sizes, solution: Solution) -> str:
        if warning := timeline_of(self.task, sizes.until).warning:
            return warning
        if solution.sample and may_lack_mean(solution.law, solution.sample).any():
            return (
                "The law's tail is so heavy that its mean may be infinite, and then no size converges. Its quantiles "
                "are still of use. For a finite mean, give a horizon or more discount, or bound what is paid."
            )
        source = max(solution.errors, key=solution.worst)
        if solution.worst(UNSEEN) and solution.worst(RARE_EVENTS):
            source = UNSEEN
        if source is ROUNDING and source.advice:
            return source.advice
        if source is HORIZON_CUT and solution.details.endings.mean_is_growing and not self.fixed.until:
            return (
                "The return changes more in each window of time than in the one before, so its mean may be infinite. "
                "Give a horizon or more discount, or bound what is paid."
            )
        name = source.size or "paths"
        remedy = f"Raise {name}, or leave it out." if self.fixed[name] else "Raise budget or tol."
        if name == "paths" and self.fixed.paths is None and len(self.task.starts) > MOST_STARTS_IN_BLOCKS:
            remedy = "Raise tol, or ask for more with solver=sp.MonteCarlo(paths=...)."
        unfinished = solution.details.endings.unfinished
        causes = {
            UNSEEN: f"All {sizes.paths} paths gave one return, but the model may allow others that are rarer. ",
            RARE_EVENTS: f"A jump, ending or payment that matters is too rare for {sizes.paths} paths to sample well. ",
            HORIZON_CUT: f"At the cut {100 * unfinished:.3g}% of paths were unfinished, and the "
            "return had not settled. Give a horizon or more discount. ",
        }
        if solution.worst(SAMPLING) * math.sqrt(sizes.paths) > 30:
            causes[SAMPLING] = (
                "The law has a heavy tail or a rare large outcome; central quantiles are better than this. "
            )
        return causes.get(source, "") + remedy

    def _traced_sizes(self) -> Sizes:
        """Returns the given sizes, of which all that matter must have been given."""
        problem = self.task.problem
        is_steady = problem.discount_rate is not None and problem.has_constant_discount and not problem.schedules
        needed = {"paths": problem.is_random, "steps": True, "until": problem.horizon is None and not is_steady}
        self.require_fixed(name for name, is_needed in needed.items() if is_needed)
        growth = self.fixed.growth or (4.0 if problem.horizon is None else 1.0)
        return self.fixed.replace(paths=self.fixed.paths or 1, growth=growth)

    def _pilot(self, budget: float) -> Sizes:
        """Returns the sizes of a small run whose steps are stable, and follow every date and switch."""
        task = self.task
        problem = task.problem
        fixed = self.fixed
        rates = rates_at(problem, task.starts)
        must_fade = problem.horizon is None and not problem.can_end_early and not problem.is_open_ended
        if must_fade and problem.has_constant_discount and rates.discount <= 0:
            raise ModelError(f"With no horizon, discount_rate must be positive; got {rates.discount:g}.")
        is_noisy = problem.moves_at_random
        until = None
        if problem.horizon is None:
            until = fixed.until or first_cut(task, rates.discount, is_noisy=is_noisy)
        span = span_of(problem, until)
        paths = min(PILOT_PATHS, max(_MOST_HELD // 16 // len(task.starts), _FEWEST_PATHS)) if problem.is_random else 1
        growth = fixed.growth or step_growth(span, rates.discount, math.inf)
        plain_steps = fewest_steps(task, until, growth) * (1 if is_noisy or problem.schedules else 8)
        sizes = path_sizes(fixed.paths or paths, fixed.steps or plain_steps, until, growth)
        sizes = self._with_affordable_paths(sizes, budget, min(chunk_size(problem), _FEWEST_IN_A_PILOT))
        if fixed.steps:
            return sizes
        if plain_steps > 8 * FIRST_STEPS:
            sizes = self._with_affordable_paths(sizes, budget / 4)
        # The coarse path's double steps must be stable too.
        stable_steps = span * max(rates.drift / 0.9, rates.jumps / 16)
        if stable_steps * last_step(sizes.growth) > sizes.steps:
            if stable_steps > 4 * plain_steps:
                sizes = sizes.replace(growth=fixed.growth or 1.0)
            sizes = sizes.replace(steps=even(stable_steps * last_step(sizes.growth)))
            sizes = self._affordable(self._with_affordable_paths(sizes, budget / 8), "steps", budget / 8, plain_steps)
        if problem.jumps and (seconds := self.seconds_afresh(sizes)) > 2 * budget:
            raise BudgetError(
                f"A path has about {span * rates.jumps:.2g} jumps, too many to follow within the budget. "
                f"Raise budget to {math.ceil(8 * seconds):g}, or declare many small jumps as diffusion."
            )
        return sizes

    def _likely(self, pilot: Sizes, budget: float) -> Sizes:
        """Returns sizes that are likely to meet the tolerance if they cost less than a search, and else the pilot's."""
        task = self.task
        problem = task.problem
        if task.target or not problem.is_random:
            return pilot
        noise = _TYPICAL_NOISE_WITH_JUMPS if problem.jumps else _TYPICAL_NOISE
        paths = self.fixed.paths or max(self._rounded_up(pilot, math.ceil((noise / task.tol) ** 2)), pilot.paths)
        steps = pilot.steps
        if not (self.fixed.steps or has_exact_steps(problem)):
            steps = max(steps, FIRST_STEPS * round(self._likely_refinement()))
        likely = pilot.replace(paths=paths, steps=steps)
        return likely if self.seconds_afresh(likely) < min(_SEARCH_SECONDS, budget / 8) else pilot

    def _likely_refinement(self) -> float:
        """Returns how many times the fewest steps the tolerance is likely to need, for a bias of order 2."""
        return (1 if self.task.problem.horizon is not None else 2) * max(DEFAULT_TOL / self.task.tol, 1) ** 0.5

    def _forecast_by_trial(self) -> float:
        """Only a trial tells a target's size, and what Sobol points gain on it. The next run keeps the trial's paths."""
        try:
            sizes = self.first(DEFAULT_BUDGET / 8)
        except BudgetError:
            return math.inf
        seconds = self.seconds_afresh(sizes)
        if seconds > DEFAULT_BUDGET / 8:
            return 8 * seconds
        excess = self.run(sizes, no_progress).for_target(self.task).error.max() / self.task.tol
        return seconds * min(max(excess, 1), 1e9) ** (1 / SOBOL_MEAN_ORDER)

    def _more_paths(self, sizes: Sizes, solution: Solution, room: ArrayLike, most: int) -> int:
        """Returns how many paths bring the sampling error within `room`, up to the `most` that can be had."""
        excess = float(np.max(solution.errors[SAMPLING] / room))
        order = SOBOL_MEAN_ORDER if self.task.target == Mean() else SOBOL_LAW_ORDER
        factor = growth_factor(excess, order, 2 * _MOST_PATH_GROWTH)
        if factor == 2 * _MOST_PATH_GROWTH:  # too far to go in one run
            factor = _MOST_PATH_GROWTH
        elif excess < 0.75:  # the sampling error is well within its room, even if the next run's is a little larger
            factor = 1
        wanted = math.ceil(sizes.paths * factor)
        if solution.worst(UNSEEN) or solution.worst(RARE_EVENTS) > self.task.tol / 2:
            wanted = max(wanted, min(16 * sizes.paths, _MOST_TO_FIND_RARE_EVENTS))
        return sizes.paths if wanted == sizes.paths else max(min(self._rounded_up(sizes, wanted), most), sizes.paths)

    def _rounded_up(self, sizes: Sizes, paths: int) -> int:
        """Sobol points are most even in large powers of two. A long run is rounded up less, since that costs more."""
        digits = 2 if self.seconds_afresh(sizes.replace(paths=paths)) < _LONG else 3
        unit = 2 ** max(paths.bit_length() - digits, 4)
        return -(-paths // unit) * unit

    def _most_paths(self, sizes: Sizes, budget: float) -> int:
        """Returns how many paths of these steps the budget and the memory allow, and at least as many as there are."""
        if self.fixed.paths is not None or not self.task.problem.is_random:
            return sizes.paths
        most = _MOST_HELD // len(self.task.starts) if self._holds_all_draws else _MOST_PATHS
        return self._affordable(sizes.replace(paths=max(most, sizes.paths)), "paths", budget, sizes.paths).paths

    def _kept_seconds(self, sizes: Sizes) -> float:
        """Returns the work that a run at these sizes saves by keeping the paths of the previous one."""
        kept = 0 if self._previous is None else self._previous.paths_kept_for(sizes)
        return self.seconds_afresh(sizes.replace(paths=kept)) if kept else 0.0

    def _with_affordable_paths(self, sizes: Sizes, budget: float, least: int = _FEWEST_IN_A_PILOT) -> Sizes:
        if self.fixed.paths is not None:
            return sizes
        return self._affordable(sizes, "paths", budget, min(sizes.paths, least))

    def _affordable(self, sizes: Sizes, name: str, budget: float, least: int) -> Sizes:
        """Returns the sizes, with the named one lowered to fit the budget, though not below `least`."""
        share = min(max(budget, 0) / self.seconds_afresh(sizes), 1)
        return sizes.replace(**{name: max(int(sizes[name] * share) // 2 * 2, least)})
