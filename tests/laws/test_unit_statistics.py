"""The statistics' values and error bars, against the closed forms for a Gaussian; and the bounds on those bars."""

import numpy as np
import pytest
from scipy import stats

from sdeprob.laws.display import rounded
from sdeprob.laws.empirical import from_quantile_function
from sdeprob.laws.statistics import REPLICATE_ERROR_FLOOR, CVaR, Mean, Probability, Quantile, Sample, StandardDeviation
from sdeprob.laws.targets import Bound

EXACT = stats.norm(1, 2)
LAW = from_quantile_function(EXACT.ppf)
SCORE = stats.norm.ppf(0.9)
DENSITY = stats.norm.pdf(SCORE)  # of a standard normal, at that score
SHORTFALL = DENSITY - 0.1 * SCORE  # `E[(Z - SCORE)⁺]`
SHORTFALL_DEVIATION = np.sqrt(0.1 * (1 + SCORE**2) - SCORE * DENSITY - SHORTFALL**2)

# Each case has a statistic, its value, and its standard error times the root of the number of draws.
CASES = [
    (Mean(), 1, 2),
    (StandardDeviation(), 2, np.sqrt(2)),
    (Quantile(0.9), 1 + 2 * SCORE, 2 * 0.3 / DENSITY),
    (CVaR(0.1), 1 - 20 * DENSITY, 20 * SHORTFALL_DEVIATION),
    (CVaR(0.1, "upper"), 1 + 20 * DENSITY, 20 * SHORTFALL_DEVIATION),
    (Probability(above=1 + 2 * SCORE), 0.1, 0.3),
    (Probability(below=1 + 2 * SCORE), 0.9, 0.3),
]


@pytest.mark.parametrize(("statistic", "value", "deviation"), CASES)
def test_values_and_standard_errors_agree_with_closed_forms(statistic, value, deviation):
    assert statistic._of(LAW) == pytest.approx(value, rel=1e-4)
    assert statistic._plain_error(LAW, 10**6) * 1000 == pytest.approx(deviation, rel=0.01)


@pytest.mark.parametrize(
    ("statistic", "slope"),
    [(Mean(), 1), (Quantile(0.9), 1), (CVaR(0.1), 1), (StandardDeviation(), 0), (Probability(below=1), EXACT.pdf(1))],
)
def test_opposite_biases_add_up_and_do_not_cancel(statistic, slope):
    bias = np.array([[0.01], [-0.02]]) * np.ones_like(LAW.low)
    assert statistic._moved(LAW, bias) == pytest.approx(0.03 * slope, rel=0.03, abs=1e-12)


def test_a_bar_is_the_bias_plus_three_standard_errors():
    bias = np.full((1, len(LAW.low)), 0.01)
    assert Mean()._error_bar(LAW, bias, None) == pytest.approx(0.01)
    assert Mean()._error_bar(LAW, bias, Sample(40_000)) == pytest.approx(0.01 + 3 * 2 / 200, rel=0.01)


def test_replicates_lower_the_standard_error_to_a_floor_and_never_raise_it():
    cells = EXACT.ppf((np.arange(64) + 0.5) / 64)
    agreeing = Sample(1024, np.tile(cells, (8, 1)))
    scattered = Sample(1024, cells + np.arange(8)[:, None])
    median = Quantile(0.5)
    plain = median._plain_error(LAW, 1024)
    assert median._standard_error(LAW, agreeing) == pytest.approx(REPLICATE_ERROR_FLOOR * plain)
    assert median._standard_error(LAW, scattered) == plain
    far_tail = Quantile(0.01)
    assert far_tail._standard_error(LAW, agreeing) == far_tail._plain_error(LAW, 1024)


def test_an_event_that_no_draw_reached_still_has_an_error():
    assert Probability(above=100)._standard_error(LAW, Sample(1000)) > 1 / 1000


def test_a_draw_at_the_threshold_is_below_it():
    draws = np.array([0.0, 1.0, 2.0])
    assert Probability(below=1)._terms(draws).tolist() == [1, 1, 0]
    assert Probability(above=1)._terms(draws).tolist() == [0, 0, 1]
    assert Quantile(0.5)._terms(draws) is None


def test_a_bound_allows_the_larger_of_its_two_tolerances():
    allowed = Bound.of(0.1, 0.01).allowed(np.array([1.0, -100, 0, 0]), np.array([0.0, 0, 50, np.inf]))
    assert allowed == pytest.approx([0.1, 1, 0.5, 0.1])


def test_only_a_relative_bound_on_a_well_known_0_is_out_of_reach():
    values = np.array([1e-5, 1e-5, 1.0])
    bars = np.array([1e-4, 0.1, 1e-4])
    assert Bound.of(None, 0.01).is_out_of_reach(values, bars, np.ones(3)).tolist() == [True, False, False]
    assert not Bound.of(1e-9, 0.01).is_out_of_reach(values, bars, np.ones(3)).any()


@pytest.mark.parametrize(
    ("value", "bar", "text"),
    [(1.23456, 0.012, "1.235"), (2.0, 0.03, "2.000"), (123.456, 20, "123"), (0.0, 0.1, "0"), (1 / 3, np.nan, "0.3333")],
)
def test_a_value_is_shown_to_the_second_digit_of_its_bar(value, bar, text):
    assert rounded(value, bar) == text
