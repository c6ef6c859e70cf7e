"""The distributional HJB equation on a grid, and the choice of the return's axis.

The CDF `F(t, x, z)` of the return from the state `x` at time `t` solves `∂F/∂t + L F - (r - βz) ∂F/∂z = 0`, where `L`
is the state's generator, `r` is the reward rate and `β` is the discount rate.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.progress import OnProgress, no_progress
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

_GRADING_PASSES = 2  # the coarse solves, after each of which the return's axis is graded anew
_GRADING_ACCURACY = 1e-5  # the root-mean-square accuracy of their linear solves
_ACCURACY = 1e-4  # that of the final solve, times the square of its number of cells
_MOST_ANCHORS = 8  # the fixed payments that get an edge of a cell
_LEAST_LASTING = 0.01  # the discount factor over the whole span, below which the end hardly moves the laws

# The cells are divided in these shares.
_CELLS_FOR_STARTS = 0.65  # they go where the laws of the starts have their errors
_CELLS_FOR_VISITS = 0.3  # they go where the laws of the states that paths visit have theirs
_CELLS_AS_BEFORE = 0.05  # they are spread as in the pass before, so that no stretch is left empty

Cdfs = Float[np.ndarray, "node cell mode"]


class Axis(NamedTuple):
    """The return's axis, from `low` to `high`. The two are equal if the model allows only one return.

    Attributes:
        origin: The return from which the axis is measured, as a function of time.
        anchors: The fixed payments, at which a CDF may jump. Each gets an edge of a cell.
    """

    origin: Annuity
    grading: Grading
    low: float
    high: float
    anchors: Float[np.ndarray, " anchor"]

    def edges(self, count: int) -> Float[np.ndarray, " cell+1"]:
        """Returns the edges of so many cells."""
        return self.grading.nodes(self.low, self.high, count + 1, self.anchors)


def choose_axis(
    pilot: Pilot, grid: Grid, count: int, starts: Float[np.ndarray, "start d"], times: Float[np.ndarray, " start"]
) -> Axis:
    """Returns an axis that covers every node's law, graded by solves with `count` cells on this coarse grid.

    The size of a cell's highest mode indicates its error. Cells are concentrated where that is large for the laws of
    the starts, each at its own time, and for the laws of the states that paths visit.

    The `starts` must be the pilot's own and in its order, since `pilot.scales` has an entry for each. `highest_mode`
    has the axes `[kept time, node, cell]`.
    """
    axis = _first_axis(pilot, grid, starts)
    if axis.low == axis.high:
        return axis
    kept_time_of_start = abs(grid.kept_times[:, None] - times).argmin(0)
    to_starts = grid.interpolation(starts)
    visits = _visits(pilot, grid)
    for _ in range(_GRADING_PASSES):
        edges = axis.edges(count)
        highest_mode = _solve(grid, axis.origin, edges, no_progress, _GRADING_ACCURACY)[..., -1]
        at_starts = np.zeros(count)
        for time in set(kept_time_of_start):
            is_now = kept_time_of_start == time
            # Each start's error is divided by the scale of its own law, as it is for the tolerance.
            at_starts += abs(to_starts[is_now] @ highest_mode[time]).T @ (1 / pilot.scales[is_now])
        step_count = max(len(highest_mode) - 1, 1)  # paths spend no time after the last of several times
        where_visited = np.einsum("tnc,tn->c", abs(highest_mode[:step_count]), visits[:step_count])

        shares = _cell_shares(at_starts, edges, _CELLS_FOR_STARTS)
        shares += _cell_shares(where_visited, edges, _CELLS_FOR_VISITS)
        shares += _CELLS_AS_BEFORE / count
        # With this steepness and many cells, neighbours differ in width by a factor of about 2 at most.
        axis = axis._replace(grading=Grading.sharing(edges, shares, steepest=max(count / 1.5, 12)))
    return axis


def _visits(pilot: Pilot, grid: Grid) -> Float[np.ndarray, "time node"]:
    """Returns the time that the pilot's paths spend around each of the grid's nodes, in the step at each kept time.

    The pilot has other steps and other nodes than this grid. Each kept time takes the pilot's step that begins nearest
    to it, and the visits at each of the pilot's nodes are shared linearly among the grid's nodes around it.
    """
    nearest_time = abs(pilot.grid.times[:, None] - grid.kept_times).argmin(0)
    step = np.minimum(nearest_time, len(pilot.visits) - 1)
    # No time is spent in an instant, so it takes the step before it.
    is_instant = np.r_[pilot.grid.is_instant, False][step]
    step = np.where(is_instant, step - 1, step)
    return pilot.visits[step] @ grid.mesh.interpolation(pilot.grid.mesh.points, 2)


def _cell_shares(
    highest_mode: Float[np.ndarray, " cell"], edges: Float[np.ndarray, " cell+1"], total: float
) -> Float[np.ndarray, " cell"]:
    """Returns how a `total` share of the new cells is best divided among the present ones.

    Where the CDF is smooth, the highest mode times the width falls as the width to the power `MODES`. So these shares
    would make it equal in all cells. They are 0 if there is no error at all.
    """
    shares = (highest_mode * np.diff(edges)) ** (1 / cells.MODES)
    return total * shares / shares.sum() if shares.any() else shares


def solve_cdfs(grid: Grid, axis: Axis, count: int, report: OnProgress) -> LawsAt:
    """Solves the equation with `count` cells. Returns a function that gives the laws at any points, at a kept time.

    The polynomials smear any atom. So the atoms are solved for apart, by `find_atoms`, and put back when a law is read.
    `time` is an index into `grid.kept_times`.
    """
    if axis.low == axis.high:
        return certain(grid)
    edges = axis.edges(count)
    atoms = find_atoms(grid)
    supports = support(grid)
    # The linear solves get more accurate with more cells, since halving the cells would not show their error.
    cdfs = _solve(grid, axis.origin, edges, report, _ACCURACY / count**2)

    def laws_at(points: Float[np.ndarray, "point d"], time: int) -> QuantileFunction:
        to_points = grid.interpolation(points)
        origin = axis.origin(grid.kept_times[time])
        at_points = (to_points @ cdfs[time].reshape(grid.mesh.size, -1)).reshape(len(points), count, -1)
        laws = cells.as_laws(edges + origin, axis.anchors + origin, at_points, supports[time])
        return with_atoms(laws, atoms.places[time], to_points @ atoms.masses[time])

    return laws_at


def certain(grid: Grid) -> LawsAt:
    """Returns the laws of a return that is not random. Each is an atom at the solution of the mean's equation."""
    values = means(grid)
    return lambda points, time: point_masses(grid.interpolation(points) @ values[time])


def _solve(
    grid: Grid, origin: Annuity, edges: Float[np.ndarray, " cell+1"], report: OnProgress, accuracy: float
) -> Float[np.ndarray, "time node cell mode"]:
    """Returns the CDFs at the grid's kept times, on cells whose edges are measured from the origin."""
    equation = _CdfEquation(grid, origin, edges, report, accuracy)
    final = equation.ending_cdfs(grid.final(), grid.times[-1])
    return grid.march(final, equation.resolve, equation.cross, equation.carry)


class _CdfEquation:
    """The three operations with which `Grid.march` steps the CDFs backwards in time.

    In time, rewards and discounting are carried exactly, between steps of the state's motion. What reflection pays
    comes too fast for that, so it stays in the linear solve, as everything does in a stationary problem.
    """

    def __init__(
        self, grid: Grid, origin: Annuity, edges: Float[np.ndarray, " cell+1"], report: OnProgress, accuracy: float
    ):
        self._grid = grid
        self._origin = origin
        self._edges = edges
        self._report = report
        self._accuracy = accuracy
        # Neighbouring steps mostly share these operators, which are too large to keep for all steps.
        self._sweeps = lru_cache(1)(self._new_sweeps)
        self._accrual = lru_cache(1 if grid.is_changing else 2)(self._new_accrual)
        self._date_shifts = lru_cache(2)(self._new_date_shifts)

    def resolve(self, t: float, shift: float, cdfs: Cdfs) -> Cdfs:
        """Returns the `F` that solves `(shift - L + transport) F = shift * cdfs + endings` at time `t`.

        - `shift` is one over the length of an implicit stage that starts from `cdfs`. If the problem is stationary it
          is 0, and `cdfs` is only a first guess.
        - `L` is the state's generator. A jump that pays reads the CDF where it lands, shifted by its payment.
        - `transport` is `(r - βz) ∂/∂z` if the problem is stationary. In time it has only what reflection pays.
        - `endings` is the rate at which paths end, times the CDF of what they are paid. The chain's `lost` paths stand
          for those that never end, and are paid 0.
        """
        chain = self._grid.chain(t)
        endings = list(chain.endings)
        if chain.lost.any():
            endings.append(Ending.unpaid(chain.lost))
        source = shift * cdfs
        for ending in endings:
            # A stationary problem has no step over which to spread the payments, and its origin is 0.
            source += cells.projected(self._edges, self._spread_over_step(ending, chain, t) if shift else ending)
        # Each call is one of the two stages of a step, and reports that share of the whole march as its progress.
        stage_count = 2 * (~self._grid.is_instant).sum()
        self._report(1 / max(stage_count, 1))
        return self._sweeps(self._grid.chain_time(t), shift).solve(source, cdfs, self._accuracy)

    def carry(self, t: float, duration: float, cdfs: Cdfs) -> Cdfs:
        """Returns the CDFs so much earlier, if the state stands still while rewards accrue and are discounted."""
        remap = self._accrual(self._grid.chain_time(t), duration)
        return cdfs if remap is None else remap(cdfs)

    def cross(self, t: float, date_map: DateMap, cdfs: Cdfs) -> Cdfs:
        """Returns the CDFs just before the instant that ends at `t`, from those just after it."""
        # Each term of the map has the CDF where it lands, times its chance.
        # A term is the paths from one node that go on and are paid one amount. The axes are `[term, cell, mode]`.
        terms = (date_map.links @ cdfs.reshape(len(cdfs), -1)).reshape(-1, *cdfs.shape[1:])
        if date_map.amounts.any():
            shifts = self._date_shifts(date_map)
            # The remap takes a CDF to be 1 above the last cell, whereas a term is only its chance there.
            terms = shifts(terms) + (date_map.chances[:, None, None] - 1) * shifts.from_above
        going_on = (date_map.by_node @ terms.reshape(-1, cdfs[0].size)).reshape(cdfs.shape)
        return going_on + self.ending_cdfs(date_map.ending, t)

    def ending_cdfs(self, ending: Ending, t: float) -> Cdfs:
        """Returns the CDFs of what an ending pays at time `t`, measured from the origin, times each node's weights."""
        from_origin = ending.laws.shifted(np.array([-self._origin(t)]))
        return cells.projected(self._edges, Ending(ending.weights, from_origin))

    def _spread_over_step(self, ending: Ending, chain: Chain, t: float) -> Ending:
        """Returns the ending with its payments spread over the time step that holds `t`, as of that step's middle."""
        step_end = np.searchsorted(self._grid.times, t, "right")
        early, late = self._grid.times[step_end - 1 : step_end + 1]
        return spread_over_step(ending, chain, (early + late) / 2, late - early, self._origin)

    def _new_sweeps(self, t: float, shift: float) -> Sweeps:
        """Returns the factorised linear equation that `resolve` solves."""
        chain = self._grid.chain(t)
        if shift:  # `carry` takes the discount, and all rewards but those of reflection
            reward = chain.pushing
            rate = np.zeros_like(chain.rate)
        else:
            reward = chain.reward
            rate = chain.rate
        paying = None if chain.payments is None else cells.PayingJumps.of(self._edges, chain.payments)
        # With no transport, all cells share one factorisation. Jumps that pay link the cells, so `Sweeps` needs a
        # transport for them even if that is 0.
        has_transport = reward.any() or rate.any() or paying is not None
        transport = cells.transport(self._edges, reward, rate) if has_transport else None
        # `unpaid` is the generator without the landings of the jumps that pay, which `paying` adds back.
        return Sweeps(chain.unpaid, shift, transport, paying)

    def _new_accrual(self, t: float, duration: float) -> cells.Remap | None:
        """Returns the map that `carry` applies, or `None` if it would change nothing."""
        chain = self._grid.chain(t)
        # What reflection pays is in the linear solve. The origin earns its income too, so only the excess moves a CDF.
        gain, factor = accrual(chain.reward - chain.pushing - self._origin.income, chain.rate, duration)
        return cells.Remap.of(self._edges, gain, factor) if gain.any() or chain.rate.any() else None

    def _new_date_shifts(self, date_map: DateMap) -> cells.Remap:
        """Returns the map that shifts the CDF of each of a date's terms by the amount that it pays."""
        return cells.Remap.of(self._edges, date_map.amounts, np.ones(len(date_map.amounts)))


def _first_axis(pilot: Pilot, grid: Grid, starts: Float[np.ndarray, "start d"]) -> Axis:
    """Returns an axis whose range and grading come from the pilot's means and variances alone."""
    # The origin has an income only if the discount rate is constant, so any node at which paths can be gives its rate.
    chain = pilot.chains()[0]
    first_free_node = chain.is_free.argmax()
    rate = chain.rate[first_free_node]
    origin = Annuity(_typical_income(pilot, chain.reward[first_free_node], rate), rate, pilot.grid.times[-1])
    low, high, grading = return_range(pilot, grid, starts, origin)
    # The edges do not move in time, so the anchors are placed where the payments are at the first time.
    anchors = fixed_payments(grid)[:_MOST_ANCHORS] - origin(grid.times[0])
    return Axis(origin, grading, low, high, anchors)


def _typical_income(pilot: Pilot, reward: float, rate: float) -> float:
    """Returns the reward rate whose annuity should be the origin of the axis, or 0 if the origin should stay fixed.

    Measured from the annuity of the mean reward rate, the laws hardly move in time, provided that most paths last until
    the end. `reward` and `rate` are the reward rate and the discount rate at any one node where paths can be.
    """
    problem = pilot.grid.problem
    if pilot.grid.is_stationary or not problem.has_constant_discount:
        return 0.0
    if problem.reward.is_constant and not problem.reflectors:
        return reward
    final_discount = np.exp(-rate * np.ptp(pilot.grid.times))
    # The pilot's mass is discounted, so this asks whether fewer than half of the paths last until the end.
    most_end_early = pilot.present[-1].sum() < final_discount * pilot.present[0].sum() / 2
    if final_discount < _LEAST_LASTING or most_end_early:
        return 0.0
    # Averaging the excess over one node's reward gives that reward exactly if all nodes share it.
    steps = zip(pilot.visits, pilot.chains(), strict=True)
    excess = sum(visits @ (chain.reward - reward) for visits, chain in steps)
    return reward + excess / pilot.visits.sum()
