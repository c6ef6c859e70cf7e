"""Running any number of paths through the engine, in chunks that fit the cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sdeprob.arrays import Array
from sdeprob.paths.dropping import in_rounds
from sdeprob.paths.engine import Observer, Simulation, simulate_chunk
from sdeprob.paths.events import events_of
from sdeprob.paths.hosts import across_hosts
from sdeprob.paths.scheme import Scheme
from sdeprob.paths.stages import in_stages, pairs_in_a_stage
from sdeprob.paths.state import PathState
from sdeprob.paths.step import channels
from sdeprob.paths.stress import FIRST_STRESSED
from sdeprob.paths.time_scales import rates_at
from sdeprob.problem.problem import FullProblem
from sdeprob.threads import ONE_CORE, THREADS, in_threads


def chunk_size(problem: FullProblem) -> int:
    """It depends on the problem alone, so that other sizes and starts compile nothing."""
    if not problem.is_random:
        return 32
    numbers = 2**13 if jax.default_backend() == "cpu" else 2**18
    return max(numbers >> max((problem.dimension - 1).bit_length() - 1, 0), 64)


def step_seconds(problem: FullProblem, scheme: Scheme, jumps: float = 0.0) -> float:
    """The nominal time of one step of one path and its coarse path on two CPU cores, with so many jumps in it."""
    drawn = channels(problem, scheme, events_of(problem))
    operations = 2 * problem.declared_drift.program.cost + problem.reward.program.cost + 6 * problem.dimension
    if problem.noise is not None and not problem.noise.amplitude.is_constant:
        evaluations = 3 if problem.noise.is_componentwise else 2 + 2 * drawn.motions
        operations += evaluations * (problem.noise.amplitude.program.cost + 4 * problem.dimension)
    boundaries = len(problem.absorbers) + len(problem.reflectors) + len(problem.tracks)
    seconds = 1e-9 * (2 * drawn.total + 0.2 * operations + boundaries * (8 + problem.dimension))
    # A chunk takes as many turns as its busiest path needs.
    interrupting = len(problem.jumps) + sum(event.original.interrupts for event in problem.custom_events)
    return (seconds + 2e-8 * interrupting) * (2 + jumps + 4 * jumps**0.5) if interrupting else seconds


def simulate_chunks(
    simulation: Simulation,
    starts: np.ndarray,
    paths: range,
    lanes: np.ndarray,
    scheme: Scheme,
    observe: Observer,
    size: int,
    has_coarse: bool = True,
) -> Iterator[tuple[np.ndarray, Any, np.ndarray]]:
    """For each chunk: its lanes, their observations in float64, and the times after which they ended.

    `lanes` choose among all `len(starts) * len(paths)` paths. Every start gets the same random numbers, so
    that differences between starts are sharp. A chunk has `size` paths for each device of this host.
    """
    devices = _devices()
    mesh, size = Mesh(np.array(devices), ("paths",)), size * len(devices)
    shardings = (NamedSharding(mesh, PartitionSpec(None, "paths")), NamedSharding(mesh, PartitionSpec("paths")))
    pairs = pairs_in_a_stage(simulation, max(size * _usual_step_seconds(simulation, scheme, starts), 1e-6))
    with jax.enable_x64(True):
        simulation = jax.device_put(simulation, NamedSharding(mesh, PartitionSpec()))

    def run(first: int) -> Any:
        own = lanes[first : first + size]
        start, path = np.divmod(np.pad(own, (0, size - len(own)), "edge"), len(paths))
        placed = jax.device_put((starts[start].T, (path + paths.start).astype(np.uint32)), shardings)
        arguments: tuple[Any, ...] = (simulation, placed[0], placed[1], scheme, _WithEndTime(observe), has_coarse)
        outcome = _in_one_stage(*arguments) if pairs is None else in_stages(*arguments, pairs=pairs)
        saved, ends = jax.tree.map(lambda array: np.asarray(array)[..., : len(own)], outcome)
        return own, saved, np.fmax(ends[-1, 0], ends[-1, -1])  # a coarse path's NaN must not hide a path that goes on

    yield from in_threads(run, range(0, len(lanes), size), _threads())


def simulate_all(
    simulation: Simulation,
    starts: np.ndarray,
    paths: range,
    scheme: Scheme,
    observe: Observer,
    keep: Callable[[Any], Any] | None = None,
    report: Callable[[int], Any] = bool,
    *,
    alone: bool = False,
) -> Any:
    """What `keep` takes of the observations, with last axes `(start, path)`.

    With no `keep` it is the last save, and there are no coarse paths. `report` is told of the paths that are done.
    Hosts share the paths, unless this one is to work `alone`.
    """
    size, last = chunk_size(simulation.problem), int(simulation.save_pairs[-1])

    def run(paths: range) -> Any:
        total, kept = len(starts) * len(paths), None

        def run_to(stop: int, lanes: np.ndarray) -> np.ndarray:
            nonlocal kept
            ends, stopped = [np.zeros(0)], simulation._replace(save_pairs=np.minimum(simulation.save_pairs, stop))
            for own, saved, ended in simulate_chunks(stopped, starts, paths, lanes, scheme, observe, size, bool(keep)):
                saved = keep(saved) if keep else jax.tree.map(lambda array: array[-1, 0], saved)
                if kept is None:
                    kept = jax.tree.map(lambda part: np.empty((*part.shape[:-1], total), part.dtype), saved)
                for whole, part in zip(jax.tree.leaves(kept), jax.tree.leaves(saved), strict=True):
                    whole[..., own] = part
                ends.append(ended)
                report(len(own) if stop == last else int((ended != np.inf).sum()))
            return np.concatenate(ends)

        in_rounds(simulation, total, size * len(_devices()) * _threads(), run_to)
        return jax.tree.map(lambda array: array.reshape(*array.shape[:-1], len(starts), len(paths)), kept)

    return run(paths) if alone else across_hosts(run, paths)


def simulate_traced(
    simulation: Simulation,
    starts: Array,
    paths: int,
    scheme: Scheme,
    observe: Observer,
    pairs: int = 0,
    *,
    shares_noise: bool = True,
    stressed: int = 0,
) -> Any:
    """Observations with last axes `(start, path)`, as one computation that JAX can transform.

    With `pairs`, paths are saved after so many alone, have no coarse paths, and can be differentiated in reverse.
    Every start gets the same random numbers, if it `shares_noise`. So many of the last paths are `stressed`.
    """
    total = len(starts) * paths
    size = min(chunk_size(simulation.problem), total)
    lanes = jnp.minimum(jnp.arange(-(-total // size) * size), total - 1).reshape(-1, size)

    def run(lanes: Array) -> Any:
        chosen, numbers = jnp.asarray(starts)[lanes // paths].T, lanes % paths if shares_noise else lanes
        numbers = numbers.astype(np.uint32)
        if stressed:
            numbers += (lanes % paths >= paths - stressed) * np.uint32(FIRST_STRESSED - (paths - stressed))
        return simulate_chunk(simulation, chosen, numbers, scheme, observe, pairs, not pairs)

    def joined(array: Array) -> Array:
        flat = jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], lanes.size)[..., :total]
        return flat.reshape(*flat.shape[:-1], len(starts), paths)

    return jax.tree.map(joined, jax.lax.map(jax.checkpoint(run), lanes))


class _WithEndTime(NamedTuple):
    """An observer that also gives the time after which the path had ended, which may be infinite."""

    observe: Observer

    def __call__(self, problem: FullProblem, state: PathState) -> tuple[Any, Array]:
        return self.observe(problem, state), jnp.where(state.is_alive, jnp.inf, state.elapsed)


@partial(jax.jit, static_argnames=("scheme", "observe", "has_coarse"), compiler_options=ONE_CORE)
def _in_one_stage(
    simulation: Simulation, starts: Array, paths: Array, scheme: Scheme, observe: Observer, has_coarse: bool
) -> Any:
    return simulate_chunk(simulation, starts, paths, scheme, observe, has_coarse=has_coarse)


def _usual_step_seconds(simulation: Simulation, scheme: Scheme, starts: np.ndarray) -> float:
    problem, grid = simulation.problem, simulation.grid
    jumps = rates_at(problem, starts).jumps * grid.edges[-1] / max(grid.indices[-1], 1) if problem.jumps else 0.0
    return step_seconds(problem, scheme, jumps)


def _devices() -> list[Any]:
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]


def _threads() -> int:
    """Programs that span devices must start in one order, or their collectives could wait for each other."""
    return THREADS if len(_devices()) == 1 else 1
