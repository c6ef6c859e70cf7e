"""Draws as ArviZ data, on ArviZ 0.23 and 1.x alike."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sdeprob._runtime.arrays import middle_levels
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import QuantileFunction, equal_atoms
from sdeprob.laws.statistics import CVaR

_CHAINS = 4  # it divides the number of scrambles, to which paths are dealt in turn
_STRATA = 8192
_FEWEST_STRATA = 128
_MOST_NUMBERS = 2**24
_MOST_DRAWS = 2**17  # ArviZ's diagnostics get slow beyond this
_NO_BIAS = "No diagnostic of ArviZ's sees the solver's bias: read the attribute `error`."
PATHS = {
    "draws": "Simulated paths. The chains are independent replicas.",
    "diagnostics": "R-hat checks that the replicas agree. Effective sizes and MCSE are those of independent draws, "
    f"and so overstate the noise of Sobol points. {_NO_BIAS}",
}
STRATIFIED = {
    "draws": "Stratified: one for each slice of equal mass of a computed law, shuffled. They are no joint sample.",
    "diagnostics": f"One chain, with no sampling noise. R-hat, effective sizes and MCSE mean nothing. {_NO_BIAS}",
}
_GIVEN = {
    "draws": "As they were given, shuffled. They are not known to be independent.",
    "diagnostics": f"One chain. R-hat, effective sizes and MCSE mean nothing. {_NO_BIAS}",
}


def returns_to_arviz(estimate: Estimate, solver: Any, risk: CVaR) -> Any:
    by_draw = estimate.by_draw
    parts = estimate.parts
    axis = len(estimate.shape)
    dims, coords = start_axes(estimate.starts, estimate.names)
    attrs = {"solver": repr(solver), "error": float(estimate.reported_error.max())}
    attrs["converged"] = int(estimate.converged.all())
    columns = dict[str, Any]()
    params = {}
    draws, origin = _draws_of(estimate, solver)
    if parts:
        columns["parts"] = np.moveaxis(np.array([one.draws for one in parts.estimates]), 0, -2)
        coords["part"] = list(parts.names)
        draws = columns["parts"].sum(-2)
        origin = PATHS if estimate.sample else STRATIFIED
    if by_draw:
        laws = equal_atoms(by_draw.cells)
        attrs["returns_cvar"] = repr(risk)
        columns |= {"returns_mean": laws.mean(), "returns_cvar": risk._of(laws)}
        params = {name: values[(0,) * axis] for name, values in by_draw.params.items()}
        if origin is not PATHS:  # a weighted tail has no paths of its own
            draws = laws.quantile(np.random.default_rng(0).random((*laws.batch_shape, 1)))[..., 0]
            origin = PATHS
    columns = {"returns": draws, **columns}
    check_names(params, [*columns, *dims, *coords])
    variables = {name: (own_dims(name, values.ndim - 1), values) for name, values in params.items()}
    variables |= {name: (dims + ["part"] * (name == "parts"), np.moveaxis(one, -1, 0)) for name, one in columns.items()}
    count = min(_MOST_DRAWS, *(len(values) for _, values in variables.values()))
    return posterior({name: (own, one[:count]) for name, (own, one) in variables.items()}, coords, attrs, origin)


def stratified(law: QuantileFunction, count: int | None = None) -> np.ndarray:
    """The mean of each slice of equal mass, or the atom at its middle. Each law of a batch is in its own order."""
    count = count or int(np.clip(_MOST_NUMBERS // math.prod(law.batch_shape), _FEWEST_STRATA, _STRATA))
    centre = law.median()
    middles = law.for_each_law(middle_levels(count))
    means = centre[..., None] + count * np.diff(law.integral(law.for_each_law(np.linspace(0, 1, count + 1)), centre))
    below, above = (law.quantile(middles + side * 0.01 / count) for side in (-1, 1))
    return np.random.default_rng(0).permuted(np.where(below == above, below, means), axis=-1)


def _draws_of(estimate: Estimate, solver: Any) -> tuple[np.ndarray, dict[str, str]]:
    draws = estimate.draws
    sample = estimate.sample
    if draws is not None and sample and (sample.replicates is not None or getattr(solver, "_has_replicas", False)):
        return draws, PATHS
    if draws is not None and draws.shape[-1] <= _MOST_DRAWS:
        return draws, _GIVEN
    count = 0 if estimate.particles is None else estimate.particles.shape[-1]
    return stratified(estimate.law, count if count >= _FEWEST_STRATA else None), STRATIFIED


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
    variables: Mapping[str, tuple[list[str], np.ndarray]],
    coords: Mapping[str, Any],
    attrs: Mapping[str, Any],
    origin: dict[str, str],
) -> Any:
    """Draws are on each array's first axis. Only `PATHS` are dealt into several chains."""
    import xarray as xr

    count = len(next(iter(variables.values()))[1])
    chains = min(_CHAINS, count) if origin is PATHS else 1
    # Sorted particles, or Sobol points in their own order, would look like a chain that mixes badly.
    order = np.random.default_rng(0).permuted(np.arange(count // chains * chains).reshape(-1, chains).T, axis=1)
    dataset = xr.Dataset(
        {name: (["chain", "draw", *dims], draws[order]) for name, (dims, draws) in variables.items()},
        {"chain": np.arange(chains), "draw": np.arange(order.shape[1]), **coords},
        {"inference_library": "sdeprob", **attrs, **origin},
    )
    return wrapped({"posterior": dataset})


def wrapped(groups: Mapping[str, Any]) -> Any:
    """Datasets by group, in the container of the installed ArviZ."""
    import arviz as az
    import xarray as xr

    return az.InferenceData(**groups) if az.__version__.startswith("0.") else xr.DataTree.from_dict(groups)
