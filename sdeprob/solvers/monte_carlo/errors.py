"""The estimate of each of a run's errors, from what is kept of its paths.

The sampling error comes from the scatter of independent scrambles of the Sobol points. A bias comes from a second
return of each path: that of its coarse path for the time step, and its own at an earlier time for the cut. Every error
is a W₁ distance over the law's scale, and there is one for each start. All of this can be traced.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayType, is_traced, namespace, root
from sdeprob._runtime.devices import sorted_rows
from sdeprob.accuracy.error_rules import richardson_factor
from sdeprob.accuracy.solution import UNSEEN, Errors, ErrorSource, Shifts
from sdeprob.laws.empirical import graded_levels, paired_distance
from sdeprob.laws.joint import SCRAMBLES
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.laws.statistics import REPLICATE_ERROR_FLOOR, Sample
from sdeprob.laws.tails import SampleSummary
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.orders import has_exact_steps, has_order_two, may_have_order_two
from sdeprob.simulation.scheme import Platen, Scheme
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.solvers.monte_carlo.horizon_cut import change_to_come, least_cut_error
from sdeprob.solvers.monte_carlo.missed_outcomes import may_hide_outcomes
from sdeprob.solvers.monte_carlo.saved import SavedPath

SAMPLING = ErrorSource("sampling", "paths", is_sampling=True)
TIME_STEP = ErrorSource("time step", "steps")
HORIZON_CUT = ErrorSource("horizon cut", "until")
ROUNDING = ErrorSource("rounding", advice="Rounding in float32 is too large for this model: leave precision out.")

FEWEST_IN_A_SCRAMBLE = 32  # draws; with fewer, the scatter of the scrambles shows nothing

_STANDARD_OVER_MEAN_DEVIATION = 1.25  # of a Gaussian, for which it is √(π / 2)
_NEARLY_TWO = 1.7  # an observed order of convergence that counts as 2
_REPLICATE_CELLS = 512  # the most cells in the law of one scramble
_BIAS_BANDS = 48  # of levels, over each of which the shifts of the draws are averaged
_NEARLY_ALL = 0.9  # of the paths


class StepDistance(NamedTuple):
    """How far the coarse paths' law is from the fine paths' in one run, and what that and earlier runs show.

    Attributes:
        first_step: The length of the run's first step.
        distance: The distance between the two laws, for each start.
        is_second_order: Whether the distance has been seen to fall as the square of the step.
    """

    first_step: float
    distance: Float[Array, " start"]
    is_second_order: bool

    @classmethod
    def after(
        cls, earlier: "StepDistance | None", problem: FullProblem, grid: TimeGrid, distance: Float[Array, " start"]
    ) -> "StepDistance":
        """Returns the record of a run that has this grid and this distance, and follows the `earlier` one.

        The order is 2 if the model allows that, and at every start the distance has fallen as fast as it then should.
        That is by the ratio of the steps to the power `_NEARLY_TWO`, so only a run with a shorter step can show it.
        """
        first_step = float(grid.elapsed(1))
        if earlier is None or not may_have_order_two(problem):
            return cls(first_step, distance, is_second_order=False)
        # A run with the same step, such as one that only adds paths, shows nothing new of the order.
        if first_step == earlier.first_step:
            return cls(first_step, distance, earlier.is_second_order)
        step_ratio = first_step / earlier.first_step
        # Any distance is below an infinite one, from coarse paths that overflowed, so such a fall shows no order.
        has_fallen = np.isfinite(earlier.distance) & (distance <= earlier.distance * step_ratio**_NEARLY_TWO)
        return cls(first_step, distance, is_second_order=bool(step_ratio < 1 and has_fallen.all()))


def replicates_of(draws: Float[Array, "start draw"]) -> Float[Array, "start scramble cell"] | None:
    """Returns the law of each scramble's draws, as the means of cells of equal mass, or `None` if they are too few.

    The last few draws are left out if they do not fill a cell.
    """
    per_scramble = draws.shape[-1] // SCRAMBLES
    if per_scramble < FEWEST_IN_A_SCRAMBLE:
        return None
    per_cell = -(-per_scramble // _REPLICATE_CELLS)
    cells = per_scramble // per_cell
    ordered = by_scramble(draws[:, : cells * per_cell * SCRAMBLES])
    return cell_means(ordered, cells)


def by_scramble(draws: Float[Array, "start draw"]) -> Float[Array, "start scramble rank"]:
    """Returns each scramble's draws in increasing order. Paths are dealt to the scrambles in turn."""
    return sorted_rows(draws.reshape(len(draws), -1, SCRAMBLES).swapaxes(1, 2).copy())


def cell_means(
    ordered: Float[Array, "start scramble rank"], cells: int = _REPLICATE_CELLS
) -> Float[Array, "start scramble cell"]:
    """Returns the means of so many equal runs of each scramble's sorted draws, whose number it must divide."""
    return ordered.reshape(*ordered.shape[:2], cells, -1).mean(-1)


def error_from_scrambles(mean_distance: ArrayType) -> ArrayType:
    """Returns the standard error of all the scrambles together, from the mean distance of one scramble from them.

    The distance is from the scrambles' own mean, so the divisor is `√(n - 1)` and not `√n`.
    """
    return _STANDARD_OVER_MEAN_DEVIATION * mean_distance / (SCRAMBLES - 1) ** 0.5


def sampling_error(law: QuantileFunction, sample: Sample, summary: SampleSummary) -> Float[Array, " start"]:
    """Returns the standard error of the law's quantiles, averaged over the levels, over the law's scale.

    It comes from the scatter of the scrambles, or if there are none, from the formula for independent draws. The
    extrapolated tails beyond all the draws are added to it, since no scatter of the draws can show those.
    """
    if_independent = law.sampling_distance(sample.count)
    beyond_draws = summary.tails.excess.sum(-1)
    if sample.replicates is None:
        return relative(if_independent + beyond_draws, summary.scale)
    # The axes are `(start, scramble, cell)`. Cells have equal masses, so their mean absolute difference is a W₁.
    offsets = sample.replicates - sample.replicates[:, :1]  # which keep their digits when the law lies far from 0
    deviations = offsets - offsets.mean(1, keepdims=True)
    scatter = error_from_scrambles(namespace(deviations).abs(deviations).mean((1, 2)))
    within_cells = REPLICATE_ERROR_FLOOR * if_independent
    # `within_cells` is the noise that averaging into cells hides from the scatter. A law with no spread has no sampling
    # error, and `UNSEEN` covers what it may have missed.
    error = root(scatter**2 + within_cells**2) * (summary.spread > 0)
    return relative(error + beyond_draws, summary.scale)


class _Bias(NamedTuple):
    """One bias, which is estimated by comparing the paths' returns with a second return of each.

    Attributes:
        error: Its size.
        other: The second returns, or `None` if they are known to equal the first.
        factor: The bias over the change from the first returns to the second.
    """

    error: Float[Array, " start"]
    other: Float[Array, "start path"] | None
    factor: Float[Array, " start"]

    def shifts(self, law: QuantileFunction, fine: Float[Array, "start path"]) -> Float[Array, "start 1 cell"]:
        """Returns how far it may have moved each cell of the law. `fine` has the first returns."""
        if self.other is None:
            return namespace(law).zeros_like(law.low)[:, None]
        return (self.factor[:, None] * quantile_shifts(law, fine, self.other))[:, None]


def estimate_errors(
    simulation: Simulation,
    scheme: Scheme,
    law: QuantileFunction,
    sample: Sample,
    saved: SavedPath,
    earlier: StepDistance | None = None,
) -> tuple[Errors, Callable[[], Shifts], StepDistance | None]:
    """Returns a run's errors, a function that gives the forms of its biases, and what the next run takes as `earlier`.

    The law and the sample are those of all the run's paths. `saved` has only those that have coarse paths.

    The *form* of a bias is how far it may have moved each cell of the law. It gives the error bar of one statistic,
    such as a quantile, and is computed only when it is asked for.
    """
    problem = simulation.problem
    xp = namespace(law, saved)
    summary = SampleSummary.of(law, sample.count)
    errors = {SAMPLING: sampling_error(law, sample, summary)}

    step_bias, step_distance = _step_bias(simulation, scheme, saved, summary.scale, earlier)
    biases = {TIME_STEP: step_bias}
    if problem.horizon is None:
        biases[HORIZON_CUT] = _cut_bias(simulation, saved, summary.scale)
    errors |= {source: bias.error for source, bias in biases.items()}

    is_suspect = (summary.spread == 0) & may_hide_outcomes(problem, saved, sample.count)
    # An error of 1, a whole scale, marks what could not be measured, so that the run does not count as converged.
    errors[UNSEEN] = xp.where(is_suspect, 1.0, 0.0)
    fine = saved.value[-1, 0]

    def shifts() -> Shifts:
        return {source: bias.shifts(law, fine) for source, bias in biases.items()}

    return errors, shifts, step_distance


def _step_bias(
    simulation: Simulation,
    scheme: Scheme,
    saved: SavedPath,
    scale: Float[Array, " start"],
    earlier: StepDistance | None,
) -> tuple[_Bias, StepDistance | None]:
    """Returns the bias of the time step, by Richardson's rule, and the record from which later runs judge its order.

    A bias `c hᵖ` at the step `h` puts the coarse paths' law at the distance `(2ᵖ - 1) c hᵖ` from the fine paths'. So at
    order 1, which barriers have, the bias is that distance. At order 2 it is a third of the distance, and half is
    counted to leave a margin. Only Platen's scheme is ever taken to have order 2, so other schemes leave no record.
    Nor does a traced run, whose distance has no value to compare.
    """
    problem = simulation.problem
    xp = namespace(saved.value, scale)
    fine, coarse = saved.value[-1]
    is_concrete = not is_traced(saved)
    other = None
    # A traced run simulates its coarse paths in any case, and so compares them.
    if is_concrete and has_exact_steps(problem):
        distance = xp.zeros_like(scale)
    else:
        other, distance = _compared(fine, coarse, scale)

    record = None
    is_second_order = False
    if isinstance(scheme, Platen):
        if is_concrete:
            record = StepDistance.after(earlier, problem, simulation.grid, distance)
        is_second_order = has_order_two(problem) or (record is not None and record.is_second_order)
    factor = xp.full_like(scale, richardson_factor(2 if is_second_order else 1))
    error = factor * distance + _early_crossing_error(simulation, saved)
    return _Bias(error, other, factor), record


def _early_crossing_error(simulation: Simulation, saved: SavedPath) -> Float[Array, " start"] | float:
    """Returns 1 where the return depends on the way to a barrier, and nearly all paths cross in their first two steps.

    The fine and the coarse paths then agree, although neither follows that way, so their distance misses the bias. The
    1 is a whole scale and no measurement. It makes the next run take shorter steps.
    """
    problem = simulation.problem
    if not (problem.barriers and (problem.tracks or problem.reward.follows_path)):
        return 0.0
    # Two fine steps are one coarse step. A path of length 0 ended at its start, and has no way to follow.
    crosses_early = (saved.elapsed > 0) & (saved.elapsed < simulation.grid.elapsed(2))
    return 1.0 * (crosses_early.mean(-1) > _NEARLY_ALL)


def _cut_bias(simulation: Simulation, saved: SavedPath, scale: Float[Array, " start"]) -> _Bias:
    """Returns the bias of cutting the paths, by extrapolating the change of the law over the last window of time."""
    # These are the fine paths' returns at the last two of the three save times (see `horizon_cut.py`).
    _, middle, last = saved.value[:, 0]
    factor = change_to_come(simulation, saved)
    other, distance = _compared(last, middle, scale)
    floor = least_cut_error(simulation.problem, saved, scale)
    xp = namespace(distance, factor, floor)
    # An infinite distance is kept out of the product, which would be NaN for a factor of 0.
    extrapolated = xp.where(xp.isinf(distance), xp.inf, factor * distance)
    return _Bias(xp.maximum(extrapolated, floor), other, factor)


def _compared(
    fine: Float[Array, "start path"], other: Float[Array, "start path"], scale: Float[Array, " start"]
) -> tuple[Float[Array, "start path"], Float[Array, " start"]]:
    """Returns the `other` returns of the same paths, and the relative distance of their law from that of the fine ones.

    At a start where any of them is not finite, the distance is infinite, and the fine returns take their place.
    """
    xp = namespace(fine, other)
    is_finite = xp.isfinite(other).all(-1)
    other = xp.where(is_finite[:, None], other, fine)
    distance = xp.where(is_finite, paired_distance(fine, other), xp.inf)
    return other, relative(distance, scale)


def quantile_shifts(
    law: QuantileFunction, first: Float[Array, "start draw"], second: Float[Array, "start draw"]
) -> Float[Array, "start cell"]:
    """Returns how far the quantiles move from the first sample to the second, at each cell of the law.

    Single order statistics are noisy, so the moves are averaged over bands of levels, and a cell gets that of its band.
    The two samples must have the same size, but may be smaller than the law's own.
    """
    xp = namespace(law, first)
    levels = graded_levels(_BIAS_BANDS)
    moves = sorted_rows(second) - sorted_rows(first)
    count = moves.shape[-1]
    # Draw `k` of the `n` holds the levels from `k / n` to `(k + 1) / n`. So for a level `u` that it holds, the integral
    # of the moves up to `u` is `(moves[0] + ... + moves[k] - (k + 1 - u n) moves[k]) / n`.
    rank = np.minimum((levels * count).astype(int), count - 1)
    integrals = (moves.cumsum(-1)[:, rank] + (levels * count - rank - 1) * moves[:, rank]) / count
    band_means = xp.diff(integrals) / np.diff(levels)
    cell_levels = law.edges[:, :-1] + law.mass / 2
    band = xp.clip(xp.searchsorted(levels, cell_levels) - 1, 0, _BIAS_BANDS - 1)
    return xp.take_along_axis(band_means, band, -1)
