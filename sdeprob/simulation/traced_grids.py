"""A time grid under `jit`, `vmap` or `grad`, when traced numbers decide where the breakpoints are."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, divide
from sdeprob._runtime.devices import call_on_the_host
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.clocks import may_switch_with_a_clock
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.simulation.time_grid import Breakpoints, TimeGrid, shared_pairs


def grid_at_run_time(
    problem: FullProblem, span: Array, starts: Array, steps: int, growth: float
) -> tuple[TimeGrid, Array, int]:
    """The grid, which the host finds on each call; whether it holds every breakpoint; and its number of steps.

    That number must be fixed beforehand. Switches that do not fit are left out, and dates that do not make it NaN.
    """
    listed = sum(len(schedule.times) for schedule in problem.schedules if schedule.times is not None)
    pairs = max(-(-steps // 2), listed + 1)
    has_clocks = may_switch_with_a_clock(problem)
    real = jnp.result_type(float)

    def find(problem: FullProblem, end: Array, starts: Array) -> Any:
        problem, end, starts = jax.tree.map(np.asarray, (problem, end, starts))
        timeline = whole = find_timeline(problem, end, starts, with_clocks=has_clocks)
        for kept in (whole.is_sharp, whole.is_date, np.zeros_like(whole.is_sharp)):
            timeline = whole.only(kept) if timeline.pieces > pairs else timeline
        velocity = np.zeros(problem.layout.size) if timeline.velocity is None else timeline.velocity
        timeline = timeline._replace(
            velocity=velocity if has_clocks else None, side_offset=timeline.side_offset or 1e-30
        )
        grid = TimeGrid.of(timeline, shared_pairs(timeline, pairs, growth), growth, room=pairs)
        if timeline.is_date.sum() < whole.is_date.sum() or (timeline.pieces == 1 and whole.is_date.sum() > 1):
            grid = grid._replace(edges=np.nan * grid.edges)
        found = (grid, whole.warning is None and timeline.pieces == whole.pieces)
        return jax.tree.map(lambda array, shape: np.asarray(array, shape.dtype), found, shapes)

    def shaped(*shape: int, dtype: Any = real) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    passed = shaped(pairs + 1, len(problem.schedules), dtype=np.int32)
    table = Breakpoints(shaped(pairs + 1), passed, shaped(), shaped(problem.layout.size) if has_clocks else None)
    shapes = TimeGrid(shaped(pairs + 1), shaped(pairs + 1, dtype=np.int32), shaped(pairs), table), shaped(dtype=bool)
    end = problem.t0 + span if problem.horizon is None else problem.horizon
    inputs = jax.lax.stop_gradient((problem, jnp.asarray(end), starts))
    grid, is_resolved = call_on_the_host(find, shapes, *inputs)
    # The inner edges are fixed times, so for a gradient they stay where they are as the start and the end move.
    inner = jnp.where(grid.indices > 0, grid.edges + (inputs[0].t0 - problem.t0), 0)
    return (
        grid._replace(edges=jnp.where(grid.indices == 2 * pairs, span + 0 * grid.edges, inner)),
        is_resolved,
        2 * pairs,
    )


# MERGED:
# Time grids for transitions that begin at any time, cut from one timeline inside compiled code.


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
        table = Breakpoints(times, passed, np.asarray(timeline.side_offset), None)
        return cls(np.r_[edges, np.inf], table if timeline.side_offset else None, room)

    def reach(self, start: Array, end: Array, slack: Array) -> Array:
        """Where a window ends: on a date that it would miss by no more than `slack`, and early if it is full."""
        if self.breakpoints is None:
            return end
        edges = jnp.asarray(self.edges)
        passed = jnp.asarray(self.breakpoints.passed)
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
        reached = jnp.minimum(chosen, self._piece(end))
        (times, passed, *rest) = self.breakpoints
        table = Breakpoints(jnp.asarray(times)[reached], jnp.asarray(passed)[reached], *rest)
        return TimeGrid(edges, jnp.append(np.int32(0), 2 * jnp.cumsum(counts)), np.zeros(self.room), table)

    def _piece(self, elapsed: Array) -> Array:
        return jnp.searchsorted(self.edges[1:], elapsed, "right", method="scan_unrolled")
