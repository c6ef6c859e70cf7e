"""Iterating a Bellman backup to its fixed point."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.error_rules import geometric_tail

_MOST_LIFETIMES = 100

_MEMORY = 12  # of Anderson's method, in iterates
_SLOWEST = 0.99  # the largest contraction factor that is believed


def fixed_point(
    backup: Callable[[np.ndarray], np.ndarray],
    values: np.ndarray,
    distance: Callable[[np.ndarray, np.ndarray], float],
    accuracy: float,
    lifetimes: float,
    least: float = 0.0,
) -> tuple[np.ndarray, float]:
    """The last values, and their distance from the fixed point if the changes go on shrinking as they did.

    Args:
        lifetimes: The time that one backup covers, over the mean discounted life of a path.
        least: The lifetimes to cover before it may stop.
    """
    last = remaining = math.inf
    for elapsed in np.arange(0, _MOST_LIFETIMES, lifetimes):
        before = values
        values = backup(values)
        change = distance(values, before)
        contraction = np.maximum(change / (last or math.inf), math.exp(-lifetimes))
        last = change
        remaining = float(change * geometric_tail(contraction, 1.0, _SLOWEST))
        if not remaining >= accuracy and elapsed >= least:
            break
    return values, remaining


def anderson(backup: Callable[[Array], tuple[Array, Any]], values: Array, steps: int) -> tuple[Array, Any]:
    """So many backups, each from the mixture of the latest ones that should change least (Anderson, 1965).

    `backup` gives the new values and anything to record. The result is the last values, and all the records.
    """
    memory = min(_MEMORY, max(steps - 1, 1))
    floor = 1e3 * jnp.finfo(values.dtype).eps

    def step(carry: tuple[Array, Array, Array], index: Array) -> tuple[Any, Any]:
        values, results, changes = carry
        result, record = backup(values)
        change = (result - values).ravel()
        differences = (change - changes) * (np.arange(memory) < index)[:, None]
        gram = differences @ differences.T
        ridge = (1e-8 + floor) * jnp.diag(gram) + 1e-6 * (change @ change) + floor**2
        shares = jnp.linalg.solve(gram + jnp.diag(ridge), differences @ change)
        mixed = result + jnp.tensordot(shares, results - result, 1)
        return (mixed, results.at[index % memory].set(result), changes.at[index % memory].set(change)), record

    blank = jnp.zeros((memory, *values.shape), values.dtype)
    last, records = jax.lax.scan(step, (values, blank, blank.reshape(memory, -1)), np.arange(steps))
    return last[0], records


def differentiable_fixed_point(
    backup: Callable[[Array], tuple[Array, Any]], values: Array, steps: int
) -> tuple[Array, Any]:
    """As `anderson`, with the derivatives of the fixed point itself, which the same iteration finds."""

    def linear_solve(product: Callable[[Array], Array], right: Array) -> Array:
        size = jnp.linalg.norm(right) + jnp.finfo(right.dtype).tiny
        return size * anderson(lambda x: (x + product(x) - right / size, None), 0 * right, 2 * steps)[0]

    return jax.lax.custom_root(
        lambda values: backup(values)[0] - values,
        values,
        lambda _, first: anderson(backup, first, steps),
        lambda product, right: jax.lax.custom_linear_solve(product, right, linear_solve, linear_solve),
        has_aux=True,
    )
