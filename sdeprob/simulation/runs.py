"""Simulating any number of paths from a batch of starts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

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
from sdeprob.simulation.stress import FIRST_STRESSED
from sdeprob.simulation.time_scales import rates_at
from sdeprob.simulation.xla_backend import run_on_xla

_FEW_PATHS = 512  # for which one of XLA's usual chunks would be nearly all padding
_SAVED_ON_A_CPU = 2**21  # numbers that one of XLA's chunks may save
_SAVED_ON_AN_ACCELERATOR = 2**25


class SavedResults(NamedTuple):
    """What is observed of a path at every save time, on a first axis, and at the last one alone."""

    always: Any
    last: Any


def simulate_all(
    simulation: Simulation,
    starts: Float[np.ndarray, "start d"],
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
        pick: Chooses some of the arrays, and must not compute with them.
        report: Is told of further paths as they are done.
        alone: Whether this host takes all the paths. By default the hosts share them.
        shares_noise: Whether every start gets the same random numbers, which makes differences between starts sharp.
            If not, the paths from all the starts are numbered in one series.
        stays_on_device: Whether results that XLA computes are left on its device.
    """
    problem, grid, noise, save_pairs = simulation
    steps = 2 * int(save_pairs[-1])
    jumps = rates_at(problem, starts).jumps * grid.edges[-1] / max(grid.indices[-1], 1) if problem.jumps else 0.0
    function = _NumberedPath(scheme, observe)
    columns = np.ascontiguousarray(starts.T, float)

    def run(paths: range | np.ndarray) -> Any:
        count = len(starts) * len(paths)
        forecast = costs.forecast(problem, scheme, count, steps, jumps)
        shared = (grid, noise, np.asarray(save_pairs, np.int32))
        job = PathMap(
            function,
            problem,
            shared,
            (columns, _offsets(paths, len(starts), shares_noise)),
            count,
            forecast.seconds,
            pick,
        )

        def on_xla() -> Any:
            size = _chunk_size(simulation, count)
            pairs = pairs_in_a_stage(steps // 2, steps * costs.chunk_step_seconds(problem, scheme, size, jumps))
            run_chunk = None if pairs is None else _Staged(function, pairs)
            return run_on_xla(job, report, size, run_chunk, stays_on_device=stays_on_device)

        results = map_paths(job, report, prefers_kernel=forecast.prefers_kernel, on_xla=on_xla)
        return jax.tree.map(lambda array: array.reshape(*array.shape[:-1], len(starts), len(paths)), results)

    if alone or not shares_noise or jax.process_count() == 1 or not isinstance(paths, range):
        return run(paths)
    return across_hosts(run, paths)


def simulate_levels(
    simulation: Simulation,
    starts: Float[np.ndarray, "start d"],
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
        own = simulation.at_level(level)
        return simulate_all(
            own, starts, paths, scheme, observe, pick, bool if level else report, shares_noise=shares_noise
        )

    if levels == 1:
        return jax.tree.map(lambda array: array[:, None], at_level(0))  # which copies nothing
    return jax.tree.map(lambda *arrays: np.stack(arrays, 1), *map(at_level, range(levels)))


def simulate_traced(
    simulation: Simulation,
    starts: Float[ArrayLike, "start d"],
    paths: int,
    scheme: Scheme,
    observe: Observer,
    pairs: int = 0,
    *,
    levels: int = 2,
    shares_noise: bool = True,
    stressed: int = 0,
) -> Any:
    """Returns what `simulate_levels` does, as one computation that JAX can transform.

    With `pairs`, paths are saved after so many alone, have no coarse paths, and can be differentiated in reverse.
    So many of the last paths are `stressed`.
    """
    starts = jnp.asarray(starts)
    total = len(starts) * paths
    size = min(costs.chunk_size(simulation.problem, total), total)
    chunks = jnp.minimum(jnp.arange(-(-total // size) * size), total - 1).reshape(-1, size)
    simulation = simulation._replace(save_pairs=np.array([pairs])) if pairs else simulation

    def run(indices: Array) -> Any:
        numbers = (indices % paths if shares_noise else indices).astype(np.uint32)
        if stressed:
            numbers += (indices % paths >= paths - stressed) * np.uint32(FIRST_STRESSED - (paths - stressed))

        def simulated(simulation: Simulation) -> Any:
            return simulate_batch(simulation, starts[indices // paths].T, numbers, scheme, observe, pairs)

        if pairs or levels == 1:
            return jax.tree.map(lambda array: array[None], simulated(simulation))
        # The coarse paths take a second turn through the same code, so that a step is compiled once.
        return jax.lax.map(lambda level: simulated(simulation.at_level(level)), np.arange(levels, dtype=np.int32))

    def joined(array: Array) -> Array:
        flat = jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], chunks.size)[..., :total]
        return flat.reshape(*flat.shape[:-1], len(starts), paths).swapaxes(0, 1)

    return jax.tree.map(joined, jax.lax.map(jax.checkpoint(run), chunks))


class _NumberedPath(NamedTuple):
    """The path from its own start, whose number is its index plus its own offset."""

    scheme: Scheme
    observe: Observer

    def __call__(self, problem: FullProblem, shared: Any, own: Any, index: Array, loops: Loops) -> SavedResults:
        start, offset = own
        simulation = Simulation(problem, *shared)
        return _saved(simulate_path(simulation, start, index + offset, self.scheme, self.observe, loops))


class _Staged(NamedTuple):
    """Takes a chunk of such paths in stages of so many pairs."""

    path: _NumberedPath
    pairs: int

    def __call__(self, problem: FullProblem, shared: Any, own: Any, indices: Array, /) -> SavedResults:
        starts, offsets = own
        return _saved(in_stages(Simulation(problem, *shared), starts, indices + offsets, *self.path, self.pairs))


def _offsets(paths: range | np.ndarray, starts: int, shares_noise: bool) -> np.ndarray:
    """Returns what to add to a path's index in the whole call to get its number: for each start, or for each path."""
    first = np.array([paths.start]) if isinstance(paths, range) else paths - np.arange(len(paths))
    return (first - shares_noise * len(paths) * np.arange(starts)[:, None]).astype(np.uint32).ravel()


def _saved(observations: Any) -> SavedResults:
    return SavedResults(observations, jax.tree.map(lambda array: array[-1], observations))


def _chunk_size(simulation: Simulation, paths: int) -> int:
    size = costs.chunk_size(simulation.problem, paths)
    room = _SAVED_ON_AN_ACCELERATOR if is_accelerated() else _SAVED_ON_A_CPU
    each = np.size(simulation.save_pairs) * (simulation.problem.dimension + 1)
    return min(size, _FEW_PATHS if paths <= _FEW_PATHS else size, max(room // each, 1))
