"""Correcting the mean and the variance at each start, by their residuals along paths from it.

`residual.py` shows that the error of the fitted mean `V` is `E ∫ D ρ dt`, so an estimate of that integral can be added
to it. That is Monte Carlo with `V` as a martingale control variate. Its noise is in proportion to the residual, and not
to the return's spread, so a few dozen paths do the work of tens of thousands. It pays most in many dimensions, where a
larger basis is costly and hardly helps the worst start.

The return less `V(X₀)` is the limit of `Yₜ = rewards so far + D V(Xₜ) - V(X₀)`, whose drift is `D ρ`. Its quadratic
variation is the source in the variance's equation, which has the residual `ρ₂`. So by Itô's formula for `Y²`, the
variance's error is `E ∫ (D² ρ₂ + 2 D ρ Y) dt`, less the square of the mean's error.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import divide, root
from sdeprob.accuracy.solution import Task
from sdeprob.laws.quantiles import relative
from sdeprob.solvers.bellman.generator.residual import (
    FittedMoments,
    distances_per_moment,
    likely_and_possible_errors,
    probe_count,
)
from sdeprob.solvers.bellman.generator.solution import GeneratorSolution
from sdeprob.solvers.bellman.generator.standardised import law_through
from sdeprob.solvers.bellman.nodes import visits, visits_at_random_times

_SCHEDULES = 16  # the sets of times in a round; each start has a path for each, which is enough to measure their noise
_VISITS_PER_PATH = 4  # more would add little, since the residuals along one path are correlated
VISITS_PER_START = _SCHEDULES * _VISITS_PER_PATH  # in the first round, at the least

_MOST_STARTS_PER_PROBE = 4  # with more starts than that, a larger basis is cheaper than paths from them all
_BATCH_PER_PROBE = 0.25  # where the starts are fewer than this share of the probes, each takes several paths at once
_MOST_COPIES = 16  # of a start in a batch
_ROUNDS = 4
_AIM = 0.6  # of the tolerance: a start whose error is below this gets no more paths
_STANDARD_ERRORS = 1.3  # that a correction is charged with, so that twice that covers 99% of its noise
_UNCORRECTED_SHARE = 0.1  # of a correction, for the bias of the paths' steps and what it leaves in the shape
_FIRST_KEY = 16  # is added to the task's key, beyond the numbers that the nodes and the probes add


class LawsAtStarts(NamedTuple):
    """The laws of a run, and two estimates of their errors, of which the larger counts."""

    quantiles: Float[np.ndarray, "start level"]
    halving_errors: Float[np.ndarray, "3 start"]
    residual_errors: Float[np.ndarray, " start"]


class _Measurements(NamedTuple):
    """What the paths show at each start.

    Attributes:
        changes: What to add to the mean and to the variance.
        error_without: The error of the moments as they were fitted, over the law's scale.
        error_with: Their error after those changes.
    """

    changes: Float[np.ndarray, "start 2"]
    error_without: Float[np.ndarray, " start"]
    error_with: Float[np.ndarray, " start"]


def can_correct(task: Task) -> bool:
    """Returns whether the moments of this task can be corrected.

    A field must hold at states from which no path was followed. At a reflecting wall, and within a step in time, the
    moments have further residuals that `FittedMoments` does not measure.
    """
    if task.extra_starts is not None or task.problem.is_timed or task.problem.reflectors:
        return False
    return len(task.starts) <= _MOST_STARTS_PER_PROBE * probe_count(task)


def corrected_laws(
    solution: GeneratorSolution,
    fitted: FittedMoments,
    task: Task,
    starts: Float[np.ndarray, "start d"],
    laws: LawsAtStarts,
) -> LawsAtStarts:
    """Returns the laws with the errors that their residuals show, and with corrected moments where that is better.

    Where the drift is stiff the residuals are large beside the error, so a correction may only add noise.
    """
    # Two levels may agree at one start by chance, and the shape has no residual that would show it.
    shape_errors = solution.shape_errors(starts)
    shape_errors = np.maximum(shape_errors, shape_errors.mean(1, keepdims=True))
    moments = np.asarray(fitted.basis.combined(starts, fitted.level.moments[0].T))
    with np.errstate(all="ignore"):  # a solve that has diverged shows as an error that is not finite
        measured = _measure(fitted, task, starts, moments, laws, shape_errors.sum(0))
        after_the_cut = _error_after_the_cut(solution, fitted, task, starts, laws)
        error_with = shape_errors.sum(0) + measured.error_with + after_the_cut
        # The choice favours estimates that are low by chance, so no start is believed to be better than a typical one.
        error_without = np.maximum(laws.halving_errors.sum(0), measured.error_without)
        error_without = np.maximum(error_without, np.median(error_without))
        is_corrected = error_with < error_without

        mean, variance = moments.T[..., None]
        mean_change, variance_change = measured.changes.T[..., None]
        stretch = root(1 + divide(variance_change, variance))
        quantiles = mean + mean_change + stretch * (laws.quantiles - mean)
    return LawsAtStarts(
        np.where(is_corrected[:, None], quantiles, laws.quantiles),
        np.where(is_corrected, shape_errors, laws.halving_errors),
        np.where(is_corrected, error_with, error_without),
    )


def _error_after_the_cut(
    solution: GeneratorSolution,
    fitted: FittedMoments,
    task: Task,
    starts: Float[np.ndarray, "start d"],
    laws: LawsAtStarts,
) -> Float[np.ndarray, " start"]:
    """Returns the part of the mean's error that lies beyond the time for which paths are followed.

    That is the discounted error where a path stops, as halving the basis shows it. It is slight unless the discount
    rate is far below its average there, or the return grows nearly as fast as it is discounted.
    """
    nodes = fitted.nodes
    key = np.asarray(task.key) + np.uint32(_FIRST_KEY - 1)
    seen = visits(fitted.model.problem, starts, nodes.rate, nodes.stiffness, key)
    finest, _, half_basis, _ = solution.levels
    changes = fitted.basis(seen.states[-1]) @ (finest.moments[0, 0] - half_basis.moments[0, 0])
    distances = np.where(seen.is_usable[-1], seen.discounts[-1] * np.abs(changes), 0)
    errors = relative(distances, np.asarray(law_through(laws.quantiles).scale()))
    # One path says little of its own start, so each takes at least the average.
    return np.maximum(errors, errors.mean())


def _measure(
    fitted: FittedMoments,
    task: Task,
    starts: Float[np.ndarray, "start d"],
    moments: Float[np.ndarray, "start 2"],
    laws: LawsAtStarts,
    shape_errors: Float[np.ndarray, " start"],
) -> _Measurements:
    """Follows paths from all the starts, and then further rounds of them from those whose errors they could lower."""
    law = law_through(laws.quantiles)
    scales = np.asarray(law.scale())
    units = distances_per_moment(law)
    changes = np.zeros((len(starts), 2))
    error_without, error_with = np.zeros((2, len(starts)))

    rows = np.arange(len(starts))
    by_path = np.zeros((len(starts), 0, 2))
    for round_number in range(_ROUNDS):
        latest = _one_round(fitted, task, starts[rows], moments[rows, 0], round_number)
        by_path = np.concatenate([by_path, latest], 1)
        of_mean, of_variance = np.moveaxis(by_path, -1, 0)
        of_variance = of_variance - of_mean * of_mean.mean(1, keepdims=True)
        # A path that misses by more than the whole variance has gone far out. That concerns only the law's far tail,
        # so it must not count as a stretch of the whole law.
        variances = np.abs(moments[rows, 1:])
        misses = np.stack([of_mean, of_variance.clip(-variances, variances)], -1)
        changes[rows] = misses.mean(1)
        distances = misses * units[rows, None]
        error_without[rows], possible = likely_and_possible_errors(distances, scales[rows])
        noise = _STANDARD_ERRORS * np.sqrt(distances.var(1, ddof=1).sum(1) / distances.shape[1])
        error_with[rows] = relative(noise + _UNCORRECTED_SHARE * np.hypot(*distances.mean(1).T), scales[rows])

        possible = np.maximum(possible, laws.halving_errors[:, rows].sum(0))
        least_error = np.minimum(shape_errors[rows] + error_with[rows], possible)
        goes_on = (least_error > _AIM * task.tol) & (shape_errors[rows] < task.tol)
        rows = rows[goes_on]
        by_path = by_path[goes_on]
        if not len(rows):
            break
    return _Measurements(changes, error_without, error_with)


def _one_round(
    fitted: FittedMoments,
    task: Task,
    starts: Float[np.ndarray, "start d"],
    means: Float[np.ndarray, " start"],
    round_number: int,
) -> Float[np.ndarray, "start path 2"]:
    """Returns each path's estimate of the two integrals above, for the mean and for the variance.

    The times of all the visits are stratified together, and each path takes some from early to late.
    """
    problem = fitted.model.problem
    copies = int(np.clip(_BATCH_PER_PROBE * probe_count(task) / len(starts), 1, _MOST_COPIES))
    key = np.asarray(task.key) + np.uint32(_FIRST_KEY + _SCHEDULES * round_number)
    rng = np.random.default_rng(key)
    strata = np.arange(VISITS_PER_START).reshape(_VISITS_PER_PATH, _SCHEDULES).T
    schedules = (strata + rng.random(strata.shape)) / VISITS_PER_START

    by_schedule = []
    for number, levels in enumerate(schedules):
        # A state's place in a table decides which draws stand for its jumps. Shuffling averages over those draws.
        order = rng.permutation(copies * len(starts))
        rows = order // copies
        seen, durations = visits_at_random_times(problem, starts[rows], fitted.nodes, levels, key + np.uint32(number))
        residuals, later_means = fitted.at_visits(float(problem.t0), starts[rows], seen)
        gains = np.where(seen.is_usable, seen.accrued + later_means - means[rows], 0)  # `Y`
        residuals[..., 1] += 2 * residuals[..., 0] * gains
        by_schedule.append(np.tensordot(durations, residuals, 1)[np.argsort(order)].reshape(len(starts), copies, 2))
    return np.concatenate(by_schedule, 1)
