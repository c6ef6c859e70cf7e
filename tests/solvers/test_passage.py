"""First passage between two barriers, which `HJB` solves by the forward equation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sdeprob as sp
from sdeprob.laws.empirical import from_ranges
from tests import families
from tests.exact import barriers
from tests.sweeps import swept

MODEL, QUANTILES = families.case("two-barrier")


def walls(low, high, below=lambda t: -t, above=lambda t: t):
    return [sp.Absorb(below=low, reward=below), sp.Absorb(above=high, reward=above)]


def forward(model, x0=None, tol=0.003):
    returns = model.evaluate_returns(x0, solver=sp.HJB(), tol=tol)
    assert returns.solver.cells is None
    return returns


@given(mu=st.floats(-4, 4), s=st.floats(0.3, 3), x0=st.floats(-0.99, 0.99), beta=st.floats(0.05, 3))
def test_the_exact_law_is_within_twice_the_error(mu, s, x0, beta):
    returns = forward(MODEL.replace(drift=mu, diffusion=s, discount_rate=beta), x0, tol=0.01)
    law, z = barriers.two_barrier(mu=mu, s=s, beta=beta, x0=x0, r=-0.1), np.linspace(-1, 2, 6001)
    spread = returns.expect(lambda value: abs(value - returns.quantile(0.5)))
    assert np.trapezoid(abs(returns.cdf(z) - law.cdf(z)), z) < 2 * returns.error * spread + 5e-4  # the spacing of z


@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
@pytest.mark.parametrize("sizes", [[(8, 512), (32, 512)], [(256, 12), (256, 48)]], ids=["nodes", "steps"])
def test_the_order_is_two(sizes):
    solved = (MODEL.evaluate_returns(solver=sp.HJB(nodes=nodes, steps=steps)) for nodes, steps in sizes)
    few, many = (families.true_error(returns, QUANTILES) for returns in solved)
    assert np.log2(few / many) / 2 > 1.7


def test_moving_barriers_act_as_a_drift():
    moving = MODEL.replace(drift=1.2, boundaries=walls(lambda t: 0.7 * t - 1, lambda t: 0.7 * t + 1, -1.0, 2.0))
    assert families.true_error(forward(moving), QUANTILES) < 0.003


CHANGES = {
    "collapsing": {"boundaries": walls(lambda t: -1 / (1 + t), lambda t: 1 / (1 + t))},
    "meeting": {"boundaries": walls(lambda t: t - 1, lambda t: 1 - t / 2)},
    "a late stimulus": {"drift": lambda t: jnp.where(t > 0.37, 2.0, 0.0)},
    "a deadline": {"horizon": 0.8, "terminal_reward": lambda x: 3 * x},
    "leaky": {"drift": lambda x: 0.3 - 2 * x, "diffusion": lambda x: 1 + x / 3, "calculus": "stratonovich"},
    "a late start": {"t0": 2.0, "reward": lambda t: jnp.sin(t), "discount_rate": lambda t: t / 5},
}


@pytest.mark.parametrize("name", swept(CHANGES, quick=["meeting"]))
def test_it_agrees_with_paths(name):
    model, starts = MODEL.replace(**CHANGES[name]), [0.0, 0.6]
    returns, paths = forward(model, starts), model.evaluate_returns(starts, solver=sp.MonteCarlo(), tol=0.008)
    assert (sp.distance(returns, paths) < 2 * (returns.error + paths.error)).all()


def test_the_backward_equation_takes_the_rest():
    for model, x0 in [(MODEL, [0.0, 1.5]), (MODEL.replace(reward=lambda x: x), 0.0)]:
        assert model.evaluate_returns(x0, solver=sp.HJB(), tol=0.05).solver.cells


def test_its_sizes_serve_under_jit_for_any_start():
    solver = forward(MODEL).solver
    mean = jax.jit(lambda x0: MODEL.evaluate_returns(x0, solver=solver).mean())
    assert [mean(0.0), mean(1.5)] == pytest.approx([QUANTILES.mean(), 2.0], abs=3e-3)


@given(st.lists(st.tuples(st.floats(0.01, 1), st.integers(-3, 3), st.integers(-3, 3)), min_size=1, max_size=8))
def test_a_law_of_ranges_is_their_mixture(parts):
    masses, ranges, z = np.array(parts)[:, 0], np.array(parts)[:, 1:], np.arange(-3.25, 4, 0.5)
    low, high = np.sort(ranges).T
    expected = np.clip((z[:, None] - low) / np.maximum(high - low, 1e-9), 0, 1) @ masses / masses.sum()
    np.testing.assert_allclose(from_ranges(masses, ranges).cdf(z[None])[0], expected, atol=1e-12)


def test_a_field_inside_the_barriers_comes_from_the_backward_equation():
    assert MODEL.solve(over=(-0.5, 0.5), tol=0.02).solver.cells
