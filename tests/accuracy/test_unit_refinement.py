"""The loop that refines sizes, and the loop that tries methods in turn."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.accuracy.refinement import Measured, refine, try_in_turn
from sdeprob.errors import SolverError, UndefinedCoefficientError


def first_order(size, report):
    return Measured(size, 1 / size)


def doubled(size, result, budget):
    """Doubles a size that costs as many seconds, if that fits."""
    return 2 * size if 2 * size <= budget else None


def test_refining_stops_at_the_first_size_that_meets_the_tolerance():
    refined = refine(1, first_order, doubled, tol=1 / 8, seconds=float, budget=100)
    assert (refined.sizes, refined.result, refined.converged) == (8, (8, 1 / 8), True)
    assert refined.seconds == pytest.approx(1 + 2 + 4 + 8, abs=0.5)


def test_every_start_must_meet_the_tolerance():
    refined = refine(1, lambda size, _: Measured(size, np.array([1, 4]) / size), doubled, tol=0.5)
    assert refined.sizes == 8


@given(st.floats(2, 1e4))
def test_the_budget_is_kept_and_is_used(budget):
    refined = refine(1, first_order, doubled, tol=0, seconds=float, budget=budget)
    assert not refined.converged
    assert refined.seconds <= budget + 0.05  # the last run's overhead may not fit
    assert refined.seconds + 2 * refined.sizes > budget


def test_the_number_of_runs_can_be_limited():
    assert refine(1, first_order, doubled, tol=0, most_levels=3).sizes == 4


def test_an_error_of_nan_is_not_converged():
    assert not refine(1, lambda size, _: Measured(size, np.nan), doubled, tol=np.inf, most_levels=1).converged


class Tried(NamedTuple):
    converged: bool
    seconds: float
    budget: float


def method(*, converges, seconds=0.0):
    return lambda budget: Tried(converges, seconds, budget)


def raising(error):
    def fail(budget):
        raise error

    return fail


def test_no_method_is_tried_after_one_has_converged():
    attempts, failures = try_in_turn([method(converges=False), method(converges=True), raising(SolverError())], 10)
    assert [attempt.converged for attempt in attempts] == [False, True]
    assert not failures


@pytest.mark.parametrize(("spent", "left"), [(2, 8), (50, 3)])
def test_the_last_method_gets_what_is_left_and_at_least_the_reserve(spent, left):
    attempts, _ = try_in_turn([method(converges=False, seconds=spent), method(converges=True)], 10)
    assert [attempt.budget for attempt in attempts] == pytest.approx([7, left])


def test_a_method_that_declines_or_fails_gives_way_to_the_next():
    error = SolverError("unstable")
    assert try_in_turn([lambda budget: None, raising(error), method(converges=True)], 10) == (
        [Tried(True, 0, 10)],
        {1: error},
    )


def test_an_undefined_coefficient_ends_the_search():
    with pytest.raises(UndefinedCoefficientError):
        try_in_turn([raising(UndefinedCoefficientError()), method(converges=True)], 10)
