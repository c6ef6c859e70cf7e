"""The return's quantiles a short time ahead, under a learned drift and diffusion."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.agents.dynamics_model import Prediction
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import ObservationBatch
from sdeprob.problem.generator import slope_and_curvature

Form: TypeAlias = Literal["differences", "generator"]
QuantilesAt: TypeAlias = Callable[[Array], Array]  # from a batch of observations to the quantiles of their laws


class Ahead(NamedTuple):
    """The mean and the variance of `R + Γ q(X)`, for each quantile `q`, in the unit of returns.

    `X` is the observation after some time, `R` is the reward meanwhile, and `Γ` is the discount.
    """

    mean: Float[Array, "batch quantile"]
    variance: Float[Array, "batch quantile"]

    @property
    def targets(self) -> Float[jax.Array, "batch 2*quantile"]:
        """Two points for each quantile, with that mean and variance. Unlike a draw, they add no sampling error."""
        deviation = jnp.sqrt(self.variance)
        return jnp.concatenate([self.mean - deviation, self.mean + deviation], -1)


def looked_ahead(
    form: Form,
    quantiles_at: QuantilesAt,
    scales: AgentScales,
    prediction: Prediction,
    x: ObservationBatch,
    discount_rate: Float[Array, " batch"],
    time: ArrayLike,
) -> Ahead:
    """Looks so far ahead from the observations `x`.

    The model is that of `dynamics_model.py`, with its coefficients held at their values at the start. So `(X, R)` takes
    one Euler step: it moves by `time speed drift`, and by column `k` of `√time noise diffusion` for motion `k`. To
    first order the variance is `Σₖ (Γ Δₖq + ΔₖR)²`, where `Δₖ` is the change that this column makes.
    """
    discount = jnp.exp(-discount_rate * time)[:, None]
    step_discount = jnp.exp(-discount_rate * scales["dt"])[:, None]

    # The reward is the model's last component. The diffusion matrix is lower triangular, so the last Brownian motion
    # moves the reward alone.
    reward_rate = scales["speed"][-1] * prediction.drift[:, -1] / scales["unit"]
    drift_move = (time * scales["speed"] * prediction.drift)[:, :-1].reshape(x.shape)
    diffusion = jnp.sqrt(time) * scales["noise"][:, None] * prediction.diffusion
    shocks = jnp.moveaxis(diffusion, -1, 0)  # [motion, batch, component]
    noise_moves = shocks[:-1, :, :-1].reshape(-1, *x.shape)  # [motion but the last, batch, *observation]

    look_ahead = _ahead_by_generator if form == "generator" else _ahead_by_differences
    mean_quantiles, quantile_shocks = look_ahead(quantiles_at, x, drift_move, noise_moves)
    reward_shocks = shocks[..., -1:] / scales["unit"]  # [motion, batch, 1], where 1 broadcasts over the quantiles
    variance = ((discount * quantile_shocks + reward_shocks[:-1]) ** 2).sum(0) + reward_shocks[-1] ** 2

    # By the trapezoidal rule, an observed reward includes the mean discount over one step, `(1 + γ) / 2`. That over the
    # time ahead takes its place.
    reward = time * reward_rate[:, None] * (1 + discount) / (1 + step_discount)
    return Ahead(reward + discount * mean_quantiles, variance)


def _ahead_by_generator(
    quantiles_at: QuantilesAt,
    x: ObservationBatch,
    drift_move: Float[Array, "batch ..."],
    noise_moves: Float[Array, "motion batch ..."],
) -> tuple[Float[Array, "batch quantile"], Float[Array, "motion batch quantile"]]:
    """Returns each quantile's mean after the moves, and its change along each move of the noise, by autodiff.

    For a quantile `q`, the drift's move `b` and the noise's moves `sₖ`, the mean is
    `q + ∇q·b + ½ bᵀ∇²q b + ½ Σₖ sₖᵀ∇²q sₖ`, and the changes are `∇q·sₖ`. The term of second order in `b` is not part of
    the generator, but keeps the step stable.
    """
    directions = jnp.concatenate([drift_move[None], noise_moves])
    slopes, curvatures = jax.vmap(partial(slope_and_curvature, quantiles_at, x))(directions)
    mean = quantiles_at(x) + slopes[0] + curvatures.sum(0) / 2
    return mean, slopes[1:]


def _ahead_by_differences(
    quantiles_at: QuantilesAt,
    x: ObservationBatch,
    drift_move: Float[Array, "batch ..."],
    noise_moves: Float[Array, "motion batch ..."],
) -> tuple[Float[Array, "batch quantile"], Float[Array, "motion batch quantile"]]:
    """Returns each quantile's mean after the moves, and its change along each move of the noise, by differences.

    For a quantile `q`, the point `y = x + drift_move` and the noise's moves `sₖ`, the mean is
    `q(y) + Σₖ ((q(y + sₖ) + q(y - sₖ)) / 2 - q(y))`, and the changes are `(q(y + sₖ) - q(y - sₖ)) / 2`.
    """
    drifted = x + drift_move
    no_move = 0 * noise_moves[:1]
    quantiles = jax.vmap(quantiles_at)(drifted + jnp.concatenate([no_move, noise_moves, -noise_moves]))
    up, down = jnp.split(quantiles[1:], 2)
    centre = quantiles[0]
    mean = centre + ((up + down) / 2 - centre).sum(0)
    return mean, (up - down) / 2
