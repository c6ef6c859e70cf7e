"""The pure pieces of the generator form, against autodiff and exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import Exponential, MultivariateNormal
from scipy import stats

import sdeprob as sp
from sdeprob.problem.build import build_problem
from sdeprob.problem.generator import apply_generator
from sdeprob.problem.tracing import Point
from sdeprob.solvers.bellman.basis import BasisMotion, Coordinates, ScatteredBasis
from sdeprob.solvers.bellman.error_map import ErrorMap
from sdeprob.solvers.bellman.generator.galerkin import generated
from sdeprob.solvers.bellman.generator.standardised import EDGES, LEVELS, law_through
from sdeprob.solvers.bellman.generator.tables import TabulatedModel
from sdeprob.solvers.bellman.ranges import return_range
from sdeprob.solvers.bellman.smoothing import Smoother, logistic_weights
from sdeprob.solvers.bellman.transitions.mixture import mixed
from sdeprob.solvers.flows.flow import cells_of
from sdeprob.solvers.flows.jumps import temperature_of_jumps

STATES = np.random.default_rng(0).normal(size=(400, 3))


def basis_of(count, periods=()):
    coordinates = Coordinates.of(STATES, periods)
    size = len(coordinates.centre)
    return ScatteredBasis.around(coordinates, np.cos(np.arange((size + 1) * (size + 2) // 2)), STATES, count)


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64(True):
        yield


def test_itos_formula_gives_what_autodiff_does():
    model = sp.Model(
        x0=np.zeros(3),
        drift=lambda x: jnp.sin(x[::-1]),
        diffusion=lambda x: 1 + x**2 / 4,
        correlation=0.3,
        jumps=[sp.Jumps(lambda x: 1 + x[0] ** 2, size=0.4, on=1)],
        boundaries=[sp.Periodic(-np.pi, np.pi, on=2)],
        discount_rate=1.0,
    )
    problem = build_problem(model)
    basis = basis_of(24, problem.layout.periods)
    tabulated = TabulatedModel.of(problem, STATES)
    tables = tabulated.at(0.0, STATES[:4])
    weights = np.sin(np.arange(48.0)).reshape(24, 2)

    def by_autodiff(x):
        loadings = problem.noise.matrix(Point(0.0, x)).T @ jax.jacfwd(basis)(x).T @ weights
        return apply_generator(problem, basis, Point(0.0, x)), loadings

    changes, loadings = jax.jit(jax.vmap(by_autodiff))(STATES[:4])
    assert generated(tabulated, basis, tables)[1] == pytest.approx(np.asarray(changes), abs=1e-10)
    assert BasisMotion(basis, tabulated.state(tables)).loadings(weights) == pytest.approx(np.asarray(loadings))


def test_each_nodes_jumps_have_the_true_mean_and_covariance():
    covariance = 0.5 + 0.5 * np.eye(3)
    jumps = [
        sp.Jumps(2.0, size=MultivariateNormal(np.arange(3.0), covariance)),
        sp.Jumps(1.0, size=lambda x: Exponential(1 / (1 + x[0] ** 2)), on=0),
    ]
    problem = build_problem(sp.Model(x0=np.zeros(3), jumps=jumps, discount_rate=1.0))
    together, scaled = TabulatedModel.of(problem, STATES).at(0.0, STATES[:40]).landings
    # The moments come from 2¹⁹ draws, so their standard errors are from 0.0014 to 0.007.
    for node in (0, 39):
        sizes = together.states[node] - STATES[node]
        assert together.rates[node] @ sizes == pytest.approx(2 * np.arange(3), abs=0.015)
        assert np.cov(sizes.T, ddof=0) == pytest.approx(covariance, abs=0.01)
        sizes = (scaled.states[node, :, 0] - STATES[node, 0]) / (1 + STATES[node, 0] ** 2)
        assert scaled.rates[node] @ np.c_[sizes, sizes**2] == pytest.approx([1, 2], rel=0.015)


def test_small_jumps_have_the_temperature_of_a_diffusion_and_large_ones_spread_a_gaussian_exactly():
    cells = cells_of(64)
    z = cells.scores[None]
    small = temperature_of_jumps(z, z[:, None] + np.array([[0.01], [-0.02]]), np.array([[100.0, 50.0]]))
    assert np.asarray(small) == pytest.approx(np.full((1, 63), 0.03))

    def call(strike):
        return stats.norm.pdf(strike) - strike * stats.norm.sf(strike)

    edges = cells.edges[12:-8]  # a lower edge is passed only by the outermost cell, which is coarse
    spreading = call(edges - 1.5) - call(edges) - 1.5 * stats.norm.sf(edges)
    large = temperature_of_jumps(z, z[:, None] + 1.5, np.ones((1, 1)))
    assert np.asarray(large)[0, 12:-8] == pytest.approx(2 * spreading / stats.norm.pdf(edges), rel=0.01)


@given(st.floats(0, 1), st.floats(-3, 3), st.sampled_from([0.0, 0.5, 2.0]))
def test_a_mixture_has_the_mixed_cdf_and_mean(chance, place, width):
    parts = np.array([stats.norm.ppf(LEVELS), place + width * EDGES])
    chances = np.array([1 - chance, chance])
    law = mixed(parts[None], chances[None])
    z = np.array([-1.0, 0.3, place, place + 1])
    assert law.cdf(z[None])[0] == pytest.approx(chances @ law_through(parts).cdf(np.tile(z, (2, 1))), abs=1e-9)
    assert law.mean() == pytest.approx(chances @ law_through(parts).mean(), abs=1e-9)


def test_smoothing_finds_a_signal_and_leaves_out_noise():
    basis = basis_of(60)
    values = basis(STATES)
    rng = np.random.default_rng(1)
    signal = np.sin(STATES[:, 0]) + STATES[:, 1]
    noise = 0.1 * rng.normal(size=400)
    fitted = values @ Smoother(basis, values, np.ones(400))(np.c_[signal + noise, noise])
    assert (fitted[:, 0] - signal).std() < 0.05
    assert fitted[:, 1].std() < 0.015  # all 60 functions would keep 0.1 √(60 / 400), or 0.039
    odds = 2 * STATES[:, 0] - 3
    weights = logistic_weights(basis, values, rng.binomial(200, 1 / (1 + np.exp(-odds))), np.full(400, 200))
    assert np.median(np.abs(values @ weights - odds)) < 0.08


def test_an_error_stands_for_the_states_near_it_in_any_units():
    points = np.c_[np.zeros(100), np.linspace(0, 1e6, 100)]
    errors = ErrorMap.of(points, 1.0 * (np.arange(100) == 50))
    assert errors.at(np.array([[0, 5.2e5], [0, 6e5]])).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "low", "high"),
    [
        ({"reward": lambda x: jnp.sin(9 * x[0]), "discount_rate": 0.5}, -2, 2),
        ({"reward": 1.0, "horizon": 2.0, "terminal_reward": 3.0}, 3, 5),
        ({"reward": 1.0, "discount_rate": 0.5, "boundaries": [sp.Absorb(above=9.0, on=0, reward=-5.0)]}, -5, 2),
        ({"reward": 1.0, "discount_rate": 0.5, "jumps": [sp.Jumps(1.0, 1.0, on=0, reward=-1.0)]}, -np.inf, 2),
    ],
)
def test_the_range_of_returns_is_what_the_payments_allow(arguments, low, high):
    problem = build_problem(sp.Model(x0=np.zeros(3), diffusion=1.0, **arguments))
    assert return_range(problem, STATES) == pytest.approx([low, high], rel=0.02)


def test_a_cost_with_no_bound_is_bounded_only_by_0():
    problem = build_problem(sp.Model(x0=np.zeros(3), diffusion=1.0, reward=lambda x: -x @ x, discount_rate=1.0))
    low, high = return_range(problem, STATES)
    assert high == 0 and low < -1.5 * (STATES**2).sum(1).max()


@pytest.mark.parametrize(
    "arguments",
    [
        {"terminal_reward": lambda x: x[0]},
        {"reward": lambda x: x[0] - 20},
        {"reward": lambda x, t: 1e6 * x[0] * (abs(t - 0.3) < 1e-6)},
    ],
    ids=["at the horizon", "far away", "for a moment"],
)
def test_a_payment_that_the_states_do_not_show_is_within_the_range(arguments):
    problem = build_problem(sp.Model(x0=np.zeros(3), diffusion=1.0, horizon=1.0, **arguments))
    low, high = return_range(problem, np.zeros((50, 3)))
    assert low < -100 and high > 100
