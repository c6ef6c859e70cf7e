"""The errors of future values, and how they share the tolerance."""

import numpy as np
import pytest

from sdeprob.accuracy.solution import Solution
from sdeprob.analysis.future_values.laws import _excesses
from sdeprob.analysis.future_values.remaining import NESTED_PATHS, _inner_noise_error
from sdeprob.laws.quantiles import point_masses
from sdeprob.solvers.monte_carlo.errors import SAMPLING, TIME_STEP


def test_the_error_of_inner_noise_is_at_most_its_mean_size():
    assert _inner_noise_error(np.array([[0.0, 1.0], [0.0, 1.0]])) == 0
    # Each half is 1 from the mean of the two, and no law can have moved by more.
    assert _inner_noise_error(np.array([[1.0, -1.0], [-1.0, 1.0]])) == 1


def test_the_error_of_inner_noise_covers_the_widening_of_a_normal_law():
    rng = np.random.default_rng(0)
    halves = rng.normal(size=200_000) + 0.3 * rng.normal(size=(2, 200_000))
    true_distance = (np.sqrt(1 + 0.3**2 / 2) - 1) * np.sqrt(2 / np.pi)
    assert true_distance < _inner_noise_error(halves) < 2 * true_distance


def test_sampling_gets_what_the_biases_leave_on_the_dates_that_missed():
    errors = {
        TIME_STEP: np.array([0.1, 0.9]),
        NESTED_PATHS: np.array([0.6, 0.0]),
        SAMPLING: np.array([1.4, 0.0]),
    }
    outer, inner = _excesses(Solution(point_masses(np.zeros(2)), errors), tol=1.0)
    assert inner == pytest.approx({"paths": 3})
    assert outer == pytest.approx({"steps": 0.5, "paths": 1.4 / (1 - 0.1 - 0.2)})
