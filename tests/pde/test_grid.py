"""The chain on a mesh reproduces the model's generator."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import sdeprob as sp
from sdeprob.pde.chain import build_chain
from sdeprob.pde.mesh import Mesh
from sdeprob.problem.build import build_problem

AXIS = np.sinh(np.linspace(-1.5, 1.5, 15))
MESH = Mesh((AXIS, 2 * AXIS), (np.zeros(0),) * 2)
INNER = ((MESH.indices > 2) & (MESH.indices < 12)).all(-1)
drifts = st.lists(st.floats(-30, 30), min_size=2, max_size=2)
noises = st.lists(st.sampled_from([0.0, 0.1, 1.0, 3.0]), min_size=2, max_size=2)


def generator(drift, noise, correlation, *, monotone):
    model = sp.Model(x0=[0, 0], drift=drift, diffusion=noise, correlation=correlation, discount_rate=1.0)
    with jax.enable_x64(True):
        return build_chain(build_problem(model), MESH, 0.0, np.ones((2, 2), bool), monotone=monotone).generator


@given(drifts, noises, st.floats(-1, 1))
def test_the_accurate_chain_is_exact_on_quadratics(drift, noise, correlation):
    x, y = MESH.points.T
    expected = drift[0] * (2 * x + y) + drift[1] * (x - 2 * y) + noise[0] ** 2 - noise[1] ** 2
    applied = generator(drift, noise, correlation, monotone=False) @ (x**2 + x * y - y**2)
    np.testing.assert_allclose(applied[INNER], (expected + correlation * noise[0] * noise[1])[INNER], atol=1e-8)


@given(drifts, noises, st.floats(-1, 1))
def test_the_monotone_chain_has_true_rates_and_the_right_drift(drift, noise, correlation):
    rates = generator(drift, noise, correlation, monotone=True).toarray()
    assert (rates - np.diag(np.diag(rates))).min() > -1e-9
    np.testing.assert_allclose(rates.sum(1), 0, atol=1e-8)
    np.testing.assert_allclose((rates @ MESH.points)[INNER] - drift, 0, atol=1e-8)
