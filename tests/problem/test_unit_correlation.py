"""The mixing matrix `L`, for which `L Lᵀ` must be the declared correlation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.errors import ModelError
from sdeprob.problem.correlation import cholesky, mixing_matrix
from sdeprob.problem.state import Layout

LAYOUT = Layout(("a", "quiet", "b"), ((), (), ()))


@given(st.integers(1, 5), st.integers(0, 100))
def test_the_factor_of_a_regular_matrix_is_that_of_lapack(size, seed):
    loadings = np.random.default_rng(seed).normal(size=(size, size + 3))
    matrix = loadings @ loadings.T
    np.testing.assert_allclose(cholesky(matrix), np.linalg.cholesky(matrix), atol=1e-10)


def test_perfectly_correlated_motions_get_equal_rows():
    matrix = np.array([[1, 1, 0.6], [1, 1, 0.6], [0.6, 0.6, 1]])
    factor = mixing_matrix(matrix, None, range(3), 3)
    np.testing.assert_array_equal(factor[0], factor[1])
    np.testing.assert_allclose(factor @ factor.T, matrix)


@pytest.mark.parametrize(
    "correlation",
    [-0.3, {("b", "a"): -0.3}, {(0, 2): -0.3}, [[1, -0.3], [-0.3, 1]], [[1, 0.9, -0.3], [0.9, 1, 0], [-0.3, 0, 1]]],
)
def test_every_form_skips_a_component_without_noise(correlation):
    factor = mixing_matrix(correlation, LAYOUT, [0, 2], 3)
    assert factor.shape == (3, 2)
    np.testing.assert_allclose(factor @ factor.T, [[1, 0, -0.3], [0, 0, 0], [-0.3, 0, 1]])


def test_independent_motions_are_only_placed():
    assert mixing_matrix(None, LAYOUT, [0, 1, 2], 3) is None
    assert mixing_matrix(None, LAYOUT, [0, 2], 3).tolist() == [[1, 0], [0, 0], [0, 1]]


@pytest.mark.parametrize("count", [2, 3, 6])
def test_at_the_least_common_correlation_the_motions_sum_to_zero(count):
    least = -1 / (count - 1)
    factor = mixing_matrix(least, None, range(count), count)
    np.testing.assert_allclose(factor.sum(0), 0, atol=1e-7)
    with pytest.raises(ModelError, match="must be at least"):
        mixing_matrix(least - 1e-4, None, range(count), count)
