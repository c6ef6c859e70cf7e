"""Paths under a policy that is being trained, saved at many times.

The model is traced once, with the policy's arrays left open, so other weights compile nothing. The time between two
saves is an *interval*. To explore, a path perturbs its action by a random amount, which it draws anew in each interval.

Some paths may also be *kicked*: at the start of a few intervals their state is moved at random, in the directions of
the noise. They then reach the states near a rare ending, about which a critic would otherwise learn too little.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import Array, namespace
from sdeprob.control.spans import growth_of, span_for
from sdeprob.control.task import ControlTask
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.policy import Override, choices
from sdeprob.problem.priors import Open, is_open
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.scope import unwrapped
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function
from sdeprob.simulation import costs, threefry
from sdeprob.simulation.backends import map_paths
from sdeprob.simulation.engine import Simulation, advance_path, start_path
from sdeprob.simulation.events import events_of
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathMap
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import Origin, PathState, choose
from sdeprob.simulation.time_grid import TimeGrid, shared_pairs
from sdeprob.simulation.time_scales import rates_at, rates_over
from sdeprob.solvers.monte_carlo.saved import observe

# These name the open arrays. No parameter of a model can have such a name.
_LEAF = "<policy {}>"
_LEVELS = "<exploration levels>"
_SPREAD = "<exploration spread>"

_INTERVALS = 128  # of a path, unless it has more dates than that
_LIFETIMES = 5  # of the discount, for which paths are simulated if there is no horizon
_STEPS_PER_TIME_SCALE = 3  # of the drift
_MOST_PAIRS = 16  # of steps in an interval
_SURVEYED_PATHS = 256  # that show the scales of a policy's paths, and when they end
_MOST_SURVEYED = 2**16  # components of those paths' states together, which bounds their memory
_SURVEYED_STATES = 256  # at which the drift's time scale is measured
_FAST_LEVEL = 0.9  # the steps resolve the drift at this share of those states
_KICK_CHANCE = 1 / 8  # in each interval
_EXPLORATION_STREAM = np.uint32(2**29)  # of a path's key, between the streams of dates and those of custom events


class Saves(NamedTuple):
    """What is kept of a path at each save. In `Paths` every array has the first axes `(save, path)`.

    Attributes:
        point: The path after any date at that time, or where it ended.
        ending: As in `PathState`, it is negative while the path goes on.
        noise: The integral of `σ dW` so far.
        before_date: The path at the end of its last step, before any date has acted. It is `None` with no dates.
        was_kicked: Whether the interval that ends here began with a kick.
    """

    point: Point
    ending: Int[Array, "..."]
    noise: Float[Array, "... d"]
    before_date: Point | None
    was_kicked: Bool[Array, "..."]


class Paths(NamedTuple):
    """A batch of paths. The first save is at the start.

    Attributes:
        returns: The whole returns, with Monte Carlo's extrapolation if there is no horizon.
        params: Each path's draws of the uncertain parameters.
        times: The times of the saves.
        pieces: For each save, the piece of the grid that the next interval lies in, or the last piece.
    """

    saves: Saves
    returns: Float[Array, " path"]
    params: dict[str, Array]
    times: Float[Array, " save"]
    pieces: Int[Array, " save"]

    @property
    def weights(self) -> Float[Array, "save path"]:
        """The discount factor at each save, with 0 once the path has ended."""
        return (self.saves.ending < 0) * self.saves.point.discount

    @property
    def occupancy(self) -> Float[Array, "interval path"]:
        """The discounted time that each path spends in each interval, judged at its start."""
        return self.weights[:-1] * (self.times[1:] - self.times[:-1])[:, None]

    @property
    def is_finite(self) -> Bool[Array, " path"]:
        return namespace(self.returns).isfinite(self.returns)

    def visited(self, count: int) -> tuple[Int[np.ndarray, " count"], Int[np.ndarray, " count"]]:
        """Returns the saves and the paths of states that are spread evenly over the `occupancy` of finite paths."""
        occupancy = np.where(self.is_finite, self.occupancy, 0)
        total = np.cumsum(occupancy)
        places = np.searchsorted(total, total[-1] * (np.arange(count) + 0.5) / count)
        return np.divmod(places, occupancy.shape[1])

    def first(self, count: int) -> "Paths":
        """Returns the first so many paths."""
        saves = jax.tree.map(lambda array: array[:, :count], self.saves)
        returns, params = jax.tree.map(lambda array: array[:count], (self.returns, self.params))
        return self._replace(saves=saves, returns=returns, params=params)

    def points(self, index: tuple[Array, Array]) -> Point:
        """Returns the points at these saves of these paths, on a first axis."""
        return jax.tree.map(lambda array: array[index], self.saves.point)


class _Exploring(eqx.Module):
    """The action of a policy whose arrays are open, perturbed by uniform random numbers.

    A continuous action is shifted, with the standard deviation `spread`. A random policy draws one of its actions, by
    the Gumbel-max method, where a `spread` of 1 gives its own probabilities and 0 gives the likeliest action.
    """

    policy: Function
    levels: Open
    spread: Open

    def __call__(self, model: Declaration, point: Point) -> Array:
        policy = jax.tree.map(unwrapped, self.policy, is_leaf=is_open)
        taken = choices(model._with_policy(policy), point)
        levels = self.levels.typical
        if taken.is_random:
            gumbel = -jnp.log(jnp.maximum(-jnp.log(levels), np.finfo(np.float32).eps))
            chosen = jnp.argmax(jnp.log(jnp.stack(taken.shares)) + self.spread.typical * gumbel)
            return jnp.stack(taken.actions)[chosen]
        (action,) = taken.actions
        return action + (self.spread.typical * math.sqrt(12) * (levels - 0.5)).reshape(action.shape)


class _Recorder(Event):
    """Remembers the integral of the noise, and the end of the last step."""

    def initial_memory(self, problem: FullProblem, state: PathState, origin: Origin) -> tuple[Array, Point]:
        return jnp.zeros_like(state.x), state.point(problem)

    def on_step(self, problem: FullProblem, step: Step, memory: Any, origin: Origin) -> tuple[Step, Any]:
        noise, _ = memory
        if problem.noise is not None:
            amplitude = problem.noise.amplitude(problem.confined(step.start))
            noise = noise + problem.noise.apply(amplitude, step.increments.brownian * jnp.sqrt(step.length))
        return step, (noise, step.end)


class _ExploringPath(NamedTuple):
    """This `PathFunction` simulates one path, which draws so many random numbers to explore in each interval."""

    levels: int

    def __call__(self, problem: FullProblem, shared: Any, per_path: Any, number: Array, loops: Loops) -> Any:
        start, kick_size = per_path
        simulation = Simulation(problem, *shared)
        events = (*events_of(problem), _Recorder())
        origin = simulation.noise.origin(problem, start, number)

        def through_interval(carry: tuple[PathState, Array], stop: Array) -> tuple[tuple[PathState, Array], Any]:
            state, done = carry
            streams = _EXPLORATION_STREAM + np.arange(max(self.levels, 1 + problem.motions), dtype=np.uint32)
            bits = threefry.hashed(origin.key_data, stop.astype(np.uint32), streams)
            levels, kick_levels = (threefry.uniform(word).astype(float) for word in bits)
            exploring = origin._replace(params=origin.params | {_LEVELS: levels[: self.levels]})
            state = state._replace(origin=exploring)
            in_step = _in_next_step(simulation, state, done)
            is_kicked = jnp.zeros((), bool)
            if can_be_kicked(problem):
                is_kicked = (kick_size > 0) & (kick_levels[0] < _KICK_CHANCE) & state.is_alive & (stop > done)
                length = simulation.grid.elapsed(2 * stop) - state.elapsed
                increment = (
                    math.sqrt(12) * (kick_levels[1 : 1 + problem.motions] - 0.5) * jnp.sqrt(length / _KICK_CHANCE)
                )
                state = choose(is_kicked, _kicked(in_step, state, kick_size * increment), state)
            # A step reuses the reward from the end of the one before. That has the old perturbation, which has also
            # moved the state, so a critic would credit the state with it.
            fresh_reward = in_step.reward(in_step.confined(state.point(problem)))
            state = state._replace(reward=jnp.where(state.is_alive, fresh_reward, state.reward))
            state, saved = advance_path(
                simulation, state, done, stop, Platen(), partial(_saved, is_kicked), loops, events
            )
            return (state._replace(origin=None), stop), saved

        at_start = (start_path(simulation, origin, events)._replace(origin=None), jnp.int32(0))
        _, (saves, returns) = jax.lax.scan(through_interval, at_start, jnp.asarray(simulation.save_pairs))
        return saves, returns[-1], origin.params


def can_be_kicked(problem: FullProblem) -> bool:
    return problem.noise is not None and bool(problem.absorbers)


def _in_next_step(simulation: Simulation, state: PathState, pairs_done: Array) -> FullProblem:
    """Returns the path's own problem, whose coefficients are read from inside its next step."""
    grid = simulation.grid
    problem = dataclasses.replace(simulation.problem.given(state.origin.params), side_offset=grid.side_offset)
    elapsed, length = grid.step_after(pairs_done)
    return problem.in_step(problem.t0 + elapsed, length)


def _kicked(problem: FullProblem, state: PathState, increment: Float[Array, " motion"]) -> PathState:
    """Returns the path moved by `σ increment`, unless that would take it past a barrier."""
    assert problem.noise is not None
    point = state.point(problem)
    move = problem.noise.apply(problem.noise.amplitude(problem.confined(point)), increment)
    moved = problem.tracking(problem.confined(point._replace(x=point.x + move)))
    is_within = jnp.array([True, *(barrier.excess(moved) < 0 for barrier in problem.barriers)]).all()
    return choose(is_within, state.moved_to(moved), state)


def _saved(was_kicked: Array, problem: FullProblem, state: PathState) -> tuple[Saves, Array]:
    noise, last_end = state.memory[-1]
    saves = Saves(state.point(problem), state.ending, noise, last_end if problem.dated else None, was_kicked)
    return saves, observe(problem, state).value


class Rollouts:
    """Simulates any policy that has the same form as the one that it was made for.

    Attributes:
        span: The time for which paths are simulated.
        drift_rate: The reciprocal of the drift's time scale, on the paths of the policy that `adapt` last saw.
    """

    def __init__(self, task: ControlTask, policy: Function):
        self._task = task
        self._levels = len(task.model.actions) if task.has_listed_actions else math.prod(task.action_shape)
        leaves, structure = jax.tree.flatten(policy)
        opened = jax.tree.unflatten(structure, [Open(leaf, _LEAF.format(index)) for index, leaf in enumerate(leaves)])
        levels = Open(np.full(self._levels, 0.5), _LEVELS)
        exploring = _Exploring(opened, levels, Open(np.zeros(self._levels), _SPREAD))
        self._problem = task.from_its_starts(build_problem(task.model, Override(exploring)))
        self.span = 0.0
        self.adapt(policy)

    @property
    def reads_return(self) -> bool:
        """Whether the policy reads the return or the discount so far."""
        return self._problem.reads("accrued", "discount")

    def adapt(self, policy: Function) -> None:
        """Chooses the span and the time steps for this policy, from a few of its paths."""
        problem = self._under(policy, 0.0)
        rates = rates_at(problem, self._task.start[None])
        self.drift_rate = rates.drift

        def surveyed(span: float) -> Paths:
            self._lay_out(span)
            return self.survey(policy)

        span = span_for(problem, rates, _LIFETIMES, lambda span: float(surveyed(span).weights[-1].mean()))
        paths = surveyed(span)
        points = paths.points(paths.visited(_SURVEYED_STATES))
        states = points.x if points.tracked is None else np.c_[points.x, points.tracked]
        _, drift_rates, _ = rates_over(problem, states)
        self.drift_rate = max(float(np.quantile(drift_rates, _FAST_LEVEL)), rates.drift)
        self._lay_out(span)

    def survey(self, policy: Function, spread: Array | float = 0.0) -> Paths:
        """Returns a few paths, whose noise is the same at each call."""
        count = int(np.clip(_MOST_SURVEYED // len(self._task.start), 2, _SURVEYED_PATHS))
        return self.paths(policy, count, np.random.default_rng(0), spread)

    def returns(
        self, policy: Function, count: int, rng: np.random.Generator, spread: Array | float = 0.0
    ) -> np.ndarray:
        """Gives the `returns` of `paths`, and stores none of their states."""
        return self._simulated(policy, count, rng, spread, 0.0, pick=lambda results: results[1])

    def paths(
        self,
        policy: Function,
        count: int,
        rng: np.random.Generator,
        spread: Array | float = 0.0,
        kicks: Array | float = 0.0,
    ) -> Paths:
        """Returns so many paths. Generators in the same state give the same noise to all policies.

        Args:
            spread: The size of the exploration, as `_Exploring` describes.
            kicks: For each path, the standard deviation that its kicks add over time, as a multiple of the noise's.
        """
        saves, returns, params = self._simulated(policy, count, rng, spread, kicks, pick=lambda results: results)
        return Paths(
            saves=jax.tree.map(lambda array: np.moveaxis(array, -1, 1), saves),
            returns=returns,
            params=jax.tree.map(lambda array: np.moveaxis(array, -1, 0), params),
            times=self._times,
            pieces=self._pieces,
        )

    def _simulated(
        self,
        policy: Function,
        count: int,
        rng: np.random.Generator,
        spread: Array | float,
        kicks: Array | float,
        pick: Callable[[Any], Any],
    ) -> Any:
        """Returns what `pick` chooses from the results of `_ExploringPath`, with the paths on a last axis."""
        forecast = costs.forecast(self._problem, Platen(), count, 2 * int(self._stops[-1]))
        noise = NoiseSource(rng.integers(2**32, size=2, dtype=np.uint32))
        shared = (self.grid, noise, self._stops)
        per_path = (self._task.starts(count, rng), np.full(count, kicks, float))
        job = PathMap(
            _ExploringPath(self._levels), self._under(policy, spread), shared, per_path, count, forecast.seconds, pick
        )
        return map_paths(job, prefers_kernel=forecast.prefers_kernel)

    def _under(self, policy: Function, spread: Array | float) -> FullProblem:
        arrays = {_LEAF.format(index): np.asarray(leaf) for index, leaf in enumerate(jax.tree.leaves(policy))}
        return self._problem.given(arrays | {_SPREAD: np.full(self._levels, np.ravel(spread), float)})

    def _lay_out(self, span: float) -> None:
        """Makes the grid. Finer steps only put more pairs in each interval, and so compile nothing."""
        problem = self._task.timed
        growth = growth_of(problem)
        if span != self.span:
            end = problem.t0 + span if problem.horizon is None else problem.horizon
            self.timeline: Timeline = find_timeline(problem, end, self._task.start[None])
        self.span = span
        intervals = shared_pairs(self.timeline, _INTERVALS, growth)
        wanted_pairs = _STEPS_PER_TIME_SCALE * self.drift_rate * span / 2
        pairs = int(np.clip(np.ceil(wanted_pairs / intervals.sum()), 1, _MOST_PAIRS))
        self._stops = pairs * np.arange(intervals.sum() + 1).astype(np.int32)
        if self.timeline.side_offset:
            self.grid = TimeGrid.of(self.timeline, pairs * intervals, growth)
        else:
            self.grid = TimeGrid.graded(span, 2 * self._stops[-1], growth)
        self._pieces = np.broadcast_to(self.grid.piece(2 * self._stops), self._stops.shape)
        self._times = problem.t0 + self.grid.elapsed(2 * self._stops)
