"""The joint density of an ending and its time, and fits to those."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyddm
import pytest
from numpyro.distributions import Normal
from scipy import stats

import sdeprob as sp
from sdeprob.pde.tridiagonal import tridiagonal_solve
from tests import series

TRUTH = {"gain": 1.8, "height": 0.9, "delay": 0.25}
TIMES = np.array([0.1, 0.3, 0.7, 1.5])
SHORT = {"chains": 2, "warmup": 150, "draws": 300}


def densities(model, ending, tol=0.002):
    return np.exp(model.exit_times(solver=sp.HJB(), tol=tol).log_prob(ending, TIMES))


@pytest.mark.parametrize(("ending", "sign"), [("right", 1), ("wrong", -1)])
def test_the_density_equals_the_series(ending, sign):
    drift = sign * 0.9
    gaps = 0.9 * (1 + 4 * np.arange(-20, 21))[:, None]
    images = (gaps * stats.norm.pdf(gaps, 0, TIMES**0.5) / TIMES).sum(0)
    exact = images * np.exp(drift * 0.9 - drift**2 * TIMES / 2)
    assert densities(series.decisions(collapses=False).replace(params=TRUTH), ending) == pytest.approx(exact, rel=2e-3)


def test_the_density_equals_pyddms_for_collapsing_bounds():
    ours = densities(series.decisions(collapses=True).replace(params=TRUTH | {"collapse": 0.5}), "right")
    theirs = pyddm.gddm(
        drift=0.9, noise=1.0, bound=lambda t: 0.9 * np.exp(-0.5 * t), mixture_coef=0, dx=2e-3, dt=2e-4, T_dur=1.6
    ).solve()
    assert ours == pytest.approx(np.interp(TIMES, theirs.t_domain, theirs.pdf("correct")), rel=0.015)


@pytest.mark.verify
def test_a_geometric_motion_passes_a_level_by_walds_law():
    stock = sp.Model(x0=1.0, drift=lambda x: x, diffusion=lambda x: x, boundaries=[sp.Absorb(above=2.0, name="up")])
    exact = stats.invgauss(2 / np.log(2), scale=np.log(2) ** 2).pdf(TIMES)
    assert densities(stock.replace(horizon=2.0), "up") == pytest.approx(exact, rel=0.01)


@pytest.mark.verify
def test_decisions_with_conditions_a_delay_and_a_deadline():
    data = pd.DataFrame(series.choices(np.random.default_rng(0), 600, **TRUTH, deadline=1.2))
    assert (data["choice"] == "horizon").mean() > 0.15  # so that dropping them would bias the fit
    model = series.decisions(collapses=False)
    columns = {"time": "rt", "ending": "choice", "delay": "delay"}
    fit = model.fit_exits(data, **columns, **SHORT)
    shuffled = model.fit_exits(data.sample(frac=1, random_state=0), **columns, **SHORT)
    for name, value in TRUTH.items():
        draws = fit.model.params[name].values
        assert abs(draws.mean() - value) < 3 * draws.std() < 0.2 * value
        assert np.array_equal(draws, shuffled.model.params[name].values)
    assert fit.to_arviz().log_likelihood["exits"].shape == (2, 300, 600)


@pytest.mark.parametrize(
    ("changes", "row", "message"),
    [
        ({}, {"choice": "rigth"}, "'rigth' in row 1.*Did you mean 'right'"),
        ({}, {"rt": "slow"}, "'rt'.*'slow' in row 1"),
        ({}, {"rt": -1.0}, "'rt'.*row 1"),
        ({"horizon": 1.0}, {"rt": 700.0}, "700 in row 1, and paths end at the horizon"),
        ({}, {"Gain": 1.0}, "'Gain'.*Did you mean 'gain'"),
        ({}, {"coherence": None}, "'coherence'.*row 1"),
        ({"jumps": [sp.Jumps(1.0, 0.1)]}, {}, "jumps"),
        ({"x0": Normal(0.0, 0.1)}, {}, "random x0"),
    ],
)
def test_what_cannot_be_fitted_is_named(changes, row, message):
    good = {"rt": 0.5, "choice": "right", "coherence": 0.1}
    with pytest.raises(ValueError, match=message):
        model = series.decisions(collapses=False).replace(**changes)
        model.fit_exits(pd.DataFrame([good, good | row]), time="rt", ending="choice")


def test_a_batch_of_tridiagonal_systems_is_one_call_to_lapack_with_the_right_gradient():
    lower, upper, right = np.random.default_rng(0).random((3, 4, 5)) * [[[0, 1, 1, 1, 1]], [[1, 1, 1, 1, 0]], [[1] * 5]]

    def dense(lower, diagonal, upper, right):
        return jnp.linalg.solve(jnp.diag(diagonal) + jnp.diag(lower[1:], -1) + jnp.diag(upper[:-1], 1), right)

    def total(solve, diagonal):
        return (jax.vmap(solve, (0, None, 0, 0))(lower, diagonal, upper, right) ** 2).sum()

    ours, exact = (jax.jit(jax.grad(partial(total, solve))) for solve in (tridiagonal_solve, dense))
    assert np.asarray(ours(np.full(5, 3.0))) == pytest.approx(np.asarray(exact(np.full(5, 3.0))), rel=1e-4)
    assert "tensor<20x1x" in ours.lower(np.full(5, 3.0)).as_text()
