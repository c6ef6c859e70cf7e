"""Monte Carlo on a finite chain.

All the paths take each step together, in NumPy. A path that is still going after the last step is paid its exact mean
return from there, so the cut takes away some spread and leaves the mean alone. The errors are those of sampling and of
that cut, and one run gives both.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import SECONDS_FOR_EACH_START, Cost, Halving
from sdeprob.accuracy.sizes import Sizes, sizes_of
from sdeprob.accuracy.solution import ErrorSource, Solution
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.quantiles import relative, shift_and_dilation
from sdeprob.laws.statistics import Sample, sampling_distance
from sdeprob.problem.finite import FiniteProblem
from sdeprob.solvers.chains.estimator import start_states, with_mean_check
from sdeprob.solvers.chains.outcomes import RewardOutcomes, lifetime, moments, move_table, reward_outcomes

_SAMPLING = ErrorSource("sampling", "paths", is_sampling=True)
_CUT = ErrorSource("horizon cut", "steps")

_MOST_FIRST_DRAWS = 2**20  # of the first run, over all its starts
_FEWEST_FIRST_PATHS = 64  # from each start, however many starts there are
_FIRST_LIFETIMES = 8  # for which the first run follows its paths
_CUT_ORDER = 4  # the cut's error falls geometrically with the steps, for which a high order stands
_OUTCOMES = 2**13 + 1  # of a random reward, from which its draws are taken
_SAMPLING_ERROR = 2.6  # over the square root of the paths, is the error that a forecast expects


class _SimulatedChain(NamedTuple):
    """Some paths of a chain, after a fixed number of steps.

    Attributes:
        returns: What each path has been paid so far, discounted.
        unfinished: The indices of the paths that have not ended.
        states: The state of each of those.
    """

    returns: Float[np.ndarray, " path"]
    unfinished: Int[np.ndarray, " unfinished"]
    states: Int[np.ndarray, " unfinished"]


@dataclasses.dataclass(eq=False)
class ChainPathEstimator(Estimator):
    """The estimator of `MonteCarlo` on a chain. Its sizes are `paths` and `steps`.

    Attributes:
        has_sde_arguments: Whether the solver has an argument that means nothing on a chain.
    """

    has_sde_arguments: bool = False

    def __post_init__(self) -> None:
        declared = sizes_of(self.given)
        first_paths = min(declared["paths"].first or 0, _MOST_FIRST_DRAWS // len(self.task.starts))
        first_steps = math.ceil(_FIRST_LIFETIMES * lifetime(self.task.problem))
        paths = declared["paths"]._replace(first=max(first_paths, _FEWEST_FIRST_PATHS))
        steps = declared["steps"]._replace(first=first_steps, order=_CUT_ORDER)
        # One run gives both errors, so this serves only to grow the sizes.
        self._halving = Halving(self, [paths, steps], self._cost)

    def unsupported(self) -> str | None:
        """Returns a reason if the solver has an argument for SDEs, or if the first run would need too much memory."""
        if self.has_sde_arguments:
            return "integrator, until and growth are for SDEs; leave them out"
        return self._halving.unsupported()

    def first(self, budget: float) -> Sizes:
        """Returns the first paths and steps, or those that were given."""
        return self._halving.first()

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of the paths, and of making a law for each start."""
        return self._cost(sizes).seconds + SECONDS_FOR_EACH_START * len(self.task.starts)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns the sizes, each grown by what its own error asks for, if that fits the budget."""
        return self._halving.finer(sizes, solution, budget)

    def forecast(self) -> float:
        """Returns the nominal time of one run with the paths that the tolerance is likely to need."""
        paths = math.ceil((_SAMPLING_ERROR / self.task.tol) ** 2)
        return self.seconds(self.first(math.inf).replace(paths=paths))

    def _cost(self, sizes: Sizes) -> Cost:
        """Returns the time and the memory of the paths. The coefficients are empirical."""
        draws = sizes.paths * len(self.task.starts)
        step_seconds = 5e-8 * draws + 3e-5
        return Cost(sizes.steps * step_seconds + 3e-7 * draws, 100 * draws)

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Simulates the paths from each start, and returns their laws with the errors."""
        task = self.task
        problem = task.problem
        paths = sizes.paths
        rewards = reward_outcomes(problem, _OUTCOMES)
        exact = moments(problem, rewards)
        first_states = np.repeat(start_states(task), paths)
        rng = np.random.default_rng(task.key)
        returns, unfinished, last_states = _simulate(problem, rewards, first_states, sizes.steps, rng, report)

        last_discount = problem.factor**sizes.steps
        returns[unfinished] += last_discount * exact.mean[last_states]
        draws = returns.reshape(-1, paths)  # `[start, path]`
        law = from_draws(draws)

        # Paying the mean moves an unfinished path's return by about its standard deviation from there.
        its_start = unfinished // paths
        cut_distance = last_discount * np.bincount(its_start, exact.deviation[last_states], len(draws)) / paths
        cut_error = relative(cut_distance, law.scale())
        errors = {_SAMPLING: relative(sampling_distance(law, paths), law.scale()), _CUT: cut_error}
        solution = Solution(
            law,
            errors,
            lambda: {_CUT: shift_and_dilation(law, cut_error)},
            draws,
            sample=Sample(paths),
            unfinished=np.bincount(its_start, minlength=len(draws)) / paths,
        )
        return with_mean_check(solution, task, exact)


def _simulate(
    problem: FiniteProblem,
    rewards: RewardOutcomes,
    states: Int[np.ndarray, " path"],
    steps: int,
    rng: np.random.Generator,
    report: OnProgress,
) -> _SimulatedChain:
    """Takes one path from each of these states through so many steps. A path is dropped once it has ended."""
    reward_thresholds = rewards.thresholds()
    move_thresholds, move_targets = move_table(problem)

    def drawn(thresholds: np.ndarray, states: np.ndarray) -> np.ndarray:
        return np.searchsorted(thresholds, states + rng.random(len(states)), "right")

    returns = np.zeros(len(states))
    unfinished = np.arange(len(states))
    for step in range(steps):
        # With no random reward each state has one outcome, whose index is the state's own.
        outcomes = drawn(reward_thresholds, states) if problem.random_rewards else states
        returns[unfinished] += problem.factor**step * rewards.value[outcomes]
        states = move_targets[drawn(move_thresholds, states)]
        goes_on = states < problem.size
        unfinished = unfinished[goes_on]
        states = states[goes_on]
        report(1 / steps)
    return _SimulatedChain(returns, unfinished, states)
