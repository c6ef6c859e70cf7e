"""The mixtures from which steered paths draw their normals."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sdeprob.solvers.monte_carlo.steering.mixtures import Gaussian, Mixture, effective_count

DRAWS = 2**15


def some_gaussian(rng, size):
    directions = np.linalg.qr(rng.normal(size=(size, 2)))[0].T
    return Gaussian(rng.normal(0, 2, size), directions, np.exp(rng.normal(0, 0.7, 2)))


@given(st.integers(0, 10**6), st.integers(2, 6))
def test_a_gaussians_density_ratio_is_scipys(seed, size):
    rng = np.random.default_rng(seed)
    law = some_gaussian(rng, size)
    covariance = np.eye(size) + law.directions.T * (law.scales**2 - 1) @ law.directions
    draws = law.from_standard(rng.normal(size=(5, size)))
    exact = stats.multivariate_normal(law.mean, covariance).logpdf(draws) - stats.norm.logpdf(draws).sum(1)
    assert law.log_ratio(draws) == pytest.approx(exact, abs=1e-8)
    assert law.from_standard(law.to_standard(draws)) == pytest.approx(draws)


def test_the_weights_are_bounded_and_restore_the_standard_law_at_every_level():
    route = Gaussian(np.array([6.0, 0, 0]), np.eye(3)[:1], np.array([0.4]))
    draws = Mixture([route], np.ones(1), ladder_share=0.25).draws(np.random.default_rng(0), DRAWS)
    assert draws.weights.max() <= 20
    for level in (-np.inf, 0, 2, 4, 6):
        terms = draws.weights * (draws.normals[:, 0] > level)
        assert abs(terms.mean() - stats.norm.sf(level)) < 4 * terms.std() / DRAWS**0.5 < 0.2 * stats.norm.sf(level)


def test_a_fit_finds_the_one_direction_that_matters_among_many():
    rng = np.random.default_rng(0)
    direction = np.full(100, 0.1)
    mixture = Mixture([Gaussian.shifted(3 * direction)], np.ones(1), ladder_share=0.1)
    shares = []
    for _ in range(4):
        draws = mixture.draws(rng, 4096)
        importance = draws.weights * (draws.normals @ direction > 5)
        shares.append(effective_count(importance) / 4096)
        mixture = mixture.fitted(draws, importance)
    assert mixture.routes[0].mean @ direction == pytest.approx(stats.truncnorm(5, np.inf).mean(), abs=0.1)
    assert shares[-1] > 5 * shares[0]
