"""Choosing Monte Carlo's sizes: a first guess, then what each run's errors ask for."""

import math

import numpy as np

from sdeprob.errors import ModelError, SolverError
from sdeprob.paths.chunks import chunk_size, step_seconds
from sdeprob.paths.scheme import Scheme
from sdeprob.paths.time_grid import FIRST_PAIRS, piece_weights
from sdeprob.paths.time_scales import rates_at
from sdeprob.problem.dates import MOST_DATES
from sdeprob.problem.problem import Problem
from sdeprob.solvers.base import Solution, Task
from sdeprob.solvers.monte_carlo.planning import Sizes, timeline_of
from sdeprob.solvers.monte_carlo.sampling import MOST_STARTS_IN_BLOCKS, Findings
from sdeprob.timing.clocks import find_clocks
from sdeprob.timing.timeline import last_breakpoint

FEWEST_PATHS = 16
_PILOT_PATHS = 8192
_MOST_HELD, _MOST_PATHS = 10**7, 2**30
_MOST_TO_FIND_RARE_EVENTS = 2**20
_FIRST_STEPS = 2 * FIRST_PAIRS
_FEWEST_PERIODS = 24  # of dates before the cut, so that the last windows show how their payments fade
_STEP_SHARE, _CUT_SHARE = 0.3, 0.1  # of the tolerance
_DRAW_SECONDS, _LOOP_SECONDS = 3e-7, 5e-6


def seconds(sizes: Sizes, task: Task, scheme: Scheme) -> float:
    problem, draws, size = task.problem, sizes.paths * len(task.starts), chunk_size(task.problem)
    steps = max(sizes.steps, 2 * timeline_of(task, sizes.until).pieces)
    jumps = rates_at(problem, task.starts).jumps * _span(problem, sizes.until) / steps if problem.jumps else 0.0
    per_step = max(size * step_seconds(problem, scheme, jumps), _LOOP_SECONDS)
    return math.ceil(draws / size) * per_step * steps + draws * _DRAW_SECONDS


def first(given: Sizes, task: Task, scheme: Scheme, budget: float) -> Sizes:
    problem = task.problem
    if task.is_traced:
        return _fixed(given, problem)
    rates = rates_at(problem, task.starts)
    if problem.horizon is None and not problem.absorbers and problem.has_constant_discount and rates.discount <= 0:
        raise ModelError(f"With no horizon, discount_rate must be positive; got {rates.discount:g}.")
    is_noisy = problem.noise is not None or bool(problem.jumps)
    until = None if problem.horizon is not None else given.until or _first_cut(task, rates.discount, is_noisy=is_noisy)
    span = _span(problem, until)
    pilot = min(_PILOT_PATHS, max(_MOST_HELD // 16 // len(task.starts), FEWEST_PATHS))
    growth = given.growth or _growth(span, rates.discount, math.inf)
    plain_steps = _fewest_steps(task, until, growth) * (1 if is_noisy or problem.schedules else 8)
    sizes = Sizes(given.paths or (pilot if problem.is_random else 1), given.steps or plain_steps, until, growth)
    if given.paths is None and given.steps is None and plain_steps > 8 * _FIRST_STEPS:
        sizes = _affordable(sizes, "paths", task, scheme, budget / 4, min(sizes.paths, 256))
    stable = span * max(rates.drift / 0.9, rates.jumps / 16)  # the coarse path's double steps must be stable too
    if given.steps is None and stable * _last_step(sizes.growth) > sizes.steps:
        if stable > 4 * plain_steps:
            sizes = sizes._replace(growth=given.growth or 1.0)
        wanted = _even(stable * _last_step(sizes.growth))
        if given.paths is None:
            sizes = _affordable(sizes._replace(steps=wanted), "paths", task, scheme, budget / 8, min(sizes.paths, 256))
        sizes = _affordable(sizes._replace(steps=wanted), "steps", task, scheme, budget / 8, plain_steps)
    if given.steps is None and problem.jumps and seconds(sizes, task, scheme) > 2 * budget:
        raise SolverError(
            f"A path has about {span * rates.jumps:.2g} jumps, too many to follow within the budget. "
            "Raise budget, or declare many small jumps as diffusion."
        )
    return sizes


def improved(
    sizes: Sizes, given: Sizes, task: Task, scheme: Scheme, solution: Solution, budget: float, *, holds_all: bool
) -> Sizes | None:
    """Mend the biases on few paths, and only then buy many. A run that `holds_all` its draws can afford fewer."""
    findings: Findings = solution.findings
    if findings.failure is not None:
        finer = sizes._replace(steps=4 * sizes.steps)
        if given.steps or seconds(finer, task, scheme) > budget / 10:
            raise findings.failure()
        return finer

    most_paths = sizes.paths
    if given.paths is None and task.problem.is_random:
        is_held = holds_all or len(task.starts) > MOST_STARTS_IN_BLOCKS
        most = sizes._replace(paths=max(_MOST_HELD // len(task.starts) if is_held else _MOST_PATHS, sizes.paths))
        most_paths = _affordable(most, "paths", task, scheme, budget, sizes.paths).paths
    errors = solution.errors
    # Biases far below the least sampling error within reach are not worth their cost.
    floor = errors["sampling"].max() * math.sqrt(sizes.paths / most_paths)
    goal = min(task.tol, 2.4 * (task.tol - floor)) if floor < 0.9 * task.tol else floor

    better = _less_biased(sizes, given, task, solution, goal)
    if better != sizes:
        fitted = _affordable(better, "steps", task, scheme, budget, sizes.steps)
        if seconds(fitted, task, scheme) <= budget and fitted.steps >= min(better.steps, 1.4 * sizes.steps):
            return fitted

    if errors["unseen outcomes"].any() or errors["rare events"].max() > task.tol / 2:
        wanted = min(16 * sizes.paths, _MOST_TO_FIND_RARE_EVENTS)
    else:
        room = np.maximum(task.tol - (solution.error - errors["sampling"]), task.tol / 2)
        factor = np.max(errors["sampling"] / room) ** 1.9
        # Go in stages, since each larger run can reveal a bias that the last one could not resolve.
        wanted = math.ceil(sizes.paths * (32 if factor > 64 else max(factor, 1.5 * (factor > 0.6))))
    unit = 2 ** max(wanted.bit_length() - 2, 4)  # Sobol points are most even in large powers of two
    paths = min(-(-wanted // unit) * unit, most_paths)
    return sizes._replace(paths=paths) if paths > 1.2 * sizes.paths else None


def advice(sizes: Sizes, given: Sizes, task: Task, solution: Solution) -> str:
    if warning := timeline_of(task, sizes.until).warning:
        return warning
    source = max(solution.errors, key=lambda name: solution.errors[name].max())
    size = {"time step": "steps", "horizon cut": "until"}.get(source, "paths")
    text = f"Raise {size}, or leave it out." if getattr(given, size) else "Raise budget or tol."
    if size == "paths" and given.paths is None and len(solution.error) > MOST_STARTS_IN_BLOCKS:
        text = "Raise tol, or ask for more with solver=sp.MonteCarlo(paths=...)."
    if source == "unseen outcomes":
        return f"All {sizes.paths} paths gave one return, but the model may allow others that are rarer. {text}"
    if source == "rare events":
        return f"A jump or an ending that matters is too rare for {sizes.paths} paths to sample well. {text}"
    if source == "horizon cut":
        share = 100 * solution.findings.unfinished
        cause = f"At the cut {share:.3g}% of paths were unfinished, and the return had not settled."
        return f"{cause} Give a horizon or more discount. {text}"
    if source == "sampling" and solution.errors[source].max() * math.sqrt(sizes.paths) > 30:
        return f"The law has a heavy tail or a rare large outcome; central quantiles are better than this. {text}"
    return text


def _less_biased(sizes: Sizes, given: Sizes, task: Task, solution: Solution, goal: float) -> Sizes:
    problem, findings = task.problem, solution.findings
    step, cut = solution.errors["time step"].max(), np.max(solution.errors.get("horizon cut", 0.0))
    discount, until = rates_at(problem, task.starts).discount, sizes.until
    if until is not None and given.until is None:
        is_quiet = solution.errors["unseen outcomes"].any() and findings.weight > 1e-12
        # Unstable steps look like a return that does not settle, so they are mended first.
        if (cut > _CUT_SHARE * goal or is_quiet) and (step < 0.5 or step < cut == math.inf or given.steps):
            if findings.is_growing and discount > 0 and findings.weight < 1e-15:
                raise SolverError(
                    "The return diverges: rewards grow faster than the discount shrinks them. "
                    "Raise discount_rate, or give a horizon."
                )
            if until * max(discount, 1e-12) < 300:
                until = max(min(_tidy(until * (1.6 if findings.weight < 0.02 else 4)), _latest_cut(problem)), until)
        elif findings.unfinished == 0 and 0 < 8 * findings.last_end < until:
            until = _tidy(2 * findings.last_end)

    growth, steps = sizes.growth, sizes.steps
    if given.growth is None:
        proposed = _growth(_span(problem, until), discount, findings.typical_end)
        if problem.absorbers and not 1 / 3 < proposed / growth < 3 and step > _STEP_SHARE * goal:
            growth = proposed
        elif until != sizes.until and (growth > 1 or problem.absorbers):
            growth = _tidy(max(growth * until / sizes.until, 1))
    if given.steps is None:
        if until is not None and until > sizes.until:
            steps *= min(
                until / sizes.until,
                math.log1p(growth) / math.log1p(sizes.growth) if growth > sizes.growth else math.inf,
            )
            steps = max(steps, _fewest_steps(task, until, growth))
        if step > _STEP_SHARE * goal and (cut < 10 * step or until == sizes.until or step > 0.1):
            steps *= min(max(1.1 * math.sqrt(step / (_STEP_SHARE * goal)), 1.5), 4)
        steps = sizes.steps if steps == sizes.steps else _even(steps)
    return Sizes(sizes.paths, steps, until, growth)


def lacking(given: Sizes, problem: Problem) -> list[str]:
    """The sizes that a traced run needs and does not have."""
    is_steady = problem.discount_rate is not None and problem.has_constant_discount and not problem.schedules
    needs_cut = problem.horizon is None and not is_steady
    needed = {"paths": problem.is_random, "steps": True, "until": needs_cut}
    return [name for name, is_needed in needed.items() if is_needed and getattr(given, name) is None]


def forecast(task: Task, scheme: Scheme) -> float:
    """For a law that is a little skewed, and a bias of order 2."""
    noise = 1.3 / task.target._share**0.5 if task.target else 2.6 if task.problem.jumps else 1.5
    paths = math.ceil((noise / task.tol) ** 2) if task.problem.is_random else 1
    steps = _FIRST_STEPS * (1 if task.problem.horizon is not None else 2) * max(0.01 / task.tol, 1) ** 0.5
    if task.problem.horizon is None and task.problem.changes_in_time:
        until = _first_cut(task, rates_at(task.problem, task.starts).discount, is_noisy=True)
        steps = max(steps, _fewest_steps(task, until, 1.0))
    return 1.5 * seconds(Sizes(paths, steps, None, 1.0), task, scheme)


def _first_cut(task: Task, discount: float, *, is_noisy: bool) -> float:
    """What follows the time alone can start late, and shows nothing of that before."""
    problem = task.problem
    is_timed = find_clocks(problem, task.starts) is not None
    is_timed |= problem.reads("t") or any(part.draw.reads("mark") for part in problem.payments)
    lifetimes = 5 if is_noisy and not is_timed else 30
    periods = [_FEWEST_PERIODS * float(schedule.every) for schedule in problem.schedules if schedule.every is not None]
    # Twice as long as the last of them, so that the cut's error is judged on what follows.
    last = 2.1 * last_breakpoint(problem, task.starts, with_switches=discount <= 0)
    if discount > 0:
        return min(_tidy(min(max(lifetimes / discount, last, *periods), 300 / discount)), _latest_cut(problem))
    return min(_tidy(max(1.0, last, *periods)), _latest_cut(problem))


def _latest_cut(problem: Problem) -> float:
    return min((MOST_DATES * float(one.every) for one in problem.schedules if one.every is not None), default=math.inf)


def _fewest_steps(task: Task, until: float | None, growth: float) -> int:
    return 2 * math.ceil(FIRST_PAIRS * piece_weights(timeline_of(task, until), growth).sum() - 1e-6)


def _fixed(given: Sizes, problem: Problem) -> Sizes:
    return given._replace(paths=given.paths or 1, growth=given.growth or (4.0 if problem.horizon is None else 1.0))


def _affordable(sizes: Sizes, name: str, task: Task, scheme: Scheme, budget: float, least: int) -> Sizes:
    """The sizes, with one of them lowered to fit the budget."""
    share = min(max(budget, 0) / seconds(sizes, task, scheme), 1)
    return sizes._replace(**{name: max(int(getattr(sizes, name) * share) // 2 * 2, least)})


def _span(problem: Problem, until: float | None) -> float:
    return float(problem.horizon - problem.t0) if problem.horizon is not None else until or 0.0


def _growth(span: float, discount: float, typical_end: float) -> float:
    """Steps grow once most of the return has been decided."""
    return _tidy(max(span * discount / 1.5, span / (2 * typical_end), 1))


def _last_step(growth: float) -> float:
    """The last step over the mean one."""
    return growth * math.log(growth) / (growth - 1) if growth > 1 else 1.0


def _even(steps: float) -> int:
    return 2 * math.ceil(steps / 2)


def _tidy(value: float) -> float:
    return float(f"{value:.3g}")
