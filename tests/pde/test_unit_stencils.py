"""The jumps of a stencil have the moments of the diffusion, and respect its boundaries."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.pde import stencils
from sdeprob.pde.mesh import Mesh

AXIS = np.sinh(np.linspace(-1, 1, 11))
LINE = Mesh((AXIS,), (np.zeros(0),))
PLANE = Mesh((AXIS, 2 * AXIS), (np.zeros(0),) * 2)


def domain_of(mesh, excess=None):
    excess = np.zeros((mesh.size, 0)) if excess is None else excess
    outermost = np.array([np.zeros(len(mesh.axes), int), np.array(mesh.shape) - 1])
    return stencils.Domain(mesh, excess, (excess < 0).all(-1), outermost, np.zeros(outermost.shape))


def rates_of(domain, drift, covariance, *, monotone):
    nodes = domain.mesh.size
    return stencils.rates(domain, np.tile(drift, (nodes, 1)), np.tile(covariance, (nodes, 1, 1)), monotone=monotone)


def moment(result, *powers):
    """Returns the sum over the arms of the rate times the product of these powers of the step's components."""
    return sum(rate * (arm.step**powers).prod(-1) for arm, rate in result.arms)


@given(st.floats(-20, 20))
def test_with_no_noise_the_accurate_stencil_is_of_third_order(drift):
    result = rates_of(domain_of(LINE), [drift], [[0.0]], monotone=False)
    for power, expected in [(1, drift), (2, 0), (3, 0)]:
        np.testing.assert_allclose(moment(result, power)[2:-2], expected, atol=1e-10)


@given(st.floats(-20, 20), st.floats(0.01, 2))
def test_the_monotone_stencil_adds_the_least_diffusion_and_reports_it(drift, variance):
    result = rates_of(domain_of(LINE), [drift], [[variance]], monotone=True)
    cell_ahead = np.diff(AXIS)[1:] if drift > 0 else np.diff(AXIS)[:-1]
    expected = np.maximum(variance, abs(drift) * cell_ahead)
    assert min(rate.min() for _, rate in result.arms) > -1e-12
    np.testing.assert_allclose(moment(result, 1)[1:-1], drift, atol=1e-10)
    np.testing.assert_allclose(moment(result, 2)[1:-1], expected)
    np.testing.assert_allclose(result.fidelity[1:-1], variance / expected)


@pytest.mark.parametrize("cross", [-1.2, 0.7])
def test_diagonal_arms_carry_the_covariance(cross):
    result = rates_of(domain_of(PLANE), [0.3, -0.2], [[1.0, cross], [cross, 4.0]], monotone=False)
    is_inner = ((PLANE.indices > 1) & (PLANE.indices < 9)).all(-1)
    for powers, expected in {(1, 0): 0.3, (0, 1): -0.2, (2, 0): 1, (1, 1): cross, (0, 2): 4}.items():
        np.testing.assert_allclose(moment(result, *powers)[is_inner], expected)


def test_an_arm_stops_at_the_nearer_of_two_absorbing_boundaries():
    arm = domain_of(LINE, LINE.points - [0.15, 0.1]).arm(np.array([1]))
    assert arm.absorber[:6].tolist() == [-1, -1, -1, -1, -1, 1]
    assert AXIS[5] + arm.step[5, 0] == pytest.approx(0.1)


def test_a_wall_pushes_back_what_the_blocked_arm_would_have_moved():
    result = rates_of(domain_of(LINE), [0.4], [[1.0]], monotone=True)
    assert np.flatnonzero(result.push[0]).tolist() == [0]
    assert np.flatnonzero(result.push[1]).tolist() == [10]
    np.testing.assert_allclose(moment(result, 1) - result.push[0, :, 0] + result.push[1, :, 0], 0.4)
