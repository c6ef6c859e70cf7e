"""Categorical dynamic programming."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from sdeprob.arrays import increasing_pair, whole_number
from sdeprob.grid.ranges import Range
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.base import OnProgress, Task
from sdeprob.solvers.finite.base import FiniteSolver, Solved, states
from sdeprob.solvers.finite.outcomes import lifetime, outcomes
from sdeprob.solvers.ladder import Cost, Size

_LIFETIMES = 25
_MOST_OUTCOMES = 257


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class CategoricalDP(FiniteSolver):
    """Keeps each law on evenly spaced atoms, and splits each backed-up atom between its two neighbours.

    It is the baseline for `SketchDP` on a `MarkovChain`. Its error falls as one over the atoms.

    Args:
        atoms: The number of atoms.
        support: The lowest and the highest of them. By default they cover the returns.
    """

    atoms: int | None = None
    support: tuple[float, float] | None = None

    _SIZES = (Size("atoms", "atoms", 1, 2, share=1.0),)

    def __post_init__(self) -> None:
        self._check(whole_number, "atoms", least=2)
        self._check(increasing_pair, "support")

    def _first_sizes(self, task: Task) -> dict[str, Any]:
        return {"atoms": 256}

    def _cost(self, task: Task) -> Cost:
        problem, atoms = task.problem, self.atoms or 0
        random = sum(len(random_reward.states) for random_reward in problem.random_rewards)
        entries = 2 * atoms * (problem.size + random * min(atoms, _MOST_OUTCOMES))
        sweep = 2e-5 + 1e-9 * (entries + atoms * problem.transition.nnz)
        return Cost(1e-7 * entries + _LIFETIMES * lifetime(problem) * sweep, 60 * entries)

    def _solve(self, task: Task, span: Range, report: OnProgress) -> Solved:
        problem, count = task.problem, self.atoms or 0
        low, high = self.support or span[:2]
        atoms, rewards = np.linspace(low, high, count), outcomes(problem, int(np.clip(count, 33, _MOST_OUTCOMES)))
        # One more column stands for having ended.
        landing = rewards.value[:, None] + problem.factor * np.r_[atoms, 0]
        place = np.clip((landing - low) / (high - low), 0, 1) * (count - 1)
        below = np.minimum(place.astype(int), count - 2)
        rows = rewards.state[:, None] * count + np.array([below, below + 1])
        columns = np.broadcast_to(rewards.state[:, None] * (count + 1) + np.arange(count + 1), rows.shape)
        shares = rewards.chance[:, None] * np.array([below + 1 - place, place - below])
        shape = (problem.size * count, problem.size * (count + 1))
        projection = sparse.csr_array((shares.ravel(), (rows.ravel(), columns.ravel())), shape)
        masses = np.full((problem.size, count), 1 / count)
        for _ in range(int(4 * _LIFETIMES * lifetime(problem))):
            mixed = np.c_[problem.transition @ masses, problem.ending]
            before, masses = masses, (projection @ mixed.ravel()).reshape(masses.shape)
            if abs(masses - before).sum(-1).max() < 1e-11:
                break
        report(1.0)
        masses = masses[states(task)]
        levels = np.pad(np.cumsum(masses, -1), ((0, 0), (1, 0)))
        places = np.broadcast_to(atoms, masses.shape)
        return Solved(QuantileFunction(levels / levels[:, -1:], places, places), masses @ atoms)
