"""The models that a fit gives: one for a new series, and one for each observed series from its last row on.

Their type is `Model`, which is written `Any` here because `Model`'s own module imports this one.
"""

from typing import Any

import jax
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.labels import Labelled
from sdeprob.inference.posterior import Posterior
from sdeprob.inference.series import ObservedSeries, SeriesLikelihood
from sdeprob.inference.unknowns import BY_SERIES
from sdeprob.problem.priors import Draws
from sdeprob.problem.problem import coefficients_in
from sdeprob.problem.programs import dims_of


def fitted_model(model: Any, posterior: Posterior) -> Any:
    """Returns the model with the posterior's draws. A parameter that varies gets the draws of a new series.

    A new series is one that is not in the data. Its value is drawn from the population that the fit found.
    """
    unknowns = posterior.peak.target.unknowns
    draws = {name: posterior.chains.params[name] for name in unknowns.priors}
    with jax.enable_x64(True):
        for seed, name in enumerate(unknowns.varying):
            draws[name] = unknowns.draws_for_a_new_series(name, posterior.chains.params, jax.random.key(seed))
    return model.with_draws(draws)


def current_models(model: Any, posterior: Posterior) -> Any:
    """Returns `Fit.current`: the model from the last row on, or for a panel a dict of those by series."""
    likelihood = posterior.peak.target.likelihood
    if not isinstance(likelihood, SeriesLikelihood):
        raise ValueError("A fit to exits has no last state: use fit.model.")
    series = likelihood.series
    # A row is the last of its series if the next row, or after the last row the very first, begins one.
    last_rows = np.flatnonzero(np.roll(series.is_first, -1))
    models = [_from_a_last_row(model, posterior, series, rank, row) for rank, row in enumerate(last_rows.tolist())]
    names = posterior.data.series_names
    if not names:
        return models[0]
    return {names[series.series_of_row[row]]: current for row, current in zip(last_rows, models, strict=True)}


def _from_a_last_row(model: Any, posterior: Posterior, series: ObservedSeries, rank: int, row: int) -> Any:
    """Returns the model that goes on from `row`, which is the last row of one series.

    `rank` counts only the series that have rows, and indexes the last states and times. It is below the series' own
    index, which the parameters use, if an earlier series lost all its rows to missing values.
    """
    layout = model._layout
    is_hidden = series.is_hidden[:, row].any()
    stride = posterior.stride if is_hidden else 1  # only so many of the draws come with a draw of the state

    # Draws have the axes `[chain, draw, ...]`, with the series next where there is a value for each. All are thinned
    # alike, so they stay joint when the first two axes are merged into one for `params` below.
    draws: dict[str, Array] = {}
    for name in series.problem.priors:
        if name in series.varying:
            draws[name] = posterior.chains.params[BY_SERIES.format(name)][:, ::stride, series.series_of_row[row]]
        else:
            draws[name] = posterior.chains.params[name][:, ::stride]

    def start(current_state: Array) -> Any:
        """Returns a flat state in the form of `x0`. As an `x0` itself, it reads the parameter `current_state`."""
        return Labelled(current_state, layout.labels) if layout.labels else layout.parts(current_state)

    # A hidden state becomes one more parameter with draws, so that each path takes it and the others from one draw.
    if is_hidden:
        draws["current_state"] = posterior.predictions.states[:, :, rank]
    x0 = start if is_hidden else start(series.values[:, row])
    # The parameters that the data set keep the values of the last row.
    params: dict[str, Any] = {
        name: values[..., row] for name, values in series.row_inputs.items() if name in model.params
    }
    for name, values in draws.items():
        params[name] = Draws(values.reshape(-1, *values.shape[2:]), dims_of(model.params.get(name)))

    # If the dynamics do not read `t`, keeping `t0` makes the horizon and the dates count from the last row.
    t0 = posterior.data.last_times[rank] if _motion_reads_time(series) else model.t0
    if model.horizon is not None and model.horizon < t0:
        raise ValueError(
            f"The dynamics read t, so fit.current starts at t = {t0:g}, and the horizon is {model.horizon:g}: "
            "fit a model with a later horizon, or none."
        )
    return model.replace(x0=x0, t0=t0, params=params)


def _motion_reads_time(series: ObservedSeries) -> bool:
    """Returns whether the drift, the diffusion or a jump reads `t`. Rewards and boundaries do not count."""
    motion = (series.problem.declared_drift, series.problem.noise, series.jumps)
    return any(coefficient.reads("t") for coefficient in coefficients_in(motion))
