"""Rules for Monte Carlo's sizes: where to cut the paths, how to grade the steps, and what removes a bias."""

import math

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob.accuracy.growth import MOST_STEP_GROWTH, later_cut, rounded, step_factor
from sdeprob.accuracy.sizes import Sizes, even
from sdeprob.accuracy.solution import UNSEEN, Solution, Task
from sdeprob.errors import SolverError
from sdeprob.problem.dates import MOST_DATES
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.clocks import find_clocks
from sdeprob.problem.time.timeline import last_breakpoint
from sdeprob.simulation.orders import has_exact_steps, has_order_two, may_have_order_two
from sdeprob.simulation.time_grid import FIRST_PAIRS, piece_weights
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, TIME_STEP
from sdeprob.solvers.monte_carlo.planning import path_sizes, timeline_of
from sdeprob.solvers.monte_carlo.sampling import Endings, Run

_FEWEST_PERIODS = 24  # of dates before the cut, so that the last windows show how their payments fade
_PATIENCE = 500  # of the model's own time scales, after which a return that has not faded never will
_LEAST_POWER = 1.05  # of 1 / t, at which a return that is finite must stop changing
_STEP_SHARE = 0.3  # of the tolerance, for the error of the steps
_CUT_SHARE = 0.1  # of the tolerance, for the error of the cut


def bias_goal(tol: float, step_error: float, least_sampling: float, steps_cost_paths: bool) -> float:
    """Returns the error beside which the biases are to be small.

    `least_sampling` is the sampling error with the most paths that can be had at the present steps. Biases far below it
    are not worth their cost.
    """
    if not steps_cost_paths:
        return min(tol, 2.4 * (tol - least_sampling)) if least_sampling < 0.9 * tol else least_sampling
    # With f times the steps, and so 1 / f of the paths, the error is step_error / f² + least_sampling √f. It is least
    # where the first term is a quarter of the second, which is about the share of the goal that the steps are given.
    factor = np.clip(divide(4 * step_error, least_sampling, np.inf) ** 0.4, 1, MOST_STEP_GROWTH)
    sampling = float(least_sampling * np.sqrt(factor))
    return tol if sampling < (1 - _STEP_SHARE - _CUT_SHARE) * tol else sampling


def less_biased(run: Run, given: Sizes, task: Task, solution: Solution, goal: float) -> Sizes:
    """Sizes whose steps and cut leave errors that are small beside `goal`."""
    problem = task.problem
    sizes = run.sizes
    endings = run.endings
    step = solution.worst(TIME_STEP)
    cut = solution.worst(HORIZON_CUT)
    discount = rates_at(problem, task.starts).discount
    until = sizes.until
    if until is not None and given.until is None:
        is_quiet = solution.worst(UNSEEN) and endings.weight > 1e-12
        # Unstable steps look like a return that does not settle, so they are mended first.
        if (cut > _CUT_SHARE * goal or is_quiet) and (step < 0.5 or step < cut == math.inf or given.steps):
            if endings.is_growing and discount > 0 and endings.weight < 1e-15:
                raise SolverError(
                    "The return diverges: rewards grow faster than the discount shrinks them. "
                    "Raise discount_rate, or give a horizon."
                )
            if problem.is_open_ended:
                _refuse_if_endless(task, endings, until)
            if until * max(discount, 1e-12) < 300:
                # Much weight at the cut shows that it is far too early.
                later = later_cut(until) if endings.weight < 0.02 else rounded(4 * until)
                until = max(min(later, _latest_cut(problem)), until)
        elif endings.unfinished == 0 and 0 < 8 * endings.last_end < until:
            until = rounded(2 * endings.last_end)

    growth = sizes.growth
    steps = sizes.steps
    if given.growth is None:
        is_unhurried = problem.is_open_ended and not rates_at(problem, task.starts).drift  # long steps are stable
        proposed = step_growth(span_of(problem, until), discount, endings.typical_end)
        if problem.absorbers and not 1 / 3 < proposed / growth < 3 and step > _STEP_SHARE * goal:
            growth = proposed
        elif until != sizes.until and (growth > 1 or problem.absorbers or is_unhurried):
            growth = rounded(max(growth * until / sizes.until, 1))
    if given.steps is None:
        if until is not None and until > sizes.until:
            steps *= min(
                until / sizes.until,
                math.log1p(growth) / math.log1p(sizes.growth) if growth > sizes.growth else math.inf,
            )
            steps = max(steps, fewest_steps(task, until, growth))
        if step > _STEP_SHARE * goal and (cut < 10 * step or until == sizes.until or step > 0.1):
            # Once the next run has shown the order to be 2, half as much of the coarse paths' distance will count.
            has_shown_it = run.step_distance is None or run.step_distance.is_second_order or has_order_two(problem)
            expected = step / 2 if may_have_order_two(problem) and not has_shown_it else step
            steps *= step_factor(expected / (_STEP_SHARE * goal))
        steps = sizes.steps if steps == sizes.steps else even(steps)
    return path_sizes(sizes.paths, steps, until, growth)


def _refuse_if_endless(task: Task, endings: Endings, until: float) -> None:
    """Where paths can end, the return is known to be infinite only if some did, and the rest have long stopped."""
    rates = rates_at(task.problem, task.starts)
    can_end = task.problem.can_end_early
    is_late = until > max(_PATIENCE / (max(rates.drift, rates.jumps) or 1), 4 * first_cut(task, 0.0, is_noisy=True))
    has_escaped = 0 < endings.last_exit < until / 64
    if is_late and endings.power < _LEAST_POWER and (has_escaped or not can_end):
        raise SolverError(
            f"The return diverges: with no horizon and no discount, it is still changing at t = {until:g}, and fades "
            "no faster than 1 / t. Give a horizon or a discount_rate. If it settles later, give MonteCarlo(until=...)."
        )


def first_cut(task: Task, discount: float, *, is_noisy: bool) -> float:
    """What follows the time alone can start late, and shows nothing of that before."""
    problem = task.problem
    is_timed = find_clocks(problem, task.starts) is not None or bool(problem.custom_events)
    is_timed |= problem.reads("t") or any(part.draw.reads("mark") for part in problem.payments)
    lifetimes = 5 if is_noisy and not is_timed else 30
    periods = [_FEWEST_PERIODS * float(schedule.every) for schedule in problem.schedules if schedule.every is not None]
    # Twice as long as the last of them, so that the cut's error is judged on what follows.
    last = 2.1 * last_breakpoint(problem, task.starts, with_switches=discount <= 0)
    if discount > 0:
        return min(rounded(min(max(lifetimes / discount, last, *periods), 300 / discount)), _latest_cut(problem))
    return min(rounded(max(1.0, last, *periods)), _latest_cut(problem))


def _latest_cut(problem: FullProblem) -> float:
    return min((MOST_DATES * float(one.every) for one in problem.schedules if one.every is not None), default=math.inf)


def fewest_steps(task: Task, until: float | None, growth: float) -> int:
    if has_exact_steps(task.problem) and task.problem.horizon is not None:
        return 2
    return 2 * math.ceil(FIRST_PAIRS * piece_weights(timeline_of(task, until), growth).sum() - 1e-6)


def span_of(problem: FullProblem, until: float | None) -> float:
    return float(problem.horizon - problem.t0) if problem.horizon is not None else until or 0.0


def step_growth(span: float, discount: float, typical_end: float) -> float:
    """Steps grow once most of the return has been decided."""
    return rounded(max(span * discount / 1.5, span / (2 * typical_end), 1))


def last_step(growth: float) -> float:
    """The last step over the mean one."""
    return growth * math.log(growth) / (growth - 1) if growth > 1 else 1.0
