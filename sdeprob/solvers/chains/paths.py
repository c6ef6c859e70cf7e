"""Monte Carlo on a finite chain."""

import dataclasses
import math

import numpy as np
from scipy import sparse

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import SECONDS_FOR_EACH_START, Cost, Halving
from sdeprob.accuracy.sizes import Sizes, sizes_of
from sdeprob.accuracy.solution import ErrorSource, Solution
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.quantiles import relative, shift_and_dilation
from sdeprob.laws.statistics import Sample, sampling_distance
from sdeprob.problem.finite import FiniteProblem
from sdeprob.solvers.chains.estimator import checked, states
from sdeprob.solvers.chains.outcomes import cumulative, lifetime, moments, outcomes

_SAMPLING = ErrorSource("sampling", "paths", is_sampling=True)
_CUT = ErrorSource("horizon cut", "steps")


@dataclasses.dataclass(eq=False)
class ChainPathEstimator(Estimator):
    """What `MonteCarlo` does on a chain. A path that is cut short is paid its exact mean from there.

    Attributes:
        has_sde_arguments: Whether the solver has an argument that means nothing on a chain.
    """

    has_sde_arguments: bool = False

    def __post_init__(self) -> None:
        declared = sizes_of(self.given)
        paths = declared["paths"]
        paths = paths._replace(first=max(min(paths.first or 0, 2**20 // len(self.task.starts)), 64))
        steps = declared["steps"]._replace(first=math.ceil(8 * lifetime(self.task.problem)), order=4)
        # One run gives both errors, so this serves only to grow the sizes.
        self._halving = Halving(self, [paths, steps], self._cost)

    def unsupported(self) -> str | None:
        if self.has_sde_arguments:
            return "integrator, until and growth are for SDEs; leave them out"
        return self._halving.unsupported()

    def first(self, budget: float) -> Sizes:
        return self._halving.first()

    def seconds(self, sizes: Sizes) -> float:
        return self._cost(sizes).seconds + SECONDS_FOR_EACH_START * len(self.task.starts)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        return self._halving.finer(sizes, solution, budget)

    def forecast(self) -> float:
        return self.seconds(self.first(math.inf).replace(paths=math.ceil((2.6 / self.task.tol) ** 2)))

    def _cost(self, sizes: Sizes) -> Cost:
        draws = sizes.paths * len(self.task.starts)
        return Cost(sizes.steps * (5e-8 * draws + 3e-5) + 3e-7 * draws, 100 * draws)

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        task = self.task
        problem = self.task.problem
        paths = sizes.paths
        steps = sizes.steps
        rewards = outcomes(problem, 2**13 + 1)
        rng = np.random.default_rng(task.key)
        known = moments(problem, rewards)
        paying = rewards.thresholds()
        (moving, targets) = moves(problem)
        state = np.repeat(states(task), paths)
        draws = np.zeros(len(state))
        going = np.arange(len(state))
        for step in range(steps):
            outcome = (
                np.searchsorted(paying, state + rng.random(len(state)), "right") if problem.random_rewards else state
            )
            draws[going] += problem.factor**step * rewards.value[outcome]
            state = targets[np.searchsorted(moving, state + rng.random(len(state)), "right")]
            going = going[state < problem.size]
            state = state[state < problem.size]
            report(1 / steps)
        draws[going] += problem.factor**steps * known.mean[state]
        unknown = problem.factor**steps * np.bincount(going // paths, known.deviation[state], len(task.starts)) / paths
        law = from_draws(draws.reshape(-1, paths))
        cut = relative(unknown, law.scale())
        errors = {_SAMPLING: relative(sampling_distance(law, paths), law.scale()), _CUT: cut}
        solution = Solution(law, errors, lambda: {_CUT: shift_and_dilation(law, cut)}, draws.reshape(-1, paths))
        unfinished = np.bincount(going // paths, minlength=len(task.starts)) / paths
        return checked(solution._replace(sample=Sample(paths), unfinished=unfinished), task, known)


def moves(problem: FiniteProblem) -> tuple[np.ndarray, np.ndarray]:
    """Thresholds as in `Outcomes`, and the state that each leads to, where one past the last is the end."""
    links = sparse.hstack([problem.transition, sparse.csr_array(problem.ending[:, None])], "csr").tocoo()
    return cumulative(links.row, links.data), links.col
