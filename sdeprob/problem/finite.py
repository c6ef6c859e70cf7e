"""A finite Markov reward process, checked and made uniform."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from sdeprob._runtime.labels import columns_in_row_order, in_one_order
from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.state import Layout

_FLOAT32_ROUNDING = 1e-6  # the sum of a row that was computed in float32 is off by about this much
_FLOAT64_ROUNDING = 1e-14  # and that of a row in float64 by about this much


class RandomReward(NamedTuple):
    """A distribution that some states pay: one for all of them, or a batch with one for each."""

    states: np.ndarray
    distribution: Any


class FiniteProblem(NamedTuple):
    """A `MarkovChain` as its solvers see it.

    Attributes:
        transition: Entry `[i, j]` is the probability of going from state `i` to state `j`.
        ending: For each state, the probability that the path ends instead, which is what its row lacks of 1.
        fixed: Each state's reward, with 0 where the reward is random.
        random_rewards: The rewards that are distributions.
        factor: The discount factor of one step.
        layout: That of a scalar, since a state is its index.
    """

    transition: sparse.csr_array
    ending: np.ndarray
    fixed: np.ndarray
    random_rewards: list[RandomReward]
    factor: float
    layout: Layout = Layout(keys=(), shapes=((),))

    @property
    def size(self) -> int:
        """The number of states."""
        return len(self.ending)

    def indices(self, argument: str, states: object) -> np.ndarray:
        """Checks the states that the user gave, and returns them as an array of integers."""
        given = np.asarray(states)
        has_numbers = given.dtype.kind in "iuf" and given.size > 0
        if not (has_numbers and np.isin(given, np.arange(self.size)).all()):
            raise ModelError(
                f"{argument} must be a state's index, from 0 to {self.size - 1}, or several; got {states!r}."
            )
        return given.astype(int)


def finite_problem(transition: Any, reward: Any, discount_factor: Any) -> FiniteProblem:
    """Checks the arguments of `MarkovChain`, and returns its problem."""
    transition, reward = in_one_order(columns_in_row_order(transition), reward)
    matrix, ending = _transition_and_ending(transition)
    factor = float(values.number("discount_factor", discount_factor))
    if not 0 <= factor <= 1:
        raise ModelError(f"discount_factor must be from 0 to 1; got {factor:g}.")
    if factor == 1:
        _check_that_paths_end(matrix, ending)
    fixed, random_rewards = _fixed_and_random_rewards(reward, len(ending))
    return FiniteProblem(matrix, ending, fixed, random_rewards, factor)


def _transition_and_ending(transition: Any) -> tuple[sparse.csr_array, np.ndarray]:
    """Returns the checked transition matrix, and for each state the probability that the path ends there."""
    given = transition if sparse.issparse(transition) else values.numbers("transition", transition)
    if given.ndim != 2 or given.shape[0] != given.shape[1] or given.shape[0] == 0:
        raise ModelError(f"transition must be a square matrix, with a row for each state; got shape {given.shape}.")
    matrix = sparse.csr_array(given, dtype=float, copy=True)
    # A stored 0 would fail the next test, which asks for positive entries so that NaN fails it too.
    matrix.eliminate_zeros()
    if not (matrix.data > 0).all():
        raise ModelError("transition holds probabilities, so none may be negative or NaN.")
    totals = matrix.sum(1)
    # An excess within float32's rounding is allowed in any dtype, and is scaled away below. A shortfall is judged by
    # the dtype's own rounding, since a small chance of ending may be meant.
    if totals.max() > 1 + _FLOAT32_ROUNDING:
        raise ModelError(
            f"Row {totals.argmax()} of transition sums to {totals.max():g}. Entry [i, j] is the chance of going "
            "from i to j, so a row sums to at most 1: transpose the matrix if its columns do."
        )

    # A shortfall that rounding explains is no chance of ending, so such a row is scaled to sum to 1.
    is_float32 = getattr(transition, "dtype", None) == np.float32
    rounding = _FLOAT32_ROUNDING if is_float32 else _FLOAT64_ROUNDING
    is_full = totals > 1 - rounding
    row_scales = 1 / np.where(is_full, totals, 1)
    ending = np.where(is_full, 0, 1 - totals)
    return sparse.diags_array(row_scales) @ matrix, ending


def _check_that_paths_end(matrix: sparse.csr_array, ending: np.ndarray) -> None:
    """Refuses a chain with a state from which no path ends.

    The end is added as one more node of the chain's graph, and a search from it follows the edges backwards.
    """
    end_node = len(ending)
    edges_from_the_end = sparse.csr_array(ending[None])
    reversed_graph = sparse.block_array([[matrix.T, None], [edges_from_the_end, sparse.csr_array((1, 1))]])
    can_end = breadth_first_order(reversed_graph, end_node, return_predecessors=False)
    endless = np.setdiff1d(np.arange(len(ending)), can_end)
    if len(endless) > 0:
        raise ModelError(
            f"With discount_factor=1 every path must end, and none from state {endless[0]} does. Lower "
            "discount_factor, or let a row of transition sum to less than 1; a final state has a row of zeros."
        )


def _fixed_and_random_rewards(reward: Any, size: int) -> tuple[np.ndarray, list[RandomReward]]:
    """Splits the rewards of `size` states into an array of numbers, with 0 where one is random, and distributions."""
    random_rewards = []
    if values.is_distribution(reward):
        random_rewards.append(RandomReward(np.arange(size), reward))
        reward = 0.0
    elif isinstance(reward, Sequence) and any(map(values.is_distribution, reward)):
        reward = list(reward)
        for state, entry in enumerate(reward):
            if values.is_distribution(entry):
                random_rewards.append(RandomReward(np.array([state]), entry))
                reward[state] = 0.0

    fixed = values.numbers("reward", reward)
    distributions_fit = all(law.shape() in ((), (len(states),)) for states, law in random_rewards)
    if fixed.shape not in ((), (size,)) or not distributions_fit:
        raise ModelError(f"reward must hold one number or distribution for each of the {size} states, or one for all.")
    return np.broadcast_to(fixed, size), random_rewards
