"""The effect of a payment's components that are too rare for a solver's draws to have met."""

import numpy as np

from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.laws.quantiles import relative
from sdeprob.simulation.time_scales import rates_at

_DRAWS = 2**13  # that a solver with no paths takes of a payment, at the least
_RARE = ErrorSource(
    "rare components", advice="A mixture has a rare component that matters: use sp.MonteCarlo(paths=...)."
)


def with_rare_components(solution: Solution, task: Task) -> Solution:
    problem = task.problem
    paid = [] if task.is_chain else [*problem.payments, *(jump.reward for jump in problem.jumps)]
    if solution.failure or all(payment.components is None for payment in paid):
        return solution
    rates = rates_at(problem, task.starts)
    life = min(np.inf if problem.horizon is None else problem.horizon - problem.t0, 1 / (rates.discount or 1e-3))
    counts = {id(jump.reward): rates.jumps * life for jump in problem.jumps}
    for dated in problem.dated:
        counts[id(dated.reward)] = (
            life / dated.schedule.every if dated.schedule.times is None else len(dated.schedule.times)
        )
    missed = 0.0
    draws = solution.sample.count if solution.sample else _DRAWS
    for payment in (one for one in paid if one.components is not None):
        (chances, distances) = payment.components
        count = counts.get(id(payment), 1)
        missed += count * chances * np.exp(-chances * draws * (count if solution.sample else 1) / 3) @ distances
    return solution.with_error(_RARE, relative(np.full(len(task.starts), missed), solution.law.scale()))
