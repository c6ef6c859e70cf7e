"""A chain's rewards as lists of outcomes, tables for sampling its steps, and what is known exactly of its return.

Below, `P` is the transition matrix, `γ` is the discount factor of a step, and `R` is a state's reward.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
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

# A backup takes between so many outcomes of each random reward.
FEWEST_OUTCOMES = 33
MOST_OUTCOMES = 257

_LARGEST_SCORE = 7.0  # a continuous reward's outcomes reach this normal score on both sides
_DRAWS = 2**16  # of a reward that has no quantile function
_DEVIATIONS = 10  # a range of returns reaches this many standard deviations from each state's mean


class RewardOutcomes(NamedTuple):
    """The values that each state's reward can take, in one list that is sorted by state. Each state has at least one.

    Attributes:
        state: The state that pays each outcome.
        value: What it pays.
        chance: The outcome's chance, given its state.
    """

    state: Int[np.ndarray, " outcome"]
    value: Float[np.ndarray, " outcome"]
    chance: Float[np.ndarray, " outcome"]

    def mean_of(self, values: Float[np.ndarray, "outcome ..."]) -> Float[np.ndarray, "state ..."]:
        """Returns, for each state, the mean over its outcomes of something that has a value for each."""
        if values.ndim == 1:
            return np.bincount(self.state, self.chance * values)
        chances = self.chance.reshape(-1, *[1] * (values.ndim - 1))
        first_of_each_state = np.flatnonzero(np.diff(self.state, prepend=-1))
        return np.add.reduceat(chances * values, first_of_each_state)

    def thresholds(self) -> Float[np.ndarray, " outcome"]:
        """Returns the `sampling_thresholds` that draw an outcome of any state."""
        return sampling_thresholds(self.state, self.chance)


class ChainMoments(NamedTuple):
    """The exact mean and standard deviation of the return from each state."""

    mean: Float[np.ndarray, " state"]
    deviation: Float[np.ndarray, " state"]


def reward_outcomes(problem: FiniteProblem, count: int) -> RewardOutcomes:
    """Returns the outcomes of all the rewards. A fixed reward has one, and a random reward at most `count`."""
    random_states = [state for random_reward in problem.random_rewards for state in random_reward.states]
    fixed_states = np.setdiff1d(np.arange(problem.size), random_states)
    parts = [RewardOutcomes(fixed_states, problem.fixed[fixed_states], np.ones(len(fixed_states)))]
    for states, distribution in problem.random_rewards:
        values, chances = (np.broadcast_to(table, (len(states), count)) for table in _discretised(distribution, count))
        parts.extend(map(_distinct_outcomes, states, values, chances))

    state, value, chance = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(state, kind="stable")
    return RewardOutcomes(state[order], value[order], chance[order])


def _discretised(distribution: Any, count: int) -> tuple[Float[Array, "*state count"], Float[Array, "*state count"]]:
    """Returns `count` values that stand for a distribution, or for each of a batch, and their chances.

    Where it can, it takes the quantiles at evenly spaced normal scores, which give the moments to ten digits.
    Otherwise it gathers many draws, weighted by their density, into `count` cells.
    """
    distribution = coefficient("reward", distribution, may_be_random=True)
    if not distribution.is_discrete:
        scores = np.linspace(-1, 1, count) * _LARGEST_SCORE
        weights = np.exp(-(scores**2) / 2)
        try:
            quantiles = np.asarray(distribution.icdf(special.ndtr(scores)[:, None])).T
            return quantiles, weights / weights.sum()
        except (NotImplementedError, ImportError):  # many distributions have no quantile function
            pass

    def by_state(array: Array) -> np.ndarray:
        return np.asarray(array, float).reshape(_DRAWS, -1).T

    # The key is fixed, so that every run and every level sees the same draws.
    draws = distribution.sample(jax.random.key(0), (_DRAWS,))
    with_log_densities = np.stack([by_state(draws), by_state(distribution.log_prob(draws))], -1)
    law = rebinned(QuantileFunction(*weighed_cells(with_log_densities)), count)
    return law.middle, law.mass


def _distinct_outcomes(state: int, values: np.ndarray, chances: np.ndarray) -> RewardOutcomes:
    """Returns one state's outcomes, with equal values merged and impossible ones dropped."""
    is_possible = chances > 0
    distinct, index = np.unique(values[is_possible], return_inverse=True)
    if not np.isfinite(distinct).all():
        raise SolverError(f"The reward of state {state} is not finite: check its distribution's arguments.")
    return RewardOutcomes(np.full(len(distinct), state), distinct, np.bincount(index, chances[is_possible]))


def count_random_rewards(problem: FiniteProblem) -> int:
    """Returns the number of states whose reward is random."""
    return sum(len(random_reward.states) for random_reward in problem.random_rewards)


def sampling_thresholds(
    states: Int[np.ndarray, " entry"], chances: Float[np.ndarray, " entry"]
) -> Float[np.ndarray, " entry"]:
    """Returns one sorted table, from which a single search draws an entry for each of many states.

    The entries are sorted by state, and each state's chances sum to 1. An entry's threshold is its state plus its
    cumulative chance. So for a uniform `u`, `searchsorted(thresholds, state + u, "right")` draws an entry of that
    state.

    For example, the states `[0, 0, 1]` with the chances `[0.3, 0.7, 1]` give `[0.3, 1, 2]`. Every state needs an entry.
    """
    totals = np.cumsum(chances)
    last_of_each_state = np.flatnonzero(np.diff(states, append=-1))
    # Counting down from a state's last entry makes that threshold exactly `state + 1`, whatever the rounding.
    chance_of_later_entries = totals[last_of_each_state][states] - totals
    # The maximum keeps rounding from taking a threshold below the last one of the state before.
    return np.maximum(states + 1 - chance_of_later_entries, states)


def move_table(problem: FiniteProblem) -> tuple[Float[np.ndarray, " move"], Int[np.ndarray, " move"]]:
    """Returns the `sampling_thresholds` of the chain's moves, and the state that each move leads to.

    A move that ends the path leads to `problem.size`, which is one past the last state.
    """
    links = sparse.hstack([problem.transition, sparse.csr_array(problem.ending[:, None])], "csr").tocoo()
    return sampling_thresholds(links.row, links.data), links.col


def lifetime(problem: FiniteProblem) -> float:
    """Returns the mean discounted number of steps of a path, from the state where that is largest."""
    return float(_discounted_sum(problem, problem.factor, np.ones(problem.size)).max())


def moments(problem: FiniteProblem, rewards: RewardOutcomes) -> ChainMoments:
    """Returns the mean `V` and the standard deviation `s` of the return. Each solves a linear equation:

        V = E[R] + γ P V,        s² = Var[R] + γ² Var[V(X')] + γ² P s²,

    where `X'` is the next state, and `V(X')` is 0 if the path ends instead.
    """
    mean_reward = rewards.mean_of(rewards.value)
    mean = _discounted_sum(problem, problem.factor, mean_reward)

    reward_variance = rewards.mean_of((rewards.value - mean_reward[rewards.state]) ** 2)
    links = problem.transition.tocoo()
    next_mean = problem.transition @ mean
    # These two add up to `Var[V(X')]`. It is summed about its mean, so that no large squares cancel.
    from_moves = np.bincount(links.row, links.data * (mean[links.col] - next_mean[links.row]) ** 2, problem.size)
    from_ending = problem.ending * next_mean**2
    one_step_variance = reward_variance + problem.factor**2 * (from_moves + from_ending)
    deviation = root(_discounted_sum(problem, problem.factor**2, one_step_variance))

    # A return that is certain must have a deviation of exactly 0, and not one that rounding has left.
    rounding = 1e-12 * abs(mean).max() + 1e-7 * deviation.max()
    return ChainMoments(mean, deviation * (deviation > rounding))


def return_range(problem: FiniteProblem, rewards: RewardOutcomes, exact: ChainMoments) -> Range:
    """Returns an evenly graded range of the returns that are both possible and within reach of some state's law.

    A solver places its atoms or features there. The bounds on what is possible alone can be infinite, or far too wide:
    rewards of ±1 with `γ = 0.99` allow ±100. So the range also ends `_DEVIATIONS` deviations beyond the means.
    """
    lowest_reward = rewards.value.min()
    highest_reward = rewards.value.max()
    # A return is extreme if one reward is paid for the longest, or the shortest, discounted number of steps.
    longest = np.inf if problem.factor == 1 else 1 / (1 - problem.factor)
    shortest = 1.0 if problem.ending.any() else longest
    least_possible = lowest_reward * (longest if lowest_reward < 0 else shortest)
    greatest_possible = highest_reward * (longest if highest_reward > 0 else shortest)

    # The range of the rewards is added, so that one rare, large reward is covered however small the deviation is.
    reach = _DEVIATIONS * exact.deviation + (highest_reward - lowest_reward)
    low = max((exact.mean - reach).min(), least_possible)
    high = min((exact.mean + reach).max(), greatest_possible)
    margin = (0.02 * (high - low) + 1e-6 * abs(high)) or 1.0  # which is never 0, even for a single return
    return Range(low - margin, high + margin, Grading(np.zeros(1), np.ones(1)))


def _discounted_sum(
    problem: FiniteProblem, factor: float, amounts: Float[np.ndarray, " state"]
) -> Float[np.ndarray, " state"]:
    """Returns the mean of `Σₖ factorᵏ amounts(Xₖ)` along a path from each state, or `(I - factor P)⁻¹ amounts`."""
    return spsolve(sparse.csc_array(sparse.eye_array(problem.size) - factor * problem.transition), amounts)
