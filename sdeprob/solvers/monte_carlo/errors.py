"""The estimate of each error, from what is kept of each path."""

from collections.abc import Callable

import numpy as np

from sdeprob.arrays import Array, divide, namespace, root
from sdeprob.laws.empirical import graded_levels, paired_distance
from sdeprob.laws.quantiles import QuantileFunction, equal_atoms, relative
from sdeprob.laws.statistics import UNRESOLVED, Sample
from sdeprob.laws.tails import tails_of
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.orders import has_order_two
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
    """`[start, scramble, cell]`, if each scramble has draws enough to show anything."""
    xp, each = namespace(draws), draws.shape[-1] // SCRAMBLES
    if each < 32:
        return None
    size = -(-each // _REPLICATE_CELLS)
    dealt = draws[:, : each // size * size * SCRAMBLES].reshape(len(draws), -1, SCRAMBLES).swapaxes(1, 2)
    return xp.sort(dealt.copy(), axis=-1).reshape(len(draws), SCRAMBLES, -1, size).mean(-1)


def sampling_error(law: QuantileFunction, sample: Sample) -> Array:
    """For independent draws this is 1.25 times their mean distance, and so it is for scrambles."""
    plain, beyond = law.sampling_distance(sample.count), tails_of(law, sample.count).excess.sum(-1)
    if sample.replicates is None:
        return relative(plain + beyond, law.scale())
    apart = sample.replicates - sample.replicates[:, :1]
    scatter = 1.25 * abs(apart - apart.mean(1, keepdims=True)).mean((1, 2)) / (SCRAMBLES - 1) ** 0.5
    return relative(root(scatter**2 + (UNRESOLVED * plain) ** 2) * (law.spread() > 0) + beyond, law.scale())


def estimate_errors(
    problem: FullProblem,
    simulation: Simulation,
    law: QuantileFunction,
    sample: Sample,
    saved: SavedPath,
    stressed: rare.Stressed | None,
    is_default_scheme: bool,
) -> tuple[Errors, Callable[[], Shifts]]:
    xp, scale, grid = namespace(law, saved), law.scale(), simulation.grid
    fine, coarse = saved.value[-1]
    others = {}

    def against(source: ErrorSource, other: Array, factor: Array) -> Array:
        is_sound = xp.isfinite(other).all(-1)
        others[source] = (xp.where(is_sound[:, None], other, fine), factor)
        return relative(xp.where(is_sound, factor * paired_distance(fine, others[source][0]), xp.inf), scale)

    def bias() -> Shifts:
        found = {source: (by[:, None] * shifts(law, fine, other))[:, None] for source, (other, by) in others.items()}
        return found | {RARE_EVENTS: rare.as_shifts(law, 1.5 * missed + unreached[:, None] / 2)}

    errors = {SAMPLING: sampling_error(law, sample)}
    # The coarse path's distance equals the bias at order 1, which barriers have, and triples it at order 2.
    share = 0.5 if is_default_scheme and has_order_two(problem) else 1.0
    errors[TIME_STEP] = against(TIME_STEP, coarse, xp.full_like(scale, share)) + _unfollowed(problem, grid, saved)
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
    missed = rare.missed_tails(law, sample.count, stressed)
    unreached = xp.maximum(rare.missed_endings(problem, saved, sample.count) - missed.sum(-1), 0)
    errors[RARE_EVENTS] = relative(missed.sum(-1) + unreached, scale)
    may_hide = rare.may_hide_outcomes(problem, saved, sample.count)
    errors[UNSEEN] = xp.where((law.spread() == 0) & may_hide, 1.0, 0.0)
    return errors, bias


def shifts(law: QuantileFunction, first: Array, second: Array) -> Array:
    """How far each cell moves from one sample to the other, averaged over enough draws to mean something."""
    xp, levels = namespace(law, first), graded_levels(_BIAS_CELLS)
    moves = equal_atoms(xp.sort(second, axis=-1) - xp.sort(first, axis=-1))
    totals = moves.integral(law.for_each_law(levels), xp.zeros(law.batch_shape))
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
