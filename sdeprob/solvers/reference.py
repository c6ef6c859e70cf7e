"""Monte Carlo at a few starts, as a reference for the solvers that cannot vouch for their own error.

The same paths show the problem's time scales, from which those solvers size their *transitions*: the short paths over
which they take one Bellman backup. A *lifetime* is the mean discounted life of a path, `1 / β` if nothing ends it.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sdeprob.accuracy.sizes import Sizes, even
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solving import solve
from sdeprob.laws.quantiles import QuantileFunction, concatenated
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.estimator import PILOT_PATHS
from sdeprob.solvers.monte_carlo.sizing import span_of

MOST_CHECKS = 18  # the starts that are checked by default
# This is the length of a transition, in lifetimes. Errors of fitting are amplified by `1 / (1 - exp(-0.7))`, or 2.
TRANSITION_LIFETIMES = 0.7
_STEPS_PER_TIME_SCALE = 10  # of the drift, where the budget allows only one run
_LATER_CUT = 1.7  # for such a run, if an ending after the usual cut could still pay far more than the spread
_AMPLE = 3  # times the paths of a pilot run, with such steps, that a budget allows if it is not short
_FEWEST_PATHS = 1024
_MOST_STEPS = 96  # in a transition; a stiff model gets shorter transitions, so that the work stays bounded


class Reference(NamedTuple):
    """What Monte Carlo found at some of a task's starts.

    Attributes:
        rows: The indices of those starts, in the order of their start times.
        laws: The law of the return from each.
        errors: Monte Carlo's estimate of each law's error.
        paths: The fewest paths behind any of the laws.
        duration: The time that a transition should last.
        pairs: The pairs of time steps that such a transition needs.
        lifetime: A rough value of the mean discounted life of a path.
    """

    rows: Int[np.ndarray, " check"]
    laws: QuantileFunction
    errors: Float[np.ndarray, " check"]
    paths: int
    duration: float
    pairs: int
    lifetime: float


def reference_for(
    task: Task, tol: float, budget: float, rows: Int[np.ndarray, " check"] | None = None, *, searches: bool = True
) -> Reference:
    """Runs Monte Carlo to this tolerance, at these rows of the task's starts or by default at evenly spaced ones.

    Repeated rows are dropped and the rest are reordered, so callers must use the result's own `rows`.

    Args:
        searches: Whether a field's paths look for rare outcomes, if the budget is not short. Those of any other task
            never do, since `choice.py` compares its laws with steered paths afterwards.
    """
    if rows is None:
        rows = np.linspace(0, len(task.starts) - 1, MOST_CHECKS).round().astype(int)
    rows = np.unique(rows)
    rows = rows[np.argsort(task.start_times[rows], kind="stable")]
    times = task.start_times[rows]

    # A run has one start time. Its key is not the task's, so that its paths are independent of the solver's own.
    searches = searches and task.extra_starts is not None
    runs = []
    for t in np.unique(times):
        starts = task.starts[rows[times == t]]
        its_task = Task(task.problem.restarted(t), starts, tol, ~task.key)
        its_budget = budget * len(starts) / len(rows)
        solver = _solver_within(its_task, its_budget)
        estimator = dataclasses.replace(solver.path_estimator(its_task), searches=searches and solver.paths is None)
        outcome = solve(estimator, its_budget, False)
        runs.append(outcome.solution.details._replace(solution=outcome.solution))

    laws = concatenated([run.solution.law for run in runs])
    errors = np.concatenate([run.solution.error for run in runs])
    # The first run has the earliest start time, and so the longest paths.
    duration, pairs, lifetime = _time_scales(task, runs[0].sizes, runs[0].endings.typical_end)
    return Reference(rows, laws, errors, min(run.sizes.paths for run in runs), duration, pairs, lifetime)


def _solver_within(task: Task, budget: float) -> MonteCarlo:
    """Returns Monte Carlo with its sizes left out, or if the budget is short, with fine steps and as many paths as fit.

    A short budget would otherwise go on runs of many paths with coarse steps, whose bias shows nothing of a solver.
    """
    estimator = MonteCarlo().path_estimator(task)
    pilot = estimator.first(math.inf)
    until = pilot.until and pilot.until * (_LATER_CUT if task.problem.absorbers else 1)
    steps = even(_STEPS_PER_TIME_SCALE * rates_at(task.problem, task.starts).drift * span_of(task.problem, until))
    if steps <= 2 * pilot.steps:
        return MonteCarlo()
    affordable = PILOT_PATHS * budget / estimator.seconds_afresh(pilot.replace(paths=PILOT_PATHS, steps=steps))
    if affordable > _AMPLE * PILOT_PATHS or affordable < _FEWEST_PATHS:
        return MonteCarlo()
    paths = 2 ** math.floor(math.log2(max(affordable / 2, _FEWEST_PATHS)))
    return MonteCarlo(paths=paths, steps=steps, until=until)


def _time_scales(task: Task, sizes: Sizes, typical_end: float) -> tuple[float, int, float]:
    """Returns the `duration`, `pairs` and `lifetime` of a `Reference`.

    A transition lasts `TRANSITION_LIFETIMES`, unless paths are followed for less, or most of them end sooner. A much
    shorter one would amplify the errors of fitting, and a much longer one would spend steps on what the discount hides.

    Args:
        sizes: Those at which Monte Carlo stopped. `until` is the time for which it followed paths with no horizon.
        typical_end: The median life of the paths that ended in that run, or infinity if none did.
    """
    span = sizes.until or float(task.problem.horizon - task.problem.t0)
    duration = span
    lifetime = span
    discount_rate = rates_at(task.problem, task.starts).discount
    if discount_rate > 0:
        duration = min(duration, TRANSITION_LIFETIMES / discount_rate)
        lifetime = min(lifetime, 1 / discount_rate)
    # With no horizon, endings may cut most paths far shorter than the discount does.
    if sizes.until:
        duration = min(duration, 2 * typical_end)
        lifetime = min(lifetime, typical_end)

    # A transition needs as many steps as Monte Carlo began within that duration.
    step_starts = TimeGrid.graded(span, sizes.steps, sizes.growth).elapsed(np.arange(sizes.steps))
    needed_steps = np.asarray(step_starts <= duration).sum()
    steps = min(needed_steps, _MOST_STEPS)
    # If the steps were capped, the transition is shortened in proportion, so that each step keeps its length.
    return duration * steps / needed_steps, max(math.ceil(steps / 2), 2), lifetime
