"""How fast things happen at the starts, from which first sizes are guessed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.caching import kept_with_first
from sdeprob.problem.problem import FullProblem


class Rates(NamedTuple):
    """Each is one over a time scale."""

    discount: float  # the least
    drift: float  # the largest eigenvalue of its Jacobian
    jumps: float  # the largest total


def rates_at(problem: FullProblem, starts: np.ndarray) -> Rates:
    return _rates(problem, np.asarray(starts[np.arange(4) * (len(starts) - 1) // 3], float))


@kept_with_first
def _rates(problem: FullProblem, starts: np.ndarray) -> Rates:
    found = jax.device_get(local_rates(*jax.device_put((problem, starts))))
    discount, drift, jumps = (np.nan_to_num(rate, nan=0.0, posinf=0.0) for rate in found)
    return Rates(float(discount.min()), float(drift.max()), max(float(jumps.max()), 0.0))


@jax.jit
def local_rates(problem: FullProblem, starts: Array) -> tuple[Array, Array, Array]:
    def at(x: Array) -> tuple[Array, Array, Array]:
        point = problem.confined(problem.point(problem.t0, x))

        def stretch(direction: Array, _: None) -> tuple[Array, Array]:
            image = jax.jvp(lambda x: problem.declared_drift(point._replace(x=x)), (point.x,), (direction,))[1]
            size = abs(image).max()
            return image / size, jnp.log(size)

        logs = jax.lax.scan(stretch, np.cos(np.arange(problem.layout.size)), length=12)[1]  # power iteration
        return problem.rate(point), jnp.exp(logs[4:].mean()), problem.jump_rates(point).sum()

    return jax.vmap(at)(starts)
