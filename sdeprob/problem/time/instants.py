"""Refusing a coefficient that has another value at a single instant, as `10 * (t == 1.0)` has.

An instant has no duration, so the value there changes no integral. Its author meant a date. A test for equality is
sound where it guards a formula, as in `jnp.where(t == 1, 1, jnp.sin(t - 1) / (t - 1))`, or tests a whole number, as in
`jnp.floor(t) == 1`. So the coefficient is read at and around the instants that it could mean: its own numbers.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.compiling import jit
from sdeprob._tracing.jaxprs import written_numbers
from sdeprob.errors import ModelError
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.dependence import dependence_of
from sdeprob.problem.tracing import Traced

_MOST_INSTANTS = 256  # that are tried, of which one is enough to show the mistake
_OFFSETS = 1e-12 * np.array([0, -2, -1, 1, 2])  # relative to an instant, at which the coefficient is read
_LEAST_RATIO = 1e6  # of the change at the instant to the changes around it, which is of order 1 at a pole
_ROUNDING = 1e-15  # relative to the coefficient's size
_AWAY_FROM_ZERO = 0.1  # is added to the start, since a factor of the state would hide everything at 0


def check_instants(problem: FullProblem, start: Array) -> None:
    """Raises a `ModelError` if a coefficient that acts all the time has an isolated value at some time after `t0`."""
    for coefficient in problem.continuous:
        if not _tests_time_for_equality(coefficient) or is_traced(problem, start):
            continue
        instants = _candidates(coefficient, problem)
        if not len(instants):
            continue
        times = np.resize(instants, _MOST_INSTANTS)[:, None] * (1 + _OFFSETS)
        with jax.core.eval_context():
            values = np.asarray(_values_at(coefficient, problem, times, start + _AWAY_FROM_ZERO))
        is_isolated = _is_isolated(values.reshape(*times.shape, -1))
        if is_isolated.any():
            instant = times[is_isolated.argmax(), 0]
            raise ModelError(
                f"{coefficient.program.argument} has another value at the instant t = {instant:g} alone, which has no "
                "duration and so no effect. To pay or to change the state on a date, give "
                f"events=[sp.At([{instant:g}], reward=..., update=...)]. To watch a boundary then, give Absorb(at=...)."
            )


def _tests_time_for_equality(coefficient: Traced) -> bool:
    if not coefficient.reads("t") or coefficient.program.operations.isdisjoint({"eq", "ne"}):
        return False
    return dependence_of(coefficient).tests_equality


def _candidates(coefficient: Traced, problem: FullProblem) -> Float[np.ndarray, " instant"]:
    """Returns the coefficient's numbers, as times and as times since `t0`, if they lie within the model's span."""
    arrays = [*jax.tree.leaves(coefficient.constants), *written_numbers(coefficient.program.jaxpr)]
    real = [np.ravel(array) for array in arrays if jnp.isdtype(jnp.result_type(array), ("integral", "real floating"))]
    numbers = np.concatenate([np.zeros(0), *real])
    instants = np.union1d(numbers, problem.t0 + numbers)
    last = np.finfo(float).max / 2 if problem.horizon is None else problem.horizon
    return instants[(instants > problem.t0) & (instants <= last)][:_MOST_INSTANTS]


def _is_isolated(values: Float[np.ndarray, "instant offset entry"]) -> np.ndarray:
    """Returns, for each instant, whether an entry differs there from a value that it holds steadily on both sides."""
    at_instant = values[:, 0]
    around = values[:, 1:]
    with np.errstate(invalid="ignore"):
        change = np.abs(at_instant - around[:, 0])
        change_around = np.ptp(around, axis=1) + _ROUNDING * np.abs(around).max(1)
        return (change > _LEAST_RATIO * change_around).any(-1)


@jit
def _values_at(coefficient: Traced, problem: FullProblem, times: jax.Array, state: jax.Array) -> jax.Array:
    """Returns the coefficient at each of the times, in one state. Any key and mark are 0."""
    no_extras = [None] * len(coefficient.extra_types)
    return jax.vmap(lambda t: coefficient(problem.point(t, state), *no_extras))(times.ravel())
