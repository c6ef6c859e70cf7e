"""`Learner`: the hyperparameters and the methods that the training loop needs of an agent."""

import abc
import dataclasses
import math
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, positive_number, whole_number
from sdeprob._runtime.method import Method
from sdeprob._runtime.networks import Network
from sdeprob.agents.replay import Batch, Replay
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import ObservationBatch, TaskSetting
from sdeprob.laws.quantiles import QuantileFunction

Networks: TypeAlias = dict[str, Network]  # an agent's networks, by the names under which files hold them

# The least and the most of each argument that is a whole number. Not every agent has `quantiles`.
_LIMITS: dict[str, tuple[int, float]] = {
    "width": (1, 4096),
    "batch": (1, 2**14),
    "lookahead": (1, 256),
    "longest_hold": (1, 10**6),
    "quantiles": (2, 256),
    "replay": (1000, math.inf),
    "lag": (1, math.inf),
}
_DEFAULT_LOOKAHEAD = 0.05  # lifetimes of the discount
_LONGEST_DEFAULT_LOOKAHEAD = 32  # steps


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Learner(Method, abc.ABC):
    """A method of learning, without the loop that trains it. Its subclass `Agent` documents the arguments.

    It holds no state. Each method is given the task's `setting` and `scales`, and the networks' current `weights`.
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
        for name, (least, most) in _LIMITS.items():
            if getattr(self, name, None) is None:
                continue
            self._check(whole_number, name, least=least)
            if getattr(self, name) > most:
                raise ValueError(f"{name} is {getattr(self, name)}, and the limit is {most}.")
        object.__setattr__(self, "learning_rate", positive_number("learning_rate", self.learning_rate))
        object.__setattr__(self, "exploration", checked_share("exploration", self.exploration))

    @abc.abstractmethod
    def _new_networks(self, setting: TaskSetting, scales: AgentScales, rng: np.random.Generator) -> Networks:
        """Returns the untrained networks."""

    @abc.abstractmethod
    def _values(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> Float[Array, "batch action"]:
        """Returns numbers that rank the actions as their mean returns do."""

    @abc.abstractmethod
    def _laws(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> QuantileFunction:
        """Returns the law of the return for each observation and each action, with the batch axes in that order."""

    @abc.abstractmethod
    def _loss(
        self,
        setting: TaskSetting,
        scales: AgentScales,
        weights: Networks,
        target_weights: Networks,
        batch: Batch,
        endings: Batch | None,
    ) -> Float[Array, ""]:
        """Returns the loss of one update, which the loop differentiates with respect to `weights`.

        `target_weights` are those of the target networks. `endings` is a second batch, of terminating steps alone,
        which is given only if `setting.uses_model`.
        """

    def _calibrate(self, setting: TaskSetting, scales: AgentScales, batch: Batch) -> tuple[TaskSetting, AgentScales]:
        """Returns the setting and the scales to train with, given a batch of single steps from the warm-up.

        This version only chooses the lookahead, whose default is rounded down to a power of 2.

        The lookahead is the `n` of an n-step return. Its default is a fixed share of `scales["life"]`, the discount's
        lifetime in steps, so that a target spans about the same time as steps shrink, up to a limit.
        """
        exponent = np.log2(_DEFAULT_LOOKAHEAD * scales["life"])
        default_steps = 2 ** int(np.clip(exponent, 0, math.log2(_LONGEST_DEFAULT_LOOKAHEAD)))
        return setting._replace(lookahead=self.lookahead or default_steps), scales

    def _recalibrate(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, batch: Batch, rng: np.random.Generator
    ) -> tuple[AgentScales, Networks | None]:
        """Returns the scales to go on with, given recent steps, and any new networks. It serves continuous actions."""
        raise NotImplementedError

    def _laws_after(
        self,
        setting: TaskSetting,
        scales: AgentScales,
        weights: Networks,
        observations: ObservationBatch,
        actions: Float[Array, "batch action"] | None,
    ) -> QuantileFunction:
        """Returns the law for each observation and its continuous action, which by default is the policy's."""
        raise NotImplementedError

    def _check_setting(self, setting: TaskSetting) -> None:
        """Raises `ValueError` for a task that this agent cannot take. By default it takes any listed actions."""
        if setting.is_continuous:
            raise ValueError(
                f"{type(self).__name__} needs Discrete actions, or in a log their indices, and these are continuous: "
                "use sp.agents.DEICIDE, or list some, as in actions=[-1, 0, 1]. "
                "To evaluate a policy, give train policy=."
            )

    def _check_result(self, setting: TaskSetting, scales: AgentScales, weights: Networks, replay: Replay) -> None:
        """Warns, after training, of any sign that the result is wrong. By default it looks for none."""
        return None

    def __repr__(self) -> str:
        changed = [field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)
        return f"{type(self).__name__}({arguments})"


def checked_share(name: str, value: Any) -> float:
    """Returns a user's argument as a float, or raises `ValueError` unless it is one number from 0 to 1."""
    is_real = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    if not (is_real and 0 <= value <= 1):
        raise ValueError(f"{name} must be a number from 0 to 1; got {value!r}.")
    return float(value)
