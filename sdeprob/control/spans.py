"""For how long to simulate a policy, so that what is left of the return is small."""

import math
from collections.abc import Callable

from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.time_scales import Rates

STEP_GROWTH = 4.0  # the last time step over the first, if there is no horizon
_MOST_DOUBLINGS = 8  # of a span, for paths that may never end


def growth_of(problem: FullProblem) -> float:
    """Returns the factor by which the time steps lengthen over the span."""
    return STEP_GROWTH if problem.horizon is None else 1.0


def span_for(problem: FullProblem, rates: Rates, lifetimes: float, weight_after: Callable[[float], float]) -> float:
    """Returns the time to the horizon, or else one after which the paths' weight is about `exp(-lifetimes)`.

    Args:
        weight_after: Simulates for this long, and gives the mean discount factor, with 0 for a path that has ended.
            It is called only where the discount is not a known constant.
    """
    if problem.horizon is not None:
        return float(problem.horizon - problem.t0)
    if problem.has_constant_discount and rates.discount > 0:
        return lifetimes / rates.discount
    span = 1 / (max(rates.discount, rates.drift, rates.jumps) or 1.0)
    for _ in range(_MOST_DOUBLINGS):
        if not weight_after(span) > math.exp(-lifetimes):
            break
        span *= 2
    return span
