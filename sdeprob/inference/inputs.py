"""Inputs: the columns of the data that set a parameter or the action, from their row until the next."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from sdeprob.errors import ModelError
from sdeprob.inference.columns import as_numbers
from sdeprob.problem.actions import Interval
from sdeprob.problem.build import build_problem, builder_of
from sdeprob.problem.builder import Builder
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.policy import Override
from sdeprob.problem.priors import Draws, Open, is_uncertain, parents_of
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.values import Function

ACTION = "action"
_ACTION_ROUNDING = 1e-6  # by which a logged action may miss an allowed one, since logs are often in float32

Shapes = Mapping[str, tuple[int, ...] | None]  # of what a column may set; `None` is for a parameter that it may not


class Inputs(NamedTuple):
    """The inputs of one or several series, sorted by series and then by time. Rows with no state are among them."""

    times: Float[np.ndarray, " row"]
    series: Int[np.ndarray, " row"]
    values: dict[str, Float[np.ndarray, "row ..."]]
    row_names: np.ndarray

    def of_series(self, series: int) -> "Inputs":
        rows = slice(*np.searchsorted(self.series, [series, series + 1]))
        values = {name: array[rows] for name, array in self.values.items()}
        return Inputs(self.times[rows], self.series[rows], values, self.row_names[rows])

    def at(self, series: Int[np.ndarray, " row"], times: Float[np.ndarray, "row ..."]) -> dict[str, np.ndarray]:
        """Returns the values that hold at these times of these sorted series. Before its first row, that row's do."""
        if not self.values:
            return {}
        rows = []
        for index, first, count in zip(*np.unique(series, return_index=True, return_counts=True), strict=True):
            start, stop = np.searchsorted(self.series, [index, index + 1])
            passed = np.searchsorted(self.times[start:stop], times[first : first + count], "right")
            rows.append(start + np.maximum(passed - 1, 0))
        return {name: array[np.concatenate(rows)] for name, array in self.values.items()}

    @property
    def table(self) -> Float[np.ndarray, "row number"]:
        """All the numbers of each row, side by side."""
        columns = [array.reshape(len(array), math.prod(array.shape[1:])) for array in self.values.values()]
        return np.hstack([np.zeros((len(self.times), 0)), *columns])

    @property
    def changes(self) -> Float[np.ndarray, " change"]:
        """The times at which any value differs from that in the row before."""
        return self.times[1:][np.diff(self.table, axis=0).any(1)]


NO_INPUTS = Inputs(np.zeros(0), np.zeros(0, int), {}, np.zeros(0))


def input_shapes(model: Declaration) -> Shapes:
    """Returns the shape of each fixed parameter and of the action, and `None` for each uncertain parameter."""
    shapes: dict[str, tuple[int, ...] | None] = {
        name: None if is_uncertain(value) else np.shape(value)
        for name, value in model._resolved_params.items()
        if not isinstance(value, Function | Mapping)
    }
    if isinstance(model.actions, Interval):
        ends = [end for end in (model.actions.low, model.actions.high) if not isinstance(end, Function)]
        shapes[ACTION] = np.broadcast_shapes(*map(np.shape, ends))
    elif model.actions is not None:
        shapes[ACTION] = model.actions.shape[1:]
    elif model.policy is not None:
        shapes[ACTION] = ()
    return shapes


def input_names(argument: str, columns: Iterable[Hashable], names: Collection[str]) -> list[str]:
    """Returns the names that are among the columns, and refuses a column that differs from one of them only in case."""
    columns = list(columns)
    absent = {name.casefold(): name for name in names if name not in columns}
    for column in columns:
        match = absent.get(str(column).strip().casefold())
        if match and column not in names:
            raise ValueError(
                f"{argument} has the column {column!r}, which would be ignored. Did you mean {match!r}? "
                "Give it that name to use it, or else drop it."
            )
    return [name for name in names if name in columns]


def read_input(argument: str, name: str, cells: Any, shape: tuple[int, ...] | None) -> Float[np.ndarray, "row ..."]:
    """Returns one column as floats, with NaN for blank cells. Each row holds one value of this shape."""
    if shape is None:
        raise ValueError(
            f"{argument} has a column {name!r}, and params[{name!r}] is uncertain. To fit that parameter, drop or "
            "rename the column. To set it from the column, give it a number in params."
        )
    if np.ndim(cells) == 1 and len(cells) and np.ndim(next(iter(cells))):  # each cell holds an array
        cells = np.stack(list(cells))
    if np.ndim(cells) == 1:
        values = as_numbers(argument, name, pd.Series(cells)).astype("Float64").to_numpy(float, na_value=np.nan)
    else:
        values = np.asarray(cells, float)
    if not values.ndim or values[:1].size != np.prod(shape):
        raise ValueError(
            f"The column {name!r} of {argument} has shape {values.shape}: give a value of shape {shape} for each row."
        )
    return values.reshape(-1, *shape)


def check_actions(model: Declaration, argument: str, actions: np.ndarray, row_names: np.ndarray) -> None:
    """Refuses a logged action that the model does not allow. An end of an `Interval` that is a function clips it."""
    flat = actions.reshape(len(actions), -1)
    margin = _ACTION_ROUNDING * (1 + np.abs(flat))
    is_allowed = np.ones(len(flat), bool)
    if isinstance(model.actions, Interval):
        for sign, end in ((-1, model.actions.low), (1, model.actions.high)):
            if not isinstance(end, Function):
                is_allowed &= (sign * (flat - np.ravel(end)) <= margin).all(1)
    elif model.actions is not None:
        is_allowed = np.any([(np.abs(flat - np.ravel(listed)) <= margin).all(1) for listed in model.actions], axis=0)
    if not is_allowed.all():
        row = is_allowed.argmin()
        raise ValueError(
            f"The column 'action' of {argument} has {actions[row]} in row {row_names[row]}, which is not among the "
            "model's actions: give the action itself and not its index, or widen actions."
        )


def with_open_inputs(model: Declaration, inputs: Mapping[str, np.ndarray]) -> tuple[FullProblem, Builder]:
    """Returns the model's problem and its builder, with each input left `Open` for the rows to supply.

    The problem's priors are only those of the parameters that are fitted.
    """
    override = None
    if ACTION in inputs:
        override = Override(Open(np.median(inputs[ACTION], axis=0), ACTION))
    elif model.actions is not None and model.policy is None:
        raise ModelError(
            "The model has actions but no policy to choose them: give the data a column 'action', or give policy=."
        )
    # A parameter that is declared as uncertain stays open in the traced coefficients.
    opened = {name: Draws(values) for name, values in inputs.items() if name != ACTION}
    model = model._with_params(opened)
    problem = build_problem(model, override)
    priors = {name: prior for name, prior in problem.priors.items() if name not in inputs}
    for name, prior in priors.items():
        for column in sorted(parents_of(prior) & inputs.keys()):
            raise ModelError(
                f"The column {column!r} sets a site from which params computes {name!r}, which has one value for all "
                f"rows. Read {column!r} in a coefficient instead, or drop the column."
            )
    return dataclasses.replace(problem, priors=priors), builder_of(model)._replace(override=override)
