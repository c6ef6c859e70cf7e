"""The error from a mixture's components that are too rare for a solver's draws to have met.

A declared mixture states the probability and the mean of each component, so what is missed can be computed.
"""

import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.laws.quantiles import relative
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.time_scales import rates_at

_LEAST_DRAWS = 2**13  # a solver that has no paths takes at least so many draws of a payment
_FADING_DRAWS = 3  # a component's error falls by a factor of e with every so many draws that are expected to meet it
_UNDISCOUNTED_LIFETIME = 1000.0  # in the model's unit of time: it stands for `1 / β` where the rate `β` is not positive
_RARE = ErrorSource(
    "rare components", advice="A mixture has a rare component that matters: use sp.MonteCarlo(paths=...)."
)


def with_rare_components(solution: Solution, task: Task) -> Solution:
    """Returns the solution with the error of missing rare components added, if any payment is a mixture.

    Take a component with the probability `p`, whose mean is at the distance `d` from the mixture's, in a payment that
    a path gets `n` times. To miss it moves the law by `n p d`. If `k` of the solver's draws are expected to meet it,
    the share `exp(-k / 3)` of that counts as error.

    Runs at other sizes miss such a component too, so comparing them cannot show this error.
    """
    if task.is_chain or solution.failure:
        return solution
    problem = task.problem
    payments = [*problem.payments, *(jump.reward for jump in problem.jumps)]
    mixtures = [payment for payment in payments if payment.components is not None]
    if not mixtures:
        return solution

    repeats_by_id = _expected_repeats(problem, task.starts)
    missed = 0.0
    for payment in mixtures:
        chances, distances = payment.components
        # Any other payment, such as that of the horizon or of an absorber, is made once at most.
        repeats = repeats_by_id.get(id(payment), 1)
        expected_draws = chances * solution.sample.count * repeats if solution.sample else chances * _LEAST_DRAWS
        missed_share = np.exp(-expected_draws / _FADING_DRAWS)
        missed += (repeats * chances * missed_share) @ distances
    error = relative(np.full(len(task.starts), missed), solution.law.scale())
    return solution.with_error(_RARE, error)


def _expected_repeats(problem: FullProblem, starts: Array) -> dict[int, float]:
    """Returns about how often one path gets the reward of each jump and each dated event, by the reward's `id`."""
    rates = rates_at(problem, starts)
    lifetime = 1 / rates.discount if rates.discount > 0 else _UNDISCOUNTED_LIFETIME
    if problem.horizon is not None:
        lifetime = min(float(problem.horizon - problem.t0), lifetime)

    # `rates.jumps` is not split by kind of jump, so each kind is given all of it.
    repeats = {id(jump.reward): rates.jumps * lifetime for jump in problem.jumps}
    for dated in problem.dated:
        if dated.schedule.times is not None:
            repeats[id(dated.reward)] = len(dated.schedule.times)
        elif dated.schedule.every is not None:
            repeats[id(dated.reward)] = lifetime / float(dated.schedule.every)
    return repeats
