"""A model as a Gymnasium environment."""

import dataclasses
import math
import os
from functools import partial
from typing import Any

import gymnasium
import jax
import numpy as np

from sdeprob._runtime.arrays import Array, as_key, positive_number, whole_number
from sdeprob._runtime.compiling import jit
from sdeprob.agents.forked import Remote, is_forked
from sdeprob.agents.simulator import Episode, Outcome, Simulator
from sdeprob.errors import SolverError
from sdeprob.problem.actions import Interval
from sdeprob.problem.build import check_starts
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.values import coefficient, is_distribution

_WIDEST = np.finfo(np.float32).max / 4


class Dynamics:
    """All of an environment that uses JAX. It takes and gives NumPy arrays."""

    def __init__(self, declared: dict[str, Any]):
        with jax.enable_x64(True):
            self._simulator = Simulator.of(**declared)
        check_starts(self._simulator.problem, declared["region"])

    def shapes(self) -> tuple[int, tuple[int, ...]]:
        """The size of an observation, and the shape of an action."""
        return self._simulator.problem.dimension + self._simulator.problem.is_timed, self._simulator.action_shape

    def reset(self, start: np.ndarray | None, key_data: np.ndarray) -> tuple[Episode, np.ndarray]:
        simulator = self._simulator
        if start is not None:
            check_starts(simulator.problem, start)
            simulator = dataclasses.replace(simulator, region=np.array([start, start]))
        with jax.enable_x64(True):
            return jax.tree.map(np.array, _reset(simulator, key_data))

    def step(
        self, episode: Episode, action: np.ndarray, key_data: np.ndarray
    ) -> tuple[Episode, np.ndarray, np.ndarray]:
        with jax.enable_x64(True):
            return jax.tree.map(np.array, _step(self._simulator, episode, action, key_data))


class ModelEnv(gymnasium.Env):
    """What `Model.to_gymnasium` gives. `reset(options={"x0": x})` chooses an episode's start."""

    def __init__(self, model: Declaration, dt: Any, over: Any, until: float | None, substeps: int | None):
        dt = coefficient("dt", dt, may_be_random=True) if is_distribution(dt) else np.asarray(positive_number("dt", dt))
        layout = self._layout = model._layout
        region = (
            np.array([layout.flatten("x0", model._start)] * 2) if over is None else layout.flatten_region("over", over)
        )
        until = math.inf if until is None else positive_number("until", until)
        substeps = None if substeps is None else whole_number("substeps", substeps)
        self._declared: dict[str, Any] = {
            "model": model,
            "dt": dt,
            "region": region,
            "until": until,
            "substeps": substeps,
        }
        self._built: dict[int, Any] = {}  # by the process that may use it
        size, self._action_shape = self._dynamics.shapes()
        self.observation_space = gymnasium.spaces.Box(-_WIDEST, _WIDEST, (size,))
        self.action_space = _action_space(model.actions, self._action_shape or (1,))
        self._episode: Episode | None = None

    @property
    def _dynamics(self) -> Dynamics:
        if os.getpid() not in self._built:
            make = partial(Dynamics, self._declared)
            self._built[os.getpid()] = Remote(make) if is_forked() else make()
        return self._built[os.getpid()]

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from the same point of the episode, with the same random numbers."""
        return vars(self) | {"_built": {}}

    def close(self) -> None:
        self._built.pop(os.getpid(), None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        start = None
        if options and "x0" in options:
            start = self._layout.flatten_batch("x0", options["x0"]).reshape(self._layout.size)
        self._episode, observation = self._dynamics.reset(start, self._words())
        return observation, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, float]]:
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("There is no episode under way: call reset first.")
        space = self.action_space
        action = np.asarray(action)
        if isinstance(space, gymnasium.spaces.Discrete):
            if action.size != 1 or action.dtype.kind not in "iu" or not 0 <= action.item() < space.n:
                raise ValueError(f"action must be an action's index, from 0 to {space.n - 1}; got {action}.")
            action = action.reshape(()).astype(int)
        elif action.size != math.prod(space.shape or ()) or not np.isfinite(action).all():
            raise ValueError(f"action must be finite, with shape {space.shape}; got {action}.")
        else:
            action = action.astype(float).reshape(self._action_shape)
        self._episode, observation, numbers = self._dynamics.step(self._episode, action, self._words())
        outcome = Outcome(*numbers.tolist())
        if not (np.isfinite(observation).all() and math.isfinite(outcome.reward)):
            raise SolverError("The state or the reward became NaN or infinite: lower dt, or declare nonnegative=.")
        if outcome.terminated:
            self._episode = None
        info = {"dt": outcome.dt, "discount": outcome.discount}
        return observation, outcome.reward, bool(outcome.terminated), bool(outcome.truncated), info

    def _words(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)


def _action_space(actions: Any, shape: tuple[int, ...]) -> gymnasium.Space:
    if not isinstance(actions, Interval):
        return gymnasium.spaces.Discrete(1 if actions is None else len(actions))
    low, high = (
        np.broadcast_to(sign * _WIDEST if callable(end) else end, shape).astype(np.float32)
        for sign, end in ((-1, actions.low), (1, actions.high))
    )
    return gymnasium.spaces.Box(low, high)


@jit
def _reset(simulator: Simulator, key_data: Array) -> tuple[Episode, Array]:
    episode = simulator.reset(as_key(key_data))
    return episode, simulator.observed(episode)


@jit
def _step(simulator: Simulator, episode: Episode, action: Array, key_data: Array) -> tuple[Episode, Array, Array]:
    episode, outcome = simulator.step(episode, action, as_key(key_data))
    return episode, simulator.observed(episode), jax.numpy.array(outcome)
