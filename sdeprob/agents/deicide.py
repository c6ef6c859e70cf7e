"""DEICIDE, corrected so that the spread of a law comes from the dynamics. docs/agents.md describes the method.

Here `h` is the mean length of a step, and `H` is the *lookahead time*, by which a target looks ahead. Where steps are
short, `H` spans many of them, and a learned drift and diffusion carry the target that far. Otherwise `H = h`, and the
targets are observed n-step transitions. Quantiles, which serve as the Stein step's particles, are in the unit of
returns, `scales["unit"]`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, middle_levels
from sdeprob._runtime.networks import rising
from sdeprob.agents import dynamics_model, torso
from sdeprob.agents.base import Agent, laws_from_quantiles
from sdeprob.agents.learner import Networks
from sdeprob.agents.replay import Batch
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import ObservationBatch, TaskSetting
from sdeprob.agents.stein import stein_step
from sdeprob.laws.quantiles import QuantileFunction

_LOOKAHEAD_TIME = "hop"  # the key of `H` among the scales, under which files hold it
_MOST_MODELLED = 32  # components of an observation, for a learned drift and diffusion
_MOST_LIFETIMES_AHEAD = 0.04  # `H` is at most this share of the discount's lifetime
_MOST_DRIFT_AHEAD = 0.1  # in the observations' spread: how far the drift may move them in the time `H`
_MOST_NOISE_AHEAD = 0.25  # in the observations' spread: how far the noise may move them in the time `H`
_LEAST_STEPS_AHEAD = 2  # the form "differences" learns a model only if `H` is longer than so many steps
_INITIAL_SPREAD = 0.3  # in the unit of returns: the standard deviation of the untrained law, which is Gaussian
_ADVANTAGE_SCALE = 0.1  # in the unit of returns: the advantage for which a network's output of 1 stands

_QuantilesAt: TypeAlias = Callable[[Array], Array]  # from a batch of observations to the quantiles of their laws


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class DEICIDE(Agent):
    """Continuous-time distributional learning (Wiltzer, 2021). It keeps learning as steps shrink.

    A Stein step moves each state's quantiles towards a target that looks a fixed time ahead, and the
    network is regressed onto them in W₂. An action's law is the state's plus a difference, which
    scales as the step in its mean, and as the step's square root in its shape.

    Args:
        quantiles: The number of quantiles of each law.
        form: How a target reaches ahead, along a learned drift and diffusion. `"generator"` (the thesis'
            Algorithm 3) applies their generator by autodiff, and needs smooth, small steps. `"differences"`
            (Algorithm 4) takes finite differences; where a step is long enough, these are the observed ones.
    """

    quantiles: int = 31
    form: Literal["differences", "generator"] = "differences"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.form not in ("differences", "generator"):
            raise ValueError(f"form must be 'differences' or 'generator'; got {self.form!r}.")

    def _check_setting(self, setting: TaskSetting) -> None:
        if self.form == "generator" and not _can_model(setting):
            raise ValueError(
                f"form='generator' needs observations that are up to {_MOST_MODELLED} real numbers: use 'differences'."
            )

    def _calibrate(self, setting: TaskSetting, scales: AgentScales, batch: Batch) -> tuple[TaskSetting, AgentScales]:
        """Chooses the lookahead time `H`, and whether targets come from a learned model or from observed steps.

        The form `"generator"` always needs the model. The form `"differences"` takes it only where it looks further
        ahead than a couple of observed steps would. With the model, transitions stay single steps, to which it is
        fitted, so the base class does not choose a `lookahead`.
        """
        dt = scales["dt"]
        # If every step terminates or takes no time, there is nothing to model.
        has_motion = ((batch.discount > 0) & (batch.dt > 0)).any()
        if _can_model(setting) and has_motion:
            model_scales = scales | dynamics_model.measure_scales(batch)
            longest = _longest_lookahead_time(model_scales)
            if self.form == "generator" or longest > _LEAST_STEPS_AHEAD * dt:
                return setting._replace(uses_model=True), model_scales | {_LOOKAHEAD_TIME: max(longest, dt)}
        return super()._calibrate(setting, scales | {_LOOKAHEAD_TIME: dt}, batch)

    def _new_networks(self, setting: TaskSetting, scales: AgentScales, rng: np.random.Generator) -> Networks:
        """Returns networks for the state's law, for the actions' advantages and, if it is used, for the model."""
        outputs = 1 + self.quantiles  # one for a law's mean, and the rest for its shape
        networks = {
            "law": torso.new_network(setting, self.width, outputs, rng),
            "actions": torso.new_network(setting, self.width, setting.actions * outputs, rng),
        }
        if setting.uses_model:
            networks |= dynamics_model.new_networks(setting, self.width, rng)
        return networks

    def _state_quantiles(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> Float[Array, "batch quantile"]:
        """Returns the quantiles of the return under the policy, as a mean plus increasing offsets from it."""
        outputs = torso.outputs(setting, scales, weights["law"], observations)
        initial_offsets = _INITIAL_SPREAD * ndtri(middle_levels(self.quantiles))
        mean = outputs[:, :1]
        return mean + rising(outputs[:, 1:], initial_offsets)

    def _advantages(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> Float[Array, "batch action 1+quantile"]:
        """Returns what each action adds to the state's law over the time `H`.

        The first entry is the change in the mean. The others are the change in the shape, one for each quantile.
        The two scale differently with the length of a step, as `_change_in_one_step` describes.
        """
        outputs = torso.outputs(setting, scales, weights["actions"], observations) * _ADVANTAGE_SCALE
        return outputs.reshape(len(outputs), setting.actions, -1)

    def _values(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> Float[Array, "batch action"]:
        """Returns each action's advantage in the mean.

        The state's own mean is left out, since it is the same for all actions and only their order is needed.
        """
        return self._advantages(setting, scales, weights, observations)[..., 0]

    def _laws(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> QuantileFunction:
        """Returns the state's law plus what each action adds to it in one step."""
        advantages = self._advantages(setting, scales, weights, observations)
        state_quantiles = self._state_quantiles(setting, scales, weights, observations)
        return laws_from_quantiles(scales, state_quantiles[:, None] + _change_in_one_step(scales, advantages))

    def _loss(
        self,
        setting: TaskSetting,
        scales: AgentScales,
        weights: Networks,
        target_weights: Networks,
        batch: Batch,
        endings: Batch | None,
    ) -> Float[Array, ""]:
        """Returns the loss of regressing the quantiles onto where a Stein step towards their targets moves them.

        With no model, the targets are `r + γ q(x')` for the target network's quantiles `q`. With one, the model gives
        the targets of the steps that go on, terminating steps are taken as observed, and the model is trained too.
        """
        target_quantiles = partial(self._state_quantiles, setting, scales, target_weights)
        regression_loss = partial(self._regression_loss, setting, scales, weights)
        if not setting.uses_model:
            targets = batch.reward / scales["unit"] + batch.discount * target_quantiles(batch.next_observation).T
            return regression_loss(batch, targets.T)

        # A terminating step has the discount 0. It gets no weight here, since the batch `endings` accounts for it.
        continuing = batch._replace(weight=jnp.where(batch.discount > 0, batch.weight, 0))
        prediction = dynamics_model.predict(setting, scales, weights, continuing)
        targets = self._modelled_targets(target_quantiles, scales, jax.lax.stop_gradient(prediction), continuing)

        # The time `H` holds `H / h` steps, and so as many chances to terminate.
        assert endings is not None
        endings = endings._replace(weight=endings.weight * scales[_LOOKAHEAD_TIME] / scales["dt"])
        ending_loss = regression_loss(endings, endings.reward[:, None] / scales["unit"], is_one_step=True)

        model_loss = (continuing.weight * dynamics_model.negative_log_likelihood(prediction, scales, continuing)).mean()
        # The model's loss adds its gradient but not its value, so that the learning curve shows the laws' loss alone.
        return regression_loss(continuing, targets) + ending_loss + (model_loss - jax.lax.stop_gradient(model_loss))

    def _regression_loss(
        self,
        setting: TaskSetting,
        scales: AgentScales,
        weights: Networks,
        batch: Batch,
        targets: Float[Array, "batch target"],
        is_one_step: bool = False,
    ) -> Float[Array, ""]:
        """Returns half the squared W₂ distance from the taken action's particles to where a Stein step moves them.

        Let `q` be the state's quantiles, `A` the advantages, `a` the action taken and `π` the policy's. Then:

            c = _change_in_one_step(A(a) - A(π))    what the action adds in one step
            z = q + c H / h                         the particles: the action's quantiles over the time `H`
            s = stein_step(z, targets)              or from `q + c` if `is_one_step`: the targets look one step ahead
            loss = (mean((z - fixed(z + s))²) + mean(A(π)²) + A(π)₀²) / 2

        `fixed` stops the gradient, and `A(π)₀` is the advantage in the mean. Only differences of advantages enter `z`,
        so the regression leaves their common level open. The last two terms set it: they keep the advantage of the
        policy's own action at 0, since that action's law is the state's.
        """
        state_quantiles = self._state_quantiles(setting, scales, weights, batch.observation)
        advantages = self._advantages(setting, scales, weights, batch.observation)
        policy_action = advantages[..., 0].argmax(-1) if setting.is_control else batch.preferred
        policy_advantage = torso.at_action(advantages, policy_action)
        change = _change_in_one_step(scales, torso.at_action(advantages, batch.action) - policy_advantage)
        if setting.is_control:
            # Only greedy steps train the state's law. No action's advantage can pass that of the greedy one, so lucky
            # draws of the other actions would lift the state's law instead.
            is_greedy = (batch.action == policy_action)[:, None]
            state_quantiles = jnp.where(is_greedy, state_quantiles, jax.lax.stop_gradient(state_quantiles))

        # The targets look ahead by `H`, so the change over one step is extrapolated linearly to that time.
        particles = state_quantiles + change * scales[_LOOKAHEAD_TIME] / scales["dt"]
        compared_particles = state_quantiles + change if is_one_step else particles
        step = stein_step(jax.lax.stop_gradient(compared_particles), jax.lax.stop_gradient(targets))
        # The distance equals the step's length. It is written as a regression so that its gradient moves the particles
        # along the step.
        moved_particles = jax.lax.stop_gradient(particles + step)
        squared_distance = ((particles - moved_particles) ** 2).mean(-1)

        # The penalty is on all entries of the advantage, and once more on its mean.
        losses = squared_distance + (policy_advantage**2).mean(-1) + policy_advantage[:, 0] ** 2
        return (batch.weight * losses).mean() / 2

    def _modelled_targets(
        self, quantiles_at: _QuantilesAt, scales: AgentScales, prediction: dynamics_model.Prediction, batch: Batch
    ) -> Float[jax.Array, "batch 2*quantile"]:
        """Returns two targets for each quantile `q`: the mean of `R + Γ q(X)`, less and plus its standard deviation.

        `X` is the observation after the time `H` under the learned model, `R` is the reward meanwhile, and `Γ` is the
        discount. To first order the variance is `Σₖ (Γ Δₖq + ΔₖR)²`, where `Δₖ` is the change that one standard
        deviation of Brownian motion `k` makes.

        The model is that of `dynamics_model.py`, with its coefficients held at their values at the start. So `(X, R)`
        takes one Euler step: it moves by `H speed drift`, and by column `k` of `√H noise diffusion` for motion `k`.

        Two points of equal weight have that mean and that variance, so they stand in for a draw of the noise without
        adding sampling error.
        """
        time_ahead = scales[_LOOKAHEAD_TIME]
        x = batch.observation
        steps_ahead = time_ahead / dynamics_model.floored_dt(scales, batch)
        discount = (batch.discount**steps_ahead)[:, None]

        # The reward is the model's last component. The diffusion matrix is lower triangular, so the last Brownian
        # motion moves the reward alone.
        reward_rate = scales["speed"][-1] * prediction.drift[:, -1] / scales["unit"]
        drift_move = (time_ahead * scales["speed"] * prediction.drift)[:, :-1].reshape(x.shape)
        diffusion = jnp.sqrt(time_ahead) * scales["noise"][:, None] * prediction.diffusion
        shocks = jnp.moveaxis(diffusion, -1, 0)  # [motion, batch, component]
        noise_moves = shocks[:-1, :, :-1].reshape(-1, *x.shape)  # [motion but the last, batch, *observation]

        look_ahead = _ahead_by_generator if self.form == "generator" else _ahead_by_differences
        mean_quantiles, quantile_shocks = look_ahead(quantiles_at, x, drift_move, noise_moves)
        reward_shocks = shocks[..., -1:] / scales["unit"]  # [motion, batch, 1], where 1 broadcasts over the quantiles
        variance = ((discount * quantile_shocks + reward_shocks[:-1]) ** 2).sum(0) + reward_shocks[-1] ** 2
        deviation = jnp.sqrt(variance)

        # By the trapezoidal rule, an observed reward includes the mean discount over one step, `(1 + γ) / 2`. That over
        # the time `H` takes its place.
        reward = time_ahead * reward_rate[:, None] * (1 + discount) / (1 + batch.discount[:, None])
        mean = reward + discount * mean_quantiles
        return jnp.concatenate([mean - deviation, mean + deviation], -1)


def _can_model(setting: TaskSetting) -> bool:
    """Returns whether observations are real numbers, and few enough for a full diffusion matrix."""
    return setting.dtype == "float32" and setting.size <= _MOST_MODELLED


def _longest_lookahead_time(scales: AgentScales) -> Array:
    """Returns the longest time over which the discount, the drift and the noise all have a small effect.

    Targets hold the model's drift and diffusion fixed at the start, which is accurate only over such a time.
    """
    spread = scales["reach"].ravel()
    # The last component, which is the reward, sets no limit.
    fastest_drift = (scales["speed"][:-1] / spread).max()
    largest_volatility = (scales["noise"][:-1] / spread).max()
    discount_limit: Array = _MOST_LIFETIMES_AHEAD * scales["life"] * scales["dt"]
    drift_limit: Array = _MOST_DRIFT_AHEAD / fastest_drift
    noise_limit: Array = (_MOST_NOISE_AHEAD / largest_volatility) ** 2
    return min(discount_limit, drift_limit, noise_limit)


def _change_in_one_step(
    scales: AgentScales, advantages: Float[Array, "*batch 1+quantile"]
) -> Float[Array, "*batch quantile"]:
    """Returns what an action adds to each quantile when it is taken for one step.

    That is `h / H` times its advantage in the mean, plus `√(h / H)` times its change in the shape, which is centred.

    Over a short step the drift moves the return in proportion to `h`, and the noise in proportion to `√h`. With those
    factors taken out, the network's outputs do not vanish as steps shrink.
    """
    share = scales["dt"] / scales[_LOOKAHEAD_TIME]
    shape_change = advantages[..., 1:]
    return share * advantages[..., :1] + jnp.sqrt(share) * (shape_change - shape_change.mean(-1, keepdims=True))


def _ahead_by_generator(
    quantiles_at: _QuantilesAt,
    x: ObservationBatch,
    drift_move: Float[Array, "batch ..."],
    noise_moves: Float[Array, "motion batch ..."],
) -> tuple[Float[Array, "batch quantile"], Float[Array, "motion batch quantile"]]:
    """Returns each quantile's mean after the moves, and its change along each move of the noise, by autodiff.

    For a quantile `q`, the drift's move `b` and the noise's moves `sₖ`, the mean is
    `q + ∇q·b + ½ bᵀ∇²q b + ½ Σₖ sₖᵀ∇²q sₖ`, and the changes are `∇q·sₖ`. The term of second order in `b` is not part of
    the generator, but keeps the step stable.
    """

    def slope_and_curvature(direction: Array) -> tuple[Array, Array]:
        def slope_at(point: Array) -> Array:
            _, slope = jax.jvp(quantiles_at, (point,), (direction,))
            return slope

        return jax.jvp(slope_at, (x,), (direction,))

    directions = jnp.concatenate([drift_move[None], noise_moves])
    slopes, curvatures = jax.vmap(slope_and_curvature)(directions)
    mean = quantiles_at(x) + slopes[0] + curvatures.sum(0) / 2
    return mean, slopes[1:]


def _ahead_by_differences(
    quantiles_at: _QuantilesAt,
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
