"""What the traced coefficients say for certain about the weak error of a step.

Monte Carlo reads these to turn the distance between fine and coarse paths into an error. At order 2 the error is a
smaller share of that distance than at order 1, and exact steps need no coarse paths. A wrong `True` would understate
the error, so the tests are cautious.
"""

from sdeprob._runtime.caching import kept_with_first
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.tracing import Traced


@kept_with_first
def has_order_two(problem: FullProblem) -> bool:
    """Whether the weak order is sure to be 2: the coefficients are polynomials, and only plain jumps act on a path."""
    if problem.absorbers or not _is_plain(problem):
        return False
    return all(coefficient.is_polynomial for coefficient in _step_coefficients(problem))


@kept_with_first
def may_have_order_two(problem: FullProblem) -> bool:
    """Whether the weak order may be 2, which runs must then show.

    That takes additive noise and continuous coefficients, with nothing but plain jumps acting on a path.

    Only for such a problem does Monte Carlo compare successive runs, to see if their errors fall that fast.
    """
    if problem.absorbers or not _is_plain(problem):
        return False
    is_additive = problem.noise is None or problem.noise.amplitude.is_constant
    is_continuous = not any(coefficient.may_jump_on_paths for coefficient in _step_coefficients(problem))
    return is_additive and is_continuous


@kept_with_first
def has_exact_steps(problem: FullProblem) -> bool:
    """Whether a step of any length has the true law.

    That takes constant coefficients in a problem that `_is_plain`. Any absorber must be a fixed level that is watched
    all the time. With both noise and absorbers, there must be only one level and one dimension, where the Brownian
    bridge gives the exact law of the crossing.
    """
    levels = problem.levels
    # `levels` has reflecting levels too, which would spoil this count, but `_is_plain` rules those out.
    if len(levels) < len(problem.absorbers) or not all(level.position.is_constant for level in levels):
        return False
    has_exact_crossings = problem.noise is None or not levels or len(levels) == problem.dimension == 1
    is_constant = all(coefficient.is_constant for coefficient in _step_coefficients(problem))
    return _is_plain(problem) and has_exact_crossings and is_constant


def _is_plain(problem: FullProblem) -> bool:
    """Whether, absorbers apart, the problem is a time-homogeneous diffusion with at most jumps at constant rates."""
    if problem.reflectors or problem.tracks or problem.nonnegative or problem.layout.periods:
        return False
    if problem.custom_events or problem.changes_in_time:
        return False
    return all(jump.rate.is_constant for jump in problem.jumps)


def _step_coefficients(problem: FullProblem) -> list[Traced]:
    """Returns the coefficients that each step integrates: the drift, the noise, the reward and the discount rate."""
    return list(coefficients_in((problem.declared_drift, problem.noise, problem.reward, problem.discount_rate)))
