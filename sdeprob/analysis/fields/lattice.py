"""Solving for the laws at a lattice of times and starts that is fine enough to interpolate, in one or two dimensions.

A solver on a grid solves once, and can then be read anywhere, so the lattice is refined where it interpolates badly.
Any other solver starts afresh at each time, from a lattice that stays as it is. The lattice has a node on each *break*,
which is a time or a place across which the law may not be smooth.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.refinement import Measured, refine
from sdeprob.accuracy.solution import Solution, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.accuracy.solving import Outcome
from sdeprob.analysis.fields.field import SolvedField
from sdeprob.analysis.fields.table import LawTable
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import concatenated, padded, relative, wasserstein
from sdeprob.pde.marching import SLICES
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.mesh_builder import MeshBuilder
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.solvers import choice
from sdeprob.solvers.grid_estimator import GridEstimator

_SOLVER_SHARE = 0.7  # of the tolerance; interpolation has the rest
_INTERPOLATION_MARGIN = 0.7  # refinement aims at this share of that rest, since it tests only some points
_FIRST_NODES = {1: 17, 2: 7}  # along each axis of the state, by dimension
_MOST_NODES = {1: 160, 2: 26}  # to which refinement may bring that axis
_MOST_HALVINGS = 4  # of any one interval between nodes
_MOST_PIECES = 64  # of a timeline whose breakpoints all get nodes
_CHECKED_SHARES = np.array([0, 0.25, 0.5, 0.75])  # of the way to the horizon, at which the tolerance is met
_BESIDE_A_BREAK = 1e-9  # of the region's width: the distance from a break to the nodes for its one-sided limits
_NEGLIGIBLE_GAP = 1e-6  # of an axis or of its spacing: nodes that are so close are the two sides of one break
_FINE_TOL = 0.004  # below this tolerance, the laws are stored in more cells

_Axes = list[np.ndarray]  # for each axis, its nodes in increasing order


class TimeAxis(NamedTuple):
    """The times of a lattice. The law jumps on a date, so there is a time just before each date as well as one on it.

    Attributes:
        times: The nodes, from `t0` to the horizon. With no horizon there is `t0` alone.
        breaks: The times across which no law is interpolated.
        restarts: For each of `times`, the time from which to restart paths. Just before a date it is a little earlier
            still, so that rounding cannot make the paths miss that date.
        warning: Why only the first time can be trusted, if that is so.
    """

    times: Float[np.ndarray, " time"]
    breaks: np.ndarray
    restarts: Float[np.ndarray, " time"]
    warning: str | None = None

    @classmethod
    def of(cls, problem: FullProblem, over: Float[np.ndarray, "2 d"], slices: int) -> "TimeAxis":
        """Returns the axis with so many equal intervals, and with further nodes for the problem's breakpoints."""
        if problem.horizon is None or problem.horizon == problem.t0:
            only_t0 = np.array([problem.t0], float)
            return cls(only_t0, breaks=np.zeros(0), restarts=only_t0)
        even_times = np.linspace(problem.t0, problem.horizon, slices + 1)
        timeline = find_timeline(problem, problem.horizon, over)
        if timeline.pieces > _MOST_PIECES:
            warning = (
                f"It holds later times for up to {_MOST_PIECES} dates, switches and turns in time, and there are "
                f"{timeline.pieces}. Only t0 can be trusted: for another t, list the dates and solve "
                "model.replace(t0=t)."
            )
            return cls(even_times, breaks=np.zeros(0), restarts=even_times, warning=warning)

        # A grid's step across a date begins this long before it. See `pde.time_steps.step_times`.
        before_dates = timeline.times[timeline.is_date] - 2 * timeline.side_offset
        times = even_times
        # A timeline of one piece still has a date if that falls on the horizon.
        if timeline.pieces > 1 or len(before_dates):
            times = with_breaks(even_times, np.r_[timeline.times, before_dates])
        breaks = np.r_[timeline.times[timeline.is_sharp], before_dates]

        # Times within a schedule's `rounding` of a date count as that date, and a path that starts on a date has
        # already passed it. For dates in float32 that reaches past `before_dates`, so restarts keep further away.
        relative_rounding = max((schedule.rounding for schedule in problem.schedules), default=0)
        clearance = 4 * relative_rounding * np.abs(even_times).max()
        restarts = np.where(np.isin(times, before_dates), times - clearance, times)
        return cls(times, breaks, np.maximum(restarts, problem.t0))

    @property
    def checked(self) -> np.ndarray:
        """The times at which the tolerance is met, which are those nearest to `_CHECKED_SHARES` of the span.

        None of them is just before a date, where a law may jump with the state too.
        """
        gaps_to_next = np.diff(self.times, append=np.inf)
        candidates = self.times[gaps_to_next > _NEGLIGIBLE_GAP * np.ptp(self.times)]
        elapsed = candidates - candidates[0]
        nearest = np.abs(elapsed[:, None] - _CHECKED_SHARES * np.ptp(candidates)).argmin(0)
        return np.unique(candidates[nearest])


class _LatticePlan(NamedTuple):
    """What is settled about a field's lattice before anything is solved.

    Attributes:
        time_axis: The times.
        state_axes: The nodes along each component of the state, before any refinement.
        state_breaks: The breaks along each of those.
        checked_points: The rows of a time and a state at which the field's error is measured.
        cells: The number of cells in which each law is stored.
    """

    time_axis: TimeAxis
    state_axes: _Axes
    state_breaks: list[np.ndarray]
    checked_points: Float[np.ndarray, "point 1+d"]
    cells: int

    @classmethod
    def of(cls, task: Task, over: Float[np.ndarray, "2 d"], slices: int) -> "_LatticePlan":
        """Returns the plan for a lattice over the region, with about so many intervals in time."""
        dimension = over.shape[1]
        time_axis = TimeAxis.of(task.problem, over, slices)
        state_breaks = _state_breaks(task.problem, over)
        even_axes = np.linspace(over[0], over[1], _FIRST_NODES[dimension]).T
        state_axes = [with_breaks(nodes, breaks) for nodes, breaks in zip(even_axes, state_breaks, strict=True)]
        # Midpoints keep clear of a boundary. Just inside one the spread vanishes, so no relative error can be small.
        checked_points = _all_points([time_axis.checked, *map(_midpoints, even_axes)])
        usual_cells = 256 if dimension == 1 else 128
        cells = 512 if task.tol < _FINE_TOL else usual_cells
        return cls(time_axis, state_axes, state_breaks, checked_points, cells)

    def table(self, times: np.ndarray, state_axes: _Axes, solutions: Sequence[Solution]) -> LawTable:
        """Returns the table of one solution for each time, whose starts are all the points of these axes.

        What a law loses by being stored in fewer cells is added to its error.
        """
        laws = []
        errors = []
        for solution in solutions:
            stored = padded(rebinned(solution.law, self.cells), self.cells)
            laws.append(stored)
            errors.append(solution.error + relative(wasserstein(stored, solution.law), stored.scale()))
        axes = (times, *state_axes)
        shape = tuple(map(len, axes))
        return LawTable(
            axes=axes,
            breaks=(self.time_axis.breaks, *self.state_breaks),
            laws=concatenated(laws).map(lambda array: array.reshape(*shape, -1)),
            errors=np.reshape(errors, shape),
        )


def solve_on_a_lattice(
    solver: Solver, task: Task, over: Float[np.ndarray, "2 d"], budget: float, progress: bool | None
) -> SolvedField:
    """Returns the field as a table of the solver's laws. Its error is that of the solver and of interpolation."""
    is_on_a_grid = isinstance(choice.estimator_of(solver, task._replace(extra_starts=over)), GridEstimator)
    # Off a grid every time costs a solve of its own, so there are fewer.
    plan = _LatticePlan.of(task, over, SLICES if is_on_a_grid else SLICES // 2)
    if is_on_a_grid:
        table, outcome = _from_one_solve(solver, task, over, plan, budget, progress)
    else:
        table, outcome = _from_restarts(solver, task, plan, budget, progress)

    if plan.time_axis.warning:
        errors = table.errors.copy()
        errors[1:] = np.inf  # only the first time can be trusted
        table = dataclasses.replace(table, errors=errors)
    error = float(table.at(plan.checked_points).error.max())
    return SolvedField(table, error, task.tol, outcome, plan.time_axis.warning)


def with_breaks(nodes: Float[np.ndarray, " node"], breaks: np.ndarray) -> np.ndarray:
    """Returns an axis that has a node on each break, and is otherwise about as dense as these evenly spaced nodes.

    Each piece between breaks gets at least the four nodes that a cubic needs, unless its length is negligible.
    """
    ends = np.union1d(nodes[[0, -1]], breaks)
    spacing = nodes[1] - nodes[0]
    lengths = np.diff(ends)
    # The small subtraction keeps rounding from adding an interval to a piece that is a whole number of them.
    intervals = np.maximum(np.ceil(lengths / spacing - _NEGLIGIBLE_GAP), 3).astype(int)
    intervals[lengths < _NEGLIGIBLE_GAP * spacing] = 1
    pieces = [np.linspace(low, high, count + 1) for low, high, count in zip(ends, ends[1:], intervals, strict=False)]
    return np.unique(np.concatenate(pieces))


def _from_restarts(
    solver: Solver, task: Task, plan: _LatticePlan, budget: float, progress: bool | None
) -> tuple[LawTable, Outcome]:
    """Solves afresh at each time, from all the lattice's starts. Returns the table, and the least accurate outcome.

    That outcome supplies the solver and the warning that the field reports.
    """
    time_axis = plan.time_axis
    from_the_nodes = task._replace(starts=_all_points(plan.state_axes), times=None, tol=_SOLVER_SHARE * task.tol)
    outcomes = []
    for t in time_axis.restarts:
        restarted = from_the_nodes._replace(problem=task.problem.restarted(t))
        outcomes.append(choice.solve(solver, restarted, budget / len(time_axis.times), progress))
    table = plan.table(time_axis.times, plan.state_axes, [outcome.solution for outcome in outcomes])
    return table, max(outcomes, key=lambda outcome: outcome.solution.error.max())


def _from_one_solve(
    solver: Solver, task: Task, over: Float[np.ndarray, "2 d"], plan: _LatticePlan, budget: float, progress: bool | None
) -> tuple[LawTable, Outcome]:
    """Solves on a grid that covers the region, and returns its table at a refined lattice, and the outcome.

    The solver meets its share of the tolerance only at the plan's checked points. It keeps its solution at all the
    lattice's times, on a mesh that holds the region's corners, so the lattice is read and refined with no new solve.
    """
    times = plan.time_axis.times
    spans_time = len(times) > 1
    at_the_checked_points = task._replace(
        tol=_SOLVER_SHARE * task.tol,
        starts=plan.checked_points[:, 1:],
        times=plan.checked_points[:, 0] if spans_time else None,
        kept=times if spans_time else None,
        extra_starts=_all_points(list(over.T)),  # all the corners of the region
    )
    outcome = choice.solve(solver, at_the_checked_points, budget, progress)
    grid_solution = outcome.solution.details

    def tabulate(times: np.ndarray, state_axes: _Axes) -> LawTable:
        starts = _all_points(state_axes)
        return plan.table(times, state_axes, [grid_solution.read(starts, np.full(len(starts), t)) for t in times])

    state_axes = plan.state_axes
    if outcome.converged:  # otherwise no lattice could meet the tolerance
        # Only the axes of the state are refined. Each round reads every node, so it tests just two times.
        tested_times = plan.time_axis.checked[[0, -1]] if spans_time else times
        goal = _INTERPOLATION_MARGIN * (1 - _SOLVER_SHARE) * task.tol
        state_axes = _refined_axes(state_axes, partial(tabulate, tested_times), goal)
    return tabulate(times, state_axes), outcome


def _refined_axes(state_axes: _Axes, tabulate: Callable[[_Axes], LawTable], goal: float) -> _Axes:
    """Returns the axes, with those intervals halved at whose midpoints the error of interpolating exceeds the goal.

    That is repeated for at most `_MOST_HALVINGS` rounds. No axis is refined beyond `_MOST_NODES`, and if room is short
    the worst intervals come first. So the goal may be missed, which shows in the error that `solve_on_a_lattice`
    measures afterwards.
    """
    most_nodes = _MOST_NODES[len(state_axes)]

    def measure(state_axes: _Axes, _: OnProgress) -> Measured[list[np.ndarray]]:
        """Returns the errors at the midpoints of each axis, and the largest of them all."""
        table = tabulate(state_axes)
        errors = [_errors_at_midpoints(table, axis) for axis in range(1, len(table.axes))]
        return Measured(errors, max(map(np.max, errors)))

    def halve(state_axes: _Axes, measured: Measured[list[np.ndarray]], _: float) -> _Axes | None:
        """Returns the axes with the worst intervals halved, or `None` if there is no room for any further node."""
        finer_axes = []
        for nodes, errors in zip(state_axes, measured.value, strict=True):
            room = max(most_nodes - len(nodes), 0)
            worst = np.argsort(-errors)[:room]
            halved = worst[errors[worst] > goal]
            finer_axes.append(np.union1d(nodes, _midpoints(nodes)[halved]))
        has_grown = sum(map(len, finer_axes)) > sum(map(len, state_axes))
        return finer_axes if has_grown else None

    return refine(state_axes, measure, halve, goal, most_levels=_MOST_HALVINGS + 1).sizes


def _errors_at_midpoints(table: LawTable, axis: int) -> Float[np.ndarray, " interval"]:
    """Returns the error of interpolating at each midpoint of one axis, as the largest over a few nodes of the others.

    It is 0 between the two sides of a break, where a further node would be of no use.
    """
    nodes = table.axes[axis]
    tested_axes = [other[:: len(other) // 4 + 1] for other in table.axes]  # at most four nodes of each
    tested_axes[axis] = _midpoints(nodes)
    errors = table.at(_all_points(tested_axes)).interpolation_error.reshape(list(map(len, tested_axes)))
    largest = np.moveaxis(errors, axis, 0).reshape(len(nodes) - 1, -1).max(-1)
    can_be_halved = np.diff(nodes) > _NEGLIGIBLE_GAP * np.ptp(nodes)
    return largest * can_be_halved


def _state_breaks(problem: FullProblem, over: Float[np.ndarray, "2 d"]) -> list[np.ndarray]:
    """Returns, for each component, the places within the region where a boundary lies or a coefficient jumps."""
    builder = MeshBuilder(problem, over.mean(0), over)
    builder.find_walls(find_timeline(problem, problem.t0, over))
    builder.find_discontinuities(list(over.T))
    # With no noise nothing smooths the law, so it may itself jump, and needs a node just to either side.
    offsets = np.array([-_BESIDE_A_BREAK, 0, _BESIDE_A_BREAK] if problem.noise is None else [0.0])
    breaks = []
    for (low, high), breakpoints in zip(over.T, builder.breaks, strict=False):  # a running extreme has no axis here
        places = np.add.outer(breakpoints, (high - low) * offsets)
        breaks.append(np.unique(places[(places >= low) & (places <= high)]))
    return breaks


def _all_points(axes: _Axes) -> Float[np.ndarray, "point axis"]:
    """Returns every combination of one node from each axis, with the last axis varying fastest."""
    return Mesh(tuple(axes), breaks=()).points


def _midpoints(nodes: Float[np.ndarray, " node"]) -> Float[np.ndarray, " interval"]:
    return (nodes[1:] + nodes[:-1]) / 2
