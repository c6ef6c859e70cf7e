"""Reading the table of one series: which column holds its times, which its inputs, and which each component."""

import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from sdeprob._runtime.labels import (
    aligned,
    as_pandas,
    entries_in_one_order,
    in_one_order,
    in_order_of,
    is_data_array,
    is_pandas,
    with_labels_last,
)
from sdeprob.inference.columns import as_numbers, column, read_numbers
from sdeprob.inference.files import LINE
from sdeprob.inference.inputs import Shapes, input_names, read_input
from sdeprob.inference.times import as_times, readings_as_dates
from sdeprob.problem.state import Layout
from sdeprob.problem.values import suggestion

# A column with one of these names, in any case, probably holds times.
_TIME_NAMES = ("t", "time", "times", "date", "datetime", "timestamp", "year", "month", "week", "day", "hour")


class OneSeries(NamedTuple):
    """The rows of one series, as they were read."""

    states: Float[np.ndarray, "row d"]
    times: pd.Index
    row_names: np.ndarray
    inputs: dict[str, Float[np.ndarray, "row ..."]]


def read_one_series(
    layout: Layout, states: Any, times: Any, t0: float, latent: Sequence[int], shapes: Shapes
) -> OneSeries:
    """Reads one series.

    `times` is the name of a column of `states`, `None` for the index of a pandas object, a number for the one step
    between rows from `t0` on, or the time of each row.
    """
    if isinstance(states, Mapping) and states and all(isinstance(entry, pd.Series) for entry in states.values()):
        states = _joined_on_their_times(states)
    elif isinstance(states, Mapping):
        states = entries_in_one_order(states)

    if times is None:
        times = default_time_column(layout, states, shapes)
    if isinstance(times, str):
        if is_pandas(states) and times in states.index.names and times not in getattr(states, "columns", ()):
            times = states.index.get_level_values(times)
        else:
            time_column = times
            times = column("times", time_column, states, "states")
            states = _without(states, [time_column])
    elif times is None:
        times = _index_of(states)
        if times is None:
            raise ValueError("times is missing: give the time of each row of states, or the one step between rows.")
        if times.name == LINE:  # a file's rows count as those of a DataFrame do
            times = np.arange(len(times))
    elif isinstance(times, numbers.Real):
        states = _oldest_first(layout, states, shapes)

    index = _index_of(states)
    if index is not None:
        _, times = in_one_order(index.to_series(), times)
    states, inputs = _split_off_inputs(layout, states, shapes)
    values = _flat_states(layout, states, latent)
    for name, input_values in inputs.items():
        if len(input_values) != len(values):
            raise ValueError(f"states has {len(values)} rows, and {len(input_values)} of {name!r}: give one for each.")
    row_names = np.arange(len(values)) if index is None else index.to_flat_index().to_numpy(object)
    if isinstance(times, numbers.Real):
        return OneSeries(values, pd.Index(t0 + float(times) * np.arange(len(values))), row_names, inputs)
    check_time_count(times, len(values))
    return OneSeries(values, as_times(times, times.index if is_pandas(times) else list(row_names)), row_names, inputs)


def state_names(layout: Layout) -> tuple[str, ...]:
    """Returns the names by which columns are matched to the state."""
    return layout.keys or layout.labels or layout.names


def from_xarray(layout: Layout, states: Any) -> Any:
    """Returns a Dataset or a DataArray, or a dict of DataArrays, in pandas' forms. Coordinates become the index."""
    if hasattr(states, "data_vars"):
        if all(math.prod(shape) == 1 for shape in layout.shapes):
            return states.reset_coords(drop=True).to_dataframe()
        states = dict(states.data_vars)
    if isinstance(states, Mapping):
        return {key: from_xarray(layout, entry) if is_data_array(entry) else entry for key, entry in states.items()}
    if is_data_array(states) and "time" in states.dims:
        states = states.transpose("time", ...)
    return as_pandas(with_labels_last(states, layout.keys or layout.labels))


def _index_of(states: Any) -> pd.Index | None:
    """Returns the index of a pandas object, or of the first such entry of a dict."""
    entries = states.values() if isinstance(states, Mapping) else [states]
    return next((entry.index for entry in entries if is_pandas(entry)), None)


def _without(states: Any, names: Sequence[Hashable]) -> Any:
    """Returns a DataFrame or a dict without these columns."""
    if isinstance(states, Mapping):
        return {key: entry for key, entry in states.items() if key not in names}
    return states.drop(columns=list(names))


def _spare_columns(layout: Layout, states: Any, shapes: Shapes) -> dict[Hashable, pd.Series]:
    """Returns the columns of a DataFrame or a dict that are named like neither a part of the state nor an input."""
    if not isinstance(states, pd.DataFrame | Mapping) or len(states.keys()) < 2:
        return {}
    names = [name for name in states if name not in (*state_names(layout), *shapes)]
    return {name: pd.Series(states[name]) for name in names if np.ndim(states[name]) == 1}


def default_time_column(layout: Layout, states: Any, shapes: Shapes) -> str | None:
    """Returns the one column of dates in a table whose index only counts its rows, or else `None`.

    The rows' numbers would be wrong times for a table that has times of its own, so any doubt is an error.
    """
    index = _index_of(states)
    if index is not None and (index.dtype.kind not in "iu" or index.name not in (None, LINE)):
        return None
    spare = _spare_columns(layout, states, shapes)
    dated = [name for name, cells in spare.items() if readings_as_dates(cells)]
    if len(dated) == 1 and isinstance(dated[0], str):
        return dated[0]
    if "" in spare:  # pandas writes an index under an empty name
        return ""
    likely = dated or [name for name in spare if str(name).casefold() in _TIME_NAMES]
    if likely:
        raise ValueError(
            f"times is missing, and states has the columns {likely}, which may hold them: give times={likely[0]!r}, "
            "or the one step between rows."
        )
    return None


def _oldest_first(layout: Layout, states: Any, shapes: Shapes) -> Any:
    """Returns rows that are one step apart in the order of their dates, if they have any, and without those."""
    if isinstance(_index_of(states), pd.DatetimeIndex | pd.PeriodIndex) and is_pandas(states):
        return states.sort_index(kind="stable")
    spare = _spare_columns(layout, states, shapes)
    if is_pandas(states) and states.index.dtype.kind == "O":
        spare = {"index": states.index.to_series()} | spare
    dated = {name: readings for name, cells in spare.items() if (readings := readings_as_dates(cells))}
    if not dated:
        return states
    readings = [dates for of_a_column in dated.values() for dates in of_a_column]
    states = _without(states, [name for name in dated if name in states]) if np.ndim(states) != 1 else states
    if any(dates.is_monotonic_increasing for dates in readings):
        return states
    if any(dates.is_monotonic_decreasing and dates.is_unique for dates in readings):
        return {key: entry[::-1] for key, entry in states.items()} if isinstance(states, Mapping) else states.iloc[::-1]
    name = next(iter(dated))
    raise ValueError(
        f"times is one step, but the dates in {name!r} are out of order: give times={name!r} and time_unit, "
        "sort the rows, or drop those dates."
    )


def _split_off_inputs(layout: Layout, states: Any, shapes: Shapes) -> tuple[Any, dict[str, np.ndarray]]:
    """Returns the states without the columns that set a parameter or the action, and the values in those."""
    if not isinstance(states, pd.DataFrame | Mapping):
        return states, {}
    columns = [name for name in states if name not in state_names(layout)]
    # A state with no names takes any columns, so a table's only one is the state whatever its name.
    if not layout.keys and len(states.keys()) == 1:
        return states, {}
    fixed = [name for name, shape in shapes.items() if shape is not None or name in columns]
    names = input_names("states", columns, fixed)
    inputs = {
        name: read_input(
            "states", name, in_order_of(layout.labels, column("states", name, states, "states")), shapes[name]
        )
        for name in names
    }
    return _without(states, names), inputs


def _joined_on_their_times(columns: Mapping[Any, pd.Series]) -> pd.DataFrame:
    """Returns pandas Series as one table, with NaN where one of them lacks a time that another has."""
    for key, values in columns.items():
        repeated = values.index[values.index.duplicated()]
        if len(repeated):
            time = next(iter(repeated))
            raise ValueError(f"The time {time} of states[{key!r}] is repeated: keep one row for each time.")
    return pd.DataFrame(columns)


def check_time_count(times: Any, rows: int) -> None:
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
        if len(states) == 1:
            (states,) = states.values()
        elif all(np.ndim(entry) == 1 for entry in states.values()):
            states = pd.DataFrame(states)
        else:
            raise ValueError(f"states has the keys {list(states)}, but x0 is no dict: give one array.")
    if not isinstance(states, pd.DataFrame):
        return states
    component_names = layout.labels or layout.names
    wanted = [component_names[component] for component in observed]
    # If every observed component has a column of its name, any other columns are ignored.
    if set(wanted) <= set(states):
        return states[wanted]
    # A column with no number at all, or the index that pandas wrote under an empty name, is no component.
    if len(states.columns) > len(observed):
        is_spare = [name == "" or _holds_only_text(cells) for name, cells in states.items()]
        states = states.loc[:, ~np.array(is_spare)]
    if len(states.columns) not in (len(observed), layout.size):
        raise ValueError(
            f"states has the {len(states.columns)} columns {list(states)}, and the state has {len(observed)} "
            f"components to observe: name their columns {wanted}, or keep only those."
        )
    # Columns whose labels are unrelated to the state's stay in their order. A partial match is an error.
    return aligned("states", states, layout.labels, 1)


def _holds_only_text(cells: pd.Series) -> bool:
    return cells.dtype.kind not in "biuf" and not read_numbers(cells).count()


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
