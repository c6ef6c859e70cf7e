"""The estimator of the solvers for finite chains."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import numpy as np

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost, Halving, with_richardson_errors
from sdeprob.accuracy.sizes import Size, Sizes
from sdeprob.accuracy.solution import MEAN, Solution, Task
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.pde.ranges import Range
from sdeprob.solvers.chains.outcomes import ChainMoments, moments, outcomes, return_range


class ChainSolution(NamedTuple):
    laws: QuantileFunction  # at the starts
    values: np.ndarray  # the solver's own mean return there
    diagnostics: Any = None


class ChainMethod(Protocol):
    """A solver's own part on one chain."""

    @property
    def sizes(self) -> list[Size]: ...

    def cost(self, sizes: Sizes) -> Cost:
        """Returns that of one solve."""

    def prepare(self, span: Range) -> Range:
        """Returns the range of returns that the solves at all levels use, given one that covers the chain's."""

    def solve(self, sizes: Sizes, span: Range) -> ChainSolution: ...


@dataclasses.dataclass(eq=False)
class ChainEstimator(Estimator):
    """It finds its errors by halving each size, and checks the mean against the exact one."""

    method: ChainMethod

    def __post_init__(self) -> None:
        self._halving = Halving(self, self.method.sizes, self.method.cost)

    def unsupported(self) -> str | None:
        return self._halving.unsupported()

    def first(self, budget: float) -> Sizes:
        return self._halving.first()

    def seconds(self, sizes: Sizes) -> float:
        return self._halving.seconds(sizes)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        return self._halving.finer(sizes, solution, budget)

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        task = self.task
        rewards = outcomes(task.problem, 257)
        known = moments(task.problem, rewards)
        span = self.method.prepare(return_range(task.problem, rewards, known))
        solved = {}
        for size, level in self._halving.levels(sizes).items():
            solved[size] = self.method.solve(level, span)
            report(self.method.cost(level).seconds / self.seconds(sizes))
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


def checked(solution: Solution, task: Task, known: ChainMoments) -> Solution:
    """With the error that the exact mean reveals, beyond the estimated ones."""
    law = solution.law
    mean = known.mean[states(task)]
    miss = np.maximum(abs(law.mean() - mean) - 1e-9 * abs(known.mean).max(), 0)
    with np.errstate(invalid="ignore"):
        excess = np.fmax(relative(miss, law.scale()) - solution.error, 0)
    unseen = 1.0 * ((law.spread() == 0) & (known.deviation[states(task)] > 0))
    return solution._replace(errors={**solution.errors, MEAN: excess + unseen})
