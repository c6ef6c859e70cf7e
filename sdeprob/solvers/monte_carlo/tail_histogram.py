"""The weighted outcomes of replicas, counted into bins, and the tail of the law that they give.

The bins lie between *knots*, which are outcomes that pilot runs have placed evenly in the logarithm of the chance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtr, ndtri

from sdeprob._runtime.arrays import ArrayLike, divide
from sdeprob.laws.empirical import graded_levels
from sdeprob.laws.quantiles import QuantileFunction

_KNOTS_IN_A_DECADE = 24  # of the chance
_DECADES = 15
_GRADED_CELLS = 64  # whose levels give further knots, so that the lowest outcomes are resolved too
_NOISY = 0.08  # a relative standard error of a chance, above which it is interpolated instead
_INTERPOLATED_CELLS = 96  # that replace the noisy part of a tail


class WeightedOutcomes(NamedTuple):
    """The weighted outcomes of one replica, which is one independent estimate of a tail.

    Attributes:
        outcomes: For each level, the finite outcomes. Level 0 has the fine paths, and level 1 any coarse ones.
        weights: For each level, their weights.
        chance_by_stage: Under splitting, the chance of the event if the paths were cut after each stage.
    """

    outcomes: list[np.ndarray]
    weights: list[np.ndarray]
    chance_by_stage: Float[np.ndarray, " stage"]

    def chance_above(self, threshold: ArrayLike) -> float:
        """Returns its estimate, from the fine paths, of the chance of an outcome above the threshold."""
        return self.weights[0] @ (self.outcomes[0] > threshold)


class TailCells(NamedTuple):
    """Cells of a law in increasing order, whose masses add up to the chance of the tail."""

    masses: Float[np.ndarray, " cell"]
    low: Float[np.ndarray, " cell"]
    high: Float[np.ndarray, " cell"]


class TailHistogram(NamedTuple):
    """The weighted outcomes of some replicas. Bin `k` has the outcomes above knot `k`, up to the next knot.

    Attributes:
        masses: The total weight in each bin.
        sums: The weighted sum of the outcomes' excess over their bin's knot.
        least: The least outcome of a fine path in each bin, which is +∞ if it has none.
        most: The greatest such outcome, or -∞.
        chance_by_stage: As in `WeightedOutcomes`.
    """

    masses: Float[np.ndarray, "replica level bin"]
    sums: Float[np.ndarray, "replica level bin"]
    least: Float[np.ndarray, "replica bin"]
    most: Float[np.ndarray, "replica bin"]
    chance_by_stage: Float[np.ndarray, "replica stage"]

    @classmethod
    def of(cls, replica: WeightedOutcomes, knots: Float[np.ndarray, " bin"]) -> "TailHistogram":
        """Returns the histogram of one replica. Outcomes up to the first knot are left out."""
        shape = (1, len(replica.outcomes), len(knots))
        masses = np.zeros(shape)
        sums = np.zeros(shape)
        least = np.full(len(knots), np.inf)
        most = np.full(len(knots), -np.inf)
        for level, all_outcomes in enumerate(replica.outcomes):
            is_in_tail = all_outcomes > knots[0]
            outcomes = all_outcomes[is_in_tail]
            weights = replica.weights[level][is_in_tail]
            bins = np.searchsorted(knots, outcomes) - 1
            masses[0, level] = np.bincount(bins, weights, len(knots))
            sums[0, level] = np.bincount(bins, weights * (outcomes - knots[bins]), len(knots))
            if level == 0:
                np.minimum.at(least, bins, outcomes)
                np.maximum.at(most, bins, outcomes)
        return cls(masses, sums, least[None], most[None], replica.chance_by_stage[None])

    @classmethod
    def joined(cls, histograms: Sequence["TailHistogram"]) -> "TailHistogram":
        """Returns the histogram of the replicas of all of these, which must have the same knots."""
        return cls(*(np.concatenate(arrays) for arrays in zip(*histograms, strict=True)))

    def of_replicas(self, which: slice) -> "TailHistogram":
        """Returns the histogram of some of its replicas."""
        return TailHistogram(*(array[which] for array in self))

    def beyond(
        self, knots: Float[np.ndarray, " bin"], threshold: float
    ) -> tuple[Float[np.ndarray, "replica level"], Float[np.ndarray, "replica level"]]:
        """Returns the chance that the outcome `Y` is above the knot `k` nearest the threshold, and `E[(Y - k)⁺]`.

        Only whole bins can be summed. `knots_of` makes the event's threshold a knot, so the result is exact there. For
        a quantile, which is known only afterwards, the nearest knot stands in.
        """
        first = np.searchsorted(knots, threshold) if threshold in knots else abs(knots - threshold).argmin()
        masses = self.masses[..., first:]
        excess = self.sums[..., first:] + masses * (knots[first:] - knots[first])
        return masses.sum(-1), excess.sum(-1)

    def cells(self, knots: Float[np.ndarray, " bin"]) -> TailCells:
        """Returns a cell for each bin that a fine path of any replica has reached.

        Each is centred on the mean of its outcomes, and is as wide as it can be within their range. A cell's mass is
        uniform, so this keeps the mean, and so a CVaR. A bin whose outcomes are all equal gives an atom.
        """
        masses = self.masses[:, 0].mean(0)
        means = knots + divide(self.sums[:, 0].mean(0), masses)
        is_used = masses > 0
        least = self.least.min(0)[is_used]
        most = self.most.max(0)[is_used]
        means = np.clip(means[is_used], least, most)
        half_widths = np.minimum(means - least, most - means)
        # An outcome that only one replica has met is no atom, so its cell gets the least width that there is.
        replicas_in_bin = (self.masses[:, 0] > 0).sum(0)[is_used]
        is_lone = (half_widths == 0) & (replicas_in_bin == 1)
        low = np.where(is_lone, np.nextafter(means, -np.inf), means - half_widths)
        return TailCells(masses[is_used], low, means + half_widths)


def smoothed_cells(
    body: QuantileFunction, tail: TailHistogram, knots: Float[np.ndarray, " bin"], target_knot: int
) -> TailCells:
    """Returns the tail's cells, with those short of the target replaced where the replicas disagree on them.

    Paths that fall short of the target can have huge weights. So from the first knot, where the ordinary paths' law
    `body` is trusted, up to the knot from which the replicas agree, the normal score of the chance is interpolated.
    That score is `Φ⁻¹(P(Y > y))`, which is linear in the outcome `y` for a Gaussian tail. No cell from the knot with
    the index `target_knot` on is changed.
    """
    cells = tail.cells(knots)
    by_replica = tail.masses[:, 0, ::-1].cumsum(1)[:, ::-1]  # the chance above each knot
    chances = by_replica.mean(0)
    # The standard error of the mean chance is compared with `_NOISY` times that chance.
    is_noisy = by_replica.std(0, ddof=1) > _NOISY * len(by_replica) ** 0.5 * chances
    first_sound = np.flatnonzero(is_noisy[:target_knot]).max(initial=-1) + 1
    body_chance = float(body.sf(knots[:1])[0])
    # Either nothing is noisy, or the chances at the two ends do not fall, so that no curve could join them.
    if not first_sound or not 0 < chances[first_sound] < body_chance < 1:
        return cells

    # `cells` leaves out empty bins, so this is the number of cells below the first sound knot.
    replaced = np.count_nonzero(tail.masses[:, 0, :first_sound].any(0))
    are_atoms = np.all(cells.high[:replaced] <= np.nextafter(cells.low[:replaced], np.inf))
    if replaced and are_atoms:  # a law on a lattice keeps its atoms, and only their masses change
        low = high = cells.high[:replaced]
        bounds = np.r_[knots[0], high[:-1], knots[first_sound]]
    else:
        bounds = np.linspace(knots[0], knots[first_sound], _INTERPOLATED_CELLS + 1)
        low = bounds[:-1]
        high = bounds[1:]
    normal_score = _score_interpolant(body, body_chance, knots, chances, first_sound)
    masses = -np.diff(ndtr(normal_score(bounds)))
    return TailCells(
        np.r_[masses, cells.masses[replaced:]], np.r_[low, cells.low[replaced:]], np.r_[high, cells.high[replaced:]]
    )


def _score_interpolant(
    body: QuantileFunction,
    body_chance: float,
    knots: Float[np.ndarray, " bin"],
    chances: Float[np.ndarray, " bin"],
    first_sound: int,
) -> PchipInterpolator:
    """Returns a monotone cubic for `Φ⁻¹(P(Y > y))`, from the body's chance at the first knot to the tail's at another.

    One more point beyond each end sets the slope there: where the body's chance is 8 times as large, and where the
    tail's is a third as large.
    """
    further = min(np.searchsorted(-chances, -chances[first_sound] / 3), len(knots) - 1)
    inner_chance = min(8 * body_chance, (1 + body_chance) / 2)
    inner = body.quantile(np.array([1 - inner_chance]))
    places = np.r_[knots[[0, first_sound, further]], inner]
    chances_at_places = np.r_[body_chance, chances[[first_sound, further]], body.sf(inner)]
    # The interpolator needs increasing places, and some of the four can coincide. The clip keeps the scores finite.
    places, distinct = np.unique(places, return_index=True)
    return PchipInterpolator(places, ndtri(np.clip(chances_at_places[distinct], 1e-300, 1 - 1e-9)))


def upper_quantiles(replicas: Sequence[WeightedOutcomes], chances: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Returns the outcomes that the fine paths pass with these chances, or the most extreme that they reached."""
    outcomes = np.concatenate([replica.outcomes[0] for replica in replicas])
    weights = np.concatenate([replica.weights[0] for replica in replicas])
    from_the_top = np.argsort(-outcomes)
    chances_from_the_top = weights[from_the_top].cumsum() / len(replicas)
    ranks = np.minimum(np.searchsorted(chances_from_the_top, chances), len(outcomes) - 1)
    return outcomes[from_the_top][ranks]


def knots_of(replicas: Sequence[WeightedOutcomes], first: float, threshold: float) -> Float[np.ndarray, " bin"]:
    """Returns knots from `first` on, evenly spaced in the log of the chance, with the threshold among them."""
    tail_chance = np.mean([replica.chance_above(first) for replica in replicas])
    by_decades = np.logspace(0, -_DECADES, _KNOTS_IN_A_DECADE * _DECADES + 1)
    shares = np.r_[by_decades, 1 - graded_levels(_GRADED_CELLS)]
    places, counts = np.unique(upper_quantiles(replicas, tail_chance * shares), return_counts=True)
    # An outcome that several chances lead to may be an atom. A knot just below it gives it a bin of its own.
    below_atoms = np.nextafter(places[counts > 1], -np.inf)
    knots = np.r_[places, below_atoms, first, threshold]
    return np.unique(knots[knots >= first])


def spliced(
    body: QuantileFunction,
    at: float,
    masses: Float[np.ndarray, " cell"],
    low: Float[np.ndarray, " cell"],
    high: Float[np.ndarray, " cell"],
) -> QuantileFunction:
    """Returns the law with these cells above `at`, and below it the single law `body`, scaled to leave them room.

    The cells must be in increasing order, and keep their masses. For example, if `body` has 0.99 up to `at` and the
    cells have 0.02 in all, the masses of `body` up to `at` are multiplied by 0.98 / 0.99, and the rest are dropped.
    """
    body_levels = np.minimum(body.edges, body.cdf(np.array([at]))[0])
    is_kept = np.diff(body_levels) > 0
    # The sums run from the top, so that the smallest chances are not lost beside larger ones. Weighted estimates can
    # add up to more than 1, and so are capped.
    mass_from_cell = np.minimum(masses[::-1].cumsum()[::-1], 1)
    tail_mass = mass_from_cell[:1].sum()  # which is 0 if there are no cells
    body_edges = divide(body_levels[:-1][is_kept], body_levels[-1]) * (1 - tail_mass)
    edges = np.r_[body_edges, 1 - mass_from_cell, 1]
    # This matters only if no cell of the body is kept, when the tail's first cell takes all the mass that is left.
    edges[0] = 0
    body_high = np.minimum(body.high[is_kept], at)
    return QuantileFunction(edges, np.r_[body.low[is_kept], low], np.r_[body_high, high])
