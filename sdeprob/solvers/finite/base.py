"""The base of the solvers for finite chains."""

import abc
import dataclasses
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sdeprob.grid.ranges import Range
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.solvers.base import OnProgress, Solution, Task, part_of
from sdeprob.solvers.finite.outcomes import Moments, moments, outcomes, return_range
from sdeprob.solvers.ladder import LadderSolver


class Solved(NamedTuple):
    laws: QuantileFunction  # at the starts
    values: np.ndarray  # the solver's own mean return there
    diagnostics: Any = None


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class FiniteSolver(LadderSolver):
    @abc.abstractmethod
    def _solve(self, task: Task, span: Range, report: OnProgress) -> Solved: ...

    def _prepare(self, task: Task, span: Range) -> Range:
        return span

    def _climb(self, task: Task, report: OnProgress, previous: Solution | None) -> Solution:
        rewards = outcomes(task.problem, 257)
        known = moments(task.problem, rewards)
        span, total = self._prepare(task, return_range(task.problem, rewards, known)), self._seconds(task)
        solved = {
            source: plan._solve(task, span, partial(part_of, report, plan._cost(task).seconds / total))
            for source, plan in self._ladder().items()
        }
        is_certain = known.deviation[states(task), None] == 0
        rungs = {
            source: QuantileFunction(laws.edges, *(np.where(is_certain, values[:, None], end) for end in laws[1:]))
            for source, (laws, values, _) in solved.items()
        }
        return checked(self._compared(rungs[""], rungs), task, known)._replace(diagnostics=solved[""].diagnostics)


def states(task: Task) -> np.ndarray:
    return task.starts[:, 0].astype(int)


def checked(solution: Solution, task: Task, known: Moments) -> Solution:
    """With the error that the exact mean reveals, beyond the estimated ones."""
    law, mean = solution.law, known.mean[states(task)]
    miss = np.maximum(abs(law.mean() - mean) - 1e-9 * abs(known.mean).max(), 0)
    with np.errstate(invalid="ignore"):
        excess = np.fmax(relative(miss, law.scale()) - solution.error, 0)
    unseen = 1.0 * ((law.spread() == 0) & (known.deviation[states(task)] > 0))
    return solution._replace(errors={**solution.errors, "mean": excess + unseen})
