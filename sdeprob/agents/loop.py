"""The training loop that all agents share: rounds of gathering experience and of learning from it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit, jit_on_one_core
from sdeprob._runtime.networks import Adam, TrainingState, train
from sdeprob.agents.collecting import Streams, simulated
from sdeprob.agents.exploration import HeldAction, proposals
from sdeprob.agents.learned import greedy
from sdeprob.agents.learner import Learner, Networks
from sdeprob.agents.replay import Replay, Rows
from sdeprob.agents.setting import Scales, Setting
from sdeprob.agents.simulator import Simulator

_SETTLED = 0.3  # the share of training by which exploration has fallen to its last value


class Plan(NamedTuple):
    """What is compiled in."""

    agent: Learner
    setting: Setting
    length: int  # of a round, in rows
    policy: Callable[[Array], Array] | None = None

    @property
    def follow(self) -> Callable[[Array], Array] | None:
        return self.policy if self.setting.is_on_policy else None


class Goal(NamedTuple):
    rows: Array
    updates: Array
    key: Array


class AgentState(NamedTuple):
    scales: Scales
    weights: Networks
    lagging: Networks  # the target network's
    first_moment: Any
    second_moment: Any
    updates: Array

    @classmethod
    def new(cls, scales: Scales, weights: Any) -> "AgentState":
        return jax.tree.map(jnp.array, cls(scales, weights, *TrainingState.new(weights)))


class State(NamedTuple):
    replay: Replay
    running: Array  # [4, stream]: each episode's total reward, return, duration and discount so far
    sums: Array  # since they were last read: episodes, their first three figures, updates and their losses
    streams: Streams | None
    agent: AgentState | None  # none while first experience is gathered


def blank_running(streams: int) -> Array:
    return jnp.zeros((4, streams)).at[3].set(1)


def compiled(function: Callable[..., State]) -> Callable[..., State]:
    """For a function of a plan and a state, which it uses up. Only convolutions gain from several cores."""
    small = jit_on_one_core(function, static_argnums=0, donate_argnums=1)
    large = jit(function, static_argnums=0, donate_argnums=1)
    return lambda plan, *rest: (large if plan.setting.is_image else small)(plan, *rest)


@compiled
def compiled_rounds(plan: Plan, state: State, goal: Goal, simulator: Simulator, rounds: Array) -> State:
    def one_round(_: Array, state: State) -> State:
        assert state.streams is not None
        key = jax.random.fold_in(jax.random.fold_in(goal.key, 0), state.replay.count)
        act = partial(preferred, plan, state.agent) if plan.policy is None else partial(_followed, plan)
        streams, rows = simulated(simulator, state.streams, act, proposed(plan, state, goal), key, plan.follow)
        return _absorbed(plan, state._replace(streams=streams), goal, rows)

    return jax.lax.fori_loop(0, rounds, one_round, state)


def preferred(plan: Plan, agent_state: AgentState | None, observations: Array) -> Array:
    if agent_state is None:
        return np.full(len(observations), -1, np.int32)
    return greedy(plan.agent, plan.setting, agent_state.scales, agent_state.weights, observations)


@partial(jit, static_argnums=0)
def proposed(plan: Plan, state: State, goal: Goal) -> HeldAction:
    agent = plan.agent
    count = state.replay.count
    share: Array = agent.exploration
    if plan.setting.is_control:
        share += (1 - share) * (1.0 if state.agent is None else jnp.maximum(1 - count / goal.rows / _SETTLED, 0))
    key = jax.random.fold_in(jax.random.fold_in(goal.key, 1), count)
    shape = (plan.length, state.running.shape[1])
    return proposals(key, shape, share, plan.setting.actions, agent.longest_hold)


def _absorbed(plan: Plan, state: State, goal: Goal, rows: Rows) -> State:
    """The state after storing these rows, and after the updates that are then due."""

    def count(running: Array, row: Rows) -> tuple[Array, Array]:
        total, value, duration, discount = running
        after = jnp.stack(
            [total + row.reward, value + discount * row.reward, duration + row.dt, discount * row.discount]
        )
        is_over = row.action < 0
        return jnp.where(is_over, blank_running(1), after), jnp.append(is_over.sum(), (is_over * running[:3]).sum(-1))

    running, sums = jax.lax.scan(count, state.running, rows._replace(observation=None))
    state = state._replace(replay=state.replay.added(rows), running=running, sums=state.sums.at[:4].add(sums.sum(0)))
    if state.agent is None:
        return state
    return _updated(plan, state, goal, jnp.round(jnp.minimum(state.replay.count / goal.rows, 1) * goal.updates))


def _updated(plan: Plan, state: State, goal: Goal, until: Array) -> State:
    agent = plan.agent
    setting = plan.setting
    replay = state.replay
    held = replay.rows.terminated.sum() if setting.uses_model else None

    assert state.agent is not None
    scales, weights, lagging, *progress = state.agent

    def gradient(weights: Networks, index: Array, carry: tuple[Networks, Array]) -> tuple[Networks, Any]:
        lagging = optax.incremental_update(weights, carry[0], 1 / agent.lag)
        keys = jax.random.split(jax.random.fold_in(jax.random.fold_in(goal.key, 2), index))
        batch = replay.drawn(setting, keys[0], agent.batch)
        endings = None if held is None else replay.drawn_endings(setting, keys[1], -(-agent.batch // 4), held)
        loss, slope = jax.value_and_grad(agent._loss, 2)(setting, scales, weights, lagging, batch, endings)
        return slope, (lagging, carry[1].at[4:].add(jnp.array([1, loss])))

    adam = Adam(agent.learning_rate, goal.updates if agent.anneal else None)
    trained, (lagging, sums) = train(gradient, TrainingState(weights, *progress), (lagging, state.sums), until, adam)
    return state._replace(agent=AgentState(scales, trained.weights, lagging, *trained[1:]), sums=sums)


absorbed = compiled(_absorbed)
updated = compiled(_updated)


def _followed(plan: Plan, observations: Array) -> Array:
    """The given policy's actions, with -1 for what is no index."""
    if plan.setting.is_on_policy:
        return jnp.zeros(len(observations), np.int32)
    actions = jax.vmap(lambda one: jnp.asarray(plan.policy(one)).reshape(()))(observations)  # type: ignore[misc]
    return jnp.where(jnp.isin(actions, np.arange(plan.setting.actions)), actions, -1).astype(np.int32)
