"""A finite Markov reward process, checked and made uniform."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from sdeprob._runtime.labels import in_one_order, squared_up
from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.state import Layout

_ROUNDING = 1e-6  # rows computed in float32 are off by about this much


class RandomReward(NamedTuple):
    """A distribution that some states pay: one for all of them, or a batch with one for each."""

    states: np.ndarray
    distribution: Any


class FiniteProblem(NamedTuple):
    transition: sparse.csr_array
    ending: np.ndarray  # the chance of it, from each state
    fixed: np.ndarray  # rewards, with 0 where the reward is random
    random_rewards: list[RandomReward]
    factor: float
    layout: Layout = Layout((), ((),))  # a state is its index

    @property
    def size(self) -> int:
        return len(self.ending)

    def indices(self, argument: str, states: Any) -> np.ndarray:
        given = np.asarray(states)
        if given.dtype.kind not in "iuf" or not given.size or not np.isin(given, np.arange(self.size)).all():
            raise ModelError(
                f"{argument} must be a state's index, from 0 to {self.size - 1}, or several; got {states!r}."
            )
        return given.astype(int)


def finite_problem(transition: Any, reward: Any, discount_factor: Any) -> FiniteProblem:
    transition, reward = in_one_order(squared_up(transition), reward)
    matrix, ending = _transition(transition)
    factor = float(values.number("discount_factor", discount_factor))
    if not 0 <= factor <= 1:
        raise ModelError(f"discount_factor must be from 0 to 1; got {factor:g}.")
    if factor == 1:
        backwards = sparse.block_array([[matrix.T, None], [sparse.csr_array(ending[None]), sparse.csr_array((1, 1))]])
        can_end = breadth_first_order(backwards, len(ending), return_predecessors=False)
        for state in np.setdiff1d(np.arange(len(ending)), can_end)[:1]:
            raise ModelError(
                f"With discount_factor=1 every path must end, and none from state {state} does. Lower "
                "discount_factor, or let a row of transition sum to less than 1; a final state has a row of zeros."
            )
    return FiniteProblem(matrix, ending, *_rewards(reward, len(ending)), factor)


def _transition(transition: Any) -> tuple[sparse.csr_array, np.ndarray]:
    given = transition if sparse.issparse(transition) else values.numbers("transition", transition)
    if given.ndim != 2 or given.shape[0] != given.shape[1] or not given.shape[0]:
        raise ModelError(f"transition must be a square matrix, with a row for each state; got shape {given.shape}.")
    matrix = sparse.csr_array(given, dtype=float, copy=True)
    matrix.eliminate_zeros()
    if not (matrix.data > 0).all():
        raise ModelError("transition holds probabilities, so none may be negative or NaN.")
    totals = matrix.sum(1)
    if totals.max() > 1 + _ROUNDING:
        raise ModelError(
            f"Row {totals.argmax()} of transition sums to {totals.max():g}. Entry [i, j] is the chance of going "
            "from i to j, so a row sums to at most 1: transpose the matrix if its columns do."
        )
    # A shortfall that rounding explains is no chance of ending.
    slack = _ROUNDING if getattr(transition, "dtype", None) == np.float32 else 1e-14
    is_full = totals > 1 - slack
    return sparse.diags_array(1 / np.where(is_full, totals, 1)) @ matrix, np.where(is_full, 0, 1 - totals)


def _rewards(reward: Any, size: int) -> tuple[np.ndarray, list[RandomReward]]:
    random_rewards = []
    if values.is_distribution(reward):
        random_rewards = [RandomReward(np.arange(size), reward)]
        reward = 0.0
    elif isinstance(reward, Sequence) and any(map(values.is_distribution, reward)):
        random = [state for state, entry in enumerate(reward) if values.is_distribution(entry)]
        random_rewards = [RandomReward(np.array([state]), reward[state]) for state in random]
        reward = [0.0 if values.is_distribution(entry) else entry for entry in reward]
    fixed = values.numbers("reward", reward)
    shapes = [(random_reward.distribution.shape(), len(random_reward.states)) for random_reward in random_rewards]
    if any(shape not in ((), (count,)) for shape, count in [(fixed.shape, size), *shapes]):
        raise ModelError(f"reward must hold one number or distribution for each of the {size} states, or one for all.")
    return np.broadcast_to(fixed, size), random_rewards
