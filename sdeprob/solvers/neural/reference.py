"""Monte Carlo at a few starts. It measures the network's error, and shows the sizes that training needs."""

import math
from typing import NamedTuple

import numpy as np

from sdeprob.laws.quantiles import QuantileFunction, concatenated
from sdeprob.paths.time_grid import TimeGrid
from sdeprob.paths.time_scales import rates_at
from sdeprob.solvers.base import Task
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.refiner import refine

MOST_CHECKS, _MOST_STEPS = 18, 96
_HOP = 0.7  # lifetimes. Errors of fitting are amplified by 1 / (1 - exp(-hop)), which is 2.


class Reference(NamedTuple):
    rows: np.ndarray  # of the task's starts
    laws: QuantileFunction
    errors: np.ndarray
    hop: float
    pairs: int  # of steps in a hop


def reference_for(task: Task, tol: float, budget: float) -> Reference:
    rows = np.unique(np.linspace(0, len(task.starts) - 1, MOST_CHECKS).round().astype(int))
    times = task.start_times[rows]
    rows, outcomes = rows[np.argsort(times, kind="stable")], []
    for t in np.unique(times):
        starts = task.starts[rows[task.start_times[rows] == t]]
        own = Task(task.problem.restarted(t), starts, tol, ~task.key)
        outcomes.append(refine(MonteCarlo(), own, budget * len(starts) / len(rows), False))
    laws = concatenated([outcome.solution.law for outcome in outcomes])
    errors = np.concatenate([outcome.solution.error for outcome in outcomes])

    problem, findings = task.problem, outcomes[0].solution.findings
    sizes, discount = findings.sizes, rates_at(problem, task.starts).discount
    span = sizes.until or float(problem.horizon - problem.t0)
    hop = min(_HOP / discount if discount > 0 else math.inf, 2 * findings.typical_end if sizes.until else span, span)
    steps = (TimeGrid.graded(span, sizes.steps, sizes.growth).elapsed(np.arange(sizes.steps)) <= hop).sum()
    kept = min(steps, _MOST_STEPS)  # a stiff model gets shorter hops, so that the work stays bounded
    return Reference(rows, laws, errors, hop * kept / steps, max(math.ceil(kept / 2), 2))
