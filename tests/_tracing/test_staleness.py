"""A problem is built again whenever anything that its model reads has changed, and only then."""

import functools
import subprocess
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpyro.distributions import Exponential, Normal

import sdeprob as sp
from sdeprob.problem.build import build_problem, current_problem
from sdeprob.simulation.events.protocol import Event

LEVEL = 1.0


def helper():
    return LEVEL


def changing(kind, monkeypatch, folder):
    """Returns a function that gives 1, and another that makes it give 2."""
    array = np.ones(2)
    box = types.SimpleNamespace(level=1.0)
    listed = [{"level": 1.0}]
    number = 1.0
    module = types.ModuleType("settings")
    module.level = 1.0
    path = str(folder / "a.npy")
    np.save(path, 1.0)

    def rebind():
        nonlocal number
        number = 2.0

    def marked():
        return marked.level

    def with_default(level=1.0):
        return level

    def set_global():
        monkeypatch.setitem(globals(), "LEVEL", 2.0)

    marked.level = 1.0
    mapped = jax.vmap(lambda x: x * LEVEL)
    bound = functools.partial(with_default, level=1.0)
    return {
        "global": (lambda: LEVEL, set_global),
        "helper": (lambda: sum(helper() for _ in range(1)), set_global),
        "transformed": (lambda: mapped(jnp.ones(1))[0], set_global),
        "closure": (lambda: number, rebind),
        "array": (lambda: array.mean(), lambda: array.fill(2)),
        "container": (lambda: listed[0]["level"], lambda: listed[0].update(level=2.0)),
        "object": (lambda: box.level, lambda: setattr(box, "level", 2.0)),
        "module": (lambda: module.level, lambda: setattr(module, "level", 2.0)),
        "attribute": (marked, lambda: setattr(marked, "level", 2.0)),
        "default": (with_default, lambda: setattr(with_default, "__defaults__", (2.0,))),
        "partial": (bound, lambda: bound.keywords.update(level=2.0)),
        "file": (lambda: np.load(path), lambda: np.save(path, 2.0)),
    }[kind]


KINDS = "global helper transformed closure array container object module attribute default partial file"


@pytest.mark.parametrize("kind", KINDS.split())
def test_a_change_is_seen(kind, monkeypatch, tmp_path):
    read, change = changing(kind, monkeypatch, tmp_path)
    model = sp.Model(x0=0.0, reward=lambda x: read() + 0 * x, horizon=1.0)
    before = model.evaluate_returns(solver=sp.MonteCarlo()).mean()
    change()
    assert [before, model.evaluate_returns(solver=sp.MonteCarlo()).mean()] == pytest.approx([1, 2])


def test_an_unchanged_model_is_not_built_again():
    model = sp.Model(x0=0.0, reward=lambda x: jnp.exp(helper() * x), horizon=1.0, terminal_reward=Normal(0.0, 1.0))
    with jax.enable_x64(True):
        wide = current_problem(model)
        assert current_problem(model) is wide
    assert wide.is_float64 and not current_problem(model).is_float64


def assert_equal_problems(left, right):
    assert jax.tree.structure(left) == jax.tree.structure(right)
    jax.tree.map(np.testing.assert_array_equal, left, right)


def growth(y, t):
    return LEVEL * y


SCALED = jnp.frompyfunc(lambda x: LEVEL * x, 1, 1)

# Each gives a model's arguments, with one function that reads `LEVEL`.
PLACES = {
    "a policy": lambda: {"policy": lambda x: LEVEL * x, "reward": lambda action: action},
    "an interval": lambda: {
        "actions": sp.Interval(0.0, lambda x: LEVEL),
        "policy": 5.0,
        "drift": lambda action: action,
    },
    "a parameter": lambda: {"params": {"f": lambda x: LEVEL * x}, "reward": lambda x, f: f(x)},
    "a part": lambda: {"reward": {"fee": lambda x: LEVEL * x, "rent": 1.0}},
    "the order of parts": lambda: {"reward": lambda x: {"a": x, "b": x} if LEVEL == 1 else {"b": x, "a": x}},
    "a correlation": lambda: {"x0": [0.0, 0.0], "diffusion": 1.0, "correlation": lambda: LEVEL / 4},
    "a distribution": lambda: {"terminal_reward": lambda x: Normal(x, LEVEL)},
    "a family": lambda: {"terminal_reward": lambda: Normal(1.0) if LEVEL == 1 else Exponential(1.0)},
    "a jump's reward": lambda: {"jumps": [sp.Jumps(1.0, size=1.0, reward=lambda size: LEVEL * size)]},
    "a jitted helper": lambda: {"reward": jax.jit(lambda x: LEVEL * x)},
    "an inlined helper": lambda: {"reward": jax.jit(lambda x: LEVEL * x, inline=True)},
    "an ODE": lambda: {"reward": lambda x: odeint(growth, x, jnp.array([0.0, 1.0]))[-1]},
    "a ufunc": lambda: {"reward": lambda x: SCALED(x)},
    "a network": lambda: {"reward": eqx.nn.MLP("scalar", "scalar", 2, 1, lambda x: LEVEL * x, key=jax.random.key(0))},
    "a component": lambda: {"x0": {"s": 0.0, "v": 0.0}, "reward": lambda s, v: s if LEVEL == 1 else v},
}


@pytest.mark.parametrize("place", PLACES)
def test_a_change_is_seen_wherever_a_function_is_called(place, monkeypatch):
    model = sp.Model(**{"x0": 0.0, "horizon": 1.0} | PLACES[place]())
    before = current_problem(model)
    assert current_problem(model) is before
    monkeypatch.setitem(globals(), "LEVEL", 2.0)
    assert current_problem(model) is not before
    assert_equal_problems(current_problem(model), build_problem(model))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_writing_to_an_array_that_meets_the_state_is_seen(dtype, x64):
    weights = np.ones(2, dtype)
    model = sp.Model(x0=[0.0, 0.0], drift=lambda x: weights * x, horizon=1.0)
    with jax.enable_x64(x64):
        current_problem(model)
        weights.fill(3)
        (constant,) = jax.tree.leaves(current_problem(model).declared_drift)
    assert list(constant) == [3, 3]


def test_writing_to_a_models_own_array_changes_no_equal_model():
    first, second = (sp.Model(x0=0.0, drift=0.25, horizon=1.0) for _ in range(2))
    current_problem(first)
    first.drift[...] = 0.75
    assert jax.tree.leaves(current_problem(second).declared_drift) == [0.25]
    assert jax.tree.leaves(current_problem(first).declared_drift) == [0.75]


def test_a_distribution_of_the_users_own_is_sampled_afresh(monkeypatch):
    class Shifted(Normal):
        def sample(self, key, sample_shape=()):
            return LEVEL + super().sample(key, sample_shape)

    for declared in (Shifted(0.0, 1.0), lambda x: Shifted(x, 1.0)):
        model = sp.Model(x0=0.0, horizon=1.0, terminal_reward=declared)
        current_problem(model)
        monkeypatch.setitem(globals(), "LEVEL", LEVEL + 2)
        assert_equal_problems(current_problem(model), build_problem(model))


def test_a_prior_of_the_users_own_is_sampled_afresh(monkeypatch):
    class Level(Normal):
        def sample(self, key, sample_shape=()):
            return LEVEL + super().sample(key, sample_shape)

    model = sp.Model(x0=0.0, horizon=1.0, terminal_reward=lambda a: a, params={"a": Level(0.0, 1e-3)})
    for level in (1.0, 5.0):
        monkeypatch.setitem(globals(), "LEVEL", level)
        assert model.evaluate_returns(tol=0.1).mean() == pytest.approx(level, abs=1e-3)


def test_a_custom_event_is_read_afresh(monkeypatch):
    class Rent(Event):
        is_random = False

        def on_step(self, problem, step, memory, origin):
            return step.paying(LEVEL * step.length), memory

    model = sp.Model(x0=0.0, events=[Rent()], horizon=1.0)
    for level in (1.0, 5.0):
        monkeypatch.setitem(globals(), "LEVEL", level)
        assert model.evaluate_returns().mean() == pytest.approx(level)


@jax.tree_util.register_pytree_node_class
class Mutable:
    def __init__(self, level):
        self.level = level

    def tree_flatten(self):
        return (self.level,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)

    def __call__(self, x):
        return self.level + 0 * x


def test_a_pytree_that_is_changed_in_place_is_read_afresh():
    reward = Mutable(1.0)
    model = sp.Model(x0=0.0, reward=reward, horizon=1.0).replace(x0=1.0)
    means = [model.evaluate_returns().mean()]
    reward.level = np.array(2.0)
    means.append(model.evaluate_returns().mean())
    reward.level[...] = 3.0
    means.append(model.evaluate_returns().mean())
    assert means == pytest.approx([1, 2, 3])


def test_two_rules_from_defjvps_are_two_programs():
    def with_slope(slope):
        rounded = jax.custom_jvp(jnp.floor)
        rounded.defjvps(lambda tangent, result, x: slope * tangent)
        return build_problem(sp.Model(x0=0.0, reward=lambda x: rounded(x), horizon=1.0)).reward.program

    assert with_slope(3.0) == with_slope(3.0) != with_slope(5.0)


@pytest.mark.verify
def test_an_environment_follows_a_change_between_two_steps(monkeypatch):
    env = sp.Model(x0=0.0, reward=lambda x: LEVEL + 0 * x, horizon=1.0).to_gymnasium(dt=0.1)
    env.reset(seed=0)
    before = env.step(0)[1]
    monkeypatch.setitem(globals(), "LEVEL", 5.0)
    assert [before, env.step(0)[1]] == pytest.approx([0.1, 0.5])


def test_an_array_is_shared_with_the_users_own_code_in_both_precisions():
    weights = np.array([1.0, 2.0])
    users_own = jax.jit(lambda x: weights * x)
    users_own(jnp.ones(2))  # JAX now keeps a cast in float32
    weights[:] = [3, 4]
    unseen = np.array([1.0, 1.0])
    helper = jax.jit(lambda x: unseen * x)
    model = sp.Model(x0=np.ones(2), reward=lambda x: (weights * helper(x)).sum(), horizon=1.0)
    assert model.evaluate_returns().mean() == pytest.approx(7)
    assert (jnp.ones(2) * unseen).dtype == np.float32


def test_a_function_that_has_come_to_fail_is_named(monkeypatch):
    model = sp.Model(x0=0.0, reward=lambda x: LEVEL * x, horizon=1.0)
    current_problem(model)
    monkeypatch.delitem(globals(), "LEVEL")
    with pytest.raises(sp.ModelError, match="reward raised NameError"):
        current_problem(model)


def test_importing_loads_nothing_heavy_and_every_name_is_there():
    script = "import sys, sdeprob; print({'equinox', 'scipy.special', 'optax', 'numpyro'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "set()"
    assert all(getattr(sp, name).__name__.endswith(name) and name in dir(sp) for name in sp.__all__)
