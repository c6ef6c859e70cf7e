"""Samplers that are rewritten as functions of normals keep their laws."""

import jax
import numpy as np
import pytest
from numpyro import distributions as dist
from scipy import stats

from sdeprob._runtime.arrays import as_key
from sdeprob._tracing.normal_draws import NormalSampler, exponential_at

DRAWS = 20_000
LAWS = {
    "lognormal": (dist.LogNormal(0.5, 2.0), stats.lognorm(2, scale=np.exp(0.5))),
    "uniform": (dist.Uniform(3.0, 7.0), stats.uniform(3, 4)),
    "Pareto": (dist.Pareto(1.0, 2.5), stats.pareto(2.5)),
    "gamma below 1": (dist.Gamma(0.4), stats.gamma(0.4)),
    "gamma at 1": (dist.Gamma(1.0), stats.gamma(1)),
    "gamma": (dist.Gamma(3.0), stats.gamma(3)),
    "Student": (dist.StudentT(4.0), stats.t(4)),
    "Poisson": (dist.Poisson(30.0), stats.poisson(30)),
    "binomial": (dist.Binomial(20, 0.9), stats.binom(20, 0.9)),
    "categorical": (dist.Categorical(logits=np.log([0.25, 0.5, 0.25])), stats.binom(2, 0.5)),
}


def rewritten(sample):
    closed = jax.make_jaxpr(lambda key_data: sample(as_key(key_data)))(np.zeros(2, np.uint32))
    jaxpr = closed.jaxpr.replace(constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars])
    return NormalSampler.of(jaxpr, jaxpr.invars[-1]), closed.consts


@pytest.mark.parametrize("name", LAWS)
def test_a_rewritten_sampler_has_the_same_law(name):
    """By Dvoretzky, Kiefer and Wolfowitz, the bound on the CDF fails with a chance below 0.001."""
    law, exact = LAWS[name]
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        sampler, constants = rewritten(law.sample)
        assert sampler.size
        draw = jax.jit(jax.vmap(lambda key_data, normals: sampler([*constants, key_data], normals)))
        draws = draw(rng.integers(2**32, size=(DRAWS, 2), dtype=np.uint32), rng.normal(size=(DRAWS, sampler.size)))
    points = exact.ppf(np.linspace(0.001, 0.999, 200))
    assert np.abs((np.asarray(draws)[:, None] <= points).mean(0) - exact.cdf(points)).max() < 2 / DRAWS**0.5


def test_draws_that_share_a_key_or_have_their_own_are_left_alone():
    with jax.enable_x64(True):
        assert not rewritten(lambda key: jax.random.normal(key) - jax.random.normal(key))[0].size
        assert not rewritten(lambda key: jax.random.normal(jax.random.key(1)))[0].size


def test_an_exponential_keeps_its_digits_in_both_tails():
    normals = np.array([-8.0, 0.0, 8.0])
    with jax.enable_x64(True):
        assert np.asarray(exponential_at(normals)) == pytest.approx(-stats.norm.logsf(normals), rel=1e-10, abs=0)
