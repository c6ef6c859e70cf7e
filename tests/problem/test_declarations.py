"""What a declaration means, and how a wrong one is refused."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Categorical, Normal
from scipy import stats

import sdeprob as sp

BM = {"x0": 0.0, "diffusion": 1.0}
PAIR = {"x0": {"s": 1.0, "v": 2.0}, "diffusion": 1.0}
TRIPLE = {"x0": [0.0, 0.0, 0.0], "diffusion": 1.0}

WRONG = [
    (r"reward.*jnp\.where", {**BM, "reward": lambda x: 1.0 if x > 0 else 0.0}),
    (r"reward.*jnp\.where", {**BM, "reward": lambda x: np.exp(x)}),
    (r"reward.*jnp\.where", {**BM, "reward": np.exp}),
    (r"reward.*jnp\.where", {**BM, "reward": lambda x: max(x, 0)}),
    (r"drift.*jnp\.exp", {**BM, "drift": lambda x: math.exp(x)}),
    ("reward.*two traces", {"x0": 0.0, "reward": lambda x: np.random.randn()}),
    ("drift.*two traces", {**TRIPLE, "drift": lambda x: x * np.random.randn(3)}),
    ("policy.*two traces", {**BM, "policy": lambda x: np.random.randn()}),
    ("correlation.*-1/2", {**TRIPLE, "correlation": -0.7}),
    ("correlation.*eigenvalue", {**TRIPLE, "correlation": {(0, 1): 0.9, (1, 2): 0.9, (0, 2): -0.9}}),
    ("correlation.*symmetric", {**PAIR, "correlation": [[1, 0.5], [0.2, 1]]}),
    ("correlation.*shape", {**TRIPLE, "correlation": np.eye(2)}),
    ("correlation.*two or more", {**BM, "correlation": 0.5}),
    ("correlation.*repeats", {**PAIR, "correlation": {("s", "v"): 0.5, ("v", "s"): 0.1}}),
    ("correlation.*'w'", {**PAIR, "correlation": {("s", "w"): 0.5}}),
    ("correlation.*give diffusion", {"x0": [0.0, 0.0], "correlation": 0.5}),
    ("'kapa'.*mean 'kappa'", {"x0": 1.0, "params": {"kappa": 2.0}, "reward": lambda kapa: kapa}),
    ("'time'.*mean 't'", {"x0": 1.0, "reward": lambda time: time}),
    ("params.*'t'.*clashes", {"x0": 1.0, "params": {"t": 1.0}}),
    ("params.*'x'.*clashes", {"x0": 1.0, "params": {"x": 1.0}}),
    ("params.*'s'.*clashes", {"x0": {"s": 1.0}, "params": {"s": 2.0}}),
    ("x0.*'t'.*clashes", {"x0": {"t": 1.0}}),
    ("x0 must be finite", {"x0": math.nan}),
    ("x0 must be a real number", {"x0": "1.0"}),
    ("x0 must be a real number", {"x0": [[1.0], [1.0, 2.0]]}),
    ("x0 is empty", {"x0": []}),
    ("x0.*below 0", {"x0": -1.0, "nonnegative": True}),
    ("nonnegative.*'w'", {**PAIR, "nonnegative": "w"}),
    (r"drift has shape \(2,\)", {**TRIPLE, "drift": lambda x: x[:2]}),
    ("drift.*'vol'.*mean 'v'", {**PAIR, "drift": {"vol": 1.0}}),
    ("drift.*dict of functions", {**PAIR, "drift": {"s": lambda s: s}}),
    ("drift returned None", {**BM, "drift": lambda x: None}),
    ("drift raised KeyError", {**PAIR, "drift": lambda x: x["w"]}),
    ("diffusion.*one row", {**TRIPLE, "diffusion": np.ones((2, 3))}),
    ("reward must be one number", {**TRIPLE, "reward": lambda x: x}),
    ("reward must give real", {**BM, "reward": lambda x: 1j * x}),
    ("reward cannot be a distribution", {**BM, "reward": Normal(0.0, 1.0)}),
    ("not both", {**BM, "discount_rate": 1.0, "discount_factor": 0.5}),
    ("discount_factor.*at most 1", {**BM, "discount_factor": 1.5}),
    ("horizon.*at least t0", {**BM, "t0": 2.0, "horizon": 1.0}),
    ("terminal_reward.*horizon=", {**BM, "terminal_reward": 1.0}),
    ("calculus", {**BM, "calculus": "Ito calculus"}),
    ("where.*x - 1", {**BM, "boundaries": [sp.Absorb(where=lambda x: x > 1)]}),
    ("on=.*pick one", {**PAIR, "boundaries": [sp.Absorb(below=0.0)]}),
    ("below asks for 'x'", {**BM, "boundaries": [sp.Absorb(below=lambda x: x)]}),
    ("no room", {**BM, "boundaries": [sp.Absorb(below=1.0), sp.Reflect(above=-1.0)]}),
    ("boundaries must be a list", {**BM, "boundaries": [1.0]}),
    ("repeat a name", {**BM, "boundaries": [sp.Absorb(below=-1, name="a"), sp.Absorb(above=1, name="a")]}),
    ("drift asks for 'action'", {**BM, "drift": lambda action: action}),
    ("only a policy", {**BM, "reward": lambda accrued: accrued}),
    ("policy gives shape", {**BM, "actions": [0.0, 1.0], "policy": lambda x: jnp.ones(2)}),
    (
        "there are 2 actions",
        {**BM, "actions": [0, 1], "policy": lambda: Categorical(jnp.ones(3) / 3)},
    ),
]


@pytest.mark.parametrize(("message", "arguments"), WRONG, ids=[message for message, _ in WRONG])
def test_a_wrong_declaration_fails_at_construction(message, arguments):
    with pytest.raises(sp.ModelError, match=message):
        sp.Model(**arguments)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("or else where", lambda: sp.Absorb()),
        ("exactly one", lambda: sp.Reflect()),
        ("where must be a function", lambda: sp.Absorb(where=1.0)),
        ("name", lambda: sp.Absorb(below=0.0, name="horizon")),
        ("low <= high", lambda: sp.Interval(1.0, 0.0)),
    ],
)
def test_a_wrong_part_fails_at_construction(message, make):
    with pytest.raises(sp.ModelError, match=message):
        make()


def rate(x0=2.0, **arguments):
    """Returns the drift that the declaration gives at its start."""
    return sp.Model(x0=x0, **arguments).generator(lambda x: x)(x0)


class Scale(eqx.Module):
    weight: jax.Array

    def __call__(self, observation):
        return self.weight * observation


@pytest.mark.parametrize(
    ("drift", "expected"),
    [
        (jnp.tanh, math.tanh(2)),
        (jnp.sum, 2),
        (jax.nn.relu, 2),
        (abs, 2),
        (Scale(jnp.array(3.0)), 6),
        (functools.partial(jnp.maximum, 5.0), 5),
        (functools.partial(lambda x, k: k * x, k=4.0), 8),
        (jax.jit(lambda k, x: k - x), 5),
        (lambda t, x, /, *, k: t + x * k, 15),
        (lambda x, other=10.0: other * x, 20),
        (lambda: 3, 3),
    ],
)
def test_functions_get_what_they_name(drift, expected):
    assert rate(drift=drift, params={"k": 7}, t0=1) == pytest.approx(expected)


def test_a_network_is_given_the_state():
    network = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0))
    x = jnp.array([0.3, -1.0])
    np.testing.assert_allclose(rate(x, drift=network), network(x), rtol=1e-5)


def test_a_key_x_is_the_component():
    model = sp.Model(x0={"x": 1.0, "y": 2.0}, reward=lambda x, y: x + 10 * y, horizon=1.0)
    assert model.evaluate_returns().mean() == pytest.approx(21)


def test_an_interval_clips_the_policy():
    actions = sp.Interval(-1.0, lambda x: x / 4)
    assert rate(drift=lambda action: action, actions=actions, policy=lambda x: 9 * x) == 0.5


def test_actions_need_a_policy_to_be_evaluated():
    model = sp.Model(**BM, drift=lambda action: action, actions=[-1, 1], horizon=1.0)
    with pytest.raises(sp.ModelError, match="policy="):
        model.evaluate_returns()


@pytest.mark.parametrize(
    ("arguments", "variance"),
    [
        ({"x0": jnp.zeros((2, 2)), "diffusion": jnp.ones((2, 2)), "horizon": 1.0}, 4 / 3),
        ({"x0": [0, 0], "diffusion": [1.0, 0.5], "discount_rate": 0.5}, 5),
        ({"x0": [0, 0], "diffusion": [[1.0], [0.5]], "discount_rate": 0.5}, 9),
        ({"x0": [0, 0], "diffusion": [1.0, 0.5], "correlation": -0.5, "discount_rate": 0.5}, 3),
    ],
)
def test_the_forms_of_noise(arguments, variance):
    returns = sp.Model(reward=lambda x: x.sum(), **arguments).evaluate_returns()
    assert sp.distance(returns, stats.norm(0, math.sqrt(variance))) < 0.02


def test_correlation_skips_components_without_noise_and_may_name_parameters():
    model = sp.Model(
        x0={"z": 0.0, "quiet": 0.0, "a": [0.0, 0.0]},
        diffusion={"a": [2.0, 3.0], "z": 1.0},
        correlation=lambda rho: {(0, 3): rho},
        params={"rho": 0.25},
    )
    assert model.generator(lambda z, a: z * a[1])(model.x0) == pytest.approx(0.75)
    assert model.generator(lambda z, a, quiet: z * a[0] + quiet**2)(model.x0) == 0


def test_a_shared_noise_cancels_and_batch_axes_come_first():
    model = sp.Model(x0=[0.0, 0.0], diffusion=[[1.0, 0.0], [1.0, 0.0]], reward=lambda x: x[0] - x[1], horizon=1.0)
    returns = model.evaluate_returns([[0.0, 0.0], [1.0, 0.0]])
    np.testing.assert_allclose(returns.quantile([0, 1]), [[0, 0], [1, 1]], atol=1e-12)
    assert returns.converged.all()


@pytest.mark.verify
def test_correlation_follows_the_order_first_typed():
    model = sp.Model(
        x0={"z": 0.0, "a": 0.0, "m": 0.0},
        diffusion=1.0,
        correlation=[[1, 1, 0], [1, 1, 0], [0, 0, 1]],
        terminal_reward=lambda z, a: z - a,
        horizon=1.0,
    )
    returns = model.evaluate_returns()
    resorted = model.replace(x0=dict(sorted(model.x0.items()))).evaluate_returns()
    jitted = jax.jit(lambda model: model.evaluate_returns(solver=returns.solver))(model)
    for law in (returns, resorted, jitted):
        assert law.quantile([0, 1]).tolist() == [0, 0]
        assert law.converged


@pytest.mark.verify
def test_a_square_root_needs_nonnegative():
    model = sp.Model(
        x0=0.04,
        drift=lambda x: 0.04 - x,
        diffusion=jnp.sqrt,
        nonnegative=True,
        reward=lambda x: x,
        discount_rate=1.0,
    )
    mean = model.evaluate_returns(tol=0.02).summary().loc["mean"]
    assert abs(mean.value - 0.04) < mean.error < 0.002
    with pytest.raises(sp.SolverError, match="nonnegative"):
        model.replace(nonnegative=False).evaluate_returns()


def test_replace_changes_only_what_it_names():
    model = sp.Model(x0=1, reward=lambda a, b: a * b, params={"a": 2, "b": 3}, discount_rate=1.0)
    changed = model.replace(params={"b": 5})
    assert (changed.params, model.params) == ({"a": 2, "b": 5}, {"a": 2, "b": 3})
    assert changed.replace(discount_factor=math.exp(-2)).evaluate_returns().mean() == pytest.approx(5)
    with pytest.raises(sp.ModelError, match="mean 'b'"):
        model.replace(params={"bb": 1})
    with pytest.raises(sp.ModelError, match="mean 'reward'"):
        model.replace(rewards=1)
    with pytest.raises(AttributeError):
        model.x0 = 2


@pytest.mark.parametrize("x0", [{"s": 1.0}, {"s": [1.0, 2.0], "v": [1.0, 2.0, 3.0]}, 1.0, {"s": [], "v": 1.0}])
def test_a_start_must_have_the_states_form(x0):
    with pytest.raises(sp.ModelError, match="x0"):
        sp.Model(**PAIR, horizon=1.0).evaluate_returns(x0)


def test_a_policy_that_gives_indices_is_refused():
    arguments = {"x0": 0.0, "drift": lambda action: action, "reward": lambda x: x, "horizon": 1.0, "actions": [-1, 1]}
    with pytest.raises(sp.ModelError, match="policy gives 0, which is not in actions"):
        sp.Model(**arguments, policy=lambda x: jnp.where(x < 1, 1, 0))
    for policy in (lambda x: jnp.where(x < 2, 1, -1), lambda x: jnp.where(x < 2, 1.0, 0.0)):
        assert sp.Model(**arguments, policy=policy).evaluate_returns().mean() == pytest.approx(0.5, abs=0.01)


def test_a_payment_at_the_start_warns():
    with pytest.warns(UserWarning, match="first date at t0"):
        sp.Model(x0=0.0, events=[sp.At([0.0, 1.0], reward=1.0)], horizon=2.0)
    in_advance = sp.Model(x0=0.0, events=[sp.At([1e-6, 1.0], reward=1.0)], horizon=2.0)
    assert in_advance.evaluate_returns().mean() == pytest.approx(2)
