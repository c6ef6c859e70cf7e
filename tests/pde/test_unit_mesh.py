"""Graded axes, and interpolation on meshes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.pde.mesh import Grading, Mesh, stencil

AXIS = np.sinh(np.linspace(-1.5, 1.5, 13))
NO_BREAKS = np.zeros(0)
PLACES = np.linspace(AXIS[0], AXIS[-1], 101)


def interpolated(values, breaks, places, width, **options):
    indices, weights = stencil(AXIS, breaks, places, width, **options)
    return (values[indices] * weights).sum(-1)


def test_a_spacing_in_proportion_to_the_state_gives_a_geometric_axis():
    knots = np.array([1.0, 7.0, 100.0])
    np.testing.assert_allclose(Grading(knots, knots).nodes(1, 100, 21), np.geomspace(1, 100, 21))


@given(st.lists(st.integers(-99, 99), max_size=5, unique=True))
def test_each_anchor_gets_a_node_of_its_own(hundredths):
    anchors = np.array(hundredths) / 100
    nodes = Grading(np.array([-1.0, 1.0]), np.array([1.0, 5.0])).nodes(-1, 1, 20, anchors)
    assert len(nodes) == 20
    assert (np.diff(nodes) > 0).all()
    assert np.isin([-1, 1, *anchors], nodes).all()


def test_a_shared_grading_keeps_neighbouring_cells_alike():
    grading = Grading.sharing(np.arange(6.0), np.array([1, 1, 1e4, 1, 1]), steepest=8)
    nodes = grading.nodes(0, 5, 200)
    assert abs(np.diff(np.log(np.diff(nodes)))).max() < 2 * 8 / 200
    assert ((nodes > 2) & (nodes < 3)).mean() > 0.2


@pytest.mark.parametrize("width", [2, 3, 4])
def test_a_stencil_is_exact_up_to_its_degree_and_no_further(width):
    for degree in range(width + 1):
        error = abs(interpolated(AXIS**degree, NO_BREAKS, PLACES, width) - PLACES**degree).max()
        assert (error < 1e-12) == (degree < width)


@given(st.sets(st.integers(1, 11), min_size=1, max_size=6))
def test_no_stencil_crosses_a_break_however_short_the_pieces(indices):
    breaks = AXIS[sorted(indices)]

    def kinked(x):
        return abs(x[:, None] - breaks).sum(-1)

    np.testing.assert_allclose(interpolated(kinked(AXIS), breaks, PLACES, 4), kinked(PLACES), atol=1e-12)


def test_a_one_sided_stencil_reads_the_node_on_a_break_only_there():
    values = np.where(np.arange(13) == 6, 100.0, AXIS**3)
    places = AXIS[6] + np.array([-0.01, 0.0, 0.01])
    result = interpolated(values, AXIS[6:7], places, 4, one_sided=True)
    np.testing.assert_allclose(result, [places[0] ** 3, 100, places[2] ** 3], atol=1e-12)


def test_a_place_beyond_the_axis_is_read_at_its_end():
    np.testing.assert_allclose(
        interpolated(AXIS**2 + AXIS, NO_BREAKS, np.array([-9.0, 9.0]), 4), (AXIS**2 + AXIS)[[0, -1]]
    )


def test_a_mesh_interpolates_a_product_of_cubics_exactly():
    mesh = Mesh((AXIS, np.linspace(0, 1, 7)), (NO_BREAKS, NO_BREAKS))
    points = np.random.default_rng(0).uniform([-2, 0], [2, 1], (50, 2))

    def function(points):
        x, y = points.T
        return x**3 * (y - y**3) + y**2

    np.testing.assert_allclose(mesh.interpolation(points) @ function(mesh.points), function(points), atol=1e-12)


def test_samples_are_even_over_each_cell():
    mesh = Mesh((np.array([0.0, 1.0, 3.0]),), (NO_BREAKS,))
    np.testing.assert_allclose(mesh.samples(4).reshape(3, 4)[1], [0.625, 0.875, 1.25, 1.75])
