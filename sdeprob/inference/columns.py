"""Columns as users bring them, as numbers, times and labels."""

import contextlib
import csv
import datetime
import os
import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from sdeprob.problem.values import suggestion

_DAYS = {"year": 365.25, "quarter": 365.25 / 4, "month": 365.25 / 12, "week": 7.0}
_NUMPY_UNITS = {"Y": "year", "M": "month"}
UNITS = "'year', 'quarter', 'month', 'week', 'day', 'hour', 'minute', 'second', or a span such as '15min'"


def opened(argument: str, data: Any) -> Any:
    """A path is read as delimited text. Its rows are numbered as the file's lines."""
    if not isinstance(data, str | os.PathLike):
        return data
    if not os.path.isfile(data):
        raise ValueError(f"{argument} must hold a row for each time, or be the path of a CSV file; got {data!r}.")
    options = {"sep": None, "engine": "python", "encoding": "utf-8-sig", "skipinitialspace": True}
    try:
        table = pd.read_csv(data, skip_blank_lines=False, **options)
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{argument} is {data}, which is no table of UTF-8 text with a header: {error}") from error
    if table.empty or not isinstance(table.index, pd.RangeIndex):
        raise ValueError(f"{argument} is {data}, which must have a name for each column in line 1, and rows below.")
    return table.rename(columns=str.strip, index=lambda row: row + 2)


def column(argument: str, name: Any, table: Any, owner: str) -> Any:
    if not hasattr(table, "keys") or isinstance(table, pd.Series) or name not in table:
        known = [] if isinstance(table, pd.Series) or not hasattr(table, "keys") else map(str, table)
        raise ValueError(f"{argument} names the column {name!r}, which {owner} lacks. {suggestion(name, known)}")
    if np.ndim(table[name]) > 1 and isinstance(table, pd.DataFrame):
        raise ValueError(f"{owner} has several columns named {name!r}: keep one.")
    return table[name]


def is_blank(values: pd.Series) -> np.ndarray:
    return (values.isna() | (values.astype(str).str.strip() == "")).to_numpy()


def numeric(argument: str, name: Any, values: pd.Series) -> pd.Series:
    """Numbers that were read as text are converted."""
    if values.dtype.kind in "biuf":
        return values
    converted = pd.to_numeric(values.astype(str).str.strip(), errors="coerce")
    for row, cell in values[converted.isna().to_numpy() & ~is_blank(values)].items():
        place = f"The column {name!r} of {argument}" if isinstance(name, str) and "[" not in argument else argument
        raise ValueError(
            f"{place} holds text or dates, such as {cell!r} in row {row}: convert it to a number, or to NaN for a gap."
        )
    return converted


def labels_as_text(values: pd.Series) -> pd.Series:
    """So that 1, 1.0 and " 1" are one label. A blank one is NaN."""
    figures = pd.to_numeric(values, errors="coerce") if values.dtype.kind in "iuf" else None
    text = values.astype(str).str.strip() if figures is None else figures.map(lambda one: f"{one:.15g}")
    return text.astype(object).mask(is_blank(values))


def grouped(name: str, values: pd.Series, is_needed: np.ndarray) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Each row's place among the sorted labels, which is -1 for a blank one; and those labels."""
    text = labels_as_text(values)
    for row in values.index[text.isna().to_numpy() & is_needed][:1]:
        raise ValueError(f"The column {name!r} is empty in row {row}: give that row a label, or drop it.")
    is_number = values.dtype.kind in "iuf"
    spellings = text[is_needed & (not is_number)].drop_duplicates().astype(str)
    folded = spellings.str.normalize("NFKC").str.casefold().str.rstrip(".")
    for at in np.flatnonzero(folded.duplicated() & (folded.str.len() > 1))[:1]:
        raise ValueError(
            f"The column {name!r} has {spellings.iloc[at]!r} in row {spellings.index[at]}, and also "
            f"{spellings[folded == folded.iloc[at]].iloc[0]!r}: spell one label one way, or tell two apart by more."
        )
    places, labels = pd.factorize((values if is_number else text).where(is_needed), sort=True)
    return places, tuple(int(one) if is_number and one % 1 == 0 else one for one in labels)


def as_times(times: Any, rows: Any) -> pd.Index:
    """Numbers, dates or spans of time. `rows` name them in messages."""
    labels = pd.Index(times if isinstance(times, pd.Index | pd.Series | list) else np.asarray(times)).infer_objects()
    if isinstance(labels, pd.PeriodIndex):
        return labels.to_timestamp()
    if labels.dtype.kind in "iufmM":
        return labels
    is_given = ~is_blank(labels.to_series())
    text = labels.astype(str).str.strip()
    readings = {"number": pd.Index(pd.to_numeric(text, errors="coerce"))}
    for form in ["ISO8601", *_date_formats(text[is_given])]:
        readings[form] = pd.to_datetime(text, format=form, utc=True, errors="coerce")
    counts = {form: read.notna().sum() for form, read in readings.items()}
    best = [form for form, count in counts.items() if count == max(counts.values())]
    form = "ISO8601" if "ISO8601" in best else best[0]
    for row in np.flatnonzero(readings[form].isna() & is_given)[:1]:
        raise ValueError(
            f"times holds text that is no {'number' if form == 'number' else 'date like the others'}, such as "
            f"{labels[row]!r} in row {rows[row]}: drop that row, or convert the times with pandas.to_datetime."
        )
    for other in best[1:] if form not in ("ISO8601", "number") else ():
        for row in np.flatnonzero((readings[other] != readings[form]) & is_given)[:1]:
            raise ValueError(
                f"times is no ISO date, and {labels[row]!r} in row {rows[row]} could have the day or the month first: "
                "convert the times with pandas.to_datetime and its format."
            )
    return readings[form]


def _date_formats(text: pd.Index) -> list[str]:
    """Those that pandas can tell from a few entries, and the usual ones with years of two digits."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        guessed = [guess_datetime_format(one, first) for one in text[:: len(text) // 8 + 1] for first in (False, True)]
    short = ["%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y"]
    return [form for form in dict.fromkeys(guessed + short) if form and not form.startswith("%Y-%d")]


def seconds_in(argument: str, span: Any) -> float:
    if isinstance(span, np.timedelta64) and (name := _NUMPY_UNITS.get(np.datetime_data(span.dtype)[0])):
        return int(span.astype(int)) * seconds_in(argument, name)
    text = span.strip() if isinstance(span, str) else ""
    if days := _DAYS.get(text.lower().removesuffix("s")):
        return days * 86400
    # pandas would read "M" as a minute, and a number as nanoseconds.
    if isinstance(span, datetime.timedelta | np.timedelta64 | pd.DateOffset) or text.lstrip("0123456789. ") not in "mM":
        with contextlib.suppress(ValueError):
            if (seconds := pd.Timedelta(f"1{text}" if text[:1].isalpha() else span) / pd.Timedelta(seconds=1)) > 0:
                return seconds
    raise ValueError(f"{argument} must be {UNITS}; got {span!r}.")
