"""A chain's rewards as lists of outcomes, and the first two moments of its return."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse, special
from scipy.sparse.linalg import spsolve

from sdeprob._runtime.arrays import Array, root
from sdeprob.errors import SolverError
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.mesh import Grading
from sdeprob.pde.ranges import Range
from sdeprob.problem.expectations import weighed_cells
from sdeprob.problem.finite import FiniteProblem
from sdeprob.problem.values import coefficient

_SCORES = 7.0
_DRAWS = 2**16


class Outcomes(NamedTuple):
    """Sorted by state."""

    state: np.ndarray
    value: np.ndarray
    chance: np.ndarray

    def mean_of(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.state, self.chance * values)

    def thresholds(self) -> np.ndarray:
        """`searchsorted` of `state + u` in these picks an outcome of that state."""
        return cumulative(self.state, self.chance)


class ChainMoments(NamedTuple):
    mean: np.ndarray
    deviation: np.ndarray


def cumulative(groups: np.ndarray, chances: np.ndarray) -> np.ndarray:
    totals = np.cumsum(chances)
    ends = np.flatnonzero(np.diff(groups, append=-1))
    return np.maximum(groups + 1 - (totals[ends][groups] - totals), groups)


def outcomes(problem: FiniteProblem, count: int) -> Outcomes:
    """A random reward becomes at most `count` outcomes."""
    state = np.setdiff1d(
        np.arange(problem.size), [s for random_reward in problem.random_rewards for s in random_reward.states]
    )
    parts: list[Any] = [(state, problem.fixed[state], np.ones(len(state)))]
    for states, distribution in problem.random_rewards:
        tables = (np.broadcast_to(table, (len(states), count)) for table in _tabled(distribution, count))
        for state, values, chances in zip(states, *tables, strict=True):
            distinct, index = np.unique(values[chances > 0], return_inverse=True)
            if not np.isfinite(distinct).all():
                raise SolverError(f"The reward of state {state} is not finite: check its distribution's arguments.")
            parts.append((np.full(len(distinct), state), distinct, np.bincount(index, chances[chances > 0])))
    joined = [np.concatenate(column) for column in zip(*parts, strict=True)]
    return Outcomes(*(column[np.argsort(joined[0], kind="stable")] for column in joined))


def lifetime(problem: FiniteProblem) -> float:
    """The longest mean discounted number of steps."""
    return float(_discounted(problem, problem.factor, np.ones(problem.size)).max())


def moments(problem: FiniteProblem, rewards: Outcomes) -> ChainMoments:
    reward = rewards.mean_of(rewards.value)
    links = problem.transition.tocoo()
    mean = _discounted(problem, problem.factor, reward)
    onward = problem.transition @ mean
    surprise = np.bincount(links.row, links.data * (mean[links.col] - onward[links.row]) ** 2, problem.size)
    noise = rewards.mean_of((rewards.value - reward[rewards.state]) ** 2)
    noise = noise + problem.factor**2 * (surprise + problem.ending * onward**2)
    deviation = root(_discounted(problem, problem.factor**2, noise))
    return ChainMoments(mean, deviation * (deviation > 1e-12 * abs(mean).max() + 1e-7 * deviation.max()))


def return_range(problem: FiniteProblem, rewards: Outcomes, known: ChainMoments) -> Range:
    """The returns that rewards allow, as far as they are within reach of any state's law."""
    lowest = rewards.value.min()
    highest = rewards.value.max()
    longest = np.inf if problem.factor == 1 else 1 / (1 - problem.factor)
    shortest = 1.0 if problem.ending.any() else longest
    reach = 10 * known.deviation + (highest - lowest)
    low = max((known.mean - reach).min(), lowest * (longest if lowest < 0 else shortest))
    high = min((known.mean + reach).max(), highest * (longest if highest > 0 else shortest))
    margin = 0.02 * (high - low) + 1e-6 * abs(high) or 1.0
    return Range(low - margin, high + margin, Grading(np.zeros(1), np.ones(1)))


def _discounted(problem: FiniteProblem, factor: float, rewards: np.ndarray) -> np.ndarray:
    return spsolve(sparse.csc_array(sparse.eye_array(problem.size) - factor * problem.transition), rewards)


def _tabled(distribution: Any, count: int) -> tuple[Array, Array]:
    """Values and chances, on a last axis. Evenly spaced normal scores give moments to ten digits."""
    distribution = coefficient("reward", distribution, may_be_random=True)
    scores = np.linspace(-1, 1, count) * _SCORES
    if not distribution.is_discrete:
        try:
            weights = np.exp(-(scores**2) / 2)
            return np.asarray(distribution.icdf(special.ndtr(scores)[:, None])).T, weights / weights.sum()
        except (NotImplementedError, ImportError):  # many have no quantile function
            pass
    draws = distribution.sample(jax.random.key(0), (_DRAWS,))
    rows = (np.asarray(array, float).reshape(_DRAWS, -1).T for array in (draws, distribution.log_prob(draws)))
    law = rebinned(QuantileFunction(*weighed_cells(np.stack(list(rows), -1))), count)
    return law.middle, law.mass
