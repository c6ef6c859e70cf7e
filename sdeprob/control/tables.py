"""Policies that are tables over a mesh."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sdeprob.arrays import Array
from sdeprob.control.menu import Menu
from sdeprob.problem.feedback import Policy
from sdeprob.problem.tracing import Point


class TablePolicy(Policy):
    """Interpolates an interval's shares, or each listed action's advantage, which puts a switch between nodes."""

    menu: Menu
    times: Array | None
    axes: tuple[Array, ...]
    table: Array  # [time, *node, entry], with no time axis if `times` is `None`

    def _act(self, point: Point) -> Array:
        if self.times is None:
            found = interpolated(self.axes, self.table, point.x)
        else:
            found = interpolated((self.times, *self.axes), self.table, (point.t, *point.x))
        return self.menu.action(found.argmax()[None] if self.menu.is_listed else found, point)


class ThresholdPolicy(Policy):
    """Chooses among candidate policies by how much of a threshold is still to be earned."""

    menu: Menu
    times: Array | None
    axes: tuple[Array, ...]
    candidates: Array  # [*node, candidate, code]
    needs: Array  # what is still to be earned, in today's money, less the origin
    origins: Array  # for each time
    chosen: Array  # [time, *node, need]
    threshold: Array
    sense: Array  # -1 for costs

    def _act(self, point: Point) -> Array:
        step = 0 if self.times is None else jnp.maximum(_count_below(self.times, point.t) - 1, 0)
        need = (self.threshold - self.sense * point.accrued) / jnp.maximum(point.discount, 1e-30) - self.origins[step]
        node = tuple(map(nearest, self.axes, point.x))
        which = self.chosen[step, *node, nearest(self.needs, need)].astype(int)
        if self.menu.is_listed:
            return self.menu.action(self.candidates[*node, which], point)
        return self.menu.action(interpolated(self.axes, self.candidates, point.x, which), point)


def nearest(nodes: Array, place: Array) -> Array:
    return _count_below((nodes[1:] + nodes[:-1]) / 2, place)


def interpolated(axes: Sequence[Array], table: Array, places: Sequence[Array], *further: Array) -> Array:
    """Linear along each axis, and flat beyond its ends. `further` indexes the axes that follow."""
    sides = []
    for nodes, place in zip(axes, places, strict=True):
        cell = _count_below(nodes[1:-1], place)
        share = jnp.clip((place - nodes[cell]) / (nodes[cell + 1] - nodes[cell]), 0, 1)
        sides.append([(cell, 1 - share), (cell + 1, share)])
    corners = (zip(*corner, strict=True) for corner in itertools.product(*sides))
    return sum(math.prod(weights) * table[*index, *further] for index, weights in corners)


def _count_below(nodes: Array, place: Array) -> Array:
    return jnp.searchsorted(nodes, jax.lax.stop_gradient(place), side="right")
