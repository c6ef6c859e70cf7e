"""A learned drift and diffusion, for the observation and the reward together."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.agents import torso
from sdeprob.agents.learner import Networks
from sdeprob.agents.replay import Batch
from sdeprob.agents.setting import Scales, Setting

_FLOOR = 0.03  # of the noise's scale. It keeps the likelihood bounded where a component has no noise.


class Prediction(NamedTuple):
    """Over the scales `speed` and `noise`. The reward is the last component."""

    drift: Array  # [row, component]
    loading: Array  # [row, component, motion]: lower triangular


def model_scales(batch: Batch) -> Scales:
    """The sizes of each component's rate of change, and of its noise."""
    usual = (batch.factor > 0) & (batch.dt > 0)
    moves = np.asarray(_moves(batch))[usual].astype(float)
    dt = batch.dt[usual, None]
    state = ((batch.observation - batch.observation.mean(0)) / (batch.observation.std(0) + 1e-30))[usual]
    # Drift is what the state and the action explain of the moves.
    causes = np.c_[state.reshape(len(dt), -1), batch.action[usual, None] == np.unique(batch.action)] * dt
    explained = causes @ np.linalg.lstsq(causes / dt**0.5, moves / dt**0.5, rcond=None)[0]
    speed, rest = (np.sqrt(np.mean(part**2, 0)) for part in (explained / dt, (moves - explained) / dt**0.5))
    noise = np.maximum(rest, 0.1 * speed * dt.mean() ** 0.5) + 1e-12
    return {"speed": np.maximum(speed, noise / (1e3 * dt.mean()) ** 0.5), "noise": noise}


def new_networks(setting: Setting, width: int | None, rng: np.random.Generator) -> Networks:
    size = setting.size + 1
    counts = {"drift": size, "diffusion": size * size}
    return {
        name: torso.new_network(setting, width or 32, setting.actions * count, rng) for name, count in counts.items()
    }


def predicted(setting: Setting, scales: Scales, weights: Networks, batch: Batch) -> Prediction:
    def outputs(name: str) -> Array:
        values = torso.outputs(setting, scales, weights[name], batch.observation)
        return torso.of_action(values.reshape(len(values), setting.actions, -1), batch.action)

    size = setting.size + 1
    entries = outputs("diffusion").reshape(-1, size, size)
    return Prediction(
        outputs("drift"), jnp.where(np.eye(size, dtype=bool), jax.nn.softplus(entries), jnp.tril(entries))
    )


def negative_log_likelihood(prediction: Prediction, scales: Scales, batch: Batch) -> Array:
    """Minus the Gaussian log-likelihood of each move, whose variance is proportional to its step.

    The drift's gradient is taken at a fixed variance, or a component with no noise would swamp the rest.
    """
    dt = jnp.maximum(batch.dt, 1e-3 * scales["dt"])[:, None]
    misses = (_moves(batch) - scales["speed"] * prediction.drift * dt) / (scales["noise"] * jnp.sqrt(dt))
    left = jax.lax.stop_gradient(misses)
    total = (misses**2).sum(-1) / 2
    for motion in range(misses.shape[-1]):  # forward substitution
        own = prediction.loading[:, motion, motion] + _FLOOR
        innovation = left[:, motion] / own
        left = left - prediction.loading[:, :, motion] * innovation[:, None]
        total += innovation**2 / 2 + jnp.log(own / _FLOOR)
    return total


def _moves(batch: Batch) -> Array:
    change = batch.later.astype(np.float32) - batch.observation
    return jnp.concatenate([change.reshape(len(change), -1), batch.gain[:, None]], -1)
