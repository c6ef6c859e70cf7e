"""The estimator of the solvers for finite chains."""

import abc
from typing import Any, NamedTuple

import numpy as np

from sdeprob._runtime.progress import OnProgress, scaled
from sdeprob.accuracy.estimator import S
from sdeprob.accuracy.halving import Halving, with_richardson_errors
from sdeprob.accuracy.solution import MEAN, Solution, Task
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.pde.ranges import Range
from sdeprob.solvers.chains.outcomes import Moments, moments, outcomes, return_range


class Solved(NamedTuple):
    laws: QuantileFunction  # at the starts
    values: np.ndarray  # the solver's own mean return there
    diagnostics: Any = None


class ChainEstimator(Halving[S]):
    @abc.abstractmethod
    def solve_on(self, solver: S, span: Range, report: OnProgress) -> Solved: ...

    def prepare(self, span: Range) -> Range:
        return span

    def run(self, solver: S, report: OnProgress) -> Solution:
        task = self.task
        rewards = outcomes(self.task.problem, 257)
        known = moments(task.problem, rewards)
        span = self.prepare(return_range(task.problem, rewards, known))
        total = self.seconds(solver)
        solved = {
            size: self.solve_on(level, span, scaled(report, self.cost(level).seconds / total))
            for size, level in self.levels(solver).items()
        }
        is_certain = known.deviation[states(task), None] == 0
        levels = {
            size: QuantileFunction(laws.edges, *(np.where(is_certain, values[:, None], end) for end in laws[1:]))
            for size, (laws, values, _) in solved.items()
        }
        return checked(with_richardson_errors(levels[None], levels), task, known)._replace(
            diagnostics=solved[None].diagnostics
        )


def states(task: Task) -> np.ndarray:
    return task.starts[:, 0].astype(int)


def checked(solution: Solution, task: Task, known: Moments) -> Solution:
    """With the error that the exact mean reveals, beyond the estimated ones."""
    law = solution.law
    mean = known.mean[states(task)]
    miss = np.maximum(abs(law.mean() - mean) - 1e-9 * abs(known.mean).max(), 0)
    with np.errstate(invalid="ignore"):
        excess = np.fmax(relative(miss, law.scale()) - solution.error, 0)
    unseen = 1.0 * ((law.spread() == 0) & (known.deviation[states(task)] > 0))
    return solution._replace(errors={**solution.errors, MEAN: excess + unseen})
