"""Compilation, caching, and JAX's transformations."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sdeprob as sp
from tests import families

SIZES = sp.MonteCarlo(paths=4096, steps=46)
K = 1.0


def test_importing_touches_nothing():
    script = (
        "import sys, jax, sdeprob; jax.config.update('jax_num_cpu_devices', 2);"
        "assert jax.device_count() == 2 and not jax.config.jax_enable_x64;"
        "assert not {'arviz', 'matplotlib', 'diffrax', 'numpyro', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_other_parameters_starts_and_equal_lambdas_compile_nothing(caplog, monkeypatch):
    # What earlier tests compiled must not fill the cache, nor what they traced spare the first call its compiling.
    monkeypatch.setattr("sdeprob._runtime.compiling._MOST_PROGRAMS", np.inf)
    families.ou(x0=0.937)[0].evaluate_returns(solver=sp.MonteCarlo(), tol=0.05)
    other, law = families.ou(theta=2.0, level=1.0, s=0.3, beta=1.0, x0=-1.0)
    with jax.log_compiles():
        returns = other.evaluate_returns(solver=sp.MonteCarlo(), seed=3)
        other.replace(params={"theta": 3}).evaluate_returns([0, 1, 2], solver=sp.MonteCarlo(), tol=0.05)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
        assert "Compiling" in caplog.text
    assert sp.distance(returns, law) < 0.02


@pytest.mark.parametrize("kind", [float, np.array, jnp.array, lambda value: np.array([value])])
def test_a_changed_global_is_seen(kind, monkeypatch):
    def reward(x):
        return K

    for value in (1.0, 2.0):
        monkeypatch.setattr(sys.modules[__name__], "K", kind(value))
        assert sp.Model(x0=0.0, reward=reward, horizon=1.0).evaluate_returns().mean() == pytest.approx(value)


def test_arrays_hidden_in_an_inner_jit_are_told_apart():
    def mean(weights):
        return sp.Model(x0=[1, 1], reward=jax.jit(lambda x: weights @ x), horizon=1.0).evaluate_returns().mean()

    assert (mean(jnp.array([1.0, 2.0])), mean(jnp.array([3.0, 4.0]))) == pytest.approx((3, 7))


def test_jit_without_sizes_names_them():
    with pytest.raises(sp.SolverError, match="paths and steps"):
        jax.jit(lambda: families.case("quadratic")[0].evaluate_returns().mean())()


def test_jit_and_vmap_reproduce_the_eager_result():
    model = families.case("quadratic")[0]
    eager = model.evaluate_returns([0.5, 1.0], solver=sp.MonteCarlo(), tol=0.03)
    traced = jax.jit(jax.vmap(lambda x0: model.evaluate_returns(x0, solver=eager.solver, tol=0.03)))(
        jnp.array([0.5, 1.0])
    )
    assert sp.distance(traced, eager).max() < 1e-3
    np.testing.assert_allclose(traced.error, eager.error, rtol=0.05)


def test_gradients_in_the_start_and_in_a_closed_over_value():
    def statistics(x0, sigma):
        model = sp.Model(x0=x0, drift=lambda x: -x, diffusion=lambda: sigma, reward=lambda x: x, discount_rate=0.5)
        returns = model.evaluate_returns(solver=SIZES)
        return returns.mean() + returns.std()

    np.testing.assert_allclose(jax.jit(jax.grad(statistics, (0, 1)))(1.0, 0.5), [2 / 3, 2 / 3], rtol=0.03)


@pytest.mark.parametrize(
    "arguments", [{"boundaries": [sp.Absorb(above=1.0, reward=1.0)]}, {"terminal_reward": lambda x: x > 1}]
)
def test_a_gradient_that_would_miss_a_term_is_refused(arguments):
    model = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, **arguments)
    with pytest.raises(sp.SolverError, match="miss a term"):
        jax.grad(lambda x0: model.evaluate_returns(x0, solver=SIZES).mean())(0.0)


@pytest.mark.verify
def test_nan_paths_are_not_hidden_under_jit():
    model = sp.Model(x0=3.0, diffusion=1.0, reward=jnp.sqrt, horizon=1.0)
    returns = jax.jit(lambda: model.evaluate_returns(solver=SIZES))()
    assert np.isnan(returns.quantile(0.5))
    assert not returns.converged


def test_a_model_that_jit_closed_over_still_runs_in_float64():
    model, solver = families.quadratic()[0], sp.MonteCarlo(paths=256, steps=46, until=10, growth=4)
    compiled = jax.jit(lambda seed: model.evaluate_returns(solver=solver, seed=seed).mean())
    assert compiled(1) == pytest.approx(model.evaluate_returns(solver=solver, tol=1, seed=1).mean(), rel=1e-4)
