"""`∂F/∂t + L F - (r - βz) ∂F/∂z = 0` on a grid, and the choice of the return's axis."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import exprel

from sdeprob.arrays import Array, divide
from sdeprob.grid.atoms import find_atoms, fixed_payments
from sdeprob.grid.chain import Chain, Ending
from sdeprob.grid.marching import Grid, support
from sdeprob.grid.mesh import Grading
from sdeprob.grid.pilot import Pilot
from sdeprob.laws.cdfs import with_atoms
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.base import Report
from sdeprob.solvers.gridded import Solution, certain
from sdeprob.solvers.hjb import cells
from sdeprob.solvers.hjb.sweeps import Sweeps

_DEVIATIONS = 12
_PASSES = 2


class Axis(NamedTuple):
    """The return's axis. It measures from the annuity of `income`, so that laws hardly move in time."""

    income: float
    grading: Grading
    low: float
    high: float
    anchors: np.ndarray  # fixed payments, at which a CDF may jump

    def edges(self, count: int) -> np.ndarray:
        return self.grading.nodes(self.low, self.high, count + 1, self.anchors)


def choose_axis(pilot: Pilot, grid: Grid, count: int, starts: np.ndarray, times: np.ndarray) -> Axis:
    """An axis that covers every node's law, graded by solves on this coarse grid."""
    axis = _first_axis(pilot, grid, starts)
    if axis.low == axis.high:
        return axis
    slices = abs(grid.kept_times[:, None] - times).argmin(0)
    at_starts, deposit = grid.interpolation(starts), grid.mesh.interpolation(pilot.grid.mesh.points, 2)
    nearest = np.minimum(abs(pilot.grid.times[:, None] - grid.kept_times).argmin(0), len(pilot.visits) - 1)
    visits = pilot.visits[nearest] @ deposit
    for _ in range(_PASSES):
        edges = axis.edges(count)
        # The size of the highest mode falls as the width to this power, where the CDF is smooth.
        highest, widths = _cdfs(grid, axis.income, edges, bool, 1e-5)[..., -1], np.diff(edges)
        needs = [
            sum(abs(at_starts[slices == time] @ highest[time]).T @ (1 / pilot.scales[slices == time]) for time in set(slices)),
            np.einsum("tnc,tn->c", abs(highest[:-1] if len(highest) > 1 else highest), visits[: max(len(highest) - 1, 1)]),
        ]
        shares = [(need * widths) ** (1 / cells.MODES) for need in needs]
        total = sum(weight * share / (share.sum() or 1) for weight, share in zip((0.65, 0.3), shares, strict=True))
        axis = axis._replace(grading=Grading.sharing(edges, total + 0.05 / count, steepest=max(count / 1.5, 12)))
    return axis


def solve_cdfs(grid: Grid, axis: Axis, count: int, report: Report) -> Solution:
    if axis.low == axis.high:
        return certain(grid)
    edges, atoms, bounds = axis.edges(count), find_atoms(grid), support(grid)
    modes = _cdfs(grid, axis.income, edges, report, 1e-4 / count**2)

    def solution(points: np.ndarray, time: int) -> QuantileFunction:
        weights, origin = grid.interpolation(points), _annuity(grid, axis.income, grid.kept_times[time])
        at_points = (weights @ modes[time].reshape(grid.mesh.size, -1)).reshape(len(points), count, -1)
        laws = cells.as_laws(edges + origin, axis.anchors + origin, at_points, bounds[time])
        return with_atoms(laws, atoms.places[time], weights @ atoms.masses[time])

    return solution


def _cdfs(grid: Grid, income: float, edges: np.ndarray, report: Report, accuracy: float) -> np.ndarray:
    """Axes `[time, node, cell, degree]`."""
    equation = _Equation(grid, income, edges, report, accuracy)
    return grid.march(cells.projected(edges, grid.final()), equation.resolve, equation.carry)


class _Equation:
    """In time, rewards and discounting are carried exactly, between steps of the state's motion.

    What reflection pays comes too fast for that, so it stays in the linear solve, as everything does
    in a stationary problem.
    """

    def __init__(self, grid: Grid, income: float, edges: np.ndarray, report: Report, accuracy: float):
        self._grid, self._income, self._edges, self._report, self._accuracy = grid, income, edges, report, accuracy
        self._sweeps = lru_cache(1)(self._new_sweeps)
        self._remap = lru_cache(1 if grid.is_changing else 2)(self._new_remap)

    def resolve(self, t: float, shift: float, values: np.ndarray) -> np.ndarray:
        chain, source = self._grid.chain(t), shift * values
        for ending in [*chain.endings, Ending.unpaid(chain.lost)] if chain.lost.any() else chain.endings:
            source += cells.projected(self._edges, self._as_seen(ending, chain, t) if shift else ending)
        self._report(1 / max(2 * len(self._grid.times) - 2, 1))
        return self._sweeps(self._grid.chain_time(t), shift).solve(source, values, self._accuracy)

    def carry(self, t: float, duration: float, values: np.ndarray) -> np.ndarray:
        remap = self._remap(self._grid.chain_time(t), duration)
        return values if remap is None else remap(values)

    def _as_seen(self, ending: Ending, chain: Chain, t: float) -> Ending:
        """The payment on the axis, as of the middle of its step. Otherwise all would be paid there."""
        times, usage = self._grid.times, ending.weights.sum(1) * chain.is_free
        step = np.searchsorted(times, t, "right")
        reward, rate = (divide(usage @ array, usage.sum()) for array in (chain.reward - chain.pushing, chain.rate))
        gain, factor = _accrual(reward - self._income, rate, t - (times[step - 1] + times[step]) / 2)
        gain -= factor * _annuity(self._grid, self._income, t)
        edges, low, high = ending.laws
        return Ending(ending.weights, QuantileFunction(edges, gain + factor * low, gain + factor * high))

    def _new_sweeps(self, t: float, shift: float) -> Sweeps:
        chain = self._grid.chain(t)
        reward, rate = (chain.pushing, 0 * chain.rate) if shift else (chain.reward, chain.rate)
        transport = cells.transport(self._edges, reward, rate) if reward.any() or rate.any() else None
        return Sweeps(chain.generator, shift, transport)

    def _new_remap(self, t: float, duration: float) -> cells.Remap | None:
        chain = self._grid.chain(t)
        gain, factor = _accrual(chain.reward - chain.pushing - self._income, chain.rate, duration)
        return cells.Remap.of(self._edges, gain, factor) if gain.any() or chain.rate.any() else None


def _accrual(reward: Array, rate: Array, duration: Array) -> tuple[Array, Array]:
    """What a state that stands still earns, and how it discounts what follows."""
    return reward * duration * exprel(-rate * duration), np.exp(-rate * duration)


def _annuity(grid: Grid, income: float, t: float | np.ndarray) -> np.ndarray:
    """What `income` is worth from `t` to the last time."""
    chain, left = grid.chain(grid.times[0]), grid.times[-1] - t
    return income * left * exprel(-chain.rate[chain.is_free.argmax()] * left * (income != 0))


def _income(pilot: Pilot) -> float:
    """The typical reward rate, if subtracting it keeps the laws still."""
    problem, chain = pilot.grid.problem, pilot.chains()[0]
    if pilot.grid.is_stationary or not problem.has_constant_discount:
        return 0.0
    reference = chain.reward[chain.is_free.argmax()]
    if problem.reward.is_constant and not problem.reflectors:
        return reference
    lasting = np.exp(-chain.rate[chain.is_free.argmax()] * np.ptp(pilot.grid.times))
    if lasting < 0.01 or pilot.present[-1].sum() < lasting * pilot.present[0].sum() / 2:
        return 0.0
    excess = sum(spent @ (each.reward - reference) for spent, each in zip(pilot.visits, pilot.chains(), strict=True))
    return reference + excess / pilot.visits.sum()


def _first_axis(pilot: Pilot, grid: Grid, starts: np.ndarray) -> Axis:
    income, points = _income(pilot), pilot.grid.mesh.points
    mean = pilot.moments.mean - _annuity(grid, income, np.minimum(pilot.grid.times, grid.times[-1]))[:, None]
    bounds = support(grid)
    if np.ptp(bounds[0]) <= 1e-13 * abs(bounds[0]).min():
        return Axis(income, Grading(np.zeros(1), np.ones(1)), 0.0, 0.0, np.zeros(0))
    bounds = bounds - _annuity(grid, income, grid.kept_times)[:, None]
    inside = ((points >= grid.mesh.points[0]) & (points <= grid.mesh.points[-1])).all(-1)
    reach = _DEVIATIONS * pilot.deviation[:, inside] + pilot.scales.min()
    low, high = (mean[:, inside] - reach).min(), (mean[:, inside] + reach).max()
    margin = 0.05 * pilot.scales.min()
    low, high = max(low, bounds[:, 0].min() - margin), min(high, bounds[:, 1].max() + margin)
    centres = pilot.grid.mesh.interpolation(starts, 2) @ mean[0]
    knots = np.unique([low, high, *np.clip([centres.min(), centres.max()], low, high)])
    spacing = np.median(pilot.scales) + abs(knots - np.clip(knots, centres.min(), centres.max()))
    anchors = fixed_payments(grid)[:8] - _annuity(grid, income, grid.times[0])
    return Axis(income, Grading(knots, spacing), low, high, anchors)
