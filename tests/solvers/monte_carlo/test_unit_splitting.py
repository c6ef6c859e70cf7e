"""The pure pieces of splitting, against exact answers."""

import numpy as np
import pytest

from sdeprob.solvers.monte_carlo.splitting.importance import StageTransitions, td_targets
from sdeprob.solvers.monte_carlo.splitting.search import outlier_bar
from sdeprob.solvers.monte_carlo.tail_histogram import TailHistogram, WeightedOutcomes, knots_of, upper_quantiles

REPLICA = WeightedOutcomes([np.array([0.5, 1.5, 2.5, 3.5])], [np.array([0.9, 0.08, 0.015, 0.005])], np.zeros(1))


def test_a_target_mixes_the_estimate_with_the_mean_of_the_copies():
    def stage(parent, ratio, outcome):
        return StageTransitions(np.array(parent), None, np.array(ratio), None, np.array(outcome))

    # The first path is copied twice, and one copy meets the event. The second path is not copied.
    stages = [stage([0, 1], [0.5, 2.0], [np.nan, np.nan]), stage([0, 0], [0.4, 1.0], [2.0, 0.0])]
    targets = td_targets(stages, np.array([[0.1, 0.3], [0.7, 0.7]]), threshold=1.0, trace=0.6)
    np.testing.assert_allclose(targets, [[0.5 * (0.4 * 0.1 + 0.6 * 0.2), 2.0 * 0.3], [0.4, 0.0]])


def test_a_histogram_gives_the_chance_and_the_excess_beyond_a_knot():
    knots = np.array([1.0, 2.0, 3.0])
    chance, excess = TailHistogram.of(REPLICA, knots).beyond(knots, 2.1)
    assert chance.item() == pytest.approx(0.02)
    assert excess.item() == pytest.approx(0.015 * 0.5 + 0.005 * 1.5)


def test_an_outcome_is_an_atom_only_if_two_replicas_meet_it():
    knots = np.array([1.0, 2.0, 3.0])
    alone = TailHistogram.of(REPLICA, knots)
    assert (alone.cells(knots).low < alone.cells(knots).high).all()
    masses, low, high = TailHistogram.joined([alone, alone]).cells(knots)
    assert masses == pytest.approx([0.08, 0.015, 0.005])
    assert low.tolist() == high.tolist() == [1.5, 2.5, 3.5]


def test_upper_quantiles_follow_the_weights():
    quantiles = upper_quantiles([REPLICA, REPLICA], np.array([1e-9, 0.01, 0.05, 2.0]))
    assert quantiles.tolist() == [3.5, 2.5, 1.5, 0.5]


def test_knots_hold_the_threshold_and_set_each_atom_apart():
    knots = knots_of([REPLICA], first=1.0, threshold=3.0)
    assert knots[0] == 1.0
    assert {3.0, 2.5, np.nextafter(2.5, 0)} <= set(knots)


def test_only_a_replica_that_makes_most_of_the_variance_widens_the_bar():
    assert outlier_bar(np.arange(16.0)) == 0
    assert outlier_bar(np.r_[np.zeros(15), 16.0]) == pytest.approx(2 * 15 / 16)
