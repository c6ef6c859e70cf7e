"""The process as a site of a NumPyro program, and fits whose priors are a program."""

import pickle

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide, log_likelihood
from numpyro.infer.util import log_density
from scipy import stats

import sdeprob as sp
from tests import series

verify = pytest.mark.verify
KEY = jax.random.key(0)
OU = sp.Model(x0=1.0, drift=lambda x, kappa: -kappa * x, diffusion=0.5, params={"kappa": 1.0})
UNSURE = OU.replace(params={"kappa": dist.LogNormal(0.0, 0.5)})
KAPPAS = np.geomspace(0.05, 20, 1000)  # on which posteriors are integrated, evenly in the log


def ou_law(times, kappa=1.0, x0=1.0):
    """Returns the mean and the covariance of `OU` at these times."""
    decays = np.exp(-kappa * abs(times - times[:, None])) - np.exp(-kappa * (times + times[:, None]))
    return x0 * np.exp(-kappa * times), 0.125 / kappa * decays


def posterior_weights(log_likelihood_of):
    """Returns the posterior of `UNSURE` on `KAPPAS`."""
    logs = np.array([log_likelihood_of(kappa) for kappa in KAPPAS]) + stats.norm(0, 0.5).logpdf(np.log(KAPPAS))
    weights = np.exp(logs - logs.max())
    return weights / weights.sum()


def assert_within_monte_carlo_error(draws, mean, variance):
    """The mean and the variance of one chain are each within four of their standard errors."""
    for values, exact in ((draws, mean), ((draws - mean) ** 2, variance)):
        values = np.asarray(values, float)
        effective = np.minimum(effective_sample_size(values[None]), len(values))
        assert (effective > 100).all()
        assert (abs(values.mean(0) - exact) < 4 * values.std(0) / np.sqrt(effective)).all()


def nuts(program):
    """Returns 1,000 draws. One compiled function spares NumPyro's first run of each operation by itself."""

    def run():
        mcmc = MCMC(NUTS(program), num_warmup=200, num_samples=1000, progress_bar=False)
        mcmc.run(KEY)
        return mcmc.get_samples()

    return jax.jit(run)()


def path_of(model, times, **options):
    """Returns the function from a latent path's increments to its sites, and increments that are all 0."""

    def sites(increments):
        traced = handlers.trace(handlers.substitute(model.sample, {"p_increments": increments}))
        return {name: site["value"] for name, site in traced.get_trace("p", times, **options).items()}

    drawn = jax.eval_shape(lambda: Predictive(model.sample, num_samples=1)(KEY, "p", times, **options))
    return sites, np.zeros(drawn["p_increments"].shape[1:])


def gaussian_law(model, times, **options):
    """Returns the mean and the covariance of a latent path that is linear in its increments."""
    sites, zeros = path_of(model, times, **options)
    slopes, mean = jax.jit(jax.jacfwd(lambda increments: (sites(increments)["p"],) * 2, has_aux=True))(zeros)
    slopes = np.reshape(slopes, (len(times), -1))
    return np.asarray(mean), slopes @ slopes.T


def terms_of(model, times, states, **options):
    return log_likelihood(lambda: model.sample("p", times, obs=states, **options), {})["p"][0]


# Observed.


def test_each_row_has_its_exact_term_from_x0_on_and_nan_is_a_gap():
    times = np.array([0.5, 1.0, 3.0, 3.1])
    states = np.array([0.4, np.nan, -0.3, -0.2])
    mean, covariance = ou_law(times[[0, 2, 3]])
    terms = jax.jit(lambda states: terms_of(OU, times, states))(states)
    assert terms[1] == 0
    assert terms[0] == pytest.approx(stats.norm(mean[0], covariance[0, 0] ** 0.5).logpdf(0.4), abs=1e-5)
    assert terms.sum() == pytest.approx(stats.multivariate_normal(mean, covariance).logpdf(states[[0, 2, 3]]), abs=1e-5)


OBSERVED = {
    "a root and a switch": sp.Model(
        x0=1.0,
        drift=lambda x, t: jnp.where(t < 2.2, 1.0, 2.0) + jnp.where(t < 4, 0.0, 1.0) - x,
        diffusion=lambda x: 0.4 * jnp.sqrt(x),
    ),
    "jumps and a boundary": sp.Model(
        x0=1.0, diffusion=0.3, jumps=[sp.Jumps(0.5, dist.Normal(0.0, 0.5))], boundaries=[sp.Absorb(below=0.7)]
    ),
    "rows that lack a component": sp.Model(
        x0={"b": 1.0, "a": 0.0}, drift=lambda a, b: {"b": a - b, "a": -a}, diffusion=0.4, correlation=0.3
    ),
}


@verify
@pytest.mark.parametrize("name", OBSERVED)
def test_the_terms_are_those_of_fit_even_for_traced_data(name):
    model = OBSERVED[name]
    times = np.arange(7.0)
    states = np.array([1.1, 0.8, 1.3, np.nan, np.nan, 2.5, 2.4])
    if model._layout.keys:
        states = {"a": np.array([0.2, np.nan, np.nan, np.nan, 0.1, 0.0, 0.3]), "b": states}
    expected = series.log_likelihoods(model, times, states, 2)
    with jax.enable_x64(True):
        for terms in jax.jit(lambda traced: [terms_of(model, times, data, steps=2) for data in (states, traced)])(
            states
        ):
            terms = np.asarray(terms)
            assert terms[terms != 0] == pytest.approx(expected, abs=1e-5)


def shape_error_of(model, times, states):
    return handlers.trace(model.sample).get_trace("p", times, obs=states)["p_shape_error"]["value"]


@verify
def test_the_shape_error_is_small_for_an_exact_transition_and_large_across_two_wells():
    """The transition of the stock is lognormal, as the likelihood takes it to be. That of the wells has two modes."""
    times = 2.0 * np.arange(12)
    states = np.r_[1.0, np.nan, np.linspace(0.8, 1.2, 10)]
    stock = sp.Model(x0=1.0, drift=lambda x: 0.1 * x, diffusion=lambda x: 0.3 * x, track={"high": sp.Max()})
    wells = sp.Model(x0=1.0, drift=lambda x, rate: rate * (x - x**3), diffusion=0.8, params={"rate": 1.0})
    assert shape_error_of(stock, times, states) < 0.1
    assert shape_error_of(wells, times / 100, states) < 0.1
    error = shape_error_of(wells, times, states)
    with pytest.warns(sp.AccuracyWarning, match="likelihood of the site 'p' differs"):
        wells.with_draws({"rate": [1.0], "p_shape_error": [error]})


@verify
def test_the_shape_error_reads_the_parameters_of_each_unit():
    wells = sp.Model(x0=1.0, drift=lambda x, rate: rate * (x - x**3), diffusion=0.8, params={"rate": 1.0})

    def program(rates):
        with numpyro.plate("units", 2):
            wells.replace(params={"rate": rates}).sample("p", np.arange(1.0, 4.0) * 2, obs=np.ones((2, 3)))

    error_with = jax.jit(lambda rates: handlers.trace(program).get_trace(rates)["p_shape_error"]["value"])
    assert (error_with(np.zeros(2)) < 0.01).all()  # each unit is then a Brownian motion
    assert (error_with(np.array([0.0, 1.0])) > 1).all()


@verify
def test_an_observed_site_gives_the_posterior_of_fit():
    times = np.arange(60) / 2
    states = np.r_[1.0, np.random.default_rng(0).multivariate_normal(*ou_law(times[1:]))]
    states[[5, 6, 30]] = np.nan
    seen = np.flatnonzero(~np.isnan(states))[1:]
    weights = posterior_weights(
        lambda kappa: stats.multivariate_normal(*ou_law(times[seen], kappa)).logpdf(states[seen])
    )
    mean = weights @ KAPPAS
    by_site = nuts(lambda: UNSURE.sample("p", times, obs=states))["kappa"]
    by_fit = UNSURE.fit(states, times, chains=1, draws=1000).model.params["kappa"].values
    for draws in (by_site, by_fit):
        assert_within_monte_carlo_error(draws, mean, weights @ (KAPPAS - mean) ** 2)


# Latent.


@pytest.mark.parametrize("kappa", [-0.2, 500.0])
def test_a_latent_ou_is_exact_with_one_increment_for_each_time(kappa):
    times = np.array([0.0, 0.01, 1.0, 30.0])
    model = OU.replace(params={"kappa": kappa})
    assert path_of(model, times)[1].shape == (4, 1)
    for ours, exact in zip(gaussian_law(model, times), ou_law(times, kappa), strict=True):
        assert ours == pytest.approx(exact, rel=1e-5, abs=1e-7)


@verify
def test_a_latent_site_with_gaussian_noise_gives_the_posterior_of_kalmans_filter():
    times = np.arange(1, 21) / 2
    blur = 0.3**2 * np.eye(len(times))
    mean, covariance = ou_law(times)
    measured = np.random.default_rng(1).multivariate_normal(mean, covariance + blur)

    def program():
        numpyro.sample("measured", dist.Normal(UNSURE.sample("p", times), 0.3), obs=measured)

    # The filter computes this normal likelihood, and the smoother these conditional moments.
    laws = {kappa: ou_law(times, kappa) for kappa in KAPPAS}
    weights = posterior_weights(lambda k: stats.multivariate_normal(laws[k][0], laws[k][1] + blur).logpdf(measured))
    means = []
    variances = []
    for kappa, (mean, covariance) in laws.items():
        gain = covariance @ np.linalg.inv(covariance + blur)
        means.append([kappa, *(mean + gain @ (measured - mean))])
        variances.append([0, *np.diag(covariance - gain @ covariance)])
    mean = weights @ means
    draws = nuts(program)
    assert_within_monte_carlo_error(
        np.c_[draws["kappa"], draws["p"]], mean, weights @ (variances + (means - mean) ** 2)
    )


@verify
def test_the_steps_land_on_dates_and_on_a_short_burst_of_noise():
    model = sp.Model(
        x0=0.0,
        t0=0.25,
        drift=lambda t: jnp.where(t < 1.37, 2.0, 0.0),
        diffusion=lambda t: jnp.where(abs(t - 0.77) < 0.005, 10.0, 0.0),
        events=[sp.At([1.0, 1.5], update=lambda x: 2 * x, reward=lambda x: jnp.where(x > 0, 1.0, 0.0))],
    )
    mean, covariance = gaussian_law(model, np.array([1.0, 2.0]))
    assert mean == pytest.approx([3.0, 7.48], rel=1e-4)
    assert covariance == pytest.approx(np.array([[4.0, 8.0], [8.0, 16.0]]), rel=1e-3)


@verify
@pytest.mark.parametrize(
    ("model", "law"),
    [
        (
            sp.Model(x0=0.1, drift=lambda x: 0.5 - x, diffusion=jnp.sqrt, nonnegative=True),
            stats.ncx2(2, 0.4 / (np.e - 1), scale=(1 - 1 / np.e) / 4),
        ),
        (
            sp.Model(x0=dist.HalfNormal(1.0), diffusion=1.0, boundaries=[sp.Reflect(below=0.0)]),
            stats.halfnorm(0, 2**0.5),
        ),
    ],
    ids=["a root at zero", "a reflection from a random start"],
)
def test_predictive_simulates_the_exact_law_and_gradients_are_finite(model, law):
    def sites(key):
        def with_drift(push):
            pushed = model.replace(drift=lambda x: push * x + (model.drift(x) if callable(model.drift) else 0))
            return Predictive(pushed.sample, num_samples=20_000, parallel=True)(key, "p", [1.0])["p"][:, 0]

        return jax.jvp(with_drift, (0.0,), (1.0,))

    draws, slopes = jax.jit(sites)(KEY)
    assert stats.kstest(draws, law.cdf).pvalue > 0.001
    assert np.isfinite(slopes).all()


@verify
def test_too_few_steps_show_in_the_error_and_with_draws_warns():
    model = sp.Model(x0=0.01, drift=lambda x, r: r * x * (1 - x), diffusion=lambda x: 0.01 * x, params={"r": 3.0})
    errors = {}
    for steps in (2, 4, None):
        sites, zeros = path_of(model, np.array([1.0, 2.0]), steps=steps)
        found = jax.jit(sites)(zeros)
        errors[steps] = found["p_step_error"]
        assert (abs(found["p"] - 1 / (1 + 99 * np.exp([-3, -6]))).max() > 0.02) == (found["p_step_error"] > 1)
    assert errors[None] < 0.1
    model.with_draws({"r": [3.0], "p_step_error": [errors[None]]})
    with pytest.warns(sp.AccuracyWarning, match="site 'p' were too long"):
        model.with_draws({"r": [3.0], "p_step_error": [errors[2]]})


# Plates, and NumPyro's other tools.


@verify
def test_each_unit_of_nested_plates_has_its_own_parameters_start_and_noise():
    times = np.array([0.5, 2.0])
    kappas = np.array([0.5, 1.0, 2.0])
    starts = np.array([[1.0], [-2.0]])

    def program(obs=None):
        with numpyro.plate("inner", 3), numpyro.plate("outer", 2):
            return OU.replace(x0=starts, params={"kappa": kappas}).sample("p", jnp.asarray(times), obs=obs)

    paths = np.asarray(jax.jit(Predictive(program, num_samples=4000, parallel=True))(KEY)["p"])
    terms = jax.jit(lambda: log_likelihood(program, {}, paths[0])["p"][0])()
    assert paths.shape == (4000, 2, 3, 2)
    for outer, inner in np.ndindex(2, 3):
        mean, covariance = ou_law(times, kappas[inner], starts[outer, 0])
        assert_within_monte_carlo_error(paths[:, outer, inner], mean, np.diag(covariance))
        exact = stats.multivariate_normal(mean, covariance).logpdf(paths[0, outer, inner])
        assert terms[:, outer, inner].sum() == pytest.approx(exact, abs=1e-4)
    assert abs(np.corrcoef(paths[..., 1].reshape(4000, 6).T) - np.eye(6)).max() < 4 / 4000**0.5


@verify
def test_svi_finds_a_gaussian_posterior_and_a_dict_of_states_goes_through_predictive_and_arviz():
    model = sp.Model(
        x0={"b": 0.0, "a": 5.0},
        drift=lambda mu: {"b": mu},
        diffusion={"b": 1.0, "a": 0.01},
        params={"mu": dist.Normal()},
    )

    def program(measured=None):
        numpyro.sample("measured", dist.Normal(model.sample("p", [1.0])["b"][0]), obs=measured)

    guide = autoguide.AutoMultivariateNormal(program)
    svi = SVI(program, guide, numpyro.optim.Adam(lambda step: 0.05 / (1 + step / 50)), Trace_ELBO(16))
    fitted = svi.run(KEY, 1500, 3.0, progress_bar=False).params
    draws = Predictive(program, guide=guide, params=fitted, num_samples=4000, return_sites=["mu", "p"])(KEY)
    assert (draws["mu"].mean(), draws["mu"].var()) == pytest.approx((1, 2 / 3), abs=0.08)
    assert (draws["p"]["b"].mean(), draws["p"]["b"].var()) == pytest.approx((2, 2 / 3), abs=0.08)
    assert Predictive(program, draws)(KEY)["measured"].shape == (4000,)
    assert numpyro.diagnostics.summary({"p": draws["p"][None]})["p"]["mean"][0] == pytest.approx([2, 5], abs=0.08)
    exported = az.dict_to_dataset({"p": pickle.loads(pickle.dumps(draws["p"]))[None]})["p"].values
    assert (exported[0] == np.stack([draws["p"]["b"], draws["p"]["a"]], -1)).all()


def in_a_plate(function):
    with numpyro.plate("units", 3):
        return function()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: OU.replace(boundaries=[sp.Absorb(below=0.0)]).sample("p", [1.0]), "no sound gradient with an Absorb"),
        (lambda: OU.replace(jumps=[sp.Jumps(1.0, 1.0)]).sample("p", [1.0]), "no sound gradient with Jumps"),
        (lambda: OU.replace(diffusion=None).sample("p", [1.0], obs=[1.0]), "needs a diffusion"),
        (lambda: OU.with_draws({"kappa": [1.0]}).sample("p", [1.0]), "Predictive"),
        (lambda: UNSURE.sample("p", [1.0]), "run it under MCMC"),
        (lambda: OU.sample("p", [2.0, 1.0]), "times must increase"),
        (lambda: OU.sample("p", [-1.0]), "times must lie from t0"),
        (lambda: OU.sample("p", [1.0], steps=0), "steps"),
        (lambda: OU.sample([1.0], "p"), "name must be a string"),
        (lambda: in_a_plate(lambda: OU.sample("p", [1.0, 2.0], obs=np.ones((2, 3)))), r"give \(3, 2\)"),
        (lambda: in_a_plate(lambda: UNSURE.sample("p", [1.0])), "outside the plate if the units share it"),
        (lambda: in_a_plate(lambda: OU.replace(params={"kappa": np.ones(4)})), r"or \(3,\) for one in each unit"),
        (lambda: in_a_plate(lambda: OU.replace(x0=np.ones(3))).sample("p", [1.0]), "within the same plates"),
        (lambda: in_a_plate(lambda: OU.replace(x0=np.ones(3))).simulate([1.0], paths=1), "only sample takes"),
    ],
)
def test_what_a_site_cannot_take_is_refused(call, message):
    with pytest.raises((sp.ModelError, ValueError), match=message):
        call()


def test_the_gradient_in_the_time_of_a_switch_is_refused():
    model = OU.replace(drift=lambda t, kappa: jnp.where(t < kappa, 1.0, 0.0))

    def log_posterior(kappa):
        return log_density(lambda: model.replace(params={"kappa": kappa}).sample("p", [2.0], obs=[1.0]), (), {}, {})[0]

    with pytest.raises(sp.SolverError, match="moves the time of a switch"):
        jax.eval_shape(jax.grad(log_posterior), 1.0)


# A program as the priors of a fit.


@verify
def test_a_hierarchical_prior_gives_the_exact_posterior_with_its_plate():
    def priors():
        scale = numpyro.sample("scale", dist.HalfNormal(1.0))
        with numpyro.plate("assets", 4):
            numpyro.sample("mu", dist.Normal(0.0, scale))
        numpyro.deterministic("both", jnp.stack([scale, 1.0]))  # a constant entry is no sign of poor mixing

    ends = np.array([0.9, -0.5, 0.1, 0.3])
    noises = np.array([0.05, 0.5, 0.5, 2.0])
    model = sp.Model(x0=np.zeros(4), drift=lambda mu: mu, diffusion=noises, params=priors)
    fit = model.fit(np.stack([0 * ends, ends]), 1.0, chains=1, draws=2000)
    scales = np.linspace(0, 6, 2000)
    variances = scales[:, None] ** 2 + noises**2
    weights = np.exp(stats.norm(0, variances**0.5).logpdf(ends).sum(1) - scales**2 / 2)
    weights /= weights.sum()
    shares = scales[:, None] ** 2 / variances
    means = np.c_[scales, shares * ends]
    mean = weights @ means
    posterior = pickle.loads(pickle.dumps(fit)).to_arviz().posterior
    draws = np.c_[posterior["scale"].values[0], posterior["mu"].values[0]]
    assert_within_monte_carlo_error(
        draws, mean, weights @ (np.c_[0 * scales, shares * noises**2] + (means - mean) ** 2)
    )
    assert posterior["mu"].dims[-1] == "assets"
    assert fit.model.params["mu"].dims == fit.current.params["mu"].dims == ("assets",)
