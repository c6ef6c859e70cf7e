"""A NumPyro program as `params`: its laws, its sites in ArviZ, NumPyro's handlers, and the usual slips."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import sdeprob as sp
from sdeprob.problem.build import current_problem

verify = pytest.mark.verify


def student(law=None):
    """A normal whose precision is gamma is Student's t, here with 6 degrees of freedom."""
    precision = numpyro.sample("precision", law or dist.Gamma(3.0, 3.0))
    with numpyro.plate("assets", 4):
        numpyro.sample("mu", dist.Normal(0.0, numpyro.deterministic("width", jnp.ones(4) / jnp.sqrt(precision))))
    return {"weight": 0.5, "variance": 1 / precision}


def paying(params, reward=lambda mu, weight: weight * mu.sum()):
    return sp.Model(x0=0.0, horizon=1.0, reward=reward, params=params)


@pytest.fixture(scope="module")
def model():
    return paying(student)


@verify
def test_a_normal_with_a_random_scale_is_students_t_and_its_plate_is_a_dimension(model, tmp_path):
    returns = model.evaluate_returns()
    assert sp.distance(returns, stats.t(6)) < 0.015
    assert sp.distance(returns, stats.norm(0, 1.5**0.5)) > 0.05  # which a scale for each asset would come near
    returns.save(tmp_path / "a.nc")
    draws = sp.load(tmp_path / "a.nc").to_arviz().posterior
    assert draws["mu"].dims == draws["width"].dims == ("chain", "draw", "assets")
    assert draws["variance"].values == pytest.approx(1 / draws["precision"].values, rel=1e-5)
    assert draws["returns_mean"].values == pytest.approx(draws["mu"].sum("assets").values / 2, abs=1e-4)


@pytest.mark.parametrize("handler", [None, handlers.condition, handlers.do])
def test_a_fixed_site_fixes_what_is_computed_from_it(handler):
    program = partial(student, dist.LogNormal())  # which compiles far sooner than a gamma
    fixed = {"precision": 4.0}
    model = paying(program).replace(params=fixed if handler is None else handler(program, fixed))
    params = model._resolved_params
    assert (params["precision"], params["variance"], params["weight"]) == (4.0, 0.25, 0.5)
    assert params["mu"].variance == pytest.approx(np.full(4, 0.25))


@verify
def test_reparam_keeps_the_law_and_draws_of_a_parent_reach_its_children(model):
    decentred = model.replace(params=handlers.reparam(student, {"mu": LocScaleReparam(0)}))
    returns = decentred.with_draws({"precision": [1.0, 100.0]}).evaluate_returns(tol=0.02)
    at = np.array([0.05, 0.3, 1.0])
    assert returns.cdf(at) == pytest.approx((stats.norm.cdf(at) + stats.norm.cdf(10 * at)) / 2, abs=0.015)


@verify
def test_a_program_whose_sites_are_all_fixed_goes_to_any_solver():
    def program():
        return {"noise": jnp.exp(numpyro.sample("log_noise", dist.Normal()))}

    model = sp.Model(x0=0.0, diffusion=lambda noise: noise, horizon=1.0, terminal_reward=lambda x: x**2, params=program)
    fixed = model.replace(params={"log_noise": 0.0})
    assert fixed.evaluate_returns(solver=sp.HJB(), target=sp.Mean()).mean() == pytest.approx(1, abs=0.02)
    assert fixed.generator(lambda x, noise: noise * x**2)(0.0) == pytest.approx(1)
    assert fixed.sensitivities("log_noise", rtol=0.05).value["log_noise"] == pytest.approx(2, rel=0.05)
    put = sp.Stop(lambda x, noise: jnp.maximum(noise - x, 0.0), at=[1.0])
    priced = fixed.replace(x0=1.0, terminal_reward=None, boundaries=[put]).optimize_policy()
    assert priced.evaluate_returns(tol=0.02).mean() == pytest.approx(stats.norm.pdf(0), abs=0.015)


def test_a_program_is_read_afresh_and_another_number_in_it_compiles_nothing():
    widths = [3.0]

    def program():
        numpyro.sample("b", dist.Normal(numpyro.sample("a", dist.Normal()), widths[0]))

    model = paying(program, lambda b: b)
    with jax.enable_x64(True):
        first = current_problem(model)
        assert current_problem(model) is first
        widths[0] = 5.0
        second = current_problem(model)
        assert (first.priors["b"].law().scale, second.priors["b"].law().scale) == (3.0, 5.0)
    assert jax.tree.structure(first) == jax.tree.structure(second)


@verify
def test_a_rare_branch_within_a_program_is_found():
    def program():
        shock = numpyro.sample("z", dist.Normal(0.0, 0.5).expand([4])).sum()
        numpyro.sample("a_loss", dist.Normal(1e7 * jnp.maximum(shock - 4.5, 0.0)))

    returns = paying(program, lambda a_loss: a_loss).evaluate_returns()
    assert returns.converged
    assert returns.mean() == pytest.approx(1e7 * (stats.norm.pdf(4.5) - 4.5 * stats.norm.sf(4.5)), rel=0.03)


@verify
def test_a_gradient_through_a_program_is_right_or_refused():
    def mean(width, location_of):
        def program():
            numpyro.sample("b", dist.Normal(location_of(numpyro.sample("a", dist.Normal(0.0, width)))))

        return paying(program, lambda b: b**2).evaluate_returns(solver=sp.MonteCarlo(paths=8192, steps=2)).mean()

    # Each path's derivative has the deviation 4.7, so their mean has 0.052.
    assert jax.jit(jax.grad(mean), static_argnums=1)(1.5, lambda a: a) == pytest.approx(3.0, abs=0.2)
    with pytest.raises(sp.SolverError, match="may jump with another"):
        jax.jit(jax.grad(mean), static_argnums=1)(1.5, lambda a: jnp.where(a > 1, 1.0, 0.0))


@verify
def test_each_episode_of_an_environment_draws_the_sites_jointly():
    def program():
        numpyro.sample("a", dist.Normal(numpyro.sample("b", dist.Normal(0.0, 10.0)), 0.01))

    env = sp.Model(x0=[0.0, 0.0], drift=lambda a, b: jnp.stack([a, b]), actions=[0.0], horizon=2.0, params=program)
    env = env.to_gymnasium(dt=1.0)
    ends = []
    for seed in range(20):
        env.reset(seed=seed)
        ends.append(env.step(0)[0][:2])
    first, second = np.transpose(ends)
    assert first.std() > 5
    assert first == pytest.approx(second, abs=0.05)


@pytest.mark.parametrize(
    "inform", [lambda mu: numpyro.sample("x", dist.Normal(mu), obs=1.0), lambda mu: numpyro.factor("f", -(mu**2))]
)
def test_a_posterior_is_refused_until_it_has_draws(inform):
    model = paying(lambda: inform(numpyro.sample("mu", dist.Normal())), lambda mu: mu)
    with pytest.raises(sp.ModelError, match=r"cannot be drawn forwards.*with_draws"):
        model.evaluate_returns()
    assert current_problem(model.with_draws({"mu": [1.0, 2.0]})).priors.keys() == {"mu"}


def do_within():
    with handlers.do(data={"mu": 1.0}):
        numpyro.sample("mu", dist.Normal())


def walk():
    scan(lambda x, _: (numpyro.sample("mu", dist.Normal(x)), None), 0.0, None, length=3)


@pytest.mark.parametrize(
    ("params", "reward", "message"),
    [
        (None, lambda: numpyro.sample("mu", dist.Normal()), r"(?s)reward calls numpyro.sample.*params=priors"),
        ({"s": 1.0, "mu": lambda s: dist.Normal(0, s)}, lambda mu: 2 * mu, r"(?s)function in params.*params=priors"),
        ({"mu": walk}, lambda mu: mu, r"(?s)function in params.*params=priors"),
        (lambda data: None, 0.0, "needs no argument.*functools.partial"),
        (lambda: {"mu": 2 * numpyro.sample("mu", dist.Normal(1.0))}, 0.0, "site of that name with another value"),
        (lambda: {"mu": 1.0 if numpyro.sample("a", dist.Normal()) > 0 else 2.0}, 0.0, "Write jnp.where"),
        (lambda: {"mu": jax.random.normal(numpyro.prng_key())}, 0.0, "takes a key"),
        (do_within, 0.0, r"params=numpyro.handlers.do\("),
        (walk, 0.0, "jnp.cumsum"),
    ],
)
def test_a_slip_gets_a_message_that_shows_the_right_form(params, reward, message):
    with pytest.raises(sp.ModelError, match=message):
        paying(params, reward)


def test_a_models_program_adds_no_site_to_an_enclosing_one():
    sites = handlers.trace(handlers.seed(lambda: paying(partial(student, dist.LogNormal())), 0)).get_trace()
    assert not sites
