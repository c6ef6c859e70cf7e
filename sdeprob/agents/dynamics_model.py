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
from sdeprob.agents import torso
from sdeprob.agents.learner import Networks
from sdeprob.agents.replay import Batch
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import TaskSetting

_DEFAULT_WIDTH = 32  # units in each hidden layer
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

    Here `c(a)` is an intercept for each action. The model's outputs are multiplied by these scales, and its residuals
    divided by `noise`. So each scale has a floor in terms of the other, for a component with no noise, or with no drift
    that the regression finds. The batch must hold a step of positive length that does not terminate.
    """
    # A terminating step, whose discount is 0, is cut short and may pay a lump sum, so it is no sample of the diffusion.
    is_usable = (batch.discount > 0) & (batch.dt > 0)
    increments = np.asarray(_increments(batch))[is_usable].astype(float)
    dt = batch.dt[is_usable, None]

    observations = batch.observation
    standardised = (observations - observations.mean(0)) / (observations.std(0) + _LEAST_SPREAD)
    one_hot_actions = batch.action[is_usable, None] == np.unique(batch.action)
    regressors = np.c_[standardised[is_usable].reshape(len(dt), -1), one_hot_actions] * dt
    coefficients = np.linalg.lstsq(regressors / dt**0.5, increments / dt**0.5, rcond=None)[0]
    explained = regressors @ coefficients

    speed = _root_mean_square(explained / dt)
    volatility = _root_mean_square((increments - explained) / dt**0.5)
    noise = np.maximum(volatility, _LEAST_NOISE_PER_DRIFT * speed * dt.mean() ** 0.5) + _LEAST_NOISE
    least_speed = noise / (_STEPS_TO_MATCH_NOISE * dt.mean()) ** 0.5
    return {"speed": np.maximum(speed, least_speed), "noise": noise}


def new_networks(setting: TaskSetting, width: int | None, rng: np.random.Generator) -> Networks:
    """Returns untrained networks that give, for each action, a drift vector and a diffusion matrix."""
    width = width or _DEFAULT_WIDTH
    components = setting.size + 1
    return {
        "drift": torso.new_network(setting, width, setting.actions * components, rng),
        "diffusion": torso.new_network(setting, width, setting.actions * components**2, rng),
    }


def predict(setting: TaskSetting, scales: AgentScales, weights: Networks, batch: Batch) -> Prediction:
    """Returns the drift and the diffusion at each transition's observation and action."""

    def outputs_for_action(network_name: str) -> jax.Array:
        outputs = torso.outputs(setting, scales, weights[network_name], batch.observation)
        return torso.at_action(outputs.reshape(len(outputs), setting.actions, -1), batch.action)

    components = setting.size + 1
    entries = outputs_for_action("diffusion").reshape(-1, components, components)
    drift = outputs_for_action("drift")
    # The matrix is a Cholesky factor of the covariance, so its diagonal is positive.
    is_diagonal = np.eye(components, dtype=bool)
    return Prediction(drift, jnp.where(is_diagonal, jax.nn.softplus(entries), jnp.tril(entries)))


def negative_log_likelihood(prediction: Prediction, scales: AgentScales, batch: Batch) -> Float[Array, " batch"]:
    """Returns the model's loss for each transition: the sum of two Gaussian negative log-likelihoods.

    Let `e` be the increment less its predicted mean, over `noise √h`, and `L` the diffusion matrix. The drift is fitted
    by `|e|² / 2`, which fixes the variance, since a component with no noise would otherwise swamp the rest. `L` is
    fitted by `|L⁻¹ e|² / 2 + log det L`, with `e` held fixed. Constants are left out.

    `_DIFFUSION_FLOOR` is added to the diagonal of `L` here, since `log det L` would otherwise have no lower bound.
    """
    dt = floored_dt(scales, batch)[:, None]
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


def floored_dt(scales: AgentScales, batch: Batch) -> Float[jax.Array, " batch"]:
    """Returns the steps' lengths, kept far enough from 0 to divide by."""
    return jnp.maximum(batch.dt, _SHORTEST_STEP * scales["dt"])


def _increments(batch: Batch) -> Float[jax.Array, "batch component"]:
    """Returns each transition's change in the flattened observation, followed by its reward."""
    change = batch.next_observation.astype(np.float32) - batch.observation
    return jnp.concatenate([change.reshape(len(change), -1), batch.reward[:, None]], -1)


def _root_mean_square(values: Float[Array, "batch component"]) -> Float[np.ndarray, " component"]:
    return np.sqrt(np.mean(values**2, 0))
