"""The distributional HJB solver against exact laws."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from tests import families
from tests.exact import linear, positive
from tests.sweeps import swept

BM = {"x0": 0.0, "diffusion": 1.0}
QUICK = [
    "ou",
    "quadratic",
    "perpetuity",
    "asian",
    "cir",
    "arcsine",
    "two-barrier",
    "two-barrier-atoms",
    "munos",
    "claims",
]
unrefined = pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")


def evaluate(model, *args, **kwargs):
    return model.evaluate_returns(*args, solver=sp.HJB(), **kwargs)


@pytest.mark.parametrize("name", swept(families.ON_A_LINE, quick=QUICK))
def test_every_family_on_a_line_meets_a_tight_tolerance(name):
    model, quantiles = families.case(name)
    returns = evaluate(model, tol=0.001)
    assert returns.converged
    assert families.true_error(returns, quantiles) <= 0.002


@pytest.mark.parametrize("name", ["oscillator", "heston", "ball"])
@pytest.mark.verify
def test_two_dimensions(name):
    model, quantiles = families.case(name)
    assert families.true_error(evaluate(model), quantiles) <= 0.02


@pytest.mark.parametrize("case", positive.ASIAN_TABLE)
@pytest.mark.verify
def test_published_asian_prices_to_four_places(case):
    returns = evaluate(families.geometric(case.rate, case.s, case.x0, horizon=case.T), tol=0.001)
    price = math.exp(-case.rate * case.T) * returns.expect(lambda total: np.maximum(total / case.T - case.strike, 0))
    assert price == pytest.approx(case.price, abs=1e-4)


@unrefined
@pytest.mark.parametrize(
    ("name", "solvers", "order"),
    [
        ("two-barrier", [sp.HJB(nodes=nodes, cells=200) for nodes in (10, 20, 40)], 2),
        ("quadratic", [sp.HJB(nodes=400, cells=cells) for cells in (10, 20, 40)], 3),
        ("cir", [sp.HJB(nodes=200, cells=100, steps=steps) for steps in (3, 6, 12)], 2),
    ],
)
def test_the_order_in_the_mesh_the_return_and_time(name, solvers, order):
    model, quantiles = families.case(name)
    errors = [families.true_error(model.evaluate_returns(solver=solver), quantiles) for solver in solvers]
    assert math.log2(errors[0] / errors[2]) / 2 > order - 0.35


def test_reflection_has_the_exact_moments():
    model, moments = families.reflected()
    returns = evaluate(model, tol=0.001)
    np.testing.assert_allclose([returns.mean(), returns.std()], [moments.mean, moments.std], atol=0.002 * moments.std)


def test_atoms_stay_atoms():
    places, masses = evaluate(sp.Model(**BM, horizon=1.0, boundaries=[sp.Absorb(above=1.0, reward=1.0)])).atoms()
    assert places.tolist() == [0, 1]
    assert masses[1] == pytest.approx(2 * stats.norm.sf(1), abs=0.002)


def test_many_starts_come_from_one_solve():
    starts = np.linspace(-2, 2, 100)
    returns = evaluate(families.case("ou")[0], starts, tol=0.002)
    assert max(sp.distance(returns[index], linear.ou_linear(x0=starts[index])) for index in (0, 37, 99)) < 0.004
    assert (np.diff(returns.cdf(np.linspace(-4, 4, 500))) >= 0).all()


@pytest.mark.verify
def test_a_moving_level_acts_as_a_drift():
    model = sp.Model(**BM, reward=1.0, boundaries=[sp.Absorb(above=lambda t: 1 - t)])
    assert families.true_error(evaluate(model), families.case("passage-time")[1]) < 0.02


@pytest.mark.parametrize("correlation", [-1.0, 0.6])
@pytest.mark.verify
def test_any_correlation(correlation):
    model = sp.Model(
        x0=[0.0, 0.0],
        drift=lambda x: -x,
        diffusion=[1.0, 0.5],
        correlation=correlation,
        reward=lambda x: x.sum(),
        discount_rate=0.5,
    )
    assert sp.distance(evaluate(model, tol=0.02), stats.norm(0, math.sqrt(1.25 + correlation) / 1.5)) < 0.02


@pytest.mark.parametrize(
    ("x0", "solver", "message"),
    [(np.zeros(8), sp.HJB(), "two state dimensions.*MonteCarlo"), (np.zeros(2), sp.HJB(nodes=10**5), "GB")],
)
def test_a_grid_that_cannot_fit_is_refused(x0, solver, message):
    with pytest.raises(sp.SolverError, match=message):
        sp.Model(x0=x0, diffusion=1.0, reward=lambda x: x.sum(), discount_rate=1.0).evaluate_returns(solver=solver)


def test_jit_and_vmap_reproduce_the_eager_result():
    model = families.case("quadratic")[0]
    eager = evaluate(model, 0.5)
    traced = jax.jit(jax.vmap(lambda x0: model.evaluate_returns(x0, solver=eager.solver)))(jnp.array([0.5, 1.0]))
    assert sp.distance(traced[0], eager) < 1e-3
