"""Running the loop: first experience, progress, the learning curve and checkpoints."""

import itertools
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, as_key
from sdeprob._runtime.devices import free_bytes
from sdeprob._runtime.progress import progress_bar
from sdeprob.agents import checkpoints, loop
from sdeprob.agents.collecting import Stepper, new_streams
from sdeprob.agents.identity import identity_of
from sdeprob.agents.learned import Learned
from sdeprob.agents.learner import Learner
from sdeprob.agents.loop import AgentState, Goal, Plan, State
from sdeprob.agents.replay import Replay, Rows
from sdeprob.agents.setting import Setting, scales_of
from sdeprob.agents.simulator import Simulator
from sdeprob.errors import SolverError

_STREAMS = 32
_MOST_FIRST_STEPS = 50_000
_STUDIED_NUMBERS = 2**24
_REPORTS = 50
_REPORTS_IN_A_SAVE = 5
_USUAL_UPDATES = 20_000
MOST_BYTES = 2**33


def train(
    agent: Learner,
    env: Any,
    steps: int,
    updates: int | None,
    policy: Callable[[Any], Any] | None,
    discount: float,
    key_data: np.ndarray,
    checkpoint: str | os.PathLike[str] | None,
    progress: bool | None,
) -> Learned:
    from sdeprob.agents.environment import ModelEnv

    setting = Setting.of(env, is_control=policy is None)
    agent._check_setting(setting)
    declared = env._declared if type(env) is ModelEnv else {}
    simulator = Simulator.of(**declared) if declared else None
    identity = {} if checkpoint is None else identity_of(key_data, discount, env, policy)
    saved = checkpoints.found(checkpoint, agent, setting, identity)
    updates = _updates(updates, steps, saved)
    streams = 1 if simulator is None else int(np.clip(min(steps, agent.replay) // 4096, 1, _STREAMS))
    streams = streams if saved is None else saved.arrays["running"].shape[1]
    length = 2 ** int(np.clip(np.log2(min(steps / 200, agent.replay / 8) / streams), 2, 8))
    rounds = -(-steps // (streams * length))
    goal = Goal(np.int32(rounds * length), np.int32(updates), as_key(key_data))
    capacity = min(agent.replay // streams, rounds * length)
    needed = capacity * streams * (math.prod(setting.shape) // setting.frames * np.dtype(setting.dtype).itemsize + 21)
    if needed > (most := min(MOST_BYTES, free_bytes() / 2)):
        raise ValueError(f"replay needs {needed / 2**30:.3g} GB, and the limit here is {most / 2**30:.3g}: lower it.")

    plan = Plan(agent, setting, length, policy)
    curve = list[list[float]]()
    state = _blank(setting, capacity, streams)
    if simulator is not None:
        _check_traceable(policy, setting, simulator.action_shape if setting.is_on_policy else ())
        state = state._replace(streams=jax.tree.map(jnp.array, new_streams(simulator, goal.key, streams)))
    if saved is not None:
        setting, state, curve = checkpoints.resumed(saved, state)
        plan = plan._replace(setting=setting)
    if simulator is None:
        seed = int(np.random.default_rng([*key_data, len(curve)]).integers(2**31))
        stepper = Stepper(env, setting, discount, seed, plan.follow)

    def advanced(state: State, rounds: int) -> State:
        if simulator is not None:
            return loop.compiled_rounds(plan, state, goal, simulator, rounds)
        for _ in range(rounds):
            act = partial(_greedy, plan, state.agent) if policy is None else partial(setting.index_of, policy)
            state = loop.absorbed(plan, state, goal, stepper.rows(act, loop.proposed(plan, state, goal)))
        return state

    if saved is None:
        first = min(max(steps / 20, 200), _MOST_FIRST_STEPS) / streams
        plan, state = _prepared(plan, advanced(state, min(math.ceil(first / length), rounds - 1)), key_data)
    done = int(state.replay.count) // length
    stops = [done, *(stop for stop in np.unique(np.linspace(0, rounds, _REPORTS + 1).astype(int)) if stop > done)]
    with progress_bar(type(agent).__name__, updates / 1000, progress) as bar:
        bar.update(min(done / rounds, 1))
        for before, stop in itertools.pairwise(stops):
            state = _reported(advanced(state, int(stop - before)), int(stop * length * streams), curve)
            bar.update((stop - before) / rounds)
            if checkpoint is not None and (len(curve) % _REPORTS_IN_A_SAVE == 0 or stop == rounds):
                checkpoints.save(checkpoint, _learned(plan, state, curve), state, identity)
    return _checked(plan, state, curve)


def fit(
    agent: Learner, setting: Setting, rows: Rows, updates: int, key_data: np.ndarray, progress: bool | None
) -> Learned:
    """With all the experience given."""
    agent._check_setting(setting)
    state = _blank(setting, len(rows.action), 1)
    curve = list[list[float]]()
    state = state._replace(replay=jax.jit(Replay.added, donate_argnums=0)(state.replay, rows))
    plan, state = _prepared(Plan(agent, setting, 0), state, key_data)
    goal = Goal(None, np.int32(updates), as_key(key_data))
    stops = np.unique(np.linspace(0, updates, _REPORTS + 1).astype(np.int32))
    with progress_bar(type(agent).__name__, updates / 1000, progress) as bar:
        for before, stop in itertools.pairwise(stops):
            state = _reported(loop.updated(plan, state, goal, stop), int((rows.action >= 0).sum()), curve)
            bar.update((stop - before) / updates)
    return _checked(plan, state, curve)


def _updates(given: int | None, steps: int, saved: checkpoints.Saved | None) -> int:
    wanted = given or min(steps // 2, _USUAL_UPDATES)
    taken, made = (0, 0) if saved is None else saved.arrays["curve"][-1, :2]
    if steps <= taken or wanted > made:
        return wanted
    if given:
        raise ValueError(f"updates counts the whole run, and checkpoint has made {made:.0f} already: give more.")
    return math.ceil(made * steps / taken)


def _check_policy(setting: Setting, replay: Replay) -> None:
    if not setting.is_control and np.asarray(replay.rows.preferred).min() < 0:
        raise ValueError(f"policy must give an action's index, from 0 to {setting.actions - 1}, and not its value.")


def _greedy(plan: Plan, agent_state: AgentState | None, observation: Any) -> int:
    return int(np.asarray(loop.preferred(plan, agent_state, np.asarray(observation, plan.setting.dtype)[None]))[0])


def _blank(setting: Setting, capacity: int, streams: int) -> State:
    return State(Replay.empty(setting, capacity, streams), loop.blank_running(streams), jnp.zeros(6), None, None)


def _check_traceable(policy: Callable[[Array], Array] | None, setting: Setting, shape: tuple[int, ...]) -> None:
    if policy is None:
        return
    try:
        given = jax.eval_shape(lambda one: jnp.asarray(policy(one)), np.zeros(setting.shape, np.float32))
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "On a model's environment policy is compiled, so write it with jax.numpy, as in jnp.where(x[0] > 0, 1, 0). "
            "To call plain Python at each step instead, pass gymnasium.Wrapper(env)."
        ) from error
    if given.size != math.prod(shape):
        raise ValueError(f"policy must give one action, of shape {shape}; got shape {given.shape}.")


def _prepared(plan: Plan, state: State, key_data: np.ndarray) -> tuple[Plan, State]:
    """With the scales that the experience so far shows, and untrained networks."""
    agent = plan.agent
    setting = plan.setting
    rng = np.random.default_rng(key_data)
    _check_policy(setting, state.replay)
    (capacity, streams) = state.replay.rows.action.shape
    count = int(state.replay.count)
    size = min(_STUDIED_NUMBERS // math.prod(setting.shape), 2**16)
    places = rng.integers([[max(count - capacity, 0)], [0]], [[count], [streams]], (2, size))
    batch = jax.device_get(jax.jit(Replay.runs, static_argnums=1)(state.replay, setting, *places))
    batch = jax.tree.map(lambda array: array[batch.weight > 0], batch)
    if not (np.isfinite(batch.later).all() and np.isfinite(batch.gain).all()):
        raise SolverError("The state or the reward became NaN or infinite: lower dt, or declare nonnegative=.")
    setting, scales = agent._adapted(setting, scales_of(setting, batch), batch)
    scales = {name: np.asarray(value, np.float32) for name, value in scales.items()}
    agent_state = AgentState.new(scales, agent._new_networks(setting, scales, rng))
    return plan._replace(setting=setting), state._replace(agent=agent_state)


def _reported(state: State, steps: int, curve: list[list[float]]) -> State:
    """Add a point to the curve."""
    assert state.agent is not None
    episodes, *figures, updates, loss = np.asarray(state.sums).tolist()
    if not math.isfinite(loss):
        raise SolverError("Training became NaN or infinite: lower learning_rate, raise lag, or check the environment.")
    means = [figure / episodes if episodes else math.nan for figure in figures]
    curve.append([steps, int(state.agent.updates), episodes, *means, loss / updates if updates else math.nan])
    return state._replace(sums=jnp.zeros(6))


def _learned(plan: Plan, state: State, curve: list[list[float]]) -> Learned:
    assert state.agent is not None
    scales, weights = jax.tree.map(np.array, (state.agent.scales, state.agent.weights))
    return Learned(plan.agent, plan.setting, scales, weights, np.array(curve))


def _checked(plan: Plan, state: State, curve: list[list[float]]) -> Learned:
    _check_policy(plan.setting, state.replay)
    learned = _learned(plan, state, curve)
    plan.agent._review(plan.setting, learned._scales, learned._weights, state.replay)
    return learned
