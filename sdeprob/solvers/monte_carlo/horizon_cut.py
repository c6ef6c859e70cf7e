"""What cutting the paths short does, where there is no horizon.

Such paths are followed for the time `until`, and saved at three late times. Their returns change over each of the two
windows between those times, and the ratio of the changes shows how much is still to come after the cut.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob.accuracy.error_rules import geometric_tail
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.solvers.monte_carlo.saved import SavedPath

TIE_IN_FLOAT64 = 1e-11  # returns that differ by less than this share are taken to be equal but for rounding
TIE_IN_FLOAT32 = 1e-5  # the same, for returns that were computed in float32

_PATHS_FOR_A_MEDIAN = 2048  # from each start, which show how a typical return changes
_NEGLIGIBLE_CHANGE = 1e-6  # of a return's size
_UNDIMINISHED = 0.9999  # a mean discount factor from which next to nothing has ended or faded
_LEAST_POWER_ABOVE_ONE = 0.05  # keeps the integral of a power law finite
_MOST_TIES = 32  # that are examined in each law
_MOST_LEAVING = 0.05  # the share of a tie's paths that may still leave it, for it to count as an atom


class EndingSummary(NamedTuple):
    """How the paths of a run ended, which shows where to cut those of the next. Each field is over all the starts.

    Attributes:
        unfinished: The largest share of the paths from a start that were still going at the end.
        weight: The largest mean discount factor at the end, where that of a path that has ended is 0.
        typical_end: The least median length of the paths that ended after their start.
        last_end: The length of the longest path.
        last_exit: The length of the longest path that ended before the cut.
        is_growing: Whether a typical path's return changes ever faster.
        mean_is_growing: Whether the mean size of those changes grows, which a few paths can cause.
        power: The least `p` for which returns change as `t ** -p`. It is found only with no horizon and no discount.
    """

    unfinished: float = 0.0
    weight: float = 0.0
    typical_end: float = math.inf
    last_end: float = 0.0
    last_exit: float = 0.0
    is_growing: bool = False
    mean_is_growing: bool = False
    power: float = math.inf

    @classmethod
    def of_lengths(cls, is_alive: Bool[Array, "start path"], elapsed: Float[Array, "start path"]) -> "EndingSummary":
        """Returns what the paths' lengths alone show, as if there were no discount."""
        last_end = float(elapsed.max())
        if is_alive.all():
            return cls(unfinished=1.0, weight=1.0, last_end=last_end)
        # Infinity sorts the other paths last, so the median of those that ended is at half their count.
        ends = np.where(is_alive | (elapsed == 0), np.inf, elapsed)
        ended = np.isfinite(ends).sum(-1, keepdims=True)
        typical_end = math.inf
        if ended.any():
            medians = np.take_along_axis(np.sort(ends), ended // 2, axis=-1)
            typical_end = float(medians.min())
        unfinished = float(is_alive.mean(-1).max())
        last_exit = float((elapsed * ~is_alive).max())
        return cls(unfinished, weight=unfinished, typical_end=typical_end, last_end=last_end, last_exit=last_exit)

    @classmethod
    def of(cls, simulation: Simulation, saved: SavedPath) -> "EndingSummary":
        """Returns what the paths' lengths, discounts and returns show.

        With a horizon there is only one save time, so the fields on how returns change keep their defaults.
        """
        problem = simulation.problem
        summary = cls.of_lengths(saved.absorber < 0, saved.elapsed)
        summary = summary._replace(weight=float(saved.weight.mean(-1).max()))
        if problem.horizon is None:
            returns = saved.value[:, 0]  # of the fine paths, with the axes `(save, start, path)`
            earlier_change, later_change = np.abs(np.diff(returns, axis=0)).mean(-1)
            mean_is_growing = bool(np.any(later_change > earlier_change))
            summary = summary._replace(is_growing=_median_change_grows(returns), mean_is_growing=mean_is_growing)
        if problem.is_open_ended:
            power, _ = power_law_tail(saved.value[:, 0], _save_times(simulation))
            summary = summary._replace(power=float(power.min()))
        return summary


def _median_change_grows(returns: Float[Array, "3 start path"]) -> bool:
    """Returns whether, from any start, the median change of a return is larger in the later window.

    That is the sign of a return that diverges. Unlike the mean change, the median is not moved by a few extreme paths.
    A change that is negligible beside the return itself does not count.
    """
    early, middle, last = returns[..., :_PATHS_FOR_A_MEDIAN]
    magnitudes = np.sort(np.abs([middle - early, last - middle, last]))
    earlier_change, later_change, size = magnitudes[..., magnitudes.shape[-1] // 2]
    return bool(np.any((later_change > earlier_change) & (later_change > _NEGLIGIBLE_CHANGE * size)))


def _save_times(simulation: Simulation) -> Float[Array, " save"]:
    """Returns the time elapsed at each save."""
    return simulation.grid.elapsed(2 * simulation.save_pairs)


def change_to_come(simulation: Simulation, saved: SavedPath) -> Float[Array, " start"]:
    """Returns how much the returns will still change after the cut, over how much they did in the last window.

    Under a discount the changes fade geometrically. With none they are taken to fade as a power of the time.
    """
    if simulation.problem.is_open_ended:
        _, to_come = power_law_tail(saved.value[:, 0], _save_times(simulation))
        return to_come
    xp = namespace(saved.value)
    early, middle, last = saved.value[:, 0]
    return geometric_tail(xp.abs(last - middle).mean(-1), xp.abs(middle - early).mean(-1))


def power_law_tail(
    returns: Float[Array, "3 start path"], times: Float[Array, " 3"]
) -> tuple[Float[Array, " start"], Float[Array, " start"]]:
    """Fits `c t ** -p` to the rate at which returns change. Returns `p`, and `change_to_come` under that law.

    The mean rates in the two windows between the times `t₀, t₁, t₂` are taken to hold at the windows' geometric
    midpoints, so that their ratio is `(t₀ / t₂) ** (p / 2)`. The change after `t₂` is the rate there times
    `t₂ / (p - 1)`. For `p ≤ 1` it would be infinite, so `p - 1` has a floor, and `sizing.py` judges from `p` whether
    the return diverges.
    """
    xp = namespace(returns, times)
    # With very few steps the times can be 0 or equal, so they are moved a little apart.
    times = xp.maximum(times, 1e-3 * times[-1]) * np.array([1 - 2e-6, 1 - 1e-6, 1])
    earlier_rate, later_rate = xp.abs(xp.diff(returns, axis=0)).mean(-1) / xp.diff(times)[:, None]
    # If nothing changed in the earlier window, the ratio is 1 where something has since, and otherwise 0. The floor
    # keeps its logarithm finite.
    rate_ratio = xp.maximum(divide(later_rate, earlier_rate, 1.0 * (later_rate > 0)), 1e-9)
    power = 2 * xp.log(rate_ratio) / xp.log(times[0] / times[2])
    final_over_later_rate = (times[1] / times[2]) ** (power / 2)
    last_window = times[2] - times[1]
    return power, final_over_later_rate * times[2] / last_window / xp.maximum(power - 1, _LEAST_POWER_ABOVE_ONE)


def least_cut_error(problem: FullProblem, saved: SavedPath, scale: Float[Array, " start"]) -> Float[Array, " start"]:
    """Returns a floor on the cut's error, for returns that are quiet now but may change later.

    It counts the endings that may still come, and a tenth of the remaining discount factor if the discount rate can
    change. It is infinite where nothing has ended or faded, unless returns with no discount have begun to accrue.
    """
    xp = namespace(saved)
    weight = saved.weight.mean(-1)
    floor = relative(saved.pending.mean(-1), scale)
    # `observe` extrapolates the rest of the return only at a constant rate. The tenth is a rule of thumb.
    if not problem.has_constant_discount:
        floor = xp.maximum(floor, weight / 10)
    # With no discount the weight stays 1 even while the return settles, so there it shows nothing by itself.
    has_begun = problem.is_open_ended & (saved.value[-1, 0] != 0).any(-1)
    return xp.where((weight >= _UNDIMINISHED) & ~has_begun, xp.inf, floor)


def without_false_atoms(law: QuantileFunction, saved: SavedPath, rounding: float) -> QuantileFunction:
    """Returns the laws, with each atom that is due to the cut given the least width that a number can have.

    Paths that are cut before anything has happened to them have equal returns. Such a tie is no atom of the true law
    if paths are still leaving it. Returns count as tied if they differ by less than the share `rounding`.

    For example, if a model pays only on absorption, every path that is cut has the return 0, although most would be
    paid later. The width changes no quantile visibly, and only stops the tie from being reported as an atom.
    """
    # The count is on the scale of the studied paths, which are those in `saved`, since only they can be examined.
    paths_in_atom = (law.low == law.high) * law.mass * saved.value.shape[-1]
    # A tie takes at least two paths, and the half allows for rounding in the mass.
    is_tie = paths_in_atom > 1.5
    if not is_tie.any():
        return law
    low = np.array(law.low)
    # A law that is one atom is left as it is, since no path has left the tie to show a rate.
    for start in np.flatnonzero(is_tie.any(-1) & (law.spread() > 0)):
        returns = saved.value[:, 0, start]
        is_cut = saved.absorber[start] < 0
        for place in np.unique(law.low[start, is_tie[start]])[:_MOST_TIES]:
            is_tied = np.isclose(returns[-1], place, rtol=rounding, atol=0)
            if _is_being_left(returns, is_tied, is_cut):
                is_this_atom = (law.low[start] == place) & (law.high[start] == place)
                low[start, is_this_atom] = np.nextafter(place, -np.inf)
    return law._replace(low=low)


def _is_being_left(
    returns: Float[Array, "3 path"], is_tied: Bool[np.ndarray, " path"], is_cut: Bool[Array, " path"]
) -> bool:
    """Returns whether at least half the paths in a tie were cut, and more than a few of those would leave it later.

    A path that has ended keeps its return, so a tie that is mostly of such paths is a true atom. Otherwise the numbers
    that left it in the two windows are carried on as a geometric series. `is_tied` is for the last save time.
    """
    members = np.flatnonzero(is_tied & is_cut)
    if members.size < max(is_tied.sum() / 2, 1):
        return False
    # The paths that were with the members at an earlier save, and have parted from them since, show the rate. The
    # tie's own return can change with time, as under a constant reward, so its earlier places are found anew.
    earlier_places = np.median(returns[:2, members], -1, keepdims=True)
    was_tied = np.isclose(returns[:2], earlier_places, rtol=TIE_IN_FLOAT64, atol=0)
    left_earlier = (was_tied[0] & ~was_tied[1]).sum()
    left_later = (was_tied[1] & ~is_tied).sum()
    still_to_leave = left_later * geometric_tail(left_later, left_earlier + 1)
    return bool(still_to_leave > _MOST_LEAVING * len(members))
