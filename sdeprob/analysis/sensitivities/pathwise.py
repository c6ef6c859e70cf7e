"""First derivatives of the mean by the pathwise method: `d E[G] / dθ = E[dG / dθ]`, with the noise held fixed.

Each path's return `G` is differentiated in reverse mode, so the number of inputs hardly matters to the cost. The
identity holds only if no path's return jumps as `θ` moves, which `is_sound` checks.

`valuations.py` explains raw estimates, and their levels, replicates and cuts.
"""

import math
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt32

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.compiling import jit, jit_on_one_core
from sdeprob._runtime.progress import OnProgress
from sdeprob._runtime.threads import THREADS, in_threads
from sdeprob.accuracy.gradients import bias_of_gradients, guarded
from sdeprob.accuracy.refinement import Measured, refine
from sdeprob.accuracy.sizes import Sizes
from sdeprob.analysis.sensitivities.derivatives import DAMPINGS, Derivatives, SensitivityRequest, with_largest_excess
from sdeprob.analysis.sensitivities.inputs import BumpableModel, Input, Scenario
from sdeprob.analysis.sensitivities.valuations import PATH_LEVELS, REPLICATES, PathValuation
from sdeprob.errors import SolverError
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.costs import chunk_size
from sdeprob.simulation.engine import Simulation, simulate_batch
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.solvers.monte_carlo.saved import observe

_GRADIENT_COST = 4  # the time of a path's gradient, over that of the path alone
_LARGEST_CHUNK = 1024  # paths that are differentiated in one call


def is_sound(problem: FullProblem) -> bool:
    """Returns whether pathwise derivatives are unbiased, and have a finite variance.

    They may have none if the diffusion takes a root of the state, which can reach 0 as Heston's variance does.
    """
    has_a_root = problem.noise is not None and problem.noise.amplitude.has_root_on_paths
    return not (bias_of_gradients(problem) or has_a_root)


def by_paths(
    valuation: PathValuation, request: SensitivityRequest, inputs: list[Input], budget: float
) -> tuple[list[Derivatives], float]:
    """Returns the first derivative in each input, and the nominal seconds that were spent. All share the same paths."""
    gradients = _PathGradients(valuation, request.model, inputs)

    def seconds(sizes: Sizes) -> float:
        return _GRADIENT_COST * valuation.seconds(sizes)

    def run(sizes: Sizes, report: OnProgress) -> Measured[list[Derivatives]]:
        raw_by_input = gradients.raw_estimates(sizes, report)
        if not np.isfinite(raw_by_input).all():
            raise SolverError("The derivative of some path is not finite.")
        rows = []
        for wrt, raw in zip(inputs, raw_by_input, strict=True):
            least_bar = request.unseen_change(sizes.paths) / request.natural_change(wrt)
            derivative = valuation.read(raw).with_unseen_outcomes(least_bar)
            rows.append(Derivatives.of([derivative], request.natural_sizes(wrt), method="pathwise"))
        return with_largest_excess(rows, request.bound)

    def finer(sizes: Sizes, found: Measured[list[Derivatives]], seconds_left: float) -> Sizes | None:
        """Returns sizes that are grown for each source's largest excess over the inputs, if the time allows any."""
        by_input = [row.excess_by_source(request.bound) for row in found.value]
        largest = {source: max(excess[source] for excess in by_input) for source in by_input[0]}
        for damping in DAMPINGS:
            option = valuation.grown(sizes, largest, damping)
            if option != sizes and seconds(option) <= seconds_left:
                return option
        return None

    refined = refine(
        valuation.first,
        run,
        finer,
        tol=1.0,
        seconds=seconds,
        budget=budget,
        progress=request.progress,
        first_limit=math.inf,
    )
    return refined.result.value, refined.seconds


class _GradientJob(NamedTuple):
    """One chunk of one replicate's paths at one level. A later run that only adds paths reuses its result."""

    sizes: Sizes  # without the number of paths
    is_coarse: bool  # whether the paths take double steps
    pairs: int  # of steps, after which they are cut
    paths: range  # their numbers


class _PathGradients:
    """Gives the raw estimates of the mean's derivative in each input.

    The chain rule is applied in two parts. Paths are differentiated in the scenario's own arrays, which are those of
    the traced problem and the start. Only the means of those gradients are then pulled back to the inputs. So a
    gradient is a `Scenario` too, whose leaves are the derivatives in the arrays that depend on the inputs.
    """

    def __init__(self, valuation: PathValuation, model: BumpableModel, inputs: list[Input]):
        self._valuation = valuation
        self._base = model.base
        self._inputs = inputs
        self._finished: dict[_GradientJob, Scenario] = {}

        def partitioned(arrays: dict[str, Array]) -> tuple[Scenario, Scenario]:
            """Returns the part of the scenario that depends on these arrays, and the part that does not."""
            problem, start = model.with_arrays(arrays)
            return eqx.partition(Scenario(*guarded(problem, start)), is_traced)

        arrays = {wrt.array_name: model.array(wrt.array_name) for wrt in inputs}
        self._varying, self._pullback, self._fixed = jax.vjp(partitioned, arrays, has_aux=True)

    def raw_estimates(self, sizes: Sizes, report: OnProgress) -> Float[np.ndarray, "input level column"]:
        """Returns each input's raw estimates, in the form that `PathValuation.read` takes."""
        gradients = self._mean_gradients(sizes, report)
        if not jax.tree.leaves(gradients):  # nothing depends on the inputs
            return np.zeros((len(self._inputs), PATH_LEVELS, 1 + REPLICATES))
        by_array = jax.device_get(_pulled_back(self._pullback, gradients))
        # The axes are [input, level, replicate]. The mean over the replicates then goes in front as column 0.
        by_replicate = np.array(
            [by_array[wrt.array_name].reshape(PATH_LEVELS, REPLICATES, -1)[..., wrt.position] for wrt in self._inputs]
        )
        return np.concatenate([by_replicate.mean(-1, keepdims=True), by_replicate], -1)

    def _mean_gradients(self, sizes: Sizes, report: OnProgress) -> Scenario:
        """Returns the mean gradient, with the leading axes `(level, replicate)` on each leaf.

        The levels after the first only measure biases, so they take just a quarter of the paths.
        """
        simulation = self._valuation.simulation(self._base, sizes)
        paths_per_replicate = sizes.paths // REPLICATES
        chunk_paths = min(paths_per_replicate, _LARGEST_CHUNK, chunk_size(self._base.problem))
        chunks = paths_per_replicate // chunk_paths
        studied_chunks = max(chunks // 4, 1)

        def jobs_of_a_level(is_coarse: bool, pairs: int, chunks: int) -> list[_GradientJob]:
            """Returns a job for each chunk and each replicate. Paths are dealt to the replicates in turn."""
            stride = chunk_paths * REPLICATES
            return [
                _GradientJob(sizes.replace(paths=None), is_coarse, pairs, range(first, begin + stride, REPLICATES))
                for begin in range(0, chunks * stride, stride)
                for first in range(begin, begin + REPLICATES)
            ]

        *earlier_cuts, last_cut = simulation.save_pairs.tolist()
        jobs = jobs_of_a_level(False, last_cut, chunks) + jobs_of_a_level(True, last_cut, studied_chunks)
        for cut in reversed(earlier_cuts):
            jobs += jobs_of_a_level(False, cut, studied_chunks)
        self._finish(jobs, simulation, report)

        def means(*leaves: np.ndarray) -> np.ndarray:
            # There is one leaf for each job, and the replicate varies fastest: the axes are [chunk, replicate, *array].
            return _means_by_level(np.reshape(leaves, (-1, REPLICATES, *leaves[0].shape)), chunks, studied_chunks)

        return jax.tree.map(means, *(self._finished[job] for job in jobs))

    def _finish(self, jobs: list[_GradientJob], simulation: Simulation, report: OnProgress) -> None:
        """Computes and keeps the gradients of those jobs that no run has yet done, in several threads."""
        noise = simulation.noise
        on_the_device = jax.device_put((self._varying, self._fixed, simulation.grid, noise))
        most_pairs = int(simulation.save_pairs[-1])

        def gradient(job: _GradientJob) -> Scenario:
            numbers = np.arange(job.paths.start, job.paths.stop, job.paths.step, dtype=np.uint32)
            level = np.array([job.is_coarse, job.pairs], np.int32)
            with jax.enable_x64(True):
                return jax.device_get(_gradient_of_the_mean(*on_the_device, numbers, level, most_pairs))

        new_jobs = [job for job in jobs if job not in self._finished]
        for job, result in zip(new_jobs, in_threads(gradient, new_jobs, THREADS, are_brief=True), strict=True):
            self._finished[job] = result
            report(1 / len(new_jobs))


def _means_by_level(
    by_chunk: Float[np.ndarray, "chunk replicate *array"], chunks: int, studied_chunks: int
) -> Float[np.ndarray, "level replicate *array"]:
    """Returns the mean at each of the `PATH_LEVELS`, from the results of all chunks, one level after another.

    The first level has `chunks` chunks, and each other repeats the first `studied_chunks` of those. Its mean is that
    of the first level, plus the change that it makes on the chunks that they share. A level with no chunks makes none.
    """
    fine, others = np.split(by_chunk, [chunks])
    other_means = others.reshape(-1, studied_chunks, *others.shape[1:]).mean(1)
    changes = np.zeros((PATH_LEVELS, *fine.shape[1:]), fine.dtype)
    changes[1 : 1 + len(other_means)] = other_means - fine[:studied_chunks].mean(0)
    return fine.mean(0) + changes


@partial(jit_on_one_core, static_argnames="most_pairs")
def _gradient_of_the_mean(
    varying: Scenario,
    fixed: Scenario,
    grid: TimeGrid,
    noise: NoiseSource,
    numbers: UInt32[jax.Array, " path"],
    level: Int[jax.Array, " 2"],
    most_pairs: int,
) -> Scenario:
    """Returns the gradient in `varying` of the mean return of the paths that have these numbers.

    Args:
        varying: The scenario's arrays that depend on the inputs. `fixed` has all the others.
        level: Whether the paths are coarse, and after how many pairs of steps they are cut. Both are traced, so that
            all levels share compiled code.
        most_pairs: A bound on that cut, which reverse mode must know when it compiles.
    """

    def mean_return(varying: Scenario) -> jax.Array:
        problem, start = eqx.combine(varying, fixed)
        simulation = Simulation(problem, grid, noise, save_pairs=level[1:]).at_level(level[0])
        starts = jnp.broadcast_to(start[:, None], (len(start), len(numbers)))
        return simulate_batch(simulation, starts, numbers, Platen(), observe, most_pairs).value.mean()

    return jax.grad(mean_return)(varying)


@jit
def _pulled_back(pullback: jax.tree_util.Partial, gradients: Scenario) -> dict[str, jax.Array]:
    """Returns the gradients in the inputs' arrays, by name. All leaves have the leading axes `(level, replicate)`."""
    (by_array,) = jax.vmap(jax.vmap(pullback))(gradients)
    return by_array
