"""A model as a Gymnasium environment.

Other modules import this one only inside functions, so that Gymnasium is not loaded until it is needed.
"""

import dataclasses
import math
import os
from functools import partial
from typing import Any

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from sdeprob._runtime.arrays import Array, as_key, positive_number, whole_number
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.entry import public_class
from sdeprob._runtime.forks import is_forked_after_jax_began
from sdeprob.agents.forked import Remote
from sdeprob.agents.setting import UNBOUNDED
from sdeprob.agents.simulator import EnvArguments, Episode, Simulator, open_action
from sdeprob.errors import SolverError
from sdeprob.problem.actions import Interval
from sdeprob.problem.build import check_starts, current_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.lookups import check_at, lookups_of
from sdeprob.problem.problem import coefficients_in
from sdeprob.problem.values import coefficient, is_distribution


class HostSimulator:
    """A `Simulator` in float64 whose methods take and give NumPy arrays.

    It does all of an environment's work in JAX, so that a forked process can run it in another interpreter.
    """

    def __init__(self, arguments: EnvArguments):
        self._arguments = arguments
        with jax.enable_x64(True):
            self._override = open_action(arguments["model"], arguments["region"])
            self._problem = current_problem(arguments["model"], self._override)
            self._simulator = Simulator.of(**arguments)
        check_starts(self._simulator.problem, arguments["region"])

    def _follow_the_model(self) -> None:
        """Builds the simulator again if the model's functions have come to compute something else."""
        with jax.enable_x64(True):
            problem = current_problem(self._arguments["model"], self._override)
            if problem is not self._problem and not eqx.tree_equal(problem, self._problem):
                self._simulator = Simulator.of(**self._arguments)
        self._problem = problem

    def shapes(self) -> tuple[int, tuple[int, ...]]:
        """Returns the size of an observation, and the shape of an action."""
        problem = self._simulator.problem
        observation_size = problem.dimension + 1 if problem.is_timed else problem.dimension
        return observation_size, self._simulator.action_shape

    def reset(self, start: Array | None, key_data: UInt32[np.ndarray, "2"]) -> tuple[Episode, np.ndarray]:
        """Returns a new episode and its first observation. With no `start`, one is drawn from the region."""
        self._follow_the_model()
        simulator = self._simulator
        if start is not None:
            check_starts(simulator.problem, start)
            # The simulator draws its start from a box, so a box with no width fixes it.
            simulator = dataclasses.replace(simulator, region=np.array([start, start]))
        with jax.enable_x64(True):
            return jax.tree.map(np.array, _reset(simulator, key_data))

    def step(
        self, episode: Episode, action: np.ndarray, key_data: UInt32[np.ndarray, "2"]
    ) -> tuple[Episode, np.ndarray, Float[np.ndarray, "5"]]:
        """Returns the episode after one step, its observation, and the fields of `StepOutcome` as one array."""
        self._follow_the_model()
        with jax.enable_x64(True):
            self._check_lookups(episode, action)
            return jax.tree.map(np.array, _step(self._simulator, episode, action, key_data))

    def _check_lookups(self, episode: Episode, action: np.ndarray) -> None:
        """Refuses an index that is out of range where this step begins."""
        simulator = self._simulator
        problem = simulator.problem
        if not any(lookups_of(traced.program) for traced in problem.continuous):
            return
        value = action if simulator.actions is None else simulator.actions[action]
        problem = problem.given({**episode.params, "action": value})
        times = np.array([problem.t0 + episode.elapsed])
        rates = (problem.declared_drift, problem.noise, problem.reward, problem.discount_rate)
        for rate in coefficients_in(rates):
            check_at(rate, problem, times, episode.x[None])


@public_class
class ModelEnv(gymnasium.Env):
    """What `Model.to_gymnasium` gives. `reset(options={"x0": x})` chooses an episode's start."""

    def __init__(
        self, model: Declaration, dt: Any, over: tuple[Any, Any] | None, until: float | None, substeps: int | None
    ):
        dt = coefficient("dt", dt, may_be_random=True) if is_distribution(dt) else np.asarray(positive_number("dt", dt))
        self._layout = model._layout
        if over is None:
            start = self._layout.flatten("x0", model._start)
            region = np.array([start, start])
        else:
            region = np.asarray(self._layout.flatten_region("over", over))
        self._declared = EnvArguments(
            model=model,
            dt=dt,
            region=region,
            until=math.inf if until is None else positive_number("until", until),
            substeps=None if substeps is None else whole_number("substeps", substeps),
        )
        self._built: dict[int, HostSimulator | Remote] = {}  # by the id of the process that may use it
        self._episode: Episode | None = None

        observation_size, action_shape = self._simulator.shapes()
        self._action_shape: tuple[int, ...] = action_shape
        self.observation_space = gymnasium.spaces.Box(-UNBOUNDED, UNBOUNDED, (observation_size,))
        self.action_space = _action_space(model.actions, self._action_shape or (1,))

    @property
    def _simulator(self) -> HostSimulator | Remote:
        """This process's simulator, which is built on first use. A forked process runs it in a new interpreter."""
        process = os.getpid()
        if process not in self._built:
            build = partial(HostSimulator, self._declared)
            self._built[process] = Remote(build) if is_forked_after_jax_began() else build()
        return self._built[process]

    @property
    def _observation_labels(self) -> tuple[str, ...]:
        """The name of each component of an observation, or none if the state has no names."""
        layout = self._layout
        if not layout.labels and not layout.keys:
            return ()
        assert self.observation_space.shape is not None
        return (*(layout.labels or layout.names), *layout.tracked, "t")[: self.observation_space.shape[0]]

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the simulators. A copy goes on from the same point of the episode, with the same draws."""
        return vars(self) | {"_built": {}}

    def close(self) -> None:
        """Drops this process's simulator, which ends any interpreter that was started for it."""
        self._built.pop(os.getpid(), None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """Begins an episode, and returns its first observation and an empty `info`."""
        super().reset(seed=seed)
        start = None
        if options and "x0" in options:
            start = self._layout.flatten_batch("x0", options["x0"]).reshape(self._layout.size)
        self._episode, observation = self._simulator.reset(start, self._next_key_data())
        return observation, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, float]]:
        """Returns the observation, the reward, `terminated`, `truncated`, and an `info` with `dt` and `discount`."""
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("There is no episode under way: call reset first.")
        action = self._checked_action(np.asarray(action))
        self._episode, observation, outcome = self._simulator.step(self._episode, action, self._next_key_data())
        reward, discount, dt, terminated, truncated = outcome.tolist()
        if not (np.isfinite(observation).all() and math.isfinite(reward)):
            raise SolverError("The state or the reward became NaN or infinite: lower dt, or declare nonnegative=.")
        # A truncated episode is kept, so it can still be stepped. One that terminated needs a reset.
        if terminated:
            self._episode = None
        return observation, reward, bool(terminated), bool(truncated), {"dt": dt, "discount": discount}

    def _checked_action(self, action: np.ndarray) -> np.ndarray:
        """Returns a user's action as the simulator takes it: one index, or floats of the action's shape."""
        space = self.action_space
        if isinstance(space, gymnasium.spaces.Discrete):
            if action.size != 1 or action.dtype.kind not in "iu" or not 0 <= action.item() < space.n:
                raise ValueError(f"action must be an action's index, from 0 to {space.n - 1}; got {action}.")
            return action.reshape(()).astype(int)
        if action.size != math.prod(space.shape or ()) or not np.isfinite(action).all():
            raise ValueError(f"action must be finite, with shape {space.shape}; got {action}.")
        return action.astype(float).reshape(self._action_shape)

    def _next_key_data(self) -> UInt32[np.ndarray, "2"]:
        """Draws the data of a JAX key from Gymnasium's generator, which `reset(seed=...)` seeds."""
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)


def _action_space(actions: Interval | Array | None, shape: tuple[int, ...]) -> gymnasium.Space:
    """Returns a `Box` of this shape for an interval, and otherwise the indices of the actions."""
    if actions is None:
        return gymnasium.spaces.Discrete(1)
    if not isinstance(actions, Interval):
        return gymnasium.spaces.Discrete(len(actions))
    # An end that is a function varies, so the space cannot state it.
    low = -UNBOUNDED if callable(actions.low) else actions.low
    high = UNBOUNDED if callable(actions.high) else actions.high
    return gymnasium.spaces.Box(
        np.broadcast_to(low, shape).astype(np.float32), np.broadcast_to(high, shape).astype(np.float32)
    )


@jit
def _reset(simulator: Simulator, key_data: Array) -> tuple[Episode, jax.Array]:
    """Returns a new episode and its first observation."""
    episode = simulator.reset(as_key(key_data))
    return episode, simulator.observation(episode)


@jit
def _step(
    simulator: Simulator, episode: Episode, action: Array, key_data: Array
) -> tuple[Episode, jax.Array, jax.Array]:
    """Returns the episode after one step, its observation, and the fields of `StepOutcome` as one array."""
    episode, outcome = simulator.step(episode, action, as_key(key_data))
    return episode, simulator.observation(episode), jnp.array(outcome)
