"""The estimate of each error, from what is kept of each path."""

from collections.abc import Callable

import numpy as np

from sdeprob.arrays import Array, divide, is_traced, namespace, root
from sdeprob.devices import sorted_rows
from sdeprob.laws.empirical import graded_levels, paired_distance
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.laws.statistics import UNRESOLVED, Sample
from sdeprob.laws.tails import Outline
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.orders import has_exact_steps, has_order_two
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.solvers.monte_carlo import rare
from sdeprob.solvers.monte_carlo.planning import SCRAMBLES
from sdeprob.solvers.monte_carlo.saved import SavedPath
from sdeprob.solvers.solution import UNSEEN, Errors, ErrorSource, Shifts

SAMPLING, RARE_EVENTS = ErrorSource("sampling", "paths", is_sampling=True), ErrorSource("rare events", "paths")
TIME_STEP, HORIZON_CUT = ErrorSource("time step", "steps"), ErrorSource("horizon cut", "until")
ROUNDING = ErrorSource("rounding", advice="Rounding in float32 is too large for this model: leave precision out.")
SLOWEST_FADING = 0.98
_REPLICATE_CELLS, _BIAS_CELLS = 512, 48


def replicates_of(draws: Array) -> Array | None:
    """Returns the means of cells of each scramble's sorted draws, with axes `[start, scramble, cell]`.

    It returns `None` if the scrambles have too few draws to show anything.
    """
    each = draws.shape[-1] // SCRAMBLES
    if each < 32:
        return None
    size = -(-each // _REPLICATE_CELLS)
    return cell_means(by_scramble(draws[:, : each // size * size * SCRAMBLES]))


def by_scramble(draws: Array) -> Array:
    """Returns each scramble's draws in order, with axes `[start, scramble, draw]`."""
    return sorted_rows(draws.reshape(len(draws), -1, SCRAMBLES).swapaxes(1, 2).copy())


def cell_means(ordered: Array) -> Array:
    """Returns the replicates from what `by_scramble` gives."""
    size = -(-ordered.shape[-1] // _REPLICATE_CELLS)
    return ordered.reshape(*ordered.shape[:2], -1, size).mean(-1)


def sampling_error(law: QuantileFunction, sample: Sample, outline: Outline) -> Array:
    """For independent draws this is 1.25 times their mean distance, and so it is for scrambles."""
    plain = law.sampling_distance(sample.count)
    beyond = outline.tails.excess.sum(-1)
    if sample.replicates is None:
        return relative(plain + beyond, outline.scale)
    apart = sample.replicates - sample.replicates[:, :1]
    scatter = 1.25 * abs(apart - apart.mean(1, keepdims=True)).mean((1, 2)) / (SCRAMBLES - 1) ** 0.5
    return relative(root(scatter**2 + (UNRESOLVED * plain) ** 2) * (outline.spread > 0) + beyond, outline.scale)


def estimate_errors(
    problem: FullProblem,
    simulation: Simulation,
    law: QuantileFunction,
    sample: Sample,
    saved: SavedPath,
    stressed: rare.Stressed | None,
    is_default_scheme: bool,
) -> tuple[Errors, Callable[[], Shifts]]:
    xp = namespace(law, saved)
    grid = simulation.grid
    outline = Outline.of(law, sample.count)
    scale = outline.scale
    fine, coarse = saved.value[-1]
    others = {}

    def against(source: ErrorSource, other: Array, factor: Array) -> Array:
        is_sound = xp.isfinite(other).all(-1)
        others[source] = (xp.where(is_sound[:, None], other, fine), factor)
        return relative(xp.where(is_sound, factor * paired_distance(fine, others[source][0]), xp.inf), scale)

    def bias() -> Shifts:
        found = {source: (by[:, None] * shifts(law, fine, other))[:, None] for source, (other, by) in others.items()}
        found = {TIME_STEP: xp.zeros_like(law.low)[:, None]} | found
        return found | {RARE_EVENTS: rare.as_shifts(law, 1.5 * missed + unreached[:, None] / 2)}

    errors = {SAMPLING: sampling_error(law, sample, outline)}
    # The coarse path's distance equals the bias at order 1, which barriers have, and triples it at order 2.
    share = 0.5 if is_default_scheme and has_order_two(problem) else 1.0
    is_exact = has_exact_steps(problem) and not is_traced(saved)  # such paths have no coarse ones
    stepping = 0 * scale if is_exact else against(TIME_STEP, coarse, xp.full_like(scale, share))
    errors[TIME_STEP] = stepping + _unfollowed(problem, grid, saved)
    if problem.horizon is None:
        early, middle = saved.value[:2, 0]
        fading = xp.minimum(divide(abs(fine - middle).mean(-1), abs(middle - early).mean(-1), 1.0), SLOWEST_FADING)
        rest = (
            fading_power(saved, grid.elapsed(2 * simulation.save_pairs))[1]
            if problem.is_open_ended
            else fading / (1 - fading)
        )
        extrapolated = against(HORIZON_CUT, middle, rest)
        errors[HORIZON_CUT] = xp.maximum(extrapolated, _unsettled(problem, saved, scale))
    missed = rare.missed_tails(law, outline, sample.count, stressed)
    unreached = xp.maximum(rare.missed_endings(problem, saved, sample.count) - missed.sum(-1), 0)
    errors[RARE_EVENTS] = relative(missed.sum(-1) + unreached, scale)
    may_hide = rare.may_hide_outcomes(problem, saved, sample.count)
    errors[UNSEEN] = xp.where((outline.spread == 0) & may_hide, 1.0, 0.0)
    return errors, bias


def shifts(law: QuantileFunction, first: Array, second: Array) -> Array:
    """How far each cell moves from one sample to the other, averaged over enough draws to mean something."""
    xp, levels = namespace(law, first), graded_levels(_BIAS_CELLS)
    moves = sorted_rows(second) - sorted_rows(first)
    count = moves.shape[-1]
    # The integral of the moves up to each level takes whole draws, and then a part of the next one.
    whole = np.minimum((levels * count).astype(int), count - 1)
    totals = (moves.cumsum(-1)[:, whole] + (levels * count - whole - 1) * moves[:, whole]) / count
    cell = xp.clip(xp.searchsorted(levels, law.edges[:, :-1] + law.mass / 2) - 1, 0, _BIAS_CELLS - 1)
    return xp.take_along_axis(xp.diff(totals) / np.diff(levels), cell, -1)


def _unfollowed(problem: FullProblem, grid: TimeGrid, saved: SavedPath) -> Array:
    """1 where nearly all paths cross in their first steps. Fine and coarse then agree, and miss the way there."""
    if not (problem.barriers and (problem.tracks or problem.reward.follows_path)):
        return 0.0
    return 1.0 * (((saved.elapsed > 0) & (saved.elapsed < grid.elapsed(2))).mean(-1) > 0.9)


def _unsettled(problem: FullProblem, saved: SavedPath, scale: Array) -> Array:
    """A floor on the cut's error, for returns that are quiet now but may change later."""
    xp, weight = namespace(saved), saved.weight.mean(-1)
    floor = relative(saved.pending.mean(-1), scale)
    if not problem.has_constant_discount:
        floor = xp.maximum(floor, weight / 10)
    has_begun = problem.is_open_ended & (saved.value[-1, 0] != 0).any(-1)
    return xp.where((weight >= 0.9999) & ~has_begun, xp.inf, floor)


def fading_power(saved: SavedPath, times: Array) -> tuple[Array, Array]:
    """The power of `1 / t` at which returns change, and what then follows the cut, over the last window's change."""
    xp = namespace(saved, times)
    times = xp.maximum(times, 1e-3 * times[-1]) * np.array([1 - 2e-6, 1 - 1e-6, 1])
    earlier, later = abs(xp.diff(saved.value[:, 0], axis=0)).mean(-1) / xp.diff(times)[:, None]
    power = 2 * xp.log(xp.maximum(divide(later, earlier, 1.0 * (later > 0)), 1e-9)) / xp.log(times[0] / times[2])
    return power, (times[1] / times[2]) ** (power / 2) * times[2] / (times[2] - times[1]) / xp.maximum(power - 1, 0.05)
