"""`weighed_cells`, against the distributions that its samples come from."""

import numpy as np
import pytest
from scipy import stats

from sdeprob._runtime.arrays import graded, middle_levels
from sdeprob.problem.expectations import weighed_cells

COUNT = 4000


def mean_of(edges, low, high):
    return np.diff(edges) @ (low + high) / 2


def test_quantiles_give_the_mean():
    quantiles = stats.expon.ppf(graded(middle_levels(COUNT)))
    assert mean_of(*weighed_cells(quantiles[:, None])) == pytest.approx(1, abs=1e-5)


def test_a_density_gives_far_better_probabilities_than_counting_draws():
    law = stats.beta(2, 1)
    draws = law.rvs(COUNT, random_state=0)
    edges, _, high = weighed_cells(np.stack([draws, law.logpdf(draws)], -1))
    assert abs(edges[1:] - law.cdf(high)).max() < 5 / COUNT


def test_a_discrete_law_gets_its_exact_probabilities():
    law = stats.binom(3, 0.3)
    draws = law.rvs(COUNT, random_state=0)
    edges, low, high = weighed_cells(np.stack([draws, law.logpmf(draws)], -1))
    np.testing.assert_array_equal(low, high)
    np.testing.assert_allclose(np.bincount(low.astype(int), np.diff(edges)), law.pmf(range(4)))


@pytest.mark.parametrize("log_density", [np.nan, 0.0], ids=["unknown", "wrong"])
def test_draws_that_the_density_does_not_explain_keep_equal_weights(log_density):
    draws = stats.norm.rvs(size=COUNT, random_state=0)
    cells = weighed_cells(np.stack([draws, np.full(COUNT, log_density)], -1))
    assert mean_of(*cells) == pytest.approx(draws.mean())
