"""Building a mesh for a problem: the box of states that it covers, and the nodes that it must have.

`Region` grows a box until it holds the paths. `MeshBuilder` fills a box with nodes, and is the one builder of meshes
for the solvers on a grid, for control and for the tables of fields. In arrays of shape `(2, d)`, the first row is for
the lower side of each axis and the second for the upper side.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from sdeprob.pde import breakpoints
from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.extremes import extreme_axis
from sdeprob.pde.mesh import Grading, Mesh
from sdeprob.pde.payouts import payout
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline

OUTWARD = np.array([-1, 1])  # the direction that leads out through the lower side, and through the upper side

_LARGEST = 1e60  # an edge stops growing at this distance from 0
_LEAST_GROWTH = 1e-9  # an edge first moves by at least this share of the centre's size, which rounding cannot lose
_GROWTH_FACTOR = 3  # each move of an edge is at least this many times as long as the one before
_POLE_APPROACH = 16  # each move towards a pole divides the distance to it by this
_JUMP_DRAWS = 64  # of a jump's size, from which its typical size is estimated


class MeshBuilder:
    """Makes meshes that have a node on each breakpoint, and an axis for a running extreme.

    Call `find_walls` and `find_discontinuities` to collect the breakpoints, and then `mesh`.

    Args:
        centre: A typical state. Each axis is searched for breakpoints along the line through it.
        starts: The states from which paths begin.
    """

    def __init__(self, problem: FullProblem, centre: Float[np.ndarray, " d"], starts: Float[np.ndarray, "start d"]):
        self._problem = problem
        self._centre = centre
        self._starts = starts
        self._regimes = breakpoints.regimes(problem, starts)
        self._levels: list[np.ndarray] = [np.zeros(0)] * problem.dimension
        self._discontinuities: list[list[float]] = [[]] * problem.dimension

    def find_walls(self, timeline: Timeline) -> Float[np.ndarray, "2 d"]:
        """Returns the furthest that boundaries let the state go on each side, and keeps their levels as breakpoints."""
        walls, self._levels = breakpoints.declared_walls(self._problem, self._centre, timeline)
        return walls

    def find_discontinuities(self, axes: Sequence[np.ndarray]) -> None:
        """Searches along these nodes for places where a coefficient jumps, and keeps them as breakpoints."""
        for axis, nodes in enumerate(axes[: self._problem.layout.size]):
            line = breakpoints.line_through(self._problem, self._centre, axis, self._problem.t0)
            self._discontinuities[axis] = breakpoints.discontinuities(self._problem, line, nodes)

    @property
    def breaks(self) -> tuple[np.ndarray, ...]:
        """For each axis, the breakpoints that have been found so far, in increasing order."""
        return tuple(
            np.unique([*discontinuities, *levels, *self._regimes])
            for discontinuities, levels in zip(self._discontinuities, self._levels, strict=True)
        )

    def mesh(self, gradings: Sequence[Grading], edges: Float[np.ndarray, "2 d"], count: int) -> Mesh:
        """Returns a mesh between these edges, with `count` nodes along each axis."""
        problem = self._problem
        breaks = self.breaks
        axes = [
            gradings[axis].nodes(edges[0, axis], edges[1, axis], count, breaks[axis])
            for axis in range(problem.layout.size)
        ]
        if problem.tracks:
            axes.append(extreme_axis(problem, axes[0], self._starts))
        return Mesh(tuple(axes), breaks)


class Region:
    """A box of states, which begins as the smallest that holds the starts and grows on request.

    An edge stops for good at a declared level. It pauses at a natural wall, such as 0 for geometric Brownian motion,
    and passes that only if paths are then seen to push against it.

    Attributes:
        centre: The middle one of the starts.
        edges: The present edges of the box.
        poles: The natural walls at which a coefficient is not finite, which an edge approaches and never reaches. The
            entry of a side with no such wall is infinite.
    """

    def __init__(self, problem: FullProblem, starts: Float[np.ndarray, "start d"], lifetime: float):
        self._problem = problem
        self.centre = starts[len(starts) // 2]
        self.edges = np.array([starts.min(0), starts.max(0)])
        self.poles = np.outer(OUTWARD, np.full(problem.dimension, np.inf))
        self._natural_walls = self.poles.copy()
        self._natural_walls[0, list(problem.nonnegative)] = 0

        reach = reach_from(problem, starts, lifetime)
        # A component that does not move at the starts may move later. It borrows its own size, or the largest reach, or
        # 1.
        reach_if_still = np.maximum(abs(self.centre), reach.max() or 1)
        reach = np.where(reach > 0, reach, reach_if_still)
        self._next_moves = np.tile(np.maximum(reach, _LEAST_GROWTH * abs(self.centre)), (2, 1))

    def grow(self, sides: Bool[np.ndarray, "2 d"], declared: Float[np.ndarray, "2 d"]) -> Bool[np.ndarray, "2 d"]:
        """Moves these sides outwards, no further than the `declared` walls, and returns which of them did move."""
        before = self.edges.copy()
        for side, axis in np.argwhere(sides & (abs(self.edges) < _LARGEST)):
            self._move_edge(side, axis, declared[side, axis])
        # Walls on both sides can leave an axis with no width, on which no mesh could be built.
        has_no_width = self.edges[0] == self.edges[1]
        self.edges[1] += self._next_moves[1] * has_no_width
        has_moved = self.edges != before
        # The moves grow geometrically, so that a few trials can mend a first guess that was far too small. A move that
        # follows another is also at least half the box's width, which the other side may have widened.
        longer_moves = np.maximum(_GROWTH_FACTOR * self._next_moves, np.ptp(self.edges, axis=0) / 2)
        self._next_moves = np.where(has_moved, longer_moves, self._next_moves)
        return has_moved

    def pass_walls(self, sides: Bool[np.ndarray, "2 d"]) -> None:
        """Lets those of these sides that rest on a natural wall grow past it from now on."""
        is_resting = sides & (self.edges == self._natural_walls)
        # A wall that is finite is not searched for again, and this one is out of any edge's reach.
        self._natural_walls = np.where(is_resting, 2 * _LARGEST * OUTWARD[:, None], self._natural_walls)

    def _move_edge(self, side: int, axis: int, declared: float) -> None:
        """Moves one edge outwards by its next move, or as far as a declared or a natural wall allows.

        A natural wall is searched for only along the stretch that the edge is about to cover. If a coefficient is not
        finite on the wall, no node may lie there, so the edge goes only most of the way to it.
        """
        sign = OUTWARD[side]
        old = self.edges[side, axis]
        new = sign * min(sign * old + self._next_moves[side, axis], sign * declared)
        line = breakpoints.line_through(self._problem, self.centre, axis, self._problem.t0)
        if np.isinf(self._natural_walls[side, axis]) and new != old:
            self._natural_walls[side, axis] = breakpoints.natural_wall(line, axis, old, new)
        wall = self._natural_walls[side, axis]
        if sign * new >= sign * wall:
            new = wall
            if not line(np.array([wall])).is_livable[0]:
                self.poles[side, axis] = wall
                new = wall + (old - wall) / _POLE_APPROACH
        self.edges[side, axis] = new


def reach_from(problem: FullProblem, starts: Float[np.ndarray, "start d"], lifetime: float) -> Float[np.ndarray, " d"]:
    """Returns roughly how far each component would move in this time, if it kept its coefficients at the starts.

    It is only a first guess at the width of a region. It is the largest `σ √t + |μ| t` over the starts, plus, for each
    kind of jump, its typical size times the root of the number of jumps. That number comes from the largest rate at any
    start, and counts as at least 1, since even a rare jump goes its whole size. The sizes are read at the middle start
    alone. Jumps on a grid have one dimension, so the same amount is added to every component.
    """
    table = tabulate(problem, problem.t0, starts)
    from_each_start = np.sqrt(table.variance * lifetime) + abs(table.drift) * lifetime
    reach = np.nan_to_num(from_each_start, posinf=0).max(0)
    centre = starts[None, len(starts) // 2]
    for jump, rate in zip(problem.jumps, table.jumping.max(0), strict=True):
        sizes = payout(problem, jump.size, problem.t0, centre, _JUMP_DRAWS)
        typical_size = np.nan_to_num(np.abs(sizes.median()) + sizes.spread())
        reach += typical_size * np.fmax(rate * lifetime, 1) ** 0.5
    return reach
