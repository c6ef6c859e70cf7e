"""Quantile regression with a network: the discrete-time baseline."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, middle_levels
from sdeprob.agents import torso
from sdeprob.agents.base import Agent
from sdeprob.agents.learner import Networks
from sdeprob.agents.quantiles import laws_of
from sdeprob.agents.replay import Batch
from sdeprob.agents.setting import Scales, Setting
from sdeprob.laws.quantiles import QuantileFunction


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class QuantileTD(Agent):
    """QR-DQN (Dabney and others, 2018): each action's quantiles, fitted to sampled targets by the pinball loss.

    As steps shrink the actions' laws merge, and it relies on `lookahead` and held exploration to tell them apart.

    Args:
        quantiles: Their number.
    """

    quantiles: int = 31

    def _new_networks(self, setting: Setting, scales: Scales, rng: np.random.Generator) -> Networks:
        return {"law": torso.new_network(setting, self.width, setting.actions * self.quantiles, rng)}

    def _quantiles(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> Array:
        return torso.outputs(setting, scales, weights["law"], observations).reshape(-1, setting.actions, self.quantiles)

    def _values(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> Array:
        return self._quantiles(setting, scales, weights, observations).mean(-1)

    def _laws(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> QuantileFunction:
        return laws_of(scales, self._quantiles(setting, scales, weights, observations))

    def _loss(
        self, setting: Setting, scales: Scales, weights: Networks, lagging: Networks, batch: Batch, endings: Any
    ) -> Array:
        later = self._quantiles(setting, scales, lagging, batch.later)
        later = torso.of_action(later, later.mean(-1).argmax(-1) if setting.is_control else batch.later_preferred)
        targets = batch.gain / scales["unit"] + batch.factor * later.T
        own = torso.of_action(self._quantiles(setting, scales, weights, batch.observation), batch.action).T
        fixed = jax.lax.stop_gradient(own)
        levels = middle_levels(self.quantiles).astype(np.float32)[:, None]

        def add(sums: tuple[Array, Array], target: Array) -> tuple[tuple[Array, Array], None]:
            slope = levels - (target < fixed)
            return (sums[0] + slope, sums[1] + slope * target), None

        slopes, offsets = jax.lax.scan(add, (jnp.zeros_like(own),) * 2, targets)[0]
        return (batch.weight * (offsets - slopes * own)).mean() / self.quantiles
