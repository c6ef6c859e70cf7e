"""What cannot be answered is refused, or marked, within bounded work."""

import jax.numpy as jnp
import numpy as np
import pytest

import sdeprob as sp
from tests import families

BM = {"x0": 0.0, "diffusion": 1.0}


@pytest.mark.parametrize("discount", [None, 0.0, -1.0])
def test_a_return_with_no_end_is_refused(discount):
    with pytest.raises(sp.ModelError, match="horizon"):
        sp.Model(x0=0.0, reward=1.0, discount_rate=discount).evaluate_returns()


def test_a_divergent_return_names_the_discount():
    with pytest.raises(sp.SolverError, match="discount_rate"):
        families.geometric(mu=0.1, s=0.2, x0=1.0, discount_rate=0.05).evaluate_returns()


def test_an_explosion_is_reported_with_its_time():
    with pytest.raises(sp.SolverError, match=r"explodes near t = (1|0\.99)"):
        sp.Model(x0=1.0, drift=lambda x: x**2, reward=1.0, horizon=2.0).evaluate_returns(budget=3)


def test_an_infinite_mean_is_not_converged_but_has_quantiles():
    with pytest.warns(sp.AccuracyWarning):
        returns = families.geometric(mu=0.1, s=0.5, x0=1.0, discount_rate=0.05).evaluate_returns(budget=3)
    assert not returns.converged
    assert returns.quantile(0.5) == pytest.approx(25.34, rel=0.1)


def test_unfinished_paths_are_reported():
    model = sp.Model(x0=1.0, diffusion=1.0, reward=1.0, boundaries=[sp.Absorb(below=0.0)])
    with pytest.warns(sp.AccuracyWarning, match="unfinished|heavy tail"):
        returns = model.evaluate_returns(budget=3)
    assert returns.quantile(0.5) == pytest.approx(2.1981, rel=0.1)


def test_an_unseen_rare_payment_is_never_a_converged_zero():
    model = sp.Model(**BM, horizon=1.0, terminal_reward=lambda x: 1e12 * jnp.maximum(x - 6.5, 0))
    with pytest.warns(sp.AccuracyWarning, match="rarer"):
        assert not model.evaluate_returns(solver=sp.MonteCarlo()).converged


def test_a_late_ending_is_waited_for():
    walls = [sp.Absorb(below=-0.2, reward=-1.0), sp.Absorb(above=300.0, reward=1.0)]
    returns = sp.Model(**BM, drift=1.0, boundaries=walls).evaluate_returns(solver=sp.MonteCarlo(), tol=0.02)
    assert returns.mean() == pytest.approx(1 - 2 * np.exp(-0.4), abs=0.025)


def test_a_tolerance_beyond_the_budget_warns():
    model, quantiles = families.case("quadratic")
    with pytest.warns(sp.AccuracyWarning, match="budget"):
        returns = model.evaluate_returns(solver=sp.MonteCarlo(), tol=1e-6, budget=1)
    assert not returns.converged
    assert families.true_error(returns, quantiles) < 2 * returns.error < 0.02


@pytest.mark.parametrize("sizes", [{"paths": 10**12}, {"steps": 10**12}])
def test_sizes_past_the_limits_are_refused(sizes):
    with pytest.raises(sp.SolverError, match="limit"):
        families.case("ou")[0].evaluate_returns(solver=sp.MonteCarlo(**sizes))


@pytest.mark.parametrize("arguments", [{"tol": 0}, {"tol": "small"}, {"seed": 1.5}, {"budget": -1}, {"solver": "mc"}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        families.case("ou")[0].evaluate_returns(**arguments)


@pytest.mark.parametrize(
    "arguments", [{"paths": 0}, {"steps": 2.5}, {"until": -1}, {"growth": 0.5}, {"integrator": "heun"}]
)
def test_bad_sizes_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        sp.MonteCarlo(**arguments)


@pytest.mark.parametrize(("progress", "shown"), [(True, True), (False, False), (None, False)])
def test_the_progress_bar(progress, shown, capsys):
    families.case("ou")[0].evaluate_returns(tol=0.05, progress=progress)
    assert ("%|" in capsys.readouterr().err) == shown
