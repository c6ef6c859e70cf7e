"""Simulating any number of paths from a batch of starts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt32

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.devices import is_accelerated
from sdeprob._runtime.hosts import across_hosts
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation import costs
from sdeprob.simulation.backends import map_paths
from sdeprob.simulation.engine import Observer, Simulation, simulate_batch, simulate_path
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathMap
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.stages import in_stages, pairs_in_a_stage
from sdeprob.simulation.time_scales import rates_at
from sdeprob.simulation.xla_backend import run_on_xla

_FEW_PATHS = 512  # for which one of XLA's usual chunks would be nearly all padding
_SAVED_ON_A_CPU = 2**21  # numbers that one of XLA's chunks may save on a CPU
_SAVED_ON_AN_ACCELERATOR = 2**25  # numbers that it may save on an accelerator


class SavedResults(NamedTuple):
    """What is observed of a path at every save time, on a first axis, and at the last one alone."""

    always: Any
    last: Any


def simulate_all(
    simulation: Simulation,
    starts: Float[Array, "start d"],
    paths: range | Int[np.ndarray, " path"],
    scheme: Scheme,
    observe: Observer,
    pick: Callable[[SavedResults], Any] = lambda saved: saved.last,
    report: Callable[[int], object] = bool,
    *,
    alone: bool = False,
    shares_noise: bool = True,
    stays_on_device: bool = False,
) -> Any:
    """Returns the observations that `pick` chooses, in the problem's precision, with last axes `(start, path)`.

    Args:
        paths: The numbers of the paths from each start.
        pick: Chooses some of the arrays, and must not compute with them. The native back end calls it before the run,
            with an integer in place of each array, to learn which results to store.
        report: Is called with the number of further paths, as they are done. The default, `bool`, does nothing.
        alone: Whether this host takes all the paths. By default the hosts share a range of paths with shared
            noise. Either way every host gets all the results.
        shares_noise: Whether every start gets the same random numbers, which makes differences between starts sharp.
            If not, the paths from all the starts are numbered in one series.
        stays_on_device: Whether results that XLA computes are left on its device.
    """
    problem, grid, noise, save_pairs = simulation
    steps = 2 * int(save_pairs[-1])
    jumps_per_step = 0.0
    if problem.jumps:
        # This estimate serves only the cost model. It is the rate of jumps times the mean length of a step, which is
        # the grid's span over its number of steps.
        jumps_per_step = float(rates_at(problem, starts).jumps * grid.edges[-1] / max(grid.indices[-1], 1))
    function = _NumberedPath(scheme, observe)
    start_columns = np.ascontiguousarray(starts.T, float)

    def run(paths: range | np.ndarray) -> Any:
        count = len(starts) * len(paths)
        forecast = costs.forecast(problem, scheme, count, steps, jumps_per_step)
        shared = (grid, noise, np.asarray(save_pairs, np.int32))
        per_path = (start_columns, _offsets(paths, len(starts), shares_noise))
        job = PathMap(function, problem, shared, per_path, count, forecast.seconds, pick)

        def on_xla() -> Any:
            size = _chunk_size(simulation, count)
            chunk_seconds = steps * costs.chunk_step_seconds(problem, scheme, size, jumps_per_step)
            pairs = pairs_in_a_stage(steps // 2, chunk_seconds)
            run_chunk = None if pairs is None else partial(_chunk_in_stages, function, pairs)
            return run_on_xla(job, report, size, run_chunk, stays_on_device=stays_on_device)

        results = map_paths(job, report, prefers_kernel=forecast.prefers_kernel, on_xla=on_xla)
        return jax.tree.map(lambda array: array.reshape(*array.shape[:-1], len(starts), len(paths)), results)

    # `across_hosts` can cut only a range into parts. Without shared noise a path's number depends on how many paths the
    # call has (see `_offsets`), so parts would change the numbers, and two hosts would use the same ones.
    if alone or not shares_noise or jax.process_count() == 1 or not isinstance(paths, range):
        return run(paths)
    return across_hosts(run, paths)


def simulate_levels(
    simulation: Simulation,
    starts: Float[Array, "start d"],
    paths: range,
    scheme: Scheme,
    observe: Observer,
    select: Callable[[Any], Any] = lambda observations: observations,
    report: Callable[[int], object] = bool,
    *,
    levels: int = 2,
    shares_noise: bool = True,
) -> Any:
    """Returns the selected observations, with axes `(save, level, ..., start, path)`. The rest is as in `simulate_all`.

    Level 0 has the fine paths, and level 1 the coarse ones, which take double steps through the same noise.
    """

    def pick(saved: SavedResults) -> Any:
        return select(saved.always)

    def at_level(level: int) -> Any:
        report_level = report if level == 0 else bool  # only the fine paths count as progress
        return simulate_all(
            simulation.at_level(level), starts, paths, scheme, observe, pick, report_level, shares_noise=shares_noise
        )

    if levels == 1:
        return jax.tree.map(lambda array: array[:, None], at_level(0))  # which copies nothing
    return jax.tree.map(lambda *arrays: np.stack(arrays, 1), *map(at_level, range(levels)))


def simulate_traced(
    simulation: Simulation,
    starts: Float[Array, "start d"],
    paths: int,
    scheme: Scheme,
    observe: Observer,
    pairs: int = 0,
    *,
    levels: int = 2,
    shares_noise: bool = True,
) -> Any:
    """Returns what `simulate_levels` does, as one computation that JAX can transform.

    It is for calls under `jit`, `vmap` or `grad`, so it always uses XLA. The paths are numbered from 0.

    Args:
        paths: The number of paths from each start.
        pairs: If not 0, paths are saved only after so many pairs of steps, have no coarse paths, and can be
            differentiated in reverse.
    """
    starts = jnp.asarray(starts)
    total = len(starts) * paths
    size = min(costs.chunk_size(simulation.problem, total), total)
    # The last path fills up the last chunk. The indices are computed on the device, and so are no constant to compile.
    chunk_count = -(-total // size)
    chunks = jnp.minimum(jnp.arange(chunk_count * size), total - 1).reshape(-1, size)
    if pairs:
        simulation = simulation._replace(save_pairs=np.array([pairs]))

    def run(indices: jax.Array) -> Any:
        # The index `i` stands for the path `i % paths` from the start `i // paths`.
        numbers = (indices % paths if shares_noise else indices).astype(np.uint32)

        def simulated(simulation: Simulation) -> Any:
            return simulate_batch(simulation, starts[indices // paths].T, numbers, scheme, observe, pairs)

        if pairs or levels == 1:
            return jax.tree.map(lambda array: array[None], simulated(simulation))
        # The coarse paths take a second turn through the same code, so that a step is compiled once.
        return jax.lax.map(lambda level: simulated(simulation.at_level(level)), np.arange(levels, dtype=np.int32))

    def joined(array: jax.Array) -> jax.Array:
        """Turns the axes `(chunk, level, save, ..., path in chunk)` into `(save, level, ..., start, path)`."""
        flat = jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], chunks.size)[..., :total]
        return flat.reshape(*flat.shape[:-1], len(starts), paths).swapaxes(0, 1)

    # With the checkpoint, a gradient computes each chunk again, and so holds the states of only one chunk at a time.
    return jax.tree.map(joined, jax.lax.map(jax.checkpoint(run), chunks))


class _NumberedPath(NamedTuple):
    """This `PathFunction` simulates a path from its start. The path's number is its index plus its offset."""

    scheme: Scheme
    observe: Observer

    def __call__(self, problem: FullProblem, shared: Any, per_path: Any, index: Array, loops: Loops) -> SavedResults:
        start, offset = per_path
        simulation = Simulation(problem, *shared)
        return _saved(simulate_path(simulation, start, index + offset, self.scheme, self.observe, loops))


def _chunk_in_stages(
    function: _NumberedPath, pairs: int, problem: FullProblem, shared: Any, per_path: Any, indices: Array
) -> SavedResults:
    """Returns the function's results for one chunk of paths, which it takes in stages of so many pairs of steps."""
    starts, offsets = per_path
    simulation = Simulation(problem, *shared)
    return _saved(in_stages(simulation, starts, indices + offsets, function.scheme, function.observe, pairs))


def _offsets(paths: range | np.ndarray, starts: int, shares_noise: bool) -> UInt32[np.ndarray, " offset"]:
    """Returns what to add to a path's index in the whole call to get its number, modulo 2³².

    There is one offset for each start if the paths are a range, and otherwise one for each start and path.

    For two starts and `range(10, 13)`, the indices are 0 to 5. With shared noise the offsets are 10 and 7, so both
    starts get the numbers 10 to 12. Without it they are 10 and 10, which gives the numbers 10 to 15.
    """
    of_first_start = np.array([paths.start]) if isinstance(paths, range) else paths - np.arange(len(paths))
    # To share noise, the paths from a later start take the same numbers again, so the earlier paths are subtracted.
    earlier_paths = len(paths) * np.arange(starts) if shares_noise else np.zeros(starts, int)
    return (of_first_start - earlier_paths[:, None]).astype(np.uint32).ravel()


def _saved(observations: Any) -> SavedResults:
    """Offers the last save time as a result of its own, since `pick` can choose an array but cannot slice one."""
    return SavedResults(observations, jax.tree.map(lambda array: array[-1], observations))


def _chunk_size(simulation: Simulation, paths: int) -> int:
    """Returns XLA's usual size of chunk, or a smaller one if the paths are few or if each of them saves much."""
    size = costs.chunk_size(simulation.problem, paths)
    if paths <= _FEW_PATHS:
        size = min(size, _FEW_PATHS)
    most_saved = _SAVED_ON_AN_ACCELERATOR if is_accelerated() else _SAVED_ON_A_CPU
    saved_per_path = np.size(simulation.save_pairs) * (simulation.problem.dimension + 1)
    return min(size, max(most_saved // saved_per_path, 1))
