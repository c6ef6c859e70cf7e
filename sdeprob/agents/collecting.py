"""Collecting experience: in compiled code on a model's own environment, and step by step on any other."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from sdeprob._runtime.arrays import Array
from sdeprob.agents.actor import perturbed
from sdeprob.agents.exploration import HeldAction, choose_action, held_offset
from sdeprob.agents.replay import NO_ACTION, Experience
from sdeprob.agents.setting import GivenPolicy, TaskSetting
from sdeprob.agents.simulator import Episode, Simulator, StepOutcome
from sdeprob.simulation.state import choose

if TYPE_CHECKING:
    import gymnasium


class Streams(NamedTuple):
    """Parallel episodes of a model, on the first axis of every array. Checkpoints hold these fields by name."""

    episode: Episode
    is_over: Bool[Array, " stream"]  # whether the last step ended the episode, so that the next one is a reset
    burst: HeldAction  # the random action that exploration is holding


class _Decision(NamedTuple):
    """What is done at one step, as `Experience` holds it, and what exploration holds afterwards."""

    action: Array
    preferred: Array
    taken: Array | None
    held: HeldAction


def _decision(
    xp: ModuleType, setting: TaskSetting, held: HeldAction, proposal: HeldAction, preferred: Any, is_over: Any
) -> _Decision:
    """Joins the policy's action, which is an index or a flat continuous action, with exploration."""
    if not setting.is_continuous:
        action, held = choose_action(xp, held, proposal, preferred, is_over)
        return _Decision(action, preferred, None, held)
    held = held_offset(xp, held, proposal)
    index = xp.zeros_like(held.left)
    return _Decision(xp.where(is_over, NO_ACTION, index), index, perturbed(setting, preferred, held.action), held)


def new_streams(simulator: Simulator, setting: TaskSetting, key: PRNGKeyArray, count: int) -> Streams:
    """Returns `count` new episodes, none of which is holding a random action."""
    episodes = jax.vmap(simulator.reset)(jax.random.split(key, count))
    return Streams(episodes, jnp.zeros(count, bool), HeldAction.none(setting, (count,)))


def simulate_streams(
    simulator: Simulator,
    setting: TaskSetting,
    streams: Streams,
    preferred_actions: Callable[[Array], Array],
    proposals: HeldAction,
    key: PRNGKeyArray,
    acting_policy: GivenPolicy | None,
) -> tuple[Streams, Experience]:
    """Takes one step of every stream for each row of `proposals`, and returns the streams and their experience.

    A stream is one copy of the environment, and a row is one step of every stream. A stream whose episode is over
    spends its row on a reset, so that the episode's last observation is stored, with `NO_ACTION`.

    Args:
        preferred_actions: The policy, as a function from a batch of observations to actions, as `_decision` takes them.
        proposals: The random actions that exploration proposes, on the axes `[row, stream]`.
        acting_policy: Where actions cannot be listed, the function that gives the action's value for one observation.
    """

    def step_or_reset(
        episode: Episode, action: Array, value: Array | None, key: PRNGKeyArray
    ) -> tuple[Episode, StepOutcome]:
        taken = action if value is None else value.reshape(simulator.action_shape)
        if acting_policy is not None:
            taken = jnp.reshape(acting_policy(simulator.observation(episode)), simulator.action_shape)
        stepped, outcome = simulator.step(episode, taken, key)
        no_outcome = jax.tree.map(jnp.zeros_like, outcome)
        # Under `vmap` streams cannot branch, so each computes both a step and a reset. `NO_ACTION` picks the reset.
        return choose(action < 0, (simulator.reset(key), no_outcome), (stepped, outcome))

    def simulate_row(streams: Streams, inputs: tuple[HeldAction, PRNGKeyArray]) -> tuple[Streams, Experience]:
        proposal, keys = inputs
        observations = jax.vmap(simulator.observation)(streams.episode)
        preferred = preferred_actions(observations)
        action, preferred, taken, held_action = _decision(
            jnp, setting, streams.burst, proposal, preferred, streams.is_over
        )
        episodes, outcome = jax.vmap(step_or_reset)(streams.episode, action, taken, keys)
        row = Experience(
            observations, action, preferred, outcome.reward, outcome.discount, outcome.dt, outcome.terminated, taken
        )
        return Streams(episodes, outcome.terminated | outcome.truncated, held_action), row

    keys = jax.random.split(key, proposals.left.shape)
    return jax.lax.scan(simulate_row, streams, (proposals, keys))


class GymCollector:
    """Collects one stream of experience from any Gymnasium environment, by calling it from Python.

    Args:
        discount: The discount per unit of time, for steps whose `info` has none.
        seed: The seed of the environment's first reset.
        acting_policy: Where actions cannot be listed, the function that gives the action's value for one observation.
    """

    def __init__(
        self, env: "gymnasium.Env", setting: TaskSetting, discount: float, seed: int, acting_policy: GivenPolicy | None
    ):
        self._env = env
        self._setting = setting
        self._discount = discount
        self._acting_policy = acting_policy
        self._observation = env.reset(seed=seed)[0]
        self._is_over = False
        self._held_action = HeldAction.none(setting, ())

    def collect(self, preferred_action: Callable[[Any], Any], proposals: HeldAction) -> Experience:
        """Takes one step for each random action that exploration proposes, and returns the experience.

        `preferred_action` is the policy, as a function from one observation to an action, as `_decision` takes it.
        """
        rows = []
        for proposal in map(HeldAction, np.asarray(proposals.action)[:, 0], np.asarray(proposals.left)[:, 0]):
            preferred = preferred_action(self._observation)
            decision = _decision(np, self._setting, self._held_action, proposal, preferred, self._is_over)
            self._held_action = decision.held
            # A row holds the observation from before its step.
            frame = self._newest_frame()
            outcome = self._step_or_reset(int(decision.action), decision.taken)
            rows.append((frame, decision.action, decision.preferred, *outcome, decision.taken))

        columns = jax.tree.map(lambda *column: np.array(column)[:, None], *rows)  # with an axis for the one stream
        experience = Experience(*columns)
        _check_experience(experience)
        return experience

    def _newest_frame(self) -> np.ndarray:
        """Returns what the replay buffer stores of the observation, as a copy: an environment may change its own."""
        frame = self._observation[-1] if self._setting.frames > 1 else self._observation
        return np.array(frame, self._setting.dtype)

    def _step_or_reset(self, action: int, value: Array | None) -> tuple[float, float, float, bool]:
        """Takes a step, and returns its reward, its discount, its length and whether it terminated the episode.

        A negative action, which is `NO_ACTION`, resets the environment instead.
        """
        if action < 0:
            self._observation = self._env.reset()[0]
            self._is_over = False
            return 0.0, 0.0, 0.0, False
        self._observation, reward, terminated, truncated, info = self._env.step(self._env_action(action, value))
        self._is_over = bool(terminated or truncated)
        dt = float(info.get("dt", 1.0))
        discount = float(info.get("discount", self._discount**dt))
        return float(reward), discount, dt, bool(terminated)

    def _env_action(self, action: int, value: Any) -> Any:
        """Returns the action of this index or value, or the acting policy's, in the form that the environment takes."""
        if self._acting_policy is not None:
            value = self._acting_policy(self._observation)
        elif value is None:
            return action + self._setting.first_action
        space = self._env.action_space
        if space.shape or self._setting.is_continuous:
            return np.asarray(value, space.dtype).reshape(space.shape)
        return value


def _check_experience(experience: Experience) -> None:
    """Raises `ValueError` if an environment gave a number that is not finite, or is out of its range."""
    if not all(np.isfinite(column).all() for column in jax.tree.leaves(experience)):
        raise ValueError("env gave an observation, a reward, a dt or a discount that is NaN or infinite.")
    if np.any((experience.discount < 0) | (experience.discount > 1) | (experience.dt < 0)):
        raise ValueError('env must give an info["discount"] from 0 to 1, and an info["dt"] of at least 0.')
