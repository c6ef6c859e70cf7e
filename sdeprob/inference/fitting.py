"""One fit: what it refuses, and what it checks afterwards."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import split_gelman_rubin
from scipy.special import ndtri

from sdeprob.arrays import Array, as_key, middle_levels
from sdeprob.compiled_code import make_room
from sdeprob.errors import ModelError
from sdeprob.grid.payouts import payout
from sdeprob.grid.transitions import simulate_transitions
from sdeprob.inference import sampling
from sdeprob.inference.gaps import gap_edges, hides_a_barrier, motion_timeline
from sdeprob.inference.likelihood import Likelihood
from sdeprob.inference.observations import Observations
from sdeprob.problem.lookups import check_at
from sdeprob.problem.priors import Draws
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.tracing import Point

MOST_NUMBERS = 2**24  # observations, times the square of the dimension
_WORST_R_HAT = 1.05
_WORST_SHIFT = 0.5  # of all residuals together, which bounds that of the posterior in its standard deviations
_CHECKED, _PATHS, _WORST_SHAPE = 8, 2048, 0.12


class Posterior(NamedTuple):
    chains: sampling.Chains
    data: Likelihood
    steps: int
    labels: np.ndarray
    warnings: list[str]


def fit_posterior(
    problem: FullProblem, observed: Observations, words: Array, sizes: tuple[int, int, int], progress: bool | None
) -> Posterior:
    """`sizes` are the numbers of chains, of warm-up draws and of kept draws."""
    _check_model(problem)
    _check_states(problem, observed)
    make_room((Likelihood, problem, observed.times), 60)
    data = Likelihood.of(problem, observed.times, observed.states)
    first, second = jax.random.split(as_key(words))
    peak = sampling.find_peak(data, first, observed.labels)
    chains = sampling.sample(data, peak, second, *sizes, progress)
    warnings = _mixing_warnings(chains)
    typical = {name: np.median(values, axis=(0, 1)) for name, values in chains.params.items()}
    warnings += _timing_warnings(data, typical, peak.steps)
    if not peak.is_resolved or (miss := _shape_error(data, typical, peak.steps, words)) > _WORST_SHAPE:
        size = f"by {miss:.2g} of its spread" if peak.is_resolved else "in its moments"
        warnings.append(
            f"Over these gaps the model's transition law differs from the likelihood's {size}, so the posterior is "
            "approximate. Use closer observations, or a coordinate in which the noise is more even."
        )
    return Posterior(chains, data, peak.steps, observed.labels, warnings)


def _check_model(problem: FullProblem) -> None:
    if not problem.priors:
        raise ModelError("fit estimates the params that are NumPyro distributions, and there are none: give priors.")
    for name, prior in problem.priors.items():
        if isinstance(prior, Draws) or prior.is_discrete:
            raise ModelError(
                f"params[{name!r}] is discrete, or a posterior's draws: give it a continuous prior, or fix it."
            )
    if problem.noise is None:
        raise ModelError("fit needs a diffusion: with no noise, the states have no likelihood.")
    if problem.reads("accrued", "discount"):
        raise ModelError("fit needs dynamics that depend on t and x alone, but policy reads accrued or discount.")
    watching = [problem.declared_drift, problem.noise, *(barrier.excess for barrier in problem.barriers)]
    if any(one.reads("tracked") for one in coefficients_in(watching)):
        raise ModelError(
            "fit needs dynamics and boundaries that depend on t and x alone, but they read a name in track."
        )
    sizes = [jump.size for jump in problem.jumps]
    if problem.layout.periods:
        raise ModelError(
            "fit cannot tell how often a Periodic component turned between observations: unwrap it with np.unwrap, "
            "fit the model without that boundary, and give the result to model.with_draws."
        )
    origin = np.zeros((1, problem.dimension))
    ignored = {
        ("jumps", "jumps move the state"): any(
            not size.draw.is_constant or payout(problem, size, 0.0, origin, 1).low.any() for size in sizes
        ),
        ("boundaries", "a Reflect pushes the state"): problem.reflectors,
        ("boundaries", "an Absorb ends paths on dates"): len(problem.barriers) < len(problem.absorbers),
        ("events", "an At updates the state"): any(dated.update for dated in problem.dated),
    }
    for argument, what in (key for key, is_ignored in ignored.items() if is_ignored):
        raise ModelError(
            f"The likelihood would ignore that {what}. If that never happened in the data, fit "
            f"model.replace({argument}=[]), and give the result to model.with_draws."
        )


def _check_states(problem: FullProblem, observed: Observations) -> None:
    if (rows := len(observed.times)) * problem.layout.size**2 > MOST_NUMBERS:
        most = MOST_NUMBERS // problem.layout.size**2
        raise ValueError(f"states has {rows} rows, and the limit in this dimension is {most}: thin them.")
    for component in problem.nonnegative:
        for label in observed.labels[observed.states[:, component] < 0][:1]:
            raise ValueError(f"states puts {problem.layout.names[component]} below 0 at {label}, against nonnegative.")
    times, states = (one[1:] + 1e-9 * (one[:-1] - one[1:]) for one in (observed.times, observed.states))
    for coefficient in coefficients_in((problem.declared_drift, problem.noise)):
        check_at(coefficient, problem, times, states)
    for absorber in problem.absorbers:
        excess = jax.vmap(lambda t, x, absorber=absorber: absorber.excess(Point(t, x)))(observed.times, observed.states)
        for label in observed.labels[np.asarray(excess) >= 0][:1]:
            raise ValueError(
                f"states is on or beyond {absorber.name} at {label}, where paths end: keep the rows before."
            )


def _mixing_warnings(chains: sampling.Chains) -> list[str]:
    warnings = []
    if count := chains.statistics["diverging"].sum():
        warnings.append(f"NUTS diverged in {count} draws, so the posterior may be biased: tighten the priors.")
    with np.errstate(all="ignore"):
        r_hats = {
            name: np.nan_to_num(split_gelman_rubin(values), nan=np.inf).max() for name, values in chains.params.items()
        }
    worst = max(r_hats, key=r_hats.__getitem__)
    if r_hats[worst] > _WORST_R_HAT:
        warnings.append(f"The chains disagree on {worst} (R-hat {r_hats[worst]:.2f}): raise warmup and draws.")
    return warnings


def _timing_warnings(data: Likelihood, params: dict[str, Any], steps: int) -> list[str]:
    """The gaps were cut with typical values from the priors, and a fitted parameter may move a switch."""
    problem, warnings = data.problem.given(params), []
    timeline = motion_timeline(problem, data.times, data.states)
    edges = gap_edges(timeline, data.times)
    if timeline.warning:
        warnings.append(timeline.warning)
    elif not np.array_equal(edges, data.edges):
        every, ends = np.arange(len(edges)), data.states[1:, None]
        used, exact = (
            _residuals(one, params, steps, every, ends) for one in (data, dataclasses.replace(data, edges=edges))
        )
        if not np.sqrt(((used - exact) ** 2).sum()) < _WORST_SHIFT:
            warnings.append(
                "A fitted parameter moves a switch or a pulse within the gaps between observations, so the posterior "
                "is approximate. Fix that parameter, or centre its prior on this fit's value and fit again."
            )
    if problem.barriers and hides_a_barrier(problem, data.times, data.states):
        warnings.append(
            "An Absorb changes abruptly between two observations, and the likelihood ignores that. "
            "Fit model.replace(boundaries=[]) if no path came near it, and give the result to model.with_draws."
        )
    return warnings


def _shape_error(data: Likelihood, params: dict[str, Any], steps: int, words: Array) -> float:
    """The mean distance from normal of the residuals of simulated transitions."""
    problem = data.problem.given(params).free_motion()
    chosen = np.unique(np.linspace(0, len(data.times) - 2, _CHECKED).astype(int))
    simulated = [
        simulate_transitions(problem, data.states[at, None], data.times[at : at + 2], _PATHS, 256, words)
        for at in chosen
    ]
    ends = np.array([one.ends[:, 0].T for one in simulated])
    ends = np.where(np.array(data.families) == "normal", ends, np.maximum(ends, 1e-12 * data.states.max(0)))
    residuals = np.sort(_residuals(data, params, steps, chosen, ends), axis=1)
    normal = ndtri(middle_levels(_PATHS))[:, None]
    return float(abs(residuals - normal).mean((0, 1)).max() / abs(normal).mean())


@jax.jit
def _residuals(data: Likelihood, params: dict[str, Array], steps: Array, chosen: Array, ends: Array) -> Array:
    moments = jax.tree.map(lambda array: array[chosen], data.moments(params, steps))
    return jax.vmap(jax.vmap(data.residual, (None, 0)))(moments, ends)
