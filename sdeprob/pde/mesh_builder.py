"""The one builder of meshes, for the solvers on a grid, for control and for the tables of fields."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.pde import breakpoints
from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.extremes import extreme_axis
from sdeprob.pde.mesh import Grading, Mesh
from sdeprob.pde.payouts import payout
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline


class MeshBuilder:
    """Given a region and a grading, it puts a node on each breakpoint, and adds a running extreme's axis."""

    def __init__(self, problem: FullProblem, centre: Float[Array, " d"], starts: Float[Array, "start d"]):
        self._problem = problem
        self._centre = centre
        self._starts = starts
        self._regimes = breakpoints.orbit(problem, starts)
        self._levels: list[np.ndarray] = [np.zeros(0)] * problem.dimension
        self._discontinuities: list[list[float]] = [[]] * problem.dimension

    def find_walls(self, timeline: Timeline) -> Float[Array, "2 d"]:
        """The furthest that boundaries let the state go on each side. Their levels become breakpoints."""
        walls, self._levels = breakpoints.declared_walls(self._problem, self._centre, timeline)
        return walls

    def find_discontinuities(self, axes: Sequence[np.ndarray]) -> None:
        """Where a coefficient jumps along these nodes becomes a breakpoint."""
        for axis, nodes in enumerate(axes[: self._problem.layout.size]):
            line = breakpoints.line_through(self._problem, self._centre, axis, self._problem.t0)
            self._discontinuities[axis] = breakpoints.breaks(self._problem, line, nodes)

    @property
    def breaks(self) -> tuple[np.ndarray, ...]:
        found = zip(self._discontinuities, self._levels, strict=True)
        return tuple(np.unique([*jumps, *levels, *self._regimes]) for jumps, levels in found)

    def mesh(self, gradings: Sequence[Grading], edges: Float[Array, "2 d"], count: int) -> Mesh:
        """With `count` nodes along each axis."""
        problem = self._problem
        breaks = self.breaks
        axes = [
            gradings[axis].nodes(edges[0, axis], edges[1, axis], count, breaks[axis])
            for axis in range(problem.layout.size)
        ]
        return Mesh((*axes, extreme_axis(problem, axes[0], self._starts)) if problem.tracks else tuple(axes), breaks)


# MERGED:
# A box of states that grows until it holds the paths.


OUTWARD = np.array([-1, 1])
_LARGEST = 1e60


class Region:
    """Arrays have axes `[side, axis]`.

    An edge stops for good at a declared level. It pauses at a natural wall, such as 0 for geometric
    Brownian motion, and passes that only if paths are then seen to push against it.
    """

    def __init__(self, problem: FullProblem, starts: np.ndarray, lifetime: float):
        self._problem = problem
        self.centre = starts[len(starts) // 2]
        self.edges = np.array([starts.min(0), starts.max(0)])
        reach = reach_from(problem, starts, lifetime)
        reach = np.where(reach > 0, reach, np.maximum(abs(self.centre), reach.max() or 1))
        self._growth = np.tile(np.maximum(reach, 1e-9 * abs(self.centre)), (2, 1))
        self._natural = np.outer(OUTWARD, np.full(problem.dimension, np.inf))
        self.poles = self._natural.copy()  # walls where a coefficient is infinite: approached, never reached
        self._natural[0, list(problem.nonnegative)] = 0

    def grow(self, sides: np.ndarray, declared: np.ndarray) -> np.ndarray:
        """Move these sides outwards, and say which did move."""
        before = self.edges.copy()
        for side, axis in zip(*np.nonzero(sides & (abs(self.edges) < _LARGEST)), strict=True):
            sign = OUTWARD[side]
            inner = self.edges[side, axis]
            outer = sign * min(sign * inner + self._growth[side, axis], sign * declared[side, axis])
            line = breakpoints.line_through(self._problem, self.centre, axis, self._problem.t0)
            if np.isinf(self._natural[side, axis]) and outer != inner:
                self._natural[side, axis] = breakpoints.natural_wall(line, axis, inner, outer)
            wall = self._natural[side, axis]
            if sign * outer >= sign * wall:
                outer = wall
                if not line(np.array([wall])).is_livable[0]:
                    self.poles[side, axis] = wall
                    outer = wall + (inner - wall) / 16
            self.edges[side, axis] = outer
        self.edges[1] += self._growth[1] * (self.edges[0] == self.edges[1])
        has_moved = self.edges != before
        self._growth = np.where(has_moved, np.maximum(3 * self._growth, np.ptp(self.edges, axis=0) / 2), self._growth)
        return has_moved

    def pass_walls(self, sides: np.ndarray) -> None:
        """Give up the natural walls that these sides rest on."""
        self._natural = np.where(sides & (self.edges == self._natural), 2 * _LARGEST * OUTWARD[:, None], self._natural)


def reach_from(problem: FullProblem, starts: np.ndarray, lifetime: float) -> np.ndarray:
    """Roughly how far each component would move in this time, were the coefficients those at the starts."""
    table = tabulate(problem, problem.t0, starts)
    reach = np.nan_to_num(np.sqrt(table.variance * lifetime) + abs(table.drift) * lifetime, posinf=0).max(0)
    for jump, rate in zip(problem.jumps, table.jumping.max(0), strict=True):
        sizes = payout(problem, jump.size, problem.t0, starts[None, len(starts) // 2], 64)
        reach += np.nan_to_num(abs(sizes.median()) + sizes.spread()) * np.fmax(rate * lifetime, 1) ** 0.5
    return reach
