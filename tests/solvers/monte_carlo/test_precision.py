"""Long runs have code of their own, and use float32 where its rounding is measured to be harmless."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from sdeprob.solvers.monte_carlo import return_sampler
from tests import families

NEAR = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x, far: x - far, params={"far": 0.0})
FAR = NEAR.replace(x0=3e6, params={"far": 3e6})  # where float32 counts in quarters


def share_in_float32(returns):
    draws = returns._estimate.draws
    return (draws == draws.astype(np.float32)).mean()


@pytest.fixture
def every_run_is_long(monkeypatch):
    monkeypatch.setattr(return_sampler, "LONG_RUN", 0.0)


@pytest.mark.parametrize(("model", "precision", "share"), [(NEAR, None, 0.875), (FAR, None, 0), (NEAR, "float64", 0)])
def test_float32_is_chosen_only_where_it_does_no_harm(model, precision, share, every_run_is_long):
    solver = sp.MonteCarlo(paths=2**17, steps=6, precision=precision)
    returns = model.evaluate_returns(solver=solver)
    assert share_in_float32(returns) == pytest.approx(share, abs=0.05)
    assert sp.distance(returns, stats.norm()) < 2 * returns.error < 0.005


def test_a_long_runs_own_code_gives_the_same_paths(monkeypatch):
    solver, draws = sp.MonteCarlo(paths=2**15, steps=6, precision="float64"), []
    for seconds in (np.inf, 0.0):
        monkeypatch.setattr(return_sampler, "LONG_RUN", seconds)
        draws.append(NEAR.evaluate_returns(solver=solver)._estimate.draws)
    np.testing.assert_allclose(*draws, atol=1e-5)  # the noise has float32's digits


def test_rounding_counts_in_the_error():
    with pytest.warns(sp.AccuracyWarning, match="leave precision out"):
        returns = FAR.evaluate_returns(solver=sp.MonteCarlo(precision="float32", paths=2**15, steps=6))
    assert share_in_float32(returns) == 1
    assert returns.error / 2 < sp.distance(returns, stats.norm()) < 2 * returns.error


def test_float32_keeps_atoms_dates_and_switches(tmp_path):
    model = sp.Model(
        x0=0.0,
        diffusion=1.0,
        reward=lambda t: jnp.where(t > 0.3, 1.0, 0.0),
        events=[sp.At([0.5], reward=lambda x: 0.1 * (x > 0))],
        horizon=1.0,
    )
    returns = model.evaluate_returns(solver=sp.MonteCarlo(precision="float32"))
    assert returns.quantile([0.01, 0.48, 0.52, 0.99]) == pytest.approx([0.7, 0.7, 0.8, 0.8], abs=1e-5)
    returns.save(tmp_path / "law.nc")
    assert sp.load(tmp_path / "law.nc").solver == returns.solver


@pytest.mark.verify
@pytest.mark.parametrize("name", ["heston", "shot-noise", "two-barrier", "ou"])
def test_float32_meets_the_tolerance(name):
    model, quantiles = families.case(name)
    assert families.true_error(model.evaluate_returns(solver=sp.MonteCarlo(precision="float32")), quantiles) < 0.02


def test_a_precision_that_cannot_be_had_is_refused():
    with pytest.raises(ValueError, match="precision must be"):
        sp.MonteCarlo(precision="half")
    solver = sp.MonteCarlo(paths=64, steps=2, precision="float64")
    with pytest.raises(sp.SolverError, match="jax_enable_x64"):
        jax.jit(lambda x0: NEAR.evaluate_returns(x0, solver=solver).mean())(0.0)


def test_an_overflow_that_the_trial_missed_falls_back_to_float64(every_run_is_long):
    model = NEAR.replace(terminal_reward=lambda x: jnp.log(jnp.exp(20.5 * x) + 1e-37) / 20.5)  # infinite past 4.3
    returns = model.evaluate_returns(solver=sp.MonteCarlo(paths=2**20, steps=6))
    assert share_in_float32(returns) < 0.01 and sp.distance(returns, stats.norm()) < 0.002
