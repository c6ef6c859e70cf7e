"""Switches and pulses in time, which the fine and the coarse run could both miss."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.distributions import Normal, Uniform
from scipy import integrate, stats

import sdeprob as sp
from sdeprob.problem.build import build_problem
from sdeprob.problem.time.timeline import find_timeline

BM = {"x0": 0.0, "diffusion": 1.0}
OU = {"x0": 1.0, "drift": lambda x: -x, "diffusion": 0.5}
END = {"terminal_reward": lambda x: x}
DAY = 1 / 365


def day(t):
    return (t > 0.3) & (t < 0.3 + DAY)


def ou_integral(T, shift):
    variance = 0.25 * (T + 2 * math.expm1(-T) - math.expm1(-2 * T) / 2)
    return stats.norm(shift - math.expm1(-T), math.sqrt(variance))


def poisson_mixture():
    counts = stats.poisson(1).ppf((np.arange(400) + 0.5) / 400)
    return np.add.outer(3 * counts, stats.norm.ppf((np.arange(400) + 0.5) / 400)).ravel()


def hit_within_the_window():
    """Returns the mean of a payment of 10 if the motion is above 0 within half a day of t = 1, or else of its end."""

    def value(x):
        hits = 2 * stats.norm.cdf(x / math.sqrt(DAY))
        return stats.norm.pdf(x, 0, math.sqrt(1 - DAY / 2)) * (10 * hits + x)

    return 5 + integrate.quad(value, -8, 0, points=[-0.3])[0]


# Each has the model's arguments, and its law or its mean.
ROWS = {
    "a tariff": (
        {"x0": 0.0, "diffusion": 0.1, "horizon": 24.0, "reward": lambda t: jnp.where((t >= 16) & (t < 20), 1.0, 0.0)}
        | END,
        stats.norm(4, 0.1 * 24**0.5),
    ),
    "a season": (OU | {"horizon": 1.0, "reward": lambda x, t: x + ((t > 2 / 12) & (t < 5 / 12))}, ou_integral(1, 0.25)),
    "a period": (OU | {"horizon": 64.0, "reward": lambda x, t: x + (t % 1 < 0.3)}, ou_integral(64, 19.2)),
    "a drift": (
        {"x0": 0.0, "diffusion": 0.5, "horizon": 2.0, "drift": lambda t: jnp.where((t > 1) & (t < 1.1), 10.0, 0.0)}
        | END,
        stats.norm(1, 0.5**0.5),
    ),
    "one day": (OU | {"horizon": 1.0, "reward": lambda x, t: x + 365 * day(t)}, ou_integral(1, 1)),
    "a rate of jumps": (
        BM | END | {"horizon": 1.0, "jumps": [sp.Jumps(lambda t: 365 * day(t), size=3.0)]},
        poisson_mixture(),
    ),
    "a diffusion": (
        END | {"x0": 0.0, "horizon": 0.25, "diffusion": lambda t: jnp.where(jnp.floor(252 * t) == 40, 1.0, 0.2)},
        stats.norm(0, math.sqrt((1 + 62 * 0.04) / 252)),
    ),
    "a level that drops": (
        BM
        | {"reward": 1.0, "horizon": 1.0}
        | {"boundaries": [sp.Absorb(above=lambda t: jnp.where((t > 0.31) & (t < 0.31 + DAY), -9.0, 1.0))]},
        np.minimum(stats.levy.ppf((np.arange(20_000) + 0.5) / 20_000), 0.31),
    ),
    "a region": (
        BM
        | END
        | {"horizon": 3.0}
        | {"boundaries": [sp.Absorb(where=lambda x, t: jnp.where(abs(t - 1) < DAY / 2, x, -1.0), reward=10.0)]},
        hit_within_the_window(),
    ),
    "an age": (
        {"x0": {"x": 1.0, "age": 0.0}, "drift": lambda x: {"x": -x, "age": 1.0}, "diffusion": {"x": 0.5}}
        | {"reward": lambda x, age: x + 1e3 * (age > 12), "discount_rate": 0.5},
        stats.norm(2 / 3 + 2e3 * math.exp(-6), 1 / 3),
    ),
    "a bridge": (
        BM | {"drift": lambda x, t: -x / (1 - t), "reward": lambda x: x, "horizon": 1.0},
        stats.norm(0, 12**-0.5),
    ),
    "a pulse": (
        OU | {"horizon": 1.0, "reward": lambda x, t: x + jax.scipy.stats.norm.pdf(t, 0.377, 2e-4)},
        ou_integral(1, 1),
    ),
    "a pulse between the times of the scan": (
        OU | {"horizon": 1.0, "reward": lambda x, t: x + jax.scipy.stats.norm.pdf(t, 0.377, 1e-7)},
        ou_integral(1, 1),
    ),
    "such a pulse on the edge of a cell": (
        OU | {"horizon": 1.0, "reward": lambda x, t: x + 5e5 / jnp.cosh(1e6 * (t - 0.5)) ** 2},
        ou_integral(1, 1),
    ),
    "a narrow window of two sigmoids": (
        OU
        | {
            "horizon": 1.0,
            "reward": lambda x, t: x + 5e5 * (jnp.tanh(1e7 * (t - 0.3)) - jnp.tanh(1e7 * (t - 0.300001))),
        },
        ou_integral(1, 1),
    ),
    "a discount": (
        BM | END | {"horizon": 1.0, "discount_rate": lambda t: 365 * day(t)},
        stats.norm(0, math.exp(-1)),
    ),
    "a reflecting level": (
        {"x0": 2.0, "diffusion": 0.1, "horizon": 1.0}
        | {"boundaries": [sp.Reflect(above=lambda t: jnp.where(day(t), 1.0, 9.0), reward=1.0)]},
        1 + 0.1 * math.sqrt(2 * DAY / math.pi),
    ),
}


def miss(returns, truth):
    if isinstance(truth, float):
        return abs(returns.mean() - truth) / returns.expect(lambda z: abs(z - returns.quantile(0.5)))
    return sp.distance(returns, truth)


@pytest.mark.parametrize("name", ROWS)
def test_the_default_call_is_right(name):
    arguments, truth = ROWS[name]
    assert miss(sp.Model(**arguments).evaluate_returns(), truth) < 0.02


@pytest.mark.parametrize("name", ["a season", "one day", "a level that drops", "a pulse"])
def test_the_equation_is_right(name):
    arguments, truth = ROWS[name]
    assert miss(sp.Model(**arguments).evaluate_returns(solver=sp.HJB(), tol=0.02), truth) < 0.04


@pytest.mark.verify
@pytest.mark.parametrize("kind", [sp.HJB, sp.SketchDP, sp.JKO, sp.SVGD, sp.Langevin, sp.NeuralQuantiles])
@pytest.mark.parametrize("name", ["a drift", "one day", "a diffusion", "a region", "a pulse", "a discount"])
def test_every_solver_follows_them(name, kind):
    arguments, truth = ROWS[name]
    tol = 0.1 if kind is sp.NeuralQuantiles else 0.05
    solver = kind(form="transitions") if kind in (sp.JKO, sp.SVGD, sp.Langevin) else kind()
    assert miss(sp.Model(**arguments).evaluate_returns(solver=solver, tol=tol, budget=60), truth) < 2 * tol


SHAPES = {
    "a comparison": (lambda t: (t > 0.2) & (t <= 0.2 + 1e-7), [0.2, 0.2 + 1e-7]),
    "a distance": (lambda t: abs(t - 0.6) < 1e-8, [0.6 - 1e-8, 0.6, 0.6 + 1e-8]),
    "a square": (lambda t: (t - 0.4) ** 2 < 1e-14, [0.4 - 1e-7, 0.4 + 1e-7]),
    "a period": (lambda t: t % 0.4 < 1e-7, [1e-7, 0.4, 0.4 + 1e-7, 0.8, 0.8 + 1e-7]),
    "a rounding": (lambda t: jnp.round(2 * t), [0.25, 0.75]),
    "a table": (lambda t: jnp.array([1.0, 5.0, 2.0, 2.5])[(3 * t).astype(int)], [1 / 3, 2 / 3]),
    "a search": (lambda t: jnp.searchsorted(jnp.array([0.1, 0.15]), t), [0.1, 0.15]),
    "a line": (lambda t: jnp.interp(t, np.array([0.5, 0.50001, 0.50002]), np.eye(3)[1]), [0.5, 0.50001, 0.50002]),
    "a clip": (lambda t: jnp.clip(t, 0.3, 0.7), [0.3, 0.7]),
    "a branch": (lambda t: jax.lax.cond(t > 0.5, lambda: 1.0 * (t < 0.9), lambda: 2.0), [0.5, 0.9]),
    "a compiled function": (jax.jit(lambda t: jnp.sign(t - 0.123)), [0.123]),
    "a smooth curve": (lambda t: jnp.exp(t) + t**2, []),
}


def timeline(reward, horizon=1.0, **rest):
    with jax.enable_x64(True):
        return find_timeline(build_problem(sp.Model(**BM, reward=reward, **rest)), horizon, np.zeros((1, 1)))


@pytest.mark.parametrize("name", SHAPES)
def test_each_switch_is_found_to_rounding_even_where_the_start_hides_it(name):
    shape, switches = SHAPES[name]
    np.testing.assert_allclose(timeline(lambda x, t: shape(t) * (x > 50)).times, [0, *switches, 1], atol=1e-11)


def test_a_long_table_costs_steps_only_where_it_is_rough():
    knots = np.linspace(0, 1, 5001)
    smooth, spiked = (
        timeline(lambda t, table: jnp.interp(t, knots, table), params={"table": np.sin(2 * knots) + spike})
        for spike in (0, np.arange(5001) == 1234)
    )
    assert smooth.pieces < 10
    assert spiked.pieces < 50 and abs(spiked.times[:, None] - knots[1233:1236]).min(0).max() < 1e-11


@pytest.mark.parametrize("solver", [sp.MonteCarlo(), sp.HJB()], ids=repr)
@pytest.mark.parametrize(
    "reward", [lambda x, t: x + (t % 1e-6 < 3e-7), lambda x, t: x + 1 / (1 - t)], ids=["too many", "a pole"]
)
@pytest.mark.verify
def test_what_cannot_be_resolved_is_unconverged(reward, solver):
    with pytest.warns(sp.AccuracyWarning):
        assert not sp.Model(**BM, reward=reward, horizon=1.0).evaluate_returns(solver=solver, budget=1).converged


def test_the_order_is_two_across_switches():
    model = sp.Model(x0=1.0, drift=lambda x, t: jnp.where(t % 0.5 < 0.17, 3 * x, -x), horizon=1.0, **END)
    steps = np.array([64, 128, 256, 512])
    runs = [model.evaluate_returns(solver=sp.MonteCarlo(steps=count), tol=1) for count in steps]
    biases = [abs(run.mean() - math.exp(3 * 0.34 - 0.66)) for run in runs]
    assert -np.polyfit(np.log(steps), np.log(biases), 1)[0] == pytest.approx(2, abs=0.15)


def test_simulate_and_exit_times_follow_them():
    states = sp.Model(**ROWS["a drift"][0]).simulate([1.05, 2.0], paths=20_000).states
    assert states.mean(0) == pytest.approx([0.5, 1], abs=4 * 0.71 / 20_000**0.5)
    ends = sp.Model(**ROWS["a level that drops"][0]).exit_times(tol=0.03)
    assert ends.probability("horizon") == 0
    assert ends["boundaries[0]"].quantile(0.5) == pytest.approx(0.31, abs=1e-9)


@pytest.mark.verify
def test_a_late_switch_is_waited_for_with_no_discount():
    walls = [sp.Absorb(above=0.5, name="up"), sp.Absorb(below=lambda t: jnp.where(t > 300, 0.4, -1e9), name="late")]
    ends = sp.Model(**BM, drift=-1.0, boundaries=walls).exit_times(tol=0.05)
    assert abs(ends.probability("late") + math.expm1(-1)) < ends.probability_error("late") < 0.05


def test_each_start_has_its_own_age():
    returns = sp.Model(**ROWS["an age"][0]).evaluate_returns({"x": 1.0, "age": np.array([0.0, 0.77, 3.3])}, tol=0.02)
    assert returns.mean() == pytest.approx(2 / 3 + 2e3 * np.exp(-(12 - np.array([0, 0.77, 3.3])) / 2), abs=0.01)


AGED = {"x0": {"x": 0.0, "age": 0.0}, "drift": {"age": 1.0}, "diffusion": {"x": 1.0}, "horizon": 10.0} | END


def test_an_age_is_followed_after_a_reset():
    window = {"reward": lambda age: jnp.where((age > 5) & (age < 5.02), 50.0, 0.0)}
    model = sp.Model(**AGED, **window, events=[sp.At([3.7], update={"age": 0.0})])
    assert sp.distance(model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.02), stats.norm(1, 10**0.5)) < 0.04


def test_a_grid_says_that_it_misses_a_short_window_in_an_age():
    model = sp.Model(**AGED, reward=lambda age: jnp.where((age > 5) & (age < 5.02), 500.0, 0.0))
    with pytest.warns(sp.AccuracyWarning, match="an age.*MonteCarlo"):
        assert not model.evaluate_returns(solver=sp.HJB(), tol=0.05).converged


@pytest.mark.verify
def test_a_field_keeps_what_its_solver_could_not_resolve():
    with pytest.warns(sp.AccuracyWarning, match="pole"):
        field = sp.Model(**BM, reward=lambda x, t: x + 1 / (1 - t), horizon=1.0).solve(sp.HJB(), over=(-1, 1), tol=0.1)
    assert not field(0.0).converged


@pytest.mark.verify
def test_the_gradient_in_the_place_of_a_pulse():
    def returns(centre, solver):
        pulse = {
            "reward": lambda t, centre: t * jax.scipy.stats.norm.pdf(t, centre, 0.01),
            "params": {"centre": centre},
        }
        return sp.Model(**BM, **END, **pulse, horizon=1.0).evaluate_returns(solver=solver)

    solver = returns(0.4, sp.MonteCarlo()).solver
    assert jax.grad(lambda centre: returns(centre, solver).mean())(0.4) == pytest.approx(1, abs=0.005)


@pytest.mark.verify
def test_the_state_may_hold_or_shift_the_time_of_a_window():
    held = sp.Model(
        x0={"x": 0.0, "due": 0.3},
        diffusion={"x": 1.0},
        reward=lambda t, due: 365 * ((t > due) & (t < due + DAY)),
        horizon=1.0,
        **END,
    )
    starts = {"x": 0.0, "due": np.linspace(0.1, 0.8, 9)}
    assert sp.distance(held.evaluate_returns(starts, solver=sp.MonteCarlo(), tol=0.02), stats.norm(1, 1)).max() < 0.04
    shifted = sp.Model(**BM, **END, horizon=1.0, reward=lambda x, t: 365 * day(t - 1e-4 * x))
    assert sp.distance(shifted.evaluate_returns(solver=sp.MonteCarlo(), tol=0.03), stats.norm(1, 1)) < 0.06


@pytest.mark.verify
def test_a_window_that_a_prior_moves_is_right_or_unconverged():
    window = {
        "reward": lambda t, begin: 365 * ((t > begin) & (t < begin + DAY)),
        "params": {"begin": Uniform(0.2, 0.8)},
    }
    with warnings.catch_warnings(action="ignore", category=sp.AccuracyWarning):
        returns = sp.Model(**BM, **END, **window, horizon=1.0).evaluate_returns(tol=0.05, budget=3)
    assert sp.distance(returns, stats.norm(1, 1)) < 2 * returns.error


WINDOW = sp.Model(
    **OU,
    horizon=1.0,
    reward=lambda x, t, begin, height: height * x * ((t > begin) & (t < begin + DAY)),
    params={"begin": 0.3, "height": 365.0},
)
SIZES = sp.MonteCarlo(paths=2048, steps=32)


def window_mean(x0=1.0, **params):
    return WINDOW.replace(params=params).evaluate_returns(x0, solver=SIZES).mean()


@pytest.mark.verify
def test_under_jit_and_vmap_a_traced_number_may_move_the_window():
    begins = jnp.array([0.1, 0.3, 0.77])
    means = jax.jit(jax.vmap(lambda begin: window_mean(begin=begin)))(begins)
    np.testing.assert_allclose(means, np.exp(-begins - DAY / 2), rtol=0.005)


@pytest.mark.verify
def test_a_gradient_passes_a_switch_unless_it_would_move_it():
    slopes = jax.jit(jax.grad(lambda x0, height: window_mean(x0, height=height), (0, 1)))(1.0, 365.0)
    np.testing.assert_allclose(slopes, np.array([1, DAY]) * math.exp(-0.3 - DAY / 2), rtol=0.005)
    with pytest.raises(sp.SolverError, match="moves the time of a switch"):
        jax.grad(lambda begin: window_mean(begin=begin))(0.3)


@pytest.mark.verify
def test_the_gradient_in_the_horizon_keeps_a_switch_in_place():
    def mean(horizon):
        model = sp.Model(x0=0.0, reward=lambda t: 10 * (t < 0.3) + t, horizon=horizon)
        return model.evaluate_returns(solver=sp.MonteCarlo(steps=8)).mean()

    assert jax.value_and_grad(mean)(2.0) == pytest.approx((5, 2), rel=1e-4)


@pytest.mark.verify
def test_a_field_follows_a_window():
    field = sp.Model(**BM, **END, horizon=1.0, reward=lambda t: 365 * day(t)).solve(over=(-1, 1), tol=0.03)
    for t, left in ((0.1, 1), (0.3 + DAY / 4, 0.75), (0.31, 0)):
        assert sp.distance(field(0.2, t), stats.norm(0.2 + left, math.sqrt(1 - t))) < 0.03


def test_an_environment_pays_a_window_within_a_step():
    env = sp.Model(x0=0.0, horizon=1.0, reward=lambda t: 365 * day(t)).to_gymnasium(0.25)
    env.reset()
    assert [env.step(0)[1] for _ in range(4)] == pytest.approx([0, 1, 0, 0], abs=1e-8)


@pytest.mark.verify
def test_the_best_policy_works_up_to_a_window_and_no_longer():
    model = sp.Model(
        x0=0.0,
        drift=lambda action: action,
        diffusion=0.3,
        reward=lambda x, t, action: 365 * day(t) * x - action**2 / 2,
        horizon=1.0,
        actions=sp.Interval(-3.0, 3.0),
    )
    best = model.optimize_policy(effort=0.3)
    assert best.policy(0.0, np.array([0.1, 0.299, 0.31, 0.9])) == pytest.approx([1, 1, 0, 0], abs=0.02)
    assert best.evaluate_returns(tol=0.02).mean() == pytest.approx(0.15 + DAY / 6, abs=0.003)


@pytest.mark.verify
def test_fit_integrates_a_window_within_each_gap():
    states = np.r_[0, np.cumsum(np.random.default_rng(0).normal(0.3 * 2, 0.1, 200))]
    drift = {"drift": lambda t, a: jnp.where(t % 1 < 0.3, a, 0.0), "params": {"a": Normal(0.0, 10.0)}}
    fit = sp.Model(x0=0.0, diffusion=0.1, **drift).fit(states, np.arange(201), chains=2)
    draws = fit.model.params["a"].values
    spread = 0.1 * 200**0.5 / 60
    assert abs(draws.mean() - states[-1] / 60) < 0.25 * spread  # five standard errors of 400 effective draws
    assert draws.std() == pytest.approx(spread, rel=0.2)


def random_calendar(seed, diffusion):
    """Returns a model with a window, a period, two tables, a pulse and four dates, and the law of its return."""
    uniform = np.random.default_rng(seed).uniform
    begin = uniform(0, 0.9)
    width = 10 ** uniform(-6, -1)
    period = uniform(0.07, 0.6)
    duty = uniform(0.01, 0.9)
    table = uniform(-3, 3, 7)
    knots = uniform(0.001, 0.2, 5).cumsum()
    dates = uniform(-0.25, 1.25, 4)
    params = {"begin": begin, "width": width, "period": period, "duty": duty, "table": table, "knots": knots}
    params |= {"centre": uniform(0.05, 0.95), "sharpness": 10 ** uniform(-3.6, -2)}

    def drift(t, begin, width, period, duty, table):
        return ((t >= begin) & (t < begin + width)) / width + (t % period < duty * period) + table[(7 * t).astype(int)]

    def reward(t, knots, table, centre, sharpness):
        return jnp.interp(t, knots, table[:5]) + jax.scipy.stats.norm.pdf(t, centre, sharpness)

    parts = {"drift": drift, "reward": reward, "events": [sp.At(dates, reward=np.arange(4.0))], "params": params}
    cycles, rest = divmod(1, period)
    edges = np.r_[0, knots, 1]
    mean = 2 + cycles * duty * period + min(rest, duty * period) + table.mean()
    mean += np.arange(4) @ ((dates > 0) & (dates <= 1)) + np.trapezoid(np.interp(edges, knots, table[:5]), edges)
    return sp.Model(x0=0.0, diffusion=diffusion, horizon=1.0, **parts, **END), stats.norm(mean, diffusion)


@settings(max_examples=15)
@given(st.integers(0, 2**32))
@pytest.mark.verify
def test_random_windows_tables_and_dates_have_their_known_law(seed):
    model, law = random_calendar(seed, 0.2)
    assert sp.distance(model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.03), law) < 0.06


@pytest.mark.verify
@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
@pytest.mark.parametrize(("solver", "diffusion", "count"), [(sp.MonteCarlo(), 0.2, 40), (sp.HJB(), 1.0, 4)], ids=repr)
def test_none_of_many_calendars_is_converged_and_wrong(solver, diffusion, count):
    cases = [random_calendar(seed, diffusion) for seed in range(count)]
    results = [(model.evaluate_returns(solver=solver, tol=0.03), law) for model, law in cases]
    misses = [sp.distance(returns, law) for returns, law in results if returns.converged]
    assert len(misses) >= 0.75 * count and max(misses) < 0.06
