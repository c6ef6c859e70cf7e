"""The pure pieces of the particle flows, against exact answers."""

import numpy as np
import pytest
from scipy import stats

from sdeprob.solvers.flows.descent import BackedUpSample, DescendingPopulation
from sdeprob.solvers.flows.flow import cell_means, cells_of
from sdeprob.solvers.flows.generator import interpolation_matrix
from sdeprob.solvers.flows.history import HistoryRecorder
from sdeprob.solvers.flows.jko import proximal_step
from sdeprob.solvers.flows.svgd import stein_steps, stein_velocity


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


def test_the_energy_is_the_pinball_loss_and_has_its_gradient():
    sample = BackedUpSample.of(np.array([[4.0, 0.0, 1.0, 9.0, 1.5, 1.0]]))
    particles = np.array([[0.5, 5.0]])
    misses = sample.draws.T - particles
    assert sample.energy(particles) == pytest.approx((misses * ([0.25, 0.75] - 1.0 * (misses < 0))).mean())
    assert sample.gradient(particles)[0] == pytest.approx([1 / 6 - 0.25, 5 / 6 - 0.75])
    assert not sample.gradient(np.array([[1.0, 4.0]])).any()


def test_the_stein_kernel_is_symmetric_and_positive_definite():
    lengths = np.exp(3 * np.random.default_rng(0).normal(size=12))
    kernel = stein_velocity(np.eye(12), np.tile(lengths, (12, 1)))
    assert kernel == pytest.approx(kernel.T)
    assert np.linalg.eigvalsh(kernel).min() > 0


@pytest.mark.parametrize("step", [proximal_step, stein_steps])
def test_a_descending_population_crosses_a_gap_and_lands_on_an_atom(step):
    first = np.zeros((2, 4))
    recorder = HistoryRecorder(np.array([[0.0], [1.0]]), np.full(2, 0.5), np.array([[0.9]]), first)
    population = DescendingPopulation(step, first, recorder)
    draws = np.array([[1.0, 600.0, 1.0, 2.0], [0.0, 1.0, 2.0, 3.0]])
    assert population.step_back(lambda _: draws).tolist() == np.sort(draws).tolist()
    assert population.residual == 0
    assert recorder.history().states.tolist() == [[1.0]]


def test_particles_that_stop_short_are_reported():
    first = np.zeros((2, 2))
    recorder = HistoryRecorder(np.array([[0.0], [1.0]]), np.full(2, 0.5), np.array([[0.9]]), first)
    population = DescendingPopulation(lambda particles, sample: particles, first, recorder)
    assert not population.sweep(lambda _: np.array([[1.0, 3.0], [1.0, 3.0]])).any()
    assert population.residual == 2
