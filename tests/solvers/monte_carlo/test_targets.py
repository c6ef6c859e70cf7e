"""A mean or a chance to a stated accuracy."""

import numpy as np
import pytest
from scipy.stats import norm

import sdeprob as sp
from sdeprob.simulation.orders import has_exact_steps
from tests.exact import options
from tests.sweeps import swept

CASES = {
    "call": (options.CALL, options.call),
    "digital": (options.DIGITAL, options.digital),
    "barrier": (options.KNOCK_OUT, options.knock_out),
    "heston": (options.HESTON, options.heston),
}
WALK = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x: x)


@pytest.mark.parametrize("name", swept(CASES, quick=["call"]))
@pytest.mark.parametrize("solver", [sp.MonteCarlo(), sp.HJB()], ids=repr)
def test_a_price_meets_rtol_and_lies_within_its_bar(name, solver):
    model, price = CASES[name]
    found = model.evaluate_returns(solver=solver, target=sp.Mean(), rtol=2e-3)
    assert abs(found.mean() - price()) <= found.error <= 2e-3 * found.mean()


def test_the_grids_error_in_the_mean_falls_at_second_order():
    bars = [
        options.CALL.evaluate_returns(solver=sp.HJB(nodes=4 * size, steps=size), target=sp.Mean(), atol=1.0).error
        for size in (32, 128)
    ]
    assert np.log2(bars[0] / bars[1]) / 2 == pytest.approx(2, abs=0.4)


def test_a_chance_meets_atol_and_its_error_survives_a_file(tmp_path):
    found = WALK.evaluate_returns(solver=sp.MonteCarlo(), target=sp.Probability(above=1.0), atol=2e-3)
    assert abs(found.sf(1.0) - norm.sf(1.0)) <= found.error <= 2e-3
    found.save(tmp_path / "chance.nc")
    assert repr(sp.load(tmp_path / "chance.nc")) == repr(found)


def test_constant_coefficients_take_one_exact_pair_of_steps():
    found = WALK.evaluate_returns(solver=sp.MonteCarlo())
    assert found.solver.steps == 2
    assert sp.distance(found, norm()) < 0.01
    with options.CALL._problem(np.ones(1)) as (problem, _):
        assert not has_exact_steps(problem)


def test_rtol_on_a_mean_of_zero_asks_for_atol():
    with pytest.warns(sp.AccuracyWarning, match="give atol"):
        assert not WALK.evaluate_returns(solver=sp.MonteCarlo(), target=sp.Mean(), rtol=0.01).converged


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rtol": 0.01}, "needs a target"),
        ({"target": sp.Mean(), "rtol": 5}, "below 1"),
        ({"target": sp.Mean(), "atol": -1}, "atol"),
        ({"target": "mean"}, "target must be"),
    ],
)
def test_a_bad_goal_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        WALK.evaluate_returns(**arguments)
