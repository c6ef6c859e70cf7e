"""The best policy in one or two state dimensions: find where its paths go, then solve there finely."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import OnProgress, no_progress, scaled
from sdeprob.accuracy.refinement import DEFAULT_BUDGET, Measured, refine
from sdeprob.accuracy.solution import Task
from sdeprob.control.action_set import ActionSet, problem_under
from sdeprob.control.cvar import Plan, ThresholdGrid, best_cvar
from sdeprob.control.edges import Kept, carried_on, sound_nodes
from sdeprob.control.policy_iteration import PolicyValues, best_mean
from sdeprob.control.problem import ControlledDynamics, ControlProblem
from sdeprob.control.state_grid import StateGrid
from sdeprob.control.tables import TablePolicy, TableTimes, ThresholdPolicy
from sdeprob.errors import SolverError, warn
from sdeprob.laws.statistics import CVaR
from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.pilot import Pilot, marginal, run_pilot
from sdeprob.pde.starts import place
from sdeprob.pde.time_steps import grid_timeline, is_followed, step_times
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.feedback import Policy, View
from sdeprob.problem.time.timeline import Timeline
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers import choice
from sdeprob.solvers.monte_carlo import MonteCarlo

_ROUNDS = 12
_SHORT_PIECES = 16  # a piece of time gets at least one in this many steps, unless there are very many
_MOST_STRETCH = 16  # of the number of steps, for a long span
_MISSED = {1: 1e-3, 2: 1e-2}  # the share of visits that the core leaves out on each side
_MOST_CHANGE = 0.1  # of the return's scale: how far a solve at half the sizes may differ


class Sizes(NamedTuple):
    nodes: int
    steps: int
    thresholds: int = 0

    def times(self, factor: float) -> "Sizes":
        return Sizes(*(max(round(size * factor), 12) for size in self))


_FOR_PILOT = {1: Sizes(129, 16), 2: Sizes(33, 8)}
_FOR_MEAN = {1: Sizes(1001, 64), 2: Sizes(91, 24)}
_FOR_CVAR = {1: Sizes(129, 128, 160), 2: Sizes(41, 64, 64)}


class _Solved(NamedTuple):
    control: ControlProblem
    solution: PolicyValues
    pilot: Pilot


class _Level(NamedTuple):
    policy: Policy
    value: float  # of the objective at the start
    scale: float  # against which changes of that value are judged


def best_on_a_grid(
    model: Declaration,
    start: np.ndarray,
    over: np.ndarray | None,
    objective: CVaR | None,
    effort: float,
    report: OnProgress,
) -> tuple[Policy, str | None]:
    """The policy, and any warning about it."""
    action_set = ActionSet.of(model)
    sense = -1.0 if objective and objective.tail == "upper" else 1.0
    plain = build_problem(model)
    start = tabulate(plain, plain.t0, start[None]).flat[0]
    dimension = plain.dimension
    over = None if over is None else np.sort(tabulate(plain, plain.t0, over).flat, 0)
    hull = np.array([start, start] if over is None else [np.minimum(start, over[0]), np.maximum(start, over[1])])
    pilot_dynamics = ControlledDynamics.of(model, action_set, (_FOR_PILOT[dimension].nodes,) * dimension)
    state_grid = StateGrid.of(pilot_dynamics, start, hull)

    def solved(sizes: Sizes, guess: _Solved | None, report: OnProgress = no_progress) -> _Solved:
        shape = (sizes.nodes,) * dimension
        dynamics = pilot_dynamics if shape == pilot_dynamics.shape else ControlledDynamics.of(model, action_set, shape)
        control = ControlProblem(
            dynamics, *state_grid.mesh(sizes.nodes), *_times(state_grid, sizes.steps), state_grid.margin, sense
        )
        codes = None
        if guess is not None:
            codes = guess.solution.codes[-1][guess.control.mesh.interpolation(control.mesh.points, 2).argmax(1)]
        solution = best_mean(control, state_grid.lifetime, codes, report)
        inside = np.clip(start, *control.mesh.points[[0, -1]])
        return _Solved(control, solution, run_pilot(control.grid(solution.codes), inside[None], control.times[:1]))

    pilot = _settled(state_grid, partial(solved, _FOR_PILOT[dimension]))
    report(0.2)
    if not is_followed(pilot.control.timeline):
        warn("A coefficient changes too fast in time for a grid's steps, or has a pole, so the policy may be poor.")
    view = View(model._layout, start, state_grid.core.copy() if over is None else over, model.t0)
    is_random = pilot.pilot.moments.variance.max() > 0
    if objective is None or objective.alpha == 1 or not is_random:
        levels = [pilot]

        def for_the_mean(sizes: Sizes, report: OnProgress) -> _Level:
            levels.append(found := solved(sizes, levels[-1], report))
            value = (found.control.mesh.interpolation(start[None], 2) @ found.solution.values[0])[0]
            return _Level(_table_policy(view, state_grid, found), value, max(found.pilot.scales[0], abs(value) / 5))

        coarse, fine = _refined(_FOR_MEAN[dimension].times(effort), for_the_mean, report)
        warning = _warning([coarse.value, fine.value], fine.scale, sense)
        return fine.policy, warning if levels[-1].solution.is_settled else "Policy iteration did not settle."

    def for_cvar(sizes: Sizes, report: OnProgress) -> _Level:
        mean = solved(sizes._replace(steps=sizes.steps // 4), pilot)
        policy, plan = _threshold_policy(view, state_grid, mean, sizes, objective.alpha, report)
        return _Level(policy, plan.cvar, mean.pilot.scales[0])

    coarse, fine = _refined(sizes := _FOR_CVAR[dimension].times(effort), for_cvar, report)
    if not _warning([coarse.value, fine.value], fine.scale, sense):
        return fine.policy, None
    # A grid's own figure settles far more slowly than the policy does, so paths have the last word.
    values = [_simulated(model, one.policy, objective, sizes.steps) * sense for one in (coarse, fine)]
    return fine.policy, _warning(values, fine.scale, sense)


def _refined(most: Sizes, solve: Callable[[Sizes, OnProgress], _Level], report: OnProgress) -> list[_Level]:
    """The last two levels. Sizes double from half of those that `effort` allows."""
    levels: list[_Level] = []

    def run(share: float, _: OnProgress) -> Measured[_Level]:
        levels.append(last := solve(most.times(share), scaled(report, 0.8 * (share == 1))))
        return Measured(last, divide(abs(last.value - levels[-2].value), last.scale) if levels[1:] else np.inf)

    refine(0.5, run, lambda share, *_: 2 * share if share < 1 else None, _MOST_CHANGE)
    return levels[-2:]


def _simulated(model: Declaration, policy: Policy, objective: CVaR, steps: int) -> float:
    task = Task(problem_under(model, policy), policy.view.centre[None], np.inf, np.zeros(2, np.uint32))
    law = choice.solve(MonteCarlo(paths=2**13, steps=2 * steps), task, DEFAULT_BUDGET, False).solution.law
    return float(objective._of(law)[0])


def _settled(state_grid: StateGrid, solved: Callable[[_Solved | None], _Solved]) -> _Solved:
    """Move the mesh's core to where the best policy's paths go, until it stays there."""
    pilot = None
    walls = np.where(state_grid.core == state_grid.declared, state_grid.core, state_grid.hull)
    for _ in range(_ROUNDS):
        pilot = solved(pilot)
        before = state_grid.core
        visited = _visited(pilot)
        core = np.array([np.minimum(visited[0], walls[0]), np.maximum(visited[1], walls[1])])
        # With no noise, paths may stay at one point, and the policy around it still matters.
        is_still = np.ptp(core, axis=0) < np.ptp(before, axis=0) / 8 * (pilot.pilot.moments.variance.max() == 0)
        state_grid.core = np.where(is_still, before, core)
        if state_grid.probes[0].is_open_ended and pilot.pilot.lifetime > 0:
            state_grid.lifetime = pilot.pilot.lifetime
        if (abs(state_grid.core - before) <= 0.3 * np.ptp(state_grid.core, axis=0)).all():
            return pilot
    if pilot is None or (pilot.pilot.escapes() > 1e-2).any():
        raise SolverError(
            "No region holds the best policy's paths, so its return may be infinite. "
            "Narrow actions, raise discount_rate, or give a horizon."
        )
    return pilot


def _visited(found: _Solved) -> np.ndarray:
    """`[side, axis]`: where the policy's paths spend nearly all of their time."""
    axes = found.control.mesh.axes
    shares = [np.cumsum(marginal(found.pilot, axis)) for axis in range(len(axes))]
    missed = _MISSED[len(axes)]
    ends = [np.searchsorted(share, [missed, 1 - missed]) + np.array([-1, 1]) for share in shares]
    return np.array([nodes[np.clip(end, 0, len(nodes) - 1)] for nodes, end in zip(axes, ends, strict=True)]).T


def _sound_nodes(state_grid: StateGrid, found: _Solved) -> tuple[Kept, tuple[np.ndarray, ...]]:
    needed = np.sort(np.r_[_visited(found), state_grid.hull], axis=0)[[0, -1]]
    kept = sound_nodes(found.control, found.solution, state_grid, needed)
    return kept, tuple(nodes[part] for nodes, part in zip(found.control.mesh.axes, kept, strict=True))


def _times(state_grid: StateGrid, steps: int) -> tuple[np.ndarray, Timeline | None]:
    problem = state_grid.probes[-1]
    if problem.horizon is None and not problem.changes_in_time:
        return np.array([problem.t0], float), None
    end = problem.t0 + 10 * state_grid.lifetime if problem.horizon is None else problem.horizon
    timeline = grid_timeline(problem, end, state_grid.start[None])
    steps = round(steps * np.clip(float(end - problem.t0) / state_grid.lifetime / 3, 1, _MOST_STRETCH))
    return step_times(timeline, steps, fewest=max(_SHORT_PIECES, timeline.pieces / _MOST_STRETCH * 4)), timeline


def _table_policy(view: View, state_grid: StateGrid, found: _Solved) -> TablePolicy:
    control = found.control
    table = found.solution.table
    times = None
    if len(control.times) == 1:
        table = table.reshape(*control.mesh.shape, -1)
    else:
        table = table.swapaxes(0, 1).reshape(*control.mesh.shape, len(table), -1)
        times = TableTimes.of(control.times, control.is_instant)
    (kept, axes) = _sound_nodes(state_grid, found)
    action_set = control.dynamics.action_set
    table = table[kept]
    if not action_set.is_listed:
        axes, table = carried_on(axes, table, state_grid, action_set)
    return TablePolicy(view, action_set, times, axes, table, np.asarray(control.margin))


def _threshold_policy(
    view: View, state_grid: StateGrid, mean: _Solved, sizes: Sizes, alpha: float, report: OnProgress
) -> tuple[ThresholdPolicy, Plan]:
    control = mean.control
    values = mean.solution.values
    pilot = mean.pilot
    problem = control.dynamics.problem
    is_stationary = len(control.times) == 1
    times, timeline = _times(state_grid, sizes.steps)
    if is_stationary:
        # Actions are held for a step, which must be short beside the motion too.
        rate = max(rates_at(probe, view.centre[None]).drift for probe in state_grid.probes)
        steps = round(sizes.steps * np.clip(rate * pilot.lifetime / 3, 1.5, 6))
        times = problem.t0 + np.linspace(0, 6 * pilot.lifetime, steps + 1)
    weights = pilot.visits if is_stationary else np.where(control.is_instant[:, None], pilot.present[:-1], pilot.visits)
    typical = divide((weights * values).sum(-1), weights.sum(-1))
    apart = np.sqrt((pilot.visits * (values - typical[:, None]) ** 2).sum() / pilot.visits.sum())
    from_start = abs((control.mesh.interpolation(view.centre[None], 2) @ values[0])[0] - typical[0])
    origins = np.interp(times, control.times[: len(typical)], typical)
    if not is_stationary and control.is_instant[-1]:
        origins[-1] = control.sense * divide(pilot.present[-1] @ pilot.moments.mean[-1], pilot.present[-1].sum())
    thresholds = ThresholdGrid.spanning(
        pilot.scales[0] / 2, 6 * pilot.scales[0] + 5 * apart + from_start, sizes.thresholds, alpha
    )

    candidates = _candidates(control, mean.solution.codes[0])
    last = None if problem.horizon is not None else values[-1] * (is_stationary or not control.is_instant[-1])
    placed = place(problem, view.centre[None], times[:1])
    finer = dataclasses.replace(control, times=times, timeline=timeline)
    plan = best_cvar(finer, candidates, thresholds, origins, last, placed.points[0], alpha, report)
    shape = control.mesh.shape
    threshold = plan.threshold + control.sense * placed.paid[0]
    kept, axes = _sound_nodes(state_grid, mean)
    policy = ThresholdPolicy(
        view,
        control.dynamics.action_set,
        None if is_stationary else TableTimes.of(times, finer.is_instant),
        axes,
        candidates.swapaxes(0, 1).reshape(*shape, len(candidates), -1)[kept],
        thresholds.nodes,
        origins,
        plan.chosen.reshape(len(plan.chosen), *shape, -1)[:, *kept],
        np.asarray(threshold),
        np.asarray(control.sense),
    )
    return policy, plan


def _candidates(control: ControlProblem, best: np.ndarray) -> np.ndarray:
    """`[candidate, node, code]`: the best for the mean, constant actions, and for an interval some near the first."""
    action_set = control.dynamics.action_set
    candidates = [best, *(0 * best + code for code in action_set.lattice())]
    if not action_set.is_listed:
        moves = 2.0 ** -np.arange(4, 10, action_set.width)
        candidates += [
            best + sign * move * unit for unit in np.eye(action_set.width) for move in moves for sign in (-1, 1)
        ]
    return control.allowed(np.array(candidates))


def _warning(values: list[float], scale: float, sense: float) -> str | None:
    if abs(values[1] - values[0]) <= _MOST_CHANGE * scale:
        return None
    return (
        f"The objective is {sense * values[1]:.4g} on the grid, and {sense * values[0]:.4g} on one half as fine, "
        "so the policy may be well short of the best. Raise effort."
    )
