"""The tables that policies and stopping rules read, and the codes of actions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import RegularGridInterpolator

import sdeprob as sp
from sdeprob.control.action_set import ActionSet
from sdeprob.control.interpolation import interpolated, nearest
from sdeprob.control.stopping.tables import Lattice
from sdeprob.control.tables import TableTimes
from sdeprob.problem.tracing import Point
from sdeprob.simulation.native.kernel import check

AXES = (np.array([-1.0, 0.0, 0.25, 2.0]), np.array([0.0, 1.0, 4.0]))
LATTICE = Lattice(np.array([0.0, 1.0]), np.array([1.0, 2.0]), np.array([[-3.0, 0.0], [5.0, 9.0]]), 5)


def at_each(function, fixed, points):
    """Maps a function over points, with its fixed arrays traced as they are inside a path."""
    return jax.jit(jax.vmap(function, (None, 0)))(fixed, points)


def read_second_row(fixed, point):
    axes, table = fixed
    return interpolated(axes, table, point, 1)


def action_set(actions, **arguments):
    return ActionSet.of(
        sp.Model(x0=1.0, drift=lambda action: jnp.sum(action), horizon=1.0, actions=actions, **arguments)
    )


def test_a_table_is_multilinear_inside_and_constant_beyond():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(4, 3, 2))
    points = rng.uniform(-2, 5, (50, 2))
    expected = RegularGridInterpolator(AXES, table[..., 1])(np.clip(points, [-1, 0], [2, 4]))
    assert np.asarray(at_each(read_second_row, (AXES, table), points)) == pytest.approx(expected, abs=1e-5)


def test_a_very_wide_last_cell_keeps_its_trend_in_float32():
    nodes = np.r_[np.linspace(0, 1, 1001), 1001].astype(np.float32)
    value = jax.jit(lambda nodes, point: interpolated([nodes], nodes, point))(nodes, np.float32([1.02]))
    assert float(value) == pytest.approx(1.02, abs=1e-5)


def test_a_lattice_reads_the_right_row_linearly_in_its_compressed_coordinates():
    def linear(states):
        y = (states - LATTICE.centre) / LATTICE.width
        return (y / (1 + abs(y))) @ [2.0, -3.0]

    table = np.array([np.zeros(25), linear(LATTICE.points)])
    states = np.random.default_rng(0).uniform(-5, 12, (50, 2))
    values = at_each(lambda table, state: LATTICE.read(table, 1, state), table, states)
    assert np.asarray(values) == pytest.approx(linear(np.clip(states, *LATTICE.ends)), abs=1e-5)


def test_the_native_compiler_takes_both_kinds_of_table():
    check(jax.make_jaxpr(read_second_row)((AXES, np.zeros((4, 3, 2))), np.zeros(2)).jaxpr, 3)
    check(jax.make_jaxpr(Lattice.read)(LATTICE, np.zeros((2, 25)), 1, np.zeros(2)).jaxpr, 4)


def test_the_nearest_node_is_found():
    places = np.array([-9.0, -0.6, -0.4, 0.2, 1.1, 1.2, 9.0])
    assert at_each(nearest, AXES[0], places).tolist() == [0, 0, 1, 2, 2, 3, 3]


def test_rows_blend_in_time_but_not_across_a_date():
    times = TableTimes.of(np.array([0.0, 1.0, 1.999, 2.0, 3.0]), np.array([False, False, True, False]))
    moments = np.array([0.25, 1.5, 2.0, 2.5])
    rows, shares = at_each(lambda times, t: times.locate(Point(t, None)), times, moments)
    assert rows.tolist() == [0, 1, 2, 3]
    assert shares.tolist() == [0.25, 0, 0, 0]


def test_a_listed_action_is_coded_by_its_index():
    actions = action_set([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    assert actions.lattice().tolist() == [[0], [1], [2]]
    assert actions.one_hot(np.array([[2.0], [0.0]])).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert actions.action(np.array([1.0]), Point(0.0, np.ones(1))).tolist() == [3, 4]


def test_an_intervals_code_is_the_share_between_ends_that_follow_the_state():
    actions = action_set(sp.Interval(-1.0, lambda x, most: most * x), params={"most": 2.0})
    assert float(actions.action(np.array([0.25]), Point(0.0, np.array([3.5])))) == 1.0


@pytest.mark.parametrize("size", [1, 2, 3])
def test_an_intervals_lattice_has_distinct_codes_and_both_ends(size):
    lattice = action_set(sp.Interval(np.zeros(size), 1.0)).lattice()
    assert lattice[[0, -1]].tolist() == [[0] * size, [1] * size]
    assert len(np.unique(lattice, axis=0)) == len(lattice)
    assert ((lattice >= 0) & (lattice <= 1)).all()
