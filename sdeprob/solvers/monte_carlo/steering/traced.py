"""Looking for rare outcomes under `jit`, where no search can choose its next step.

The paths go along a fixed set of routes: each direction of the Brownian motions together and alone, early jumps, and
each drawn number. What they find beyond the ordinary paths counts as error, and does not change the law.
"""

import functools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob._tracing.batching import over_paths
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import Solution, Task
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.tails import SampleSummary
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathFunction
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.sobol import SobolBridge
from sdeprob.simulation.state import PathState
from sdeprob.simulation.steering.inputs import Inputs, steered_problem
from sdeprob.simulation.steering.paths import SteeredPath
from sdeprob.simulation.steering.watching import Watch
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.solvers.monte_carlo.missed_outcomes import with_missed_tails
from sdeprob.solvers.monte_carlo.planning import PathPlan, bridge_decay
from sdeprob.solvers.monte_carlo.saved import observe
from sdeprob.solvers.monte_carlo.steering.mixtures import Gaussian, Mixture
from sdeprob.solvers.monte_carlo.steering.routes import axes_of
from sdeprob.solvers.monte_carlo.steering.screening import has_hidden_branches

_PATHS = 8192  # over all starts
_FEWEST_PATHS = 16  # from each start
_MOST_NORMALS = 2**20  # in all, since they are a constant of the compiled code
_MOST_DIRECTIONS = 24  # of each kind
_RADIUS = 4.5  # at which a route's paths are centred
_RADIUS_SCALE = 1.6
_SEEN_PATHS = 4  # that must have met an outcome, for the sampling error to show it
_MOST_DISAGREEMENT = 4  # the ratio of a fine and a coarse return, from the median, at which a path counts as unstable
_MARGIN = 1.5  # on what so few paths find


def with_fixed_routes(solution: Solution, task: Task, plan: PathPlan, sizes: Sizes, scheme: Scheme) -> Solution:
    """Returns a traced solution with the error of what steered paths find beyond its ordinary ones."""
    problem = task.problem
    has_events = problem.absorbers or problem.reflectors or problem.jumps
    if not problem.is_random or not (has_events or has_hidden_branches(problem)):
        return solution
    steered = steered_problem(problem, span=None, time_scales=0.0, jumps=0.0)
    inputs = steered.inputs
    if not inputs.size:
        return solution
    starts = len(task.starts)
    count = max(min(_PATHS // starts, _MOST_NORMALS // inputs.size, 8 * sizes.paths), _FEWEST_PATHS)
    stand_in = TimeGrid.graded(1.0, 2 * plan.pairs, sizes.growth)  # the true grid may be traced
    bridge = SobolBridge.on(stand_in, inputs.motions, bridge_decay(problem, sizes.growth), 1, inputs.blocks)
    normals, weights = _fixed_draws(inputs, tuple(np.ravel(bridge.rotation)), count)
    simulation = Simulation(
        steered.problem, plan.simulation.grid, NoiseSource(task.key, bridge), np.array([plan.pairs])
    )
    function = SteeredPath(inputs, Watch(()), scheme, _observe_return)
    arguments = jax.lax.stop_gradient((simulation, steered.priors, jnp.asarray(task.starts)))
    fine, coarse = _returns(function, Loops.for_xla(), *arguments, normals)
    law = jax.lax.stop_gradient(solution.law)
    return with_missed_tails(solution, _MARGIN * _missed(law, sizes.paths, fine, coarse, weights))


@functools.lru_cache(8)
def _fixed_draws(inputs: Inputs, rotation: tuple[float, ...], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the normals and the weights of so many paths. `rotation` has the entries of the bridge's."""
    brownian = []
    if inputs.blocks:
        blocks = np.reshape(rotation, (inputs.blocks, inputs.blocks))
        together = np.full(inputs.motions, inputs.motions**-0.5)
        first = np.eye(inputs.blocks)[0]
        # The first principal direction is the likeliest route, so it is listed several times.
        brownian = [np.outer(first, together)] * 4 + [np.outer(block, together) for block in blocks]
        brownian += [np.outer(first, motion) for motion in np.eye(_MOST_DIRECTIONS, inputs.motions)[: inputs.motions]]
    directions = [sign * np.pad(row.ravel(), (0, inputs.size - row.size)) for row in brownian for sign in (1, -1)]
    directions += [axis.direction for axis in axes_of(inputs, _MOST_DIRECTIONS, longest_run=3)]
    routes = [Gaussian(_RADIUS * direction, direction[None], np.array([_RADIUS_SCALE])) for direction in directions]
    draws = Mixture(routes, np.ones(len(routes)), ladder_share=0.1).draws(np.random.default_rng(0), count)
    return draws.normals.T, draws.weights


@partial(jit, static_argnums=(0, 1))
def _returns(
    function: PathFunction, loops: Loops, simulation: Simulation, priors: Any, starts: Array, normals: Array
) -> Float[Array, "level start path"]:
    """Returns the returns of the fine and the coarse paths, which go through the same code in turn."""
    count = normals.shape[-1]
    numbers = jnp.tile(jnp.arange(count, dtype=np.uint32), len(starts))
    per_path = (jnp.repeat(starts.T, count, -1), jnp.tile(normals, len(starts)), numbers)

    def at_level(level: Array) -> Array:
        problem, *other_fields = simulation.at_level(level)
        of_one_path = partial(function, problem, (other_fields, priors), loops=loops)
        values, _ = over_paths(of_one_path, per_path, numbers)
        return values.reshape(len(starts), count)

    return jax.lax.map(at_level, np.arange(2, dtype=np.int32))


def _observe_return(problem: FullProblem, state: PathState) -> Array:
    return observe(problem, state).value


def _missed(
    law: QuantileFunction, paths: int, fine: Array, coarse: Array, weights: Float[np.ndarray, " path"]
) -> Float[Array, "start 2"]:
    """Returns how much more of the mean the steered paths find in the lower and the upper tail than the law has there.

    Both give the expected excess `E[(±G - c)⁺]` over a threshold `c`, which lies one spread beyond the return that
    `_SEEN_PATHS` of the ordinary paths pass. The extrapolated tails are taken off, as the sampling error has them.
    """
    summary = SampleSummary.of(law, paths)
    share = min(_SEEN_PATHS / paths, 0.5)
    # The lower tail is negated, so that both are upper tails. Arrays below have the axes `(start, tail, path or cell)`.
    outward = np.array([[-1.0], [1.0]])
    # The lower tail is read just above its level, so that an atom which ends there is treated as in the upper tail.
    thresholds = outward * law.quantile(law.for_each_law([share + 1e-12, 1 - share]))[..., None]
    # The share of the scale keeps the threshold clear of a law that has no spread.
    thresholds += (summary.spread + 1e-3 * summary.scale)[:, None, None]

    # Steering can make a step unstable, and the fine and the coarse path then part. Such a path is put at the median,
    # which is short of both thresholds, so that it adds no excess.
    median = summary.median[:, None]
    deviation = fine - median
    distance = jnp.abs(deviation)
    coarse_distance = (coarse - median) * jnp.sign(deviation)  # negative if it is on the other side
    agree = (coarse_distance < _MOST_DISAGREEMENT * distance) & (distance < _MOST_DISAGREEMENT * coarse_distance)
    returns = jnp.where(jnp.isfinite(deviation + coarse_distance) & agree, fine, median)

    steered_excess = (weights * jnp.maximum(outward * returns[:, None] - thresholds, 0)).mean(-1)
    ordinary_excess = (law.mass[:, None] * jnp.maximum(outward * law.middle[:, None] - thresholds, 0)).sum(-1)
    return jnp.maximum(steered_excess - ordinary_excess - summary.tails.excess, 0)
