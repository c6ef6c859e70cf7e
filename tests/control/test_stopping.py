"""The right to stop, and values on future dates."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize
from scipy.stats import norm

import sdeprob as sp
from models import bermudan_put, max_call
from tests.exact import options

PUT = bermudan_put.model


def pays(x):
    return jnp.maximum(40 - x, 0)


def assert_brackets(ruled, exact, gap):
    (lower, lower_bar), (upper, upper_bar) = ruled.policy.bounds.to_numpy()
    assert lower - lower_bar <= exact <= upper + upper_bar
    assert max(exact - lower - lower_bar, abs(upper - exact)) <= gap


@pytest.mark.verify
@pytest.mark.parametrize(("every", "exact"), [(1 / 50, 4.478), (None, 4.487)])
def test_longstaff_and_schwartzs_put(every, exact):
    assert options.put_on_a_tree(every and 50) == pytest.approx(exact, abs=6e-4)
    ruled = PUT.replace(boundaries=[sp.Stop(pays, every=every, name="used")]).optimize_policy()
    assert_brackets(ruled, exact - 3e-4, 0.003)
    assert ruled.evaluate_returns(target=sp.Mean(), atol=0.002).mean() == pytest.approx(exact, abs=0.003)
    assert ruled.policy([30.0, 39.0], 0.5).tolist() == [True, False]
    assert ruled.policy.plot().axes[0].get_xlabel() == "time"


@pytest.mark.verify
@pytest.mark.parametrize(("assets", "exact"), [(2, 13.90), (5, 26.15)])
def test_the_max_call(assets, exact):
    bounds = max_call.model.replace(x0=[100.0] * assets).optimize_policy().policy.bounds.value
    assert bounds["lower"] == pytest.approx(exact, rel=0.003)
    assert bounds["upper"] == pytest.approx(exact, rel=0.01)


@pytest.mark.verify
def test_a_call_is_used_just_before_a_dividend():
    def going_on(x):
        return options.call(max(x - 8, 1e-9), left=0.5)

    def best(z):
        x = 100 * np.exp(0.015 + 0.2 * 0.5**0.5 * z)
        return np.exp(-0.025) * norm.pdf(z) * max(x - 100, going_on(x))

    edge = optimize.brentq(lambda x: x - 100 - going_on(x), 100, 150)
    ruled = options.CALL.replace(
        events=[sp.At([0.5], update=lambda x: jnp.maximum(x - 8, 0))], boundaries=[sp.Stop(lambda x: x - 100)]
    ).optimize_policy()
    assert_brackets(ruled, integrate.quad(best, -8, 8)[0], 0.003 * 7.58)
    assert ruled.policy([edge - 0.5, edge + 0.5], 0.5 - 1e-5).tolist() == [False, True]


def test_one_date_gives_the_better_of_two_payments():
    model = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, boundaries=[sp.Stop(lambda x: x, at=[1.0], name="taken")])
    ruled = model.optimize_policy(effort=0.3)
    assert_brackets(ruled, norm.pdf(0), 0.005)
    assert ruled.policy([-0.05, 0.05], 1.0).tolist() == [False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PUT.evaluate_returns(), "optimize_policy"),
        (lambda: PUT.replace(actions=[0.0, 1.0]), "cannot also have actions"),
        (lambda: PUT.replace(horizon=None, discount_rate=None).optimize_policy(), "horizon"),
        (lambda: PUT.replace(boundaries=[sp.Stop(pays, at=[2.0])]).optimize_policy(), "No date"),
        (lambda: PUT.optimize_policy(objective=sp.CVaR(0.1)), "objective"),
        (lambda: options.CALL.value_at([2.0]), "horizon"),
    ],
)
def test_what_cannot_be_done_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_future_values_of_a_call_are_black_and_scholes_prices():
    values = options.CALL.value_at([0.5, 0.25], tol=0.02)
    for one, t in zip(values, (0.5, 0.25), strict=True):
        prices = 100 * np.exp(0.03 * t + 0.2 * t**0.5 * norm.ppf((np.arange(10_000) + 0.5) / 10_000))
        assert sp.distance(one, options.call(prices, left=1 - t)) < 2 * one.error < 0.04


@pytest.mark.verify
def test_future_values_by_nested_paths_and_with_no_horizon():
    model = sp.Model(x0=[1.0] * 3, drift=lambda x: -x, diffusion=0.5, reward=lambda x: x.sum(), horizon=2.0)
    mean, deviation = np.exp(-1), (0.125 * -np.expm1(-2)) ** 0.5
    assert sp.distance(model.value_at(1.0), norm(3 * mean * (1 - mean), 3**0.5 * deviation * (1 - mean))) < 0.02
    endless = model.replace(x0=1.0, horizon=None, discount_rate=1.0)
    assert sp.distance(endless.value_at(1.0), norm(mean / 2, deviation / 2)) < 0.02
