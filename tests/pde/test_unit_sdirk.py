"""One step of SDIRK2, and the tridiagonal solves that its stages use."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.pde.sdirk import GAMMA, sdirk2_step
from sdeprob.pde.tridiagonal import tridiagonal_solve, tridiagonal_solve_in_numpy


def amplification(z):
    """Returns the result of one step of length 1 of `dy/dt = z y`, from 1."""
    return sdirk2_step(lambda stage, source: source / (1 - GAMMA * z), np.ones(()))


def test_the_error_of_one_step_is_of_third_order():
    long, short = (abs(amplification(-h) - np.exp(-h)) for h in (0.02, 0.01))
    assert np.log2(long / short) == pytest.approx(3, abs=0.05)


@given(st.floats(-1e3, 0), st.floats(-1e3, 1e3))
def test_no_decaying_mode_grows(real, imaginary):
    assert abs(amplification(complex(real, imaginary))) <= 1 + 1e-12


def test_a_stiff_mode_is_damped_in_one_step():
    assert abs(amplification(-1e9)) < 1e-8


def test_the_stages_are_at_the_times_that_integrate_a_line_exactly():
    times = [GAMMA, 1.0]
    assert sdirk2_step(lambda stage, source: source + GAMMA * times[stage], np.zeros(())) == pytest.approx(0.5)


def random_system(size, seed):
    """Returns the three bands and the right side of a system, and its dense matrix."""
    lower, diagonal, upper, right = np.random.default_rng(seed).uniform(-1, 1, (4, size))
    diagonal += 4
    lower[0] = upper[-1] = 0
    matrix = np.diag(diagonal) + np.diag(lower[1:], -1) + np.diag(upper[:-1], 1)
    return (lower, diagonal, upper, right), matrix


@given(st.integers(2, 30), st.integers(0, 100))
def test_the_numpy_solve_equals_a_dense_one(size, seed):
    system, matrix = random_system(size, seed)
    np.testing.assert_allclose(tridiagonal_solve_in_numpy(*system), np.linalg.solve(matrix, system[3]), atol=1e-12)


def test_the_jax_solve_and_its_transpose_equal_dense_ones():
    (*bands, right), matrix = random_system(6, 0)

    @jax.jit
    def both(right):
        solution, transpose = jax.vjp(lambda right: tridiagonal_solve(*bands, right), right)
        return solution, transpose(right)[0]

    solution, transposed = both(right)
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, right), atol=1e-6)
    np.testing.assert_allclose(transposed, np.linalg.solve(matrix.T, right), atol=1e-6)
