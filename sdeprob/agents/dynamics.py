"""A model as an environment's two pure functions, which a training loop can compile."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, renewed
from sdeprob.errors import ModelError
from sdeprob.paths.barriers import Luck
from sdeprob.paths.kernel import hop
from sdeprob.paths.pace import pace_of
from sdeprob.paths.walker import Reading, terminal_payment
from sdeprob.problem import priors
from sdeprob.problem.actions import Interval
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.policy import Steering, choices
from sdeprob.problem.problem import Problem
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import is_distribution

_FORGOTTEN = 1e-4  # an episode is truncated once its discount falls below this
_MOST_SUBSTEPS = 2**16


class Episode(NamedTuple):
    x: Array
    elapsed: Array
    discount: Array
    params: dict[str, Array]


class Outcome(NamedTuple):
    reward: Array  # discounted to the start of the step
    discount: Array
    dt: Array
    terminated: Array
    truncated: Array


class Dynamics(eqx.Module):
    problem: Problem  # with the action open
    actions: Array | None  # if they are listed
    dt: Any
    region: Array  # of the starts
    until: Array
    pairs: Array  # of substeps in a step
    action_shape: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, model: Declaration, dt: Any, region: np.ndarray, until: float, substeps: int | None) -> "Dynamics":
        """In JAX's current precision."""
        (model, dt, region), steering, example = renewed((model, dt, region)), None, 0.0
        if model.actions is not None:
            unsteered = eqx.tree_at(lambda model: model.policy, model, None, is_leaf=lambda node: node is None)
            example = choices(unsteered, Point(model.t0, region.mean(0))).actions[0]
            steering = Steering(priors.Open(np.asarray(example, float), "action"))
        problem = build_problem(model, steering)
        if problem.reads("accrued", "discount"):
            raise ModelError("The policy reads accrued or discount, which an observation lacks: give actions=.")
        if substeps is None:
            pace = max(pace_of(problem, np.linspace(region[0], region[1], 5)[1:-1]))
            is_rough = problem.noise is not None and (problem.absorbers or problem.noise.amplitude.reads("x"))
            substeps = max(math.ceil(20 * pace * typical_step(dt)), 4 if is_rough else 2)
        if substeps > _MOST_SUBSTEPS:
            raise ValueError(f"A step would take {substeps} substeps, and the limit is {_MOST_SUBSTEPS}: lower dt.")
        listed = None if isinstance(model.actions, Interval) else model.actions
        return cls(problem, listed, dt, region, np.asarray(until), np.asarray(-(-substeps // 2)), np.shape(example))

    def reset(self, key: Array) -> Episode:
        start_key, params_key = jax.random.split(key)
        low, high = self.region
        x = low + (high - low) * jax.random.uniform(start_key, low.shape)
        params = priors.drawn(self.problem.priors, jax.random.key_data(params_key))
        return Episode(x, jnp.zeros(()), jnp.ones(()), params)

    def observed(self, episode: Episode) -> Array:
        """The flat state, and then the time if anything depends on it."""
        return jnp.hstack([episode.x, *[self.problem.t0 + episode.elapsed] * self.problem.is_timed]).astype(np.float32)

    def step(self, episode: Episode, action: Array, key: Array) -> tuple[Episode, Outcome]:
        dt_key, walk_key = jax.random.split(key)
        dt = self.dt.sample(dt_key) if is_distribution(self.dt) else self.dt
        action = action if self.actions is None else jnp.asarray(self.actions)[action]
        problem = dataclasses.replace(self.problem.given({**episode.params, "action": action}), priors={})
        left = jnp.inf if problem.horizon is None else problem.horizon - problem.t0 - episode.elapsed
        # Sums of steps are rounded, and must not leave a sliver before the end.
        is_last = left <= 1.01 * dt
        length, start = jnp.where(is_last, left, dt), problem.t0 + episode.elapsed
        only = (episode.x[None], np.zeros(1, np.uint32))
        seen = hop(problem.restarted(start), length, self.pairs, walk_key, *only, _observe)
        point, is_absorbed, final = jax.tree.map(lambda array: array[0], seen)
        length, terminated = jnp.where(is_absorbed, point.t - start, length), is_absorbed | is_last
        after = episode._replace(
            x=point.x, elapsed=episode.elapsed + length, discount=episode.discount * point.discount
        )
        is_late = (after.elapsed + 0.01 * dt >= self.until) | ((after.discount < _FORGOTTEN) & (self.until == jnp.inf))
        reward = point.accrued + jnp.where(is_last, final, 0)
        truncated = is_late & ~terminated & ((problem.horizon is None) | (self.until < jnp.inf))
        return after, Outcome(reward, point.discount, length, terminated, truncated)


def typical_step(dt: Any) -> float:
    if not is_distribution(dt):
        return float(dt)
    draws = np.asarray(dt.sample(jax.random.key(0), (1024,)))
    if draws.ndim > 1 or not (np.isfinite(draws).all() and draws.min() > 0):
        raise ValueError("dt is a distribution that must give one positive number, such as Exponential(100.0).")
    return float(draws.mean())


def _observe(problem: Problem, reading: Reading, start: Array, luck: Luck) -> tuple[Point, Array, Array]:
    return problem.floored(reading.point), reading.absorber >= 0, terminal_payment(problem, reading, luck)
