"""The Kalman filter's step, against conditioning a joint normal directly."""

import jax
import numpy as np
import pytest
from scipy import linalg, stats

from sdeprob.inference.kalman import kalman_step
from sdeprob.inference.moments import LinearTransition, StateMoments, small_matmul

START = StateMoments(np.array([0.3, -0.2]), np.array([[0.5, 0.1], [0.1, 0.2]]))
TRANSITION = LinearTransition(
    flow=np.array([[0.9, 0.3], [-0.2, 0.7]]), shift=np.array([0.1, 0.4]), noise=np.array([[0.2, -0.05], [-0.05, 0.1]])
)
VALUES = np.array([[0.5, 0.1], [1.2, -0.3], [0.8, 0.6]])  # [row, component]


def joint_law_of_the_states():
    """Returns the mean and the covariance of the states in all rows, as linear maps of the start and the noises."""
    rows = len(VALUES)
    mean = START.mean
    loading = np.eye(2, 2 * (rows + 1))
    means = []
    loadings = []
    for row in range(rows):
        mean = TRANSITION.flow @ mean + TRANSITION.shift
        loading = TRANSITION.flow @ loading + np.eye(2, 2 * (rows + 1), 2 * (row + 1))
        means.append(mean)
        loadings.append(loading)
    sources = linalg.block_diag(START.covariance, *[TRANSITION.noise] * rows)
    return np.concatenate(means), np.vstack(loadings) @ sources @ np.vstack(loadings).T


@pytest.mark.parametrize("noise_variances", [[0.3, 0.05], [0.0, 0.05], [0.0, 0.0]])
@pytest.mark.parametrize("is_seen", [[[1, 1]] * 3, [[1, 0]] * 3, [[0, 1], [0, 0], [1, 1]]])
def test_the_filter_gives_the_joint_density_and_the_last_conditional_law(noise_variances, is_seen):
    is_seen = np.array(is_seen, bool)
    state = START
    log_likelihood = 0.0
    with jax.enable_x64(True):
        for values, seen in zip(VALUES, is_seen, strict=True):
            row = jax.device_get(kalman_step(state, TRANSITION, values, 1.0 * seen, np.array(noise_variances)))
            log_likelihood += stats.norm.logpdf(values, row.forecast_means, row.forecast_variances**0.5)[seen].sum()
            state = StateMoments(row.mean, row.covariance)

    mean, covariance = joint_law_of_the_states()
    seen = is_seen.ravel()
    measured = (covariance + np.diag(noise_variances * len(VALUES)))[seen][:, seen]
    errors = (VALUES.ravel() - mean)[seen]
    cross = covariance[-2:, seen]
    assert log_likelihood == pytest.approx(stats.multivariate_normal(cov=measured).logpdf(errors))
    assert state.mean == pytest.approx(mean[-2:] + cross @ np.linalg.solve(measured, errors))
    assert state.covariance == pytest.approx(covariance[-2:, -2:] - cross @ np.linalg.solve(measured, cross.T))


@pytest.mark.parametrize("inner", [1, 6, 7])
def test_the_product_of_small_matrices_is_the_usual_one(inner):
    rng = np.random.default_rng(0)
    left = rng.normal(size=(2, inner))
    right = rng.normal(size=(inner, 3))
    assert small_matmul(left, right) == pytest.approx(left @ right)
