"""Choosing the region and the mesh from the model alone, and checking that a mesh can see the model's features.

Trial meshes grow until paths hardly reach their edges, and are graded by where paths spend their time. The result is a
`GridPlan`, which makes a grid of any size. Errors are in units of `Pilot.scales` throughout.

A *cut* is an edge of a mesh that the true state can pass, and an *escape* is a path's running into one. A *risk of
ruin* is a problem with jumps and with neither a horizon nor a discount.
"""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float
from scipy.special import ndtri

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

# These control the trials. The dicts are by the dimension of the mesh.
_PILOT_NODES = {1: 96, 2: 36}  # along each axis of a trial mesh
_PILOT_STEPS = {1: 24, 2: 12}  # in time, of a trial grid
_NEGLIGIBLE = {1: 1e-9, 2: 1e-6}  # the error of a cut, and the number of escapes, below which an edge stops growing
_ROUNDING = 1e-4  # what takes its place in a risk of ruin, where the pilot's chain is not monotone
_MOST_TRIALS = 24
_SETTLED_TRIALS = 2  # in a row that change neither the region nor the span, after which the search ends
_TRIALS_BY_ESCAPES = 6  # where escaping ends a path, its cost is known once this many sizes of region have been tried
_MOST_ESCAPES = 1e-3  # from the last trial mesh: with more than this, no region holds the paths

# These control the span of time that is solved for.
_FIRST_LIFETIMES = 40  # the first span that is tried with no horizon, in guessed lifetimes of a path
_OVER = 1e-7  # the share of the mass, and the error, below which a trial's paths are over
_LATE_TIME = -3  # the index of the time, near the end of a trial, at which what is left of the paths is judged

# These control the grading.
_STEEPEST = 16  # the greatest slope of the spacing, as in `Grading.sharing`
_EXTENSION_SLOPE = 12  # the slope of the spacing beyond the last trial mesh
_CORE_LEVELS = (0.07, 0.93)  # the core of an axis holds the starts, and the visits between these quantiles
_CORE_WEIGHT = 0.3  # of nodes that are even over the core, where those that are even in the normal score have weight 1
_FLOOR_WEIGHT = 0.02  # of nodes that are shared equally among the trial mesh's cells
_TRIAL_TAILS = 1.0  # the weight of the far tails in a trial mesh, which has to measure them
_FINAL_TAILS = 0.1  # their weight in the meshes that a plan makes
_SMOOTHING = 24  # the density of nodes is smoothed over one part in this many of the trial mesh's nodes

# These control the grids that a plan makes, and the checks on them.
_CUT_ERROR = 0.05  # times `1 / nodes²`: the error allowed for each cut, which so falls as fast as that of the mesh
_SELDOM = 1e-5  # a share of visits, below which a trial mesh's outer cells are too wide to measure it
_NEAR_OVER_FAR = 1e-3  # a payment is a far one if the most that is paid where paths do go is below this share of it


class GridPlan(NamedTuple):
    """What the trials have found, from which grids of any size can be made.

    Attributes:
        pilot: The last pilot run.
        builder: The builder of meshes, which holds the breakpoints.
        gradings: The spacing of the nodes along each axis.
        cut_errors: `Pilot.cut_errors` for each axis of the state.
        starts: The states from which paths begin.
        times: The time of each start.
        kept: The times at which a field needs the solution, if it is for a field that depends on time.
    """

    pilot: Pilot
    builder: MeshBuilder
    gradings: tuple[Grading, ...]
    cut_errors: tuple[Float[np.ndarray, "2 along"], ...]
    starts: Float[np.ndarray, "start d"]
    times: Float[np.ndarray, " start"]
    kept: np.ndarray | None = None

    @property
    def is_timed(self) -> bool:
        """Whether the solution is needed at given times, so that the span of time may not be shortened."""
        return self.kept is not None

    def grid(self, nodes: int, steps: int | None) -> tuple[Grid, float]:
        """Returns a grid of this size, and the error of its cuts in space and time.

        The region is no wider than an error of `_CUT_ERROR / nodes²` at each edge needs, so it widens as `nodes` grows.
        """
        trial = self.pilot.grid
        allowed = _CUT_ERROR / nodes**2
        edges = np.empty(trial.is_cut.shape)
        is_cut = trial.is_cut.copy()
        times, timeline, error = self._step_times(steps or 1, allowed)
        # A running extreme's axis has no cut errors, and its edges stay unset. The builder derives it from the state's.
        for axis, (trial_nodes, errors) in enumerate(zip(trial.mesh.axes, self.cut_errors, strict=False)):
            # The errors fall towards each edge, so the nodes that would do as an edge form a run there. The second of
            # that run from the inside is taken.
            good_below = ((trial_nodes <= self.starts[:, axis].min()) & (errors[0] <= allowed)).sum()
            good_above = ((trial_nodes >= self.starts[:, axis].max()) & (errors[1] <= allowed)).sum()
            last = len(trial_nodes) - 1
            # For example, if nodes 0 to 4 would do as the lower edge, node 3 is taken, which leaves one cell as a
            # margin.
            low = max(good_below - 2, 0)
            high = last - max(good_above - 2, 0)
            is_cut[:, axis] |= [low > 0, high < last]
            error += errors[0, low] + errors[1, high]
            edges[:, axis] = trial_nodes[[low, high]]
        mesh = self.builder.mesh(self.gradings, edges, nodes)
        return Grid(trial.problem, mesh, is_cut, times, timeline, self.kept), error

    def has_a_far_payment(self) -> bool:
        """Returns whether a reward switches to paying far more, so far out that the pilot cannot tell how often.

        It compares the most that is paid where paths often go with the most that is paid up to twice as far out.

        An example is a terminal reward that pays a million times more above a level that few paths reach. All the
        meshes could then miss the same large part of the mean, so the estimator reports it as a fault.
        """
        trial = self.pilot.grid
        problem = trial.problem
        mesh = trial.mesh
        rewards = [problem.reward]
        if problem.terminal is not None:
            rewards.append(problem.terminal.draw)
        if problem.noise is None or not any(reward.is_piecewise and reward.follows_path for reward in rewards):
            return False

        # The near points are the nodes, clipped to the box that leaves out the share `_SELDOM` of the visits on each
        # side. The far points are twice as far from the mean of those.
        visited_ranges = [
            np.interp([_SELDOM, 1 - _SELDOM], marginal(self.pilot, axis).cumsum(), nodes)
            for axis, nodes in enumerate(mesh.axes)
        ]
        lowest_visited, highest_visited = np.transpose(visited_ranges)
        near_points = np.clip(mesh.points, lowest_visited, highest_visited)
        lowest_possible, highest_possible = np.where(trial.is_cut, OUTWARD[:, None] * np.inf, mesh.points[[0, -1]])
        # Only a cut edge can be passed. Beyond any other there are no states.
        far_points = np.clip(2 * near_points - near_points.mean(0), lowest_possible, highest_possible)
        return bool(0 < self._most_paid(near_points) < _NEAR_OVER_FAR * self._most_paid(far_points))

    def _most_paid(self, points: Float[np.ndarray, "point d"]) -> float:
        """Returns the largest reward rate at these points times a path's lifetime, plus the largest terminal reward."""
        trial = self.pilot.grid
        largest = np.zeros(2)
        for t in trial.times[:: len(trial.times) // 3 + 1]:  # at most three times
            table = tabulate(trial.problem, t, points)
            paid = np.nan_to_num(abs(np.array([table.reward, table.terminal])), posinf=0) * table.is_livable
            largest = np.maximum(largest, paid.max(-1))
        reward_rate, terminal = largest
        return reward_rate * self.pilot.lifetime + terminal

    def _step_times(self, steps: int, allowed: float) -> tuple[Float[np.ndarray, " time"], Timeline | None, float]:
        """Returns the ends of the time steps, their timeline, and the error of ending when they do.

        They end early, once both the mass that is left and what it could still be paid are below the `allowed` error,
        unless the solution is needed at given times. Each of those times is made the end of a step.
        """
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
            # At its last time a trial pays nothing more, and so shows no error. A slightly earlier time is read
            # instead.
            error = 0.0 if trial.reaches_horizon else errors[_LATE_TIME]
        timeline = trial.timeline.until(end)

        if self.kept is not None:
            # A time that is kept from just before a date is the start of that date's instant, and needs no new edge.
            # An instant is `2 * side_offset` long, as `step_times` makes it.
            sharp_times = timeline.times[timeline.is_sharp]
            instant_ends = self.kept[:, None] + 2 * timeline.side_offset
            begins_instant = (abs(instant_ends - sharp_times) < timeline.side_offset).any(-1)
            timeline, _ = timeline.split(self.kept[~begins_instant], 0)
            return step_times(timeline, steps, fewest=SLICES), timeline, error
        # Steps that grow cannot share factors, so they are used only if the chain changes and could not share them.
        growth = max(np.ptp(timeline.times) / self.pilot.lifetime, 1) if trial.is_changing else 1.0
        return step_times(timeline, steps, growth), timeline, error


def plan_grid(
    problem: FullProblem,
    starts: Float[np.ndarray, "start d"],
    times: Float[np.ndarray, " start"],
    kept: np.ndarray | None = None,
) -> GridPlan:
    """Returns the plan for paths that begin at these starts and times. The starts must be within all the boundaries.

    Each trial runs a pilot, and from it decides which edges must move out, how the next mesh is graded, and how long a
    span of time is needed. If the solution is to be `kept` at given times, the span stays as it is first chosen.
    """
    longest_span = np.inf if problem.horizon is None else float(problem.horizon) - float(problem.t0)
    lifetime = _guessed_lifetime(problem, starts[len(starts) // 2], longest_span)
    if longest_span < np.inf:
        span = longest_span
    elif problem.changes_in_time:
        span = _FIRST_LIFETIMES * lifetime
    else:
        span = 0.0  # the problem is stationary

    region = Region(problem, starts, lifetime)
    hull = region.edges.copy()
    builder = MeshBuilder(problem, region.centre, starts)
    gradings = [Grading(np.array([coordinate]), np.ones(1)) for coordinate in region.centre]
    must_grow = np.ones((2, problem.dimension), bool)
    settled_trials = 0
    for trial in range(_MOST_TRIALS):
        timeline, trial_times = _trial_times(problem, starts, span, longest_span)
        walls = builder.find_walls(timeline)
        region.grow(must_grow, walls)
        mesh, is_cut = _trial_mesh(problem, builder, region, gradings, walls)
        pilot = run_pilot(Grid(problem, mesh, is_cut, trial_times, timeline if span else None), starts, times)

        escapes = pilot.escapes()
        cut_errors = tuple(pilot.cut_errors(axis) for axis in range(problem.layout.size))
        must_grow = _edges_to_grow(problem, escapes, cut_errors, trial)
        # An edge that rests on a natural wall and must still grow shows that paths do pass that wall.
        region.pass_walls(must_grow)
        gradings = _gradings(pilot, hull, region.poles, _TRIAL_TAILS)
        tried_span = span
        if span and kept is None:
            span = _better_span(pilot, span, longest_span)

        is_settled = not must_grow.any() and span == tried_span
        settled_trials = settled_trials + 1 if is_settled else 0
        if settled_trials == _SETTLED_TRIALS:
            break
        # Discontinuities are sought once the region has settled. The next trial then has nodes on them, so the search
        # does not end at the first settled trial.
        if is_settled and trial < _MOST_TRIALS - 1:
            builder.find_discontinuities(mesh.axes)

    # With neither a horizon nor a discount, paths may rightly drift off for ever, and an escape stands for that.
    if (escapes > _MOST_ESCAPES).any() and not problem.is_open_ended:
        raise SolverError(
            "No region holds the paths: the state explodes, or runs off faster than the discount shrinks. "
            "End it earlier with a horizon or an Absorb."
        )
    gradings = _gradings(pilot, hull, region.poles, _FINAL_TAILS)
    return GridPlan(pilot, builder, tuple(gradings), cut_errors, starts, times, kept)


def follows_the_clocks(problem: FullProblem, mesh: Mesh, trial: Mesh) -> bool:
    """Returns whether the mesh meets every window and pulse in the components that keep time.

    On a grid such a component is an axis like any other, so a short window in it can fall between the points at which a
    cell is sampled. Beyond the mesh, it is the `trial` mesh that had to meet the window, since that decided where the
    mesh ends.

    A *clock* is a component with a constant drift and no noise, such as an age. A *window* is the stretch between two
    neighbouring readings at which a coefficient switches.
    """
    corners = trial.points[[0, -1], : problem.layout.size]
    clocks = find_clocks(problem, corners.mean(0, keepdims=True))
    if clocks is None:
        return True
    for axis in np.flatnonzero(clocks.is_clock).tolist():
        speed = clocks.velocity[axis]
        nodes = mesh.axes[axis]
        trial_nodes = trial.axes[axis]
        switches = _switches_of_clock(problem, corners, axis, speed)
        window_ends = switches[1:]
        is_in_mesh = (nodes[0] < window_ends) & (window_ends < nodes[-1])
        mesh_cells = np.interp(window_ends, nodes, np.gradient(nodes))
        trial_cells = np.interp(window_ends, trial_nodes, np.gradient(trial_nodes))
        is_narrow = abs(np.diff(switches)) < np.where(is_in_mesh, mesh_cells, trial_cells) / SAMPLES[problem.dimension]
        # A root at an edge is harmless.
        is_inner = (speed == 0) | ((trial_nodes[1] < window_ends) & (window_ends < trial_nodes[-2]))
        if (is_inner & is_narrow).any():
            return False
    return True


def _switches_of_clock(
    problem: FullProblem, corners: Float[np.ndarray, "2 d"], axis: int, speed: float
) -> Float[np.ndarray, " switch"]:
    """Returns the readings of a clock at which coefficients switch or turn, as it runs across the box of `corners`.

    The search for switches in time is run with the clocks and without them, and the times that only the first finds are
    the clock's. Its reading is then `start + speed * elapsed`.
    """
    start = corners.mean(0, keepdims=True)
    start[0, axis] = corners[1, axis] if speed < 0 else corners[0, axis]
    end_if_still = problem.horizon or problem.t0
    end = problem.t0 + np.ptp(corners[:, axis]) / abs(speed) if speed else end_if_still
    with_clocks = find_timeline(problem.between_dates(), end, start, with_clocks=True)
    without_clocks = find_timeline(problem.between_dates(), end, start, with_clocks=False)
    return start[0, axis] + speed * (np.setdiff1d(with_clocks.times, without_clocks.times) - problem.t0)


def _guessed_lifetime(problem: FullProblem, start: Float[np.ndarray, " d"], longest_span: float) -> float:
    """Returns a first guess at the time over which a path matters and its drift stays about the same.

    That is the shortest of `1 / discount rate`, `1 / |∂μᵢ/∂xᵢ|` and the time to the horizon, or 1 if all are infinite.
    """
    nudge = 1e-4 * np.where(start == 0, 1, abs(start))  # the step of a finite difference
    table = tabulate(problem, problem.t0, np.r_[start[None], start + np.diag(nudge)])
    stiffness = abs(np.diag(table.drift[1:] - table.drift[0]) / nudge).max()
    fastest_rate = np.nanmax([table.rate[0], stiffness, 1 / longest_span])
    return 1 / (fastest_rate or 1.0)


def _trial_times(
    problem: FullProblem, starts: Float[np.ndarray, "start d"], span: float, longest_span: float
) -> tuple[Timeline, Float[np.ndarray, " time"]]:
    """Returns the timeline of a trial over this span, and the ends of its steps. A span of 0 has no steps."""
    t0 = float(problem.t0)
    # The horizon itself is used where it is meant, since `t0 + span` could differ from it by rounding.
    end = problem.horizon if problem.horizon is not None and span == longest_span else t0 + span
    timeline = grid_timeline(problem, end, starts)
    if not span:
        return timeline, np.array([t0])
    steps = _PILOT_STEPS[problem.dimension]
    return timeline, step_times(timeline, steps, fewest=steps)


def _trial_mesh(
    problem: FullProblem,
    builder: MeshBuilder,
    region: Region,
    gradings: list[Grading],
    walls: Float[np.ndarray, "2 d"],
) -> tuple[Mesh, Bool[np.ndarray, "2 d"]]:
    """Returns a trial mesh over the region, and which of its edges are cuts because they stop short of the walls."""
    extended = list(map(_extended, gradings, region.edges.T, region.poles.T))
    is_cut = OUTWARD[:, None] * region.edges < OUTWARD[:, None] * walls
    is_cut[:, problem.layout.size :] = False  # a running extreme's axis follows that of the state
    return builder.mesh(extended, region.edges, _PILOT_NODES[problem.dimension]), is_cut


def _edges_to_grow(
    problem: FullProblem, escapes: Float[np.ndarray, "2 d"], cut_errors: tuple[np.ndarray, ...], trial: int
) -> Bool[np.ndarray, "2 d"]:
    """Returns which edges of this trial's mesh are reached too often, or cause too great an error.

    In an open-ended problem, paths may drift off for good, so the escapes never become rare however wide the region is.
    After `_TRIALS_BY_ESCAPES` trials only their cost counts there.
    """
    at_edges = np.zeros((2, problem.dimension))
    for axis, errors in enumerate(cut_errors):
        at_edges[:, axis] = errors[0, 0], errors[1, -1]
    if not problem.is_open_ended or trial < _TRIALS_BY_ESCAPES:
        at_edges = np.maximum(at_edges, escapes)
    is_risk_of_ruin = bool(problem.jumps) and problem.is_open_ended
    return at_edges > (_ROUNDING if is_risk_of_ruin else _NEGLIGIBLE[problem.dimension])


def _is_over(pilot: Pilot, allowed: float) -> Bool[np.ndarray, " time"]:
    """Returns, for each time, whether both the share of mass that is left and the error of ignoring it are small."""
    mass = pilot.present.sum(-1)
    return (mass < allowed * pilot.present[0].sum()) & (pilot.late_errors() < allowed)


def _better_span(pilot: Pilot, span: float, longest_span: float) -> float:
    """Returns the span of time for the next trial.

    It is three times as long if the paths outlast this one. If they are over within 40% of it, it is half as long
    again as they last. Otherwise it stays, so that the search can settle. The factors are empirical.
    """
    is_over = _is_over(pilot, _OVER)
    if not is_over[_LATE_TIME]:
        return min(3 * span, longest_span)
    share_needed = is_over.argmax() / (len(is_over) - 1)
    return 1.5 * span * share_needed if share_needed < 0.4 else span


def _extended(grading: Grading, ends: Float[np.ndarray, " 2"], poles: Float[np.ndarray, " 2"]) -> Grading:
    """Returns the grading continued to these ends, with cells that grow steadily or that shrink towards a pole."""
    knots = np.union1d(grading.knots, ends)
    if len(grading.knots) == 1:  # there has been no trial yet, so the mesh is even
        spacing = np.full(len(knots), np.ptp(ends))
    else:
        distance_beyond = abs(knots - np.clip(knots, grading.knots[0], grading.knots[-1]))
        spacing = np.interp(knots, grading.knots, grading.spacing) + _EXTENSION_SLOPE * distance_beyond
    return _refined_at_poles(Grading(knots, spacing), poles)


def _refined_at_poles(grading: Grading, poles: Float[np.ndarray, " 2"]) -> Grading:
    """Returns the grading with its spacing held in proportion to the distance from the nearer pole.

    A pole is a wall at which a coefficient is not finite (see `Region.poles`), so the solution changes ever faster
    towards it. A side with none has an infinite entry, which changes nothing.
    """
    distance = abs(grading.knots[:, None] - poles).min(-1)
    return Grading(grading.knots, np.minimum(grading.spacing, _STEEPEST * distance))


def _gradings(
    pilot: Pilot, hull: Float[np.ndarray, "2 d"], poles: Float[np.ndarray, "2 d"], tails: float
) -> list[Grading]:
    """Returns a grading for each axis, from the pilot's visits. `hull` is the smallest box that holds the starts."""
    return [
        _refined_at_poles(_grading(nodes, marginal(pilot, axis), hull[:, axis], tails), poles[:, axis])
        for axis, nodes in enumerate(pilot.grid.mesh.axes)
    ]


def _grading(
    nodes: Float[np.ndarray, " node"], visits: Float[np.ndarray, " node"], hull: Float[np.ndarray, " 2"], tails: float
) -> Grading:
    """Returns a grading whose nodes are mostly even in the normal score of the visits.

    No change of the state's coordinate alters that score, so geometric Brownian motion gets a logarithmic mesh.

    Args:
        nodes: The nodes of one axis of the trial mesh.
        visits: The share of the visits at each.
        hull: The range of the starts along the axis.
        tails: The weight of scores far out, where a score of 0 has the weight 1.
    """
    # Each node's visits are split between the cells beside it. `below` and `above` are the shares on each side of a
    # node, and its normal score is `Φ⁻¹(below / (below + above))`.
    in_cells = (visits[1:] + visits[:-1]) / 2
    in_cells[[0, -1]] += visits[[0, -1]] / 2
    below = np.r_[0, np.cumsum(in_cells)]
    above = np.r_[np.cumsum(in_cells[::-1])[::-1], 0]
    core = np.r_[hull, np.interp(_CORE_LEVELS, below, nodes)]

    # Beside an edge that paths reach, the scores would crowd without end, though solutions stay smooth there. So the
    # visits within a margin of each edge are counted again, as if they were beyond it.
    margin = np.ptp(core) / 8
    # The floor keeps the scores finite. The cap and the margin's eighth are empirical.
    below += np.clip(np.interp(nodes[0] + margin, nodes, below), 1e-14, 0.15)
    above += np.clip(np.interp(nodes[-1] - margin, nodes, above), 1e-14, 0.15)
    # Each score comes from the smaller tail, which has not lost its digits.
    scores = np.where(below < above, ndtri(below / (below + above)), -ndtri(above / (below + above)))

    middle_scores = (scores[1:] + scores[:-1]) / 2
    # The weight falls from 1 to `tails` as a Gaussian in the score, with a standard deviation of 2.
    by_score = np.maximum(np.diff(scores), 0) * (tails + (1 - tails) * np.exp(-(middle_scores**2) / 8))
    by_length = np.diff(np.clip(nodes, core.min(), core.max()))
    # Each cell's share of the nodes has three parts. The first follows the score. The second is even over the core,
    # which holds every start however few visits it has. The third keeps every share above 0, for the logarithm below.
    shares = (
        by_score / (by_score.sum() or 1)
        + _CORE_WEIGHT * by_length / (by_length.sum() or 1)
        + _FLOOR_WEIGHT / len(by_length)
    )

    # The visits peak at a start, where solutions are smooth too, so the density of nodes is smoothed.
    log_density = np.log(shares / np.diff(nodes))
    density = np.exp(scipy.ndimage.gaussian_filter1d(log_density, len(nodes) / _SMOOTHING, mode="nearest"))
    return Grading.sharing(nodes, density * np.diff(nodes), _STEEPEST)
