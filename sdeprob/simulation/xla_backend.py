"""Running a function of one path through XLA, on JAX's devices, in chunks of one size so that it is compiled once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from sdeprob._runtime.caching import kept_with_first
from sdeprob._runtime.compiling import jit_on_one_core
from sdeprob._runtime.devices import chosen_devices, is_accelerated
from sdeprob._runtime.threads import THREADS, in_threads
from sdeprob._tracing.batching import over_paths
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathFunction, PathMap

# Takes the problem, the shared arrays, and one chunk's own arrays and indices, and gives the function's results.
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

    `run_chunk` replaces the one compiled call for a chunk.
    """
    run_chunk = run_chunk or partial(apply_to_chunk, job.function, Loops.for_xla())
    devices = chosen_devices()
    is_float64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    mesh = Mesh(np.array(devices), ("devices",)) if len(devices) > 1 else None
    everywhere = mesh and NamedSharding(mesh, PartitionSpec())
    problem = _placed(job.problem, tuple(devices), everywhere)
    shared = jax.device_put(job.shared, everywhere)
    own = jax.device_get(job.own)
    size *= len(devices)

    def by_path(array: np.ndarray) -> Array:
        return jax.device_put(array, mesh and NamedSharding(mesh, PartitionSpec(*[None] * (array.ndim - 1), "devices")))

    def run(first: int) -> Any:
        indices = np.minimum(np.arange(first, first + size), job.paths - 1)  # the last path fills the last chunk
        with jax.enable_x64(is_float64):
            chunk = jax.tree.map(lambda array: by_path(array.take(indices // (job.paths // array.shape[-1]), -1)), own)
            results = job.pick(run_chunk(problem, shared, chunk, by_path(indices.astype(np.uint32))))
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
    function: PathFunction, loops: Loops, problem: FullProblem, shared: Any, own: Any, indices: Array
) -> Any:
    return over_paths(partial(function, problem, shared, loops=loops), own, indices)


@kept_with_first
def _placed(problem: FullProblem, devices: tuple[jax.Device, ...], sharding: NamedSharding | None) -> FullProblem:
    return jax.device_put(problem, sharding)


def _threads() -> int:
    """Programs that span devices must start in one order, or their collectives could wait for each other."""
    if len(chosen_devices()) > 1:
        return 1
    return min(THREADS, 2) if is_accelerated() else THREADS
