"""Fitting the network to multi-step Bellman targets, by the pinball loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr

from sdeprob._runtime.arrays import Array, as_key
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.networks import Adam, Network, TrainingState, train
from sdeprob._runtime.progress import OnProgress
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import score_weights
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import transition
from sdeprob.simulation.state import PathState, terminal_payment
from sdeprob.simulation.traced_grids import Windows
from sdeprob.solvers.neural.network import SCORES, QuantileNetwork

BATCH = 512
_GROUPS = 8  # with a horizon: the paths of a group share a time
_TARGETS = 8
_RATE = 4e-3
_AT_A_TIME = 100
_LEVELS = ndtr(SCORES).astype(np.float32)
_EMPHASIS = np.exp(SCORES**2 / 8).astype(np.float32)  # the loss is flat in the tails


class TrainingTask(NamedTuple):
    """What the network is trained on."""

    problem: FullProblem
    starts: Array
    windows: Windows
    duration: Array  # the time that a target looks ahead
    pairs: Array  # of steps in it
    is_timed: Array  # whether paths also start after `t0`


class _Paths(NamedTuple):
    """Most go on from where their transition ended, so the network also learns the states that targets read."""

    times: Array  # [group]
    states: Array  # [group, path, component]


def visited(task: TrainingTask, key: Array) -> np.ndarray:
    """Rows of a time and a state, as training will meet them."""
    points = np.asarray(_visited(task, as_key(key)))
    return points.reshape(-1, points.shape[-1])


def trained(
    network: QuantileNetwork, task: TrainingTask, iterations: int, key: Array, report: OnProgress
) -> QuantileNetwork:
    key = as_key(key)
    task = jax.device_put(task)
    state = TrainingState.new(network.network)
    paths = _fresh(task, key)
    for first in range(0, iterations, _AT_A_TIME):
        last = min(first + _AT_A_TIME, iterations)
        state, paths = _iterate(state, paths, network.scales, task, key, last, iterations)
        if not np.isfinite(state.weights.weights["straight"]).all():
            raise SolverError("Paths or returns became NaN or infinite in training: give a smaller over=.")
        report((last - first) / iterations)
    return network._replace(network=jax.tree.map(np.asarray, state.weights))


@jit
def _iterate(
    state: TrainingState, paths: _Paths, scales: Any, task: TrainingTask, key: Array, until: Array, total: Array
) -> tuple[TrainingState, _Paths]:
    def gradient(weights: Network, index: Array, paths: _Paths) -> tuple[Network, _Paths]:
        path_key, level_key = jax.random.split(jax.random.fold_in(key, index))
        points, gain, factor, ends, paths = _advanced(task, paths, path_key)
        levels = (np.arange(_TARGETS) + jax.random.uniform(level_key, minval=1e-6, maxval=1 - 1e-6)) / _TARGETS
        interpolation = score_weights(SCORES, jax.scipy.special.ndtri(levels)).astype(np.float32)
        later = QuantileNetwork(weights, scales).knots(ends) @ interpolation
        offset = (gain - (1 - factor) * scales.level) / scales.spread
        targets = (offset[:, None] + factor[:, None] * later).astype(np.float32)
        return _gradient(weights, scales, points, targets), paths

    return train(gradient, state, paths, until, Adam(_RATE, total, warmup=30, clip=2.0))


def _gradient(weights: Network, scales: Any, points: Array, targets: Array) -> Network:
    knots, backward = jax.vjp(lambda weights: QuantileNetwork(weights, scales).knots(points), weights)
    below = sum((targets[:, index, None] < knots).astype(np.float32) for index in range(_TARGETS)) / _TARGETS
    # Errors count as a share of each law's own spread.
    spread = (knots[:, -5, None] - knots[:, 4, None]) / 4 + 0.1
    return backward((below - _LEVELS) * _EMPHASIS / spread / (BATCH * 4))[0]


@jit
def _visited(task: TrainingTask, key: Array) -> Array:
    def advance(paths: _Paths, key: Array) -> tuple[_Paths, Array]:
        points, *_, paths = _advanced(task, paths, key)
        return paths, points

    return jax.lax.scan(
        advance, _fresh(task, key), jax.random.split(key, 4 if task.problem.horizon is not None else 16)
    )[1]


def _fresh(task: TrainingTask, key: Array) -> _Paths:
    problem = task.problem
    (time_key, start_key) = jax.random.split(key)
    groups, span = (1, 0.0) if problem.horizon is None else (_GROUPS, problem.horizon - problem.t0)
    shares = jnp.maximum(jax.random.uniform(time_key, (groups,), minval=-0.25, maxval=1), 0) * task.is_timed
    chosen = jax.random.randint(start_key, (groups, BATCH // groups), 0, len(task.starts))
    return _Paths(problem.t0 + span * shares, task.starts[chosen])


def _advanced(task: TrainingTask, paths: _Paths, key: Array) -> tuple[Array, Array, Array, Array, _Paths]:
    """Where each path starts, its gain, its discount, and where it ends; and the next transition's paths."""
    problem = task.problem
    (paths_key, fresh_key, coin_key) = jax.random.split(key, 3)
    left = jnp.inf * jnp.ones(1) if problem.horizon is None else problem.horizon - paths.times
    is_last = left <= task.duration
    lengths = jnp.minimum(left, task.duration)

    def simulated(t: Array, length: Array, starts: Array, numbers: Array) -> Any:
        grid = task.windows.grid(t - problem.t0, t - problem.t0 + length, length, task.pairs)
        return transition(problem.restarted(t), grid, paths_key, starts, numbers, _observe)

    numbers = np.arange(BATCH, dtype=np.uint32).reshape(paths.states.shape[:2])
    gain, final, factor, states = jax.vmap(simulated)(paths.times, lengths, paths.states, numbers)
    gain = gain + jnp.where(is_last[:, None], final, 0)
    factor = factor * ~is_last[:, None]
    fresh = _fresh(task, fresh_key)
    times = paths.times + lengths * (problem.horizon is not None)
    # Bootstrapping can diverge unless a state is trained on as often as the discount lets targets read it.
    staying = 0.5 if problem.horizon is not None else jnp.clip(factor, 0.5, 0.95)
    goes_on = (factor > 0) & jax.random.bernoulli(coin_key, staying, factor.shape)
    after = _Paths(jnp.where(is_last, fresh.times, times), jnp.where(goes_on[..., None], states, fresh.states))
    return _rows(paths), gain.ravel(), factor.ravel(), _rows(_Paths(times, states)), after


def _rows(paths: _Paths) -> Array:
    times = jnp.broadcast_to(paths.times[:, None, None], (*paths.states.shape[:2], 1))
    return jnp.concatenate([times, paths.states], -1).reshape(BATCH, -1)


def _observe(problem: FullProblem, state: PathState) -> tuple[Array, ...]:
    point = problem.floored(state.point(problem))
    return point.accrued, terminal_payment(problem, state), point.discount * state.is_alive, point.x
