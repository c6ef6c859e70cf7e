"""The rules for Monte Carlo's sizes other than the paths: where to cut, how many steps to take, and how they grow.

A *lifetime* is `1 / β`, for the discount rate `β`.

The *cut* is the time `until`, for which paths with no horizon are followed. The *growth* is the last step's length over
the first's. The *weight* is the mean discount factor at the cut, where a path that has ended counts as 0.
"""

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
from sdeprob.problem.tracing import Traced
from sdeprob.simulation.orders import has_exact_steps, has_order_two, may_have_order_two
from sdeprob.simulation.time_grid import FIRST_PAIRS, piece_weights
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, TIME_STEP
from sdeprob.solvers.monte_carlo.horizon_cut import EndingSummary
from sdeprob.solvers.monte_carlo.planning import LIFETIMES_PER_GROWTH, path_sizes, timeline_of
from sdeprob.solvers.monte_carlo.sampling import SMALL_STEP_ERROR, Run

_STEP_SHARE = 0.3  # of the tolerance, for the error of the steps
_CUT_SHARE = 0.1  # of the tolerance, for the error of the cut
_GOAL_PER_ROOM = 2.4  # a little under `1 / (_STEP_SHARE + _CUT_SHARE)`, so that both biases fit in the room
_UNSTABLE_STEP_ERROR = 0.5  # of the law's scale
_BLOWN_UP = 100  # times the law's scale: a distance from the coarse paths' law that no heavy tail explains

_FIRST_LIFETIMES = 5  # before the first cut, where noise hides what follows
_CAUTIOUS_LIFETIMES = 30  # before the first cut, where there is no noise or a reward may start late
_LATE_CUT_FACTOR = 6
_MOST_LIFETIMES = 300  # beyond which a cut is not moved
_FEWEST_PERIODS = 24  # of dates before the cut, so that the last windows show how their payments fade
_MUCH_WEIGHT = 0.02  # a mean discount factor at the cut, which shows that the cut is far too early
_NEGLIGIBLE_WEIGHT = 1e-12  # one below which an outcome that no path has met is not sought at later times
_VANISHED_WEIGHT = 1e-15  # one by which a return that still grows is taken to diverge
_LEAST_DISCOUNT = 1e-12  # the rate that stands in for a lower one, so that an undiscounted cut has a limit too

# The edge of a region that moves, such as an exercise boundary, biases a mean in proportion to the step. At the usual
# steps that bias is about as large as the noise, in which the comparison with coarse paths can lose it.
_MOVING_REGION_PAIRS = 4 * FIRST_PAIRS

_PATIENCE = 500  # of the model's own time scales, after which a return that has not faded never will
_LEAST_POWER = 1.05  # of 1 / t, at which a return that is finite must stop changing


def bias_goal(tol: float, step_error: float, least_sampling: float, steps_cost_paths: bool) -> float:
    """Returns the error beside which the biases are to be small. It is the tolerance, if that can be met with ease.

    `less_biased` then gives the steps `_STEP_SHARE` of this goal, and the cut `_CUT_SHARE` of it.

    Args:
        step_error: The error of the present steps.
        least_sampling: The sampling error with the most paths that can be had at the present steps. Biases far below
            it are not worth their cost.
        steps_cost_paths: Whether the budget is so short that more steps mean fewer paths.
    """
    if not steps_cost_paths:
        # If sampling can meet the tolerance, the biases must fit in what it leaves. If it nearly or wholly fills the
        # tolerance, they need only be small beside it.
        if least_sampling < 0.9 * tol:
            return min(tol, _GOAL_PER_ROOM * (tol - least_sampling))
        return least_sampling
    # With f times the steps, and so 1 / f of the paths, the error is step_error / f² + least_sampling √f. It is least
    # where the first term is a quarter of the second, which is about the share of the goal that the steps are given.
    # That gives f = (4 step_error / least_sampling) ** (2 / 5). One run can only keep the steps or grow them so far.
    best_factor = divide(4 * step_error, least_sampling, np.inf) ** 0.4
    sampling = float(least_sampling * np.sqrt(np.clip(best_factor, 1, MOST_STEP_GROWTH)))
    # The tolerance is the goal only if that sampling error leaves the steps and the cut their shares of it.
    return tol if sampling < (1 - _STEP_SHARE - _CUT_SHARE) * tol else sampling


def has_unstable_steps(run: Run) -> bool:
    """Returns whether some of the run's coarse paths blew up, as they do where a prior allows a very fast drift."""
    return run.step_distance is not None and bool(np.max(run.step_distance.distance) > _BLOWN_UP)


def less_biased(run: Run, given: Sizes, task: Task, solution: Solution, goal: float) -> Sizes:
    """Returns the run's sizes, with a cut and steps whose errors should be small beside `goal`.

    The sizes that the user has `given` stay. `solution` is the run's, with the errors that the tolerance bounds.
    """
    until = run.sizes.until
    if until is not None and given.until is None:
        until = _next_cut(run, task, solution, goal, steps_are_fixed=bool(given.steps))
    step_error = solution.worst(TIME_STEP)
    has_step_bias = step_error > _STEP_SHARE * goal

    growth = run.sizes.growth
    if given.growth is None:
        growth = _next_growth(run, task, until, has_step_bias)

    steps = run.sizes.steps
    if given.steps is None:
        if until is not None and until > run.sizes.until:
            steps = _steps_for_a_later_cut(run.sizes, task, until, growth)
        # A small error of the steps waits, while the cut's is far larger and is being mended.
        can_wait = until != run.sizes.until and step_error <= SMALL_STEP_ERROR
        if has_step_bias and (not can_wait or solution.worst(HORIZON_CUT) < 10 * step_error):
            steps *= step_factor(_expected_step_error(run, task.problem, step_error) / (_STEP_SHARE * goal))
        if steps != run.sizes.steps:
            steps = even(steps)
    return path_sizes(run.sizes.paths, steps, until, growth)


def _next_cut(run: Run, task: Task, solution: Solution, goal: float, *, steps_are_fixed: bool) -> float:
    """Returns a later cut if the run's leaves too large an error, and an earlier one if all paths ended long before.

    It raises an error if the return is seen to diverge.
    """
    until = run.sizes.until
    endings = run.endings
    step_error = solution.worst(TIME_STEP)
    cut_error = solution.worst(HORIZON_CUT)
    # If all paths gave one return, the payments may begin only after the cut.
    may_start_later = solution.worst(UNSEEN) and endings.weight > _NEGLIGIBLE_WEIGHT
    is_too_early = cut_error > _CUT_SHARE * goal or may_start_later
    # Unstable steps look like a return that does not settle, so they are mended first. There is no waiting for that if
    # the user gave the steps, or if only the cut's error is infinite, as `least_cut_error` makes it for a cut before
    # anything has ended or faded.
    can_be_judged = step_error < _UNSTABLE_STEP_ERROR or step_error < cut_error == math.inf or steps_are_fixed
    if not (is_too_early and can_be_judged):
        # The steps after the last path has ended are wasted. The new cut leaves a margin for longer paths.
        is_far_too_late = endings.unfinished == 0 and 0 < 8 * endings.last_end < until
        return rounded(2 * endings.last_end) if is_far_too_late else until

    discount = rates_at(task.problem, task.starts).discount
    if endings.is_growing and discount > 0 and endings.weight < _VANISHED_WEIGHT:
        raise SolverError(
            "The return diverges: rewards grow faster than the discount shrinks them. "
            "Raise discount_rate, or give a horizon."
        )
    if task.problem.is_open_ended:
        _refuse_if_endless(task, endings, until)
    if until * max(discount, _LEAST_DISCOUNT) >= _MOST_LIFETIMES:
        return until
    # The cut takes a larger stride while much weight is left, and never moves back.
    later = later_cut(until) if endings.weight < _MUCH_WEIGHT else rounded(4 * until)
    return max(min(later, _latest_cut(task.problem)), until)


def _refuse_if_endless(task: Task, endings: EndingSummary, until: float) -> None:
    """Raises an error if a return with no discount has been followed for long, and fades too slowly to be finite.

    A rate of change `t ** -p` has a finite integral only for `p > 1`. Where paths can end, a slow rate shows nothing
    while they still do. So it raises only if some did, and none has for a long time. The factors are rules of thumb.
    """
    rates = rates_at(task.problem, task.starts)
    # A model with no rate of its own is given the time scale 1.
    fastest_rate = max(rates.drift, rates.jumps) or 1
    # The first cut lies past every listed date and switch, after which the return may behave differently.
    is_late = until > max(_PATIENCE / fastest_rate, 4 * first_cut(task, 0.0, is_noisy=True))
    rest_have_escaped = 0 < endings.last_exit < until / 64
    goes_on_for_ever = rest_have_escaped or not task.problem.can_end_early
    if is_late and endings.power < _LEAST_POWER and goes_on_for_ever:
        raise SolverError(
            f"The return diverges: with no horizon and no discount, it is still changing at t = {until:g}, and fades "
            "no faster than 1 / t. Give a horizon or a discount_rate. If it settles later, give MonteCarlo(until=...)."
        )


def _next_growth(run: Run, task: Task, until: float | None, has_step_bias: bool) -> float:
    """Returns the growth of the steps for a run that is cut at `until`.

    If the steps are too coarse and the times at which paths end ask for a very different growth, it is that one.
    Otherwise it keeps in proportion to the cut, so that the early steps stay much as they are.
    """
    problem = task.problem
    growth = run.sizes.growth
    rates = rates_at(problem, task.starts)
    suited = step_growth(span_of(problem, until), rates.discount, run.endings.typical_end)
    is_far_from_suited = not 1 / 3 < suited / growth < 3
    if problem.absorbers and is_far_from_suited and has_step_bias:
        return suited
    # Equal steps stay equal, unless paths end along the way, or no drift limits the length of a step.
    long_steps_are_stable = problem.is_open_ended and not rates.drift
    if until != run.sizes.until and (growth > 1 or problem.absorbers or long_steps_are_stable):
        return rounded(max(growth * until / run.sizes.until, 1))
    return growth


def _steps_for_a_later_cut(sizes: Sizes, task: Task, until: float, growth: float) -> float:
    """Returns the steps that reach the later cut `until`, and are as fine at first as those of these sizes.

    Their number is in proportion to the time, or if they grow faster than before, to the logarithm of their growth.
    """
    factor = until / sizes.until
    if growth > sizes.growth:
        factor = min(factor, math.log1p(growth) / math.log1p(sizes.growth))
    return max(sizes.steps * factor, fewest_steps(task, until, growth))


def _expected_step_error(run: Run, problem: FullProblem, step_error: float) -> float:
    """Returns the error of the run's steps as the next run is likely to count it.

    That is half as much if the next run may be the first to show that their order is 2.
    """
    order_is_settled = run.step_distance is None or run.step_distance.is_second_order or has_order_two(problem)
    return step_error / 2 if may_have_order_two(problem) and not order_is_settled else step_error


def first_cut(task: Task, discount: float, *, is_noisy: bool) -> float:
    """Returns the time for which the first run follows its paths, at this discount rate.

    That is some lifetimes, many periods of each schedule, and twice the time to the last listed date, so that the cut's
    error is judged on what follows that date. With no discount, the last switch counts as such a date.

    `is_noisy` says whether paths move at random. Their sampling error then hides what a few lifetimes leave of the
    return, so the cut is early, unless a reward may start late.
    """
    problem = task.problem
    starts = np.asarray(task.starts)
    # The first window of `horizon_cut.py` begins near half time, so a little over 2 puts it after that date.
    past_last_date = 2.1 * last_breakpoint(problem, starts, with_switches=discount <= 0)
    for_dates = max([past_last_date, *(_FEWEST_PERIODS * period for period in _periods(problem))])
    if discount > 0:
        lifetimes = _FIRST_LIFETIMES if is_noisy and not _may_start_late(problem, starts) else _CAUTIOUS_LIFETIMES
        until = min(max(lifetimes / discount, for_dates), _MOST_LIFETIMES / discount)
    else:
        # With no discount there is no lifetime, so one unit of time is a first guess, which `_next_cut` corrects.
        until = max(1.0, for_dates)
    return min(rounded(until), _latest_cut(problem))


def late_cut(task: Task, until: float, discount: float) -> float:
    """Returns the time for which paths are followed in a search for rare outcomes, if ordinary ones are cut at `until`.

    Under a discount it is so late that no reward can still matter. With none it is several times the ordinary cut.
    """
    if discount <= 0:
        return min(rounded(_LATE_CUT_FACTOR * until), _latest_cut(task.problem))
    usual = first_cut(task, discount, is_noisy=False)
    # The ordinary cut passes the usual one by less than a factor of two, when it moves out to a late reward.
    return usual if until < 2 * usual else until


def _may_start_late(problem: FullProblem, starts: np.ndarray) -> bool:
    """Returns whether anything follows the time alone. Such a reward can start late, and show nothing before."""
    has_clocks = find_clocks(problem, starts) is not None
    # The `mark` that a dated payment reads is the index of its date, which counts the time as `t` does.
    reads_date_index = any(payment.draw.reads("mark") for payment in problem.payments)
    return has_clocks or bool(problem.custom_events) or problem.reads("t") or reads_date_index


def _periods(problem: FullProblem) -> list[float]:
    """Returns the time between the dates of each schedule that repeats."""
    return [float(schedule.every) for schedule in problem.schedules if schedule.every is not None]


def _latest_cut(problem: FullProblem) -> float:
    """Returns the time by which some schedule has as many dates as a timeline can hold."""
    return MOST_DATES * min(_periods(problem), default=math.inf)


def fewest_steps(task: Task, until: float | None, growth: float) -> int:
    """Returns the least steps of a run: `FIRST_PAIRS` pairs, and more if short pieces of time need a pair each."""
    if has_exact_steps(task.problem) and task.problem.horizon is not None:
        return 2
    pairs = FIRST_PAIRS * piece_weights(timeline_of(task, until), growth).sum()
    regions = [barrier.excess for barrier in task.problem.barriers if isinstance(barrier.excess, Traced)]
    if task.problem.noise is not None and any(region.reads("t") for region in regions):
        pairs = max(pairs, _MOVING_REGION_PAIRS)
    return 2 * math.ceil(pairs - 1e-6)  # so that rounding adds no pair


def span_of(problem: FullProblem, until: float | None) -> float:
    """Returns the time for which paths are followed: up to the horizon, or if there is none, `until`."""
    if problem.horizon is None:
        return until or 0.0
    return float(problem.horizon - problem.t0)


def step_growth(span: float, discount: float, typical_end: float) -> float:
    """Returns the last step's length over the first's, for steps that grow once most of the return has been decided.

    That happens after a lifetime or two, or after twice the time at which a typical path ends.
    """
    return rounded(max(span * discount / LIFETIMES_PER_GROWTH, span / (2 * typical_end), 1))


def last_step(growth: float) -> float:
    """Returns the last step's length over the mean one's, which is `g log g / (g - 1)` for the growth `g`.

    The last step is the longest, so this factor turns a limit on a step's length into a number of steps.
    """
    return growth * math.log(growth) / (growth - 1) if growth > 1 else 1.0
