"""The policy for continuous actions: its network, its exploration and its loss.

It is the actor of `control/actor.py`, and takes the same step, with the learned generator in place of a model's.
Actions are flat here. The actor adds these keys to an agent's scales.

| key | meaning |
| --- | --- |
| `bias`, `gain` | An action's share of the way through its interval is `sigmoid(bias + gain output)`. |
| `spread` | Exploration moves each action by up to this share of its interval. |
| `action_centre`, `action_reach` | The model's input is `(action - action_centre) / action_reach`. |
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, middle_levels, namespace
from sdeprob._runtime.networks import Network
from sdeprob.agents.learner import Networks
from sdeprob.agents.look_ahead import Ahead, QuantilesAt
from sdeprob.agents.replay import Batch
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import ObservationBatch, TaskSetting
from sdeprob.control.actor import actor_outputs, new_actor

BIAS = "bias"
SPREAD = "spread"
FIRST_SPREAD = 0.5  # which covers the whole interval from its middle

_WIDTH = 64  # units in each hidden layer, by default
_GAIN_PER_SPREAD = 4.0  # so an output of 1 moves an action in the middle of its interval as far as exploration does
_MOST_LOGIT = 3.0  # beyond which a penalty keeps the sigmoid from losing its gradient
_SATURATION_WEIGHT = 1e-3  # of that penalty, in the unit of returns
_BANDWIDTH = 0.2  # of the Gaussian kernel that smooths a shortfall, in standard deviations of the law
_LEAST_BANDWIDTH = 1e-3  # in the unit of returns
_SPREAD_FACTORS = 2 ** -np.arange(0, 2.5, 0.5)  # of which one is applied at each recalibration
_AFFORDABLE = 8.0  # standard deviations of the value between states, that exploring for ever may cost
_AFFORDABLE_SHARE = 0.3  # of the returns' size, that it may cost in any case


def new_network(setting: TaskSetting, width: int | None, rng: np.random.Generator) -> Network:
    return new_actor(rng, setting.size, setting.action_size, width or _WIDTH)


def first_scales(setting: TaskSetting, batch: Batch) -> AgentScales:
    """Returns the module's scales, for an actor that begins in the middle of each interval."""
    assert batch.taken is not None
    reach = batch.taken.std(0)
    inputs = {"action_centre": batch.taken.mean(0), "action_reach": np.where(reach > 0, reach, 1)}
    return inputs | output_scales(np.asarray(FIRST_SPREAD), np.zeros(setting.action_size))


def output_scales(spread: Array, bias: Array) -> AgentScales:
    return {SPREAD: spread, "gain": _GAIN_PER_SPREAD * spread, BIAS: bias}


def actions(
    setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
) -> Float[Array, "batch action"]:
    return _from_logits(setting, _logits(scales, weights, observations))


def perturbed(setting: TaskSetting, actions: Array, offsets: Array) -> Array:
    """Returns the actions moved by these shares of their intervals, and kept within those."""
    low, high = setting.action_ends
    return namespace(actions, offsets).clip(actions + (high - low) * offsets, low, high)


def _inputs(scales: AgentScales, observations: ObservationBatch) -> Float[Array, "batch input"]:
    return ((observations - scales["centre"]) / scales["reach"]).reshape(len(observations), -1)


def _logits(scales: AgentScales, weights: Networks, observations: ObservationBatch) -> Float[Array, "batch action"]:
    return scales[BIAS] + scales["gain"] * actor_outputs(weights["actor"], _inputs(scales, observations))


def _from_logits(setting: TaskSetting, logits: Array) -> Array:
    low, high = setting.action_ends
    return jnp.clip(low + (high - low) * jax.nn.sigmoid(logits), low, high)  # rounding may pass an end


def loss(
    setting: TaskSetting,
    scales: AgentScales,
    weights: Networks,
    ahead_under: Callable[[Array], Ahead],
    quantiles_at: QuantilesAt,
    batch: Batch,
) -> Float[Array, ""]:
    """Returns minus the expected utility after a step of the actor's actions. The critic and the model are held fixed.

    It is multiplied by the discount's lifetime in steps, so that its gradient stays of order 1 as steps shrink.
    """
    objective = setting.objective
    logits = _logits(scales, weights, batch.observation)
    ahead = ahead_under(_from_logits(setting, logits))
    gains = objective.sense * ahead.mean
    shortfall = jnp.zeros(())
    if batch.history is not None:
        # The threshold is the value at risk from the episode's own start, and the need is what is left of it.
        at_start = jnp.sort(objective.sense * quantiles_at(batch.history.first_observation))
        levels = middle_levels(at_start.shape[-1])
        threshold = jax.vmap(lambda quantiles: jnp.interp(objective.alpha, levels, quantiles))(at_start)
        discount = batch.history.discount[:, None]
        so_far = objective.sense * batch.history.accrued / scales["unit"]
        bandwidth = _BANDWIDTH * jax.lax.stop_gradient(gains.std(-1, keepdims=True)) + _LEAST_BANDWIDTH
        deviation = discount * jnp.sqrt(ahead.variance + bandwidth**2)
        shortfall = _normal_shortfall((threshold - so_far)[:, None] - discount * gains, deviation).mean(-1)
    utility = scales["life"] * objective.utility(gains.mean(-1), shortfall)
    saturation = (jnp.maximum(jnp.abs(logits) - _MOST_LOGIT, 0) ** 2).sum(-1)
    return (batch.weight * (_SATURATION_WEIGHT * saturation - utility)).mean()


def _normal_shortfall(mean: Array, deviation: Array) -> Array:
    """Returns `E max(Z, 0)` for a normal `Z`."""
    score = mean / jnp.maximum(deviation, np.finfo(np.float32).eps)
    return mean * norm.cdf(score) + deviation * norm.pdf(score)


def lowered_spread(
    spread: Array, cost_of: Callable[[Array], float], quantiles: Float[Array, "batch quantile"]
) -> Array:
    """Returns the largest of a few spreads at which exploring is affordable, given the laws at some states.

    `cost_of` gives the return that is lost with a spread.
    """
    means = quantiles.mean(-1)
    # An imprecise network makes laws too wide and shifts them, so those two count for less than their differences.
    affordable = max(_AFFORDABLE * means.std(), _AFFORDABLE_SHARE * (quantiles.std(-1).mean() + abs(means.mean())))
    candidates = (spread * _SPREAD_FACTORS).astype(np.float32)
    return np.asarray(next((candidate for candidate in candidates if cost_of(candidate) <= affordable), candidates[-1]))


def carried_over(
    old_scales: AgentScales,
    old_weights: Networks,
    scales: AgentScales,
    networks: Networks,
    observations: ObservationBatch,
) -> tuple[AgentScales, Networks]:
    """Returns the new scales and networks, with the actor's linear feedback fitted to the old actor."""
    logits = np.asarray(_logits(old_scales, old_weights, observations))
    design = np.c_[_inputs(scales, observations), np.ones(len(logits))]
    coefficients = np.linalg.lstsq(design, logits, rcond=None)[0].astype(np.float32)
    fitted = Network(networks["actor"].weights | {"straight": coefficients[:-1] / np.float32(scales["gain"])})
    return scales | {BIAS: coefficients[-1]}, networks | {"actor": fitted}
