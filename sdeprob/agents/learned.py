"""`Learned`: a trained agent, with its policy, its return laws, its learning curve and its file."""

import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.entry import public_class
from sdeprob._runtime.method import restored
from sdeprob._runtime.networks import Network
from sdeprob.agents import actor
from sdeprob.agents.learner import Learner, Networks
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import ObservationBatch, TaskSetting
from sdeprob.errors import warn
from sdeprob.laws import files
from sdeprob.laws.axes import finished, literal, panels
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.returns import Returns

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

CurveRows: TypeAlias = list[list[float]]  # a learning curve while it grows, with the columns below

_CURVE_COUNTS = ("steps", "updates", "episodes")
_CURVE_COLUMNS = (*_CURVE_COUNTS, "total_reward", "discounted_return", "duration", "loss")
_MOST_LABELLED_COMPONENTS = 16  # a larger observation is left out of its laws' labels
_MARGIN = 0.1  # of a component's range in the data, by which a law may be read beyond it with no warning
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
    _extent: Float[np.ndarray, "2 component"] | None  # of the observations and any continuous actions in its data

    def policy(self, observation: Any) -> Array:
        """The best action, as the environment takes it. It works under `jit`.

        Where a given policy was evaluated, this is one step of improvement on it.
        """
        if self._setting.is_on_policy:
            raise ValueError("This agent evaluated a policy on actions that are not listed, so it knows no other.")
        batch_shape, observations = self._as_batch(observation)
        actions = greedy_actions(self.agent, self._setting, self._scales, self._weights, observations)
        if not is_traced(actions):
            actions = np.asarray(actions)
        actions = actions.reshape(batch_shape + self._setting.action_shape) + self._setting.first_action
        return actions[()]  # a scalar, for a single observation and an index

    def returns(self, observation: Any, action: Any = None) -> Returns:
        """The law of the return when `action`, as `policy` gives it, is taken for a step, and the policy follows.

        With no `action` the batch gains a last axis, over all of them; or if actions are continuous, the law is the
        policy's own. Experience alone does not show how wrong a law is, so `error` is NaN and `converged` is false.
        A law that is read far from the agent's data gives a warning.
        """
        setting = self._setting
        batch_shape, observations = self._as_batch(observation)
        if setting.is_continuous:
            return self._returns_after(batch_shape, observations, action)
        self._warn_if_far(observations)
        actions = setting.first_action + np.arange(setting.actions)
        if action is not None and (np.ndim(action) or action not in actions):
            raise ValueError(f"action must be one whole number from {actions[0]} to {actions[-1]}; got {action!r}.")

        laws = self.agent._laws(setting, self._scales, self._weights, observations)
        each_action = np.tile(actions[:, None], (len(observations), 1, 1))
        estimate = _without_errors(laws, observations[:, None].repeat(len(actions), 1), each_action)
        returns = Returns(estimate.reshape((*batch_shape, len(actions))), self.agent)
        if action is None:
            return returns
        return returns[..., int(action) - setting.first_action]

    def _returns_after(self, batch_shape: tuple[int, ...], observations: ObservationBatch, action: Any) -> Returns:
        """Does the work of `returns` for continuous actions, whose leading axes are broadcast against the batch."""
        setting = self._setting
        actions = None
        if action is not None:
            given = setting.checked_actions(action)
            try:
                shape = np.broadcast_shapes(batch_shape, given.shape[:-1])
            except ValueError:
                raise ValueError(
                    f"action has the batch shape {given.shape[:-1]}, and observation {batch_shape}."
                ) from None
            by_observation = observations.reshape(batch_shape + setting.shape)
            observations = np.broadcast_to(by_observation, shape + setting.shape).reshape(-1, *setting.shape)
            actions = np.broadcast_to(given, (*shape, setting.action_size)).reshape(-1, setting.action_size)
            batch_shape = shape
        self._warn_if_far(observations, actions)
        laws = self.agent._laws_after(setting, self._scales, self._weights, observations, actions)
        labels = np.zeros((len(observations), 0)) if actions is None else actions
        return Returns(_without_errors(laws, observations, labels).reshape(batch_shape), self.agent)

    def _warn_if_far(self, observations: ObservationBatch, actions: Array | None = None) -> None:
        """Warns if any component lies well outside the range that it had in the data. An older file has no ranges."""
        if self._extent is None:
            return
        values = observations.reshape(len(observations), -1)
        names = [f"observation[{index}]" for index in range(values.shape[1])]
        if actions is not None:
            values = np.c_[values, actions]
            names += [f"action[{index}]" for index in range(actions.shape[1])]
        low, high = self._extent[:, : len(names)]
        margin = _MARGIN * (high - low)
        far = np.argwhere((values < low - margin) | (values > high + margin))
        if len(far):
            row, column = far[0]
            warn(
                f"{names[column]} is {values[row, column]:.4g}, and the agent's data has it from {low[column]:.4g} to "
                f"{high[column]:.4g}. The law there is a network's extrapolation: train on data that covers it."
            )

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
        if self._extent is not None:
            arrays["extent"] = self._extent
        variables = files.with_own_dimensions(arrays | checkpoint_arrays)
        header = {"setting": self._setting._asdict(), "networks": list(self._weights)}
        files.write(path, "agent", variables, (), self.agent, extra=header)

    @classmethod
    def _from_contents(cls, contents: files.Contents) -> "Learned":
        """Returns the agent that `_write` wrote."""
        header, arrays = contents
        agent = restored(header["solver"])
        setting = TaskSetting.from_json(header["setting"])
        scales: AgentScales = {**files.under("scales.", arrays)}
        weights = {name: Network({**files.under(f"weights.{name}.", arrays)}) for name in header["networks"]}
        return cls(agent, setting, scales, weights, arrays["curve"], arrays.get("extent"))

    def _as_batch(self, observation: Any) -> tuple[tuple[int, ...], ObservationBatch]:
        """Checks a user's observations. Returns the shape of their leading axes, and them with those axes merged."""
        observations = self._setting.checked_observations(observation)
        shape = self._setting.shape
        batch_shape = observations.shape[: observations.ndim - len(shape)]
        return batch_shape, observations.reshape(-1, *shape)


def _without_errors(laws: QuantileFunction, observations: Array, actions: Float[Array, "*batch action"]) -> Estimate:
    """Returns learned laws as an estimate. The other two arguments have the laws' batch axes first.

    In tables and plots a law is labelled by its action and then, unless there are too many, by the components of its
    observation. They take the place of `Estimate.starts` and `Estimate.names`.
    """
    components = observations.reshape(*laws.batch_shape, -1)
    shown = components.shape[-1] if components.shape[-1] <= _MOST_LABELLED_COMPONENTS else 0
    size = actions.shape[-1]
    action_names = ["action"] if size == 1 else [f"action[{index}]" for index in range(size)]
    names = (*action_names, *(f"observation[{index}]" for index in range(shown)))
    # One source of bias, of unknown size, makes every error bar NaN. The axes are (*batch, source, cell).
    bias = np.nan * laws.low[..., None, :]
    error = np.full(laws.batch_shape, np.nan)
    converged = np.zeros(laws.batch_shape, bool)
    return Estimate(laws, bias, error, converged, None, np.concatenate([actions, components[..., :shown]], -1), names)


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
) -> Array:
    """Returns, for each observation, the index of the action with the highest mean, or the actor's flat action."""
    if setting.is_continuous:
        return actor.actions(setting, scales, weights, observations)
    return agent._values(setting, scales, weights, observations).argmax(-1)
