"""Richardson's extrapolation of the mean, and the adjustment of a law to that mean."""

import numpy as np
import pytest

from sdeprob.accuracy.sizes import Sizes
from sdeprob.laws.quantiles import equal_atoms
from sdeprob.solvers.hjb.mean import NODES, STEPS, _with_mean, levels_of, richardson_mean


def at_levels(value):
    return np.array([[value(level.nodes, level.steps)] for level in levels_of(Sizes(nodes=64, steps=32))])


def test_errors_of_order_two_are_removed_and_each_is_charged_to_its_size():
    value, errors = richardson_mean(at_levels(lambda nodes, steps: 1 + 3 / nodes**2 - 5 / steps**2))
    assert value == pytest.approx(1, abs=1e-14)
    assert errors[NODES] == pytest.approx(1.5 * 3 / 64**2)  # half of the change, of which a third is the true error
    assert errors[STEPS] == pytest.approx(1.5 * 5 / 32**2)


def test_an_error_of_order_one_is_counted_whole():
    _, errors = richardson_mean(at_levels(lambda nodes, steps: 1 / nodes))
    assert errors[NODES] == pytest.approx(1 / 64)


def test_two_levels_that_agree_by_chance_still_have_an_error():
    _, errors = richardson_mean(at_levels(lambda nodes, steps: 0.8 * (nodes == 16)))
    assert errors[NODES] == pytest.approx(0.1)


@pytest.mark.parametrize(("mean", "atoms"), [(0.6, [0, 1]), (1.0, [0.375, 1.375])])
def test_atoms_move_only_by_what_tilting_their_masses_cannot_do(mean, atoms):
    law = _with_mean(equal_atoms(np.array([[0.0, 1.0]])), np.array([mean]))
    assert law.mean() == pytest.approx(mean)
    assert law.low[0].tolist() == atoms
