"""The estimate of each error, from what is kept of each path."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import Array, divide, is_traced, namespace, root
from sdeprob._runtime.devices import sorted_rows
from sdeprob.accuracy.error_rules import geometric_tail, richardson_factor
from sdeprob.accuracy.solution import UNSEEN, Errors, ErrorSource, Shifts
from sdeprob.laws.empirical import graded_levels, paired_distance
from sdeprob.laws.joint import SCRAMBLES
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.laws.statistics import REPLICATE_ERROR_FLOOR, Sample
from sdeprob.laws.tails import SampleSummary
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.orders import has_exact_steps, has_order_two, may_have_order_two
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.solvers.monte_carlo import rare
from sdeprob.solvers.monte_carlo.saved import SavedPath

SAMPLING = ErrorSource("sampling", "paths", is_sampling=True)
RARE_EVENTS = ErrorSource("rare events", "paths")
TIME_STEP = ErrorSource("time step", "steps")
HORIZON_CUT = ErrorSource("horizon cut", "until")
ROUNDING = ErrorSource("rounding", advice="Rounding in float32 is too large for this model: leave precision out.")
_NEARLY_TWO = 1.7  # an observed order of convergence that counts as 2
_REPLICATE_CELLS = 512
_BIAS_CELLS = 48


class StepDistance(NamedTuple):
    """How far the coarse paths' law is from the fine paths' in one run, and what that and earlier runs show."""

    first_step: float
    distance: Array  # for each start
    is_second_order: bool

    @classmethod
    def after(
        cls, earlier: "StepDistance | None", problem: FullProblem, grid: TimeGrid, distance: Array
    ) -> "StepDistance":
        """The order is 2 if the model allows that, and at every start the distance has fallen as fast as it should."""
        first_step = float(grid.elapsed(1))
        if earlier is None or not may_have_order_two(problem):
            return cls(first_step, distance, False)
        if first_step == earlier.first_step:
            return cls(first_step, distance, earlier.is_second_order)
        ratio = first_step / earlier.first_step
        has_fallen = np.isfinite(earlier.distance) & (distance <= earlier.distance * ratio**_NEARLY_TWO)
        return cls(first_step, distance, bool(ratio < 1 and has_fallen.all()))


def replicates_of(draws: Array) -> Array | None:
    """Returns the means of cells of each scramble's sorted draws, with axes `[start, scramble, cell]`.

    It returns `None` if the scrambles have too few draws to show anything.
    """
    each = draws.shape[-1] // SCRAMBLES
    if each < 32:
        return None
    size = -(-each // _REPLICATE_CELLS)
    return by_scramble(draws[:, : each // size * size * SCRAMBLES]).reshape(len(draws), SCRAMBLES, -1, size).mean(-1)


def by_scramble(draws: Array) -> Array:
    """Returns each scramble's draws in order, with axes `[start, scramble, draw]`."""
    return sorted_rows(draws.reshape(len(draws), -1, SCRAMBLES).swapaxes(1, 2).copy())


def cell_means(ordered: Array) -> Array:
    """Returns the same replicates from what `by_scramble` gives, if that has a large power of two of draws."""
    return ordered.reshape(*ordered.shape[:2], _REPLICATE_CELLS, -1).mean(-1)


def sampling_error(law: QuantileFunction, sample: Sample, outline: SampleSummary) -> Array:
    """For independent draws this is 1.25 times their mean distance, and so it is for scrambles."""
    plain = law.sampling_distance(sample.count)
    beyond = outline.tails.excess.sum(-1)
    if sample.replicates is None:
        return relative(plain + beyond, outline.scale)
    apart = sample.replicates - sample.replicates[:, :1]
    scatter = 1.25 * abs(apart - apart.mean(1, keepdims=True)).mean((1, 2)) / (SCRAMBLES - 1) ** 0.5
    return relative(
        root(scatter**2 + (REPLICATE_ERROR_FLOOR * plain) ** 2) * (outline.spread > 0) + beyond, outline.scale
    )


def estimate_errors(
    problem: FullProblem,
    simulation: Simulation,
    law: QuantileFunction,
    sample: Sample,
    saved: SavedPath,
    stressed: rare.Stressed | None,
    is_default_scheme: bool,
    earlier: StepDistance | None = None,
) -> tuple[Errors, Callable[[], Shifts], StepDistance | None]:
    """Returns the errors, a function that gives their forms, and what the next run takes as `earlier`."""
    xp = namespace(law, saved)
    grid = simulation.grid
    outline = SampleSummary.of(law, sample.count)
    scale = outline.scale
    fine, coarse = saved.value[-1]
    others: dict[ErrorSource, Array] = {}
    factors: dict[ErrorSource, Array] = {}

    def distance_to(source: ErrorSource, other: Array) -> Array:
        is_sound = xp.isfinite(other).all(-1)
        others[source] = xp.where(is_sound[:, None], other, fine)
        return relative(xp.where(is_sound, paired_distance(fine, others[source]), xp.inf), scale)

    def bias() -> Shifts:
        found = {TIME_STEP: xp.zeros_like(law.low)[:, None]}
        found |= {
            source: (factors[source][:, None] * shifts(law, fine, other))[:, None] for source, other in others.items()
        }
        return found | {RARE_EVENTS: rare.as_shifts(law, 1.5 * missed + unreached[:, None] / 2)}

    errors = {SAMPLING: sampling_error(law, sample, outline)}
    is_concrete = not is_traced(saved)
    distance = xp.zeros_like(scale) if is_concrete and has_exact_steps(problem) else distance_to(TIME_STEP, coarse)
    found = StepDistance.after(earlier, problem, grid, distance) if is_concrete and is_default_scheme else None
    # The coarse path's distance equals the bias at order 1, which barriers have, and triples it at order 2.
    is_second_order = is_default_scheme and (has_order_two(problem) or (found is not None and found.is_second_order))
    factors[TIME_STEP] = xp.full_like(scale, richardson_factor(2 if is_second_order else 1))
    stepping = factors[TIME_STEP] * distance
    errors[TIME_STEP] = stepping + _unfollowed(problem, grid, saved)
    if problem.horizon is None:
        early, middle = saved.value[:2, 0]
        rest = (
            fading_power(saved, grid.elapsed(2 * simulation.save_pairs))[1]
            if problem.is_open_ended
            else geometric_tail(abs(fine - middle).mean(-1), abs(middle - early).mean(-1))
        )
        factors[HORIZON_CUT] = rest
        distance = distance_to(HORIZON_CUT, middle)
        extrapolated = xp.where(xp.isinf(distance), xp.inf, rest * distance)
        errors[HORIZON_CUT] = xp.maximum(extrapolated, _unsettled(problem, saved, scale))
    missed = rare.missed_tails(law, outline, sample.count, stressed)
    unreached = xp.maximum(rare.missed_endings(problem, saved, sample.count) - missed.sum(-1), 0)
    errors[RARE_EVENTS] = relative(missed.sum(-1) + unreached, scale)
    may_hide = rare.may_hide_outcomes(problem, saved, sample.count)
    errors[UNSEEN] = xp.where((outline.spread == 0) & may_hide, 1.0, 0.0)
    return errors, bias, found


def shifts(law: QuantileFunction, first: Array, second: Array) -> Array:
    """How far each cell moves from one sample to the other, averaged over enough draws to mean something."""
    xp = namespace(law, first)
    levels = graded_levels(_BIAS_CELLS)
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
    xp = namespace(saved)
    weight = saved.weight.mean(-1)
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


# MERGED:
# Paths that are cut before anything has happened to them have equal returns, which are no atom of the law.


_MOST_TIES = 32
_LASTING = 0.05  # the most of a tie that may still leave it, for it to count as an atom


def without_false_atoms(law: QuantileFunction, saved: SavedPath, rounding: float) -> QuantileFunction:
    """A tie that paths are still leaving gets the least width that a number can have."""
    heavy = (law.low == law.high) * law.mass * saved.value.shape[-1] > 1.5
    low = law.low.copy()
    if not heavy.any():
        return law
    for start in np.flatnonzero(heavy.any(-1) & (law.spread() > 0)):
        values = saved.value[:, 0, start]
        is_cut = saved.absorber[start] < 0
        for place in np.unique(law.low[start, heavy[start]])[:_MOST_TIES]:
            is_tied = np.isclose(values[-1], place, rtol=rounding, atol=0)
            if (members := np.flatnonzero(is_tied & is_cut)).size < max(is_tied.sum() / 2, 1):
                continue
            # Those that were with these paths at the two earlier saves, and have parted from them since.
            was_tied = np.isclose(values[:2], np.median(values[:2, members], -1, keepdims=True), rtol=1e-11, atol=0)
            earlier = (was_tied[0] & ~was_tied[1]).sum()
            later = (was_tied[1] & ~is_tied).sum()
            if later * geometric_tail(later, earlier + 1) > _LASTING * len(members):
                low[start, (law.low[start] == place) & (law.high[start] == place)] = np.nextafter(place, -np.inf)
    return law._replace(low=low)
