"""Monte Carlo against exact laws."""

import math

import diffrax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Bernoulli, Normal
from scipy import stats

import sdeprob as sp
from tests import families
from tests.exact import linear, positive
from tests.sweeps import swept

BM = {"x0": 0.0, "diffusion": 1.0}
QUICK = [
    "ou",
    "linear-3d",
    "quadratic",
    "perpetuity",
    "asian",
    "cir",
    "heston",
    "arcsine",
    "first-passage",
    "two-barrier",
]
QUICK += ["passage-time", "ball", "munos", "regulator", "claims", "regimes"]


def evaluate(model, *args, **kwargs):
    return model.evaluate_returns(*args, solver=sp.MonteCarlo(), **kwargs)


def assert_within_bar(returns, statistic, expected):
    row = returns.summary().loc[statistic]
    assert abs(row.value - expected) <= row.error <= 0.05 * returns.std()


@pytest.mark.parametrize("name", swept(families.CASES, quick=QUICK))
def test_every_family_meets_the_tolerance(name):
    model, quantiles = families.case(name)
    returns = evaluate(model)
    assert returns.converged
    assert families.true_error(returns, quantiles) <= 0.02


@pytest.mark.parametrize("arguments", [{}, {"s": 0.4, "beta": 0.3, "x0": 1.0}])
def test_reflection_has_the_exact_moments(arguments):
    model, moments = families.reflected(**arguments)
    returns = evaluate(model)
    assert_within_bar(returns, "mean", moments.mean)
    assert_within_bar(returns, "std", moments.std)


@pytest.mark.parametrize("case", positive.ASIAN_TABLE)
@pytest.mark.verify
def test_published_asian_prices_lie_within_the_error_bar(case):
    model = sp.Model(
        x0={"s": case.x0, "total": 0.0},
        drift=lambda s, rate: {"s": rate * s, "total": s},
        diffusion=lambda s, sigma: {"s": sigma * s},
        discount_rate=case.rate,
        horizon=case.T,
        terminal_reward=lambda total, t, strike: jnp.maximum(total / t - strike, 0),
        params={"rate": case.rate, "sigma": case.s, "strike": case.strike},
    )
    assert_within_bar(evaluate(model), "mean", case.price)


@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
@pytest.mark.parametrize(("integrator", "order"), [(None, 2), (diffrax.Euler(), 1)])
def test_the_weak_order(integrator, order):
    model, steps = families.geometric(mu=1.0, s=0.3, x0=1.0, horizon=1.0), np.array([2, 4, 8])
    model = model.replace(reward=0.0, terminal_reward=lambda x: x**2)
    solvers = [sp.MonteCarlo(paths=2**21, steps=count, integrator=integrator) for count in steps]
    # The least bias is 8 standard errors, which leaves the slope within 0.2 at two of them.
    biases = [math.exp(2.09) - model.evaluate_returns(solver=solver).mean() for solver in solvers]
    assert -np.polyfit(np.log(steps), np.log(biases), 1)[0] == pytest.approx(order, abs=0.35)


@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
@pytest.mark.verify
def test_sampling_error_falls_faster_than_the_root_of_the_paths_and_is_estimated():
    model, quantiles = families.case("ou")
    paths, errors = [512, 2048, 8192, 32768], []
    for count in paths:
        runs = [model.evaluate_returns(solver=sp.MonteCarlo(paths=count, steps=200), seed=s) for s in range(8)]
        errors.append(np.mean([families.true_error(run, quantiles) for run in runs]))
        assert 0.3 < errors[-1] / np.mean([run.error for run in runs]) < 1.2
    assert -1 < np.polyfit(np.log(paths), np.log(errors), 1)[0] < -0.5


@pytest.mark.parametrize(
    ("sizes", "advice"), [({"steps": 8}, "steps"), ({"until": 1.0}, "until"), ({"paths": 100}, "paths")]
)
def test_each_source_of_error_is_covered_and_named(sizes, advice):
    model, quantiles = families.case("quadratic")
    with pytest.warns(sp.AccuracyWarning, match=f"Raise {advice}"):
        returns = model.evaluate_returns(solver=sp.MonteCarlo(**sizes))
    assert not returns.converged
    assert 0.03 < families.true_error(returns, quantiles) < 2 * returns.error


@pytest.mark.parametrize(("calculus", "mean"), [("ito", 2), ("stratonovich", 8 / 3)])
def test_the_model_owns_the_calculus(calculus, mean):
    model = sp.Model(x0=1.0, diffusion=lambda x: 0.5 * x, reward=lambda x: x, discount_rate=0.5, calculus=calculus)
    assert_within_bar(evaluate(model), "mean", mean)


def test_time_dependence_and_a_late_start():
    model = sp.Model(
        x0=0.0,
        t0=1.0,
        drift=lambda t: t,
        diffusion=lambda t: t,
        horizon=2.0,
        terminal_reward=lambda x, t: x * t,
    )
    assert sp.distance(evaluate(model), stats.norm(3, 2 * math.sqrt(7 / 3))) < 0.02


def test_a_state_dependent_discount_prices_a_vasicek_bond():
    model = sp.Model(
        x0=0.05,
        drift=lambda x: 0.1 - x,
        diffusion=0.2,
        discount_rate=lambda x: x,
        horizon=2.0,
        terminal_reward=1.0,
    )
    integral = linear.ou_linear_nd(A=[[-1]], b=[0.1], S=[[0.2]], c=[1], x0=[0.05], beta=0, T=2)
    assert sp.distance(evaluate(model), stats.lognorm(integral.std, scale=math.exp(-integral.mean))) < 0.02


def test_a_moving_level_acts_as_a_drift():
    wall = sp.Absorb(above=lambda t, speed: 1 - speed * t)
    model = sp.Model(**BM, reward=1.0, boundaries=[wall], params={"speed": 1.0})
    assert families.true_error(evaluate(model), families.case("passage-time")[1]) < 0.02


def test_bridges_remove_the_bias_of_long_steps():
    model = sp.Model(**BM, reward=1.0, boundaries=[sp.Absorb(below=-1.0), sp.Absorb(above=1.0)])
    returns = model.evaluate_returns(solver=sp.MonteCarlo(steps=400, until=16.0, growth=1))
    assert_within_bar(returns, "mean", 1.0)


def test_the_exit_state_follows_correlated_noise():
    wall = sp.Absorb(above=0.5, on="a", reward=lambda a, b: b - a)
    model = sp.Model(x0={"a": 0.0, "b": 1.0}, drift=1.0, diffusion=1.0, correlation=1.0, boundaries=[wall])
    np.testing.assert_allclose(evaluate(model).quantile([0, 1]), 1)


def test_a_start_on_or_beyond_a_level_ends_at_once_and_ties_follow_the_list():
    walls = [sp.Absorb(below=0.0, reward=5.0), sp.Absorb(below=0.0, reward=100.0)]
    returns = evaluate(sp.Model(**BM, reward=1.0, discount_rate=1.0, boundaries=walls), [0.0, -1.0, 0.5])
    assert returns[:2].quantile([0, 1]).tolist() == [[5, 5], [5, 5]]
    assert returns[2].quantile(1) <= 5
    assert returns[2].mean() == pytest.approx(1 + 4 * math.exp(-0.5 * math.sqrt(2)), abs=0.02)


def test_a_curved_region_with_a_horizon_gives_a_bernoulli_law():
    model = sp.Model(**BM, horizon=1.0, boundaries=[sp.Absorb(where=lambda x: x - 1, reward=1.0)])
    returns = evaluate(model)
    assert returns.atoms()[0].tolist() == [0, 1]
    assert_within_bar(returns, "mean", 0.317311)


def test_reflection_pays_per_unit_pushed():
    model = sp.Model(x0=3.0, diffusion=1.0, discount_rate=0.5, boundaries=[sp.Reflect(above=1.0, reward=1.0)])
    returns = evaluate(model)
    assert returns.quantile(0) >= 2
    assert_within_bar(returns, "mean", 3.0)


def test_the_total_push_is_the_running_maximum_even_in_two_steps():
    model = sp.Model(**BM, horizon=1.0, boundaries=[sp.Reflect(below=0.0, reward=lambda t: 2 + 0 * t)])
    returns = model.evaluate_returns(solver=sp.MonteCarlo(steps=2))
    assert sp.distance(returns, stats.halfnorm(scale=2)) < 0.02


def test_a_random_terminal_reward_may_depend_on_the_state():
    model = sp.Model(**BM, horizon=1.0, terminal_reward=lambda x: Normal(x, 2.0))
    assert sp.distance(evaluate(model), stats.norm(0, math.sqrt(5))) < 0.02
    coin = evaluate(sp.Model(x0=0.0, horizon=0.0, terminal_reward=Bernoulli(0.3)))
    assert_within_bar(coin, "mean", 0.3)


def test_a_policy_sees_the_return_and_the_discount_so_far():
    # dG/dt = D (1 - G) / D, so G = 1 - exp(-t).
    model = sp.Model(
        x0=0.0,
        reward=lambda action: action,
        policy=lambda accrued, discount: (1 - accrued) / discount,
        discount_rate=0.7,
        horizon=2.0,
    )
    assert evaluate(model).mean() == pytest.approx(1 - math.exp(-2), rel=1e-4)


def test_atoms_stay_atoms():
    returns = evaluate(sp.Model(**BM, horizon=1.0, terminal_reward=lambda x: x > 0))
    assert set(returns.quantile(np.linspace(0, 1, 100_001))) == {0, 1}
    assert returns.cdf(0) == pytest.approx(0.5, abs=0.01)
    with pytest.warns(UserWarning, match="confidence level"):
        assert returns.cvar(0.6) == pytest.approx(1 / 6, abs=0.02)


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        ({**BM, "reward": 0.0, "discount_rate": 1.0}, 0),
        ({**BM, "reward": 3.0, "discount_rate": 1.5}, 2),
        ({"x0": 0.0, "reward": 1.0, "discount_factor": 1 - 1e-9}, 1e9),
    ],
)
def test_point_masses_are_exact(arguments, value):
    returns = evaluate(sp.Model(**arguments))
    np.testing.assert_allclose(returns.quantile([0, 1]), value, rtol=1e-7)
    assert returns.converged
    assert returns.error < 1e-9


def test_a_law_far_from_zero_keeps_its_spread():
    returns = evaluate(sp.Model(**BM, reward=lambda x: 1e9 + x, discount_rate=1.0))
    assert sp.distance(returns, stats.norm(1e9, math.sqrt(0.5))) < 0.02


def test_a_batch_matches_each_start_alone():
    model, starts = families.case("ou")[0], np.array([[-2, 0, 1], [3, 4, 5]])
    returns = evaluate(model, starts)
    assert returns.shape == returns.error.shape == (2, 3)
    for index in np.ndindex(2, 3):
        assert sp.distance(returns[index], linear.ou_linear(x0=starts[index])) < 0.02
    alone = model.evaluate_returns(4, solver=returns.solver)
    assert sp.distance(alone, returns[1, 1]) < 1e-12


def test_seeds_repeat_and_differ():
    import jax

    model = families.case("asian")[0]
    means = [evaluate(model, seed=seed, tol=0.05).mean() for seed in (1, jax.random.key(1), jax.random.PRNGKey(1), 2)]
    assert means[0] == means[1] == means[2] != means[3]


@pytest.mark.parametrize("seed", range(3))
def test_a_random_payment_at_an_ending_is_drawn_evenly(seed):
    """Independent draws err by 0.018 on average here, and by 0.041 with the seed 1."""
    model, quantiles = families.case("munos")
    returns = model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.02, seed=seed)
    assert families.true_error(returns, quantiles) < 0.005
