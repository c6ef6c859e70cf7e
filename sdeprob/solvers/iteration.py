"""Iterating a Bellman backup to its fixed point.

`fixed_point` runs on the host, and stops once the values have settled. `anderson` runs in NumPy or in JAX, and takes a
given number of accelerated steps. `differentiable_fixed_point` adds implicit derivatives to that.

A *lifetime* is the mean discounted life of a path, which is `1 / β` if nothing ends it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, is_staging, is_traced
from sdeprob._runtime.host_or_compiled import scan, solver_of
from sdeprob.accuracy.error_rules import geometric_tail

_MOST_LIFETIMES = 100  # after which `fixed_point` gives up
_SLOWEST_CONTRACTION = 0.99  # the largest ratio of one change to the one before that is believed

_MEMORY = 12  # the number of earlier backups that Anderson's method mixes
_DIFFERENCE_PENALTY = 1e-8  # on a backup's share in that mixture, relative to its own entry of the Gram matrix
_CHANGE_PENALTY = 1e-6  # on the same share, relative to the squared norm of the latest change
_SETTLED = 1e-7  # a change that is this small beside the values is one that float32 could not hold

Record = TypeVar("Record")  # a pytree that a backup returns beside its values, for diagnostics


def fixed_point(
    backup: Callable[[np.ndarray], np.ndarray],
    values: np.ndarray,
    distance: Callable[[np.ndarray, np.ndarray], float],
    accuracy: float,
    lifetimes: float,
    least: float = 0.0,
) -> tuple[np.ndarray, float]:
    """Repeats `backup` until the values settle. Returns the last values, and their distance from the fixed point.

    That distance is the sum of all further changes, if they go on shrinking as the last one did.

    If the values do not settle within `_MOST_LIFETIMES`, or turn NaN, it raises no error. The distance that it returns
    is then above `accuracy`, or NaN.

    Args:
        accuracy: The distance from the fixed point at which it stops.
        lifetimes: The time that one backup covers, in lifetimes.
        least: The lifetimes to cover before it may stop, for a backup that itself changes during the first ones.
    """
    # A quicker contraction than the discount's may be a passing one, so it is not believed.
    quickest_contraction = math.exp(-lifetimes)
    last_change = math.inf
    remaining = math.inf
    for elapsed in np.arange(0, _MOST_LIFETIMES, lifetimes):
        before = values
        values = backup(values)
        change = distance(values, before)
        contraction = np.maximum(change / (last_change or math.inf), quickest_contraction)
        last_change = change
        remaining = float(change * geometric_tail(contraction, 1.0, _SLOWEST_CONTRACTION))
        is_finished = remaining < accuracy or math.isnan(remaining)
        if is_finished and elapsed >= least:
            break
    return values, remaining


class _AndersonState(NamedTuple):
    """The next values to back up, and what the latest backups gave and changed, with the newest first."""

    values: Float[Array, " *shape"]
    results: Float[Array, " memory *shape"]
    changes: Float[Array, "memory size"]


def anderson(backup: Callable[[Any], tuple[Array, Record]], values: Array, steps: int) -> tuple[Array, Record]:
    """Takes so many backups with Anderson's (1965) acceleration. Returns the last values, and all records stacked.

    `backup` returns the new values and a record. Let `gₖ` be the result of backup `k`, `fₖ` the change that it made,
    and `g` and `f` the latest of them. The next backup starts from `g + Σ αₖ (gₖ - g)`, where the shares `α` minimise
    `|f + Σ αₖ (fₖ - f)|²`, which is the change that a linear backup would make there.

    In NumPy it skips the backups that are left once the values have settled, and repeats the last record for them.
    """
    xp = jnp if is_staging() or is_traced(values) else np
    memory = min(_MEMORY, max(steps - 1, 1))
    rounding = 1e3 * jnp.finfo(values.dtype).eps
    settled: list[Record] = []  # the record of the backup that changed nothing, once there is one

    def step(state: _AndersonState, index: Array) -> tuple[_AndersonState, Record]:
        if settled:
            return state, settled[0]
        result, record = backup(state.values)
        change = (result - state.values).ravel()
        if xp is np and not is_traced(change) and np.abs(change).max() < _SETTLED * np.abs(result).max():
            settled.append(record)
        is_filled = np.arange(memory) < index
        differences = (change - state.changes) * is_filled[:, None]

        # The differences become nearly dependent as the values settle, so the least squares need a penalty.
        # The terms in `rounding` keep the system regular where a slot is still empty, or nothing changes any more.
        gram = differences @ differences.T
        penalty = (_DIFFERENCE_PENALTY + rounding) * xp.diag(gram) + _CHANGE_PENALTY * (change @ change) + rounding**2
        # These are the normal equations of `|f - Σ αₖ (f - fₖ)|²`. An empty slot gets the share 0.
        shares = solver_of(gram + xp.diag(penalty))(differences @ change)

        mixed = result + xp.tensordot(shares, state.results - result, 1)
        results = xp.concatenate([result[None], state.results[:-1]])
        return _AndersonState(mixed, results, xp.concatenate([change[None], state.changes[:-1]])), record

    empty = xp.zeros((memory, *values.shape), values.dtype)
    first = _AndersonState(values, empty, empty.reshape(memory, -1))
    last, records = scan(step, first, np.arange(steps))
    return last.values, records


def differentiable_fixed_point(
    backup: Callable[[Any], tuple[Array, Record]], values: Array, steps: int
) -> tuple[Array, Record]:
    """Returns what `anderson` does, but its derivatives are those of the fixed point, and not of the iteration.

    By the implicit function theorem they solve a linear system in `J - I`, where `J` is the backup's Jacobian.
    """
    if isinstance(values, np.ndarray) and not is_staging():
        return anderson(backup, values, steps)

    def residual(values: jax.Array) -> Array:
        result, _ = backup(values)
        return result - values

    def find_root(_residual: object, first: jax.Array) -> tuple[Array, Record]:
        return anderson(backup, first, steps)

    def solve_by_iteration(multiply: Callable[[jax.Array], jax.Array], right: jax.Array) -> jax.Array:
        """Solves `(J - I) x = right`, as the fixed point of `x ↦ J x - right`, which contracts as the backup does."""
        # The system is scaled to a norm of 1, since the penalty in `anderson` has an absolute part.
        norm = jnp.linalg.norm(right) + jnp.finfo(right.dtype).tiny
        solution, _ = anderson(lambda x: (x + multiply(x) - right / norm, None), 0 * right, 2 * steps)
        return norm * solution

    def solve_for_tangent(multiply: Callable[[jax.Array], jax.Array], right: jax.Array) -> jax.Array:
        return jax.lax.custom_linear_solve(multiply, right, solve_by_iteration, solve_by_iteration)

    return jax.lax.custom_root(residual, values, find_root, solve_for_tangent, has_aux=True)
