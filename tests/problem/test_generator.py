"""`Model.generator`, against formulas worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sdeprob as sp
from models.heston import model as heston


def test_it_matches_the_formula_by_hand_on_a_batch():
    s = np.array([90.0, 110.0])
    v = 0.09
    expected = 0.02 * s * 2 * s * v + 1.5 * (0.04 - v) * s**2 + s**2 * v * v - 0.7 * 0.5 * s * v * 2 * s
    np.testing.assert_allclose(heston.generator(lambda s, v: s**2 * v)({"s": s, "v": v}), expected, rtol=1e-5)


def test_stratonovich_noise_adds_its_drift():
    model = sp.Model(x0=1.0, diffusion=lambda x: 0.5 * x, calculus="stratonovich")
    assert model.generator(lambda x: x)(2) == pytest.approx(0.25)


def test_it_sees_time_and_parameters_and_can_be_differentiated():
    model = sp.Model(x0=0.0, drift=lambda x, t: t * x, diffusion=2.0, params={"k": 3.0})
    generated = model.generator(lambda x, k: k * x**2)
    assert generated(2.0, t=0.5) == pytest.approx(3 * (4 + 4))
    assert jax.jit(jax.grad(generated))(2.0, 0.5) == pytest.approx(12)


def test_low_rank_noise_forms_no_hessian():
    size = 200_000  # a Hessian would take 160 GB
    model = sp.Model(x0=np.ones(size), diffusion=np.ones((size, 1)) / size)
    assert model.generator(lambda x: jnp.sum(x) ** 2)(model.x0) == pytest.approx(1, rel=1e-3)
