"""JKO, SVGD and Langevin against exact laws, in the transitions form on a mesh."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.special import ndtri

import sdeprob as sp
from sdeprob._runtime.arrays import divide
from sdeprob.solvers.bellman.transitions.operator import TransitionOperator
from sdeprob.solvers.flows import jko
from sdeprob.solvers.flows.descent import BackedUpSample, DescendingPopulation
from sdeprob.solvers.sketch_dp.space import SketchSpace
from tests import families
from tests.sweeps import swept

unrefined = pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
FLOWS = [sp.JKO, sp.SVGD, sp.Langevin]
NAMED = {
    sp.JKO: ["ou", "quadratic", "perpetuity-slow", "two-barrier", "munos-left"],
    sp.SVGD: ["ou-unstable", "quadratic", "two-barrier", "munos"],
    sp.Langevin: ["ou-fast", "quadratic-origin", "perpetuity", "two-barrier-edge", "munos-patient"],
}
QUICK = [(sp.JKO, "ou"), (sp.SVGD, "two-barrier"), (sp.Langevin, "perpetuity")]


@pytest.mark.parametrize(
    ("kind", "name"), swept([(kind, name) for kind, names in NAMED.items() for name in names], quick=QUICK)
)
def test_the_families_meet_the_tolerance(kind, name):
    (model, quantiles), tol = families.case(name), 0.02 if kind is sp.Langevin else 0.01
    returns = model.evaluate_returns(solver=kind(form="transitions"), tol=tol)
    assert families.true_error(returns, quantiles) <= 2 * min(tol, returns.error)


@pytest.mark.parametrize("name", ["oscillator", "asian"])
@pytest.mark.parametrize("kind", FLOWS)
@pytest.mark.verify
def test_two_dimensions_and_a_horizon(kind, name):
    model, quantiles = families.case(name)
    assert families.true_error(model.evaluate_returns(solver=kind(form="transitions"), tol=0.04), quantiles) <= 0.05


@unrefined
@pytest.mark.parametrize("kind", FLOWS)
@pytest.mark.verify
def test_error_falls_with_the_particles_from_any_start(kind):
    model, quantiles = families.case("quadratic")

    def solved(particles, initial):
        return model.evaluate_returns(solver=kind(particles=particles, nodes=16, steps=40, initial=initial))

    near, far = ([solved(count, initial) for count in (16, 128)] for initial in (None, [-40.0, 5.0, 5.0, 90.0]))
    for few, many in (near, far):
        assert math.log(families.true_error(few, quantiles) / families.true_error(many, quantiles), 8) > 0.6
    assert far[1].diagnostics.snapshots[0].max() > 80
    assert sp.distance(far[1], near[1]) < 0.002


@pytest.mark.parametrize("kind", FLOWS)
def test_the_spread_comes_from_the_model(kind):
    for s in (0.0, 0.1, 1.0):
        model, law = families.ou(s=s or 1.0)
        returns = model.replace(diffusion=s).evaluate_returns(solver=kind(form="transitions"), tol=0.03)
        assert returns.std() == pytest.approx(law.std if s else 0, rel=0.02)
        assert returns.mean() == pytest.approx(law.mean, abs=0.02 * (s or 1))


@unrefined
@pytest.mark.parametrize("kind", FLOWS)
@pytest.mark.verify
def test_atoms_stay_atoms_and_reflection_is_followed(kind):
    model, law = families.CASES["two-barrier-atoms"]()
    places, masses = model.evaluate_returns(solver=kind(particles=256, nodes=24, steps=16)).atoms()
    assert places == pytest.approx([-1, 2], abs=1e-9)
    assert masses == pytest.approx([law.cdf(0.0), 1 - law.cdf(0.0)], abs=0.025)
    model, moments = families.reflected()
    returns = model.evaluate_returns(solver=kind(form="transitions"), tol=0.03)
    assert [returns.mean(), returns.std()] == pytest.approx([moments.mean, moments.std], abs=0.03 * moments.std)


TARGETS = st.lists(
    st.one_of(st.integers(-2, 2), st.floats(-50, 50).map(lambda x: round(x, 3))), min_size=16, max_size=16
)


@given(TARGETS, TARGETS)
def test_a_proximal_step_lowers_the_energy_by_its_transport_cost(start, draws):
    particles = np.sort([start[:4]]) * 1.0
    sample = BackedUpSample.of(np.array([draws], float))
    moved = jko.proximal_step(particles, sample)
    transport = divide(((moved - particles) ** 2).mean(), 2 * jko.step_length(particles, sample))
    assert (np.diff(moved) >= 0).all()
    assert sample.energy(moved) + transport <= sample.energy(particles) + 1e-9


def stand_still(monkeypatch, kind):
    """Makes the solver's own step in the transitions form do nothing."""
    if kind is sp.Langevin:
        monkeypatch.setattr(TransitionOperator, "blocks", lambda _, count: [lambda particles: particles] * 32)
    elif kind is sp.SketchDP:
        monkeypatch.setattr(SketchSpace, "matrices", identity_matrices)
    else:
        population = partial(DescendingPopulation, lambda particles, sample: particles)
        monkeypatch.setattr(kind, "flow", kind.flow._replace(population=population))


def identity_matrices(space, gains, factors):
    return np.tile(np.eye(space.size), (len(gains), 1, 1)), 0.0


@unrefined
@pytest.mark.parametrize("basis", [None, pytest.param(24, marks=pytest.mark.verify)], ids=["mesh", "scattered"])
@pytest.mark.parametrize("kind", [*FLOWS, sp.SketchDP])
def test_the_named_step_is_what_finds_a_skewed_law(kind, basis, monkeypatch):
    model, quantiles = families.case("quadratic")
    sizes = {"features": 24} if kind is sp.SketchDP else {"particles": 64}
    solver = kind(form="transitions", basis=basis, nodes=192 if basis else 16, steps=16, **sizes)
    assert families.true_error(model.evaluate_returns(solver=solver, tol=0.1), quantiles) < 0.06
    stand_still(monkeypatch, kind)
    still = model.evaluate_returns(solver=solver, tol=0.1)
    assert families.true_error(still, quantiles) > 0.2


@unrefined
def test_particles_history_and_files(tmp_path):
    import arviz as az

    model, starts = families.case("quadratic")[0], [0.0, 1.0]
    returns = model.evaluate_returns(starts, solver=sp.JKO(particles=128, nodes=16, steps=40, initial=[-1, 3]))
    data = returns.to_arviz()
    draws = data.posterior["returns"].sel(start=1.0).values
    assert np.sort(draws.ravel()) == pytest.approx(returns[1].quantile((np.arange(128) + 0.5) / 128))
    summary = az.summary(data, round_to=6)
    assert summary["mean"].values == pytest.approx(returns.mean(), abs=1e-4)
    assert data.posterior.sizes["chain"] == 1
    az.plot_forest(data)

    history = returns.diagnostics
    assert (np.diff(history.energies) <= 1e-9).all()
    assert history.changes[-1] < 1e-3 * history.changes[0]
    assert len(history.plot().axes[1].lines[0].get_ydata()) == len(history.snapshots) - 1
    steps = history.to_arviz().posterior["returns"].isel(state=0, chain=0)
    assert np.sort(steps.sel(iteration=1)) == pytest.approx(history.snapshots[1, 0])
    returns.save(tmp_path / "flow.nc")
    loaded = sp.load(tmp_path / "flow.nc")
    assert loaded.solver == returns.solver
    assert np.array_equal(loaded.diagnostics.energies, history.energies)


@pytest.mark.verify
def test_a_field_over_time():
    model = sp.Model(x0=0.0, diffusion=1.0, reward=lambda x: x, horizon=1.0)
    returns = model.solve(sp.JKO(form="transitions"), over=(-1, 1), tol=0.06)(0.3, 0.5)
    assert [returns.mean(), returns.std()] == pytest.approx([0.15, math.sqrt(0.5**3 / 3)], abs=0.01)


@pytest.mark.parametrize("kind", FLOWS)
def test_refusals_and_misses_say_why(kind):
    with pytest.raises(sp.SolverError, match=r"model\.solve"):
        families.case("ou")[0].evaluate_returns(np.zeros(5000), solver=kind(form="transitions"))
    with pytest.raises(ValueError, match="initial"):
        kind(initial=[0.0, math.nan])
    with pytest.warns(sp.AccuracyWarning, match="Raise particles"):
        assert not families.case("ou")[0].evaluate_returns(solver=kind(form="transitions", particles=16)).converged


def test_the_residual_vanishes_for_the_true_quantiles_alone():
    model, law = families.ou()
    x, u = np.array([[-1.0], [0.5]]), np.array([0.1, 0.5, 0.8])
    true = model.quantile_residual(lambda x, u: x / 1.5 + law.std * ndtri(u))(x, u)
    assert true == pytest.approx(np.zeros((2, 3)), abs=1e-5)
    wide = model.quantile_residual(lambda x, u: x / 1.5 + 2 * law.std * ndtri(u))(x, u)
    assert wide[0] == pytest.approx(-0.75 * law.std * np.asarray(ndtri(u)), abs=1e-5)
    timed = sp.Model(x0=0.0, diffusion=1.0, reward=lambda x: x, horizon=1.0)
    residual = timed.quantile_residual(lambda x, t, u: x * (1 - t) + jnp.sqrt((1 - t) ** 3 / 3) * ndtri(u))
    assert residual(0.3, u, t=0.2) == pytest.approx(np.zeros(3), abs=1e-5)
