"""Running any number of paths through the kernel, in chunks that fit the cache."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sdeprob.arrays import Array
from sdeprob.paths.hosts import across_hosts
from sdeprob.paths.kernel import Observer, Walk, channels, walk_chunk
from sdeprob.paths.scheme import Scheme
from sdeprob.problem.problem import Problem
from sdeprob.threads import ONE_CORE, in_threads

_walk_chunk = jax.jit(walk_chunk, static_argnames=("scheme", "observe", "has_twin"), compiler_options=ONE_CORE)


def chunk_size(problem: Problem) -> int:
    """It depends on the problem alone, so that other sizes and starts compile nothing."""
    if not problem.is_random:
        return 32
    numbers = 2**13 if jax.default_backend() == "cpu" else 2**18
    return max(numbers >> max((problem.dimension - 1).bit_length() - 1, 0), 64)


def step_seconds(problem: Problem, scheme: Scheme, jumps: float = 0.0) -> float:
    """The nominal time of one step of one path, twin included, on two CPU cores, with so many jumps in it."""
    drawn = channels(problem, scheme)
    operations = 2 * problem.declared_drift.program.cost + problem.reward.program.cost + 6 * problem.dimension
    if problem.noise is not None and not problem.noise.amplitude.is_constant:
        evaluations = 3 if problem.noise.is_componentwise else 2 + 2 * drawn.increments
        operations += evaluations * (problem.noise.amplitude.program.cost + 4 * problem.dimension)
    boundaries = len(problem.absorbers) + len(problem.reflectors)
    seconds = 1e-9 * (2 * drawn.total + 0.2 * operations + boundaries * (8 + problem.dimension))
    # A chunk takes as many turns as its busiest path needs.
    return (seconds + 2e-8 * len(problem.jumps)) * (2 + jumps + 4 * jumps**0.5) if problem.jumps else seconds


def walk_chunks(
    walk: Walk, starts: np.ndarray, paths: range, scheme: Scheme, observe: Observer, size: int, *, has_twin: bool = True
) -> Iterator[tuple[slice, Any]]:
    """Each chunk's place among all `len(starts) * len(paths)` paths, and its observations, in float64.

    Every start gets the same random numbers, so that differences between starts are sharp. A chunk
    has `size` paths for each device of this host.
    """
    chosen = jax.config.values["jax_default_device"]
    devices = jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]
    mesh, total, size = Mesh(np.array(devices), ("paths",)), len(starts) * len(paths), size * len(devices)
    shardings = (NamedSharding(mesh, PartitionSpec(None, "paths")), NamedSharding(mesh, PartitionSpec("paths")))
    with jax.enable_x64(True):
        walk = jax.device_put(walk, NamedSharding(mesh, PartitionSpec()))

    def run(first: int) -> tuple[slice, Any]:
        start, path = np.divmod(np.minimum(np.arange(first, first + size), total - 1), len(paths))
        lanes = jax.device_put((starts[start].T, (path + paths.start).astype(np.uint32)), shardings)
        seen = _walk_chunk(walk, *lanes, scheme, observe, has_twin=has_twin)
        used = min(size, total - first)
        return slice(first, first + used), jax.tree.map(lambda array: np.asarray(array)[..., :used], seen)

    # Programs that span devices must start in one order, or their collectives could wait for each other.
    yield from in_threads(run, range(0, total, size), 32 if len(devices) == 1 else 1)


def walk_all(
    walk: Walk,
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

    With no `keep` it is the last mark, and there are no twins. `report` is told of the paths that are done.
    Hosts share the paths, unless this one is to work `alone`.
    """

    def run(paths: range) -> Any:
        parts, size = [], chunk_size(walk.problem)
        for place, seen in walk_chunks(walk, starts, paths, scheme, observe, size, has_twin=keep is not None):
            parts.append(jax.tree.map(np.array, keep(seen) if keep else jax.tree.map(lambda a: a[-1, 0], seen)))
            report(place.stop - place.start)
        shape = (len(starts), len(paths))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays, -1).reshape(arrays[0].shape[:-1] + shape), *parts)

    return run(paths) if alone else across_hosts(run, paths)


def walk_traced(walk: Walk, starts: Array, paths: int, scheme: Scheme, observe: Observer, mark: int = 0) -> Any:
    """Observations with last axes `(start, path)`, as one computation that JAX can transform.

    With a `mark`, paths are read there alone, have no twins, and can be differentiated in reverse.
    """
    total = len(starts) * paths
    size = min(chunk_size(walk.problem), total)
    lanes = jnp.minimum(jnp.arange(-(-total // size) * size), total - 1).reshape(-1, size)

    def run(lanes: Array) -> Any:
        chosen = jnp.asarray(starts)[lanes // paths].T
        return walk_chunk(walk, chosen, (lanes % paths).astype(np.uint32), scheme, observe, mark, not mark)

    def joined(array: Array) -> Array:
        flat = jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], lanes.size)[..., :total]
        return flat.reshape(*flat.shape[:-1], len(starts), paths)

    return jax.tree.map(joined, jax.lax.map(jax.checkpoint(run), lanes))
