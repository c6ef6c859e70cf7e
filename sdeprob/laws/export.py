"""Draws as ArviZ data, on ArviZ 0.23 and 1.x alike."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import equal_atoms
from sdeprob.laws.statistics import CVaR

_CHAINS = 4
_FRESH_DRAWS = 4000  # from a law that has none of its own
_MOST_DRAWS = 200_000  # ArviZ's diagnostics get slow beyond this


def returns_to_arviz(estimate: Estimate, solver: str, risk: CVaR) -> Any:
    rng, by_draw, axis = np.random.default_rng(0), estimate.by_draw, len(estimate.shape)
    draws = estimate.draws if estimate.particles is None else estimate.particles
    if draws is None or draws.shape[-1] < _CHAINS:
        draws = estimate.law.quantile(rng.random((*estimate.shape, _FRESH_DRAWS)))
    dims, coords = start_axes(estimate.starts, estimate.names)
    attrs = {
        "solver": solver,
        "error": float(estimate.reported_error.max()),
        "converged": int(estimate.converged.all()),
    }
    if by_draw is None:
        # Sorted particles, or Sobol points in their own order, would look like a chain that mixes badly.
        columns, params = {"returns": rng.permutation(draws[..., :_MOST_DRAWS], axis=-1)}, {}
    else:
        laws = equal_atoms(by_draw.cells)
        columns = {"returns": draws[..., : laws.batch_shape[-1]], "returns_mean": laws.mean()}
        columns["returns_cvar"], attrs["returns_cvar"] = risk._of(laws), repr(risk)
        params = {name: values[(0,) * axis] for name, values in by_draw.params.items()}
    check_names(params, [*columns, *dims, *coords])
    variables = {name: (own_dims(name, values.ndim - 1), values) for name, values in params.items()}
    return posterior(
        variables | {name: (dims, np.moveaxis(one, -1, 0)) for name, one in columns.items()}, coords, attrs
    )


def check_names(params: Mapping[str, Any], taken: list[str]) -> None:
    """Of two variables with one name, one would be lost."""
    axes = [dim for name, values in params.items() for dim in own_dims(name, values.ndim)]
    for name in params.keys() & {"chain", "draw", *taken, *axes}:
        raise ValueError(f"params has the key {name!r}, which ArviZ's data needs for itself: rename that parameter.")


def own_dims(name: str, count: int) -> list[str]:
    return [f"{name}_dim_{axis}" for axis in range(count)]


def start_axes(starts: np.ndarray, names: tuple[str, ...]) -> tuple[list[str], dict[str, Any]]:
    """Dimension names for a batch, and coordinates that hold its starts."""
    shape = starts.shape[:-1]
    dims = ["start"] if len(shape) == 1 else [f"start_{axis}" for axis in range(len(shape))]
    coords: dict[str, Any] = {dim: np.arange(size) for dim, size in zip(dims, shape, strict=True)}
    if len(shape) == 1 and len(names) == 1 and len(np.unique(starts)) == math.prod(shape):
        coords["start"] = starts[:, 0]
    elif shape:
        coords |= {f"start {name}": (dims, starts[..., index]) for index, name in enumerate(names)}
    return dims, coords


def posterior(
    variables: Mapping[str, tuple[list[str], np.ndarray]], coords: Mapping[str, Any], attrs: Mapping[str, Any]
) -> Any:
    """Independent draws, on each array's first axis, dealt into chains."""
    import xarray as xr

    count = len(next(iter(variables.values()))[1])
    chains = min(_CHAINS, count)
    length = count // chains
    dataset = xr.Dataset(
        {
            name: (
                ["chain", "draw", *dims],
                draws[: chains * length].reshape(chains, length, *draws.shape[1:]),
            )
            for name, (dims, draws) in variables.items()
        },
        {"chain": np.arange(chains), "draw": np.arange(length), **coords},
        {"inference_library": "sdeprob", **attrs},
    )
    return wrapped({"posterior": dataset})


def wrapped(groups: Mapping[str, Any]) -> Any:
    """Datasets by group, in the container of the installed ArviZ."""
    import arviz as az
    import xarray as xr

    return az.InferenceData(**groups) if az.__version__.startswith("0.") else xr.DataTree.from_dict(groups)
