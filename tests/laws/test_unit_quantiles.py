"""`QuantileFunction` and the Wasserstein distance, against closed forms and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sdeprob.laws.quantiles import (
    QuantileFunction,
    concatenated,
    equal_atoms,
    mean_magnitude,
    padded,
    point_masses,
    relative,
    shift_and_dilation,
    wasserstein,
)

# A quarter of the mass is uniform on [0, 1], a quarter is an atom at 2, and half is uniform on [4, 8].
MIXED = QuantileFunction(np.array([0, 0.25, 0.5, 1]), np.array([0.0, 2, 4]), np.array([1.0, 2, 8]))
SMALL_SAMPLES = st.lists(st.integers(-5, 5), min_size=1, max_size=12).map(lambda values: np.sort(values).astype(float))


def uniform(low, high):
    return QuantileFunction(np.array([0.0, 1.0]), np.array([float(low)]), np.array([float(high)]))


def test_a_quantile_is_the_least_return_that_reaches_its_level():
    levels = np.array([0, 0.125, 0.25, 0.26, 0.5, 0.75, 1])
    assert MIXED.quantile(levels).tolist() == [0, 0.5, 1, 2, 2, 6, 8]


def test_the_cdf_includes_an_atom_and_is_flat_across_a_gap():
    z = np.array([-np.inf, 0.5, 1.5, 2, 3, 6, 8, np.inf, np.nan])
    expected = np.array([0, 0.125, 0.25, 0.5, 0.5, 0.75, 1, 1, np.nan])
    np.testing.assert_array_equal(MIXED.cdf(z), expected)
    np.testing.assert_array_equal(MIXED.sf(z), 1 - expected)


def test_the_chance_of_exceeding_keeps_its_digits_far_in_the_tail():
    assert uniform(-1, 0).sf(np.array([-1e-20])) == pytest.approx(1e-20, rel=1e-12, abs=0)


@pytest.mark.parametrize("order", range(2, 8))
def test_central_moments_are_exact_up_to_order_7(order):
    mean = 3.625

    def over_uniform(low, high):
        return ((high - mean) ** (order + 1) - (low - mean) ** (order + 1)) / (order + 1) / (high - low)

    assert MIXED.mean() == mean
    expected = over_uniform(0, 1) / 4 + (2 - mean) ** order / 4 + over_uniform(4, 8) / 2
    assert MIXED.central_moment(order) == pytest.approx(expected, rel=1e-12)


def test_a_tail_mean_takes_only_part_of_the_cell_that_it_ends_in():
    assert MIXED.lower_tail_mean(np.array([0.125, 0.375, 0.75, 1])) == pytest.approx([0.25, 1, 2.5, 3.625])


def test_the_scale_is_the_spread_unless_there_is_none():
    assert MIXED.scale() == MIXED.spread() == 1.5 / 4 + 4 / 2
    assert point_masses(np.array([-3.0, 0.0])).scale().tolist() == [3, 0]


def test_negating_a_law_swaps_its_tails():
    z = np.array([0.3, 1.5, 3.0, 7.0])
    assert MIXED.negated().cdf(-z) == pytest.approx(MIXED.sf(z))


def test_the_sampling_distance_of_a_coin_is_its_binomial_standard_error():
    coin = QuantileFunction(np.array([0, 0.2, 1]), np.array([0.0, 1]), np.array([0.0, 1]))
    assert coin.sampling_distance(100) == pytest.approx(np.sqrt(0.2 * 0.8 / 100))


def test_cell_shifts_average_the_change_in_quantiles_over_each_cell():
    assert MIXED.cell_shifts(uniform(0, 1), uniform(0, 2)) == pytest.approx([0.125, 0.375, 0.75])


def test_joining_batches_changes_no_law():
    batches = [law.map(lambda array: array[None]) for law in (MIXED, uniform(1, 3))]
    joined = concatenated(batches)
    assert joined.low.shape == (2, 3)
    assert joined.quantile(joined.for_each_law([0, 0.75, 1])).tolist() == [[0, 6, 8], [1, 2.5, 3]]
    assert wasserstein(padded(MIXED, 7), MIXED) == 0


@pytest.mark.parametrize(("start", "end"), [(1, 3), (-1, 3), (2, -2), (0, -4), (0, 0)])
def test_the_mean_magnitude_agrees_with_quadrature(start, end):
    line = start + (end - start) * (np.arange(4000) + 0.5) / 4000
    assert mean_magnitude(np.array(start, float), np.array(end, float)) == pytest.approx(abs(line).mean())


@given(SMALL_SAMPLES, SMALL_SAMPLES)
def test_the_distance_between_atoms_agrees_with_scipy(first, second):
    expected = stats.wasserstein_distance(first, second)
    assert wasserstein(equal_atoms(first), equal_atoms(second)) == pytest.approx(expected, abs=1e-12)


def test_the_distance_is_exact_where_quantile_functions_cross_and_broadcasts():
    assert wasserstein(uniform(0, 4), point_masses(np.array([1.0, 2.0, 6.0]))) == pytest.approx([1.25, 1, 4])


def test_each_form_of_an_unknown_error_moves_the_law_by_that_error():
    for shift in shift_and_dilation(MIXED, np.array(0.1)):
        moved = QuantileFunction(MIXED.edges, MIXED.low + shift, MIXED.high + shift)
        assert wasserstein(moved, MIXED) / MIXED.scale() == pytest.approx(0.1)


def test_a_relative_distance_with_no_scale_is_0_or_infinite():
    assert relative(np.array([1.0, 0.0, 1.0]), np.array([4.0, 0.0, 0.0])).tolist() == [0.25, 0, np.inf]
