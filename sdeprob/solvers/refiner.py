"""Growing any solver's sizes until it meets the tolerance or runs out of work."""

from typing import NamedTuple

import numpy as np

from sdeprob.progress import progress_bar
from sdeprob.solvers.base import Attempt, Solver, Task

DEFAULT_BUDGET = 30.0
_OVERHEAD = 0.05  # nominal seconds that any attempt costs, which also bounds their number


class Outcome(NamedTuple):
    solver: Solver  # with its sizes
    attempt: Attempt
    seconds: float
    complaint: str | None  # why the tolerance was missed, and what to raise


def refine(given: Solver, task: Task, budget: float, progress: bool | None) -> Outcome:
    plan, spent = given._first(task, budget), 0.0
    if task.is_traced:
        return Outcome(plan, plan._run(task, lambda share: None, None), spent, None)
    attempt = None
    while True:
        seconds = plan._seconds(task)
        with progress_bar(repr(plan), seconds, progress) as bar:
            attempt = plan._run(task, bar.update, attempt)
        spent += seconds + _OVERHEAD
        if np.all(attempt.error <= task.tol):
            return Outcome(plan, attempt, spent, None)
        successor = plan._next(given, task, attempt, budget - spent)
        if successor is None:
            return Outcome(plan, attempt, spent, _complaint(given, plan, task, attempt))
        plan = successor


def _complaint(given: Solver, plan: Solver, task: Task, attempt: Attempt) -> str:
    worst = np.argmax(attempt.error)
    parts = ", ".join(f"{source} {error[worst]:.2g}" for source, error in attempt.errors.items() if error[worst])
    return (
        f"{plan!r} missed tol={task.tol:g}: its estimated error is {attempt.error[worst]:.2g} ({parts}). "
        + plan._advice(given, task, attempt)
    )
