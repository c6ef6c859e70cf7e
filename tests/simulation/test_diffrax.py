"""Agreement with Diffrax, in both directions."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest

import sdeprob as sp
from tests import families


def brownian(shape, key=0):
    return diffrax.UnsafeBrownianPath(shape, jax.random.key(key))


@pytest.mark.parametrize(("solver", "calculus"), [(diffrax.Euler(), None), (diffrax.Heun(), "stratonovich")])
def test_diffeqsolve_agrees_on_the_same_model(solver, calculus):
    model = sp.Model(
        x0={"s": 1.0, "y": 0.0, "total": 0.0},
        drift=lambda s, y: {"y": -y, "total": s},
        diffusion=lambda s, y: {"s": 0.5 * s * jnp.cos(y), "y": 0.8},
        correlation=-0.5,
        horizon=1.0,
        terminal_reward=lambda total, s: total + s,
    )

    def final(key):
        terms = model.to_diffrax(diffrax.UnsafeBrownianPath((2,), key), calculus=calculus)
        end = diffrax.diffeqsolve(terms, solver, 0, 1, 0.01, model.x0, adjoint=diffrax.ForwardMode()).ys
        return (end["total"] + end["s"])[0]

    draws = jax.jit(jax.vmap(final))(jax.random.split(jax.random.key(0), 30_000))
    assert sp.distance(draws, model.evaluate_returns()) < 0.03  # sampling alone gives about 0.013


@pytest.mark.parametrize(
    ("integrator", "name"),
    [
        (diffrax.Euler(), "asian"),
        (diffrax.Heun(), "perpetuity"),
        (diffrax.ItoMilstein(), "perpetuity"),
        (diffrax.GeneralShARK(), "perpetuity"),
        (diffrax.ShARK(), "oscillator"),
        (diffrax.Heun(), "first-passage"),
    ],
)
@pytest.mark.verify
def test_no_integrator_changes_the_law(integrator, name):
    model, quantiles = families.case(name)
    returns = model.evaluate_returns(solver=sp.MonteCarlo(integrator=integrator), tol=0.02)
    assert families.true_error(returns, quantiles) < 0.04


def test_unsuitable_integrators_are_refused():
    with pytest.raises(ValueError, match="SDE solver"):
        sp.MonteCarlo(integrator=diffrax.Tsit5())
    with pytest.raises(sp.SolverError, match="GeneralShARK"):
        families.case("asian")[0].evaluate_returns(solver=sp.MonteCarlo(integrator=diffrax.ShARK()))


def test_a_brownian_path_of_the_wrong_size_is_refused():
    with pytest.raises(sp.ModelError, match=r"brownian_path.*\(2,\)"):
        families.case("heston")[0].to_diffrax(brownian((3,)))


@pytest.mark.parametrize(("calculus", "mean"), [("ito", 2), ("stratonovich", 8 / 3)])
def test_a_model_from_terms_keeps_their_calculus(calculus, mean):
    terms = diffrax.MultiTerm(
        diffrax.ODETerm(lambda t, y, args: 0 * y),
        diffrax.ControlTerm(lambda t, y, args: args * y, brownian(())),
    )
    model = sp.Model.from_diffrax(terms, x0=1.0, calculus=calculus, args=0.5, reward=lambda x: x, discount_rate=0.5)
    assert model.evaluate_returns().mean() == pytest.approx(mean, abs=0.03)


def control(field, shape, key=0):
    return diffrax.ControlTerm(lambda t, y, args: field, brownian(shape, key))


@pytest.mark.parametrize(
    ("terms", "variance"),
    [
        ([control(jnp.array([[1.0, 0.0, 1.0], [2.0, 1.0, 0.0]]), (3,))], 11),
        ([control(lineax.DiagonalLinearOperator(jnp.array([1.0, 2.0])), (2,))], 5),
        ([control(jnp.array([1.0, 2.0]), ())], 9),
        ([control(jnp.array([1.0, 0.0]), ()), control(jnp.array([0.0, 2.0]), ())], 9),
        ([control(jnp.array([1.0, 0.0]), ()), control(jnp.array([0.0, 2.0]), (), key=1)], 5),
    ],
)
def test_every_form_of_noise_is_read(terms, variance):
    model = sp.Model.from_diffrax(diffrax.MultiTerm(*terms), x0=[0.0, 0.0], calculus="ito")
    assert model.generator(lambda x: x.sum() ** 2)(model.x0) == pytest.approx(variance)


def test_a_round_trip_keeps_a_dict_state_with_the_key_x():
    model = sp.Model(
        x0={"y": 1.0, "x": 2.0},
        drift=lambda x, y: {"x": y},
        diffusion=lambda x: {"y": x, "x": 1.0},
        correlation=0.5,
    )
    path = diffrax.VirtualBrownianTree(0, 1, 1e-3, (2,), jax.random.key(0))
    again = sp.Model.from_diffrax(model.to_diffrax(path), x0={"y": 1.0, "x": 2.0}, calculus="ito")
    results = [each.generator(lambda x, y: x * y**2)(model.x0) for each in (model, again)]
    np.testing.assert_allclose(results, 1 + 8 + 2, rtol=1e-6)
