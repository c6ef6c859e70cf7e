"""Joining tails that were measured apart to the law of ordinary paths, with a bar at every level."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.error_rules import richardson_factor
from sdeprob.accuracy.solution import Shifts, Solution
from sdeprob.laws.measured_tails import MeasuredTails
from sdeprob.laws.quantiles import QuantileFunction, concatenated
from sdeprob.laws.statistics import STANDARD_ERRORS, Sample
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.orders import has_order_two
from sdeprob.solvers.monte_carlo.steering.sampler import REPLICAS, WeightedPaths
from sdeprob.solvers.monte_carlo.tail_histogram import TailCells, TailHistogram, WeightedOutcomes, knots_of, spliced

_WIDEST_GAPS = 32  # between neighbouring outcomes, that get knots at both ends


class Tail(NamedTuple):
    """One measured tail of one law. Its outcome is the return times the sign, so that the tail is an upper one.

    Attributes:
        at: The outcome from which it replaces the ordinary paths' law.
        chances: The chance of exceeding each of some outcomes from there on, which falls.
        noise: The standard error of each.
        bias: The estimated bias of each.
    """

    sign: int
    at: float
    cells: TailCells
    chances: Float[np.ndarray, " knot"]
    noise: Float[np.ndarray, " knot"]
    bias: Float[np.ndarray, " knot"]

    def joined_to(self, law: QuantileFunction) -> QuantileFunction:
        """Returns the single law with this tail in place of its own."""
        if self.sign > 0:
            return spliced(law, self.at, *self.cells)
        return spliced(law.negated(), self.at, *self.cells).negated()

    def bars_on(
        self, edges: Float[np.ndarray, " edge"], bars: Float[np.ndarray, " knot"]
    ) -> Float[np.ndarray, " edge"]:
        """Returns these bars of its chances at the edges of a law that it has been joined to."""
        chances = 1 - edges if self.sign > 0 else edges
        inside = chances <= self.chances[0] * (1 + 1e-2)  # the other tail may have scaled the chances a little
        return np.interp(chances, np.r_[0, self.chances[::-1]], np.r_[0, bars[::-1]]) * inside


def measured_tail(
    problem: FullProblem,
    paths: WeightedPaths,
    outcomes: Sequence[np.ndarray],
    sign: int,
    first: float,
    ordinary_paths: int,
    threshold: float | None = None,
) -> Tail | None:
    """Returns the tail that steered paths give beyond the outcome `first`, or `None` if none of them is there.

    Args:
        outcomes: Those of the fine paths, of the coarse ones, and of the fine ones at an early cut.
        ordinary_paths: The number of those that give the body. The tail begins where it makes the error least.
        threshold: An outcome whose chance must be exact. The tail begins no later.
    """
    levels = [np.nan_to_num(level, nan=-np.inf, posinf=-np.inf, neginf=-np.inf) for level in outcomes]
    if not (levels[0] > first).any():
        return None
    replicas = [_replica(levels, paths.weights, slice(number, None, REPLICAS), first) for number in range(REPLICAS)]
    knots = knots_of(replicas, first, first if threshold is None else threshold)
    knots = np.union1d(knots, _ends_of_gaps(levels[0], paths.weights, first))
    histogram = TailHistogram.joined([TailHistogram.of(replica, knots) for replica in replicas])

    # The axes are `(replica, level, knot)`.
    above = histogram.masses[..., ::-1].cumsum(-1)[..., ::-1]
    chances, noise = mean_and_error(above[:, 0])
    step_change, step_noise = mean_and_error(above[:, 1] - above[:, 0])
    step_factor = richardson_factor(2 if has_order_two(problem) else 1)
    # The part of the change that noise explains is mended by more paths, and not by more steps.
    bias = step_factor * np.maximum(np.abs(step_change) - 2 * step_noise, 0)
    noise = noise + step_factor * np.minimum(np.abs(step_change), 2 * step_noise) / STANDARD_ERRORS
    if problem.is_open_ended:  # with a discount, the cut is so late that nothing is left
        bias += np.abs(above[:, 2].mean(0) - chances) / 2
    # A path that failed could have had any outcome.
    bias += np.minimum((paths.weights * np.isnan(paths.fine.value)).mean(), chances)

    begin = _best_beginning(knots, chances, noise, ordinary_paths)
    if threshold is not None:
        begin = min(begin, int(np.searchsorted(knots, threshold)))
    masses, sums, least, most = (array[..., begin:] for array in histogram[:-1])
    histogram = TailHistogram(masses, sums, least, most, histogram.chance_by_stage)
    return Tail(sign, knots[begin], histogram.cells(knots[begin:]), chances[begin:], noise[begin:], bias[begin:])


def mean_and_error(by_replica: Float[np.ndarray, "replica knot"]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean over the replicas, and its standard error, widened as for Student's t."""
    count = len(by_replica)
    return by_replica.mean(0), by_replica.std(0, ddof=1) / count**0.5 * (1 + 3 / count)


def _replica(levels: list[np.ndarray], weights: np.ndarray, paths: slice, first: float) -> WeightedOutcomes:
    own_weights = weights[paths] / len(weights[paths])
    in_tail = [level[paths] > first for level in levels]
    outcomes = [level[paths][kept] for level, kept in zip(levels, in_tail, strict=True)]
    return WeightedOutcomes(outcomes, [own_weights[kept] for kept in in_tail], np.zeros(0))


def _ends_of_gaps(outcomes: np.ndarray, weights: np.ndarray, first: float) -> np.ndarray:
    """Returns knots at both ends of the gaps that matter most to the mean, so that no cell spreads over one."""
    in_tail = outcomes > first
    order = np.argsort(outcomes[in_tail])
    ordered = np.r_[first, outcomes[in_tail][order]]
    chances = weights[in_tail][order][::-1].cumsum()[::-1]
    areas = np.diff(ordered) * chances
    widest = np.argsort(-areas)[: min(_WIDEST_GAPS, np.count_nonzero(areas))]
    return np.r_[ordered[widest], np.nextafter(ordered[widest + 1], -np.inf)]


def _best_beginning(knots: np.ndarray, chances: np.ndarray, noise: np.ndarray, ordinary_paths: int) -> int:
    """Returns the index of the knot from which the tail should replace the ordinary paths' law.

    The error of a law is the integral of that of its CDF. Beyond the chosen knot that is the tail's noise. Before it,
    ordinary paths give the mass up to the knot, and the tail gives the rest.
    """
    widths = np.diff(knots, append=knots[-1])
    is_before = np.arange(len(knots)) < np.arange(len(knots))[:, None]  # the axes are `(chosen, knot)`
    from_ordinary = np.sqrt(np.maximum(chances - chances[:, None], 0) / ordinary_paths + noise[:, None] ** 2)
    errors = np.where(is_before, from_ordinary, noise) @ widths
    # The body ends where its paths do, so that its own errors hold no outcome that they have not met.
    return int(np.where(chances * ordinary_paths >= 1, errors, np.inf).argmin())


def law_with(law: QuantileFunction, tails: Sequence[Tail]) -> QuantileFunction:
    """Returns the single law with these tails in place of its own."""
    for tail in tails:
        law = tail.joined_to(law)
    return law


def bars_of(
    law: QuantileFunction, tails: Sequence[Tail], *, noise: float = STANDARD_ERRORS, bias: float = 1.0
) -> MeasuredTails:
    """Returns the bars of a single law that has these tails, with so many times their noise and their bias."""
    limits = np.array([-np.inf, np.inf])
    bars = np.zeros((2, len(law.edges)))
    for tail in tails:
        side = int(tail.sign > 0)
        limits[side] = tail.sign * tail.at
        bars[side] = tail.bars_on(np.asarray(law.edges), noise * tail.noise + bias * tail.bias)
    return MeasuredTails(limits, bars)


def with_tails(solution: Solution, tails: Sequence[Sequence[Tail]]) -> Solution:
    """Returns the sampled solution with these tails, of which each start may have none, one or two.

    Its errors stay as they are. It no longer has draws, which would lack the tails. A tail that it had measured already
    keeps its bars, unless it is replaced.
    """
    assert solution.sample is not None
    law = concatenated(
        [law_with(solution.law.map(itemgetter(start)), own).map(itemgetter(None)) for start, own in enumerate(tails)]
    )
    by_start = [bars_of(law.map(itemgetter(start)), own) for start, own in enumerate(tails)]
    limits, bars = (np.array(field) for field in zip(*by_start, strict=True))
    if (earlier := solution.sample.tails) is not None:
        for start, side in zip(*np.nonzero(np.isinf(limits)), strict=True):
            limits[start, side] = earlier.limits[start, side]
            bars[start, side] = np.interp(law.edges[start], solution.law.edges[start], earlier.bars[start, side])
    measured = MeasuredTails(limits, bars)
    shifts = _shifts_on_new_cells(solution, law, ~MeasuredTails(limits[:, None], bars).hold(law.middle))
    sample = Sample(solution.sample.count, solution.sample.replicates, measured)
    return solution._replace(law=law, sample=sample, bias=lambda: shifts, draws=None)


def _shifts_on_new_cells(ordinary: Solution, law: QuantileFunction, is_in_body: Array) -> Shifts:
    """Returns the ordinary paths' biases on the body of another law. Each cell takes those at its own level."""
    middle_levels = law.edges[:, :-1] + law.mass / 2
    by_start = zip(ordinary.law.edges, middle_levels, strict=True)
    old_cells = np.array([np.searchsorted(edges[1:-1], levels) for edges, levels in by_start])
    return {
        source: np.where(is_in_body[:, None], np.take_along_axis(shift, old_cells[:, None], -1), 0)
        for source, shift in ordinary.shifts().items()
    }
