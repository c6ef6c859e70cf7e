"""`∂F/∂t + L F - (r - βz) ∂F/∂z = 0` on a grid, and the choice of the return's axis."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.progress import OnProgress
from sdeprob.laws.quantiles import QuantileFunction, point_masses
from sdeprob.pde.atoms import find_atoms, fixed_payments
from sdeprob.pde.chain import Chain
from sdeprob.pde.dates import DateMap
from sdeprob.pde.marching import Grid, means
from sdeprob.pde.mesh import Grading
from sdeprob.pde.payouts import Ending
from sdeprob.pde.pilot import Pilot
from sdeprob.pde.ranges import Annuity, accrual, return_range, support
from sdeprob.pde.semigroup import spread_over_step
from sdeprob.solvers.grid_solution import LawsAt
from sdeprob.solvers.hjb import cells
from sdeprob.solvers.hjb.cdfs import with_atoms
from sdeprob.solvers.hjb.sweeps import Sweeps

_PASSES = 2


class Axis(NamedTuple):
    """The return's axis."""

    origin: Annuity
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
    at_starts = grid.interpolation(starts)
    deposit = grid.mesh.interpolation(pilot.grid.mesh.points, 2)
    nearest = np.minimum(abs(pilot.grid.times[:, None] - grid.kept_times).argmin(0), len(pilot.visits) - 1)
    nearest -= np.r_[pilot.grid.is_instant, False][nearest]
    visits = pilot.visits[nearest] @ deposit
    for _ in range(_PASSES):
        edges = axis.edges(count)
        # The size of the highest mode falls as the width to this power, where the CDF is smooth.
        highest = _cdfs(grid, axis.origin, edges, bool, 1e-5)[..., -1]
        widths = np.diff(edges)
        needs = [
            sum(
                abs(at_starts[slices == time] @ highest[time]).T @ (1 / pilot.scales[slices == time])
                for time in set(slices)
            ),
            np.einsum(
                "tnc,tn->c", abs(highest[:-1] if len(highest) > 1 else highest), visits[: max(len(highest) - 1, 1)]
            ),
        ]
        shares = [(need * widths) ** (1 / cells.MODES) for need in needs]
        total = sum(weight * share / (share.sum() or 1) for weight, share in zip((0.65, 0.3), shares, strict=True))
        axis = axis._replace(grading=Grading.sharing(edges, np.add(total, 0.05 / count), steepest=max(count / 1.5, 12)))
    return axis


def solve_cdfs(grid: Grid, axis: Axis, count: int, report: OnProgress) -> LawsAt:
    if axis.low == axis.high:
        return certain(grid)
    edges = axis.edges(count)
    atoms = find_atoms(grid)
    bounds = support(grid)
    modes = _cdfs(grid, axis.origin, edges, report, 1e-4 / count**2)

    def solution(points: np.ndarray, time: int) -> QuantileFunction:
        weights = grid.interpolation(points)
        origin = axis.origin(grid.kept_times[time])
        at_points = (weights @ modes[time].reshape(grid.mesh.size, -1)).reshape(len(points), count, -1)
        laws = cells.as_laws(edges + origin, axis.anchors + origin, at_points, bounds[time])
        return with_atoms(laws, atoms.places[time], weights @ atoms.masses[time])

    return solution


def certain(grid: Grid) -> LawsAt:
    """With nothing random, the equation of the law is that of its mean."""
    values = means(grid)
    return lambda points, time: point_masses(grid.interpolation(points) @ values[time])


def _cdfs(grid: Grid, origin: Annuity, edges: np.ndarray, report: OnProgress, accuracy: float) -> np.ndarray:
    """Axes `[time, node, cell, degree]`."""
    equation = _Equation(grid, origin, edges, report, accuracy)
    weights, paid = grid.final()
    final = Ending(weights, paid.shifted(np.array([-origin(grid.times[-1])])))
    return grid.march(cells.projected(edges, final), equation.resolve, equation.cross, equation.carry)


class _Equation:
    """In time, rewards and discounting are carried exactly, between steps of the state's motion.

    What reflection pays comes too fast for that, so it stays in the linear solve, as everything does
    in a stationary problem.
    """

    def __init__(self, grid: Grid, origin: Annuity, edges: np.ndarray, report: OnProgress, accuracy: float):
        self._grid = grid
        self._origin = origin
        self._edges = edges
        self._report = report
        self._accuracy = accuracy
        self._sweeps = lru_cache(1)(self._new_sweeps)
        self._remap = lru_cache(1 if grid.is_changing else 2)(self._new_remap)
        self._shifts = lru_cache(2)(self._new_shifts)

    def resolve(self, t: float, shift: float, values: np.ndarray) -> np.ndarray:
        chain = self._grid.chain(t)
        source = shift * values
        for ending in [*chain.endings, Ending.unpaid(chain.lost)] if chain.lost.any() else chain.endings:
            source += cells.projected(self._edges, self._as_seen(ending, chain, t) if shift else ending)
        self._report(1 / max(2 * (~self._grid.is_instant).sum(), 1))
        return self._sweeps(self._grid.chain_time(t), shift).solve(source, values, self._accuracy)

    def carry(self, t: float, duration: float, values: np.ndarray) -> np.ndarray:
        remap = self._remap(self._grid.chain_time(t), duration)
        return values if remap is None else remap(values)

    def cross(self, t: float, found: DateMap, values: np.ndarray) -> np.ndarray:
        terms = (found.links @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])
        if found.amounts.any():
            shifts = self._shifts(found)
            terms = shifts(terms) + (found.chances[:, None, None] - 1) * shifts.from_above
        weights, paid = found.ending
        ended = cells.projected(self._edges, Ending(weights, paid.shifted(np.array([-self._origin(t)]))))
        return (found.by_node @ terms.reshape(-1, values[0].size)).reshape(values.shape) + ended

    def _new_shifts(self, found: DateMap) -> cells.Remap:
        return cells.Remap.of(self._edges, found.amounts, np.ones(len(found.amounts)))

    def _as_seen(self, ending: Ending, chain: Chain, t: float) -> Ending:
        step = np.searchsorted(self._grid.times, t, "right")
        early, late = self._grid.times[step - 1 : step + 1]
        return spread_over_step(ending, chain, (early + late) / 2, late - early, self._origin)

    def _new_sweeps(self, t: float, shift: float) -> Sweeps:
        chain = self._grid.chain(t)
        reward, rate = (chain.pushing, 0 * chain.rate) if shift else (chain.reward, chain.rate)
        transport = cells.transport(self._edges, reward, rate) if reward.any() or rate.any() or chain.payments else None
        return Sweeps(chain.unpaid, shift, transport, chain.payments and cells.Paying.of(self._edges, chain.payments))

    def _new_remap(self, t: float, duration: float) -> cells.Remap | None:
        chain = self._grid.chain(t)
        gain, factor = accrual(chain.reward - chain.pushing - self._origin.income, chain.rate, duration)
        return cells.Remap.of(self._edges, gain, factor) if gain.any() or chain.rate.any() else None


def _origin(pilot: Pilot) -> Annuity:
    chain = pilot.chains()[0]
    return Annuity(_income(pilot), chain.rate[chain.is_free.argmax()], pilot.grid.times[-1])


def _income(pilot: Pilot) -> float:
    """The typical reward rate, if subtracting it keeps the laws still."""
    problem = pilot.grid.problem
    chain = pilot.chains()[0]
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
    origin = _origin(pilot)
    low, high, grading = return_range(pilot, grid, starts, origin)
    return Axis(origin, grading, low, high, fixed_payments(grid)[:8] - origin(grid.times[0]))
