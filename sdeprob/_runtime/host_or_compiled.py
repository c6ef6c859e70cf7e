"""Running dense linear algebra in NumPy on a CPU, and compiled on an accelerator or under a transformation.

On a CPU such code runs about as fast in NumPy as in XLA, which would first take many times as long to compile it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.scipy.linalg
import numpy as np
import scipy.linalg

from sdeprob._runtime.arrays import Array, Tree, in_chunks, is_staging, is_traced, namespace
from sdeprob._runtime.clock import check_the_clock
from sdeprob._runtime.compiling import jit_linear_algebra
from sdeprob._runtime.devices import is_accelerated
from sdeprob._runtime.threads import stop_if_abandoned

Carry = TypeVar("Carry")

_NODES_AT_ONCE = 512  # a fixed number, so that other numbers of nodes compile nothing


def host_or_compiled(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Returns a function that runs this one, which must take NumPy arrays and traced ones alike.

    Unless something is traced, its results are NumPy's. Any that are not finite are left for the caller to find.
    """
    compiled = jit_linear_algebra(function, **settings)

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        if is_staging() or is_traced(arguments, keywords):
            return compiled(*arguments, **keywords)
        if is_accelerated():
            return jax.device_get(compiled(*arguments, **keywords))
        with np.errstate(all="ignore"):
            return function(*arguments, **keywords)

    return run


def compiled_over_nodes(compiled: Callable[..., Array], *arrays: Array) -> Array:
    """Applies a compiled function to arrays whose first axis is the nodes, and on the host does so in fixed chunks."""
    if is_traced(arrays):
        return compiled(*arrays)
    return in_chunks(compiled, *map(np.asarray, arrays), size=_NODES_AT_ONCE)


def scan(
    step: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, rows: Any, *, reverse: bool = False
) -> tuple[Carry, Any]:
    """Returns what `jax.lax.scan` does. Outside compiled code it is a loop in Python, which keeps NumPy's arrays."""
    if is_staging():
        return jax.lax.scan(step, carry, rows, reverse=reverse)
    leaves, structure = jax.tree.flatten(rows)
    results = []
    for row in zip(*(leaf[::-1] if reverse else leaf for leaf in leaves), strict=True):
        stop_if_abandoned()
        carry, result = step(carry, jax.tree.unflatten(structure, row))
        results.append(result)
    return carry, jax.tree.map(lambda *arrays: namespace(*arrays).stack(arrays[::-1] if reverse else arrays), *results)


def in_batches(function: Callable[[Any], Any], rows: Any, size: int) -> Any:
    """Returns `function(rows)`, computed for about so many rows at a time to bound its memory.

    The arguments and the results are pytrees of arrays, whose first axes have one length.
    """
    count = len(jax.tree.leaves(rows)[0])
    if count <= size:
        return function(rows)
    if not is_staging():
        parts = []
        for first in range(0, count, size):
            check_the_clock()
            parts.append(function(_rows_from(rows, first, size)))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def of_one_row(row: Any) -> Any:
        return jax.tree.map(lambda array: array[0], function(jax.tree.map(lambda array: array[None], row)))

    return jax.lax.map(recomputed(of_one_row), rows, batch_size=2 ** int(np.log2(size)))


def _rows_from(rows: Tree, first: int, size: int) -> Tree:
    return jax.tree.map(lambda array: array[first : first + size], rows)


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function, of which a gradient keeps no intermediate value, but computes it again."""
    return jax.checkpoint(function) if is_staging() else function


def held_constant(tree: Tree) -> Tree:
    """Returns the same values, through which no gradient passes. NumPy's arrays stay NumPy's."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def solver_of(matrix: Array) -> Callable[[Array], Array]:
    """Returns the function that solves systems with this matrix. A singular one gives NaN, and raises no error."""
    if is_staging() or is_traced(matrix):
        return functools.partial(jax.scipy.linalg.lu_solve, jax.scipy.linalg.lu_factor(matrix))
    factors, pivots, _ = scipy.linalg.lapack.dgetrf(matrix)
    return functools.partial(scipy.linalg.lu_solve, (factors, pivots), check_finite=False)
