"""The path engine, as ordinary JAX functions of one path. `runs` and `backends` apply them to many.

Steps are counted in *pairs*. A *fine* path takes a pair as two steps, and its *coarse* path takes it as one step
through the same noise. The distance between the two estimates the error of the steps.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt32

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob._tracing.batching import over_paths
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events import events_of
from sdeprob.simulation.events.protocol import Event
from sdeprob.simulation.loops import Count, Loops
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Platen, Scheme
from sdeprob.simulation.state import Origin, PathState
from sdeprob.simulation.step import Stepper
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.simulation.time_loop import TimeLoop

# An observer returns what to keep of one path at a save time. A path that has ended is shown where it ended, with that
# ending paid.
Observer = Callable[[FullProblem, PathState], Any]


class Simulation(NamedTuple):
    """The engine's arguments that are arrays. Changing their numbers compiles nothing."""

    problem: FullProblem
    grid: TimeGrid
    noise: NoiseSource
    save_pairs: Int[Array, " save"]  # paths are saved after so many pairs of steps, in increasing order

    def at_level(self, is_coarse: Count) -> "Simulation":
        """Returns the simulation of the fine paths for 0, and of the coarse ones for 1. Both share compiled code."""
        if isinstance(is_coarse, int):
            is_coarse = np.int32(is_coarse)
        return self._replace(grid=self.grid._replace(is_coarse=is_coarse))


def start_path(simulation: Simulation, origin: Origin, events: Sequence[Event] | None = None) -> PathState:
    """Returns the path at `t0`, ready for `advance_path`. It has ended already if it starts beyond a barrier.

    `events` replace the problem's own. The state holds a memory for each, so `advance_path` must get the same events.
    """
    problem = simulation.problem
    grid = simulation.grid
    if events is None:
        events = events_of(problem)
    stepper = Stepper.of(problem, events, origin, grid.side_offset, Loops())
    if grid.side_offset is not None:  # the coefficients at `t0` are read from inside the first step
        stepper = stepper.in_step(*grid.step_after(0))
    state = stepper.started()
    # The remainder gets only its shape here. The first pair of each block of the Sobol bridge sets its value.
    remainder = None if origin.block_sums is None else origin.block_sums[0]
    return state._replace(remainder=remainder, origin=origin)


def advance_path(
    simulation: Simulation,
    state: PathState,
    first: Count,
    last: Count,
    scheme: Scheme,
    observe: Observer,
    loops: Loops,
    events: Sequence[Event] | None = None,
) -> tuple[PathState, Any]:
    """Takes a path that has done `first` pairs of steps on, until it has done `last`.

    Returns its state, from which another call can go on, and what is observed of it there.
    """
    problem, grid, noise, _ = simulation
    origin = state.origin
    if events is None:
        events = events_of(problem)
    time_loop = TimeLoop(problem, grid, noise, scheme, events, origin, loops)
    # The origin never changes, so the loop does not carry it.
    state = time_loop.between(first, last, state._replace(origin=None))
    # The loop leaves the time of a living path out of date. A path that has ended keeps the time that it has.
    state = state._replace(elapsed=jnp.where(state.is_alive, grid.elapsed(2 * last), state.elapsed), origin=origin)
    return state, observe(problem.given(origin.params), time_loop.stepper.finalised(state))


def simulate_path(
    simulation: Simulation,
    start: Float[Array, " d"],
    number: UInt32[Array, ""],
    scheme: Scheme,
    observe: Observer,
    loops: Loops,
) -> Any:
    """Returns what is observed of a new path, with the save times on a first axis. Its number fixes its noise."""
    origin = simulation.noise.origin(simulation.problem, start, number)
    return simulate_from(simulation, origin, scheme, observe, loops)


def simulate_from(
    simulation: Simulation,
    origin: Origin,
    scheme: Scheme,
    observe: Observer,
    loops: Loops,
    events: Sequence[Event] | None = None,
) -> Any:
    """Returns what `simulate_path` does, for a path with this origin. `events` replace the problem's own."""
    stops = jnp.asarray(simulation.save_pairs, np.int32)

    def to_save_time(carry: tuple[PathState, Count], stop: Array) -> tuple[tuple[PathState, Count], Any]:
        state, pairs_done = carry
        state = state._replace(origin=origin)
        state, observed = advance_path(simulation, state, pairs_done, stop, scheme, observe, loops, events)
        return (state._replace(origin=None), stop), observed

    at_start: tuple[PathState, Count] = (start_path(simulation, origin, events)._replace(origin=None), np.int32(0))
    if len(stops) == 1:
        _, observed = to_save_time(at_start, stops[0])
        return jax.tree.map(lambda array: jnp.asarray(array)[None], observed)
    _, observed = jax.lax.scan(to_save_time, at_start, stops)
    return observed


def simulate_batch(
    simulation: Simulation,
    starts: Float[Array, "d path"],
    numbers: UInt32[Array, " path"],
    scheme: Scheme,
    observe: Observer,
    fixed_pairs: int = 0,
) -> Any:
    """Returns `simulate_path` of each path, with axes `(save, ..., path)`, as a computation that JAX can transform.

    With `fixed_pairs` it can be differentiated in reverse. There must then be one save time, after at most so many
    pairs of steps.
    """
    return _simulate_batch(simulation, starts, numbers, scheme, observe, Loops.for_xla(fixed_pairs))


@partial(jit, static_argnames=("scheme", "observe", "loops"))
def _simulate_batch(
    simulation: Simulation, starts: Array, numbers: Array, scheme: Scheme, observe: Observer, loops: Loops
) -> Any:
    return over_paths(partial(simulate_path, simulation, scheme=scheme, observe=observe, loops=loops), starts, numbers)


def transition(
    problem: FullProblem,
    grid: TimeGrid,
    key: jax.Array,
    starts: Float[Array, "path d"],
    numbers: UInt32[Array, " path"],
    observe: Observer,
) -> Any:
    """Returns what is observed at the grid's end. `starts` and observations have the paths on a first axis.

    This is one transition of an environment or of a network's training, within their compiled code. It has no coarse
    path and no Sobol points, so paths with different `numbers` are independent.
    """
    simulation = Simulation(problem, grid, NoiseSource(jax.random.key_data(key)), grid.pairs[None])
    saved = simulate_batch(simulation, jnp.transpose(starts), numbers, Platen(), observe)
    return jax.tree.map(lambda array: array[0].T, saved)
