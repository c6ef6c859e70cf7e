"""The region that a field covers by default, and the starts within a region at which a field is fitted or checked.

A region `over` is a box. Its first row is the lowest corner, and its second the highest.
"""

import math

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import KeyData
from sdeprob.analysis.sample_paths import sample_paths
from sdeprob.errors import ModelError
from sdeprob.pde.dates import unsupported_dates
from sdeprob.pde.pilot import Pilot, marginal
from sdeprob.pde.planning import plan_grid
from sdeprob.pde.starts import place
from sdeprob.pde.time_steps import MOST_PIECES, likely_timeline
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.simulation.time_scales import rates_at

_CENTRAL_LEVELS = (0.025, 0.975)  # a default region lies between these quantiles of where paths go
_PILOT_PATHS = 512
_PILOT_TIMES = 8
_NEGLIGIBLE_WIDTH = 1e-3  # of a mesh's width: with no noise, a path that stays within this is taken to stand still
_NEAR_A_WALL = 3  # widths of a default region, within which it is extended to a boundary
_CORNER_STRIDE = 8  # one start in so many may be put at a corner
_CHECKED_SHARES = (0.0, 0.35, 0.7)  # of the way to the horizon, at which scattered starts are checked
_CHECKED_BREAKPOINTS = 9  # the most breakpoints in time at which they are checked too


def default_region(problem: FullProblem, start: Float[np.ndarray, " d"], key: KeyData) -> Float[np.ndarray, "2 d"]:
    """Returns the region where paths from the start mostly go, from a pilot grid if one applies, or else from paths."""
    fits_a_grid = (
        problem.dimension <= 2
        and not unsupported_dates(problem)
        and likely_timeline(problem, start[None]).pieces <= MOST_PIECES
    )
    return _region_from_a_grid(problem, start) if fits_a_grid else _region_from_paths(problem, start, key)


def spread_over(over: Float[np.ndarray, "2 d"], count: int, rng: np.random.Generator) -> Float[np.ndarray, "count d"]:
    """Returns random starts that cover the region.

    In high dimension, uniform draws all lie at nearly one distance from the centre. So past two dimensions every
    second draw is pulled a random part of the way to a random point on the box's diagonal.
    """
    dimension = over.shape[1]
    uniform = rng.random((count, dimension))
    on_the_diagonal = rng.random((count, 1))
    offsets = uniform - on_the_diagonal
    if dimension > 2:
        kept_shares = rng.random((count, 1))
        offsets[1::2] *= kept_shares[1::2]
    low, high = over
    return low + (high - low) * (on_the_diagonal + offsets)


def with_some_corners(
    over: Float[np.ndarray, "2 d"], count: int, rng: np.random.Generator, *, repeats: bool = False
) -> Float[np.ndarray, "count d"]:
    """Returns what `spread_over` does, with some starts at corners. Each is used once, unless it `repeats`."""
    starts = spread_over(over, count, rng)
    corners = starts[1::_CORNER_STRIDE]
    # Each corner has its own chance of taking the low end in a component, so that the lowest and the highest corner
    # come up even in high dimension.
    is_low = rng.random(corners.shape) < rng.random((len(corners), 1))
    rows = np.arange(len(corners)) if repeats else np.unique(is_low, axis=0, return_index=True)[1]
    corners[rows] = np.where(is_low[rows], over[0], over[1])
    return starts


def checked_starts(
    problem: FullProblem,
    over: Float[np.ndarray, "2 d"],
    count: int,
    rng: np.random.Generator,
    *,
    with_corners: bool = False,
) -> tuple[Float[np.ndarray, "count d"], Float[np.ndarray, " count"] | None]:
    """Returns the starts at which a field's error is measured, and their times, or `None` if all are at `t0`."""
    starts = (with_some_corners if with_corners else spread_over)(over, count, rng)
    if problem.dimension == 1:
        # The midpoints of equal cells keep clear of a boundary, just inside which the spread vanishes.
        starts = np.linspace(over[0], over[1], 2 * count + 1)[1::2]
    if problem.horizon is None or problem.horizon == problem.t0:
        return starts, None

    t0 = float(problem.t0)
    times = t0 + (float(problem.horizon) - t0) * np.resize(_CHECKED_SHARES, count)
    breakpoints = find_timeline(problem, problem.horizon, over).times[1:-1]
    if len(breakpoints):
        # A fast change in time is easily blurred, so half of the starts are checked at such changes.
        chosen = np.quantile(breakpoints, np.linspace(0, 1, _CHECKED_BREAKPOINTS), method="nearest")
        half = count // 2
        times[half:] = np.resize(chosen, count - half)
    return starts, times


def spanning_axes(
    problem: FullProblem, over: Float[np.ndarray, "2 d"], start: Float[np.ndarray, " d"]
) -> tuple[np.ndarray, ...]:
    """Returns the axes of a field that has no lattice, which only tell what it covers.

    The first has the ends of the span of time. Each other has the ends of one component's range, and between them
    that component of the start, through which the field is plotted.
    """
    last_time = problem.t0 if problem.horizon is None else problem.horizon
    time_axis = np.unique([problem.t0, last_time])
    low, high = over
    state_axes = [np.unique(nodes) for nodes in np.c_[low, np.clip(start, low, high), high]]
    return (time_axis, *state_axes)


def _region_from_a_grid(problem: FullProblem, start: Float[np.ndarray, " d"]) -> Float[np.ndarray, "2 d"]:
    """Returns where paths from the start spend 95% of their discounted time, out to any boundary near that."""
    times = np.array([problem.t0], float)
    placed = place(problem, start[None], times)
    if placed.ending[0] >= 0:
        raise ModelError("A path from x0 ends at once, so x0 suggests no region: give over=(low, high).")
    pilot = plan_grid(problem, placed.points, times).pilot
    return np.stack([_visited_range(problem, pilot, axis, component) for axis, component in enumerate(start)], axis=1)


def _visited_range(problem: FullProblem, pilot: Pilot, axis: int, start: float) -> Float[np.ndarray, " 2"]:
    """Returns the ends of `_region_from_a_grid` along one axis. They hold that component of the start."""
    nodes = pilot.grid.mesh.axes[axis]
    edges = nodes[[0, -1]]
    visited_low, visited_high = np.interp(_CENTRAL_LEVELS, np.cumsum(marginal(pilot, axis)), nodes)
    low = min(visited_low, start)
    high = max(visited_high, start)
    # A path that stands still would give an empty region, so the mesh's width sets the scale instead.
    has_width = problem.noise is not None or high - low > _NEGLIGIBLE_WIDTH * np.ptp(nodes)
    width = high - low if has_width else np.ptp(nodes)

    # Each end is rounded outwards, at the second digit of the width, or of its distance to the edge if that is less.
    # So far from the edges, 83.27 to 121.6 becomes 83 to 122. An end at 0.0123 above an edge at 0 becomes 0.012, so
    # that rounding alone does not put it on that edge.
    to_edges = np.abs(edges - [low, high])
    room = np.clip(to_edges, 1e-9 * width, width)
    low_unit, high_unit = 10.0 ** (np.floor(np.log10(room)) - 1)
    rounded = [math.floor(low / low_unit) * low_unit, math.ceil(high / high_unit) * high_unit]
    rounded_low, rounded_high = np.clip(rounded, edges[0], edges[1])

    # An edge of the mesh that is not cut is a wall, which the state cannot pass.
    is_near_a_wall = ~pilot.grid.is_cut[:, axis] & (to_edges < _NEAR_A_WALL * width)
    # The clip above may have moved an end inwards, past a start that lies beyond the mesh, and this undoes that.
    return np.where(is_near_a_wall, edges, [min(rounded_low, low), max(rounded_high, high)])


def _region_from_paths(problem: FullProblem, start: Float[np.ndarray, " d"], key: KeyData) -> Float[np.ndarray, "2 d"]:
    """Returns the box that holds the start and, in each component, the central 95% of the states that its paths reach.

    The states are pooled over evenly spaced times, until the horizon or until the discount has fallen to `e⁻²`.
    """
    discount_rate = rates_at(problem, start[None]).discount
    until_discounted = 2 / discount_rate if discount_rate > 0 else np.inf
    until_horizon = np.inf if problem.horizon is None else problem.horizon - problem.t0
    span = min(until_discounted, until_horizon)
    # With no horizon and no discount nothing sets a time scale, and one unit of time is taken.
    times = problem.t0 + np.linspace(0, span if span < np.inf else 1.0, _PILOT_TIMES, endpoint=False)

    paths = sample_paths(problem, start, times, _PILOT_PATHS, key)
    states = paths._flat[..., : len(start)].reshape(-1, len(start))
    low, high = np.quantile(states, _CENTRAL_LEVELS, axis=0)
    return np.array([np.minimum(low, start), np.maximum(high, start)])
