"""The search for switches and pulses, on functions of time that are written in NumPy, and the merging of dates."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sdeprob.problem.dates import Schedule
from sdeprob.problem.time.clocks import Clocks
from sdeprob.problem.time.probe import ProbeReadings
from sdeprob.problem.time.pulses import _evened, smooth_cells
from sdeprob.problem.time.switches import find_switches
from sdeprob.problem.time.timeline import Timeline, _passed_counts, _placed_dates

RESOLUTION = 1e-12


class PlainProbe:
    """Reads one signal, and one inequality that holds where its margin is positive."""

    signal_rounding = 1e-14

    def __init__(self, signal, margin=np.ones_like):
        self.signal = signal
        self.margin = margin

    def __call__(self, times):
        margins = self.margin(times)
        return ProbeReadings((margins > 0).astype(int), self.signal(times)[:, None], margins[:, None])


@given(st.floats(0.01, 0.99), st.floats(-9, -3))
@example(0.1747358257863551, -7.0)  # in the middle of a long gap of the scan, beside a short one
def test_both_ends_of_a_window_are_found_however_narrow(centre, log_width):
    def margin(t):
        return 10**log_width - abs(t - centre)

    switches = find_switches(PlainProbe(lambda t: 1.0 * (margin(t) > 0), margin), 0.0, 1.0, RESOLUTION)
    assert switches.jumps == pytest.approx([centre - 10**log_width, centre + 10**log_width], abs=RESOLUTION)
    assert not len(switches.kinks)


def test_a_kink_is_not_taken_for_a_jump():
    switches = find_switches(PlainProbe(lambda t: abs(t - 0.3), lambda t: t - 0.3), 0.0, 1.0, RESOLUTION)
    assert switches.kinks == pytest.approx([0.3], abs=RESOLUTION)
    assert not len(switches.jumps)


def edges_for(signal):
    probe = PlainProbe(signal)
    return smooth_cells(probe, np.array([0.0, 1.0]), find_switches(probe, 0.0, 1.0, RESOLUTION), RESOLUTION)


def test_a_cubic_needs_no_edges():
    assert list(edges_for(lambda t: t**3 - t)) == [0, 1]


def test_few_cells_give_the_area_of_a_narrow_pulse():
    def pulse(t):
        return np.exp(-(((t - 0.377) / 1e-4) ** 2))

    edges = edges_for(pulse)
    nodes, weights = np.polynomial.legendre.leggauss(3)
    widths = np.diff(edges)
    area = widths @ pulse(edges[:-1, None] + widths[:, None] * (nodes + 1) / 2) @ weights / 2
    assert len(edges) < 100
    assert area == pytest.approx(1e-4 * np.pi**0.5, rel=1e-3)


def test_only_cells_of_nearly_the_least_width_in_their_piece_are_cut():
    edges = np.array([0.0, 1.0, 3.0, 11.0, 13.0])
    assert list(_evened(edges, fixed=np.array([0.0, 11.0, 13.0]))) == [0, 1, 2, 3, 11, 13]


def test_dates_that_differ_by_rounding_share_one_time_and_all_count():
    schedules = [Schedule.of("At", "times", dates, None) for dates in (np.float32([0.1, 0.7]), [0.1, 0.3, 0.1 + 0.2])]
    times, dates = _placed_dates(schedules, np.array([0.0, 0.5]), 1e-12, 0.0)
    assert list(times) == [0, 0.1, 0.3, 0.5]
    assert _passed_counts(schedules, dates, times).T.tolist() == [[0, 1, 1, 1], [0, 1, 3, 3]]


def test_a_timeline_is_split_and_cut_without_moving_its_dates():
    timeline = Timeline(np.array([0.0, 0.3, 1.0]), np.array([False, True, False]), np.array([[0], [1], [1]]), 0.0)
    split, places = timeline.split(np.array([0.6, 0.1 + 0.2]))
    assert list(split.times) == [0, 0.3, 0.6, 1]
    assert list(places) == [2, 1]
    assert list(split.is_date) == list(split.is_sharp) == [False, True, False, False]
    assert list(timeline.until(0.2).times) == [0, 0.2]


def test_starts_that_differ_only_off_the_clocks_are_one_setting():
    clocks = Clocks(is_clock=np.array([False, True]), velocity=np.array([0.0, 1.0]))
    assert clocks.among(np.array([[5.0, 2.0], [6.0, 1.0], [7.0, 2.0]])).tolist() == [[6, 1], [5, 2]]
