"""A function is read afresh for each call, compiled once for each program, and takes no index out of range."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Categorical, MixtureSameFamily, Normal

import sdeprob as sp
from sdeprob._runtime import compiling
from sdeprob.problem.build import build_problem
from sdeprob.simulation import xla_backend
from tests.sweeps import swept

BM = {"x0": 0.0, "diffusion": 1.0, "horizon": 1.0}
TABLE = jnp.arange(10.0)
SETTINGS = {"level": 1.0}
FIXED = sp.MonteCarlo(paths=2048, steps=4)


def high(x):
    return SETTINGS["level"] + 0 * x


def added(total, _):
    return total + SETTINGS["level"], None


READERS = {
    "cond": lambda x: jax.lax.cond(x < 9, high, high, x),
    "jit": jax.jit(high),
    "scan": lambda x: jax.lax.scan(added, 0 * x, length=1)[0],
    "piecewise": lambda x: jnp.piecewise(x, [x < 9], [high, high]),
}


@pytest.mark.parametrize("name", READERS)
def test_a_changed_global_is_seen_through_jaxs_own_caches(name, monkeypatch):
    model = sp.Model(x0=0.0, reward=lambda x: READERS[name](x), horizon=1.0)
    for level in (3.0, 7.0):
        monkeypatch.setitem(SETTINGS, "level", level)
        assert build_problem(model).reward(build_problem(model).point(0.0, jnp.zeros(1))) == level


def with_slope(slope, kind):
    def same(x):
        return x

    function = kind(same)
    if kind is jax.custom_jvp:
        function.defjvp(lambda primals, tangents: (function(*primals), slope * tangents[0]))
    else:
        function.defvjp(lambda x: (x, None), lambda _, cotangent: (slope * cotangent,))
    return sp.Model(**BM, terminal_reward=lambda x: function(x))


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
@pytest.mark.verify
def test_a_rule_of_differentiation_is_part_of_the_program(kind):
    for slope in (3.0, 5.0):
        model = with_slope(slope, kind)
        assert jax.grad(lambda x0: model.evaluate_returns(x0, solver=FIXED).mean())(0.0) == pytest.approx(slope, 1e-4)  # noqa: B023


def on_the_host(function, x):
    return jax.pure_callback(function, x.astype("float32"), x, vmap_method="expand_dims")


def named_callback(levels):
    def host(x):
        return np.full(x.shape, levels[0], "float32")

    return sp.Model(**BM, terminal_reward=lambda x: on_the_host(host, x))


def inline_callback(levels):
    def reward(x):
        return on_the_host(lambda x: np.full(x.shape, levels[0], "float32"), x)

    return sp.Model(**BM, terminal_reward=reward)


@pytest.mark.parametrize("declared", [named_callback, inline_callback])
@pytest.mark.verify
@pytest.mark.filterwarnings("ignore:.*gave one return")  # a callback may pay otherwise where no path has been
def test_a_host_callback_is_part_of_the_program(declared):
    levels = [3.0]
    assert declared(levels).evaluate_returns(solver=FIXED).mean() == pytest.approx(3)
    levels[0] = 5.0  # the first callback now gives another number than an equal new one
    assert declared([3.0]).evaluate_returns(solver=FIXED).mean() == pytest.approx(3)


def test_the_same_host_callback_is_the_same_program():
    model = named_callback([3.0])
    assert jax.tree.structure(build_problem(model)) == jax.tree.structure(build_problem(model.replace(x0=0.3)))


def test_other_numbers_in_a_lambda_are_the_same_program():
    first, second = (build_problem(sp.Model(**BM, drift=lambda x, rate=rate: -rate * x)) for rate in (0.3, 0.4))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert second.declared_drift(second.point(0.0, jnp.ones(1))) == pytest.approx(-0.4)


@pytest.mark.verify
def test_old_code_is_dropped_and_the_users_own_is_kept(monkeypatch, only_xla):
    users_function = jax.jit(lambda x: x + 1)
    users_function(1.0)
    monkeypatch.setattr(compiling, "_MOST_PROGRAMS", 2)
    for power in (5, 7, 9):
        sp.Model(**BM, terminal_reward=lambda x, power=power: x + 0 * x**power).evaluate_returns(solver=FIXED, tol=1)
    assert 1 <= xla_backend.apply_to_chunk._with_options._cache_size() <= 2
    assert users_function._cache_size() == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"reward": lambda x: x[2]},
        {"reward": lambda x: x[-3]},
        {"terminal_reward": lambda x: x[np.array([0, 2])].sum()},
        {"drift": lambda x: jnp.zeros(2).at[2].set(1.0)},
    ],
)
def test_a_fixed_index_out_of_range(arguments):
    with pytest.raises(sp.ModelError, match=rf"{next(iter(arguments))} takes the index (2|-3) of an axis of 2 entries"):
        sp.Model(x0=[1.0, 2.0], horizon=1.0, **arguments)


SHORT = {
    "time": {"reward": lambda t, x: x + TABLE[(11 * t).astype(int)]},
    "the last moment": {"reward": lambda t, x: x + TABLE[(10.001 * t).astype(int)]},
    "the state": {"terminal_reward": lambda x: TABLE[(5 * abs(x)).astype(int)]},
    "no horizon": {"reward": lambda t, x: x + TABLE[t.astype(int)], "horizon": None, "discount_rate": 0.1},
    "a date": {"events": [sp.At(every=1 / 12, reward=lambda index: TABLE[index])]},
}
ENOUGH = {
    "a table that ends with the horizon": ({"reward": lambda t, x: x + TABLE[(10 * t).astype(int)]}, 4.5),
    "a clipped index": ({"reward": lambda t, x: x + TABLE[jnp.clip((20 * t).astype(int), 0, 9)]}, 6.75),
    "a masked one": ({"reward": lambda t, x: x + jnp.where(t < 0.5, TABLE[(20 * t).astype(int)], 0)}, 2.25),
    "states that no path reaches": ({"terminal_reward": lambda x: x + TABLE[(abs(x) / 100).astype(int) + 1]}, 1.0),
}


@pytest.mark.parametrize("name", swept(SHORT, quick=["time", "a date"]))
def test_a_table_that_is_too_short(name):
    with pytest.raises(sp.ModelError, match=r"takes the index 1\d of an axis of 10 entries at t = .*traced_functions"):
        sp.Model(**BM | SHORT[name]).evaluate_returns()


@pytest.mark.parametrize("name", swept(ENOUGH, quick=["a table that ends with the horizon"]))
def test_an_index_that_does_no_harm(name):
    arguments, mean = ENOUGH[name]
    assert sp.Model(**BM | arguments).evaluate_returns(solver=sp.MonteCarlo(), tol=0.05).mean() == pytest.approx(
        mean, abs=0.02
    )


def test_an_integrator_that_steps_within_a_step_is_refused():
    with pytest.raises(sp.SolverError, match="HalfSolver reads the noise within a step"):
        sp.Model(**BM, reward=lambda x: x).evaluate_returns(
            solver=sp.MonteCarlo(integrator=diffrax.HalfSolver(diffrax.Heun()))
        )


def mixed(weight, top):
    prior = MixtureSameFamily(Categorical(jnp.array([1 - weight, weight])), Normal(jnp.array([0.0, top]), 0.1))
    return sp.Model(x0=0.0, reward=lambda p: p, horizon=1.0, params={"p": prior}).evaluate_returns(solver=FIXED).mean()


@pytest.mark.verify
def test_a_mixtures_weight_has_no_gradient_and_its_components_do():
    with pytest.raises(sp.SolverError, match=r"draws of params\['p'\] jump"):
        jax.eval_shape(jax.grad(mixed), 0.3, 1.0)
    assert jax.jit(jax.grad(mixed, 1))(0.3, 1.0) == pytest.approx(0.3, abs=4 * (0.21 / 2048) ** 0.5)


def second_derivative(statistic, **arguments):
    model = sp.Model(**BM | {"terminal_reward": lambda x: x**2} | arguments)
    return jax.grad(jax.grad(lambda x0: statistic(model.evaluate_returns(x0, solver=FIXED))))


BENT = {
    "a call": (sp.Returns.mean, {"terminal_reward": lambda x: jnp.maximum(x, 0)}),
    "relu": (sp.Returns.mean, {"terminal_reward": lambda x: jax.nn.relu(x)}),
    "a Reflect": (sp.Returns.mean, {"boundaries": [sp.Reflect(below=-1.0)]}),
    "a quantile": (lambda returns: returns.quantile(0.3), {}),
    "CVaR": (lambda returns: returns.cvar(0.3), {}),
    "a kink in expect": (lambda returns: returns.expect(lambda z: abs(z - 1)), {}),
}


@pytest.mark.parametrize("name", swept(BENT, quick=["a call", "CVaR"]))
def test_a_second_derivative_across_a_kink_is_refused(name):
    statistic, arguments = BENT[name]
    with pytest.raises(sp.SolverError, match="A second derivative would miss a term"):
        jax.eval_shape(second_derivative(statistic, **arguments), 0.5)


@pytest.mark.verify
def test_a_smooth_second_derivative_is_right():
    places, weights = np.polynomial.hermite_e.hermegauss(40)
    exact = 2 + weights @ (0.25 / np.cosh(places / 2) ** 2) / weights.sum()
    curvature = second_derivative(sp.Returns.mean, terminal_reward=lambda x: x**2 + jax.nn.softplus(x))
    assert jax.jit(curvature)(0.0) == pytest.approx(exact, abs=0.003)
