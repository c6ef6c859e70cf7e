"""The best stopping rule in one or two dimensions, from the obstacle problem on a mesh."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial import KDTree

from sdeprob._runtime.progress import OnProgress
from sdeprob.control.stopping.problem import MOMENT, Solved, StoppingProblem, at_states
from sdeprob.control.stopping.tables import Lattice, TableRule
from sdeprob.errors import SolverError
from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.marching import Factors, Grid, factorised, income, stage_times
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.pilot import marginal
from sdeprob.pde.planning import plan_grid
from sdeprob.pde.sdirk import GAMMA
from sdeprob.pde.starts import place
from sdeprob.pde.time_steps import step_times
from sdeprob.problem.builder import Builder
from sdeprob.problem.feedback import View

# by dimension
_NODES = {1: 1001, 2: 121}
_STEPS = {1: 256, 2: 48}
_TABLE = {1: 1025, 2: 129}
_LEFT_OUT = {1: 1e-8, 2: 1e-5}  # the share of visits beyond each edge of the mesh
_MOST_DENSE = 401  # nodes, where jumps make the matrix dense
_CHECKS = 24  # times at which the dual bound looks at a right that is watched
_TIE = 1e-9  # of the values' size: a gain so small is no reason to stop
_FAR = 10.0  # widths, that stand for the distance to an empty region


class _Slice(NamedTuple):
    """The solution at one time, at the nodes."""

    t: float
    going_on: np.ndarray
    used: np.ndarray | None  # after a step: the right to stop at any time that is used at each node, or -1


def on_a_grid(stopping: StoppingProblem, over: np.ndarray | None, effort: float, report: OnProgress) -> Solved:
    problem = stopping.dated
    (dates, is_due) = stopping.chances()
    mesh, is_cut, lattice, view = _layout(stopping, over, effort)
    if stopping.is_steady and stopping.is_anytime.all():
        slices = [_stationary(stopping, Grid(problem, mesh, is_cut, np.array([problem.t0], float)))]
        checks = problem.t0 + stopping.span * np.linspace(0, 1, 4 * _CHECKS + 1)[1:] ** 2
    else:
        timeline, places = stopping.timeline.split(dates)
        timeline = timeline._replace(is_sharp=timeline.is_sharp & (timeline.side_offset > 0))
        steps = round(effort * _STEPS[problem.dimension] * (1 if problem.horizon is not None else 4))
        times = step_times(timeline, steps, fewest=max(steps / 4, timeline.pieces / 2))
        grid = Grid(problem, mesh, is_cut, times, timeline if timeline.side_offset else None)
        slices = []
        for one in _marched(stopping, grid, dict(zip(timeline.times[places], is_due, strict=True))):
            slices.insert(0, one)
            report((one.used is not None) / len(times))
        starts = np.array([one.t for one in slices if one.used is not None])
        checks = (
            starts[np.linspace(0, len(starts) - 1, _CHECKS + 1).astype(int)[1:]] if stopping.is_anytime.any() else []
        )

    moments = np.array([one.t for one in slices])
    to_lattice = mesh.interpolation(lattice.points, 2)

    def tables(times: np.ndarray) -> np.ndarray:
        # On a date the first slice is the one before stopping.
        return np.array([to_lattice @ slices[abs(moments - t).argmin()].going_on for t in times]).reshape(
            len(times), -1
        )

    stepped = [one for one in slices if one.used is not None][: None if stopping.is_anytime.any() else 0]
    starts = np.array([one.t for one in stepped])
    sharp = stopping.timeline.times[stopping.timeline.is_sharp]
    lengths = np.diff(starts, append=np.inf)
    lengths[np.diff(np.searchsorted(np.union1d(sharp, dates), starts, "right"), append=0) != 0] = np.inf
    distances = [
        [_distances(mesh, lattice, np.asarray(one.used) == right) for one in stepped]
        for right in range(is_due.shape[1])
    ]
    size = max(abs(mesh.interpolation(view.region, 2) @ one.going_on).max() for one in slices[:: len(slices) // 4 + 1])
    rule = TableRule(
        view,
        **stopping.rule_parts(dates, is_due, is_watched=True),
        lattice=lattice,
        going_on=tables(dates[: 1 if stopping.is_steady else None]) if len(dates) else np.zeros((1, 1)),
        tie=np.asarray(_TIE * size),
        starts=starts,
        lengths=lengths,
        distances=np.array(distances),
    )
    times = np.union1d(dates, [t for t in checks if t > problem.t0])
    due = np.tile(stopping.is_anytime, (len(times), 1))
    due[np.searchsorted(times, dates)] |= is_due
    values = tables(times)
    return Solved(rule, times, due, lambda date, states: at_states(_read, (lattice, values[date]), states)[0])


def _layout(
    stopping: StoppingProblem, over: np.ndarray | None, effort: float
) -> tuple[Mesh, np.ndarray, Lattice, View]:
    """Paths that never stop show where the mesh must be. They are paid the right's reward, so that it counts too."""
    model = stopping.model
    plain = stopping.task.problem
    argument, stop = next(iter(model._stops.items()))
    reward = (
        plain.reward
        if plain.reward.follows_path
        else Builder(model, None, False).traced(argument, stop.reward, is_reward=True)
    )
    starts = np.r_[stopping.task.starts, np.zeros((0, plain.layout.size)) if over is None else over]
    placed = place(plain, starts, np.full(len(starts), plain.t0))
    if (placed.ending >= 0).all():
        raise SolverError("Every start is beyond an Absorb, so there is nothing to decide: change x0.")
    starts = placed.points[placed.ending < 0]
    plan = plan_grid(dataclasses.replace(plain, reward=reward), starts, np.full(len(starts), plain.t0))
    trial = plan.pilot.grid

    def where(share: float, spare: int = 0) -> np.ndarray:
        shares = [marginal(plan.pilot, axis).cumsum() for axis in range(plain.dimension)]
        ranks = [np.searchsorted(one, [share, 1 - share]) + np.array([-spare, spare]) for one in shares]
        return np.array(
            [nodes[one.clip(0, len(nodes) - 1)] for nodes, one in zip(trial.mesh.axes, ranks, strict=True)]
        ).T

    edges = where(_LEFT_OUT[plain.dimension], 3)
    core = where(0.16, 1)
    nodes = _MOST_DENSE if any(jump.size.is_random for jump in plain.jumps) else _NODES[plain.dimension]
    mesh = plan.builder.mesh(plan.gradings, edges, max(round(effort * nodes), 24))
    lattice = Lattice(
        core.mean(0), np.ptp(core, axis=0), mesh.points[[0, -1]], max(round(effort * _TABLE[plain.dimension]), 24)
    )
    shown = where(0.002, 1) if plain.horizon is not None else where(0.03, 1)
    end = stopping.timeline.times[-1] if plain.horizon is not None else plain.t0 + stopping.span / 5
    view = View(plain.layout, tabulate(plain, plain.t0, stopping.task.starts).flat[0], shown, plain.t0, np.asarray(end))
    return mesh, trial.is_cut | (edges != trial.mesh.points[[0, -1]]), lattice, view


def _obstacle(stopping: StoppingProblem, grid: Grid, t: float, is_open: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At each node: the most that one of these rights pays, and which does."""
    is_usable = is_open & grid.chain(t).is_free[:, None]
    rewards = (
        np.where(is_usable, stopping.rewards(t, grid.mesh.points), -np.inf) if is_open.any() else is_usable - np.inf
    )
    return rewards.max(1), rewards.argmax(1)


def _marched(stopping: StoppingProblem, grid: Grid, due: dict[float, np.ndarray]) -> Iterator[_Slice]:
    """Backwards. The obstacle is split off with a multiplier (Ikonen and Toivanen, 2004), so steps share factors."""
    values = grid.final().mean()
    factors = Factors()
    push = 0.0
    if grid.problem.terminal is not None and grid.reaches_horizon and not grid.problem.terminal.is_random:
        # A cell's mean is the better value, but beside a reward it would make a gain out of a tie.
        at_nodes = tabulate(grid.problem, grid.times[-1], grid.mesh.points).terminal
        exact = np.where(np.isfinite(at_nodes), at_nodes, values)
    else:
        exact = values
    for late, early, length in grid.steps():
        if late in due:
            yield _Slice(late, exact if late == grid.times[-1] else values, None)
            values = np.maximum(values, _obstacle(stopping, grid, late, due[late])[0])
            push = 0.0
        if not length:
            values = found.mean(values) if (found := grid.date_map(late)) else values
            continue
        shift = 1 / (GAMMA * length)
        later = values
        # After a last look the value of going on must not include stopping, or the two would tie.
        is_open = stopping.is_anytime & (length > 2 * MOMENT * stopping.span)
        for stage, t in enumerate(stage_times(late, early)):
            chain = grid.chain(t)
            (paid, right) = _obstacle(stopping, grid, t, is_open)
            source = income(chain)
            free = factors.solve(
                chain.generator,
                shift + chain.rate,
                shift * (later + stage * (values - later) * (1 / GAMMA - 1)) + source + push,
            )
            # The scheme can undershoot, and a right that pays 0 would then look worth using.
            going_on = np.maximum(free - push / shift, 0 if later.min() >= 0 <= source.min() else -np.inf)
            values = np.maximum(going_on, paid)
            push = np.where(paid > going_on, push + shift * (values - free), 0)  # type: ignore[assignment]
        yield _Slice(early, values, np.where(paid - going_on > _TIE * (abs(paid) + abs(values).mean()), right, -1))


def _stationary(stopping: StoppingProblem, grid: Grid) -> _Slice:
    """By policy iteration, which moves the boundary by at least a node each time."""
    chain = grid.chain(grid.times[0], monotone=True)
    (paid, right) = _obstacle(stopping, grid, grid.times[0], stopping.is_anytime)
    matrix = sparse.csr_array(sparse.diags_array(chain.rate) - chain.generator)
    source = income(chain)
    stops = np.zeros(len(paid), bool)
    for _ in range(4 * max(grid.mesh.shape)):
        system = sparse.diags_array(1.0 * ~stops) @ matrix + sparse.diags_array(1.0 * stops)
        values = factorised(system).solve(np.where(stops, paid, source))
        going_on = values + (source - matrix @ values) / matrix.diagonal()
        stops, before = paid - going_on > 1e-13 * abs(going_on), stops
        if (stops == before).all():
            break
    return _Slice(grid.times[0], values, np.where(stops, right, -1))


def _distances(mesh: Mesh, lattice: Lattice, stops: np.ndarray) -> np.ndarray:
    """From each point of the lattice to the edge of the nodes that stop, in widths. It is positive inside."""
    level = stops.reshape(mesh.shape) - 0.5
    points = mesh.points.reshape(*mesh.shape, -1)
    if len(mesh.shape) > 1:  # a staircase would give the boundary a wrong direction
        level = ndimage.gaussian_filter(level, 0.8, mode="nearest")
    edge = []
    for axis in range(len(mesh.shape)):
        lines = np.moveaxis(level, axis, 0)
        places = np.moveaxis(points, axis, 0)
        crosses = (lines[1:] > 0) != (lines[:-1] > 0)
        share = lines[:-1][crosses] / (lines[:-1] - lines[1:])[crosses]
        edge.append(places[:-1][crosses] + share[:, None] * np.diff(places, axis=0)[crosses])
    nodes = lattice.points
    sign = np.where(mesh.interpolation(nodes, 2) @ level.ravel() > 0, 1, -1)
    if not len(edge := np.concatenate(edge)):  # type: ignore[assignment]
        return _FAR * sign
    # The outermost cells are too wide for a slope to mean anything.
    return sign * np.minimum(KDTree(edge / lattice.width).query(nodes / lattice.width)[0], _FAR)


def _read(fixed: tuple[Lattice, np.ndarray], flat: np.ndarray) -> tuple[np.ndarray]:
    return (fixed[0].read(fixed[1], 0, flat),)
