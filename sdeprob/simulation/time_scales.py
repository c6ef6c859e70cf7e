"""How fast things happen at the starts, from which first sizes are guessed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.caching import kept_with_first
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.backends import map_paths
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathMap


class Rates(NamedTuple):
    """Each is one over a time scale."""

    discount: float  # the least
    drift: float  # the largest eigenvalue of its Jacobian
    jumps: float  # the largest total


def rates_at(problem: FullProblem, starts: np.ndarray) -> Rates:
    return _rates(problem, np.asarray(starts[np.arange(4) * (len(starts) - 1) // 3], float))


@kept_with_first
def _rates(problem: FullProblem, starts: np.ndarray) -> Rates:
    found = map_paths(PathMap(_rates_of_a_start, problem, (), starts.T, len(starts)))
    discount, drift, jumps = (np.where(np.isfinite(rate), rate, 0.0) for rate in found)
    return Rates(float(discount.min()), float(drift.max()), max(float(jumps.max()), 0.0))


def _rates_of_a_start(problem: FullProblem, shared: Any, x: Array, index: Array, loops: Loops) -> tuple[Array, ...]:
    return local_rates(problem, x)


def local_rates(problem: FullProblem, x: Array) -> tuple[Array, Array, Array]:
    """Returns the three rates at one state. That of the drift comes from power iteration."""
    point = problem.confined(problem.point(problem.t0, x))

    def stretch(direction: Array, _: None) -> tuple[Array, Array]:
        image = jax.jvp(lambda x: problem.declared_drift(point._replace(x=x)), (point.x,), (direction,))[1]
        size = abs(image).max()
        return image / size, jnp.log(size)

    logs = jax.lax.scan(stretch, np.cos(np.arange(problem.layout.size)), length=12)[1]
    return problem.rate(point), jnp.exp(logs[4:].mean()), problem.jump_rates(point).sum()
