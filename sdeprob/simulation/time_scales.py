"""How fast things happen at the starts, from which solvers guess their first sizes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, namespace
from sdeprob._runtime.caching import kept_with_first
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.backends import at_each_state

_SAMPLED_STARTS = 4  # at which the rates are computed, from the first start to the last
_POWER_ITERATIONS = 12  # for the largest eigenvalue of the drift's Jacobian
_DISCARDED_ITERATIONS = 4  # of those, in which the direction is still far from an eigenvector


class Rates(NamedTuple):
    """The reciprocals of a problem's time scales, over a few of its starts. One that is not finite counts as 0.

    Attributes:
        discount: The least discount rate.
        drift: The largest modulus of an eigenvalue of the drift's Jacobian.
        jumps: The largest total rate of jumps.
        least_jumps: The least rate of each kind of jump.
    """

    discount: float
    drift: float
    jumps: float
    least_jumps: tuple[float, ...] = ()


def rates_at(problem: FullProblem, starts: Float[Array, "start d"]) -> Rates:
    """Returns the rates at `t0`, from a few of the starts that are spread evenly through the batch."""
    sampled = np.arange(_SAMPLED_STARTS) * (len(starts) - 1) // (_SAMPLED_STARTS - 1)
    return _rates(problem, np.asarray(starts[sampled], float))


@kept_with_first
def _rates(problem: FullProblem, starts: Float[np.ndarray, "start d"]) -> Rates:
    """Returns the most demanding rates: slow discounting needs a long span, and fast drift or jumps short steps."""
    discount, drift, jumps = rates_over(problem, starts)
    least_jumps = tuple(jumps.min(0).tolist())
    return Rates(float(discount.min()), float(drift.max()), max(float(jumps.sum(1).max()), 0.0), least_jumps)


def rates_over(problem: FullProblem, states: Float[Array, "state d"]) -> list[Array]:
    """Returns what `_local_rates` does at each state. A rate that is not finite counts as 0."""
    rates = at_each_state(_local_rates, problem, states)
    return [namespace(rate).nan_to_num(rate, posinf=0, neginf=0) for rate in rates]


def _local_rates(problem: FullProblem, x: Float[Array, " d"]) -> tuple[Array, Array, Array]:
    """Returns the discount rate, the spectral radius of the drift's Jacobian, and the rate of each jump at one state.

    The spectral radius is the geometric mean of the growth in power iteration, which suits complex eigenvalues too.
    It is only a rough estimate. A Jacobian of zero makes it NaN, which `rates_over` counts as 0.
    """
    point = problem.confined(problem.point(problem.t0, x))

    def drift(x: Array) -> Array:
        return problem.declared_drift(point._replace(x=x))

    def iterate(direction: Array, _: None) -> tuple[Array, Array]:
        _, image = jax.jvp(drift, (point.x,), (direction,))
        growth = abs(image).max()
        return image / growth, jnp.log(growth)

    first_direction: Array = np.cos(np.arange(problem.layout.size))  # which is unlikely to miss any eigenvector
    _, log_growth = jax.lax.scan(iterate, first_direction, length=_POWER_ITERATIONS)
    discount_rate = problem.rate(point)
    spectral_radius = jnp.exp(log_growth[_DISCARDED_ITERATIONS:].mean())
    return discount_rate, spectral_radius, problem.jump_rates(point)
