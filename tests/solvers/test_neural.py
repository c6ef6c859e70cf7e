"""`NeuralQuantiles` against exact laws."""

import numpy as np
import pytest
from numpyro.distributions import Normal

import sdeprob as sp
from tests import families
from tests.exact import linear

unrefined = pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
MODEL = families.quadratic(d=4)[0]
UNSEEN = np.r_[np.random.default_rng(1).uniform(-1.5, 1.5, (3, 4)), np.ones((1, 4)), np.zeros((1, 4))]


def worst_error(field):
    laws = (linear.lq_cost(s=1.0, x0=np.sqrt(np.mean(x**2)), d=4) for x in UNSEEN)
    return max(sp.distance(field(x), law) for x, law in zip(UNSEEN, laws, strict=True))


@pytest.fixture(scope="module")
def field():
    return MODEL.solve(sp.NeuralQuantiles(), over=(-1.5, 1.5), tol=0.1)


def test_a_field_in_four_dimensions(field):
    assert worst_error(field) < min(0.1, 2 * field.error)
    assert (np.diff(field(UNSEEN).quantile(np.linspace(0, 1, 300))) >= 0).all()


@unrefined
def test_its_error_falls_with_training_and_a_miss_is_told(field):
    rough = MODEL.solve(sp.NeuralQuantiles(iterations=40), over=(-1.5, 1.5), tol=0.1)
    assert not rough.converged
    assert 2 * rough.error > worst_error(rough) > 3 * worst_error(field)


def test_its_field_is_plotted_exported_and_saved(field, tmp_path):
    assert len(field.plot().axes) == 4
    assert field.to_arviz().posterior["returns"].shape[-1] == 9
    field.save(tmp_path / "a.nc")
    loaded = sp.load(tmp_path / "a.nc")
    assert (str(loaded), str(loaded(UNSEEN))) == (str(field), str(field(UNSEEN)))
    with pytest.raises(ValueError, match="outside the solved region"):
        loaded(np.full(4, 2.0))


@unrefined
@pytest.mark.verify
def test_a_horizon_and_a_later_start():
    model = sp.Model(x0=0.0, diffusion=1.0, reward=1.0, terminal_reward=lambda x: x, horizon=2.0)
    field = model.solve(sp.NeuralQuantiles(iterations=600), over=(-1, 1), tol=0.1)
    assert sp.distance(field(0.5), Normal(2.5, 2**0.5)) < 0.05
    assert sp.distance(field(-0.5, t=1.0), Normal(0.5, 1.0)) < 0.05
    assert not field(0.5, t=2.0).converged


def test_refusals():
    with pytest.raises(sp.SolverError, match=r"only sp\.NeuralQuantiles"):
        MODEL.solve(sp.HJB())
    with pytest.raises(sp.SolverError, match=r"uncertain params.*MonteCarlo"):
        MODEL.replace(params={"theta": Normal(1.0, 0.1)}).evaluate_returns(solver=sp.NeuralQuantiles())
