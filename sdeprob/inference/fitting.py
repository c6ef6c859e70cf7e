"""A fit to series: what it refuses, which likelihood it takes, and what it checks afterwards."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array, middle_levels
from sdeprob._runtime.compiling import jit
from sdeprob.errors import ModelError, SolverError
from sdeprob.inference import families
from sdeprob.inference.complete import Complete, Sampled
from sdeprob.inference.gaps import edges_of, hides_a_barrier, motion_timeline
from sdeprob.inference.kalman import Kalman, is_linear
from sdeprob.inference.likelihood import Likelihood
from sdeprob.inference.observations import Observations, observations
from sdeprob.inference.peak import Impossible, Target, evaluated, unadapted
from sdeprob.inference.posterior import Posterior, Table
from sdeprob.inference.quadrature import Quadrature, squarings_for
from sdeprob.inference.sampling import ChainSizes
from sdeprob.inference.series import Series, noise_by_component
from sdeprob.inference.unknowns import Unknowns, checked_priors
from sdeprob.pde.transitions import simulate_transitions
from sdeprob.problem.build import with_its_start
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.lookups import check_at
from sdeprob.problem.priors import supplied
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.tracing import Point
from sdeprob.simulation.backends import map_paths
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathMap
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.time_scales import rates_at

MOST_NUMBERS = 2**24  # observations, times the square of the dimension
MOST_ON_A_GRID = 2**15  # rows
_START_DRAWS = 4096
_WORST_SHIFT = 0.5  # of all terms together, which bounds that of the posterior in its standard deviations
_CHECKED = 8
_PATHS = 2048
_WORST_SHAPE = 0.12


@dataclasses.dataclass
class Request:
    """The arguments of `Model.fit` that describe the data."""

    states: Any
    times: Any
    time_unit: Any
    latent: Any
    noise: Any
    by: Any
    vary: Any


def fit_series(
    model: Declaration, problem: FullProblem, asked: Request, key_data: Array, sizes: ChainSizes, progress: bool | None
) -> Posterior:
    layout = model._layout
    named = asked.latent if isinstance(asked.latent, list | tuple | set) else [asked.latent]
    latent = sorted({place for name in named if name is not None for place in layout.components("latent", name)})
    if len(latent) == layout.size:
        raise ValueError("latent names every component, so nothing is observed: for a noisy measurement, give noise.")
    noise = noise_by_component(model, asked.noise, latent)
    seen = observations(layout, asked.states, asked.times, asked.time_unit, float(model.t0), latent, asked.by)
    varying = checked_priors("fit", problem.priors, asked.vary, len(seen.names))
    _check_model(problem)
    if (rows := len(seen.times)) * layout.size**2 > MOST_NUMBERS:
        raise ValueError(f"states has {rows} rows, and the limit here is {MOST_NUMBERS // layout.size**2}: thin them.")
    likelihood, seen = likelihood_of(model, problem, seen, noise, varying)
    _check_states(likelihood.series, seen)
    hidden = len(likelihood.places) if isinstance(likelihood, Sampled) else 0
    target = Target(likelihood, Unknowns.of(problem.priors, varying, len(seen.names), hidden))
    try:
        posterior = Posterior.of(target, _table(seen, layout.names), key_data, sizes, progress)
    except Impossible as error:
        raise _impossible(seen, error.args[0]) from None
    posterior.warnings += _approximations(posterior, seen, key_data)
    return posterior


def likelihood_of(
    model: Declaration,
    problem: FullProblem,
    seen: Observations,
    noise: Sequence[Any] = (),
    varying: tuple[str, ...] = (),
) -> tuple[Any, Observations]:
    """And the rows that it uses. A row with some values missing is a gap, unless a filter is needed anyway or exact."""
    series = Series.of(model, problem, seen, noise, varying)
    if not series.is_hidden.any():
        return Complete(series), seen
    if is_linear(series):
        return Kalman(series), seen
    is_latent = ~series.is_seen.any(1)
    is_whole = series.is_seen[~is_latent].all(0)
    always_hidden = int((is_latent | series.is_noisy).sum())
    may_use_a_grid = not problem.absorbers and len(seen.times) <= MOST_ON_A_GRID
    if not is_whole.all() and (always_hidden == 0 or (always_hidden == 1 and may_use_a_grid)) and is_whole.mean() > 0.5:
        return likelihood_of(model, problem, seen.only(is_whole), noise, varying)
    starts = _range_of_the_start(model, problem)
    own = np.ptp(series.edges, axis=0)
    if series.is_hidden.sum(0).max() == 1 and may_use_a_grid and is_whole[seen.is_first].all():
        squarings = squarings_for(rates_at(problem, series.values.T).drift, own.max())
        return Quadrature.of(dataclasses.replace(series, squarings=squarings), starts), seen
    typical = Point(seen.times[0], np.median(series.values, axis=1))
    step = np.linalg.norm(problem.noise.matrix(typical), axis=1) * np.median(own) ** 0.5  # type: ignore[union-attr]
    is_normal = np.array(series.families) == families.NORMAL
    return Sampled.of(series, np.where(step > 0, step, 0.1) / np.where(is_normal, 1, typical.x)), seen


def _range_of_the_start(model: Declaration, problem: FullProblem) -> np.ndarray:
    """Returns the lowest and the highest likely value of each component of a start that may be uncertain."""
    start = np.asarray(model._layout.flatten("x0", model._start))
    noise = NoiseSource(np.zeros(2, np.uint32))
    draws = map_paths(PathMap(_drawn_start, with_its_start(model, problem), noise, start[:, None], _START_DRAWS))
    return np.quantile(draws, [0.001, 0.999], axis=1)


def _drawn_start(problem: FullProblem, noise: NoiseSource, start: Array, index: Array, loops: Loops) -> Array:
    return noise.origin(problem, start, index, loops).start


def _table(seen: Observations, names: tuple[str, ...]) -> Table:
    rows = np.flatnonzero(~seen.is_first)
    places = np.flatnonzero(~np.isnan(seen.states).all(0))
    coords = {"time": seen.labels[rows]} | ({"series": np.array(seen.names)[seen.series[rows]]} if seen.names else {})
    columns = tuple(names[place] for place in places)
    return Table(
        "states",
        "row" if seen.names else "time",
        rows,
        coords,
        columns,
        places,
        seen.states[rows][:, places],
        seen.names,
        (),
        seen.times[np.roll(seen.is_first, -1)],
    )


def _check_model(problem: FullProblem) -> None:
    if problem.noise is None:
        raise ModelError("fit needs a diffusion: with no noise, the states have no likelihood.")
    if problem.reads("accrued", "discount"):
        raise ModelError("fit needs dynamics that depend on t and x alone, but policy reads accrued or discount.")
    watching = [problem.declared_drift, problem.noise, *(barrier.excess for barrier in problem.barriers)]
    if any(one.reads("tracked") for one in coefficients_in(watching)):
        raise ModelError(
            "fit needs dynamics and boundaries that depend on t and x alone, but they read a name in track."
        )
    if problem.layout.periods:
        raise ModelError(
            "fit cannot tell how often a Periodic component turned between observations: unwrap it with np.unwrap, "
            "fit the model without that boundary, and give the result to model.with_draws."
        )
    ignored = {
        ("boundaries", "a Reflect pushes the state"): problem.reflectors,
        ("boundaries", "an Absorb ends paths on dates"): len(problem.barriers) < len(problem.absorbers),
        ("events", "an At updates the state"): any(dated.update for dated in problem.dated),
    }
    for argument, what in (key for key, is_ignored in ignored.items() if is_ignored):
        raise ModelError(
            f"The likelihood would ignore that {what}. If that never happened in the data, fit "
            f"model.replace({argument}=[]), and give the result to model.with_draws."
        )


def _check_states(series: Series, seen: Observations) -> None:
    problem = series.problem
    is_exact = ~series.is_hidden
    for component in problem.nonnegative:
        for row in np.flatnonzero((seen.states[:, component] < 0) & is_exact[component])[:1]:
            raise ValueError(
                f"states puts {problem.layout.names[component]} below 0 at {seen.place(row)}, against nonnegative."
            )
    times, states = (one[1:] + 1e-9 * (one[:-1] - one[1:]) for one in (seen.times, series.values.T))
    for coefficient in coefficients_in((problem.declared_drift, problem.noise)):
        check_at(coefficient, problem, times, states)
    for absorber in problem.absorbers:
        excess = jax.vmap(lambda t, x, absorber=absorber: absorber.excess(Point(t, x)))(seen.times, series.values.T)
        for row in np.flatnonzero((np.asarray(excess) >= 0) & is_exact.all(0))[:1]:
            raise ValueError(
                f"states is on or beyond {absorber.name} at {seen.place(row)}, where paths end: keep the rows before."
            )


def _impossible(seen: Observations, terms: np.ndarray) -> SolverError:
    failed = np.flatnonzero(~np.isfinite(terms) & ~seen.is_first)
    if not 0 < len(failed) <= max(len(terms) // 2, 2):
        return SolverError(
            "The likelihood is not finite at any draw from the priors. Check that noise reaches every component, "
            "that the states lie where the model can go, and that the priors allow only valid values."
        )
    early, late = (
        f"{', '.join(f'{value:g}' for value in seen.states[row])} at {seen.place(row)} (row {row} of those used)"
        for row in (failed[0] - 1, failed[0])
    )
    return SolverError(
        f"The likelihood is not finite for the step of states from {early} to {late}. The model cannot reach one of "
        "these, or has no noise there: mend that row, or make it NaN."
    )


def _approximations(posterior: Posterior, seen: Observations, key_data: Array) -> list[str]:
    """Warnings, from checks at a draw of typical density."""
    peak = posterior.peak
    log_densities = posterior.chains.statistics["lp"]
    position = posterior.chains.positions[
        np.unravel_index(np.argsort(log_densities, None)[log_densities.size * 3 // 4], log_densities.shape)
    ]
    likelihood: Any = peak.target.likelihood
    params = {
        name: np.median(one) if name in likelihood.series.varying else one
        for name, one in peak.target.params(position).items()
    }
    series = supplied(likelihood.series, params)
    states = (
        series.values.T
        if isinstance(likelihood, Complete | Kalman) and not peak.target.unknowns.hidden
        else posterior.at(position[None], lasts_only=False).states[0]
    )
    warnings = _timing_warnings(posterior, series.problem, seen, states, position)
    if not peak.is_resolved or (miss := _shape_error(series, states, peak.steps, key_data)) > _WORST_SHAPE:
        size = f"by {miss:.2g} of its spread" if peak.is_resolved else "in its moments"
        warnings.append(
            f"Over these gaps the model's transition law differs from the likelihood's {size}, so the posterior is "
            "approximate. Use closer observations, or a coordinate in which the noise is more even."
        )
    if isinstance(likelihood, Quadrature) and (likelihood.needed or 0) > 1.25 * likelihood.count:
        warnings.append(
            "The hidden state moves too little in a step for the filter's grid, so the posterior may be wrong. "
            "Give x0 a distribution that is narrow, or keep fewer rows."
        )
    elif isinstance(likelihood, Quadrature):
        pairs = [
            [one(peak.target, at, peak.steps)[0] for one in (evaluated, unadapted)]
            for at in posterior.some_positions(12)
        ]
        if not (miss := np.diff(pairs).std()) < _WORST_SHIFT:
            warnings.append(
                "The filter's grid does not hold the hidden state for all of the posterior, which is thus approximate: "
                f"the log likelihood errs by {miss:.2g}. Tighten the priors, above all those on that state's noise."
            )
    return warnings


def _timing_warnings(
    posterior: Posterior, problem: FullProblem, seen: Observations, states: np.ndarray, position: np.ndarray
) -> list[str]:
    """The gaps were cut with typical values from the priors, and a fitted parameter may move a switch."""
    target = posterior.peak.target
    warnings = []
    likelihood: Any = target.likelihood
    if warning := motion_timeline(problem, seen.times, states).warning:
        warnings.append(warning)
    elif not np.array_equal(edges := edges_of(problem, seen.times, states, seen.is_first).T, likelihood.series.edges):
        other: Likelihood = dataclasses.replace(likelihood, series=dataclasses.replace(likelihood.series, edges=edges))
        used, exact = (
            evaluated(one, position, posterior.peak.steps)[1] for one in (target, target._replace(likelihood=other))
        )
        if not np.linalg.norm(used - exact) < _WORST_SHIFT:
            warnings.append(
                "A fitted parameter moves a switch or a pulse within the gaps between observations, so the posterior "
                "is approximate. Fix that parameter, or centre its prior on this fit's value and fit again."
            )
    if problem.barriers and hides_a_barrier(problem, seen.times, states):
        warnings.append(
            "An Absorb changes abruptly between two observations, and the likelihood ignores that. "
            "Fit model.replace(boundaries=[]) if no path came near it, and give the result to model.with_draws."
        )
    return warnings


def _shape_error(series: Series, states: np.ndarray, steps: int, key_data: Array) -> float:
    """The mean distance from normal of the residuals of simulated transitions."""
    problem = dataclasses.replace(series.problem.free_motion(), jumps=series.problem.jumps if series.jumps else ())
    later = np.flatnonzero(~series.is_first)
    chosen = later[np.unique(np.linspace(0, len(later) - 1, _CHECKED).astype(int))]
    misses = []
    normal = ndtri(middle_levels(_PATHS))[:, None]
    is_normal = np.array(series.families)[:, None] == families.NORMAL
    for row in chosen:
        ends = simulate_transitions(
            problem, states[row - 1, None], series.edges[[0, -1], row], _PATHS, 256, key_data
        ).ends[:, 0]
        ends = np.where(is_normal, ends, np.maximum(ends, 1e-12 * states.max(0)[:, None]))
        own = dataclasses.replace(series, values=ends, is_noisy=(False,) * len(ends))
        misses.append(
            abs(np.sort(_residuals(own, states[row - 1], series.edges[:, row], steps), axis=0) - normal).mean(0)
        )
    return float(np.mean(misses, 0).max() / abs(normal).mean())


@jit
def _residuals(series: Series, start: Array, edges: Array, steps: Array) -> Array:
    """Of its values, as ends of this one gap."""
    law = series.law(start, edges, steps)
    if series.jumps:
        return series.checks(
            law.map(lambda array: array[..., None] + np.zeros(_PATHS)), 0 * series.values, jax.random.key(0)
        )[1]
    return families.residuals(series.families, law.moments, series.values).T
