"""Reading a table at one traced point, as a policy or a stopping rule does at every step of a path."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import Array, ArrayLike

_DATE_ROUNDING = 3  # in machine epsilons, relative to the date; a time step reads the policy further away than this


def multilinear(
    entry_at: Callable[[tuple[jax.Array, ...]], Array], cells: Sequence[jax.Array], shares: Sequence[jax.Array]
) -> jax.Array:
    """Returns the multilinear interpolant of a table's entries at the corners of one cell.

    Along axis `k`, the point lies the share `shares[k]` of the way from node `cells[k]` to the next node.
    `entry_at(indices)` returns the table's entry at the node with these indices.
    """
    # The libraries' versions were tried in the native kernel, on one of 48 rows of a 129 x 129 table:
    # - `map_coordinates` takes the cell and the share as one number. In float32 that rounds the share away in the very
    #   wide cell that carries a policy's trend beyond its mesh. It also took twice as long on a stopping rule's table.
    # - `RegularGridInterpolator` searches even where nodes are evenly spaced, and took four times as long there.
    # - interpax cannot pick a row without slicing it out, which made each path copy the row.
    sides = [[(cell, 1 - share), (cell + 1, share)] for cell, share in zip(cells, shares, strict=True)]
    terms = []
    for corner in itertools.product(*sides):
        indices, weights = zip(*corner, strict=True)
        weight: jax.Array = functools.reduce(operator.mul, weights)
        terms.append(weight * entry_at(indices))
    return functools.reduce(operator.add, terms)


def interpolated(axes: Sequence[Array], table: Array, point: Float[Array, " d"], *further: ArrayLike) -> jax.Array:
    """Returns the table at a point: linear between the nodes of each axis, and constant beyond its ends.

    The table's first axes run over the nodes in `axes`. The indices in `further` select along the axes that follow.
    """
    cells = []
    shares = []
    for nodes, place in zip(axes, point, strict=True):
        cell = count_not_above(nodes[1:-1], place)
        cells.append(cell)
        shares.append(jnp.clip((place - nodes[cell]) / (nodes[cell + 1] - nodes[cell]), 0, 1))

    def entry_at(node: tuple[jax.Array, ...]) -> Array:
        index: tuple[Any, ...] = (*node, *further)
        return table[index]

    return multilinear(entry_at, cells, shares)


def nearest(nodes: Float[Array, " node"], place: ArrayLike) -> Int[jax.Array, ""]:
    """Returns the index of the sorted node that is nearest to `place`."""
    midpoints = (nodes[1:] + nodes[:-1]) / 2
    return count_not_above(midpoints, place)


def nearest_date(dates: Float[Array, " date"], t: Float[Array, ""]) -> tuple[Int[jax.Array, ""], Bool[Array, ""]]:
    """Returns the index of the date that is nearest to `t`, and whether `t` is that date but for rounding."""
    index = nearest(dates, t)
    is_date = abs(t - dates[index]) <= _DATE_ROUNDING * jnp.finfo(t.dtype).eps * abs(dates[index])
    return index, is_date


def count_not_above(nodes: Float[Array, " node"], place: ArrayLike) -> Int[jax.Array, ""]:
    """Returns how many of the sorted nodes are at or below `place`."""
    return jnp.searchsorted(nodes, jax.lax.stop_gradient(place), side="right")
