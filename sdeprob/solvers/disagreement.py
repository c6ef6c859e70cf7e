"""Comparing a method that has converged with the Monte Carlo run that failed to converge before it.

A grid can pass over a narrow feature at every size, and the same feature may be why the paths did not converge. What
those paths show then counts against the grid.
"""

import numpy as np
from jaxtyping import Float

from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.accuracy.solving import Outcome, missed_tolerance
from sdeprob.laws.quantiles import relative, wasserstein
from sdeprob.solvers.monte_carlo.steering.screening import has_hidden_branches

_MARGIN = 2  # the paths may be off by so many times their estimated error, but not by so many spreads of the other law
_ADVICE = "Monte Carlo disagrees with it, so it may pass over a narrow feature of the model: use sp.MonteCarlo()."
_DISAGREEMENT = ErrorSource("disagreement", "", _ADVICE)


def compared_with_paths(outcome: Outcome, paths: Outcome) -> Outcome:
    """Returns the outcome, unconverged if it is further from that of the paths than their error can explain."""
    task = outcome.task
    if task.is_chain or not has_hidden_branches(task.problem):
        return outcome
    own = outcome.solution
    other = paths.solution
    if task.target is None:
        distance = wasserstein(own.law, other.law)
        spread = own.law.scale()
    else:
        distance = np.abs(task.target._of(own.law) - task.target._of(other.law))
        spread = task.target._scale(own.law)
    explained = _MARGIN * np.minimum(other.error * _unit(other, task), spread) + own.error * _unit(own, task)
    # An error of 1 marks what the paths could not measure.
    disagrees = (other.error < 1) & (distance > explained)
    if not disagrees.any():
        return outcome
    solution = own.with_error(_DISAGREEMENT, np.where(disagrees, relative(distance, _unit(own, task)), 0))
    if (solution.error <= task.tol).all():
        return outcome
    return outcome._replace(solution=solution, warning=missed_tolerance(task, outcome.solver, solution, _ADVICE))


def _unit(solution: Solution, task: Task) -> Float[np.ndarray, " start"]:
    """Returns the factor that turns the solution's error into the units of the return, or of the target."""
    if solution.error_unit is not None:
        return np.asarray(solution.error_unit)
    return np.asarray(solution.law.scale() if task.target is None else task.target._scale(solution.law))
