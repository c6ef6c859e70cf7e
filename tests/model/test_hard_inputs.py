"""Inputs on which solvers usually go silently wrong. Wrong declarations are in `test_declarations.py`."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from tests.exact import linear
from tests.sweeps import swept

TOL = 0.04
BM = {"x0": 0.0, "diffusion": 1.0}
GROWTH = {"x0": 1.0, "drift": lambda x: 0.1 * x, "reward": lambda x: x, "discount_rate": 0.05}
PAIR = {"x0": [0.0, 0.0], "reward": lambda x: x.sum(), "discount_rate": 0.5}
SOLVERS = [sp.MonteCarlo(), sp.HJB(), sp.NeuralQuantiles(), sp.JKO()]
SOLVERS += [kind(form="transitions") for kind in (sp.SketchDP, sp.SVGD, sp.Langevin)]


def pulled(theta, sigma, beta, x0):
    parts = {"drift": lambda x, theta: -theta * x, "reward": lambda x: x, "params": {"theta": theta}}
    return {"x0": x0, "diffusion": sigma, "discount_rate": beta, **parts}, linear.ou_linear(
        theta=theta, s=sigma, beta=beta, x0=x0
    )


class Mean(float):
    """Only the mean is known."""


# Each has the model's arguments, and its law. With `None`, no answer can be right.
MUST = {
    "a discount that rounds to 1": ({"x0": 0.0, "reward": 1.0, "discount_factor": 1 - 1e-9}, 1e9),
    "a start on a level": (
        {**BM, "reward": 1.0, "discount_rate": 1.0, "boundaries": [sp.Absorb(below=0.0, reward=5.0)]},
        5.0,
    ),
    "a start beyond a reflector": (
        {"x0": 3.0, "diffusion": 1.0, "discount_rate": 0.5, "boundaries": [sp.Reflect(above=1.0, reward=1.0)]},
        Mean(3.0),
    ),
    "a region": (
        {**BM, "horizon": 1.0, "boundaries": [sp.Absorb(where=lambda x: x - 1, reward=1.0)]},
        stats.bernoulli(0.317311),
    ),
    "two atoms": ({**BM, "horizon": 1.0, "terminal_reward": lambda x: x > 0}, stats.bernoulli(0.5)),
    "no reward": ({**BM, "discount_rate": 1.0}, 0.0),
    "an indicator": ({**BM, "horizon": 1.0, "reward": lambda x: jnp.where(x > 0, 1.0, 0.0)}, stats.arcsine()),
    "noise that cancels": (
        {"x0": [0.0, 0.0], "diffusion": [[1.0, 0.0], [1.0, 0.0]], "reward": lambda x: x[0] - x[1], "horizon": 1.0},
        0.0,
    ),
    "eight dimensions": (
        {"x0": np.zeros(8), "diffusion": 1.0, "reward": lambda x: x.sum(), "discount_rate": 1.0},
        stats.norm(0, 2),
    ),
    "independent noises": ({**PAIR, "diffusion": [1.0, 0.5]}, stats.norm(0, 5**0.5)),
    "slow discounting": pulled(1.0, 0.2, 0.01, 1.0),
    "a counter": (
        {"x0": 0.0, "reward": lambda x: x, "discount_rate": 0.5, "jumps": [sp.Jumps(rate=2.0, size=1.0)]},
        Mean(8.0),
    ),
}
OTHERS = {
    "hardly any discount": pulled(1.0, 1.0, 1e-6, 0.0),
    "a stiff drift": pulled(1e4, 1.0, 1.0, 1.0),
    "far from 0": ({**BM, "reward": lambda x: 1e9 + x, "discount_rate": 1.0}, stats.norm(1e9, 0.5**0.5)),
    "divergence": ({**GROWTH, "diffusion": lambda x: 0.2 * x}, None),
    "an infinite mean": ({**GROWTH, "diffusion": lambda x: 0.5 * x}, None),
    "an endless wait": ({"x0": 1.0, "diffusion": 1.0, "reward": 1.0, "boundaries": [sp.Absorb(below=0.0)]}, None),
    "no end": ({"x0": 1.0, "drift": lambda x: -x, "reward": lambda x: x}, 1.0),
    "a rare jump": ({"x0": 0.0, "discount_rate": 1.0, "jumps": [sp.Jumps(rate=1e-7, reward=1e9)]}, Mean(100.0)),
    "an explosion": ({"x0": 1.0, "drift": lambda x: x**2, "reward": 1.0, "horizon": 2.0}, None),
    "a narrow spike": (
        {**BM, "reward": lambda x: jax.scipy.stats.norm.pdf(x, 0.3, 1e-4), "discount_rate": 0.5},
        Mean(math.exp(-0.3)),
    ),
    "a late reward": ({"x0": 0.0, "reward": lambda t: 1e12 * (t > 25), "discount_rate": 1.0}, 1e12 * math.exp(-25)),
    "a square root": (
        {"x0": 0.04, "drift": lambda x: 0.04 - x, "diffusion": jnp.sqrt, "nonnegative": True}
        | {"reward": lambda x: x, "discount_rate": 1.0},
        Mean(0.04),
    ),
}


def miss(returns, truth):
    if isinstance(truth, Mean):
        return abs(returns.mean() - truth) / (returns.expect(lambda z: abs(z - returns.quantile(0.5))) or 1e-9)
    return math.inf if truth is None else sp.distance(returns, truth)


@pytest.mark.parametrize("name", MUST)
def test_the_default_call_gives_the_answer(name):
    arguments, truth = MUST[name]
    assert miss(sp.Model(**arguments).evaluate_returns(tol=TOL), truth) < 2 * TOL


@pytest.mark.parametrize("solver", swept(SOLVERS, quick=SOLVERS[:2]), ids=repr)
@pytest.mark.parametrize("name", MUST | OTHERS)
def test_no_solver_is_silently_wrong(name, solver):
    arguments, truth = (MUST | OTHERS)[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sp.AccuracyWarning)
        try:
            returns = sp.Model(**arguments).evaluate_returns(solver=solver, tol=TOL, budget=0.5)
        except (sp.SolverError, sp.ModelError) as refusal:
            assert len(str(refusal).split()) > 8
            return
    if returns.converged:
        assert miss(returns, truth) < 2 * TOL
    else:
        assert any(warning.category is sp.AccuracyWarning for warning in caught)


def test_a_rare_jump_is_never_a_converged_zero():
    value, bar = sp.Model(**OTHERS["a rare jump"][0]).evaluate_returns().summary().loc["mean"]
    assert abs(value - 100) <= bar < 2


@pytest.mark.verify
def test_many_starts_stop_at_the_budget():
    model = sp.Model(x0=np.zeros(3), diffusion=1.0, reward=lambda x: x.sum(), discount_rate=1.0)
    with pytest.warns(sp.AccuracyWarning, match="sampling"):
        returns = model.evaluate_returns(np.zeros((100_000, 3)), budget=1)
    assert returns.solver.paths < 100
