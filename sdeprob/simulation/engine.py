"""The path engine, as ordinary JAX functions of one path. `runs` and `backends` apply them to many."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, UInt32

from sdeprob._runtime.compiling import jit
from sdeprob._tracing.batching import over_paths
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events import events_of
from sdeprob.simulation.events.protocol import Event
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Platen, Scheme
from sdeprob.simulation.state import Origin, PathState
from sdeprob.simulation.step import Stepper
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.simulation.time_loop import TimeLoop

# Gives what to keep of one path at a save time. A path that has ended is saved there, with that ending paid.
Observer = Callable[[FullProblem, PathState], Any]


class Simulation(NamedTuple):
    """The engine's arguments that are arrays. Changing their numbers compiles nothing."""

    problem: FullProblem
    grid: TimeGrid
    noise: NoiseSource
    save_pairs: Int[np.ndarray | Array, " save"]  # paths are saved after so many pairs of steps, in increasing order

    def at_level(self, is_coarse: ArrayLike) -> "Simulation":
        """Returns that of the fine paths for 0, and of the coarse ones for 1. Both share their compiled code."""
        return self._replace(
            grid=self.grid._replace(is_coarse=np.int32(is_coarse) if isinstance(is_coarse, int) else is_coarse)
        )


def start_path(simulation: Simulation, origin: Origin, events: Sequence[Event] | None = None) -> PathState:
    """Returns the path at `t0`. `events` replace the problem's own."""
    problem = simulation.problem
    grid = simulation.grid
    stepper = Stepper.of(problem, events_of(problem) if events is None else events, origin, grid.side_offset, Loops())
    state = (stepper if grid.side_offset is None else stepper.in_step(*grid.step_after(0))).started()
    return state._replace(remainder=None if origin.block_sums is None else origin.block_sums[0], origin=origin)


def advance_path(
    simulation: Simulation,
    state: PathState,
    first: ArrayLike,
    last: ArrayLike,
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
    walk = TimeLoop(problem, grid, noise, scheme, events_of(problem) if events is None else events, origin, loops)
    state = walk.between(first, last, state._replace(origin=None))
    state = state._replace(elapsed=jnp.where(state.is_alive, grid.elapsed(2 * last), state.elapsed), origin=origin)
    return state, observe(problem.given(origin.params), walk.stepper.finalised(state))


def simulate_path(
    simulation: Simulation,
    start: Float[Array, " d"],
    number: UInt32[Array, ""],
    scheme: Scheme,
    observe: Observer,
    loops: Loops,
) -> Any:
    """Returns what is observed of a new path, with the save times on a first axis. Its number fixes its noise."""
    origin = simulation.noise.origin(simulation.problem, start, number, loops)
    stops = jnp.asarray(simulation.save_pairs, np.int32)

    def to_save_time(carry: tuple[PathState, ArrayLike], stop: Array) -> tuple[tuple[PathState, ArrayLike], Any]:
        state, done = carry
        state, seen = advance_path(simulation, state._replace(origin=origin), done, stop, scheme, observe, loops)
        return (state._replace(origin=None), stop), seen

    first: tuple[PathState, ArrayLike] = (start_path(simulation, origin)._replace(origin=None), np.int32(0))
    if len(stops) == 1:
        return jax.tree.map(lambda array: jnp.asarray(array)[None], to_save_time(first, stops[0])[1])
    return jax.lax.scan(to_save_time, first, stops)[1]


def simulate_batch(
    simulation: Simulation,
    starts: Float[ArrayLike, "d path"],
    numbers: UInt32[ArrayLike, " path"],
    scheme: Scheme,
    observe: Observer,
    fixed_pairs: int = 0,
) -> Any:
    """Returns `simulate_path` of each path, with axes `(save, ..., path)`, as a computation that JAX can transform.

    With `fixed_pairs`, which is at least the one save time, it can be differentiated in reverse.
    """
    return _simulate_batch(simulation, starts, numbers, scheme, observe, Loops.for_xla(fixed_pairs))


@partial(jit, static_argnames=("scheme", "observe", "loops"))
def _simulate_batch(
    simulation: Simulation, starts: Array, numbers: Array, scheme: Scheme, observe: Observer, loops: Loops
) -> Any:
    return over_paths(partial(simulate_path, simulation, scheme=scheme, observe=observe, loops=loops), starts, numbers)


def transition(
    problem: FullProblem, grid: TimeGrid, key: Array, starts: ArrayLike, numbers: ArrayLike, observe: Observer
) -> Any:
    """Returns what is observed at the grid's end. `starts` and observations have the paths on a first axis."""
    simulation = Simulation(problem, grid, NoiseSource(jax.random.key_data(key)), grid.pairs[None])
    saved = simulate_batch(simulation, jnp.transpose(starts), numbers, Platen(), observe)
    return jax.tree.map(lambda array: array[0].T, saved)
