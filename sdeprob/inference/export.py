"""A posterior as ArviZ data."""

from typing import Any

import jax
import numpy as np
import xarray as xr

from sdeprob.inference.posterior import Posterior
from sdeprob.inference.unknowns import BY_SERIES
from sdeprob.laws import export


def posterior_to_arviz(posterior: Posterior, method: str) -> Any:
    table = posterior.table
    unknowns = posterior.peak.target.unknowns
    sampled = ["chain", "draw"]
    export.check_names(posterior.chains.params, ["series"] * bool(unknowns.measured))
    params, statistics = jax.tree.map(lambda array: array[:, :: posterior.stride], posterior.chains[:2])
    terms = posterior.predicted.terms[:, :, table.rows]
    draws = posterior.predicted.draws[:, :, table.rows][..., table.places]
    by_series = [BY_SERIES.format(name) for name in unknowns.measured]

    def variables(values: np.ndarray, dims: list[str]) -> dict[str, Any]:
        if table.endings:
            return {
                "time": (dims, values[..., 0]),
                "ending": (dims, np.array(table.endings)[values[..., 1].astype(int)]),
            }
        return {table.name: ([*dims, "component"], values) if values.shape[-1] > 1 else (dims, values[..., 0])}

    groups = {
        "posterior": {
            name: (sampled + (["series"] if name in by_series else export.own_dims(name, one.ndim - 2)), one)
            for name, one in params.items()
        },
        "sample_stats": {name: (sampled, values) for name, values in statistics.items()},
        "log_likelihood": {table.name: ([*sampled, table.dimension], terms)},
        "observed_data": variables(table.values, [table.dimension]),
        "posterior_predictive": variables(draws, [*sampled, table.dimension]),
    }
    if unknowns.hidden:
        del groups["log_likelihood"]
    axes = {"chain": np.arange(terms.shape[0]), "draw": np.arange(terms.shape[1]), "component": list(table.columns)}
    axes["series"] = list(table.series)
    datasets = {}
    for group, own in groups.items():
        dataset = xr.Dataset(own, attrs={"inference_library": "sdeprob", "method": method})
        along = {name: (table.dimension, one) for name, one in table.coords.items() if table.dimension in dataset.dims}
        datasets[group] = dataset.assign_coords({dim: axes[dim] for dim in axes if dim in dataset.dims} | along)
    return export.wrapped(datasets)
