"""The network that `optimize_policy` trains, unless the model's own policy is one."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpyro.distributions import Categorical

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.networks import Network
from sdeprob.control.action_set import ActionSet
from sdeprob.control.actor import actor_outputs
from sdeprob.control.interpolation import nearest_date
from sdeprob.control.training.features import Features, Scaling
from sdeprob.problem.feedback import Policy
from sdeprob.problem.time.dependence import unsearched
from sdeprob.problem.tracing import Point


class NetworkPolicy(Policy):
    """A network whose outputs are logits: of the listed actions, or of an interval's code.

    Attributes:
        scaling: It standardises the features.
        bias: It is added to the outputs, after `gain` has multiplied them.
        dates: If there are any, the first half of the outputs chooses on these dates, and the second between them.
        is_mixing: Whether listed actions are mixed by their softmax, which gives training a gradient. Otherwise the
            action with the largest logit is taken.
    """

    action_set: ActionSet
    network: Network
    scaling: Scaling
    bias: Float[Array, " output"]
    gain: Float[Array, ""]
    dates: Float[Array, " date"]
    features: Features = eqx.field(static=True)
    is_mixing: bool = eqx.field(static=True)

    def _act(self, point: Point) -> Any:
        """Returns the action, or a `Categorical` over the listed actions while they are mixed."""
        logits = self._logits(point)
        if not self.action_set.is_listed:
            return self.action_set.action(jax.nn.sigmoid(logits), point)
        if self.is_mixing:
            return Categorical(logits=logits)
        return self.action_set.action(jnp.argmax(logits)[None], point)

    def _logits(self, point: Point) -> Float[Array, " choice"]:
        """Returns the logits at a point. The network itself always runs in float32."""
        network = jax.tree.map(lambda weights: weights.astype(np.float32), self.network)
        logits = self.bias + self.gain * actor_outputs(network, self.scaling(self.features.at(point)))
        if not len(self.dates):
            return logits
        _, is_date = nearest_date(self.dates, unsearched(point.t))
        on_dates, between_dates = jnp.split(logits, 2)
        return jnp.where(is_date, on_dates, between_dates)
