"""The pure pieces of the particle flows, against exact answers."""

import numpy as np
import pytest
from scipy import stats

from sdeprob.solvers.flows.descent import DescendingPopulation, TargetEnergy, standardised
from sdeprob.solvers.flows.flow import cell_means, cells_of
from sdeprob.solvers.flows.generator import interpolation_matrix
from sdeprob.solvers.flows.history import HistoryRecorder


def test_the_particles_of_a_gaussian_are_the_means_of_its_cells_and_are_at_rest():
    cells = cells_of(12)
    edges = np.r_[-np.inf, cells.edges, np.inf]
    assert cells.scores == pytest.approx(stats.truncnorm.mean(edges[:-1], edges[1:]))
    pressures = np.pad(cells.gap_masses / np.diff(cells.scores), 1)
    assert cells.masses * cells.scores + np.diff(pressures) == pytest.approx(np.zeros(12), abs=1e-14)


def test_interpolation_is_exact_for_a_cubic_and_goes_on_along_a_line():
    knots = np.array([0.0, 1.0, 1.5, 3.0, 4.0])
    matrix = interpolation_matrix(knots, np.array([-2.0, 0.5, 2.0, 5.0]), stencil=4)
    assert knots**3 @ matrix == pytest.approx([-2, 0.125, 8, 64 + 37])


def test_cell_means_average_sorted_groups_and_keep_an_atom():
    assert cell_means(np.array([[5.0, 1.0, 7.0, 2.0]]), 2).tolist() == [[1.5, 6.0]]
    assert cell_means(np.array([[0.1 + 0.2, 0.3]]), 2).tolist() == [[0.3, 0.3]]


def test_the_energy_is_least_at_the_standardised_target():
    targets = np.array([[0.0, 1.0, 1.5, 4.0, 9.0]])
    energy = TargetEnergy.around(targets)
    assert energy.minimum == pytest.approx(stats.zscore(targets, axis=1))
    nudges = 1e-4 * np.r_[np.eye(5), -np.eye(5)]
    assert (energy.at(energy.minimum + nudges) > energy.at(energy.minimum)).all()


def test_equal_particles_are_standardised_to_a_gaussian():
    assert standardised(np.full((1, 4), 0.1))[0] == pytest.approx(stats.norm.ppf([1 / 8, 3 / 8, 5 / 8, 7 / 8]))


def test_a_descending_population_reaches_a_target_and_lands_on_its_atom():
    first = np.zeros((2, 4))
    recorder = HistoryRecorder(np.array([[0.0], [1.0]]), np.full(2, 0.5), np.array([[0.9]]), first)
    population = DescendingPopulation(lambda z, energy: (z + energy.minimum) / 2, first, recorder)
    targets = np.array([[1.0, 1.0, 2.0, 6.0], [0.0, 1.0, 2.0, 3.0]])

    particles = population.step_back(lambda _: targets)
    assert particles == pytest.approx(targets, abs=2e-3)
    assert particles[0, :2].tolist() == [1.0, 1.0]
    history = recorder.history()
    assert history.states.tolist() == [[1.0]]
    assert history.changes == pytest.approx([2.0], abs=1e-3)
