"""The one loop over time that every caller of paths uses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events import events_of
from sdeprob.simulation.events.protocol import Event
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Platen, Scheme
from sdeprob.simulation.state import Origin, PathState
from sdeprob.simulation.step import Stepper
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.simulation.walks import Carry, Walk

# Gives what to keep of one path at a save time. A path that has ended is saved there, with that ending paid.
Observer = Callable[[FullProblem, PathState], Any]


class SaveAt(NamedTuple):
    """After so many pairs of steps, in increasing order.

    With `room` there is one save time, in a loop of that fixed length, which reverse-mode gradients need.
    """

    pairs: Array
    observe: Observer
    room: int = 0


class Simulation(NamedTuple):
    """The arguments of `simulate` that are arrays. Changing their numbers compiles nothing."""

    problem: FullProblem
    grid: TimeGrid
    noise: NoiseSource
    save_pairs: Array
    runs_coarse: Array = np.True_  # false to skip the coarse paths without recompiling; they are saved as zeros


def initialise(
    problem: FullProblem, origin: Origin, grid: TimeGrid, events: Sequence[Event] | None = None
) -> PathState:
    """A batch of paths at `t0`."""
    events, first_step = events_of(problem) if events is None else events, grid.step_after(0)
    state = _each(lambda origin: Stepper.of(problem, events, origin, grid.inset).in_step(*first_step).started())(origin)
    remainder = None if origin.block_sums is None else origin.block_sums[0]
    return state._replace(pair=jnp.zeros(origin.number.shape, np.int32), remainder=remainder, origin=origin)


def simulate(
    problem: FullProblem,
    state: PathState,
    grid: TimeGrid,
    noise: NoiseSource,
    scheme: Scheme,
    save_at: SaveAt,
    events: Sequence[Event] | None = None,
) -> tuple[PathState, Any]:
    """Takes a batch of paths from where they are to the last save time.

    Gives their state, from which another call goes on, and what was saved, with axes `(save, ..., path)`.
    """
    origin, first = state.origin, state.pair[0]
    walk = Walk(problem, grid, noise, scheme, events_of(problem) if events is None else events, origin, save_at.room)

    def observed(state: PathState, origin: Origin) -> Any:
        return save_at.observe(problem.given(origin.params), walk.stepper(origin).finalised(state))

    def to_save_time(carry: Carry, bounds: Any) -> tuple[Carry, Any]:
        carry = walk.between(bounds[0], bounds[1], carry)
        now = jnp.where(carry.state.is_alive, grid.elapsed(2 * bounds[1]), carry.state.elapsed)
        carry = carry._replace(state=carry.state._replace(elapsed=now))
        return carry, _each(observed)(carry.state, origin)

    carry = Carry(state._replace(pair=None, remainder=None, origin=None), walk.normals(first), state.remainder)
    last = save_at.pairs
    if save_at.room:
        carry, saved = to_save_time(carry, (first, last))
        saved = jax.tree.map(lambda array: array[None], saved)
    else:
        bounds, last = (jnp.append(first, last[:-1]).astype(np.int32), last.astype(np.int32)), last[-1]
        carry, saved = jax.lax.scan(to_save_time, carry, bounds)
    return carry.state._replace(pair=jnp.full_like(state.pair, last), remainder=carry.remainder, origin=origin), saved


@partial(jax.jit, static_argnames=("scheme", "observe", "fixed_pairs", "has_coarse"))
def simulate_chunk(
    simulation: Simulation,
    starts: Array,
    paths: Array,
    scheme: Scheme,
    observe: Observer,
    fixed_pairs: int = 0,
    has_coarse: bool = True,
) -> Any:
    """What is saved of new paths, with axes `(save, level, ..., path)`: level 0 is the fine path, and 1 the coarse.

    `starts` has shape `(d, n)`, and `paths` numbers the paths. `fixed_pairs` replaces the simulation's save times.
    """
    problem, grid, noise, save_pairs, runs_coarse = simulation
    state = initialise(problem, noise.origins(problem, starts, paths), grid)

    def at_level(is_coarse: Array | None) -> Any:
        save_at = SaveAt(fixed_pairs or save_pairs, observe, fixed_pairs)
        return simulate(problem, state, grid._replace(is_coarse=is_coarse), noise, scheme, save_at)[1]

    if not has_coarse:
        return jax.tree.map(lambda array: array[:, None], at_level(None))

    # The coarse paths take a second turn through the same code, so that a step is compiled once.
    def record(level: Array, saved: Any) -> Any:
        return jax.tree.map(
            partial(jax.lax.dynamic_update_index_in_dim, index=level, axis=1), saved, traced_once(level)
        )

    traced_once = jax.jit(at_level)
    shapes = jax.eval_shape(traced_once, np.int32(0))
    blank = jax.tree.map(lambda one: jnp.zeros((one.shape[0], 2, *one.shape[1:]), one.dtype), shapes)
    return jax.lax.fori_loop(np.int32(0), 1 + jnp.int32(runs_coarse), record, blank)


def transition(problem: FullProblem, grid: TimeGrid, key: Array, starts: Array, paths: Array, observe: Observer) -> Any:
    """What is observed at the grid's end. `starts` and observations have the paths on a first axis."""
    simulation = Simulation(problem, grid, NoiseSource(jax.random.key_data(key)), grid.pairs[None])
    saved = simulate_chunk(simulation, starts.T, paths, Platen(), observe, has_coarse=False)
    return jax.tree.map(lambda array: array[0, 0].T, saved)


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    """Batch over paths on the last axis, outside the loop of steps."""
    return jax.vmap(function, in_axes=-1, out_axes=-1)
