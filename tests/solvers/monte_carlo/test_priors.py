"""Uncertain parameters, gradients of risk, and a law inside a NumPyro model."""

import math

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
import xarray as xr
from numpyro.distributions import LogNormal, Normal
from scipy import stats

import sdeprob as sp
from models.ou import model as ou

TAIL = stats.norm.pdf(stats.norm.ppf(0.05)) / 0.05
# The return is 2/3 + 4/3 level + 2/3 sigma Z.
UNCERTAIN = ou.replace(params={"level": Normal(1.0, 0.25)})


@pytest.fixture(scope="module")
def predictive():
    return UNCERTAIN.evaluate_returns()


def test_the_predictive_law_and_its_split_are_gaussian(predictive):
    assert sp.distance(predictive, stats.norm(2, math.sqrt(5) / 3)) < 0.02
    assert predictive.variance_shares() == pytest.approx({"parameters": 0.2, "noise": 0.8}, abs=0.025)


def test_each_draw_has_its_mean_and_cvar_and_a_file_keeps_them(predictive, tmp_path):
    predictive.save(tmp_path / "a.nc")
    data = sp.load(tmp_path / "a.nc").to_arviz()
    draws = data.posterior
    mean = 2 / 3 + 4 / 3 * draws["level"].values
    assert draws["returns_mean"].values == pytest.approx(mean, abs=0.02)
    assert draws["returns_cvar"].values == pytest.approx(mean - 2 / 3 * TAIL, abs=0.06)
    assert (draws["returns"] - mean).std() == pytest.approx(2 / 3, rel=0.1)
    assert len(az.summary(data)) == 4
    assert sp.distance(UNCERTAIN.with_draws(data).evaluate_returns(tol=0.03), predictive) < 0.08


def test_draws_stay_joint_and_an_array_is_a_value():
    model = sp.Model(x0=0.0, reward=lambda a, b: a - b.sum(), horizon=1.0, params={"a": 0.0, "b": np.zeros(2)})
    b = np.random.default_rng(0).normal(size=(2, 50, 2))
    returns = model.with_draws({"a": b.sum(-1) + 1, "b": b, "lp": b[..., 0]}).evaluate_returns()
    assert returns.quantile([0, 1]) == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("posterior", "message"),
    [
        ({"other": [1.0]}, "same names"),
        ({"level": [1.0], "sigmaa": [1.0]}, "mean 'sigma'"),
        ({"level": [1.0, 2.0], "sigma": [1.0]}, "equally many"),
        ({"level": [1.0, np.nan]}, "finite"),
        ({"level": 1.0}, "shape"),
        ([1.0], "ArviZ"),
    ],
)
def test_a_wrong_posterior_is_named(posterior, message):
    with pytest.raises(sp.ModelError, match=message):
        ou.with_draws(posterior)


def test_grids_and_policies_cannot_see_a_draw():
    with pytest.raises(sp.SolverError, match=r"uncertain.*MonteCarlo"):
        UNCERTAIN.evaluate_returns(solver=sp.HJB())
    with pytest.raises(sp.ModelError, match="no policy sees"):
        UNCERTAIN.replace(policy=lambda level: level)


@pytest.mark.verify
def test_gradients_of_the_mean_a_quantile_and_cvar():
    @jax.jacrev
    def gradients(values):
        theta, sigma, x0 = values
        model = ou.replace(params={"theta": theta, "sigma": sigma})
        returns = model.evaluate_returns(x0, solver=sp.MonteCarlo(paths=2**15, steps=64))
        return jnp.array([returns.mean(), returns.quantile(0.05), returns.cvar(0.05)])

    # Each is (x0 + score sigma) / (theta + 1/2).
    exact = [[-(3 + score) / 1.5**2, score / 1.5, 1 / 1.5] for score in (0, stats.norm.ppf(0.05), -TAIL)]
    assert np.asarray(jax.jit(gradients)(jnp.array([1.0, 1.0, 3.0]))) == pytest.approx(
        np.array(exact), rel=0.03, abs=1e-3
    )


@pytest.mark.verify
def test_a_gradients_memory_grows_as_the_root_of_the_steps():
    def bytes_at(steps):
        solver = sp.MonteCarlo(paths=512, steps=steps)
        gradient = jax.grad(lambda theta: ou.replace(params={"theta": theta}).evaluate_returns(solver=solver).mean())
        return jax.jit(gradient).lower(1.0).compile().memory_analysis().temp_size_in_bytes

    assert bytes_at(2 * 100**2) < 11 * bytes_at(2 * 10**2)


@pytest.mark.verify
def test_the_distribution_has_the_laws_functions_and_finite_tails(predictive):
    law, exact, z = predictive.to_numpyro(), stats.norm(2, math.sqrt(5) / 3), np.linspace(0, 4, 9)
    log_prob = jax.jit(lambda law, z: law.log_prob(z))
    assert np.asarray(log_prob(law, z)) == pytest.approx(exact.logpdf(z), abs=0.15)
    # A point between two draws goes to the lower one. In the tails that gap is exponential, with this mean.
    gap = 1 / (predictive.solver.paths * exact.pdf(z))
    assert np.all(abs(law.icdf(law.cdf(z)) - z) < np.maximum(3e-3, 7 * gap))
    assert stats.kstest(law.sample(jax.random.key(0), (2000,)), exact.cdf).pvalue > 1e-3
    far, slopes = jax.vmap(jax.value_and_grad(log_prob, 1), (None, 0))(law, np.array([-1e6, 1e6]))
    assert np.isfinite(far).all()
    assert slopes[0] > 0 > slopes[1]


@pytest.mark.verify
def test_a_volatility_is_recovered_from_returns_alone():
    observed = np.random.default_rng(0).normal(2 / 3, 2 / 3 * 0.6, 400)

    def program():
        model = ou.replace(params={"sigma": numpyro.sample("sigma", LogNormal(0.0, 1.0))})
        law = model.evaluate_returns(solver=sp.MonteCarlo(paths=2048, steps=32)).to_numpyro()
        numpyro.sample("observed", law, obs=observed)

    def log_posterior(sigma):
        return numpyro.infer.util.log_density(program, (), {}, {"sigma": sigma})[0]

    sigmas = np.linspace(0.4, 0.9, 51)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_posterior)))(sigmas)
    peak = sigmas[np.argmax(values)]
    assert peak == pytest.approx(1.5 * observed.std(), abs=0.02)  # the posterior's deviation is 0.021
    assert (np.sign(slopes) == np.sign(peak - sigmas))[abs(sigmas - peak) > 0.015].all()


@pytest.mark.parametrize("name", ["returns", "start"])
def test_a_parameter_with_a_name_that_arviz_needs_is_refused(name):
    model = sp.Model(x0=0.0, reward=lambda x: x, horizon=1.0, params={name: Normal(0.0, 1.0)})
    with pytest.raises(ValueError, match=f"params has the key '{name}'"):
        model.evaluate_returns([1.0, 2.0], solver=sp.MonteCarlo(paths=64, steps=2), tol=2).to_arviz()


def test_each_draws_mean_follows_the_tolerance_and_its_chains_have_their_own_noise():
    model = sp.Model(
        x0=0.0,
        drift=lambda mu: mu,
        diffusion=1.0,
        boundaries=[sp.Absorb(above=1.0, reward=1.0)],
        horizon=1.0,
        params={"mu": Normal(0.0, 0.01)},
    )
    errors = {}
    for paths in (2**12, 2**16):
        draws = model.evaluate_returns(solver=sp.MonteCarlo(paths=paths, steps=2), tol=1).to_arviz().posterior
        mu = draws["mu"].values
        exact = stats.norm.cdf(mu - 1) + np.exp(2 * mu) * stats.norm.cdf(-mu - 1)
        errors[paths] = (draws["returns_mean"].values - exact).mean(1)
    # One chain's mean has the noise of a quarter of the paths, which is at most that of independent ones.
    assert abs(errors[2**12]).max() < 3 * 0.5 / 2**5
    assert np.ptp(errors[2**16]) < np.ptp(errors[2**12]) / 2


def test_draws_keep_the_names_of_their_dimensions():
    model = sp.Model(x0=0.0, reward=lambda a, b: a @ b, horizon=1.0, params={"a": np.zeros(2), "b": np.zeros(2)})
    values = (("draw", "pump"), np.random.default_rng(0).normal(size=(8, 2)))
    draws = model.with_draws(xr.Dataset({"a": values, "b": values})).evaluate_returns(tol=0.1).to_arviz().posterior
    assert draws["a"].dims == draws["b"].dims == ("chain", "draw", "pump")


def test_a_summary_has_the_tail_that_is_asked_for(predictive):
    table = predictive.summary(alpha=0.005, tail="upper")
    assert table.value["99.5%"] == pytest.approx(predictive.quantile(0.995))
    assert table.value["upper cvar 0.5%"] == pytest.approx(predictive.cvar(0.005, "upper"))
