"""What all agents share: the two ways to train them."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax

from sdeprob._runtime.arrays import as_key_data, whole_number
from sdeprob.agents import logs, training
from sdeprob.agents.learned import Learned
from sdeprob.agents.learner import Learner, checked_share

_MOST_STEPS = 2**31 - 2**14


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Agent(Learner):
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
                Actions may then be continuous too, and `Learned.returns` has the one action 0: the policy's.
            discount_factor: Per unit of time, where `info` has no `"discount"`. With no `"dt"` a step lasts 1.
            seed: An integer or a JAX key.
            checkpoint: A file that is written ten times in a run. If it exists, the run goes on from it.
            progress: Whether to show a bar. By default it appears for long work.
        """
        steps = whole_number("steps", steps, least=100)
        updates = None if updates is None else whole_number("updates", updates)
        if max(steps, updates or 0) > _MOST_STEPS:
            raise ValueError(f"steps and updates must be at most {_MOST_STEPS:.3g}.")
        discount = checked_share("discount_factor", discount_factor)
        with jax.enable_x64(False):
            return training.train(
                self, env, steps, updates, _function(policy), discount, as_key_data(seed), checkpoint, progress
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
        updates = whole_number("updates", updates)
        key_data = as_key_data(seed)
        setting, rows = logs.logged_rows(log, _function(policy), checked_share("discount_factor", discount_factor))
        with jax.enable_x64(False):
            return training.fit(self, setting, rows, updates, key_data, progress)


def _function(policy: Any) -> Any:
    if policy is not None and not callable(policy):
        raise ValueError(f"policy must be a function from an observation to an action; got {policy!r}.")
    return policy and (lambda observation: policy(observation))  # hashable, and never found in a stale cache
