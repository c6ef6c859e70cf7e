"""Turning Monte Carlo's sizes into a `Simulation`: the time grid, the save times, and the source of the noise."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, ArrayLike, KeyData, is_traced, namespace
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import Errors, ErrorSource, Task
from sdeprob.laws.joint import SCRAMBLES
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.clocks import may_switch_with_a_clock
from sdeprob.problem.time.timeline import Timeline, find_timeline, waits_for_values
from sdeprob.problem.tracing import Point
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource, Sharing
from sdeprob.simulation.sobol import SobolBridge
from sdeprob.simulation.time_grid import TimeGrid, graded_shares
from sdeprob.simulation.traced_grids import grid_at_run_time

SWITCHES = ErrorSource("switches")
LIFETIMES_PER_GROWTH = 1.5  # steps that grow by the factor `g` suit paths that are followed for `1.5 g` lifetimes
NO_PERIOD = np.uint32(2**32 - 1)  # a `Sharing.period` that is so long that no noise repeats

TRACED_LIFETIMES = 8  # for which paths are followed under `jit`, if `until` is left out
_EVEN_STEP_DECAY = 0.5  # the Sobol bridge's `decay`, where there is a horizon and the steps hardly grow
_MOST_DECAY = 30  # of the Sobol bridge


def path_sizes(paths: int | None, steps: float | None, until: float | None = None, growth: float | None = 1.0) -> Sizes:
    """Returns the sizes of a run of paths. They mean what the arguments of `MonteCarlo` do."""
    return Sizes(paths=paths, steps=steps, until=until, growth=growth)


def given_path_sizes(solver: Any) -> Sizes:
    """Returns the sizes that a `MonteCarlo` was given, with `None` for each that is left out."""
    return path_sizes(solver.paths, solver.steps, solver.until, solver.growth)


def independent_key(key: KeyData, stream: int) -> KeyData:
    """Returns a key for each numbered stream, whose noise is independent of the others' and of the given key's."""
    return np.random.SeedSequence([*key, stream]).generate_state(2)


class PathPlan(NamedTuple):
    """How the paths of one run are simulated.

    Attributes:
        pairs: The number of pairs of steps, which is known even where the simulation's grid is traced.
        is_resolved: Whether the steps land on every date and switch.
    """

    simulation: Simulation
    pairs: int
    is_resolved: ArrayLike

    def errors(self, starts: int) -> Errors:
        """Returns an error of 1 at each of so many starts if the steps miss a switch, and otherwise 0."""
        return {SWITCHES: namespace(self.is_resolved).where(self.is_resolved, 0.0, np.ones(starts))}


def timeline_of(task: Task, until: float | None) -> Timeline:
    """Returns the dates and switches up to the horizon, or with no horizon, those in the time `until` after `t0`."""
    problem = task.problem
    end = problem.t0 + (until or 0.0) if problem.horizon is None else problem.horizon
    return find_timeline(problem, end, np.asarray(task.starts), with_clocks=True)


def plan_simulation(task: Task, sizes: Sizes) -> PathPlan:
    """Returns the plan of a run at these sizes. The task may be traced."""
    problem = task.problem
    timeline = _known_timeline(task, sizes)
    is_resolved: ArrayLike
    if timeline is not None:
        grid = TimeGrid.over(timeline, sizes.steps, sizes.growth)
        is_resolved = timeline.warning is None
        concrete_grid = grid
        piece_shares = graded_shares(timeline, sizes.growth)
    else:
        grid, is_resolved, steps = _traced_grid(task, sizes)
        # The save times and the Sobol bridge need concrete numbers, so a grid with as many steps stands in.
        concrete_grid = TimeGrid.graded(1.0, steps, sizes.growth)
        piece_shares = np.ones(1)

    pairs = int(concrete_grid.pairs)
    if problem.horizon is None:
        save_pairs = _late_save_pairs(concrete_grid, pairs, piece_shares, sizes.growth)
    else:
        save_pairs = np.array([pairs])
    noise = _noise_source(task, concrete_grid, sizes.growth)
    return PathPlan(Simulation(problem, grid, noise, save_pairs), pairs, is_resolved)


def _known_timeline(task: Task, sizes: Sizes) -> Timeline | None:
    """Returns the run's timeline, or `None` if it depends on traced numbers.

    A timeline that is known while tracing gives a concrete grid. Otherwise `_traced_grid` must build the grid at run
    time. A traced task runs under `jit`, `vmap` or `grad`, but any of its numbers may still be concrete. The timeline
    is unknown if they leave open its start, its end, or a *breakpoint*, which is a date or a switch of a coefficient.
    """
    problem = task.problem
    until = sizes.until
    if not task.is_traced:
        return timeline_of(task, until)
    if is_traced(problem.t0, problem.horizon):
        return None
    if problem.horizon is None and not until:
        if is_traced(problem.discount_rate):
            return None
        # Under `jit`, JAX would trace even this arithmetic on concrete numbers, and `float` would fail.
        with jax.core.eval_context():
            until = float(_default_cut(problem))
    if not is_traced(problem, task.starts):
        return timeline_of(task, until)

    # Other numbers are traced. If none of them can move a breakpoint, any state can stand in for the starts.
    end = problem.t0 + until if problem.horizon is None else problem.horizon
    if waits_for_values(problem, end) or may_switch_with_a_clock(problem):
        return None
    return find_timeline(problem, end, np.ones((1, problem.layout.size)))


def _traced_grid(task: Task, sizes: Sizes) -> tuple[TimeGrid, ArrayLike, int]:
    """Returns a grid that depends on traced numbers, whether it lands on every breakpoint, and its number of steps."""
    problem = task.problem
    span = (sizes.until or _default_cut(problem)) if problem.horizon is None else problem.horizon - problem.t0
    if problem.changes_in_time or may_switch_with_a_clock(problem):
        return grid_at_run_time(problem, span, task.starts, sizes.steps, sizes.growth)
    return TimeGrid.graded(span, sizes.steps, sizes.growth), True, sizes.steps


def _default_cut(problem: FullProblem) -> Array:
    """Returns the time for which traced paths are followed by default. The discount rate must be constant."""
    discount_rate = problem.rate(Point(0.0, jnp.zeros(problem.dimension)))
    # The cut is a numerical setting and no part of the model, so the gradient in the rate must not move it.
    return TRACED_LIFETIMES / jax.lax.stop_gradient(discount_rate)


def _late_save_pairs(
    grid: TimeGrid, pairs: int, piece_shares: Float[np.ndarray, " piece"], growth: float
) -> Int[np.ndarray, " 3"]:
    """Returns the numbers of pairs after which to save paths that are cut, to see how fast their returns settle.

    They are saved near half time, at the end, and midway between those in steps, which makes two windows of time. With
    steps that grow by the factor `g`, the share `log(2 / (1 + 1 / g)) / log g` of them comes after half time.

    Args:
        piece_shares: The share of the steps that the growth alone gives to each piece of time between two breakpoints.
    """
    late_share = math.log(2 / (1 + 1 / growth)) / math.log(growth) if growth > 1 else 0.5
    # Those shares of the steps hold for a grid with no dates. Interpolation maps them to this grid's pairs, in which
    # short pieces have more than their share. Each window then gets at least one pair.
    shares_at_edges = np.r_[0, piece_shares.cumsum()]
    pairs_at_edges = grid.indices[: len(piece_shares) + 1] / 2
    window_starts = np.interp([1 - late_share, 1 - late_share / 2], shares_at_edges, pairs_at_edges)
    window_pairs = np.maximum(np.rint(np.diff(window_starts, append=pairs)), 1).astype(int)
    # The saves are counted back from the end. With a single pair, the first two both fall at the start.
    return np.maximum(pairs - np.array([window_pairs.sum(), window_pairs[1], 0]), 0)


def _noise_source(task: Task, grid: TimeGrid, growth: float) -> NoiseSource:
    """Returns Sobol noise on this grid."""
    problem = task.problem
    bridge = SobolBridge.on(grid, problem.motions, bridge_decay(problem, growth), SCRAMBLES)
    # Each path has its own parameters and its own noise. `by_draw` changes those numbers, and so compiles nothing.
    sharing = Sharing(task.key, np.uint32(1), NO_PERIOD) if problem.priors else None
    return NoiseSource(task.key, bridge, sharing)


def bridge_decay(problem: FullProblem, growth: float) -> float:
    """Returns the `decay` for which noise at the end counts about `exp(-decay)` times as much as at the start.

    Under a discount that is the number of lifetimes in the span, which the growth of the steps shows.

    The bridge spends its first Sobol coordinates, which are the most even, on the noise that counts most. The choice
    affects the sampling error, and not the law.
    """
    # The last state depends on early and late noise alike.
    if _pays_only_at_the_end(problem):
        return 0.0
    if problem.horizon is not None and growth <= 1.5:
        return _EVEN_STEP_DECAY
    return min(LIFETIMES_PER_GROWTH * growth, _MOST_DECAY)


def _pays_only_at_the_end(problem: FullProblem) -> bool:
    """Returns whether the return depends on the path only through its state at the horizon."""
    is_watched = problem.absorbers or problem.reflectors or problem.tracks or problem.dated
    return problem.horizon is not None and not (is_watched or problem.reward.follows_path)
