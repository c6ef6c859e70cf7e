"""Sketch-DP and Sketch-TD on a finite chain."""

import dataclasses
import math
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.progress import OnProgress, no_progress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import Size, size, sizes_of
from sdeprob.accuracy.solution import Task
from sdeprob.pde.ranges import Range
from sdeprob.solvers.bellman.iteration import fixed_point
from sdeprob.solvers.chains.estimator import ChainEstimator, Solved, states
from sdeprob.solvers.chains.outcomes import Outcomes, lifetime, outcomes
from sdeprob.solvers.chains.paths import moves
from sdeprob.solvers.sketch_dp.diagnostics import Sketch
from sdeprob.solvers.sketch_dp.space import Sketching, SketchSpace, focused
from sdeprob.solvers.sketch_dp.sweeps import Backup, applied, relative_change


class ChainSketchEstimator(ChainEstimator[Any]):
    """What `SketchDP` does on a chain, where it has no use for `nodes` or `steps`."""

    @cached_property
    def sizes(self) -> list[Size]:
        return [self.given._feature_size(expects_atoms=True)]

    def first_sizes(self) -> dict[str, int | None]:
        return {size.name: None for size in sizes_of(self.given)} | super().first_sizes()

    def cost(self, solver: Any) -> Cost:
        problem = self.task.problem
        count = self.task.problem.size
        size = solver._family.count + 1
        sweep = 1e-6 + count * size * (5e-11 * count + 1e-9 * size)
        return Cost(self.setup(solver)[1] + 25 * lifetime(problem) * sweep, 8 * count * (2 * count + 4 * size**2))

    def setup(self, solver: Sketching) -> tuple[int, float]:
        """The number of Bellman matrices, and the seconds to fit them and to impute."""
        problem = self.task.problem
        size = solver._family.count + 1
        count = problem.size + _outcome_count(solver) * sum(len(reward.states) for reward in problem.random_rewards)
        return count, 0.05 + count * size**2 * (6e-8 + 1e-9 * size) + 6e-9 * size**3 * len(self.task.starts)

    def prepare(self, span: Range) -> Range:
        starts = self.task.starts
        trial = dataclasses.replace(self.given, features=32)
        some = ChainSketchEstimator(trial, self.task._replace(starts=starts[:: len(starts) // 16 + 1]))
        return focused(span, some.solve_on(trial, span, no_progress).laws)

    def solve_on(self, solver: Any, span: Range, report: OnProgress) -> Solved:
        problem = self.task.problem
        space = solver._space(span)
        rewards = outcomes(problem, _outcome_count(solver))
        matrices, residual = space.matrices(problem.fixed, np.full(problem.size, problem.factor))
        for random_reward in problem.random_rewards:
            for state in random_reward.states:
                _, gains, chances = (column[rewards.state == state] for column in rewards)
                matrices[state], error = space.expected_matrix(gains, chances, problem.factor)
                residual = max(residual, error)
        # An ending is a discount of 0, which no matrix is needed for: the last reward is the whole return.
        last = _last_rewards(space, rewards) * problem.ending[:, None]
        backup = Backup(matrices, problem.transition.toarray(), problem.transition @ last)
        going = space.at(np.zeros(problem.size)) * (1 - problem.ending[:, None])
        going, _ = fixed_point(backup.repeated(math.ceil(2 * lifetime(problem))), going, relative_change, 1e-12, 2.0)
        report(1.0)
        return _solved(self.task, space, going + last, matrices, residual)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SketchTD(Sketching):
    """Learns the sketches of a `MarkovChain` from sampled transitions (Wenliang and others, 2024).

    Each sample `(x, r, x')` moves `U(x)` towards `B_r U(x')`. The step size falls, and the later
    iterates are averaged. Each further digit costs a hundredfold.

    Args:
        features: A family from `sp.sketch`, or a number of sigmoids.
        transitions: The number sampled from each state.
    """

    transitions: int | None = size(2**13, order=0.5, factor=0.7)

    def _estimator(self, task: Task) -> Estimator | None:
        return _TDEstimator(self, task) if task.is_chain else None


class _TDEstimator(ChainSketchEstimator):
    @cached_property
    def sizes(self) -> list[Size]:
        (transitions,) = sizes_of(self.given)
        life = math.ceil(lifetime(self.task.problem))
        transitions = transitions._replace(first=max(transitions.first, 200 * life), least=4)
        return [self.given._feature_size(expects_atoms=True), transitions]

    def cost(self, solver: SketchTD) -> Cost:
        (count, seconds) = self.setup(solver)
        size = solver._family.count + 1
        step = 3e-6 + self.task.problem.size * (2e-7 + 1e-9 * size**2)
        return Cost(seconds + (solver.transitions or 0) * step, 32 * count * size**2)

    def solve_on(self, solver: SketchTD, span: Range, report: OnProgress) -> Solved:
        task = self.task
        problem = self.task.problem
        space = solver._space(span)
        rewards = outcomes(problem, _outcome_count(solver))
        matrices, residual = space.matrices(rewards.value, np.full(len(rewards.value), problem.factor))
        # Runs of other lengths get other samples, so that their difference shows the sampling error.
        key = jax.random.fold_in(jax.random.wrap_key_data(task.key, impl="threefry2x32"), solver.transitions or 0)
        tables = (rewards.thresholds(), *moves(problem), matrices, space.at(rewards.value))
        first = space.at(np.zeros(problem.size))
        embeddings = np.asarray(_learned(tables, first, key, solver.transitions, lifetime(problem)))
        report(1.0)
        mean_matrices = np.add.reduceat(matrices * rewards.chance[:, None, None], _firsts(rewards))
        return _solved(task, space, embeddings, mean_matrices, residual)


@jit
def _learned(tables: tuple[Array, ...], embeddings: Array, key: Array, transitions: Array, life: Array) -> Array:
    paying, moving, targets, matrices, paid = tables
    count = len(embeddings)
    burn_in = jnp.minimum(transitions // 4, 100 * life).astype(int)

    def update(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        embeddings, average = carry
        uniforms = jnp.arange(count) + jax.random.uniform(jax.random.fold_in(key, step), (2, count))
        outcome = jnp.searchsorted(paying, uniforms[0], side="right")
        following = targets[jnp.searchsorted(moving, uniforms[1], side="right")]
        onward = applied(matrices[outcome], embeddings[jnp.minimum(following, count - 1)])
        target = jnp.where((following < count)[:, None], onward, paid[outcome])
        embeddings += (1 + step / (10 * life)) ** -0.6 * (target - embeddings)
        return embeddings, average + (embeddings - average) / jnp.maximum(step + 1 - burn_in, 1)

    return jax.lax.fori_loop(0, transitions, update, (embeddings, embeddings))[1]


def _outcome_count(solver: Sketching) -> int:
    return int(np.clip(2 * solver._family.count + 1, 33, 257))


def _firsts(rewards: Outcomes) -> np.ndarray:
    return np.flatnonzero(np.diff(rewards.state, prepend=-1))


def _last_rewards(space: SketchSpace, rewards: Outcomes) -> np.ndarray:
    return np.add.reduceat(space.at(rewards.value) * rewards.chance[:, None], _firsts(rewards))


def _solved(task: Task, space: SketchSpace, embeddings: np.ndarray, matrices: np.ndarray, residual: float) -> Solved:
    sketch = Sketch(space.features, np.arange(len(embeddings))[:, None], embeddings, matrices, space.readout, residual)
    at_starts = np.nan_to_num(embeddings[states(task)], posinf=0, neginf=0)
    return Solved(space.imputed(at_starts), at_starts @ space.readout, sketch)
