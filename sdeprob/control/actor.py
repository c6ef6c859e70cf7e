"""The actor and its objective, which `optimize_policy` and `DEICIDE` share.

Both improve an actor by the same step. They hold a critic fixed, apply the generator of the dynamics to it, and ascend
the result in the actor's weights. One has the dynamics from the model, and the other learns them.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, namespace
from sdeprob._runtime.networks import Network
from sdeprob.laws.statistics import CVaR

_WIDTH = 32  # the units in each of the two hidden layers, by default
_FIRST_WEIGHTS = 0.35  # the scale of the first weights, so that the hidden units start nearly linear
_NONLINEAR_WEIGHT = 0.25  # the weight of the hidden layers' output, beside that of the linear map
_MEAN_WEIGHT = 0.01  # the weight of the mean beside a CVaR, so that paths outside its tail count too


def new_actor(rng: np.random.Generator, inputs: int, outputs: int, width: int | None = None) -> Network:
    """Returns a network whose outputs are all 0. It is a linear feedback plus a perceptron."""
    width = width or _WIDTH
    return Network.new(rng, [inputs, width, width, outputs], linear=outputs, gain=_FIRST_WEIGHTS)


def actor_outputs(network: Network, inputs: Float[Array, "... input"]) -> Float[Array, "... output"]:
    """Returns the outputs for standardised inputs."""
    return network.linear(inputs) + network(inputs, jnp.tanh) * _NONLINEAR_WEIGHT


class Objective(NamedTuple):
    """The mean or a CVaR, as something to maximise. Its methods take *gains*, which are `sense` times the returns.

    Rockafellar and Uryasev (2000) write the CVaR of a gain `G` as `max over b of b - E(b - G)⁺ / alpha`. The best
    *threshold* `b` is the quantile at `alpha`. With `b` held there, the CVaR has the gradient of an expected utility.

    Attributes:
        alpha: The share of the worst gains that are averaged, which is 1 for the mean.
        sense: It is 1 if the return is a reward, and -1 if it is a cost.
    """

    alpha: float = 1.0
    sense: float = 1.0

    @classmethod
    def of(cls, objective: object) -> "Objective":
        """Checks and converts a user's `objective`."""
        if objective is None:
            return cls()
        if not isinstance(objective, CVaR):
            raise ValueError(f"objective must be sp.CVaR(alpha), or left out for the mean; got {objective!r}.")
        return cls(float(objective.alpha), -1.0 if objective.tail == "upper" else 1.0)

    @property
    def is_mean(self) -> bool:
        return self.alpha == 1

    def threshold(self, gains: Float[Array, " path"]) -> Float[Array, ""]:
        """Returns the greatest of the gains that are in the tail."""
        return namespace(gains).sort(gains)[max(round(self.alpha * len(gains)), 1) - 1]

    def terms(self, gains: Float[Array, " path"]) -> Float[Array, " path"]:
        """Returns a term for each path, whose mean is the objective on the sample, and whose spread gives its error."""
        if self.is_mean:
            return gains
        threshold = self.threshold(gains)
        return threshold - namespace(gains).maximum(threshold - gains, 0) / self.alpha

    def utility(self, gain: ArrayLike, shortfall: ArrayLike) -> ArrayLike:
        """Returns what training ascends, from a gain `G` and its shortfall `(b - G)⁺`, or from their expectations."""
        if self.is_mean:
            return gain
        return _MEAN_WEIGHT * gain - shortfall / self.alpha
