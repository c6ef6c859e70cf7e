"""A posterior from any tool, as joint draws of a model's parameters."""

import difflib
import re
from typing import Any

import numpy as np

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.labels import Labels, aligned_with, entries_in_one_order, is_data_array, is_pandas, labels_by_axis
from sdeprob.errors import ModelError, warn
from sdeprob.inference.fit import Fit
from sdeprob.problem import values
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.priors import Draws, shape_of
from sdeprob.problem.programs import dims_of

# In these sites `Model.sample` records its errors, as shares of what is tolerable.
STEP_ERROR = "{}_step_error"
SHAPE_ERROR = "{}_shape_error"
_WARNINGS_BY_SITE = {
    STEP_ERROR: (
        "The steps of the site {site!r} were too long for this posterior, and erred by {error:.2g} times what is "
        "tolerable. Sample it again with more steps in model.sample."
    ),
    SHAPE_ERROR: (
        "The likelihood of the site {site!r} differs from the model's transition law by {error:.2g} times what is "
        "tolerable, so the posterior is approximate. Use closer observations, or leave obs= out and observe a narrow "
        "NumPyro distribution around the path."
    ),
}

_TYPO_SIMILARITY = 0.8  # as `difflib` measures it, above which an unknown name is taken for a misspelling
_DRAW_AXES = ("chain", "draw", "sample")  # the names that ArviZ gives them
_EXPORTED_AXES = ("start", "part")  # which `to_arviz` needs for itself
_ENTRY = re.compile(r"(.+)\[([^,]+)\]")  # the column of one entry of a vector, as in `weights[a]` or `weights[0]`


def joint_draws(model: Declaration, posterior: Any) -> dict[str, Draws]:
    """Returns the draws of each of the model's parameters that the posterior has. Its other variables are ignored."""
    params = model.params
    source = _variables(posterior)
    variables = _by_name(source)
    _warn_of_inexact_sites(variables)
    missing = [name for name in params if name not in variables]
    # Other tools add variables of their own, whereas each key of a dict was typed.
    _refuse_misspellings([name for name in variables if name not in params], missing, isinstance(source, dict))
    if len(missing) == len(params):
        raise ModelError(f"posterior has {list(variables)}, and params has {list(params)}: use the same names.")

    columns = {name: _in_the_models_order(model, name, variables[name]) for name in params if name in variables}
    # The draws are joint, so they must be paired by their labels and not by position.
    columns = entries_in_one_order(_with_draws_in_one_order(columns))
    draws = {name: _flat_draws(name, column, shape_of(params[name])) for name, column in columns.items()}
    if len({len(array) for array in draws.values()}) > 1:
        counts = ", ".join(f"{name} has {len(array)}" for name, array in draws.items())
        raise ModelError(f"posterior must hold equally many draws of each parameter, but {counts}.")
    return {name: Draws(array, _dimensions(params, name, source)) for name, array in draws.items()}


def _dimensions(params: dict[str, Any], name: str, source: Any) -> tuple[str, ...]:
    """Returns the names of a parameter's axes: those of its plates, or else those that a Dataset has for them.

    Separate arrays could use one name for axes of different lengths, so their names are not taken.
    """
    axes = len(shape_of(params[name]))
    if dims_of(params[name]) or not (axes and hasattr(source, "data_vars")):
        return dims_of(params[name])
    own_axes = [str(axis) for axis in source[name].dims if axis not in _DRAW_AXES][-axes:]
    return tuple("" if axis in params or axis in _EXPORTED_AXES else axis for axis in own_axes)


def _variables(posterior: Any) -> Any:
    """Returns what holds a posterior's draws by name: a dict, a DataFrame or an xarray Dataset."""
    if isinstance(posterior, Fit):
        return {name: value.values for name, value in posterior.model.params.items() if isinstance(value, Draws)}
    if hasattr(posterior, "get_samples"):  # NumPyro's MCMC
        posterior = posterior.get_samples(group_by_chain=True)
    elif hasattr(posterior, "posterior"):  # ArviZ's data
        posterior = posterior.posterior
    if not hasattr(posterior, "keys"):
        raise ModelError(
            f"posterior must be an ArviZ object with that group, or a dict of arrays; got {type(posterior).__name__}."
        )
    return posterior


def _by_name(variables: Any) -> dict[str, Any]:
    """Returns the variables as a dict. A DataFrame's columns for the entries of one vector become one DataFrame."""
    if not is_pandas(variables) or variables.ndim == 1:
        return {str(name): variables[name] for name in variables.keys()}  # noqa: SIM118 (not all iterate over keys)
    by_name = {str(name): variables[name] for name in variables.columns.get_level_values(0)}
    entries: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_ENTRY.fullmatch, by_name)):
        entries.setdefault(match[1], {})[match[0]] = match[2]
    return {name: variables[list(labels)].rename(columns=labels) for name, labels in entries.items()} | by_name


def _warn_of_inexact_sites(variables: dict[str, Any]) -> None:
    """Warns if the posterior came through `Model.sample`, and at most of its draws that had too large an error."""
    for pattern, warning in _WARNINGS_BY_SITE.items():
        suffix = pattern.format("")
        for name, draws in variables.items():
            if name.endswith(suffix) and not is_traced(draws):
                error = np.median(np.nan_to_num(np.asarray(draws, float), nan=np.inf))
                if error > 1:
                    warn(warning.format(site=name.removesuffix(suffix), error=error))


def _refuse_misspellings(unused: list[str], missing: list[str], were_typed: bool) -> None:
    """Raises if a variable that would be ignored differs from a parameter with no draws in case or by a typo."""
    for name in unused:
        close = [other for other in missing if other.casefold() == name.strip().casefold()]
        if were_typed:
            close += difflib.get_close_matches(name, missing, 1, _TYPO_SIMILARITY)
        if close:
            raise ModelError(
                f"posterior has {name!r}, which is not in params. Did you mean {close[0]!r}? Rename it, or drop it."
            )


def _in_the_models_order(model: Declaration, name: str, given: Any) -> Any:
    """Returns a variable with its draws first, and then the parameter's axes in the order of the model's labels."""
    if is_data_array(given):  # xarray may hold its named axes in any order
        given = given.transpose(*(axis for axis in _DRAW_AXES if axis in given.dims), ...)
    layout = model._layout
    state_labels = layout.labels or layout.keys
    shape = shape_of(model.params[name])
    declared = dict(model._parameter_labels).get(name, ((),) * len(shape))
    given_labels = labels_by_axis(given)[::-1]

    def wanted(labels: Labels, size: int, from_the_end: int) -> Labels:
        if labels or from_the_end >= len(given_labels):
            return labels
        indices = tuple(map(str, range(size)))
        if set(given_labels[from_the_end]) == set(indices):
            return indices
        return state_labels if size == len(state_labels) else ()

    by_axis = tuple(wanted(declared[axis], shape[axis], len(shape) - 1 - axis) for axis in range(len(shape)))
    return aligned_with(f"posterior[{name!r}]", given, by_axis)


def _with_draws_in_one_order(variables: dict[str, Any]) -> dict[str, Any]:
    """Returns the variables, with each DataArray's draws in the order of the first that has the same ones."""
    first: dict[str, Any] = {}
    ordered = {}
    for name, variable in variables.items():
        for axis in _DRAW_AXES if is_data_array(variable) else ():
            if axis in variable.dims and axis in variable.indexes:
                index = variable.indexes[axis]
                wanted = first.setdefault(axis, index)
                if index.is_unique and set(index) == set(wanted):
                    variable = variable.isel({axis: index.get_indexer(wanted)})
        ordered[name] = variable
    return ordered


def _flat_draws(name: str, given: Any, shape: tuple[int, ...]) -> Array:
    """Returns a variable's draws with all chains on one first axis, which the parameter's `shape` follows."""
    if hasattr(given, "to_numpy"):
        given = given.to_numpy()
    array = values.numbers(f"posterior[{name!r}]", given)
    leading = array.ndim - len(shape)
    if leading not in (1, 2) or array.shape[leading:] != shape or not array.size:
        raise ModelError(
            f"posterior[{name!r}] has shape {array.shape}: give draws, or chains and draws, "
            f"and then the parameter's shape {shape}. Of a site within a plate, give the draws of one unit."
        )
    return array.reshape(-1, *shape)
