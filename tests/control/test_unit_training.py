"""The parts of training that need no simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sdeprob as sp
from sdeprob.control.actor import Objective
from sdeprob.control.training import regulators
from sdeprob.control.training.features import Features, Scaling
from sdeprob.problem.state import Period
from sdeprob.problem.tracing import Point
from tests.exact.linear import lq_regulator


def test_a_cvars_terms_average_to_the_mean_of_its_tail():
    gains = stats.norm.ppf((np.arange(10_000) + 0.5) / 10_000)
    terms = Objective.of(sp.CVaR(0.1)).terms(np.random.default_rng(0).permutation(gains))
    assert terms.mean() == pytest.approx(gains[:1000].mean())
    assert Objective.of(sp.CVaR(0.1, tail="upper")).sense == -1


@given(st.floats(-3, 3), st.floats(-2, 2))
def test_the_regulator_is_the_same_wherever_it_is_expanded(x, action):
    """The drift is `0.2 x + u`, and the cost `x² + u² / 2`."""
    expansion = regulators._Expansion(
        np.array([0.2 * x + action]),
        np.array([[0.2]]),
        np.eye(1),
        (np.array([2 * x]), np.array([action])),
        (2 * np.eye(1), np.eye(1)),
    )
    feedback = regulators._best_feedback(np.array([action]), expansion, 0.5)
    gain = lq_regulator().gain
    assert feedback.slope.item() == pytest.approx(-gain)
    assert feedback.at_start.item() == pytest.approx(-gain * x, abs=1e-9)


def test_a_plant_that_no_action_holds_has_no_regulator():
    expansion = regulators._Expansion(np.zeros(1), np.eye(1), np.zeros((1, 1)), (np.zeros(1),) * 2, (np.eye(1),) * 2)
    assert regulators._best_feedback(np.zeros(1), expansion, 0.0) is None


def test_features_are_continuous_at_the_seam_of_a_period():
    features = Features((Period(1, -1.0, 3.0),), has_time=False, has_return=False)
    low, high = (np.asarray(features.at(Point(0.0, np.array([5.0, end])))) for end in (-1.0, 3.0))
    assert low == pytest.approx(high, abs=1e-6)
    assert low == pytest.approx([5, -1, 0], abs=1e-6)


def test_a_constant_feature_is_scaled_by_its_size():
    sample = np.c_[np.full(100, 40.0), np.zeros(100), np.linspace(-1, 1, 100)]
    assert Scaling.of(sample).scale == pytest.approx([40, 1, 0.68])
