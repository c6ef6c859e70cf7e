"""Fitted models: for a new series, and for each observed one from its last row on."""

from typing import Any

import jax
import numpy as np

from sdeprob._runtime.labels import Labelled
from sdeprob.inference.posterior import Posterior
from sdeprob.inference.unknowns import BY_SERIES
from sdeprob.problem.priors import Draws
from sdeprob.problem.problem import coefficients_in


def fitted_model(model: Any, posterior: Posterior) -> Any:
    unknowns = posterior.peak.target.unknowns
    values = posterior.chains.params
    with jax.enable_x64(True):
        new = {
            name: unknowns.of_a_new_series(name, values, jax.random.key(at))
            for at, name in enumerate(unknowns.measured)
        }
    return model.with_draws({name: new.get(name, values[name]) for name in unknowns.priors})


def current_models(model: Any, posterior: Posterior) -> Any:
    if (series := getattr(posterior.peak.target.likelihood, "series", None)) is None:
        raise ValueError("A fit to exits has no last state: use fit.model.")
    layout = model._layout
    lasts = np.flatnonzero(np.roll(series.is_first, -1))
    models = {}
    is_timed = any(
        one.reads("t") for one in coefficients_in((series.problem.declared_drift, series.problem.noise, series.jumps))
    )

    def start(current_state: Any) -> Any:
        return Labelled(current_state, layout.labels) if layout.labels else layout.parts(current_state)

    for at, row in enumerate(lasts):
        is_hidden = series.is_hidden[:, row].any()
        owner = series.owners[row]
        values = {
            name: one[:, :: posterior.stride if is_hidden else 1] for name, one in posterior.chains.params.items()
        }
        values |= {name: values[BY_SERIES.format(name)][..., owner] for name in series.varying}
        values = {name: values[name] for name in series.problem.priors}
        values |= {"current_state": posterior.predicted.states[:, :, at]} if is_hidden else {}
        params = {name: Draws(one.reshape(-1, *one.shape[2:])) for name, one in values.items()}
        now = posterior.table.last_times[at] if is_timed else model.t0
        if model.horizon is not None and model.horizon < now:
            raise ValueError(
                f"The dynamics read t, so fit.current starts at t = {now:g}, and the horizon is {model.horizon:g}: "
                "fit a model with a later horizon, or none."
            )
        models[owner] = model.replace(x0=start if is_hidden else start(series.values[:, row]), t0=now, params=params)
    return (
        {posterior.table.series[owner]: one for owner, one in models.items()} if posterior.table.series else models[0]
    )
