"""The compiled training loop that all agents share.

Training goes in *rounds*. Each collects a few rows of experience, stores them in the replay buffer, and makes the
updates that are then due. The first rounds are a *warm-up*, in which there are no networks yet. Checkpoints hold the
fields of `State` and `AgentState` by name.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, Int, PRNGKeyArray

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob._runtime.compiling import jit, jit_on_one_core
from sdeprob._runtime.networks import Adam, TrainingState, train
from sdeprob.agents import actor
from sdeprob.agents.collecting import Streams, simulate_streams
from sdeprob.agents.exploration import HeldAction, draw_offsets, draw_proposals
from sdeprob.agents.learned import greedy_actions
from sdeprob.agents.learner import Learner, Networks
from sdeprob.agents.replay import NO_ACTION, Experience, Replay
from sdeprob.agents.scales import STORED_STEPS, AgentScales
from sdeprob.agents.setting import GivenPolicy, ObservationBatch, TaskSetting
from sdeprob.agents.simulator import Simulator

_EXPLORATION_DECAY = 0.3  # the share of training over which exploration falls from 1 to its last value
_ENDINGS_SHARE = 0.25  # the size of the batch of terminating steps, as a share of the main batch
_LONGEST_FIRST_HOLD = 10  # steps, for the offset of a continuous action in the warm-up
_LIFETIMES_HELD = 0.025  # of the discount, for which one is held at most afterwards
_MODEL_BATCHES = 4  # with continuous actions a batch is so many times larger, since an actor needs a precise model
_ACTOR_DELAY = 200  # updates, for which a new critic and model are trained before the actor follows them

# With continuous actions, these keys of the scales say when the networks were last made anew. Earlier rows are unused.
FIRST_ROW = "first_row"
FIRST_UPDATE = "first_update"

# Each use of random numbers folds its own number into the run's key.
_SIMULATION_DRAWS = 0
_EXPLORATION_DRAWS = 1
_REPLAY_DRAWS = 2

_EPISODE_SUMS = slice(0, 4)  # the entries of `State.sums` that are about episodes
_UPDATE_SUMS = slice(4, 6)  # the entries of `State.sums` that are about updates


class LoopConfig(NamedTuple):
    """The static arguments of the loop. Any change to them compiles it anew."""

    agent: Learner
    setting: TaskSetting
    round_length: int  # in rows
    policy: GivenPolicy | None = None  # the policy to evaluate, or `None` to seek the best

    @property
    def acting_policy(self) -> GivenPolicy | None:
        """The given policy if actions cannot be listed, since its own values are then passed to the environment."""
        return self.policy if self.setting.is_on_policy else None


class RunConstants(NamedTuple):
    """The traced arguments that stay the same throughout a run."""

    rows: ArrayLike  # the number of rows of experience in the whole run
    updates: ArrayLike  # the number of updates in the whole run
    key: PRNGKeyArray


class AgentState(NamedTuple):
    """An agent's scales and networks, and the state of Adam, which trains them."""

    scales: AgentScales
    weights: Networks
    lagging: Networks  # the target networks, which are a moving average of `weights`
    first_moment: Networks
    second_moment: Networks
    updates: Int[Array, ""]  # the number made so far

    @classmethod
    def new(cls, scales: AgentScales, weights: Networks) -> "AgentState":
        """Returns the state before any update, in which the target networks equal the networks."""
        adam = TrainingState.new(weights)
        state = cls(scales, weights, adam.weights, adam.first_moment, adam.second_moment, adam.updates)
        return jax.tree.map(jnp.array, state)  # copies, since the loop overwrites its arrays


class State(NamedTuple):
    """All that changes during training.

    Attributes:
        replay: The replay buffer.
        running: For each stream's episode so far: its total reward, discounted return, duration and discount.
        sums: Six sums since the last point of the learning curve: the number of finished episodes, their total rewards,
            their discounted returns and their durations; then the number of updates, and their losses.
        streams: The episodes under way, or `None` if the experience does not come from a `Simulator`.
        agent: The networks, or `None` during the warm-up.
    """

    replay: Replay
    running: Float[jax.Array, "4 stream"]
    sums: Float[jax.Array, "6"]
    streams: Streams | None
    agent: AgentState | None

    @classmethod
    def blank(cls, setting: TaskSetting, capacity: int, streams: int) -> "State":
        """Returns the state before any experience, with a replay buffer of `capacity` rows."""
        return cls(Replay.empty(setting, capacity, streams), _blank_running(streams), blank_sums(), None, None)


def blank_sums() -> Float[jax.Array, "6"]:
    """Returns `State.sums` with nothing counted."""
    return jnp.zeros(_UPDATE_SUMS.stop)


def _blank_running(streams: int) -> Float[jax.Array, "4 stream"]:
    """Returns `State.running` for episodes that have just begun: all is 0 but the discount, which is 1."""
    return jnp.zeros((4, streams)).at[3].set(1)


def _compiled(function: Callable[..., State]) -> Callable[..., State]:
    """Compiles `function(config, state, ...)`. A call donates the state's arrays, so they must not be used again.

    It runs on one core unless observations are images, since only convolutions gain from several.
    """
    on_one_core = jit_on_one_core(function, static_argnums=0, donate_argnums=1)
    on_all_cores = jit(function, static_argnums=0, donate_argnums=1)

    def call(config: LoopConfig, *arguments: Any) -> State:
        compiled = on_all_cores if config.setting.is_image else on_one_core
        return compiled(config, *arguments)

    return call


@_compiled
def simulate_rounds(
    config: LoopConfig, state: State, constants: RunConstants, simulator: Simulator, rounds: Array
) -> State:
    """Returns the state after so many rounds on a model's own environment."""

    def run_round(_: Array, state: State) -> State:
        assert state.streams is not None
        key = _key_for(constants, _SIMULATION_DRAWS, state.replay.count)
        preferred_actions: Callable[[Array], Array]
        if config.policy is None:
            preferred_actions = partial(learned_actions, config, state.agent)
        else:
            preferred_actions = partial(_given_actions, config.setting, config.policy)
        proposals = exploration_proposals(config, state, constants)
        streams, experience = simulate_streams(
            simulator, config.setting, state.streams, preferred_actions, proposals, key, config.acting_policy
        )
        return _store_and_learn(config, state._replace(streams=streams), constants, experience)

    return jax.lax.fori_loop(0, rounds, run_round, state)


def learned_actions(config: LoopConfig, agent_state: AgentState | None, observations: ObservationBatch) -> Array:
    """Returns the greedy actions, or `NO_ACTION` during the warm-up, which has no networks.

    Every step of the warm-up explores, so that value is never taken. It is stored as the preferred action, and matches
    no action, so transitions from the warm-up are single steps. Continuous actions are then explored about the middle
    of their intervals.
    """
    if agent_state is None and config.setting.is_continuous:
        return np.tile(config.setting.action_ends.mean(0), (len(observations), 1))
    if agent_state is None:
        return np.full(len(observations), NO_ACTION, np.int32)
    return greedy_actions(config.agent, config.setting, agent_state.scales, agent_state.weights, observations)


def _given_actions(
    setting: TaskSetting, policy: GivenPolicy, observations: ObservationBatch
) -> Int[jax.Array, " batch"]:
    """Returns the given policy's actions as indices.

    Compiled code cannot raise an error, so a result that is no index becomes `NO_ACTION`, which
    `training._check_policy_gave_indices` looks for. Where actions cannot be listed, the only index is 0.
    """
    if setting.is_on_policy:
        return jnp.zeros(len(observations), np.int32)
    actions = jax.vmap(lambda observation: jnp.asarray(policy(observation)).reshape(()))(observations)
    is_index = jnp.isin(actions, np.arange(setting.actions))
    return jnp.where(is_index, actions, NO_ACTION).astype(np.int32)


@partial(jit, static_argnums=0)
def exploration_proposals(config: LoopConfig, state: State, constants: RunConstants) -> HeldAction:
    """Returns the random actions that exploration proposes in the next round, on the axes `[row, stream]`."""
    key = _key_for(constants, _EXPLORATION_DRAWS, state.replay.count)
    shape = (config.round_length, state.replay.streams)
    if config.setting.is_continuous:
        spread: ArrayLike = actor.FIRST_SPREAD
        longest: ArrayLike = _LONGEST_FIRST_HOLD
        if state.agent is not None:
            spread = state.agent.scales[actor.SPREAD]
            longest = _LIFETIMES_HELD * state.agent.scales["life"]
        longest = jnp.clip(longest, 1, config.agent.longest_hold)
        return draw_offsets(key, shape, config.setting.action_size, spread, longest)
    epsilon = _exploration_share(config, state, constants)
    return draw_proposals(key, shape, epsilon, config.setting.actions, config.agent.longest_hold)


def _exploration_share(config: LoopConfig, state: State, constants: RunConstants) -> ArrayLike:
    """Returns ε, the share of steps that explore. For control it is 1 in the warm-up, and then falls linearly."""
    final_share = config.agent.exploration
    # A given policy is known from the start, so there is no need to begin with random actions alone.
    if not config.setting.is_control:
        return final_share
    decay_left: ArrayLike = 1.0
    if state.agent is not None:
        decay_left = jnp.maximum(1 - state.replay.count / constants.rows / _EXPLORATION_DECAY, 0)
    return final_share + (1 - final_share) * decay_left


def _key_for(constants: RunConstants, use: int, counter: Array) -> PRNGKeyArray:
    """Returns the key for one use at one row or update. A run that goes on from a checkpoint gets the same keys."""
    return jax.random.fold_in(jax.random.fold_in(constants.key, use), counter)


def _store_and_learn(config: LoopConfig, state: State, constants: RunConstants, experience: Experience) -> State:
    """Returns the state after storing a round's experience, and making the updates that are then due.

    Updates keep pace with experience: once a share of the run's rows is stored, that share of its updates is due.
    """
    # The tally is only for the learning curve.
    rows_without_observations = (experience.action, experience.reward, experience.discount, experience.dt)
    running, finished = jax.lax.scan(_tally_episodes, state.running, rows_without_observations)
    state = state._replace(
        replay=state.replay.with_rows(experience),
        running=running,
        sums=state.sums.at[_EPISODE_SUMS].add(finished.sum(0)),
    )
    if state.agent is None:
        return state
    share_done = jnp.minimum(state.replay.count / constants.rows, 1)
    return _learn(config, state, constants, jnp.round(share_done * constants.updates))


def _tally_episodes(
    running: Float[jax.Array, "4 stream"], row: tuple[Array, Array, Array, Array]
) -> tuple[Float[jax.Array, "4 stream"], Float[jax.Array, "4"]]:
    """Adds a row's actions, rewards, discounts and step lengths to `State.running`.

    It also returns the number of episodes that finish in this row, and the sums of their total rewards, discounted
    returns and durations.
    """
    action, reward, step_discount, dt = row
    total_reward, discounted_return, duration, discount = running
    continued = jnp.stack(
        [total_reward + reward, discounted_return + discount * reward, duration + dt, discount * step_discount]
    )
    # An episode is counted at the row of its last observation, whose action is `NO_ACTION`.
    is_over = action < 0
    finished_sums = jnp.where(is_over, running[:3], 0).sum(-1)
    return jnp.where(is_over, _blank_running(1), continued), jnp.append(is_over.sum(), finished_sums)


def _learn(config: LoopConfig, state: State, constants: RunConstants, until: Array) -> State:
    """Returns the state after updating the networks on batches from the replay buffer, until `until` updates in all."""
    assert state.agent is not None
    agent = config.agent
    setting = config.setting
    replay = state.replay
    before = state.agent
    first_row = before.scales.get(FIRST_ROW, 0)
    scales = before.scales | {STORED_STEPS: jnp.minimum(replay.count - first_row, replay.capacity) * replay.streams}
    # With a learned model, terminating steps get a batch of their own, since a uniform batch of short steps has few of
    # them.
    stored_endings = replay.rows.terminated.sum() if setting.uses_model else None

    def gradient(
        weights: Networks, update: Array, carry: tuple[Networks, jax.Array]
    ) -> tuple[Networks, tuple[Networks, jax.Array]]:
        """Returns one update's gradient, and the target networks and `State.sums` after it."""
        target_weights, sums = carry
        target_weights = _moved_towards(target_weights, weights, 1 / agent.lag)
        batch_key, endings_key = jax.random.split(_key_for(constants, _REPLAY_DRAWS, update))
        size = _MODEL_BATCHES * agent.batch if setting.is_continuous else agent.batch
        batch = replay.sample(setting, batch_key, size, first_row)
        endings = None
        if stored_endings is not None:
            size = math.ceil(_ENDINGS_SHARE * agent.batch)
            endings = replay.sample_endings(setting, endings_key, size, stored_endings)

        def loss_at(weights: Networks) -> Array:
            return agent._loss(setting, scales, weights, target_weights, batch, endings)

        loss, loss_gradient = jax.value_and_grad(loss_at)(weights)
        if setting.is_continuous:
            has_waited = update >= before.scales[FIRST_UPDATE] + _ACTOR_DELAY
            loss_gradient["actor"] = optax.tree.scale(has_waited, loss_gradient["actor"])
        return loss_gradient, (target_weights, sums.at[_UPDATE_SUMS].add(jnp.array([1, loss])))

    adam = Adam(agent.learning_rate, constants.updates if agent.anneal else None)
    start = TrainingState(before.weights, before.first_moment, before.second_moment, before.updates)
    end, (target_weights, sums) = train(gradient, start, (before.lagging, state.sums), until, adam)
    after = AgentState(before.scales, end.weights, target_weights, end.first_moment, end.second_moment, end.updates)
    return state._replace(agent=after, sums=sums)


def _moved_towards(target_weights: Any, weights: Any, share: float) -> Any:
    """Returns the Polyak average `(1 - share) target_weights + share weights` of two pytrees."""
    return optax.incremental_update(weights, target_weights, share)


# The host calls these where the experience comes from Python: from a Gymnasium environment, or from a log.
store_and_learn = _compiled(_store_and_learn)
learn = _compiled(_learn)
