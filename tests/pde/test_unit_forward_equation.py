"""The one discretisation of the forward equation, in NumPy and in JAX."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob._runtime.arrays import namespace
from sdeprob.pde.forward_equation import MappedInterval, fitted_rates, forward_stage_times, mesh_through, solve_forward

ENDS = np.array([-1.0, 1.0])
STARTS = np.array([-0.9, 0.2])


def solved(drift, times, *, cells=16, absorbs=(True, True), velocity=0.0):
    """Solves for unit noise, between ends that both move at this velocity."""
    stages = forward_stage_times(times, 0.0)
    positions = ENDS + velocity * stages[:, None]
    interval = MappedInterval(ENDS, positions, np.full(positions.shape, velocity), absorbs, 1e-6)

    def motion(states):
        return drift * namespace(drift).ones(states.shape), np.full(states.shape, 0.5)

    return solve_forward(interval, motion, STARTS, cells, np.diff(times))


@given(st.floats(1e-6, 1 - 1e-6))
def test_a_mesh_runs_from_0_to_1_with_its_start_in_the_middle(start):
    (mesh,) = mesh_through(np.array([start]), 12)
    assert (np.diff(mesh) > 0).all()
    np.testing.assert_allclose(mesh[[0, 6, 12]], [0, start, 1], atol=1e-12)


@given(st.floats(-1e4, 1e4))
def test_the_fitted_rates_are_not_negative_and_give_the_drift(drift):
    mesh = np.linspace(0, 1, 11)[None]
    down, up = fitted_rates(mesh, np.full((1, 1, 9), drift), np.full((1, 1, 9), 0.3), (True, True))
    assert min(down.min(), up.min()) >= 0
    np.testing.assert_allclose(0.1 * (up - down), drift, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("absorbs", [(True, True), (False, True), (True, False)])
def test_mass_is_conserved_and_leaves_only_through_absorbing_sides(absorbs):
    solution = solved(0.7, np.linspace(0, 1, 9) ** 2, absorbs=absorbs)
    np.testing.assert_allclose(solution.exits.sum(-1).cumsum(0) + solution.masses.sum(-1), 1)
    assert tuple(solution.exits.any((0, 1))) == absorbs


def test_the_chance_of_each_side_is_that_of_the_scale_function():
    scale = np.exp(-2 * 0.7 * np.r_[ENDS, STARTS])
    exits = solved(0.7, np.linspace(0, 40, 81), cells=64).exits.sum(0)
    np.testing.assert_allclose(exits[:, 1], (scale[2:] - scale[0]) / (scale[1] - scale[0]), rtol=1e-3)


def test_moving_ends_act_as_a_drift():
    times = np.linspace(0, 1, 9)
    np.testing.assert_allclose(solved(1.2, times, velocity=0.5).exits, solved(0.7, times).exits, atol=1e-12)


def test_jax_gives_numpys_solution_and_its_derivative():
    times = np.linspace(0, 1, 5)

    def exits(drift):
        return solved(drift, times, cells=8, absorbs=(False, True)).exits

    with jax.enable_x64(True):
        value, slope = jax.jit(lambda drift: jax.jvp(exits, (drift,), (1.0,)))(0.7)
    assert isinstance(exits(0.7), np.ndarray)
    np.testing.assert_allclose(value, exits(0.7), atol=1e-12)
    np.testing.assert_allclose(slope, (exits(0.7001) - exits(0.6999)) / 2e-4, atol=1e-7)
