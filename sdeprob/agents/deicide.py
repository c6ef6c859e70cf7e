"""DEICIDE, corrected so that the spread comes from the dynamics. docs/agents.md has the method."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, middle_levels
from sdeprob._runtime.networks import rising
from sdeprob.agents import dynamics_model, torso
from sdeprob.agents.base import Agent
from sdeprob.agents.learner import Networks
from sdeprob.agents.quantiles import laws_of
from sdeprob.agents.replay import Batch
from sdeprob.agents.setting import Scales, Setting
from sdeprob.agents.stein import stein_step
from sdeprob.laws.quantiles import QuantileFunction

_AHEAD = "hop"  # the name in files of the time that a target looks ahead
_MOST_MODELLED = 32  # components of an observation
# the last two in the observations' spread
_AHEAD_LIVES = 0.04
_AHEAD_DRIFT = 0.1
_AHEAD_NOISE = 0.25
# in the unit of returns
_FIRST_SPREAD = 0.3
_ADVANTAGE = 0.1

Law = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class DEICIDE(Agent):
    """Continuous-time distributional learning (Wiltzer, 2021). It keeps learning as steps shrink.

    A Stein step moves each state's quantiles towards a target that looks a fixed time ahead, and the
    network is regressed onto them in W₂. An action's law is the state's plus a difference, which
    scales as the step in its mean, and as the step's square root in its shape.

    Args:
        quantiles: Their number.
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

    def _check_setting(self, setting: Setting) -> None:
        if self.form == "generator" and not _can_model(setting):
            raise ValueError(
                f"form='generator' needs observations that are up to {_MOST_MODELLED} real numbers: use 'differences'."
            )

    def _adapted(self, setting: Setting, scales: Scales, batch: Batch) -> tuple[Setting, Scales]:
        if _can_model(setting) and (batch.factor > 0).any():  # if every step terminates, there is no motion to model
            sizes = dynamics_model.model_scales(batch)
            speed, noise = (np.max(sizes[name][:-1] / scales["reach"].ravel()) for name in ("speed", "noise"))
            ahead = min(_AHEAD_LIVES * scales["life"] * scales["dt"], _AHEAD_DRIFT / speed, (_AHEAD_NOISE / noise) ** 2)
            if self.form == "generator" or ahead > 2 * scales["dt"]:
                return setting._replace(uses_model=True), scales | sizes | {_AHEAD: max(ahead, scales["dt"])}
        return super()._adapted(setting, scales | {_AHEAD: scales["dt"]}, batch)

    def _new_networks(self, setting: Setting, scales: Scales, rng: np.random.Generator) -> Networks:
        count = self.quantiles + 1
        sizes = {"law": count, "actions": setting.actions * count}
        weights = {name: torso.new_network(setting, self.width, size, rng) for name, size in sizes.items()}
        return weights | (dynamics_model.new_networks(setting, self.width, rng) if setting.uses_model else {})

    def _state_law(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> Array:
        outputs = torso.outputs(setting, scales, weights["law"], observations)
        return outputs[:, :1] + rising(outputs[:, 1:], _FIRST_SPREAD * ndtri(middle_levels(self.quantiles)))

    def _differences(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> Array:
        """`[row, action, ...]`: what the action adds to the mean in a transition, and then to the shape."""
        outputs = torso.outputs(setting, scales, weights["actions"], observations) * _ADVANTAGE
        return outputs.reshape(len(outputs), setting.actions, -1)

    def _values(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> Array:
        return self._differences(setting, scales, weights, observations)[..., 0]

    def _laws(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> QuantileFunction:
        differences = self._differences(setting, scales, weights, observations)
        particles = self._state_law(setting, scales, weights, observations)[:, None] + _in_a_step(scales, differences)
        return laws_of(scales, particles)

    def _loss(
        self, setting: Setting, scales: Scales, weights: Networks, lagging: Networks, batch: Batch, endings: Any
    ) -> Array:
        later = partial(self._state_law, setting, scales, lagging)
        regressed = partial(self._regressed, setting, scales, weights)
        if not setting.uses_model:
            return regressed(batch, (batch.gain / scales["unit"] + batch.factor * later(batch.later).T).T)
        batch = batch._replace(weight=batch.weight * (batch.factor > 0))
        model = dynamics_model.predicted(setting, scales, weights, batch)
        targets = self._modelled_targets(later, scales, jax.lax.stop_gradient(model), batch)
        # A transition holds many steps, and so as many chances to end.
        endings = endings._replace(weight=endings.weight * scales[_AHEAD] / scales["dt"])
        ended = regressed(endings, endings.gain[:, None] / scales["unit"], is_one_step=True)
        unlikely = (batch.weight * dynamics_model.negative_log_likelihood(model, scales, batch)).mean()
        return regressed(batch, targets) + ended + (unlikely - jax.lax.stop_gradient(unlikely))

    def _regressed(
        self,
        setting: Setting,
        scales: Scales,
        weights: Networks,
        batch: Batch,
        targets: Array,
        is_one_step: bool = False,
    ) -> Array:
        """The squared W₂ from the action's law over a transition to its particles after a Stein step."""
        state_law = self._state_law(setting, scales, weights, batch.observation)
        differences = self._differences(setting, scales, weights, batch.observation)
        best = torso.of_action(differences, differences[..., 0].argmax(-1) if setting.is_control else batch.preferred)
        change = _in_a_step(scales, torso.of_action(differences, batch.action) - best)
        if setting.is_control:  # no action can pass the best, so lucky draws of the others would lift the state's law
            is_best = (batch.action == differences[..., 0].argmax(-1))[:, None]
            state_law = jnp.where(is_best, state_law, jax.lax.stop_gradient(state_law))
        particles = state_law + change * scales[_AHEAD] / scales["dt"]
        step = stein_step(*jax.lax.stop_gradient((state_law + change if is_one_step else particles, targets)))
        misses = (particles - jax.lax.stop_gradient(particles + step)) ** 2
        # The policy's own action must add nothing to the state's law.
        return (batch.weight * (misses.mean(-1) + (best**2).mean(-1) + best[:, 0] ** 2)).mean() / 2

    def _modelled_targets(self, law: Law, scales: Scales, model: dynamics_model.Prediction, batch: Batch) -> Array:
        """Each particle after a transition, less and plus the noise that the transition gives it."""
        ahead = scales[_AHEAD]
        x = batch.observation
        steps = ahead / jnp.maximum(batch.dt, 1e-3 * scales["dt"])
        factor = (batch.factor**steps)[:, None]
        rate = scales["speed"][-1] * model.drift[:, -1] / scales["unit"]
        move = (ahead * scales["speed"] * model.drift)[:, :-1].reshape(x.shape)
        loading = jnp.sqrt(ahead) * scales["noise"][:, None] * model.loading
        increments = jnp.moveaxis(loading, -1, 0)  # [motion, row, component]
        advanced = _by_generator if self.form == "generator" else _by_differences
        mean, slopes = advanced(law, x, move, increments[:-1, :, :-1].reshape(-1, *x.shape))
        paid = increments[..., -1:] / scales["unit"]
        deviation = jnp.sqrt(((factor * slopes + paid[:-1]) ** 2).sum(0) + paid[-1] ** 2)
        centre = ahead * rate[:, None] * (1 + factor) / (1 + batch.factor[:, None]) + factor * mean
        return jnp.concatenate([centre - deviation, centre + deviation], -1)


def _can_model(setting: Setting) -> bool:
    return setting.dtype == "float32" and setting.size <= _MOST_MODELLED


def _in_a_step(scales: Scales, differences: Array) -> Array:
    share = scales["dt"] / scales[_AHEAD]
    shape = differences[..., 1:]
    return share * differences[..., :1] + jnp.sqrt(share) * (shape - shape.mean(-1, keepdims=True))


def _by_generator(law: Law, x: Array, move: Array, increments: Array) -> tuple[Array, Array]:
    """Each quantile's mean ahead, and its change along each increment. The drift's second order keeps it stable."""

    def along(direction: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda x: jax.jvp(law, (x,), (direction,))[1], (x,), (direction,))

    slopes, curvatures = jax.vmap(along)(jnp.concatenate([move[None], increments]))
    return law(x) + slopes[0] + curvatures.sum(0) / 2, slopes[1:]


def _by_differences(law: Law, x: Array, move: Array, increments: Array) -> tuple[Array, Array]:
    values = jax.vmap(law)(x + move + jnp.concatenate([0 * increments[:1], increments, -increments]))
    up, down = jnp.split(values[1:], 2)
    return values[0] + ((up + down) / 2 - values[0]).sum(0), (up - down) / 2
