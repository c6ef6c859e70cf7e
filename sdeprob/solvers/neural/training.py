"""Fitting the quantile network to multi-step Bellman targets, by the pinball loss.

Each iteration simulates a batch of *transitions*: short paths from a point `x` to a point `X'`. A transition's targets
are `gain + factor * Q(X', u)` at a few levels `u`, where `Q` is the network's own quantile function, held fixed. One
step of Adam then moves the quantiles at `x` towards those of the targets.

Most transitions begin where the last ones ended, so that the network also learns the states that its targets read.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray, UInt32
from scipy.special import ndtr

from sdeprob._runtime.arrays import Array, ArrayLike, KeyData, as_key
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.networks import Adam, Network, TrainingState, train
from sdeprob._runtime.progress import OnProgress
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import score_weights
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import transition
from sdeprob.simulation.state import PathState, terminal_payment
from sdeprob.simulation.traced_grids import Windows
from sdeprob.solvers.neural.network import SCORES, QuantileNetwork, Scales

BATCH = 512  # the transitions of one iteration
ITERATIONS_AT_ONCE = 100  # in one compiled call, after which progress is reported and the weights are checked

_GROUPS = 8  # into which a batch is divided if there is a horizon; the paths of a group share a time
_TARGETS = 8  # of each transition
_LEARNING_RATE = 4e-3  # Adam's learning rate, before its warm-up and annealing
_LEVEL_MARGIN = 1e-6  # keeps a target's level from 0 and 1, whose normal scores are infinite
_LEAST_DEVIATION = 0.1  # in units of `Scales.spread`, is added to a law's own, which may be 0
_LEVELS = ndtr(SCORES).astype(np.float32)
_TAIL_WEIGHTS = np.exp(SCORES**2 / 8).astype(np.float32)  # which make up for the loss's flatness in the tails

# These bound the chance that a path goes on into the next transition, so that it is restarted in the end.
_LEAST_CONTINUING = 0.5
_MOST_CONTINUING = 0.95


class TrainingTask(NamedTuple):
    """What the network is trained on. Its numbers are arrays, so that other values of them compile nothing.

    Attributes:
        starts: The states from which new paths begin.
        windows: The timeline, from which each transition's time grid is cut.
        duration: The time that a transition lasts, unless the horizon comes first.
        pairs: The pairs of time steps in a transition.
        is_timed: Whether new paths may also begin after `t0`.
    """

    problem: FullProblem
    starts: Float[Array, "start d"]
    windows: Windows
    duration: Float[Array, ""]
    pairs: Int[Array, ""]
    is_timed: Bool[Array, ""]


class _BatchPoints(NamedTuple):
    """The time of each group of a batch, and the state of each of its paths."""

    times: Float[Array, " group"]
    states: Float[Array, "group path d"]

    def as_rows(self) -> Float[jax.Array, "batch 1+d"]:
        """Returns a row for each path, of its time and its state, as the network takes them."""
        times = jnp.broadcast_to(self.times[:, None, None], (*self.states.shape[:2], 1))
        return jnp.concatenate([times, self.states], -1).reshape(BATCH, -1)


class _TransitionBatch(NamedTuple):
    """A batch of transitions, for each of which `G(origin) = gain + factor * G(end)`.

    Attributes:
        origins: The time and the state at which each begins.
        gain: What it is paid, discounted. That includes the terminal reward if it reaches the horizon.
        factor: Its discount factor, or 0 if the path has ended.
        ends: The time and the state at which it ends.
    """

    origins: Float[jax.Array, "batch 1+d"]
    gain: Float[jax.Array, " batch"]
    factor: Float[jax.Array, " batch"]
    ends: Float[jax.Array, "batch 1+d"]


def trained(
    network: QuantileNetwork, task: TrainingTask, iterations: int, key_data: KeyData, report: OnProgress
) -> QuantileNetwork:
    """Returns the network after so many iterations, with its weights in NumPy."""
    key = as_key(key_data)
    task = jax.device_put(task)
    state = TrainingState.new(network.network)
    origins = _new_origins(task, key)
    for done in range(0, iterations, ITERATIONS_AT_ONCE):
        until = min(done + ITERATIONS_AT_ONCE, iterations)
        state, origins = _iterate(state, origins, network.scales, task, key, until, iterations)
        # A NaN anywhere spreads to all the weights, so those of the linear map are enough to check.
        if not np.isfinite(state.weights.weights["straight"]).all():
            raise SolverError("Paths or returns became NaN or infinite in training: give a smaller over=.")
        report((until - done) / iterations)
    return network._replace(network=jax.tree.map(np.asarray, state.weights))


@jit
def _iterate(
    state: TrainingState,
    origins: _BatchPoints,
    scales: Scales,
    task: TrainingTask,
    key: PRNGKeyArray,
    until: Int[Array, ""],
    total: Int[Array, ""],
) -> tuple[TrainingState, _BatchPoints]:
    """Trains until `until` of the `total` iterations are done. Returns the state, and where the next batch begins."""

    def gradient(weights: Network, index: jax.Array, origins: _BatchPoints) -> tuple[Network, _BatchPoints]:
        path_key, level_key = jax.random.split(jax.random.fold_in(key, index))
        batch, next_origins = _next_batch(task, origins, path_key)
        targets = _targets(QuantileNetwork(weights, scales), batch, level_key)
        return _pinball_gradient(weights, scales, batch.origins, targets), next_origins

    return train(gradient, state, origins, until, Adam(_LEARNING_RATE, total, warmup=30, clip=2.0))


def _targets(network: QuantileNetwork, batch: _TransitionBatch, key: PRNGKeyArray) -> Float[jax.Array, "batch target"]:
    """Returns `gain + factor * Q(end, u)` at even levels `u` with a random offset, standardised as the knots are.

    With that offset each level is uniform within its own stratum, so a few targets stand for the whole law without
    bias.
    """
    offset = jax.random.uniform(key, minval=_LEVEL_MARGIN, maxval=1 - _LEVEL_MARGIN)
    levels = (np.arange(_TARGETS) + offset) / _TARGETS
    to_levels = score_weights(SCORES, jax.scipy.special.ndtri(levels)).astype(np.float32)
    at_ends = network.knots(batch.ends) @ to_levels

    # If `G = level + spread Z`, then `Z(origin) = (gain - (1 - factor) level) / spread + factor Z(end)`.
    scales = network.scales
    standardised_gain = (batch.gain - (1 - batch.factor) * scales.level) / scales.spread
    return (standardised_gain[:, None] + batch.factor[:, None] * at_ends).astype(np.float32)


def _pinball_gradient(
    weights: Network, scales: Scales, points: Float[jax.Array, "batch 1+d"], targets: Float[jax.Array, "batch target"]
) -> Network:
    """Returns the gradient of a weighted pinball loss, between the quantiles at the points and the targets.

    For the quantile `q` at the level `u`, the loss has the slope `P(target < q) - u`. That is pulled back through the
    network.
    """
    knots, pull_back = jax.vjp(lambda weights: QuantileNetwork(weights, scales).knots(points), weights)
    # This estimates `P(target < q)`, and has the axes `[batch, score]`.
    share_below = sum((targets[:, index, None] < knots).astype(np.float32) for index in range(_TARGETS)) / _TARGETS
    # Errors count as a share of each law's own spread. These two knots are at the normal scores 2 and -2.
    deviation = (knots[:, -5, None] - knots[:, 4, None]) / 4 + _LEAST_DEVIATION
    slopes = (share_below - _LEVELS) * _TAIL_WEIGHTS / deviation
    # Adam ignores the gradient's scale, so the 4 matters only beside the `clip` in `_iterate`.
    [gradient] = pull_back(slopes / (BATCH * 4))
    return gradient


def visited_points(task: TrainingTask, key_data: KeyData) -> Float[np.ndarray, "point 1+d"]:
    """Returns a sample of the times and states that training will meet, from which the network's inputs are scaled."""
    points = np.asarray(_origins_of_first_batches(task, as_key(key_data)))
    return points.reshape(-1, points.shape[-1])


@jit
def _origins_of_first_batches(task: TrainingTask, key: PRNGKeyArray) -> Float[jax.Array, "iteration batch 1+d"]:
    """Returns where the transitions of a few batches in a row begin. With no horizon, paths take more to spread out."""

    def advance(origins: _BatchPoints, key: PRNGKeyArray) -> tuple[_BatchPoints, jax.Array]:
        batch, next_origins = _next_batch(task, origins, key)
        return next_origins, batch.origins

    batches = 16 if task.problem.horizon is None else 4
    _, origins = jax.lax.scan(advance, _new_origins(task, key), jax.random.split(key, batches))
    return origins


def _new_origins(task: TrainingTask, key: PRNGKeyArray) -> _BatchPoints:
    """Returns a batch of starts that are drawn from the task's, with a time for each group.

    That is `t0`, unless the task is timed. It then is `t0` for a fifth of the groups, and uniform up to the horizon for
    the rest. So the network learns all the times that were asked for, and `t0`, at the edge of their range, gets a
    share of its own. With no horizon the model does not read the time, so one group is enough.
    """
    problem = task.problem
    groups = 1 if problem.horizon is None else _GROUPS
    span = 0.0 if problem.horizon is None else problem.horizon - problem.t0
    time_key, start_key = jax.random.split(key)
    # A uniform number from -0.25 to 1 is negative with the chance 1/5, and is then raised to 0.
    share_of_span = jnp.maximum(jax.random.uniform(time_key, (groups,), minval=-0.25, maxval=1), 0) * task.is_timed
    chosen = jax.random.randint(start_key, (groups, BATCH // groups), 0, len(task.starts))
    return _BatchPoints(problem.t0 + span * share_of_span, task.starts[chosen])


def _next_batch(task: TrainingTask, origins: _BatchPoints, key: PRNGKeyArray) -> tuple[_TransitionBatch, _BatchPoints]:
    """Returns one transition from each of these points, and the points at which the batch after it begins."""
    problem = task.problem
    has_horizon = problem.horizon is not None
    path_key, restart_key, continuing_key = jax.random.split(key, 3)
    time_left = jnp.inf * jnp.ones(1) if problem.horizon is None else problem.horizon - origins.times
    reaches_horizon = time_left <= task.duration
    lengths = jnp.minimum(time_left, task.duration)

    # `gain`, `terminal` and `factor` have the axes `(group, path)`. Nothing follows the horizon, so its factor is 0.
    gain, terminal, factor, states = _simulate(task, origins, lengths, path_key)
    gain = gain + jnp.where(reaches_horizon[:, None], terminal, 0)
    factor = factor * ~reaches_horizon[:, None]
    ends = _BatchPoints(origins.times + lengths * has_horizon, states)  # with no horizon, the time stays at `t0`
    batch = _TransitionBatch(origins.as_rows(), gain.ravel(), factor.ravel(), ends.as_rows())

    # Bootstrapping can diverge unless a state is trained on as often as the discount lets targets read it. A target
    # reads the end with the weight `factor`, so that is the chance of training there next. With a horizon, targets read
    # only later times, so no error feeds back on itself and the least chance serves.
    chance = _LEAST_CONTINUING if has_horizon else jnp.clip(factor, _LEAST_CONTINUING, _MOST_CONTINUING)
    goes_on = (factor > 0) & jax.random.bernoulli(continuing_key, chance, factor.shape)
    restarts = _new_origins(task, restart_key)
    # The paths of a group share a time. So a path that restarts alone takes its group's time, and only the horizon
    # restarts that time.
    next_times = jnp.where(reaches_horizon, restarts.times, ends.times)
    next_states = jnp.where(goes_on[..., None], ends.states, restarts.states)
    return batch, _BatchPoints(next_times, next_states)


def _simulate(
    task: TrainingTask, origins: _BatchPoints, lengths: Float[jax.Array, " group"], key: PRNGKeyArray
) -> tuple[Float[jax.Array, "group path ..."], ...]:
    """Simulates each group of paths for its length of time, and returns the arrays of `_observe`."""
    problem = task.problem

    def simulate_group(
        t: Array, length: Array, starts: Float[Array, "path d"], path_numbers: UInt32[Array, " path"]
    ) -> tuple[jax.Array, ...]:
        grid = task.windows.grid(t - problem.t0, t - problem.t0 + length, length, task.pairs)
        return transition(problem.restarted(t), grid, key, starts, path_numbers, _observe)

    path_numbers = np.arange(BATCH, dtype=np.uint32).reshape(origins.states.shape[:2])  # each has its own noise
    return jax.vmap(simulate_group)(origins.times, lengths, origins.states, path_numbers)


def _observe(problem: FullProblem, state: PathState) -> tuple[ArrayLike, ...]:
    """Returns a path's gain, what a horizon would pay it, its discount factor or 0 if it has ended, and its state."""
    point = problem.floored(state.point(problem))
    return point.accrued, terminal_payment(problem, state), point.discount * state.is_alive, point.x
