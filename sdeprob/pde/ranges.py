"""The range of returns that a solver on a grid must cover."""

from typing import NamedTuple

import numpy as np
from scipy.special import exprel

from sdeprob._runtime.arrays import Array, divide
from sdeprob.pde.chain import Chain
from sdeprob.pde.marching import Grid, stage_times
from sdeprob.pde.mesh import Grading
from sdeprob.pde.payouts import Ending
from sdeprob.pde.pilot import Pilot

_DEVIATIONS = 12


class Annuity(NamedTuple):
    """A steady income until `end`. Measured from its value, laws hardly move in time."""

    income: float = 0.0
    rate: float = 0.0
    end: float = 0.0

    def __call__(self, t: Array) -> Array:
        return accrual(self.income, self.rate * (self.income != 0), self.end - t)[0]


class Range(NamedTuple):
    """It is empty if the model allows one return alone."""

    low: float
    high: float
    grading: Grading


def accrual(reward: Array, rate: Array, duration: Array) -> tuple[Array, Array]:
    """What a state that stands still earns, and how it discounts what follows."""
    return reward * duration * exprel(-rate * duration), np.exp(-rate * duration)


def has_one_return(grid: Grid) -> bool:
    bounds = support(grid)[0]
    return bool(np.isfinite(bounds).all() and np.ptp(bounds) <= 1e-13 * abs(bounds).min())


def return_range(pilot: Pilot, grid: Grid, starts: np.ndarray, origin: Annuity) -> Range:
    """It covers the law at every node and time, and is finest where the laws of the starts lie."""
    points = pilot.grid.mesh.points
    bounds = support(grid)
    if has_one_return(grid):
        return Range(0.0, 0.0, Grading(np.zeros(1), np.ones(1)))
    mean = pilot.moments.mean - origin(pilot.grid.times)[:, None]
    bounds = bounds - origin(grid.kept_times)[:, None]
    inside = ((points >= grid.mesh.points[0]) & (points <= grid.mesh.points[-1])).all(-1)
    reach = _DEVIATIONS * pilot.deviation[:, inside] + pilot.scales.min()
    payments = _jump_payment_range(grid)
    low = (mean[:, inside] - reach).min() + payments[0]
    high = (mean[:, inside] + reach).max() + payments[1]
    margin = 0.05 * pilot.scales.min()
    low = max(low, bounds[:, 0].min() - margin)
    high = min(high, bounds[:, 1].max() + margin)
    centres = pilot.grid.mesh.interpolation(starts, 2) @ mean[0]
    knots = np.unique([low, high, *np.clip([centres.min(), centres.max()], low, high)])
    spacing = np.median(pilot.scales) + abs(knots - np.clip(knots, centres.min(), centres.max()))
    return Range(low, high, Grading(knots, spacing))


def support(grid: Grid) -> np.ndarray:
    """At each of `grid.kept_times`, the least and the greatest return that any node allows."""
    return np.where(_jump_payment_range(grid) != 0, [-np.inf, np.inf], _support_between_jumps(grid))


def _jump_payment_range(grid: Grid) -> np.ndarray:
    times = grid.times if grid.problem.jumps and grid.is_changing else grid.times[:1]
    seen = np.array([jumps.extremes if (jumps := grid.chain(t).jumps) else [0, 0] for t in times])
    return np.array([seen.min(), seen.max()])


def _support_between_jumps(grid: Grid) -> np.ndarray:
    def extremes(endings: list[Ending]) -> np.ndarray:
        laws = [ending.laws for ending in endings if ending.weights.nnz]
        return np.array([[-law.low.min(), law.high.max()] for law in laws]).reshape(-1, 2)

    def widest(chain: Chain, later: np.ndarray, length: float) -> np.ndarray:
        reward = np.outer(chain.reward[chain.is_free], [-1, 1])
        rate = chain.rate[chain.is_free, None]
        if length < np.inf:
            held = later + (reward - rate * later) * length * exprel(-rate * length)
        else:
            held = divide(reward, rate, np.where((reward > 0) | (rate < 0), np.inf, -np.inf))
        return np.r_[held, extremes(chain.endings), np.zeros((int(chain.lost.any()), 2))].max(0)

    bounds = [extremes([grid.final()]).max(0)]
    if grid.is_stationary:
        return widest(grid.chain(grid.times[0]), bounds[0], np.inf)[None] * [-1, 1]
    for late, early, length in grid.steps():
        if not length:
            found = grid.date_map(late)
            paid = np.outer(found.amounts, [-1, 1]) if found else np.zeros((1, 2))
            bounds.append(np.r_[bounds[-1] + paid, extremes([found.ending] if found else [])].max(0))
            continue
        chains = [grid.chain(t) for t in (stage_times(late, early) if grid.is_changing else [early])]
        # A path may end at any time within the step.
        later = np.concatenate([bounds[-1][None], *(extremes(chain.endings) for chain in chains)]).max(0)
        bounds.append(np.max([widest(chain, later, length) for chain in chains], axis=0))
    return np.array(bounds[::-1])[np.searchsorted(grid.times, grid.kept_times)] * [-1, 1]
