"""A posterior as ArviZ data."""

from typing import Any, TypeAlias

import jax
import numpy as np
import xarray as xr

from sdeprob._runtime.arrays import Array
from sdeprob.inference.posterior import ObservedData, Posterior
from sdeprob.inference.unknowns import BY_SERIES
from sdeprob.laws import export

_Variables: TypeAlias = dict[str, tuple[list[str], Array]]  # the names of the axes and the values of each, for xarray
_DRAW_AXES = ["chain", "draw"]


def posterior_to_arviz(posterior: Posterior, method: str, plates: export.Plates) -> Any:
    """Returns the groups that `Fit.to_arviz` describes, in the container of the installed ArviZ."""
    data = posterior.data
    is_hierarchical = bool(posterior.peak.target.unknowns.varying)
    export.check_names(posterior.chains.params, ["series"] if is_hierarchical else [], plates)
    groups = _groups(posterior, plates)

    chains, draws = posterior.predictions.terms.shape[:2]
    labels_by_axis = {
        "chain": np.arange(chains),
        "draw": np.arange(draws),
        "component": list(data.columns),
        "series": list(data.series_names),
    }
    datasets = {}
    for group, variables in groups.items():
        dataset = xr.Dataset(variables, attrs={"inference_library": "sdeprob", "method": method})
        # In `posterior`, a plate may have the name of one of the data's axes.
        own_axes = {plate for dims in plates.values() for plate in dims} if group == "posterior" else set()
        axes = set(dataset.dims) - own_axes
        coords: dict[str, Any] = {axis: labels for axis, labels in labels_by_axis.items() if axis in axes}
        if data.dimension in axes:
            coords |= {name: (data.dimension, values) for name, values in data.coords.items()}
        datasets[group] = dataset.assign_coords(coords)
    return export.wrapped(datasets)


def _groups(posterior: Posterior, plates: export.Plates) -> dict[str, _Variables]:
    """Returns the variables of each group, for those draws that have predictions."""
    data = posterior.data
    unknowns = posterior.peak.target.unknowns
    params, statistics = jax.tree.map(
        lambda array: array[:, :: posterior.stride], (posterior.chains.params, posterior.chains.statistics)
    )
    by_series = [BY_SERIES.format(name) for name in unknowns.varying]
    variables: _Variables = {}
    for name, draws in params.items():
        value_axes = ["series"] if name in by_series else export.dims_of(name, draws.ndim - 2, plates)
        variables[name] = ([*_DRAW_AXES, *value_axes], draws)

    draw_and_row_axes = [*_DRAW_AXES, data.dimension]
    terms = posterior.predictions.terms[:, :, data.rows]
    predicted = posterior.predictions.draws[:, :, data.rows][..., data.column_indices]
    groups: dict[str, _Variables] = {
        "posterior": variables,
        "sample_stats": {name: (_DRAW_AXES, values) for name, values in statistics.items()},
        "log_likelihood": {data.name: (draw_and_row_axes, terms)},
        "observed_data": _data_variables(data, data.values, [data.dimension]),
        "posterior_predictive": _data_variables(data, predicted, draw_and_row_axes),
    }
    if posterior.peak.target.likelihood.samples_states:
        del groups["log_likelihood"]  # its terms are those of the sampled states, and not of the data alone
    return groups


def _data_variables(data: ObservedData, values: Array, axes: list[str]) -> _Variables:
    """Returns observed or predicted data as variables. `values` has these axes, and then one for the columns."""
    # A fit to exits has two columns, the time and the index of the outcome, which is shown by its name.
    if data.endings:
        ending_names = np.array(data.endings)[values[..., 1].astype(int)]
        return {"time": (axes, values[..., 0]), "ending": (axes, ending_names)}
    if values.shape[-1] > 1:
        return {data.name: ([*axes, "component"], values)}
    return {data.name: (axes, values[..., 0])}
