"""Reading series in the forms that `Model.fit` accepts, into sorted times and flat states."""

import datetime
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.labels import (
    as_pandas,
    in_one_order,
    is_pandas,
)
from sdeprob.inference.columns import column, grouped
from sdeprob.inference.files import read_if_path
from sdeprob.inference.inputs import NO_INPUTS, Inputs, Shapes
from sdeprob.inference.tables import (
    OneSeries,
    check_time_count,
    default_time_column,
    from_xarray,
    read_one_series,
    state_names,
)
from sdeprob.inference.times import UNITS, as_times, seconds_in
from sdeprob.problem.state import Layout

# A series may begin so many times the span of the data before its first value. Calendar years, with the default `t0`
# of 0, are further than that.
_LONGEST_WAIT = 5


class Observations(NamedTuple):
    """The rows of one or several series, sorted by series and then by time."""

    times: Float[np.ndarray, " row"]  # in the model's unit
    states: Float[np.ndarray, "row d"]  # NaN where a component is not observed
    labels: np.ndarray  # the times as they were given, which may be dates
    series: Int[np.ndarray, " row"]  # the index of each row's series
    row_names: np.ndarray  # each row's line in its file, its label in its table, or its position
    inputs: Inputs = NO_INPUTS
    beginnings: Mapping[int, float] | None = None  # the time at which each series was in the state `x0`
    names: tuple[Hashable, ...] = ()  # of the series if they are a panel, which is to say given as a list or with `by`

    @property
    def is_first(self) -> Bool[np.ndarray, " row"]:
        """Whether each row is the first of its series."""
        return np.diff(self.series, prepend=-1) != 0

    def only(self, kept: Bool[np.ndarray, " row"]) -> "Observations":
        """Returns these rows alone. They must hold at least one transition."""
        transitions = kept.sum() - len(np.unique(self.series[kept]))
        if transitions < 1:
            raise ValueError(f"states has {kept.sum()} rows with a time and a state, and a series needs at least 2.")
        return self.take(np.flatnonzero(kept))

    def take(self, rows: Int[np.ndarray, " row"]) -> "Observations":
        """Returns the rows with these indices. The inputs stay whole, since they act between rows too."""
        by_row = ("times", "states", "labels", "series", "row_names")
        return self._replace(**{field: getattr(self, field)[rows] for field in by_row})

    def from_their_beginnings(self) -> "Observations":
        """Returns the series, each with an empty row at its beginning if its first row is later than that."""
        assert self.beginnings is not None
        first_rows = np.flatnonzero(self.is_first)
        beginnings = np.array([self.beginnings[series] for series in self.series[first_rows]])
        waits = self.times[first_rows] - beginnings
        if waits.max() > _LONGEST_WAIT * np.ptp(self.times):
            place = self.describe_row(first_rows[waits.argmax()])
            raise ValueError(
                f"x0 is the state at t = {beginnings[waits.argmax()]:g}, long before the first value, at {place}: "
                "give the model the t0 at which the series began."
            )
        late_rows = first_rows[waits > 0]
        longer = self.take(np.insert(np.arange(len(self.times)), late_rows, late_rows))
        added = late_rows + np.arange(len(late_rows))
        longer.times[added] = beginnings[waits > 0]
        longer.states[added] = np.nan
        return longer

    def describe_row(self, row: int | np.integer) -> str:
        """Returns a row's time, and its series in a panel, as a message names them."""
        label = self.labels[row]
        time = str(pd.Timestamp(label)).removesuffix(" 00:00:00") if self.labels.dtype.kind == "M" else label
        return f"{time} in the series {self.names[self.series[row]]!r}" if self.names else f"{time}"

    def describe_state(self, row: int | np.integer) -> str:
        """Returns a row's values and where they are, as a message names them."""
        values = ", ".join(f"{value:g}" for value in self.states[row] if not np.isnan(value))
        name = self.row_names[row]
        return f"{values} at {self.describe_row(row)}" + ("" if isinstance(name, pd.Timestamp) else f" (row {name})")


def observations(
    layout: Layout,
    states: Any,
    times: Any,
    time_unit: Any,
    t0: float,
    latent: Sequence[int] = (),
    by: str | None = None,
    shapes: Shapes | None = None,
) -> Observations:
    """Reads the arguments of `Model.fit` that have these names. `latent` holds indices of flat components.

    `shapes` has the names that a column of inputs may have.

    A row with no value is dropped. Dates count from the earliest, dropped or not, which is at `t0`.
    """
    # A span is the one step between rows. It becomes a number in the model's unit, which uses up `time_unit`.
    if isinstance(times, datetime.timedelta | np.timedelta64):
        if time_unit is None:
            raise ValueError(f"times is a span of time, so give time_unit, the length of the model's unit: {UNITS}.")
        times = seconds_in("times", times) / seconds_in("time_unit", time_unit)
        time_unit = None

    shapes = shapes or {}
    wanted = [name for name in (times, by, *state_names(layout)) if isinstance(name, str)]

    def as_table(data: Any) -> Any:
        return from_xarray(layout, read_if_path("states", data, wanted, [by], others=shapes))

    lists_tables = isinstance(states, list | tuple) and any(map(_is_a_file_or_xarray, states))
    states = [as_table(entry) for entry in states] if lists_tables else as_table(states)
    given, names = _split_into_series(layout, states, as_pandas(times), by, shapes)
    tables = [read_one_series(layout, *one, t0, latent, shapes) for one in given]
    values = np.concatenate([table.states for table in tables])
    row_names = np.concatenate([table.row_names for table in tables])
    labels = tables[0].times.append([table.times for table in tables[1:]])
    series = np.repeat(np.arange(len(tables)), [len(table.states) for table in tables])
    if labels.dtype.kind not in "iufmM":
        raise ValueError("The series have times of different kinds: give numbers for all, or dates in one time zone.")
    for component, name in enumerate(layout.names):
        if component not in latent and np.isnan(values[:, component]).all():
            raise ValueError(
                f"states has no value for the component {name}. If it is never observed, name it in latent."
            )

    has_a_value = ~np.isnan(values).all(1)
    has_a_time = ~np.asarray(labels.isna())
    if (has_a_value & ~has_a_time).any():
        row = (has_a_value & ~has_a_time).argmax()
        place = f" of the series {names[series[row]]!r}" if names else ""
        raise ValueError(f"Row {row_names[row]}{place} of states has a value and no time: give its time, or drop it.")
    labels = labels[has_a_time]
    model_times = _in_model_time(labels, labels.min(), time_unit, t0)
    if getattr(labels, "tz", None):
        labels = labels.tz_convert(None)  # NumPy's dates have no time zone

    order = np.lexsort((model_times, series[has_a_time]))
    rows = np.flatnonzero(has_a_time)[order]
    timed = Observations(
        model_times[order], values[rows], labels.to_numpy()[order], series[rows], row_names[rows], names=names
    )
    observed = timed.only(has_a_value[rows])
    _refuse_repeated_times(observed)
    inputs = {name: values[rows] for name, values in _joined_inputs(tables).items()}
    # A series of dates, or one whose first row has no value, begins at that row. Any other may have begun at `t0`.
    first_times = timed.times[timed.is_first]
    begins_there = (labels.dtype.kind == "M") | ~has_a_value[rows][timed.is_first]
    beginnings = np.where(begins_there, first_times, np.minimum(first_times, t0))
    return observed._replace(
        inputs=_checked_inputs(timed, inputs),
        beginnings=dict(zip(timed.series[timed.is_first], beginnings, strict=True)),
    )


def _is_a_file_or_xarray(entry: Any) -> bool:
    is_a_file = isinstance(entry, os.PathLike) or (isinstance(entry, str) and os.path.isfile(entry))
    return is_a_file or (hasattr(entry, "isel") and bool(entry.dims))


def _joined_inputs(tables: list[OneSeries]) -> dict[str, np.ndarray]:
    """Returns the inputs of all the series, end to end. Every series must have the same ones."""
    names = dict.fromkeys(name for table in tables for name in table.inputs)
    for position, table in enumerate(tables):
        for name in names:
            if name not in table.inputs:
                raise ValueError(f"The series {position} of states lacks the column {name!r}, which others have.")
    return {name: np.concatenate([table.inputs[name] for table in tables]) for name in names}


def _checked_inputs(timed: Observations, inputs: dict[str, np.ndarray]) -> Inputs:
    """Returns the inputs of these rows. Only a row with no state, or the last of a series, may leave them blank."""
    if not inputs:
        return NO_INPUTS
    is_given = {name: np.isfinite(values).reshape(len(values), -1).all(1) for name, values in inputs.items()}
    is_used = ~np.isnan(timed.states).all(1) | np.any(list(is_given.values()), axis=0)
    timed = timed.take(np.flatnonzero(is_used))
    may_be_blank = np.roll(timed.is_first, -1) & ~timed.is_first
    filled = {}
    for name, values in inputs.items():
        is_blank = ~is_given[name][is_used]
        if (is_blank & ~may_be_blank).any():
            row = (is_blank & ~may_be_blank).argmax()
            raise ValueError(
                f"The column {name!r} of states has no finite number at {timed.describe_row(row)} (row "
                f"{timed.row_names[row]}). Fill it in, with pandas' ffill if the value before it still holds."
            )
        filled[name] = values[is_used][np.arange(len(is_blank)) - is_blank]
    return Inputs(timed.times, timed.series, filled, timed.row_names)


def _refuse_repeated_times(observed: Observations) -> None:
    is_repeated = (np.diff(observed.times, prepend=np.nan) == 0) & ~observed.is_first
    if is_repeated.any():
        time = observed.describe_row(is_repeated.argmax())
        hint = "" if observed.names else " For several series in one table, give by."
        raise ValueError(f"The time {time} is repeated: keep one row for each time.{hint}")


def _split_into_series(
    layout: Layout, states: Any, times: Any, by: str | None, shapes: Shapes
) -> tuple[list[tuple[Any, Any]], tuple[Hashable, ...]]:
    """Returns the states and the times of each series as they were given, and the series' names if they are a panel.

    For a list of series, `times` is either a list with the times of each, or one value that serves them all, such as a
    step, a column's name or a list of numbers. The series of a list are named by their positions.
    """
    if by is not None:
        return _split_by_column(layout, states, times, by, shapes)
    if not _is_a_list_of_series(layout, states):
        return [(states, times)], ()
    has_times_for_each = isinstance(times, list | tuple) and all(np.ndim(entry) > 0 for entry in times)
    if not has_times_for_each:
        times = [times] * len(states)
    if len(times) != len(states):
        raise ValueError(f"states lists {len(states)} series, and times {len(times)}: give the times of each.")
    return list(zip(states, times, strict=True)), tuple(range(len(states)))


def _split_by_column(
    layout: Layout, states: Any, times: Any, by: str, shapes: Shapes
) -> tuple[list[tuple[Any, Any]], tuple[Hashable, ...]]:
    """Splits a long table into series, by the labels in the column or the level of the index that is named `by`."""
    table = states
    if isinstance(states, Mapping):  # an input may have an array in each row
        columns = {key: list(np.asarray(entry)) if np.ndim(entry) > 1 else entry for key, entry in states.items()}
        table = pd.DataFrame(columns)
    if isinstance(table, pd.DataFrame) and by in table.index.names and by not in table:
        table = table.reset_index(by)
    labels = column("by", by, table, "states")
    table = table.drop(columns=by)
    # A row with no other entry needs no label. It gets the index -1, and so joins no series.
    series_of_row, names = grouped(by, labels, is_needed=table.notna().any(axis=1).to_numpy())

    # All the times are read together, since a short series may not tell a day from a month. `times` is a column's
    # name or has an entry for each row, or else it is a step or `None`, which each series gets unchanged.
    if times is None:
        times = default_time_column(layout, table, shapes)
    if isinstance(times, str):
        table = table.assign(**{times: as_times(column("times", times, table, "states"), table.index)})
    elif np.ndim(times):
        _, times = in_one_order(table, times)
        check_time_count(times, len(table))
        times = as_times(times, table.index)

    rows_by_series = pd.Series(series_of_row).groupby(series_of_row).indices
    given = []
    for series in range(len(names)):
        rows = rows_by_series[series]
        given.append((table.iloc[rows], times[rows] if np.ndim(times) else times))
    return given, names


def _is_a_list_of_series(layout: Layout, states: Any) -> bool:
    """Returns whether `states` lists series, as opposed to rows that each hold one state.

    An entry is a series if it is a pandas object, a dict, or more numbers than one state has. So `[[1, 2], [3, 4]]` is
    two series for a state with one component, and two rows for a state with two.
    """
    if not isinstance(states, list | tuple):
        return False
    return any(is_pandas(entry) or isinstance(entry, Mapping) or np.size(entry) > layout.size for entry in states)


def _in_model_time(labels: pd.Index, origin: Any, time_unit: Any, t0: float) -> Float[np.ndarray, " row"]:
    """Returns numbers as they are, and dates or spans as `t0` plus the number of `time_unit`s since `origin`."""
    if labels.dtype.kind in "iuf":
        if time_unit is not None:
            raise ValueError(
                f"time_unit is for dates, and the times are numbers, such as {labels[0]:g}: give them in the model's "
                "own unit. If they are a spreadsheet's serial numbers of days, save them as dates."
            )
        times = labels.to_numpy(float)
        if not np.isfinite(times).all():
            raise ValueError("times holds an infinite value: drop that row.")
        return times
    if time_unit is None:
        raise ValueError(
            f"The times are dates, such as {labels[0]}, so give time_unit, the length of the model's unit of time: "
            f"{UNITS}. If they are plain numbers that only look like dates, subtract the first from them all."
        )
    # Differences are taken in Python's integers, since nanoseconds overflow 64 bits after 292 years.
    origin_ticks, *ticks = labels.insert(0, origin).asi8.tolist()
    elapsed_ticks = np.array([later - origin_ticks for later in ticks], float)
    seconds_per_tick = pd.Timedelta(1, labels.unit) / pd.Timedelta(seconds=1)
    return t0 + elapsed_ticks / (seconds_in("time_unit", time_unit) / seconds_per_tick)
