"""From data as users bring it to sorted times and complete, flat states."""

import contextlib
import datetime
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sdeprob.labels import aligned, in_one_order, is_pandas
from sdeprob.problem.state import Layout
from sdeprob.problem.values import suggestion

_DAYS = {"year": 365.25, "quarter": 365.25 / 4, "month": 365.25 / 12, "week": 7.0}
_NUMPY_UNITS = {"Y": "year", "M": "month"}
_UNITS = "'year', 'quarter', 'month', 'week', 'day', 'hour', 'minute', 'second', or a span such as '15min'"


class Observations(NamedTuple):
    times: np.ndarray
    states: np.ndarray
    labels: np.ndarray  # the times as they were given


def observations(layout: Layout, states: Any, times: Any, time_unit: Any, t0: float) -> Observations:
    """A row with anything missing is a gap. Dates count from the first, gap or not, which is at `t0`."""
    if isinstance(states, Mapping) and states and all(isinstance(part, pd.Series) for part in states.values()):
        for key, part in states.items():
            _refuse_repeats(part.index, f" of states[{key!r}]")
        states = pd.DataFrame(states)
    if isinstance(times, str):
        if not isinstance(states, pd.DataFrame | Mapping) or times not in states:
            columns = map(str, states) if isinstance(states, pd.DataFrame | Mapping) else ()
            raise ValueError(f"times names the column {times!r}, which states lacks. {suggestion(times, columns)}")
        times, states = states[times], {key: states[key] for key in states if key != times}
        states = states if layout.keys else pd.DataFrame(states)
    elif times is None:
        if not isinstance(states, pd.Series | pd.DataFrame):
            raise ValueError("times is missing: give the time of each row of states, or the one step between rows.")
        times = states.index
    states, times = in_one_order(states, times)
    values = _flat(layout, states)
    if isinstance(times, datetime.timedelta | np.timedelta64):
        if time_unit is None:
            raise ValueError(f"times is a span of time, so give time_unit, the length of the model's unit: {_UNITS}.")
        times, time_unit = _span("times", times) / _span("time_unit", time_unit), None
    if isinstance(times, numbers.Real):
        times = t0 + float(times) * np.arange(len(values))
    labels = _labels(times, len(values))
    for name in np.array(layout.names)[np.isnan(values).all(0)][:1]:
        raise ValueError(f"states has no value for the component {name}, and fit needs every component observed.")
    is_complete = ~(np.isnan(values).any(1) | labels.isna())
    origin, labels, values = labels.min(), labels[is_complete], values[is_complete]
    if len(values) < 2:
        raise ValueError(f"states has {len(values)} rows with a time and every component, and fit needs at least 2.")
    _refuse_repeats(labels, "")
    order = labels.argsort()
    labels = labels[order]
    plain = labels.tz_convert(None) if getattr(labels, "tz", None) else labels
    return Observations(_elapsed(labels, origin, time_unit, t0), values[order], plain.to_numpy())


def _refuse_repeats(times: pd.Index, owner: str) -> None:
    if times.has_duplicates:
        raise ValueError(f"The time {times[times.duplicated()][0]}{owner} is repeated: keep one row for each time.")


def _flat(layout: Layout, states: Any) -> np.ndarray:
    if isinstance(states, pd.Series) and len(layout.keys) == 1:
        states = {layout.keys[0]: states}
    if not layout.keys:
        if isinstance(states, Mapping):
            if len(states) != 1:
                raise ValueError(f"states has the keys {list(states)}, but x0 is no dict: give one array.")
            (states,) = states.values()
        if is_pandas(states) and states.ndim == 2:
            states = states[list(layout.labels)] if layout.labels and set(layout.labels) <= set(states) else states
            states = aligned("states", states, layout.labels, 1)
        return _numbers("states", states, layout.size)
    if not isinstance(states, Mapping | pd.DataFrame):
        return _numbers("states", states, layout.size)  # its columns are in the order of x0
    for key in layout.keys:
        if key not in states:
            hint = suggestion(key, map(str, states))
            raise ValueError(f"states lacks the component {key!r}, and fit needs every component observed. {hint}")
    pairs = zip(layout.keys, layout.shapes, strict=True)
    parts = [_numbers(f"states[{key!r}]", states[key], math.prod(shape)) for key, shape in pairs]
    if len(set(map(len, parts))) > 1:
        raise ValueError(f"The entries of states have the lengths {list(map(len, parts))}: fill gaps with NaN.")
    return np.hstack(parts)


def _numbers(argument: str, value: Any, width: int) -> np.ndarray:
    if not isinstance(value, pd.Series | pd.DataFrame):
        array = np.ma.asarray(value)
        if array.ndim == 0 or not array.size:
            raise ValueError(f"{argument} must hold a row for each time; got {value!r}.")
        value = array.reshape(len(array), -1).astype(object if array.dtype.kind in "US" else array.dtype)
    frame = pd.DataFrame(value)
    frame = pd.concat([_numeric(argument, name, column) for name, column in frame.items()], axis=1)
    if frame.shape[1] != width:
        raise ValueError(
            f"{argument} has {frame.shape[1]} columns, and the state has {width} components: "
            "give a row for each time, and a column for each component."
        )
    values = frame.astype("Float64").to_numpy(float, na_value=np.nan)
    for row in frame.index[np.isinf(values).any(1)][:1]:
        raise ValueError(f"{argument} holds an infinite value in row {row}: mark a missing one with NaN.")
    return values


def _numeric(argument: str, name: Any, column: pd.Series) -> pd.Series:
    """Numbers that were read as text are converted."""
    if column.dtype.kind in "biuf":
        return column
    converted = pd.to_numeric(column.astype(str), errors="coerce")
    for row, cell in column[converted.isna().to_numpy() & column.notna().to_numpy()].items():
        place = f"The column {name!r} of {argument}" if isinstance(name, str) else argument
        raise ValueError(
            f"{place} holds text or dates, such as {cell!r} in row {row}: convert it to a number, or to NaN for a gap."
        )
    return converted


def _labels(times: Any, count: int) -> pd.Index:
    if np.ndim(times) != 1 or len(times) != count:
        raise ValueError(
            f"times must hold one time for each of the {count} rows of states; got shape {np.shape(times)}."
        )
    labels = pd.Index(times if isinstance(times, pd.Index | pd.Series | list) else np.asarray(times)).infer_objects()
    if isinstance(labels, pd.PeriodIndex):
        return labels.to_timestamp()
    if labels.dtype.kind in "iufmM":
        return labels
    dates = pd.to_datetime(labels, format="ISO8601", utc=True, errors="coerce")
    figures = pd.Index(pd.to_numeric(labels.astype(str), errors="coerce"))
    read = figures if figures.notna().sum() > dates.notna().sum() else dates
    for row in np.flatnonzero(read.isna() & labels.notna() & (labels.astype(str).str.strip() != ""))[:1]:
        raise ValueError(
            f"times holds text that is no {'number' if read is figures else 'ISO date'}, such as {labels[row]!r} in "
            f"row {row}: drop that row, or convert the times with pandas.to_datetime."
        )
    return read


def _elapsed(labels: pd.Index, origin: Any, time_unit: Any, t0: float) -> np.ndarray:
    if labels.dtype.kind in "iuf":
        if time_unit is not None:
            raise ValueError("time_unit is for dates, and the times are numbers: give them in the model's own unit.")
        if not np.isfinite(labels.to_numpy(float)).all():
            raise ValueError("times holds an infinite value: drop that row.")
        return labels.to_numpy(float)
    if time_unit is None:
        raise ValueError(f"The times are dates, so give time_unit, the length of the model's unit of time: {_UNITS}.")
    # In Python's integers, since nanoseconds overflow after 292 years.
    first, *ticks = labels.insert(0, origin).asi8.tolist()
    tick = pd.Timedelta(1, labels.unit) / pd.Timedelta(seconds=1)
    return t0 + np.array([later - first for later in ticks], float) / (_span("time_unit", time_unit) / tick)


def _span(argument: str, span: Any) -> float:
    """In seconds."""
    if isinstance(span, np.timedelta64) and (name := _NUMPY_UNITS.get(np.datetime_data(span.dtype)[0])):
        return int(span.astype(int)) * _span(argument, name)
    text = span.strip() if isinstance(span, str) else ""
    if days := _DAYS.get(text.lower().removesuffix("s")):
        return days * 86400
    # pandas would read "M" as a minute, and a number as nanoseconds.
    if isinstance(span, datetime.timedelta | np.timedelta64 | pd.DateOffset) or text.lstrip("0123456789. ") not in "mM":
        with contextlib.suppress(ValueError):
            if (seconds := pd.Timedelta(f"1{text}" if text[:1].isalpha() else span) / pd.Timedelta(seconds=1)) > 0:
                return seconds
    raise ValueError(f"{argument} must be {_UNITS}; got {span!r}.")
