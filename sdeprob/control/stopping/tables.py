"""A stopping rule that is a table over one or two components."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.problem.stopping import StoppingRule
from sdeprob.problem.time.dependence import unsearched
from sdeprob.problem.tracing import Point


class Lattice(eqx.Module):
    """Nodes that are even in `y / (1 + |y|)`, for the standardised state `y`. Paths read it with no search."""

    centre: Array
    width: Array
    ends: Array  # [side, axis]
    count: int = eqx.field(static=True)

    @property
    def points(self) -> np.ndarray:
        """With the last axis fastest."""
        low, high = self._drawn_in(self.ends)
        even = np.linspace(low, high, self.count)
        axes = (self.centre + self.width * even / (1 - abs(even))).T
        return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))

    def clipped(self, flat: Array) -> Array:
        return jnp.clip(flat, self.ends[0], self.ends[1])

    def read(self, table: Array, row: Array, flat: Array) -> Array:
        """`table[row]` has an entry for each of `points`. It is linear between them, and flat beyond."""
        low, high = self._drawn_in(self.ends)
        ranks = (self._drawn_in(self.clipped(flat)) - low) / (high - low) * (self.count - 1)
        cells = jnp.clip(jax.lax.stop_gradient(ranks).astype(np.int32), 0, self.count - 2)
        shares = ranks - cells
        entries = jnp.ravel(table)
        total = 0.0
        for corner in itertools.product((0, 1), repeat=len(flat)):
            index = row
            weight = 1.0
            for axis, side in enumerate(corner):
                index = index * self.count + cells[axis] + side
                weight = weight * (shares[axis] if side else 1 - shares[axis])
            total += weight * entries.at[index].get(mode="clip")  # type: ignore[assignment]
        return total

    def _drawn_in(self, flat: Array) -> Array:
        y = (flat - self.centre) / self.width
        return y / (1 + abs(y))


class TableRule(StoppingRule):
    """At any time, the gain from stopping is flat at the boundary, so a signed distance to it is tabulated instead."""

    lattice: Lattice
    going_on: Array  # [date, node]; one row serves every date of a steady problem
    tie: Array
    starts: Array  # of the rows of `distances`
    lengths: Array  # over which each passes into the next; infinite if a date or a switch lies between
    distances: Array  # [right, row, node]

    def _gains(self, date: Array, point: Point) -> Array:
        inside = self.lattice.clipped(point.flat)
        going_on = self.lattice.read(self.going_on, jnp.minimum(date, len(self.going_on) - 1), inside)
        return self.rights(Point(point.t, inside)) - going_on - self.tie

    def _depths(self, point: Point) -> Array:
        if len(self.starts) == 1:
            return jnp.stack([self.lattice.read(table, 0, point.flat) for table in self.distances])
        # the table's many times are no switches of the model
        t = unsearched(point.t)
        starts = jnp.asarray(self.starts)
        row = jnp.searchsorted(starts[1:], jax.lax.stop_gradient(t), side="right")
        share = jnp.clip(
            (t - starts.at[row].get(mode="clip")) / jnp.asarray(self.lengths).at[row].get(mode="clip"), 0, 1
        )
        rows = row, jnp.minimum(row + 1, len(starts) - 1)
        now, later = (
            jnp.stack([self.lattice.read(table, one, point.flat) for table in self.distances]) for one in rows
        )
        return now + share * (later - now)
