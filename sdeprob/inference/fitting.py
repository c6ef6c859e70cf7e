"""A fit to series: what it refuses, which likelihood it takes, and what it checks afterwards."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.errors import ModelError, SolverError
from sdeprob.inference.complete import AugmentedLikelihood, CompleteDataLikelihood
from sdeprob.inference.deterministic import OdeLikelihood
from sdeprob.inference.gaps import barrier_switches_in_a_gap, edges_of, inputs_by_piece, motion_timeline
from sdeprob.inference.grid_filter import GridFilter, squarings_for
from sdeprob.inference.impossible import check_states
from sdeprob.inference.inputs import ACTION, check_actions, input_shapes, with_open_inputs
from sdeprob.inference.kalman import KalmanFilter, is_linear
from sdeprob.inference.moments import diffusion_matrix
from sdeprob.inference.observations import Observations, observations
from sdeprob.inference.peak import (
    NoFiniteLikelihood,
    Peak,
    Target,
    compiled_potential,
    compiled_unadapted_potential,
    steps_needed,
)
from sdeprob.inference.posterior import ObservedData, Posterior
from sdeprob.inference.sampling import Chains, ChainSizes
from sdeprob.inference.series import (
    FIXED,
    FREE,
    NoiseLevel,
    ObservedSeries,
    SeriesLikelihood,
    noise_by_component,
    starts_at_a_plain_number,
)
from sdeprob.inference.shapes import WORST_SHAPE_ERROR, shape_error
from sdeprob.inference.unknowns import Unknowns, check_priors, varying_names
from sdeprob.problem.build import with_its_start
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.priors import supplied
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point
from sdeprob.simulation.backends import map_paths
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathMap
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.time_scales import rates_at

MOST_NUMBERS = 2**24  # the limit on the number of rows, times the square of the dimension
MOST_ON_A_GRID = 2**15  # rows for which the filter on a grid is used

_START_DRAWS = 4096  # of an uncertain start, from which its likely range is found
_START_LEVELS = (0.001, 0.999)  # the quantile levels that bound that range
_NOISELESS_STEP = 0.1  # stands in for the typical step of a hidden component that no noise drives directly

# These set the checks that follow sampling.
_WORST_SHIFT = 0.5  # of all log likelihood terms together, which bounds the posterior's in its standard deviations
_GRID_CHECK_DRAWS = 12  # of the posterior, at which the fixed grid is compared with the adaptive one


@dataclasses.dataclass
class FitRequest:
    """The arguments of `Model.fit` that describe the data. That method documents them."""

    states: Any
    times: Any
    time_unit: Any
    latent: str | int | Sequence[str | int] | None
    noise: Any
    by: str | None
    vary: str | Sequence[str]


def fit_series(
    model: Declaration,
    request: FitRequest,
    key_data: Array,
    sizes: ChainSizes,
    progress: bool | None,
) -> Posterior:
    """Does the work of `Model.fit`: it reads and checks the data, samples the posterior, and checks the result."""
    layout = model._layout
    latent = _latent_components(layout, request.latent)
    noise = noise_by_component(model, request.noise, latent)
    observed = observations(
        layout,
        request.states,
        request.times,
        request.time_unit,
        float(model.t0),
        latent,
        request.by,
        input_shapes(model),
    )
    if ACTION in observed.inputs.values:
        check_actions(model, "states", observed.inputs.values[ACTION], observed.inputs.row_names)
    problem, _ = with_open_inputs(model, observed.inputs.values)
    check_priors("fit", problem.priors)
    varying = varying_names(request.vary, problem.priors, len(observed.names))
    check_model("fit", problem)
    if problem.noise is None:
        _check_ode(problem, [level != 0 or component in latent for component, level in enumerate(noise)])
    rows = len(observed.times)
    if rows * layout.size**2 > MOST_NUMBERS:
        raise ValueError(f"states has {rows} rows, and the limit here is {MOST_NUMBERS // layout.size**2}: thin them.")

    retraced = partial(_likelihood_alone, model, observed, noise, varying)
    likelihood, observed = series_likelihood(model, observed, noise, varying)
    check_states(likelihood.series, observed)
    target = Target(likelihood, Unknowns.of(problem.priors, varying, len(observed.names), likelihood.hidden))
    try:
        data = _observed_data(observed, layout.names)
        posterior = Posterior.sampled(target, retraced, data, key_data, sizes, progress)
    except NoFiniteLikelihood as error:
        raise _no_finite_likelihood_error(observed, error.terms) from None
    posterior.warnings += _approximation_warnings(posterior, observed, key_data)
    return posterior


def _likelihood_alone(*arguments: Any) -> SeriesLikelihood:
    return series_likelihood(*arguments)[0]


def _latent_components(layout: Layout, latent: Any) -> list[int]:
    """Returns the sorted indices of the flat components that the argument `latent` names."""
    names = latent if isinstance(latent, list | tuple | set) else [latent]
    components: set[int] = set()
    for name in names:
        if name is not None:
            components.update(layout.components("latent", name))
    if len(components) == layout.size:
        raise ValueError("latent names every component, so nothing is observed: for a noisy measurement, give noise.")
    return sorted(components)


def _observed_data(observed: Observations, component_names: tuple[str, ...]) -> ObservedData:
    """Returns the data that a fit predicts: every row but the first of each series, without the latent components.

    A first row has no row before it from which to be predicted. The result serves ArviZ, the plots and `Fit.current`.
    """
    rows = np.flatnonzero(~observed.is_first)
    components = np.flatnonzero(~np.isnan(observed.states).all(0))
    coords = {"time": observed.labels[rows]}
    if observed.names:
        coords["series"] = np.array(observed.names)[observed.series[rows]]
    return ObservedData(
        name="states",
        dimension="row" if observed.names else "time",
        rows=rows,
        coords=coords,
        columns=tuple(component_names[component] for component in components),
        column_indices=components,
        values=observed.states[rows][:, components],
        series_names=observed.names,
        last_times=tuple(observed.times[np.roll(observed.is_first, -1)]),
        unpredicted=int((~np.isnan(observed.states[observed.is_first]).all(1)).sum()),
    )


# The choice of a likelihood.


def series_likelihood(
    model: Declaration,
    observed: Observations,
    noise: Sequence[NoiseLevel] = (),
    varying: tuple[str, ...] = (),
) -> tuple[SeriesLikelihood, Observations]:
    """Returns the simplest likelihood that suits the model and the data, and the rows that it uses.

    A value is hidden if it is missing or is measured with noise. The first of these that applies is taken:

    - `CompleteDataLikelihood`, if nothing is hidden.
    - `KalmanFilter`, if the model is linear and Gaussian.
    - `OdeLikelihood`, if it has no diffusion.
    - `GridFilter`, if no row hides more than one number, there is no absorber, the rows are not too many, and no first
      row lacks a value other than a latent one.
    - `AugmentedLikelihood`, which samples the hidden values along with the parameters.

    The Kalman filter uses a row with some values missing exactly. For other models such rows are dropped, if they are
    fewer than half and the rest need no sampling of hidden states.
    """
    series = ObservedSeries.of(model, observed, noise, varying)
    problem = series.problem
    has_an_empty_start = False
    if _is_tied_to_t0(model, series):
        longer = observed.from_their_beginnings()
        has_an_empty_start = len(longer.times) > len(observed.times)
        if has_an_empty_start:
            observed = longer
            series = ObservedSeries.of(model, observed, noise, varying)
    if not series.is_hidden.any():
        return CompleteDataLikelihood(series), observed
    if is_linear(series):
        return KalmanFilter(series), observed
    if problem.noise is None:
        return OdeLikelihood.of(series, _range_of_the_start(model, problem)), observed

    is_seen = np.asarray(series.is_seen)
    is_latent = is_seen.sum(1) == 0
    # A whole row has a value for every component that is not latent.
    is_whole_row = (~is_seen[~is_latent]).sum(0) == 0
    # The grid filter has no factor for surviving a boundary, which `AugmentedLikelihood` has.
    may_use_a_grid = not problem.absorbers and len(observed.times) <= MOST_ON_A_GRID
    # These components are hidden even in whole rows. With none the data are complete, and one suits the grid filter.
    always_hidden = int((is_latent | series.is_noisy).sum())
    whole_rows_need_no_sampling = always_hidden == 0 or (always_hidden == 1 and may_use_a_grid)
    # The call below sees only whole rows, for which the mean is 1, so it recurses no further.
    if whole_rows_need_no_sampling and 0.5 < is_whole_row.mean() < 1 and not has_an_empty_start:
        return series_likelihood(model, observed.only(is_whole_row), noise, varying)

    likely_starts = _range_of_the_start(model, problem)
    gaps = np.ptp(series.edges, axis=0)
    hides_one_number_at_most = series.is_hidden.sum(0).max() == 1
    # A value that is missing from a first row may have a flat prior, which would give the grid no range to cover.
    if hides_one_number_at_most and may_use_a_grid and is_whole_row[observed.is_first].all():
        squarings = squarings_for(rates_at(problem, np.asarray(series.values).T).drift, gaps.max())
        return GridFilter.of(dataclasses.replace(series, squarings=squarings), likely_starts), observed
    return AugmentedLikelihood.of(series, _typical_steps(series, observed.times[0], np.median(gaps))), observed


def _is_tied_to_t0(model: Declaration, series: ObservedSeries) -> bool:
    """Returns whether `x0` says something that holds at `t0` alone, and so cannot be moved to a later first row.

    A start that the parameters fix, such as a dose, does. So does any start of an ODE, which never forgets it.
    """
    if series.problem.noise is None:
        return not series.starts_as(FREE).all()
    return bool((series.starts_as(FIXED) & ~starts_at_a_plain_number(model)).any())


def _typical_steps(series: ObservedSeries, t: float, gap: float) -> Float[np.ndarray, " d"]:
    """Returns the size of a step over a gap, from the median state, of each component or of a positive one's log.

    It is only the unit of the coordinates in which `AugmentedLikelihood` samples hidden states. So a poor value slows
    the sampler, and does not change the posterior.
    """
    typical = np.median(series.values, axis=1)
    deviations = np.linalg.norm(diffusion_matrix(series.problem, Point(t, typical)), axis=1) * gap**0.5
    return np.where(deviations > 0, deviations, _NOISELESS_STEP) / np.where(series.is_positive, typical, 1)


def _range_of_the_start(model: Declaration, problem: FullProblem) -> Float[np.ndarray, "2 d"]:
    """Returns the lowest and the highest likely value of each component of a start that may be uncertain.

    The grid filter looks there for the hidden number in a series' first row. The range is that of draws with a fixed
    key, so it does not depend on the fit's seed.
    """
    start = np.asarray(model._layout.flatten("x0", model._start))
    noise = NoiseSource(np.zeros(2, np.uint32))
    draws = map_paths(PathMap(_drawn_start, with_its_start(model, problem), noise, start[:, None], _START_DRAWS))
    return np.quantile(draws, _START_LEVELS, axis=1)


def _drawn_start(problem: FullProblem, noise: NoiseSource, start: Array, index: Array, loops: Loops) -> Array:
    """Returns the start that the path with this index draws. Its signature is the one that `PathMap` asks for."""
    return noise.origin(problem, start, index).start


# What a fit refuses.


def check_model(method: str, problem: FullProblem) -> None:
    """Raises if the model has no likelihood, or has a part that the likelihood would ignore."""
    if problem.reads("accrued", "discount"):
        raise ModelError(f"{method} needs dynamics that depend on t and x alone, but policy reads accrued or discount.")
    dynamics_and_barriers = [problem.declared_drift, problem.noise, *(barrier.excess for barrier in problem.barriers)]
    if any(coefficient.reads("tracked") for coefficient in coefficients_in(dynamics_and_barriers)):
        raise ModelError(
            f"{method} needs dynamics and boundaries that depend on t and x alone, but they read a name in track."
        )
    if problem.layout.periods:
        raise ModelError(
            f"{method} cannot tell how often a Periodic component turned between observations: unwrap it with "
            "np.unwrap, fit the model without that boundary, and give the result to model.with_draws."
        )
    if problem.reflectors:
        raise _ignored_part_error("boundaries", "a Reflect pushes the state")
    # A barrier is an absorber that is watched all the time. Any other acts only on its dates.
    if len(problem.barriers) < len(problem.absorbers):
        raise _ignored_part_error("boundaries", "an Absorb ends paths on dates")
    if any(dated.update for dated in problem.dated):
        raise _ignored_part_error("events", "an At updates the state")


def _check_ode(problem: FullProblem, is_hidden: list[bool]) -> None:
    """Raises unless a model with no diffusion is an ODE, each component of which is latent or measured with noise."""
    if problem.jumps:
        raise ModelError("fit needs a diffusion beside jumps: give one, however small.")
    if not all(is_hidden):
        name = problem.layout.names[is_hidden.index(False)]
        raise ModelError(
            f"fit needs a diffusion, or noise= on every observed component: with neither, {name} has no likelihood."
        )
    if problem.absorbers:
        raise _ignored_part_error("boundaries", "an Absorb ends the one path of an ODE")


def _ignored_part_error(argument: str, what_it_does: str) -> ModelError:
    return ModelError(
        f"The likelihood would ignore that {what_it_does}. If that never happened in the data, fit "
        f"model.replace({argument}=[]), and give the result to model.with_draws."
    )


def _no_finite_likelihood_error(observed: Observations, terms: Float[np.ndarray, " row"]) -> SolverError:
    """Returns an error that names the first transition whose term is not finite, unless most of them fail.

    A few failures point to bad rows. If most rows fail, or none does, the model or the priors are the likelier cause.
    """
    failed = np.flatnonzero(~np.isfinite(terms) & ~observed.is_first)
    if not 0 < len(failed) <= max(len(terms) // 2, 2):
        return SolverError(
            "The likelihood is not finite at any draw from the priors. Check that noise reaches every component, "
            "that the states lie where the model can go, and that the priors allow only valid values."
        )

    return SolverError(
        f"The likelihood is not finite for the step of states from {observed.describe_state(failed[0] - 1)} to "
        f"{observed.describe_state(failed[0])}. The model cannot reach one of these, or has no noise there: mend that "
        "row, or make it NaN."
    )


# The checks after sampling.


def _approximation_warnings(posterior: Posterior, observed: Observations, key_data: Array) -> list[str]:
    """Returns a warning for each approximation of the likelihood that matters at a typical draw of the posterior."""
    peak = posterior.peak
    likelihood = peak.target.likelihood
    assert isinstance(likelihood, SeriesLikelihood)
    position = _typical_position(posterior.chains)
    params: dict[str, Any] = peak.target.unknowns.params(position)
    # The checks take one problem for all rows, so a parameter that varies gets its median over the series.
    for name in likelihood.series.varying:
        params[name] = np.median(params[name])
    series = supplied(likelihood.series, params)

    # `series.values` has only placeholders for missing values, so with these likelihoods the states are drawn.
    if isinstance(likelihood, GridFilter | OdeLikelihood | AugmentedLikelihood):
        states = posterior.predictions_at(position[None], last_states_only=False).states[0]
    else:
        states = series.values.T
    states = np.asarray(states)

    warnings = [
        _switch_warning(posterior, series.problem, observed, states, position),
        _barrier_warning(series.problem, observed, states),
        _transition_law_warning(peak, series, states, key_data),
    ]
    if isinstance(likelihood, GridFilter):
        warnings.append(_grid_warning(posterior, likelihood))
    return [warning for warning in warnings if warning]


def _typical_position(chains: Chains) -> Float[np.ndarray, " unknown"]:
    """Returns the draw whose posterior density is at the upper quartile of the draws'.

    The checks after sampling are made at this one draw, which stands for the whole posterior.
    """
    log_densities = chains.statistics["lp"].ravel()
    index = np.argsort(log_densities)[len(log_densities) * 3 // 4]
    return chains.positions.reshape(len(log_densities), -1)[index]


def _switch_warning(
    posterior: Posterior,
    fitted: FullProblem,
    observed: Observations,
    states: Float[np.ndarray, "row d"],
    position: Float[np.ndarray, " unknown"],
) -> str | None:
    """Warns if the gaps should be cut elsewhere under the fitted parameters, and the likelihood would then change.

    They were cut with typical values from the priors, and a fitted parameter may move a switch, which is a time at
    which a coefficient changes abruptly. If the switches cannot be located at all, the warning says that instead.
    """
    unresolved = motion_timeline(fitted, observed.times, states).warning
    if unresolved:
        return unresolved
    target = posterior.peak.target
    likelihood = target.likelihood
    assert isinstance(likelihood, SeriesLikelihood)
    edges = edges_of(fitted, observed, states)
    if np.array_equal(edges.T, likelihood.series.edges):
        return None

    series = dataclasses.replace(likelihood.series, edges=edges.T, piece_inputs=inputs_by_piece(observed, edges))
    recut = dataclasses.replace(likelihood, series=series)
    _, used_terms = compiled_potential(target, position, posterior.peak.steps)
    recut_target = target._replace(likelihood=recut)
    # Longer pieces may need more steps, and an error for want of those is no fault of the pieces that were used.
    steps = posterior.peak.steps
    if not likelihood.samples_states:
        steps = max(steps, steps_needed(recut_target, position)[0])
    _, recut_terms = compiled_potential(recut_target, position, steps)
    if np.linalg.norm(used_terms - recut_terms) < _WORST_SHIFT:
        return None
    return (
        "A fitted parameter moves a switch or a pulse within the gaps between observations, so the posterior "
        "is approximate. Fix that parameter, or centre its prior on this fit's value and fit again."
    )


def _barrier_warning(fitted: FullProblem, observed: Observations, states: Float[np.ndarray, "row d"]) -> str | None:
    """Warns if a boundary changes abruptly within a gap, since the chance of survival reads it only at the ends."""
    if fitted.barriers and barrier_switches_in_a_gap(fitted, observed, states):
        return (
            "An Absorb changes abruptly between two observations, and the likelihood ignores that. "
            "Fit model.replace(boundaries=[]) if no path came near it, and give the result to model.with_draws."
        )
    return None


def _transition_law_warning(
    peak: Peak, fitted: ObservedSeries, states: Float[np.ndarray, "row d"], key_data: Array
) -> str | None:
    """Warns if the moments of the transitions are not resolved, or if their laws differ from simulated ones."""
    if fitted.problem.noise is None:
        if peak.is_resolved:
            return None
        return "The ODE is too stiff or too fast to be solved over these gaps, so the posterior is approximate."
    if not peak.is_resolved:
        difference = "in its moments"
    elif (error := shape_error(fitted, states, peak.steps, key_data)) > WORST_SHAPE_ERROR:
        difference = f"by {error:.2g} of its spread"
    else:
        return None
    return (
        f"Over these gaps the model's transition law differs from the likelihood's {difference}, so the posterior is "
        "approximate. Use closer observations, or a coordinate in which the noise is more even."
    )


def _grid_warning(posterior: Posterior, likelihood: GridFilter) -> str | None:
    """Warns if the filter's fixed grid is too coarse, or if its error varies over the posterior."""
    if likelihood.has_too_few_nodes:
        return (
            "The hidden state moves too little in a step for the filter's grid, so the posterior may be wrong. "
            "Give x0 a distribution that is narrow, or keep fewer rows."
        )
    peak = posterior.peak
    errors = []
    # The draws would avoid a mode at which the grid fails, so the other modes are checked too.
    for position in [*posterior.some_positions(_GRID_CHECK_DRAWS), *(mode.position for mode in peak.modes[1:])]:
        on_the_fixed_grid, _ = compiled_potential(peak.target, position, peak.steps)
        on_the_adaptive_grid, _ = compiled_unadapted_potential(peak.target, position, peak.steps)
        errors.append(float(on_the_adaptive_grid) - float(on_the_fixed_grid))
    variation = np.std(errors)  # an error that is the same everywhere does not change the posterior
    if variation < _WORST_SHIFT:
        return None
    return (
        "The filter's grid does not hold the hidden state for all of the posterior, which is thus approximate: "
        f"the log likelihood errs by {variation:.2g}. Tighten the priors, above all those on that state's noise."
    )
