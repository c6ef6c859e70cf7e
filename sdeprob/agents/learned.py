"""`Learned`: a trained agent, with its policy, its return laws, its learning curve and its file."""

import math
import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.entry import public_class
from sdeprob._runtime.method import restored
from sdeprob._runtime.networks import Network
from sdeprob.agents.learner import Learner, Networks
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import ObservationBatch, TaskSetting
from sdeprob.laws import files
from sdeprob.laws.axes import finished, literal, panels
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.returns import Returns

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

CurveRows: TypeAlias = list[list[float]]  # a learning curve while it grows, with the columns below

_CURVE_COUNTS = ("steps", "updates", "episodes")
_CURVE_COLUMNS = (*_CURVE_COUNTS, "total_reward", "discounted_return", "duration", "loss")
_MOST_LABELLED_COMPONENTS = 16  # a larger observation is left out of its laws' labels
_FIGURE_SIZE = (9, 3.3)  # inches


@public_class
@dataclass(frozen=True, repr=False, eq=False)
class Learned:
    """A trained agent. Its methods take one observation, or several on leading axes.

    Attributes:
        agent: The method and its arguments.
    """

    agent: Learner
    _setting: TaskSetting
    _scales: AgentScales
    _weights: Networks
    _curve: Float[np.ndarray, "point column"]

    def policy(self, observation: Any) -> Array:
        """The action with the highest mean return, as the environment takes it. It works under `jit`.

        Where a given policy was evaluated, this is one step of improvement on it.
        """
        if self._setting.is_on_policy:
            raise ValueError("This agent evaluated a policy on actions that are not listed, so it knows no other.")
        batch_shape, observations = self._as_batch(observation)
        indices = greedy_actions(self.agent, self._setting, self._scales, self._weights, observations)
        if not is_traced(indices):
            indices = np.asarray(indices)
        actions = indices.reshape(batch_shape) + self._setting.first_action
        return actions[()]  # a scalar, for a single observation

    def returns(self, observation: Any, action: int | None = None) -> Returns:
        """The law of the return when `action`, as `policy` numbers it, is taken for a step, and the policy follows.

        With no `action` the batch gains a last axis, over all of them. Experience alone does not show how
        wrong a law is, so `error` is NaN and `converged` is false.
        """
        setting = self._setting
        batch_shape, observations = self._as_batch(observation)
        actions = setting.first_action + np.arange(setting.actions)
        if action is not None and (np.ndim(action) or action not in actions):
            raise ValueError(f"action must be one whole number from {actions[0]} to {actions[-1]}; got {action!r}.")

        laws = self.agent._laws(setting, self._scales, self._weights, observations)
        # One source of bias, of unknown size, makes every error bar NaN. The axes are (*batch, source, cell).
        bias = np.nan * laws.low[..., None, :]
        error = np.full(laws.batch_shape, np.nan)
        converged = np.zeros(laws.batch_shape, bool)
        starts, names = _labels_of_laws(observations, actions)
        estimate = Estimate(laws, bias, error, converged, None, starts, names)
        returns = Returns(estimate.reshape((*batch_shape, len(actions))), self.agent)
        if action is None:
            return returns
        return returns[..., int(action) - setting.first_action]

    @property
    def curve(self) -> "pd.DataFrame":
        """The learning curve: means over the episodes, exploration included, and the updates since the row before."""
        import pandas as pd

        return pd.DataFrame(self._curve, columns=_CURVE_COLUMNS).astype(dict.fromkeys(_CURVE_COUNTS, int))

    def plot(self, *, ax: Any = None, label: str | None = None) -> "Figure":
        """Draws the learning curve: each episode's total reward, and the loss."""
        curve = self.curve
        all_axes = panels(ax, 1, 2, _FIGURE_SIZE)
        plotted_columns = [("steps", "total_reward"), ("updates", "loss")]
        for axes, (x_column, y_column) in zip(all_axes, plotted_columns, strict=False):  # a user may give one panel
            x, y = curve[[x_column, y_column]].dropna().to_numpy().T
            axes.plot(x, y, ".-", label=literal(label))
            axes.set(xlabel=x_column, ylabel=y_column.replace("_", " "))
        return finished(all_axes[0])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file for `sp.load`. If that fails, an older file at `path` stays whole."""
        self._write(path, {})

    def __repr__(self) -> str:
        steps, updates = self._curve[-1, :2]
        return f"Learned by {self.agent!r} in {steps:.0f} steps and {updates:.0f} updates"

    def _write(self, path: str | os.PathLike[str], checkpoint_arrays: dict[str, Array]) -> None:
        """Writes the agent's file, with any further arrays that make it a checkpoint."""
        arrays = named_arrays({"scales": self._scales, "weights": self._weights, "curve": self._curve})
        variables = files.with_own_dimensions(arrays | checkpoint_arrays)
        header = {"setting": self._setting._asdict(), "networks": list(self._weights)}
        files.write(path, "agent", variables, (), self.agent, extra=header)

    @classmethod
    def _from_contents(cls, contents: files.Contents) -> "Learned":
        """Returns the agent that `_write` wrote."""
        header, arrays = contents
        agent = restored(header["solver"])
        setting = TaskSetting(**header["setting"])
        setting = setting._replace(shape=tuple(setting.shape), labels=tuple(setting.labels))  # JSON holds lists
        scales: AgentScales = {**files.under("scales.", arrays)}
        weights = {name: Network({**files.under(f"weights.{name}.", arrays)}) for name in header["networks"]}
        return cls(agent, setting, scales, weights, arrays["curve"])

    def _as_batch(self, observation: Any) -> tuple[tuple[int, ...], ObservationBatch]:
        """Checks a user's observations. Returns the shape of their leading axes, and them with those axes merged."""
        observations = self._setting.checked_observations(observation)
        shape = self._setting.shape
        batch_shape = observations.shape[: observations.ndim - len(shape)]
        return batch_shape, observations.reshape(-1, *shape)


def _labels_of_laws(
    observations: ObservationBatch, actions: Int[np.ndarray, " action"]
) -> tuple[Float[np.ndarray, "batch action label"], tuple[str, ...]]:
    """Returns the numbers that label each law in tables and plots, and their names.

    They are the action and then, unless there are too many, the components of the observation.

    They take the place of `Estimate.starts` and `Estimate.names`.
    """
    size = math.prod(observations.shape[1:])
    shown = size if size <= _MOST_LABELLED_COMPONENTS else 0
    components = observations.reshape(len(observations), 1, -1)[..., :shown]
    action_labels = np.tile(actions[:, None], (len(observations), 1, 1))
    labels = np.concatenate([action_labels, components.repeat(len(actions), 1)], -1)
    return labels, ("action", *(f"observation[{index}]" for index in range(shown)))


def named_arrays(tree: Any) -> dict[str, Array]:
    """Returns a pytree's leaves in order, each named by its path with dots, such as `weights.law.bias_0`.

    A `Network` counts as the dict of its weights, so that its one field adds nothing to their names.
    """

    def is_network(node: Any) -> bool:
        return isinstance(node, Network)

    plain_tree = jax.tree.map(lambda node: node.weights if is_network(node) else node, tree, is_leaf=is_network)
    leaves = jax.tree.leaves_with_path(plain_tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


@partial(jit, static_argnums=(0, 1))
def greedy_actions(
    agent: Learner, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
) -> Int[Array, " batch"]:
    """Returns, for each observation, the action with the highest mean return, counted from 0."""
    return agent._values(setting, scales, weights, observations).argmax(-1)
