"""From data as users bring it to sorted times and complete, flat states."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sdeprob.problem.state import Layout
from sdeprob.problem.values import suggestion

_DAYS = {"year": 365.25, "quarter": 365.25 / 4, "month": 365.25 / 12, "week": 7.0}
_UNITS = "'year', 'quarter', 'month', 'week', 'day', 'hour', 'minute', 'second', or a span such as '15min'"


class Observations(NamedTuple):
    times: np.ndarray
    states: np.ndarray
    labels: np.ndarray  # the times as they were given


def observations(layout: Layout, states: Any, times: Any, time_unit: Any, t0: float) -> Observations:
    """A row with anything missing is a gap. Dates count from the first, which is at `t0`."""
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
    values = _flat(layout, states)
    if isinstance(times, numbers.Real):
        times = t0 + float(times) * np.arange(len(values))
    labels = _labels(times, len(values))
    for name in np.array(layout.names)[np.isnan(values).all(0)][:1]:
        raise ValueError(f"states has no value for the component {name}, and fit needs every component observed.")
    is_complete = ~(np.isnan(values).any(1) | labels.isna())
    labels, values = labels[is_complete], values[is_complete]
    if len(values) < 2:
        raise ValueError(f"states has {len(values)} rows with a time and every component, and fit needs at least 2.")
    _refuse_repeats(labels, "")
    order = labels.argsort()
    labels = labels[order]
    plain = labels.tz_convert(None) if getattr(labels, "tz", None) else labels
    return Observations(_elapsed(labels, time_unit, t0), values[order], plain.to_numpy())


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
        value = array.reshape(len(array), -1)
    frame = pd.DataFrame(value)
    for name, column in frame.items():
        present = column.dropna()
        strays = [] if present.dtype.kind in "biuf" else [one for one in present if not isinstance(one, numbers.Number)]
        if strays:
            place = f"The column {name!r} of {argument}" if isinstance(name, str) else argument
            raise ValueError(f"{place} holds text or dates, such as {strays[0]!r}: convert it to numbers, or drop it.")
    if frame.shape[1] != width:
        raise ValueError(
            f"{argument} has {frame.shape[1]} columns, and the state has {width} components: "
            "give a row for each time, and a column for each component."
        )
    values = frame.astype("Float64").to_numpy(float, na_value=np.nan)
    if np.isinf(values).any():
        raise ValueError(f"{argument} holds an infinite value: mark a missing one with NaN.")
    return values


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
    try:
        return pd.to_datetime(labels, format="ISO8601", utc=True)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"times holds text that is no ISO date, such as {labels[0]!r}: convert it with pandas.to_datetime."
        ) from error


def _elapsed(labels: pd.Index, time_unit: Any, t0: float) -> np.ndarray:
    if labels.dtype.kind in "iuf":
        if time_unit is not None:
            raise ValueError("time_unit is for dates, and the times are numbers: give them in the model's own unit.")
        if not np.isfinite(labels.to_numpy(float)).all():
            raise ValueError("times holds an infinite value: drop that row.")
        return labels.to_numpy(float)
    if time_unit is None:
        raise ValueError(f"The times are dates, so give time_unit, the length of the model's unit of time: {_UNITS}.")
    return t0 + np.asarray((labels - labels[0]) / _span(time_unit), float)


def _span(unit: Any) -> pd.Timedelta:
    name = unit.lower().removesuffix("s") if isinstance(unit, str) else None
    try:
        if name in _DAYS:
            return pd.Timedelta(days=_DAYS[name])
        # pandas would read "M" as a minute, and a number as nanoseconds.
        if not isinstance(unit, numbers.Real) and (name or "").lstrip("0123456789 ") != "m":
            span = pd.Timedelta(f"1{unit}" if name is not None and unit[:1].isalpha() else unit)
            if span > pd.Timedelta(0):
                return span
    except ValueError:
        pass
    raise ValueError(f"time_unit must be {_UNITS}; got {unit!r}.")
