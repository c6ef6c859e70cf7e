"""The estimator of the solvers that iterate a backup on a finite chain.

A solver hands it a `ChainMethod`. It solves at the run's sizes and with each halved in turn, which gives Richardson's
errors. Since a chain's mean return is known exactly, any miss of that is counted too.
"""

import dataclasses
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost, Halving, with_richardson_errors
from sdeprob.accuracy.sizes import Size, Sizes
from sdeprob.accuracy.solution import MEAN, Solution, Task
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.laws.returns import Diagnostics
from sdeprob.pde.ranges import Range
from sdeprob.solvers.chains.outcomes import MOST_OUTCOMES, ChainMoments, moments, return_range, reward_outcomes

USUAL_LIFETIMES = 25  # that backups cover before they settle, for a method's cost
_ROUNDING = 1e-9  # a miss of the mean by this share of the largest mean is no error


class ChainSolution(NamedTuple):
    """The outcome of one solve on a chain.

    Attributes:
        laws: The law of the return from each start.
        values: The solver's own value of the mean return from each start, which need not be the mean of its law.
        diagnostics: What the user gets as `returns.diagnostics`.
    """

    laws: QuantileFunction
    values: Float[np.ndarray, " start"]
    diagnostics: Diagnostics | None = None

    def with_point_masses(self, is_certain: Bool[np.ndarray, " start"]) -> QuantileFunction:
        """Returns the laws, with each certain return gathered at its value, since a solver smears such an atom."""
        low = np.where(is_certain[:, None], self.values[:, None], self.laws.low)
        high = np.where(is_certain[:, None], self.values[:, None], self.laws.high)
        return QuantileFunction(self.laws.edges, low, high)


class ChainMethod(Protocol):
    """A solver's own part on one chain."""

    @property
    def sizes(self) -> list[Size]:
        """The sizes that are halved and grown, with their first values."""

    def cost(self, sizes: Sizes) -> Cost:
        """Returns the cost of one solve."""

    def prepare(self, span: Range) -> Range:
        """Returns the range of returns that the solves at all levels use, given one that covers the chain's."""

    def solve(self, sizes: Sizes, span: Range) -> ChainSolution:
        """Solves at one level, on the range that `prepare` returned."""


@dataclasses.dataclass(eq=False)
class ChainEstimator(Estimator):
    """Runs a `ChainMethod`. It finds the errors by halving each size, and checks the mean against the exact one."""

    method: ChainMethod

    def __post_init__(self) -> None:
        self._halving = Halving(self, self.method.sizes, self.method.cost)

    def unsupported(self) -> str | None:
        """Returns a reason if the first run would need too much memory."""
        return self._halving.unsupported()

    def first(self, budget: float) -> Sizes:
        """Returns the method's first sizes, or those that were given."""
        return self._halving.first()

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of the solves at all the levels."""
        return self._halving.seconds(sizes)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns the sizes, each grown by what its own error asks for, if that fits the budget."""
        return self._halving.finer(sizes, solution, budget)

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Solves at every level, and returns the finest level's laws with their errors."""
        task = self.task
        rewards = reward_outcomes(task.problem, MOST_OUTCOMES)
        exact = moments(task.problem, rewards)
        span = self.method.prepare(return_range(task.problem, rewards, exact))
        solves = {}
        for halved, level in self._halving.levels(sizes).items():
            solves[halved] = self.method.solve(level, span)
            report(self.method.cost(level).seconds / self.seconds(sizes))

        is_certain = exact.deviation[start_states(task)] == 0
        laws = {halved: solve.with_point_masses(is_certain) for halved, solve in solves.items()}
        solution = with_mean_check(with_richardson_errors(laws[None], laws), task, exact)
        return solution._replace(diagnostics=solves[None].diagnostics)


def start_states(task: Task) -> Int[np.ndarray, " start"]:
    """Returns the index of the state that each of the task's starts stands for."""
    return np.asarray(task.starts)[:, 0].astype(int)


def with_mean_check(solution: Solution, task: Task, exact: ChainMoments) -> Solution:
    """Returns the solution with one more error: what its mean misses the exact one by, beyond its other errors.

    A law that is a single atom, though the exact variance is positive, gets a further error of 1.

    W₁ is at least the distance between two means, so that miss is a lower bound on the true error. It shows a bias that
    all levels share, which halving cannot.
    """
    law = solution.law
    states = start_states(task)
    miss = np.maximum(abs(law.mean() - exact.mean[states]) - _ROUNDING * abs(exact.mean).max(), 0)
    with np.errstate(invalid="ignore"):  # both terms may be infinite
        unexplained = np.fmax(relative(miss, law.scale()) - solution.error, 0)
    is_wrongly_certain = (law.spread() == 0) & (exact.deviation[states] > 0)
    return solution._replace(errors={**solution.errors, MEAN: unexplained + is_wrongly_certain})
