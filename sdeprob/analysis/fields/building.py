"""Solving over a region, and tabulating the solution finely enough to interpolate."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.refinement import Measured, refine, try_in_turn
from sdeprob.accuracy.solution import Solution, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.accuracy.solving import Outcome
from sdeprob.analysis.fields.field import Metadata, ReturnField
from sdeprob.analysis.fields.neural import NetworkTable, network_table
from sdeprob.analysis.fields.regions import visited_region
from sdeprob.analysis.fields.scattered import ScatteredTable, scattered_estimator, scattered_table
from sdeprob.analysis.fields.table import LawTable
from sdeprob.analysis.fields.time_axis import TimeAxis, with_breaks
from sdeprob.errors import ModelError, SolverError, warn
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction, concatenated, padded, relative, wasserstein
from sdeprob.pde.dates import unsupported_dates
from sdeprob.pde.marching import SLICES
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.mesh_builder import MeshBuilder
from sdeprob.pde.pilot import marginal
from sdeprob.pde.planning import plan_grid
from sdeprob.pde.starts import place
from sdeprob.pde.time_steps import MOST_PIECES, likely_timeline
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.state import Layout
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.solvers import choice
from sdeprob.solvers.bellman.generator.estimator import GeneratorEstimator, within_walls
from sdeprob.solvers.flows import JKO
from sdeprob.solvers.grid_estimator import GridEstimator
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.neural import NeuralQuantiles
from sdeprob.solvers.neural.solver import NeuralEstimator
from sdeprob.solvers.sketch_dp.solver import SketchDP

_FIRST_POINTS = {1: 17, 2: 7}
_MOST_POINTS = {1: 160, 2: 26}
_MOST_HALVINGS = 4
_SOLVER_SHARE = 0.7  # of the tolerance; interpolation has the rest


class Tabulated(NamedTuple):
    table: LawTable | NetworkTable | ScatteredTable
    error: float
    tol: float
    outcome: Outcome
    warning: str | None = None

    @property
    def converged(self) -> bool:
        return self.error <= self.tol

    @property
    def seconds(self) -> float:
        return self.outcome.seconds

    def as_field(
        self, layout: Layout, centre: np.ndarray, *, is_stationary: bool, is_discrete: bool = False
    ) -> ReturnField:
        tol = self.tol
        solver = self.outcome.solver
        solution = self.outcome.solution
        if self.error > tol:
            cause = (
                self.warning
                or self.outcome.warning
                or "Its laws change too sharply to interpolate: give a smaller over=."
            )
            warn(f"The field missed tol={tol:g}, with an estimated error of {self.error:.2g}. {cause}")
        particles = None if solution.particles is None else solution.particles.shape[-1]
        metadata = Metadata(tol, self.error, centre.tolist(), is_stationary, is_discrete, particles)
        return ReturnField(self.table, layout, metadata, solver, solution.diagnostics)


_Method = Callable[[float], Tabulated | None]  # of a budget


def build(solver: Any, task: Task, over: np.ndarray | None, budget: float, progress: bool | None) -> Tabulated:
    """The task's one start is `x0`. Past two dimensions, a network takes over where the generator form fails."""
    problem = task.problem
    start = task.starts[0]
    is_large = task.starts.shape[1] > 2
    given = JKO(form="generator") if solver is None and is_large else solver and choice.checked(solver)
    is_generator = given and isinstance(choice.estimator_or_reason(given, task), GeneratorEstimator)
    refusal = _refusal(solver, task) if is_large else None
    if refusal and not is_generator:
        raise refusal
    if over is None:
        fits_a_grid = problem.dimension <= 2 and not unsupported_dates(problem)
        fits_a_grid = fits_a_grid and likely_timeline(problem, task.starts).pieces <= MOST_PIECES
        over = default_region(problem, start) if fits_a_grid else visited_region(problem, start, task.key)

    methods: list[_Method] = []
    is_last = bool(refusal) or (is_generator and solver is not None and solver.form == "generator")
    if is_generator:
        methods.append(partial(_by_the_generator, given, task, over, progress, is_last))
    if is_generator and solver is not None:
        solver = dataclasses.replace(solver, form="transitions")
    if not is_last:
        methods += _other_methods(solver, task, over, progress)
    attempts, failures = try_in_turn(methods, budget)
    if failures and not any(attempt.converged for attempt in attempts):
        raise next(iter(failures.values()))
    return min(attempts, key=lambda attempt: attempt.error)


def _by_the_generator(
    solver: Solver, task: Task, over: np.ndarray, progress: bool | None, is_last: bool, budget: float
) -> Tabulated | None:
    """Returns the field, or `None` if this form cannot hold it and another method is left to try."""
    estimator = scattered_estimator(solver, task, over)
    is_walled = not np.array_equal(within_walls(task.problem, over)[0], over)
    if is_walled and is_last:
        raise SolverError('over reaches past a Reflect, and in form="generator" a field ends there: narrow over.')
    if not is_last and (is_walled or not estimator.holds_the_law(budget)):
        return None
    table, outcome = scattered_table(estimator, over, task.starts[0], budget, progress)
    return Tabulated(table, float(outcome.solution.error.max()), task.tol, outcome)


def _refusal(solver: Any, task: Task) -> SolverError | None:
    """Why, past two dimensions, nothing but the generator form could give this field."""
    if isinstance(reason := choice.estimator_or_reason(NeuralQuantiles(), task), str):
        return SolverError(f"No solver gives this field, since {reason}. Give evaluate_returns a batch of starts.")
    if solver is None or isinstance(solver, NeuralQuantiles):
        return None
    reason = (
        choice.estimator_or_reason(dataclasses.replace(solver, form="generator"), task)
        if hasattr(solver, "form")
        else ""
    )
    return SolverError(
        f"There are {task.starts.shape[1]} state dimensions, and past two only sp.NeuralQuantiles() and "
        f'form="generator" give a field{f" ({reason})" if reason and isinstance(reason, str) else ""}. '
        "Leave the solver out, or give evaluate_returns a batch of starts."
    )


def _other_methods(solver: Solver | None, task: Task, over: np.ndarray, progress: bool | None) -> list[_Method]:
    """With no solver they are the equation, the generator form and paths; or past two dimensions, a network."""
    if solver is None and over.shape[1] > 2:
        solver = NeuralQuantiles()
    if solver is not None and isinstance(choice.estimator_of(solver, task), NeuralEstimator):
        return [partial(_by_a_network, solver, task, over, progress)]
    corners = task._replace(starts=over)

    def on_a_lattice(solver: Solver) -> _Method:
        return partial(_built, solver, corners, over, progress=progress)

    if solver is not None:
        return [on_a_lattice(solver)]
    if isinstance(choice.estimator_or_reason(HJB(), corners), str):
        return [on_a_lattice(MonteCarlo())]
    return [on_a_lattice(HJB()), partial(_by_smooth_sketches, task, over, progress), on_a_lattice(MonteCarlo())]


def _by_a_network(solver: Solver, task: Task, over: np.ndarray, progress: bool | None, budget: float) -> Tabulated:
    table, outcome = network_table(solver, task, over, task.starts[0], budget, progress)
    return Tabulated(table, table.error, task.tol, outcome)


def _by_smooth_sketches(task: Task, over: np.ndarray, progress: bool | None, budget: float) -> Tabulated | None:
    """Where laws are narrow beside their range, a return axis needs many cells, and a standardised return does not."""
    solver = SketchDP(form="generator")
    if isinstance(choice.estimator_or_reason(solver, task), str):
        return None
    try:
        return _by_the_generator(solver, task, over, progress, False, budget)
    except SolverError:  # which says nothing of the model, since the user did not ask for this solver
        return None


def _built(solver: Any, task: Task, over: np.ndarray, budget: float, progress: bool | None) -> Tabulated:
    problem = task.problem
    tol = task.tol
    dimension = over.shape[1]
    is_on_a_grid = isinstance(choice.estimator_of(solver, task._replace(extra_starts=over)), GridEstimator)
    in_time = TimeAxis.of(problem, over, SLICES // (1 if is_on_a_grid else 2))
    times = in_time.times
    checked = in_time.checked
    has_span = len(in_time.times) > 1
    breaks = (in_time.breaks, *_breaks(problem, over))
    even = np.linspace(over[0], over[1], _FIRST_POINTS[dimension]).T
    axes = [times, *(with_breaks(nodes, found) for nodes, found in zip(even, breaks[1:], strict=True))]
    # Just inside a boundary the spread vanishes, and with it any hope of a small relative error.
    middles = _lattice([checked, *((nodes[1:] + nodes[:-1]) / 2 for nodes in even)])
    task = task._replace(tol=_SOLVER_SHARE * tol)
    cells = 512 if tol < 0.004 else 256 if dimension == 1 else 128

    if not is_on_a_grid:
        starts = _lattice(axes[1:])
        share = budget / len(times)
        outcomes = [choice.solve(solver, _restarted(task, t, starts), share, progress) for t in in_time.restarts]
        table = _table(axes, breaks, [outcome.solution for outcome in outcomes], cells)
        outcome = max(outcomes, key=lambda outcome: outcome.solution.error.max())
    else:
        task = task._replace(
            starts=middles[:, 1:], times=middles[:, 0] if has_span else None, kept=times if has_span else None
        )
        outcome = choice.solve(solver, task._replace(extra_starts=_lattice(list(over.T))), budget, progress)
        levels = outcome.solution.details

        def tabulated(axes: list[np.ndarray]) -> LawTable:
            starts = _lattice(axes[1:])
            return _table(axes, breaks, [levels.read(starts, np.full(len(starts), t)) for t in axes[0]], cells)

        if outcome.warning is None:
            axes = [times, *_refined([checked[[0, -1]] if has_span else checked, *axes[1:]], tabulated, tol)[1:]]
        table = tabulated(axes)
    if in_time.warning:
        table = dataclasses.replace(table, errors=np.r_[table.errors[:1], np.full_like(table.errors[1:], np.inf)])
    _, solved, added = table.at(middles)
    return Tabulated(table, float((solved + added).max()), tol, outcome, in_time.warning)


def default_region(problem: FullProblem, start: np.ndarray) -> np.ndarray:
    """`[side, axis]`: where paths from the start spend 95% of their discounted time, out to any boundary near that."""
    times = np.array([problem.t0], float)
    placed = place(problem, start[None], times)
    if placed.ending[0] >= 0:
        raise ModelError("A path from x0 ends at once, so x0 suggests no region: give over=(low, high).")
    pilot = plan_grid(problem, placed.points, times).pilot
    region = np.empty((2, len(start)))
    for axis, nodes in enumerate(pilot.grid.mesh.axes[: len(start)]):
        visited = np.interp([0.025, 0.975], np.cumsum(marginal(pilot, axis)), nodes)
        low = min(visited[0], start[axis])
        high = max(visited[1], start[axis])
        width = high - low if high - low > 1e-3 * np.ptp(nodes) or problem.noise is not None else np.ptp(nodes)
        # The ends are rounded outwards, by little beside the width and beside the way left to a wall.
        room = np.clip(abs(nodes[[0, -1]] - [low, high]), 1e-9 * width, width)
        unit = 10.0 ** (np.floor(np.log10(room)) - 1)
        tidy = np.clip([math.floor(low / unit[0]), math.ceil(high / unit[1])] * unit, nodes[0], nodes[-1])
        is_wall = ~pilot.grid.is_cut[:, axis] & (abs(nodes[[0, -1]] - [low, high]) < 3 * width)
        region[:, axis] = np.where(is_wall, nodes[[0, -1]], [min(tidy[0], low), max(tidy[1], high)])
    return region


def _restarted(task: Task, t: float, starts: np.ndarray) -> Task:
    return task._replace(problem=task.problem.restarted(t), starts=starts, times=None)


def _lattice(axes: list[np.ndarray]) -> np.ndarray:
    return Mesh(tuple(axes), ()).points


def _breaks(problem: FullProblem, over: np.ndarray) -> list[np.ndarray]:
    """For each axis, the breakpoints within the region."""
    builder = MeshBuilder(problem, over.mean(0), over)
    builder.find_walls(find_timeline(problem, problem.t0, over))
    builder.find_discontinuities(list(over.T))
    # With no noise nothing smooths the law, so it may itself jump, and needs a place just to either side.
    sides = np.array([-1e-9, 0, 1e-9] if problem.noise is None else [0.0])
    places = [
        np.add.outer(found, (high - low) * sides) for found, (low, high) in zip(builder.breaks, over.T, strict=False)
    ]
    return [np.unique(each[(each >= low) & (each <= high)]) for each, (low, high) in zip(places, over.T, strict=True)]


def _table(axes: list[np.ndarray], breaks: tuple[np.ndarray, ...], solutions: list[Solution], cells: int) -> LawTable:
    laws: list[QuantileFunction] = [padded(rebinned(solution.law, cells), cells) for solution in solutions]
    errors = [
        solution.error + relative(wasserstein(law, solution.law), law.scale())
        for law, solution in zip(laws, solutions, strict=True)
    ]
    shape = tuple(map(len, axes))
    return LawTable(
        tuple(axes), breaks, concatenated(laws).map(lambda a: a.reshape(*shape, -1)), np.reshape(errors, shape)
    )


def _refined(axes: list[np.ndarray], tabulated: Callable[[list[np.ndarray]], LawTable], tol: float) -> list[np.ndarray]:
    """The axes, with each cell halved until its middle interpolates well."""
    goal = 0.7 * (1 - _SOLVER_SHARE) * tol

    def run(axes: list[np.ndarray], _: OnProgress) -> Measured[list[np.ndarray]]:
        """For each axis of the state, the error at the middle of each cell."""
        table = tabulated(axes)
        errors = list[np.ndarray]()
        for axis, nodes in list(enumerate(axes))[1:]:
            probes = [other[:: len(other) // 4 + 1] for other in axes]
            probes[axis] = (nodes[1:] + nodes[:-1]) / 2
            added = np.moveaxis(table.at(_lattice(probes))[2].reshape(list(map(len, probes))), axis, 0)
            errors.append(added.reshape(len(nodes) - 1, -1).max(-1) * (np.diff(nodes) > 1e-6 * np.ptp(nodes)))
        return Measured(errors, max(map(np.max, errors)))

    def finer(axes: list[np.ndarray], measured: Measured[list[np.ndarray]], _: float) -> list[np.ndarray] | None:
        halved = axes[:1]
        for nodes, errors in zip(axes[1:], measured.value, strict=True):
            chosen = np.argsort(-errors)[: max(_MOST_POINTS[len(axes) - 1] - len(nodes), 0)]
            halved.append(np.union1d(nodes, ((nodes[1:] + nodes[:-1]) / 2)[chosen[errors[chosen] > goal]]))
        return halved if sum(map(len, halved)) > sum(map(len, axes)) else None

    return refine(axes, run, finer, goal, most_levels=_MOST_HALVINGS + 1).sizes
