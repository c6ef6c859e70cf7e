"""The exact moments of a finite chain, its tables for sampling, and the categorical projection."""

import numpy as np
import pytest
from scipy import stats

from sdeprob.problem.finite import finite_problem
from sdeprob.solvers.chains.categorical import _projection
from sdeprob.solvers.chains.outcomes import RewardOutcomes, lifetime, moments, move_table, reward_outcomes


def test_the_time_until_a_chain_ends_has_geometric_moments():
    problem = finite_problem([[0.75]], 1.0, 1.0)
    exact = moments(problem, reward_outcomes(problem, 33))
    np.testing.assert_allclose(np.ravel(exact), [stats.geom(0.25).mean(), stats.geom(0.25).std()])
    assert lifetime(problem) == pytest.approx(4)


def test_a_certain_return_has_a_deviation_of_exactly_zero():
    problem = finite_problem([[0, 1], [1, 0]], [0.1, 0.7], 0.9)
    assert moments(problem, reward_outcomes(problem, 33)).deviation.tolist() == [0, 0]


def test_even_numbers_draw_each_move_as_often_as_its_chance():
    thresholds, targets = move_table(finite_problem([[0.2, 0.5], [0, 1]], 0.0, 0.5))
    uniforms = (np.arange(10) + 0.5) / 10
    for state, counts in enumerate([[2, 5, 3], [0, 10, 0]]):
        drawn = targets[np.searchsorted(thresholds, state + uniforms, "right")]
        assert np.bincount(drawn, minlength=3).tolist() == counts


def test_a_mean_over_outcomes_takes_numbers_and_rows():
    rewards = RewardOutcomes(np.array([0, 0, 1]), np.array([1.0, 3.0, 5.0]), np.array([0.25, 0.75, 1.0]))
    np.testing.assert_allclose(rewards.mean_of(rewards.value), [2.5, 5])
    np.testing.assert_allclose(rewards.mean_of(np.c_[rewards.value, rewards.value**2]), [[2.5, 7], [5, 25]])


def test_the_projection_splits_each_landing_between_its_neighbours():
    # The atoms 0, 1 and 2 land on 0.25, 0.75 and 1.25, and a path that ends is paid 0.25.
    projection = _projection(finite_problem([[0.5]], 0.25, 0.5), np.array([0.0, 1.0, 2.0]))
    expected = [[0.75, 0.25, 0, 0.75], [0.25, 0.75, 0.75, 0.25], [0, 0, 0.25, 0]]
    np.testing.assert_allclose(projection.toarray(), expected)
