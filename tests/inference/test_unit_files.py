"""Files as people save them, and dates as they spell them."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from sdeprob.inference.observations import observations
from sdeprob.inference.times import as_times, seconds_in
from sdeprob.inference.trials import trials
from sdeprob.problem.state import Layout

SCALAR = Layout((), ((),))
VALUES = [1200.5, -2.25, 3.0]


@pytest.fixture
def read(tmp_path):
    def read(text, times=None, unit=None, by=None, encoding="utf-8"):
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        return observations(SCALAR, tmp_path / "a.csv", times, unit, 0.0, by=by)

    return read


@pytest.mark.parametrize(
    ("text", "times"),
    [
        ("price\n1200.5\n-2.25\n3\n", 1.0),
        ("my price\n1200,5\n-2,25\n3,0\n", 1.0),
        ("price\n1200,5\n-2,25\n3,0\n", 1.0),
        ("1200.5\n-2.25\n3\n", 1.0),
        ("price\r\r\n1200.5\r\r\n-2.25\r\r\n3\r\r\n", 1.0),
        ("t,x\r\r\n0,1200.5\r\r\n1,-2.25\r\r\n2,3\r\r\n", 1.0),
        ("Prices in 2020\n\nprice\n1200.5\n-2.25\n3\n", 1.0),
        (",price\n0,1200.5\n1,-2.25\n2,3\n", None),
        ("date,price\n2020-01-07,3\n2020-01-06,-2.25\n2020-01-03,1200.5\n", 1.0),
        ("Prices, daily, 2020\n\nT;PRICE\n0;1.200,5\n1;−2,25\n2;3\n", "t"),
        ('# Source: a bank\nt,price,\n0,"1,200.5",\n1,-2.25,\n2,3,\n,,\n', "t"),
        ("t\tprice\tnote\n0\t1200.5\tup\n1\t-2.25\tdown\n2\t3\tup\n3\tNA\t\n", "t"),
        ("t  price\n0  1200.5\n1   -2.25\n2       3\n", "t"),
    ],
)
def test_a_file_gives_the_result_of_the_clean_one(read, text, times):
    observed = read(text, times)
    assert (observed.times.tolist(), observed.states.ravel().tolist()) == ([0, 1, 2], VALUES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_may_have_any_usual_encoding(read, encoding):
    assert read("t;Größe\n0;1200,5\n1;-2,25\n2;3\n", "t", encoding=encoding).states.ravel().tolist() == VALUES


def test_a_row_of_missing_values_takes_its_step(read):
    assert read('price\n1.5\n""\n2.5\nNA\n3.5\n', 1.0).times.tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    "dates", [("2021-02-10", "2021-01-31"), ("20210210", "20210131"), ("10 Feb 2021", "31 Jan 2021")]
)
def test_a_column_of_dates_gives_the_times_by_default(read, dates):
    text = "when,price\n{},2.5\n{},1.5\n".format(*dates)
    observed = read(text, unit="day")
    assert (observed.times.tolist(), observed.states.ravel().tolist()) == ([0, 10], [1.5, 2.5])
    with pytest.raises(ValueError, match="give time_unit"):
        read(text)


@pytest.mark.parametrize(
    ("text", "times", "message"),
    [
        ("t,x\n5,1.5\n7,2.5\n", None, r"columns \['t'\], which may hold them"),
        ("t,x\n0,1.5\n,2.5\n2,3.5\n", "t", "Row 3 of states has a value and no time"),
        ("t,x\n0,1.5\n1,2,5\n2,3.5\n", "t", "line 3 has 3 cells"),
        ("price\n#DIV/0!\n1.5\n2.5\n", 1.0, "'#DIV/0!' in row 2"),
        ("0\n1.5\n2.5\n", 1.0, "could be a value or the column's name"),
        ("open,close\n1.5,2.5\n2.5,3.5\n", 1.0, r"2 columns \['open', 'close'\]"),
        ("day,x\n2020-01-02,1\n2020-01-01,2\n2020-01-03,3\n", 1.0, "dates in 'day' are out of order"),
        ("t,x\n0,1\0\n", "t", "not text"),
    ],
)
def test_a_doubt_is_named(read, text, times, message):
    with pytest.raises(ValueError, match=message):
        read(text, times)


@pytest.mark.parametrize("names", [("1.1", "1.10"), ("EU", "NA"), ("007", "7"), (2, 10)])
def test_labels_stay_as_they_were_written(read, names):
    rows = [f"{name},{t},1.5\n" for name in names for t in (0, 1)]
    assert read("".join(["id,t,x\n", *rows]), "t", by="id").names == names


@pytest.mark.parametrize("endings", [("TRUE", "FALSE"), ("True", "False"), ("NA", "None"), ("1.0", "2")])
def test_endings_may_have_any_names(endings, tmp_path):
    (tmp_path / "a.csv").write_text("RT,SAID,GAIN\n0.5,{1},1\n0.7,{0},2\n".format(*map(str.upper, endings)))
    model = SimpleNamespace(_resolved_params={"gain": 1.0}, actions=None, policy=None)
    problem = SimpleNamespace(endings=list(endings), t0=0.0, horizon=None)
    read = trials(model, problem, tmp_path / "a.csv", "rt", "said", None)
    assert (read.endings.tolist(), read.conditions["gain"].tolist()) == ([1, 0], [1, 2])


@pytest.mark.parametrize(
    ("times", "dates"),
    [
        (["30-Dec-66", "30-Dec-70"], ["1966-12-30", "1970-12-30"]),
        (["12/31/99", "1/3/00"], ["1999-12-31", "2000-01-03"]),
        (["2020Q3", "2020-Q4", "Q1 2021"], ["2020-07-01", "2020-10-01", "2021-01-01"]),
        (["Nov-20", "DEC-20", "Jan-21"], ["2020-11-01", "2020-12-01", "2021-01-01"]),
        (["2020M07", "2020M12"], ["2020-07-01", "2020-12-01"]),
        ([202012, 202101], ["2020-12-01", "2021-01-01"]),
        (["01.02.2024", "02.02.2024"], ["2024-02-01", "2024-02-02"]),
        (["1/13/24 11:30 PM", "1/14/24 1:00 AM"], ["2024-01-13 23:30", "2024-01-14 01:00"]),
        (["May 2020", "June 2020"], ["2020-05-01", "2020-06-01"]),
    ],
)
def test_dates_in_their_usual_spellings(times, dates):
    assert as_times(times, range(len(times))).tolist() == pd.to_datetime(dates, utc=True).tolist()


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["Nov-20", "Nov-21", "Nov-22"], "could end with a day or a year"),
        (["21/01/30", "21/01/31"], "could have the year or the day first"),
        ([f"30-Dec-{year:02}" for year in range(100)], "century is in doubt"),
    ],
)
def test_dates_that_are_in_doubt(times, message):
    with pytest.raises(ValueError, match=message):
        as_times(times, range(len(times)))


def test_large_numbers_that_are_no_dates_stay_numbers():
    assert as_times(np.array([20210131, 20210132]), range(2)).tolist() == [20210131, 20210132]


@pytest.mark.parametrize(("unit", "months"), [("MS", 1), ("ME", 1), ("6MS", 6), ("QS", 3), ("2 years", 24)])
def test_pandas_frequencies_are_calendar_units(unit, months):
    assert seconds_in("time_unit", unit) == months * seconds_in("time_unit", "month")
