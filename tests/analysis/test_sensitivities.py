"""Derivatives of a statistic, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import sdeprob as sp
from sdeprob._tracing.jaxprs import may_jump
from sdeprob.analysis.sensitivities.differences import Stencil
from sdeprob.analysis.sensitivities.steep_steps import _step_heights
from tests.exact import options
from tests.sweeps import swept

AT = {"x0": 100.0, "vol": 0.2, "r": 0.05, "s": 100.0, "v": 0.04, "xi": 0.3}
CASES = {
    "call": (options.CALL, options.call, ["x0", "vol"]),
    "digital": (options.DIGITAL, options.digital, ["x0", "vol"]),
    "barrier": (options.KNOCK_OUT, options.knock_out, ["x0", "vol"]),
    "heston": (options.HESTON, options.heston, ["s", "v"]),
}
WALK = sp.Model(x0=0.5, diffusion=lambda s: s, horizon=1.0, terminal_reward=lambda x: x, params={"s": 2.0})


def assert_covers(table, exact, rtol=0.01):
    values, bars = table.to_numpy()[:, ::2], table.to_numpy()[:, 1::2]
    assert np.all(abs(values - np.reshape(exact, values.shape)) <= bars + 1e-5 * abs(values))
    assert np.all(bars <= rtol * abs(values))


@pytest.mark.parametrize("name", swept(CASES, quick=["digital"]))
def test_greeks_of_both_orders_are_within_one_percent(name):
    model, price, names = CASES[name]
    assert_covers(model.sensitivities(names, order=2), [options.derivatives(price, one, AT[one]) for one in names])


@pytest.mark.verify
@pytest.mark.parametrize(
    ("model", "of", "exact", "method"),
    [
        (options.CALL, sp.Mean(), options.derivatives(options.call, "x0", 100.0)[0], "pathwise"),
        (WALK, sp.Probability(above=1.5), norm.pdf(0.5) / 2, "coupled differences"),
    ],
)
def test_bars_cover_in_nine_seeds_of_ten(model, of, exact, method):
    tables = [model.sensitivities("x0", of=of, rtol=0.03, seed=seed) for seed in range(20)]
    assert sum(abs(one.value["x0"] - exact) <= one.error["x0"] for one in tables) >= 18
    assert tables[0].attrs["methods"] == {"x0": method}


@pytest.mark.verify
def test_a_tail_mean_a_jump_rate_and_a_barrier_in_three_dimensions():
    assert_covers(WALK.sensitivities("s", of=sp.CVaR(0.05)), -norm.pdf(norm.ppf(0.05)) / 0.05)
    counted = sp.Model(
        x0=[0.0] * 3,
        jumps=[sp.Jumps(lambda rate: rate, 1.0, on=0)],
        horizon=1.0,
        terminal_reward=lambda x: x[0] ** 2,
        params={"rate": 2.0},
    )
    assert_covers(counted.sensitivities("rate"), 5.0)
    wall = sp.Model(x0=[1.0] * 3, diffusion=1.0, boundaries=[sp.Absorb(below=0.0, on=0, reward=1.0)], horizon=1.0)
    assert_covers(wall.sensitivities("x0[0]"), -2 * norm.pdf(1.0))


@pytest.mark.verify
def test_grad_goes_through_a_table_unless_it_has_a_step():
    def slope(knots):
        model = WALK.replace(terminal_reward=lambda x: jnp.interp(x, np.array(knots), np.array([0.0, 1.0, 3.0])))
        return jax.grad(lambda x0: model.evaluate_returns(x0, solver=sp.MonteCarlo(paths=2**14, steps=2)).mean())(0.5)

    assert slope([0.0, 1.0, 2.0]) == pytest.approx(np.diff(norm.cdf([0, 1, 2], 0.5, 2)) @ [1, 2], abs=0.01)
    with pytest.raises(sp.SolverError, match="may jump"):
        slope([0.0, 1.0, 1.0])


def test_theta_keeps_periodic_dates_where_they_are():
    """Each of the four dates and the horizon pays its time from the start."""
    square = {"terminal_reward": lambda x: x**2, "events": [sp.At(every=0.25, reward=lambda x: x**2)]}
    assert_covers(sp.Model(x0=0.0, diffusion=1.0, horizon=1.1, **square).sensitivities("t0"), -5.0)


def test_a_search_is_a_jump():
    model = sp.Model(
        x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x: jnp.searchsorted(jnp.array([0.0, 1.0]), x)
    )
    assert_covers(model.sensitivities("x0", atol=0.01), norm.pdf(0) + norm.pdf(1), rtol=0.02)


@pytest.mark.skipif("jax_remat3" not in jax.config.values, reason="This JAX has only one kind of checkpoint.")
def test_a_digital_inside_a_checkpoint_is_a_jump():
    before = jax.config.values["jax_remat3"]
    jax.config.update("jax_remat3", True)
    try:
        assert may_jump(jax.checkpoint(lambda x: jnp.where(x > 0, 1.0, 0.0)), 1.0)
    finally:
        jax.config.update("jax_remat3", before)


@pytest.mark.parametrize(
    ("function", "is_step"),
    [
        (lambda x: np.tanh(1e5 * x) + 100 * x**2, True),
        (lambda x: np.clip(1e3 * x, 0, 1), True),
        (lambda x: np.tanh(10 * x), False),
        (lambda x: np.maximum(x, 0), False),
        (lambda x: np.sin(20 * x), False),
    ],
)
def test_only_a_narrow_step_stands_out_in_a_scan(function, is_step):
    values = function(np.linspace(-0.71, 0.7, 257))[:, None]
    assert (_step_heights(values).max() > 1e-3) == is_step


@pytest.mark.verify
@pytest.mark.parametrize(
    ("payoff", "exact"),
    [
        (lambda x: x.sum() + 5 * jnp.tanh(1e5 * (x.sum() - 1)), 1 + 10 * norm.pdf(1, 0, 3**0.5)),
        (lambda x: x[0] + 100 * jnp.clip(1e6 * (x[0] - 3.3), 0, 1), 1 + 100 * norm.pdf(3.3)),
    ],
)
def test_a_steep_step_is_a_jump(payoff, exact):
    model = sp.Model(x0=np.zeros(3), diffusion=1.0, horizon=1.0, terminal_reward=payoff)
    assert_covers(model.sensitivities("x0[0]", rtol=0.03), exact, rtol=0.03)


@pytest.mark.verify
def test_grad_refuses_a_steep_step_and_takes_a_wide_one():
    def slope(steepness):
        model = WALK.replace(terminal_reward=lambda x: jnp.tanh(steepness * x))
        solver = sp.MonteCarlo(paths=2**14, steps=2)
        return jax.jit(jax.grad(lambda x0: model.evaluate_returns(x0, solver=solver).mean()))(0.5)

    assert slope(30.0) == pytest.approx(2 * norm.pdf(0, 0.5, 2), abs=0.02)
    with pytest.raises(sp.SolverError, match="terminal_reward has a step"):
        slope(1e5)


@given(st.lists(st.floats(-3, 3), min_size=7, max_size=7), st.sampled_from([0, 3, 6]))
def test_a_stencil_is_exact_on_polynomials_of_degree_six(coefficients, below):
    stencil = Stencil(0.5, below)
    found = stencil.weights[0] @ np.polynomial.Polynomial(coefficients)(stencil.moves)
    assert found == pytest.approx([coefficients[1], 2 * coefficients[2]], abs=1e-7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"wrt": "volatility"}, "Did you mean 'vol'"),
        ({"wrt": []}, "wrt must be"),
        ({"wrt": "x0", "order": 3}, "order must be"),
        ({"wrt": "x0", "of": "mean"}, "of must be"),
    ],
)
def test_a_bad_question_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        options.CALL.sensitivities(**arguments)
