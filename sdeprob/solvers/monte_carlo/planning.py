"""From Monte Carlo's sizes to the simulation that its paths take."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced, namespace
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import Errors, ErrorSource, Task
from sdeprob.laws.joint import SCRAMBLES
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.clocks import may_switch_with_a_clock
from sdeprob.problem.time.timeline import Timeline, find_timeline, waits_for_values
from sdeprob.problem.tracing import Point
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource, Sharing
from sdeprob.simulation.sobol import SobolBridge, block_count
from sdeprob.simulation.stress import Stress
from sdeprob.simulation.time_grid import TimeGrid, graded_shares
from sdeprob.simulation.traced_grids import grid_at_run_time

SWITCHES = ErrorSource("switches")
_TRACED_LIFETIMES = 8  # for which paths are followed under `jit`, if `until` is left out


def path_sizes(paths: int | None, steps: float | None, until: float | None = None, growth: float | None = 1.0) -> Sizes:
    """Returns the sizes of a run of paths. They mean what the arguments of `MonteCarlo` do."""
    return Sizes(paths=paths, steps=steps, until=until, growth=growth)


def given_path_sizes(solver: Any) -> Sizes:
    """Returns those that a `MonteCarlo` has, with `None` for each that is left out."""
    return path_sizes(solver.paths, solver.steps, solver.until, solver.growth)


class PathPlan(NamedTuple):
    simulation: Simulation
    pairs: int  # of steps
    is_resolved: Array  # whether the steps follow everything that happens in time

    def errors(self, starts: int) -> Errors:
        return {SWITCHES: namespace(self.is_resolved).where(self.is_resolved, 0.0, np.ones(starts))}


def timeline_of(task: Task, until: float | None) -> Timeline:
    problem = task.problem
    end = problem.t0 + (until or 0.0) if problem.horizon is None else problem.horizon
    return find_timeline(problem, end, task.starts, with_clocks=True)


def plan_simulation(task: Task, sizes: Sizes) -> PathPlan:
    problem = task.problem
    timeline = _known_timeline(task, sizes)
    if timeline is not None:
        grid = even = TimeGrid.over(timeline, sizes.steps, sizes.growth)
        is_resolved = timeline.warning is None
        shares = graded_shares(timeline, sizes.growth)
    else:
        span = problem.horizon - problem.t0 if problem.horizon is not None else sizes.until or _default_cut(task)
        grid = TimeGrid.graded(span, sizes.steps, sizes.growth)
        is_resolved = True
        steps = sizes.steps
        if problem.changes_in_time or may_switch_with_a_clock(problem):
            grid, is_resolved, steps = grid_at_run_time(problem, span, task.starts, sizes.steps, sizes.growth)
        even = TimeGrid.graded(1.0, steps, sizes.growth)
        shares = np.ones(1)

    pairs = int(even.pairs)
    saves = np.array([pairs])
    if problem.horizon is None:
        # Paths are saved near half time, at the end, and midway between, to see how fast returns settle.
        late = math.log(2 / (1 + 1 / sizes.growth)) / math.log(sizes.growth) if sizes.growth > 1 else 0.5
        begins = np.interp([1 - late, 1 - late / 2], np.r_[0, shares.cumsum()], even.indices[: len(shares) + 1] / 2)
        windows = np.maximum(np.rint(np.diff(begins, append=pairs)), 1).astype(int)
        saves = np.maximum(pairs - np.array([windows.sum(), windows[1], 0]), 0)
    decay = 1.5 * sizes.growth if problem.horizon is None or sizes.growth > 1.5 else 0.5
    bridge = SobolBridge.on(even, problem.motions, min(decay, 30) * (not _pays_only_at_the_end(problem)), SCRAMBLES)
    sharing = Sharing(task.key, np.uint32(1), np.uint32(2**32 - 1)) if problem.priors else None
    stress = Stress.blank(problem.motions, len(problem.jumps)) if _may_hide_a_tail(problem) else None
    return PathPlan(
        Simulation(problem, grid, NoiseSource(task.key, bridge, sharing, stress), saves), pairs, is_resolved
    )


def _known_timeline(task: Task, sizes: Sizes) -> Timeline | None:
    """Or `None`, if it depends on traced numbers."""
    problem = task.problem
    if not task.is_traced:
        return timeline_of(task, sizes.until)
    if is_traced(problem.t0, problem.horizon) or (problem.horizon is None and not sizes.until):
        if problem.horizon is not None or is_traced(problem.t0, problem.discount_rate):
            return None
        with jax.core.eval_context():
            sizes = sizes.replace(until=float(_default_cut(task)))
    if not is_traced(problem, task.starts):
        return timeline_of(task, sizes.until)
    end = problem.t0 + sizes.until if problem.horizon is None else problem.horizon
    if waits_for_values(problem, end) or may_switch_with_a_clock(problem):
        return None
    return find_timeline(problem, end, np.ones((1, problem.layout.size)))


def _default_cut(task: Task) -> Array:
    """For a constant discount."""
    problem = task.problem
    return _TRACED_LIFETIMES / jax.lax.stop_gradient(problem.rate(Point(0.0, jnp.zeros(problem.dimension))))


def _pays_only_at_the_end(problem: FullProblem) -> bool:
    is_watched = problem.absorbers or problem.reflectors or problem.tracks or problem.dated
    return problem.horizon is not None and not (is_watched or problem.reward.follows_path)


def _may_hide_a_tail(problem: FullProblem) -> bool:
    """Polynomials of a path with additive noise have tails that are plain to see."""
    is_plain = problem.noise is None or problem.noise.amplitude.is_constant
    is_plain &= all(one.is_polynomial for one in problem.coefficients) and not (problem.levels or problem.absorbers)
    return bool(problem.jumps or (block_count(problem.motions) and not is_plain))
