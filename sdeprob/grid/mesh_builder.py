"""The one builder of meshes, for the solvers on a grid, for control and for the tables of fields."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from sdeprob.arrays import Array
from sdeprob.grid import breakpoints
from sdeprob.grid.extremes import extreme_axis
from sdeprob.grid.mesh import Grading, Mesh
from sdeprob.problem.problem import FullProblem
from sdeprob.timing.timeline import Timeline


class MeshBuilder:
    """Given a region and a grading, it puts a node on each breakpoint, and adds a running extreme's axis."""

    def __init__(self, problem: FullProblem, centre: Float[Array, " d"], starts: Float[Array, "start d"]):
        self._problem, self._centre, self._starts = problem, centre, starts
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
        problem, breaks = self._problem, self.breaks
        axes = [
            gradings[axis].nodes(edges[0, axis], edges[1, axis], count, breaks[axis])
            for axis in range(problem.layout.size)
        ]
        return Mesh((*axes, extreme_axis(problem, axes[0], self._starts)) if problem.tracks else tuple(axes), breaks)
