"""The features of Sketch-DP, their linear maps and one sweep, against exact answers."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

from sdeprob.laws.quantiles import QuantileFunction, wasserstein
from sdeprob.solvers.sketch_dp.features import Gaussian, Indicators, Polynomials, Sigmoid, describe, restore
from sdeprob.solvers.sketch_dp.scattered import _linear_interpolation
from sdeprob.solvers.sketch_dp.space import SketchSpace
from sdeprob.solvers.sketch_dp.sweeps import JumpSeries, SketchBackup, errors_of_stopping

EVEN = partial(np.linspace, -2.0, 2.0)


def test_the_bellman_matrix_of_polynomials_is_the_binomial_expansion():
    [matrix], residual = SketchSpace(Polynomials(2), EVEN).matrices(np.array([0.3]), np.array([0.5]))
    np.testing.assert_allclose(matrix, [[1, 0, 0], [0.3, 0.5, 0], [0.09, 0.3, 0.25]], atol=1e-12)
    assert residual < 1e-12


def test_the_matrix_of_a_random_gain_is_the_mean_of_the_matrices():
    space = SketchSpace(Sigmoid(16), EVEN)
    gains = np.array([-0.2, 0.4])
    chances = np.array([0.25, 0.75])
    matrices, _ = space.matrices(gains, np.full(2, 0.7))
    expected, _ = space.expected_matrix(gains, chances, 0.7)
    np.testing.assert_allclose(expected, np.tensordot(chances, matrices, 1), atol=1e-8)


def test_a_sketch_gives_back_its_law_and_its_mean():
    levels = np.linspace(0, 1, 401)
    quantiles = stats.beta(3, 5, loc=-2, scale=4).ppf(levels)[None]
    law = QuantileFunction(levels[None], quantiles[:, :-1], quantiles[:, 1:])
    space = SketchSpace(Sigmoid(32), EVEN)
    embedding = space.embedded(law)
    assert embedding @ space.readout == pytest.approx(-0.5, abs=1e-3)
    assert wasserstein(space.imputed(embedding), law) < 0.005


def test_an_indicator_is_averaged_over_each_cell():
    averages = Indicators(anchors=[0.25, 1.5])._averages(np.array([0.0, 1.0, 2.0]))
    np.testing.assert_allclose(averages, [[1, 0.75, 0], [1, 1, 0.5]])


def test_twice_the_features_have_twice_their_slopes_and_the_same_ends():
    doubled = Gaussian(anchors=[0, 1, 2], slope=[1, 1, 1])._resized(6)
    np.testing.assert_allclose(doubled.anchors, np.linspace(0, 2, 6))
    assert doubled.slope == (2,) * 6
    assert restore(describe(doubled)) == doubled


def test_a_sweep_moves_then_adds_the_endings_then_applies_the_matrix():
    # The features are 1 and z. A path ends with the payment 4 or stays, each by half, and the step is z -> 1 + z / 2.
    backup = SketchBackup(np.array([[[1, 0], [1, 0.5]]]), np.array([[0.5]]), np.array([[0.5, 2.0]]))
    np.testing.assert_allclose(backup(np.array([[1.0, 2.0]])), [[1, 2.5]])


def test_jumps_that_pay_one_give_the_moments_of_a_poisson_law():
    adds_one = np.array([[[1.0, 0, 0], [1, 1, 0], [1, 2, 1]]])  # on 1, z and z²
    jumps = JumpSeries(np.array([[0.5]]), adds_one, np.array([0.5]), parts=4)
    np.testing.assert_allclose(jumps(np.array([[1.0, 0, 0]])), [[1, 2, 6]], rtol=1e-5)


@pytest.mark.parametrize("distance", [1.0, np.nan])
def test_sweeps_that_diverged_have_an_infinite_error(distance):
    assert list(errors_of_stopping(distance).values()) == [np.inf]


@pytest.mark.parametrize(("values", "knot_count"), [([0.0, 0.1, 0.7, 5.0], 3), ([2.0, 2.0], 1)])
def test_interpolating_the_knots_themselves_gives_the_values(values, knot_count):
    knots, neighbours = _linear_interpolation(np.array(values), 3)
    assert len(knots) == knot_count
    np.testing.assert_allclose(sum(weight * knots[knot] for knot, weight in neighbours), values, atol=1e-12)
