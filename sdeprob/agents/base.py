"""What all agents share: their arguments, and the two ways to train them."""

import abc
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sdeprob.agents import logs, training
from sdeprob.agents.learned import Learned
from sdeprob.agents.replay import Batch, Replay
from sdeprob.agents.setting import Scales, Setting
from sdeprob.arrays import Array, key_words, positive_number, whole_number
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.method import Method

_MOST = {"width": 4096, "batch": 2**14, "lookahead": 256, "longest_hold": 10**6, "quantiles": 256}
_MOST_STEPS = 2**31 - 2**14
_LOOKAHEAD = 0.05  # lifetimes of the discount


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Agent(Method, abc.ABC):
    """The arguments and methods of every agent.

    Args:
        width: Of the hidden layers. By default 64; 128 for small images, and 512 for large ones.
        learning_rate: Adam's.
        anneal: Whether that rate falls to 0 by the last update.
        batch: The number of targets in an update.
        replay: The number of steps that are remembered.
        lag: The number of updates by which the target network trails.
        lookahead: The most observed steps in a target. By default a twentieth of the discount's lifetime,
            up to 32. `DEICIDE` ignores it where it looks ahead by its learned model.
        exploration: The share of steps with a random action. For control it starts at 1, and falls to this.
        longest_hold: The most steps for which a random action is held. 1 gives plain ε-greedy.
    """

    width: int | None = None
    learning_rate: float = 3e-3
    anneal: bool = True
    batch: int = 128
    replay: int = 10**6
    lag: int = 20
    lookahead: int | None = None
    exploration: float = 0.1
    longest_hold: int = 1000

    def __post_init__(self) -> None:
        least = {"replay": 1000, "lag": 1, "quantiles": 2}
        for name in (*_MOST, *least):
            if getattr(self, name, None) is not None:
                self._check(whole_number, name, least=least.get(name, 1))
                if getattr(self, name) > _MOST.get(name, np.inf):
                    raise ValueError(f"{name} is {getattr(self, name)}, and the limit is {_MOST[name]}.")
        object.__setattr__(self, "learning_rate", positive_number("learning_rate", self.learning_rate))
        object.__setattr__(self, "exploration", _share("exploration", self.exploration))

    def train(
        self,
        env: Any,
        steps: int,
        *,
        updates: int | None = None,
        policy: Callable[[Any], Any] | None = None,
        discount_factor: float = 0.99,
        seed: Any = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> Learned:
        """Learn the best policy and its return laws, on a Gymnasium environment with discrete actions.

        Args:
            steps: Of the environment, in all. A reset counts as one.
            updates: Of the networks, in all. By default half of `steps`, up to 20,000; a run that
                is extended keeps its ratio.
            policy: A function from an observation to an action as `env` takes it, to evaluate instead.
            discount_factor: Per unit of time, where `info` has no `"discount"`. With no `"dt"` a step lasts 1.
            seed: An integer or a JAX key.
            checkpoint: A file that is written ten times in a run. If it exists, the run goes on from it.
            progress: Whether to show a bar. By default it appears for long work.
        """
        steps = whole_number("steps", steps, least=100)
        updates = None if updates is None else whole_number("updates", updates)
        if max(steps, updates or 0) > _MOST_STEPS:
            raise ValueError(f"steps and updates must be at most {_MOST_STEPS:.3g}.")
        discount = _share("discount_factor", discount_factor)
        with jax.enable_x64(False):
            return training.train(
                self, env, steps, updates, _function(policy), discount, key_words(seed), checkpoint, progress
            )

    def evaluate(
        self,
        log: Any,
        *,
        policy: Callable[[Any], Any] | None = None,
        updates: int = 10_000,
        discount_factor: float = 0.99,
        seed: Any = 0,
        progress: bool | None = None,
    ) -> Learned:
        """Learn a fixed policy's return laws from logged transitions, which must try the actions that it takes.

        Args:
            log: A dict or a DataFrame with `observation`, `reward` and `next_observation`; and where
                they apply `action` (an index), `terminated`, `dt` and `discount`. Rows may come in any
                order. One with a NaN is skipped.
            policy: A function from an observation to an action's index. It is needed if there are several.

        The rest is as for `train`.
        """
        updates, words = whole_number("updates", updates), key_words(seed)
        setting, rows = logs.logged_rows(log, _function(policy), _share("discount_factor", discount_factor))
        with jax.enable_x64(False):
            return training.fit(self, setting, rows, updates, words, progress)

    @abc.abstractmethod
    def _new_weights(self, setting: Setting, scales: Scales, rng: np.random.Generator) -> dict[str, Any]:
        """Of each network, by name."""

    @abc.abstractmethod
    def _values(self, setting: Setting, scales: Scales, weights: Any, observations: Array) -> Array:
        """`[row, action]`: numbers that rank the actions as their mean returns do."""

    @abc.abstractmethod
    def _laws(self, setting: Setting, scales: Scales, weights: Any, observations: Array) -> QuantileFunction:
        """`[row, action]`."""

    @abc.abstractmethod
    def _loss(self, setting: Setting, scales: Scales, weights: Any, lagging: Any, batch: Batch, endings: Any) -> Array:
        """`endings` is a batch of terminating steps, if the setting uses a model."""

    def _adapted(self, setting: Setting, scales: Scales, batch: Batch) -> tuple[Setting, Scales]:
        """Given single steps of first experience."""
        steps = 2 ** int(np.clip(np.log2(_LOOKAHEAD * scales["life"]), 0, 5))
        return setting._replace(lookahead=self.lookahead or steps), scales

    def _check_setting(self, setting: Setting) -> None:
        """Refuse a task that this agent cannot take."""
        return None

    def _review(self, learned: Learned, replay: Replay) -> None:
        """Warn of any sign that the result is wrong."""
        return None

    def __repr__(self) -> str:
        given = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


def _share(name: str, value: Any) -> float:
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf" or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1; got {value!r}.")
    return float(value)


def _function(policy: Any) -> Any:
    if policy is not None and not callable(policy):
        raise ValueError(f"policy must be a function from an observation to an action; got {policy!r}.")
    return policy and (lambda observation: policy(observation))  # hashable, and never found in a stale cache
