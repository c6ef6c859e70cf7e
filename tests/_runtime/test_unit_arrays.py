"""The array helpers, and Lagrange interpolation."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob._runtime.arrays import as_key_data, count_below, divide, in_chunks, is_staging, namespace, polynomial
from sdeprob._runtime.interpolation import lagrange_weights
from sdeprob._runtime.networks import rising


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=5, unique=True))
def test_lagrange_weights_reproduce_every_power_below_the_number_of_nodes(nodes):
    places = np.linspace(-6, 6, 7)
    weights = np.array(lagrange_weights(nodes, places))
    powers = np.vander(nodes, increasing=True).T @ weights
    np.testing.assert_allclose(powers, np.vander(places, len(nodes), increasing=True).T, atol=1e-8)


def test_each_place_may_have_its_own_nodes():
    nodes = [np.array([0.0, 1.0]), np.array([4.0, 3.0])]
    assert np.array(lagrange_weights(nodes, np.array([1.0, 2.0]))).tolist() == [[0.75, 0.5], [0.25, 0.5]]


@given(st.integers(1, 20), st.integers(1, 8))
def test_chunks_have_one_shape_and_give_the_result_for_all_rows(count, size):
    shapes = []

    def function(matrix, vector):
        shapes.append((matrix.shape, vector.shape))
        return {"scaled": matrix * vector[:, None], "sums": matrix.sum(1)}

    matrix = np.arange(2.0 * count).reshape(count, 2)
    vector = np.arange(count)
    result = in_chunks(function, matrix, vector, size=size)
    assert shapes == [((size, 2), (size,))] * len(range(0, count, size))
    np.testing.assert_equal(result, function(matrix, vector))


@pytest.mark.parametrize("inclusive", [False, True])
@pytest.mark.parametrize(("rows", "values"), [(1, 5), (3, 5), (3, 40)], ids=["one row", "bisection", "row by row"])
def test_count_below_agrees_with_counting(rows, values, inclusive):
    rng = np.random.default_rng(0)
    table = np.sort(rng.integers(0, 6, (rows, 11)))
    queries = rng.integers(-1, 7, (rows, values))
    compare = np.less_equal if inclusive else np.less
    expected = compare(table[:, None, :], queries[:, :, None]).sum(-1)
    np.testing.assert_array_equal(count_below(table, queries, inclusive=inclusive), expected)


def test_a_polynomial_takes_its_constant_term_first():
    assert polynomial([1.0, 2.0, 3.0], np.array([0.0, 10.0])).tolist() == [1, 321]


def test_divide_uses_only_positive_denominators():
    assert divide(6.0, np.array([2.0, 0.0, -1.0]), otherwise=7.0).tolist() == [3, 7, 7]


def test_tracing_is_noticed_only_within_a_transformation():
    def function(x):
        assert is_staging()
        assert namespace({"nested": [x]}) is jax.numpy
        assert namespace(np.ones(2), [1.0]) is np

    jax.eval_shape(function, 1.0)
    assert not is_staging()


def test_a_seed_fills_both_words_of_a_key():
    assert as_key_data(3 * 2**32 + 5).tolist() == [3, 5]
    assert as_key_data(-1).tolist() == [2**32 - 1] * 2


def test_rising_outputs_increase_and_have_mean_zero():
    places = np.array([0.0, 1.0, 3.0, 8.0])
    np.testing.assert_allclose(rising(np.zeros(4), places), places - 3)
    results = rising(np.random.default_rng(0).normal(0, 2, (50, 4)), places)
    assert (np.diff(results) > 0).all()
    np.testing.assert_allclose(results.mean(-1), 0, atol=1e-9)


@pytest.mark.parametrize("seed", [0, 7, -1, -(2**31)])
def test_a_traced_seed_gives_the_key_of_a_concrete_one(seed):
    np.testing.assert_array_equal(jax.jit(as_key_data)(seed), as_key_data(seed))
