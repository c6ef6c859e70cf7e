"""What all agents share: the two ways to train them, and the reading of a network's quantiles as laws."""

import dataclasses
import os
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, as_key_data, middle_levels, whole_number
from sdeprob._runtime.entry import public_class
from sdeprob.agents import logs, training
from sdeprob.agents.learned import Learned
from sdeprob.agents.learner import Learner, checked_share
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import GivenPolicy
from sdeprob.control.actor import Objective
from sdeprob.laws.empirical import from_scores
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import CVaR

if TYPE_CHECKING:
    import gymnasium

_LEAST_STEPS = 100  # of the environment, in a run
_MOST_STEPS = 2**31 - 2**14  # steps or updates, since counters have 32 bits and the last round may overshoot


@public_class
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Agent(Learner):
    """The arguments and methods of every agent.

    Exploration is ε-greedy, with each random action held for a heavy-tailed number of steps. A target stops where
    exploration left the policy. The first 5% of steps, from 200 to 50,000, set the scales of observations and returns.
    Observations with three axes, two of them at least 5 long, go through convolutions, and all others are flattened.
    The replay buffer may take up to 8 GB, and half of the device's free memory.

    Args:
        width: The width of the hidden layers. By default it is 64; 128 for small images, and 512 for large ones.
        learning_rate: Adam's learning rate.
        anneal: Whether that rate falls to 0 by the last update.
        batch: The number of targets in an update.
        replay: The number of steps that are remembered.
        lag: The number of updates by which the target network trails.
        lookahead: The most observed steps in a target. By default it is a twentieth of the discount's lifetime,
            up to 32. `DEICIDE` ignores it where it looks ahead by its learned model.
        exploration: The share of steps with a random action. For control it starts at 1, and falls to this.
            Continuous actions ignore it: each gets a random offset, whose size adapts.
        longest_hold: The most steps for which a random action is held. 1 gives plain ε-greedy.
    """

    def train(
        self,
        env: "gymnasium.Env",
        steps: int,
        *,
        updates: int | None = None,
        policy: GivenPolicy | None = None,
        objective: CVaR | None = None,
        discount_factor: float = 0.99,
        seed: int | Array = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> Learned:
        """Learn the best policy and its return laws, on a Gymnasium environment.

        Its actions must be `Discrete`, or for `DEICIDE` a bounded `Box`.

        A checkpoint holds the replay buffer too. On a model's environment a resumed run is exactly an unbroken one, and
        on another a new episode begins. More `steps` extend a finished run. A file from another agent, seed, discount,
        given policy, `dt` or model is refused. Of an outside environment, only the class and the plain arguments of
        `gymnasium.make` are compared.

        Args:
            steps: The total number of steps of the environment. A reset counts as one.
            updates: The total number of updates of the networks. By default it is half of `steps`, up to 20,000;
                a run that is extended keeps its ratio.
            policy: A function from an observation to an action as `env` takes it, to evaluate instead.
                Actions may then be continuous too, and `Learned.returns` has the one action 0: the policy's.
            objective: For `Box` actions, `CVaR(alpha)` maximises the CVaR of an episode's whole return, among the
                policies that read the observation alone. With `tail="upper"` it minimises that of a cost.
            discount_factor: The discount per unit of time, where `info` has no `"discount"`.
                With no `"dt"` a step lasts 1.
            seed: An integer or a JAX key.
            checkpoint: A file that is written ten times in a run. If it exists, the run goes on from it.
            progress: Whether to show a bar. By default it appears for long work.
        """
        steps = whole_number("steps", steps, least=_LEAST_STEPS)
        if updates is not None:
            updates = whole_number("updates", updates)
        if max(steps, updates or 0) > _MOST_STEPS:
            raise ValueError(f"steps and updates must be at most {_MOST_STEPS:.3g}.")
        discount = checked_share("discount_factor", discount_factor)
        with jax.enable_x64(False):
            policy = _checked_policy(policy)
            key_data = as_key_data(seed)
            goal = Objective.of(objective)
            return training.train_on_env(
                self, env, steps, updates, policy, goal, discount, key_data, checkpoint, progress
            )

    def evaluate(
        self,
        log: Any,
        *,
        policy: GivenPolicy | None = None,
        updates: int = 10_000,
        discount_factor: float = 0.99,
        seed: int | Array = 0,
        progress: bool | None = None,
    ) -> Learned:
        """Learn a fixed policy's return laws from logged transitions, which must try the actions that it takes.

        Actions count as continuous if they are vectors, or are not all whole numbers. A policy whose actions are far
        from those that the log tries at such observations is refused.

        Args:
            log: A dict or a DataFrame with `observation`, `reward` and `next_observation`; and where
                they apply `action`, `terminated`, `dt` and `discount`. Rows may come in any
                order. One with a NaN is skipped. Observations may be a DataFrame, with a column for each component.
                An action is an index, or for `DEICIDE` a real number or a vector.
            policy: A function from an observation to an action, in the log's form. It is needed if there are several.

        The rest is as for `train`.
        """
        updates = whole_number("updates", updates)
        key_data = as_key_data(seed)
        policy = _checked_policy(policy)
        discount = checked_share("discount_factor", discount_factor)
        setting, experience = logs.read_log(log, policy, discount)
        with jax.enable_x64(False):
            return training.train_on_log(self, setting, experience, updates, key_data, progress)


def laws_from_quantiles(scales: AgentScales, quantiles: Float[Array, "*batch quantile"]) -> QuantileFunction:
    """Returns the laws that have a network's `n` quantiles at the levels `(i + ½) / n`.

    The quantiles are in the unit of returns. They may cross, so they are sorted first.

    That unit is `scales["unit"]`. Between and beyond the levels, quantiles are linear in the normal score, so the law
    has Gaussian tails.
    """
    sorted_quantiles = np.sort(np.asarray(quantiles, float))
    normal_scores = ndtri(middle_levels(quantiles.shape[-1]))
    return from_scores(np.asarray(scales["unit"]) * sorted_quantiles, normal_scores)


def _checked_policy(policy: GivenPolicy | None) -> GivenPolicy | None:
    """Returns a user's policy inside a new function, or `None` if none was given.

    Compiled code is cached by the policy. A new function is always hashable, and never matches code that was compiled
    for an earlier call, which would be stale if anything that the policy reads has changed.
    """
    if policy is None:
        return None
    if not callable(policy):
        raise ValueError(f"policy must be a function from an observation to an action; got {policy!r}.")
    return lambda observation: policy(observation)
