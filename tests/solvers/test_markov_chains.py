"""Finite chains against exact laws."""

import math

import numpy as np
import pytest
from numpyro.distributions import Bernoulli, Normal
from scipy import sparse, stats

import sdeprob as sp

SOLVERS = [None, sp.MonteCarlo(), sp.SketchDP(), sp.CategoricalDP(), sp.SketchTD()]
unrefined = pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
@pytest.mark.verify
def test_gaussian_rewards_on_a_cycle(solver):
    chain = sp.MarkovChain([[0, 1], [1, 0]], [Normal(1.0, 1.0), -2.0], 0.7)
    truth = stats.norm((1 - 1.4) / (1 - 0.49), 1 / math.sqrt(1 - 0.7**4))
    assert sp.distance(chain.evaluate_returns(solver=solver, tol=0.02), truth) < 0.04


@pytest.mark.parametrize("solver", SOLVERS[:4], ids=repr)
def test_fair_coins_halved_at_each_step_are_uniform(solver):
    assert (
        sp.distance(sp.MarkovChain([[1]], Bernoulli(0.5), 0.5).evaluate_returns(solver=solver), stats.uniform(0, 2))
        < 0.02
    )


def test_what_a_row_lacks_is_the_chance_of_ending():
    returns = sp.MarkovChain(sparse.csr_array([[0.75]]), 1.0, 1.0).evaluate_returns()
    assert sp.distance(returns, stats.geom(0.25)) < 0.02


@unrefined
def test_polynomials_give_exact_moments():
    chain = sp.MarkovChain([[0.75]], 1.0, 1.0)
    sketch = chain.evaluate_returns(solver=sp.SketchDP(features=sp.sketch.Polynomials(4))).diagnostics
    np.testing.assert_allclose(sketch.embeddings[0], [stats.geom(0.25).moment(n) for n in range(5)], rtol=1e-8)


@unrefined
def test_categorical_error_falls_as_one_over_the_atoms():
    chain = sp.MarkovChain([[1]], Bernoulli(0.5), 0.5)
    few, many = (
        sp.distance(chain.evaluate_returns(solver=sp.CategoricalDP(atoms=n)), stats.uniform(0, 2)) for n in (20, 320)
    )
    assert math.log2(few / many) / 4 == pytest.approx(1, abs=0.25)


def test_a_field_holds_every_state(tmp_path):
    sp.MarkovChain([[0, 1], [0, 0]], [1.0, 2.0], 0.5).solve().save(tmp_path / "a.nc")
    field = sp.load(tmp_path / "a.nc")
    assert field([0, 1]).mean().tolist() == [2, 2]
    with pytest.raises(ValueError, match="index"):
        field(0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.6, 0.6], [0.4, 0.4]], 1, 0.9), "transpose"),
        (([[1, 0]], 1, 0.9), "square"),
        (([[-0.1]], 1, 0.9), "negative"),
        (([[1]], [1, 2], 0.9), "reward"),
        (([[1]], 1, 1), "must end"),
        (([[1]], 1, 1.5), "discount_factor"),
    ],
)
def test_a_wrong_chain_is_named(arguments, message):
    with pytest.raises(sp.ModelError, match=message):
        sp.MarkovChain(*arguments)


def test_a_solver_for_sdes_names_those_that_can():
    with pytest.raises(sp.SolverError, match="CategoricalDP"):
        sp.MarkovChain([[1]], 1, 0.5).evaluate_returns(solver=sp.HJB())
