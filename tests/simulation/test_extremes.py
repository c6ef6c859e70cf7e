"""`track`: running maxima and minima."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import sdeprob as sp
from models.lookback import model as lookback
from tests.exact import dates as exact

BM = {"x0": 0.0, "diffusion": 1.0, "horizon": 1.0}
HIGH = sp.Model(**BM, track={"high": sp.Max()}, terminal_reward=lambda high: high)
TWO_STEPS = sp.MonteCarlo(steps=2)


def assert_mean(returns, expected):
    row = returns.summary().loc["mean"]
    assert abs(row.value - expected) <= row.error <= 0.05 * returns.std()


@pytest.mark.parametrize(
    ("arguments", "scale"),
    [
        ({}, 1),
        ({"track": {"low": sp.Min()}, "terminal_reward": lambda x, low: x - low}, 1),
        ({"x0": [0.0, 0.0], "correlation": 0.5, "track": {"high": sp.Max(lambda x: x.sum())}}, 3**0.5),
        ({"x0": [5.0, 0.0], "diffusion": [1.0, 2.0], "track": {"high": sp.Max(1)}}, 2),
    ],
)
def test_an_extreme_is_exact_even_in_two_steps(arguments, scale):
    returns = HIGH.replace(**arguments).evaluate_returns(solver=TWO_STEPS)
    assert sp.distance(returns, stats.halfnorm(scale=scale)) < 0.02


def test_a_path_that_survives_a_barrier_stayed_below_it():
    returns = HIGH.replace(boundaries=[sp.Absorb(above=1.0, reward=lambda high: high)]).evaluate_returns(
        solver=TWO_STEPS
    )
    assert returns.quantile(1) == 1
    assert sp.distance(returns, np.minimum(stats.halfnorm.ppf((np.arange(10_000) + 0.5) / 10_000), 1)) < 0.02


@pytest.mark.verify
def test_an_extreme_stays_within_a_reflecting_level_and_within_its_functions_range():
    track = {"high": sp.Max(), "nearest": sp.Min(lambda x: abs(x + 0.3))}
    model = HIGH.replace(track=track, boundaries=[sp.Reflect(above=0.5)])
    tracked = model.simulate([0.0, 1.0], paths=2000, x0=2.0).tracked
    assert (tracked["high"] == 0.5).all()
    assert tracked["nearest"][:, 0] == pytest.approx(0.8) and 0 <= tracked["nearest"].min() < 1e-3


@pytest.mark.verify
def test_two_extremes_move_together():
    pair = {"x0": [0.0, 0.0], "track": {"a": sp.Max(0), "b": sp.Max(1)}, "terminal_reward": lambda a, b: a - b}
    tracked = HIGH.replace(**pair, correlation=1.0).simulate([1.0], paths=4000).tracked
    np.testing.assert_allclose(tracked["a"], tracked["b"], atol=1e-12)
    assert stats.kstest(tracked["a"][:, 0], "halfnorm").pvalue > 0.01
    # The maxima over 4,000 steps, in NumPy. What both lack of the true ones cancels.
    first, other = np.random.default_rng(0).normal(0, 4000**-0.5, (2, 4000, 4000)).cumsum(-1)
    apart = first.max(-1).clip(0) - (0.99 * first + (1 - 0.99**2) ** 0.5 * other).max(-1).clip(0)
    returns = HIGH.replace(**pair, correlation=0.99).evaluate_returns(tol=0.02)
    assert returns.std() == pytest.approx(apart.std(), rel=3 / 8000**0.5)


@pytest.mark.verify
def test_the_greatest_drawdown_and_a_trailing_stop():
    track = {"high": sp.Max(), "fall": sp.Max(lambda x, high: high - x)}
    assert_mean(HIGH.replace(track=track, terminal_reward=lambda fall: fall).evaluate_returns(), math.sqrt(math.pi / 2))
    stop = sp.Absorb(below=lambda high: high - 1, reward=lambda high: high)
    returns = HIGH.replace(horizon=30.0, boundaries=[stop]).evaluate_returns(solver=sp.MonteCarlo(), tol=0.03)
    assert sp.distance(returns, stats.expon()) < 0.06


def test_the_mean_range_of_brownian_motion():
    model = HIGH.replace(track={"high": sp.Max(), "low": sp.Min()}, terminal_reward=lambda high, low: high - low)
    assert_mean(model.evaluate_returns(), math.sqrt(8 / math.pi))


@pytest.mark.parametrize("solver", [sp.MonteCarlo(), sp.HJB()], ids=repr)
@pytest.mark.verify
def test_a_running_reward_and_an_ending_may_read_it(solver):
    running = HIGH.replace(reward=lambda high: high, terminal_reward=None).evaluate_returns(solver=solver, tol=0.03)
    assert_mean(running, math.sqrt(2 / math.pi) * 2 / 3)
    # The maximum at the first drawdown of 1 is exponential (Taylor, 1975).
    wall = sp.Absorb(where=lambda x, high: high - x - 1, reward=lambda high: high)
    model = sp.Model(x0=0.0, diffusion=1.0, discount_rate=1e-4, track=HIGH.track, boundaries=[wall])
    assert sp.distance(model.evaluate_returns(solver=solver, tol=0.05), stats.expon()) < 0.1


def test_the_equation_prices_the_lookback_with_no_false_atom():
    returns = lookback.evaluate_returns(solver=sp.HJB(), tol=0.02)
    assert_mean(returns, exact.PRICES["lookback"]())
    assert not len(returns.atoms()[0])


@pytest.mark.verify
def test_the_grids_order_with_an_extreme():
    nodes = np.array([16, 32, 64])
    model = HIGH.replace(track={"low": sp.Min()}, terminal_reward=lambda low: jnp.exp(low))
    runs = [model.evaluate_returns(solver=sp.HJB(nodes=count, cells=8, steps=64), tol=1) for count in nodes]
    biases = [abs(run.mean() - 2 * math.exp(0.5) * stats.norm.cdf(-1)) for run in runs]
    assert -np.polyfit(np.log(nodes), np.log(biases), 1)[0] > 1.7


@pytest.mark.verify
def test_jumps_and_updates_count_and_an_update_may_reset_it():
    events = [sp.At([0.5], reward=lambda high: high, update={"high": 0.0, "x": 0.0})]
    assert_mean(HIGH.replace(events=events).evaluate_returns(solver=sp.MonteCarlo()), 2 / math.sqrt(math.pi))
    spike = [sp.At([0.5], update=7.0), sp.At([0.5], update=0.0)]
    assert HIGH.replace(events=spike, diffusion=0.0).evaluate_returns().mean() == 7
    assert HIGH.replace(events=spike, diffusion=0.0, boundaries=[sp.Reflect(above=1.0)]).evaluate_returns().mean() == 1
    counter = HIGH.replace(diffusion=0.0, jumps=[sp.Jumps(2.0, size=1.0)])
    assert sp.distance(counter.evaluate_returns(tol=0.02), stats.poisson(2)) < 0.04


@pytest.mark.verify
def test_the_lookbacks_delta_and_vega():
    def price(s, sigma):
        model = lookback.replace(params={"sigma": sigma})
        return model.evaluate_returns({"s": s}, solver=sp.MonteCarlo(paths=2**15, steps=128)).mean()

    def closed(sigma):
        return exact.lookback_put(s0=100, rate=0.05, sigma=sigma, T=1)

    slopes = closed(0.25) / 100, (closed(0.251) - closed(0.249)) / 0.002
    np.testing.assert_allclose(jax.jit(jax.grad(price, (0, 1)))(100.0, 0.25), slopes, rtol=0.01)


@pytest.mark.verify
def test_a_field_starts_the_extreme_afresh_and_results_are_saved(tmp_path):
    HIGH.solve(over=(-0.5, 0.5), tol=0.1).save(tmp_path / "field.nc")
    assert sp.distance(sp.load(tmp_path / "field.nc")(0.3, t=0.5), stats.halfnorm(0.3, 0.5**0.5)) < 0.1
    HIGH.evaluate_returns([0.0, 1.0], solver=TWO_STEPS).save(tmp_path / "returns.nc")
    loaded = sp.load(tmp_path / "returns.nc")
    assert loaded.mean() == pytest.approx(np.array([0, 1]) + math.sqrt(2 / math.pi), abs=0.02)
    assert loaded.to_arviz().posterior["start"].values.tolist() == [0, 1]


def test_an_environment_observes_it():
    env = HIGH.to_gymnasium(0.5)
    assert env.reset(seed=0, options={"x0": 2.0})[0].tolist() == [2, 2, 0]
    highs = []
    for _ in range(500):
        env.reset()
        env.step(0)
        observation, reward, *_ = env.step(0)
        highs.append(reward)
        assert observation[0] <= observation[1] == pytest.approx(reward)
    assert stats.kstest(highs, "halfnorm").pvalue > 0.01


@pytest.mark.verify
def test_the_best_policy_reads_it():
    model = HIGH.replace(drift=lambda action: action, terminal_reward=lambda high: -high, actions=[-1.0, 1.0])
    best = model.optimize_policy(effort=0.6)
    assert best.policy(0.0, 0.5, high=0.1) == -1
    with pytest.raises(ValueError, match="high"):
        best.policy(0.0)
    mean = integrate.quad(lambda m: stats.norm.sf(m + 1) + math.exp(-2 * m) * stats.norm.sf(m - 1), 0, 20)[0]
    assert_mean(best.evaluate_returns(solver=sp.MonteCarlo(), tol=0.02), -mean)
    assert best.policy.plot().axes[0].get_ylabel() == "high"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"track": {"x": sp.Max()}}, "clashes with the state"),
        ({"params": {"high": 1.0}}, "clashes with a key of params"),
        ({"track": {"high": max}}, "track must be a dict"),
        ({"x0": [0.0, 0.0]}, r"track\['high'\]: of= must pick one of 2"),
        ({"track": {"high": sp.Max("y")}}, "names 'y'"),
        ({"track": {"high": sp.Max(lambda high: high)}}, "asks for 'high'.*listed before"),
        ({"boundaries": [sp.Reflect(below=lambda high: high - 1)]}, "nothing in track"),
    ],
)
def test_a_bad_track_is_named(changes, message):
    with pytest.raises(sp.ModelError, match=message):
        HIGH.replace(**changes)


def test_what_cannot_take_it_says_so():
    for kind in (sp.SketchDP, sp.JKO, sp.NeuralQuantiles):
        with pytest.raises(sp.SolverError, match=r"track.*These can: sp.MonteCarlo\(\), sp.HJB\(\)\."):
            HIGH.evaluate_returns(solver=kind())
    with pytest.raises(sp.SolverError, match=r"counting the running extremes.*sp.MonteCarlo"):
        HIGH.replace(track={"high": sp.Max(), "low": sp.Min()}).evaluate_returns(solver=sp.HJB())
    with pytest.raises(sp.ModelError, match="track"):
        HIGH.replace(drift=lambda high: high).generator(lambda x: x)
    assert HIGH.generator(lambda x: x**2)(0.3) == 1
