"""Reading series in the forms that `Model.fit` accepts, into sorted times and flat states."""

import datetime
import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.labels import aligned, in_one_order, is_pandas
from sdeprob.inference.columns import UNITS, as_numbers, as_times, column, grouped, read_if_path, seconds_in
from sdeprob.problem.state import Layout
from sdeprob.problem.values import suggestion


class Observations(NamedTuple):
    """The rows of one or several series, sorted by series and then by time."""

    times: Float[np.ndarray, " row"]  # in the model's unit
    states: Float[np.ndarray, "row d"]  # NaN where a component is not observed
    labels: np.ndarray  # the times as they were given, which may be dates
    series: Int[np.ndarray, " row"]  # the index of each row's series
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
        return Observations(self.times[kept], self.states[kept], self.labels[kept], self.series[kept], self.names)

    def describe_row(self, row: int | np.integer) -> str:
        """Returns a row's time, and its series in a panel, as a message names them."""
        if not self.names:
            return f"{self.labels[row]}"
        return f"{self.labels[row]} in the series {self.names[self.series[row]]!r}"


def observations(
    layout: Layout,
    states: Any,
    times: Any,
    time_unit: Any,
    t0: float,
    latent: Sequence[int] = (),
    by: str | None = None,
) -> Observations:
    """Reads the arguments of `Model.fit` that have these names. `latent` holds indices of flat components.

    A row with no time or no value is dropped. Dates count from the earliest, dropped or not, which is at `t0`.
    """
    # A span is the one step between rows. It becomes a number in the model's unit, which uses up `time_unit`.
    if isinstance(times, datetime.timedelta | np.timedelta64):
        if time_unit is None:
            raise ValueError(f"times is a span of time, so give time_unit, the length of the model's unit: {UNITS}.")
        times = seconds_in("times", times) / seconds_in("time_unit", time_unit)
        time_unit = None

    given, names = _split_into_series(layout, read_if_path("states", states), times, by)
    tables = [
        _read_one_series(layout, series_states, series_times, t0, latent) for series_states, series_times in given
    ]
    values_by_series, labels_by_series = zip(*tables, strict=True)
    values = np.concatenate(values_by_series)
    labels = labels_by_series[0].append(list(labels_by_series[1:]))
    series = np.repeat(np.arange(len(tables)), [len(table) for table in values_by_series])
    if labels.dtype.kind not in "iufmM":
        raise ValueError("The series have times of different kinds: give numbers for all, or dates in one time zone.")
    for component, name in enumerate(layout.names):
        if component not in latent and np.isnan(values[:, component]).all():
            raise ValueError(
                f"states has no value for the component {name}. If it is never observed, name it in latent."
            )

    origin = labels.min()
    is_kept = ~(np.isnan(values).all(1) | labels.isna())
    values = values[is_kept]
    labels = labels[is_kept]
    series = series[is_kept]
    model_times = _in_model_time(labels, origin, time_unit, t0)
    if getattr(labels, "tz", None):
        labels = labels.tz_convert(None)  # NumPy's dates have no time zone

    order = np.lexsort((model_times, series))
    observed = Observations(model_times[order], values[order], labels.to_numpy()[order], series[order], names)
    _refuse_repeated_times(observed)
    return observed.only(np.ones(len(order), bool))  # which checks that there is a transition


def _refuse_repeated_times(observed: Observations) -> None:
    is_repeated = (np.diff(observed.times, prepend=np.nan) == 0) & ~observed.is_first
    if is_repeated.any():
        time = observed.describe_row(is_repeated.argmax())
        hint = "" if observed.names else " For several series in one table, give by."
        raise ValueError(f"The time {time} is repeated: keep one row for each time.{hint}")


def _split_into_series(
    layout: Layout, states: Any, times: Any, by: str | None
) -> tuple[list[tuple[Any, Any]], tuple[Hashable, ...]]:
    """Returns the states and the times of each series as they were given, and the series' names if they are a panel.

    For a list of series, `times` is either a list with the times of each, or one value that serves them all, such as a
    step, a column's name or a list of numbers. The series of a list are named by their positions.
    """
    if by is not None:
        return _split_by_column(states, times, by)
    if not _is_a_list_of_series(layout, states):
        return [(states, times)], ()
    has_times_for_each = isinstance(times, list | tuple) and all(np.ndim(entry) > 0 for entry in times)
    if not has_times_for_each:
        times = [times] * len(states)
    if len(times) != len(states):
        raise ValueError(f"states lists {len(states)} series, and times {len(times)}: give the times of each.")
    return list(zip(states, times, strict=True)), tuple(range(len(states)))


def _split_by_column(states: Any, times: Any, by: str) -> tuple[list[tuple[Any, Any]], tuple[Hashable, ...]]:
    """Splits a long table into series, by the labels in the column or the level of the index that is named `by`."""
    table = pd.DataFrame(states) if isinstance(states, Mapping) else states
    if isinstance(table, pd.DataFrame) and by in table.index.names and by not in table:
        table = table.reset_index(by)
    labels = column("by", by, table, "states")
    table = table.drop(columns=by)
    # A row with no other entry needs no label. It gets the index -1, and so joins no series.
    series_of_row, names = grouped(by, labels, is_needed=table.notna().any(axis=1).to_numpy())

    # All the times are read together, since a short series may not tell a day from a month. `times` is a column's
    # name or has an entry for each row, or else it is a step or `None`, which each series gets unchanged.
    if isinstance(times, str):
        table = table.assign(**{times: as_times(column("times", times, table, "states"), table.index)})
    elif np.ndim(times):
        _, times = in_one_order(table, times)
        _check_time_count(times, len(table))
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


def _read_one_series(
    layout: Layout, states: Any, times: Any, t0: float, latent: Sequence[int]
) -> tuple[Float[np.ndarray, "row d"], pd.Index]:
    """Returns the flat states and the times of one series, in the order given.

    `times` is the name of a column of `states`, `None` for the index of a pandas object, a number for the one step
    between rows from `t0` on, or the time of each row.
    """
    if isinstance(states, Mapping) and states and all(isinstance(entry, pd.Series) for entry in states.values()):
        states = _joined_on_their_times(states)

    if isinstance(times, str):
        time_column = times
        times = column("times", time_column, states, "states")
        # The other columns are the states. If the state is no dict they form one table, with a column for each
        # component.
        states = {key: states[key] for key in states if key != time_column}
        if not layout.keys:
            states = pd.DataFrame(states)
    elif times is None:
        if not is_pandas(states):
            raise ValueError("times is missing: give the time of each row of states, or the one step between rows.")
        times = states.index

    states, times = in_one_order(states, times)
    values = _flat_states(layout, states, latent)
    if isinstance(times, numbers.Real):
        times = t0 + float(times) * np.arange(len(values))
    _check_time_count(times, len(values))
    row_names = times.index if is_pandas(times) else range(len(values))
    return values, as_times(times, row_names)


def _joined_on_their_times(columns: Mapping[Any, pd.Series]) -> pd.DataFrame:
    """Returns pandas Series as one table, with NaN where one of them lacks a time that another has."""
    for key, values in columns.items():
        repeated = values.index[values.index.duplicated()]
        if len(repeated):
            time = next(iter(repeated))
            raise ValueError(f"The time {time} of states[{key!r}] is repeated: keep one row for each time.")
    return pd.DataFrame(columns)


def _check_time_count(times: Any, rows: int) -> None:
    if np.ndim(times) != 1 or len(times) != rows:
        raise ValueError(
            f"times must hold one time for each of the {rows} rows of states; got shape {np.shape(times)}."
        )


def _flat_states(layout: Layout, states: Any, latent: Sequence[int]) -> Float[np.ndarray, "row d"]:
    """Returns a column for each flat component. A latent one needs none in `states`, and is NaN even if it has one.

    If the state is a dict, a dict or a DataFrame is read by the state's keys, and its other entries are ignored.
    Anything else is one table, whose columns are in the order of the flat components unless their labels say otherwise.
    """
    observed = [component for component in range(layout.size) if component not in latent]
    # A key counts as observed unless all its components are latent. A state that is no dict has no keys.
    observed_keys = [key for key in layout.keys if not set(layout.components("states", key)) <= set(latent)]
    # A Series needs no key if only one key of the state is observed.
    if isinstance(states, pd.Series) and len(observed_keys) == 1:
        states = {observed_keys[0]: states}

    if observed_keys and isinstance(states, Mapping | pd.DataFrame):
        values = _columns_by_key(layout, states, observed_keys)
        components = [component for key in observed_keys for component in layout.components("states", key)]
    else:
        values = _as_matrix("states", _in_the_order_of_x0(layout, states, observed), len(observed), layout.size)
        # A table may have a column for each observed component, or for every component.
        components = observed if values.shape[1] == len(observed) else list(range(layout.size))

    flat = np.full((len(values), layout.size), np.nan)
    flat[:, components] = values
    flat[:, list(latent)] = np.nan
    return flat


def _columns_by_key(layout: Layout, states: Any, keys: list[str]) -> Float[np.ndarray, "row column"]:
    """Returns the entries of a dict or a DataFrame for these keys of the state, side by side."""
    for key in keys:
        if key not in states:
            hint = suggestion(key, map(str, states))
            raise ValueError(f"states lacks the component {key!r}. If it is never observed, name it in latent. {hint}")
    shapes = dict(zip(layout.keys, layout.shapes, strict=True))
    blocks = [_as_matrix(f"states[{key!r}]", states[key], math.prod(shapes[key])) for key in keys]
    lengths = [len(block) for block in blocks]
    if len(set(lengths)) > 1:
        raise ValueError(f"The entries of states have the lengths {lengths}: fill gaps with NaN.")
    return np.hstack(blocks)


def _in_the_order_of_x0(layout: Layout, states: Any, observed: list[int]) -> Any:
    """Returns the one table in `states`, with its columns in the order of `x0` if they are labelled."""
    if isinstance(states, Mapping):
        if len(states) != 1:
            raise ValueError(f"states has the keys {list(states)}, but x0 is no dict: give one array.")
        (states,) = states.values()
    if not isinstance(states, pd.DataFrame):
        return states
    component_names = layout.labels or layout.names
    wanted = [component_names[component] for component in observed]
    # If every observed component has a column of its name, any other columns are ignored.
    if set(wanted) <= set(states):
        return states[wanted]
    # Columns whose labels are unrelated to the state's stay in their order. A partial match is an error.
    return aligned("states", states, layout.labels, 1)


def _as_matrix(argument: str, table: Any, *widths: int) -> Float[np.ndarray, "row column"]:
    """Returns an array or a pandas object as floats, with NaN for gaps. Its width must be among `widths`.

    An array's axes after the first are flattened into columns. The error message quotes only the first of `widths`.
    """
    if not is_pandas(table):
        # A masked array keeps its mask, which pandas turns into missing values.
        array = np.ma.asarray(table)
        if array.ndim == 0 or not array.size:
            raise ValueError(f"{argument} must hold a row for each time; got {table!r}.")
        is_text = array.dtype.kind in "US"
        table = array.reshape(len(array), -1).astype(object if is_text else array.dtype)
    frame = pd.DataFrame(table)
    if frame.shape[1]:
        frame = pd.concat([as_numbers(argument, name, values) for name, values in frame.items()], axis=1)
    if frame.shape[1] not in widths:
        raise ValueError(
            f"{argument} has {frame.shape[1]} columns, and the state has {widths[0]} components to observe: "
            "give a row for each time, and a column for each component."
        )
    # The nullable type takes both NaN and `pd.NA` as missing.
    matrix = frame.astype("Float64").to_numpy(float, na_value=np.nan)
    is_infinite = np.isinf(matrix).any(1)
    if is_infinite.any():
        row = next(iter(frame.index[is_infinite]))
        raise ValueError(f"{argument} holds an infinite value in row {row}: mark a missing one with NaN.")
    return matrix


def _in_model_time(labels: pd.Index, origin: Any, time_unit: Any, t0: float) -> Float[np.ndarray, " row"]:
    """Returns numbers as they are, and dates or spans as `t0` plus the number of `time_unit`s since `origin`."""
    if labels.dtype.kind in "iuf":
        if time_unit is not None:
            raise ValueError("time_unit is for dates, and the times are numbers: give them in the model's own unit.")
        times = labels.to_numpy(float)
        if not np.isfinite(times).all():
            raise ValueError("times holds an infinite value: drop that row.")
        return times
    if time_unit is None:
        raise ValueError(f"The times are dates, so give time_unit, the length of the model's unit of time: {UNITS}.")
    # Differences are taken in Python's integers, since nanoseconds overflow 64 bits after 292 years.
    origin_ticks, *ticks = labels.insert(0, origin).asi8.tolist()
    elapsed_ticks = np.array([later - origin_ticks for later in ticks], float)
    seconds_per_tick = pd.Timedelta(1, labels.unit) / pd.Timedelta(seconds=1)
    return t0 + elapsed_ticks / (seconds_in("time_unit", time_unit) / seconds_per_tick)
