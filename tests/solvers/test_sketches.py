"""Sketch-DP on SDEs, and the families of features."""

import numpy as np
import pytest

import sdeprob as sp
from tests import families
from tests.exact import linear

unrefined = pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
# The benchmark of accuracy runs every family. These are one of each kind.
CASES = [
    "ou",
    "quadratic",
    "perpetuity",
    "cir",
    "first-passage",
    "passage-time",
    "two-barrier",
    "munos",
    "claims",
    "regimes",
]


def error(name, **sizes):
    model, quantiles = families.case(name)
    return families.true_error(model.evaluate_returns(solver=sp.SketchDP(form="transitions", **sizes)), quantiles)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.verify
def test_each_kind_of_family_meets_the_tolerance(name):
    assert error(name) <= 0.02


@unrefined
@pytest.mark.verify
def test_the_oscillator():
    assert error("oscillator", nodes=26, features=56, steps=16) <= 0.02


@unrefined
def test_a_shorter_step_does_no_harm():
    errors = [error("quadratic", features=56, nodes=48, steps=steps) for steps in (8, 32, 128, 512)]
    assert max(errors[1:]) < min(errors[0], 0.01)
    assert errors[-1] < errors[1] + 0.002


@unrefined
@pytest.mark.parametrize("family", [name for name in sp.sketch.__all__ if name != "Polynomials"])
def test_every_family_improves_with_its_count(family):
    few, many = (error("two-barrier", features=getattr(sp.sketch, family)(n), nodes=48, steps=32) for n in (12, 96))
    assert many < min(few / 2, 0.1)


@unrefined
def test_polynomials_give_the_moments():
    solver = sp.SketchDP(features=sp.sketch.Polynomials(2), nodes=100, steps=200)
    sketch = families.case("ou")[0].evaluate_returns(solver=solver).diagnostics
    node = abs(sketch.states[:, 0] - 1).argmin()
    law = linear.ou_linear(x0=sketch.states[node, 0])
    np.testing.assert_allclose(sketch.embeddings[node], [1, law.mean, law.mean**2 + law.std**2], rtol=1e-3)
    assert sketch.regression_error < 1e-10


def test_the_embeddings_and_matrices_can_be_read_and_saved(tmp_path):
    returns = families.case("ou")[0].evaluate_returns(solver=sp.SketchDP(form="transitions"), tol=0.05)
    returns.save(tmp_path / "a.nc")
    loaded = sp.load(tmp_path / "a.nc")
    sketch = loaded.diagnostics
    central = abs(sketch.states[:, 0]) < 2
    np.testing.assert_allclose(sketch.values[central], sketch.states[central, 0] / 1.5, atol=0.01)
    np.testing.assert_array_equal(sketch.matrices, returns.diagnostics.matrices)
    assert sketch.features(0.0).shape == sketch.embeddings.shape[1:]
    assert loaded.solver == returns.solver


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: sp.SketchDP(features="sigmoid"), "features"),
        (lambda: sp.sketch.Sigmoid(10**6), "count"),
        (lambda: sp.sketch.Gaussian(anchors=[1, 0]), "anchors"),
        (lambda: sp.sketch.Tanh(slope=-1), "slope"),
    ],
)
def test_bad_features_are_named(make, name):
    with pytest.raises(ValueError, match=name):
        make()
