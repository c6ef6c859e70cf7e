"""The Metropolis sampler, on a law whose quantiles are known."""

import numpy as np
import pytest
from scipy import stats

from sdeprob.inference.metropolis import metropolis


def test_a_skewed_law_is_sampled_and_undefined_proposals_are_counted():
    def potential(position):
        (x,) = position
        return x - 3 * np.log(x) if x > 0 else np.nan

    progress = []
    rng = np.random.default_rng(0)
    positions, statistics = metropolis(potential, np.array([3.0]), np.eye(1), rng, 2, 150, 1000, 2, progress.append)
    assert stats.kstest(positions.ravel(), stats.gamma(4).cdf).statistic < 0.04
    assert statistics["lp"] == pytest.approx(3 * np.log(positions[..., 0]) - positions[..., 0])
    assert statistics["diverging"].any()
    assert sum(progress) == pytest.approx(1)
