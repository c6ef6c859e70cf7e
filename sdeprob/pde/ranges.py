"""The range of returns that a solver on a grid must cover."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import exprel

from sdeprob._runtime.arrays import Array, divide
from sdeprob.pde.chain import Chain
from sdeprob.pde.marching import Grid, stage_times
from sdeprob.pde.mesh import Grading
from sdeprob.pde.payouts import Ending
from sdeprob.pde.pilot import Pilot

_DEVIATIONS = 12  # a range reaches this many standard deviations from the mean return of each node
_MARGIN = 0.05  # of the least scale of a start's law: how far a range may reach past the returns that are possible
_ROUNDING = 1e-13  # bounds that differ by less than this share allow only one return

# Bounds are carried as the pair `(-least, greatest)`, so that a maximum widens both. This converts to and from that.
_SIGNS = np.array([-1, 1])


class Annuity(NamedTuple):
    """A steady `income` until the time `end`, discounted at `rate`.

    A solver measures returns from its value, so that their laws hardly move in time.
    """

    income: float = 0.0
    rate: float = 0.0
    end: float = 0.0

    def __call__(self, t: np.ndarray | float) -> np.ndarray:
        """Returns its value at time `t`."""
        # With no income the value is 0, and a negative rate over a long time must not make that `0 * inf`.
        rate = self.rate if self.income != 0 else 0.0
        value, _ = accrual(self.income, rate, self.end - t)
        return value


class Range(NamedTuple):
    """A range of returns, with the spacing of the cells in it. It is empty if the model allows only one return."""

    low: float
    high: float
    grading: Grading


def accrual(reward: Array | float, rate: Array | float, duration: Array | float) -> tuple[np.ndarray, np.ndarray]:
    """Returns what a constant reward rate earns over a duration, and the factor that discounts what follows.

    For the reward rate `r`, the discount rate `β` and the duration `h`, they are `r (1 - exp(-β h)) / β` and
    `exp(-β h)`. The first is `r h` where `β` is 0.
    """
    exponent = -rate * duration
    return reward * duration * exprel(exponent), np.exp(exponent)


def has_one_return(grid: Grid) -> bool:
    """Returns whether every path from every node has the same return."""
    bounds = support(grid)[0]
    return bool(np.isfinite(bounds).all() and np.ptp(bounds) <= _ROUNDING * abs(bounds).min())


def return_range(pilot: Pilot, grid: Grid, starts: Float[np.ndarray, "start d"], origin: Annuity) -> Range:
    """Returns a range that covers the law of the return from every node at every time, measured from `origin`.

    Its cells are finest between the mean returns of the starts, and grow in proportion to the distance from those.
    """
    if has_one_return(grid):
        return Range(0.0, 0.0, Grading(np.zeros(1), np.ones(1)))

    # The range is the mean ± `_DEVIATIONS` deviations, at those of the pilot's nodes that lie within this grid's mesh.
    # A rare jump can pay more than that, so each side is widened by one extreme payment. The axes are `(time, node)`.
    trial_points = pilot.grid.mesh.points
    is_on_grid = ((trial_points >= grid.mesh.points[0]) & (trial_points <= grid.mesh.points[-1])).all(-1)
    mean = pilot.moments.mean - origin(pilot.grid.times)[:, None]
    # The smallest scale is added so that the range has some width even where the deviation is 0.
    reach = _DEVIATIONS * pilot.deviation[:, is_on_grid] + pilot.scales.min()
    least_payment, greatest_payment = _jump_payment_range(grid)
    low = (mean[:, is_on_grid] - reach).min() + least_payment
    high = (mean[:, is_on_grid] + reach).max() + greatest_payment

    # It need not go far past the returns that are possible.
    bounds = support(grid) - origin(grid.kept_times)[:, None]
    margin = _MARGIN * pilot.scales.min()
    low = max(low, bounds[:, 0].min() - margin)
    high = min(high, bounds[:, 1].max() + margin)

    # The spacing is a typical start's scale plus the distance from the starts' means, so it is linear between knots.
    start_means = pilot.grid.mesh.interpolation(starts, 2) @ mean[0]
    knots = np.unique([low, high, *np.clip([start_means.min(), start_means.max()], low, high)])
    spacing = np.median(pilot.scales) + abs(knots - np.clip(knots, start_means.min(), start_means.max()))
    return Range(low, high, Grading(knots, spacing))


def support(grid: Grid) -> Float[np.ndarray, "kept 2"]:
    """Returns, at each of `grid.kept_times`, bounds on the least and the greatest return from any node.

    A path can make any number of jumps, so a side towards which jumps pay has no bound.

    They are used to narrow the return's axis, and to keep a law that was read from polynomials within what is possible.
    """
    # The range always includes 0, so an end that is not 0 shows a payment of that sign.
    is_unbounded = _jump_payment_range(grid) != 0
    return np.where(is_unbounded, [-np.inf, np.inf], _support_without_jump_payments(grid))


def _jump_payment_range(grid: Grid) -> Float[np.ndarray, " 2"]:
    """Returns the least and the greatest of 0 and the amounts that a jump can pay at any time."""
    times = grid.times if grid.problem.jumps and grid.is_changing else grid.times[:1]
    amounts = [0.0]
    for t in times:
        if jumps := grid.chain(t).jumps:
            amounts.extend(jumps.extremes)
    return np.array([np.min(amounts), np.max(amounts)])


def _support_without_jump_payments(grid: Grid) -> Float[np.ndarray, "kept 2"]:
    """Returns the `support` that the return would have if the jumps after which paths go on paid nothing.

    It goes backwards in time, as if a path could be at the best node, or the worst, in every step. So the bounds
    ignore which nodes a path can reach, and may be loose. Until the end they are held as `(-least, greatest)`.
    """
    bounds = _payment_bounds([grid.final()]).max(0)
    if grid.is_stationary:
        return _bounds_before(grid.chain(grid.times[0]), bounds, np.inf)[None] * _SIGNS

    history = [bounds]
    for late, early, length in grid.steps():
        if length:
            times = stage_times(late, early) if grid.is_changing else [early]
            chains = [grid.chain(t) for t in times]
            # A path may end at any time within the step. Its return is monotone in that time, so the extremes are an
            # ending at the late end, which is added here, and one at the early end, which `_bounds_before` adds.
            later = np.concatenate([bounds[None], *(_payment_bounds(chain.endings) for chain in chains)]).max(0)
            bounds = np.max([_bounds_before(chain, later, length) for chain in chains], axis=0)
        elif date := grid.date_map(late):  # a step of length 0 is an instant, in which only a date can pay
            going_on = bounds + np.outer(date.amounts, _SIGNS)
            bounds = np.r_[going_on, _payment_bounds([date.ending])].max(0)
        history.append(bounds)
    return np.array(history[::-1])[np.searchsorted(grid.times, grid.kept_times)] * _SIGNS


def _payment_bounds(endings: list[Ending]) -> Float[np.ndarray, "ending 2"]:
    """Returns `(-least, greatest)` of the payment, for each of these endings that some node leads to."""
    laws = [ending.laws for ending in endings if ending.weights.nnz]
    return np.array([[-law.low.min(), law.high.max()] for law in laws]).reshape(-1, 2)


def _bounds_before(chain: Chain, later: Float[np.ndarray, " 2"], length: float) -> Float[np.ndarray, " 2"]:
    """Returns `(-least, greatest)` of the return before a step of this length, given that pair after it.

    The extremes come from staying at one node for the whole step, which may be endless, or from ending at once.
    Staying at a node with the reward rate `r` and the discount rate `β` for the time `h` gives the return
    `r (1 - exp(-β h)) / β + exp(-β h) later`. For an endless step that is `r / β`, and `later` is not used.
    """
    reward = np.outer(chain.reward[chain.is_free], _SIGNS)
    rate = chain.rate[chain.is_free, None]
    if length < np.inf:
        # This is `gain + factor * later` of `accrual`, written as a change of `later`.
        staying = later + (reward - rate * later) * length * exprel(-rate * length)
    else:
        # Where `β <= 0`, staying for ever is unbounded if the reward has this side's sign, and is taken to be so if
        # `β < 0`. Otherwise it gains nothing over ending, and `-inf` keeps it out of the maximum.
        undiscounted = np.where((reward > 0) | (rate < 0), np.inf, -np.inf)
        staying = divide(reward, rate, undiscounted)
    candidates = [staying, _payment_bounds(chain.endings)]
    if chain.lost.any():
        # A path that is lost ends unpaid, with the return 0.
        candidates.append(np.zeros((1, 2)))
    return np.concatenate(candidates).max(0)
