"""Growing any solver's sizes until it meets the tolerance or runs out of work."""

from typing import NamedTuple

import numpy as np

from sdeprob.arrays import namespace
from sdeprob.laws.quantiles import relative
from sdeprob.progress import progress_bar
from sdeprob.solvers.base import Solution, Solver, Task

DEFAULT_BUDGET = 30.0
_OVERHEAD = 0.05  # nominal seconds that any solution costs, which also bounds their number


class Outcome(NamedTuple):
    solver: Solver  # with its sizes
    solution: Solution
    seconds: float
    warning: str | None  # why the tolerance was missed, and what to raise


def refine(given: Solver, task: Task, budget: float, progress: bool | None) -> Outcome:
    plan, spent = given._first(task, budget), 0.0
    if task.is_traced:
        return Outcome(plan, _aimed(plan._run(task, lambda share: None, None), task), spent, None)
    solution = None
    while True:
        seconds = plan._seconds(task)
        with progress_bar(repr(plan), seconds, progress) as bar:
            solution = _aimed(plan._run(task, bar.update, solution), task)
        spent += seconds + _OVERHEAD
        if np.all(solution.error <= task.tol):
            return Outcome(plan, solution, spent, None)
        successor = plan._next(given, task, solution, budget - spent)
        if successor is None:
            return Outcome(plan, solution, spent, _complaint(given, plan, task, solution))
        plan = successor


def _aimed(solution: Solution, task: Task) -> Solution:
    """With the errors of the target statistic, if there is one, in place of the whole law's."""
    target, law = task.target, solution.law
    if target is None or "failure" in solution.errors:
        return solution
    xp, errors, shifts = namespace(law), {}, solution.bias()
    for source, error in solution.errors.items():
        if source == "sampling" and solution.sample:
            errors[source] = relative(2 * target._standard_error(law, solution.sample), law.scale())
        elif source in shifts:
            # One number can agree between two runs by uniforms, where two whole laws cannot.
            errors[source] = xp.maximum(relative(target._moved(law, shifts[source]), law.scale()), error / 2)
        else:  # of unknown form, so it may lie mostly in the tail
            errors[source] = error / target._share**0.5
    return solution._replace(errors=errors)


def _complaint(given: Solver, plan: Solver, task: Task, solution: Solution) -> str:
    worst = np.argmax(solution.error)
    parts = ", ".join(f"{source} {error[worst]:.2g}" for source, error in solution.errors.items() if error[worst])
    return (
        f"{plan!r} missed tol={task.tol:g}{f' on {task.target}' if task.target else ''}: "
        f"its estimated error is {solution.error[worst]:.2g} ({parts}). " + plan._advice(given, task, solution)
    )
