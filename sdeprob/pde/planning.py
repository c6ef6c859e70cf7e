"""Choosing the region and the mesh from the model alone.

Trial meshes grow until paths hardly reach their edges, and are graded by where paths spend their time.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array
from sdeprob.errors import SolverError
from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.marching import SLICES, Grid
from sdeprob.pde.mesh import Grading, Mesh
from sdeprob.pde.mesh_builder import OUTWARD, MeshBuilder, Region
from sdeprob.pde.payouts import SAMPLES
from sdeprob.pde.pilot import Pilot, marginal, run_pilot
from sdeprob.pde.time_steps import grid_timeline, step_times
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.clocks import find_clocks
from sdeprob.problem.time.timeline import Timeline, find_timeline

_PILOT_NODES = {1: 96, 2: 36}
_PILOT_STEPS = {1: 24, 2: 12}
_NEGLIGIBLE = {1: 1e-9, 2: 1e-6}
_ROUNDING = 1e-4  # of a deviation, from a pilot chain that is not monotone
_MOST_ROUNDS = 24
_STEEPEST = 16
_SELDOM = 1e-5  # a share of visits, below which a trial mesh's outer cells are too wide to measure it


class GridPlan(NamedTuple):
    pilot: Pilot
    builder: MeshBuilder
    gradings: tuple[Grading, ...]
    cut_errors: tuple[np.ndarray, ...]  # for each axis, `[side, node]`: the error of ending the mesh there
    starts: np.ndarray
    times: np.ndarray  # of the starts
    kept: np.ndarray | None = None  # the times at which a field needs the solution

    @property
    def is_timed(self) -> bool:
        return self.kept is not None

    def grid(self, nodes: int, steps: int | None) -> tuple[Grid, float]:
        """A grid whose region widens as it gets finer, and the error of its cuts, in units of `pilot.scales`."""
        trial = self.pilot.grid
        allowed = 0.05 / nodes**2
        edges = np.empty(trial.is_cut.shape)
        is_cut = trial.is_cut.copy()
        times, timeline, error = self._times(steps or 1, allowed)
        for axis, (known, errors) in enumerate(zip(trial.mesh.axes, self.cut_errors, strict=False)):
            # The errors fall towards each edge, so the nodes that are good enough form a run there.
            spare_below = ((known <= self.starts[:, axis].min()) & (errors[0] <= allowed)).sum()
            spare_above = ((known >= self.starts[:, axis].max()) & (errors[1] <= allowed)).sum()
            low = max(spare_below - 2, 0)
            high = len(known) - 1 - max(spare_above - 2, 0)
            is_cut[:, axis] |= [low > 0, high < len(known) - 1]
            error += errors[0, low] + errors[1, high]
            edges[:, axis] = known[[low, high]]
        mesh = self.builder.mesh(self.gradings, edges, nodes)
        return Grid(trial.problem, mesh, is_cut, times, timeline, self.kept), error

    def has_a_far_payment(self) -> bool:
        """Whether something switches to paying far more where the trial mesh cannot tell how often paths go."""
        trial = self.pilot.grid
        problem = trial.problem
        mesh = trial.mesh
        paying = [problem.reward, *([problem.terminal.draw] if problem.terminal else [])]
        if problem.noise is None or not any(one.is_piecewise and one.follows_path for one in paying):
            return False
        ends = [
            np.interp([_SELDOM, 1 - _SELDOM], marginal(self.pilot, axis).cumsum(), nodes)
            for axis, nodes in enumerate(mesh.axes)
        ]
        inner = np.clip(mesh.points, *np.transpose(ends))
        edges = mesh.points[[0, -1]]
        outer = np.clip(2 * inner - inner.mean(0), *np.where(trial.is_cut, OUTWARD[:, None] * np.inf, edges))
        largest = np.zeros((2, 2))
        for t, (which, points) in itertools.product(
            trial.times[:: len(trial.times) // 3 + 1], enumerate((inner, outer))
        ):
            table = tabulate(problem, t, points)
            paid = np.nan_to_num(abs(np.array([table.reward, table.terminal])), posinf=0) * table.is_livable
            largest[which] = np.maximum(largest[which], paid.max(-1))
        near, far = largest @ [self.pilot.lifetime, 1]
        return bool(0 < near < 1e-3 * far)

    def _times(self, steps: int, allowed: float) -> tuple[np.ndarray, Timeline | None, float]:
        """The ends of the steps, which stop early once nothing more can be paid, and the error of that."""
        trial = self.pilot.grid
        if trial.is_stationary or trial.timeline is None:
            return trial.times, None, 0.0
        errors = self.pilot.late_errors()
        is_over = _is_over(self.pilot, allowed)
        if is_over[:-1].any() and not self.is_timed:
            end = trial.times[is_over.argmax()]
            error = errors[is_over.argmax()]
        else:
            end = trial.times[-1]
            error = 0.0 if trial.reaches_horizon else errors[-3]
        timeline = trial.timeline.until(end)
        if self.kept is not None:
            # A time that is kept from just before a date is the start of that date's instant.
            sharp = timeline.times[timeline.is_sharp]
            is_before = (abs(self.kept[:, None] + 2 * timeline.side_offset - sharp) < timeline.side_offset).any(-1)
            timeline = timeline.split(self.kept[~is_before], 0)[0]
            return step_times(timeline, steps, fewest=SLICES), timeline, error
        # Unequal steps cannot share factors, but nor can those of a chain that changes.
        growth = max(np.ptp(timeline.times) / self.pilot.lifetime, 1) if trial.is_changing else 1.0
        return step_times(timeline, steps, growth), timeline, error


def plan_grid(problem: FullProblem, starts: np.ndarray, times: np.ndarray, kept: np.ndarray | None = None) -> GridPlan:
    """For starts that are within all boundaries, at their times."""
    dimension = problem.dimension
    t0 = float(problem.t0)
    own = range(problem.layout.size)
    longest = np.inf if problem.horizon is None else float(problem.horizon) - t0
    is_timed = kept is not None
    lifetime = _lifetime(problem, starts[len(starts) // 2], longest)
    span = longest if longest < np.inf else 40 * lifetime * problem.changes_in_time
    region = Region(problem, starts, lifetime)
    hull = region.edges.copy()
    is_short = np.ones((2, dimension), bool)
    gradings = [Grading(np.array([place]), np.ones(1)) for place in region.centre]
    calm_rounds = 0
    builder = MeshBuilder(problem, region.centre, starts)
    negligible = _ROUNDING if problem.jumps and problem.is_open_ended else _NEGLIGIBLE[dimension]

    for trial in range(_MOST_ROUNDS):
        end: Array = problem.horizon if span == longest else t0 + span
        timeline = grid_timeline(problem, end, starts)
        steps = _PILOT_STEPS[dimension]
        clock = step_times(timeline, steps, fewest=steps) if span else np.array([t0])
        region.grow(is_short, declared := builder.find_walls(timeline))
        extended = list(map(_extended, gradings, region.edges.T, region.poles.T))
        is_cut = OUTWARD[:, None] * region.edges < OUTWARD[:, None] * declared
        is_cut[:, len(own) :] = False
        mesh = builder.mesh(extended, region.edges, _PILOT_NODES[dimension])
        pilot = run_pilot(Grid(problem, mesh, is_cut, clock, timeline if span else None), starts, times)
        escapes = pilot.escapes()
        errors = tuple(map(pilot.cut_errors, own))
        at_edges = np.array([[error[0, 0], error[1, -1]] for error in errors] + [[0, 0]] * len(problem.tracks)).T
        # Where escaping ends a path, its cost is known once the region has been tried at several sizes.
        is_short = np.maximum(at_edges, escapes * (not problem.is_open_ended or trial < 6)) > negligible
        region.pass_walls(is_short)
        gradings = [_grading(pilot, axis, hull[:, axis], region.poles[:, axis], tails=1.0) for axis in range(dimension)]
        tried = span
        span = _better_span(pilot, span, longest) if span and not is_timed else span
        calm_rounds = 0 if is_short.any() or span != tried else calm_rounds + 1
        if calm_rounds == 2:
            break
        if calm_rounds and trial < _MOST_ROUNDS - 1:
            builder.find_discontinuities(mesh.axes)
    if (escapes > 1e-3).any() and not problem.is_open_ended:
        raise SolverError(
            "No region holds the paths: the state explodes, or runs off faster than the discount shrinks. "
            "End it earlier with a horizon or an Absorb."
        )
    gradings = [_grading(pilot, axis, hull[:, axis], region.poles[:, axis], tails=0.1) for axis in range(dimension)]
    return GridPlan(pilot, builder, tuple(gradings), errors, starts, times, kept)


def _lifetime(problem: FullProblem, start: np.ndarray, longest: float) -> float:
    """A first guess at the time over which a path matters and its drift stays the same."""
    nudge = 1e-4 * np.where(start == 0, 1, abs(start))
    table = tabulate(problem, problem.t0, np.r_[start[None], start + np.diag(nudge)])
    stiffness = abs(np.diag(table.drift[1:] - table.drift[0]) / nudge).max()
    return 1 / (np.nanmax([table.rate[0], stiffness, 1 / longest]) or 1.0)


def _is_over(pilot: Pilot, allowed: float) -> np.ndarray:
    """For each time, whether so few paths are left that the rest may be ignored."""
    return (pilot.present.sum(-1) < allowed * pilot.present[0].sum()) & (pilot.late_errors() < allowed)


def _better_span(pilot: Pilot, span: float, longest: float) -> float:
    is_over = _is_over(pilot, 1e-7)
    if not is_over[-3]:
        return min(3 * span, longest)
    share = is_over.argmax() / (len(is_over) - 1)
    return 1.5 * span * share if share < 0.4 else span


def _extended(grading: Grading, ends: np.ndarray, poles: np.ndarray) -> Grading:
    """The grading, continued to new ends with cells that grow steadily, or shrink towards a pole."""
    knots = np.union1d(grading.knots, ends)
    if len(grading.knots) == 1:
        spacing = np.full(len(knots), np.ptp(ends))
    else:
        spacing = np.interp(knots, *grading) + 12 * abs(knots - np.clip(knots, *grading.knots[[0, -1]]))
    return Grading(knots, np.minimum(spacing, _STEEPEST * abs(knots[:, None] - poles).min(-1)))


def _grading(pilot: Pilot, axis: int, hull: np.ndarray, poles: np.ndarray, tails: float) -> Grading:
    """Mostly even in the normal score of the visits, which no change of the state's coordinate alters.

    So geometric Brownian motion gets a logarithmic mesh. `tails` is the weight left to scores far out.
    """
    nodes = pilot.grid.mesh.axes[axis]
    shares = marginal(pilot, axis)
    cells = (shares[1:] + shares[:-1]) / 2
    cells[[0, -1]] += shares[[0, -1]] / 2
    below = np.r_[0, np.cumsum(cells)]
    above = np.r_[np.cumsum(cells[::-1])[::-1], 0]
    core = np.r_[hull, np.interp([0.07, 0.93], below, nodes)]
    # Beside an edge that paths reach the scores would crowd without end, but solutions stay smooth there.
    margin = np.ptp(core) / 8
    below += np.clip(np.interp(nodes[0] + margin, nodes, below), 1e-14, 0.15)
    above += np.clip(np.interp(nodes[-1] - margin, nodes, above), 1e-14, 0.15)
    scores = np.where(below < above, ndtri(below / (below + above)), -ndtri(above / (below + above)))
    middle = (scores[1:] + scores[:-1]) / 2
    by_score = np.maximum(np.diff(scores), 0) * (tails + (1 - tails) * np.exp(-(middle**2) / 8))
    evenly = np.diff(np.clip(nodes, core.min(), core.max()))
    shares = by_score / (by_score.sum() or 1) + 0.3 * evenly / (evenly.sum() or 1) + 0.02 / len(evenly)
    # Visits peak at a start, where solutions are smooth too.
    density = np.exp(scipy.ndimage.gaussian_filter1d(np.log(shares / np.diff(nodes)), len(nodes) / 24, mode="nearest"))
    spacing = Grading.sharing(nodes, density * np.diff(nodes), _STEEPEST).spacing
    return Grading(nodes, np.minimum(spacing, _STEEPEST * abs(nodes[:, None] - poles).min(-1)))


# MERGED:
# On a grid, a component that keeps time is an axis like any other, and a short window in it can fall between nodes.


def follows_the_clocks(problem: FullProblem, mesh: Mesh, trial: Mesh) -> bool:
    """Whether every window and pulse in such a component is wide enough for the samples of a cell to meet it.

    Beyond the mesh, it is the `trial` mesh that had to meet it, since that decided where the mesh ends.
    """
    corners = trial.points[[0, -1], : problem.layout.size]
    if (clocks := find_clocks(problem, corners.mean(0, keepdims=True))) is None:
        return True
    for axis in np.flatnonzero(clocks.is_clock):
        speed = clocks.velocity[axis]
        nodes = mesh.axes[axis]
        wider = trial.axes[axis]
        start = np.where(np.arange(corners.shape[1]) == axis, corners[int(speed < 0)], corners.mean(0))[None]
        end = problem.t0 + np.ptp(wider) / abs(speed) if speed else problem.horizon or problem.t0
        own, plain = (find_timeline(problem.between_dates(), end, start, with_clocks=on) for on in (True, False))
        places = start[0, axis] + speed * (np.setdiff1d(own.times, plain.times) - problem.t0)
        cells = [np.interp(places[1:], each, np.gradient(each)) for each in (nodes, wider)]
        cell = np.where((nodes[0] < places[1:]) & (places[1:] < nodes[-1]), *cells)
        is_inner = (speed == 0) | ((wider[1] < places[1:]) & (places[1:] < wider[-2]))  # a root at an edge is harmless
        if (is_inner & (abs(np.diff(places)) < cell / SAMPLES[problem.dimension])).any():
            return False
    return True
