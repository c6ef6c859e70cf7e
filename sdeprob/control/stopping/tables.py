"""A stopping rule that is a table over one or two components of the state."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.control.interpolation import count_not_above, multilinear
from sdeprob.problem.stopping import StoppingRule
from sdeprob.problem.time.dependence import unsearched
from sdeprob.problem.tracing import Point


class Lattice(eqx.Module):
    """The nodes of a rule's tables. Along each axis they are even in `y / (1 + |y|)`, for `y = (x - centre) / width`.

    So they are dense around the centre and sparse far from it, and a path finds its cell with no search.

    Attributes:
        ends: The low corner and the high corner of the lattice.
        count: The number of nodes along each axis.
    """

    centre: Float[Array, " d"]
    width: Float[Array, " d"]
    ends: Float[Array, "2 d"]
    count: int = eqx.field(static=True)

    @property
    def points(self) -> Float[np.ndarray, "node d"]:
        """All nodes, numbered with the last axis fastest."""
        low, high = self._compressed(self.ends)
        even = np.linspace(low, high, self.count)
        axes = (self.centre + self.width * even / (1 - abs(even))).T
        return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))

    def clipped(self, state: Float[Array, " d"]) -> Float[jax.Array, " d"]:
        """Returns the nearest state within the lattice."""
        return jnp.clip(state, self.ends[0], self.ends[1])

    def read(self, table: Float[Array, "*row node"], row: ArrayLike, state: Float[Array, " d"]) -> Float[jax.Array, ""]:
        """Returns one row of a table at a state. A row has an entry for each of `points`.

        The result is multilinear in the compressed coordinates between the nodes, and constant beyond them.
        """
        low, high = self._compressed(self.ends)
        ranks = (self._compressed(self.clipped(state)) - low) / (high - low) * (self.count - 1)
        cells = jnp.clip(jax.lax.stop_gradient(ranks).astype(np.int32), 0, self.count - 2)
        entries = jnp.ravel(table)

        def entry_at(indices: tuple[jax.Array, ...]) -> jax.Array:
            # This is the index into the flattened table, whose axes are the row and then each axis of the lattice.
            position = row
            for index in indices:
                position = position * self.count + index
            return entries.at[position].get(mode="clip")

        return multilinear(entry_at, list(cells), list(ranks - cells))

    def _compressed(self, states: Float[Array, "... d"]) -> Float[Array, "... d"]:
        """Returns `y / (1 + |y|)`, which maps each axis onto the interval from -1 to 1."""
        y = (states - self.centre) / self.width
        return y / (1 + abs(y))


class Opening(eqx.Module):
    """What a rule compares each right's reward with at the start, where it may stop even outside its boundary.

    Attributes:
        values: The best value at `t0`, at the nodes of the lattice.
        until: The last time that counts as the start.
    """

    values: Float[Array, " node"]
    until: ArrayLike


class TableRule(StoppingRule):
    """The rule that backward induction on a grid finds.

    On a date, it compares each right's reward with the continuation value. For a right to stop at any time, those two
    meet smoothly, so their difference would locate the exercise boundary poorly. A signed distance to the boundary is
    tabulated instead.

    Attributes:
        continuation: The value of not stopping. If the problem looks the same on every date, one row serves them all.
        tie: A gain from stopping that is no larger than this is no reason to stop.
        starts: The time from which each row of `distances` holds.
        lengths: The time over which each row blends into the next. It is infinite if a date or a switch lies between.
        distances: The distance to the exercise boundary, in the lattice's widths. It is positive where the rule stops.
            Its axes `(right, row, node)` are flattened, or the cost of a step would count each entry of a reshape.
        opening: It is given if stopping at once is best at `x0`, and the distances have missed that.
    """

    lattice: Lattice
    continuation: Float[Array, "date node"]
    tie: Float[Array, ""]
    starts: Float[Array, " row"]
    lengths: Float[Array, " row"]
    distances: Float[Array, " entry"]
    opening: Opening | None = None

    def _gains(self, date: Array, point: Point) -> Float[Array, " right"]:
        """Returns, for each right, what it pays on this date less the continuation value."""
        # Beyond the lattice the continuation value is held constant. The reward is read at the same clipped state, so
        # that the decision there is the one at the edge.
        inside = self.lattice.clipped(point.flat)
        row = jnp.minimum(date, len(self.continuation) - 1)
        continuation = self.lattice.read(self.continuation, row, inside)
        return self.rights(Point(point.t, inside)) - continuation - self.tie

    def _depths(self, point: Point) -> Float[jax.Array, " right"]:
        """Returns, for each right, the signed distance to its exercise boundary, or 1 if it is used at the start."""
        distances = self._distances(point)
        if self.opening is None:
            return distances
        inside = self.lattice.clipped(point.flat)
        gains = self.rights(Point(point.t, inside)) - self.lattice.read(self.opening.values, 0, inside) - self.tie
        is_used = (unsearched(point.t) <= self.opening.until) & (gains > 0) & (gains == gains.max())
        return jnp.where(is_used, 1.0, distances)

    def _distances(self, point: Point) -> Float[jax.Array, " right"]:
        """Returns, for each right, the signed distance to its exercise boundary, interpolated linearly in time."""
        if len(self.starts) == 1:
            return self._distances_in_row(0, point)
        t = unsearched(point.t)  # the table's many times must not be taken for switches of the model
        starts = jnp.asarray(self.starts)
        row = count_not_above(starts[1:], t)
        elapsed = t - starts.at[row].get(mode="clip")
        share = jnp.clip(elapsed / jnp.asarray(self.lengths).at[row].get(mode="clip"), 0, 1)
        now = self._distances_in_row(row, point)
        later = self._distances_in_row(jnp.minimum(row + 1, len(starts) - 1), point)
        return now + share * (later - now)

    def _distances_in_row(self, row: ArrayLike, point: Point) -> Float[jax.Array, " right"]:
        rows = [right * len(self.starts) + row for right in range(len(self.names))]
        return jnp.stack([self.lattice.read(self.distances, row, point.flat) for row in rows])
