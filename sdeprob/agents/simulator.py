"""A model as an environment's two pure functions, which a training loop can compile."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, renewed
from sdeprob.errors import ModelError, warn
from sdeprob.problem import priors
from sdeprob.problem.actions import Interval
from sdeprob.problem.build import build_problem
from sdeprob.problem.dates import MOST_DATES
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.policy import Override, choices
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import is_distribution
from sdeprob.simulation.engine import transition
from sdeprob.simulation.state import PathState, terminal_payment
from sdeprob.simulation.time_scales import rates_at
from sdeprob.simulation.traced_grids import Windows

_FORGOTTEN = 1e-4  # an episode is truncated once its discount falls below this
_MOST_SUBSTEPS = 2**16
_LONGEST_EPISODE = 10_000  # in steps, if it has breakpoints and nothing else ends it
_LONGEST_DRAW = 16  # of a random step, over its mean, that is sure to hold its breakpoints
_SLACK = 1e-3  # of a step: sums of steps are rounded, and must still meet a date


class Episode(NamedTuple):
    x: Array  # flat, with any running extremes
    elapsed: Array
    discount: Array
    params: dict[str, Array]


class Outcome(NamedTuple):
    reward: Array  # discounted to the start of the step
    discount: Array
    dt: Array
    terminated: Array
    truncated: Array


class Simulator(eqx.Module):
    problem: FullProblem  # with the action open
    actions: Array | None  # if they are listed
    dt: Any
    region: Array  # of the starts
    until: Array
    pairs: Array  # of substeps in a step
    windows: Windows
    known: Array  # the time up to which the windows hold
    action_shape: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, model: Declaration, dt: Any, region: np.ndarray, until: float, substeps: int | None) -> "Simulator":
        """In JAX's current precision."""
        typical_step(dt)
        (model, dt, region) = renewed((model, dt, region))
        override = None
        example = 0.0
        if model.actions is not None:
            uncontrolled = eqx.tree_at(lambda model: model.policy, model, None, is_leaf=lambda node: node is None)
            centre = Point(model.t0, region.mean(0), tracked=np.zeros(len(model.track)))
            example = choices(uncontrolled, centre).actions[0]
            override = Override(priors.Open(np.asarray(example, float), "action"))
        problem = build_problem(model, override)
        if problem.reads("accrued", "discount"):
            raise ModelError("The policy reads accrued or discount, which an observation lacks: give actions=.")
        rates = rates_at(problem, np.linspace(region[0], region[1], 5)[1:-1])
        if substeps is None:
            is_rough = problem.noise is not None and (problem.absorbers or problem.noise.amplitude.reads("x"))
            substeps = max(math.ceil(20 * max(rates) * typical_step(dt)), 4 if is_rough else 2)
        if substeps > _MOST_SUBSTEPS:
            raise ValueError(f"A step would take {substeps} substeps, and the limit is {_MOST_SUBSTEPS}: lower dt.")
        listed = None if isinstance(model.actions, Interval) else model.actions
        (windows, known) = _windows(problem, region, dt, until, rates.discount)
        pairs = np.asarray(-(-substeps // 2))
        return cls(problem, listed, dt, region, np.asarray(until), pairs, windows, np.asarray(known), np.shape(example))

    def reset(self, key: Array) -> Episode:
        start_key, params_key = jax.random.split(key)
        low, high = self.region
        x = low + (high - low) * jax.random.uniform(start_key, low.shape)
        params = priors.drawn(self.problem.priors, jax.random.key_data(params_key))
        return Episode(self.problem.given(params).point(self.problem.t0, x).flat, jnp.zeros(()), jnp.ones(()), params)

    def observed(self, episode: Episode) -> Array:
        """The flat state, and then the time if anything depends on it."""
        return jnp.hstack([episode.x, *[self.problem.t0 + episode.elapsed] * self.problem.is_timed]).astype(np.float32)

    def step(self, episode: Episode, action: Array, key: Array) -> tuple[Episode, Outcome]:
        dt_key, path_key = jax.random.split(key)
        dt = self.dt.sample(dt_key) if is_distribution(self.dt) else self.dt
        action = action if self.actions is None else jnp.asarray(self.actions)[action]
        problem = dataclasses.replace(self.problem.given({**episode.params, "action": action}), priors={})
        span = jnp.inf if problem.horizon is None else problem.horizon - problem.t0
        left = span - episode.elapsed
        # Sums of steps are rounded, and must not leave a sliver before the end.
        is_last = left <= 1.01 * dt
        wanted = jnp.where(is_last, span, episode.elapsed + dt)
        end = self.windows.reach(episode.elapsed, wanted, _SLACK * dt)
        is_last, length = is_last & (end >= wanted), jnp.where(is_last, left, dt) + (end - wanted)
        grid = self.windows.grid(episode.elapsed, end, length, self.pairs)
        only = np.zeros(1, np.uint32)
        saved = transition(
            problem.restarted(problem.t0 + episode.elapsed), grid, path_key, episode.x[None], only, _observe
        )
        point, lived, is_absorbed, final = jax.tree.map(lambda array: array[0], saved)
        length = jnp.where(is_absorbed, lived, length)
        terminated = is_absorbed | is_last
        elapsed = jnp.where(is_absorbed, episode.elapsed + lived, end)
        after = episode._replace(
            x=problem.layout.wrapped(point.flat), elapsed=elapsed, discount=episode.discount * point.discount
        )
        is_late = (after.elapsed + 0.01 * dt >= self.until) | ((after.discount < _FORGOTTEN) & (self.until == jnp.inf))
        is_late |= after.elapsed >= self.known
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


def _windows(problem: FullProblem, region: np.ndarray, dt: Any, until: float, discount: float) -> tuple[Windows, float]:
    """And the time up to which they know the breakpoints, past which an episode cannot go."""
    step = typical_step(dt)
    span = np.inf if problem.horizon is None else float(problem.horizon - problem.t0)
    if min(span, until) == np.inf:
        is_steady = discount > 0 and problem.has_constant_discount
        periods = [0.9 * MOST_DATES * float(one.every) for one in problem.schedules if one.every is not None]
        until = min([-math.log(_FORGOTTEN) / discount + step if is_steady else _LONGEST_EPISODE * step, *periods])
    longest = step * (_LONGEST_DRAW if is_distribution(dt) else 1.02)
    timeline = find_timeline(
        problem, problem.horizon if span <= until + longest else problem.t0 + until + longest, region
    )
    if timeline.warning:
        warn(timeline.warning)
    return Windows.of(timeline, longest), until if timeline.pieces > 1 or problem.schedules else np.inf


def _observe(problem: FullProblem, state: PathState) -> tuple[Point, Array, Array, Array]:
    return problem.floored(state.point(problem)), state.elapsed, ~state.is_alive, terminal_payment(problem, state)
