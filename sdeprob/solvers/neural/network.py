"""The monotone quantile network, which takes a time and a state to the return's quantiles at fixed levels.

Its outputs are a location and some positive gaps, so the quantiles never cross. A saved field holds only the weights
and the `Scales`, so every formula here is part of the file format.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, namespace
from sdeprob._runtime.networks import Network, rising
from sdeprob.laws.empirical import from_scores
from sdeprob.laws.quantiles import QuantileFunction

SCORES = np.linspace(-3, 3, 25)  # the normal scores of the levels at which it gives quantiles
_LINEAR_REACH = 6  # an input that is further from its centre than so many reaches grows only logarithmically
_FEW_INPUTS = 8  # more inputs than this are scaled down for the perceptron, to keep the norm that so many have


class Scales(NamedTuple):
    """The numbers that bring the network's inputs and outputs to order 1. Files use these names.

    Attributes:
        centre: The median of the time, and of each component of the state, over the points that training meets.
        reach: About the standard deviation of each.
        level: A typical median of the return.
        swing: How much that median differs between starts, and at least `spread`.
        spread: A typical standard deviation of the return from one start.
    """

    centre: Float[Array, " 1+d"]
    reach: Float[Array, " 1+d"]
    level: Float[Array, ""]
    swing: Float[Array, ""]
    spread: Float[Array, ""]


class QuantileNetwork(NamedTuple):
    """A perceptron and a linear map beside it, with the scales of their inputs and outputs.

    A *point* is a row that holds a time and then a state.
    """

    network: Network
    scales: Scales

    @classmethod
    def untrained(cls, scales: Scales, width: int, rng: np.random.Generator) -> "QuantileNetwork":
        """Returns a network with two hidden layers, which gives the Gaussian of `level` and `spread` at every point."""
        inputs = 2 * len(scales.centre)  # each coordinate and its square
        outputs = 1 + len(SCORES)  # a location, a factor on all the gaps, and a factor for each gap
        return cls(Network.new(rng, [inputs, width, width, outputs], linear=2), scales)

    def knots(self, points: Float[Array, "*point 1+d"]) -> Float[Array, "*point score"]:
        """Returns the quantiles `q` at `SCORES` for each point, standardised as `(q - level) / spread`.

        They are a location plus centred, increasing offsets. `rising` makes those from one output that widens all the
        gaps between the quantiles, and one for each gap. The halvings only set how fast training moves each part.
        """
        xp = namespace(self, points)
        scales = self.scales
        standardised = (points - scales.centre) / scales.reach
        squashed = (_LINEAR_REACH * xp.arcsinh(standardised / _LINEAR_REACH)).astype(np.float32)
        # The squares let the linear map fit a quadratic. For a standard normal input, they are centred by the 1.
        inputs = xp.concatenate([squashed, (squashed**2 - 1) / 2], -1)

        # In high dimension most of a law's dependence on the state is a sum over components. So the linear map adds to
        # the perceptron's first two outputs, which set the law's location and its width.
        linear = self.network.linear(inputs)
        outputs = self.network(inputs / max(inputs.shape[-1] / _FEW_INPUTS, 1) ** 0.5)
        # The location varies by about `swing` between states, and the knots are in units of `spread`.
        location = (linear[..., :1] + outputs[..., :1]) * (scales.swing / scales.spread).astype(np.float32)
        for_all_gaps = linear[..., 1:] / 2 + outputs[..., 1:2]
        for_each_gap = outputs[..., 2:] / 2
        return location + rising(xp.concatenate([for_all_gaps, for_each_gap], -1), SCORES)

    def laws(self, points: Float[Array, "*point 1+d"]) -> QuantileFunction:
        """Returns the law of the return from each point."""
        return from_scores(self.scales.level + self.scales.spread * self.knots(points).astype(float), SCORES)
