"""Reading the times that users bring: numbers, dates in their usual spellings, and units of time."""

import contextlib
import datetime
import itertools
import re
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from sdeprob.inference.columns import as_numbers, is_blank, read_numbers

UNITS = "'year', 'quarter', 'month', 'week', 'day', 'hour', 'minute', 'second', or a span such as '15min'"
_DAYS_IN = {"year": 365.25, "quarter": 365.25 / 4, "month": 365.25 / 12, "week": 7.0}
_SECONDS_IN_A_DAY = 86400
_NUMPY_CALENDAR_UNITS = {"Y": "year", "M": "month"}  # pandas refuses these, since their length varies
# These are pandas' names of frequencies. Its spans ignore case, and so would take "MS" for a millisecond.
_FREQUENCIES = {
    **dict.fromkeys(["MS", "ME"], "month"),
    **dict.fromkeys(["Q", "QS", "QE"], "quarter"),
    **dict.fromkeys(["Y", "YS", "YE"], "year"),
}

_ISO = "ISO8601"
_GUESSED_FROM = 8  # the most entries from which a format is guessed
# pandas does not guess these formats of `strptime`. Each date may be followed by each time of day.
_DATES = [
    *("%d/%m/%y", "%m/%d/%y", "%d-%m-%y", "%m-%d-%y", "%d.%m.%y", "%y/%m/%d", "%y-%m-%d", "%d/%m/%Y", "%m/%d/%Y"),
    *("%d-%b-%y", "%d %b %y", "%d%b%y", "%d%b%Y", "%b-%y", "%b %y", "%b-%Y", "%b %Y", "%B %Y", "%Y %b", "%Y-%b"),
    *("%m/%Y", "%m.%Y", "%m-%Y"),
]
_TIMES_OF_DAY = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_UNUSED_ORDER = re.compile(r"%Y.?%d|%m\.%d")  # no one writes the day after the year, or the month first with points
# Whole numbers with so many digits may be dates in these formats, if their years are in this range.
_COMPACT_DATES = {6: "%Y%m", 8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_COMPACT_YEARS = (1700, 2100)
_YEARS_AHEAD = 10  # a year of two digits is at most so far in the future

RowNames: TypeAlias = Sequence[Hashable] | pd.Index


def as_times(times: Any, row_names: RowNames) -> pd.Index:
    """Returns a column of times as an index of numbers, dates or spans of time.

    Blank cells become NaN or NaT. `row_names` serve only to name a row in an error message.
    """
    if not isinstance(times, pd.Index | pd.Series | list):
        times = np.asarray(times)
    index = pd.Index(times).infer_objects()
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.dtype.kind in "mM":
        return index
    if index.dtype.kind in "iuf":
        dates = _compact_dates(index)
        return index if dates is None else dates
    return _parsed_times(index, row_names)


def readings_as_dates(cells: pd.Series) -> list[pd.Index]:
    """Returns each way in which a whole column can be read as dates, without its blank cells. It may be none."""
    if cells.dtype.kind == "M" or isinstance(cells.dtype, pd.PeriodDtype):
        return [as_times(cells.dropna(), ())]
    if cells.dtype.kind in "biufm":
        dates = _compact_dates(pd.Index(cells.dropna())) if cells.dtype.kind in "iuf" else None
        return [] if dates is None else [dates]
    text = pd.Index(cells[~is_blank(cells)].astype(str).str.strip())
    if text.empty or read_numbers(text[:1].to_series()).notna().all():
        return []
    return [dates for dates in _readings(text).values() if dates.notna().all()]


def _compact_dates(numbers: pd.Index) -> pd.Index | None:
    """Returns numbers such as 20210131 as dates, or `None` unless every one is such a date."""
    given = numbers.dropna().to_numpy(float)
    if not len(given) or not np.isfinite(given).all() or (given % 1).any():
        return None
    digits = len(f"{given.max():.0f}")
    years = given // 10.0 ** (digits - 4)
    if digits not in _COMPACT_DATES or years.min() < _COMPACT_YEARS[0] or years.max() > _COMPACT_YEARS[1]:
        return None
    # `strptime` accepts fields of one digit, and so would read 20211301 as the third of January.
    text = pd.Index([f"{number:.0f}" for number in numbers.to_numpy(float, na_value=np.nan)])
    dates = pd.to_datetime(text, format=_COMPACT_DATES[digits], utc=True, errors="coerce")
    return dates if (dates.strftime(_COMPACT_DATES[digits]) == text).sum() == len(given) else None


def _parsed_times(times: pd.Index, row_names: RowNames) -> pd.Index:
    """Reads times that are text, in the format that fits most of them. It must fit all, and leave no doubt.

    Choosing the format that fits most lets the error name the odd row.
    """
    is_given = ~is_blank(times.to_series())
    text = times.astype(str).str.strip()
    readings = _readings(text.where(is_given, ""))
    counts = {form: reading.notna().sum() for form, reading in readings.items()}
    most = max(counts.values())

    def refuse(is_odd: np.ndarray, problem: str, advice: str) -> None:
        if is_odd.any():
            row = int(is_odd.argmax())
            raise ValueError(f"times {problem.format(f'{times[row]!r} in row {row_names[row]}')}: {advice}.")

    numbers = read_numbers(text.to_series()).notna().to_numpy()
    # A tie goes to ISO dates, so text such as "2020" is a date and not a number.
    if numbers.sum() > counts[_ISO] and numbers.sum() >= most:
        refuse(~numbers & is_given, "holds text that is no number, such as {}", "drop that row, or mend it")
        return as_times(as_numbers("times", None, pd.Series(times, row_names)), row_names)

    forms = [form for form, count in counts.items() if count == most]
    to_convert = "convert the times with pandas.to_datetime and its format"
    is_unread = readings[forms[0]].isna() & is_given
    refuse(is_unread, "holds text that is no date like the others, such as {}", f"drop that row, or {to_convert}")
    if forms[0] == _ISO:
        return readings[_ISO]

    # Several formats may fit every row, as day first and month first do if no day is above 12. They must then agree.
    form, *rivals = _without_unlikely_years_first(forms, readings)
    dates = readings[form]
    for rival in rivals:
        first = "the year or the day" if "%y" in (form[:2], rival[:2]) else "the day or the month"
        # NaT is unequal even to itself, so blank rows are left out.
        refuse((readings[rival] != dates) & is_given, f"is no ISO date, and {{}} could have {first} first", to_convert)
    if form in ("%b-%y", "%b %y") and _may_be_days(dates[is_given]):
        refuse(is_given, "is no ISO date, and {} could end with a day or a year", to_convert)
    if "%y" in form and not _leaves_out_years(dates[is_given]):
        refuse(is_given, "has years of two digits, such as {}, whose century is in doubt", "write all four digits")
    return dates


def _readings(text: pd.Index) -> dict[str, pd.Index]:
    """Returns the text as dates in each format that fits some of it, with NaT where it fails. ISO's comes first.

    Dates are put in UTC, so that rows may have different offsets.
    """
    text = _with_periods_as_iso(text)
    given = text[text != ""]
    samples = given[:: len(given) // _GUESSED_FROM + 1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns where an entry does not fit the order that is tried
        guessed = [guess_datetime_format(sample, day_first) for sample in samples for day_first in (False, True)]

    readings = {_ISO: pd.to_datetime(text, format=_ISO, utc=True, errors="coerce")}
    if readings[_ISO].notna().sum() == len(given):
        return readings
    for form in dict.fromkeys([*guessed, *map("".join, itertools.product(_DATES, _TIMES_OF_DAY))]):
        is_candidate = form and "%y" in form.lower() and not _UNUSED_ORDER.match(form)
        if is_candidate and pd.to_datetime(samples, format=form, utc=True, errors="coerce").notna().any():
            dates = pd.to_datetime(text, format=form, utc=True, errors="coerce")
            readings[form] = _in_one_run_of_years(dates) if "%y" in form else dates
    return readings


def _with_periods_as_iso(text: pd.Index) -> pd.Index:
    """Rewrites quarters and months, such as 2020Q3, Q3 2020 and 2020M07, as the ISO month in which they begin."""

    def first_month(match: re.Match[str]) -> str:
        return f"{match['year']}-{3 * int(match['quarter']) - 2:02}"

    text = text.astype(object)
    for quarter in (r"(?P<year>\d{4})[-: ]?Q(?P<quarter>[1-4])", r"Q(?P<quarter>[1-4])[-/ ]?(?P<year>\d{4})"):
        text = text.str.replace(f"^{quarter}$", first_month, case=False, regex=True)
    return text.str.replace(r"^(\d{4})[- ]?[Mm](\d\d?)$", r"\1-\2", regex=True)


def _gaps_between_years(dates: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct last two digits of the years, and the distance from each to the next around the century."""
    years = np.unique(dates.dropna().year % 100)
    return years, np.diff(years, append=years[0] + 100)


def _in_one_run_of_years(dates: pd.Index) -> pd.Index:
    """Returns dates whose years had two digits in the centuries that put them closest together, and not far ahead.

    `strptime` puts 66 in 2066 and 70 in 1970. Here the dates end before the longest run of years that has none.
    """
    years, gaps = _gaps_between_years(dates)
    latest_allowed = datetime.date.today().year + _YEARS_AHEAD
    last_year = latest_allowed - (latest_allowed - int(years[gaps.argmax()])) % 100
    is_too_late = dates.year > last_year
    return dates.where(~is_too_late, dates - pd.DateOffset(years=100))


def _leaves_out_years(dates: pd.Index) -> bool:
    """Returns whether one run of years with no date is clearly the longest, and so shows where the dates end."""
    _, gaps = _gaps_between_years(dates)
    *_, second, longest = np.sort(np.r_[0, gaps])
    return bool(longest > 2 * second)


def _without_unlikely_years_first(forms: list[str], readings: dict[str, pd.Index]) -> list[str]:
    """Drops the formats that begin with a year of two digits, which are rare, unless they give the shortest span."""
    spans = {form: readings[form].max() - readings[form].min() for form in forms}
    usual = [form for form in forms if not form.startswith("%y")]
    return usual if usual and min(spans[form] for form in usual) == min(spans.values()) else forms


def _may_be_days(dates: pd.Index) -> bool:
    """Returns whether text such as Nov-20, Nov-21, which was read as months of years, may be days of months."""
    distinct = dates.unique()
    are_valid_days = np.isin(distinct.year % 100, np.arange(1, 32)).all()
    return bool(are_valid_days and 2 * (np.diff(distinct.month) == 0).sum() >= len(distinct))


def seconds_in(argument: str, span: Any) -> float:
    """Returns the seconds in a positive span of time, which is a unit's name, text such as "15min", or a timedelta."""
    if isinstance(span, np.timedelta64):
        numpy_unit = np.datetime_data(span.dtype)[0]
        if numpy_unit in _NUMPY_CALENDAR_UNITS:
            return int(span.astype(int)) * seconds_in(argument, _NUMPY_CALENDAR_UNITS[numpy_unit])

    text = span.strip() if isinstance(span, str) else ""
    unit = text.lstrip("0123456789. ")
    calendar_unit = _FREQUENCIES.get(unit, unit.lower().removesuffix("s"))
    # pandas would read "M" as a minute, and a number with no unit as nanoseconds.
    if unit not in ("", "m", "M") or isinstance(span, datetime.timedelta | np.timedelta64 | pd.DateOffset):
        with contextlib.suppress(ValueError):
            if calendar_unit in _DAYS_IN:
                seconds = float(text.removesuffix(unit) or 1) * _DAYS_IN[calendar_unit] * _SECONDS_IN_A_DAY
            else:
                with_count = f"1{text}" if text[:1].isalpha() else span  # pandas reads "1day", but not "day"
                seconds = pd.Timedelta(with_count) / pd.Timedelta(seconds=1)
            if seconds > 0:
                return seconds
    raise ValueError(f"{argument} must be {UNITS}; got {span!r}.")
