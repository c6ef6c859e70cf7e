"""Rare events, against exact chances."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import Exponential, Normal
from scipy.stats import gamma, norm

import sdeprob as sp
from sdeprob.laws.empirical import from_draws
from sdeprob.problem.build import build_problem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.tilting import JumpTilt, bin_edges, tilted_outcome
from sdeprob.solvers.monte_carlo.tail_histogram import spliced
from tests.exact import rare

WALK = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x: x)


@pytest.mark.verify
@pytest.mark.parametrize("name", ["ruin at 1e-4", "double well", "two routes"])  # the benchmarks have the rest
def test_a_rare_chance_is_within_five_percent_and_its_bar(name):
    find, truth = rare.CASES[name]
    chance, bar = find(0)
    assert abs(chance - truth()) <= bar <= 0.05 * chance


@pytest.mark.verify
def test_a_far_tail_mean_and_its_weighted_law_hold_in_files_and_arviz(tmp_path):
    found = WALK.evaluate_returns(target=sp.CVaR(1e-7), rtol=0.002)
    assert abs(found.cvar(1e-7) + norm.pdf(norm.ppf(1e-7)) / 1e-7) <= found.error
    found.save(tmp_path / "tail.nc")
    again = sp.load(tmp_path / "tail.nc")
    assert again.summary().equals(found.summary())
    assert again.cdf([-5.0, -1.0]) == pytest.approx(norm.cdf([-5.0, -1.0]), rel=0.1)
    assert az.summary(again.to_arviz(), kind="stats")["sd"].astype(float).item() == pytest.approx(1, abs=0.03)


@pytest.mark.verify
def test_a_far_quantile_and_an_impossible_event():
    found = WALK.evaluate_returns(target=sp.Quantile(1 - 1e-8), atol=0.01)
    assert abs(found.quantile(1 - 1e-8) - norm.isf(1e-8)) <= found.error <= 0.01
    with pytest.warns(sp.AccuracyWarning, match="may be impossible"):
        assert not WALK.evaluate_returns(target=sp.Probability(above=40.0)).converged


@pytest.mark.verify
def test_a_draw_that_is_not_steered_is_owned_up_to():
    noisy = WALK.replace(terminal_reward=lambda x: Normal(x, 0.1))
    with pytest.warns(sp.AccuracyWarning, match="missed a route"):
        found = noisy.evaluate_returns(solver=sp.MonteCarlo(splitting=True), target=sp.Probability(above=5.0), rtol=0.1)
    assert found.sf(5.0) == pytest.approx(norm.sf(5 / 1.01**0.5), rel=0.1)


@pytest.mark.parametrize(
    "solver", [sp.MonteCarlo(splitting=False, paths=8192), sp.HJB(nodes=48, cells=24, steps=22)], ids=repr
)
@pytest.mark.parametrize("target", [sp.Quantile(1e-8), sp.Probability(above=6.0)], ids=repr)
def test_a_method_that_cannot_see_so_far_does_not_converge(solver, target):
    with pytest.warns(sp.AccuracyWarning):
        assert not WALK.evaluate_returns(solver=solver, target=target).converged


def test_tilted_jumps_weigh_back_to_their_own_law():
    with jax.enable_x64(True):
        (jump,) = build_problem(rare.insurer(5.0)).jumps
        chances = np.diff(bin_edges(jump))
        tilt = JumpTilt(chances.cumsum() / 2, np.full(len(chances), 0.02).cumsum())
        key_data = np.random.default_rng(0).integers(2**32, size=(2**18, 2), dtype=np.uint32)
        size, _, log_ratio = jax.vmap(lambda one: tilted_outcome(jump, tilt, Point(0.0, jnp.ones(1)), one, one))(
            key_data
        )
    for level in (0.0, 3.0, 18.0):
        terms = np.exp(log_ratio) * (tilt.scaled[-1] + tilt.added[-1]) * (np.asarray(size)[:, 0] < -level)
        assert abs(terms.mean() - np.exp(-level)) < 4 * terms.std() / 2**9 < 0.1 * np.exp(-level)


@given(st.floats(-3, 3), st.floats(-12, -1))
def test_a_spliced_law_has_exactly_the_tails_mass(at, power):
    body = from_draws(norm.ppf(np.linspace(1e-4, 1 - 1e-4, 500)))
    law = spliced(body, at, np.full(2, 10**power), at + np.array([1.0, 3.0]), at + np.array([2.0, 3.0]))
    assert np.all(np.diff(law.edges) >= 0)
    assert law.sf(at + np.array([0.0, 2.5])) == pytest.approx(10**power * np.array([2, 1]), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"), [({"target": "ruined"}, "Did you mean 'ruin'"), ({"rtol": 0.1}, "give its name")]
)
def test_a_bad_ending_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        rare.insurer(5.0).exit_times(**arguments)


@pytest.mark.verify
def test_the_law_short_of_a_far_target_has_no_false_lumps():
    model, exact = (
        sp.Model(x0=0.0, jumps=[sp.Jumps(3.0, reward=Exponential(0.5))], discount_rate=1.0),
        gamma(3, scale=2),
    )
    found, chances = (
        model.evaluate_returns(target=sp.Probability(above=exact.isf(1e-7)), rtol=0.1),
        np.logspace(-2, -7, 11),
    )
    assert found.sf(exact.isf(chances)) == pytest.approx(chances, rel=0.5)  # three standard errors of 40 draws
    assert sp.distance(found, exact) < 0.03
