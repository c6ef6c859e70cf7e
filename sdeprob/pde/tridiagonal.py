"""Solvers for tridiagonal systems, in JAX and in NumPy.

Both solve `lower[i] x[i - 1] + diagonal[i] x[i] + upper[i] x[i + 1] = right[i]`, and need `lower[0]` and `upper[-1]`
to be 0.

Under `jax.vmap`, a batch of systems is solved as one long system. XLA would otherwise share a batch of LAPACK calls
among the threads of its pool, and wait for them in one of those threads. As many such calls at once as there are cores
then wait for each other for ever.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.linalg.lapack import dgtsv

from sdeprob._runtime.arrays import Array


def tridiagonal_solve(
    lower: Float[Array, " n"], diagonal: Float[Array, " n"], upper: Float[Array, " n"], right: Float[Array, " n"]
) -> Float[jax.Array, " n"]:
    """Returns the solution of a tridiagonal system. JAX can differentiate it and map it over a batch.

    `custom_linear_solve` gives the derivatives as further solves, so `_solve` needs no rule for them. The entries that
    `roll` wraps around are multiplied by the zeros in `lower[0]` and `upper[-1]`.
    """

    def multiply(x: jax.Array) -> jax.Array:
        return lower * jnp.roll(x, 1) + diagonal * x + upper * jnp.roll(x, -1)

    def solve(_: object, right: jax.Array) -> jax.Array:
        return _solve(lower, diagonal, upper, right)

    def solve_transposed(_: object, right: jax.Array) -> jax.Array:
        return _solve(jnp.roll(upper, 1), diagonal, jnp.roll(lower, -1), right)

    return jax.lax.custom_linear_solve(multiply, right, solve, solve_transposed)


def tridiagonal_solve_in_numpy(
    lower: Float[Array, " n"], diagonal: Float[Array, " n"], upper: Float[Array, " n"], right: Float[Array, " n"]
) -> Float[np.ndarray, " n"]:
    """Returns the solution of a tridiagonal system of concrete arrays, in float64 and without compiling anything."""
    _, _, _, solution, _ = dgtsv(lower[1:], diagonal, upper[:-1], right)
    return solution


@jax.custom_batching.custom_vmap
def _solve(lower: jax.Array, diagonal: jax.Array, upper: jax.Array, right: jax.Array) -> jax.Array:
    return jax.lax.linalg.tridiagonal_solve(lower, diagonal, upper, right[:, None])[:, 0]


@_solve.def_vmap
def _solve_batch(count: int, _is_batched: Sequence[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
    """Is the rule of `jax.vmap` for `_solve`. It returns the solutions, and that they have a batch axis.

    The `count` systems are laid end to end. The zeros in `lower[0]` and `upper[-1]` keep them independent.
    """
    end_to_end = [jnp.broadcast_to(array, (count, array.shape[-1])).ravel() for array in arrays]
    return _solve(*end_to_end).reshape(count, -1), True
