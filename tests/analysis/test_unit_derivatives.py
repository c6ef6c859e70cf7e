"""The pieces of a sensitivity: its inputs, its stencil, and its error bars."""

import numpy as np
import pytest

import sdeprob as sp
from sdeprob.accuracy.solution import UNSEEN
from sdeprob.analysis.sensitivities.derivatives import Derivatives, ValueWithErrors
from sdeprob.analysis.sensitivities.differences import BUMP, Stencil
from sdeprob.analysis.sensitivities.inputs import START, TIME, Input, named_inputs
from sdeprob.analysis.sensitivities.pathwise import _means_by_level
from sdeprob.laws.targets import Bound
from sdeprob.solvers.monte_carlo.errors import SAMPLING


class PositiveOnly:
    """Stands for a model whose one input has this value, and must stay positive."""

    def __init__(self, value):
        self.value = value

    def bumped(self, wrt, bump):
        return "valid" if self.value + bump > 0 else None


def test_names_become_single_numbers_in_order_and_without_repeats():
    model = sp.Model(x0=[1.0, 2.0], horizon=1.0, params={"rates": np.ones((2, 2))})
    assert named_inputs(model, ["rates[1,0]", "x0[1]", "t0", "x0"]) == [
        Input("rates[1, 0]", "rates", 2),
        Input("x0[1]", START, 1),
        Input("t0", TIME, 0),
        Input("x0[0]", START, 0),
    ]
    with pytest.raises(ValueError, match=r"run from x0\[0\] to x0\[1\]"):
        named_inputs(model, "x0[2]")


@pytest.mark.parametrize(
    ("value", "fitted"), [(4.0, Stencil(1.0)), (0.4, Stencil(0.125)), (0.3, Stencil(1.0, below=0))]
)
def test_a_stencil_narrows_near_a_limit_and_then_turns_one_sided(value, fitted):
    assert Stencil.fitting(PositiveOnly(value), Input("vol", "vol", 0), 1.0) == fitted


def test_a_stencil_shows_its_truncation_error_and_a_kink():
    stencil = Stencil(0.5)
    _, truncation, kink = stencil.weights[:, 0]
    assert truncation @ stencil.moves**4 == pytest.approx(0, abs=1e-12)
    assert truncation @ stencil.moves**5 == pytest.approx(4 * 0.5**4)  # five points err by h⁴ f⁽⁵⁾ / 30
    assert kink @ (3 * np.abs(stencil.moves) + stencil.moves**5) == pytest.approx(3)


def test_only_a_derivative_that_misses_the_bound_asks_for_work():
    first = ValueWithErrors(10.0, {SAMPLING: 0.09, BUMP: 0.0})
    second = ValueWithErrors(1.0, {SAMPLING: 0.005, BUMP: 0.025})
    row = Derivatives.of([first, second], np.ones(2), "any")
    bound = Bound(atol=0.0, rtol=0.01)
    assert row.excess(bound) == pytest.approx([0.9, 3])
    assert row.excess_by_source(bound) == pytest.approx({SAMPLING: 0.5, BUMP: 2.5})


def test_no_work_is_spent_on_a_relative_bound_for_a_derivative_of_zero():
    row = Derivatives.of([ValueWithErrors(0.0, {SAMPLING: 1e-4})], np.ones(2), "any")
    assert row.excess(Bound(atol=0.0, rtol=0.01)) == pytest.approx([100])
    assert row.excess_to_remove(Bound(atol=0.0, rtol=0.01)) == 0
    assert row.excess_to_remove(Bound(atol=1e-5, rtol=0.0)) == pytest.approx(10)


@pytest.mark.parametrize(("sampling", "unseen"), [(0.0, 0.1), (0.04, 0.06), (0.5, 0.0)])
def test_a_bar_covers_what_was_not_seen(sampling, unseen):
    widened = ValueWithErrors(1.0, {SAMPLING: sampling}).with_unseen_outcomes(least_bar=0.1)
    assert widened.errors[UNSEEN] == pytest.approx(unseen)


def test_a_level_on_fewer_paths_keeps_its_change_from_the_fine_paths():
    fine_chunks = [[1.0], [3.0], [5.0], [7.0]]
    coarse_chunks = [[1.5]]
    means = _means_by_level(np.array(fine_chunks + coarse_chunks), chunks=4, studied_chunks=1)
    assert means.ravel().tolist() == [4, 4.5, 4, 4]
