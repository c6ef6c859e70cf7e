"""Time grids for transitions that begin at any time, cut from one timeline inside compiled code."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, divide
from sdeprob.simulation.time_grid import Breakpoints, TimeGrid
from sdeprob.timing.timeline import Timeline

_FEWEST_PAIRS = 4  # in a whole piece. No error estimate refines these grids.


class Windows(eqx.Module):
    """A timeline. One window holds up to `room` of its pieces."""

    edges: Array  # as time since `t0`, and then infinity
    breakpoints: Breakpoints | None
    room: int = eqx.field(static=True)

    @classmethod
    def of(cls, timeline: Timeline, longest: float) -> "Windows":
        edges = timeline.times - timeline.times[0]
        room = int((np.searchsorted(edges, edges + longest, "right") - np.arange(len(edges))).max()) + 1
        times, passed = (np.r_[array, array[-1:]] for array in (timeline.times, timeline.passed))
        table = Breakpoints(times, passed, np.asarray(timeline.inset), None)
        return cls(np.r_[edges, np.inf], table if timeline.inset else None, room)

    def reach(self, start: Array, end: Array, slack: Array) -> Array:
        """Where a window ends: on a date that it would miss by no more than `slack`, and early if it is full."""
        if self.breakpoints is None:
            return end
        edges, passed = jnp.asarray(self.edges), jnp.asarray(self.breakpoints.passed)
        near = self._piece(end + slack)
        end = jnp.where((passed[near] != passed[self._piece(end)]).any(), edges[near], end)
        return jnp.minimum(end, edges[jnp.minimum(self._piece(start) + self.room, len(edges) - 1)])

    def grid(self, start: Array, end: Array, length: Array, pairs: Array) -> TimeGrid:
        """For the problem restarted at `start`, with at least so many pairs. `length` is free of `start`'s rounding."""
        if self.breakpoints is None:
            return TimeGrid.graded(length, 2 * pairs)
        chosen = jnp.minimum(self._piece(start) + np.arange(self.room + 1), len(self.edges) - 1)
        whole = jnp.asarray(self.edges)[chosen]
        edges = jnp.clip(whole, start, end) - start
        lengths = jnp.diff(edges)
        shares = divide(lengths, jnp.diff(jnp.minimum(whole, self.edges[-2])))
        wanted = jnp.ceil(jnp.maximum(pairs * divide(lengths, edges[-1]), _FEWEST_PAIRS * shares) - 1e-3)
        counts = jnp.where(lengths > 0, jnp.maximum(wanted, 1), 0).astype(np.int32)
        reached, (times, passed, *rest) = jnp.minimum(chosen, self._piece(end)), self.breakpoints
        table = Breakpoints(jnp.asarray(times)[reached], jnp.asarray(passed)[reached], *rest)
        return TimeGrid(edges, jnp.append(np.int32(0), 2 * jnp.cumsum(counts)), np.zeros(self.room), table)

    def _piece(self, elapsed: Array) -> Array:
        return jnp.searchsorted(self.edges[1:], elapsed, "right", method="scan_unrolled")
