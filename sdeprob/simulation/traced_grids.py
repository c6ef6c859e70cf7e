"""Time grids for compiled code, in which traced numbers decide where the breakpoints fall among the steps.

`grid_at_run_time` asks the host for the breakpoints on each call, as `jit`, `vmap` and `grad` of a model need.
`Windows` holds breakpoints that are known beforehand, and cuts out the grid of a transition that begins at any time.

A *date* is a time in one of the model's schedules, and a *switch* is a discontinuity of a coefficient in time. A
*clock* is a component of the state that keeps time, so that a coefficient can switch with it.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, ArrayLike, divide
from sdeprob._runtime.devices import call_on_the_host
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.clocks import may_switch_with_a_clock
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.simulation.time_grid import Breakpoints, TimeGrid, shared_pairs

_TINY_OFFSET = 1e-30  # stands in for a `side_offset` of 0, with which a grid would have no `Breakpoints`
_FEWEST_PAIRS = 4  # in a whole piece of a window, since no error estimate refines those grids
_ROUNDING = 1e-3  # pairs, by which a count may pass a whole number without being rounded up


def grid_at_run_time(
    problem: FullProblem, span: ArrayLike, starts: Float[Array, "start d"], steps: int, growth: float
) -> tuple[TimeGrid, Bool[jax.Array, ""], int]:
    """Returns a grid that the host finds on each call, whether it holds every breakpoint, and its number of steps.

    That number must be fixed beforehand, so it is `steps` rounded up to whole pairs, or more if the listed dates need
    it. Switches that do not fit are left out. If dates do not fit, the grid is NaN.
    """
    listed_dates = sum(len(schedule.times) for schedule in problem.schedules if schedule.times is not None)
    # Each piece needs a pair, and the listed dates alone may make one piece more than their number. How many switches
    # and periodic dates there are is not known until the call.
    pairs = max(-(-steps // 2), listed_dates + 1)
    has_clocks = may_switch_with_a_clock(problem)
    shapes = (_grid_shapes(problem, pairs, has_clocks), jax.ShapeDtypeStruct((), bool))

    def on_the_host(*inputs: Any) -> tuple[TimeGrid, np.ndarray]:
        problem, end, starts = jax.tree.map(np.asarray, inputs)
        results = _grid_with_room_for(pairs, problem, end, starts, growth, has_clocks)
        return jax.tree.map(lambda array, shape: np.asarray(array, shape.dtype), results, shapes)

    end = problem.t0 + span if problem.horizon is None else problem.horizon
    fixed_problem, fixed_end, fixed_starts = jax.lax.stop_gradient((problem, jnp.asarray(end), starts))
    grid, is_resolved = call_on_the_host(on_the_host, shapes, fixed_problem, fixed_end, fixed_starts)

    # The host's edges have no gradient, and get it here. The inner ones are fixed times, so the time elapsed at them
    # falls as `t0` rises. The last one is the span, and adding `0 * edges` keeps it NaN if the host has made it so.
    is_after_start = grid.indices > 0
    edges = jnp.where(is_after_start, grid.edges + (fixed_problem.t0 - problem.t0), 0)
    is_end = grid.indices == 2 * pairs
    edges = jnp.where(is_end, span + 0 * grid.edges, edges)
    return grid._replace(edges=edges), is_resolved, 2 * pairs


def _grid_shapes(problem: FullProblem, pairs: int, has_clocks: bool) -> TimeGrid:
    """Returns the shapes and types of a grid that has room for a piece in each of so many pairs."""

    def floats(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.result_type(float))

    def integers(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.int32)

    breakpoints = Breakpoints(
        times=floats(pairs + 1),
        passed=integers(pairs + 1, len(problem.schedules)),
        side_offset=floats(),
        velocity=floats(problem.layout.size) if has_clocks else None,
    )
    return TimeGrid(floats(pairs + 1), integers(pairs + 1), floats(pairs), breakpoints)


def _grid_with_room_for(
    pairs: int, problem: FullProblem, end: np.ndarray, starts: np.ndarray, growth: float, has_clocks: bool
) -> tuple[TimeGrid, bool]:
    """Returns a grid of exactly so many pairs, in the form of `_grid_shapes`, and whether it holds every breakpoint.

    A lost switch only makes the steps less accurate. A lost date would move a payment or an update to another time, so
    it makes the grid NaN, since compiled code cannot raise an error.
    """
    whole = find_timeline(problem, end, starts, with_clocks=has_clocks)
    # While the pieces outnumber the pairs, drop the edges of smooth pulses, then switches and kinks, then dates.
    timeline = whole
    for kept in (whole.is_sharp, whole.is_date, np.zeros_like(whole.is_sharp)):
        if timeline.pieces > pairs:
            timeline = whole.only(kept)

    # The grid must have the structure that `_grid_shapes` has promised, whatever the timeline turns out to hold.
    velocity = None
    if has_clocks:
        velocity = np.zeros(problem.layout.size) if timeline.velocity is None else timeline.velocity
    side_offset = timeline.side_offset if timeline.side_offset else _TINY_OFFSET
    timeline = timeline._replace(velocity=velocity, side_offset=side_offset)
    grid = TimeGrid.of(timeline, shared_pairs(timeline, pairs, growth), growth, room=pairs)

    # A date that is dropped moves to the next edge that is kept. So only dates within the span are counted.
    has_lost_a_date = timeline.is_date[1:-1].sum() < whole.is_date[1:-1].sum()
    if has_lost_a_date:
        grid = grid._replace(edges=np.nan * grid.edges)
    return grid, whole.warning is None and timeline.pieces == whole.pieces


class Windows(eqx.Module):
    """A timeline, from which compiled code cuts the grid of any window of time. All times here are counted from `t0`.

    Attributes:
        edges: The ends of the timeline's pieces, and then infinity, so that one more piece holds all later times.
        breakpoints: What happens at the edges, or `None` if nothing depends on time.
        room: The most pieces that one window holds.
    """

    edges: Float[Array, " edge"]
    breakpoints: Breakpoints | None
    room: int = eqx.field(static=True)

    @classmethod
    def of(cls, timeline: Timeline, longest: float) -> "Windows":
        """Returns the timeline with room for any window that is no longer than `longest`."""
        edges = timeline.times - timeline.times[0]
        edges_in_reach = np.searchsorted(edges, edges + longest, "right") - np.arange(len(edges))
        # A window that holds `n` edges has `n + 1` pieces.
        room = int(edges_in_reach.max()) + 1
        breakpoints = None
        if timeline.side_offset:
            # The edge at infinity repeats the last row, so that no date falls on it.
            times = np.r_[timeline.times, timeline.times[-1:]]
            passed = np.r_[timeline.passed, timeline.passed[-1:]]
            breakpoints = Breakpoints(times, passed, np.asarray(timeline.side_offset), velocity=None)
        return cls(np.r_[edges, np.inf], breakpoints, room)

    def reach(self, start: ArrayLike, end: Array, slack: ArrayLike) -> Array:
        """Returns where a window from `start` should end, if it is meant to end at `end`.

        It is stretched to a date that it would miss by no more than `slack`, and cut short if it has too many pieces.
        An environment calls it for each step, so that rounding does not put off a payment to the step after its date.
        """
        if self.breakpoints is None:
            return end
        assert self.breakpoints.passed is not None
        edges = jnp.asarray(self.edges)
        passed = jnp.asarray(self.breakpoints.passed)
        piece_with_slack = self._piece(end + slack)
        # `passed` counts each schedule's dates up to an edge, so it differs only if a date lies between the two ends.
        just_misses_a_date = (passed[piece_with_slack] != passed[self._piece(end)]).any()
        end = jnp.where(just_misses_a_date, edges[piece_with_slack], end)
        # `grid` has room for only so many pieces, and would lose any later ones.
        furthest_edge = jnp.minimum(self._piece(start) + self.room, len(edges) - 1)
        return jnp.minimum(end, edges[furthest_edge])

    def grid(self, start: ArrayLike, end: ArrayLike, length: ArrayLike, pairs: Array | int) -> TimeGrid:
        """Returns the grid of the window, with at least so many pairs, for the problem restarted at `start`.

        `length` is `end - start`, but free of the rounding that a late `start` would bring. Only a grid with no
        breakpoints uses it. The window must hold at most `room` pieces, which `reach` can ensure. The steps within a
        piece are equal.
        """
        if self.breakpoints is None:
            return TimeGrid.graded(length, 2 * pairs)
        assert self.breakpoints.passed is not None
        # The window's pieces are those of the timeline from `start` on, clipped to it. Any past `end` become empty.
        rows = jnp.minimum(self._piece(start) + np.arange(self.room + 1), len(self.edges) - 1)
        whole_edges = jnp.asarray(self.edges)[rows]
        edges = jnp.clip(whole_edges, start, end) - start
        lengths = jnp.diff(edges)

        # A piece gets its share of the window's pairs, or its share of the fewest for a whole piece if that is more.
        # The `minimum` gives the piece that ends at infinity the length 0, so that only its share of the window counts.
        whole_lengths = jnp.diff(jnp.minimum(whole_edges, self.edges[-2]))
        share_of_piece = divide(lengths, whole_lengths)
        share_of_window = divide(lengths, edges[-1])
        wanted = jnp.ceil(jnp.maximum(pairs * share_of_window, _FEWEST_PAIRS * share_of_piece) - _ROUNDING)
        counts = jnp.where(lengths > 0, jnp.maximum(wanted, 1), 0).astype(np.int32)

        # An edge past `end` repeats the last one that is reached, so that none of its dates fall due.
        reached_rows = jnp.minimum(rows, self._piece(end))
        breakpoints = self.breakpoints._replace(
            times=jnp.asarray(self.breakpoints.times)[reached_rows],
            passed=jnp.asarray(self.breakpoints.passed)[reached_rows],
        )
        indices = jnp.append(np.int32(0), 2 * jnp.cumsum(counts))
        return TimeGrid(edges, indices, np.zeros(self.room), breakpoints)

    def _piece(self, elapsed: ArrayLike) -> jax.Array:
        """Returns the piece that holds this time. An edge belongs to the piece that it begins."""
        return jnp.searchsorted(self.edges[1:], elapsed, "right", method="scan_unrolled")
