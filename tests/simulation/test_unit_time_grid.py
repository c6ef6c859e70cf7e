"""Time grids land on their breakpoints, grow as they say, and hold the steps that they are asked for."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.problem.time.timeline import Timeline
from sdeprob.simulation.time_grid import TimeGrid, graded_shares, shared_pairs
from sdeprob.simulation.traced_grids import Windows

piece_lengths = st.lists(st.floats(1e-4, 1.0), min_size=1, max_size=40)
growths = st.sampled_from([1.0, 1.5, 20.0])


def with_dates(lengths, t0=0.0):
    """Returns a timeline that has a date of one schedule at the end of each piece."""
    times = t0 + np.r_[0, np.cumsum(lengths)]
    return Timeline(times, np.arange(len(times)) > 0, np.arange(len(times))[:, None], 1e-12)


@pytest.mark.parametrize("growth", [1.0, 3.0, 1e4])
def test_the_steps_of_a_graded_grid_are_a_geometric_series_that_fills_the_span(growth):
    times = TimeGrid.graded(2.5, 10, growth).elapsed(np.arange(12))
    lengths = growth ** (np.arange(10) / 10)
    np.testing.assert_allclose(np.diff(times[:11]), 2.5 * lengths / lengths.sum(), rtol=1e-12)
    assert times[0] == 0 and times[10] == times[11] == 2.5


@given(piece_lengths, st.integers(1, 300), growths)
def test_every_pair_is_given_out_and_every_piece_gets_one(lengths, pairs, growth):
    counts = shared_pairs(with_dates(lengths), pairs, growth)
    assert counts.sum() == max(pairs, len(lengths))
    assert counts.min() >= 1
    np.testing.assert_array_equal(counts, np.rint(counts))


def test_the_short_pieces_of_a_pulse_get_equally_many_pairs():
    counts = shared_pairs(with_dates([1.0, 1e-3, 2e-3, 5e-4, 1.0]), 101, 1.0)
    assert counts[1] == counts[2] == counts[3] > 1


@given(piece_lengths, st.integers(1, 300), growths)
def test_time_moves_forwards_and_every_breakpoint_ends_a_pair(lengths, steps, growth):
    timeline = with_dates(lengths, t0=3.0)
    grid = TimeGrid.over(timeline, steps, growth)
    times = grid.elapsed(np.arange(2 * grid.pairs + 1))
    assert np.diff(times).min() > 0
    assert np.isin(timeline.times - 3.0, times[::2]).all()


def test_pieces_that_end_on_the_steps_of_a_graded_grid_get_those_steps():
    edges = TimeGrid.graded(4.0, 20, 7.0).elapsed(np.array([0, 3, 4, 12, 20]))
    np.testing.assert_allclose(20 * graded_shares(with_dates(np.diff(edges)), 7.0), [3, 1, 8, 8])


def test_a_traced_index_finds_the_same_time_as_a_known_one():
    grid = TimeGrid.of(with_dates([0.3, 0.01, 1.0]), np.array([2, 1, 3]), 4.0, room=5)
    indices = np.arange(14)
    np.testing.assert_allclose(jax.jit(jax.vmap(grid.elapsed))(indices), grid.elapsed(indices), rtol=1e-6)


def test_consecutive_windows_meet_each_date_once():
    windows = Windows.of(with_dates([0.25, 0.125, 0.625]), longest=0.5)

    @jax.jit
    def length_and_dates(start):
        grid = windows.grid(start, start + 0.5, 0.5, 3)
        return grid.edges[-1], grid.breakpoints.passed[-1, 0] - grid.breakpoints.passed[0, 0]

    assert [tuple(map(float, length_and_dates(start))) for start in (0.0, 0.5, 1.0)] == [(0.5, 2), (0.5, 1), (0.5, 0)]
