"""From a table of exits as users bring it to times, endings and conditions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sdeprob.inference.columns import column, grouped, is_blank, labels_as_text, numeric, opened
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.values import suggestion

MOST_ROWS = 2**22


class Trials(NamedTuple):
    """Sorted, so that the order of the rows changes nothing."""

    times: np.ndarray
    endings: np.ndarray  # an absorber's place, or one past the last for a path that was still going
    conditions: dict[str, np.ndarray]
    series: np.ndarray
    names: tuple[Any, ...]  # of the series
    labels: np.ndarray  # of the rows
    order: np.ndarray  # each row's place among those given


def trials(model: Declaration, problem: FullProblem, data: Any, time: Any, ending: Any, by: Any) -> Trials:
    """A row with neither a time nor an ending is dropped."""
    table = pd.DataFrame(data) if isinstance(data := opened("data", data), Mapping) else data
    if not isinstance(table, pd.DataFrame) or len(table) > MOST_ROWS:
        raise ValueError(f"data must be a DataFrame, a dict of columns or a CSV file, with up to {MOST_ROWS:,} rows.")
    table = table[~(is_blank(column("time", time, table, "data")) & is_blank(column("ending", ending, table, "data")))]
    if not len(table):
        raise ValueError("data has no row with a time or an ending.")
    known = [*problem.endings, "horizon"]
    text = labels_as_text(table[ending])
    for row, label in text[~text.isin(known)].items():
        raise ValueError(
            f"The column {ending!r} of data has {label!r} in row {row}, which is no ending of the model. Name each "
            f"Absorb as the data does. {suggestion(label, known)}"
        )
    endings = text.map(known.index).to_numpy(int)
    if table[time].dtype.kind in "mM":
        raise ValueError(
            f"The column {time!r} of data holds dates or spans: give numbers, in the model's unit of time."
        )
    latest = np.inf if problem.horizon is None else float(problem.horizon)
    times = _figures(table, time, np.where(endings == len(known) - 1, latest, np.nan))
    for row in np.flatnonzero(times <= problem.t0)[:1]:
        raise ValueError(
            f"The column {time!r} of data has {times[row]:g} in row {table.index[row]}, "
            f"and paths start at t0 = {problem.t0:g}."
        )
    conditions = {
        name: _figures(table, name) for name in model.params if name in table and name not in (time, ending, by)
    }
    series, names = (0 * endings, ()) if by is None else grouped(by, column("by", by, table, "data"), endings >= 0)
    order = np.lexsort((times, endings, *conditions.values(), series))
    conditions = {name: values[order] for name, values in conditions.items()}
    return Trials(times[order], endings[order], conditions, series[order], names, table.index.to_numpy()[order], order)


def _figures(table: pd.DataFrame, name: str, otherwise: Any = np.nan) -> np.ndarray:
    values = (
        numeric("data", name, column("data", name, table, "data")).astype("Float64").to_numpy(float, na_value=np.nan)
    )
    values = np.where(np.isnan(values), otherwise, values)
    for row in table.index[~np.isfinite(values)][:1]:
        raise ValueError(f"The column {name!r} of data has no finite number in row {row}: fill it in, or drop the row.")
    return values
