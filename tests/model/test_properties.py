"""Invariants, over random models."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.distributions import Normal

import sdeprob as sp

TOL, RATE = 0.03, 0.8
few = settings(max_examples=20)
pytestmark = pytest.mark.verify


def between(low, high):
    return st.integers(0, 20).map(lambda step: low + (high - low) * step / 20)


PARAMS = st.fixed_dictionaries(
    {
        "pull": between(0.3, 2),
        "wobble": between(-1, 1),
        "sigma": between(0.3, 1.2),
        "curve": between(-1, 1),
        "frequency": between(0, 2),
        "kick": between(-0.5, 0.5),
        "wall": between(0.5, 3),
    }
)


def random_model(params, scale=1.0, shift=0.0):
    """Its return is `scale * G + shift / RATE`."""
    return sp.Model(
        x0=0.0,
        drift=lambda x, pull, wobble: wobble * jnp.cos(2 * x) - pull * x,
        diffusion=lambda x, sigma: sigma * (1 + 0.3 * jnp.tanh(x)),
        reward=lambda x, curve, scale, shift: scale * (x + curve * x**2) + shift,
        discount_rate=RATE,
        jumps=[sp.Jumps(lambda frequency: frequency, lambda kick: Normal(kick, 0.3), reward=lambda scale: scale / 4)],
        boundaries=[sp.Absorb(above=lambda wall: wall, reward=lambda scale, shift: scale + shift / RATE)],
        params={**params, "scale": scale, "shift": shift},
    )


@few
@given(PARAMS)
def test_solvers_agree_within_their_errors_and_their_quantiles_invert_their_cdfs(params):
    paths, grid = (
        random_model(params).evaluate_returns(solver=solver, tol=TOL) for solver in (sp.MonteCarlo(), sp.HJB())
    )
    assert sp.distance(paths, grid) < 2 * (paths.error + grid.error)
    levels = np.linspace(0.001, 0.999, 200)
    for returns in (paths, grid):
        quantiles = returns.quantile(levels)
        assert (np.diff(returns.cdf(np.linspace(quantiles[0] - 1, quantiles[-1] + 1, 500))) >= 0).all()
        assert (returns.cdf(quantiles - 1e-7) <= levels + 1e-9).all()
        assert (returns.cdf(quantiles) >= levels - 1e-9).all()


@few
@given(PARAMS, st.sampled_from([-1e-6, -3.0, 1e6]), between(-50, 50), st.sampled_from([sp.MonteCarlo(), sp.HJB()]))
def test_scaling_and_shifting_the_reward_does_the_same_to_the_law(params, scale, shift, solver):
    plain, moved = (
        random_model(params, *change).evaluate_returns(solver=solver, tol=TOL)
        for change in ((), (scale, shift * scale))
    )
    expected = scale * (plain.quantile((np.arange(4000) + 0.5) / 4000) + shift / RATE)
    assert sp.distance(moved, expected) < 2 * (plain.error + moved.error)
