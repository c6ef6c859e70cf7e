"""Gathering rows of experience: compiled for a model's own environment, and step by step for any other."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.agents.exploration import HeldAction, explored
from sdeprob.agents.replay import Rows
from sdeprob.agents.setting import Setting
from sdeprob.agents.simulator import Episode, Simulator
from sdeprob.simulation.state import choose

Act = Callable[[Array], Array]  # from observations on one leading axis, to actions counted from 0


class Streams(NamedTuple):
    """Parallel episodes of a model."""

    episode: Episode
    is_over: Array
    burst: HeldAction  # checkpoints hold it by this name


def new_streams(simulator: Simulator, key: Array, count: int) -> Streams:
    episodes = jax.vmap(simulator.reset)(jax.random.split(key, count))
    return Streams(episodes, jnp.zeros(count, bool), HeldAction(jnp.zeros(count, np.int32), jnp.zeros(count, np.int32)))


def simulated(
    simulator: Simulator, streams: Streams, act: Act, proposed: HeldAction, key: Array, follow: Act | None
) -> tuple[Streams, Rows]:
    """`follow` gives the action itself for one observation, where actions cannot be listed."""

    def one(episode: Episode, action: Array, key: Array) -> Any:
        taken = action if follow is None else jnp.reshape(follow(simulator.observed(episode)), simulator.action_shape)
        stepped, outcome = simulator.step(episode, taken, key)
        return choose(action < 0, (simulator.reset(key), jax.tree.map(jnp.zeros_like, outcome)), (stepped, outcome))

    def row(streams: Streams, inputs: tuple[HeldAction, Array]) -> tuple[Streams, Rows]:
        observations = jax.vmap(simulator.observed)(streams.episode)
        preferred = act(observations)
        action, held_action = explored(jnp, streams.burst, inputs[0], preferred, streams.is_over)
        episodes, outcome = jax.vmap(one)(streams.episode, action, inputs[1])
        after = Streams(episodes, outcome.terminated | outcome.truncated, held_action)
        return after, Rows(observations, action, preferred, *outcome[:4])

    return jax.lax.scan(row, streams, (proposed, jax.random.split(key, proposed.left.shape)))


class Stepper:
    """One stream from any Gymnasium environment."""

    def __init__(self, env: Any, setting: Setting, discount: float, seed: int, follow: Act | None):
        self._env = env
        self._setting = setting
        self._discount = discount
        self._follow = follow
        self._observation = env.reset(seed=seed)[0]
        self._is_over = False
        self._burst = HeldAction(0, 0)

    def rows(self, act: Callable[[Any], int], proposed: HeldAction) -> Rows:
        setting = self._setting
        rows = []
        for proposal in zip(*(np.ravel(array) for array in proposed), strict=True):
            preferred = act(self._observation)
            action, self._burst = explored(np, self._burst, HeldAction(*proposal), preferred, np.bool_(self._is_over))
            # A copy, since an environment may change its observation in place.
            stored = np.array(self._observation[-1] if setting.frames > 1 else self._observation, setting.dtype)
            rows.append((stored, action, preferred, *self._stepped(int(action))))
        found = Rows(*(np.array(column)[:, None] for column in zip(*rows, strict=True)))
        if not all(np.isfinite(column).all() for column in found):
            raise ValueError("env gave an observation, a reward, a dt or a discount that is NaN or infinite.")
        if np.any((found.discount < 0) | (found.discount > 1) | (found.dt < 0)):
            raise ValueError('env must give an info["discount"] from 0 to 1, and an info["dt"] of at least 0.')
        return found

    def _stepped(self, action: int) -> tuple[float, float, float, bool]:
        if action < 0:
            self._observation = self._env.reset()[0]
            self._is_over = False
            return 0.0, 0.0, 0.0, False
        taken = action + self._setting.first_action if self._follow is None else self._follow(self._observation)
        if self._follow and (space := self._env.action_space).shape:
            taken = np.asarray(taken, space.dtype).reshape(space.shape)
        self._observation, reward, terminated, truncated, info = self._env.step(taken)
        self._is_over = bool(terminated or truncated)
        dt = float(info.get("dt", 1.0))
        return float(reward), float(info.get("discount", self._discount**dt)), dt, bool(terminated)
