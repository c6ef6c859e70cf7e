"""Outcomes that no path saw, heavy tails, and what cut paths leave in a law."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Categorical, LogNormal, MixtureSameFamily, Normal, Pareto
from scipy import stats

import sdeprob as sp
from sdeprob.solvers.neural import training
from tests.sweeps import swept

END = {"x0": 0.0, "diffusion": 1.0, "horizon": 1.0, "terminal_reward": lambda x: x}
PAIR = {**END, "x0": {"x": 0.0, "on": 0.0}, "diffusion": {"x": 1.0}}
FEW = sp.MonteCarlo(paths=8192, steps=46)
DOUBLE_WELL = sp.Model(x0=-1.0, drift=lambda x: x - x**3, diffusion=0.45, reward=lambda x: x, discount_rate=0.1)

# Each has the model's arguments, and the mean, which comes from an outcome with a chance of about a millionth.
RARE = {
    "a rate that starts at 0": ({**END, "jumps": [sp.Jumps(lambda t: 2e-6 * t, reward=-1e6)]}, -1.0),
    "a rate after a switch, beside a common jump": (
        {**PAIR, "jumps": [sp.Jumps(2.0, 1.0, on="on"), sp.Jumps(lambda on: 1e-6 * (on == 1), reward=1e6)]},
        (1 - 3 * np.exp(-2)) / 2,
    ),
    "a reward in a window": ({**END, "jumps": [sp.Jumps(1e-5, reward=lambda t: 1e6 * (abs(t - 0.5) < 0.05))]}, 1.0),
    "a jump that matters later": (
        {**PAIR, "jumps": [sp.Jumps(1e-6, 1.0, on="on")], "events": [sp.At([0.5], reward=lambda on: 1e6 * on)]},
        0.5,
    ),
    "a mixture": (
        {
            **END,
            "reward": lambda x: x,
            "terminal_reward": MixtureSameFamily(Categorical(np.array([1 - 1e-6, 1e-6])), Normal(np.array([0, 1e6]))),
        },
        1.0,
    ),
    "a far digital": ({**END, "terminal_reward": lambda x: x + 1e6 * (x > 5)}, 1e6 * stats.norm.sf(5)),
    "a far, smooth wall": ({**END, "terminal_reward": lambda x: x - jnp.exp(5 * x - 12.5)}, -1.0),
}


def quietly(model, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sp.AccuracyWarning)
        return model.evaluate_returns(**options)


@pytest.mark.parametrize("name", swept(RARE, quick=["a rate after a switch, beside a common jump", "a far digital"]))
def test_an_outcome_that_no_path_saw_is_in_the_law(name):
    arguments, mean = RARE[name]
    returns = sp.Model(**arguments).evaluate_returns(solver=FEW, tol=0.05)
    value, bar = returns.summary().loc["mean"]
    assert abs(value - mean) < bar < 0.15 * (1 + abs(mean))


@pytest.mark.verify
def test_a_mean_that_rests_partly_on_chances_below_rounding_is_not_converged():
    model = sp.Model(**END | {"terminal_reward": lambda x: x - jnp.exp(6 * x - 18)})
    with pytest.warns(sp.AccuracyWarning, match="chances below 1e-14"):
        returns = model.evaluate_returns(solver=FEW, tol=0.05)
    assert returns.mean() == pytest.approx(-1, abs=0.1)


def test_a_grid_sees_a_large_reward_beyond_its_reach():
    model = sp.Model(x0=0.0, drift=lambda x: -x, diffusion=1.0, horizon=10.0, reward=lambda x: x + 1e7 * (x > 3.7))
    with pytest.warns(sp.AccuracyWarning, match="too rarely for a grid"):
        model.evaluate_returns(solver=sp.HJB(), tol=0.03)


def test_a_rare_outcome_that_does_not_matter_raises_no_alarm():
    assert (
        sp.Model(**END | {"terminal_reward": lambda x: x + 30 * (x > 5)})
        .evaluate_returns(solver=FEW, tol=0.02)
        .converged
    )


@pytest.mark.verify
def test_an_unseen_outcome_counts_under_jit():
    model = sp.Model(**RARE["a far digital"][0])
    assert jax.jit(lambda x0: model.evaluate_returns(x0, solver=FEW).error)(0.0) > 0.15


@pytest.mark.parametrize(
    "law",
    [stats.lognorm(1.5), stats.lognorm(3), stats.pareto(1.3), stats.pareto(1.5), stats.pareto(2.5), stats.norm()],
    ids=lambda law: f"{law.dist.name}{law.args}",
)
def test_error_bars_cover_heavy_tails(law):
    """Three plain standard errors cover the mean of the heavier ones in about two thirds of samples."""
    returns = sp.Returns.from_draws(law.rvs((100, 4096), random_state=0))
    table = returns.summary()
    for name, truth in (("mean", law.mean()), ("std", law.std())):
        value, bar = table.xs(name, level="statistic").to_numpy().T
        assert (abs(value - truth) <= bar).mean() >= 0.92
    value, bar = table.xs("mean", level="statistic").to_numpy().T
    assert law.args == (3,) or np.median(bar) < 12 * np.median(abs(value - law.mean()))


@pytest.mark.verify
@pytest.mark.parametrize(
    ("arguments", "mean"),
    [
        ({"diffusion": 3.0, "terminal_reward": lambda x: jnp.exp(x - 4.5)}, 1.0),
        ({"terminal_reward": Pareto(1.0, 1.5)}, 3.0),
    ],
    ids=["lognormal", "Pareto"],
)
def test_monte_carlo_covers_heavy_tails_over_seeds(arguments, mean):
    runs = [
        quietly(sp.Model(**END | arguments), solver=sp.MonteCarlo(), tol=0.1, budget=0.3, seed=seed)
        for seed in range(30)
    ]
    values, bars = np.transpose([run.summary().loc["mean"] for run in runs])
    assert (abs(values - mean) <= bars).sum() >= 28
    assert all(abs(run.mean() - mean) < 0.2 * mean for run in runs if run.converged)


@pytest.mark.verify
def test_a_grid_allows_for_the_tail_that_it_cuts_off():
    model = sp.Model(x0=0.0, jumps=[sp.Jumps(10.0, reward=LogNormal(0.0, 1.5))], discount_rate=0.03, horizon=1.0)
    value, bar = model.evaluate_returns(target=sp.Quantile(0.995), tol=0.05).summary().loc["std"]
    assert abs(value - np.sqrt(10 * np.exp(4.5) * -np.expm1(-0.06) / 0.06)) < bar < 3


@pytest.mark.parametrize("solver", swept([None, sp.MonteCarlo(), sp.HJB()], quick=[sp.MonteCarlo()]))
def test_an_infinite_mean_is_named(solver):
    model = sp.Model(x0=1.0, drift=lambda x: 0.1 * x, diffusion=lambda x: x / 2, reward=lambda x: x, discount_rate=0.05)
    with pytest.warns(sp.AccuracyWarning, match="mean (return )?may be infinite") as caught:
        model.evaluate_returns(solver=solver, budget=0.5)
    assert "Raise budget" not in str(caught[0].message)


@pytest.mark.verify
def test_cut_paths_are_unfinished_and_no_atom(tmp_path):
    parts = {"x0": 0.0, "diffusion": 1.0, "reward": 1.0, "discount_rate": 1.0, "boundaries": [sp.Absorb(above=1.5)]}
    returns = sp.Model(**parts, drift=lambda x: -x).evaluate_returns(solver=sp.MonteCarlo(), tol=0.03)
    returns.save(tmp_path / "law.nc")
    for one in (returns, sp.load(tmp_path / "law.nc")):
        assert not one.atoms()[0].size
        assert one.unfinished == pytest.approx(1 - one.cdf(1 - 1e-9), abs=0.01)
        assert one.unfinished > 0.2
    assert not returns.plot().axes[0].texts
    assert returns.pdf(1.0) < 1e6  # the true density grows without bound there, but the cut paths add no spike
    # Paths that drift away never end, with the chance 1 - exp(-2 * 1.5 * 1), and that is an atom.
    places, masses = (
        sp.Model(**parts, drift=lambda x: -1 + 0 * x).evaluate_returns(solver=sp.MonteCarlo(), tol=0.05).atoms()
    )
    assert (places, masses) == (pytest.approx([1]), pytest.approx([1 - np.exp(-3)], abs=0.01))


@pytest.mark.verify
def test_paths_that_have_yet_to_jump_are_no_atom():
    returns = sp.Model(x0=0.0, jumps=[sp.Jumps(0.2, reward=1.0)], discount_rate=1.0).evaluate_returns(
        solver=sp.MonteCarlo(), tol=0.05
    )
    assert not returns.atoms()[0].size


def test_rounding_to_float32_makes_no_atom():
    draws = np.random.default_rng(0).normal(1000, 1, 2000).astype(np.float32)
    assert len(np.unique(draws)) < len(draws)
    assert not sp.Returns.from_draws(draws).atoms()[0].size
    assert sp.Returns.from_draws(np.maximum(draws, 999)).atoms()[0].tolist() == [999]


def test_a_coarse_grid_leaves_no_spike_or_hole():
    """The densities are from half a million paths."""
    returns = DOUBLE_WELL.evaluate_returns(solver=sp.HJB(), tol=0.02)
    assert returns.pdf([-10.6, -10.55, -10.5]) == pytest.approx([0.013, 0.016, 0.022], abs=0.006)
    assert (np.diff(returns.pdf(np.linspace(-10.9, -9.5, 200))) > -1e-3).all()


@pytest.mark.verify
def test_a_network_does_not_diverge_on_the_double_well():
    returns = quietly(DOUBLE_WELL, solver=sp.NeuralQuantiles(), tol=0.1)
    assert sp.distance(returns, DOUBLE_WELL.evaluate_returns(solver=sp.HJB())) < min(2 * returns.error, 0.15)


@pytest.mark.verify
def test_a_network_that_diverges_says_so(monkeypatch, request):
    training._iterate.clear_cache()  # the rate is compiled in
    request.addfinalizer(training._iterate.clear_cache)
    monkeypatch.setattr(training, "_LEARNING_RATE", 3.0)
    with pytest.warns(sp.AccuracyWarning, match="Training diverged"):
        DOUBLE_WELL.evaluate_returns(solver=sp.NeuralQuantiles(iterations=100), tol=0.1)
