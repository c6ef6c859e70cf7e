"""Draws as ArviZ data, on ArviZ 0.23 and 1.x alike."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sdeprob.laws.estimate import Estimate

_CHAINS = 4
_FRESH_DRAWS = 4000  # from a law that has none of its own
_MOST_DRAWS = 200_000  # ArviZ's diagnostics get slow beyond this


def returns_to_arviz(estimate: Estimate, solver: str) -> Any:
    draws = estimate.draws
    if estimate.particles is not None:  # in their sorted order they would look like a chain that has not mixed
        draws = np.random.default_rng(0).permuted(estimate.particles, axis=-1)
    elif draws is None or draws.shape[-1] < _CHAINS:
        draws = estimate.law.quantile(np.random.default_rng(0).random((*estimate.shape, _FRESH_DRAWS)))
    dims, coords = start_axes(estimate.starts, estimate.names)
    attrs = {
        "solver": solver,
        "error": float(estimate.error.max()),
        "converged": int(estimate.converged.all()),
    }
    return posterior({"returns": (dims, np.moveaxis(draws[..., :_MOST_DRAWS], -1, 0))}, coords, attrs)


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
    import arviz as az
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
    if az.__version__.startswith("0."):
        return az.InferenceData(posterior=dataset)
    return xr.DataTree.from_dict({"posterior": dataset})
