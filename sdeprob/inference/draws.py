"""A posterior from any tool, as joint draws of a model's parameters."""

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np

from sdeprob._runtime.labels import entries_in_one_order
from sdeprob.errors import ModelError
from sdeprob.inference.fit import Fit
from sdeprob.problem import values
from sdeprob.problem.priors import Draws


def joint_draws(params: Mapping[str, Any], posterior: Any) -> dict[str, Draws]:
    """For each of `params` that the posterior has. Its other variables are ignored."""
    if isinstance(posterior, Fit):
        posterior = {name: one.values for name, one in posterior.model.params.items() if isinstance(one, Draws)}
    posterior = (
        posterior.get_samples() if hasattr(posterior, "get_samples") else getattr(posterior, "posterior", posterior)
    )
    if not hasattr(posterior, "keys"):
        raise ModelError(
            f"posterior must be an ArviZ object with that group, or a dict of arrays; got {type(posterior).__name__}."
        )
    offered = [str(name) for name in posterior.keys()]  # noqa: SIM118 (not all of these iterate over their keys)
    missing = [name for name in params if name not in offered]
    if len(missing) == len(params):
        raise ModelError(f"posterior has {offered}, and params has {list(params)}: use the same names.")
    for name in set(offered) - set(params) if isinstance(posterior, dict) else ():
        for meant in difflib.get_close_matches(name, missing, 1, 0.8):
            raise ModelError(f"posterior has {name!r}, which is not in params. Did you mean {meant!r}?")
    columns = entries_in_one_order({name: posterior[name] for name in params if name in offered})
    draws = {name: _flat(name, column, params[name]) for name, column in columns.items()}
    if len(set(map(len, draws.values()))) > 1:
        counts = ", ".join(f"{name} has {len(array)}" for name, array in draws.items())
        raise ModelError(f"posterior must hold equally many draws of each parameter, but {counts}.")
    return {name: Draws(array) for name, array in draws.items()}


def _flat(name: str, given: Any, declared: Any) -> np.ndarray:
    if sampled := [dim for dim in ("chain", "draw", "sample") if dim in getattr(given, "dims", ())]:
        given = given.transpose(*sampled, ...)
    array = values.numbers(f"posterior[{name!r}]", given.to_numpy() if hasattr(given, "to_numpy") else given)
    shape = (
        declared.values.shape[1:]
        if isinstance(declared, Draws)
        else declared.shape()
        if values.is_distribution(declared)
        else np.shape(declared)
    )
    leading = array.ndim - len(shape)
    if leading not in (1, 2) or array.shape[leading:] != shape or not array.size:
        raise ModelError(
            f"posterior[{name!r}] has shape {array.shape}: give draws, or chains and draws, "
            f"and then the parameter's shape {shape}."
        )
    return array.reshape(-1, *shape)
