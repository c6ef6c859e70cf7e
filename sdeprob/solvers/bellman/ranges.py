"""The range of returns that a model's payments allow. A fitted law is held within it.

The payments are read at sample states, and far around them, since paths go where a solver has no state. An end of their
range counts as a bound only as far as the sample crowds against it, so a payment with no bound leaves the law as it is.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, namespace
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.ranges import accrual
from sdeprob.problem.parts import Level
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.backends import at_each_state

UNBOUNDED = np.array([-np.inf, np.inf])

_CROWDING_SHARE = 0.02  # of the sample, whose width shows how far a payment may go on beyond it
_WIDENING = 4  # times that width
_PROBES = 1024  # states around the given ones
_PROBE_DECADES = (-2, 3)  # of their distances, in units of the given states' size


class _Payments(NamedTuple):
    """What is paid at one state: in a unit of time, by each ending, and by each jump or push."""

    reward: Any
    discount_rate: Any
    endings: Any
    repeated: Any


def return_range(problem: FullProblem, states: Float[np.ndarray, "state d"]) -> Float[np.ndarray, " 2"]:
    """Returns the least and the greatest return from any state and time, as these states show the payments."""
    if problem.changes_in_time:  # a sample of times would miss a brief payment
        return UNBOUNDED
    span = np.inf if problem.horizon is None else float(problem.horizon - problem.t0)
    rng = np.random.default_rng(0)
    states = np.concatenate([states, _probes(states, rng)])
    keys = rng.integers(2**32, size=(len(states), 2), dtype=np.uint32)
    paid: _Payments = at_each_state(_payments, problem, states, keys)
    negated = _Payments(-paid.reward, paid.discount_rate, -paid.endings, -paid.repeated)
    with np.errstate(all="ignore"):
        return np.array([-_greatest_return(negated, span), _greatest_return(paid, span)])


def clipped(law: QuantileFunction, limits: Float[Array, " 2"]) -> QuantileFunction:
    """Returns the laws with each return that is beyond the limits moved onto them."""
    xp = namespace(law)
    return QuantileFunction(law.edges, xp.clip(law.low, *limits), xp.clip(law.high, *limits))


def _probes(states: Float[np.ndarray, "state d"], rng: np.random.Generator) -> Float[np.ndarray, "probe d"]:
    """Returns states at all distances from these, in random directions."""
    size = np.maximum(np.abs(states).max(0), 1)
    distances = 10 ** rng.uniform(*_PROBE_DECADES, (_PROBES, 1))
    return rng.choice(states, _PROBES) + size * distances * rng.standard_normal((_PROBES, states.shape[1]))


def _greatest_return(paid: _Payments, span: float) -> float:
    """Returns the greatest of `∫ D r dt + D payment` over the times up to `span` at which a path may end."""
    rates = np.array([-_bound(-paid.discount_rate), _bound(paid.discount_rate)])
    if (paid.repeated > 0).any() or not np.isfinite(rates).all():
        return np.inf
    reward = _bound(paid.reward)
    if np.isinf(span):
        lifetimes = np.where(rates > 0, 1 / rates, np.inf)
        discounts = np.where(rates > 0, 0, np.where(rates < 0, np.inf, 1))
    else:
        lifetimes, discounts = accrual(np.ones(2), rates, np.asarray(span))
    accrued = float(np.max(reward * lifetimes)) if reward else 0.0
    if not paid.endings.size:
        return accrued if np.isinf(span) else max(accrued, 0.0)
    ending = max(map(_bound, paid.endings.T))
    discounted = float(np.max(ending * discounts)) if ending else 0.0
    if rates[0] == rates[1]:  # the return then moves one way as the end comes later
        return float(np.nan_to_num(np.max([ending, accrued + discounted]), nan=np.inf, posinf=np.inf))
    return max(accrued, 0.0) + max(ending, discounted, 0.0)


def _bound(values: Float[np.ndarray, " state"]) -> float:
    """Returns a number that the values are unlikely to pass. If none of them is positive, it is not either."""
    if not np.isfinite(values).all():
        return np.inf
    greatest = values.max()
    widened = greatest + _WIDENING * (greatest - np.quantile(values, 1 - _CROWDING_SHARE))
    return float(min(widened, 0) if greatest <= 0 else widened)


def _payments(problem: FullProblem, x: Array, key_data: Array) -> _Payments:
    point = problem.confined(Point(problem.t0, x))
    endings = []
    for absorber in problem.absorbers:
        at_the_ending = absorber.excess.onto(point) if isinstance(absorber.excess, Level) else point
        endings.append(absorber.payment.draw(at_the_ending, key_data))
    if problem.terminal is not None and problem.horizon is not None:
        endings.append(problem.terminal.draw(point._replace(t=problem.horizon), key_data))
    elif problem.horizon is not None:
        endings.append(jnp.zeros(()))
    repeated = [jump.outcome(point, key_data, ~key_data)[1] for jump in problem.jumps]
    repeated += [reflector.reward(reflector.level.onto(point)) for reflector in problem.reflectors]
    return _Payments(problem.reward(point), problem.rate(point), jnp.array(endings), jnp.array(repeated))
