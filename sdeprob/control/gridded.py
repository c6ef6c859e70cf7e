"""The best policy in one or two state dimensions: find where its paths go, then solve there finely."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sdeprob.control.arena import Arena, Steered
from sdeprob.control.howard import Solution, best_mean
from sdeprob.control.menu import Menu, problem_under
from sdeprob.control.shortfall import Needs, Plan, best_cvar
from sdeprob.control.tables import TablePolicy, ThresholdPolicy
from sdeprob.control.terrain import Terrain
from sdeprob.errors import SolverError
from sdeprob.grid.pilot import Pilot, marginal, run_pilot
from sdeprob.grid.starts import place
from sdeprob.laws.statistics import CVaR
from sdeprob.paths.pace import pace_of
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.feedback import Policy, View
from sdeprob.solvers import choice
from sdeprob.solvers.base import Report, Task, part_of
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.refiner import DEFAULT_BUDGET

_ROUNDS = 12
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
    menu, dimension = Menu.of(model), len(start)
    sense, hull = -1.0 if objective and objective.tail == "upper" else 1.0, np.array([start, start])
    hull = hull if over is None else np.array([np.minimum(start, over[0]), np.maximum(start, over[1])])
    scout = Steered.of(model, menu, (_SCOUTING[dimension].nodes,) * dimension)
    terrain = Terrain.of(scout, start, hull)

    def solved(sizes: Sizes, guess: _Scouted | None, report: Report = bool) -> _Scouted:
        shape = (sizes.nodes,) * dimension
        steered = scout if shape == scout.shape else Steered.of(model, menu, shape)
        arena = Arena(steered, *terrain.mesh(sizes.nodes), _times(terrain, sizes.steps), terrain.margin, sense)
        codes = None
        if guess is not None:
            codes = guess.solution.codes[-1][guess.arena.mesh.interpolation(arena.mesh.points, 2).argmax(1)]
        solution = best_mean(arena, terrain.lifetime, codes, report)
        inside = np.clip(start, *arena.mesh.points[[0, -1]])
        return _Scouted(arena, solution, run_pilot(arena.grid(solution.codes), inside[None], arena.times[:1]))

    scouted = _settled(terrain, hull, partial(solved, _SCOUTING[dimension]))
    report(0.2)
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


def _times(terrain: Terrain, steps: int) -> np.ndarray:
    problem = terrain.probes[-1]
    if problem.horizon is None and not problem.reads("t"):
        return np.array([problem.t0], float)
    span = 10 * terrain.lifetime if problem.horizon is None else float(problem.horizon - problem.t0)
    swings = pace_of(problem, terrain.start[None]).swings * span
    steps = round(steps * np.clip(max(span / terrain.lifetime / 3, swings / 4), 1, 16))
    return np.linspace(problem.t0, problem.t0 + span if problem.horizon is None else problem.horizon, steps + 1)


def _table_policy(view: View, found: _Scouted) -> TablePolicy:
    arena, table = found.arena, found.solution.table
    table = table.reshape(len(table), *arena.mesh.shape, -1)
    if len(arena.times) == 1:
        return TablePolicy(view, arena.steered.menu, None, arena.mesh.axes, table[0])
    return TablePolicy(view, arena.steered.menu, arena.times[:-1], arena.mesh.axes, table)


def _threshold_policy(
    view: View, terrain: Terrain, mean: _Scouted, sizes: Sizes, alpha: float, report: Report
) -> tuple[ThresholdPolicy, Plan]:
    arena, values, pilot = mean.arena, mean.solution.values, mean.pilot
    problem, is_stationary = arena.steered.problem, len(arena.times) == 1
    times = _times(terrain, sizes.steps)
    if is_stationary:
        # Actions are held for a step, which must be short beside the motion too.
        pace = max(pace_of(probe, view.centre[None]).drift for probe in terrain.probes)
        steps = round(sizes.steps * np.clip(pace * pilot.lifetime / 3, 1.5, 6))
        times = problem.t0 + np.linspace(0, 6 * pilot.lifetime, steps + 1)
    weights = pilot.visits / np.maximum(pilot.visits.sum(-1, keepdims=True), 1e-300)
    typical = (weights * values).sum(-1)
    apart = np.sqrt((pilot.visits * (values - typical[:, None]) ** 2).sum() / pilot.visits.sum())
    from_start = abs((arena.mesh.interpolation(view.centre[None], 2) @ values[0])[0] - typical[0])
    origins = np.interp(times, arena.times[: len(typical)], typical)
    needs = Needs.spanning(pilot.scales[0] / 2, 6 * pilot.scales[0] + 5 * apart + from_start, sizes.needs, alpha)

    candidates = _candidates(arena, mean.solution.codes[0])
    last = None if problem.horizon is not None else values[-1]
    placed = place(problem, view.centre[None], times[:1])
    plan = best_cvar(
        dataclasses.replace(arena, times=times), candidates, needs, origins, last, placed.points[0], alpha, report
    )
    shape, threshold = arena.mesh.shape, plan.threshold + arena.sense * placed.paid[0]
    policy = ThresholdPolicy(
        view,
        arena.steered.menu,
        None if is_stationary else times[:-1],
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
