"""The law at every start, and the automatic choice of a solver."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from tests import DATA, families
from tests.exact import barriers, linear


@pytest.fixture(scope="module")
def field():
    return families.case("quadratic")[0].solve(over=(-2, 2))


@pytest.mark.parametrize("x", [-1.93, -0.4, 0.01, 2.0])
def test_a_field_holds_the_law_between_its_nodes(field, x):
    assert sp.distance(field(x), linear.lq_cost(s=0.5, x0=x)) < 2 * field(x).error < 0.02


def test_mass_that_moves_between_two_modes_is_interpolated():
    field = families.case("two-barrier")[0].solve()
    assert field.over == (-1, 1)
    assert sp.distance(field(0.33), barriers.two_barrier(x0=0.33)) < 0.02
    assert field(1.0).quantile([0, 1]).tolist() == [2, 2]


def test_a_law_that_jumps_is_not_smeared():
    field, kink = families.case("munos")[0].solve(), barriers.munos_kink()
    assert max(sp.distance(field(x), barriers.munos(x0=x)) for x in (kink - 1e-3, kink + 1e-3)) < 0.02


@pytest.mark.parametrize("solver", [None, sp.MonteCarlo()], ids=repr)
def test_a_field_covers_the_time_to_the_horizon(solver):
    field = sp.Model(x0=0.0, diffusion=1.0, reward=lambda x: x, horizon=1.0).solve(solver, over=(-1, 1), tol=0.03)
    assert sp.distance(field(0.3, t=0.4), stats.norm(0.18, math.sqrt(0.6**3 / 3))) < 0.03
    with pytest.raises(ValueError, match="covers t"):
        field(0.0, t=2.0)


def test_a_start_outside_is_refused(field):
    with pytest.raises(ValueError, match="wider over"):
        field([0.0, 2.1])


def test_the_fan_chart_and_the_export(field):
    mean = field.plot().axes[0].lines[1]
    np.testing.assert_allclose(mean.get_ydata(), 0.2 + 0.4 * mean.get_xdata() ** 2, rtol=0.01)
    draws = field.to_arviz().posterior["returns"]
    np.testing.assert_allclose(draws.mean(["chain", "draw"]), 0.2 + 0.4 * draws["start"] ** 2, atol=0.025)


def test_a_round_trip_keeps_everything(field, tmp_path):
    field.save(tmp_path / "a.nc")
    loaded = sp.load(tmp_path / "a.nc")
    assert (repr(loaded), repr(loaded([0.3, 1.7]))) == (repr(field), repr(field([0.3, 1.7])))


def test_format_1_opens():
    loaded = sp.load(DATA / "field_format_1.nc")
    assert sp.distance(loaded(0.3), linear.ou_linear(x0=0.3)) < 0.02


@pytest.mark.parametrize(
    ("name", "arguments", "chosen"),
    [
        ("quadratic", {"tol": 0.05}, sp.MonteCarlo),
        ("quadratic", {"tol": 0.001}, sp.HJB),
        ("quadratic", {"x0": np.linspace(0, 1, 50)}, sp.HJB),
        ("linear-3d", {"tol": 0.02}, sp.MonteCarlo),
    ],
)
def test_the_cheapest_solver_is_chosen(name, arguments, chosen):
    assert isinstance(families.case(name)[0].evaluate_returns(**arguments).solver, chosen)


def test_another_solver_follows_one_that_cannot_converge():
    stiff = sp.Model(x0=0.0, drift=lambda x: -x, diffusion=1.0, reward=lambda x: x, discount_rate=1e-6)
    returns = stiff.evaluate_returns(tol=0.02, budget=3)
    assert isinstance(returns.solver, sp.HJB)
    assert sp.distance(returns, stats.norm(0, 707.106)) < 0.04


@pytest.mark.parametrize("has_atom", [False, True])
@pytest.mark.verify
def test_a_law_is_read_alike_alone_and_among_thousands(has_atom):
    floor = 0.0 if has_atom else -np.inf
    model = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x: jnp.maximum(x, floor))
    field, starts = model.solve(sp.HJB(), over=(-0.5, 1.0), tol=0.02), np.linspace(-0.3, 0.9, 2000)
    laws = field(starts, 0.33)
    for row in (3, 1234):
        exact = np.maximum(stats.norm(starts[row], 0.67**0.5).ppf((np.arange(10**5) + 0.5) / 10**5), floor)
        assert sp.distance(laws[row], field(starts[row], 0.33)) < 1e-9
        assert sp.distance(laws[row], exact) < 0.02
        assert laws[row].atoms()[1] == pytest.approx([(exact == 0).mean()] * has_atom, abs=0.01)


@pytest.mark.verify
def test_a_heston_field_converges_at_the_defaults():
    model, quantiles = families.case("heston")
    assert families.true_error(model.solve()(model.x0), quantiles) < 0.01
