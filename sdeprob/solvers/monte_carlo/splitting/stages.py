"""One stage of one replica: its paths are resampled, tilted, and taken a few steps on.

Most copies go where the weight times the importance is large. The rest *explore*: they go evenly over each feature's
range, which finds routes that the importance function does not know. Neither choice can bias the result. A coarse path
travels with each fine one, and has a weight of its own. Level 0 has the fine paths, and the last level the coarse ones.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, ArrayLike, divide, root
from sdeprob._runtime.compiling import jit_on_one_core
from sdeprob.problem.parts import Jump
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
from sdeprob.solvers.monte_carlo.splitting.event import RareEvent, ends_at_once, features_of, leading_count
from sdeprob.solvers.monte_carlo.splitting.importance import ImportanceFunction

_BINS = 24  # of a feature's range, over which exploring copies are spread
_MOST_OFFSET = 0.999  # of systematic resampling, so that rounding takes no point past the sum of the shares
_MOST_SHIFT = 1.5  # of a stage's Brownian increment, in its standard deviations

# A tilt multiplies the intensity of each bin of a jump's sizes by a factor. Any more that is wanted is added instead,
# so that a rate which rises within the stage does no harm.
_LEAST_FACTOR = 0.2
_MOST_FACTOR = 3.0
_MOST_ADDED_JUMPS = 2.0  # that are expected in a stage, of each kind
_EXPLORING_JUMPS = 0.5  # that an exploring copy is expected to get in a stage, evenly over all kinds and bins


class Steering(NamedTuple):
    """All that decides how a replica's paths are resampled and tilted.

    Attributes:
        exploring: The share of the copies that explore. It is 1 in a pilot run that has no importance function yet.
        least_chance: The least weight of a range of a feature that is worth exploring in full.
    """

    event: RareEvent
    importance: ImportanceFunction
    exploring: Float[Array, ""]
    least_chance: Float[Array, ""]


class WeightedPaths(NamedTuple):
    """The paths of a replica between two stages. Every array has the axes `[level, ..., path]`.

    Attributes:
        state: The paths, with their log weights. One that has ended has been counted, and has no weight left.
        features: What `features_of` gives.
        outcome: The outcome that each path would have if it ended now.
    """

    state: PathState
    features: Float[Array, "level feature path"]
    outcome: Float[Array, "level path"]


class StageResult(NamedTuple):
    """What one stage did.

    Attributes:
        paths: The copies, at the end of the stage.
        parent: For each copy, the index of the path that it was made from.
        log_weight_before: The copies' log weights before their steps.
        log_weight_after: Their log weights after the steps, even for those that have just ended.
    """

    paths: WeightedPaths
    parent: Int[np.ndarray, " path"]
    log_weight_before: Float[np.ndarray, "level path"]
    log_weight_after: Float[np.ndarray, "level path"]


def start_paths(
    simulation: Simulation, event: RareEvent, start: Float[Array, " d"], count: int, levels: int
) -> WeightedPaths:
    """Returns so many paths at the start, whose weights add up to 1 at each level."""
    problem, *other_fields = simulation
    paths = map_paths(PathMap(_start_one_path, problem, (other_fields, event), start[:, None], count))
    state = paths.state._replace(log_weight=paths.state.log_weight - np.log(count))
    return jax.tree.map(lambda array: np.stack([array] * levels), paths._replace(state=state))


def _start_one_path(problem: FullProblem, shared: Any, start: Array, number: Array, loops: Loops) -> WeightedPaths:
    """Returns one path at the start. This is a `PathFunction`."""
    other_fields, event = shared
    simulation = Simulation(problem, *other_fields)
    state = start_path(simulation, simulation.noise.origin(problem, start, number))
    return WeightedPaths(state, *_features_and_outcome(problem, event, 0.0, state))


def _features_and_outcome(
    problem: FullProblem, event: RareEvent, share_done: ArrayLike, state: PathState
) -> tuple[Float[Array, " feature"], Float[Array, ""]]:
    """Returns a path's features, and its outcome if it ended now. That is NaN if its return is."""
    problem = problem.given(state.origin.params)
    value = observe(problem, state).value
    outcome = jnp.where(jnp.isnan(value), jnp.nan, event.outcome(problem, value, state.ending, state.elapsed))
    return features_of(problem, event, share_done, state), outcome


def run_stage(
    simulation: Simulation, steering: Steering, paths: WeightedPaths, stage: int, pairs: tuple[int, int], scheme: Scheme
) -> StageResult:
    """Resamples the paths, and takes the copies from the first of these numbers of pairs of steps to the second.

    There are as many copies as paths. `stage` is the stage's index, which fixes its random numbers.
    """
    problem, *other_fields = simulation
    state = paths.state
    count = paths.outcome.shape[-1]
    offset = np.random.default_rng([*simulation.noise.key, stage]).random()
    resampled = _resampled(steering, paths.features, state.log_weight, state.ending, offset, leading_count(problem))
    parent, log_weight_before, strength = jax.device_get(resampled)
    copies = state.take(parent)._replace(log_weight=log_weight_before)
    # A coarse path can outlive its fine one, and then decides the tilt. This must agree with `_resampled`.
    fine_goes_on = state.is_alive[0] & (np.exp(state.log_weight[0]) > 0)

    first_number = np.uint32(count * (stage + 1))  # each stage numbers its paths anew, which gives them fresh noise
    shared = (other_fields, steering, first_number, np.array(pairs, np.int32))
    job = PathMap(_AdvanceCopy(scheme), problem, shared, (copies, fine_goes_on[parent], strength), count)
    steps = 2 * (pairs[1] - pairs[0])
    advanced = map_paths(job, prefers_kernel=forecast(problem, scheme, count, steps).prefers_kernel)

    # A copy with no weight keeps none, whatever its steps gave. A path that has ended is counted by the caller from
    # `log_weight_after`, and then loses its weight, so that it is not copied or counted again.
    log_weight_after = np.where(log_weight_before > -np.inf, advanced.state.log_weight, -np.inf)
    going_on = advanced.state._replace(log_weight=np.where(advanced.state.is_alive, log_weight_after, -np.inf))
    return StageResult(advanced._replace(state=going_on), parent, log_weight_before, log_weight_after)


@partial(jit_on_one_core, static_argnums=5)
def _resampled(
    steering: Steering,
    features: Float[Array, "level feature path"],
    log_weight: Float[Array, "level path"],
    ending: Int[Array, "level path"],
    offset: Float[Array, ""],
    leading: int,
) -> tuple[Int[Array, " path"], Float[Array, "level path"], Float[Array, " path"]]:
    """Resamples systematically, from a uniform `offset`. Returns each copy's parent, its log weights, and its strength.

    A copy's weight is its parent's over that parent's expected number of copies, so every expectation is kept. Its
    *strength* is the share of those copies that are due to the importance function, and not to exploring.

    For the weights `w`, the importance `h` and the exploring share `ε`, path `i` expects the share
    `(1 - ε) wᵢ hᵢ / Σ w h + ε eᵢ` of the copies, where `e` comes from `_exploring_shares`. `leading` is the number of
    the leading features (see `event.py`).
    """
    count = features.shape[-1]
    weights = jnp.exp(log_weight)
    fine_goes_on = (ending[0] < 0) & (weights[0] > 0)
    deciding_features = jnp.where(fine_goes_on, features[0], features[-1])
    chances = jnp.exp(steering.importance.log_chance(features.swapaxes(1, 2)))
    # A fine path and its coarse one are copied together, so their shares are added over the levels.
    by_importance = (1 - steering.exploring) * _normalised((weights * chances).sum(0))
    # All the paths are at the same time, so the first feature is left out. The larger of the two levels' weights is
    # taken, so that a pair is still explored when only one of its paths goes on.
    evenly = _exploring_shares(deciding_features[1:], weights.max(0), leading, steering.least_chance)
    shares = _normalised(by_importance + steering.exploring * evenly)

    # Evenly spaced points are laid over the cumulative shares, and each copies the path in whose share it falls.
    points = (np.arange(count) + _MOST_OFFSET * offset) / count
    parent = jnp.minimum(jnp.searchsorted(shares.cumsum(), points, method="scan"), count - 1)
    expected_copies = count * shares[parent]
    copy_log_weight = jnp.where(expected_copies > 0, log_weight[:, parent] - jnp.log(expected_copies), -jnp.inf)
    return parent, copy_log_weight, divide(by_importance, shares)[parent]


def _exploring_shares(
    features: Float[Array, "feature path"], weights: Float[Array, " path"], leading: int, least_chance: Array
) -> Float[Array, " path"]:
    """Returns each path's share of the exploring copies, so that every occupied bin of a feature gets equally many.

    Within a bin they go by weight. A bin whose weight is under `least_chance` gets fewer, in proportion to that weight,
    since its paths can add little to the event's chance. Half the copies are spread over the leading features, which
    come first, and half over the rest, so that a state with many components cannot crowd the leading ones out.
    """
    feature_count = len(features)
    is_leading = np.arange(feature_count)[:, None] < leading
    scores = _scores(features, weights, is_leading)
    lowest = scores.min(1, keepdims=True)
    places = divide(scores - lowest, scores.max(1, keepdims=True) - lowest)
    # The factor is just under `_BINS`, so that the highest place, which is 1, falls in the last bin.
    bins = (places * (_BINS - 0.01)).astype(np.int32)
    bins += _BINS * np.arange(feature_count, dtype=np.int32)[:, None]  # each feature has bins of its own
    path_weights = weights * jnp.ones_like(features)
    bin_weights = jnp.zeros(_BINS * feature_count).at[bins].add(path_weights, mode="promise_in_bounds")

    # The axes are `(feature, path)`. The shares in a bin add up to 1, or to less if it is under `least_chance`.
    shares = weights / jnp.maximum(bin_weights, least_chance)[bins]
    shares = divide(shares, shares.sum(1, keepdims=True))
    # A feature that is the same for all paths counts only if none varies.
    varies = jnp.abs(scores).max(1, keepdims=True) > 1e-3
    shares = shares * (1e-6 + varies)

    def total_over(is_in_group: np.ndarray) -> Array:
        total = (shares * is_in_group).sum(0)
        # A group with any feature that varies sums to 1. One with none stays tiny, and leaves its half to the other.
        return total / jnp.maximum(total.sum(), 1)

    return _normalised(total_over(is_leading) + total_over(~is_leading))


def _scores(
    features: Float[Array, "feature path"], weights: Float[Array, " path"], is_leading: np.ndarray
) -> Float[jax.Array, "feature path"]:
    """Returns each feature's distance from its weighted mean, on a scale that is linear nearby and logarithmic far off.

    A path with no weight gets 0.

    Exploring copies are spread evenly over the range of these scores. On a linear scale, one far path would put all the
    others into a single bin.
    """
    probabilities = _normalised(weights)
    mean = (features * probabilities).sum(1, keepdims=True)
    deviations = jnp.where(weights > 0, features - mean, 0)
    # The scale is the weighted mean deviation. Its floors serve where one path has all the weight, and hide rounding.
    scale = (jnp.abs(deviations) * probabilities).sum(1, keepdims=True)
    scale = jnp.maximum(scale, 1e-3 * jnp.abs(deviations).mean(1, keepdims=True))
    scale += 1e-10 * jnp.abs(features).mean(1, keepdims=True)
    # A leading feature is explored only upwards. Its mean may lie beyond most paths, so its bins begin a little below.
    deviations = jnp.where(is_leading, jnp.maximum(deviations, -scale), deviations)
    return jnp.arcsinh(divide(deviations, 4 * scale))


def _normalised(values: Float[Array, " path"]) -> Float[Array, " path"]:
    """Returns the values over their sum, or zeros if that is 0."""
    return divide(values, values.sum())


class _AdvanceCopy(NamedTuple):
    """This `PathFunction` tilts one copy, and takes it through a stage at each level, with the same fresh noise.

    The fine path decides the tilt until it ends, and then the coarse one does.
    """

    scheme: Scheme

    def __call__(self, problem: FullProblem, shared: Any, per_path: Any, index: Array, loops: Loops) -> WeightedPaths:
        """Returns one copy at the end of the stage. Its `states` and the result have the levels on their first axis.

        `run_stage` packs `shared` and `per_path`. The steps add the tilt's log likelihood ratio to the log weight.
        """
        other_fields, steering, first_number, (first_pair, last_pair) = shared
        states, fine_goes_on, strength = per_path
        simulation = Simulation(problem, *other_fields)
        grid = simulation.grid
        events = events_of(problem)
        levels = len(states.ending)

        deciding = jax.tree.map(lambda array: jnp.where(fine_goes_on, array[0], array[-1]), states)
        duration = grid.elapsed(2 * last_pair) - grid.elapsed(2 * first_pair)
        # The tilt is held for the whole stage, so the importance function is read at the middle of its time.
        share_at_middle = (first_pair + last_pair) / 2 / grid.pairs
        tilt = _tilt(problem, steering, share_at_middle, duration, deciding, strength)
        # The copy draws all its randomness anew, except for its start and its parameters.
        fresh = simulation.noise.origin(problem, deciding.origin.start, first_number + index)
        tilted = fresh._replace(start=deciding.origin.start, params=deciding.origin.params, tilt=tilt)

        def observe_at_end(problem: FullProblem, state: PathState) -> tuple[Array, Array]:
            return _features_and_outcome(problem, steering.event, last_pair / grid.pairs, state)

        # An event's memory can hold what the path drew in advance, such as the wait for its next jump. That is drawn
        # anew, or the copies of one path would share it.
        def renewed_memory(state: PathState, origin: Origin) -> tuple[Any, ...]:
            return tuple(event.renewed(memory, origin) for event, memory in zip(events, state.memory, strict=True))

        def advance(state_and_level: tuple[PathState, Array]) -> WeightedPaths:
            state, is_coarse = state_and_level
            memory = renewed_memory(state, tilted)
            # `interruptions` counts the random numbers that jumps have used, and starts again with the fresh noise.
            copy = state._replace(origin=tilted, memory=memory, interruptions=0 * state.interruptions)
            at_level = simulation.at_level(is_coarse if levels > 1 else 1)  # exact steps may as well be double ones
            after, observed = advance_path(at_level, copy, first_pair, last_pair, self.scheme, observe_at_end, loops)
            # The tilt is taken off again, so that a path has the same structure before and after a stage.
            after = after._replace(origin=state.origin, memory=renewed_memory(after, fresh))
            return WeightedPaths(after, *observed)

        return jax.lax.map(advance, (states, np.arange(levels, dtype=np.int32)))


def _tilt(
    problem: FullProblem, steering: Steering, share_done: Array, duration: Array, state: PathState, strength: Array
) -> Tilt:
    """Returns the tilt of Doob's h-transform at this state, which is then held for a stage of this duration.

    For the importance function `h`, that gives the Brownian motions the drift `σᵀ ∇ log h`, and multiplies the
    intensity of each jump by `h(after) / h(before)`. Here `h` is raised to the power `strength`, so a copy that
    explores gets little of the tilt. It gets a few added jumps of every size instead.

    With the exact `h`, renewed at every moment, all paths would meet the event with equal weights. Any other tilt only
    changes the variance, so values that are not finite can be replaced at no cost in bias.
    """
    problem = problem.given(state.origin.params)
    point = problem.confined(state.point(problem))
    key_data = jnp.stack(state.origin.key_data)

    def log_chance(state: PathState) -> Array:
        return steering.importance.log_chance(features_of(problem, steering.event, share_done, state))

    def log_chance_after(jump: Jump, quantile_level: Array) -> Array:
        displacement, reward = outcome_at(jump, point, quantile_level, key_data, key_data)
        landed = state.paid(reward)._replace(x=state.x + displacement)
        is_absorbed, is_met = ends_at_once(problem, steering.event, landed)
        # A jump that ends the path has the chance 1 or 0. The floor stands in for the logarithm of 0.
        return jnp.where(is_absorbed, jnp.where(is_met, 0, steering.importance.floor), log_chance(landed))

    drift: Array = jnp.zeros(0)
    if problem.noise is not None:
        slope = jax.grad(lambda x: log_chance(state._replace(x=x)))(state.x)
        drift = strength * jnp.nan_to_num(problem.loading(point, slope), posinf=0, neginf=0)
        # The drift is capped, since the variance of the weights grows exponentially with the square of this shift. Any
        # drift leaves the result unbiased.
        shift = root((drift**2).sum() * duration)
        drift = drift / jnp.maximum(shift / _MOST_SHIFT, 1)

    log_chance_now = log_chance(state)
    exploring_jumps = (1 - strength) * _EXPLORING_JUMPS
    jump_tilts = []
    for jump in problem.jumps:
        # A jump's sizes are divided into bins by their quantile levels, and each bin gets a factor of its own.
        edges = bin_edges(jump)
        log_ratios = jax.vmap(partial(log_chance_after, jump))(edges) - log_chance_now
        ratios = jnp.exp(strength * jnp.nan_to_num(log_ratios))
        exploring_intensity = divide(exploring_jumps, duration * (len(edges) - 1) * len(problem.jumps))
        jump_tilts.append(_jump_tilt(jump.rate(point), np.diff(edges), ratios, duration, exploring_intensity))
    return Tilt(drift, tuple(jump_tilts))


def _jump_tilt(
    rate: Float[Array, ""],
    widths: Float[np.ndarray, " bin"],
    ratios: Float[Array, " bin+1"],
    duration: Float[Array, ""],
    exploring_intensity: Float[Array, ""],
) -> JumpTilt:
    """Returns the tilt that multiplies the intensity of each bin of one kind of jump, within the limits.

    Args:
        widths: The true chance of each bin.
        ratios: The factors that are wanted at the bins' edges.
        exploring_intensity: What is added to every bin, so that exploring copies get some far jumps.
    """
    factors = (ratios[1:] + ratios[:-1]) / 2
    added = rate * widths * jnp.maximum(factors - _MOST_FACTOR, 0)
    added /= jnp.maximum(added.sum() * duration / _MOST_ADDED_JUMPS, 1)
    # No jump is added where the true rate is 0, since its path would have a weight of 0.
    added += (rate > 0) * exploring_intensity
    scaled = widths * jnp.clip(factors, _LEAST_FACTOR, _MOST_FACTOR)
    # Both are accumulated over the bins, so that a jump's bin can be drawn by inversion.
    return JumpTilt(scaled.cumsum(), added.cumsum())
