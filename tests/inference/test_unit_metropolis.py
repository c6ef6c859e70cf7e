"""The Metropolis sampler, on laws whose quantiles are known."""

import numpy as np
import pytest
from scipy import stats

from sdeprob.inference.metropolis import Mode, metropolis


def test_a_skewed_law_is_sampled_and_undefined_proposals_are_counted():
    def potential(position):
        (x,) = position
        return x - 3 * np.log(x) if x > 0 else np.nan

    progress = []
    rng = np.random.default_rng(0)
    positions, statistics = metropolis(
        potential, [Mode(np.array([3.0]), np.eye(1), 1.0)], rng, 2, 150, 1000, 2, progress.append
    )
    assert stats.kstest(positions.ravel(), stats.gamma(4).cdf).statistic < 0.04
    assert statistics["lp"] == pytest.approx(3 * np.log(positions[..., 0]) - positions[..., 0])
    assert statistics["diverging"].any()
    assert sum(progress) == pytest.approx(1)


def test_modes_get_their_true_shares_whatever_their_first_weights():
    def potential(position):
        (x,) = position
        return -np.logaddexp(np.log(0.2) - (x + 9) ** 2 / 2, np.log(0.8 / 0.1) - (x - 9) ** 2 / 0.02)

    modes = [Mode(np.array([-9.0]), np.eye(1), 0.9), Mode(np.array([9.0]), np.eye(1) / 10, 0.1)]
    positions, _ = metropolis(potential, modes, np.random.default_rng(0), 2, 100, 500, 4, lambda share: None)
    assert (positions > 0).mean() == pytest.approx(0.8, abs=0.05)  # the standard error is 0.013
