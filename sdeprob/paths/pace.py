"""How fast things happen at the starts, from which first sizes are guessed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, divide
from sdeprob.problem.problem import Problem
from sdeprob.problem.tracing import Point

_LOOKS = 4096


class Pace(NamedTuple):
    discount: float  # the least rate
    drift: float  # the largest eigenvalue of its Jacobian
    jumps: float  # the largest total rate
    swings: float  # how often in a unit of time a coefficient turns round, while the return is being decided


def pace_of(problem: Problem, starts: np.ndarray) -> Pace:
    picked = starts[np.linspace(0, len(starts) - 1, 4).astype(int)]
    discount, drift, jumps = (np.nan_to_num(rate, nan=0.0, posinf=0.0) for rate in _rates(problem, picked))
    span = min(np.inf if problem.horizon is None else problem.horizon - problem.t0, 8 / max(discount.min(), 1e-9))
    swings = _swings(problem, picked[1], span if span < 1e9 else 1.0) if problem.reads("t") and span else 0.0
    return Pace(float(discount.min()), float(drift.max()), max(float(jumps.max()), 0.0), swings)


def _swings(problem: Problem, start: np.ndarray, span: float) -> float:
    """Steps that fall on one phase of a period agree with steps twice as long, so only uneven times show it."""
    times = problem.t0 + span * np.sort(np.random.default_rng(0).random(_LOOKS))
    values = np.nan_to_num(np.asarray(_in_time(problem, start, times)), posinf=0, neginf=0)
    ranges = np.ptp(values, axis=0)
    turns = divide(abs(np.diff(values, axis=0)).sum(0), ranges * (ranges > 1e-9 * abs(values).max(0)))
    return float(max(turns.max() - 2, 0) / span)


@jax.jit
def _in_time(problem: Problem, start: Array, times: Array) -> Array:
    def at(t: Array) -> Array:
        point = problem.confined(Point(t, start + 0.1 * (start == 0)))  # a factor of the state would hide all at 0
        parts = [problem.declared_drift(point), problem.reward(point), problem.rate(point), problem.jump_rates(point)]
        parts += [problem.noise.amplitude(point)] if problem.noise else []
        return jnp.hstack([jnp.ravel(part)[:16] for part in (*parts, *(level(point) for level in problem.levels))])

    return jax.vmap(at)(times)


@jax.jit
def _rates(problem: Problem, starts: Array) -> tuple[Array, Array, Array]:
    def at(x: Array) -> tuple[Array, Array, Array]:
        point = problem.confined(Point(problem.t0, x))

        def stretch(direction: Array, _: None) -> tuple[Array, Array]:
            image = jax.jvp(lambda x: problem.declared_drift(point._replace(x=x)), (point.x,), (direction,))[1]
            size = abs(image).max()
            return image / size, jnp.log(size)

        logs = jax.lax.scan(stretch, np.cos(np.arange(problem.dimension)), length=12)[1]  # power iteration
        return problem.rate(point), jnp.exp(logs[4:].mean()), problem.jump_rates(point).sum()

    return jax.vmap(at)(starts)
