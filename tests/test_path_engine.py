"""The engine takes new kinds of event, can be stopped and resumed, and saves work without changing a result."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sdeprob.simulation.batching import over_paths
from sdeprob.simulation.dropping import plan_stops

import sdeprob as sp
from sdeprob.problem.build import build_problem
from sdeprob.simulation import chunks, dropping
from sdeprob.simulation.engine import SaveAt, Simulation, initialise, simulate
from sdeprob.simulation.events import events_of
from sdeprob.simulation.events.protocol import Event
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.sobol_bridge import SobolBridge
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.timing.timeline import find_timeline
from tests import families


class Engine:
    """One batch of paths of a model, with any further events."""

    def __init__(self, model, *more, paths=4096):
        with jax.enable_x64(True):
            self.problem = problem = build_problem(model)
            self.grid = TimeGrid.over(find_timeline(problem, problem.horizon, np.zeros((1, 1))), 40)
            self.noise = NoiseSource(np.uint32([0, 7]), SobolBridge.on(self.grid, 1, 0.5, scrambles=1))
            events, self._origins = (*events_of(problem), *more), jax.jit(self.noise.origins)
            self.first = initialise(problem, self.origin(np.arange(paths)), self.grid, events)

        @jax.jit
        def run(state, pairs):
            save_at = SaveAt(pairs[None], lambda _, saved: saved._replace(origin=None, memory=()))
            return simulate(problem, state, self.grid, self.noise, Platen(), save_at, events)

        self._run = run

    def origin(self, numbers):
        with jax.enable_x64(True):
            return self._origins(self.problem, np.zeros((1, len(numbers))), numbers.astype(np.uint32))

    def run(self, state, pairs):
        """The state to go on from, and the paths as they are saved."""
        with jax.enable_x64(True):
            state, saved = jax.tree.map(np.asarray, self._run(state, np.asarray(pairs)))
        return state, jax.tree.map(lambda array: array[0], saved)


def test_a_run_that_is_stopped_reordered_and_resumed_gives_the_same_paths():
    engine = Engine(
        sp.Model(
            x0=0.0,
            diffusion=1.0,
            reward=lambda high, t: high * (t > 0.2),
            jumps=[sp.Jumps(2.0, size=0.3)],
            events=[sp.At(every=0.3, reward=lambda x: x, update=lambda x: x / 2)],
            boundaries=[sp.Absorb(above=1.5, reward=3.0), sp.Reflect(below=-1.0, reward=1.0)],
            track={"high": sp.Max()},
            horizon=1.0,
        )
    )
    order = np.random.default_rng(0).integers(4096, size=4096)
    whole, resumed = engine.run(engine.first, 20)[1], engine.run(engine.run(engine.first, 7)[0].take(order), 20)[1]
    assert 0.05 < whole.is_alive.mean() < 0.95
    jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, rtol=1e-12), whole.take(order), resumed)


def test_a_stopping_rule_and_an_observation_are_new_events():
    class StopWhenAhead(Event):
        can_end = True

        def after_discontinuity(self, problem, state, due, memory):
            return state if due is None else state._replace(
                ending=jnp.where(state.x[0] > 0, 0, -1).astype(np.int32)
            ), memory

    class Observation(Event):
        def at_breakpoint(self, problem, state, due, origin):
            return state._replace(log_weight=state.log_weight - due.count[0] * (state.x[0] - 1) ** 2 / 2)

    model = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, events=[sp.At([0.5, 1.0])])
    stopping, filtering = Engine(model, StopWhenAhead()), Engine(model.replace(events=[sp.At([1.0])]), Observation())
    stopped, weighed = (engine.run(engine.first, 20)[1] for engine in (stopping, filtering))
    assert [stopped.is_alive.mean(), (stopped.elapsed == 0.5).mean()] == pytest.approx([3 / 8, 1 / 2], abs=0.02)
    assert np.average(weighed.x[0], weights=np.exp(weighed.log_weight)) == pytest.approx(0.5, abs=0.02)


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
    assert len(plans) >= 2 and all(len(plan) > 1 for plan in plans)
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


def test_the_bridges_directions_do_not_hang_on_rounding():
    grid = TimeGrid.graded(10.0, 82, 3.33)
    first, *others = (SobolBridge.on(grid, 1, 5 + 1e-13 * nudge, 8).rotation for nudge in range(8))
    assert max(abs(other - first).max() for other in others) < 1e-6
