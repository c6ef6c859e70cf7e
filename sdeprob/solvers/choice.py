"""The list of solvers, and the choice among them."""

from typing import Any

from sdeprob.errors import ModelError, SolverError
from sdeprob.solvers.base import Solver, Task
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.refiner import Outcome, refine

SOLVERS: dict[str, type[Solver]] = {solver.__name__: solver for solver in (MonteCarlo, HJB)}


def solve(solver: Any, task: Task, budget: float, progress: bool | None) -> Outcome:
    """Run the given solver, or with `None` the one that suits the task."""
    problem = task.problem
    if problem.is_unhurried and not problem.absorbers:
        raise ModelError("The return has no end: give a horizon, a positive discount_rate, or an Absorb in boundaries.")
    solver = MonteCarlo() if solver is None else solver
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be one of {', '.join(f'sp.{name}()' for name in SOLVERS)}; got {solver!r}.")
    if objection := solver._objection(task):
        raise SolverError(f"{type(solver).__name__} cannot take this: {objection}.")
    return refine(solver, task, budget, progress)


def restore(description: dict[str, Any]) -> Solver:
    """The solver that a file describes."""
    if description["name"] not in SOLVERS:
        raise ValueError(f"The file names the solver {description['name']!r}, which is unknown: upgrade sdeprob.")
    return SOLVERS[description["name"]]._from_arguments(description["arguments"])
