"""One stage of one replica: its paths are resampled, tilted, and taken a few steps on.

Most copies go where the weight times the importance is large, and the rest evenly over each feature's range, which
finds routes that the importance function does not know. Neither choice can bias the result. A coarse path travels
with each fine one, and has a weight of its own.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, divide, root
from sdeprob._runtime.compiling import jit_on_one_core
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.backends import map_paths
from sdeprob.simulation.costs import forecast
from sdeprob.simulation.engine import Simulation, advance_path, start_path
from sdeprob.simulation.events import events_of
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathMap
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import Origin, PathState
from sdeprob.simulation.tilting import JumpTilt, Tilt, bin_edges, outcome_at
from sdeprob.solvers.monte_carlo.saved import observe
from sdeprob.solvers.monte_carlo.splitting.event import RareEvent, ends_at_once, features, leading
from sdeprob.solvers.monte_carlo.splitting.importance import Importance

_BINS = 24  # of a feature's range
_MOST_SHIFT = 1.5  # of a stage's Brownian increment, in its standard deviations
_FACTORS = 0.2, 3.0  # by which a bin's intensity may be multiplied; more is added, so a rate that rises does no harm
# jumps in a stage
_MOST_ADDED = 2.0
_EXPLORING = 0.5


class Steering(NamedTuple):
    event: RareEvent
    importance: Importance
    exploring: Array  # the share of the copies
    least: Array  # chance that is worth exploring


class Population(NamedTuple):
    """Every array has the axes `[level, ..., path]`. A path that has ended, and been counted, has no weight."""

    state: PathState
    features: Array  # with the share of the steps that are done first
    outcome: Array  # if it ended now


def started(simulation: Simulation, event: RareEvent, start: np.ndarray, paths: int, levels: int) -> Population:
    problem, *rest = simulation
    found = map_paths(PathMap(_started_path, problem, (rest, event), start[:, None], paths))
    found = found._replace(state=found.state._replace(log_weight=found.state.log_weight - np.log(paths)))
    return jax.tree.map(lambda array: np.stack([array] * levels), found)


def _started_path(problem: FullProblem, shared: Any, start: Array, number: Array, loops: Loops) -> Population:
    rest, event = shared
    simulation = Simulation(problem, *rest)
    state = start_path(simulation, simulation.noise.origin(problem, start, number, loops))
    return Population(state, *_measured(problem, event, 0.0, state))


def advanced(
    simulation: Simulation, guide: Steering, population: Population, stage: int, pairs: tuple[int, int], scheme: Scheme
) -> tuple[Population, tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Takes the population from one count of pairs to another.

    It also returns each path's parent, its log weight before the steps, and its log weight after them.
    """
    problem, *rest = simulation
    count = population.outcome.shape[-1]
    offset = np.random.default_rng([*simulation.noise.key, stage]).random()
    parent, log_weight, strength = jax.device_get(
        _resampled(
            guide, population.features, population.state.log_weight, population.state.ending, offset, leading(problem)
        )
    )
    state = population.state.take(parent)._replace(log_weight=log_weight)
    is_fine = (population.state.is_alive[0] & (np.exp(population.state.log_weight[0]) > 0))[parent]
    shared = (rest, guide, np.uint32(count * (stage + 1)), np.array(pairs, np.int32))
    job = PathMap(_Stage(scheme), problem, shared, (state, is_fine, strength), count)
    found = map_paths(job, prefers_kernel=forecast(problem, scheme, count, 2 * (pairs[1] - pairs[0])).prefers_kernel)
    after = np.where(log_weight > -np.inf, found.state.log_weight, -np.inf)
    going = found.state._replace(log_weight=np.where(found.state.is_alive, after, -np.inf))
    return found._replace(state=going), (parent, log_weight, after)


@partial(jit_on_one_core, static_argnums=5)
def _resampled(
    guide: Steering, features: Array, log_weight: Array, ending: Array, offset: Array, leading_count: int
) -> tuple[Array, Array, Array]:
    """Resamples systematically. Returns each copy's parent, its log weights, and how much of it the guide chose."""
    count = features.shape[-1]
    weights = jnp.exp(log_weight)
    lead = jnp.where((ending[0] < 0) & (weights[0] > 0), features[0], features[-1])
    chances = jnp.exp(guide.importance.log_chance(features.swapaxes(1, 2)))
    guided = (1 - guide.exploring) * _normalised((weights * chances).sum(0))
    shares = _normalised(guided + guide.exploring * _spread(leading_count, guide, lead[1:], weights.max(0)))
    parent = jnp.searchsorted(shares.cumsum(), (np.arange(count) + 0.999 * offset) / count, method="scan")
    parent = jnp.minimum(parent, count - 1)
    copies = count * shares[parent]
    return (
        parent,
        jnp.where(copies > 0, log_weight[:, parent] - jnp.log(copies), -jnp.inf),
        divide(guided, shares)[parent],
    )


class _Stage(NamedTuple):
    """Tilts one copy and takes it on, at each level. The fine path decides the tilt until it ends, then the coarse."""

    scheme: Scheme

    def __call__(self, problem: FullProblem, shared: Any, own: Any, index: Array, loops: Loops) -> Population:
        rest, guide, first_number, (first, stop) = shared
        states, is_fine, strength = own
        simulation = Simulation(problem, *rest)
        grid = simulation.grid
        events = events_of(problem)
        lead = jax.tree.map(lambda array: jnp.where(is_fine, array[0], array[-1]), states)
        length = grid.elapsed(2 * stop) - grid.elapsed(2 * first)
        tilt = _tilt(problem, guide, (first + stop) / 2 / grid.pairs, length, lead, strength)
        fresh = simulation.noise.origin(problem, lead.origin.start, first_number + index, loops)
        origin = fresh._replace(start=lead.origin.start, params=lead.origin.params, tilt=tilt)
        levels = len(states.ending)

        def measure(problem: FullProblem, state: PathState) -> tuple[Array, Array]:
            return _measured(problem, guide.event, stop / grid.pairs, state)

        def renewed(state: PathState, origin: Origin) -> tuple[Any, ...]:
            return tuple(event.renewed(memory, origin) for event, memory in zip(events, state.memory, strict=True))

        def moved(both: tuple[PathState, Array]) -> Population:
            state, is_coarse = both
            copy = state._replace(origin=origin, memory=renewed(state, origin), interruptions=0 * state.interruptions)
            at_level = simulation.at_level(is_coarse if levels > 1 else 1)  # exact steps need no halves
            after, measured = advance_path(at_level, copy, first, stop, self.scheme, measure, loops)
            return Population(after._replace(origin=state.origin, memory=renewed(after, fresh)), *measured)

        return jax.lax.map(moved, (states, np.arange(levels, dtype=np.int32)))


def _measured(problem: FullProblem, event: RareEvent, share: Array, state: PathState) -> tuple[Array, Array]:
    problem = problem.given(state.origin.params)
    value = observe(problem, state).value
    outcome = jnp.where(jnp.isnan(value), jnp.nan, event.outcome(problem, value, state.ending, state.elapsed))
    return jnp.append(share, features(problem, event, state)), outcome


def _spread(leading_count: int, guide: Steering, measured: Array, weights: Array) -> Array:
    """Shares that are equal for each occupied bin of each feature. Half go to the features that lead to the event."""
    is_leading = np.arange(len(measured))[:, None] < leading_count
    is_going = weights > 0
    apart = jnp.where(is_going, measured - (measured * _normalised(weights)).sum(1, keepdims=True), 0)
    size = (abs(apart) * _normalised(weights)).sum(1, keepdims=True)
    size = jnp.maximum(size, 1e-3 * abs(apart).mean(1, keepdims=True)) + 1e-10 * abs(measured).mean(1, keepdims=True)
    # The mean of a skewed feature may lie beyond most paths, so its bins begin a little below that.
    scores = jnp.arcsinh(divide(jnp.where(is_leading, jnp.maximum(apart, -size), apart), 4 * size))
    low = scores.min(1, keepdims=True)
    bins = (divide(scores - low, scores.max(1, keepdims=True) - low) * (_BINS - 0.01)).astype(np.int32)
    bins += _BINS * np.arange(len(measured), dtype=np.int32)[:, None]
    masses = jnp.zeros(_BINS * len(measured)).at[bins].add(weights * jnp.ones_like(measured), mode="promise_in_bounds")
    shares = weights / jnp.maximum(masses, guide.least)[bins]
    shares = divide(shares, shares.sum(1, keepdims=True)) * (1e-6 + (abs(scores).max(1, keepdims=True) > 1e-3))
    halves = [(shares * part).sum(0) for part in (is_leading, ~is_leading)]
    return _normalised(sum(half / jnp.maximum(half.sum(), 1) for half in halves))


def _tilt(
    problem: FullProblem, guide: Steering, share: Array, length: Array, state: PathState, strength: Array
) -> Tilt:
    """That of Doob's h-transform, held for a stage. Copies that explore get little of it, and some far jumps."""
    problem = problem.given(state.origin.params)
    point = problem.confined(state.point(problem))

    def log_chance(state: PathState) -> Array:
        return guide.importance.log_chance(jnp.append(share, features(problem, guide.event, state)))

    brownian = jnp.zeros(0)
    here = log_chance(state)
    if problem.noise is not None:
        slope = jax.grad(lambda x: log_chance(state._replace(x=x)))(state.x)
        brownian = strength * jnp.nan_to_num(problem.loading(point, slope), posinf=0, neginf=0)
        brownian /= jnp.maximum(root((brownian**2).sum() * length) / _MOST_SHIFT, 1)

    def tilted(jump: Any) -> JumpTilt:
        def landing(level: Array) -> Array:
            size, reward = outcome_at(jump, point, level, *[jnp.stack(state.origin.key_data)] * 2)
            landed = state.paid(reward)._replace(x=state.x + size)
            ends, is_met = ends_at_once(problem, guide.event, landed)
            return jnp.where(ends, jnp.where(is_met, 0, guide.importance.floor), log_chance(landed))

        edges = bin_edges(jump)
        rate = jump.rate(point)
        ratios = jnp.exp(strength * jnp.nan_to_num(jax.vmap(landing)(edges) - here))
        ratios = (ratios[1:] + ratios[:-1]) / 2
        added = rate * np.diff(edges) * jnp.maximum(ratios - _FACTORS[1], 0)
        added /= jnp.maximum(added.sum() * length / _MOST_ADDED, 1)
        added += (rate > 0) * divide((1 - strength) * _EXPLORING, length * len(added) * len(problem.jumps))
        return JumpTilt((np.diff(edges) * jnp.clip(ratios, *_FACTORS)).cumsum(), added.cumsum())

    return Tilt(brownian, tuple(map(tilted, problem.jumps)))


def _normalised(values: Array) -> Array:
    return divide(values, values.sum())
