"""Posteriors with several modes, against quadratures of their exact densities."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import LogNormal, Uniform
from scipy import stats
from scipy.special import softmax

import sdeprob as sp
from sdeprob.inference import modes

pytestmark = pytest.mark.verify

TIMES = np.arange(400) / 10
WALK = 0.3 * 0.1**0.5 * np.random.default_rng(1).normal(size=400).cumsum()
TUNED = sp.Model(x0=0.0, drift=lambda t, w: jnp.sin(w * t), diffusion=0.3, params={"w": LogNormal(0.0, 1.0)})


def forced(frequency, phase=0.0):
    """Returns the integral of `sin(frequency t + phase)`."""
    return -np.cos(frequency * TIMES + phase) / frequency


def distance_to_exact(draws, grid, states, paths):
    """Returns Kolmogorov's distance to the posterior on a grid, under a prior that is flat where that has mass."""
    cdf = softmax(-(np.diff(states - paths) ** 2).sum(1) / (2 * 0.3**2 * 0.1)).cumsum()
    return stats.kstest(draws, lambda x: np.interp(x, grid, cdf)).statistic


@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_mode_far_out_in_the_prior_is_found(seed):
    states = WALK + forced(2 * np.pi)
    draws = TUNED.fit(states, TIMES, seed=seed).model.params["w"].values
    grid = np.linspace(6.2, 6.4, 2000)
    assert distance_to_exact(draws, grid, states, forced(grid[:, None])) < 0.08  # for 400 draws, at 1%


def test_a_phase_near_the_end_of_its_prior_has_mass_at_both_ends():
    model = TUNED.replace(drift=lambda t, w: jnp.sin(2 * np.pi * t + w), params={"w": Uniform(0.0, 2 * np.pi)})
    states = WALK + forced(2 * np.pi, -0.1)
    draws = model.fit(states, TIMES).model.params["w"].values
    grid = np.linspace(0, 2 * np.pi, 20_000)
    assert 0.3 < (draws < np.pi).mean() < 0.7
    assert distance_to_exact(draws, grid, states, forced(2 * np.pi, grid[:, None])) < 0.08


def test_two_frequencies_that_can_change_places_do():
    priors = dict.fromkeys("uw", LogNormal(1.0, 0.7))
    model = TUNED.replace(drift=lambda t, u, w: jnp.sin(u * t) + jnp.sin(w * t), params=priors)
    draws = model.fit(WALK + forced(2.0) + forced(5.3), TIMES).model.params["w"].values
    assert np.minimum(abs(draws - 2), abs(draws - 5.3)).max() < 0.03
    assert (draws < 3).mean() == pytest.approx(0.5, abs=0.06)


def test_a_search_that_is_cut_short_is_not_converged(monkeypatch):
    monkeypatch.setattr(modes, "_FOR_CHEAP", modes._FOR_CHEAP._replace(most_points=100))
    with pytest.warns(sp.AccuracyWarning) as caught:
        assert not TUNED.fit(WALK + forced(2 * np.pi), TIMES).converged
    assert any("oscillates in w too often" in str(warning.message) for warning in caught)
