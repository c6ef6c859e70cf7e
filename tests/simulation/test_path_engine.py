"""The engine takes new kinds of event, can be stopped and resumed, and gives the same paths in each back end."""

import logging
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Gamma, LogNormal, Normal, Poisson
from scipy import special

import sdeprob as sp
from sdeprob._tracing.batching import over_paths
from sdeprob.accuracy.solution import Task
from sdeprob.problem.build import build_problem, with_its_start
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.simulation import loops, native_backend
from sdeprob.simulation.engine import Simulation, advance_path, start_path
from sdeprob.simulation.events import events_of
from sdeprob.simulation.events.protocol import Event
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import simulate_all, simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.sobol import SobolBridge
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.solvers.monte_carlo.planning import path_sizes, plan_simulation
from sdeprob.solvers.monte_carlo.saved import observe
from tests import families
from tests.simulation.native.running import by_vmap
from tests.simulation.native.test_primitives import CONTROL_FLOW
from tests.sweeps import swept


class Engine:
    """One batch of paths of a model, with any further events."""

    def __init__(self, model, *more, paths=4096):
        with jax.enable_x64(True):
            problem = build_problem(model)
            grid = TimeGrid.over(find_timeline(problem, problem.horizon, np.zeros((1, 1))), 40)
            noise = NoiseSource(np.uint32([0, 7]), SobolBridge.on(grid, 1, 0.5, scrambles=1))
            simulation = Simulation(problem, grid, noise, None)
            events = (*events_of(problem), *more)

            def start(number):
                return start_path(simulation, noise.origin(problem, jnp.zeros(1), number), events)

            self.first = jax.jit(partial(over_paths, start))(np.arange(paths, dtype=np.uint32))

        def keep(_, state):
            return state._replace(origin=None, memory=(), remainder=None)

        @jax.jit
        def run(states, first, last):
            return over_paths(
                lambda state: advance_path(simulation, state, first, last, Platen(), keep, Loops(), events), states
            )

        self._run = run

    def run(self, state, last, first=0):
        """The state to go on from, and the paths as they are saved."""
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, self._run(state, np.int32(first), np.int32(last)))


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
    whole, resumed = engine.run(engine.first, 20)[1], engine.run(engine.run(engine.first, 7)[0].take(order), 20, 7)[1]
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


EVERY_EVENT = sp.Model(
    x0={"s": Normal(0.0, 0.1), "v": 0.5},
    drift=lambda s, v, k: {"s": -k * jnp.sin(s), "v": 0.5 - v},
    diffusion=lambda v, t: {"s": jnp.sqrt(v + 0.1) * (1 + (t > 0.4)), "v": 0.3},
    correlation=0.5,
    nonnegative="v",
    reward=lambda high, t: high * jnp.interp(t, jnp.array([0.0, 0.7, 1.0]), jnp.array([1.0, 2.0, 0.5])),
    discount_rate=lambda v: 3 * v,
    jumps=[sp.Jumps(lambda v: 1 + 2 * v, size=Normal(0.0, 0.3), on="s", reward=LogNormal(0.0, 0.5))],
    events=[sp.At(every=0.3, reward=lambda s: s, update=lambda s: {"s": s / 2})],
    boundaries=[sp.Absorb(above=1.5, on="s", reward=Normal(3.0, 1.0)), sp.Reflect(below=-1.0, on="s", reward=1.0)],
    track={"high": sp.Max("s")},
    params={"k": LogNormal(0.0, 0.3)},
    horizon=1.0,
)
MODELS = {
    "every event": lambda: EVERY_EVENT,
    "rejection": lambda: sp.Model(x0=0.0, horizon=1.0, jumps=[sp.Jumps(3.0, size=Gamma(0.7), reward=Poisson(12.0))]),
    **{
        name: lambda name=name: families.CASES[name]()[0]
        for name in ("heston-calm", "two-barrier", "ball-5d", "regimes")
    },
    "quadratic-50d": lambda: families.quadratic(d=50)[0],
}


def planned(model, paths):
    """A simulation with Sobol points and graded steps, and two starts for it."""
    with jax.enable_x64(True):
        problem = with_its_start(model, build_problem(model))
        starts = model._starts(None) + np.array([[0.0], [0.01]])
        task = Task(problem, starts, 0.01, np.uint32([0, 5]))
        return plan_simulation(task, path_sizes(paths, 20, 3.0, 2.0)).simulation, starts


def observed(model, paths=range(3, 204)):
    simulation, starts = planned(model, len(paths))
    return simulate_levels(simulation, starts, paths, Platen(), observe)


def assert_same_paths(first, second):
    """The normals have float32's digits, and the back ends round them differently."""
    np.testing.assert_array_equal(first.absorber, second.absorber)
    jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, rtol=2e-4, atol=2e-4), first, second)


@pytest.mark.parametrize("name", swept(MODELS, quick=["two-barrier"]))
def test_both_back_ends_give_the_same_paths(name, request, caplog):
    model = MODELS[name]()
    with caplog.at_level(logging.INFO, "sdeprob"):
        natively = observed(model)
    # Newer versions of JAX do not give the code of their samplers by rejection.
    assert not caplog.records or (name == "rejection" and not jax.__version__.startswith("0.10."))
    request.getfixturevalue("only_xla")
    assert np.ptp(natively.value[-1], axis=-1).min() > 0
    assert_same_paths(natively, observed(model))


@pytest.mark.parametrize("name", ["every event", "two-barrier"])
@pytest.mark.verify
def test_an_accelerators_loops_give_the_same_paths(name, request, monkeypatch):
    natively = observed(MODELS[name]())
    request.getfixturevalue("only_xla")
    monkeypatch.setattr(loops, "is_accelerated", lambda: True)
    assert_same_paths(natively, observed(MODELS[name]()))


def test_a_path_does_not_depend_on_its_neighbours_or_on_the_threads(monkeypatch):
    simulation, starts = planned(EVERY_EVENT, 1000)
    together = simulate_all(simulation, starts, range(1000), Platen(), observe)
    monkeypatch.setattr(native_backend, "THREADS", 1)
    chosen = np.random.default_rng(0).permutation(1000)[:77]
    apart = simulate_all(simulation, starts[1:], chosen, Platen(), observe)
    jax.tree.map(lambda whole, part: np.testing.assert_array_equal(whole[..., 1:, chosen], part), together, apart)


def test_other_sizes_starts_and_numbers_compile_nothing(monkeypatch):
    model = families.ou()[0]
    model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.05)
    monkeypatch.setattr(native_backend, "Kernel", None)
    other = model.replace(params={"theta": 2.0, "level": 1.0})
    means = other.evaluate_returns([0.0, 1.0, 2.0], solver=sp.MonteCarlo(), tol=0.01).mean()
    assert means == pytest.approx(2 + np.array([-1, 0, 1]) / 2.5, abs=0.01)


def test_a_primitive_that_the_kernel_lacks_goes_to_xla(caplog):
    model = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x: jax.scipy.special.digamma(2 + x**2))
    with caplog.at_level(logging.INFO, "sdeprob"):
        returns = model.evaluate_returns(solver=sp.MonteCarlo())
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    assert returns.mean() == pytest.approx(weights @ special.digamma(2 + nodes**2) / weights.sum(), abs=1e-3)
    assert "digamma" in caplog.text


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
    def draws(key_data, mean):
        return jax.random.poisson(jax.random.wrap_key_data(key_data), mean, (2,))

    arguments = np.arange(16, dtype=np.uint32).reshape(2, 8), np.geomspace(1.5, 50, 8, dtype=np.float32)
    ours = jax.jit(lambda *paths: over_paths(draws, *paths))(*arguments)
    np.testing.assert_array_equal(ours, jax.jit(jax.vmap(draws, -1, -1))(*arguments), strict=True)


@pytest.mark.parametrize("function", CONTROL_FLOW)
def test_batching_agrees_with_vmap_on_control_flow(function):
    x = np.random.default_rng(0).normal(size=(3, 7))
    with jax.enable_x64(True):
        ours = jax.jit(partial(over_paths, partial(function, 0.7)))(x)
    expected = by_vmap(function, x, shared=[0.7])
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-12, strict=True), ours, expected)


def test_a_coefficient_may_check_its_input_with_equinox():
    model = sp.Model(x0=1.0, drift=lambda x: -eqx.error_if(x, x > 100, "too large"), reward=lambda x: x, horizon=1.0)
    assert model.evaluate_returns(solver=sp.MonteCarlo(steps=100)).mean() == pytest.approx(1 - np.exp(-1), abs=1e-4)


def test_the_bridges_directions_do_not_hang_on_rounding():
    grid = TimeGrid.graded(10.0, 82, 3.33)
    first, *others = (SobolBridge.on(grid, 1, 5 + 1e-13 * nudge, 8).rotation for nudge in range(8))
    assert max(abs(other - first).max() for other in others) < 1e-6
