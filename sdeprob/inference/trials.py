"""Reading a table of exits, in the forms that `Model.fit_exits` accepts, into times, endings and conditions.

A trial is one path, and so one row. Its conditions are the values in the columns that are named like parameters, or
`action`.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from sdeprob.inference.columns import MISSING, as_numbers, column, grouped, is_blank, labels_as_text
from sdeprob.inference.files import read_if_path
from sdeprob.inference.inputs import ACTION, check_actions, input_names, input_shapes
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.priors import is_uncertain
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.values import suggestion

MOST_ROWS = 2**22
CENSORED = "horizon"  # the ending of a path that was still going at its time
_ROUNDING = 1e-6  # the share of the horizon by which a time may pass it, since data are often in float32


class Trials(NamedTuple):
    """One row for each path. The rows are sorted, so that the order in which they were given changes nothing."""

    times: Float[np.ndarray, " row"]
    endings: Int[np.ndarray, " row"]  # the index of an absorber, or one past the last for a censored path
    conditions: dict[str, Float[np.ndarray, " row"]]  # the values of the parameters that the table sets
    series: Int[np.ndarray, " row"]  # the index of each row's series
    names: tuple[Hashable, ...]  # of the series, if they are a panel
    labels: np.ndarray  # of the rows, from the table's index
    order: Int[np.ndarray, " row"]  # each row's position in the table as it was given


def trials(
    model: Declaration,
    problem: FullProblem,
    data: Any,
    time: str,
    ending: str,
    by: str | None,
    delay: str | None = None,
) -> Trials:
    """Reads the arguments of `Model.fit_exits` that have these names."""
    if delay is not None and (not isinstance(delay, str) or delay not in model.params):
        raise ValueError(f"delay must name a parameter; got {delay!r}. {suggestion(delay, model.params)}")
    shapes = input_shapes(model)
    named = [name for name in (time, ending, by) if isinstance(name, str)]
    labels = [by] if MISSING.isdisjoint(problem.endings) else [by, ending]
    table = _filled_rows(read_if_path("data", data, named, labels, others=shapes), time, ending)
    endings = _endings(problem, table, ending)
    is_censored = endings == len(problem.endings)
    times = _times(problem, table, time, is_censored)

    conditions = {}
    for name in input_names("data", [name for name in table if name not in named], shapes):
        if shapes[name]:
            raise ValueError(f"data has a column {name!r}, which has shape {shapes[name]}: a column sets one number.")
        conditions[name] = _finite_numbers(table, name)
    if ACTION in conditions:
        check_actions(model, "data", conditions[ACTION], table.index.to_numpy())

    longest_delay: Any = 0.0 if delay is None else conditions.get(delay, model._resolved_params[delay])
    if is_uncertain(longest_delay):  # no path ends within the delay
        longest_delay = times[~is_censored].min(initial=times.max()) - problem.t0
    _refuse_late_times(problem, table, time, times, longest_delay)

    series = np.zeros_like(endings)
    names: tuple[Hashable, ...] = ()
    if by is not None:
        series, names = grouped(by, column("by", by, table, "data"), is_needed=np.ones(len(table), bool))

    order = np.lexsort((times, endings, *conditions.values(), series))
    return Trials(
        times=times[order],
        endings=endings[order],
        conditions={name: values[order] for name, values in conditions.items()},
        series=series[order],
        names=names,
        labels=table.index.to_numpy()[order],
        order=order,
    )


def _filled_rows(data: Any, time: str, ending: str) -> pd.DataFrame:
    """Returns the data as a table, without the rows that have neither a time nor an ending."""
    if hasattr(data, "data_vars"):  # an xarray Dataset
        data = data.to_dataframe()
    table = pd.DataFrame(data) if isinstance(data, Mapping) else data
    if not isinstance(table, pd.DataFrame) or len(table) > MOST_ROWS:
        raise ValueError(f"data must be a DataFrame, a dict of columns or a CSV file, with up to {MOST_ROWS:,} rows.")
    is_empty = is_blank(column("time", time, table, "data")) & is_blank(column("ending", ending, table, "data"))
    if is_empty.all():
        raise ValueError("data has no row with a time or an ending.")
    return table[~is_empty]


def _endings(problem: FullProblem, table: pd.DataFrame, name: str) -> Int[np.ndarray, " row"]:
    """Returns the column of endings as `Trials.endings` holds it."""
    known = [*problem.endings, CENSORED]
    labels = labels_as_text(table[name])
    # A label that is no ending's own name may differ from just one in its case, or in how a number is written.
    for label in set(labels.dropna()) - set(known):
        matches = [ending for ending in known if _folded(ending) == _folded(label)]
        if len(matches) == 1:
            labels = labels.mask(labels == label, matches[0])
    unknown = labels[~labels.isin(known)]
    if len(unknown):
        row, label = next(iter(unknown.items()))
        if pd.isna(label):
            raise ValueError(f"The column {name!r} of data is empty in row {row}: give its ending, or drop the row.")
        raise ValueError(
            f"The column {name!r} of data has {label!r} in row {row}, which is no ending of the model. Name each "
            f"Absorb as the data does. {suggestion(label, known)}"
        )
    return labels.map(known.index).to_numpy(int)


def _folded(label: str) -> str | float:
    try:
        return float(label)
    except ValueError:
        return label.casefold()


def _times(problem: FullProblem, table: pd.DataFrame, name: str, is_censored: np.ndarray) -> Float[np.ndarray, " row"]:
    """Returns the column of times. A censored row may leave its time blank if the model has a horizon."""
    if table[name].dtype.kind in "mM":
        raise ValueError(
            f"The column {name!r} of data holds dates or spans: give numbers, in the model's unit of time."
        )
    horizon = np.inf if problem.horizon is None else float(problem.horizon)
    times = _finite_numbers(table, name, if_blank=np.where(is_censored, horizon, np.nan))
    is_too_early = np.asarray(times <= problem.t0)
    if is_too_early.any():
        row = is_too_early.argmax()
        raise ValueError(
            f"The column {name!r} of data has {times[row]:g} in row {table.index[row]}, "
            f"and paths start at t0 = {problem.t0:g}."
        )
    return times


def _refuse_late_times(
    problem: FullProblem, table: pd.DataFrame, name: str, times: np.ndarray, longest_delay: np.ndarray | float
) -> None:
    """Raises if a time is after the horizon, at which every path has ended, by more than the delay can be."""
    if problem.horizon is None:
        return
    is_too_late = np.asarray(times - longest_delay > problem.horizon + _ROUNDING * np.abs(problem.horizon))
    if is_too_late.any():
        row = is_too_late.argmax()
        raise ValueError(
            f"The column {name!r} of data has {times[row]:g} in row {table.index[row]}, and paths end at the horizon, "
            f"{problem.horizon:g}. Give the times in the model's unit, or give the model a later horizon or none."
        )


def _finite_numbers(table: pd.DataFrame, name: str, if_blank: np.ndarray | float = np.nan) -> Float[np.ndarray, " row"]:
    """Returns a column as floats, which must all be finite once its blank cells are filled with `if_blank`."""
    cells = as_numbers("data", name, column("data", name, table, "data"))
    values = cells.astype("Float64").to_numpy(float, na_value=np.nan)
    values = np.where(np.isnan(values), if_blank, values)
    if not np.isfinite(values).all():
        row = next(iter(table.index[~np.isfinite(values)]))
        raise ValueError(f"The column {name!r} of data has no finite number in row {row}: fill it in, or drop the row.")
    return values
