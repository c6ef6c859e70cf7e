"""Sketch-DP and Sketch-TD on a finite chain."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import Size, Sizes, size, sizes_of
from sdeprob.accuracy.solution import Task
from sdeprob.pde.ranges import Range
from sdeprob.solvers.chains.estimator import ChainEstimator, ChainSolution, states
from sdeprob.solvers.chains.outcomes import Outcomes, lifetime, outcomes
from sdeprob.solvers.chains.paths import moves
from sdeprob.solvers.iteration import fixed_point
from sdeprob.solvers.sketch_dp import features as families
from sdeprob.solvers.sketch_dp.diagnostics import Sketch
from sdeprob.solvers.sketch_dp.features import Features, Sigmoid
from sdeprob.solvers.sketch_dp.sizing import feature_size, space_on, with_described_features, with_restored_features
from sdeprob.solvers.sketch_dp.space import SketchSpace, focused
from sdeprob.solvers.sketch_dp.sweeps import Backup, applied, relative_change


class SweepsOnAChain(NamedTuple):
    """The `ChainMethod` of `SketchDP`. It has no use for the `declared` sizes, which are `nodes` and `steps`."""

    task: Task
    family: Features
    declared: Sequence[Size] = ()

    @property
    def sizes(self) -> list[Size]:
        unused = [size._replace(first=None) for size in self.declared]
        return [*unused, feature_size(self.family, expects_atoms=True)]

    def cost(self, sizes: Sizes) -> Cost:
        problem = self.task.problem
        count = problem.size
        size = sizes.features + 1
        sweep = 1e-6 + count * size * (5e-11 * count + 1e-9 * size)
        seconds = _setting_up(self.task, sizes)[1] + 25 * lifetime(problem) * sweep
        return Cost(seconds, 8 * count * (2 * count + 4 * size**2))

    def prepare(self, span: Range) -> Range:
        return _focused_on_the_laws(self.task, span)

    def solve(self, sizes: Sizes, span: Range) -> ChainSolution:
        problem = self.task.problem
        space = space_on(span, self.family, sizes.features)
        rewards = outcomes(problem, _outcome_count(sizes))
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
        return _solved(self.task, space, going + last, matrices, residual)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SketchTD(BuiltIn):
    """Learns the sketches of a `MarkovChain` from sampled transitions (Wenliang and others, 2024).

    Each sample `(x, r, x')` moves `U(x)` towards `B_r U(x')`. The step size falls, and the later
    iterates are averaged. Each further digit costs a hundredfold.

    Args:
        features: A family from `sp.sketch`, or a number of sigmoids.
        transitions: The number sampled from each state.
    """

    features: Any = None
    transitions: int | None = size(2**13, order=0.5, factor=0.7)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(lambda _, given: families.checked(given), "features")

    def estimator(self, task: Task) -> Estimator | None:
        if not task.is_chain:
            return None
        method = _TemporalDifferences(task, families.checked(self.features), sizes_of(self)["transitions"])
        return ChainEstimator(self, task, method)

    def _describe(self) -> dict[str, Any]:
        return with_described_features(super()._describe(), self.features)

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(**with_restored_features(arguments))


class _TemporalDifferences(NamedTuple):
    """The `ChainMethod` of `SketchTD`."""

    task: Task
    family: Features
    transitions: Size

    @property
    def sizes(self) -> list[Size]:
        first = max(self.transitions.first or 0, 200 * math.ceil(lifetime(self.task.problem)))
        return [feature_size(self.family, expects_atoms=True), self.transitions._replace(first=first, least=4)]

    def cost(self, sizes: Sizes) -> Cost:
        count, seconds = _setting_up(self.task, sizes)
        size = sizes.features + 1
        step = 3e-6 + self.task.problem.size * (2e-7 + 1e-9 * size**2)
        return Cost(seconds + sizes.transitions * step, 32 * count * size**2)

    def prepare(self, span: Range) -> Range:
        return _focused_on_the_laws(self.task, span)

    def solve(self, sizes: Sizes, span: Range) -> ChainSolution:
        task = self.task
        problem = task.problem
        space = space_on(span, self.family, sizes.features)
        rewards = outcomes(problem, _outcome_count(sizes))
        matrices, residual = space.matrices(rewards.value, np.full(len(rewards.value), problem.factor))
        # Runs of other lengths get other samples, so that their difference shows the sampling error.
        key = jax.random.fold_in(jax.random.wrap_key_data(task.key, impl="threefry2x32"), sizes.transitions)
        tables = (rewards.thresholds(), *moves(problem), matrices, space.at(rewards.value))
        first = space.at(np.zeros(problem.size))
        embeddings = np.asarray(_learned(tables, first, key, sizes.transitions, lifetime(problem)))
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


def _setting_up(task: Task, sizes: Sizes) -> tuple[int, float]:
    """Returns the number of Bellman matrices, and the seconds to fit them and to impute the laws."""
    problem = task.problem
    size = sizes.features + 1
    count = problem.size + _outcome_count(sizes) * sum(len(reward.states) for reward in problem.random_rewards)
    return count, 0.05 + count * size**2 * (6e-8 + 1e-9 * size) + 6e-9 * size**3 * len(task.starts)


def _focused_on_the_laws(task: Task, span: Range) -> Range:
    """Returns the range, graded towards the laws that a few sigmoids find at some of the starts."""
    trial = SweepsOnAChain(task._replace(starts=task.starts[:: len(task.starts) // 16 + 1]), Sigmoid())
    return focused(span, trial.solve(Sizes(features=32), span).laws)


def _outcome_count(sizes: Sizes) -> int:
    """Returns the number of outcomes that stand for a random reward."""
    return int(np.clip(2 * sizes.features + 1, 33, 257))


def _firsts(rewards: Outcomes) -> np.ndarray:
    return np.flatnonzero(np.diff(rewards.state, prepend=-1))


def _last_rewards(space: SketchSpace, rewards: Outcomes) -> np.ndarray:
    return np.add.reduceat(space.at(rewards.value) * rewards.chance[:, None], _firsts(rewards))


def _solved(
    task: Task, space: SketchSpace, embeddings: np.ndarray, matrices: np.ndarray, residual: float
) -> ChainSolution:
    sketch = Sketch(space.features, np.arange(len(embeddings))[:, None], embeddings, matrices, space.readout, residual)
    at_starts = np.nan_to_num(embeddings[states(task)], posinf=0, neginf=0)
    return ChainSolution(space.imputed(at_starts), at_starts @ space.readout, sketch)
