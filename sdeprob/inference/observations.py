"""From series as users bring them to sorted times and flat states."""

import datetime
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sdeprob._runtime.labels import aligned, in_one_order, is_pandas
from sdeprob.inference.columns import UNITS, as_times, column, grouped, numeric, opened, seconds_in
from sdeprob.problem.state import Layout
from sdeprob.problem.values import suggestion


class Observations(NamedTuple):
    """Rows in the order of their series, and then of time."""

    times: np.ndarray
    states: np.ndarray  # NaN where a component is not observed
    labels: np.ndarray  # the times as they were given
    series: np.ndarray  # each row's place among the names
    names: tuple[Any, ...] = ()  # of the series, in a panel

    @property
    def is_first(self) -> np.ndarray:
        return np.diff(self.series, prepend=-1) != 0

    def only(self, kept: np.ndarray) -> "Observations":
        if kept.sum() - len(np.unique(self.series[kept])) < 1:
            raise ValueError(f"states has {kept.sum()} rows with a time and a state, and a series needs at least 2.")
        return Observations(self.times[kept], self.states[kept], self.labels[kept], self.series[kept], self.names)

    def place(self, row: int) -> str:
        return f"{self.labels[row]}" + (f" in the series {self.names[self.series[row]]!r}" if self.names else "")


def observations(
    layout: Layout, states: Any, times: Any, time_unit: Any, t0: float, latent: Sequence[int] = (), by: Any = None
) -> Observations:
    """A row with no time or no value is dropped. Dates count from the first, dropped or not, which is at `t0`."""
    if isinstance(times, datetime.timedelta | np.timedelta64):
        if time_unit is None:
            raise ValueError(f"times is a span of time, so give time_unit, the length of the model's unit: {UNITS}.")
        times = seconds_in("times", times) / seconds_in("time_unit", time_unit)
        time_unit = None
    parts, names = _series(layout, opened("states", states), times, by)
    read = [_one_table(layout, *part, t0, latent) for part in parts]
    values = np.concatenate([one[0] for one in read])
    labels = read[0][1].append([one[1] for one in read[1:]])
    series = np.repeat(np.arange(len(read)), [len(one[0]) for one in read])
    if labels.dtype.kind not in "iufmM":
        raise ValueError("The series have times of different kinds: give numbers for all, or dates in one time zone.")
    for name in np.delete(np.array(layout.names), latent)[np.isnan(np.delete(values, latent, 1)).all(0)][:1]:
        raise ValueError(f"states has no value for the component {name}. If it is never observed, name it in latent.")
    is_kept = ~(np.isnan(values).all(1) | labels.isna())
    origin = labels.min()
    values = values[is_kept]
    labels = labels[is_kept]
    series = series[is_kept]
    elapsed = _elapsed(labels, origin, time_unit, t0)
    plain = labels.tz_convert(None) if getattr(labels, "tz", None) else labels
    order = np.lexsort((elapsed, series))
    found = Observations(elapsed[order], values[order], plain.to_numpy()[order], series[order], names)
    for row in np.flatnonzero((np.diff(found.times, prepend=np.nan) == 0) & ~found.is_first)[:1]:
        hint = "" if names else " For several series in one table, give by."
        raise ValueError(f"The time {found.place(row)} is repeated: keep one row for each time.{hint}")
    return found.only(np.ones(len(order), bool))


def _series(layout: Layout, states: Any, times: Any, by: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    """The states and the times of each, and their names if there may be several."""
    if by is None:
        if not _is_a_list_of_series(layout, states):
            return [(states, times)], ()
        if not isinstance(times, list | tuple) or not all(map(np.ndim, times)):
            times = [times] * len(states)
        if len(times) != len(states):
            raise ValueError(f"states lists {len(states)} series, and times {len(times)}: give the times of each.")
        return list(zip(states, times, strict=True)), tuple(range(len(states)))
    table = pd.DataFrame(states) if isinstance(states, Mapping) else states
    if isinstance(table, pd.DataFrame) and by in table.index.names and by not in table:
        table = table.reset_index(by)
    labels = column("by", by, table, "states")
    table = table.drop(columns=by)
    places, names = grouped(by, labels, table.notna().any(axis=1).to_numpy())
    if isinstance(times, str):  # read as one, since a short series may not tell a day from a month
        table = table.assign(**{times: as_times(column("times", times, table, "states"), table.index)})
    elif np.ndim(times):
        times = as_times(_one_for_each_row(in_one_order(table, times)[1], len(table)), table.index)
    rows = pd.Series(places).groupby(places).indices
    return [(table.iloc[rows[at]], times[rows[at]] if np.ndim(times) else times) for at in range(len(names))], names


def _is_a_list_of_series(layout: Layout, states: Any) -> bool:
    """And not of rows, which each hold one state."""
    if not isinstance(states, list | tuple) or not states:
        return False
    return any(is_pandas(one) or isinstance(one, Mapping) or np.size(one) > layout.size for one in states)


def _one_table(
    layout: Layout, states: Any, times: Any, t0: float, latent: Sequence[int]
) -> tuple[np.ndarray, pd.Index]:
    if isinstance(states, Mapping) and states and all(isinstance(part, pd.Series) for part in states.values()):
        for key, part in states.items():
            for time in part.index[part.index.duplicated()][:1]:
                raise ValueError(f"The time {time} of states[{key!r}] is repeated: keep one row for each time.")
        states = pd.DataFrame(states)
    if isinstance(times, str):
        times, states = column("times", times, states, "states"), {key: states[key] for key in states if key != times}
        states = states if layout.keys else pd.DataFrame(states)
    elif times is None:
        if not is_pandas(states):
            raise ValueError("times is missing: give the time of each row of states, or the one step between rows.")
        times = states.index
    states, times = in_one_order(states, times)
    values = _flat(layout, states, latent)
    if isinstance(times, numbers.Real):
        times = t0 + float(times) * np.arange(len(values))
    return values, as_times(
        _one_for_each_row(times, len(values)), getattr(times, "index", None) if is_pandas(times) else range(len(values))
    )


def _one_for_each_row(times: Any, count: int) -> Any:
    if np.ndim(times) != 1 or len(times) != count:
        raise ValueError(
            f"times must hold one time for each of the {count} rows of states; got shape {np.shape(times)}."
        )
    return times


def _flat(layout: Layout, states: Any, latent: Sequence[int]) -> np.ndarray:
    """A latent component needs no column, and any that it has is ignored."""
    seen = np.delete(np.arange(layout.size), latent)
    keys = [key for key in layout.keys if not set(layout.components("states", key)) <= set(latent)]
    if isinstance(states, pd.Series) and len(keys) == 1:
        states = {keys[0]: states}
    if keys and isinstance(states, Mapping | pd.DataFrame):
        for key in (key for key in keys if key not in states):
            hint = suggestion(key, map(str, states))
            raise ValueError(f"states lacks the component {key!r}. If it is never observed, name it in latent. {hint}")
        shapes = dict(zip(layout.keys, layout.shapes, strict=True))
        parts = [_numbers(f"states[{key!r}]", states[key], math.prod(shapes[key])) for key in keys]
        if len(set(map(len, parts))) > 1:
            raise ValueError(f"The entries of states have the lengths {list(map(len, parts))}: fill gaps with NaN.")
        values = np.hstack(parts)
        places = [place for key in keys for place in layout.components("states", key)]
    else:  # its columns are in the order of x0
        values = _numbers("states", _of_an_array_state(layout, states, seen), len(seen), layout.size)
        places = list(seen if values.shape[1] == len(seen) else range(layout.size))
    flat = np.full((len(values), layout.size), np.nan)
    flat[:, places] = values
    flat[:, list(latent)] = np.nan
    return flat


def _of_an_array_state(layout: Layout, states: Any, seen: np.ndarray) -> Any:
    if isinstance(states, Mapping):
        if len(states) != 1:
            raise ValueError(f"states has the keys {list(states)}, but x0 is no dict: give one array.")
        (states,) = states.values()
    if not isinstance(states, pd.DataFrame):
        return states
    names = [(layout.labels or layout.names)[place] for place in seen]
    return states[names] if set(names) <= set(states) else aligned("states", states, layout.labels, 1)


def _numbers(argument: str, value: Any, *widths: int) -> np.ndarray:
    if not is_pandas(value):
        array = np.ma.asarray(value)
        if array.ndim == 0 or not array.size:
            raise ValueError(f"{argument} must hold a row for each time; got {value!r}.")
        value = array.reshape(len(array), -1).astype(object if array.dtype.kind in "US" else array.dtype)
    frame = pd.DataFrame(value)
    if frame.shape[1]:
        frame = pd.concat([numeric(argument, name, values) for name, values in frame.items()], axis=1)
    if frame.shape[1] not in widths:
        raise ValueError(
            f"{argument} has {frame.shape[1]} columns, and the state has {widths[0]} components to observe: "
            "give a row for each time, and a column for each component."
        )
    values = frame.astype("Float64").to_numpy(float, na_value=np.nan)
    for row in frame.index[np.isinf(values).any(1)][:1]:
        raise ValueError(f"{argument} holds an infinite value in row {row}: mark a missing one with NaN.")
    return values


def _elapsed(labels: pd.Index, origin: Any, time_unit: Any, t0: float) -> np.ndarray:
    if labels.dtype.kind in "iuf":
        if time_unit is not None:
            raise ValueError("time_unit is for dates, and the times are numbers: give them in the model's own unit.")
        if not np.isfinite(labels.to_numpy(float)).all():
            raise ValueError("times holds an infinite value: drop that row.")
        return labels.to_numpy(float)
    if time_unit is None:
        raise ValueError(f"The times are dates, so give time_unit, the length of the model's unit of time: {UNITS}.")
    # In Python's integers, since nanoseconds overflow after 292 years.
    first, *ticks = labels.insert(0, origin).asi8.tolist()
    tick = pd.Timedelta(1, labels.unit) / pd.Timedelta(seconds=1)
    return t0 + np.array([later - first for later in ticks], float) / (seconds_in("time_unit", time_unit) / tick)
