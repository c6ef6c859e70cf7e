"""Tridiagonal systems, of which a batch is solved as one long system.

XLA shares a batch of LAPACK calls among the threads of its pool, and waits for them in one of those threads. As many
such calls at once as there are cores then wait for each other for ever.
"""

from typing import Any

import jax
import jax.numpy as jnp

from sdeprob._runtime.arrays import Array


def tridiagonal_solve(lower: Array, diagonal: Array, upper: Array, right: Array) -> Array:
    """`lower[0]` and `upper[-1]` must be 0."""
    return jax.lax.custom_linear_solve(
        lambda x: lower * jnp.roll(x, 1) + diagonal * x + upper * jnp.roll(x, -1),
        right,
        lambda _, right: _solve(lower, diagonal, upper, right),
        lambda _, right: _solve(jnp.roll(upper, 1), diagonal, jnp.roll(lower, -1), right),
    )


@jax.custom_batching.custom_vmap
def _solve(lower: Array, diagonal: Array, upper: Array, right: Array) -> Array:
    return jax.lax.linalg.tridiagonal_solve(lower, diagonal, upper, right[:, None])[:, 0]


@_solve.def_vmap
def _end_to_end(count: int, _: Any, *arrays: Array) -> tuple[Array, bool]:
    return _solve(*(jnp.broadcast_to(one, (count, one.shape[-1])).ravel() for one in arrays)).reshape(count, -1), True
