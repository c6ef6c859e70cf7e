"""The best policy in one or two state dimensions: find where its paths go, then solve there finely."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sdeprob.arrays import divide
from sdeprob.control.arena import Arena, Steered
from sdeprob.control.howard import Solution, best_mean
from sdeprob.control.menu import Menu, problem_under
from sdeprob.control.shortfall import Needs, Plan, best_cvar
from sdeprob.control.tables import TablePolicy, TableTimes, ThresholdPolicy
from sdeprob.control.terrain import Terrain
from sdeprob.errors import SolverError, warn
from sdeprob.grid.coefficients import tabulate
from sdeprob.grid.pilot import Pilot, marginal, run_pilot
from sdeprob.grid.starts import place
from sdeprob.grid.time_steps import grid_timeline, is_followed, step_times
from sdeprob.laws.statistics import CVaR
from sdeprob.paths.time_scales import rates_at
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.feedback import Policy, View
from sdeprob.solvers import choice
from sdeprob.solvers.base import Report, Task, part_of
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.refiner import DEFAULT_BUDGET
from sdeprob.timing.timeline import Timeline

_ROUNDS = 12
_SHORT_PIECES = 16  # a piece of time gets at least one in this many steps, unless there are very many
_MOST_STRETCH = 16  # of the number of steps, for a long span
_MISSED = {1: 1e-3, 2: 1e-2}  # the share of visits that the core leaves out on each side
_DOUBT = 0.1  # of the return's scale: how far a solve at half the sizes may differ


class Sizes(NamedTuple):
    nodes: int
    steps: int
    needs: int = 0

    def times(self, factor: float) -> "Sizes":
        return Sizes(*(max(round(size * factor), 12) for size in self))


_SCOUTING = {1: Sizes(129, 16), 2: Sizes(33, 8)}
_FOR_MEAN = {1: Sizes(1001, 64), 2: Sizes(91, 24)}
_FOR_CVAR = {1: Sizes(129, 128, 160), 2: Sizes(41, 64, 64)}


class _Scouted(NamedTuple):
    arena: Arena
    solution: Solution
    pilot: Pilot


def best_on_a_grid(
    model: Declaration,
    start: np.ndarray,
    over: np.ndarray | None,
    objective: CVaR | None,
    effort: float,
    report: Report,
) -> tuple[Policy, str | None]:
    """The policy, and any doubt about it."""
    menu, sense, plain = Menu.of(model), -1.0 if objective and objective.tail == "upper" else 1.0, build_problem(model)
    start, dimension = tabulate(plain, plain.t0, start[None]).flat[0], plain.dimension
    over = None if over is None else np.sort(tabulate(plain, plain.t0, over).flat, 0)
    hull = np.array([start, start] if over is None else [np.minimum(start, over[0]), np.maximum(start, over[1])])
    scout = Steered.of(model, menu, (_SCOUTING[dimension].nodes,) * dimension)
    terrain = Terrain.of(scout, start, hull)

    def solved(sizes: Sizes, guess: _Scouted | None, report: Report = bool) -> _Scouted:
        shape = (sizes.nodes,) * dimension
        steered = scout if shape == scout.shape else Steered.of(model, menu, shape)
        arena = Arena(steered, *terrain.mesh(sizes.nodes), *_times(terrain, sizes.steps), terrain.margin, sense)
        codes = None
        if guess is not None:
            codes = guess.solution.codes[-1][guess.arena.mesh.interpolation(arena.mesh.points, 2).argmax(1)]
        solution = best_mean(arena, terrain.lifetime, codes, report)
        inside = np.clip(start, *arena.mesh.points[[0, -1]])
        return _Scouted(arena, solution, run_pilot(arena.grid(solution.codes), inside[None], arena.times[:1]))

    scouted = _settled(terrain, hull, partial(solved, _SCOUTING[dimension]))
    report(0.2)
    if not is_followed(scouted.arena.timeline):
        warn("A coefficient changes too fast in time for a grid's steps, or has a pole, so the policy may be poor.")
    view = View(model._layout, start, terrain.core.copy() if over is None else over, model.t0)
    is_random = scouted.pilot.moments.variance.max() > 0
    if objective is None or objective.alpha == 1 or not is_random:
        sizes = _FOR_MEAN[dimension].times(effort)
        rough = solved(sizes.times(0.5), scouted)
        fine = solved(sizes, rough, partial(part_of, report, 0.8))
        values = [(one.arena.mesh.interpolation(start[None], 2) @ one.solution.values[0])[0] for one in (rough, fine)]
        doubt = _doubt(values, max(fine.pilot.scales[0], abs(values[1]) / 5), sense)
        return _table_policy(view, fine), doubt if fine.solution.is_settled else "Policy iteration did not settle."

    sizes = _FOR_CVAR[dimension].times(effort)
    means = [solved(each._replace(steps=each.steps // 4), scouted) for each in (sizes.times(0.5), sizes)]
    crude, crude_plan = _threshold_policy(view, terrain, means[0], sizes.times(0.5), objective.alpha, bool)
    policy, plan = _threshold_policy(view, terrain, means[1], sizes, objective.alpha, partial(part_of, report, 0.8))
    scale = means[1].pilot.scales[0]
    if not _doubt([crude_plan.cvar, plan.cvar], scale, sense):
        return policy, None
    # A grid's own figure settles far more slowly than the policy does, so paths have the last word.
    values = [_simulated(model, one, objective, sizes.steps) * sense for one in (crude, policy)]
    return policy, _doubt(values, scale, sense)


def _simulated(model: Declaration, policy: Policy, objective: CVaR, steps: int) -> float:
    task = Task(problem_under(model, policy), policy.view.centre[None], np.inf, np.zeros(2, np.uint32))
    law = choice.solve(MonteCarlo(paths=2**13, steps=2 * steps), task, DEFAULT_BUDGET, False).attempt.law
    return float(objective._of(law)[0])


def _settled(terrain: Terrain, hull: np.ndarray, solved: Callable[[_Scouted | None], _Scouted]) -> _Scouted:
    """Move the terrain's core to where the best policy's paths go, until it stays there."""
    scouted, walls = None, np.where(terrain.core == terrain.declared, terrain.core, hull)
    for _ in range(_ROUNDS):
        scouted = solved(scouted)
        axes, before = scouted.arena.mesh.axes, terrain.core
        shares = [np.cumsum(marginal(scouted.pilot, axis)) for axis in range(len(axes))]
        missed = _MISSED[len(axes)]
        ends = [np.searchsorted(share, [missed, 1 - missed]) + np.array([-1, 1]) for share in shares]
        visited = np.array([nodes[np.clip(end, 0, len(nodes) - 1)] for nodes, end in zip(axes, ends, strict=True)]).T
        core = np.array([np.minimum(visited[0], walls[0]), np.maximum(visited[1], walls[1])])
        # With no noise, paths may stay at one point, and the policy around it still matters.
        is_still = np.ptp(core, axis=0) < np.ptp(before, axis=0) / 8 * (scouted.pilot.moments.variance.max() == 0)
        terrain.core = np.where(is_still, before, core)
        if terrain.probes[0].is_unhurried and scouted.pilot.lifetime > 0:
            terrain.lifetime = scouted.pilot.lifetime
        if (abs(terrain.core - before) <= 0.3 * np.ptp(terrain.core, axis=0)).all():
            return scouted
    if scouted is None or (scouted.pilot.escapes() > 1e-2).any():
        raise SolverError(
            "No region holds the best policy's paths, so its return may be infinite. "
            "Narrow actions, raise discount_rate, or give a horizon."
        )
    return scouted


def _times(terrain: Terrain, steps: int) -> tuple[np.ndarray, Timeline | None]:
    problem = terrain.probes[-1]
    if problem.horizon is None and not problem.changes_in_time:
        return np.array([problem.t0], float), None
    end = problem.t0 + 10 * terrain.lifetime if problem.horizon is None else problem.horizon
    timeline = grid_timeline(problem, end, terrain.start[None])
    steps = round(steps * np.clip(float(end - problem.t0) / terrain.lifetime / 3, 1, _MOST_STRETCH))
    return step_times(timeline, steps, fewest=max(_SHORT_PIECES, timeline.pieces / _MOST_STRETCH * 4)), timeline


def _table_policy(view: View, found: _Scouted) -> TablePolicy:
    arena, table = found.arena, found.solution.table
    if len(arena.times) == 1:
        return TablePolicy(view, arena.steered.menu, None, arena.mesh.axes, table.reshape(*arena.mesh.shape, -1))
    table = table.swapaxes(0, 1).reshape(*arena.mesh.shape, len(table), -1)
    return TablePolicy(view, arena.steered.menu, TableTimes.of(arena.times, arena.is_instant), arena.mesh.axes, table)


def _threshold_policy(
    view: View, terrain: Terrain, mean: _Scouted, sizes: Sizes, alpha: float, report: Report
) -> tuple[ThresholdPolicy, Plan]:
    arena, values, pilot = mean.arena, mean.solution.values, mean.pilot
    problem, is_stationary = arena.steered.problem, len(arena.times) == 1
    times, timeline = _times(terrain, sizes.steps)
    if is_stationary:
        # Actions are held for a step, which must be short beside the motion too.
        rate = max(rates_at(probe, view.centre[None]).drift for probe in terrain.probes)
        steps = round(sizes.steps * np.clip(rate * pilot.lifetime / 3, 1.5, 6))
        times = problem.t0 + np.linspace(0, 6 * pilot.lifetime, steps + 1)
    weights = pilot.visits if is_stationary else np.where(arena.is_instant[:, None], pilot.present[:-1], pilot.visits)
    typical = divide((weights * values).sum(-1), weights.sum(-1))
    apart = np.sqrt((pilot.visits * (values - typical[:, None]) ** 2).sum() / pilot.visits.sum())
    from_start = abs((arena.mesh.interpolation(view.centre[None], 2) @ values[0])[0] - typical[0])
    origins = np.interp(times, arena.times[: len(typical)], typical)
    if not is_stationary and arena.is_instant[-1]:
        origins[-1] = arena.sense * divide(pilot.present[-1] @ pilot.moments.mean[-1], pilot.present[-1].sum())
    needs = Needs.spanning(pilot.scales[0] / 2, 6 * pilot.scales[0] + 5 * apart + from_start, sizes.needs, alpha)

    candidates = _candidates(arena, mean.solution.codes[0])
    last = None if problem.horizon is not None else values[-1] * (is_stationary or not arena.is_instant[-1])
    placed = place(problem, view.centre[None], times[:1])
    finer = dataclasses.replace(arena, times=times, timeline=timeline)
    plan = best_cvar(finer, candidates, needs, origins, last, placed.points[0], alpha, report)
    shape, threshold = arena.mesh.shape, plan.threshold + arena.sense * placed.paid[0]
    policy = ThresholdPolicy(
        view,
        arena.steered.menu,
        None if is_stationary else TableTimes.of(times, finer.is_instant),
        arena.mesh.axes,
        candidates.swapaxes(0, 1).reshape(*shape, len(candidates), -1),
        needs.nodes,
        origins,
        plan.chosen.reshape(len(plan.chosen), *shape, -1),
        np.asarray(threshold),
        np.asarray(arena.sense),
    )
    return policy, plan


def _candidates(arena: Arena, best: np.ndarray) -> np.ndarray:
    """`[candidate, node, code]`: the best for the mean, constant actions, and for an interval some near the first."""
    menu = arena.steered.menu
    candidates = [best, *(0 * best + code for code in menu.lattice())]
    if not menu.is_listed:
        moves = 2.0 ** -np.arange(4, 10, menu.width)
        candidates += [best + sign * move * unit for unit in np.eye(menu.width) for move in moves for sign in (-1, 1)]
    return arena.allowed(np.array(candidates))


def _doubt(values: list[float], scale: float, sense: float) -> str | None:
    if abs(values[1] - values[0]) <= _DOUBT * scale:
        return None
    return (
        f"The objective is {sense * values[1]:.4g} on the grid, and {sense * values[0]:.4g} on one half as fine, "
        "so the policy may be well short of the best. Raise effort."
    )
