"""The ways in which the engine saves work must change no result."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sdeprob as sp
from sdeprob.paths import chunks, dropping
from sdeprob.paths.batching import over_paths
from sdeprob.paths.dropping import plan_stops
from sdeprob.paths.engine import Simulation
from sdeprob.paths.time_grid import TimeGrid
from tests import families


def test_dropping_ended_paths_changes_no_draw_and_no_error(monkeypatch):
    model, plans = families.case("two-barrier")[0], []

    def evaluate(planner):
        monkeypatch.setattr(dropping, "plan_stops", planner)
        return model.evaluate_returns([0.0, 0.9, 2.0], solver=sp.MonteCarlo(paths=70_001, steps=200, until=12), tol=1)

    def recorded(*arguments):
        plans.append(plan_stops(*arguments))
        return plans[-1]

    monkeypatch.setattr(chunks, "_threads", lambda: 1)  # so that these few paths fill many rounds on any machine
    dropped, whole = evaluate(recorded), evaluate(lambda simulation, *_: [int(simulation.save_pairs[-1])])
    assert len(plans) == 2 and all(len(plan) > 1 for plan in plans)
    np.testing.assert_array_equal(dropped._estimate.draws, whole._estimate.draws)
    np.testing.assert_array_equal(dropped.error, whole.error)


@pytest.mark.parametrize(("ending", "most_work"), [(1.0, 0.3), (0.8, 0.5), (0.1, 1.0)])
def test_paths_are_stopped_early_only_where_that_saves_work(ending, most_work):
    simulation, rng = Simulation(None, TimeGrid.graded(1.0, 1000), None, np.array([500])), np.random.default_rng(0)
    ends = np.where(rng.random(10_000) < ending, rng.exponential(0.05, 10_000), np.inf)
    stops = plan_stops(simulation, ends, 10**7, 10**4)
    work = sum((ends > before / 500).mean() * stop / 500 for before, stop in zip([0, *stops], stops, strict=False))
    assert stops[-1] == 500 and work <= most_work


def test_batching_agrees_with_vmap_in_values_and_gradients():
    def function(weights, x, t):
        joined = jnp.array([x[0] * t, 2.0, jax.nn.relu(x[2])]) + weights @ x
        longer = jnp.concatenate([joined, weights[0], x[:0]])
        branch = jax.lax.cond(t > 0, jnp.sin, jnp.cos, x.sum())
        return {"wide": jnp.where(x[:, None] > t, weights, x), "long": longer**2 / (2 + branch), "fixed": weights[1]}

    rng = np.random.default_rng(0)
    weights, x, t = (rng.normal(size=shape).astype(np.float32) for shape in [(3, 3), (3, 3), 3])

    def outcome(batched):
        def total(weights):
            values = batched(lambda *path: function(weights, *path), x, t)
            return sum(jnp.sin(part).sum() for part in values.values()), values

        return jax.tree.leaves(jax.jit(jax.grad(total, has_aux=True))(weights))

    expected = outcome(lambda function, *paths: jax.vmap(function, -1, -1)(*paths))
    for ours, theirs in zip(outcome(over_paths), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def test_batching_agrees_with_vmap_on_loops_that_draw():
    def draws(words, mean):
        return jax.random.poisson(jax.random.wrap_key_data(words), mean, (2,))

    arguments = np.arange(16, dtype=np.uint32).reshape(2, 8), np.geomspace(1.5, 50, 8, dtype=np.float32)
    ours = jax.jit(lambda *paths: over_paths(draws, *paths))(*arguments)
    np.testing.assert_array_equal(ours, jax.jit(jax.vmap(draws, -1, -1))(*arguments), strict=True)


def test_a_coefficient_may_check_its_input_with_equinox():
    model = sp.Model(x0=1.0, drift=lambda x: -eqx.error_if(x, x > 100, "too large"), reward=lambda x: x, horizon=1.0)
    assert model.evaluate_returns(solver=sp.MonteCarlo(steps=100)).mean() == pytest.approx(1 - np.exp(-1), abs=1e-4)
