"""The normal, gamma and lognormal families and their copula, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import stats

from sdeprob.inference.families import (
    GAMMA,
    LOGNORMAL,
    NORMAL,
    from_normals,
    from_score,
    joint_log_density,
    marginal,
    residuals,
)
from sdeprob.inference.moments import StateMoments

LEVELS = np.array([0.01, 0.2, 0.5, 0.9, 0.999])
LAWS = {NORMAL: stats.norm(-1.0, 0.7), GAMMA: stats.gamma(20, scale=0.3), LOGNORMAL: stats.lognorm(0.6, scale=2.0)}
COVARIANCE = np.array([[0.3, 0.1, -0.05], [0.1, 0.2, 0.08], [-0.05, 0.08, 0.4]])
MEAN = np.array([0.5, 2.0, 1.0])
POINTS = np.array([[0.4, 1.3], [2.2, 1.5], [0.7, 1.9]])  # [component, point]


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("family", LAWS)
def test_a_marginal_has_scipys_density_and_scores_that_invert(family):
    law = LAWS[family]
    x = law.ppf(LEVELS)

    @jax.jit
    def evaluated(mean, variance, x):
        score, log_density = marginal(family, mean, variance, x)
        return score, log_density, from_score(family, mean, variance, score)

    score, log_density, inverse = jax.device_get(evaluated(law.mean(), law.var(), x))
    assert log_density == pytest.approx(law.logpdf(x))
    assert score == pytest.approx(stats.norm.ppf(LEVELS), abs=0.01 if family == GAMMA else 1e-9)
    assert inverse == pytest.approx(x)


def test_normal_components_are_jointly_normal():
    density = jax.jit(joint_log_density, static_argnums=0)((NORMAL,) * 3, StateMoments(MEAN, COVARIANCE), POINTS)
    assert np.asarray(density) == pytest.approx(stats.multivariate_normal(MEAN, COVARIANCE).logpdf(POINTS.T))


def test_lognormal_components_are_the_exponentials_of_a_joint_normal():
    is_log = np.array([False, True, True])
    mean = np.where(is_log, np.exp(MEAN + np.diag(COVARIANCE) / 2), MEAN)
    units = np.where(is_log, mean, 1)
    covariance = np.outer(units, units) * np.where(np.outer(is_log, is_log), np.expm1(COVARIANCE), COVARIANCE)
    states = np.where(is_log[:, None], np.exp(POINTS), POINTS)
    exact = stats.multivariate_normal(MEAN, COVARIANCE).logpdf(POINTS.T) - POINTS[is_log].sum(0)

    families = (NORMAL, LOGNORMAL, LOGNORMAL)
    density = jax.jit(joint_log_density, static_argnums=0)(families, StateMoments(mean, covariance), states)
    assert np.asarray(density) == pytest.approx(exact)


def test_residuals_recover_the_normals_of_a_draw():
    families = (NORMAL, GAMMA, LOGNORMAL)

    @jax.jit
    def round_trip(law, normals):
        return residuals(families, law, from_normals(families, law, normals))

    assert np.asarray(round_trip(StateMoments(MEAN, COVARIANCE), POINTS - 1)) == pytest.approx(POINTS - 1)
