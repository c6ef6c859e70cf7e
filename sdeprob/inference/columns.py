"""Reading the columns that users bring, as numbers, times and labels.

A function's `argument` is the name by which its error messages refer to the user's input.
"""

import contextlib
import csv
import datetime
import os
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from sdeprob.problem.values import suggestion

UNITS = "'year', 'quarter', 'month', 'week', 'day', 'hour', 'minute', 'second', or a span such as '15min'"
_DAYS_IN = {"year": 365.25, "quarter": 365.25 / 4, "month": 365.25 / 12, "week": 7.0}
_SECONDS_IN_A_DAY = 86400
_NUMPY_CALENDAR_UNITS = {"Y": "year", "M": "month"}  # pandas refuses these, since their length varies

# Times that are text are read as numbers, as ISO dates, or by a format of `strptime`.
_AS_NUMBERS = "number"
_AS_ISO_DATES = "ISO8601"
_TWO_DIGIT_YEARS = ["%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y"]  # the usual formats, which pandas does not guess
_GUESSED_FROM = 8  # the most entries from which a format is guessed


def read_if_path(argument: str, data: Any) -> Any:
    """Returns the table in a file of delimited text if `data` is a path, and otherwise `data` itself.

    The table's rows are numbered as the file's lines, so that a message can point to one.
    """
    if not isinstance(data, str | os.PathLike):
        return data
    if not os.path.isfile(data):
        raise ValueError(f"{argument} must hold a row for each time, or be the path of a CSV file; got {data!r}.")
    try:
        # With no separator given, pandas detects it.
        table = pd.read_csv(
            data, sep=None, engine="python", encoding="utf-8-sig", skipinitialspace=True, skip_blank_lines=False
        )
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{argument} is {data}, which is no table of UTF-8 text with a header: {error}") from error
    # Where the header has too few names, pandas makes an index of the first columns.
    if table.empty or not isinstance(table.index, pd.RangeIndex):
        raise ValueError(f"{argument} is {data}, which must have a name for each column in line 1, and rows below.")
    # Lines count from 1 and the header is the first. Blank lines were kept as rows, so the count stays right.
    return table.rename(columns=str.strip, index=lambda row: row + 2)


def column(argument: str, name: Hashable, table: Any, table_name: str) -> Any:
    """Returns the one column of a DataFrame or a dict that has this name."""
    has_columns = hasattr(table, "keys") and not isinstance(table, pd.Series)
    if not has_columns or name not in table:
        known = [str(key) for key in table] if has_columns else []
        raise ValueError(f"{argument} names the column {name!r}, which {table_name} lacks. {suggestion(name, known)}")
    if np.ndim(table[name]) > 1 and isinstance(table, pd.DataFrame):
        raise ValueError(f"{table_name} has several columns named {name!r}: keep one.")
    return table[name]


def is_blank(values: pd.Series) -> np.ndarray:
    """Returns whether each cell is missing, or holds only white space."""
    return (values.isna() | (values.astype(str).str.strip() == "")).to_numpy()


def as_numbers(argument: str, name: Hashable, values: pd.Series) -> pd.Series:
    """Returns a column with any text converted to numbers, and with NaN for blank cells. Other text is an error."""
    if values.dtype.kind in "biuf":
        return values
    converted = pd.to_numeric(values.astype(str).str.strip(), errors="coerce")
    unreadable = values[converted.isna().to_numpy() & ~is_blank(values)]
    if len(unreadable):
        row, cell = next(iter(unreadable.items()))
        # An argument such as "states['v']" names its column already.
        place = f"The column {name!r} of {argument}" if isinstance(name, str) and "[" not in argument else argument
        raise ValueError(
            f"{place} holds text or dates, such as {cell!r} in row {row}: convert it to a number, or to NaN for a gap."
        )
    return converted


def labels_as_text(values: pd.Series) -> pd.Series:
    """Returns labels as text, so that 1, 1.0 and " 1" are one label. A blank one becomes NaN."""
    if values.dtype.kind in "iuf":
        text = pd.to_numeric(values, errors="coerce").map(lambda number: f"{number:.15g}")
    else:
        text = values.astype(str).str.strip()
    return text.astype(object).mask(is_blank(values))


def grouped(name: str, values: pd.Series, is_needed: np.ndarray) -> tuple[np.ndarray, tuple[Hashable, ...]]:
    """Returns the index of each row's label among the distinct labels, and those labels in sorted order.

    A row that `is_needed` must have a label. Any other gets the index -1.
    """
    text = labels_as_text(values)
    is_missing = text.isna().to_numpy() & is_needed
    if is_missing.any():
        row = next(iter(values.index[is_missing]))
        raise ValueError(f"The column {name!r} is empty in row {row}: give that row a label, or drop it.")
    if values.dtype.kind in "iuf":  # numbers are sorted as numbers, so that 2 comes before 10
        indices, numbers = pd.factorize(values.where(is_needed), sort=True)
        return indices, tuple(int(number) if number % 1 == 0 else number for number in numbers)
    _refuse_variant_spellings(name, text[is_needed])
    indices, labels = pd.factorize(text.where(is_needed), sort=True)
    return indices, tuple(labels)


def _refuse_variant_spellings(name: str, text: pd.Series) -> None:
    """Raises if two labels differ only in case, in Unicode form or by a final full stop. Single letters may do so.

    Labels such as "Ann" and "ann" would silently split one series into two, whereas "A" and "a" may well be meant.
    """
    spellings = text.drop_duplicates().astype(str)
    folded = spellings.str.normalize("NFKC").str.casefold().str.rstrip(".")
    variants = np.flatnonzero(folded.duplicated() & (folded.str.len() > 1))
    if len(variants):
        variant = variants[0]
        original = spellings[folded == folded.iloc[variant]].iloc[0]
        raise ValueError(
            f"The column {name!r} has {spellings.iloc[variant]!r} in row {spellings.index[variant]}, and also "
            f"{original!r}: spell one label one way, or tell two apart by more."
        )


def as_times(times: Any, row_names: Sequence[Hashable] | pd.Index) -> pd.Index:
    """Returns a column of times as an index of numbers, dates or spans of time.

    Blank cells become NaN or NaT. `row_names` serve only to name a row in an error message.
    """
    if not isinstance(times, pd.Index | pd.Series | list):
        times = np.asarray(times)
    index = pd.Index(times).infer_objects()
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.dtype.kind in "iufmM":
        return index
    return _parsed_times(index, row_names)


def _parsed_times(times: pd.Index, row_names: Sequence[Hashable] | pd.Index) -> pd.Index:
    """Reads times that are text, in the format that fits most of them. It must fit all, and leave no doubt.

    Every candidate format is tried on all the text, and gives NaN or NaT where it fails. Choosing the one that fits
    most lets the error name the odd row. Dates are put in UTC, so that rows may have different offsets.
    """
    is_given = ~is_blank(times.to_series())
    text = times.astype(str).str.strip()
    readings = {_AS_NUMBERS: pd.Index(pd.to_numeric(text, errors="coerce"))}
    for date_format in [_AS_ISO_DATES, *_date_formats(text[is_given])]:
        readings[date_format] = pd.to_datetime(text, format=date_format, utc=True, errors="coerce")

    counts = {form: reading.notna().sum() for form, reading in readings.items()}
    best_forms = [form for form, count in counts.items() if count == max(counts.values())]
    # A tie goes to ISO dates, so text such as "20200131" is a date and not a number.
    form = _AS_ISO_DATES if _AS_ISO_DATES in best_forms else best_forms[0]
    is_unread = readings[form].isna() & is_given
    if is_unread.any():
        row = is_unread.argmax()
        expected = "number" if form == _AS_NUMBERS else "date like the others"
        raise ValueError(
            f"times holds text that is no {expected}, such as {times[row]!r} in row {row_names[row]}: "
            "drop that row, or convert the times with pandas.to_datetime."
        )
    if form in (_AS_ISO_DATES, _AS_NUMBERS):
        return readings[form]

    # Several formats may fit every row, as day first and month first do if no day is above 12. They must then agree.
    for rival in best_forms[1:]:
        # NaT is unequal even to itself, so blank rows are left out.
        is_ambiguous = (readings[rival] != readings[form]) & is_given
        if is_ambiguous.any():
            row = is_ambiguous.argmax()
            raise ValueError(
                f"times is no ISO date, and {times[row]!r} in row {row_names[row]} could have the day or the month "
                "first: convert the times with pandas.to_datetime and its format."
            )
    return readings[form]


def _date_formats(text: pd.Index) -> list[str]:
    """Returns the formats that pandas guesses from a few entries, and the usual ones with years of two digits."""
    samples = text[:: len(text) // _GUESSED_FROM + 1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns where an entry does not fit the order that is tried
        guessed = [guess_datetime_format(sample, day_first) for sample in samples for day_first in (False, True)]
    distinct = dict.fromkeys(guessed + _TWO_DIGIT_YEARS)
    # A date that begins with its year is taken to have its month next.
    return [form for form in distinct if form and not form.startswith("%Y-%d")]


def seconds_in(argument: str, span: Any) -> float:
    """Returns the seconds in a positive span of time, which is a unit's name, text such as "15min", or a timedelta."""
    if isinstance(span, np.timedelta64):
        numpy_unit = np.datetime_data(span.dtype)[0]
        if numpy_unit in _NUMPY_CALENDAR_UNITS:
            return int(span.astype(int)) * seconds_in(argument, _NUMPY_CALENDAR_UNITS[numpy_unit])

    text = span.strip() if isinstance(span, str) else ""
    singular = text.lower().removesuffix("s")
    if singular in _DAYS_IN:
        return _DAYS_IN[singular] * _SECONDS_IN_A_DAY

    # pandas would read "M" as a minute, and a number with no unit as nanoseconds.
    has_clear_unit = text.lstrip("0123456789. ") not in ("", "m", "M")
    if has_clear_unit or isinstance(span, datetime.timedelta | np.timedelta64 | pd.DateOffset):
        with_count = f"1{text}" if text[:1].isalpha() else span  # pandas reads "1day", but not "day"
        with contextlib.suppress(ValueError):
            seconds = pd.Timedelta(with_count) / pd.Timedelta(seconds=1)
            if seconds > 0:
                return seconds
    raise ValueError(f"{argument} must be {UNITS}; got {span!r}.")
