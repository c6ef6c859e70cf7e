"""The monotone quantile network."""

from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import Array, namespace
from sdeprob._runtime.networks import Network, rising
from sdeprob.laws.empirical import from_scores
from sdeprob.laws.quantiles import QuantileFunction

SCORES = np.linspace(-3, 3, 25)  # the normal scores of the levels at which it gives quantiles


class Scales(NamedTuple):
    """They bring inputs and outputs to order 1."""

    centre: Array  # of the time and the state
    reach: Array
    level: Array  # of the returns
    swing: Array  # of their median between starts
    spread: Array  # at one start


class QuantileNetwork(NamedTuple):
    network: Network
    scales: Scales

    @classmethod
    def untrained(cls, scales: Scales, width: int, rng: np.random.Generator) -> "QuantileNetwork":
        return cls(Network.new(rng, [2 * len(scales.centre), width, width, 1 + len(SCORES)], linear=2), scales)

    def knots(self, points: Array) -> Array:
        """For rows of a time and a state, the quantiles at `SCORES`: less the level, and over the spread."""
        xp = namespace(self, points)
        scales = self.scales
        near = (6 * xp.arcsinh((points - scales.centre) / scales.reach / 6)).astype(np.float32)
        inputs = xp.concatenate([near, (near**2 - 1) / 2], -1)
        # In high dimension most of a law's dependence on the state is a sum over components.
        linear = self.network.linear(inputs)
        outputs = self.network(inputs / max(inputs.shape[-1] / 8, 1) ** 0.5)
        middle = (linear[..., :1] + outputs[..., :1]) * (scales.swing / scales.spread).astype(np.float32)
        shape = xp.concatenate([linear[..., 1:] / 2 + outputs[..., 1:2], outputs[..., 2:] / 2], -1)
        return middle + rising(shape, SCORES)

    def laws(self, points: np.ndarray) -> QuantileFunction:
        return from_scores(self.scales.level + self.scales.spread * self.knots(points).astype(float), SCORES)
