"""`optimize_policy`, against problems whose best policy is known."""

import math
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Categorical
from scipy import stats

import sdeprob as sp
from models import merton
from tests import ROOT, families
from tests.exact.linear import lq_regulator
from tests.exact.shortfall import best_cvar_of_holding

SWITCH = 0.5 + math.log(2) / (2 * math.log(0.3))


def gallery(name):
    return runpy.run_path(str(ROOT / "models" / f"{name}.py"))["model"]


@pytest.fixture(scope="module")
def munos():
    return gallery("munos").optimize_policy()


def test_munos_switches_at_the_kink(munos):
    x = np.linspace(0.001, 0.999, 2000)
    changes = x[np.flatnonzero(np.diff(munos.policy(x)))]
    assert changes == pytest.approx([SWITCH], abs=0.002)
    assert munos.policy(0.1) == -1


def test_munos_has_each_exits_law_on_its_side(munos):
    left, right = munos.evaluate_returns([SWITCH - 0.01, SWITCH + 0.01])
    near, far = 0.3 ** (SWITCH - 0.01), 0.3 ** (0.99 - SWITCH)
    assert sp.distance(left, stats.norm(near, near)) < 0.02
    assert sp.distance(right, stats.norm(2 * far, math.sqrt(2) * far)) < 0.02


@pytest.mark.verify
def test_the_switch_converges_with_the_mesh():
    x = np.linspace(0.15, 0.3, 4000)
    policies = (gallery("munos").optimize_policy(effort=effort).policy for effort in (0.05, 0.4))
    coarse, fine = (abs(x[np.diff(policy(x)).argmax()] - SWITCH) for policy in policies)
    assert fine < coarse / 4


def test_a_policy_is_plotted_and_jitted(munos):
    (line,) = munos.policy.plot().axes[0].lines
    assert set(line.get_ydata()) == {-1, 1}
    assert jax.jit(lambda x: munos.policy(x))(0.9) == 1


def test_the_regulator_on_a_grid():
    best, exact = gallery("regulator").optimize_policy(), lq_regulator()
    x = np.array([-1.5, -0.3, 0.5, 2.0])
    assert np.asarray(best.policy(x)) == pytest.approx(-exact.gain * x, rel=0.01)
    returns = best.evaluate_returns(solver=sp.HJB())
    assert returns.mean() == pytest.approx(-exact.value, rel=0.01)


@pytest.mark.verify
def test_the_regulator_with_a_horizon_follows_riccati():
    model = sp.Model(
        x0=1.0,
        drift=lambda action: action,
        diffusion=0.5,
        reward=lambda x, action: -(x**2) - action**2,
        horizon=1.5,
        actions=sp.Interval(-8.0, 8.0),
    )
    t = np.array([0.0, 0.5, 1.0])
    assert np.asarray(model.optimize_policy().policy(0.8, t)) == pytest.approx(-0.8 * np.tanh(1.5 - t), rel=0.03)


@pytest.mark.verify
def test_merton():
    best, consumed = gallery("merton").optimize_policy(), (0.2 - 0.5 * (0.03 + 0.04**2 / 0.09)) / 0.5
    assert np.asarray(best.policy(np.array([0.3, 1, 3]))) == pytest.approx(np.tile([8 / 9, consumed], (3, 1)), rel=0.01)
    assert best.evaluate_returns().mean() == pytest.approx(2 / math.sqrt(consumed), rel=0.01)


@pytest.mark.verify
def test_the_regulator_in_three_dimensions_by_a_network():
    model = sp.Model(
        x0=np.ones(3),
        drift=lambda action: action,
        diffusion=0.5,
        reward=lambda x, action: -(x**2 + action**2).sum(),
        horizon=1.0,
        actions=sp.Interval(np.full(3, -8), 8),
    )
    returns = model.optimize_policy(effort=0.3).evaluate_returns(solver=sp.MonteCarlo(paths=2048, steps=32), tol=0.1)
    assert returns.mean() == pytest.approx(-3 * (math.tanh(1) + math.log(math.cosh(1)) / 4), rel=0.02)


@pytest.mark.verify
def test_the_regulator_in_three_dimensions_with_no_horizon():
    model = gallery("regulator").replace(x0=np.ones(3), actions=sp.Interval(np.full(3, -50), 50))
    best = model.optimize_policy(effort=0.3)
    assert best.evaluate_returns(tol=0.1).mean() == pytest.approx(-3 * lq_regulator().value, rel=0.02)


@pytest.mark.verify
def test_the_best_cvar_agrees_with_brute_force_and_beats_the_best_mean():
    model = sp.Model(
        x0=0.0,
        drift=lambda action: 2 * action,
        diffusion=lambda action: action,
        reward=lambda x: x,
        horizon=1.0,
        actions=[0.0, 1.0],
    )
    solver, careful = sp.MonteCarlo(paths=2**15, steps=128), model.optimize_policy(objective=sp.CVaR(0.2))
    returns = careful.evaluate_returns(solver=solver, tol=1, seed=1)
    bold = 1 - stats.norm.pdf(stats.norm.ppf(0.2)) / 0.2 / math.sqrt(3)  # always holding is best for the mean
    # The tree's own bias is about 0.005, and the error of sampling 0.004.
    assert returns.cvar(0.2) == pytest.approx(best_cvar_of_holding(2.0, 0.2), abs=0.015)
    assert returns.cvar(0.2) > bold + 6 * 0.004
    assert set(np.asarray(careful.policy(0.3, t=0.5, accrued=np.linspace(-0.5, 1, 40)))) == {0, 1}


def test_a_random_policy_averages_drift_covariance_and_reward():
    model = sp.Model(
        x0=0.0,
        drift=lambda action: action,
        diffusion=lambda action: action,
        reward=lambda action: action**2,
        terminal_reward=lambda x: x,
        horizon=1.0,
        actions=[-1.0, 2.0],
        policy=lambda: Categorical(probs=jnp.array([0.75, 0.25])),
    )
    assert sp.distance(model.evaluate_returns(), stats.norm(1.75 - 0.25, math.sqrt(1.75))) < 0.02


def test_an_action_is_held_and_then_the_policy_follows():
    returns = gallery("munos").evaluate_returns(0.3, action=-1.0, hold=0.05)
    assert sp.distance(returns, stats.norm(2 * 0.3**0.8, math.sqrt(2) * 0.3**0.8)) < 0.02
    returns = gallery("munos").evaluate_returns(0.3, action=-1.0, hold=0.15)
    assert sp.distance(returns, stats.norm(0.3**0.3, 0.3**0.3)) < 0.02


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (families.case("ou")[0], {}, "give actions"),
        (gallery("munos"), {"objective": 0.1}, "objective must be sp.CVaR"),
        (gallery("munos"), {"effort": 50}, "effort is 50"),
        (gallery("regulator").replace(discount_rate=None), {}, "no end"),
    ],
)
def test_refusals(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.optimize_policy(**arguments)


@pytest.mark.verify
def test_a_policy_is_sound_at_the_edge_of_its_grid_and_beyond():
    """Merton's investor with a risk aversion of 2, whom a wall near no wealth would tempt to gamble."""
    model = merton.model.replace(
        reward=lambda x, action: -1 / (action[1] * x),
        discount_rate=0.15,
        actions=sp.Interval([0.0, 0.01], [2.0, 1.0]),
        params={"interest": 0.02, "premium": 0.06, "sigma": 0.2},
    ).optimize_policy()
    assert np.asarray(model.policy(10.0 ** np.arange(-9, 7))) == pytest.approx(
        np.tile([0.75, 0.09625], (16, 1)), rel=0.01
    )
    assert model.evaluate_returns().mean() == pytest.approx(-107.94, abs=0.3)


def test_a_policy_keeps_its_trend_beyond_its_grid():
    """The plant is unstable, so an action that stayed at its last value would lose it. The gain is the golden ratio."""
    parts = {"drift": lambda x, action: x + action, "reward": lambda x, action: -(x**2) - action**2}
    model = sp.Model(x0=0.5, diffusion=0.3, discount_rate=1.0, actions=sp.Interval(-400.0, 400.0), **parts)
    states = np.array([-100.0, -20.0, 20.0, 100.0])
    assert np.asarray(model.optimize_policy().policy(states)) == pytest.approx(-(1 + 5**0.5) / 2 * states, rel=0.03)
