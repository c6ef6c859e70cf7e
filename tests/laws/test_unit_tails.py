"""The extrapolation of tails, on laws whose tails are known exactly."""

import numpy as np
import pytest
from scipy import stats

from sdeprob.laws.empirical import from_quantile_function
from sdeprob.laws.quantiles import equal_atoms
from sdeprob.laws.statistics import Sample, may_lack_mean, may_lack_variance
from sdeprob.laws.tails import SampleSummary, tails_of

DRAWS = 10_000


def pareto(index):
    return from_quantile_function(stats.genpareto(index).ppf)


@pytest.mark.parametrize("index", [0.1, 0.3, 0.7])
def test_the_index_of_a_pareto_tail_is_recovered(index):
    assert tails_of(pareto(index), DRAWS).tail_index[1] == pytest.approx(index, abs=1e-3)


@pytest.mark.parametrize("index", [0.1, 0.3])
def test_the_excess_errs_on_the_heavy_side_by_a_bounded_factor(index):
    exact = DRAWS**index / (1 - index) / DRAWS
    assert exact < tails_of(pareto(index), DRAWS).excess[1] < 1.6 * exact


def test_the_added_variance_is_infinite_just_where_the_variance_is():
    assert 0 < tails_of(pareto(0.2), DRAWS).added_variance[1] < np.inf
    assert tails_of(pareto(0.6), DRAWS).added_variance[1] == np.inf


def test_negating_a_law_swaps_its_two_tails():
    law = pareto(0.3)
    np.testing.assert_allclose(tails_of(law.negated(), DRAWS), np.flip(tails_of(law, DRAWS), -1), rtol=1e-5)


def test_nothing_is_extrapolated_from_few_draws_or_from_atoms():
    assert not np.any(tails_of(pareto(0.3), 500))
    assert not np.any(tails_of(equal_atoms(np.array([0.0, 1.0])), DRAWS))


def test_an_outline_has_the_laws_own_statistics():
    for law in (pareto(0.3), equal_atoms(np.array([-2.0]))):
        outline = SampleSummary.of(law, DRAWS)
        assert (outline.median, outline.spread, outline.scale) == (law.median(), law.spread(), law.scale())


@pytest.mark.parametrize(
    ("freedom", "lacks_mean", "lacks_variance"), [(1, True, True), (2, False, True), (4, False, False)]
)
def test_students_t_is_flagged_where_its_moments_end(freedom, lacks_mean, lacks_variance):
    law = from_quantile_function(stats.t(freedom).ppf)
    assert may_lack_mean(law, None) == lacks_mean
    assert may_lack_variance(law, None) == lacks_variance
    assert not may_lack_variance(law, Sample(1000))
