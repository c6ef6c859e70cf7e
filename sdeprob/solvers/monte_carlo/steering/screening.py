"""Telling from a model and its ordinary paths whether a rare outcome could have been missed.

A search compiles a kernel of its own, so it is made only where this finds a reason.
"""

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import ndtri

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.caching import kept_with_first
from sdeprob._tracing.branches import Branch, Kind
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import Sample, may_lack_mean
from sdeprob.laws.tails import SampleSummary
from sdeprob.problem.branches import branches_of
from sdeprob.problem.priors import code_fingerprint, is_a_mixture
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.steering.inputs import random_coefficients
from sdeprob.simulation.steering.watching import watched_coefficients
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo.saved import SavedPath, shows_terminal_margins
from sdeprob.solvers.monte_carlo.sizing import span_of

RARE_SHARE = 0.01  # of the paths: a side or an ending that fewer reach is looked for
RARE_JUMPS = 0.05  # of one kind, that a path is expected to make

# This is the mean excess beyond all draws, in spreads, times their number. It is about 1 for a Gaussian law, 2 for an
# exponential one, and 10 for a lognormal one whose logarithm has the deviation 1.
_HEAVY_TAIL = 12

# The mean of `exp(a Z)` comes from `a` deviations out, although the rest of the return may hide that tail.
_STEEP_SLOPE = 1.5  # `a`, which is read between these two levels
_SLOPE_LEVELS = np.array([0.9, 0.999])


def jump_counts(problem: FullProblem, starts: Array, until: float | None) -> list[float]:
    """Returns about how many jumps of each kind count towards a path's return, at the rates of its start."""
    rates = rates_at(problem, starts)
    span = span_of(problem, until)
    lifetime = min(span, 1 / rates.discount) if rates.discount > 0 else span
    return [rate * lifetime for rate in rates.least_jumps]


@kept_with_first
def has_hidden_branches(problem: FullProblem, with_the_horizon: bool = True) -> bool:
    """Returns whether a coefficient has a branch, or a draw has categories or counts, some of which may be rare."""
    coefficients = watched_coefficients(problem)
    if not with_the_horizon:
        del coefficients["horizon"]
    return (
        any(branches_of(coefficient).listed for coefficient in coefficients.values())
        or any(draw.may_jump for draw in random_coefficients(problem))
        or problem.has_discrete_prior
        or any(map(is_a_mixture, problem.priors.values()))
        or bool(code_fingerprint(problem.priors))  # a user's own prior may be anything
    )


def may_have_missed(
    problem: FullProblem,
    starts: Array,
    until: float | None,
    saved: SavedPath,
    law: QuantileFunction,
    sample: Sample,
) -> Bool[np.ndarray, " start"]:
    """Returns, for each start, whether its ordinary paths leave a reason to search."""
    shows_margins = shows_terminal_margins(problem)
    has_rare_jumps = any(count < RARE_JUMPS for count in jump_counts(problem, starts, until))
    has_varying_rates = any(not jump.rate.is_constant for jump in problem.jumps)
    pays_for_pushes = any(not reflector.reward.is_zero for reflector in problem.reflectors)
    if has_hidden_branches(problem, not shows_margins) or has_rare_jumps or has_varying_rates or pays_for_pushes:
        return np.ones(len(starts), bool)

    summary = SampleSummary.of(law, sample.count)
    has_heavy_tail = summary.tails.excess.max(-1) * sample.count > _HEAVY_TAIL * summary.scale
    # With no horizon, so heavy a tail mostly comes from late times, and its mean is then truly infinite.
    is_suspect = has_heavy_tail & ~(may_lack_mean(law, sample) & (problem.horizon is None))
    is_suspect |= (_shares_of_endings(problem, saved) < RARE_SHARE).any(0)
    if shows_margins:
        assert problem.terminal is not None
        listed = branches_of(problem.terminal.draw).listed
        by_side = [branch for branch in listed for _ in range(branch.size)]
        for branch, margins in zip(by_side, np.asarray(saved.margins), strict=True):
            is_suspect |= _is_suspect_side(branch, margins, np.asarray(saved.absorber) < 0)
    return np.asarray(is_suspect)


def _is_suspect_side(
    branch: Branch, margins: Float[np.ndarray, "start path"], is_alive: Bool[np.ndarray, "start path"]
) -> Bool[np.ndarray, " start"]:
    """Returns whether the ordinary paths' margins leave a reason to search for one side of the terminal reward."""
    is_suspect = np.full(len(margins), branch.kind is Kind.DIRECTION)
    if branch.kind.has_threshold:
        is_suspect |= ((margins > 0) & is_alive).mean(-1) < RARE_SHARE
    if branch.is_logarithmic:
        lower, upper = np.quantile(margins, _SLOPE_LEVELS, -1, method="higher")
        with np.errstate(invalid="ignore"):
            is_suspect |= ~(upper - lower < _STEEP_SLOPE * np.diff(ndtri(_SLOPE_LEVELS)))
    return is_suspect


def _shares_of_endings(problem: FullProblem, saved: SavedPath) -> Float[np.ndarray, "ending start"]:
    """Returns the share of the paths that meet each named ending, and the horizon if that pays anything."""
    shares = np.zeros((len(problem.endings), len(saved.absorber)))
    for index, absorber in enumerate(problem.absorbers):
        shares[problem.endings.index(absorber.name)] += (saved.absorber == index).mean(-1)
    return shares if problem.terminal is None else np.vstack([shares, (saved.absorber < 0).mean(-1)])
