"""Categorical dynamic programming."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sdeprob._runtime.arrays import increasing_pair
from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import Size, Sizes, size, sizes_of
from sdeprob.accuracy.solution import Task
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.ranges import Range
from sdeprob.solvers.chains.estimator import ChainEstimator, ChainSolution, states
from sdeprob.solvers.chains.outcomes import lifetime, outcomes
from sdeprob.solvers.iteration import fixed_point

_LIFETIMES = 25
_MOST_OUTCOMES = 257


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class CategoricalDP(BuiltIn):
    """Keeps each law on evenly spaced atoms, and splits each backed-up atom between its two neighbours.

    It is the baseline for `SketchDP` on a `MarkovChain`. Its error falls as one over the atoms.

    Args:
        atoms: The number of atoms.
        support: The lowest and the highest of them. By default they cover the returns.
    """

    atoms: int | None = size(256, order=1, least=2)
    support: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(increasing_pair, "support")

    def estimator(self, task: Task) -> Estimator | None:
        if not task.is_chain:
            return None
        return ChainEstimator(self, task, _Categorical(task, list(sizes_of(self).values()), self.support))


class _Categorical(NamedTuple):
    """The `ChainMethod` of `CategoricalDP`."""

    task: Task
    sizes: list[Size]
    support: tuple[float, float] | None

    def prepare(self, span: Range) -> Range:
        return span

    def cost(self, sizes: Sizes) -> Cost:
        problem = self.task.problem
        atoms = sizes.atoms
        random = sum(len(random_reward.states) for random_reward in problem.random_rewards)
        entries = 2 * atoms * (problem.size + random * min(atoms, _MOST_OUTCOMES))
        sweep = 2e-5 + 1e-9 * (entries + atoms * problem.transition.nnz)
        return Cost(1e-7 * entries + _LIFETIMES * lifetime(problem) * sweep, 60 * entries)

    def solve(self, sizes: Sizes, span: Range) -> ChainSolution:
        problem = self.task.problem
        count = sizes.atoms
        low, high = self.support or span[:2]
        atoms = np.linspace(low, high, count)
        rewards = outcomes(problem, int(np.clip(count, 33, _MOST_OUTCOMES)))
        # One more column stands for having ended.
        landing = rewards.value[:, None] + problem.factor * np.r_[atoms, 0]
        place = np.clip((landing - low) / (high - low), 0, 1) * (count - 1)
        below = np.minimum(place.astype(int), count - 2)
        rows = rewards.state[:, None] * count + np.array([below, below + 1])
        columns = np.broadcast_to(rewards.state[:, None] * (count + 1) + np.arange(count + 1), rows.shape)
        shares = rewards.chance[:, None] * np.array([below + 1 - place, place - below])
        shape = (problem.size * count, problem.size * (count + 1))
        projection = sparse.csr_array((shares.ravel(), (rows.ravel(), columns.ravel())), shape)

        def backup(masses: np.ndarray) -> np.ndarray:
            return (projection @ np.c_[problem.transition @ masses, problem.ending].ravel()).reshape(masses.shape)

        first = np.full((problem.size, count), 1 / count)
        masses, _ = fixed_point(
            backup, first, lambda *pair: abs(np.subtract(*pair)).sum(-1).max(), 1e-9, 1 / lifetime(problem)
        )
        masses = masses[states(self.task)]
        levels = np.pad(np.cumsum(masses, -1), ((0, 0), (1, 0)))
        places = np.broadcast_to(atoms, masses.shape)
        return ChainSolution(QuantileFunction(levels / levels[:, -1:], places, places), masses @ atoms)
