"""Policies that are tables over a mesh."""

import itertools
import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.control.action_set import ActionSet
from sdeprob.problem.feedback import Policy
from sdeprob.problem.time.dependence import unsearched
from sdeprob.problem.tracing import Point


class TableTimes(eqx.Module):
    """Which row of a table holds at each time. What is chosen on a date has a row of its own.

    Attributes:
        starts: Of the steps that are not instants.
        rows: Of those steps.
        lengths: Over which each passes into the next row; infinite if a date or a switch lies between.
    """

    starts: Array
    rows: Array
    lengths: Array
    dates: Array
    date_rows: Array

    @classmethod
    def of(cls, times: np.ndarray, is_instant: np.ndarray) -> "TableTimes":
        rows = np.flatnonzero(~is_instant)
        dated = np.flatnonzero(is_instant)
        lengths = np.where(np.r_[is_instant, True][rows + 1], np.inf, np.diff(times)[rows])
        return cls(times[rows], rows, lengths, times[dated + 1], dated)

    def locate(self, point: Point) -> tuple[Array, Array]:
        """The row, and the share of the next."""
        t = unsearched(point.t)  # the table's many times are no switches of the model
        step = _count_below(self.starts[1:], t)
        row = self.rows[step]
        share = jnp.clip((t - self.starts[step]) / self.lengths[step], 0, 1)
        if not len(self.dates):
            return row, share
        date, is_date = nearest_date(self.dates, t)
        return jnp.where(is_date, self.date_rows[date], row), jnp.where(is_date, 0, share)


class TablePolicy(Policy):
    """Interpolates an interval's shares, or each listed action's advantage, which puts a switch between nodes."""

    action_set: ActionSet
    times: TableTimes | None
    axes: tuple[Array, ...]
    table: Array  # [*node, row, entry], with no axis of rows if `times` is `None`
    margin: Array  # by which an interval's shares keep from 0 and 1

    def _act(self, point: Point) -> Array:
        if self.times is None:
            found = interpolated(self.axes, self.table, point.x)
        else:
            row, share = self.times.locate(point)
            now, later = (interpolated(self.axes, self.table, point.x, row + ahead) for ahead in (0, share > 0))
            found = now + share * (later - now)
        code = found.argmax()[None] if self.action_set.is_listed else jnp.clip(found, self.margin, 1 - self.margin)
        return self.action_set.action(code, point)


class ThresholdPolicy(Policy):
    """Chooses among candidate policies by how much of a threshold is still to be earned."""

    action_set: ActionSet
    times: TableTimes | None
    axes: tuple[Array, ...]
    candidates: Array  # [*node, candidate, code]
    needs: Array  # what is still to be earned, in today's money, less the origin
    origins: Array  # for each time
    chosen: Array  # [time, *node, need]
    threshold: Array
    sense: Array  # -1 for costs

    def _act(self, point: Point) -> Array:
        step = 0 if self.times is None else self.times.locate(point)[0]
        need = (self.threshold - self.sense * point.accrued) / jnp.maximum(point.discount, 1e-30) - self.origins[step]
        node = tuple(map(nearest, self.axes, point.x))
        which = self.chosen[step, *node, nearest(self.needs, need)].astype(int)
        if self.action_set.is_listed:
            return self.action_set.action(self.candidates[*node, which], point)
        return self.action_set.action(interpolated(self.axes, self.candidates, point.x, which), point)


def nearest(nodes: Array, place: Array) -> Array:
    return _count_below((nodes[1:] + nodes[:-1]) / 2, place)


def nearest_date(dates: Array, t: Array) -> tuple[Array, Array]:
    """Its index, and whether it is `t`. A step reads the policy further from a date than this."""
    date = nearest(dates, t)
    return date, abs(t - dates[date]) <= 3 * jnp.finfo(t.dtype).eps * abs(dates[date])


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
