"""Returns with no horizon and no discount."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from tests.exact import rare
from tests.sweeps import swept

DUFRESNE = sp.Model(x0=0.0, drift=3.0, diffusion=1.0, reward=lambda x: jnp.exp(-2 * x))


def test_dufresnes_integral_is_inverse_gamma():
    found = DUFRESNE.evaluate_returns(tol=0.02)
    assert sp.distance(found, stats.invgamma(3, scale=0.5)) < 2 * found.error


@pytest.mark.verify
def test_salminen_and_yors_integral_is_a_time_of_first_passage():
    # With a drift of 1/2, it is the time that a Brownian motion with that drift takes to reach log 2.
    found = DUFRESNE.replace(drift=0.5, reward=lambda x: (1 + jnp.exp(x)) ** -2).evaluate_returns(tol=0.02)
    assert sp.distance(found, stats.invgauss(2 / np.log(2), scale=np.log(2) ** 2)) < 2 * found.error


def test_the_cut_of_a_power_is_within_its_bar():
    value, bar = sp.Model(x0=0.0, reward=lambda t: (1 + t) ** -2).evaluate_returns().summary().loc["mean"]
    assert abs(value - 1) < 1.2 * bar < 0.012


@pytest.mark.verify
def test_ruin_with_a_safety_loading_needs_no_target():
    ends = rare.insurer(5.0).exit_times(tol=0.02)
    assert abs(ends.probability("ruin") - np.exp(-5 / 6) / 1.2) < ends.probability_error("ruin") < 0.01


ENDLESS = {
    "harmonic": {"diffusion": None, "reward": lambda t: 1 / (1 + t)},
    "recurrent": {"drift": 0.0},
    "stationary": {"drift": lambda x: -x, "reward": lambda x: x},
    "escaping": {"reward": 1.0, "boundaries": [sp.Absorb(below=-0.2)]},
}


@pytest.mark.parametrize("name", swept(ENDLESS, quick=["harmonic"]))
def test_an_infinite_return_is_refused(name):
    with pytest.raises(sp.SolverError, match="diverges"):
        DUFRESNE.replace(**ENDLESS[name]).evaluate_returns()


def test_a_constant_reward_and_a_grid_are_refused_at_once():
    with pytest.raises(sp.ModelError, match="no end"):
        DUFRESNE.replace(reward=1.0).evaluate_returns()
    with pytest.raises(sp.SolverError, match=r"no horizon.*MonteCarlo"):
        DUFRESNE.evaluate_returns(solver=sp.HJB())
