"""Monte Carlo's estimator: a first guess at the sizes, and then what each run's errors ask for.

The first run is small, unless sizes that are likely to meet the tolerance are cheap. Later runs mend the biases of the
steps and of the cut on few paths, and only then buy many. A run that only adds paths keeps those of the one before.

The *pilot* is that small first run. A *trial* is a run that is made only for a forecast. The shares of the budget and
of the tolerance in this file are rules of thumb. They decide the sizes, and never enter the estimate of error.
"""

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
from sdeprob.accuracy.sizes import Sizes, even, resized
from sdeprob.accuracy.solution import UNSEEN, ErrorSource, Solution, Task
from sdeprob.errors import BudgetError, ModelError
from sdeprob.laws.estimate import DEFAULT_TOL
from sdeprob.laws.statistics import Mean, Probability, may_lack_mean
from sdeprob.simulation.costs import chunk_size, forecast
from sdeprob.simulation.orders import has_exact_steps
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.time_grid import FIRST_PAIRS
from sdeprob.simulation.time_scales import Rates, rates_at
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, SAMPLING, TIME_STEP
from sdeprob.solvers.monte_carlo.missed_outcomes import RARE_EVENTS
from sdeprob.solvers.monte_carlo.parts import parts_of
from sdeprob.solvers.monte_carlo.planning import PathPlan, given_path_sizes, path_sizes, plan_simulation, timeline_of
from sdeprob.solvers.monte_carlo.sampling import MOST_STARTS_IN_BLOCKS, Run, sample, sample_traced
from sdeprob.solvers.monte_carlo.sizing import (
    bias_goal,
    fewest_steps,
    first_cut,
    has_unstable_steps,
    last_step,
    late_cut,
    less_biased,
    span_of,
    step_growth,
)
from sdeprob.solvers.monte_carlo.steering.joining import with_findings
from sdeprob.solvers.monte_carlo.steering.outcomes import RareOutcomes
from sdeprob.solvers.monte_carlo.steering.screening import may_have_missed
from sdeprob.solvers.monte_carlo.steering.traced import with_fixed_routes

# These are limits on the sizes.
_GIVEN_LIMITS = {"paths": 2**31, "steps": 2**30}  # on what a user gives
_GIVEN_HELD_LIMIT = 2**26  # on the given paths times the starts, where all draws are in memory at once
_MOST_HELD = 10**7  # the same, where the paths are chosen here
_MOST_PATHS = 2**30  # that are chosen here
_MOST_BIASES = 0.8  # of the tolerance, up to which paths are added to fit in what is left
_FEWEST_PATHS = 16  # from each start, however many starts there are

# These size the pilot run.
PILOT_PATHS = 8192
FIRST_STEPS = 2 * FIRST_PAIRS
_MOST_PILOT_DRAWS = _MOST_HELD // 16  # over all starts, which leaves room for more paths later
_FEWEST_IN_A_PILOT = 256  # paths, however small the budget
_NOISELESS_STEP_FACTOR = 8  # times the steps for paths that do not move at random, and so are few and cheap
_STABLE_DRIFT = 0.9  # the most for a step times the rate of the drift; a coarse step is unstable once that passes 1
_MOST_JUMPS_IN_A_STEP = 16  # on average
_TRACED_GROWTH = 4.0  # of the steps, under `jit` with no horizon, if `growth` is left out

# These are sampling errors times the root of the paths.
_TYPICAL_NOISE = 1.2  # it is from 0.9 to 1.2 in the gallery
_TYPICAL_NOISE_WITH_JUMPS = 1.5
_SKEWED_NOISE = 1.5  # of a law that is a little skewed, as a forecast assumes
_SKEWED_NOISE_WITH_JUMPS = 2.6
_TARGET_NOISE = 1.3  # of a target, times the root of the share of the outcomes that decide it
_HEAVY_TAIL_NOISE = 30  # above which the law must have a heavy tail or a rare large outcome
_UNSETTLED = 2  # times the tolerance: an error of the cut from which no rare outcome is sought

# These grow the sizes.
_LEAST_STEP_GROWTH = 1.4  # below which a run that the budget has cut down is not worth making
_LEAST_PATH_GROWTH = 1.2  # the same, for the paths
_MOST_PATH_GROWTH = 32  # since each larger run can reveal a bias that the last one could not resolve
_RARE_EVENT_GROWTH = 16  # of the paths, while outcomes that matter are too rare for them
_MOST_TO_FIND_RARE_EVENTS = 2**20  # paths

# These are nominal seconds.
_BRIEF = 0.1  # within which a wrong guess at the sizes costs less than a run to confirm them
_LONG = 5.0  # from which paths are rounded up less
_DRAW_SECONDS = 6e-8  # to start a path, and to sort its return
_SEARCH_SECONDS = 0.02  # that a few runs take to estimate their errors, however small they are
_TRIAL_SECONDS = DEFAULT_BUDGET / 8  # the most that a forecast spends on a trial run


@dataclasses.dataclass(eq=False)
class PathEstimator(Estimator):
    """One run gives every error, since each path has a coarse path beside it. Its solution's `details` are a `Run`.

    Attributes:
        precision: As in `MonteCarlo`.
        sample_exits: For `exit_times`: makes a run that studies how paths end, in place of their returns.
        searches: Whether it looks for outcomes that ordinary paths are too few to meet.
        budget: That of the whole solve, of which the search takes a share.
        fixed: The sizes that the user gave, with `None` for each that is chosen here.
    """

    scheme: Scheme
    precision: str | None = None
    sample_exits: Callable[[Task, Sizes, Scheme, OnProgress], Run] | None = None
    searches: bool = True

    is_traceable = True

    def __post_init__(self) -> None:
        self.fixed = given_path_sizes(self.given)
        has_many_starts = len(self.task.starts) > MOST_STARTS_IN_BLOCKS
        self._holds_all_draws = self.task.is_traced or has_many_starts or self.sample_exits is not None
        self._previous: Run | None = None  # whose paths the next run keeps, if it only adds to them
        self._rare: RareOutcomes | None = None
        self._is_suspect = np.zeros(len(self.task.starts), bool)
        self.budget = DEFAULT_BUDGET

    def unsupported(self) -> str | None:
        """Returns a reason if the given sizes are too large, or if the precision or the scheme cannot be had."""
        for name, limit in _GIVEN_LIMITS.items():
            if (count := self.fixed[name] or 0) > limit:
                return f"{name} is {count:.3g}, and the limit is {limit:.3g}"
        draws = len(self.task.starts) * (self.fixed.paths or _FEWEST_PATHS)
        if draws > _GIVEN_HELD_LIMIT and self._holds_all_draws:
            limit = _GIVEN_HELD_LIMIT
            return f"paths times starts is {draws:.3g}, and the limit is {limit:.3g}; lower paths, or split x0"
        if self.precision == "float64" and not self.task.problem.is_float64:
            return "under jit, vmap or grad the precision is JAX's, so precision='float64' needs jax_enable_x64"
        return self.scheme.unsupported(self.task.problem)

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Returns the laws at these sizes. Any parts of the return are simulated only when they are asked for."""
        task = self.task
        if task.is_traced:
            plan = plan_simulation(task, sizes)
            return with_fixed_routes(sample_traced(task, plan, sizes, self.scheme), task, plan, sizes, self.scheme)
        if self.sample_exits is not None:
            run = self.sample_exits(task, sizes, self.scheme, report)
            solution = run.solution
        else:
            plan = plan_simulation(task, sizes)
            seconds = self.seconds_afresh(sizes)
            run = sample(task, plan, sizes, self.scheme, self.precision, seconds, report, self._previous)
            self._previous = run
            solution = self.with_rare_outcomes(run, plan)
        # A path that reads its own return would move differently if it were paid only one part.
        has_parts = task.of_a_part and not task.problem.reads("accrued")
        parts = partial(parts_of, self, sizes) if has_parts else None
        return solution._replace(parts=parts, details=run)

    # Outcomes that ordinary paths are too few to meet.

    def for_task(self, task: Task) -> "PathEstimator":
        """Returns the estimator of another task, with the same solver and budget."""
        estimator = dataclasses.replace(self, task=task)
        estimator.budget = self.budget
        return estimator

    def with_rare_outcomes(self, run: Run, plan: PathPlan) -> Solution:
        """Returns the run's solution, with what a search finds if its paths leave a reason for one."""
        solution = run.solution
        if run.saved is None or solution.sample is None or not self.searches:
            return solution
        task = self.task
        if solution.failure or solution.worst(HORIZON_CUT) > _UNSETTLED * max(task.tol, DEFAULT_TOL):
            return solution  # the return may be infinite, which measured tails would hide
        until = run.sizes.until
        is_suspect = may_have_missed(task.problem, task.starts, until, run.saved, solution.law, solution.sample)
        self._is_suspect = is_suspect | self._is_suspect
        if not self._is_suspect.any():
            return solution
        rare = self.rare_outcomes(until, self.budget)
        findings = rare.findings(solution.law, run.sizes.paths, self._is_suspect, until)
        return with_findings(run, plan.simulation, self.scheme, findings)

    def rare_outcomes(self, until: float | None, budget: float) -> RareOutcomes:
        """Returns the searches for ordinary paths that are cut at this time. Theirs are followed for longer."""
        if until is not None:
            discount = rates_at(self.task.problem, self.task.starts).discount
            until = late_cut(self.task, until, discount)
        if self._rare is None or self._rare.sizes.until != until:
            given = resized(self.given, path_sizes(None, None, until, None))
            sizes = dataclasses.replace(self, given=given)._pilot_sizes(max(budget, DEFAULT_BUDGET))
            self._rare = RareOutcomes(self.task, self.scheme, sizes, budget)
        return self._rare

    # What runs cost.

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of the next run, if it has these sizes. Paths that it keeps cost nothing."""
        return self.seconds_afresh(sizes) - self._kept_seconds(sizes)

    def seconds_afresh(self, sizes: Sizes) -> float:
        """Returns the nominal time of a run that keeps no path of an earlier one."""
        task = self.task
        problem = task.problem
        draws = sizes.paths * len(task.starts)
        steps = max(sizes.steps, 2 * timeline_of(task, sizes.until).pieces)  # each piece of time takes a pair
        jumps_in_a_step = 0.0
        if problem.jumps:
            jumps_in_a_step = rates_at(problem, task.starts).jumps * span_of(problem, sizes.until) / steps
        stepping = forecast(problem, self.scheme, draws, steps, jumps_in_a_step).seconds
        if has_exact_steps(problem):  # then there are no coarse paths, which are a third of the work
            stepping *= 2 / 3
        return stepping + draws * _DRAW_SECONDS

    def _kept_seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time that a run at these sizes saves by keeping the paths of the previous one."""
        kept = 0 if self._previous is None else self._previous.paths_kept_for(sizes)
        return self.seconds_afresh(sizes.replace(paths=kept)) if kept else 0.0

    def forecast(self) -> float:
        """Returns the nominal time to reach the tolerance, for a law that is a little skewed and a bias of order 2.

        It serves only to choose a method: among the solvers, or between ordinary paths and splitting. The sampling
        error is taken to be `noise / √paths`, and is set equal to the tolerance.
        """
        task = self.task
        problem = task.problem
        # The work for these depends on the target's value or on the gain from Sobol points, which no formula gives.
        if task.target and (task.bound or isinstance(task.target, Mean | Probability)):
            return self._forecast_by_trial()
        if task.target:
            noise = _TARGET_NOISE / task.target._share**0.5
        else:
            noise = _SKEWED_NOISE_WITH_JUMPS if problem.jumps else _SKEWED_NOISE
        paths = math.ceil((noise / task.tol) ** 2) if problem.is_random else 1

        steps = FIRST_STEPS * self._likely_refinement()
        if has_exact_steps(problem) and problem.horizon is not None:
            # A step of any length is exact, so one pair reaches the horizon.
            steps = 2
        # Each date or switch before the cut takes steps of its own, and with no horizon there can be many.
        if problem.horizon is None and problem.changes_in_time:
            until = first_cut(task, rates_at(problem, task.starts).discount, is_noisy=True)
            steps = max(steps, fewest_steps(task, until, 1.0))
        last_run = self.seconds_afresh(path_sizes(paths, steps))
        return 1.5 * last_run + _SEARCH_SECONDS  # the earlier runs add about half as much

    def _forecast_by_trial(self) -> float:
        """Returns the forecast from a small run, whose paths the next run keeps.

        Only a trial tells the size of a target, and what Sobol points gain on it.
        """
        try:
            sizes = self.first(_TRIAL_SECONDS)
        except BudgetError:
            return math.inf
        seconds = self.seconds_afresh(sizes)
        if seconds > _TRIAL_SECONDS:  # even a trial is too slow, so a solution would outlast the default budget
            return 8 * seconds
        trial = self.run(sizes, no_progress).for_target(self.task)
        excess = float(trial.error.max()) / self.task.tol
        # Whether a path is absorbed is a discontinuous function of its noise, on whose mean Sobol points gain little.
        is_rough = self.task.target == Mean() and bool(self.task.problem.absorbers)
        order = 1 / 2 if is_rough else SOBOL_MEAN_ORDER
        # The time is in proportion to the paths. The cap keeps it finite if the trial's error is infinite.
        return seconds * min(max(excess, 1), 1e9) ** (1 / order)

    # The sizes of the first run.

    def first(self, budget: float) -> Sizes:
        """Returns sizes that are likely to meet the tolerance if they cost less than a search, and else the pilot's."""
        self.budget = budget
        if self.task.is_traced:
            return self._traced_sizes()
        pilot = self._pilot_sizes(budget)
        # `_likely_sizes` knows only the typical sampling error of a whole law.
        if self.task.target or not self.task.problem.is_random:
            return pilot
        likely = self._likely_sizes(pilot)
        return likely if self.seconds_afresh(likely) < min(_SEARCH_SECONDS, budget / 8) else pilot

    def _traced_sizes(self) -> Sizes:
        """Returns the given sizes, and raises an error unless all that matter were given."""
        problem = self.task.problem
        # The default cut is a number of lifetimes `1 / β` (`TRACED_LIFETIMES` in `planning.py`), which needs a constant
        # `β`, and takes no account of dates.
        has_default_cut = problem.discount_rate is not None and problem.has_constant_discount and not problem.schedules
        needed = {"paths": problem.is_random, "steps": True, "until": problem.horizon is None and not has_default_cut}
        self.require_fixed(name for name, is_needed in needed.items() if is_needed)
        growth = self.fixed.growth or (_TRACED_GROWTH if problem.horizon is None else 1.0)
        return self.fixed.replace(paths=self.fixed.paths or 1, growth=growth)

    def _pilot_sizes(self, budget: float) -> Sizes:
        """Returns the sizes of a small run whose steps are stable, and follow every date and switch.

        It raises an error if nothing would bound the return, or if the jumps are too many for even this run's budget.
        """
        task = self.task
        problem = task.problem
        fixed = self.fixed
        rates = rates_at(problem, task.starts)
        # With no horizon and no absorber, only the discount can keep the return finite. An open-ended model declares no
        # discount, and `sizing.py` judges later whether its return settles.
        needs_discount = problem.horizon is None and not problem.can_end_early and not problem.is_open_ended
        if needs_discount and problem.has_constant_discount and rates.discount <= 0:
            raise ModelError(f"With no horizon, discount_rate must be positive; got {rates.discount:g}.")

        until = None
        if problem.horizon is None:
            until = fixed.until or first_cut(task, rates.discount, is_noisy=problem.moves_at_random)
        # No path has been run yet, so the time at which a typical one ends is unknown.
        growth = fixed.growth or step_growth(span_of(problem, until), rates.discount, typical_end=math.inf)
        steps = fewest_steps(task, until, growth)
        if not (problem.moves_at_random or problem.schedules):
            steps *= _NOISELESS_STEP_FACTOR
        paths = 1
        if problem.is_random:
            paths = min(PILOT_PATHS, max(_MOST_PILOT_DRAWS // len(task.starts), _FEWEST_PATHS))

        sizes = path_sizes(fixed.paths or paths, fixed.steps or steps, until, growth)
        sizes = self._with_affordable_paths(sizes, budget, least=min(chunk_size(problem), _FEWEST_IN_A_PILOT))
        if fixed.steps:
            return sizes
        if steps > 8 * FIRST_STEPS:  # many dates make each path costly, so most of the budget is left for later runs
            sizes = self._with_affordable_paths(sizes, budget / 4)
        sizes = self._with_stable_steps(sizes, rates, budget / 8)
        if problem.jumps and (seconds := self.seconds_afresh(sizes)) > 2 * budget:
            jumps = span_of(problem, until) * rates.jumps
            raise BudgetError(
                f"A path has about {jumps:.2g} jumps, too many to follow within the budget. "
                f"Raise budget to {math.ceil(8 * seconds):g}, or declare many small jumps as diffusion."
            )
        return sizes

    def _with_stable_steps(self, sizes: Sizes, rates: Rates, budget: float) -> Sizes:
        """Returns the sizes with enough steps for even the coarse path's longest step to be stable.

        To pay for more steps, it lowers the paths. If that is not enough for the budget, it takes fewer of the steps,
        which may then be unstable. The run shows that as a failure or as a large error, and `finer` adds steps.

        An explicit step `h` on a drift with the rate `k` is stable while `h k < 2`, and a coarse step is twice as long
        as a fine one. The jumps in one step are limited too.
        """
        span = span_of(self.task.problem, sizes.until)
        # So many steps would be stable if they were all of one length.
        equal_steps = span * max(rates.drift / _STABLE_DRIFT, rates.jumps / _MOST_JUMPS_IN_A_STEP)
        if equal_steps * last_step(sizes.growth) <= sizes.steps:
            return sizes
        growth = sizes.growth
        if equal_steps > 4 * sizes.steps:  # stability alone then sets the steps, and equal ones are the fewest
            growth = self.fixed.growth or 1.0
        stable = sizes.replace(steps=even(equal_steps * last_step(growth)), growth=growth)
        stable = self._with_affordable_paths(stable, budget)
        return self._affordable(stable, "steps", budget, least=sizes.steps)

    def _likely_sizes(self, pilot: Sizes) -> Sizes:
        """Returns the pilot's sizes, grown to those at which a typical model meets the tolerance."""
        problem = self.task.problem
        paths = self.fixed.paths
        if not paths:
            noise = _TYPICAL_NOISE_WITH_JUMPS if problem.jumps else _TYPICAL_NOISE
            needed = math.ceil((noise / self.task.tol) ** 2)
            paths = max(self._rounded_up(pilot, needed), pilot.paths)
        steps = pilot.steps
        if not (self.fixed.steps or has_exact_steps(problem)):
            steps = max(steps, FIRST_STEPS * round(self._likely_refinement()))
        return pilot.replace(paths=paths, steps=steps)

    def _likely_refinement(self) -> float:
        """Returns how many times `FIRST_STEPS` the tolerance is likely to need, for a bias of order 2."""
        # With no horizon the paths span several lifetimes of the discount, and are given twice the steps.
        at_default_tol = 1 if self.task.problem.horizon is not None else 2
        return at_default_tol * max(DEFAULT_TOL / self.task.tol, 1) ** 0.5

    # The sizes of later runs.

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns sizes that mend the biases, or once those are small or cannot be mended, sizes with more paths.

        The biases come first, because a run with other steps or another cut can keep no earlier path. It returns `None`
        if no run within the budget would gain enough. After a run whose paths were not finite, it tries more steps or
        raises that run's error.
        """
        tol = self.task.tol
        if self._rare is not None:
            budget = max(budget - self._rare.seconds, budget / 4)
        if solution.failure:  # the steps may have been unstable
            finer = sizes.replace(steps=MOST_STEP_GROWTH * sizes.steps)
            # The model itself may be at fault, so another try may have only a small share of the budget.
            if self.fixed.steps or self.seconds_afresh(finer) > budget / 10:
                raise solution.failure()
            return finer

        # A few coarse paths that blow up look like noise in a target's error, which more paths would never mend.
        if has_unstable_steps(solution.details) and not self.fixed.steps:
            stable = sizes.replace(steps=MOST_STEP_GROWTH * sizes.steps)
            if solution.worst(SAMPLING) > solution.worst(TIME_STEP) and self.seconds_afresh(stable) <= budget:
                return stable

        # `_most_paths` prices every path afresh, so the time of those that are kept is added to the budget.
        most_paths = self._most_paths(sizes, budget + self._kept_seconds(sizes))
        biases = sum(error for source, error in solution.errors.items() if source != SAMPLING)
        mended = self._with_smaller_biases(sizes, solution, budget, most_paths)
        if mended is not None:
            # If it costs little and the biases are not far off, the same run also tries the paths that should suffice.
            with_paths = mended.replace(paths=self._more_paths(sizes, solution, 0.75 * tol, most_paths))
            is_brief = self.seconds_afresh(with_paths) < min(_BRIEF, budget / 8)
            return with_paths if is_brief and np.max(biases) < 4 * tol else mended

        # The sampling error may have what the biases leave of the tolerance. It gets at least half, since biases that
        # cannot be mended would otherwise ask for paths without limit.
        room = np.maximum(tol - biases, tol / 2)
        paths = self._more_paths(sizes, solution, room, most_paths)
        if paths <= _LEAST_PATH_GROWTH * sizes.paths and np.max(biases) < _MOST_BIASES * tol:
            # Measured tails may take half of the tolerance, and more paths can still fit in the rest.
            paths = self._more_paths(sizes, solution, tol - biases, most_paths)
        return sizes.replace(paths=paths) if paths > _LEAST_PATH_GROWTH * sizes.paths else None

    def _with_smaller_biases(self, sizes: Sizes, solution: Solution, budget: float, most_paths: int) -> Sizes | None:
        """Returns sizes with a better cut or better steps, or `None` if none are needed or the budget cannot pay."""
        # This is the sampling error that the most paths would leave, if it falls as the root of their number.
        least_sampling = solution.worst(SAMPLING) * math.sqrt(sizes.paths / most_paths)
        # If memory or the user limits the paths, and not the budget, then more steps take no paths away.
        budget_limits_paths = most_paths < self._most_paths(sizes, math.inf)
        steps_cost_paths = budget_limits_paths and not self.fixed.steps
        goal = bias_goal(self.task.tol, solution.worst(TIME_STEP), least_sampling, steps_cost_paths)
        wanted = less_biased(solution.details, self.fixed, self.task, solution, goal)
        if wanted == sizes:
            return None
        affordable = self._affordable(wanted, "steps", budget, least=sizes.steps)
        # The steps must be all that were wanted, which may be no more if only the cut moves, or else grow by enough.
        is_worth_a_run = affordable.steps >= min(wanted.steps, _LEAST_STEP_GROWTH * sizes.steps)
        return affordable if is_worth_a_run and self.seconds_afresh(affordable) <= budget else None

    def _more_paths(self, sizes: Sizes, solution: Solution, room: ArrayLike, most: int) -> int:
        """Returns how many paths bring the sampling error within `room`, up to the `most` that can be had.

        `room` is one number, or one for each start. The result is never below the present paths.
        """
        excess = float(np.max(solution.errors[SAMPLING] / room))
        order = SOBOL_MEAN_ORDER if self.task.target == Mean() else SOBOL_LAW_ORDER
        # Up to twice the usual limit is allowed if that reaches the goal, since it saves a run.
        factor = growth_factor(excess, order, 2 * _MOST_PATH_GROWTH)
        if factor == 2 * _MOST_PATH_GROWTH:  # too far to go in one run
            factor = _MOST_PATH_GROWTH
        elif excess < 0.75:  # the sampling error is well within its room, even if the next run's is a little larger
            factor = 1
        wanted = math.ceil(sizes.paths * factor)
        # The sampling error cannot show outcomes that no path has met, so those ask for more paths by themselves.
        if solution.worst(UNSEEN) or solution.worst(RARE_EVENTS) > self.task.tol / 2:
            wanted = max(wanted, min(_RARE_EVENT_GROWTH * sizes.paths, _MOST_TO_FIND_RARE_EVENTS))
        if wanted == sizes.paths:  # rounding up would add paths that nothing asked for
            return wanted
        return max(min(self._rounded_up(sizes, wanted), most), sizes.paths)

    def _rounded_up(self, sizes: Sizes, paths: int) -> int:
        """Returns the paths rounded up to two significant bits, since Sobol points are most even in powers of two.

        A long run keeps three bits, since rounding costs it more. The result is a multiple of 16.

        For example, in a short run 10,000 becomes 12,288, which is `3 * 2**12`.
        """
        bits = 2 if self.seconds_afresh(sizes.replace(paths=paths)) < _LONG else 3
        unit = 2 ** max(paths.bit_length() - bits, 4)
        return -(-paths // unit) * unit

    def _most_paths(self, sizes: Sizes, budget: float) -> int:
        """Returns how many paths of these steps the budget and the memory allow, and at least as many as there are."""
        if self.fixed.paths is not None or not self.task.problem.is_random:
            return sizes.paths
        limit = _MOST_HELD // len(self.task.starts) if self._holds_all_draws else _MOST_PATHS
        at_the_limit = sizes.replace(paths=max(limit, sizes.paths))
        return self._affordable(at_the_limit, "paths", budget, least=sizes.paths).paths

    def _with_affordable_paths(self, sizes: Sizes, budget: float, least: int = _FEWEST_IN_A_PILOT) -> Sizes:
        """Returns the sizes with the paths lowered to fit the budget, but not below `least`. Given paths stay."""
        if self.fixed.paths is not None:
            return sizes
        return self._affordable(sizes, "paths", budget, least=min(sizes.paths, least))

    def _affordable(self, sizes: Sizes, name: str, budget: float, least: int) -> Sizes:
        """Returns the sizes with the named one lowered to an even number within the budget, but not below `least`.

        It takes the time to be in proportion to that size, and does not check that the result fits the budget.
        """
        share = min(max(budget, 0) / self.seconds_afresh(sizes), 1)
        count = int(sizes[name] * share) // 2 * 2
        return sizes.replace(**{name: max(count, least)})

    # What to tell the user.

    def advice(self, sizes: Sizes, solution: Solution) -> str:
        """Returns a remedy for the last run's largest error, after its cause if that is not plain."""
        # A timeline warns if something changes too fast for it to follow. No size mends that, so it comes first.
        if warning := timeline_of(self.task, sizes.until).warning:
            return warning
        if solution.sample and not solution.sample.tails and may_lack_mean(solution.law, solution.sample).any():
            return (
                "The law's tail is so heavy that its mean may be infinite, and then no size converges. Its quantiles "
                "are still of use. For a finite mean, give a horizon or more discount, or bound what is paid."
            )
        source = max(solution.errors, key=solution.worst)
        # If all paths gave one return, that is the plainer cause to report, whichever of these two errors is larger.
        if solution.worst(UNSEEN) and solution.worst(RARE_EVENTS):
            source = UNSEEN
        if source.advice and source is not UNSEEN:
            return source.advice
        if source is HORIZON_CUT and solution.details.endings.mean_is_growing and not self.fixed.until:
            return (
                "The return changes more in each window of time than in the one before, so its mean may be infinite. "
                "Give a horizon or more discount, or bound what is paid."
            )
        return _cause(source, sizes.paths, solution) + self._remedy(source.size or "paths")

    def _remedy(self, name: str) -> str:
        """Returns how the user can get more of the size with this name."""
        if self.fixed[name]:
            return f"Raise {name}, or leave it out."
        if name == "paths" and len(self.task.starts) > MOST_STARTS_IN_BLOCKS:  # memory limits them, and not the budget
            return "Raise tol, or ask for more with solver=sp.MonteCarlo(paths=...)."
        return "Raise budget or tol."


def _cause(source: ErrorSource, paths: int, solution: Solution) -> str:
    """Returns a sentence on why this source's error is large, with a space after it, or nothing if that is plain."""
    if source == UNSEEN:
        return f"All {paths} paths gave one return, but the model may allow others that are rarer. "
    if source == RARE_EVENTS:
        return f"A jump, ending or payment that matters is too rare for {paths} paths to sample well. "
    if source == HORIZON_CUT:
        unfinished = solution.details.endings.unfinished
        return (
            f"At the cut {100 * unfinished:.3g}% of paths were unfinished, and the "
            "return had not settled. Give a horizon or more discount. "
        )
    if source == SAMPLING and solution.worst(SAMPLING) * math.sqrt(paths) > _HEAVY_TAIL_NOISE:
        return "The law has a heavy tail or a rare large outcome; central quantiles are better than this. "
    return ""
