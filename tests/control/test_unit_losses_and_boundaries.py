"""The losses of the CVaR's dynamic program, and the exercise boundary of a stopping rule."""

import numpy as np
import pytest
from scipy import sparse

from sdeprob.control.cvar import ThresholdGrid, _before_instant, _ending_losses, _read_losses
from sdeprob.control.stopping.exercise_boundary import distances_on_a_line, distances_on_a_plane
from sdeprob.control.stopping.tables import Lattice
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.dates import DateMap
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.payouts import Ending

THRESHOLDS = ThresholdGrid.spanning(scale=1.0, reach=3.0, count=12, alpha=0.5)


def rising_cubic(places):
    return places**3 + places


def test_losses_are_exact_for_a_cubic_and_linear_beyond_the_nodes():
    places = np.tile(np.r_[-4.0, np.linspace(-2.9, 2.9, 10), 5.0], (2, 1))
    expected = rising_cubic(places)
    expected[:, 0] = rising_cubic(-3.0) - THRESHOLDS.tilt
    expected[:, -1] = rising_cubic(3.0) + 2 * (1 + THRESHOLDS.tilt)
    losses = np.tile(rising_cubic(THRESHOLDS.nodes), (2, 1))
    assert np.asarray(_read_losses(losses, places, THRESHOLDS)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("sense", [1.0, -1.0])
def test_an_endings_loss_is_its_mean_shortfall(sense):
    uniform = QuantileFunction(np.array([[0.0, 1.0]]), np.array([[0.0]]), np.array([[2.0]]))
    shortfall = THRESHOLDS.nodes[:, None] + 0.5 - sense * np.linspace(0.0005, 1.9995, 2000)
    expected = (np.maximum(shortfall, 0) + THRESHOLDS.tilt * shortfall).mean(1)
    losses = _ending_losses(Ending(sparse.csr_array([[1.0]]), uniform), THRESHOLDS, 0.5, sense)
    assert losses[0] == pytest.approx(expected, abs=1e-6)


def test_what_a_date_pays_lowers_the_remaining_threshold():
    """The three terms of the two nodes do not fill their last chunk."""
    links = sparse.csr_array([[0.5, 0.0], [0.0, 0.5], [0.0, 1.0]])
    date_map = DateMap(np.array([0, 0, 1]), np.array([0.1, 0.3, -0.2]), links, Ending.unpaid(np.zeros(2)), None)
    later = THRESHOLDS.nodes + np.array([[0.0], [1.0]])
    before = _before_instant(date_map, later, THRESHOLDS, np.zeros(2), 1.0)
    assert before[:, 1:-1] == pytest.approx(THRESHOLDS.nodes[1:-1] + np.array([[0.3], [1.2]]), abs=1e-5)


def test_a_date_that_ends_every_path_leaves_only_the_endings_loss():
    date_map = DateMap(np.zeros(0, int), np.zeros(0), sparse.csr_array((0, 2)), Ending.unpaid(np.ones(2)), None)
    before = _before_instant(date_map, np.ones((2, 12)), THRESHOLDS, np.zeros(2), 1.0)
    assert before[0] == pytest.approx(np.maximum(THRESHOLDS.nodes, 0) + THRESHOLDS.tilt * THRESHOLDS.nodes)


def test_the_distance_to_a_round_exercise_boundary():
    nodes = np.linspace(-2, 2, 81)
    mesh = Mesh((nodes, nodes), (np.zeros(0), np.zeros(0)))
    lattice = Lattice(np.zeros(2), np.full(2, 0.5), mesh.points[[0, -1]], 129)
    distances = distances_on_a_plane(mesh, lattice, np.hypot(*mesh.points.T) < 1)
    assert 0.5 * distances == pytest.approx(1 - np.hypot(*lattice.points.T), abs=0.03)


def test_a_boundary_on_a_line_is_at_the_premiums_vertex_or_just_past_a_jump():
    nodes = np.linspace(-2, 2, 41)
    mesh = Mesh((nodes,), (np.zeros(0),))
    lattice = Lattice(np.zeros(1), np.ones(1), mesh.points[[0, -1]], 15)
    points = lattice.points[:, 0]
    stops = nodes < 0.35
    premium = np.where(stops, 0, (nodes - 0.27) ** 2 - 0.03**2)
    assert distances_on_a_line(mesh, lattice, stops, premium, None) == pytest.approx(0.27 - points)
    boundary = distances_on_a_line(mesh, lattice, stops, premium, lambda x: 1.0 * (x[:, 0] < 0.32)) + points
    assert np.all((boundary > 0.31) & (boundary < 0.32))
