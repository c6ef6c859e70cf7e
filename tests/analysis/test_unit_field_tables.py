"""The lattice of a field, and interpolation between its laws."""

import numpy as np
import pytest

from sdeprob.analysis.fields.lattice import TimeAxis, with_breaks
from sdeprob.analysis.fields.regions import spread_over
from sdeprob.analysis.fields.table import LawTable
from sdeprob.laws.quantiles import QuantileFunction

NODES = np.linspace(0, 1, 6)


def table_of(edges, low, high, breaks=(), error=0.0):
    """Returns a table with one time, from the arrays of a law at each of `NODES`."""
    laws = QuantileFunction(*(np.array(array, float)[None] for array in (edges, low, high)))
    return LawTable((np.zeros(1), NODES), (np.zeros(0), np.array(breaks)), laws, np.full((1, len(NODES)), error))


def uniform_laws(shift, **arguments):
    """Returns the table of the uniform laws from `shift(x)` to `shift(x) + 1`, whose spread is 0.25."""
    levels = np.linspace(0, 1, 17)
    returns = shift(NODES)[:, None] + levels
    return table_of(np.tile(levels, (len(NODES), 1)), returns[:, :-1], returns[:, 1:], **arguments)


def read(table, *places):
    return table.at(np.array([[0.0, place] for place in places]))


def test_a_law_that_slides_along_a_parabola_is_interpolated_exactly():
    found = read(uniform_laws(np.square, error=0.01), 0.33, 0.9)
    exact = np.array([[0.33**2], [0.9**2]]) + np.array([0.1, 0.7])
    np.testing.assert_allclose(found.laws.quantile(found.laws.for_each_law([0.1, 0.7])), exact, atol=1e-6)
    assert found.solver_error == pytest.approx(0.01)
    assert found.interpolation_error.max() < 1e-6


def test_the_error_of_interpolation_is_the_distance_from_a_quadratic():
    found = read(uniform_laws(lambda x: x**3), 0.5)
    assert found.laws.mean() == pytest.approx(0.625)
    # A quadratic through three neighbouring nodes misses x³ by the product of the distances to them.
    assert found.interpolation_error == pytest.approx(1.5 * (0.1 * 0.1 * 0.3) / 0.25, rel=1e-3)


def test_no_cubic_crosses_a_break():
    kink = NODES[2]
    found = read(uniform_laws(lambda x: np.abs(x - kink), breaks=[kink]), 0.35, 0.45)
    assert found.laws.mean() == pytest.approx([0.55, 0.55])


def test_mass_that_moves_between_two_atoms_stays_on_them():
    edges = [[0, 0.2 + 0.5 * x, 1] for x in NODES]
    atoms = [[-1, 2]] * len(NODES)
    laws = read(table_of(edges, atoms, atoms), 0.5).laws
    assert laws.cdf(laws.for_each_law([-1.001, -1, 1.999, 2]))[0] == pytest.approx([0, 0.45, 0.45, 1])


def test_a_table_comes_back_from_its_variables():
    table = uniform_laws(np.square, breaks=[NODES[2]], error=0.01)
    restored = LawTable.from_arrays({name: array for name, (_, array) in table.variables().items()})
    assert [breaks.tolist() for breaks in restored.breaks] == [[], [NODES[2]]]
    np.testing.assert_array_equal(read(restored, 0.33).laws.low, read(table, 0.33).laws.low)


def test_each_piece_between_breaks_has_the_nodes_for_a_cubic():
    assert with_breaks(np.arange(9.0), np.array([3.0])) == pytest.approx(np.arange(9.0))
    assert with_breaks(np.array([0.0, 3.0, 6.0]), np.array([1.5])) == pytest.approx([0, 0.5, 1, 1.5, 3, 4.5, 6])
    assert len(with_breaks(np.arange(9.0), np.array([3.0, 3.0 + 1e-9]))) == 10


def test_no_time_just_before_a_date_is_checked():
    times = np.array([0, 0.25, 0.49, 0.49 + 1e-9, 0.76, 0.76 + 1e-9, 1])
    assert TimeAxis(times, np.zeros(0), times).checked.tolist() == times[[0, 1, 3, 5]].tolist()


def test_starts_in_high_dimension_also_come_near_the_diagonal():
    over = np.array([[-1.0] * 50, [3.0] * 50])
    starts = spread_over(over, 400, np.random.default_rng(0))
    assert starts.min() >= -1 and starts.max() <= 3
    assert starts[::2].std(axis=1).mean() == pytest.approx(4 / 12**0.5, rel=0.05)
    assert starts[1::2].std(axis=1).min() < 0.1
