"""A mesh for a policy that is not known yet: fine where paths go, and reaching far beyond."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sdeprob.control.problem import ControlledDynamics
from sdeprob.pde import breakpoints
from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.mesh import Grading, Mesh
from sdeprob.pde.mesh_builder import OUTWARD, MeshBuilder, reach_from
from sdeprob.pde.pilot import Pilot, marginal
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.simulation.time_scales import rates_at

LIFETIMES = 10  # for which a problem with no horizon is followed in time

_MOST_PROBES = 9  # constant actions, which stand for all policies
_MARGIN = 1e-6  # the share of an interval that is left out at each end, if a coefficient is not finite there
_NEAR = 30  # a declared boundary joins the first core if it is within this many times the distance that paths move
_REACH = {1: 10, 2: 1.5}  # how far the mesh reaches beyond the core, in widths of the core, by dimension
_STEEPNESS = 12  # the growth of the relative spacing of nodes with the distance from the core, or from a pole
_CLOSEST = 1e-5  # how close the grading follows a pole, as a share of the distance from the pole to the start
_POLE_KNOTS = 48  # the knots of the grading that lead geometrically towards a pole
_TRIAL_NODES = 64  # along each axis, between which discontinuities of the coefficients are looked for
_WALL_TIMES = np.array([0, 0.37, 0.71])  # the shares of the lifetime at which a wall is checked
_MOST_WALL_PIECES = 8  # the pieces between switches in time, in the middle of which it is checked too
_AT_THE_START = 1e-6  # a wall within this share of the distance searched counts as lying at the start


class _AxisLayout(NamedTuple):
    """One axis of the mesh. Each array has an entry for the low end and one for the high end."""

    ends: Float[np.ndarray, " 2"]
    grading: Grading
    is_cut: Bool[np.ndarray, " 2"]
    is_artificial: Bool[np.ndarray, " 2"]


@dataclass
class StateGrid:
    """What is known about the state's range before the policy is. It builds meshes of any size.

    A box is an array of its low corner and its high corner. A wall is a place that no action takes a path past. A pole
    is a wall at which the noise vanishes or a coefficient is infinite, so that the mesh must be fine beside it.

    Attributes:
        probes: The problem under each of a few constant actions.
        start_box: The box that holds all starts.
        core: The box in which the mesh is fine. Pilot runs move it to where the best policy's paths go.
        declared: The box to which the model's boundaries confine the state. It may be infinite.
        lifetime: The typical time for which a path's rewards count. Pilot runs may revise it.
        margin: The distance that an interval's codes keep from 0 and 1.
        is_artificial: Marks the edges of the last mesh that the true state can pass, or that stop short of a wall.
    """

    probes: list[FullProblem]
    start: Float[np.ndarray, " d"]
    start_box: Float[np.ndarray, "2 d"]
    core: Float[np.ndarray, "2 d"]
    declared: Float[np.ndarray, "2 d"]
    builder: MeshBuilder
    lifetime: float
    margin: float
    is_artificial: Bool[np.ndarray, "2 d"] = field(init=False)

    @classmethod
    def of(
        cls, dynamics: ControlledDynamics, start: Float[np.ndarray, " d"], start_box: Float[np.ndarray, "2 d"]
    ) -> "StateGrid":
        """Returns a first guess, from the coefficients at the start under a few constant actions."""
        problem = dynamics.problem
        probes, margin = _probes_and_margin(dynamics, start)
        # The lifetime is the shorter of the span and `1 / discount rate`. With neither, 1 stands in as a first guess.
        span = np.inf if problem.horizon is None else float(problem.horizon - problem.t0)
        ending_rate = max(rates_at(probes[-1], start[None]).discount, 1 / span)
        lifetime = 1 / ending_rate if ending_rate else 1.0

        timeline = find_timeline(probes[0], problem.t0 + min(span, LIFETIMES * lifetime), start[None])
        builder = MeshBuilder(probes[-1], start, start_box if problem.tracks else start[None])
        declared = builder.find_walls(timeline)
        nonnegative = list(problem.nonnegative)
        declared[0, nonnegative] = np.maximum(declared[0, nonnegative], 0)

        # Along each axis, the first core reaches as far as the slowest action that moves the state at all.
        reaches = np.array([reach_from(probe, start[None], lifetime) for probe in probes])
        reach = np.where(reaches > 0, reaches, np.inf).min(0)
        # Where no action moves the state, the size of the start stands in, or 1 if that is more.
        reach = np.where(reach < np.inf, reach, np.maximum(abs(start), 1))
        core = np.array([np.minimum(start_box[0], start - reach), np.maximum(start_box[1], start + reach)])

        # The best policy may head for a boundary that no path has reached so far. With no time limit, any may be it.
        near = np.inf if problem.is_open_ended else _NEAR * reaches.max(0)
        core = np.where(abs(declared - start) < near, declared, core)
        return cls(probes, start, start_box, core, declared, builder, lifetime, margin)

    def mesh(self, nodes: int) -> tuple[Mesh, Bool[np.ndarray, "2 d"]]:
        """Returns a mesh with so many nodes along each axis, and which of its edges the true state can pass.

        It also clips the core to the walls that it finds, and sets `is_artificial`.
        """
        edges = self.core.copy()
        is_cut = np.zeros(self.core.shape, bool)
        self.is_artificial = np.zeros(self.core.shape, bool)
        gradings = []
        trial_axes = []
        for axis in range(self.probes[-1].layout.size):  # the builder adds the axis of a running extreme
            layout = self._lay_out(axis)
            edges[:, axis] = layout.ends
            is_cut[:, axis] = layout.is_cut
            self.is_artificial[:, axis] = layout.is_artificial
            gradings.append(layout.grading)
            trial_axes.append(layout.grading.nodes(layout.ends[0], layout.ends[1], _TRIAL_NODES))
        self.builder.find_discontinuities(trial_axes)
        return self.builder.mesh(gradings, edges, nodes), is_cut

    def _lay_out(self, axis: int) -> _AxisLayout:
        """Returns the layout of one axis, which ends at a wall or else far beyond the core. It clips the core too."""
        declared = self.declared[:, axis]
        reach = _REACH[self.probes[-1].dimension] * np.ptp(self.core[:, axis])
        furthest = np.clip(self.core[:, axis] + OUTWARD * reach, *declared)
        walls = np.array([self._wall(axis, sign, far) for sign, far in zip(OUTWARD, furthest, strict=True)])
        ends = np.where(np.isfinite(walls), walls, furthest)
        # An end is *cut* if the true state can pass it, which is so if it is neither a wall nor a declared boundary.
        is_cut = np.isinf(walls) & (ends != declared)
        self.core[:, axis] = np.clip(self.core[:, axis], *ends)

        grading, ends = self._grading(axis, ends, self._poles(axis, walls))
        stops_short = np.isfinite(walls) & (ends != walls)
        return _AxisLayout(ends, grading, is_cut, is_cut | stops_short)

    def _poles(self, axis: int, walls: Float[np.ndarray, " 2"]) -> list[float]:
        """Returns those of an axis's walls at which the noise vanishes, or a coefficient is not finite.

        `_is_wall` requires one of those two at any wall. So if the axis has noise at the start, every wall is a pole.
        If it has none, a wall is a pole only where a coefficient is not finite.
        """
        at_start = (tabulate(probe, probe.t0, self.start[None]) for probe in self.probes)
        has_noise = any(table.variance[0, axis] for table in at_start)
        return [wall for wall in walls if np.isfinite(wall) and (has_noise or not self._is_finite_at(axis, wall))]

    def _grading(
        self, axis: int, ends: Float[np.ndarray, " 2"], poles: list[float]
    ) -> tuple[Grading, Float[np.ndarray, " 2"]]:
        """Returns a spacing of nodes that is even in the core, grows beyond it, and shrinks towards each pole.

        It also returns the ends of the axis, which stop just short of a pole where a coefficient is not finite.

        Up to a factor, the spacing is the least of `core's width + _STEEPNESS * distance beyond the core` and, for each
        pole, `_STEEPNESS * (distance to the pole + least distance)`. So cells grow geometrically away from the core and
        from a pole, and the least distance keeps their number finite. A `Grading` is linear between its knots, so it
        needs knots near a pole to follow that minimum.
        """
        core = self.core[:, axis]
        width = np.ptp(core)
        knots = np.unique([*ends, *core])
        least_distances = []  # from each pole to its nearest knot
        for pole in poles:
            inwards = self.start[axis] - pole
            # A start on the pole gives no direction and no distance, so the core supplies both.
            if inwards == 0:
                inwards = width * np.sign(core.mean() - pole)
            closest = pole + inwards * _CLOSEST
            least_distances.append(abs(closest - pole))
            if not self._is_finite_at(axis, pole):
                ends = np.where(ends == pole, closest, ends)
            last_end = ends[ends != pole][-1]
            knots = np.union1d(knots, pole + np.geomspace(closest - pole, last_end - pole, _POLE_KNOTS))

        beyond_core = abs(knots - np.clip(knots, *core))
        spacing = width + _STEEPNESS * beyond_core
        for pole, least_distance in zip(poles, least_distances, strict=True):
            spacing = np.minimum(spacing, _STEEPNESS * (abs(knots - pole) + least_distance))
        return Grading(knots, spacing), ends

    def _is_finite_at(self, axis: int, place: float) -> bool:
        """Returns whether all coefficients are finite under every probe, if the start is moved along the axis here."""
        lines = (breakpoints.line_through(probe, self.start, axis, probe.t0) for probe in self.probes)
        return all(line(np.array([place])).is_livable[0] for line in lines)

    def _wall(self, axis: int, sign: int, far: float) -> float:
        """Returns the first wall on the way from the start to `far`, or infinity in that direction if there is none.

        `sign` is the direction along the axis.
        """
        inner = self.start[axis]
        lines = self._lines_to_check()

        def is_wall(places: np.ndarray) -> np.ndarray:
            return self._is_wall(axis, sign, lines, places)

        # The start is on a declared boundary, which leaves only that one place to test.
        if far == inner:
            return far if is_wall(np.array([far]))[0] else sign * np.inf
        wall = breakpoints.first_place(is_wall, inner, far)
        # A wall at the start stands only if the model is undefined at `far`, where no node could lie.
        is_at_start = abs(wall - inner) < _AT_THE_START * abs(far - inner)
        if is_at_start and self._is_finite_at(axis, far):
            return sign * np.inf  # a state that cannot move this way at all still needs a mesh
        return wall

    def _lines_to_check(self) -> list[tuple[np.ndarray, float]]:
        """Returns pairs of a state and a time. A wall must hold on the line through each state, at its time.

        They are a sample of all states and times. In two dimensions the start and the core's two corners each take one
        of `_WALL_TIMES`, which must therefore have three entries.
        """
        problem = self.probes[0]
        states = [self.start, *self.core] if problem.dimension > 1 else [self.start] * len(_WALL_TIMES)
        lines = list(zip(states, problem.t0 + self.lifetime * _WALL_TIMES, strict=True))
        breaks = find_timeline(problem, problem.t0 + self.lifetime, self.start[None]).times
        if len(breaks) > 2:
            middles = (breaks[1:] + breaks[:-1]) / 2
            lines += [(self.start, t) for t in middles[:_MOST_WALL_PIECES]]
        return lines

    def _is_wall(
        self, axis: int, sign: int, lines: list[tuple[np.ndarray, float]], places: Float[np.ndarray, " place"]
    ) -> Bool[np.ndarray, " place"]:
        """Returns, for each place along the axis, whether no path passes it in the direction of `sign`.

        That is so where the noise has vanished and the drift does not point outwards under any probe, unless the state
        can jump. It is also so where a coefficient is not finite on the line through the start.
        """
        problem = self.probes[0]
        can_jump = problem.jumps or any(dated.update for dated in problem.dated)
        is_held_back = np.full(len(places), not can_jump)
        is_undefined = np.zeros(len(places), bool)
        for probe in self.probes:
            for state, t in lines:
                # The table's first row is level with the start, and its other rows are at the places.
                table = breakpoints.line_through(probe, state, axis, t)(np.r_[self.start[axis], places])
                start_loading = table.loading[0, axis]
                # A loading that has changed sign since the start has vanished on the way.
                has_no_noise = table.loading[1:, axis] @ start_loading <= 0
                # With no noise at the start, that product is 0 everywhere and shows nothing, so the variance decides.
                if not start_loading.any():
                    has_no_noise &= table.variance[1:, axis] == 0
                is_held_back &= has_no_noise & (sign * table.drift[1:, axis] <= 0)
                # A corner of the core may be undefined through its other component, and its whole line would then look
                # like a wall.
                if state is self.start:
                    is_undefined |= ~table.is_livable[1:]
        return is_held_back | is_undefined


def visited_box(pilot: Pilot, share: float, *, spare_nodes: int) -> Float[np.ndarray, "2 d"]:
    """Returns the box that leaves out this share of the pilot's visits on each side, widened by so many nodes."""
    ends = []
    for axis, nodes in enumerate(pilot.grid.mesh.axes):
        cdf = marginal(pilot, axis).cumsum()
        indices = np.searchsorted(cdf, [share, 1 - share]) + np.array([-spare_nodes, spare_nodes])
        ends.append(nodes[indices.clip(0, len(nodes) - 1)])
    return np.array(ends).T


def _probes_and_margin(dynamics: ControlledDynamics, start: Float[np.ndarray, " d"]) -> tuple[list[FullProblem], float]:
    """Returns the problem under each of a few constant actions, and the margin that an interval's codes need.

    The margin is 0 unless some coefficient is not finite under a probe, as `log(action)` is at an end of 0.
    """
    lattice = dynamics.action_set.lattice()
    codes = lattice[np.unique(np.linspace(0, len(lattice) - 1, _MOST_PROBES).astype(int))]
    probes = [dynamics.under(code) for code in codes]
    tables = [tabulate(probe, dynamics.problem.t0, start[None]) for probe in probes]
    if dynamics.action_set.is_listed or all(table.is_finite.all() for table in tables):
        return probes, 0.0
    return [dynamics.under(np.clip(code, _MARGIN, 1 - _MARGIN)) for code in codes], _MARGIN
