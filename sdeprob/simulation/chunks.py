"""Running any number of paths through the engine, in chunks that fit the cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sdeprob.arrays import Array
from sdeprob.caching import kept_with_first
from sdeprob.devices import chosen_devices, is_accelerated, jit_on_one_core
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.costs import chunk_size, speed, step_seconds
from sdeprob.simulation.dropping import in_rounds
from sdeprob.simulation.engine import Observer, Simulation, simulate_chunk
from sdeprob.simulation.hosts import across_hosts
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.stages import in_stages, pairs_in_a_stage
from sdeprob.simulation.state import PathState
from sdeprob.simulation.stress import FIRST_STRESSED
from sdeprob.simulation.time_scales import rates_at
from sdeprob.threads import THREADS, in_threads


def simulate_chunks(
    simulation: Simulation,
    starts: np.ndarray,
    paths: range,
    lanes: np.ndarray,
    scheme: Scheme,
    observe: Observer,
    size: int,
    has_coarse: bool = True,
    shares_noise: bool = True,
) -> Iterator[tuple[np.ndarray, Any, np.ndarray]]:
    """For each chunk: its lanes, their observations in the problem's precision, and the times after which they ended.

    `lanes` choose among all `len(starts) * len(paths)` paths. Every start gets the same random numbers, so
    that differences between starts are sharp, if it `shares_noise`. A chunk has `size` paths for each device.
    """
    devices, is_wide = chosen_devices(), simulation.problem.is_float64
    with jax.enable_x64(is_wide):
        # A chunk has one core, however many there are.
        seconds = size * _usual_step_seconds(simulation, scheme, starts) * max(_threads() // 2, 1)
    pairs, size = pairs_in_a_stage(simulation, max(seconds, speed().latency)), size * len(devices)
    everywhere, by_path = None, None
    if len(devices) > 1:
        mesh = Mesh(np.array(devices), ("paths",))
        everywhere = NamedSharding(mesh, PartitionSpec())
        by_path = (NamedSharding(mesh, PartitionSpec(None, "paths")), NamedSharding(mesh, PartitionSpec("paths")))
    with jax.enable_x64(is_wide):
        problem = _placed(simulation.problem, tuple(devices), everywhere)
        simulation = Simulation(problem, *jax.device_put(simulation[1:], everywhere))

    def run(first: int) -> Any:
        own = lanes[first : first + size]
        padded = np.append(own, np.full(size - len(own), own[-1])).astype(np.uint32)
        start, path = np.divmod(padded, np.uint32(len(paths))) if len(starts) > 1 else (0 * padded, padded)
        path = path if shares_noise else padded
        with jax.enable_x64(is_wide):
            placed = jax.device_put((columns.take(start, 1), path + np.uint32(paths.start)), by_path)
            arguments: tuple[Any, ...] = (simulation, *placed, scheme, _WithEndTime(observe), has_coarse)
            outcome = _in_one_stage(*arguments) if pairs is None else in_stages(*arguments, pairs=pairs)
        saved, ends = jax.tree.map(lambda array: array[..., : len(own)], jax.device_get(outcome))
        return own, saved, np.fmax(ends[-1, 0], ends[-1, -1])  # a coarse path's NaN must not hide a path that goes on

    columns = np.ascontiguousarray(starts.T, float)
    yield from in_threads(run, range(0, len(lanes), size), _threads(), are_brief=True)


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
    size: int | None = None,
    shares_noise: bool = True,
) -> Any:
    """What `keep` takes of the observations, with last axes `(start, path)`.

    With no `keep` it is the last save, and there are no coarse paths. `report` is told of the paths that are done.
    Hosts share the paths, unless this one is to work `alone`. `size` replaces the usual one of a chunk.
    """
    size, last = size or chunk_size(simulation.problem, len(starts) * len(paths)), int(simulation.save_pairs[-1])

    def run(paths: range) -> Any:
        total, kept = len(starts) * len(paths), None

        def run_to(stop: int, lanes: np.ndarray) -> np.ndarray:
            nonlocal kept
            ends, stopped = [np.zeros(0)], simulation._replace(save_pairs=np.minimum(simulation.save_pairs, stop))
            chunks = simulate_chunks(stopped, starts, paths, lanes, scheme, observe, size, bool(keep), shares_noise)
            for own, saved, ended in chunks:
                saved = keep(saved) if keep else jax.tree.map(lambda array: array[-1, 0], saved)
                if kept is None:
                    kept = jax.tree.map(lambda part: np.empty((*part.shape[:-1], total), part.dtype), saved)
                places = np.s_[own[0] : own[-1] + 1] if own[-1] - own[0] == len(own) - 1 else own  # a slice is quicker
                for whole, part in zip(jax.tree.leaves(kept), jax.tree.leaves(saved), strict=True):
                    whole[..., places] = part
                ends += [ended] * bool(simulation.problem.absorbers)
                report(len(own) if stop == last else int((ended != np.inf).sum()))
            return np.concatenate(ends)

        in_rounds(simulation, total, size * len(chosen_devices()) * _threads(), run_to)
        return jax.tree.map(lambda array: array.reshape(*array.shape[:-1], len(starts), len(paths)), kept)

    return run(paths) if alone or not shares_noise or jax.process_count() == 1 else across_hosts(run, paths)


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
    size = min(chunk_size(simulation.problem, total), total)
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


@partial(jit_on_one_core, static_argnames=("scheme", "observe", "has_coarse"))
def _in_one_stage(
    simulation: Simulation, starts: Array, paths: Array, scheme: Scheme, observe: Observer, has_coarse: bool
) -> Any:
    return simulate_chunk(simulation, starts, paths, scheme, observe, has_coarse=has_coarse)


@kept_with_first
def _placed(problem: FullProblem, devices: tuple[Any, ...], sharding: Any) -> FullProblem:
    return jax.device_put(problem, sharding)


def _usual_step_seconds(simulation: Simulation, scheme: Scheme, starts: np.ndarray) -> float:
    problem, grid = simulation.problem, simulation.grid
    jumps = rates_at(problem, starts).jumps * grid.edges[-1] / max(grid.indices[-1], 1) if problem.jumps else 0.0
    return step_seconds(problem, scheme, jumps)


def _threads() -> int:
    """Programs that span devices must start in one order, or their collectives could wait for each other."""
    return 1 if len(chosen_devices()) > 1 else min(THREADS, 2) if is_accelerated() else THREADS
