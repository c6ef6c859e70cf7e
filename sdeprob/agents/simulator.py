"""A model as an environment's two pure functions, `reset` and `step`, which a training loop can compile."""

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypedDict

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from sdeprob._runtime.arrays import Array, renewed
from sdeprob.errors import ModelError, warn
from sdeprob.problem import priors
from sdeprob.problem.actions import Interval
from sdeprob.problem.build import build_problem, builder_of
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

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

StepLength: TypeAlias = "Array | Distribution"  # one number, or a law from which each step's length is drawn

_NEGLIGIBLE_DISCOUNT = 1e-4  # by default, an episode is truncated once its discount falls below this
_LONGEST_EPISODE = 10_000  # steps, if the model has breakpoints and nothing else ends an episode
_SHARE_OF_MOST_DATES = 0.9  # an episode with no end is truncated before a schedule passes this share of its limit

_SUBSTEPS_PER_TIME_SCALE = 20  # by default, within the shortest time scale of the discount, the drift and the jumps
_LEAST_SUBSTEPS = 2  # in a step, by default
_LEAST_ROUGH_SUBSTEPS = 4  # the same, where noise depends on the state or can carry it across an absorbing boundary
_MOST_SUBSTEPS = 2**16  # in a step

# Sums of steps are rounded, so comparisons of times need some slack.
_DATE_SLACK = 1e-3  # of a step; one that would end so little before a date ends on it
_END_SLACK = 0.01  # of a step; one that would end so little before the horizon or `until` is the last
_LONGEST_FIXED_STEP = 1.02  # in steps, which leaves room for both slacks
_LONGEST_RANDOM_STEP = 16  # mean steps; a longer draw may be cut short if it holds many breakpoints
_DRAWS_FOR_THE_MEAN = 1024  # of a random step


class EnvArguments(TypedDict):
    """The checked arguments of `Model.to_gymnasium`, as `Simulator.of` takes them."""

    model: Declaration
    dt: StepLength
    region: Float[np.ndarray, "2 d"]
    until: float
    substeps: int | None


class Episode(NamedTuple):
    """The state of an episode between two steps. Checkpoints hold these fields by name."""

    x: Float[Array, " d"]  # the flat state, followed by any running extremes
    elapsed: Float[Array, ""]  # the time since the episode began
    discount: Float[Array, ""]  # the product of the steps' discounts so far
    params: dict[str, Array]  # this episode's draw of the uncertain parameters


class StepOutcome(NamedTuple):
    """What one step gives, beside the next state."""

    reward: Float[Array, ""]  # discounted to the start of the step
    discount: Float[Array, ""]  # across the step
    dt: Float[Array, ""]  # the step's actual length
    terminated: Bool[Array, ""]  # by absorption, or at the horizon
    truncated: Bool[Array, ""]  # by a time limit that is not part of the model


class Simulator(eqx.Module):
    """A model that is advanced one step at a time, with the action held constant over each step.

    Attributes:
        problem: The traced model, in which the action is a parameter named "action" that each step supplies.
        actions: The actions' values, if the model lists them.
        dt: The length of a step.
        region: The lowest and the highest corner of the box in which episodes start.
        until: The time after which an episode is truncated, which may be infinite.
        substep_pairs: The least number of pairs of the integrator's substeps in a step.
        windows: The model's breakpoints, from which each step's time grid is cut. They are its dates, and its switches:
            the times at which a coefficient changes its branch, as `where(t < 1, a, b)` does at 1.
        windows_end: The time up to which `windows` holds every breakpoint. No episode goes on beyond it.
        action_shape: The shape of one action's value.
    """

    problem: FullProblem
    actions: Array | None
    dt: StepLength
    region: Float[Array, "2 d"]
    until: Float[Array, ""]
    substep_pairs: Int[Array, ""]
    windows: Windows
    windows_end: Float[Array, ""]
    action_shape: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(
        cls, model: Declaration, dt: StepLength, region: Float[np.ndarray, "2 d"], until: float, substeps: int | None
    ) -> "Simulator":
        """Traces the model in JAX's current precision, and returns its simulator."""
        # One model is traced in float64 for `ModelEnv` and in float32 for training, and JAX must not reuse a cast.
        model, dt, region = renewed((model, dt, region))
        mean_dt = _mean_step(dt)
        override = open_action(model, region)
        problem = build_problem(model, override)
        action_shape = () if override is None else override.action.typical.shape
        if problem.reads("accrued", "discount"):
            raise ModelError("The policy reads accrued or discount, which an observation lacks: give actions=.")

        # The model's time scales are measured at the quartiles of the region's diagonal.
        rates = rates_at(problem, np.linspace(region[0], region[1], 5)[1:-1])
        if substeps is None:
            substeps = _default_substeps(problem, max(rates.discount, rates.drift, rates.jumps), mean_dt)
        if substeps > _MOST_SUBSTEPS:
            raise ValueError(f"A step would take {substeps} substeps, and the limit is {_MOST_SUBSTEPS}: lower dt.")

        longest_step = mean_dt * (_LONGEST_RANDOM_STEP if is_distribution(dt) else _LONGEST_FIXED_STEP)
        time_limit = _time_limit(problem, until, mean_dt, rates.discount)
        windows, windows_end = _breakpoint_windows(problem, region, time_limit, longest_step)
        return cls(
            problem=problem,
            actions=None if isinstance(model.actions, Interval) else model.actions,
            dt=dt,
            region=region,
            until=np.asarray(until),
            substep_pairs=np.asarray(math.ceil(substeps / 2)),
            windows=windows,
            windows_end=np.asarray(windows_end),
            action_shape=action_shape,
        )

    def reset(self, key: PRNGKeyArray) -> Episode:
        """Returns a new episode, with a start drawn uniformly from the region and its own draw of the parameters."""
        start_key, params_key = jax.random.split(key)
        low, high = self.region
        x = low + (high - low) * jax.random.uniform(start_key, low.shape)
        params = priors.drawn(self.problem.priors, jax.random.key_data(params_key))
        start = self.problem.given(params).point(self.problem.t0, x)
        return Episode(start.flat, elapsed=jnp.zeros(()), discount=jnp.ones(()), params=params)

    def observation(self, episode: Episode) -> Float[jax.Array, " component"]:
        """Returns what an agent sees: the flat state, and then the time if anything depends on it."""
        parts = [episode.x]
        if self.problem.is_timed:
            parts.append(self.problem.t0 + episode.elapsed)
        return jnp.hstack(parts).astype(np.float32)

    def step(self, episode: Episode, action: Array, key: PRNGKeyArray) -> tuple[Episode, StepOutcome]:
        """Simulates one step, and returns the episode after it and its outcome.

        `action` is an index if the model lists its actions, and otherwise the action's value.
        """
        dt_key, path_key = jax.random.split(key)
        dt = _draw_step(self.dt, dt_key)
        if self.actions is not None:
            action = jnp.asarray(self.actions)[action]
        # The episode has drawn its parameters already, so the path must not draw them again.
        problem = dataclasses.replace(self.problem.given({**episode.params, "action": action}), priors={})

        end, length, reaches_horizon = self._step_extent(episode.elapsed, dt)
        grid = self.windows.grid(episode.elapsed, end, length, self.substep_pairs)
        restarted = problem.restarted(problem.t0 + episode.elapsed)
        path_numbers = np.zeros(1, np.uint32)  # a batch of one path
        path_ends = transition(restarted, grid, path_key, episode.x[None], path_numbers, _observe_path_end)
        point, time_alive, is_absorbed, terminal_reward = jax.tree.map(lambda array: array[0], path_ends)

        # Absorption ends the step at its own time.
        length = jnp.where(is_absorbed, time_alive, length)
        after = episode._replace(
            x=problem.layout.wrapped(point.flat),
            elapsed=jnp.where(is_absorbed, episode.elapsed + time_alive, end),
            discount=episode.discount * point.discount,
        )
        # Each step's path starts with nothing accrued and a discount of 1, so both belong to this step alone.
        reward = point.accrued + jnp.where(reaches_horizon, terminal_reward, 0)
        terminated = is_absorbed | reaches_horizon
        truncated = self._is_out_of_time(after, dt) & ~terminated
        return after, StepOutcome(reward, point.discount, length, terminated, truncated)

    def _step_extent(self, elapsed: Array, dt: Array) -> tuple[Array, Array, Array]:
        """Returns when a step of about `dt` from `elapsed` ends, its length, and whether it reaches the horizon.

        The length is not found as the end less the start, which would round it as coarsely as `elapsed`.
        """
        span = jnp.inf if self.problem.horizon is None else self.problem.horizon - self.problem.t0
        time_left = span - elapsed
        # Sums of steps are rounded, and must not leave a sliver before the horizon.
        is_last = time_left <= (1 + _END_SLACK) * dt
        planned_end = jnp.where(is_last, span, elapsed + dt)
        planned_length = jnp.where(is_last, time_left, dt)

        # The end moves to a date that it would just miss, or earlier if the step would hold too many breakpoints.
        end = self.windows.reach(elapsed, planned_end, _DATE_SLACK * dt)
        # A last step that was cut short has not reached the horizon.
        return end, planned_length + (end - planned_end), is_last & (end >= planned_end)

    def _is_out_of_time(self, episode: Episode, dt: Array) -> Array:
        """Returns whether an episode is due to be truncated. With a horizon, that happens only if `until` was given.

        There are three causes: `until` has passed; no `until` was given, and the discount has become negligible; or the
        episode has reached the time beyond which its breakpoints are not known.
        """
        is_past_until = episode.elapsed + _END_SLACK * dt >= self.until
        has_faded = (episode.discount < _NEGLIGIBLE_DISCOUNT) & (self.until == jnp.inf)
        is_past_windows = episode.elapsed >= self.windows_end
        may_be_truncated = (self.problem.horizon is None) | (self.until < jnp.inf)
        return (is_past_until | has_faded | is_past_windows) & may_be_truncated


def _draw_step(dt: StepLength, key: PRNGKeyArray) -> Array:
    """Returns the length of one step, which is drawn if `dt` is a distribution."""
    return dt if isinstance(dt, Array) else dt.sample(key)


def _mean_step(dt: StepLength) -> float:
    """Returns the mean length of a step. That of a distribution is estimated from draws, which are checked too."""
    if isinstance(dt, Array):
        return float(dt)
    draws = np.asarray(dt.sample(jax.random.key(0), (_DRAWS_FOR_THE_MEAN,)))
    if draws.ndim > 1 or not (np.isfinite(draws).all() and draws.min() > 0):
        raise ValueError("dt is a distribution that must give one positive number, such as Exponential(100.0).")
    return float(draws.mean())


def open_action(model: Declaration, region: Float[np.ndarray, "2 d"]) -> Override | None:
    """Returns the override that puts a parameter named "action" in place of the policy, if the model has actions.

    The model is then traced once, and each step supplies the agent's action as that parameter's value. The first of the
    model's actions at the region's centre serves as the example that tracing needs.
    """
    if model.actions is None:
        return None
    uncontrolled = model._with_policy(None)
    centre = Point(model.t0, region.mean(0), tracked=np.zeros(len(model.track)))
    example_action = np.asarray(choices(builder_of(uncontrolled).model, centre).actions[0], float)
    return Override(priors.Open(example_action, "action"))


def _default_substeps(problem: FullProblem, fastest_rate: float, mean_dt: float) -> int:
    """Returns enough of the integrator's substeps in a step to resolve the shortest time scale, `1 / fastest_rate`."""
    is_rough = problem.noise is not None and (bool(problem.absorbers) or problem.noise.amplitude.reads("x"))
    least = _LEAST_ROUGH_SUBSTEPS if is_rough else _LEAST_SUBSTEPS
    return max(math.ceil(_SUBSTEPS_PER_TIME_SCALE * fastest_rate * mean_dt), least)


def _time_limit(problem: FullProblem, until: float, mean_dt: float, discount_rate: float) -> float:
    """Returns the time for which an episode's breakpoints must be known, unless the horizon comes sooner.

    That is `until`, which is infinite if only a horizon was given. With neither, it is one step after a constant
    discount becomes negligible, which is when `Simulator._is_out_of_time` ends the episode anyway. Any other discount
    gives no such time in advance, so a fixed number of steps serves. These two limits are shortened if a periodic
    schedule would have too many dates.
    """
    if min(_time_to_horizon(problem), until) < np.inf:
        return until
    if discount_rate > 0 and problem.has_constant_discount:
        limit = -math.log(_NEGLIGIBLE_DISCOUNT) / discount_rate + mean_dt
    else:
        limit = _LONGEST_EPISODE * mean_dt
    for schedule in problem.schedules:
        if schedule.every is not None:
            limit = min(limit, _SHARE_OF_MOST_DATES * MOST_DATES * float(schedule.every))
    return limit


def _breakpoint_windows(
    problem: FullProblem, region: Float[np.ndarray, "2 d"], time_limit: float, longest_step: float
) -> tuple[Windows, float]:
    """Returns the breakpoints up to one step beyond the time limit, and the time past which an episode cannot go.

    That time is infinite if the model has no breakpoints.

    The further step is needed because a step that begins just before the limit ends after it.
    """
    if problem.horizon is not None and _time_to_horizon(problem) <= time_limit + longest_step:
        end = problem.horizon
    else:
        end = problem.t0 + time_limit + longest_step
    timeline = find_timeline(problem, end, region)
    if timeline.warning:
        warn(timeline.warning)
    has_breakpoints = timeline.pieces > 1 or bool(problem.schedules)
    return Windows.of(timeline, longest_step), time_limit if has_breakpoints else np.inf


def _time_to_horizon(problem: FullProblem) -> float:
    return np.inf if problem.horizon is None else float(problem.horizon - problem.t0)


def _observe_path_end(problem: FullProblem, state: PathState) -> tuple[Point, Array, Array, Array]:
    """Returns a path's last point, how long it lived, whether it was absorbed, and what a horizon there would pay."""
    return problem.floored(state.point(problem)), state.elapsed, ~state.is_alive, terminal_payment(problem, state)
