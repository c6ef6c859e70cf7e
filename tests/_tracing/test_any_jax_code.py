"""A coefficient may be any JAX code: linear algebra, loops and transformed functions, under any of JAX's settings."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sdeprob as sp
from sdeprob._tracing.evaluation import evaluate
from sdeprob._tracing.jaxprs import equations
from sdeprob._tracing.serial import _takes_a_batch, bind_serially
from sdeprob.problem.build import build_problem
from sdeprob.problem.time.timeline import find_timeline

OU = {"x0": 1.0, "drift": lambda x: -x, "diffusion": 0.5}
COUPLING = 0.5 * np.eye(4) + 0.5
HOUR = 1 / 8760


def matrix(x):
    return COUPLING + 0.1 * jnp.diag(jnp.tanh(x) ** 2 + np.arange(4))


LINEAR_ALGEBRA = {
    "solve": lambda x: jnp.linalg.solve(matrix(x), x).sum(),
    "cholesky": lambda x: (jnp.linalg.cholesky(matrix(x)) @ x).sum(),
    "slogdet": lambda x: jnp.linalg.slogdet(matrix(x))[1],
    "eigvalsh": lambda x: jnp.linalg.eigvalsh(matrix(x))[0],
}


def serial(function):
    closed = jax.make_jaxpr(function)(np.ones(4))
    return lambda x: evaluate(closed, [x], bind_serially)[0]


@pytest.mark.parametrize("name", LINEAR_ALGEBRA)
def test_no_transformation_gives_lapack_a_batch(name):
    def gradients(function):
        return jax.make_jaxpr(jax.grad(lambda states: jax.vmap(function)(states).sum()))(np.ones((3, 4)))

    assert any(map(_takes_a_batch, equations(gradients(LINEAR_ALGEBRA[name]))))
    assert not any(map(_takes_a_batch, equations(gradients(serial(LINEAR_ALGEBRA[name])))))


@pytest.mark.verify
@pytest.mark.parametrize("name", ["solve", "eigvalsh"])
def test_serial_linear_algebra_has_the_same_second_derivatives(name):
    states = np.random.default_rng(0).normal(size=(3, 4))
    function = LINEAR_ALGEBRA[name]
    ours, plain = (jax.jit(jax.vmap(jax.hessian(f)))(states) for f in (serial(function), function))
    np.testing.assert_allclose(ours, plain, atol=1e-5)


@pytest.mark.verify
def test_a_drift_that_solves_a_system_does_not_hang():
    def drift(x):
        return -jnp.linalg.solve(COUPLING + 0.1 * jnp.diag(jnp.tanh(x) ** 2), x)

    model = sp.Model(x0=np.ones(4), drift=drift, diffusion=1.0, reward=lambda x: x.sum(), horizon=1.0)
    assert model.evaluate_returns(tol=0.03).mean() == pytest.approx(3.32, abs=0.01)


def window(t, opens):
    return (t > opens) & (t < opens + HOUR)


OPENINGS = jnp.array([2.3, 7.1])
WINDOWS_IN_LOOPS = {
    "scan": lambda t: lax.scan(lambda total, opens: (total + window(t, opens), None), 0.0, OPENINGS)[0],
    "map": lambda t: lax.map(lambda opens: (t - opens - HOUR / 2) ** 2 < HOUR**2 / 4, OPENINGS).sum(),
    "while": lambda t: lax.while_loop(
        lambda carry: carry[0] < 9, lambda carry: (carry[0] + 4.8, carry[1] + window(t, carry[0])), (2.3, 0.0)
    )[1],
    "nested": lambda t: lax.fori_loop(
        0, 2, lambda i, total: total + lax.fori_loop(0, 1, lambda _, inner: inner + window(t, OPENINGS[i]), 0.0), 0.0
    ),
}


@pytest.mark.parametrize("name", WINDOWS_IN_LOOPS)
def test_a_window_within_a_loop_is_found(name):
    model = sp.Model(**OU, reward=lambda x, t: x + WINDOWS_IN_LOOPS[name](t) / HOUR, horizon=10.0)
    with jax.enable_x64(True):
        timeline = find_timeline(build_problem(model), 10.0, np.ones((1, 1)))
    np.testing.assert_allclose(timeline.times[timeline.is_sharp], [2.3, 2.3 + HOUR, 7.1, 7.1 + HOUR], atol=1e-6)
    if name == "scan":
        assert model.evaluate_returns(tol=0.03).mean() == pytest.approx(3, abs=0.03)


def test_a_narrow_window_far_down_a_long_list_is_found():
    centres = np.r_[20 + np.arange(100), 7.1]
    model = sp.Model(x0=0.0, reward=lambda t: (abs(t - centres) < 5e-7).sum() * 1e6, horizon=10.0)
    assert model.evaluate_returns().mean() == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize(
    "reward",
    [
        lambda x: lax.fori_loop(0, 3, lambda i, total: total + x[i], 0.0),
        lambda x: lax.map(lambda i: x[i], jnp.arange(3)).sum(),
        lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + x[c[0]]), (0, 0.0))[1],
    ],
)
def test_an_index_out_of_range_within_a_loop(reward):
    with pytest.raises(sp.ModelError, match="index 2 of an axis of 2"):
        sp.Model(x0=[1.0, 2.0], reward=reward, horizon=1.0)


def test_a_loop_may_look_past_the_end_of_a_table_that_it_has_finished():
    def reward(x):
        return 1.0 * lax.while_loop(lambda i: (i < 2) & (x[i] > 0), lambda i: i + 1, 0)

    assert sp.Model(x0=[1.0, 2.0], reward=reward, horizon=1.0).evaluate_returns().mean() == pytest.approx(2)


@pytest.mark.verify
def test_a_table_that_is_too_short_gives_nan_under_jit():
    @jax.jit
    def outcome(horizon):
        table = jnp.array([1.0, 2.0])
        model = sp.Model(x0=0.0, reward=lambda x: table[x.astype(int)], drift=1.0, horizon=horizon)
        returns = model.evaluate_returns(solver=sp.MonteCarlo(steps=16), tol=0.5)
        return returns.mean(), returns.converged

    assert outcome(0.5) == (pytest.approx(0.5), True)
    mean, converged = outcome(3.0)
    assert np.isnan(mean) and not converged


@pytest.mark.verify
def test_an_environment_refuses_a_table_that_is_too_short():
    env = sp.Model(x0=0.0, drift=1.0, reward=lambda x: jnp.ones(2)[x.astype(int)], horizon=5.0).to_gymnasium(dt=1.1)
    env.reset(seed=0)
    env.step(0)
    env.step(0)
    with pytest.raises(sp.ModelError, match="index 2 of an axis of 2"):
        env.step(0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"reward": lambda x, t: x + 10 * (t == 1.0)},
        {"reward": lambda t, date: jnp.where(t != date, 0.0, 1.0), "params": {"date": 2.0}},
        {"drift": lambda x, t: -x * (t % 0.25 == 0)},
        {"jumps": [sp.Jumps(lambda t: 1.0 * jnp.isin(t, jnp.array([0.3, 0.7])), size=1.0)]},
    ],
)
def test_a_value_at_one_instant_points_to_a_date(arguments):
    with pytest.raises(sp.ModelError, match=r"sp\.At"):
        sp.Model(**OU | arguments, horizon=2.0)


def test_equality_may_guard_a_formula_or_test_a_whole_number():
    def reward(t):
        return jnp.where(t == 1, 1, jnp.sin(t - 1) / (t - 1)) + (jnp.floor(t) == 1) + jnp.where(t == 2, 0, 1 / (2 - t))

    assert sp.Model(**OU, reward=reward, horizon=2.0).horizon == 2


def test_a_transformed_function_gets_its_arguments_by_position():
    model = sp.Model(x0=3.0, reward=jax.jit(jax.grad(lambda x, t: t * x**2)), horizon=2.0)
    assert model.evaluate_returns().mean() == pytest.approx(12)


@pytest.mark.verify
@pytest.mark.parametrize("solver", [sp.MonteCarlo(paths=512, steps=8), sp.HJB(nodes=32, steps=8, cells=32)])
def test_strict_promotion_is_only_for_the_users_own_code(solver):
    model = sp.Model(x0=np.ones(2), drift=lambda x: -x, diffusion=0.1, reward=lambda x: x.sum(), horizon=1.0)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        cvar = jax.jit(lambda x0: model.evaluate_returns(x0, solver=solver).cvar(0.5))(jnp.ones(2))
        assert jax.config.jax_numpy_rank_promotion == "raise"
    assert cvar == pytest.approx(1.22, abs=0.03)


def test_a_copy_of_a_model_with_a_network_computes_the_same():
    network = eqx.nn.Linear("scalar", "scalar", key=jax.random.key(0))
    model = sp.Model(x0=1.0, reward=network, horizon=1.0)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.reward(2.0) == pytest.approx(network(2.0))
