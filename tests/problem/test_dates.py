"""`At`, and `Absorb` on dates."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.distributions import Exponential, Normal
from scipy import stats

import sdeprob as sp
from models.asian_fixings import model as asian
from models.autocallable import model as autocallable
from models.coupon_bond import model as bond
from tests.exact import dates as exact

BM = {"x0": 0.0, "diffusion": 1.0}
END = {"terminal_reward": lambda x: x}
BOTH = pytest.mark.parametrize("solver", [sp.MonteCarlo(), sp.HJB()], ids=repr)


def assert_mean(returns, expected):
    """Checks that the mean is within its error bar of the expected one, and that the bar is small."""
    row = returns.summary().loc["mean"]
    assert abs(row.value - expected) <= row.error <= 0.05 * returns.std()


def certain_return(solver=None, **arguments):
    """Returns the return of a model with no noise, which by default starts at 1 and ends at time 1."""
    return sp.Model(**{"x0": 1.0, "horizon": 1.0} | arguments).evaluate_returns(solver=solver).mean()


@BOTH
@pytest.mark.parametrize("count", [1, 4, 12])
def test_sparre_andersens_chance_of_staying_below(count, solver):
    wall = sp.Absorb(above=0.0, every=1 / count)
    model = sp.Model(**BM, horizon=1.0, terminal_reward=1.0, boundaries=[wall])
    assert_mean(model.evaluate_returns(solver=solver), exact.stays_below(count))


@pytest.mark.parametrize(("solver", "count", "tol"), [(sp.MonteCarlo(), 20, 0.01), (sp.HJB(), 4, 0.05)], ids=repr)
def test_spitzers_mean_maximum(solver, count, tol):
    model = sp.Model(
        x0={"x": 0.0, "best": 0.0},
        diffusion={"x": 1.0},
        events=[sp.At(every=1 / count, update=lambda x, best: {"best": jnp.maximum(x, best)})],
        horizon=1.0,
        terminal_reward=lambda best: best,
    )
    mean = model.evaluate_returns(solver=solver, tol=tol).summary().loc["mean"]
    assert abs(mean.value - exact.mean_maximum(count, step=1 / count)) < mean.error < 2 * tol


@pytest.mark.parametrize("name", ["coupon_bond", "monthly_barrier", "autocallable"])
@pytest.mark.verify
def test_the_equation_prices_the_gallery(name):
    model = __import__(f"models.{name}", fromlist=["model"]).model
    assert_mean(model.evaluate_returns(solver=sp.HJB()), exact.PRICES[name]())


@BOTH
def test_each_call_date_is_an_atom(solver):
    places, masses = autocallable.evaluate_returns(solver=solver).atoms()
    assert places == pytest.approx([100 * math.exp(-0.09), *((100 + 8 * t) * math.exp(-0.03 * t) for t in (1, 2, 3))])
    assert masses[1] == pytest.approx(stats.norm.cdf(0.03 / 0.25 - 0.125), abs=0.005)


@pytest.mark.verify
def test_the_grids_order_with_dates():
    model = sp.Model(**BM, horizon=1.0, terminal_reward=1.0, boundaries=[sp.Absorb(above=0.0, every=0.25)])
    nodes = 2 ** np.arange(4, 9)
    runs = [model.evaluate_returns(solver=sp.HJB(nodes=count, cells=8, steps=256), tol=1) for count in nodes]
    biases = [abs(run.mean() - exact.stays_below(4)) for run in runs]
    assert -np.polyfit(np.log(nodes), np.log(biases), 1)[0] > 1.7


@BOTH
@pytest.mark.verify
def test_random_payments_and_updates(solver):
    event = sp.At([0.3, 0.6], reward=lambda index: Normal(index, 0.5), update=lambda x: Normal(x / 2, 0.4))
    variance = 2 * 0.25 + ((0.3 / 4 + 0.16) + 0.3) / 4 + 0.16 + 0.4
    returns = sp.Model(**BM, **END, horizon=1.0, events=[event]).evaluate_returns(solver=solver, tol=0.02)
    assert sp.distance(returns, stats.norm(1, math.sqrt(variance))) < 0.04


def test_the_grid_refines_a_random_payment_with_its_mesh():
    model = sp.Model(x0=0.0, horizon=1.0, events=[sp.At([0.5], reward=Exponential(1.0))])
    assert sp.distance(model.evaluate_returns(solver=sp.HJB(), tol=0.003), stats.expon()) < 0.006


@BOTH
def test_a_period_needs_no_horizon(solver):
    model = sp.Model(
        x0=1.0, drift=lambda x: -x, diffusion=1.0, discount_rate=0.5, events=[sp.At(every=1, reward=lambda x: x)]
    )
    dates = np.arange(1, 60)
    covariance = (np.exp(-abs(dates - dates[:, None])) - np.exp(-dates - dates[:, None])) / 2
    law = stats.norm(np.exp(-1.5 * dates).sum(), math.sqrt(np.exp(-dates / 2) @ covariance @ np.exp(-dates / 2)))
    assert sp.distance(model.evaluate_returns(solver=solver, tol=0.02), law) < 0.04


@pytest.mark.parametrize("event", [sp.At([40.0], reward=1e18), sp.At(every=40.0, reward=1e18)])
def test_a_late_date_is_waited_for(event):
    model = sp.Model(**BM, reward=lambda x: x, discount_rate=1.0, events=[event])
    assert sp.distance(model.evaluate_returns(tol=0.02), stats.norm(1e18 * math.exp(-40), 0.5**0.5)) < 0.04


@BOTH
def test_on_one_date_come_events_as_listed_then_boundaries_then_the_horizon(solver):
    double = sp.At([1.0], reward=lambda x: x, update=lambda x: 2 * x)
    add = sp.At([1.0], reward=lambda x: x, update=lambda x: x + 5)
    wall = sp.Absorb(above=10.0, at=[1.0], reward=lambda x: 100 * x)
    ends = {"boundaries": [wall], "terminal_reward": lambda x: 10 * x}
    assert certain_return(solver, events=[double, add], **ends) == pytest.approx(1 + 2 + 70, rel=0.01)
    assert certain_return(solver, events=[add, double], **ends) == pytest.approx(1 + 6 + 1200, rel=0.01)


@BOTH
def test_an_update_meets_the_boundaries_that_are_always_watched(solver):
    walls = [sp.Reflect(above=3.0, reward=1.0), sp.Absorb(below=0.0, reward=lambda x: x)]
    assert certain_return(solver, events=[sp.At([0.5], update=7.0)], boundaries=walls, **END) == pytest.approx(4 + 3)
    assert certain_return(solver, events=[sp.At([0.5], update=-2.0)], boundaries=walls, **END) == pytest.approx(-2)


@settings(max_examples=20)
@given(st.lists(st.integers(-2, 12), min_size=5, max_size=5))
def test_dates_in_any_order_and_repeated_pay_their_own_amounts(tenths):
    times = np.array(tenths) / 10
    amounts = 10.0 ** np.arange(5)
    due = (times > 0) & (times <= 1)
    assert certain_return(events=[sp.At(times, reward=amounts)], discount_rate=0.3) == pytest.approx(
        amounts @ (due * np.exp(-0.3 * times))
    )


@pytest.mark.parametrize(
    "dates",
    [
        {"every": 0.1},
        {"times": np.cumsum(np.full(7, 0.1))},
        {"times": jnp.linspace(0.1, 0.7, 7)},
        {"times": pd.Series(0.1 * np.arange(7, 0, -1))},
        {"every": jnp.float32(0.1)},
    ],
)
def test_dates_that_differ_by_rounding_are_one_date(dates):
    events = [sp.At(**dates, reward=1.0, update=lambda x: x + 1), sp.At([0.3], reward=lambda x: 100 * x)]
    assert certain_return(x0=0.0, horizon=0.7, events=events) == pytest.approx(7 + 300)


def test_a_period_counts_from_t0_and_index_from_zero():
    event = sp.At(every=2, reward=lambda t, index: 100 * t + index)
    assert certain_return(t0=5, horizon=9, events=[event, sp.At([]), sp.At(range(6), reward=1e6)]) == pytest.approx(
        700 + 901
    )


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: sp.At([1, np.nan]), "At's times.*finite"),
        (lambda: sp.At([2, 1], reward=[1, 2, 3]), "reward has shape .3,., but times has 2"),
        (lambda: sp.At(every=1, reward=[1, 2]), "reward.*function of index"),
        (lambda: sp.At(every=0), "At's every must be one positive"),
        (lambda: sp.At([1], every=1), "exactly one of times"),
        (lambda: sp.At(["2027-01-01"]), "At's times, in the model's unit of time"),
        (lambda: sp.At(pd.date_range("2027", periods=3)), "At's times, in the model's unit of time"),
        (lambda: sp.At(np.arange(100_001)), "At's times has 100,001 dates, and the limit is 100,000"),
        (lambda: sp.At(2024 + jnp.arange(9) / 1095), "too close together for float32"),
        (lambda: sp.Absorb(above=1, at=[np.inf]), "Absorb's at"),
        (lambda: sp.Absorb(above=1, every=-1), "Absorb's every"),
        (lambda: sp.Model(**BM, horizon=1e3, events=[sp.At(every=1e-9)]), "At's every is 1e-09.*limit"),
        (lambda: sp.Model(**BM, events=[sp.Absorb(above=1)]), "events must be a list of instances"),
        (lambda: sp.Model(**BM, reward=lambda index: index), "only the reward and the update of an At"),
        (lambda: asian.replace(events=[sp.At([1], update={"z": 0})]), r"events\[0\].update has the key 'z'"),
        (lambda: asian.replace(events=[sp.At([1], update=0.0)]), "a dict of what changes"),
    ],
)
def test_bad_dates_are_named(declare, message):
    with pytest.raises(sp.ModelError, match=message):
        declare()


@pytest.mark.parametrize("kind", [sp.SketchDP, sp.JKO, sp.SVGD, sp.Langevin, sp.NeuralQuantiles])
def test_other_solvers_refuse_and_name_those_that_can(kind):
    with pytest.raises(sp.SolverError, match=r"not take dates.*These can: sp.MonteCarlo\(\), sp.HJB\(\)\."):
        bond.evaluate_returns(solver=kind())


def test_fit_and_diffrax_refuse_what_they_would_ignore():
    model = sp.Model(**BM, drift=lambda a: a, params={"a": Normal(0.0, 1.0)})
    for changes in ({"events": [sp.At([1], update=0.0)]}, {"boundaries": [sp.Absorb(above=9, every=1)]}):
        with pytest.raises(sp.ModelError, match="would ignore"):
            model.replace(**changes).fit([0.0, 1.0, 2.0], 1.0)
    with pytest.raises(sp.ModelError, match="updates"):
        asian.to_diffrax(None)


def test_exit_times_fall_on_the_dates():
    ends = sp.Model(**BM, boundaries=[sp.Absorb(above=0.0, at=[2, 1], name="up")]).exit_times(tol=0.02)
    assert abs(ends.probability("never") - exact.stays_below(2)) < ends.probability_error("never") < 0.02
    places, masses = ends["up"].atoms()
    assert (*places, *masses) == pytest.approx([1, 2, 0.8, 0.2], abs=0.015)


def test_simulate_sees_a_date_after_it_has_acted():
    model = sp.Model(x0=0.0, drift=1.0, events=[sp.At(every=0.1, reward=lambda x: x, update=0.0)])
    for times in ([0.25, 0.3, 0.7], jnp.array([0.25, 0.3, 0.7])):
        paths = model.simulate(times, paths=1)
        assert (*paths.states[0], *paths.accrued[0]) == pytest.approx([0.05, 0, 0, 0.2, 0.3, 0.7], abs=1e-7)


@pytest.mark.verify
def test_dates_work_with_jumps_priors_and_a_held_action():
    model = sp.Model(
        x0=0.0,
        drift=lambda action: action,
        policy=0.0,
        jumps=[sp.Jumps(2.0, size=Exponential(1.0))],
        events=[sp.At([0.5, 1.0], reward=lambda x, share: share * x, update=0.0)],
        horizon=1.0,
        params={"share": Normal(2.0, 0.1)},
    )
    assert_mean(model.evaluate_returns(action=4.0, hold=0.25, tol=0.02), 2 * (2 + 1))


@pytest.mark.verify
def test_gradients_pass_through_dates():
    def price(s, sigma):
        model = asian.replace(params={"sigma": sigma})
        return model.evaluate_returns({"s": s, "log_average": 0.0}, solver=sp.MonteCarlo(paths=2**15, steps=24)).mean()

    def closed(s, sigma):
        return exact.geometric_asian(np.arange(1, 13) / 12, s0=s, strike=100, rate=0.05, sigma=sigma)

    delta = (closed(100.01, 0.25) - closed(99.99, 0.25)) / 0.02
    vega = (closed(100, 0.251) - closed(100, 0.249)) / 0.002
    np.testing.assert_allclose(jax.jit(jax.grad(price, (0, 1)))(100.0, 0.25), (delta, vega), rtol=0.01)


@pytest.mark.verify
def test_a_whole_model_passes_through_jit_and_too_few_steps_are_not_hidden():
    def mean(model, steps):
        return model.evaluate_returns(solver=sp.MonteCarlo(paths=2048, steps=steps)).mean()

    assert jax.jit(mean, static_argnums=1)(bond, 46) == pytest.approx(exact.PRICES["coupon_bond"](), abs=0.05)
    assert np.isnan(jax.jit(mean, static_argnums=1)(bond, 8))
    one_date = sp.Model(**BM, horizon=1.0, events=[sp.At(every=0.6, reward=lambda t: t)])
    assert np.isnan(jax.jit(mean, static_argnums=1)(one_date, 2))
    with pytest.raises(sp.SolverError, match="which dates come"):
        jax.grad(lambda horizon: mean(bond.replace(horizon=horizon), 46))(5.0)


@pytest.mark.parametrize("solver", [sp.HJB(), sp.MonteCarlo()], ids=repr)
@pytest.mark.verify
def test_a_field_jumps_on_a_date_and_is_saved(solver, tmp_path):
    model = sp.Model(**BM, **END, horizon=1.0, events=[sp.At(every=0.5, reward=lambda index: 3.0 - index)])
    model.solve(solver, over=(-1, 1), tol=0.05).save(tmp_path / "a.nc")
    field = sp.load(tmp_path / "a.nc")
    for t, left in ((0, 5), (0.499, 5), (0.5, 2), (0.8, 2)):
        assert sp.distance(field(0.2, t), stats.norm(0.2 + left, math.sqrt(1 - t))) < 0.04


@pytest.mark.verify
def test_a_field_of_very_many_dates_says_that_only_its_start_holds():
    model = sp.Model(**BM, **END, horizon=1.0, events=[sp.At(every=1 / 80, reward=0.01)])
    with pytest.warns(sp.AccuracyWarning, match="Only t0"):
        field = model.solve(sp.MonteCarlo(), over=(-1, 1), tol=0.1)
    assert field(0.0).converged and not field(0.0, 0.5).converged


@pytest.mark.parametrize("dt", [0.1, 0.37, Exponential(3.0)])
@pytest.mark.verify
def test_an_environment_pays_each_date_once(dt):
    events = [sp.At(every=0.2, reward=lambda index: 2.0**index)]
    env = sp.Model(x0=0.0, drift=1.0, events=events, boundaries=[sp.Absorb(above=0.5, at=[0.3, 2.0])]).to_gymnasium(dt)
    env.reset(seed=0)
    rewards = []
    terminated = False
    while not terminated:
        observation, reward, terminated, *_ = env.step(0)
        rewards.append(reward)
    assert (sum(rewards), *observation) == pytest.approx([1023, 2, 2])
    if dt == 0.1:
        assert rewards == [0 if step % 2 == 0 else 2.0 ** (step // 2) for step in range(20)]


CORRECTIONS = sp.Model(
    x0=1.0,
    diffusion=0.5,
    events=[sp.At([1.0, 2.0], reward=lambda action: -(action**2), update=lambda x, action: x + action)],
    horizon=3.0,
    terminal_reward=lambda x: -(x**2),
    actions=sp.Interval(-4.0, 4.0),
)


@pytest.mark.verify
def test_the_best_policy_acts_on_the_dates():
    best = CORRECTIONS.optimize_policy(effort=0.3)
    assert best.policy(1.2, np.array([1.0, 2.0])) == pytest.approx([-1.2 / 3, -1.2 / 2], abs=0.01)
    assert_mean(best.evaluate_returns(tol=0.02), -1 / 3 - 0.25 * (1 + 1 / 2 + 1 / 3))


@pytest.mark.verify
def test_a_network_acts_on_the_dates():
    model = CORRECTIONS.replace(
        x0=np.ones(3),
        events=[sp.At([1.0, 2.0], reward=lambda action: -(action**2).sum(), update=lambda x, action: x + action)],
        terminal_reward=lambda x: -(x**2).sum(),
        actions=sp.Interval(np.full(3, -4), 4),
    )
    assert model.optimize_policy().evaluate_returns(tol=0.02).mean() == pytest.approx(-1 - 0.75 * 11 / 6, rel=0.02)


@pytest.mark.verify
def test_a_network_chooses_apart_on_a_date_and_starts_from_a_return_of_zero():
    event = sp.At([0.5, 1.0], reward=lambda x, action: 2 * action * (1 + x[0]) - action**2)
    arguments = {"reward": lambda action: -10 * action**2, "actions": sp.Interval(-4.0, 4.0), "events": [event]}
    best = sp.Model(x0=np.zeros(3), diffusion=1.0, horizon=1.0, **arguments).optimize_policy()
    assert best.evaluate_returns(tol=0.02).mean() == pytest.approx(2 + 0.5 + 1, rel=0.03)


@pytest.mark.verify
def test_the_best_cvar_counts_what_dates_pay():
    def best(events):
        model = sp.Model(
            x0=0.0, drift=lambda action: action, diffusion=lambda action: action, horizon=1.0, actions=[0.1, 1.0], **END
        )
        optimal = model.replace(events=events).optimize_policy(objective=sp.CVaR(0.4), effort=0.5)
        return optimal.evaluate_returns(solver=sp.MonteCarlo(paths=2**14, steps=256), tol=1).cvar(0.4)

    assert best([sp.At(every=0.5, reward=3.0)]) == pytest.approx(6 + best([]), abs=0.02)


def test_the_mean_on_a_grid_is_not_converged_with_too_few_steps_between_its_dates():
    model = sp.Model(**BM, reward=lambda x: x**2, events=[sp.At([0.3, 0.35], reward=1.0)], horizon=1.0)
    with pytest.warns(sp.AccuracyWarning, match="between close dates"):
        assert not model.evaluate_returns(solver=sp.HJB(steps=8), target=sp.Mean()).converged
