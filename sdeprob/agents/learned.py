"""`Learned`: what training gives."""

import math
import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.method import restored
from sdeprob._runtime.networks import Network
from sdeprob.agents.learner import Learner, Networks
from sdeprob.agents.setting import Scales, Setting
from sdeprob.laws import files
from sdeprob.laws.axes import finished, literal, panels
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.returns import Returns

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_COLUMNS = ("steps", "updates", "episodes", "total_reward", "discounted_return", "duration", "loss")
_MOST_NAMED = 16


@dataclass(frozen=True, repr=False, eq=False)
class Learned:
    """A trained agent. Its methods take one observation, or several on leading axes.

    Attributes:
        agent: The method and its arguments.
    """

    agent: Learner
    _setting: Setting
    _scales: Scales
    _weights: Networks
    _curve: np.ndarray

    def policy(self, observation: Any) -> Array:
        """The action with the highest mean return, as the environment takes it. It works under `jit`.

        Where a given policy was evaluated, this is one step of improvement on it.
        """
        if self._setting.is_on_policy:
            raise ValueError("This agent evaluated a policy on actions that are not listed, so it knows no other.")
        batch, flat = self._flat(observation)
        chosen = greedy(self.agent, self._setting, self._scales, self._weights, flat)
        chosen = chosen if is_traced(chosen) else np.asarray(chosen)
        return (chosen.reshape(batch) + self._setting.first_action)[()]

    def returns(self, observation: Any, action: int | None = None) -> Returns:
        """The law of the return when `action`, an index, is taken for a step, and the policy follows.

        With no `action` the batch gains a last axis, over all of them. Experience alone does not show how
        wrong a law is, so `error` is NaN and `converged` is false.
        """
        setting = self._setting
        (batch, flat) = self._flat(observation)
        actions = setting.first_action + np.arange(setting.actions)
        if action is not None and (np.ndim(action) or action not in actions):
            raise ValueError(f"action must be one whole number from {actions[0]} to {actions[-1]}; got {action!r}.")
        law = self.agent._laws(setting, self._scales, self._weights, flat)
        named = flat.reshape(len(flat), 1, -1)[..., : _MOST_NAMED * (math.prod(setting.shape) <= _MOST_NAMED)]
        starts = np.concatenate([np.tile(actions[:, None], (len(flat), 1, 1)), named.repeat(len(actions), 1)], -1)
        names = ("action", *(f"observation[{index}]" for index in range(named.shape[-1])))
        unknown = np.full(law.batch_shape, np.nan)
        estimate = Estimate(law, np.nan * law.low[..., None, :], unknown, unknown < 0, None, starts, names)
        returns = Returns(estimate.reshape((*batch, len(actions))), self.agent)
        return returns if action is None else returns[..., int(action) - setting.first_action]

    @property
    def curve(self) -> "pd.DataFrame":
        """The learning curve: means over the episodes, exploration included, and the updates since the row before."""
        import pandas as pd

        return pd.DataFrame(self._curve, columns=_COLUMNS).astype(dict.fromkeys(_COLUMNS[:3], int))

    def plot(self, *, ax: Any = None, label: str | None = None) -> "Figure":
        """The learning curve: each episode's total reward, and the loss."""
        curve = self.curve
        drawn = panels(ax, 1, 2, (9, 3.3))
        for axes, across, up in zip(drawn, ("steps", "updates"), ("total_reward", "loss"), strict=False):
            axes.plot(*curve[[across, up]].dropna().to_numpy().T, ".-", label=literal(label))
            axes.set(xlabel=across, ylabel=up.replace("_", " "))
        return finished(drawn[0])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file for `sp.load`. If that fails, an older file at `path` stays whole."""
        self._write(path, {})

    def __repr__(self) -> str:
        return f"Learned by {self.agent!r} in {self._curve[-1, 0]:.0f} steps and {self._curve[-1, 1]:.0f} updates"

    def _write(self, path: str | os.PathLike[str], more: dict[str, Array]) -> None:
        arrays = named_arrays({"scales": self._scales, "weights": self._weights, "curve": self._curve}) | more
        extra = {"setting": self._setting._asdict(), "networks": list(self._weights)}
        files.write(path, "agent", files.with_own_dimensions(arrays), (), self.agent, extra=extra)

    @classmethod
    def _from_contents(cls, contents: files.Contents) -> "Learned":
        header, arrays = contents
        agent = restored(header["solver"])
        setting = Setting(**{**header["setting"], "shape": tuple(header["setting"]["shape"])})
        weights = {name: Network(files.under(f"weights.{name}.", arrays)) for name in header["networks"]}
        return cls(agent, setting, files.under("scales.", arrays), weights, arrays["curve"])

    def _flat(self, observation: Any) -> tuple[tuple[int, ...], Array]:
        given = self._setting.checked(observation)
        shape = self._setting.shape
        return given.shape[: given.ndim - len(shape)], given.reshape(-1, *shape)


def named_arrays(tree: Any) -> dict[str, Array]:
    """In the order of its leaves."""
    leaves = jax.tree.leaves_with_path(
        jax.tree.map(lambda node: getattr(node, "weights", node), tree, is_leaf=lambda node: isinstance(node, Network))
    )
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


@partial(jit, static_argnums=(0, 1))
def greedy(agent: Learner, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> Array:
    return agent._values(setting, scales, weights, observations).argmax(-1)
