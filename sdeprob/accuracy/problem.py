"""`Problem`: a model as a user's solver sees it.

It is a small public view of `FullProblem`, whose functions take a time and a flat state, and check their shapes.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray, ScalarLike

from sdeprob._runtime.arrays import Array, ArrayLike, as_key_data, is_traced, positive_number, whole_number
from sdeprob._runtime.compiling import jit
from sdeprob.accuracy.refinement import Measured
from sdeprob.accuracy.save_times import accurate_steps
from sdeprob.accuracy.solution import Task
from sdeprob.problem.events import refuse_custom_events
from sdeprob.problem.generator import apply_generator, require_markov
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.problem.tracing import Point
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import simulate_traced
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.simulation.time_grid import TimeGrid, piece_weights
from sdeprob.simulation.time_scales import rates_at
from sdeprob.simulation.traced_grids import grid_at_run_time

State = Float[Array, " d"]

_STEP_SHARE = 0.2  # of the tolerance, that the error of the steps which `simulate` chooses may take
_PILOT_LIFETIMES = 2  # multiples of `1 / β`, over which those steps are checked if there is no horizon
_PILOT_CHECKS = 4  # the number of evenly spaced times at which they are checked
_DURATION_ROUNDING = 1e-9  # of a transition's duration: an end that is so near to the horizon is taken to be on it


class Transition(NamedTuple):
    """Where the paths of `Problem.simulate` have ended, and what they were paid on the way.

    Attributes:
        states: The flat state at the end of each path.
        rewards: All that the path was paid, discounted to its start.
        discounts: The discount factor from its start to its end, or 0 if it was absorbed.
    """

    states: Float[Array, "n d"]
    rewards: Float[Array, " n"]
    discounts: Float[Array, " n"]


class Problem:
    """The model as `Solver.run` is given it: in Itô form, with its policy and its parameters applied.

    A state is one flat array of shape `(d,)`. It holds the components in the order of `x0`, and then any running
    extremes. The coefficients take one state, and work under `jax.vmap`, `jit` and `grad`. They read a `nonnegative`
    component that is below 0 as 0.

    Attributes:
        dimension: The length `d` of a state.
        t0: The start time.
        horizon: The end time, or `None` if there is none.

    Example:
        >>> class Certain(sp.Solver):  # for a constant reward
        ...     def run(self, problem, starts, key):
        ...         value = problem.reward(problem.t0, starts[0]) * (problem.horizon - problem.t0)
        ...         return sp.Returns.from_quantiles(jnp.full((len(starts), 1), value))
        >>> float(sp.Model(x0=0.0, reward=2.0, horizon=3.0).evaluate_returns(solver=Certain()).mean())
        6.0
    """

    def __init__(self, _task: Task):
        self._task = _task
        self._full: FullProblem = _task.problem
        self._pilot_runs: dict[float, Measured[int]] = {}  # the steps that `simulate` needs, for each span of time
        self.dimension: int = self._full.dimension
        self.t0 = _float_if_concrete(self._full.t0)
        self.horizon = _float_if_concrete(self._full.horizon)

    def drift(self, t: ScalarLike, x: State) -> State:
        """Returns the drift in Itô's calculus, whatever the model's `calculus` is. That of a running extreme is 0."""
        drift = self._full.drift(self._point(t, x))
        return jnp.pad(drift, (0, len(self._full.tracks)))

    def diffusion(self, t: ScalarLike, x: State) -> Float[Array, "d m"]:
        """Returns the matrix that multiplies `m` independent Brownian motions. It includes any correlation."""
        point = self._point(t, x)
        noise = self._full.noise
        matrix = jnp.zeros((len(point.x), 1)) if noise is None else noise.matrix(point)
        return jnp.pad(matrix, ((0, len(self._full.tracks)), (0, 0)))  # each running extreme gets a row of zeros

    def reward(self, t: ScalarLike, x: State) -> Float[Array, ""]:
        """Returns the reward per unit time."""
        return self._full.reward(self._point(t, x))

    def discount_rate(self, t: ScalarLike, x: State) -> Float[Array, ""]:
        """Returns the discount rate β, or 0 if the model has none."""
        return self._full.rate(self._point(t, x))

    def terminal_reward(self, x: State, key: PRNGKeyArray | None = None) -> Float[Array, ""]:
        """Returns what the horizon pays, or 0 if it pays nothing. A random payment needs a `key`, and is drawn once."""
        point = self._point(self.horizon, x)
        terminal = self._full.terminal
        if terminal is None:
            return jnp.zeros(())
        if terminal.is_random and key is None:
            raise ValueError("terminal_reward is random in this model: call problem.terminal_reward(x, key).")
        return terminal.draw(point, as_key_data(0 if key is None else key))

    def generator(self, f: Callable[..., Array]) -> Callable[..., Array]:
        """Returns the function `L f = b·∇f + ½ tr(σσᵀ ∇²f)`, plus the term of any jumps. It uses autodiff.

        `f` is called as `f(x)`, or as `f(t, x)` if it has an argument named `t`. Call the result with `(t, x)`, or for
        its value at `t0` with `x` alone.
        """
        require_markov(self._full, "generator")
        takes_time = "t" in inspect.signature(f).parameters

        def generator_of_f(*arguments: Array, t: ScalarLike = self.t0) -> Array:
            if len(arguments) == 1:
                (x,) = arguments
            else:
                t, x = arguments
            # `f` is differentiated at the components as they were given, without the floor of `nonnegative`.
            floored = self._point(t, x)
            point = floored._replace(x=jnp.asarray(x, float)[: self._full.layout.size])

            def f_of_components(components: Array) -> Array:
                state = point._replace(x=components).flat
                return jnp.asarray(f(t, state) if takes_time else f(state))

            return apply_generator(self._full, f_of_components, point)

        return generator_of_f

    def simulate(
        self,
        starts: Float[Array, "n d"],
        duration: ArrayLike,
        key: PRNGKeyArray,
        *,
        t: float | None = None,
        steps: int | None = None,
    ) -> Transition:
        """Simulates one independent path from each row of `starts`, with every boundary, jump and date of the model.

        Args:
            starts: The flat states, with the shape `(n, d)`.
            duration: The time for which to follow the paths. They stop at the horizon if that comes first.
            key: The JAX key from which the paths are drawn.
            t: The time at which the paths start. By default it is `t0`.
            steps: The number of time steps. By default a pilot run chooses enough for the tolerance, and their error
                counts in the result's. It must be given where JAX traces the model or a time.

        Returns:
            The arrays `(states, rewards, discounts)`, for which the return is `rewards + discounts * G(states)`.
            `rewards` leaves out `terminal_reward`. A path that was absorbed has been paid for that, and has a discount
            of 0.
        """
        refuse_custom_events("Problem.simulate", self._full.custom_events)  # a state does not hold their memory
        if np.ndim(starts) != 2 or np.shape(starts)[1] != self.dimension:
            raise ValueError(f"starts must have shape (n, {self.dimension}); got {np.shape(starts)}.")
        problem = self._full if t is None else self._full.restarted(t)
        if is_traced(problem, duration) or self._task.is_traced:
            grid, fixed_pairs = self._traced_grid(problem, duration, steps)
        else:
            grid = self._concrete_grid(problem, duration, steps)
            # No gradient is taken here, so the number of steps need not be fixed in the compiled code.
            fixed_pairs = 0
        # The engine counts steps in pairs. The paths are saved once, after the last pair.
        simulation = Simulation(problem, grid, NoiseSource(as_key_data(key)), save_pairs=grid.pairs[None])
        return _transitions(simulation, jnp.asarray(starts, float), fixed_pairs)

    def __repr__(self) -> str:
        return f"Problem(dimension={self.dimension}, t0={self.t0}, horizon={self.horizon})"

    def _point(self, t: Any, x: State) -> Point:
        """Checks the shapes of a time and a state, and returns the point at which the coefficients are to be read."""
        if np.ndim(t) or np.shape(x) != (self.dimension,):
            raise ValueError(
                f"t must be one number and x one state, of shape ({self.dimension},); got shapes {np.shape(t)} and "
                f"{np.shape(x)}. For many states, use jax.vmap."
            )
        return self._full.floored(self._full.point(t, jnp.asarray(x, float)))

    def _traced_grid(self, problem: FullProblem, duration: ArrayLike, steps: int | None) -> tuple[TimeGrid, int]:
        """Returns the time grid of a transition whose model or times are traced, and its number of pairs of steps.

        That number is a Python integer even though the grid is traced, since reverse mode needs a loop of fixed length.
        """
        if steps is None:
            raise ValueError("simulate cannot choose its steps where JAX traces the model or a time: give steps=.")
        steps = whole_number("steps", steps)
        if self.horizon is not None:
            duration = jnp.minimum(duration, self.horizon - problem.t0)
        if problem.changes_in_time:
            without_horizon = dataclasses.replace(problem, horizon=None)  # so that the grid ends after `duration`
            grid, _, steps = grid_at_run_time(without_horizon, duration, self._task.starts, steps, growth=1.0)
        else:
            grid = TimeGrid.graded(duration, steps)
        return grid, math.ceil(steps / 2)

    def _concrete_grid(self, problem: FullProblem, duration: ArrayLike, steps: int | None) -> TimeGrid:
        """Returns the time grid of a transition, with further steps where short pieces of the timeline need them."""
        end = problem.t0 + positive_number("duration", duration)
        # A sum of durations is rounded, and must still meet a date on the horizon.
        if self.horizon is not None and end > self.horizon - _DURATION_ROUNDING * duration:
            end = self.horizon
        starts = np.asarray(self._task.starts)
        # A transition that starts after the horizon takes no time.
        timeline = find_timeline(problem, np.maximum(end, problem.t0), starts, with_clocks=True)
        steps = self._chosen_steps(float(end - problem.t0)) if steps is None else whole_number("steps", steps)
        # The weights add up to 1, or to more if short pieces have been raised to the least weight.
        return TimeGrid.over(timeline, round(steps * piece_weights(timeline).sum()))

    def _chosen_steps(self, duration: float) -> int:
        """Returns the number of steps for a transition of this duration.

        Errors add up over transitions. So a pilot run chooses the steps for the whole return, and a transition gets
        its share of those, in proportion to its duration. With no horizon, the pilot run covers a few lifetimes of the
        discount, or the transition itself if that is longer or nothing is discounted.
        """
        with jax.core.eval_context():  # the solver may call this inside a `jit` of its own
            if self.horizon is None:
                discount_rate = rates_at(self._full, self._task.starts).discount
                span = max(duration, _PILOT_LIFETIMES / discount_rate if discount_rate > 0 else 0)
                end = self.t0 + span
            else:
                span = self.horizon - self.t0
                end = self.horizon
            if span not in self._pilot_runs:
                self._pilot_runs[span] = self._pilot_run(end)
        steps_over_span = self._pilot_runs[span].value
        # The engine takes steps in pairs, so 2 is the least. The span is 0 if the horizon is at `t0`.
        return max(math.ceil(steps_over_span * duration / (span or 1)), 2)

    def _pilot_run(self, end: float) -> Measured[int]:
        """Returns the number of steps that paths from the task's starts need from `t0` to `end`, with their error."""
        task = self._task
        starts = np.asarray(task.starts)
        timeline = find_timeline(self._full, end, starts, with_clocks=True)
        check_times = np.linspace(self.t0, end, _PILOT_CHECKS + 1)[1:]
        return accurate_steps(self._full, starts, timeline, check_times, task.key, _STEP_SHARE * task.tol)

    @property
    def _error_of_chosen_steps(self) -> float:
        """The largest error of the steps that `simulate` has chosen so far, or 0 if it has chosen none.

        It is a W₁ distance over a scale, as `accurate_steps` measures it. `BlackBoxEstimator.run` reads it after the
        solver has run, and adds it to the result's errors.
        """
        return max((pilot.error for pilot in self._pilot_runs.values()), default=0)


def _float_if_concrete(time: Array | None) -> Any:
    """Returns a time as a Python float. One that is traced or `None` stays as it is."""
    return time if time is None or is_traced(time) else float(time)


@partial(jit, static_argnames="fixed_pairs")
def _transitions(simulation: Simulation, starts: Float[Array, "n d"], fixed_pairs: int) -> Transition:
    """Returns the end of one path from each start.

    If `fixed_pairs` is not 0, it is the grid's number of pairs of steps, and the paths can be differentiated in
    reverse mode.
    """
    saved = simulate_traced(simulation, starts, 1, Platen(), _end_of_path, fixed_pairs, levels=1, shares_noise=False)
    # Each array has the axes `(save, level, ..., start, path)`, with only one save, one level and one path.
    states, rewards, discounts = (array[0, 0, ..., 0].T for array in saved)
    return Transition(states, rewards, discounts)


def _end_of_path(problem: FullProblem, state: PathState) -> tuple[Array, ArrayLike, Array]:
    """Returns one path's entries of a `Transition`."""
    point = problem.floored(state.point(problem))
    # A discount of 0 for a path that has ended makes `rewards + discounts * G(states)` hold for every path.
    return problem.layout.wrapped(point.flat), point.accrued, point.discount * state.is_alive
