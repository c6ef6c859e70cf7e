"""A model is traced again whenever anything that it could read may have changed, and only then."""

import functools
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Normal

import sdeprob as sp
from sdeprob.problem.build import current_problem

LEVEL = 1.0


def helper():
    return LEVEL


def changing(kind, monkeypatch, folder):
    """A function that gives 1, and what makes it give 2."""
    array, box, listed, path = np.ones(2), types.SimpleNamespace(level=1.0), [{"level": 1.0}], str(folder / "a.npy")
    module, number = types.ModuleType("settings"), 1.0
    module.level = 1.0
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

    marked.level, mapped, bound = 1.0, jax.vmap(lambda x: x * LEVEL), functools.partial(with_default, level=1.0)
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


def test_an_unchanged_model_is_not_traced_again():
    model = sp.Model(x0=0.0, reward=lambda x: jnp.exp(helper() * x), horizon=1.0, terminal_reward=Normal(0.0, 1.0))
    with jax.enable_x64(True):
        wide = current_problem(model)
        assert current_problem(model) is wide
    assert wide.is_float64 and not current_problem(model).is_float64


def test_importing_loads_nothing_heavy_and_every_name_is_there():
    script = "import sys, sdeprob; print({'equinox', 'scipy.special', 'optax', 'numpyro'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "set()"
    assert all(getattr(sp, name).__name__.endswith(name) and name in dir(sp) for name in sp.__all__)
