"""The pure pieces that the Bellman solvers share, against exact answers."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from sdeprob.pde.transitions import Transitions
from sdeprob.solvers.bellman.basis import polynomial_count
from sdeprob.solvers.bellman.generator.solution import BasisValues, GeneratorLevel
from sdeprob.solvers.bellman.generator.standardised import LEVELS, Readout, relative_distance
from sdeprob.solvers.bellman.transitions.operator import TransitionOperator
from sdeprob.solvers.iteration import fixed_point


def test_a_fixed_point_knows_its_own_distance_from_the_limit():
    def distance(first, second):
        return np.abs(first - second).max()

    values, remaining = fixed_point(lambda x: 1 + x / 2, np.zeros(1), distance, 1e-3, lifetimes=math.log(2))
    assert remaining == pytest.approx(2 - values[0])
    assert 5e-4 < remaining < 1e-3


def test_products_are_left_out_of_a_basis_that_they_would_crowd():
    assert [polynomial_count(3, count) for count in (14, 13, 5)] == [10, 7, 5]


def test_a_readout_inverts_a_cdf_and_centres_the_law():
    uniform = Readout(np.array([0.0, 0.25, 1.0]), np.zeros((1, 3)), places=np.array([0.0, 1.0, 4.0]))
    assert uniform(np.zeros((1, 1)))[0] == pytest.approx(4 * LEVELS - 2)


def test_the_distance_is_relative_to_the_spread_and_is_infinite_for_nan():
    uniform = np.array([LEVELS, LEVELS])
    assert relative_distance(uniform, uniform + np.array([[0.1], [np.nan]])) == pytest.approx([0.1 / 0.25, np.inf])


def test_an_expansion_is_linear_in_time():
    moments = np.array([[[1.0], [8.0]], [[5.0], [0.0]]])
    expansion = GeneratorLevel(np.array([0.0, 2.0]), moments, np.zeros((2, 1, 1)), Readout(LEVELS, 0 * LEVELS[None]))
    quantiles = expansion.quantiles(BasisValues(np.ones((1, 1)), np.ones((1, 1))), t=1.0)
    assert quantiles[0] == pytest.approx(3 + 2 * (LEVELS - 0.5))


def test_a_transition_goes_on_with_the_quantile_at_its_level_unless_it_has_ended():
    one_point = SimpleNamespace(
        has_left=lambda states: np.zeros(states.shape[1:], bool),
        interpolator=lambda states, columns, count: lambda quantiles: quantiles[0, columns],
    )
    gain = np.array([[1.0, 2.0, 3.0]])
    transitions = Transitions(
        gain,
        np.array([[0.5, 0.0, 1.0]]),
        0 * gain[None],
        np.array([0.75, 0.5, 0.25]),
        0 * gain,
        np.array([[-1, 0, -1]]),
        0 * gain,
    )
    assert TransitionOperator(one_point, transitions)(np.array([[10.0, 20.0]])).tolist() == [[11.0, 2.0, 13.0]]
