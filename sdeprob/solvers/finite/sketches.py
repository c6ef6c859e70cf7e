"""Sketch-DP and Sketch-TD on a finite chain."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, whole_number
from sdeprob.grid.ranges import Range
from sdeprob.sketch.diagnostics import Sketch
from sdeprob.sketch.space import SketchSpace
from sdeprob.sketch.sweeps import Backup, applied, fixed_point
from sdeprob.solvers.base import OnProgress, Task
from sdeprob.solvers.finite.base import FiniteSolver, Solved, states
from sdeprob.solvers.finite.monte_carlo import moves
from sdeprob.solvers.finite.outcomes import Outcomes, lifetime, outcomes
from sdeprob.solvers.ladder import Cost, Size
from sdeprob.solvers.sketching import Sketching, focused


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class _OnChain(Sketching, FiniteSolver):
    def _prepare(self, task: Task, span: Range) -> Range:
        some = task._replace(starts=task.starts[:: len(task.starts) // 16 + 1])
        return focused(span, ChainSketchDP(features=32)._solve(some, span, bool).laws)

    @property
    def _outcome_count(self) -> int:
        return int(np.clip(2 * self._size("features") + 1, 33, 257))

    def _setup(self, task: Task) -> tuple[int, float]:
        """The number of Bellman matrices, and the seconds to fit them and to impute."""
        problem, size = task.problem, self._size("features") + 1
        count = problem.size + self._outcome_count * sum(
            len(random_reward.states) for random_reward in problem.random_rewards
        )
        return count, 0.05 + count * size**2 * (6e-8 + 1e-9 * size) + 6e-9 * size**3 * len(task.starts)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ChainSketchDP(_OnChain):
    """What `SketchDP` does on a chain."""

    nodes: int | None = None
    steps: int | None = None

    _name = "SketchDP"

    @property
    def _SIZES(self) -> tuple[Size, ...]:
        return (self._count_of_features(expects_atoms=True),)

    def _first_sizes(self, task: Task) -> dict[str, Any]:
        return {"features": self._family._FIRST, "nodes": None, "steps": None}

    def _cost(self, task: Task) -> Cost:
        count, size = task.problem.size, self._size("features") + 1
        sweep = 1e-6 + count * size * (5e-11 * count + 1e-9 * size)
        return Cost(self._setup(task)[1] + 25 * lifetime(task.problem) * sweep, 8 * count * (2 * count + 4 * size**2))

    def _solve(self, task: Task, span: Range, report: OnProgress) -> Solved:
        problem, space, rewards = task.problem, self._space(span), outcomes(task.problem, self._outcome_count)
        matrices, residual = space.matrices(problem.fixed, np.full(problem.size, problem.factor))
        for random_reward in problem.random_rewards:
            for state in random_reward.states:
                _, gains, chances = (column[rewards.state == state] for column in rewards)
                matrices[state], error = space.expected_matrix(gains, chances, problem.factor)
                residual = max(residual, error)
        # An ending is a discount of 0, which no matrix is needed for: the last reward is the whole return.
        last = _last_rewards(space, rewards) * problem.ending[:, None]
        backup = Backup(matrices, problem.transition.toarray(), problem.transition @ last)
        sweeps = math.ceil(2 * lifetime(problem))
        going = space.at(np.zeros(problem.size)) * (1 - problem.ending[:, None])
        report(1.0)
        return _solved(task, space, fixed_point(backup, going, sweeps, 1e-12)[0] + last, matrices, residual)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SketchTD(_OnChain):
    """Learns the sketches of a `MarkovChain` from sampled transitions (Wenliang and others, 2024).

    Each sample `(x, r, x')` moves `U(x)` towards `B_r U(x')`. The step size falls, and the later
    iterates are averaged. Each further digit costs a hundredfold.

    Args:
        features: A family from `sp.sketch`, or a number of sigmoids.
        transitions: The number sampled from each state.
    """

    transitions: int | None = None

    @property
    def _SIZES(self) -> tuple[Size, ...]:
        return self._count_of_features(expects_atoms=True), Size("transitions", "sampling", 0.5, 4, share=0.7)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(whole_number, "transitions")

    def _first_sizes(self, task: Task) -> dict[str, Any]:
        return {"features": self._family._FIRST, "transitions": max(2**13, 200 * math.ceil(lifetime(task.problem)))}

    def _cost(self, task: Task) -> Cost:
        (count, seconds), size = self._setup(task), self._size("features") + 1
        step = 3e-6 + task.problem.size * (2e-7 + 1e-9 * size**2)
        return Cost(seconds + (self.transitions or 0) * step, 32 * count * size**2)

    def _solve(self, task: Task, span: Range, report: OnProgress) -> Solved:
        problem, space, rewards = task.problem, self._space(span), outcomes(task.problem, self._outcome_count)
        matrices, residual = space.matrices(rewards.value, np.full(len(rewards.value), problem.factor))
        # Runs of other lengths get other samples, so that their difference shows the sampling error.
        key = jax.random.fold_in(jax.random.wrap_key_data(task.key, impl="threefry2x32"), self.transitions or 0)
        tables = (rewards.thresholds(), *moves(problem), matrices, space.at(rewards.value))
        first = space.at(np.zeros(problem.size))
        embeddings = np.asarray(_learned(tables, first, key, self.transitions, lifetime(problem)))
        report(1.0)
        mean_matrices = np.add.reduceat(matrices * rewards.chance[:, None, None], _firsts(rewards))
        return _solved(task, space, embeddings, mean_matrices, residual)


@jax.jit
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


def _firsts(rewards: Outcomes) -> np.ndarray:
    return np.flatnonzero(np.diff(rewards.state, prepend=-1))


def _last_rewards(space: SketchSpace, rewards: Outcomes) -> np.ndarray:
    return np.add.reduceat(space.at(rewards.value) * rewards.chance[:, None], _firsts(rewards))


def _solved(task: Task, space: SketchSpace, embeddings: np.ndarray, matrices: np.ndarray, residual: float) -> Solved:
    sketch = Sketch(space.features, np.arange(len(embeddings))[:, None], embeddings, matrices, space.readout, residual)
    at_starts = np.nan_to_num(embeddings[states(task)], posinf=0, neginf=0)
    return Solved(space.imputed(at_starts), at_starts @ space.readout, sketch)
