"""The host's side of training: a run's sizes, the warm-up, progress, the learning curve and checkpoints.

`loop.py` has the compiled side, and says what a round and the warm-up are.
"""

import itertools
import math
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, as_key
from sdeprob._runtime.devices import free_bytes
from sdeprob._runtime.progress import progress_bar
from sdeprob.agents import checkpoints, loop
from sdeprob.agents.checkpoints import Checkpoint
from sdeprob.agents.collecting import GymCollector, new_streams
from sdeprob.agents.identity import identity_of
from sdeprob.agents.learned import CurveRows, Learned
from sdeprob.agents.learner import Learner
from sdeprob.agents.loop import AgentState, LoopConfig, RunConstants, State
from sdeprob.agents.replay import BYTES_BESIDE_AN_OBSERVATION, Batch, Experience, Replay
from sdeprob.agents.scales import AgentScales, measure_scales
from sdeprob.agents.setting import GivenPolicy, TaskSetting
from sdeprob.agents.simulator import Simulator
from sdeprob.control.actor import Objective
from sdeprob.errors import SolverError

if TYPE_CHECKING:
    import gymnasium

# The sizes of a run
_MOST_STREAMS = 32  # parallel episodes of a model
_LEAST_STEPS_PER_STREAM = 4096  # in the run and in the replay buffer; a shorter run has fewer streams
_LEAST_ROUNDS = 200  # in a run, unless rounds are at their shortest already
_LEAST_ROUNDS_IN_REPLAY = 8  # the replay buffer holds at least so many rounds
_SHORTEST_ROUND = 4  # rows
_LONGEST_ROUND = 256  # rows
_STEPS_PER_UPDATE = 2  # by default
_MOST_DEFAULT_UPDATES = 20_000
_MOST_REPLAY_BYTES = 2**33

# The warm-up, and the sample of its steps on which the scales are measured
_STEPS_PER_WARM_UP_STEP = 20  # so the warm-up is 5% of a run
_LEAST_WARM_UP_STEPS = 200
_MOST_WARM_UP_STEPS = 50_000
_MOST_SAMPLED_STEPS = 2**16
_MOST_SAMPLED_NUMBERS = 2**24  # in all the sampled observations, which bounds the memory that images take

# Measuring the scales again, for continuous actions
_CURVE_POINTS_PER_RECALIBRATION = 3
_RECALIBRATED_SHARE = 0.5  # of a run, after which new networks would have too little time
_RECENT_SHARE = 0.04  # of a run, whose steps are measured

# Reporting
_CURVE_POINTS = 50  # in a run
_CURVE_POINTS_PER_SAVE = 5  # so a run writes its checkpoint ten times
_UPDATES_PER_SECOND = 1000  # a nominal speed, which decides whether the work is long enough for a progress bar


class _RunSizes(NamedTuple):
    """How a run's steps are laid out."""

    streams: int
    round_length: int  # in rows
    rounds: int
    capacity: int  # of the replay buffer, in rows


def train_on_env(
    agent: Learner,
    env: "gymnasium.Env",
    steps: int,
    updates: int | None,
    policy: GivenPolicy | None,
    objective: Objective,
    discount: float,
    key_data: Array,
    checkpoint: str | os.PathLike[str] | None,
    progress: bool | None,
) -> Learned:
    """Does the work of `Agent.train`, which documents the arguments and has checked them.

    A *round* collects some rows of experience with fixed networks, and then makes the updates that are due. A new run
    begins with a warm-up, whose rounds only collect, so that the scales can be measured before the networks are made.
    A run from a checkpoint has both already, and skips it. A model's own environment runs its rounds in compiled code,
    and any other is stepped from Python.
    """
    setting = TaskSetting.of(env, is_control=policy is None)._replace(objective=objective)
    agent._check_setting(setting)
    if objective != Objective() and not setting.is_continuous:
        raise ValueError(
            "objective is for DEICIDE on Box actions, with no policy=: leave it out, declare actions=sp.Interval(...), "
            "or call the model's optimize_policy."
        )
    simulator = _simulator_of(env)
    identity = {} if checkpoint is None else identity_of(key_data, discount, env, policy)
    earlier = checkpoints.read(checkpoint, agent, setting, identity)
    updates = _total_updates(updates, steps, earlier)
    sizes = _run_sizes(agent, steps, earlier, is_compiled=simulator is not None)
    _check_replay_fits(setting, sizes)
    constants = RunConstants(np.int32(sizes.rounds * sizes.round_length), np.int32(updates), as_key(key_data))

    # The state is that of the checkpoint if there is one, and otherwise blank.
    state = State.blank(setting, sizes.capacity, sizes.streams)
    curve: CurveRows = []
    if simulator is not None:
        _check_policy_compiles(policy, setting, simulator)
        streams = new_streams(simulator, setting, constants.key, sizes.streams)
        # The loop donates the state's arrays, so each must be a copy of its own.
        state = state._replace(streams=jax.tree.map(jnp.array, streams))
    if earlier is not None:
        setting, state, curve = checkpoints.resume(earlier, state)
    config = LoopConfig(agent, setting, sizes.round_length, policy)

    run_rounds: Callable[[LoopConfig, State, int], State]
    if simulator is not None:
        run_rounds = partial(_run_compiled_rounds, simulator, constants)
    else:
        # The curve's length is part of the seed, so that a resumed run does not repeat the first episodes.
        seed = int(np.random.default_rng([*np.asarray(key_data), len(curve)]).integers(2**31))
        collector = GymCollector(env, setting, discount, seed, config.acting_policy)
        run_rounds = partial(_run_python_rounds, collector, constants)

    if earlier is None:
        state = run_rounds(config, state, _warm_up_rounds(steps, sizes))
        config, state = _end_warm_up(config, state, key_data)

    # The remaining rounds go in stretches, each of which adds a point to the learning curve.
    rounds_done = int(state.replay.count) // sizes.round_length
    later_stops = [stop for stop in _curve_stops(sizes.rounds) if stop > rounds_done]
    with progress_bar(type(agent).__name__, updates / _UPDATES_PER_SECOND, progress) as bar:
        bar.update(min(rounds_done / sizes.rounds, 1))
        for start, stop in itertools.pairwise([rounds_done, *later_stops]):
            state = run_rounds(config, state, stop - start)
            state = _add_curve_point(curve, state, steps=stop * sizes.round_length * sizes.streams)
            if setting.is_continuous:
                state = _recalibrated(config, state, curve, sizes.rounds * sizes.round_length, key_data)
            bar.update((stop - start) / sizes.rounds)
            is_save_due = len(curve) % _CURVE_POINTS_PER_SAVE == 0 or stop == sizes.rounds
            if checkpoint is not None and is_save_due:
                checkpoints.save(checkpoint, _result(config, state, curve), state, identity)
    return _checked_result(config, state, curve)


def train_on_log(
    agent: Learner, setting: TaskSetting, experience: Experience, updates: int, key_data: Array, progress: bool | None
) -> Learned:
    """Does the work of `Agent.evaluate`. All the experience is stored at once, and serves as the warm-up too."""
    agent._check_setting(setting)
    rows = len(experience.action)
    state = State.blank(setting, capacity=rows, streams=1)
    state = state._replace(replay=jax.jit(Replay.with_rows, donate_argnums=0)(state.replay, experience))
    # A log has no rounds, so `round_length` is never read.
    config, state = _end_warm_up(LoopConfig(agent, setting, round_length=0), state, key_data)

    constants = RunConstants(np.int32(rows), np.int32(updates), as_key(key_data))
    steps = int((experience.action >= 0).sum())
    curve: CurveRows = []
    with progress_bar(type(agent).__name__, updates / _UPDATES_PER_SECOND, progress) as bar:
        for start, stop in itertools.pairwise(_curve_stops(updates)):
            state = loop.learn(config, state, constants, np.int32(stop))
            state = _add_curve_point(curve, state, steps)
            bar.update((stop - start) / updates)
    return _checked_result(config, state, curve)


def _simulator_of(env: "gymnasium.Env") -> Simulator | None:
    """Returns the simulator of a model's own environment, or `None` for any other, which must be called from Python.

    A wrapper or a subclass may change what a step does, so it counts as another environment.
    """
    from sdeprob.agents.environment import ModelEnv

    return Simulator.of(**env._declared) if type(env) is ModelEnv else None


def _total_updates(given: int | None, steps: int, earlier: Checkpoint | None) -> int:
    """Returns the number of updates in the whole run, including any that a checkpoint has made already.

    The default is capped, so a run that is extended with more steps may have made all its updates already, and would
    learn nothing from the new steps. It then keeps its earlier ratio of updates to steps. If a `given` number
    leaves no update for the new steps, it is refused instead.
    """
    wanted = given or min(steps // _STEPS_PER_UPDATE, _MOST_DEFAULT_UPDATES)
    if earlier is None:
        return wanted
    steps_taken, updates_made = earlier.arrays["curve"][-1, :2]
    if steps <= steps_taken or wanted > updates_made:
        return wanted
    # There are more steps to take, but no updates would be left for them.
    if given:
        raise ValueError(
            f"updates counts the whole run, and checkpoint has made {updates_made:.0f} already: give more."
        )
    return math.ceil(updates_made * steps / steps_taken)  # the same number for each step as before


def _run_sizes(agent: Learner, steps: int, earlier: Checkpoint | None, *, is_compiled: bool) -> _RunSizes:
    """Divides at least `steps` steps among streams and rounds. A round's length is a power of 2.

    A resumed run keeps its number of streams, which the saved arrays fix. An outside environment is one object, and so
    one stream. The networks change only between rounds, so a run needs many of them.
    """
    if earlier is not None:
        streams = earlier.arrays["running"].shape[1]
    elif is_compiled:
        streams = int(np.clip(min(steps, agent.replay) // _LEAST_STEPS_PER_STREAM, 1, _MOST_STREAMS))
    else:
        streams = 1
    most_steps_in_a_round = min(steps / _LEAST_ROUNDS, agent.replay / _LEAST_ROUNDS_IN_REPLAY)
    most_rows = np.clip(most_steps_in_a_round / streams, _SHORTEST_ROUND, _LONGEST_ROUND)
    round_length = 2 ** int(np.log2(most_rows))
    rounds = math.ceil(steps / (streams * round_length))
    capacity = min(agent.replay // streams, rounds * round_length)
    return _RunSizes(streams, round_length, rounds, capacity)


def _warm_up_rounds(steps: int, sizes: _RunSizes) -> int:
    """Returns the number of rounds in the warm-up, which leaves at least one for learning."""
    warm_up_steps = min(max(steps / _STEPS_PER_WARM_UP_STEP, _LEAST_WARM_UP_STEPS), _MOST_WARM_UP_STEPS)
    return min(math.ceil(warm_up_steps / sizes.streams / sizes.round_length), sizes.rounds - 1)


def _curve_stops(total: int) -> list[int]:
    """Returns evenly spaced counts from 0 to `total`. The learning curve gets a point at each but the first."""
    return np.unique(np.linspace(0, total, _CURVE_POINTS + 1).astype(int)).tolist()


def _check_replay_fits(setting: TaskSetting, sizes: _RunSizes) -> None:
    """Refuses a replay buffer that would pass a fixed limit, or take over half of the device's free memory."""
    frame_bytes = math.prod(setting.frame_shape) * np.dtype(setting.dtype).itemsize
    action_bytes = 4 * (setting.action_size + (0 if setting.objective.is_mean else 3))  # in `taken` and `so_far`
    needed = sizes.capacity * sizes.streams * (frame_bytes + action_bytes + BYTES_BESIDE_AN_OBSERVATION)
    most = min(_MOST_REPLAY_BYTES, free_bytes() / 2)
    if needed > most:
        raise ValueError(f"replay needs {needed / 2**30:.3g} GB, and the limit here is {most / 2**30:.3g}: lower it.")


def _check_policy_compiles(policy: GivenPolicy | None, setting: TaskSetting, simulator: Simulator) -> None:
    """Refuses a given policy that JAX cannot trace, or whose result has the wrong size for an action."""
    if policy is None:
        return
    try:
        example = np.zeros(setting.shape, np.float32)
        action = jax.eval_shape(lambda observation: jnp.asarray(policy(observation)), example)
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "On a model's environment policy is compiled, so write it with jax.numpy, as in jnp.where(x[0] > 0, 1, 0). "
            "To call plain Python at each step instead, pass gymnasium.Wrapper(env)."
        ) from error
    shape = simulator.action_shape if setting.is_on_policy else ()  # a listed action is one index
    if action.size != math.prod(shape):
        raise ValueError(f"policy must give one action, of shape {shape}; got shape {action.shape}.")


def _check_policy_gave_indices(setting: TaskSetting, replay: Replay) -> None:
    """Raises `ValueError` if the compiled loop has marked any of a given policy's results as no action's index.

    `loop._given_actions` stores such a result as `NO_ACTION`. In control that value is the warm-up's preferred action,
    and is no error.
    """
    if not setting.is_control and np.asarray(replay.rows.preferred).min() < 0:
        raise ValueError(f"policy must give an action's index, from 0 to {setting.actions - 1}, and not its value.")


def _run_compiled_rounds(
    simulator: Simulator, constants: RunConstants, config: LoopConfig, state: State, rounds: int
) -> State:
    """Returns the state after so many rounds, which all run within one compiled call."""
    return loop.simulate_rounds(config, state, constants, simulator, rounds)


def _run_python_rounds(
    collector: GymCollector, constants: RunConstants, config: LoopConfig, state: State, rounds: int
) -> State:
    """Returns the state after so many rounds, each of which collects in Python and then learns in compiled code."""
    for _ in range(rounds):
        preferred_action = partial(_preferred_action, config, state.agent)
        experience = collector.collect(preferred_action, loop.exploration_proposals(config, state, constants))
        state = loop.store_and_learn(config, state, constants, experience)
    return state


def _preferred_action(config: LoopConfig, agent_state: AgentState | None, observation: Any) -> Any:
    """Returns the index of the given policy's action at one observation, or else the greedy action."""
    if config.policy is not None:
        return config.setting.action_index(config.policy, observation)
    batch_of_one = np.asarray(observation, config.setting.dtype)[None]
    actions = loop.learned_actions(config, agent_state, batch_of_one)
    return np.asarray(actions)[0]


def _end_warm_up(config: LoopConfig, state: State, key_data: Array) -> tuple[LoopConfig, State]:
    """Measures the scales on the experience so far, and lets the agent complete the setting.

    It returns the configuration with that setting, and the state with untrained networks.
    """
    agent = config.agent
    rng = np.random.default_rng(np.asarray(key_data))
    _check_policy_gave_indices(config.setting, state.replay)
    batch = _sample_single_steps(config.setting, state.replay, rng)
    if not (np.isfinite(batch.next_observation).all() and np.isfinite(batch.reward).all()):
        raise SolverError("The state or the reward became NaN or infinite: lower dt, or declare nonnegative=.")

    setting, scales = agent._calibrate(config.setting, measure_scales(config.setting, batch), batch)
    scales = _in_float32(scales)
    if setting.is_continuous:
        scales |= {loop.FIRST_ROW: np.zeros((), np.int32), loop.FIRST_UPDATE: np.zeros((), np.int32)}
    agent_state = AgentState.new(scales, agent._new_networks(setting, scales, rng))
    return config._replace(setting=setting), state._replace(agent=agent_state)


def _in_float32(scales: AgentScales) -> AgentScales:
    return {name: np.asarray(value, np.float32) for name, value in scales.items()}


def _recalibrated(config: LoopConfig, state: State, curve: CurveRows, rows: int, key_data: Array) -> State:
    """Lets the agent adapt its scales to the latest steps, at a few points early in a run of so many rows."""
    assert state.agent is not None
    count = int(state.replay.count)
    if len(curve) % _CURVE_POINTS_PER_RECALIBRATION or count > _RECALIBRATED_SHARE * rows:
        return state
    rng = np.random.default_rng([*np.asarray(key_data), count])
    first_row = max(count - math.ceil(_RECENT_SHARE * rows), 0)
    batch = _sample_single_steps(config.setting, state.replay, rng, first_row)
    old_scales, weights = jax.device_get((state.agent.scales, state.agent.weights))
    scales, networks = config.agent._recalibrate(config.setting, old_scales, weights, batch, rng)
    if networks is None:
        return state._replace(agent=state.agent._replace(scales=jax.tree.map(jnp.array, scales)))
    updates = state.agent.updates
    scales = _in_float32(scales) | {loop.FIRST_ROW: np.asarray(first_row, np.int32), loop.FIRST_UPDATE: updates}
    return state._replace(agent=AgentState.new(scales, networks)._replace(updates=updates))


def _sample_single_steps(setting: TaskSetting, replay: Replay, rng: np.random.Generator, first_row: int = 0) -> Batch:
    """Returns a large uniform sample of the steps from this row on, in NumPy arrays. `setting.lookahead` must be 1.

    The scales are measured on it. Rows that begin no step, such as an episode's last, are dropped, so its size varies.
    """
    size = min(_MOST_SAMPLED_NUMBERS // math.prod(setting.shape), _MOST_SAMPLED_STEPS)
    count = int(replay.count)
    oldest_row = max(count - replay.capacity, first_row)
    row, stream = rng.integers([[oldest_row], [0]], [[count], [replay.streams]], (2, size))
    batch = jax.device_get(jax.jit(Replay.transitions_from, static_argnums=1)(replay, setting, row, stream))
    is_step = batch.weight > 0
    return jax.tree.map(lambda array: array[is_step], batch)


def _add_curve_point(curve: CurveRows, state: State, steps: int) -> State:
    """Appends the means of `state.sums` to the learning curve, and returns the state with those sums cleared."""
    assert state.agent is not None
    episodes, *episode_sums, updates, loss_sum = np.asarray(state.sums).tolist()
    if not math.isfinite(loss_sum):
        raise SolverError("Training became NaN or infinite: lower learning_rate, raise lag, or check the environment.")
    episode_means = [total / episodes if episodes else math.nan for total in episode_sums]
    mean_loss = loss_sum / updates if updates else math.nan
    curve.append([steps, int(state.agent.updates), episodes, *episode_means, mean_loss])
    return state._replace(sums=loop.blank_sums())


def _result(config: LoopConfig, state: State, curve: CurveRows) -> Learned:
    """Returns the agent as it is now, with NumPy copies of its arrays."""
    assert state.agent is not None
    scales, weights = jax.tree.map(np.array, (state.agent.scales, state.agent.weights))
    return Learned(config.agent, config.setting, scales, weights, np.array(curve), _extent(config.setting, state))


def _extent(setting: TaskSetting, state: State) -> Float[np.ndarray, "2 component"] | None:
    """Returns the least and the greatest value of each component of the observations, and of continuous actions.

    It covers the rows that the networks were last trained on. Images, stacks and indices have no extent.
    """
    assert state.agent is not None
    if setting.is_image or setting.frames > 1 or setting.categories:
        return None
    replay = state.replay
    count = int(replay.count)
    first_row = max(count - replay.capacity, int(state.agent.scales.get(loop.FIRST_ROW, 0)))
    rows = np.arange(first_row, count) % replay.capacity
    seen = [np.asarray(replay.rows.observation)[rows].reshape(-1, setting.size)]
    if replay.rows.taken is not None:
        seen.append(np.asarray(replay.rows.taken)[rows][np.asarray(replay.rows.action)[rows] >= 0])
    return np.hstack([[values.min(0), values.max(0)] for values in seen]).astype(np.float32)


def _checked_result(config: LoopConfig, state: State, curve: CurveRows) -> Learned:
    """Returns the trained agent, after the last checks of the given policy and of the learned laws."""
    _check_policy_gave_indices(config.setting, state.replay)
    learned = _result(config, state, curve)
    config.agent._check_result(config.setting, learned._scales, learned._weights, state.replay)
    return learned
