"""Marching backwards in time, on equations whose solutions are known."""

import numpy as np
import pytest
from scipy import linalg, sparse

from sdeprob.errors import SolverError
from sdeprob.pde.marching import Factors, Grid
from sdeprob.pde.semigroup import exponential
from sdeprob.pde.time_steps import instants_among, step_times
from sdeprob.problem.time.timeline import Timeline

GENERATOR = np.array([[-2.0, 2.0, 0.0], [1.0, -4.0, 3.0], [0.0, 0.5, -0.5]])
DISCOUNT = np.array([0.1, 1.0, 3.0])
FINAL = np.array([1.0, -2.0, 0.5])


def grid_with(times):
    """Returns a grid that has only its times, which is all that marching reads if there are no dates."""
    return Grid(problem=None, mesh=None, is_cut=None, times=np.asarray(times, float))


def error_with_a_source(steps):
    """The source is chosen so that the solution is `cos(t) FINAL`, for a generator that changes in time."""

    def resolve(t, shift, values):
        generator = (1 + t) * GENERATOR
        source = np.sin(t) * FINAL - np.cos(t) * generator @ FINAL
        return np.linalg.solve(shift * np.eye(3) - generator, shift * values + source)

    grid = grid_with(np.linspace(0, 1, steps + 1) ** 1.2)
    solution = grid.march(np.cos(1) * FINAL, resolve, cross=None)
    return abs(solution - np.cos(grid.kept_times)[:, None] * FINAL).max()


def error_with_splitting(steps):
    """The discount is split off from the generator, with which it does not commute."""

    def resolve(t, shift, values):
        return np.linalg.solve(shift * np.eye(3) - GENERATOR, shift * values)

    def carry(t, duration, values):
        return np.exp(-DISCOUNT * duration) * values

    grid = grid_with(np.linspace(0, 1, steps + 1))
    solution = grid.march(FINAL, resolve, None, carry)
    exact = [linalg.expm((1 - t) * (GENERATOR - np.diag(DISCOUNT))) @ FINAL for t in grid.kept_times]
    return abs(solution - exact).max()


@pytest.mark.parametrize("error", [error_with_a_source, error_with_splitting])
def test_the_limit_is_the_exact_solution(error):
    assert error(1024) < 1e-6


@pytest.mark.parametrize("error", [error_with_a_source, error_with_splitting])
def test_the_order_is_two(error):
    assert np.log2(error(128) / error(256)) == pytest.approx(2, abs=0.1)


def test_a_stationary_problem_takes_one_solve_with_no_shift():
    def resolve(t, shift, values):
        return Factors().solve(sparse.csr_array(GENERATOR), shift + DISCOUNT, shift * values + DISCOUNT)

    # A reward rate that equals the discount rate is worth 1 from every state.
    np.testing.assert_allclose(grid_with([0]).march(FINAL, resolve, None), np.ones((1, 3)))


def test_steps_that_differ_by_rounding_get_one_length():
    times = np.linspace(0, 0.7, 30)
    assert len(set(np.diff(times))) > 1
    assert len({length for _, _, length in grid_with(times).steps()}) == 1


def test_factors_follow_a_changed_diagonal_and_solve_the_transpose():
    factors = Factors()
    generator = sparse.csr_array(GENERATOR)
    for diagonal in (DISCOUNT, 2 * DISCOUNT):
        matrix = np.diag(diagonal) - GENERATOR
        np.testing.assert_allclose(matrix @ factors.solve(generator, diagonal, FINAL), FINAL)
        np.testing.assert_allclose(matrix.T @ factors.solve(generator, diagonal, FINAL, "T"), FINAL)


def test_a_chain_that_never_ends_is_refused():
    with pytest.raises(SolverError, match="never end"):
        Factors().solve(sparse.csr_array([[-1.0, 1.0], [1.0, -1.0]]), np.zeros(2), np.ones(2))


def test_a_switch_ends_an_instant():
    timeline = Timeline(np.array([0.0, 0.3, 1.0]), np.array([False, True, False]), np.zeros((3, 0), int), 1e-9)
    times = step_times(timeline, 10)
    is_instant = instants_among(times, timeline)
    assert times[1:][is_instant].tolist() == [0.3]
    np.testing.assert_allclose(np.diff(times), np.where(is_instant, 0, 0.1), atol=1e-8)


def test_the_exponential_of_a_generator_and_its_integral():
    generator = GENERATOR - np.diag(DISCOUNT)
    transitions, integral = exponential(sparse.csr_array(generator), FINAL[:, None], 0.7)
    exact = linalg.expm(0.7 * generator)
    np.testing.assert_allclose(transitions, exact, atol=1e-12)
    np.testing.assert_allclose(integral[:, 0], np.linalg.solve(generator, exact @ FINAL - FINAL), atol=1e-12)
