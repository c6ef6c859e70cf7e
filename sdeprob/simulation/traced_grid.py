"""A time grid under `jit`, `vmap` or `grad`, when traced numbers decide where the breakpoints are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.devices import call_on_the_host
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.time_grid import Breakpoints, TimeGrid, shared_pairs
from sdeprob.timing.clocks import may_switch_with_a_clock
from sdeprob.timing.timeline import find_timeline


def grid_at_run_time(
    problem: FullProblem, span: Array, starts: Array, steps: int, growth: float
) -> tuple[TimeGrid, Array, int]:
    """The grid, which the host finds on each call; whether it holds every breakpoint; and its number of steps.

    That number must be fixed beforehand. Switches that do not fit are left out, and dates that do not make it NaN.
    """
    listed = sum(len(schedule.times) for schedule in problem.schedules if schedule.times is not None)
    pairs, has_clocks, real = max(-(-steps // 2), listed + 1), may_switch_with_a_clock(problem), jnp.result_type(float)

    def find(problem: FullProblem, end: Array, starts: Array) -> Any:
        problem, end, starts = jax.tree.map(np.asarray, (problem, end, starts))
        timeline = whole = find_timeline(problem, end, starts, with_clocks=has_clocks)
        for kept in (whole.is_sharp, whole.is_date, np.zeros_like(whole.is_sharp)):
            timeline = whole.only(kept) if timeline.pieces > pairs else timeline
        velocity = np.zeros(problem.layout.size) if timeline.velocity is None else timeline.velocity
        timeline = timeline._replace(velocity=velocity if has_clocks else None, inset=timeline.inset or 1e-30)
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
