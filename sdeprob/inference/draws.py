"""A posterior from any tool, as joint draws of a model's parameters."""

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.labels import entries_in_one_order
from sdeprob.errors import ModelError
from sdeprob.inference.fit import Fit
from sdeprob.problem import values
from sdeprob.problem.priors import Draws

_TYPO_SIMILARITY = 0.8  # as `difflib` measures it, above which an unknown name is taken for a misspelling


def joint_draws(params: Mapping[str, Any], posterior: Any) -> dict[str, Draws]:
    """Returns the draws of each of `params` that the posterior has. Its other variables are ignored."""
    variables = _variables(posterior)
    offered = [str(name) for name in variables.keys()]  # noqa: SIM118 (not all of these iterate over their keys)
    missing = [name for name in params if name not in offered]
    if len(missing) == len(params):
        raise ModelError(f"posterior has {offered}, and params has {list(params)}: use the same names.")
    if isinstance(variables, dict):
        _refuse_misspellings([name for name in offered if name not in params], missing)

    # The draws are joint, so pandas Series must be paired by their index and not by position.
    columns = entries_in_one_order({name: variables[name] for name in params if name in offered})
    draws = {name: _flat_draws(name, column, _shape_of(params[name])) for name, column in columns.items()}
    if len({len(array) for array in draws.values()}) > 1:
        counts = ", ".join(f"{name} has {len(array)}" for name, array in draws.items())
        raise ModelError(f"posterior must hold equally many draws of each parameter, but {counts}.")
    return {name: Draws(array) for name, array in draws.items()}


def _variables(posterior: Any) -> Any:
    """Returns what holds a posterior's draws by name: a dict, a DataFrame or an xarray Dataset."""
    if isinstance(posterior, Fit):
        return {name: value.values for name, value in posterior.model.params.items() if isinstance(value, Draws)}
    if hasattr(posterior, "get_samples"):  # NumPyro's MCMC
        posterior = posterior.get_samples()
    elif hasattr(posterior, "posterior"):  # ArviZ's data
        posterior = posterior.posterior
    if not hasattr(posterior, "keys"):
        raise ModelError(
            f"posterior must be an ArviZ object with that group, or a dict of arrays; got {type(posterior).__name__}."
        )
    return posterior


def _refuse_misspellings(unused: list[str], missing: list[str]) -> None:
    """Raises if a variable that would be ignored is named nearly like a parameter that has no draws."""
    for name in unused:
        close = difflib.get_close_matches(name, missing, 1, _TYPO_SIMILARITY)
        if close:
            raise ModelError(f"posterior has {name!r}, which is not in params. Did you mean {close[0]!r}?")


def _shape_of(parameter: Any) -> tuple[int, ...]:
    """Returns the shape of one value of a parameter, whether it is known, has a prior or has draws."""
    if isinstance(parameter, Draws):
        return parameter.values.shape[1:]
    if values.is_distribution(parameter):
        return parameter.shape()
    return np.shape(parameter)


def _flat_draws(name: str, given: Any, shape: tuple[int, ...]) -> Array:
    """Returns a variable's draws with all chains on one first axis, which the parameter's `shape` follows."""
    draw_axes = [axis for axis in ("chain", "draw", "sample") if axis in getattr(given, "dims", ())]
    if draw_axes:  # xarray may hold its named axes in any order
        given = given.transpose(*draw_axes, ...)
    if hasattr(given, "to_numpy"):
        given = given.to_numpy()
    array = values.numbers(f"posterior[{name!r}]", given)
    leading = array.ndim - len(shape)
    if leading not in (1, 2) or array.shape[leading:] != shape or not array.size:
        raise ModelError(
            f"posterior[{name!r}] has shape {array.shape}: give draws, or chains and draws, "
            f"and then the parameter's shape {shape}."
        )
    return array.reshape(-1, *shape)
