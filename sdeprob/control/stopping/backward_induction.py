"""The best stopping rule in one or two dimensions, from the obstacle problem on a mesh.

Where a right to stop at any time pays `g`, the value solves `max(∂v/∂t + (L - β) v + r, g - v) = 0`. On a date of a
right, it is the larger of that right's reward and the continuation value.

A *right* is one `Stop` of the model. The problem is solved on the *mesh*, and the rule is then tabulated on a *lattice*
(`tables.py`), in which paths find their cell with no search. An *instant* is a very short step that ends on a date, or
on a time at which a coefficient switches. The *dual bound* is an upper bound on the best value, by simulation, against
which the rule is checked. It needs the continuation values at finitely many times.
"""

import dataclasses
import functools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import OnProgress, no_progress
from sdeprob.control.state_grid import visited_box
from sdeprob.control.stopping.bounds import best_reward
from sdeprob.control.stopping.exercise_boundary import distances_on_a_line, distances_on_a_plane
from sdeprob.control.stopping.problem import JUST_BEFORE, SolvedRule, StoppingProblem, at_states
from sdeprob.control.stopping.tables import Lattice, Opening, TableRule
from sdeprob.errors import SolverError
from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.marching import Factors, Grid, factorised, income, stage_times
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.planning import GridPlan, plan_grid
from sdeprob.pde.sdirk import GAMMA, sdirk2_step
from sdeprob.pde.starts import place
from sdeprob.pde.time_steps import step_times
from sdeprob.problem.build import builder_of
from sdeprob.problem.feedback import View
from sdeprob.problem.tracing import Point
from sdeprob.solvers.hjb.mean import MeanTable

# These sizes are for an effort of 1, by dimension.
_MESH_NODES = {1: 1001, 2: 121}  # along each axis
_LATTICE_NODES = {1: 1025, 2: 129}  # along each axis of the rule's tables
_STEPS = {1: 256, 2: 48}  # up to a horizon
_ENDLESS_STRETCH = 4  # the factor on the number of steps, and of the dual bound's dates, where a problem has no end
_DENSE_NODES = 401  # in place of `_MESH_NODES`, where jumps of random size make the matrix dense
_FEWEST_NODES = 24  # along each axis, however low the effort
_FEWEST_STEPS = 4  # however low the effort, so that a quarter of them is still a step

# These are shares of the paths' visits, which lie beyond each side of a box.
_BEYOND_MESH = {1: 1e-8, 2: 1e-5}  # by dimension
_BEYOND_CORE = 0.16  # so the lattice's width is about two standard deviations
_BEYOND_COVERED = {1: 1e-5, 2: 1e-3}  # by dimension
_BEYOND_PLOT = 0.002
_BEYOND_ENDLESS_PLOT = 0.03  # where there is no horizon

_CHECKS = 24  # the times at which the dual bound looks at a right to stop at any time
_TIE = 1e-9  # a gain from stopping below this share of the values' size is no reason to stop
_ROUNDING = 1e-13  # the relative gain that policy iteration takes for rounding


class MeshPlan(NamedTuple):
    """The region that paths cover if they never stop, from which a mesh of any size can be made.

    The rule is not known yet, and under any rule a path is the first part of one that never stops.
    """

    plan: GridPlan
    edges: Float[np.ndarray, "2 d"]

    @classmethod
    def of(cls, stopping: StoppingProblem, others: Float[np.ndarray, "start d"] | None) -> "MeshPlan":
        """Returns the plan for paths from `x0` and from these other starts."""
        plan = _plan_without_stopping(stopping, others)
        return cls(plan, visited_box(plan.pilot, _BEYOND_MESH[stopping.task.problem.dimension], spare_nodes=3))

    @property
    def is_cut(self) -> Bool[np.ndarray, "2 d"]:
        """Marks the edges that the true state can pass, as it can one that was moved in from the pilot's mesh."""
        grid = self.plan.pilot.grid
        return grid.is_cut | (self.edges != grid.mesh.points[[0, -1]])

    def mesh(self, nodes: int) -> Mesh:
        return self.plan.builder.mesh(self.plan.gradings, self.edges, nodes)


class _StoppingLayout(NamedTuple):
    """Where the problem is solved, where the rule is tabulated, and where a plot shows it.

    Attributes:
        nodes: The number that the mesh was given along each axis.
        covered: The box of starts that are far enough inside the mesh for the rule to hold.
    """

    plan: MeshPlan
    nodes: int
    mesh: Mesh
    lattice: Lattice
    view: View
    covered: Float[np.ndarray, "2 d"]


class _Snapshot(NamedTuple):
    """The solution at one time, at the nodes of the mesh.

    Attributes:
        continuation: The value if no right is used on a date at `t`.
        used: At the start of a step, the right to stop at any time that is used at each node, or -1. On a date it is
            `None`.
    """

    t: float
    continuation: Float[np.ndarray, " node"]
    used: Int[np.ndarray, " node"] | None


def on_a_grid(
    stopping: StoppingProblem, over: Float[np.ndarray, "2 d"] | None, effort: float, report: OnProgress
) -> SolvedRule:
    """Returns the best rule, with its continuation values at the times at which the dual bound looks."""
    problem = stopping.dated
    dates, is_due = stopping.decision_dates()
    layout = _lay_out(stopping, over, effort)
    stretch = _ENDLESS_STRETCH if problem.horizon is None else 1
    steps = max(round(effort * _STEPS[problem.dimension] * stretch), _FEWEST_STEPS)
    if stopping.is_stationary:
        grid = Grid(problem, layout.mesh, layout.plan.is_cut, np.array([problem.t0], float))
        snapshots = [_solve_stationary(stopping, grid)]
        # The discount makes late times matter less, so they are looked at less often.
        checks = problem.t0 + stopping.span * np.linspace(0, 1, _ENDLESS_STRETCH * _CHECKS + 1)[1:] ** 2
    else:
        snapshots = list(_solve_in_time(stopping, layout.mesh, layout.plan.is_cut, steps, report))[::-1]
        checks = np.zeros(0)
        if stopping.is_anytime.any():
            # The dual bound needs finitely many times, so a few evenly spread steps stand for all.
            starts = np.array([snapshot.t for snapshot in snapshots if snapshot.used is not None])
            checks = starts[np.linspace(0, len(starts) - 1, _CHECKS + 1).astype(int)[1:]]

    to_lattice = layout.mesh.interpolation(layout.lattice.points, 2)
    rule = _table_rule(stopping, layout, snapshots, to_lattice, dates, is_due)

    bound_times = np.union1d(dates, checks[checks > problem.t0])
    # A right to stop at any time is open at all of the bound's times, and any other only on its own dates.
    is_due_for_bound = np.tile(stopping.is_anytime, (len(bound_times), 1))
    is_due_for_bound[np.searchsorted(bound_times, dates)] |= is_due
    tables = _continuation_tables(snapshots, to_lattice, bound_times)

    def continuation(date: int, states: np.ndarray) -> np.ndarray:
        (values,) = at_states(_read_table, (layout.lattice, tables[date]), states)
        return values

    @functools.cache
    def grid_value() -> tuple[float, float]:
        start = np.asarray(stopping.task.starts)
        value = _values_at(stopping, layout.mesh, layout.plan, snapshots[0], start)
        halved, quartered = (
            best_values(stopping, layout.plan, layout.nodes // by, steps // by, start) for by in (2, 4)
        )
        # The error is taken to be of first order, as it is where the value meets a jump or a ridge of the reward. Two
        # levels can agree by chance there, so the change before counts too.
        return float(value[0]), float(max(abs(value - halved)[0], abs(halved - quartered)[0] / 4))

    return SolvedRule(rule, bound_times, is_due_for_bound, continuation, layout.covered, grid_value=grid_value)


def best_values(
    stopping: StoppingProblem, plan: MeshPlan, nodes: int, steps: int, starts: Float[np.ndarray, "start d"]
) -> Float[np.ndarray, " start"]:
    """Returns the best mean return from each start at `t0`, on a mesh of so many nodes along each axis."""
    problem = stopping.dated
    mesh = plan.mesh(nodes)
    if stopping.is_stationary:
        snapshot = _solve_stationary(stopping, Grid(problem, mesh, plan.is_cut, np.array([problem.t0], float)))
    else:
        (snapshot,) = deque(_solve_in_time(stopping, mesh, plan.is_cut, steps, no_progress), maxlen=1)
    return _values_at(stopping, mesh, plan, snapshot, starts)


def _values_at(
    stopping: StoppingProblem, mesh: Mesh, plan: MeshPlan, snapshot: _Snapshot, starts: Float[np.ndarray, "start d"]
) -> Float[np.ndarray, " start"]:
    """Returns the best mean return from each start, given the solution at `t0`."""
    problem = stopping.dated
    t0 = float(problem.t0)
    at_start = Grid(problem, mesh, plan.is_cut, np.array([t0]))
    values = MeanTable(problem, at_start, snapshot.continuation[None]).at(starts, t0)
    # Interpolation falls short on a ridge of the reward, where stopping at once is often best.
    placed = place(problem, starts, np.full(len(starts), t0))
    at_once = placed.paid + best_reward(stopping, t0, stopping.is_anytime, placed.points)
    return np.where(placed.ending < 0, np.maximum(values, at_once), values)


def _lay_out(stopping: StoppingProblem, over: Float[np.ndarray, "2 d"] | None, effort: float) -> _StoppingLayout:
    """Returns a mesh, a lattice and a view that cover the paths that never stop."""
    problem = stopping.task.problem
    plan = MeshPlan.of(stopping, over)
    pilot = plan.plan.pilot

    is_dense = any(jump.size.is_random for jump in problem.jumps)
    nodes = _DENSE_NODES if is_dense else _MESH_NODES[problem.dimension]
    nodes = max(round(effort * nodes), _FEWEST_NODES)
    mesh = plan.mesh(nodes)

    core = visited_box(pilot, _BEYOND_CORE, spare_nodes=1)
    count = max(round(effort * _LATTICE_NODES[problem.dimension]), _FEWEST_NODES)
    lattice = Lattice(core.mean(0), np.ptp(core, axis=0), mesh.points[[0, -1]], count)

    if problem.horizon is not None:
        shown = visited_box(pilot, _BEYOND_PLOT, spare_nodes=1)
        last_shown = stopping.timeline.times[-1]
    else:
        shown = visited_box(pilot, _BEYOND_ENDLESS_PLOT, spare_nodes=1)
        last_shown = problem.t0 + stopping.span / 5
    centre = tabulate(problem, problem.t0, stopping.task.starts).flat[0]
    view = View(problem.layout, centre, shown, problem.t0, np.asarray(last_shown))
    # Beyond an edge that paths cannot pass, a start has ended or is pushed back in, whatever the rule.
    covered = visited_box(pilot, _BEYOND_COVERED[problem.dimension], spare_nodes=1)
    covered = np.where(plan.is_cut, covered, [[-np.inf], [np.inf]])
    return _StoppingLayout(plan, nodes, mesh, lattice, view, covered)


def _plan_without_stopping(stopping: StoppingProblem, over: Float[np.ndarray, "2 d"] | None) -> GridPlan:
    """Returns the plan of a grid for paths that never stop, from `x0` and from the corners of `over`.

    The plan refines the mesh where the return depends on the state. So unless the running reward does, the paths are
    paid the first right's reward in its place.
    """
    problem = stopping.task.problem
    reward = problem.reward
    if not reward.follows_path:
        argument, stop = next(iter(stopping.model._stops.items()))
        reward = builder_of(stopping.model).traced(argument, stop.reward, is_reward=True)

    starts = stopping.task.starts if over is None else np.r_[stopping.task.starts, over]
    placed = place(problem, np.asarray(starts, float), np.full(len(starts), problem.t0))
    if (placed.ending >= 0).all():
        raise SolverError("Every start is beyond an Absorb, so there is nothing to decide: change x0.")
    live_starts = placed.points[placed.ending < 0]
    return plan_grid(dataclasses.replace(problem, reward=reward), live_starts, np.full(len(live_starts), problem.t0))


def _solve_stationary(stopping: StoppingProblem, grid: Grid) -> _Snapshot:
    """Returns the solution of `max((L - β) v + r, g - v) = 0`, by policy iteration on the set of nodes that stop.

    Each iteration moves the exercise boundary by at least a node, which bounds their number. Policy iteration
    converges on a monotone chain, so that kind is used. If the set is still changing at the limit, the last one stands.
    """
    t = grid.times[0]
    chain = grid.chain(t, monotone=True)
    obstacle, best_right = _obstacle(stopping, grid, t, stopping.is_anytime)
    matrix = sparse.csr_array(sparse.diags_array(chain.rate) - chain.generator)
    source = income(chain)
    stops = np.zeros(len(obstacle), bool)
    for _ in range(4 * max(grid.mesh.shape)):
        # A node that stops has the equation `v = g`, and any other has `(β - L) v = r`.
        system = sparse.diags_array((~stops).astype(float)) @ matrix + sparse.diags_array(stops.astype(float))
        values = factorised(system).solve(np.where(stops, obstacle, source))
        # This is each node's value if it alone were to go on: its row of `(β - L) v = r`, solved with the other nodes'
        # values fixed. At a node that stops, `values` itself is just the obstacle, and could never release that node.
        continuation = values + (source - matrix @ values) / matrix.diagonal()
        previous = stops
        stops = obstacle - continuation > _ROUNDING * abs(continuation)
        if (stops == previous).all():
            break
    return _Snapshot(t, values, np.where(stops, best_right, -1))


def _solve_in_time(
    stopping: StoppingProblem, mesh: Mesh, is_cut: Bool[np.ndarray, "2 d"], steps: int, report: OnProgress
) -> Iterator[_Snapshot]:
    """Yields the solution on each date and at the start of each of about so many steps, backwards in time."""
    problem = stopping.dated
    dates, is_due = stopping.decision_dates()
    timeline, date_indices = stopping.timeline.split(dates)
    # An instant lasts two of the timeline's offsets, so there are none if that is 0.
    timeline = timeline._replace(is_sharp=timeline.is_sharp & (timeline.side_offset > 0))
    # Each piece gets at least `steps / fewest` steps. That is 4, or fewer if they would add over `2 * steps` in all.
    times = step_times(timeline, steps, fewest=max(steps / 4, timeline.pieces / 2))
    grid = Grid(problem, mesh, is_cut, times, timeline if timeline.side_offset else None)

    due_by_date = dict(zip(timeline.times[date_indices], is_due, strict=True))
    for snapshot in _march(stopping, grid, due_by_date):
        yield snapshot
        if snapshot.used is not None:
            report(1 / len(times))


def _march(stopping: StoppingProblem, grid: Grid, due_by_date: dict[float, np.ndarray]) -> Iterator[_Snapshot]:
    """Yields the solution backwards in time. `due_by_date` marks, for each date, the rights that may be used on it.

    On a date the model's own events happen first, and a right is then used at the state that they leave. Backwards in
    time, the obstacle therefore comes before the date's map. The date's snapshot is taken before the obstacle, since
    the rule compares each reward with the value of going on.
    """
    values = grid.final().mean()
    final_continuation = _terminal_at_nodes(grid, values)
    stepper = _ObstacleStepper(stopping, grid)
    for late, early, length in grid.steps():
        if late in due_by_date:
            yield _Snapshot(late, final_continuation if late == grid.times[-1] else values, None)
            obstacle, _ = _obstacle(stopping, grid, late, due_by_date[late])
            values = np.maximum(values, obstacle)
            stepper.reset()
        # `Grid.steps` gives an instant the length 0, and only the model's own dated events act in it.
        if length:
            values, used = stepper.step_back(values, late, early, length)
            yield _Snapshot(early, values, used)
        elif (date_map := grid.date_map(late)) is not None:
            values = date_map.mean(values)


def _terminal_at_nodes(grid: Grid, cell_means: Float[np.ndarray, " node"]) -> Float[np.ndarray, " node"]:
    """Returns what the horizon pays exactly at each node, where that is known, and elsewhere its mean over the cell.

    A cell's mean is the better value to march from. But beside a right's reward, it would make a gain out of a tie.
    """
    terminal = grid.problem.terminal
    if terminal is None or terminal.is_random or not grid.reaches_horizon:
        return cell_means
    at_nodes = tabulate(grid.problem, grid.times[-1], grid.mesh.points).terminal
    return np.where(np.isfinite(at_nodes), at_nodes, cell_means)


class _ObstacleStepper:
    """Takes SDIRK2 steps of the obstacle problem, by operator splitting (Ikonen and Toivanen, 2004).

    Each stage solves the linear equation with the last multiplier as a further source. It then lifts the values onto
    the obstacle, and updates the multiplier. The matrix does not depend on where paths stop, so steps share factors.

    The *obstacle* is the best reward for stopping, below which no value may fall. The *multiplier* is the Lagrange
    multiplier of that constraint, and is 0 where paths go on.
    """

    def __init__(self, stopping: StoppingProblem, grid: Grid):
        self._stopping = stopping
        self._grid = grid
        self._factors = Factors()
        self._multiplier = np.zeros(grid.mesh.size)  # the rate at which the obstacle holds each node's value up
        self._is_changing = grid.is_changing or any(payment.draw.reads("t") for payment in stopping.payments)
        self._lasting_obstacle = _obstacle(stopping, grid, grid.times[0], stopping.is_anytime)  # if it is not changing

    def reset(self) -> None:
        """Forgets the multiplier, as is needed once a date has changed the values."""
        self._multiplier = np.zeros(self._grid.mesh.size)

    def step_back(
        self, later: Float[np.ndarray, " node"], late: float, early: float, length: float
    ) -> tuple[Float[np.ndarray, " node"], Int[np.ndarray, " node"]]:
        """Returns the values at `early` from those at `late`, and the right that each node uses then, or -1.

        With the obstacle `g`, the last multiplier `λ` and the new one `λ'`, each stage solves

            (shift + β - L) linear = shift source + r + λ,
            shift (values - linear) = λ' - λ,  with values >= g, λ' >= 0 and λ' (values - g) = 0.

        The second line is solved node by node. With `λ' = 0` it gives `continuation = linear - λ / shift`, and the
        values are the larger of that and `g`.
        """
        stopping = self._stopping
        shift = 1 / (GAMMA * length)
        times = stage_times(late, early)
        # A right to stop at any time has a date a moment before each instant. In the short step after that date it is
        # closed, or the continuation value would include stopping, and the two would tie.
        is_long = length > 2 * JUST_BEFORE * stopping.span
        used = np.full(len(later), -1)

        def solve_stage(stage: int, source: np.ndarray) -> np.ndarray:
            nonlocal used
            chain = self._grid.chain(times[stage])
            if is_long and not self._is_changing:
                obstacle, best_right = self._lasting_obstacle
            else:
                t = self._grid.just_after(times[stage])  # a reward may switch at the step's start
                obstacle, best_right = _obstacle(stopping, self._grid, t, stopping.is_anytime & is_long)
            rewards = income(chain)
            right_side = shift * source + rewards + self._multiplier
            linear = self._factors.solve(chain.generator, shift + chain.rate, right_side)
            continuation = linear - self._multiplier / shift
            if later.min() >= 0 and rewards.min() >= 0:
                # The scheme can undershoot, and a right that pays 0 would then look worth using.
                continuation = np.maximum(continuation, 0)

            values = np.maximum(continuation, obstacle)
            self._multiplier = np.where(obstacle > continuation, self._multiplier + shift * (values - linear), 0)
            # The second stage is the one that ends at `early`.
            if stage == 1:
                stops = obstacle - continuation > _TIE * (abs(obstacle) + abs(values).mean())
                used = np.where(stops, best_right, -1)
            return values

        values = sdirk2_step(solve_stage, later)
        return values, used


def _obstacle(
    stopping: StoppingProblem, grid: Grid, t: float, is_open: Bool[np.ndarray, " right"]
) -> tuple[Float[np.ndarray, " node"], Int[np.ndarray, " node"]]:
    """Returns, for each node, the most that any open right pays at time `t`, and which right that is.

    It is minus infinity where no right is open, or where paths have ended.
    """
    if not is_open.any():
        return np.full(grid.mesh.size, -np.inf), np.zeros(grid.mesh.size, int)
    is_usable = is_open & grid.chain(t).is_free[:, None]
    rewards = np.where(is_usable, stopping.rewards(t, grid.mesh.points), -np.inf)
    return rewards.max(1), rewards.argmax(1)


def _table_rule(
    stopping: StoppingProblem,
    layout: _StoppingLayout,
    snapshots: list[_Snapshot],
    to_lattice: sparse.csr_array,
    dates: Float[np.ndarray, " date"],
    is_due: Bool[np.ndarray, "date right"],
) -> TableRule:
    """Returns the solution as a rule. `to_lattice` interpolates from the mesh's nodes to the lattice's."""
    continuation = np.zeros((1, 1))  # with no dates it is never read
    if len(dates):
        # A steady problem needs one row. The first date is the furthest from the time at which the solve was cut off.
        continuation = _continuation_tables(snapshots, to_lattice, dates[:1] if stopping.is_steady else dates)

    # Only a right to stop at any time needs its exercise boundary at every step.
    steps = [snapshot for snapshot in snapshots if snapshot.used is not None] if stopping.is_anytime.any() else []
    starts = np.array([step.t for step in steps])
    # The axes of `distances` are [right, step, point of the lattice].
    distances = [[_distances(stopping, layout, step, right) for step in steps] for right in range(is_due.shape[1])]

    # The boundary may jump at a date or a switch, so the row before one does not blend into the next.
    breaks = np.union1d(stopping.timeline.times[stopping.timeline.is_sharp], dates)
    breaks_passed = np.searchsorted(breaks, starts, "right")
    lengths = np.diff(starts, append=np.inf)
    lengths[np.diff(breaks_passed, append=0) != 0] = np.inf

    # The values' size only scales the margin for ties, so it is read roughly: at the view's corners, at a few times.
    at_corners = layout.mesh.interpolation(np.asarray(layout.view.region), 2)
    size = max(abs(at_corners @ snapshot.continuation).max() for snapshot in snapshots[:: len(snapshots) // 4 + 1])
    rule = TableRule(
        layout.view,
        **stopping.rule_fields(dates, is_due, is_watched=True),
        lattice=layout.lattice,
        continuation=continuation,
        tie=np.asarray(_TIE * size),
        starts=starts,
        lengths=lengths,
        distances=np.ravel(distances),
    )
    if not steps:
        return rule
    # The region where a rule stops may be as thin as a ridge of the reward, and so be lost between the nodes.
    at_start = dataclasses.replace(
        rule, opening=Opening(to_lattice @ steps[0].continuation, starts[0] + JUST_BEFORE * stopping.span)
    )
    point = Point(starts[0], np.asarray(layout.view.centre))
    is_lost = (np.asarray(at_start._depths(point)) > 0) & (np.asarray(rule._depths(point)) <= 0)
    return at_start if (is_lost & stopping.is_anytime).any() else rule


def _distances(
    stopping: StoppingProblem, layout: _StoppingLayout, step: _Snapshot, right: int
) -> Float[np.ndarray, " point"]:
    """Returns the signed distance from each point of the lattice to where a right is used, at a step's start."""
    mesh = layout.mesh
    stops = np.asarray(step.used) == right
    may_jump = stopping.payments[right].draw.may_jump_on_paths
    if len(mesh.axes) > 1:
        return distances_on_a_plane(mesh, layout.lattice, stops, may_jump)

    def reward(states: np.ndarray) -> np.ndarray:
        return stopping.rewards(step.t + stopping.timeline.side_offset, states)[:, right]

    premium = step.continuation - reward(mesh.points)
    return distances_on_a_line(mesh, layout.lattice, stops, premium, reward if may_jump else None)


def _continuation_tables(
    snapshots: list[_Snapshot], to_lattice: sparse.csr_array, times: Float[np.ndarray, " time"]
) -> Float[np.ndarray, "time node"]:
    """Returns the continuation value on the lattice, from the snapshot that is nearest to each time.

    Of two snapshots at one time it takes the first, which on a date is the one that leaves that date's rights out.
    """
    snapshot_times = np.array([snapshot.t for snapshot in snapshots])
    nearest = [snapshots[abs(snapshot_times - t).argmin()] for t in times]
    return np.array([to_lattice @ snapshot.continuation for snapshot in nearest]).reshape(len(times), -1)


def _read_table(lattice_and_table: tuple[Lattice, Array], state: Float[Array, " d"]) -> tuple[jax.Array]:
    """Returns a table of one row at a state, in the form that `at_states` takes."""
    lattice, table = lattice_and_table
    return (lattice.read(table, 0, state),)
