"""Outcomes that no ordinary path meets: default calls find them, and put them in the law or say that they could not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpyro.distributions import Categorical, LogNormal, MixtureSameFamily, Normal
from scipy import integrate, special, stats

import sdeprob as sp
from sdeprob.solvers.monte_carlo.estimator import PathEstimator
from sdeprob.solvers.monte_carlo.steering.paths import SteeredPaths
from tests.exact import options
from tests.exact.hidden import FAMILIES, random_model
from tests.sweeps import swept

BROWNIAN = {"x0": 0.0, "diffusion": 1.0, "horizon": 1.0}
END = {**BROWNIAN, "terminal_reward": lambda x: x}
COUNTED = {**END, "x0": {"x": 0.0, "n": 0.0}, "diffusion": {"x": 1.0}}
FAR_DIGITAL = {**BROWNIAN, "terminal_reward": lambda x: x + 1e6 * (x > 5)}


def tranche(z):
    return 1e6 * jnp.maximum(norm.cdf((0.45 * z - 2.326) / 0.893) - 0.3, 0)


def mean_of_the_tranche():
    def weighted(z):
        return 1e6 * (stats.norm.cdf((0.45 * z - 2.326) / 0.893) - 0.3) * stats.norm.pdf(z)

    return integrate.quad(weighted, (0.893 * stats.norm.ppf(0.3) + 2.326) / 0.45, np.inf)[0]


def mixture(x):
    return MixtureSameFamily(Categorical(np.array([0.5, 1e-6, 0.5 - 1e-6])), Normal(jnp.array([x, -1e6, x])))


DEDUCTIBLE = sp.Jumps(1.0, LogNormal(), on="n", reward=lambda size: -1e4 * jnp.maximum(size - 100, 0))

# Each has the model's arguments and its mean.
HIDDEN = {
    "a senior tranche": (
        {"x0": 0.0, "horizon": 1.0, "params": {"z": Normal()}, "terminal_reward": tranche},
        mean_of_the_tranche(),
    ),
    "a large deductible": (
        {**COUNTED, "jumps": [DEDUCTIBLE]},
        -1e4 * (np.exp(0.5) * stats.norm.sf(np.log(100) - 1) - 100 * stats.norm.sf(np.log(100))),
    ),
    "a basket's crash": (
        {**BROWNIAN, "x0": np.zeros(30), "correlation": 0.3}
        | {"terminal_reward": lambda x: x.mean() - 1e5 * (x.mean() < -2.5)},
        -1e5 * stats.norm.cdf(-2.5 / np.sqrt(0.3 + 0.7 / 30)),
    ),
    "a second default": (
        {**COUNTED, "terminal_reward": lambda x, n: x - 1e5 * (n >= 2), "jumps": [sp.Jumps(0.002, 1.0, on="n")]},
        -1e5 * stats.poisson.sf(1, 0.002),
    ),
    "a mixture from a function": ({**BROWNIAN, "terminal_reward": mixture}, -1.0),
    "a high power": (
        {**BROWNIAN, "terminal_reward": lambda x: x - 0.04 * x**32 / float(special.factorial2(31))},
        -0.04,
    ),
    "a hyperbolic cosine": (
        {**BROWNIAN, "terminal_reward": lambda x: x - 0.04 * np.exp(-12.5) * jnp.cosh(5 * x)},
        -0.04,
    ),
    "a spike of a rational function": (
        {**BROWNIAN, "terminal_reward": lambda x: x + 1e3 / (1e-4 + (x - 5) ** 2) - 1e3 / (1 + (x - 5) ** 2)},
        1e3 * np.pi * (100 * special.voigt_profile(5, 1, 0.01) - special.voigt_profile(5, 1, 1)),
    ),
    "a function of JAX's as it is": (
        {**BROWNIAN, "x0": -5.0, "terminal_reward": jax.nn.relu},
        stats.norm.pdf(5) - 5 * stats.norm.sf(5),
    ),
    "a narrow window": (
        {**BROWNIAN, "terminal_reward": lambda x: ((x > 0.3) & (x < 0.300001)) / (1e-6 * stats.norm.pdf(0.3))},
        1.0,
    ),
    # The age passes 12 at a time whose discount factor has the mean exp(-12 (√(1 + 2 β σ²) - 1) / σ²).
    "a late reward": (
        {
            "x0": {"x": 1.0, "age": 0.0},
            "drift": lambda x: {"x": -x, "age": 1.0},
            "diffusion": {"x": 0.5, "age": 0.01},
            "reward": lambda x, age: x + 1e3 * (age > 12),
            "discount_rate": 0.5,
        },
        2 / 3 + 2e3 * np.exp(-12 * (np.sqrt(1 + 1e-4) - 1) / 1e-4) / np.sqrt(1 + 1e-4),
    ),
}


def assert_right(returns, mean):
    value, bar = np.ravel(returns.summary().to_numpy())[:2]
    assert returns.converged
    assert abs(value - mean) <= bar < 0.06 * max(abs(mean), 1)


@pytest.mark.parametrize("name", swept(HIDDEN, quick=["a senior tranche", "a basket's crash", "a second default"]))
def test_a_default_call_has_the_outcome_in_its_law(name):
    arguments, mean = HIDDEN[name]
    assert_right(sp.Model(**arguments).evaluate_returns(), mean)


@pytest.mark.verify
@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
@pytest.mark.parametrize("number", range(len(FAMILIES)))
def test_a_model_drawn_at_random_is_right(number):
    model, mean, _ = random_model(number)
    returns = model.evaluate_returns(tol=0.04)
    value, bar = returns.summary().loc["mean"]
    assert abs(value - mean) <= bar


def test_the_whole_law_is_right_and_its_error_falls_with_tol():
    """The body must give up just the mass that the tail takes, which the mean alone would hardly show."""
    model = sp.Model(**FAR_DIGITAL)
    for tol in (0.04, 0.01):
        returns = model.evaluate_returns(solver=sp.MonteCarlo(), tol=tol)
        levels = (np.arange(10**5) + 0.5) / 10**5
        of_the_body = np.abs(returns.quantile(levels) - stats.norm.ppf(levels)).mean()
        of_the_tail = 1e6 * abs(returns.sf(100.0) - stats.norm.sf(5))
        assert (of_the_body + of_the_tail) / (0.8 + 0.29) < 1.5 * returns.error <= 1.5 * tol


@pytest.mark.verify
def test_bars_cover_over_seeds():
    """Each bar has three standard errors, so two misses of twenty have a chance of about 0.001."""
    model = sp.Model(**FAR_DIGITAL)
    runs = [model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.04, seed=seed) for seed in range(20)]
    values, bars = np.transpose([run.summary().loc["mean"] for run in runs])
    errors = values - 1e6 * stats.norm.sf(5)
    assert (abs(errors) <= bars).sum() >= 19
    assert abs(errors.mean()) < 3 * errors.std() / len(runs) ** 0.5


def test_a_model_whose_branches_are_common_is_not_searched(monkeypatch):
    monkeypatch.setattr(SteeredPaths, "run", lambda *_: pytest.fail("it steered paths"))
    for terminal_reward in (lambda x: x**2, lambda x: jnp.maximum(x - 1, 0)):
        model = sp.Model(**BROWNIAN, terminal_reward=terminal_reward)
        assert model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.03).converged


def test_an_idle_clip_changes_nothing():
    plain, clipped = (
        sp.Model(**BROWNIAN, reward=reward).evaluate_returns(solver=sp.MonteCarlo(paths=8192, steps=32), tol=0.03)
        for reward in (lambda x: x, lambda x: jnp.clip(x, -5.5, 5.5))
    )
    assert clipped.converged
    assert sp.distance(clipped, plain) < 1e-9


def test_a_warning_points_to_the_users_line():
    with pytest.warns(sp.AccuracyWarning, match=r"terminal_reward, in test_steering.py:\d+"):
        returns = sp.Model(**FAR_DIGITAL).evaluate_returns(solver=sp.MonteCarlo(), tol=1e-4, budget=0.3)
    assert not returns.converged


@pytest.mark.verify
def test_an_outcome_that_matters_from_only_one_of_many_starts():
    """The far side is equally rare from every start, and pays only from one."""
    model = sp.Model(
        x0={"x": 0.0, "exposure": 0.0},
        diffusion={"x": 1.0},
        horizon=1.0,
        terminal_reward=lambda x, exposure: x + exposure * (x > 5),
    )
    exposure = np.where(np.arange(200) == 77, 1e6, 1.0)
    returns = model.evaluate_returns({"x": np.zeros(200), "exposure": exposure}, solver=sp.MonteCarlo(), tol=0.03)
    assert returns.converged.all()
    assert returns.mean() == pytest.approx(exposure * stats.norm.sf(5), abs=0.03)


def test_exit_times_measure_an_ending_that_no_ordinary_path_meets():
    endings = [
        sp.Absorb(below=-5.0, name="ruin"),
        sp.Absorb(above=1.0, name="goal"),
        sp.Absorb(below=-50.0, name="far"),
    ]
    exits = sp.Model(**BROWNIAN, boundaries=endings).exit_times()
    # The images of the start in both barriers give the chance of meeting the lower one first.
    exact = 2 * (stats.norm.sf(5) - stats.norm.sf(7))
    assert exits.converged
    assert abs(exits.probability("ruin") - exact) < exits.probability_error("ruin") < 0.11 * exact
    assert exits.probability("far") == 0
    assert sum(map(exits.probability, exits.names)) == pytest.approx(1)


def test_another_solver_is_checked():
    window = sp.Model(**HIDDEN["a narrow window"][0] | {"reward": lambda x: x})
    with pytest.warns(sp.AccuracyWarning):
        assert not window.evaluate_returns(solver=sp.HJB(), tol=0.03).converged


@pytest.mark.verify
def test_future_values_have_the_outcome():
    model = sp.Model(**END, jumps=[sp.Jumps(1e-5, size=-2e4)])
    assert_right(model.value_at([0.9]), -0.2)


@pytest.mark.verify
def test_nested_future_values_say_that_they_lack_it():
    with pytest.warns(sp.AccuracyWarning, match="leaves out an outcome"):
        assert not sp.Model(**HIDDEN["a basket's crash"][0]).value_at([0.9], tol=0.1).converged.any()


@pytest.mark.verify
def test_parts_have_an_outcome_that_the_total_lacks():
    claims = sp.Jumps(1e-5, reward={"gross": -1e5, "recovered": 1e5})
    returns = sp.Model(**BROWNIAN, jumps=[claims]).evaluate_returns()
    assert_right(returns.parts["gross"], -1.0)
    with pytest.warns(sp.AccuracyWarning, match="rare outcome of the part 'gross'"):
        table = returns.covariance()
    bars = table.attrs["error"]
    assert abs(table.gross.gross - 1e5) <= bars["gross"]["gross"] < 5e3
    assert abs(table.gross.recovered + 1e5) <= bars["gross"]["recovered"]


@pytest.mark.verify
def test_a_sensitivity_allows_for_the_outcome():
    arguments, _ = HIDDEN["a basket's crash"]
    model = sp.Model(
        **arguments | {"terminal_reward": lambda x, k: k * x.mean() ** 2 - 1e5 * (x.mean() < -2.5 * k)},
        params={"k": 1.0},
    )
    deviation = np.sqrt(0.3 + 0.7 / 30)
    exact = deviation**2 + 1e5 * 2.5 / deviation * stats.norm.pdf(2.5 / deviation)
    with pytest.warns(sp.AccuracyWarning):
        table = model.sensitivities("k", budget=2)
    assert abs(table.value["k"] - exact) <= table.error["k"]


@pytest.mark.parametrize("solver", [None, sp.MonteCarlo()])
def test_a_quantile_beside_an_atom_covers_the_doubt_in_its_mass(solver):
    """The atom at -3 has a mass of 0.04998, so the quantile is 7."""
    model = sp.Model(**BROWNIAN | {"x0": 1.645}, terminal_reward=lambda x: jnp.where(x > 0, 7.0, -3.0))
    options = {"solver": solver, "target": sp.Quantile(0.05), "atol": 0.1}
    if solver is None:
        returns = model.evaluate_returns(**options)
    else:
        with pytest.warns(sp.AccuracyWarning):
            returns = model.evaluate_returns(**options, budget=0.2)
    assert abs(returns.quantile(0.05) - 7) <= returns.error


@pytest.mark.verify
def test_a_far_target_in_many_dimensions_and_the_tail_on_the_way():
    deviation = np.sqrt(50 * (2 + 2 * np.expm1(-2) - np.expm1(-4) / 2))
    model = sp.Model(x0=np.zeros(50), drift=lambda x: -x, diffusion=1.0, reward=lambda x: x.sum(), horizon=2.0)
    level = deviation * stats.norm.isf(1e-10)
    returns = model.evaluate_returns(target=sp.Probability(above=level), rtol=0.05)
    assert returns.converged
    assert abs(returns.sf(level) - 1e-10) <= returns.error <= 0.053e-10

    estimate = returns._stored.select(0) if returns._stored.shape else returns._stored
    for chance in 10.0 ** -np.arange(3, 10):
        on_the_way = sp.Probability(above=deviation * stats.norm.isf(chance))
        bar = on_the_way._error_bar(estimate.law, estimate.bias, estimate.sample)
        assert abs(on_the_way._of(estimate.law) - chance) <= bar < 0.25 * chance


@pytest.mark.verify
def test_a_far_target_with_no_horizon():
    model = sp.Model(x0=np.zeros(16), drift=lambda x: -2 * x, diffusion=1.0, reward=lambda x: x.sum(), discount_rate=1)
    returns = model.evaluate_returns(target=sp.Probability(above=4.902), rtol=0.05)
    assert returns.converged
    assert abs(returns.sf(4.902) - stats.norm.sf(4.902 / np.sqrt(16 / 18))) <= returns.error


@pytest.mark.verify
def test_a_target_steers_a_prior_a_start_and_a_payment_together():
    model = sp.Model(
        **BROWNIAN | {"x0": Normal()}, params={"k": Normal()}, terminal_reward=lambda x, k: Normal(x + k, 1.0)
    )
    returns = model.evaluate_returns(target=sp.Probability(above=11.0), rtol=0.05)
    assert returns.converged
    assert abs(returns.sf(11.0) - stats.norm.sf(5.5)) <= returns.error


@pytest.mark.verify
def test_a_drift_that_stiffens_far_from_many_starts_is_no_rare_outcome():
    # The drift's rate is 0.1 at the first start and 1 at the outer ones, and far more where steered paths go.
    model = sp.Model(
        x0=0.0,
        drift=lambda x: -0.1 * x - 0.3 * x**3,
        diffusion=lambda x: 0.6 + 0.2 * jnp.tanh(x),
        reward=lambda x: x,
        discount_rate=0.6,
    )
    starts = np.r_[0.0, np.linspace(-1, 1, 11)]
    returns = model.evaluate_returns(starts, solver=sp.SketchDP(), tol=0.02)
    assert returns.converged.all()


def test_a_route_that_meets_little_of_a_common_outcome_raises_no_alarm():
    """The second of two jumps pays. Some routes meet that only far out, where it is small beside the whole."""
    model = sp.Model(
        x0=0.0,
        jumps=[sp.Jumps(lambda t, m: m * 0.003 * jnp.exp(0.09 * t), size=1.0)],
        boundaries=[sp.Absorb(above=1.0, reward=1e5)],
        events=[sp.At(np.arange(1, 20), reward=lambda p: -p)],
        discount_rate=0.03,
        horizon=20.0,
        params={"m": 1.0, "p": 600.0},
    )
    returns = model.evaluate_returns(solver=sp.MonteCarlo())
    hazard = 0.003 / 0.09 * np.expm1(0.09 * 20)
    assert returns.converged
    assert returns.sf(0.0) == pytest.approx(1 - (1 + hazard) * np.exp(-hazard), rel=0.03)


def test_a_barrier_goes_first_to_a_grid_whose_price_is_not_failed_by_the_tail_of_its_coarse_law(monkeypatch):
    monkeypatch.setattr(PathEstimator, "finer", lambda *_: pytest.fail("Monte Carlo was tried, and needs 10⁷ paths."))
    price = options.KNOCK_OUT.evaluate_returns(target=sp.Mean(), rtol=1e-3)
    assert price.converged
    assert price.mean() == pytest.approx(options.knock_out(), rel=1e-3)


@pytest.mark.verify
def test_a_grids_price_is_failed_by_an_outcome_that_it_misses():
    model = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x: 1 + x + 1e9 * (abs(x - 5) < 1e-4))
    with pytest.warns(sp.AccuracyWarning):
        assert not model.evaluate_returns(solver=sp.HJB(), target=sp.Mean(), rtol=0.01, budget=5).converged


def local_time(width):
    """The spike pays twice the local time at 0.3, and a grid passes over it."""
    return sp.Model(**BROWNIAN, reward=lambda x: x**2 + jnp.where(abs(x - 0.3) < width / 2, 2 / width, 0.0))


@pytest.mark.verify
@pytest.mark.parametrize("width", [1e-4, 3e-5, 1e-6, 1e-9])
def test_a_grid_is_failed_by_a_spike_that_steered_paths_meet_often_or_once(width):
    with pytest.warns(sp.AccuracyWarning):
        assert not local_time(width).evaluate_returns(solver=sp.HJB(), target=sp.Mean(), rtol=0.01, budget=3).converged


@pytest.mark.verify
@pytest.mark.parametrize("width", [1e-5, 3e-5])
def test_a_grid_does_not_replace_unconverged_paths_that_met_what_it_misses(width):
    exact = 0.5 + 2 * (2 * stats.norm.pdf(0.3) - 0.6 * stats.norm.sf(0.3))
    with pytest.warns(sp.AccuracyWarning):
        returns = local_time(width).evaluate_returns(budget=3)
    assert not returns.converged
    assert abs(returns.mean() - exact) < abs(0.5 - exact) / 2


@pytest.mark.verify
def test_ordinary_paths_alone_can_contradict_a_grid(monkeypatch):
    monkeypatch.setattr("sdeprob.solvers.choice.checked_against", lambda solution, *_: solution)
    with pytest.warns(sp.AccuracyWarning):
        returns = local_time(3e-5).evaluate_returns(budget=3)
    assert not returns.converged
