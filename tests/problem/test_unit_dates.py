"""`Schedule`: listed and periodic dates."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.errors import ModelError
from sdeprob.problem.dates import Schedule


def listed(times):
    return Schedule.of("At", "times", times, None)


def periodic(every, origin):
    return dataclasses.replace(Schedule.of("At", "times", None, every), origin=np.asarray(origin))


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=12))
def test_listed_dates_are_sorted_and_remember_their_places(times):
    schedule = listed(times)
    places = schedule.index(np.arange(len(times)))
    assert places.tolist() == sorted(range(len(times)), key=times.__getitem__)
    assert schedule.times.tolist() == sorted(times)
    assert schedule.repeats == max(Counter(times).values())


def test_dates_that_differ_by_the_rounding_of_their_type_fall_together():
    assert listed([0.1 + 0.2, 0.3, 1.0]).repeats == 2
    near_one = np.array([1, 1 + 2**-23, 2, 3], np.float32)
    assert listed(near_one).repeats == 2
    assert listed(near_one.astype(float)).repeats == 1


@given(st.floats(0.1, 3), st.floats(-5, 5), st.floats(0, 20), st.floats(0, 20))
def test_a_period_gives_every_date_in_a_span_at_its_position(every, origin, delay, length):
    start = origin + delay
    end = start + length
    all_dates = origin + every * np.arange(1, 500)
    first, dates = periodic(every, origin).between(start, end)
    np.testing.assert_array_equal(dates, all_dates[first : first + len(dates)])
    assert set(all_dates[(all_dates >= start) & (all_dates <= end)]) <= set(dates)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: listed([1.0] * 257), "one date 257 times"),
        (lambda: listed([True, False]), "flat list"),
        (lambda: listed([[1.0], [2.0]]), "flat list"),
        (lambda: periodic([1.0, 2.0], 0.0), "one positive number"),
        (lambda: periodic(1.0, 0.0).between(0.0, 100_001.0), "limit is 100,000"),
    ],
)
def test_bad_dates_are_refused(call, message):
    with pytest.raises(ModelError, match=message):
        call()
