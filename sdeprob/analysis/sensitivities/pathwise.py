"""First derivatives of the mean from each path's own, in reverse mode, so that their number hardly matters."""

import math
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.compiling import jit, jit_on_one_core
from sdeprob._runtime.progress import OnProgress
from sdeprob._runtime.threads import THREADS, in_threads
from sdeprob.accuracy.gradients import bias_of_gradients, guarded
from sdeprob.accuracy.refinement import refine
from sdeprob.accuracy.sizes import Sizes
from sdeprob.analysis.sensitivities.differences import SensitivityTask, with_unseen
from sdeprob.analysis.sensitivities.inputs import Input, Setting
from sdeprob.analysis.sensitivities.rows import Row, Rows
from sdeprob.analysis.sensitivities.valuations import REPLICATES, OnPaths
from sdeprob.errors import SolverError
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.costs import chunk_size
from sdeprob.simulation.engine import Simulation, simulate_batch
from sdeprob.simulation.scheme import Platen
from sdeprob.solvers.monte_carlo.saved import observe

_PRICES = 4  # that one gradient costs
_CHUNK = 1024
_ROOTS = {"sqrt", "rsqrt", "pow"}


def is_sound(problem: FullProblem) -> bool:
    """Where a root's argument can reach 0, as a variance's does, a path's derivative has no variance of its own."""
    has_root = problem.noise is not None and not _ROOTS.isdisjoint(problem.noise.amplitude.program.on_paths)
    return not (bias_of_gradients(problem) or has_root)


def by_paths(paths: OnPaths, question: SensitivityTask, inputs: list[Input], budget: float) -> tuple[list[Row], float]:
    """The rows, and the seconds spent."""
    gradients = _Gradients(paths, question, inputs)

    def run(sizes: Sizes, report: OnProgress) -> Rows:
        if not np.isfinite(valuations := gradients.valuations(sizes, report)).all():
            raise SolverError("The derivative of some path is not finite.")
        rows = []
        for one, (value, errors) in zip(inputs, map(paths.read, valuations), strict=True):
            effect = question.rare_effect / (3 * question.bumps.first_bump(one, question.lifetime))
            rows.append(Row.of([(value, with_unseen(errors, effect, sizes.paths))], question.sizes(one), "pathwise"))
        return Rows(rows, question.bound)

    def seconds(sizes: Sizes) -> float:
        return _PRICES * paths.seconds(sizes)

    def finer(sizes: Sizes, found: Rows, left: float) -> Sizes | None:
        each = [row.excess(question.bound) for row in found.rows]
        excess = {source: max(one[source] for one in each) for source in each[0]}
        options = (paths.grown(sizes, excess, damping) for damping in (1.0, 0.7, 0.4))
        return next((option for option in options if option != sizes and seconds(option) <= left), None)

    refined = refine(
        paths.first, run, finer, 1.0, seconds=seconds, budget=budget, progress=question.progress, first_limit=math.inf
    )
    return refined.result.rows, refined.seconds


class _Gradients:
    """Paths are differentiated in the problem's own numbers, and the chain rule then leads back to the inputs."""

    def __init__(self, paths: OnPaths, question: SensitivityTask, inputs: list[Input]):
        self._paths = paths
        self._inputs = inputs
        self._base = question.bumps.base
        bumps = question.bumps
        self._known: dict[tuple[Any, ...], Any] = {}

        def split(arrays: dict[str, Array]) -> tuple[Any, Any]:
            varying, self._fixed = eqx.partition(Setting(*guarded(*bumps.setting(arrays))), is_traced)
            return varying

        self._varying, self._backwards = jax.vjp(split, {one.owner: bumps.array(one.owner) for one in inputs})

    def valuations(self, sizes: Sizes, report: OnProgress) -> np.ndarray:
        """One for each input, as `OnPaths` reads them. Biases are measured on a quarter of the paths."""
        simulation = self._paths.simulation(self._base, sizes)
        simulation = simulation._replace(problem=None, noise=simulation.noise._replace(stress=None))  # type: ignore[arg-type]
        each = sizes.paths // REPLICATES
        saves = simulation.save_pairs.tolist()
        size = min(each, _CHUNK, chunk_size(self._base.problem))
        chunks = each // size
        levels = [(0, saves[-1]), (1, saves[-1]), *((0, stop) for stop in saves[-2::-1])]
        studied = max(chunks // 4, 1)
        steps = sizes.replace(paths=None)
        fixed = jax.device_put((self._varying, self._fixed, simulation))

        def gradient(job: tuple[Any, ...]) -> Any:
            _, level, chunk, replicate = job
            numbers = ((chunk * size + np.arange(size)) * REPLICATES + replicate).astype(np.uint32)
            with jax.enable_x64(True):
                return jax.device_get(_gradient(*fixed, numbers, np.array(levels[level], np.int32), saves[-1]))

        jobs = [
            (steps, level, chunk, replicate)
            for level in range(len(levels))
            for chunk in range(studied if level else chunks)
            for replicate in range(REPLICATES)
        ]
        new = [job for job in jobs if job not in self._known]
        for job, found in zip(new, in_threads(gradient, new, THREADS, are_brief=True), strict=True):
            self._known[job] = found
            report(1 / len(new))

        def means(*leaves: np.ndarray) -> np.ndarray:
            fine, others = np.split(np.reshape(leaves, (-1, REPLICATES, *leaves[0].shape)), [chunks])
            changes = others.reshape(-1, studied, *others.shape[1:]).mean(1) - fine[:studied].mean(0)
            return fine.mean(0) + np.concatenate([0 * fine[:1], changes, *[0 * fine[:1]] * (4 - len(levels))])

        averaged = jax.tree.map(means, *(self._known[job] for job in jobs))
        if not jax.tree.leaves(averaged):
            return np.zeros((len(self._inputs), 4, 1 + REPLICATES))
        arrays = jax.device_get(_chained(self._backwards, averaged))
        found = np.array([arrays[one.owner].reshape(4, REPLICATES, -1)[..., one.place] for one in self._inputs])
        return np.concatenate([found.mean(-1, keepdims=True), found], -1)


@partial(jit_on_one_core, static_argnames="room")
def _gradient(varying: Any, fixed: Any, simulation: Simulation, numbers: Array, level: Array, room: int) -> Any:
    """`level` holds whether the paths are coarse, and after how many pairs of steps they are cut."""
    simulation = simulation.at_level(level[0])._replace(save_pairs=level[1:])

    def mean(varying: Any) -> Array:
        problem, start = eqx.combine(varying, fixed)
        starts = jnp.broadcast_to(start[:, None], (len(start), len(numbers)))
        return simulate_batch(
            simulation._replace(problem=problem), starts, numbers, Platen(), observe, room
        ).value.mean()

    return jax.grad(mean)(varying)


@jit
def _chained(backwards: Any, gradients: Any) -> dict[str, Array]:
    return jax.vmap(jax.vmap(backwards))(gradients)[0]
