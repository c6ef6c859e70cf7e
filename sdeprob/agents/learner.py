"""What the training loop needs of an agent."""

import abc
import dataclasses
from typing import Any

import numpy as np

from sdeprob._runtime.arrays import Array, positive_number, whole_number
from sdeprob._runtime.method import Method
from sdeprob._runtime.networks import Network
from sdeprob.agents.replay import Batch, Replay
from sdeprob.agents.setting import Scales, Setting
from sdeprob.laws.quantiles import QuantileFunction

Networks = dict[str, Network]
_MOST = {"width": 4096, "batch": 2**14, "lookahead": 256, "longest_hold": 10**6, "quantiles": 256}
_LOOKAHEAD = 0.05  # lifetimes of the discount


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Learner(Method, abc.ABC):
    """`Agent` documents the arguments."""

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
        object.__setattr__(self, "exploration", checked_share("exploration", self.exploration))

    @abc.abstractmethod
    def _new_networks(self, setting: Setting, scales: Scales, rng: np.random.Generator) -> Networks: ...

    @abc.abstractmethod
    def _values(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> Array:
        """`[row, action]`: numbers that rank the actions as their mean returns do."""

    @abc.abstractmethod
    def _laws(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> QuantileFunction:
        """`[row, action]`."""

    @abc.abstractmethod
    def _loss(
        self, setting: Setting, scales: Scales, weights: Networks, lagging: Networks, batch: Batch, endings: Any
    ) -> Array:
        """`endings` is a batch of terminating steps, if the setting uses a model."""

    def _adapted(self, setting: Setting, scales: Scales, batch: Batch) -> tuple[Setting, Scales]:
        """Given single steps of first experience."""
        steps = 2 ** int(np.clip(np.log2(_LOOKAHEAD * scales["life"]), 0, 5))
        return setting._replace(lookahead=self.lookahead or steps), scales

    def _check_setting(self, setting: Setting) -> None:
        """Refuse a task that this agent cannot take."""
        return None

    def _review(self, setting: Setting, scales: Scales, weights: Networks, replay: Replay) -> None:
        """Warn of any sign that the result is wrong."""
        return None

    def __repr__(self) -> str:
        given = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


def checked_share(name: str, value: Any) -> float:
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf" or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1; got {value!r}.")
    return float(value)
