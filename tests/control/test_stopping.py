"""The right to stop, and values on future dates."""

import equinox as eqx
import jax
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


def test_one_date_gives_the_better_of_two_payments_and_its_rule_serves_no_other_contract():
    fee = [0.0]
    right = sp.Stop(lambda x, k: x - k - np.array(fee[0]), at=[1.0])
    model = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, boundaries=[right], params={"k": 0.0})
    ruled = model.optimize_policy(effort=0.3)
    assert_brackets(ruled, norm.pdf(0), 0.005)
    assert ruled.policy([-0.05, 0.05], 1.0).tolist() == [False, True]
    assert ruled.optimize_policy(effort=0.3) is ruled

    changed = ruled.replace(params={"k": 1.0})
    assert_brackets(changed, norm.pdf(1) - norm.sf(1), 0.005)
    assert changed.policy([0.95, 1.05], 1.0).tolist() == [False, True]
    kept = ruled.replace(params={"k": 1.0}, policy=ruled.policy.fixed())
    assert kept.replace(x0=0.5).policy([-0.05, 0.05], 1.0).tolist() == [False, True]
    with pytest.raises(sp.ModelError, match="no bounds"):
        _ = kept.policy.bounds

    with pytest.raises(sp.ModelError, match="another model"):
        model.replace(horizon=2.0, policy=ruled.policy)
    with pytest.raises(sp.ModelError, match="another model"):
        eqx.tree_at(lambda model: model.params["k"], ruled, np.array(1.0)).evaluate_returns()
    with pytest.raises(sp.ModelError, match="no rule"):
        jax.jit(lambda k: ruled.replace(params={"k": k}).evaluate_returns())(1.0)
    fee[0] = 0.5
    with pytest.raises(sp.ModelError, match="another model"):
        ruled.simulate([1.0], paths=1)


def put(spot, **dates):
    """A put with the strike 100 on the first component."""
    right = sp.Stop(lambda x, k: jnp.maximum(k - jnp.ravel(x)[0], 0), **dates)
    return sp.Model(
        x0=spot, **options.STOCK, horizon=1.0, boundaries=[right], params={"k": 100.0, "r": 0.05, "vol": 0.2}
    )


def assert_covers(table, exact):
    """The exact values are given to four digits."""
    assert table.attrs["converged"]
    assert np.all(abs(table.value - exact) <= table.error + 1e-3)


@pytest.mark.verify
def test_greeks_beside_the_exercise_boundary():
    """The figures are from finite differences of an explicit scheme on 2,401 nodes."""
    ruled = put(82.0).optimize_policy()
    assert_covers(ruled.sensitivities(["vol", "r"]), [4.976, -6.157])
    assert ruled.policy([80.82, 80.93], 0.0).tolist() == [True, False]


@pytest.mark.verify
def test_a_quarterly_put_keeps_its_dates_in_theta_and_not_its_rule_at_another_strike():
    ruled = put(100.0, every=0.25).optimize_policy()
    assert_covers(ruled.sensitivities("t0"), [-2.2286])
    assert_brackets(ruled.replace(params={"k": 130.0}), 28.633, 0.01)


@pytest.mark.verify
def test_the_rule_moves_in_the_sensitivity_of_a_probability():
    """The path takes `a` at time ½ if it is below that, so it ends below 0 only from above `a`."""
    right = sp.Stop(lambda a: a, at=[0.5])
    model = sp.Model(
        x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x: x, boundaries=[right], params={"a": 0.4}
    )
    table = model.optimize_policy().sensitivities("a", of=sp.Probability(below=0.0), rtol=0.1)
    assert_covers(table, [-norm.pdf(0.4, 0, 0.5**0.5) * norm.cdf(-0.4, 0, 0.5**0.5)])


@pytest.mark.verify
@pytest.mark.parametrize("vols", [[0.2, 0.3], [0.2, 0.3, 0.5]])
def test_a_put_on_the_best_asset_is_used_at_once(vols):
    right = sp.Stop(lambda x: jnp.maximum(45 - x.max(), 0))
    params = {"r": 0.05, "vol": np.array(vols)}
    model = sp.Model(x0=[40.0] * len(vols), **options.STOCK, horizon=7 / 12, boundaries=[right], params=params)
    ruled = model.optimize_policy(effort=0.25)
    assert ruled.policy.bounds.value["lower"] == 5
    assert ruled.evaluate_returns().mean() == 5


@pytest.mark.verify
def test_a_right_is_used_just_before_its_reward_lapses():
    """The right is worth 1 - exp(-0.31) just before it lapses, between two of the regression's even dates."""
    lapsing = sp.Stop(lambda x, t: x * (t < 0.31))
    ruled = sp.Model(x0=0.0, drift=lambda x: 1 - x, horizon=1.0, boundaries=[lapsing]).optimize_policy(effort=0.125)
    assert ruled.policy.bounds.value["lower"] == pytest.approx(-np.expm1(-0.31), abs=1e-4)


@pytest.mark.verify
def test_the_upper_bound_counts_what_stopping_gains_before_its_first_date():
    """A put that lapses at 0.31 is the American put of that life, which an explicit scheme prices at 10.2938."""
    lapsing = sp.Stop(lambda x, t: jnp.maximum(100 - x, 0) * (t < 0.31))
    assert_brackets(put(90.0).replace(boundaries=[lapsing]).optimize_policy(effort=0.5), 10.2938, 0.02)


@pytest.mark.verify
def test_a_regression_on_few_dates_admits_what_they_lose():
    """The American put is worth 6.0904, and one with eight dates about 0.07 less."""
    ruled = put([100.0] * 3).optimize_policy(effort=0.125)
    upper, upper_bar = ruled.policy.bounds.loc["upper"]
    assert upper + upper_bar >= 6.0904
    with pytest.warns(sp.AccuracyWarning, match="stopping rule"):
        returns = ruled.evaluate_returns(target=sp.Mean(), atol=0.03, budget=1)
    mean, bar = returns.summary().loc["mean"]
    assert 0.03 < 6.0904 - mean <= bar


@pytest.mark.verify
def test_ikonen_and_toivanens_put_under_heston():
    model = sp.Model(
        x0={"s": 10.0, "v": 0.0625},
        drift=lambda s, v: {"s": 0.1 * s, "v": 5 * (0.16 - v)},
        diffusion=lambda s, v: {"s": s * jnp.sqrt(v), "v": 0.9 * jnp.sqrt(v)},
        correlation=0.1,
        nonnegative="v",
        discount_rate=0.1,
        horizon=0.25,
        boundaries=[sp.Stop(lambda s: jnp.maximum(10 - s, 0))],
    )
    assert_brackets(model.optimize_policy(), 0.52004, 0.003)


@pytest.mark.verify
def test_a_rule_stops_where_a_digital_reward_is_paid():
    model = sp.Model(x0=0.0, diffusion=1.0, discount_rate=0.5, boundaries=[sp.Stop(lambda x: 1.0 * (x >= 1))])
    assert_brackets(model.optimize_policy(effort=0.5), np.exp(-1), 0.003)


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
