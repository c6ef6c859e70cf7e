"""Draws as ArviZ data: an `InferenceData` on ArviZ 0.23, and a `DataTree` on 1.x."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, middle_levels
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import QuantileFunction, equal_atoms
from sdeprob.laws.statistics import CVaR

Plates: TypeAlias = Mapping[str, Sequence[str]]  # for some parameters, the plate of each axis, or "" if it has none

CHAINS = 4  # it divides the number of Sobol scrambles, to which paths are dealt in turn, so chains share no scramble
_MOST_STRATA = 8192  # for each law
_FEWEST_STRATA = 128  # for each law, however large its batch is
_MOST_STRATA_IN_BATCH = 2**24  # for all its laws together, which bounds their memory
_MOST_DRAWS = 2**17  # ArviZ's diagnostics get slow beyond this
_ATOM_MARGIN = 0.01  # of a stratum's mass: if the quantiles this far each side of its middle are equal, that is an atom

# Draws have one of three origins. Each is the attributes that tell the user what the draws and diagnostics mean.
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


def returns_to_arviz(estimate: Estimate, solver: object, risk: CVaR) -> Any:
    """Returns the data of `Returns.to_arviz`. With uncertain parameters, `risk` is computed for each of their draws.

    The variable `returns` is always there. A return that has parts adds `parts`. Uncertain parameters add their own
    draws, and `returns_mean` and `returns_cvar`, which describe the law of the return given each of those draws.
    """
    start_dims, coords = start_axes(estimate.starts, estimate.names)
    attrs = {
        "solver": repr(solver),
        "error": float(estimate.reported_error.max()),
        "converged": int(estimate.converged.all()),
    }
    draws, origin = _draws_and_origin(estimate, solver)
    outputs = {"returns": draws}  # each has the batch's axes first, and its draws on the last axis
    params = {}  # each has its draws on the first axis
    plates = {}

    if estimate.parts is not None:
        part_draws = np.moveaxis(np.array([part.draws for part in estimate.parts.estimates]), 0, -2)
        outputs["returns"] = part_draws.sum(-2)  # so each draw of the total is on the same path as its parts
        outputs["parts"] = part_draws
        coords["part"] = list(estimate.parts.names)
        origin = STRATIFIED if estimate.sample is None else PATHS

    if estimate.by_draw is not None:
        conditional_laws = equal_atoms(estimate.by_draw.cells)
        outputs["returns_mean"] = conditional_laws.mean()
        outputs["returns_cvar"] = risk._of(conditional_laws)
        attrs["returns_cvar"] = repr(risk)
        first_start = (0,) * len(estimate.shape)  # all starts share their draws of the parameters
        params = {name: values[first_start] for name, values in estimate.by_draw.params.items()}
        plates = dict(estimate.by_draw.plates)
        if origin is not PATHS:
            # A law with a weighted tail has no paths of its own, so one return is drawn from each conditional law.
            levels = np.random.default_rng(0).random((*conditional_laws.batch_shape, 1))
            outputs["returns"] = conditional_laws.quantile(levels)[..., 0]
            origin = PATHS

    check_names(params, [*outputs, *start_dims, *coords], plates)
    return posterior(_as_variables(params, plates, outputs, start_dims), coords, attrs, origin)


def _draws_and_origin(estimate: Estimate, solver: object) -> tuple[Float[Array, "*batch draw"], dict[str, str]]:
    """Returns the draws to export, and their origin: simulated paths, else draws as given, else stratified ones.

    Paths count as such only if they can be dealt into independent chains. A solver declares that by `_has_replicas`,
    which covers runs with too few paths to have `sample.replicates`. Other draws that exceed `_MOST_DRAWS` are replaced
    by stratified ones, which represent the whole law.
    """
    draws = estimate.draws
    sample = estimate.sample
    if draws is not None:
        if sample is not None and (sample.replicates is not None or getattr(solver, "_has_replicas", False)):
            return draws, PATHS
        if draws.shape[-1] <= _MOST_DRAWS:
            return draws, _GIVEN
    # With a stratum for each particle of a flow, the draws are the particles themselves.
    particle_count = 0 if estimate.particles is None else estimate.particles.shape[-1]
    strata = particle_count if particle_count >= _FEWEST_STRATA else None
    return stratified(estimate.law, strata), STRATIFIED


def _as_variables(
    params: Mapping[str, Array], plates: Plates, outputs: Mapping[str, Array], start_dims: list[str]
) -> dict[str, tuple[list[str], Array]]:
    """Returns the parameters and the outputs as `posterior` takes them, all cut to the same number of draws.

    A parameter comes with its draws on its first axis, and an output with its draws on its last.
    """
    variables = {name: (dims_of(name, draws.ndim - 1, plates), draws) for name, draws in params.items()}
    for name, draws in outputs.items():
        dims = [*start_dims, "part"] if name == "parts" else start_dims
        variables[name] = (dims, np.moveaxis(np.asarray(draws), -1, 0))
    count = min(_MOST_DRAWS, *(len(draws) for _, draws in variables.values()))
    return {name: (dims, draws[:count]) for name, (dims, draws) in variables.items()}


def stratified(law: QuantileFunction, count: int | None = None) -> Float[np.ndarray, "*batch draw"]:
    """Returns a draw for each of `count` strata of equal mass: the stratum's mean, or the atom at its middle if any.

    Each law of a batch is shuffled into its own order. With no `count`, there are as many as the batch's size allows.

    These stand in for a sample where a law has none, such as one from a grid. Strata's means keep the law's mean, and
    the exception for atoms keeps a discrete law's draws on its support.
    """
    if not count:
        count = int(np.clip(_MOST_STRATA_IN_BATCH // math.prod(law.batch_shape), _FEWEST_STRATA, _MOST_STRATA))
    centre = law.median()
    integrals = law.integral(law.for_each_law(np.linspace(0, 1, count + 1)), centre)
    means = centre[..., None] + count * np.diff(integrals)
    middles = law.for_each_law(middle_levels(count))
    just_below = law.quantile(middles - _ATOM_MARGIN / count)
    just_above = law.quantile(middles + _ATOM_MARGIN / count)
    draws = np.where(just_below == just_above, just_below, means)
    return np.random.default_rng(0).permuted(draws, axis=-1)


def check_names(params: Mapping[str, Array], taken: Sequence[str], plates: Plates) -> None:
    """Raises an error if a parameter has the name of a dimension or of another variable, since one would be lost."""
    reserved = {"chain", "draw", *taken}
    for plate in {plate for dims in plates.values() for plate in dims}:
        if plate in reserved:
            raise ValueError(f"params has the plate {plate!r}, which ArviZ's data needs for itself: rename that plate.")
    for name, values in params.items():
        # `values.ndim` counts the axis of draws too, so one more name is reserved than the data will use.
        reserved.update(dims_of(name, values.ndim, plates))
    for name in params:
        if name in reserved:
            raise ValueError(
                f"params has the key {name!r}, which ArviZ's data needs for itself: rename that parameter."
            )


def dims_of(name: str, count: int, plates: Plates) -> list[str]:
    """Returns the names of so many dimensions of a variable: those of its plates, and otherwise ArviZ's defaults."""
    plate_of_axis = dict(enumerate(plates.get(name, ())))
    return [plate_of_axis.get(axis) or f"{name}_dim_{axis}" for axis in range(count)]


def start_axes(starts: Float[Array, "*batch d"], names: tuple[str, ...]) -> tuple[list[str], dict[str, Any]]:
    """Returns the names of a batch's dimensions, and xarray coordinates that hold its starts.

    A list of distinct scalar starts is itself the coordinate `start`. Any other batch is indexed by position, and has
    a further coordinate for each component of the state, whose names are `names`.
    """
    shape = starts.shape[:-1]
    dims = ["start"] if len(shape) == 1 else [f"start_{axis}" for axis in range(len(shape))]
    coords: dict[str, Any] = {dim: np.arange(size) for dim, size in zip(dims, shape, strict=True)}
    is_list_of_scalars = len(shape) == 1 and len(names) == 1
    if is_list_of_scalars and len(np.unique(starts)) == len(starts):
        coords["start"] = starts[:, 0]
    elif shape:
        coords |= {f"start {name}": (dims, starts[..., component]) for component, name in enumerate(names)}
    return dims, coords


def posterior(
    variables: Mapping[str, tuple[Sequence[str], Array]],
    coords: Mapping[str, Any],
    attrs: Mapping[str, Any],
    origin: dict[str, str],
) -> Any:
    """Returns ArviZ data whose group `posterior` has these variables, with their draws shuffled within each chain.

    All variables must have the same number of draws. They are shuffled alike, so each draw stays a joint one. Chains
    must be equally long, so up to three of the last draws are dropped: 10 paths make 4 chains of 2.

    Args:
        variables: For each name, the names of the dimensions after the first, and an array with draws on the first.
        origin: The attributes that describe the draws. Only with `PATHS` itself are they dealt into several chains.
    """
    import xarray as xr

    _, first_draws = next(iter(variables.values()))
    count = len(first_draws)
    chains = min(CHAINS, count) if origin is PATHS else 1
    chain_length = count // chains
    dealt = np.arange(chain_length * chains).reshape(-1, chains).T  # draw `i` goes to the chain `i % chains`
    # Sorted particles, or Sobol points in their own order, would look like a chain that mixes badly.
    order = np.random.default_rng(0).permuted(dealt, axis=1)
    dataset = xr.Dataset(
        data_vars={name: (["chain", "draw", *dims], draws[order]) for name, (dims, draws) in variables.items()},
        coords={"chain": np.arange(chains), "draw": np.arange(chain_length), **coords},
        attrs={"inference_library": "sdeprob", **attrs, **origin},
    )
    return wrapped({"posterior": dataset})


def wrapped(groups: Mapping[str, Any]) -> Any:
    """Returns xarray datasets, which are given by the name of their group, in the container of the installed ArviZ."""
    import arviz as az
    import xarray as xr

    groups = {group: _without_slashes(dataset) for group, dataset in groups.items()}
    if az.__version__.startswith("0."):
        return az.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def _without_slashes(dataset: Any) -> Any:
    """Returns the dataset with `_` for each `/` in a name, which netCDF and a `DataTree` take for a path.

    A variable that is renamed keeps the user's own name as its `long_name`.
    """
    names = {*dataset.variables, *dataset.dims}
    for name in sorted(name for name in names if "/" in name):
        new_name = name.replace("/", "_")
        while new_name in names:
            new_name += "_"
        names.add(new_name)
        dataset = dataset.rename({name: new_name})
        if new_name in dataset.variables:
            dataset[new_name].attrs["long_name"] = name
    return dataset
