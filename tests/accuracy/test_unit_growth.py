"""The rule by which sizes grow, and the rules by which a change between runs becomes an error."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.accuracy.error_rules import bias_and_chance, distance_beyond_chance, geometric_tail, richardson_factor
from sdeprob.accuracy.growth import grown_sizes, growth_factor
from sdeprob.accuracy.sizes import Sizes

SIZES = Sizes(paths=1024, steps=100, nodes=None, until=10.0)
EXCESSES = st.fixed_dictionaries({name: st.floats(0, 1e6) for name in SIZES})


@given(st.floats(1.001, 1e3), st.floats(0.5, 2))
def test_growth_with_no_limit_removes_the_excess(excess, order):
    assert excess * growth_factor(excess, order, np.inf) ** -order < 1


@pytest.mark.parametrize(("excess", "factor"), [(1.01, 1.5), (9, 3.3), (1e4, 4), (np.inf, 4)])
def test_growth_has_a_margin_a_floor_and_a_limit(excess, factor):
    assert growth_factor(excess, order=2, most=4) == pytest.approx(factor)


@given(EXCESSES, st.floats(0.2, 1))
def test_just_the_sizes_with_an_excess_grow(excess, damping):
    grown = grown_sizes(SIZES, excess, damping)
    assert (grown.paths > SIZES.paths) == (excess["paths"] > 1)
    assert (grown.until > SIZES.until) == (excess["until"] > 1)
    assert (grown.steps > SIZES.steps) == (excess["steps"] > 1 or excess["until"] > 1)
    assert grown.nodes is None
    assert grown.steps % 2 == 0
    assert grown.paths.bit_count() == 1


def test_many_paths_are_bought_only_once_the_bias_is_mended():
    assert grown_sizes(SIZES, {"paths": 100}, 1) == SIZES.replace(paths=16 * 1024)
    assert grown_sizes(SIZES, {"paths": 100, "steps": 100}, 1) == SIZES.replace(paths=4 * 1024, steps=400)


def test_damping_takes_a_power_of_each_factor():
    assert grown_sizes(SIZES, {"paths": 100, "steps": 100}, 0.5) == SIZES.replace(paths=2 * 1024, steps=200)


@pytest.mark.parametrize("order", [0.5, 1, 1.5])
def test_richardsons_factor_recovers_an_error_that_is_a_power(order):
    fine, coarse = np.array([64.0, 32.0]) ** -order
    assert richardson_factor(order) * (coarse - fine) == pytest.approx(fine)


@pytest.mark.parametrize("order", [2, 5])
def test_a_high_order_is_not_believed(order):
    assert richardson_factor(order) == 0.5


@given(st.floats(0, 0.9))
def test_the_geometric_tail_is_the_sum_of_all_further_changes(ratio):
    assert geometric_tail(3 * ratio, 3.0) == pytest.approx(sum(ratio**power for power in range(1, 400)))


@pytest.mark.parametrize(("later", "earlier"), [(2.0, 1.0), (1.0, 0.0)])
def test_changes_that_do_not_shrink_have_a_large_finite_tail(later, earlier):
    assert geometric_tail(later, earlier, slowest=0.9) == pytest.approx(9)


def test_distance_and_chance_add_in_squares():
    assert distance_beyond_chance(np.array([5.0, 2.0]), np.array([3.0, 3.0])).tolist() == [4, 0]


@pytest.mark.parametrize(("change", "parts"), [(-5.0, (3, 2)), (1.5, (0, 1.5))])
def test_noise_explains_a_change_up_to_its_own_size(change, parts):
    assert bias_and_chance(change, noise=2.0) == parts
