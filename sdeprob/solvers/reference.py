"""Monte Carlo at a few starts. It measures another solver's error, and shows the sizes that its transitions need."""

import math
from typing import NamedTuple

import numpy as np

from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solving import solve
from sdeprob.laws.quantiles import QuantileFunction, concatenated
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo import MonteCarlo

MOST_CHECKS = 18
_MOST_STEPS = 96
_LIFETIMES = 0.7  # of a transition. Errors of fitting are amplified by 1 / (1 - exp(-0.7)), which is 2.


class Reference(NamedTuple):
    rows: np.ndarray  # of the task's starts
    laws: QuantileFunction
    errors: np.ndarray
    duration: float  # of a transition
    pairs: int  # of steps in a transition
    lifetime: float


def reference_for(task: Task, tol: float, budget: float, rows: np.ndarray | None = None) -> Reference:
    """At these rows of the task's starts, or by default at evenly spaced ones."""
    rows = np.unique(np.linspace(0, len(task.starts) - 1, MOST_CHECKS).round().astype(int) if rows is None else rows)
    times = task.start_times[rows]
    rows = rows[np.argsort(times, kind="stable")]
    runs = []
    for t in np.unique(times):
        starts = task.starts[rows[task.start_times[rows] == t]]
        estimator = MonteCarlo().estimator(Task(task.problem.restarted(t), starts, tol, ~task.key))
        runs.append(solve(estimator, budget * len(starts) / len(rows), False).solution.details)
    laws = concatenated([run.solution.law for run in runs])
    errors = np.concatenate([run.solution.error for run in runs])

    problem = task.problem
    sizes = runs[0].sizes
    discount = rates_at(task.problem, task.starts).discount
    span = sizes.until or float(problem.horizon - problem.t0)
    duration = min(
        _LIFETIMES / discount if discount > 0 else math.inf,
        2 * runs[0].endings.typical_end if sizes.until else span,
        span,
    )
    steps = (TimeGrid.graded(span, sizes.steps, sizes.growth).elapsed(np.arange(sizes.steps)) <= duration).sum()
    kept = min(steps, _MOST_STEPS)  # a stiff model gets shorter transitions, so that the work stays bounded
    lifetime = min(
        1 / discount if discount > 0 else math.inf, runs[0].endings.typical_end if sizes.until else span, span
    )
    return Reference(rows, laws, errors, duration * kept / steps, max(math.ceil(kept / 2), 2), lifetime)
