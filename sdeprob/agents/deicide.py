"""DEICIDE, corrected so that the spread of a law comes from the dynamics.

Here `h` is the mean length of a step, and `H` is the *lookahead time*, by which a target looks ahead. Where steps are
short, `H` spans many of them, and a learned drift and diffusion carry the target that far. Otherwise `H = h`, and the
targets are observed n-step transitions. Quantiles, which serve as the Stein step's particles, are in the unit of
returns, `scales["unit"]`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, divide, middle_levels
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.networks import rising
from sdeprob.agents import actor, dynamics_model, torso
from sdeprob.agents.base import Agent, laws_from_quantiles
from sdeprob.agents.learner import Networks
from sdeprob.agents.look_ahead import Ahead, Form, looked_ahead
from sdeprob.agents.replay import Batch
from sdeprob.agents.scales import STORED_STEPS, AgentScales, measure_scales
from sdeprob.agents.setting import ObservationBatch, TaskSetting
from sdeprob.agents.stein import stein_step, step_to_a_law, step_to_a_sample
from sdeprob.laws.quantiles import QuantileFunction

_Step = Callable[[Array, Array], Array]  # one of those in `stein.py`

_LOOKAHEAD_TIME = "hop"  # the key of `H` among the scales, under which files hold it
_DISCOUNT_RATE = "discount_rate"  # the key of its mean among the scales, for continuous actions
_MOST_MODELLED = 32  # components of an observation, for a learned drift and diffusion
_MOST_LIFETIMES_AHEAD = 0.04  # `H` is at most this share of the discount's lifetime
_MOST_DRIFT_AHEAD = 0.1  # in the observations' spread: how far the drift may move them in the time `H`
_MOST_NOISE_AHEAD = 0.25  # in the observations' spread: how far the noise may move them in the time `H`
_LEAST_STEPS_AHEAD = 2  # the form "differences" learns a model only if `H` is longer than so many steps
_INITIAL_SPREAD = 0.3  # in the unit of returns: the standard deviation of the untrained law, which is Gaussian
_ADVANTAGE_SCALE = 0.1  # in the unit of returns: the advantage for which a network's output of 1 stands
_SURVEYED_STEPS = 1024  # on which the cost of exploring is predicted
_STALE_UNIT = 4.0  # networks begin afresh once the unit of returns, or the observations' variance, is this much smaller


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class DEICIDE(Agent):
    """Continuous-time distributional learning (Wiltzer, 2021). It keeps learning as steps shrink.

    A Stein step moves each state's quantiles towards a target that looks a fixed time ahead, and the
    network is regressed onto them in W₂. An action's law is the state's plus a difference, which
    scales as the step in its mean, and as the step's square root in its shape.

    It also takes continuous actions. An actor then ascends the learned generator, applied to the laws.

    The drift and the diffusion are fitted by their Gaussian likelihood, for up to 32 real observations. Terminations
    are taken as observed. With continuous actions, exploration adds a held random offset, which shrinks in the first
    half of a run until it costs little. If the states or the returns have then become far smaller, the laws and the
    model begin afresh at the new scale.

    Args:
        quantiles: The number of quantiles of each law.
        form: How a target reaches ahead, along a learned drift and diffusion. `"generator"` (the thesis'
            Algorithm 3) applies their generator by autodiff, and needs steps across which the value is nearly
            quadratic. On the cart-pole they are not, and it overestimates returns by half. `"differences"`
            (Algorithm 4) takes finite differences. Where a step is long enough, or observations are images or
            indices, these are the observed ones.
    """

    quantiles: int = 31
    form: Form = "differences"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.form not in ("differences", "generator"):
            raise ValueError(f"form must be 'differences' or 'generator'; got {self.form!r}.")

    def _check_setting(self, setting: TaskSetting) -> None:
        if setting.is_continuous and not _can_model(setting):
            raise ValueError(
                f"With continuous actions, observations must be up to {_MOST_MODELLED} real numbers: "
                "give fewer, or list some actions."
            )
        if self.form == "generator" and not _can_model(setting):
            raise ValueError(
                f"form='generator' needs observations that are up to {_MOST_MODELLED} real numbers: use 'differences'."
            )

    def _calibrate(self, setting: TaskSetting, scales: AgentScales, batch: Batch) -> tuple[TaskSetting, AgentScales]:
        """Chooses the lookahead time `H`, and whether targets come from a learned model or from observed steps.

        Continuous actions and the form `"generator"` always need the model. The form `"differences"` takes it only
        where it looks further ahead than a couple of observed steps would. With the model, transitions stay single
        steps, to which it is fitted, so the base class does not choose a `lookahead`.
        """
        dt = scales["dt"]
        # If every step terminates or takes no time, there is nothing to model.
        has_motion = ((batch.discount > 0) & (batch.dt > 0)).any()
        if setting.is_continuous:
            if not has_motion:
                raise ValueError("Every step ends its episode, and continuous actions need some that do not: lower dt.")
            rate = dynamics_model.discount_rates(scales, batch)[batch.discount > 0].mean()
            scales = scales | actor.first_scales(setting, batch) | {_DISCOUNT_RATE: rate}
        if _can_model(setting) and has_motion:
            model_scales = scales | dynamics_model.measure_scales(batch)
            longest = _longest_lookahead_time(model_scales)
            if self.form == "generator" or setting.is_continuous or longest > _LEAST_STEPS_AHEAD * dt:
                return setting._replace(uses_model=True), model_scales | {_LOOKAHEAD_TIME: max(longest, dt)}
        return super()._calibrate(setting, scales | {_LOOKAHEAD_TIME: dt}, batch)

    def _new_networks(self, setting: TaskSetting, scales: AgentScales, rng: np.random.Generator) -> Networks:
        """Returns networks for the state's law, for the actions' advantages or an actor, and for any model."""
        outputs = 1 + self.quantiles  # one for a law's mean, and the rest for its shape
        networks = {"law": torso.new_network(setting, self.width, outputs, rng)}
        if setting.is_continuous:
            networks["actor"] = actor.new_network(setting, self.width, rng)
        else:
            networks["actions"] = torso.new_network(setting, self.width, setting.actions * outputs, rng)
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
            return regression_loss(step_to_a_sample, batch, targets.T)

        # The time `H` holds `H / h` steps, and so as many chances to terminate.
        assert endings is not None
        endings = endings._replace(weight=endings.weight * scales[_LOOKAHEAD_TIME] / scales["dt"])
        if setting.is_continuous:
            return self._continuous_loss(setting, scales, weights, target_weights, batch, endings)

        # A terminating step has the discount 0. It gets no weight here, since the batch `endings` accounts for it.
        continuing = batch._replace(weight=jnp.where(batch.discount > 0, batch.weight, 0))
        prediction = dynamics_model.predict(setting, scales, weights, batch.observation, batch.action)
        rates = dynamics_model.discount_rates(scales, batch)
        fixed = jax.lax.stop_gradient(prediction)
        ahead = looked_ahead(
            self.form, target_quantiles, scales, fixed, batch.observation, rates, scales[_LOOKAHEAD_TIME]
        )
        ending_loss = regression_loss(stein_step, endings, endings.reward[:, None] / scales["unit"], is_one_step=True)

        model_loss = (continuing.weight * dynamics_model.negative_log_likelihood(prediction, scales, continuing)).mean()
        # The model's loss adds its gradient but not its value, so that the learning curve shows the laws' loss alone.
        return (
            regression_loss(step_to_a_law, continuing, ahead.targets)
            + ending_loss
            + (model_loss - jax.lax.stop_gradient(model_loss))
        )

    def _regression_loss(
        self,
        setting: TaskSetting,
        scales: AgentScales,
        weights: Networks,
        step: _Step,
        batch: Batch,
        targets: Float[Array, "batch target"],
        is_one_step: bool = False,
    ) -> Float[Array, ""]:
        """Returns half the squared W₂ distance from the taken action's particles to where a Stein step moves them.

        Let `q` be the state's quantiles, `A` the advantages, `a` the action taken and `π` the policy's. Then:

            c = _change_in_one_step(A(a) - A(π))    what the action adds in one step
            z = q + c H / h                         the particles: the action's quantiles over the time `H`
            s = step(z, targets)                    or from `q + c` if `is_one_step`: the targets look one step ahead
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
        squared_distance = _squared_step(step, particles, compared_particles, targets)

        # The penalty is on all entries of the advantage, and once more on its mean.
        losses = squared_distance + (policy_advantage**2).mean(-1) + policy_advantage[:, 0] ** 2
        return (batch.weight * losses).mean() / 2

    def _continuous_loss(
        self,
        setting: TaskSetting,
        scales: AgentScales,
        weights: Networks,
        target_weights: Networks,
        batch: Batch,
        endings: Batch,
    ) -> Float[Array, ""]:
        """Returns the loss for continuous actions, whose gradient trains the laws, the model and the actor.

        The model gives the effect of any action, so no advantages are learned, and every step serves as if the policy
        had taken it. The model is fitted to the whole batch, and the others to its first `self.batch` steps.
        """
        batch = batch._replace(weight=jnp.where(batch.discount > 0, batch.weight, 0))
        assert batch.taken is not None
        taken = dynamics_model.predict(setting, scales, weights, batch.observation, batch.taken)
        model_loss = (batch.weight * dynamics_model.negative_log_likelihood(taken, scales, batch)).mean()
        model_loss += dynamics_model.shrinkage(taken, scales, batch, scales[STORED_STEPS])

        batch = jax.tree.map(lambda array: array[: self.batch], batch)
        x = batch.observation
        target_quantiles = partial(self._state_quantiles, setting, scales, target_weights)
        discount_rate = dynamics_model.discount_rates(scales, batch)

        def ahead_under(actions: Array, time: Array) -> Ahead:
            prediction = dynamics_model.predict(setting, scales, target_weights, x, actions)
            return looked_ahead(self.form, target_quantiles, scales, prediction, x, discount_rate, time)

        def law_loss(step: _Step, batch: Batch, targets: Array) -> Array:
            particles = self._state_quantiles(setting, scales, weights, batch.observation)
            return (batch.weight * _squared_step(step, particles, particles, targets)).mean() / 2

        policy_actions = actor.actions(setting, scales, target_weights, x) if setting.is_control else batch.wanted
        assert policy_actions is not None
        loss = law_loss(step_to_a_law, batch, ahead_under(policy_actions, scales[_LOOKAHEAD_TIME]).targets)
        loss += law_loss(stein_step, endings, endings.reward[:, None] / scales["unit"])

        one_step = partial(ahead_under, time=scales["dt"])
        others = model_loss + actor.loss(setting, scales, weights, one_step, target_quantiles, batch)
        return loss + (others - jax.lax.stop_gradient(others))

    def _laws_after(
        self,
        setting: TaskSetting,
        scales: AgentScales,
        weights: Networks,
        observations: ObservationBatch,
        actions: Float[Array, "batch action"] | None,
    ) -> QuantileFunction:
        """Returns the state's law, or the law one step ahead under the actions, widened by that step's noise."""
        quantiles_at = partial(self._state_quantiles, setting, scales, weights)
        if actions is None:
            return laws_from_quantiles(scales, quantiles_at(observations))
        prediction = dynamics_model.predict(setting, scales, weights, observations, actions)
        rates = np.full(len(observations), scales[_DISCOUNT_RATE])
        ahead = looked_ahead(self.form, quantiles_at, scales, prediction, observations, rates, scales["dt"])
        mean = ahead.mean.mean(-1, keepdims=True)
        widening = 1 + divide(ahead.variance.mean(-1), ahead.mean.var(-1))
        return laws_from_quantiles(scales, mean + (ahead.mean - mean) * widening[:, None] ** 0.5)

    def _recalibrate(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, batch: Batch, rng: np.random.Generator
    ) -> tuple[AgentScales, Networks | None]:
        """Lowers the exploration of continuous actions, and begins afresh if the policy has shrunk the task's scales.

        Random actions from a wide interval, or an unstable plant, can make the warm-up's scales far larger than those
        of a good policy. Networks would then resolve nothing where that policy goes.
        """
        goes_on = batch.discount > 0
        if not goes_on.any():
            return scales, None
        rows = rng.choice(np.flatnonzero(goes_on), _SURVEYED_STEPS)
        survey = partial(_surveyed, self, setting, scales, weights, jax.tree.map(lambda array: array[rows], batch))
        offsets = rng.uniform(-1, 1, (len(rows), setting.action_size)).astype(np.float32)
        unexplored = jax.device_get(survey(0 * offsets))

        def cost_of(spread: Array) -> float:
            return float(unexplored.gain - survey(spread * offsets).gain)

        spread = actor.lowered_spread(scales[actor.SPREAD], cost_of, unexplored.quantiles)
        # The laws are those of the policy with no exploration, so the unit is measured on that policy's rewards.
        rewards = np.where(goes_on, np.resize(unexplored.rewards, len(goes_on)), batch.reward)
        _, measured = self._calibrate(setting, measure_scales(setting, batch._replace(reward=rewards)), batch)
        shrinkage = max(np.median(scales["reach"] / measured["reach"]) ** 2, scales["unit"] / measured["unit"])
        if shrinkage < _STALE_UNIT:
            return scales | {actor.SPREAD: spread}, None
        measured |= actor.output_scales(spread, measured[actor.BIAS])
        networks = self._new_networks(setting, measured, rng)
        return actor.carried_over(scales, weights, measured, networks, batch.observation)


class _Survey(NamedTuple):
    """What the networks predict at some observations, if the actor's actions are moved by ± some offsets.

    Attributes:
        gain: The mean of the laws one step ahead, times the discount's lifetime in steps.
        rewards: The mean reward of a step.
        quantiles: Those of the policy's own laws.
    """

    gain: Float[Array, ""]
    rewards: Float[Array, " batch"]
    quantiles: Float[Array, "batch quantile"]


@partial(jit, static_argnums=(0, 1))
def _surveyed(
    agent: DEICIDE, setting: TaskSetting, scales: AgentScales, weights: Networks, batch: Batch, offsets: Array
) -> _Survey:
    x = batch.observation
    quantiles_at = partial(agent._state_quantiles, setting, scales, weights)
    rates = dynamics_model.discount_rates(scales, batch)

    def mean_and_rewards(offsets: Array) -> tuple[Array, Array]:
        actions = actor.perturbed(setting, actor.actions(setting, scales, weights, x), offsets)
        prediction = dynamics_model.predict(setting, scales, weights, x, actions)
        ahead = looked_ahead(agent.form, quantiles_at, scales, prediction, x, rates, scales["dt"])
        return ahead.mean.mean(), prediction.drift[:, -1] * scales["speed"][-1] * scales["dt"]

    means, rewards = jax.vmap(mean_and_rewards)(jnp.stack([offsets, -offsets]))
    return _Survey(setting.objective.sense * scales["life"] * means.mean(), rewards.mean(0), quantiles_at(x))


def _squared_step(
    step: _Step, particles: Float[Array, "batch quantile"], compared: Float[Array, "batch quantile"], targets: Array
) -> Float[Array, " batch"]:
    """Returns the mean square of the step from `compared` to the targets.

    It is written as a regression, so that its gradient moves the particles along the step.
    """
    moves = step(jax.lax.stop_gradient(compared), jax.lax.stop_gradient(targets))
    return ((particles - jax.lax.stop_gradient(particles + moves)) ** 2).mean(-1)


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
