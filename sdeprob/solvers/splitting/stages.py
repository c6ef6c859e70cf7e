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

from sdeprob.arrays import Array, divide, root
from sdeprob.devices import jit_on_one_core
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import SaveAt, Simulation, initialise, simulate
from sdeprob.simulation.events import events_of
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import PathState
from sdeprob.simulation.tilting import JumpTilt, Tilt, bin_edges, outcome_at
from sdeprob.solvers.monte_carlo.saved import observe
from sdeprob.solvers.splitting.aim import Aim, ends_at_once, features, leading
from sdeprob.solvers.splitting.importance import Importance

_BINS = 24  # of a feature's range
_MOST_SHIFT = 1.5  # of a stage's Brownian increment, in its standard deviations
_FACTORS = 0.2, 3.0  # by which a bin's intensity may be multiplied; more is added, so a rate that rises does no harm
_MOST_ADDED, _EXPLORING = 2.0, 0.5  # jumps in a stage


class Guide(NamedTuple):
    aim: Aim
    importance: Importance
    exploring: Array  # the share of the copies
    least: Array  # chance that is worth exploring


class Population(NamedTuple):
    """Every array has the axes `[level, ..., path]`. A path that has ended, and been counted, has no weight."""

    state: PathState
    features: Array  # with the share of the steps that are done first
    outcome: Array  # if it ended now


@partial(jax.jit, static_argnames=("paths", "levels"))
def started(simulation: Simulation, aim: Aim, start: Array, paths: int, levels: int) -> Population:
    problem, starts = simulation.problem, jnp.broadcast_to(start[:, None], (len(start), paths))
    origin = simulation.noise.origins(problem, starts, np.arange(paths, dtype=np.uint32))
    state = initialise(problem, origin, simulation.grid)
    state = state._replace(log_weight=state.log_weight - np.log(paths))
    found = Population(state, *_each(partial(_measured, problem, aim, 0.0))(state))
    return jax.tree.map(lambda array: jnp.stack([array] * levels), found)


@partial(jit_on_one_core, static_argnames="scheme")
def advanced(
    simulation: Simulation, guide: Guide, population: Population, stage: Array, stop: Array, scheme: Scheme
) -> tuple[Population, Any]:
    """To the pair `stop`. It also gives each path's parent, its weight before the steps, and its weight after them."""
    problem, grid, noise = simulation[:3]
    state, count = population.state, population.outcome.shape[-1]
    weights = jnp.exp(state.log_weight)
    is_fine = state.is_alive[0] & (weights[0] > 0)
    lead = jax.tree.map(lambda array: jnp.where(is_fine, array[0], array[-1]), population)

    chances = jnp.exp(guide.importance.log_chance(population.features.swapaxes(1, 2)))
    guided = (1 - guide.exploring) * _normalised((weights * chances).sum(0))
    shares = _normalised(guided + guide.exploring * _spread(problem, guide, lead.features[1:], weights.max(0)))
    fresh = noise.origins(problem, lead.state.origin.start, (np.arange(count) + count * (stage + 1)).astype(np.uint32))
    parent = jnp.searchsorted(shares.cumsum(), (np.arange(count) + 0.999 * fresh.spare[0]) / count, method="scan")
    parent = jnp.minimum(parent, count - 1)
    state, lead, copies = state.take(parent), lead.state.take(parent), count * shares[parent]
    log_weight = jnp.where(copies > 0, state.log_weight - jnp.log(copies), -jnp.inf)

    first = state.pair[0, 0]
    length, share = grid.elapsed(2 * stop) - grid.elapsed(2 * first), (first + stop) / 2 / grid.pairs
    tilt = _each(partial(_tilt, problem, guide, share, length))(lead, divide(guided, shares)[parent])
    origin = fresh._replace(start=lead.origin.start, params=lead.origin.params, tilt=tilt)

    def moved(both: tuple[PathState, Array]) -> Population:
        state, is_coarse = both
        memory = tuple(event.renewed(own, origin) for event, own in zip(events_of(problem), state.memory, strict=True))
        renewed = state._replace(origin=origin, memory=memory, interruptions=0 * state.interruptions)
        saving = SaveAt(stop[None], lambda problem, state: _measured(problem, guide.aim, stop / grid.pairs, state))
        own = grid._replace(is_coarse=is_coarse if len(weights) > 1 else 1)  # exact steps need no halves
        after, saved = simulate(problem, renewed, own, noise, scheme, saving)
        memory = tuple(event.renewed(own, fresh) for event, own in zip(events_of(problem), after.memory, strict=True))
        return Population(after._replace(origin=state.origin, memory=memory), *(one[0] for one in saved))

    found = jax.lax.map(moved, (state._replace(log_weight=log_weight), np.arange(len(weights), dtype=np.int32)))
    after = jnp.where(log_weight > -jnp.inf, found.state.log_weight, -jnp.inf)
    going = found.state._replace(log_weight=jnp.where(found.state.is_alive, after, -jnp.inf))
    return found._replace(state=going), (parent, log_weight, after)


def _measured(problem: FullProblem, aim: Aim, share: Array, state: PathState) -> tuple[Array, Array]:
    problem = problem.given(state.origin.params)
    value = observe(problem, state).value
    outcome = jnp.where(jnp.isnan(value), jnp.nan, aim.outcome(problem, value, state.ending, state.elapsed))
    return jnp.append(share, features(problem, aim, state)), outcome


def _spread(problem: FullProblem, guide: Guide, measured: Array, weights: Array) -> Array:
    """Shares that are equal for each occupied bin of each feature. Half go to the features that lead to the event."""
    is_leading, is_going = np.arange(len(measured))[:, None] < leading(problem), weights > 0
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


def _tilt(problem: FullProblem, guide: Guide, share: Array, length: Array, state: PathState, strength: Array) -> Tilt:
    """That of Doob's h-transform, held for a stage. Copies that explore get little of it, and some far jumps."""
    problem = problem.given(state.origin.params)
    point = problem.confined(state.point(problem))

    def log_chance(state: PathState) -> Array:
        return guide.importance.log_chance(jnp.append(share, features(problem, guide.aim, state)))

    brownian, here = jnp.zeros(0), log_chance(state)
    if problem.noise is not None:
        slope = jax.grad(lambda x: log_chance(state._replace(x=x)))(state.x)
        brownian = strength * jnp.nan_to_num(problem.loading(point, slope), posinf=0, neginf=0)
        brownian /= jnp.maximum(root((brownian**2).sum() * length) / _MOST_SHIFT, 1)

    def tilted(jump: Any) -> JumpTilt:
        def landing(level: Array) -> Array:
            size, reward = outcome_at(jump, point, level, *[jnp.stack(state.origin.words)] * 2)
            landed = state.paid(reward)._replace(x=state.x + size)
            ends, is_met = ends_at_once(problem, guide.aim, landed)
            return jnp.where(ends, jnp.where(is_met, 0, guide.importance.floor), log_chance(landed))

        edges, rate = bin_edges(jump), jump.rate(point)
        ratios = jnp.exp(strength * jnp.nan_to_num(jax.vmap(landing)(edges) - here))
        ratios = (ratios[1:] + ratios[:-1]) / 2
        added = rate * np.diff(edges) * jnp.maximum(ratios - _FACTORS[1], 0)
        added /= jnp.maximum(added.sum() * length / _MOST_ADDED, 1)
        added += (rate > 0) * divide((1 - strength) * _EXPLORING, length * len(added) * len(problem.jumps))
        return JumpTilt((np.diff(edges) * jnp.clip(ratios, *_FACTORS)).cumsum(), added.cumsum())

    return Tilt(brownian, tuple(map(tilted, problem.jumps)))


def _normalised(values: Array) -> Array:
    return divide(values, values.sum())


def _each(function: Any) -> Any:
    return jax.vmap(function, in_axes=-1, out_axes=-1)
