"""The statistics and displays of a law."""

import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import Normal
from scipy import stats

import sdeprob as sp
from sdeprob.laws.empirical import from_draws, paired_distance
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.statistics import Sample


def law_of(draws, names=("x",)):
    draws = np.asarray(draws, float)
    law, shape = from_draws(draws), draws.shape[:-1]
    starts = np.arange(np.prod(shape, dtype=float)).reshape(*shape, 1) / 2
    exact = (0 * law.low[..., None, :], np.zeros(shape), np.ones(shape, bool))
    estimate = Estimate(law, *exact, draws, starts, names, sample=Sample(draws.shape[-1]))
    return sp.Returns(estimate, sp.MonteCarlo(paths=draws.shape[-1]))


@pytest.fixture(scope="module")
def gaussian():
    return law_of(np.random.default_rng(0).normal(1, 2, 100_000))


@pytest.fixture(scope="module")
def batch():
    return law_of(np.random.default_rng(0).normal([[0], [5], [10]], 1, (3, 8000)), names=("<b>$x^$",))


@st.composite
def samples(draw):
    """Mixtures of atoms, clusters and heavy tails, both fewer and more than a law has cells."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    parts = st.tuples(st.integers(1, 4000), st.integers(-5, 5), st.sampled_from([0, 1e-3, 1]))
    return np.concatenate(
        [
            place + width * rng.standard_t(3, size)
            for size, place, width in draw(st.lists(parts, min_size=1, max_size=4))
        ]
    )


@given(samples())
def test_a_law_keeps_its_draws_mean_and_atoms(draws):
    returns = law_of(draws)
    assert returns.mean() == pytest.approx(draws.mean(), abs=1e-12)
    assert returns.quantile([0, 1]).tolist() == [draws.min(), draws.max()]
    for place, count in zip(*np.unique(draws, return_counts=True), strict=True):
        if count > 0.02 * len(draws):
            assert returns.cdf(place) - returns.cdf(np.nextafter(place, -9)) == pytest.approx(count / len(draws))


@given(samples())
def test_quantiles_invert_a_monotone_cdf(draws):
    returns, levels = law_of(draws), np.linspace(1e-4, 1, 999)
    quantiles = returns.quantile(levels)
    assert (np.diff(quantiles) >= 0).all()
    assert (np.diff(returns.cdf(np.linspace(-9, 9, 999))) >= 0).all()
    assert (returns.cdf(quantiles) >= levels - 1e-9).all()
    assert (returns.cdf(quantiles - 1e-9) <= levels + 1e-9).all()
    assert returns.cvar(0.1) - 1e-12 <= returns.quantile(0.1) <= returns.cvar(0.1, "upper") + 1e-12


@given(samples(), samples())
def test_distance_agrees_with_scipy(ours, truth):
    scale = np.abs(truth - np.median(truth)).mean() or abs(truth[0])
    if scale:
        assert sp.distance(ours, truth) == pytest.approx(stats.wasserstein_distance(ours, truth) / scale, rel=0.01)


def test_distance_at_its_special_cases(gaussian):
    assert sp.distance(gaussian.quantile(0.5), gaussian) == pytest.approx(1)
    assert (sp.distance(3.0, 2.0), sp.distance(0.0, 0.0), sp.distance(1.0, 0.0)) == (0.5, 0, np.inf)
    assert sp.distance(stats.norm(0.1, 1), Normal(0.0, 1.0)) == pytest.approx(0.1 / np.sqrt(2 / np.pi), rel=1e-3)
    with pytest.raises(ValueError, match="truth"):
        sp.distance(gaussian, [1.0, np.nan])


def test_a_paired_distance_tells_bias_from_chance():
    first, second = np.random.default_rng(0).normal(size=(2, 50, 4000))
    assert paired_distance(first, second).mean() < 0.25 * np.abs(np.sort(first) - np.sort(second)).mean()
    np.testing.assert_allclose(paired_distance(first, first + 0.05), 0.05, rtol=0.03)


def test_statistics_of_a_gaussian_lie_within_their_bars(gaussian):
    exact = stats.norm(1, 2)
    cvar = 1 - 2 * stats.norm.pdf(stats.norm.ppf(0.05)) / 0.05
    table = gaussian.summary()
    assert (abs(table.value - [1, 2, *exact.ppf([0.05, 0.5, 0.95]), cvar]) < table.error).all()
    np.testing.assert_allclose(table.error * np.sqrt(1e5) / 3 / 2, [1, 0.707, 2.11, 1.25, 2.11, 2.46], rtol=0.2)
    assert gaussian.cvar(0.05, tail="upper") == pytest.approx(2 - cvar, abs=0.05)
    assert gaussian.expect(lambda z: z**2) == pytest.approx(gaussian.var() + gaussian.mean() ** 2)
    z = np.linspace(-5, 7, 50)
    np.testing.assert_allclose(gaussian.pdf(z), exact.pdf(z), atol=0.007)
    assert stats.kstest(gaussian.sample(2000, seed=1), exact.cdf).pvalue > 1e-3
    assert gaussian.atoms()[0].size == 0


def test_a_density_leaves_out_atoms_and_gaps():
    uniform = np.random.default_rng(0).random(60_000)
    returns = law_of(np.r_[uniform[:30_000], 5 + uniform[30_000:], np.full(40_000, 0.5)])
    np.testing.assert_allclose(returns.atoms(), [[0.5], [0.4]])
    np.testing.assert_allclose(returns.pdf([-1, 0.5, 3, 5.5]), [0, 0.3, 0, 0.3], atol=0.025)


def test_a_batch_puts_its_axes_first(batch):
    for method in (batch.quantile, batch.cdf, batch.pdf, batch.cvar):
        assert method(np.full((4, 2), 0.3)).shape == (3, 4, 2)
    assert batch.sample(7).shape == (3, 7)
    np.testing.assert_array_equal(batch.quantile(0.2), [one.quantile(0.2) for one in batch])
    np.testing.assert_array_equal(batch[[2, 0]].cdf(9.0), [batch[-1].cdf(9.0), 1])
    assert batch.summary().shape == (18, 2)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("u must", lambda law: law.quantile(95)),
        ("alpha must", lambda law: law.cvar(0)),
        ("tail must", lambda law: law.cvar(0.1, tail="left")),
        ("n must", lambda law: law.sample(-1)),
    ],
)
def test_bad_arguments_are_named(gaussian, message, call):
    with pytest.raises(ValueError, match=message):
        call(gaussian)


def test_the_print_shows_statistics_error_and_solver(gaussian):
    for word in ("mean", "0.998", "median", "cvar 5%", "converged", "MonteCarlo(paths=100000)"):
        assert word in str(gaussian)
        assert word in gaussian._repr_html_()


def test_a_users_text_stays_text(batch):
    assert "&lt;b&gt;$x^$=0.5" in batch._repr_html_()
    batch.plot().canvas.draw()  # as mathematics, the name would not parse


@pytest.mark.parametrize(
    ("ours", "truth"),
    [
        (dist.Gamma(2.0, 3.0), stats.gamma(2, scale=1 / 3)),
        (dist.Beta(0.5, 2.0), stats.beta(0.5, 2)),
        (dist.StudentT(4.0, 1.0, 2.0), stats.t(4, 1, 2)),
        (dist.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2)),
        (dist.Poisson(3.0), stats.poisson(3)),
        (dist.Binomial(5, 0.3), stats.binom(5, 0.3)),
        (
            dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), dist.Normal(np.ones(2), 2.0)),
            stats.norm(1, 2),
        ),
        (dist.Gamma(np.array([1.0, 2.0]), 1.0), stats.gamma([1, 2])),
        (dist.Normal(np.zeros((2, 3)), 1.0), stats.norm(np.zeros((2, 3)))),
    ],
    ids=lambda law: type(law).__name__,
)
@pytest.mark.verify
def test_distance_takes_numpyros_distributions(ours, truth):
    assert np.shape(found := sp.distance(ours, truth)) == ours.batch_shape
    assert np.max(found) < 2e-3


def test_draws_with_no_weight_make_no_atoms():
    draws = np.arange(200.0)
    weights = draws % 2
    assert len(sp.Returns.from_draws(draws, weights=weights).atoms()[0]) == 0
    draws[3] = 1.0
    places, chances = sp.Returns.from_draws(draws, weights=weights).atoms()
    assert places == pytest.approx([1.0]) and chances == pytest.approx([0.02])
