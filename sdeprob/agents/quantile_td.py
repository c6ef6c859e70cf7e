"""Quantile temporal-difference learning with a network, which is the discrete-time baseline."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, middle_levels
from sdeprob.agents import torso
from sdeprob.agents.base import Agent, laws_from_quantiles
from sdeprob.agents.learner import Networks
from sdeprob.agents.replay import Batch
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import ObservationBatch, TaskSetting
from sdeprob.laws.quantiles import QuantileFunction


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class QuantileTD(Agent):
    """QR-DQN (Dabney and others, 2018): each action's quantiles, fitted to sampled targets by the pinball loss.

    As steps shrink the actions' laws merge, and it relies on `lookahead` and held exploration to tell them apart.

    Args:
        quantiles: The number of quantiles of each law.
    """

    quantiles: int = 31

    def _new_networks(self, setting: TaskSetting, scales: AgentScales, rng: np.random.Generator) -> Networks:
        """Returns one network, with an output for each quantile of each action."""
        return {"law": torso.new_network(setting, self.width, setting.actions * self.quantiles, rng)}

    def _quantiles(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> Float[Array, "batch action quantile"]:
        """Returns each action's quantiles, in the unit of returns. They need not be in order."""
        outputs = torso.outputs(setting, scales, weights["law"], observations)
        return outputs.reshape(-1, setting.actions, self.quantiles)

    def _values(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> Float[Array, "batch action"]:
        """Returns each action's mean return, in the unit of returns."""
        return self._quantiles(setting, scales, weights, observations).mean(-1)

    def _laws(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> QuantileFunction:
        return laws_from_quantiles(scales, self._quantiles(setting, scales, weights, observations))

    def _loss(
        self,
        setting: TaskSetting,
        scales: AgentScales,
        weights: Networks,
        target_weights: Networks,
        batch: Batch,
        endings: Batch | None,
    ) -> Float[Array, ""]:
        """Returns the mean pinball loss of the taken action's quantiles against the targets `r + γ θⱼ(x', a')`.

        Here `θⱼ` are the target network's quantiles, and `a'` is the greedy action, or else the given policy's.
        """
        next_quantiles = self._quantiles(setting, scales, target_weights, batch.next_observation)
        next_action = next_quantiles.mean(-1).argmax(-1) if setting.is_control else batch.next_preferred
        next_quantiles = torso.at_action(next_quantiles, next_action)
        # The axes are (target, batch): there is one target for each of the next state's quantiles.
        targets = batch.reward / scales["unit"] + batch.discount * next_quantiles.T

        quantiles = self._quantiles(setting, scales, weights, batch.observation)
        losses = _summed_pinball_losses(torso.at_action(quantiles, batch.action).T, targets)
        return (batch.weight * losses).mean() / self.quantiles


def _summed_pinball_losses(
    quantiles: Float[Array, "quantile batch"], targets: Float[Array, "target batch"]
) -> Float[Array, "quantile batch"]:
    """Returns `Σⱼ (τ - 1{yⱼ < θ}) (yⱼ - θ)` over the targets `yⱼ`, for each quantile `θ` and its level `τ`.

    With the indicators held fixed this is `offset - slope θ`, so the gradient need not pass through the loop.
    """
    fixed_quantiles = jax.lax.stop_gradient(quantiles)
    levels = middle_levels(len(quantiles)).astype(np.float32)[:, None]

    def add_target(sums: tuple[jax.Array, jax.Array], target: Array) -> tuple[tuple[jax.Array, jax.Array], None]:
        slope, offset = sums
        weight = levels - (target < fixed_quantiles)
        return (slope + weight, offset + weight * target), None

    zeros = jnp.zeros_like(quantiles)
    (slope, offset), _ = jax.lax.scan(add_target, (zeros, zeros), targets)
    return offset - slope * quantiles
