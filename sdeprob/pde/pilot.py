"""One coarse solve on a trial mesh: where paths go, and how much of the return depends on each place."""

from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import divide, root
from sdeprob.errors import SolverError
from sdeprob.pde.chain import Chain
from sdeprob.pde.dates import DateMap
from sdeprob.pde.jump_operator import JumpOperator
from sdeprob.pde.marching import NEVER_FADES, Factors, Grid, ReturnMoments, income


class Pilot(NamedTuple):
    """Arrays over `[time, node]`, from the monotone chain and implicit Euler steps.

    Visits are discounted, and summed over the starts with each divided by the scale of its law.
    """

    grid: Grid
    moments: ReturnMoments
    visits: np.ndarray  # time spent, in the step that begins at each time
    present: np.ndarray  # mass, at each time
    scales: np.ndarray  # for each start

    @property
    def deviation(self) -> np.ndarray:
        return root(self.moments.variance)

    @property
    def lifetime(self) -> float:
        return float(self.visits.sum() / (1 / self.scales).sum())

    def chains(self) -> list[Chain]:
        """One for each step. No time is spent in an instant, so it takes that of the step before."""
        steps = np.arange(len(self.visits)) - np.r_[self.grid.is_instant, False][: len(self.visits)]
        return [_chain(self.grid, t) for t in self.grid.times[steps]]

    def date_maps(self) -> list[tuple[int, DateMap]]:
        """Those that move the state, each with the index of its step."""
        grid = self.grid
        is_moved = any(dated.update for dated in self.grid.problem.dated)
        maps = [(step, grid.date_map(grid.times[step + 1], monotone=True)) for step in np.flatnonzero(grid.is_instant)]
        return [(int(step), found) for step, found in maps if found and is_moved]

    def escapes(self) -> np.ndarray:
        """`[side, axis]`: how often a path runs into each cut edge."""
        counts = sum(
            np.einsum("sna,n->sa", chain.escape, spent) for chain, spent in zip(self.chains(), self.visits, strict=True)
        )
        for step, found in self.date_maps():
            counts += np.einsum("sna,n->sa", np.minimum(found.overrun, 1), self.present[step])
        return counts / (1 / self.scales).sum()

    def cut_errors(self, axis: int) -> np.ndarray:
        """`[side, node]`: the error, over all starts, of ending the mesh at each node of an axis.

        To first order it is the number of jumps that this stops, times the change that each would bring.
        """
        mesh = self.grid.mesh
        size = self.grid.mesh.shape[axis]

        def lines(values: np.ndarray) -> np.ndarray:
            return np.moveaxis(values.reshape(-1, *mesh.shape), axis + 1, 1).reshape(len(values), size, -1)

        mean = lines(self.moments.mean)
        deviation = lines(self.deviation)
        if self.grid.problem.is_open_ended:  # a stopped path ends, unpaid
            losses = np.maximum(*(abs(mean[:, part]) + deviation[:, part] for part in (np.s_[1:], np.s_[:-1])))
        else:
            losses = abs(np.diff(mean, axis=1)) + abs(np.diff(deviation, axis=1))
        errors = np.zeros((2, size))
        index = mesh.indices[:, axis]
        for time, (chain, spent) in enumerate(zip(self.chains(), self.visits, strict=True)):
            links = chain.generator.tocoo()
            for side, is_crossing in enumerate(
                (index[links.col] < index[links.row], index[links.col] > index[links.row])
            ):
                rates = np.bincount(links.row, abs(links.data) * is_crossing, mesh.size) + chain.escape[side, :, axis]
                # An edge flattens the values beside it, so it takes the largest loss nearby.
                at_edge = 2 * (losses[time, -4:] if side else losses[time, :4]).max(0, keepdims=True)
                ahead = np.r_[losses[time], at_edge] if side else np.r_[at_edge, losses[time]]
                errors[side] += (lines((spent * rates * chain.is_free)[None])[0] * ahead).sum(-1)
            if chain.jumps:
                errors += _cut_jumps(chain.jumps, spent, losses[time, :, 0], ends_paths=self.grid.problem.is_open_ended)
        for step, found in self.date_maps():
            arrived = lines(self.present[step + 1][None])[0]
            overrun = lines(found.overrun[..., axis] * self.present[step])
            errors += _cut_landings(arrived, overrun, losses[step + 1])
        return np.array([np.maximum.accumulate(errors[0]), np.maximum.accumulate(errors[1, ::-1])[::-1]])

    def late_errors(self) -> np.ndarray:
        """For each time, the error over all starts of paying nothing from then on."""
        errors = (self.present * (abs(self.moments.mean) + self.deviation)).sum(-1)
        return np.maximum.accumulate(errors[::-1])[::-1]


def run_pilot(grid: Grid, starts: np.ndarray, times: np.ndarray) -> Pilot:
    moments = _moments(grid)
    factors = Factors()
    placement = grid.mesh.interpolation(starts, 2)
    first = np.clip(np.searchsorted(grid.times, times, "right") - 1, 0, max(len(grid.times) - 2, 0))
    mean, variance = ((placement @ array.T)[np.arange(len(starts)), first] for array in moments)
    scales = np.where(root(variance) > 1e-12 * abs(mean), root(variance), abs(mean))
    scales = np.maximum(scales, 1e-3 * scales.max()) if scales.max() > 1e-150 else np.ones(len(starts))

    mass = np.zeros(grid.mesh.size)
    visits = []
    present = []
    for index, (t, shift) in enumerate(_implicit_steps(grid)):
        present.append(mass + placement.T @ ((first == index) / scales))
        if shift == np.inf:
            found = grid.date_map(grid.times[index + 1], monotone=True)
            mass = present[-1][found.source] @ found.links if found else present[-1]
            visits.append(np.zeros(grid.mesh.size))
            continue
        chain = _chain(grid, t)
        visits.append(factors.solve(chain.generator, shift + chain.rate, present[-1], "T"))
        leaving = shift + chain.rate + chain.lost + sum(ending.weights.sum(1) for ending in chain.endings)
        if visits[-1].min() < -visits[-1].max() or not np.isclose(
            leaving @ visits[-1], present[-1].sum(), 1e-3, 1e-200
        ):
            raise SolverError(NEVER_FADES)
        mass = shift * visits[-1]
    present += [] if grid.is_stationary else [mass]
    return Pilot(grid, moments, np.abs(visits), np.abs(present), scales)


def _cut_landings(arrived: np.ndarray, overrun: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """`[side, node]`. An update that lands beyond an edge misses the change of the return over every cell between."""
    errors = []
    for side, order in enumerate((np.s_[::-1], np.s_[:])):
        beyond = np.cumsum(arrived[order][::-1], 0)[-2::-1]
        lost = np.r_[(beyond * losses[order]).sum(-1), 2 * overrun[side].sum() * losses[order][-4:].max()]
        errors.append(np.cumsum(lost[::-1])[::-1][order])
    return np.array(errors)


def _cut_jumps(jumps: JumpOperator, spent: np.ndarray, losses: np.ndarray, *, ends_paths: bool) -> np.ndarray:
    """`[side, node]`. A jump that is stopped short misses the change over every cell that it would have crossed."""
    flows = spent[:, None] * abs(jumps.rates.toarray())
    errors = []
    for side, order in enumerate((np.s_[::-1], np.s_[:])):
        upwards = np.triu(flows[order, order], 1)
        crossing = np.cumsum(upwards.sum(1) - upwards.sum(0) + (spent * jumps.escape[side])[order])[:-1]
        crossing = np.minimum(abs(crossing), np.cumsum(upwards.sum(0)[::-1])[-2::-1] + spent @ jumps.escape[side])
        lost = np.r_[crossing * losses[order], 2 * spent @ jumps.overrun[side] * losses[order][-4:].max()]
        errors.append((np.r_[lost[:-1], 0] if ends_paths else np.cumsum(lost[::-1])[::-1])[order])
    return np.array(errors)


def _chain(grid: Grid, t: float) -> Chain:
    """The diffusion that a monotone chain adds would fatten tails without end: on a plane, and in a risk of ruin."""
    problem = grid.problem
    return grid.chain(t, monotone=problem.dimension == 1 and not (problem.jumps and problem.is_open_ended))


def _implicit_steps(grid: Grid) -> list[tuple[float, float]]:
    """The start of each step, and one over its length."""
    if grid.is_stationary:
        return [(grid.times[0], 0.0)]
    return [(early, 1 / length if length else np.inf) for _, early, length in grid.steps()][::-1]


def _moments(grid: Grid) -> ReturnMoments:
    """`(β - L) V = r`, and `(2β - L) Var = |σᵀ∇V|²` without the diffusion that the chain added."""
    final = grid.final()
    for_mean = Factors()
    for_variance = Factors()
    mean = final.mean()
    history = [(mean, final.mean_square_from(mean))]
    for index, (t, shift) in list(enumerate(_implicit_steps(grid)))[::-1]:
        later_mean, later_variance = history[-1]
        if shift == np.inf:
            found = grid.date_map(grid.times[index + 1], monotone=True)
            mean = found.mean(later_mean) if found else later_mean
            history.append((mean, found.variance(mean, later_mean, later_variance) if found else later_variance))
            continue
        chain = _chain(grid, t)
        source = shift * later_mean + income(chain)
        mean = for_mean.solve(chain.generator, shift + chain.rate, source)
        links = (chain.generator - chain.jumps.rates if chain.jumps else chain.generator).tocoo()
        source = np.bincount(links.row, links.data * (mean[links.col] - mean[links.row]) ** 2, len(mean))
        source = chain.fidelity * (source + chain.lost * mean**2) + shift * later_variance
        if chain.jumps:
            source += chain.jumps.surprise(mean) + sum(ending.mean_square_from(mean) for ending in chain.jumps.endings)
        for ending in chain.endings[: len(grid.problem.absorbers)]:
            drawn = ending.weights @ ending.laws.central_moment(2)
            source += drawn + np.where(chain.is_free, chain.fidelity, 0) * (ending.mean_square_from(mean) - drawn)
        history.append((mean, for_variance.solve(chain.generator, shift + 2 * chain.rate, source)))
    means, variances = zip(*history[::-1][: len(grid.times)], strict=True)
    return ReturnMoments(np.array(means), np.maximum(variances, 0))


def marginal(pilot: Pilot, axis: int) -> np.ndarray:
    """The share of visits at each node of an axis, with the horizon counted where it pays."""
    weight = divide(pilot.visits.sum(0), pilot.visits.sum())
    if pilot.grid.problem.is_open_ended:
        # Paths that drift off for good spend most of their time where nothing is paid.
        losses = (abs(pilot.moments.mean) + pilot.deviation).max(0) / pilot.scales.min()
        weight = weight * np.clip(4 * losses, 1e-12, 1) ** 2
    if pilot.grid.reaches_horizon and pilot.grid.problem.terminal is not None:
        weight = weight + pilot.present[-1] / (1 / pilot.scales).sum()
    shares = np.bincount(pilot.grid.mesh.indices[:, axis], weight)
    return divide(shares, shares.sum())
