"""What the traced coefficients say for certain about the error of a step."""

from sdeprob._runtime.caching import kept_with_first
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.tracing import Traced


@kept_with_first
def has_order_two(problem: FullProblem) -> bool:
    """Polynomials of the state, with nothing in the way of a path but jumps at constant rates."""
    return _is_plain(problem) and not problem.absorbers and all(one.is_polynomial for one in _smooth_parts(problem))


@kept_with_first
def may_have_order_two(problem: FullProblem) -> bool:
    """Additive noise, and continuous coefficients with nothing in the way of a path. Runs must then show the order."""
    is_additive = problem.noise is None or problem.noise.amplitude.is_constant
    is_continuous = not any(one.may_jump_on_paths for one in _smooth_parts(problem))
    return _is_plain(problem) and not problem.absorbers and is_additive and is_continuous


@kept_with_first
def has_exact_steps(problem: FullProblem) -> bool:
    """Constant coefficients, under which a step of any length has the true law, and so has a bridge at one level."""
    levels = problem.levels
    if len(levels) < len(problem.absorbers) or not all(level.position.is_constant for level in levels):
        return False
    is_bridged = problem.noise is None or not levels or len(levels) == problem.dimension == 1
    return _is_plain(problem) and is_bridged and all(one.is_constant for one in _smooth_parts(problem))


def _is_plain(problem: FullProblem) -> bool:
    is_free = not (problem.reflectors or problem.tracks or problem.nonnegative or problem.layout.periods)
    is_steady = not (problem.custom_events or problem.changes_in_time)
    return is_free and is_steady and all(jump.rate.is_constant for jump in problem.jumps)


def _smooth_parts(problem: FullProblem) -> list[Traced]:
    return list(coefficients_in((problem.declared_drift, problem.noise, problem.reward, problem.discount_rate)))
