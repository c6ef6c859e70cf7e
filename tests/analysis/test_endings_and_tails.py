"""`exit_times`, and accuracy aimed at a tail."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from models.decision import model as decision
from tests import families
from tests.exact import barriers

BM = {"x0": 0.0, "diffusion": 1.0}


def test_each_choice_has_its_chance_and_the_same_time():
    ends, time = decision.exit_times(tol=0.02), barriers.two_barrier(beta=0.0, r=1.0, g_lower=0.0, g_upper=0.0)
    assert abs(ends.probability("right") - 1 / (1 + math.exp(-1))) < ends.probability_error("right") < 0.02
    assert (ends.probability("horizon"), ends.probability("never")) == (0, 0)
    assert max(sp.distance(ends[name], time) for name in ("right", "wrong")) < 0.04
    assert "wrong" in repr(ends)
    with pytest.raises(KeyError, match="mean 'right'"):
        ends.probability("rigth")
    with pytest.raises(ValueError, match="infinite"):
        ends["never"]


def test_the_horizon_is_an_ending_and_times_count_from_zero():
    model = sp.Model(**BM, t0=2.0, horizon=3.0, boundaries=[sp.Absorb(above=1.0, name="up")])
    ends = model.exit_times([0.0, 0.5], tol=0.02)
    assert ends.probability("up") == pytest.approx(2 * stats.norm.sf([1, 0.5]), abs=0.01)
    assert ends["horizon"].quantile([0, 1]).tolist() == [[3, 3], [3, 3]]
    assert ends["up"][0].cdf(2.5) == pytest.approx(stats.norm.sf(2**0.5) / stats.norm.sf(1), abs=0.02)


def test_a_path_may_never_end():
    ends = sp.Model(**BM, drift=1.0, boundaries=[sp.Absorb(below=-0.5, name="down")]).exit_times(tol=0.03)
    assert abs(ends.probability("never") + math.expm1(-1)) < ends.probability_error("never") < 0.02
    assert sp.distance(ends["down"], barriers.first_passage_time(barrier=0.5)) < 0.06


def test_exit_times_needs_an_ending():
    with pytest.raises(sp.ModelError, match="Absorb"):
        families.case("ou")[0].exit_times()


@pytest.mark.parametrize("solver", [sp.MonteCarlo(), sp.HJB()], ids=repr)
@pytest.mark.parametrize("target", [sp.Quantile(0.995), sp.CVaR(0.005, "upper")], ids=repr)
def test_a_target_bounds_the_error_of_its_statistic(target, solver):
    model, law = families.ou()
    returns, score = model.evaluate_returns(solver=solver, target=target, tol=0.02), stats.norm.isf(0.005)
    if isinstance(target, sp.Quantile):
        miss = returns.quantile(0.995) - law.mean - law.std * score
    else:
        miss = returns.cvar(0.005, "upper") - law.mean - law.std * stats.norm.pdf(score) / 0.005
    assert abs(miss) / (law.std * math.sqrt(2 / math.pi)) < 2 * returns.error <= 0.04
    assert repr(target) in repr(returns)


def test_a_tail_costs_more_paths_than_the_whole_law():
    model = families.case("ou")[0]
    whole, tail = (
        model.evaluate_returns(solver=sp.MonteCarlo(), target=target, tol=0.02) for target in (None, sp.CVaR(0.005))
    )
    assert tail.solver.paths > 8 * whole.solver.paths
    with pytest.raises(ValueError, match="target"):
        model.evaluate_returns(target=0.995)


@pytest.mark.filterwarnings("ignore:.*missed tol:sdeprob.AccuracyWarning")
@pytest.mark.verify
def test_an_infinite_variance_is_flagged():
    returns = families.geometric(mu=0.0, s=2.0, x0=1.0, discount_rate=1.0).evaluate_returns(budget=2)
    assert np.isinf(returns.summary().loc["std"].error)
    with pytest.warns(sp.AccuracyWarning, match="infinite"):
        returns.std()


@pytest.mark.parametrize(("cycles", "solver"), [(23, sp.MonteCarlo()), (92, sp.MonteCarlo()), (22, sp.HJB())])
@pytest.mark.verify
def test_a_period_that_matches_the_steps_is_not_aliased(cycles, solver):
    model = sp.Model(**BM, horizon=1.0, reward=lambda x, t, k: x + jnp.cos(2 * jnp.pi * k * t), params={"k": cycles})
    for sized in (solver, type(solver)(steps=cycles)):
        assert sp.distance(model.evaluate_returns(solver=sized, tol=0.04), stats.norm(0, 3**-0.5)) < 0.08
