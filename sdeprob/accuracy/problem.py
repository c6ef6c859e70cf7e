"""`Problem`: a model as a solver sees it."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray, Scalar, ScalarLike

from sdeprob._runtime.arrays import Array, as_key_data, is_traced, positive_number, whole_number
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
_STEP_SHARE = 0.2  # of the tolerance, that the steps of `simulate` may take
_LIFETIMES = 2  # multiples of 1/β, over which those steps are checked if there is no horizon


class Transition(NamedTuple):
    states: Float[Array, "n d"]
    rewards: Float[Array, " n"]
    discounts: Float[Array, " n"]


class Problem:
    """What `Solver.run` is given: the model in Itô form, with its policy and parameters applied.

    A state is one flat array of shape `(d,)`, in the order of `x0`, and then any running extremes. The functions take
    one state, and work under `jax.vmap`, `jit` and `grad`. They read a `nonnegative` component that is below 0 as 0.

    Attributes:
        dimension: `d`.
        t0: The start time.
        horizon: The end time, or `None`.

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
        self._full = _task.problem
        self._pilot_runs: dict[float, Measured[int]] = {}  # the steps that `simulate` needs, by span of time
        self.dimension: int = self._full.dimension
        self.t0, self.horizon = _plain(self._full.t0), _plain(self._full.horizon)

    def drift(self, t: ScalarLike, x: State) -> State:
        """Itô's drift, whatever the model's `calculus`."""
        return jnp.pad(self._full.drift(self._point(t, x)), (0, len(self._full.tracks)))

    def diffusion(self, t: ScalarLike, x: State) -> Float[Array, "d m"]:
        """The matrix that multiplies `m` independent Brownian motions, with any correlation in it."""
        point = self._point(t, x)
        noise = self._full.noise
        matrix = jnp.zeros((len(point.x), 1)) if noise is None else noise.matrix(point)
        return jnp.pad(matrix, ((0, len(self._full.tracks)), (0, 0)))

    def reward(self, t: ScalarLike, x: State) -> Scalar:
        """The reward per unit time."""
        return self._full.reward(self._point(t, x))

    def discount_rate(self, t: ScalarLike, x: State) -> Scalar:
        """β, or 0 if the model has none."""
        return self._full.rate(self._point(t, x))

    def terminal_reward(self, x: State, key: PRNGKeyArray | None = None) -> Scalar:
        """What the horizon pays, or 0. One that is random needs a `key`."""
        point = self._point(self.horizon, x)
        terminal = self._full.terminal
        if terminal is not None and terminal.is_random and key is None:
            raise ValueError("terminal_reward is random in this model: call problem.terminal_reward(x, key).")
        return jnp.zeros(()) if terminal is None else terminal.draw(point, as_key_data(0 if key is None else key))

    def generator(self, f: Callable[..., Array]) -> Callable[..., Array]:
        """`L f = b·∇f + ½ tr(σσᵀ ∇²f)`, with any jumps' term, by autodiff. `f` is `f(x)`, or `f(t, x)` if it names `t`.

        Call the result with `(t, x)`, or at `t0` with `x` alone.
        """
        require_markov(self._full, "generator")
        parameters = inspect.signature(f).parameters

        def applied(*arguments: Array, t: ScalarLike = self.t0) -> Array:
            t, x = (t, *arguments) if len(arguments) == 1 else arguments
            point = self._point(t, x)._replace(x=jnp.asarray(x, float)[: self._full.layout.size])

            def of_state(x: State) -> Array:
                return jnp.asarray(f(t, point._replace(x=x).flat) if "t" in parameters else f(point._replace(x=x).flat))

            return apply_generator(self._full, of_state, point)

        return applied

    def simulate(
        self, starts: Array, duration: Any, key: PRNGKeyArray, *, t: float | None = None, steps: int | None = None
    ) -> Transition:
        """One independent path from each row of `starts`, with every boundary, jump and date of the model.

        Args:
            starts: Of shape `(n, d)`.
            duration: For how long to follow the paths. They stop at the horizon.
            t: The time at which they start; by default `t0`.
            steps: By default a pilot run chooses enough for the tolerance, and their error is counted.

        Returns:
            `(states, rewards, discounts)`, so that the return is `rewards + discounts * G(states)`. `rewards` leaves
            out `terminal_reward`. An absorbed path has been paid for that, and has a discount of 0.
        """
        refuse_custom_events("Problem.simulate", self._full.custom_events)  # a state does not hold their memory
        if np.ndim(starts) != 2 or np.shape(starts)[1] != self.dimension:
            raise ValueError(f"starts must have shape (n, {self.dimension}); got {np.shape(starts)}.")
        full = self._full if t is None else self._full.restarted(t)
        if is_traced(full, duration) or self._task.is_traced:
            if steps is None:
                raise ValueError("simulate cannot choose its steps where JAX traces the model or a time: give steps=.")
            steps = whole_number("steps", steps)
            duration = duration if self.horizon is None else jnp.minimum(duration, self.horizon - full.t0)
            grid = TimeGrid.graded(duration, steps)
            taken = steps
            if full.changes_in_time:
                grid, _, taken = grid_at_run_time(
                    dataclasses.replace(full, horizon=None), duration, self._task.starts, steps, 1.0
                )
            pairs = -(-taken // 2)
        else:
            end = full.t0 + positive_number("duration", duration)
            # A sum of durations is rounded, and must still meet a date on the horizon.
            end = self.horizon if self.horizon is not None and end > self.horizon - 1e-9 * duration else end
            timeline = find_timeline(full, np.maximum(end, full.t0), self._task.starts, with_clocks=True)
            steps = self._steps(float(end - full.t0)) if steps is None else whole_number("steps", steps)
            grid = TimeGrid.over(timeline, round(steps * piece_weights(timeline).sum()))
            pairs = 0
        simulation = Simulation(full, grid, NoiseSource(as_key_data(key)), grid.pairs[None])
        return _simulated(simulation, jnp.asarray(starts, float), pairs)

    def __repr__(self) -> str:
        return f"Problem(dimension={self.dimension}, t0={self.t0}, horizon={self.horizon})"

    def _point(self, t: Any, x: Any) -> Point:
        if np.ndim(t) or np.shape(x) != (self.dimension,):
            raise ValueError(
                f"t must be one number and x one state, of shape ({self.dimension},); got shapes {np.shape(t)} and "
                f"{np.shape(x)}. For many states, use jax.vmap."
            )
        return self._full.floored(self._full.point(t, jnp.asarray(x, float)))

    def _steps(self, duration: float) -> int:
        """Errors add up over transitions, so the step is chosen on the whole return."""
        full = self._full
        starts = self._task.starts
        key = self._task.key
        with jax.core.eval_context():  # the solver may call this inside a `jit` of its own
            discount = rates_at(full, starts).discount
            span = max(duration, _LIFETIMES / discount if discount > 0 else 0)
            span = span if self.horizon is None else self.horizon - self.t0
            if span not in self._pilot_runs:
                end = self.t0 + span if self.horizon is None else self.horizon
                timeline = find_timeline(full, end, starts, with_clocks=True)
                times = np.linspace(self.t0, end, 5)[1:]
                self._pilot_runs[span] = accurate_steps(
                    full, starts, timeline, times, key, _STEP_SHARE * self._task.tol
                )
        return max(math.ceil(self._pilot_runs[span].value * duration / (span or 1)), 2)


def _plain(time: Array | None) -> Any:
    return time if time is None or is_traced(time) else float(time)


@partial(jit, static_argnames="pairs")
def _simulated(simulation: Simulation, starts: Array, pairs: int) -> Transition:
    saved = simulate_traced(simulation, starts, 1, Platen(), _observe, pairs, levels=1, shares_noise=False)
    return Transition(*(array[0, 0, ..., 0].T for array in saved))


def _observe(problem: FullProblem, state: PathState) -> tuple[Array, Array, Array]:
    point = problem.floored(state.point(problem))
    return problem.layout.wrapped(point.flat), point.accrued, point.discount * state.is_alive
