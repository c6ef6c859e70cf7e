"""The readers of columns, of series and of trials."""

import datetime
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdeprob.inference.columns import as_numbers, column, grouped, labels_as_text
from sdeprob.inference.files import read_if_path
from sdeprob.inference.observations import observations
from sdeprob.inference.times import as_times, seconds_in
from sdeprob.inference.trials import trials
from sdeprob.problem.state import Layout

DAY = 86400
SCALAR = Layout((), ((),))
PAIR = Layout(("s", "v"), ((), ()))
TRIALS = pd.DataFrame(
    {
        "rt": [0.9, 0.4, None, None, 0.7],
        "said": ["no", " yes", "horizon", "", "yes"],
        "coherence": [0.1, 0.5, 0.1, 0.3, 0.1],
        "who": ["b", "a", "a", "a", "b"],
    }
)


def read_trials(table, by=None, horizon=2.0):
    """Reads trials for stand-ins of a model and its problem, which have all that the reader asks of them."""
    model = SimpleNamespace(_resolved_params={"coherence": 0.5, "gain": 1.0}, actions=None, policy=None)
    problem = SimpleNamespace(endings=["yes", "no"], t0=0.0, horizon=horizon)
    return trials(model, problem, table, "rt", "said", by)


@pytest.mark.parametrize(
    ("span", "seconds"),
    [
        ("Years", 365.25 * DAY),
        ("quarter", 365.25 * DAY / 4),
        ("day", DAY),
        (" 15min", 900),
        ("2.5h", 9000),
        (datetime.timedelta(weeks=2), 14 * DAY),
        (np.timedelta64(6, "M"), 365.25 * DAY / 2),
    ],
)
def test_a_span_has_its_length_in_seconds(span, seconds):
    assert seconds_in("time_unit", span) == seconds


@pytest.mark.parametrize("span", ["M", "3m", "12", 5, "-1h", "fortnight", datetime.timedelta(0)])
def test_a_span_that_is_ambiguous_or_not_positive_is_refused(span):
    with pytest.raises(ValueError, match="time_unit must be"):
        seconds_in("time_unit", span)


def test_text_becomes_numbers_and_blanks_become_gaps():
    numbers = as_numbers("states", "x", pd.Series([" 1.5", "", None, "2e3"]))
    np.testing.assert_array_equal(numbers, [1.5, np.nan, np.nan, 2000])
    with pytest.raises(ValueError, match="'x' of states holds text or dates, such as 'high' in row 8"):
        as_numbers("states", "x", pd.Series(["1", "high", "low"], [7, 8, 9]))


def test_a_label_is_the_same_however_its_number_is_stored():
    for cell in (1, 1.0, " 1"):
        assert labels_as_text(pd.Series([cell])).tolist() == ["1"]


@settings(max_examples=10)
@given(st.lists(st.sampled_from(["north", "south", "a", "A"]), min_size=1) | st.lists(st.integers(0, 20), min_size=1))
def test_groups_index_their_sorted_labels(cells):
    indices, labels = grouped("id", pd.Series(cells), np.ones(len(cells), bool))
    assert list(labels) == sorted(set(cells))
    assert [labels[index] for index in indices] == cells


def test_only_a_row_that_is_needed_must_have_a_label():
    cells = pd.Series(["b", " ", "a"])
    assert grouped("id", cells, np.array([True, False, True]))[0].tolist() == [1, -1, 0]
    with pytest.raises(ValueError, match="empty in row 1"):
        grouped("id", cells, np.ones(3, bool))


@pytest.mark.parametrize("text", [["02/01/2024", "13/01/2024"], ["01/02/2024", "01/13/2024"]])
def test_one_date_settles_whether_the_day_or_the_month_is_first(text):
    assert as_times(text, range(2)).strftime("%Y-%m-%d").tolist() == ["2024-01-02", "2024-01-13"]


def test_a_column_must_exist_once():
    with pytest.raises(ValueError, match="Did you mean 'time'"):
        column("times", "tim", {"time": [0]}, "states")
    with pytest.raises(ValueError, match="several columns"):
        column("times", "t", pd.DataFrame([[0, 1]], columns=["t", "t"]), "states")


def test_the_rows_of_a_file_are_numbered_as_its_lines(tmp_path):
    (tmp_path / "a.csv").write_text("t ;x\n0;1\n\n2;3\n")
    assert read_if_path("states", tmp_path / "a.csv").dropna()["t"].to_dict() == {2: 0, 4: 2}


@settings(max_examples=10)
@given(st.permutations(range(5)))
def test_a_panel_is_sorted_by_series_and_time_from_any_order(order):
    table = pd.DataFrame({"id": list("aabbb"), "t": [1, 2, 0, 1, 5], "x": [10, 11, 12, 13, 14]})
    observed = observations(SCALAR, table.iloc[list(order)], "t", None, 0.0, by="id")
    assert observed.states.ravel().tolist() == [10, 11, 12, 13, 14]
    assert observed.is_first.tolist() == [True, False, True, False, False]
    assert observed.describe_row(4) == "5 in the series 'b'"


def test_dates_count_from_the_earliest_even_if_its_row_is_a_gap():
    values = pd.Series([np.nan, 1.0, 2.0], pd.to_datetime(["2024-01-01", "2024-01-08", "2024-01-22"]))
    assert observations(SCALAR, values, None, "week", 10.0).times.tolist() == [11, 13]


def test_nanosecond_dates_may_span_more_than_64_bits():
    dates = pd.to_datetime(["1700-01-01", "2200-01-01"]).as_unit("ns")
    days = (datetime.date(2200, 1, 1) - datetime.date(1700, 1, 1)).days
    assert observations(SCALAR, [1.0, 2.0], dates, "day", 0.0).times == pytest.approx([0, days])


@pytest.mark.parametrize("states", [[1.0, 2.0], [[1.0, 7.0], [2.0, 8.0]], {"s": [1.0, 2.0]}])
def test_a_latent_component_is_unseen_whether_or_not_it_has_a_column(states):
    observed = observations(PAIR, states, 0.5, None, 0.0, latent=[1])
    np.testing.assert_array_equal(observed.states, [[1, np.nan], [2, np.nan]])


def test_a_list_of_series_is_a_panel_and_a_list_of_rows_is_not():
    assert observations(SCALAR, [[1, 2], [3, 4, 5]], 1.0, None, 0.0).series.tolist() == [0, 0, 1, 1, 1]
    assert observations(PAIR, [[1, 2], [3, 4]], 1.0, None, 0.0).names == ()


def test_trials_are_sorted_and_remember_their_rows():
    read = read_trials(TRIALS, by="who")
    assert read.names == ("a", "b")
    assert read.labels.tolist() == [2, 1, 4, 0]  # the row with neither a time nor an ending is gone
    assert read.order.tolist() == [2, 1, 3, 0]
    assert read.series.tolist() == [0, 0, 1, 1]
    assert read.times.tolist() == [2.0, 0.4, 0.7, 0.9]  # the censored row has the horizon's
    assert read.endings.tolist() == [2, 0, 0, 1]
    assert {name: values.tolist() for name, values in read.conditions.items()} == {"coherence": [0.1, 0.5, 0.1, 0.1]}


def test_a_censored_trial_needs_a_time_if_there_is_no_horizon():
    with pytest.raises(ValueError, match="'rt' of data has no finite number in row 2"):
        read_trials(TRIALS, horizon=None)
