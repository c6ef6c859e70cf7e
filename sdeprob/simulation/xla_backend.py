"""Running a function of one path through XLA, on JAX's devices, in chunks of one size so that it is compiled once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.caching import kept_with_first
from sdeprob._runtime.compiling import jit_on_one_core
from sdeprob._runtime.devices import chosen_devices, is_accelerated
from sdeprob._runtime.threads import THREADS, in_threads
from sdeprob._tracing.batching import over_paths
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathFunction, PathMap

# A chunk runner takes the problem, the shared arrays, and one chunk's per-path arrays and indices. It returns the
# function's results for that chunk.
ChunkRunner = Callable[[FullProblem, Any, Any, Array], Any]


def run_on_xla(
    job: PathMap,
    report: Callable[[int], object],
    size: int,
    run_chunk: ChunkRunner | None = None,
    *,
    stays_on_device: bool = False,
) -> Any:
    """Returns the job's results, with `size` paths at a time on each device, and tells `report` of further paths.

    `run_chunk` replaces the one compiled call for a chunk, so that a long run can go in stages (see `stages.py`).
    """
    if run_chunk is None:
        run_chunk = partial(apply_to_chunk, job.function, Loops.for_xla())
    devices = chosen_devices()
    is_float64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    mesh = Mesh(np.array(devices), ("devices",)) if len(devices) > 1 else None
    on_every_device = None if mesh is None else NamedSharding(mesh, PartitionSpec())
    problem = _placed(job.problem, tuple(devices), on_every_device)
    shared = jax.device_put(job.shared, on_every_device)
    # The per-path arrays stay on the host, where each chunk's entries are cut out of them.
    per_path = jax.device_get(job.per_path)
    size *= len(devices)

    def run(first: int) -> Any:
        # The last path fills up the last chunk. A table of all the chunks' indices could be too large for the memory.
        indices = np.minimum(np.arange(first, first + size), job.paths - 1)

        def entries_of_chunk(array: np.ndarray) -> jax.Array:
            paths_per_entry = job.paths // array.shape[-1]
            return _split_by_path(array.take(indices // paths_per_entry, axis=-1), mesh)

        with jax.enable_x64(is_float64):  # which each thread must set for itself
            chunk = jax.tree.map(entries_of_chunk, per_path)
            results = job.pick(run_chunk(problem, shared, chunk, _split_by_path(indices.astype(np.uint32), mesh)))
        return jax.block_until_ready(results) if stays_on_device else jax.device_get(results)

    chunks = []
    firsts = range(0, job.paths, size)
    for first, results in zip(firsts, in_threads(run, firsts, _threads(), are_brief=True), strict=True):
        chunks.append(results)
        report(min(size, job.paths - first))
    join = jnp.concatenate if stays_on_device else np.concatenate
    return jax.tree.map(lambda *parts: join(parts, -1)[..., : job.paths], *chunks)


@partial(jit_on_one_core, static_argnums=(0, 1))
def apply_to_chunk(
    function: PathFunction, loops: Loops, problem: FullProblem, shared: Any, per_path: Any, indices: Array
) -> Any:
    """Returns the function's results for one chunk of paths, as one compiled call."""
    return over_paths(partial(function, problem, shared, loops=loops), per_path, indices)


def _split_by_path(array: np.ndarray, mesh: Mesh | None) -> jax.Array:
    """Puts the array on the device, or if there is a mesh of several, divides its last axis among them."""
    if mesh is None:
        return jax.device_put(array)
    other_axes = [None] * (array.ndim - 1)
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*other_axes, "devices")))


@kept_with_first
def _placed(problem: FullProblem, devices: tuple[jax.Device, ...], sharding: NamedSharding | None) -> FullProblem:
    """Returns the problem with its arrays on the devices. It is kept for each choice of `devices`.

    The body does not read `devices`. It is there as part of the cache's key, since `sharding` is `None` for any single
    device.
    """
    return jax.device_put(problem, sharding)


def _threads() -> int:
    """Returns how many chunks may be in flight at once.

    Programs that span devices must start in one order, or their collectives could wait for each other.
    """
    if len(chosen_devices()) > 1:
        return 1
    return min(THREADS, 2) if is_accelerated() else THREADS
