"""A learned drift and diffusion, for the observation and the reward together.

A step's *increment* is the change in the flattened observation, with the reward as one more component, the last. Over
a step of length `h`, it is modelled as Gaussian:

    increment = speed * drift(x, a) h + noise * diffusion(x, a) ΔW

Networks give `drift` and `diffusion`. The scales `speed` and `noise` have an entry for each component, and keep the
networks' outputs near 1. `W` has one independent Brownian motion for each component.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.networks import Network
from sdeprob.agents import torso
from sdeprob.agents.learner import Networks
from sdeprob.agents.replay import Batch
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import ObservationBatch, TaskSetting

_DEFAULT_WIDTH = 32  # units in each hidden layer
_CONTINUOUS_WIDTH = 64  # the same for the drift, if an actor follows its slope in a continuous action
_MOST_MULTIPLIED = 16  # inputs, all of whose products enter the regression that measures the scales
_ROWS_PER_TERM = 10  # that it needs for those
_RIDGE = 1e-4  # keeps an affine fit defined where an input is constant
_FREE_NUMBERS = 60  # that a network of the drift is taken to fit, for each component
_DIFFUSION_FLOOR = 0.03  # of the noise's scale; it keeps the likelihood bounded where a component has no noise
_SHORTEST_STEP = 1e-3  # of the mean step; it keeps a division by a step's length finite
_LEAST_NOISE_PER_DRIFT = 0.1  # over one step, the scale of the noise is at least this share of that of the drift
_STEPS_TO_MATCH_NOISE = 1e3  # over so many steps, the scale of the drift is at least that of the noise
_LEAST_NOISE = 1e-12  # keeps the scales positive for a component that never changes
_LEAST_SPREAD = 1e-30  # avoids 0 / 0 when such a component is standardised


class Prediction(NamedTuple):
    """The model's coefficients, in units of the scales `speed` and `noise`. `diffusion` is lower triangular."""

    drift: Float[Array, "batch component"]
    diffusion: Float[Array, "batch component motion"]


def measure_scales(batch: Batch) -> AgentScales:
    """Returns the typical size of each component's drift, as `speed`, and of its volatility, as `noise`.

    The drift is what a linear regression on the observation and the action explains of the increments, and the noise
    is the residual. Each step is weighted by `1 / √h`, since its variance is proportional to its length `h`:

        increment = (B x + c(a)) h + residual,    speed = rms(B x + c(a)),    noise = rms(residual / √h)

    Here `c(a)` is an intercept for each action. For continuous actions the regression is quadratic in both. The model's
    outputs are multiplied by these scales, and its residuals divided by `noise`. So each scale has a floor in terms of
    the other, for a component with no noise, or with no drift that the regression finds. The batch must hold a step of
    positive length that does not terminate.
    """
    # A terminating step, whose discount is 0, is cut short and may pay a lump sum, so it is no sample of the diffusion.
    is_usable = (batch.discount > 0) & (batch.dt > 0)
    increments = np.asarray(_increments(batch))[is_usable].astype(float)
    dt = batch.dt[is_usable, None]

    observations = batch.observation
    standardised = (observations - observations.mean(0)) / (observations.std(0) + _LEAST_SPREAD)
    inputs = standardised[is_usable].reshape(len(dt), -1)
    if batch.taken is None:
        regressors = np.c_[inputs, batch.action[is_usable, None] == np.unique(batch.action)] * dt
    else:
        actions = (batch.taken - batch.taken.mean(0)) / (batch.taken.std(0) + _LEAST_SPREAD)
        regressors = to_second_order(np.c_[inputs, actions[is_usable]]) * dt
    coefficients = np.linalg.lstsq(regressors / dt**0.5, increments / dt**0.5, rcond=None)[0]
    explained = regressors @ coefficients

    speed = _root_mean_square(explained / dt)
    volatility = _root_mean_square((increments - explained) / dt**0.5)
    noise = np.maximum(volatility, _LEAST_NOISE_PER_DRIFT * speed * dt.mean() ** 0.5) + _LEAST_NOISE
    least_speed = noise / (_STEPS_TO_MATCH_NOISE * dt.mean()) ** 0.5
    return {"speed": np.maximum(speed, least_speed), "noise": noise}


def new_networks(setting: TaskSetting, width: int | None, rng: np.random.Generator) -> Networks:
    """Returns untrained networks that give, for each action, a drift vector and a diffusion matrix."""
    components = setting.size + 1
    if setting.is_continuous:
        hidden = [setting.size + setting.action_size, *[width or _CONTINUOUS_WIDTH] * 2]
        narrow = [hidden[0], *[width or _DEFAULT_WIDTH] * 2]
        return {
            "drift": Network.new(rng, [*hidden, components], linear=components),
            "diffusion": Network.new(rng, [*narrow, components**2]),
        }
    width = width or _DEFAULT_WIDTH
    return {
        "drift": torso.new_network(setting, width, setting.actions * components, rng),
        "diffusion": torso.new_network(setting, width, setting.actions * components**2, rng),
    }


def predict(
    setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch, actions: Array
) -> Prediction:
    """Returns the drift and the diffusion at each observation, under an action's index or a flat continuous action."""

    def outputs_for_action(network_name: str) -> Array:
        network = weights[network_name]
        if not setting.is_continuous:
            outputs = torso.outputs(setting, scales, network, observations)
            return torso.at_action(outputs.reshape(len(outputs), setting.actions, -1), actions)
        inputs = _joint_inputs(scales, observations, actions)
        return network(inputs) + network.linear(inputs) if network_name == "drift" else network(inputs)

    components = setting.size + 1
    entries = outputs_for_action("diffusion").reshape(-1, components, components)
    drift = outputs_for_action("drift")
    # The matrix is a Cholesky factor of the covariance, so its diagonal is positive.
    is_diagonal = np.eye(components, dtype=bool)
    return Prediction(drift, jnp.where(is_diagonal, jax.nn.softplus(entries), jnp.tril(entries)))


def _joint_inputs(scales: AgentScales, observations: ObservationBatch, actions: Array) -> Float[Array, "batch input"]:
    standard_observations = ((observations - scales["centre"]) / scales["reach"]).reshape(len(observations), -1)
    return jnp.hstack([standard_observations, (actions - scales["action_centre"]) / scales["action_reach"]])


def shrinkage(prediction: Prediction, scales: AgentScales, batch: Batch, steps: Array) -> Float[Array, ""]:
    """Returns a group-lasso penalty on the nonlinear part of each component's drift, for a fit to so many steps.

    Short steps are nearly all noise. A network fits some of that, and an actor would follow its slopes. A fit of `k`
    free numbers to noise alone has the size `√(k / steps)`, in units of a step's noise, and the penalty removes as
    much.
    """
    assert batch.taken is not None
    design = jnp.c_[_joint_inputs(scales, batch.observation, batch.taken), jnp.ones(len(batch.taken))]
    gram = design.T @ design + _RIDGE * len(design) * jnp.eye(design.shape[1])
    affine = design @ (jnp.linalg.inv(gram) @ (design.T @ prediction.drift))
    in_noise_units = (prediction.drift - affine) * scales["speed"] * jnp.sqrt(scales["dt"]) / scales["noise"]
    sizes = jnp.sqrt((in_noise_units**2).mean(0) + _LEAST_NOISE)
    return jnp.sqrt(_FREE_NUMBERS / steps) * sizes.sum()


def negative_log_likelihood(prediction: Prediction, scales: AgentScales, batch: Batch) -> Float[Array, " batch"]:
    """Returns the model's loss for each transition: the sum of two Gaussian negative log-likelihoods.

    Let `e` be the increment less its predicted mean, over `noise √h`, and `L` the diffusion matrix. The drift is fitted
    by `|e|² / 2`, which fixes the variance, since a component with no noise would otherwise swamp the rest. `L` is
    fitted by `|L⁻¹ e|² / 2 + log det L`, with `e` held fixed. Constants are left out.

    `_DIFFUSION_FLOOR` is added to the diagonal of `L` here, since `log det L` would otherwise have no lower bound.
    """
    dt = _floored_dt(scales, batch)[:, None]
    residuals = _increments(batch) - scales["speed"] * prediction.drift * dt
    residuals = residuals / (scales["noise"] * jnp.sqrt(dt))
    unexplained = jax.lax.stop_gradient(residuals)
    loss = (residuals**2).sum(-1) / 2

    # Forward substitution finds `L⁻¹ e`, one entry at a time.
    for motion in range(residuals.shape[-1]):
        diagonal = prediction.diffusion[:, motion, motion] + _DIFFUSION_FLOOR
        innovation = unexplained[:, motion] / diagonal
        unexplained = unexplained - prediction.diffusion[:, :, motion] * innovation[:, None]
        # Dividing by the floor only adds a constant, which keeps the term from being negative.
        loss += innovation**2 / 2 + jnp.log(diagonal / _DIFFUSION_FLOOR)
    return loss


def discount_rates(scales: AgentScales, batch: Batch) -> Float[jax.Array, " batch"]:
    """Returns each step's discount rate. That of a terminating step is finite, but has no meaning."""
    return -jnp.log(jnp.where(batch.discount > 0, batch.discount, 1)) / _floored_dt(scales, batch)


def to_second_order(inputs: Float[np.ndarray, "batch input"]) -> Float[np.ndarray, "batch term"]:
    """Returns 1, the inputs and their products. Of many inputs, or on few rows, it takes only the squares."""
    rows, count = inputs.shape
    has_room = count <= _MOST_MULTIPLIED and rows >= _ROWS_PER_TERM * count**2 / 2
    first, second = np.triu_indices(count) if has_room else np.diag_indices(count)
    return np.c_[np.ones(rows), inputs, inputs[:, first] * inputs[:, second]]


def _floored_dt(scales: AgentScales, batch: Batch) -> Float[jax.Array, " batch"]:
    """Returns the steps' lengths, kept far enough from 0 to divide by."""
    return jnp.maximum(batch.dt, _SHORTEST_STEP * scales["dt"])


def _increments(batch: Batch) -> Float[jax.Array, "batch component"]:
    """Returns each transition's change in the flattened observation, followed by its reward."""
    change = batch.next_observation.astype(np.float32) - batch.observation
    return jnp.concatenate([change.reshape(len(change), -1), batch.reward[:, None]], -1)


def _root_mean_square(values: Float[Array, "batch component"]) -> Float[np.ndarray, " component"]:
    return np.sqrt(np.mean(values**2, 0))
