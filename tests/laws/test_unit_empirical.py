"""Laws made from draws, particles, masses and scores, and the distance between paired draws."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sdeprob.laws import empirical
from sdeprob.laws.density import atoms
from sdeprob.laws.given import estimate_of_draws
from sdeprob.laws.quantiles import equal_atoms, wasserstein


def normals(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_pooled_draws_keep_their_mean_and_range_in_ordered_cells():
    draws = np.exp(normals(2, 20_000))
    law = empirical.from_draws(draws)
    assert law.low.shape == (2, empirical.MOST_CELLS)
    assert law.mean() == pytest.approx(draws.mean(-1), rel=1e-12)
    np.testing.assert_array_equal(law.quantile(law.for_each_law([0, 1])).T, [draws.min(-1), draws.max(-1)])
    assert (law.low <= law.high).all() and (law.high[:, :-1] <= law.low[:, 1:]).all()
    assert (wasserstein(law, equal_atoms(np.sort(draws))) < 1e-3).all()


def test_no_pooled_cell_straddles_a_wide_gap():
    draws = normals(20_000)
    draws[:7777] -= 100
    assert empirical.from_draws(draws).cdf(np.array([-90.0, -10.0])).tolist() == [7777 / 20_000] * 2


def test_draws_that_differ_only_by_rounding_make_one_atom():
    draws = normals(10_000)
    draws[:3000] = 0.3 * (1 + 1e-14 * draws[:3000])
    places, masses = atoms(empirical.from_draws(draws), len(draws))
    assert places == pytest.approx([0.3])
    assert masses == pytest.approx([0.3])


def test_a_narrow_continuous_law_far_from_0_is_not_made_an_atom():
    draws = 1e10 + np.linspace(0, 1, 2000)
    np.testing.assert_array_equal(empirical.from_draws(draws).low, draws)


def test_chance_ties_in_float32_are_no_atoms():
    draws = (1000 + normals(2000)).astype(np.float32).astype(float)
    assert len(np.unique(draws)) < len(draws) - 5
    assert atoms(empirical.from_draws(draws), len(draws))[0].size == 0


def test_whole_weights_act_as_repeated_draws_and_a_weight_of_0_as_none():
    law = estimate_of_draws([3.0, -50.0, 1.0, 2.0], [1, 0, 3, 2]).law
    assert wasserstein(law, equal_atoms(np.array([1.0, 1, 1, 2, 2, 3]))) == pytest.approx(0, abs=1e-12)
    assert law.quantile(np.array([0.0])) == pytest.approx(1)


def test_equal_weights_are_worth_as_many_draws_and_uneven_ones_fewer():
    draws = normals(500)
    assert estimate_of_draws(draws, np.full(500, 7.0)).draw_count == 500
    assert estimate_of_draws(draws, np.arange(500) % 2).draw_count == pytest.approx(250, rel=0.05)


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=12))
def test_each_particle_is_the_mean_of_a_cell_that_overlaps_no_other(values):
    particles = np.sort(values).astype(float)
    law = empirical.from_particles(particles)
    assert law.middle == pytest.approx(particles)
    assert (law.high[:-1] <= law.low[1:]).all()


def test_a_quantile_function_gives_its_law():
    law = empirical.from_quantile_function(stats.expon.ppf)
    assert [law.mean(), law.central_moment(2), law.median()] == pytest.approx([1, 1, np.log(2)], rel=1e-4)


def test_a_histogram_ends_where_its_mass_does():
    law = empirical.from_masses(np.array([0.0, 1, 3, 0]), np.arange(5.0))
    assert law.quantile(np.array([0, 0.25, 0.625, 1])).tolist() == [1, 2, 2.5, 3]


def test_overlapping_ranges_give_the_mixture_of_their_uniform_laws():
    masses = np.array([2.0, 1, 1, -1e-3])
    ranges = np.array([[0.0, 4], [3, 1], [2, 2], [7, 9]])
    z = np.linspace(-1, 10, 45)
    expected = (2 * stats.uniform(0, 4).cdf(z) + stats.uniform(1, 2).cdf(z) + (z >= 2)) / 4
    assert empirical.from_ranges(masses, ranges).cdf(z[None])[0] == pytest.approx(expected)


def test_score_weights_interpolate_and_extend_the_end_pieces():
    weights = empirical.score_weights(np.array([-1.0, 0, 2]), np.array([-2, -0.5, 1, 4]))
    assert np.array([5.0, 6, 0]) @ weights == pytest.approx([4, 5.5, 3, -6])


def test_knots_on_a_line_give_a_gaussian():
    scores = np.linspace(-2, 2, 5)
    law = empirical.from_scores(1 + 3 * scores, scores)
    levels = np.array([0.001, 0.2, 0.5, 0.99])
    assert law.quantile(levels) == pytest.approx(stats.norm(1, 3).ppf(levels), abs=5e-3)


def test_rebinning_keeps_the_mean_and_a_heavy_atom():
    smooth = empirical.from_quantile_function(lambda levels: np.maximum(stats.norm.ppf(levels), 0))
    law = empirical.rebinned(smooth, 64)
    assert law.low.shape == (64,)
    assert law.mean() == pytest.approx(smooth.mean(), abs=1e-9)
    assert law.cdf(np.array([0.0])) == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("moved_share", [0.2, 1.0])  # where few pairs differ, the equal ones are left out
def test_the_paired_distance_follows_its_formula(moved_share):
    count = 200
    first, noise = normals(2, count)
    second = first + (0.5 + 0.3 * noise) * (np.arange(count) < moved_share * count)
    places = np.sort(np.r_[first, second])
    terms = (first <= places[:-1, None]).astype(int) - (second <= places[:-1, None])
    chance = terms.std(-1) @ np.diff(places) / np.sqrt(count)
    expected = np.sqrt(stats.wasserstein_distance(first, second) ** 2 - chance**2)
    assert empirical.paired_distance(first, second) == pytest.approx(expected)
    assert empirical.paired_distance(first, first) == 0
