"""A mesh for a policy that is not known yet: fine where paths go, and reaching far beyond."""

from dataclasses import dataclass, field

import numpy as np

from sdeprob.control.problem import ControlledDynamics
from sdeprob.pde import breakpoints
from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.mesh import Grading, Mesh
from sdeprob.pde.mesh_builder import OUTWARD, MeshBuilder, reach_from
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.simulation.time_scales import rates_at

_REACH = {1: 10, 2: 1.5}  # beyond the core, in its widths, by dimension
_STEEPNESS = 12
_MOST_TIMES = 8  # between switches, at which a wall is checked
_CLOSEST = 1e-5  # to a wall where the noise vanishes, as a share of the way from the core


@dataclass
class StateGrid:
    """What holds for every policy. Arrays have axes `[side, axis]`.

    Attributes:
        probes: The problem under some constant actions.
        hull: Of the starts.
        core: Where the mesh is fine.
        is_artificial: The edges of the last mesh that are cuts, or stop short of a wall.
    """

    probes: list[FullProblem]
    start: np.ndarray
    hull: np.ndarray
    core: np.ndarray
    declared: np.ndarray
    builder: MeshBuilder
    lifetime: float
    margin: float
    is_artificial: np.ndarray = field(init=False)

    @classmethod
    def of(cls, dynamics: ControlledDynamics, start: np.ndarray, hull: np.ndarray) -> "StateGrid":
        lattice = dynamics.action_set.lattice()
        problem = dynamics.problem
        lattice = lattice[np.unique(np.linspace(0, len(lattice) - 1, 9).astype(int))]
        tables = [tabulate(dynamics.under(code), problem.t0, start[None]) for code in lattice]
        margin = 0.0 if dynamics.action_set.is_listed or all(table.is_finite.all() for table in tables) else 1e-6
        probes = [dynamics.under(np.clip(code, margin, 1 - margin) if margin else code) for code in lattice]
        span = np.inf if problem.horizon is None else float(problem.horizon - problem.t0)
        lifetime = 1 / (max(rates_at(probes[-1], start[None]).discount, 1 / span) or 1.0)

        reaches = np.array([reach_from(probe, start[None], lifetime) for probe in probes])
        reach = np.where(reaches > 0, reaches, np.inf).min(0)
        reach = np.where(reach < np.inf, reach, np.maximum(abs(start), 1))
        timeline = find_timeline(probes[0], problem.t0 + min(span, 10 * lifetime), start[None])
        builder = MeshBuilder(probes[-1], start, hull if problem.tracks else start[None])
        declared = builder.find_walls(timeline)
        declared[0, list(problem.nonnegative)] = np.maximum(declared[0, list(problem.nonnegative)], 0)
        core = np.array([np.minimum(hull[0], start - reach), np.maximum(hull[1], start + reach)])
        # An ending that no path reaches so far may be the one to go for.
        is_near = abs(declared - start) < np.maximum(30 * reaches.max(0), 1e300 * problem.is_open_ended)
        return cls(probes, start, hull, np.where(is_near, declared, core), declared, builder, lifetime, margin)

    def mesh(self, nodes: int) -> tuple[Mesh, np.ndarray]:
        """The mesh, and which of its edges the true state can pass."""
        gradings = []
        edges = self.core.copy()
        is_cut = np.zeros(self.core.shape, bool)
        problem = self.probes[-1]
        self.is_artificial = is_cut.copy()
        for axis, declared in enumerate(self.declared.T[: problem.layout.size]):
            reach = _REACH[problem.dimension] * np.ptp(self.core[:, axis])
            far = np.clip(self.core[:, axis] + OUTWARD * reach, *declared)
            walls = np.array([self._wall(axis, sign, end) for sign, end in zip(OUTWARD, far, strict=True)])
            ends = np.where(np.isfinite(walls), walls, far)
            is_cut[:, axis] = np.isinf(walls) & (ends != declared)
            core = self.core[:, axis] = np.clip(self.core[:, axis], *ends)
            knots = np.unique([*ends, *core])
            width = np.ptp(core)
            has_noise = any(tabulate(probe, problem.t0, self.start[None]).variance[0, axis] for probe in self.probes)
            poles = [wall for wall in walls if np.isfinite(wall) and (has_noise or not self._is_livable(axis, wall))]
            for pole in poles:
                closest = pole + (self.start[axis] - pole or width * np.sign(core.mean() - pole)) * _CLOSEST
                ends = np.where((ends == pole) & (not self._is_livable(axis, pole)), closest, ends)
                knots = np.union1d(knots, pole + np.geomspace(closest - pole, ends[ends != pole][-1] - pole, 48))
            spacing = width + _STEEPNESS * abs(knots - np.clip(knots, *core))
            for pole in poles:
                spacing = np.minimum(spacing, _STEEPNESS * (abs(knots - pole) + abs(closest - pole)))
            gradings.append(Grading(knots, spacing))
            edges[:, axis] = ends
            self.is_artificial[:, axis] = is_cut[:, axis] | (np.isfinite(walls) & (ends != walls))
        self.builder.find_discontinuities(
            [one.nodes(edges[0, axis], edges[1, axis], 64) for axis, one in enumerate(gradings)]
        )
        return self.builder.mesh(gradings, edges, nodes), is_cut

    def _is_livable(self, axis: int, place: float) -> bool:
        lines = (breakpoints.line_through(probe, self.start, axis, probe.t0) for probe in self.probes)
        return all(line(np.array([place])).is_livable[0] for line in lines)

    def _wall(self, axis: int, sign: int, far: float) -> float:
        """The first place from the start to `far` that no action takes a path past; infinite if there is none."""
        inner = self.start[axis]
        problem = self.probes[0]
        anchors = [self.start] + list(self.core) * (problem.dimension > 1)
        times = problem.t0 + self.lifetime * np.array([0, 0.37, 0.71])
        edges = find_timeline(problem, problem.t0 + self.lifetime, self.start[None]).times
        middles = ((edges[1:] + edges[:-1]) / 2)[: _MOST_TIMES * (len(edges) > 2)]
        has_update = any(dated.update for dated in problem.dated)

        def is_stopped(places: np.ndarray) -> np.ndarray:
            is_held = np.full(len(places), not (problem.jumps or has_update))
            is_dead = np.zeros(len(places), bool)
            for probe in self.probes:
                for anchor, t in [*zip(anchors * 3, times, strict=False), *((self.start, t) for t in middles)]:
                    table = breakpoints.line_through(probe, anchor, axis, t)(np.r_[inner, places])
                    is_quiet = table.loading[1:, axis] @ table.loading[0, axis] <= 0
                    is_quiet &= table.loading[0, axis].any() | (table.variance[1:, axis] == 0)
                    is_held &= is_quiet & (sign * table.drift[1:, axis] <= 0)
                    is_dead |= ~table.is_livable[1:] & (anchor is self.start)
            return is_held | is_dead

        if far == inner:
            return far if is_stopped(np.array([far]))[0] else sign * np.inf
        wall = breakpoints.first_place(is_stopped, inner, far)
        # A state that cannot move this way at all still needs a mesh.
        return sign * np.inf if abs(wall - inner) < 1e-6 * abs(far - inner) and self._is_livable(axis, far) else wall
