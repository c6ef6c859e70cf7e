"""The pilot run: a coarse solve on a trial mesh, which shows where paths go and how much each place matters.

It takes implicit Euler steps: backwards for the mean and the variance of the return, and forwards for the mass of the
paths. Together these estimate the error of cutting the mesh short at any node, or the time at any step.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import divide, root
from sdeprob.errors import SolverError
from sdeprob.pde.chain import Chain
from sdeprob.pde.dates import DateMap
from sdeprob.pde.jump_operator import JumpOperator
from sdeprob.pde.marching import NEVER_FADES, Factors, Grid, ReturnMoments, income
from sdeprob.pde.mesh import Mesh

# An edge flattens the solution beside it, so the loss in a cell beyond it is guessed from the largest loss nearby.
_EDGE_CELLS = 4  # the cells that count as nearby
_EDGE_FACTOR = 2  # times that largest loss

_NO_DEVIATION = 1e-12  # a deviation below this share of the mean is rounding
_LEAST_SCALE = 1e-3  # of any start's law, as a share of the largest
_MASS_TOLERANCE = 1e-3  # the share of the mass that a step may fail to account for

# These order an axis so that it runs towards its lower edge, and towards its upper edge.
_TOWARDS_EDGE = (np.s_[::-1], np.s_[:])


class Pilot(NamedTuple):
    """The results of a pilot run.

    Mass is discounted, and is summed over the starts, each of which has the weight `1 / scale`. So a mass times a
    change in the return is an error in units of each start's own scale.

    Attributes:
        grid: The trial grid.
        moments: The mean and the variance of the return, from each node at each time.
        visits: The time that the mass spends at each node, in each step.
        present: The mass at each node, at each time.
        scales: For each start, the standard deviation of its return, or the size of its mean if it has none. This is
            not the scale of a law's own errors, which is the mean absolute deviation.
    """

    grid: Grid
    moments: ReturnMoments
    visits: Float[np.ndarray, "step node"]
    present: Float[np.ndarray, "time node"]
    scales: Float[np.ndarray, " start"]

    @property
    def deviation(self) -> Float[np.ndarray, "time node"]:
        """The standard deviation of the return."""
        return root(self.moments.variance)

    @property
    def initial_mass(self) -> float:
        """The sum of the starts' weights."""
        return (1 / self.scales).sum()

    @property
    def lifetime(self) -> float:
        """The mean discounted time for which a path lasts."""
        return float(self.visits.sum() / self.initial_mass)

    def chains(self) -> list[Chain]:
        """Returns the chain of each step. No time is spent in an instant, which takes the chain of the step before."""
        steps = np.arange(len(self.visits))
        if not self.grid.is_stationary:
            steps[self.grid.is_instant] -= 1
        return [_pilot_chain(self.grid, t) for t in self.grid.times[steps]]

    def date_maps(self) -> list[tuple[int, DateMap]]:
        """Returns the index and the map of each instant that has a map, if any date updates the state.

        They serve to measure the errors of cuts. A date that updates nothing cannot take a path past a cut.
        """
        grid = self.grid
        if not any(dated.update for dated in grid.problem.dated):
            return []
        maps = []
        for step in np.flatnonzero(grid.is_instant):
            if date := grid.date_map(grid.times[step + 1], monotone=True):
                maps.append((int(step), date))
        return maps

    def escapes(self) -> Float[np.ndarray, "2 d"]:
        """Returns the mean discounted number of times that a path runs into each axis's lower and upper cut."""
        counts = np.zeros((2, len(self.grid.mesh.axes)))
        for chain, visits in zip(self.chains(), self.visits, strict=True):
            counts += np.einsum("sna,n->sa", chain.escape, visits)
        for step, date in self.date_maps():
            counts += np.einsum("sna,n->sa", np.minimum(date.overrun, 1), self.present[step])
        return counts / self.initial_mass

    def cut_errors(self, axis: int) -> Float[np.ndarray, "2 along"]:
        """Returns the error, over all starts, of making each node of an axis its lower edge, and its upper edge.

        To first order, that is the number of moves that the edge would stop, times the loss from stopping each. The
        errors are raised where needed so that they never grow as an edge moves outwards.
        """
        mesh = self.grid.mesh
        losses = self._losses(axis)
        errors = np.zeros((2, mesh.shape[axis]))
        for step, (chain, visits) in enumerate(zip(self.chains(), self.visits, strict=True)):
            errors += _cut_moves(mesh, axis, chain, visits, losses[step])
            if chain.jumps:
                ends_paths = self.grid.problem.is_open_ended
                errors += _cut_jumps(chain.jumps, visits, losses[step, :, 0], ends_paths=ends_paths)
        for step, date in self.date_maps():
            arrived = _by_axis(mesh, axis, self.present[step + 1])
            overrun = _by_axis(mesh, axis, date.overrun[..., axis] * self.present[step])
            errors += _cut_landings(arrived, overrun, losses[step + 1])
        return np.array([np.maximum.accumulate(errors[0]), np.maximum.accumulate(errors[1, ::-1])[::-1]])

    def late_errors(self) -> Float[np.ndarray, " time"]:
        """Returns, for each time, the error over all starts of paying nothing from then on, or from any later time.

        The error is the mass that is left, times a bound on the mean size of its return. The maximum over later times
        keeps a span from being cut at a moment when that happens to be small.
        """
        errors = (self.present * (abs(self.moments.mean) + self.deviation)).sum(-1)
        return np.maximum.accumulate(errors[::-1])[::-1]

    def _losses(self, axis: int) -> Float[np.ndarray, "time along-1 across"]:
        """Returns how much the law of the return changes if a move across each cell of an axis is stopped.

        The change in the mean plus the change in the standard deviation stands for W₁. The axis `along` is this axis of
        the mesh, and `across` runs over the nodes of the other, if there is one.
        """
        mean = _by_axis(self.grid.mesh, axis, self.moments.mean)
        deviation = _by_axis(self.grid.mesh, axis, self.deviation)
        if self.grid.problem.is_open_ended:  # a path that is stopped ends unpaid, and so loses its whole return
            size = abs(mean) + deviation
            return np.maximum(size[:, 1:], size[:, :-1])
        return abs(np.diff(mean, axis=1)) + abs(np.diff(deviation, axis=1))


def run_pilot(grid: Grid, starts: Float[np.ndarray, "start d"], times: Float[np.ndarray, " start"]) -> Pilot:
    """Runs the pilot on a trial grid, for paths that begin at these starts and times."""
    moments = _moments(grid)
    # This `[start, node]` matrix interpolates linearly, so it puts no negative mass on any node.
    placement = grid.mesh.interpolation(starts, 2)
    first_step = np.clip(np.searchsorted(grid.times, times, "right") - 1, 0, max(len(grid.times) - 2, 0))
    # Each product has the axes `[start, time]`, and each start is read at the beginning of its own first step.
    mean, variance = ((placement @ moment.T)[np.arange(len(starts)), first_step] for moment in moments)
    scales = _scales(mean, root(variance))

    factors = Factors()
    mass = np.zeros(grid.mesh.size)
    visits = []
    present = []
    for step, (t, shift) in enumerate(_implicit_steps(grid)):
        # Each start's mass enters in the step that holds its own time.
        mass = mass + placement.T @ ((first_step == step) / scales)
        present.append(mass)
        if shift == np.inf:
            visits.append(np.zeros(grid.mesh.size))
            if date := grid.date_map(grid.times[step + 1], monotone=True):
                mass = mass[date.source] @ date.links
        else:
            visits.append(_visits_in_step(_pilot_chain(grid, t), shift, mass, factors))
            # In an implicit Euler step, the time spent at a node is the step's length times the mass there at its end.
            mass = shift * visits[-1]
    if not grid.is_stationary:
        present.append(mass)
    # A chain that is not monotone can leave small negative masses, which must not cancel errors elsewhere.
    return Pilot(grid, moments, np.abs(visits), np.abs(present), scales)


def marginal(pilot: Pilot, axis: int) -> Float[np.ndarray, " along"]:
    """Returns the share of the visits at each node of an axis. If the horizon pays, the mass then counts as well.

    The meshes are graded by these shares, so they say where accuracy matters as well as where paths are.
    """
    problem = pilot.grid.problem
    weights = divide(pilot.visits.sum(0), pilot.visits.sum())
    if problem.is_open_ended:
        # Paths that drift off for good spend most of their time where nothing is paid, so those visits count for less.
        at_stake = (abs(pilot.moments.mean) + pilot.deviation).max(0) / pilot.scales.min()
        # A node counts in full if a quarter of the smallest scale is at stake there. That and the square are empirical.
        weights = weights * np.clip(4 * at_stake, 1e-12, 1) ** 2
    if pilot.grid.reaches_horizon and problem.terminal is not None:
        weights = weights + pilot.present[-1] / pilot.initial_mass
    shares = np.bincount(pilot.grid.mesh.indices[:, axis], weights)
    return divide(shares, shares.sum())


def _pilot_chain(grid: Grid, t: float) -> Chain:
    """Returns the chain that the pilot uses at time `t`, which is monotone where that does no harm.

    The diffusion that a monotone chain adds would fatten the tails without end on a plane, and in a risk of ruin (jumps
    with neither a horizon nor a discount).
    """
    problem = grid.problem
    is_risk_of_ruin = bool(problem.jumps) and problem.is_open_ended
    return grid.chain(t, monotone=problem.dimension == 1 and not is_risk_of_ruin)


def _implicit_steps(grid: Grid) -> list[tuple[float, float]]:
    """Returns the start of each step, in order, with its shift `1 / length`.

    The shift is infinite for an instant. A stationary problem has one endless step, whose shift is 0.
    """
    if grid.is_stationary:
        return [(grid.times[0], 0.0)]
    backwards = [(early, 1 / length if length else np.inf) for _, early, length in grid.steps()]
    return backwards[::-1]


def _scales(mean: Float[np.ndarray, " start"], deviation: Float[np.ndarray, " start"]) -> Float[np.ndarray, " start"]:
    """Returns `Pilot.scales`, from the moments of each start's return. They are all 1 if every return is 0.

    A scale has a floor, since a start's weight is its reciprocal, and a start whose return is nearly certain would
    otherwise decide the whole mesh.
    """
    scales = np.where(deviation > _NO_DEVIATION * abs(mean), deviation, abs(mean))
    if scales.max() > 1e-150:
        return np.maximum(scales, _LEAST_SCALE * scales.max())
    return np.ones(len(scales))


def _visits_in_step(
    chain: Chain, shift: float, mass: Float[np.ndarray, " node"], factors: Factors
) -> Float[np.ndarray, " node"]:
    """Returns the time that this mass spends at each node in one step, by solving `(shift + β - L)ᵀ visits = mass`.

    All the mass must outlast the step, end or be discounted away. If it does not add up, or if the visits are mostly
    negative, the matrix is as good as singular.
    """
    visits = factors.solve(chain.generator, shift + chain.rate, mass, "T")
    leaving = shift + chain.rate + chain.lost + sum(ending.weights.sum(1) for ending in chain.endings)
    if visits.min() < -visits.max() or not np.isclose(leaving @ visits, mass.sum(), _MASS_TOLERANCE, 1e-200):
        if np.min(chain.rate) < 0:
            raise SolverError("discount_rate is far below 0 in part of the grid: give a smaller over=, or bound it.")
        raise SolverError(NEVER_FADES)
    return visits


def _moments(grid: Grid) -> ReturnMoments:
    """Returns the mean `V` and the variance `W` of the return, at each of the grid's times.

    For the generator `L` and the discount rate `β`, they solve `-dV/dt = (L - β) V + income` and
    `-dW/dt = (L - 2β) W + |σᵀ∇V|²`. Jumps and endings add to the last term.
    """
    final = grid.final()
    mean_factors = Factors()
    variance_factors = Factors()
    mean = final.mean()
    variance = final.mean_square_from(mean)
    history = [(mean, variance)]
    for step, (t, shift) in reversed(list(enumerate(_implicit_steps(grid)))):
        later_mean, later_variance = history[-1]
        if shift != np.inf:
            chain = _pilot_chain(grid, t)
            mean = mean_factors.solve(chain.generator, shift + chain.rate, shift * later_mean + income(chain))
            source = _variance_source(chain, len(grid.problem.absorbers), mean, shift * later_variance)
            variance = variance_factors.solve(chain.generator, shift + 2 * chain.rate, source)
        elif date := grid.date_map(grid.times[step + 1], monotone=True):
            mean = date.mean(later_mean)
            variance = date.variance(mean, later_mean, later_variance)
        history.append((mean, variance))
    # A stationary problem has one time, so the values that its one step began from are dropped.
    means, variances = zip(*history[::-1][: len(grid.times)], strict=True)
    return ReturnMoments(np.array(means), np.maximum(variances, 0))


def _variance_source(
    chain: Chain, absorbers: int, mean: Float[np.ndarray, " node"], from_later: Float[np.ndarray, " node"]
) -> Float[np.ndarray, " node"]:
    """Returns `from_later` plus the rate at which the chain's moves add to the variance of the return.

    Each move adds its rate times the square of the change that it makes to the mean return. The moves that stand for
    the diffusion are scaled by `chain.fidelity`, which leaves out the diffusion that the chain added.

    A path that is `lost` is paid nothing, so the change is its whole mean. `absorbers` is their number: so many of
    `chain.endings` are reached by the diffusion, and the rest by jumps.
    """
    local = chain.generator - chain.jumps.rates if chain.jumps else chain.generator
    links = local.tocoo()
    by_diffusion = np.bincount(links.row, links.data * (mean[links.col] - mean[links.row]) ** 2, len(mean))
    source = chain.fidelity * (by_diffusion + chain.lost * mean**2) + from_later
    if chain.jumps:
        by_jumps_that_end = sum(ending.mean_square_from(mean) for ending in chain.jumps.endings)
        source += chain.jumps.variance_rate(mean) + by_jumps_that_end
    # Reaching an absorber is a move of the diffusion, and is scaled like one, but the payment's own variance is not. A
    # node beyond the boundary makes no such move.
    for ending in chain.endings[:absorbers]:
        by_the_payment = ending.weights @ ending.laws.central_moment(2)
        by_the_move = ending.mean_square_from(mean) - by_the_payment
        source += by_the_payment + np.where(chain.is_free, chain.fidelity, 0) * by_the_move
    return source


def _by_axis(
    mesh: Mesh, axis: int, values: Float[np.ndarray, "*batch node"]
) -> Float[np.ndarray, "*batch along across"]:
    """Returns values at the nodes, arranged by the index along this axis and then by the indices along the others."""
    batch = values.shape[:-1]
    on_mesh = values.reshape(*batch, *mesh.shape)
    return np.moveaxis(on_mesh, len(batch) + axis, len(batch)).reshape(*batch, mesh.shape[axis], -1)


def _cut_moves(
    mesh: Mesh, axis: int, chain: Chain, visits: Float[np.ndarray, " node"], losses: Float[np.ndarray, "along-1 across"]
) -> Float[np.ndarray, "2 along"]:
    """Returns one step's part of `Pilot.cut_errors`, from the moves outwards that an edge at each node would stop."""
    links = chain.generator.tocoo()
    index = mesh.indices[:, axis]
    goes_down = index[links.col] < index[links.row]
    goes_up = index[links.col] > index[links.row]
    # Each node gets the loss of the cell on its outer side. That cell is off the mesh for the last node, and is
    # guessed.
    loss_below = np.r_[_EDGE_FACTOR * losses[:_EDGE_CELLS].max(0, keepdims=True), losses]
    loss_above = np.r_[losses, _EDGE_FACTOR * losses[-_EDGE_CELLS:].max(0, keepdims=True)]
    errors = []
    for side, (goes_out, loss) in enumerate([(goes_down, loss_below), (goes_up, loss_above)]):
        # `chain.escape` adds the moves that the mesh's own edge already stops. Rates count by their size, since a chain
        # that is not monotone has negative ones. Nodes that are not free are left out, since no path can be there.
        rates = np.bincount(links.row, abs(links.data) * goes_out, mesh.size) + chain.escape[side, :, axis]
        stopped = _by_axis(mesh, axis, visits * rates * chain.is_free)
        errors.append((stopped * loss).sum(-1))
    return np.array(errors)


def _cut_landings(
    arrived: Float[np.ndarray, "along across"],
    overrun: Float[np.ndarray, "2 along across"],
    losses: Float[np.ndarray, "along-1 across"],
) -> Float[np.ndarray, "2 along"]:
    """Returns one date's part of `Pilot.cut_errors`, given the mass that has `arrived` at each node after it.

    An update that lands beyond an edge misses the change of the return over every cell in between.
    """
    errors = []
    for side, outwards in enumerate(_TOWARDS_EDGE):
        mass_beyond_cell = _sums_from(arrived[outwards])[1:]
        in_cells = (mass_beyond_cell * losses[outwards]).sum(-1)
        past_the_mesh = _EDGE_FACTOR * overrun[side].sum() * losses[outwards][-_EDGE_CELLS:].max()
        errors.append(_sums_from(np.r_[in_cells, past_the_mesh])[outwards])
    return np.array(errors)


def _cut_jumps(
    jumps: JumpOperator, visits: Float[np.ndarray, " node"], losses: Float[np.ndarray, " node-1"], *, ends_paths: bool
) -> Float[np.ndarray, "2 node"]:
    """Returns one step's part of `Pilot.cut_errors`, from the model's own jumps.

    A jump that is stopped short misses the change of the return over every cell that it would have crossed. If an edge
    `ends_paths`, the jump has the loss of the first of those cells alone, which is then the whole return.

    So the error of an edge at a node is the sum of `crossings * losses` over all the cells beyond it, or else that
    product for the next cell alone.
    """
    # This is the number of jumps in the step, with the axes `[from node, to node]`. Below, both axes are ordered
    # towards one edge, so that the jumps towards it lie above the diagonal.
    counts = visits[:, None] * abs(jumps.rates.toarray())
    errors = []
    for side, outwards in enumerate(_TOWARDS_EDGE):
        outward_counts = np.triu(counts[outwards, outwards], 1)
        departures = outward_counts.sum(1)
        arrivals = outward_counts.sum(0)
        escapes = (visits * jumps.escape[side])[outwards]
        # The jumps across a cell are those that leave before it, less those that arrive before it. Far out, that
        # difference is all rounding, so it is held to the number that arrive anywhere beyond the cell.
        crossings = np.cumsum(departures - arrivals + escapes)[:-1]
        crossings = np.minimum(abs(crossings), _sums_from(arrivals)[1:] + visits @ jumps.escape[side])
        in_cells = crossings * losses[outwards]
        if ends_paths:
            errors.append(np.r_[in_cells, 0][outwards])
        else:
            past_the_mesh = _EDGE_FACTOR * visits @ jumps.overrun[side] * losses[outwards][-_EDGE_CELLS:].max()
            errors.append(_sums_from(np.r_[in_cells, past_the_mesh])[outwards])
    return np.array(errors)


def _sums_from(values: np.ndarray) -> np.ndarray:
    """Returns, for each index on the first axis, the sum of the values from that index to the end."""
    return np.cumsum(values[::-1], 0)[::-1]
