"""The flows and Sketch-DP on scattered states: from the generator, and through transitions."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import Normal
from scipy import stats

import sdeprob as sp
from sdeprob._runtime import host_or_compiled
from sdeprob.solvers.bellman import basis, check
from sdeprob.solvers.bellman.generator.standardised import LEVELS, law_through
from sdeprob.solvers.flows import generator, jko, langevin, svgd
from sdeprob.solvers.flows.flow import FlowCoefficients, cells_of
from sdeprob.solvers.iteration import anderson, differentiable_fixed_point
from sdeprob.solvers.sketch_dp.generator import Sketches, SketchesInGeneratorForm
from tests import DATA, families, smooth_models
from tests.smooth_models import quadratic_law, true_errors

unrefined = pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
FLOWS = [sp.JKO, sp.SVGD, sp.Langevin]
STEPS = [jko.jko_step, svgd.svgd_step, langevin.langevin_step]
TOLERANCES = {sp.JKO: 0.01, sp.SketchDP: 0.01, sp.SVGD: 0.02, sp.Langevin: 0.02}
CELLS = cells_of(16)


def quadratic_cost(solver):
    model, starts, quantiles = smooth_models.case("quadratic-1")
    returns = model.evaluate_returns(starts, solver=solver, tol=0.02)
    return returns, true_errors(returns, quantiles)


@pytest.mark.verify
def test_the_generator_form_is_the_default_and_shows_its_work(tmp_path):
    returns, errors = quadratic_cost(sp.JKO())
    assert returns.solver.form == "generator" and (errors < np.minimum(0.005, 2 * returns.error)).all()
    history = returns.diagnostics
    assert history.snapshots.shape == (returns.solver.steps + 1, 3, returns.solver.particles)
    assert history.changes[-1] < 1e-3 * history.changes[0] and np.diff(history.energies).max() < 1e-6
    returns.save(tmp_path / "law.nc")
    assert sp.load(tmp_path / "law.nc").solver == returns.solver

    returns, errors = quadratic_cost(sp.SketchDP())
    sketch = returns.diagnostics
    assert returns.solver.form == "generator" and errors.max() < 0.005
    assert sketch.values[:2] == pytest.approx([quadratic_law(x).mean for x in sketch.states[:2]], abs=0.005)


@pytest.mark.parametrize("solver", [sp.SketchDP(basis=24, features=40), sp.JKO(basis=24)], ids=repr)
def test_a_small_solve_is_close(solver):
    returns, errors = quadratic_cost(solver)
    assert returns.solver.form == "generator" and (errors < np.minimum(0.01, 2 * returns.error)).all()


def broken(step):
    return lambda monkeypatch, kind: monkeypatch.setattr(
        kind, "flow", (whole := kind.flow)._replace(step=lambda *given: step(whole.step, *given))
    )


def cooled(step, z, coefficients, cells, length):
    return step(z, coefficients._replace(temperature=coefficients.temperature / 2), cells, length)


def wrong_matrix(monkeypatch, kind):
    whole = SketchesInGeneratorForm.representation

    def representation(method, count, has_jumps):
        right = whole(method, count, has_jumps)
        return type(right)(right.matrices * [[[1]], [[1]], [[1]], [[0.5]], [[1]]], right.gaussian, right.readout, 6)

    monkeypatch.setattr(SketchesInGeneratorForm, "representation", representation)


def no_move(monkeypatch, kind):
    monkeypatch.setattr(Sketches, "mover", lambda *_: lambda weights, drift: (0 * weights, None))


def first_order(monkeypatch, kind):
    monkeypatch.setattr(basis, "variances_along", lambda process, directions: 0.0)
    monkeypatch.setattr(basis, "_polynomial_drifts", lambda y, count: np.c_[0 * y.drift, y.drift, y.value * y.drift])


FAULTS = [(kind, fault) for kind in FLOWS for fault in (broken(lambda _, z, *rest: z), broken(cooled))]


@pytest.mark.verify
@unrefined
@pytest.mark.parametrize(
    ("kind", "fault"), [*FAULTS, (sp.SketchDP, wrong_matrix), (sp.SketchDP, no_move), (sp.JKO, first_order)]
)
def test_a_broken_method_is_wrong_and_says_so(kind, fault, monkeypatch):
    fault(monkeypatch, kind)
    sizes = {"features": 48} if kind is sp.SketchDP else {"particles": 32}
    returns, errors = quadratic_cost(kind(form="generator", basis=48, steps=48, **sizes))
    assert errors.min() > 0.04 and not returns.converged.any() and (errors < 2 * returns.error).all()


RUNS = [("quadratic-1", sp.SVGD), ("double-well", sp.SketchDP)]
RUNS += [("pendulum", sp.SVGD), ("duffing", sp.JKO), ("heston-horizon", sp.SketchDP), ("heston-horizon", sp.Langevin)]


RUNS += [("shot-noise", sp.Langevin), ("jumps", sp.SketchDP), ("merton", sp.JKO)]


@pytest.mark.verify
@pytest.mark.parametrize(("name", "kind"), RUNS)
def test_the_tolerance_is_met(name, kind):
    model, starts, quantiles = smooth_models.case(name)
    returns = model.evaluate_returns(starts, solver=kind(), tol=TOLERANCES[kind])
    # The stored laws have an error of up to 0.003 themselves.
    assert returns.solver.form == "generator"
    assert (true_errors(returns, quantiles) < np.minimum(TOLERANCES[kind], 2 * returns.error + 0.003)).all()


@pytest.mark.verify
@unrefined
def test_with_jumps_the_error_falls_as_the_square_of_the_particles_and_needs_their_temperature(monkeypatch):
    model, starts, quantiles = smooth_models.case("shot-noise")

    def error_with(particles):
        solver = sp.JKO(form="generator", basis=16, nodes=1024, steps=48, particles=particles)
        return true_errors(model.evaluate_returns(starts, solver=solver, tol=0.05), quantiles).mean()

    assert math.log2(error_with(8) / error_with(16)) > 1.5
    monkeypatch.setattr(generator, "temperature_of_jumps", lambda z, *_: 0 * z[:, 1:])
    assert error_with(16) > 0.5


@unrefined
def test_the_residuals_correct_moments_that_the_basis_cannot_hold():
    # Four functions are the constant and three components, so the basis has no term for the last one.
    rates = np.array([1.0, 1.0, 1.0, 3.0])
    weights = np.array([1.0, 1.0, 1.0, 0.8])
    model = sp.Model(
        x0=np.zeros(4),
        drift=lambda x: -rates * x,
        diffusion=1.0,
        correlation=0.8,
        reward=lambda x: weights @ x,
        discount_rate=1.0,
    )
    starts = np.random.default_rng(0).uniform(-2, 2, (16, 4))
    solver = sp.SketchDP(form="generator", basis=4, features=24, steps=32)
    returns = model.evaluate_returns(starts, solver=solver, tol=0.02, budget=1)

    slopes = weights / (1 + rates)
    deviation = np.sqrt(slopes @ (0.8 + 0.2 * np.eye(4)) @ slopes / 2)
    errors = [sp.distance(law, stats.norm(slopes @ x, deviation)) for law, x in zip(returns, starts, strict=True)]
    assert (errors < np.minimum(0.02, 2 * returns.error)).all()


@pytest.mark.verify
@unrefined
def test_a_correction_with_jumps_does_not_depend_on_the_place_of_its_start():
    model, starts, quantiles = smooth_models.case("jumps-5")
    solver = sp.JKO(form="generator", basis=128, nodes=2048, particles=16, steps=16)
    returns = model.evaluate_returns(np.tile(starts[0], (62, 1)), solver=solver, tol=0.04, budget=1)
    assert true_errors(returns, [quantiles[0]] * 62).max() < 0.015


def test_a_miss_by_chance_is_confirmed_before_it_fails_a_right_answer(monkeypatch):
    whole = check.reference_for

    def unlucky(task, tol, *rest, **keywords):
        found = whole(task, tol, *rest, **keywords)
        quantiles = found.laws.quantile(found.laws.for_each_law(LEVELS))
        return found._replace(laws=law_through(quantiles + 1.5 * tol * found.laws.scale()[:, None]))

    monkeypatch.setattr(check, "reference_for", unlucky)
    solver = sp.SketchDP(form="generator", basis=24, features=40, steps=128)
    returns = smooth_models.quadratic(1)[0].evaluate_returns(np.linspace(-1, 1, 5), solver=solver, tol=0.02)
    assert returns.converged.all()


def test_a_rough_check_does_not_fail_a_right_answer():
    model, starts, quantiles = smooth_models.case("quadratic-1")
    returns = model.evaluate_returns(starts, solver=sp.SketchDP(basis=48, features=48), tol=0.005, budget=0.01)
    assert returns.converged.all() and true_errors(returns, quantiles).max() < 0.005


@pytest.mark.verify
@unrefined
def test_the_error_falls_as_the_square_of_the_particles_from_any_start():
    solvers = [sp.JKO(form="generator", basis=48, steps=48, particles=count, initial=[-3, 9]) for count in (8, 16)]
    (few, coarse), (_, fine) = map(quadratic_cost, solvers)
    assert math.log2(coarse.mean() / fine.mean()) > 1.5 and few.diagnostics.snapshots[0].max() > 7


@pytest.mark.verify
def test_reflection_correlation_and_a_discount_that_follows_the_state():
    model = sp.Model(
        x0=np.array([0.25, 0.0]),
        drift=lambda x: jnp.array([0.3 * x[1], -x[1]]),
        diffusion=np.array([0.7, 0.6]),
        correlation=0.5,
        reward=lambda x: x[0],
        discount_rate=lambda x: 0.6 + 0.3 * jnp.tanh(x[1]),
        boundaries=[sp.Reflect(below=0.0, on=0, reward=-0.5), sp.Reflect(above=1.0, on=0, reward=1.0)],
    )
    starts = [[0.25, 0.0], [1.2, 0.5]]
    returns = model.evaluate_returns(starts, solver=sp.SketchDP(form="generator"), tol=0.02)
    assert (sp.distance(returns, model.evaluate_returns(starts, solver=sp.MonteCarlo(), seed=1)) < 0.025).all()


@pytest.mark.verify
def test_a_field_over_time_follows_a_switch():
    model = sp.Model(x0=0.0, diffusion=lambda t: 1.0 + (t > 0.6), reward=lambda x, t: x + t, horizon=1.0)
    field = model.solve(sp.JKO(), over=(-1, 1), tol=0.02)
    for t in (0.0, 0.33, 0.8):
        variance = ((1 - t) ** 3 + 3 * min(0.4, 1 - t) ** 3) / 3
        assert sp.distance(field(0.3, t), stats.norm(0.3 * (1 - t) + (1 - t**2) / 2, variance**0.5)) < 0.01
    assert field.solver.form == "generator"


@pytest.mark.verify
def test_it_is_chosen_for_a_field_and_for_many_starts(tmp_path):
    model, starts = smooth_models.quadratic(4)[0], np.random.default_rng(0).uniform(-1, 1, (3000, 4))
    model.solve(over=(-1, 1), tol=0.02).save(tmp_path / "field.nc")
    for returns in (sp.load(tmp_path / "field.nc")(starts), model.evaluate_returns(starts, tol=0.02)):
        assert returns.solver.form == "generator" and returns.converged.all()
        assert all(sp.distance(returns[row], quadratic_law(starts[row])) < 2 * returns.error[row] for row in range(4))
    assert isinstance(model.evaluate_returns(tol=0.05).solver, sp.MonteCarlo)


def test_a_field_of_format_2_opens_and_flags_a_start_outside():
    field = sp.load(DATA / "generator_field_format_2.nc")
    assert sp.distance(field(0.7), quadratic_law(0.7)) < 2 * field(0.7).error < 0.05
    with pytest.raises(ValueError, match="outside the solved region"):
        field(1.5)


@pytest.mark.verify
@pytest.mark.parametrize("solver", [sp.JKO(particles=16), sp.SketchDP(features=24)], ids=repr)
def test_it_is_pure_jax_and_has_gradients(solver):
    model = smooth_models.quadratic(1)[0]
    solver = dataclasses.replace(solver, form="generator", basis=16, nodes=1024, steps=32)

    def quantile(theta, x0):
        return model.replace(params={"theta": theta}).evaluate_returns(x0, solver=solver).quantile(0.9)

    def exact(theta, x0):
        return float(quadratic_law(x0, theta=theta).quantile(0.9))

    traced = jax.jit(jax.vmap(jax.value_and_grad(quantile, (0, 1)), (0, None))).trace(jnp.array([0.8, 1.2]), 1.0)
    assert "callback" not in str(traced.jaxpr)
    values, slopes = traced.lower().compile()(jnp.array([0.8, 1.2]), 1.0)
    for index, theta in enumerate((0.8, 1.2)):
        differences = [exact(theta + 0.01, 1.0) - exact(theta - 0.01, 1.0), exact(theta, 1.01) - exact(theta, 0.99)]
        assert values[index] == pytest.approx(exact(theta, 1.0), rel=0.01)
        assert [slope[index] for slope in slopes] == pytest.approx(np.array(differences) / 0.02, rel=0.04)


@pytest.mark.verify
@unrefined
@pytest.mark.parametrize("solver", [sp.JKO(particles=8), sp.SketchDP(features=16)], ids=repr)
def test_the_compiled_solve_of_an_accelerator_gives_the_hosts_law_with_jumps(solver, monkeypatch):
    model = smooth_models.shot_noise()[0].replace(diffusion=0.3)
    solver = dataclasses.replace(solver, form="generator", basis=8, nodes=256, steps=12)
    on_the_host = model.evaluate_returns(solver=solver, tol=0.1)
    assert jax.jit(lambda x: model.evaluate_returns(x, solver=solver).mean())(0.0) == pytest.approx(0.75, abs=0.01)
    monkeypatch.setattr(host_or_compiled, "is_accelerated", lambda: True)
    assert sp.distance(model.evaluate_returns(solver=solver, tol=0.1), on_the_host) < 1e-4


IRREGULAR = {
    "an atom": sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x: jnp.maximum(x, -1.5)),
    "a gap": sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x: x + 2 * jnp.sign(x)),
    "a heavy tail": families.perpetuity(mu=0.0, s=1.6, beta=1.0)[0],
}


@pytest.mark.verify
@pytest.mark.parametrize("name", IRREGULAR)
def test_a_law_that_it_cannot_hold_is_never_converged(name):
    with pytest.warns(sp.AccuracyWarning, match=f"The law has {name}"):
        assert not IRREGULAR[name].evaluate_returns(solver=sp.SketchDP(form="generator"), tol=0.5).converged


def test_transitions_take_over_from_such_a_law():
    returns = IRREGULAR["an atom"].evaluate_returns(solver=sp.JKO(), tol=0.1)
    assert returns.solver.form == "transitions" and returns.cdf(-1.45) == pytest.approx(0.074, abs=0.02)


@pytest.mark.verify
@pytest.mark.parametrize(("name", "kind"), [("ball-5d", sp.JKO), ("jumps", sp.SketchDP)])
def test_transitions_on_scattered_states(name, kind):
    if name == "jumps":
        model, starts, quantiles = smooth_models.case(name)
    else:
        model, starts, quantiles = families.case(name)[0], np.zeros((1, 5)), [families.case(name)[1]]
    returns = model.evaluate_returns(starts, solver=kind(form="transitions"), tol=0.06)
    assert returns.solver.form == "transitions" and returns.solver.basis
    assert (true_errors(returns, quantiles) < np.minimum(0.05, 2 * returns.error)).all()


@pytest.mark.parametrize(
    ("changes", "solver", "message"),
    [
        ({"boundaries": [sp.Absorb(above=3.0)]}, sp.JKO(form="generator"), "gaps and atoms.*These can"),
        ({"diffusion": None}, sp.Langevin(form="generator"), "needs noise"),
        ({"horizon": 1.0, "terminal_reward": Normal()}, sp.JKO(form="generator"), "not random"),
        ({"boundaries": [sp.Reflect(below=lambda t: -t)]}, sp.JKO(form="generator"), "levels that stay"),
        ({}, sp.SketchDP(form="generator", features=sp.sketch.Indicators(9)), "smooth"),
        ({}, sp.JKO(form="generator", basis=10**6), "GB"),
        ({}, sp.JKO(form="generator", basis=64, nodes=64), "twice as many nodes"),
    ],
)
def test_refusals_say_why(changes, solver, message):
    with pytest.raises(sp.SolverError, match=message):
        smooth_models.quadratic(1)[0].replace(**changes).evaluate_returns(solver=solver)


@pytest.mark.parametrize("arguments", [{"form": "mesh"}, {"basis": 2.5}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        sp.JKO(**arguments)


@pytest.mark.parametrize("step", STEPS)
def test_each_step_takes_particles_to_the_gaussian_that_its_temperature_sets(step):
    coefficients = FlowCoefficients(np.full((1, 16), 1.0), np.full((1, 1), 2.0), np.full((1, 15), 9.0))
    with jax.enable_x64(True):
        z = jax.lax.fori_loop(0, 400, lambda _, z: step(z, coefficients, CELLS, 0.1), np.linspace(-4, 1, 16)[None])
    assert abs(np.asarray(z)[0] - (0.5 + 1.5 * CELLS.scores)) @ CELLS.masses < (0.01 if step is STEPS[2] else 1e-4)


proximal_step = jax.jit(lambda z, coefficients: jko.jko_step(z, coefficients, CELLS, 0.3))


@given(st.lists(st.floats(0.1, 1), min_size=31, max_size=31))
def test_a_proximal_step_keeps_the_order_and_pays_for_its_transport(numbers):
    z = np.cumsum([numbers[:16]], -1)
    coefficients = FlowCoefficients(np.zeros((1, 16)), np.ones((1, 1)), np.array([numbers[16:]]))
    with jax.enable_x64(True):
        moved = np.asarray(proximal_step(z, coefficients))
        gain = np.asarray(coefficients.energy(z, CELLS) - coefficients.energy(moved, CELLS))
    assert (np.diff(moved) > 0).all() and gain >= (moved - z) ** 2 @ CELLS.masses / 0.6
    assert moved @ CELLS.masses == pytest.approx(z @ CELLS.masses / 1.3)


def test_a_fixed_point_has_right_derivatives_of_second_order():
    def root(a):
        return differentiable_fixed_point(lambda x: (x + 0.1 * (a - x**2), None), jnp.ones(1), 16)[0][0]

    with jax.enable_x64(True):
        found = [float(one(4.0)) for one in (root, jax.grad(root), jax.grad(jax.grad(root)))]
    assert found == pytest.approx([2, 1 / 4, -1 / 32], rel=1e-5)


def test_backups_stop_once_the_values_have_settled():
    seen = []

    def backup(x):
        seen.append(x)
        return np.cos(x), x

    values, records = anderson(backup, np.zeros(1), 48)
    assert values == pytest.approx(0.7390851, abs=1e-6) and len(records) == 48 and len(seen) < 24
