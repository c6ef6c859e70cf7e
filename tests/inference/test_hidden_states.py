"""Fitting with hidden components, noise, jumps and panels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import LogNormal, Normal
from scipy import special, stats
from statsmodels.tsa.statespace.sarimax import SARIMAX

import sdeprob as sp
from sdeprob.inference.fitting import series_likelihood
from sdeprob.inference.observations import observations
from tests import series
from tests.series import log_likelihoods

OU = {"kappa": 1.3, "level": 0.8, "sigma": 0.6}
HESTON = {"mu": 0.05, "kappa": 4.0, "level": 0.045, "xi": 0.35, "rho": -0.6}
MERTON = {"mu": 0.05, "sigma": 0.2, "rate": 10.0, "mean": -0.04, "spread": 0.05}
SHORT = {"chains": 2, "warmup": 150, "draws": 300}


def assert_recovered(fit, truth):
    for name, value in truth.items():
        draws = fit.model.params[name].values
        assert abs(draws.mean() - value) < 3 * draws.std()


def noisy_states(count):
    """Returns the times, the measurements and the true states of an Ornstein-Uhlenbeck series."""
    rng = np.random.default_rng(0)
    times, states = series.series(rng, count, **OU, is_square_root=False)
    return times, states + 0.2 * rng.normal(size=count), states


def test_a_noisy_ou_has_the_likelihood_of_statsmodels_filter():
    _, values, _ = noisy_states(80)
    fade = np.exp(-1.3 * 0.5)
    steady = 0.6**2 / 2.6
    values[[7, 8, 30]] = np.nan
    model = series.noisy().replace(x0=Normal(0.8, steady**0.5), params=OU | {"blur": 0.2})
    theirs = SARIMAX(values - 0.8, order=(1, 0, 0), measurement_error=True).loglikeobs(
        [fade, 0.2**2, steady * (1 - fade**2)]
    )
    ours = log_likelihoods(model, 0.5, values, 1, noise="blur", route="Kalman")
    assert ours == pytest.approx(theirs[~np.isnan(values)][1:], abs=1e-6)


@pytest.mark.verify
def test_the_grid_filter_agrees_with_kalmans_where_both_apply():
    times, values, _ = noisy_states(60)
    model = series.noisy().replace(x0=Normal(0.8, 0.4), params=OU | {"blur": 0.2})
    bent = model.replace(drift=lambda x: 1.3 * (0.8 - x) + 1e-9 * jnp.sin(x))
    on_a_grid = log_likelihoods(bent, times, values, 1, noise=0.2, route="grid")
    assert on_a_grid == pytest.approx(log_likelihoods(model, times, values, 1, noise=0.2), abs=2e-3)


@pytest.mark.verify
def test_the_grid_filter_holds_a_positive_state_that_starts_within_its_noise_of_zero():
    model = sp.Model(x0=10.0, drift=lambda x: 0.9 * x * (1 - x / 110), diffusion=lambda x: 0.1 * x)
    counts = [7, 10, 16, 23, 37, 49, 52, 64, 83, 89, 103, 111, *[105, 115] * 30]
    rng = np.random.default_rng(0)
    exact = []
    x = abs(rng.normal(counts[0], 4, 200_000))
    x = x[rng.random(len(x)) < 1 / (1 + np.exp(-2 * x * counts[0] / 16))]  # undoes the folding at 0
    for count in counts[1:8]:
        for noise in rng.normal(size=(25, len(x))):
            x = x * np.exp((0.9 * (1 - x / 110) - 0.005) * 0.02 + 0.1 * 0.02**0.5 * noise)
        weights = stats.norm.pdf(count, x, 4)
        exact.append(np.log(weights.mean()))
        x = rng.choice(x, len(x), p=weights / weights.sum())
    assert log_likelihoods(model, 0.5, counts, 4, noise=4.0, route="grid")[:7] == pytest.approx(exact, abs=0.05)


@pytest.mark.verify
def test_hestons_likelihood_matches_a_particle_filter():
    rng = np.random.default_rng(0)
    count = 40_000
    day = 1 / 252
    prices, _ = series.heston_prices(rng, 60, **HESTON)
    mu, kappa, level, xi, rho = HESTON.values()
    v = rng.lognormal(-3.2, 0.3, count)
    exact = []
    for change in np.diff(np.log(prices)):  # given the path of the variance, a return is normal
        area = 0
        shock = 0
        for noise in rng.normal(size=(8, count)) * (day / 8) ** 0.5:
            area = area + v * day / 8
            shock = shock + v**0.5 * noise
            v = abs(v + kappa * (level - v) * day / 8 + xi * v**0.5 * noise)
        weights = stats.norm.pdf(change, mu * day - area / 2 + rho * shock, ((1 - rho**2) * area) ** 0.5)
        exact.append(np.log(weights.mean()))
        v = rng.choice(v, count, p=weights / weights.sum())
    ours = log_likelihoods(series.heston().replace(params=HESTON), day, {"s": prices}, 1, latent=[1], route="grid")
    # The normal law of a day leaves out a skew of about 0.1, and the terms themselves vary by 0.7.
    assert (ours + np.log(prices[1:]) - exact).std() < 0.04


def test_mertons_likelihood_matches_its_poisson_series():
    prices = series.merton_prices(np.random.default_rng(0), 200, **MERTON)
    counts = np.arange(12)[:, None]
    given = stats.norm(0.03 / 252 - 0.04 * counts, (0.04 / 252 + counts * 0.05**2) ** 0.5)
    exact = special.logsumexp(given.logpdf(np.diff(np.log(prices))) + stats.poisson(10 / 252).logpmf(counts), 0)
    ours = log_likelihoods(series.merton().replace(params=MERTON), 1 / 252, prices, 1) + np.log(prices[1:])
    assert ours == pytest.approx(exact, abs=0.02)


@pytest.mark.verify
def test_a_noisy_series_is_fitted_and_goes_on_from_its_filtered_state():
    times, values, states = noisy_states(300)
    fit = series.noisy().fit(values, times, noise="blur", **SHORT)
    assert_recovered(fit, OU | {"blur": 0.2})
    assert fit.method == "Kalman filter; NUTS"
    starts = fit.current.simulate([0.0], paths=2000).states[:, 0]
    assert abs(starts.mean() - states[-1]) < 3 * starts.std() < 3 * fit.model.params["blur"].values.mean()
    residuals = fit.plot().axes[1].lines[0].get_ydata()
    assert stats.kstest(residuals, "norm").pvalue > 0.01


@pytest.mark.verify
def test_a_hidden_variance_is_followed():
    prices, variances = series.heston_prices(np.random.default_rng(1), 300, **HESTON)
    fit = series.heston().fit({"s": prices}, 1 / 252, latent=["v"], **SHORT)
    assert_recovered(fit, HESTON)
    now = fit.current.simulate([0.0], paths=2000).states
    assert now["s"] == pytest.approx(prices[-1])
    assert abs(now["v"].mean() - variances[-1]) < 3 * now["v"].std() < 0.06


@pytest.mark.verify
def test_jumps_are_fitted():
    fit = series.merton().fit(series.merton_prices(np.random.default_rng(0), 1000, **MERTON), 1 / 252, **SHORT)
    assert_recovered(fit, MERTON)
    assert fit.model.params["sigma"].values.std() < 0.01


@pytest.mark.verify
def test_a_panel_is_partly_pooled():
    table, levels = series.panel(np.random.default_rng(0), 8, **OU, level_spread=0.3)
    fit = series.mean_reverting(is_square_root=False).fit(table, "t", by="id", vary=["level"], **SHORT)
    assert_recovered(fit, {"kappa": 1.3, "sigma": 0.6})
    draws = fit.to_arviz().posterior["level_by_series"]
    assert (abs(draws.mean(["chain", "draw"]) - levels) < 3 * draws.std(["chain", "draw"])).all()
    assert draws.std(["chain", "draw"]).max() < 0.15
    assert fit.current["unit 3"].x0 == table[table["id"] == "unit 3"].sort_values("t")["x"].iloc[-1]


@pytest.mark.verify
def test_sampled_states_give_the_posterior_of_the_exact_filter():
    rng = np.random.default_rng(0)
    priors = {"sigma": LogNormal(0.0, 0.5)}
    values = rng.normal(size=(16, 2)).cumsum(0) * 0.7 + 0.3 * rng.normal(size=(16, 2))
    linear = sp.Model(x0=[0.0, 0.0], diffusion=lambda sigma: sigma, params=priors)
    exact = linear.fit(values, 1.0, noise=0.3, chains=2)
    sampled = linear.replace(drift=lambda x: 1e-9 * jnp.sin(x)).fit(values, 1.0, noise=0.3, chains=2)
    assert "sampling" in sampled.method
    # Two samples of 400 effective draws are 0.1 apart.
    assert sp.distance(sampled.model.params["sigma"].values, exact.model.params["sigma"].values) < 0.25


@pytest.mark.verify
def test_a_latent_component_with_a_fixed_start_leaves_the_gradient_finite():
    model = sp.Model(
        x0={"y": 0.0, "v": 0.0},
        drift=lambda v: {"y": v, "v": -v},
        diffusion=lambda s: {"y": s, "v": 0.01},
        params={"s": LogNormal(0.0, 1.0)},
    )
    steps = 0.5 * np.random.default_rng(0).normal(size=200)
    draws = model.fit({"y": steps.cumsum()}, 1.0, latent=["v"], **SHORT).model.params["s"].values
    assert draws.mean() == pytest.approx(steps[1:].std(), abs=0.01)  # the posterior's deviation is 0.025


def test_jumps_an_absorber_and_noise_are_sampled_together():
    model = sp.Model(x0=3.0, diffusion=0.2, jumps=[sp.Jumps(0.1, Normal(0.0, 0.5))], boundaries=[sp.Absorb(below=0.0)])
    observed = observations(model._layout, [3.0, 3.1, 2.7], 1.0, None, 0.0)
    with jax.enable_x64(True):
        assert series_likelihood(model, observed, [0.05])[0].hidden == 3


def test_an_ode_with_noise_has_the_likelihood_of_its_solution_from_t0():
    model = sp.Model(x0=lambda start: start, drift=lambda x: x * (1 - x), params={"start": 0.1})
    times = np.arange(1.0, 7.0)
    values = np.random.default_rng(0).random(6)
    exact = stats.norm(1 / (1 + 9 * np.exp(-times)), 0.3).logpdf(values)
    few, many = (
        abs(log_likelihoods(model, times, values, steps, noise=0.3, route="ODE") - exact).max() for steps in (4, 16)
    )
    assert np.log2(few / many) / 2 == pytest.approx(4, abs=0.3)
    with pytest.raises(ValueError, match="give the model the t0"):
        log_likelihoods(model, 1900 + times, values, 1, noise=0.3)


@pytest.mark.verify
def test_an_ode_with_an_unknown_start_has_the_posterior_of_a_quadrature():
    times = np.arange(12) / 2
    values = 1 / (1 + 4 * np.exp(-times)) + 0.05 * np.random.default_rng(0).normal(size=12)
    model = sp.Model(x0=LogNormal(-1.5, 0.3), drift=lambda x, r: r * x * (1 - x), params={"r": LogNormal(0.0, 1.0)})
    draws = model.fit(values, times, noise=0.05, **SHORT).model.params["r"].values
    log_rates, log_starts = np.linspace(-1, 1, 400), np.linspace(-3, -0.1, 400)[:, None]
    paths = 1 / (1 + np.expm1(-log_starts)[..., None] * np.exp(-np.exp(log_rates)[:, None] * times))
    density = (
        stats.norm(paths, 0.05).pdf(values).prod(-1) * stats.norm(-1.5, 0.3).pdf(log_starts) * stats.norm.pdf(log_rates)
    )
    cdf = density.sum(0).cumsum() / density.sum()
    assert stats.kstest(np.log(draws), lambda x: np.interp(x, log_rates, cdf)).statistic < 0.12  # for 200 draws, at 1%


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"latent": ["vol"]}, "latent names 'vol'"),
        ({"latent": ["s", "v"]}, "nothing is observed"),
        ({}, "name it in latent"),
        ({"latent": ["v"], "noise": "blur"}, "'blur', which is not in params"),
        ({"latent": ["v"], "noise": {"v": 0.1}}, "never measured"),
        ({"latent": ["v"], "noise": -1.0}, "standard deviation"),
        ({"latent": ["v"], "vary": ["mu"]}, "several series"),
        ({"latent": ["v"], "by": "ID"}, "column 'ID'"),
        ({"latent": ["v"], "by": "id", "vary": ["m"]}, "Did you mean 'mu'"),
    ],
)
def test_a_wrong_description_of_the_data_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        series.heston().fit({"s": [1.0, 2.0, 3.0, 4.0], "id": [1, 1, 2, 2]}, 1.0, **arguments)


def test_a_start_may_be_drawn_given_a_drawn_parameter():
    model = sp.Model(
        x0=lambda m: Normal(m, 2.0), horizon=1.0, terminal_reward=lambda x, m: x + m, params={"m": Normal(1.0, 1.0)}
    )
    returns = model.evaluate_returns(tol=0.03)
    assert sp.distance(returns, stats.norm(2, 8**0.5)) < 2 * returns.error
