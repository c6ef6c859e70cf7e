"""The atoms of the return, each from a linear equation of its own.

A path has a return known in advance while it stays on a plateau of the reward, and then meets a
fixed payment or never ends. The chance of that solves `L m = 0` on the plateau, with `m = 0` off it.
"""

from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob.pde.chain import Chain
from sdeprob.pde.dates import DateMap
from sdeprob.pde.marching import Factors, Grid
from sdeprob.pde.payouts import Ending

_MOST_PLATEAUS = 4
_MOST_ATOMS = 32
_ROUNDING = 1e-11
_NEVER = 1e-9  # of the discount rate: a path that outlives this clock counts as never ending


class Atoms(NamedTuple):
    places: np.ndarray  # [time, atom]
    masses: np.ndarray  # [time, node, atom]


def find_atoms(grid: Grid) -> Atoms:
    """At `grid.kept_times`."""
    places, plateaus = _candidates(grid)
    first_dated = len(places)
    (dates, dated_places, dated_plateaus) = _on_dates(grid)
    places = np.r_[places, dated_places]
    plateaus = np.r_[plateaus, dated_plateaus]
    size = grid.mesh.size
    factors = [Factors() for _ in places]

    def resolve(t: float, shift: float, values: np.ndarray) -> np.ndarray:
        """The last row holds the places, which move as the return of a path that stays on the plateau."""
        chain = grid.chain(t)
        solved = np.empty_like(values)
        unpaid = chain.unpaid
        forever = _forever(chain) if grid.is_stationary else np.zeros(size)
        for which, node in enumerate(plateaus):
            place = values[-1, which]
            speed = 0.0
            if shift:
                place = (shift * place + chain.reward[node]) / (shift + chain.rate[node])
                speed = chain.reward[node] - chain.rate[node] * place
            on_plateau = _is_close(chain.reward, chain.rate * place + speed) | (~chain.is_free & (chain.pushing == 0))
            source = shift * values[:-1, which]
            if which < first_dated:
                source += forever + chain.lost * (place == 0) + sum(_mass_at(one, place) for one in chain.endings)
            killing = 1e12 * (abs(chain.generator.diagonal()) + shift + chain.rate) * ~on_plateau
            solved[:-1, which] = factors[which].solve(unpaid, shift + forever + killing, source * on_plateau)
            solved[-1, which] = place
        return solved

    def cross(t: float, found: DateMap, values: np.ndarray) -> np.ndarray:
        """An atom moves by the commonest amount that the date pays, and keeps the paths that are paid just that."""
        amounts, term = np.unique(np.r_[found.amounts, 0.0], return_inverse=True)
        usual = np.bincount(term, np.r_[found.chances, 1e-9]).argmax()
        kept = found.by_node @ ((term[:-1] == usual)[:, None] * (found.links @ values[:-1]))
        crossed = np.r_[kept, values[-1:] + amounts[usual]]
        for which in first_dated + np.flatnonzero(dates == t):
            crossed[:, which] = [*_mass_at(found.ending, places[which]), places[which]]
        return crossed

    if not len(places):
        return Atoms(np.zeros((len(grid.kept_times), 0)), np.zeros((len(grid.kept_times), size, 0)))
    final = grid.final()
    last = [[*_mass_at(final, place) * (which < first_dated), place] for which, place in enumerate(places)]
    kept = grid.march(np.array(last).T, resolve, cross)
    return Atoms(kept[:, -1], kept[:, :-1])


def fixed_payments(grid: Grid) -> np.ndarray:
    """The amounts that absorbers pay with a probability of their own."""
    chain = grid.chain(grid.times[0])
    amounts = [np.zeros(0)]
    for absorber, ending in zip(grid.problem.absorbers, chain.endings, strict=False):
        if ending.weights.nnz and not absorber.payment.draw.reads("t"):
            amounts.append(_common(ending, 1 if grid.problem.dimension == 1 else len(ending.laws.low) / 8))
    by_jumps = chain.jumps.endings if chain.jumps else []
    amounts += [_common(ending, 1) for ending in by_jumps if ending.laws.low.size <= _MOST_PLATEAUS]
    return np.unique(np.concatenate(amounts))


def _candidates(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Where atoms may lie at the last time, and for each a node on its plateau."""
    chain = grid.chain(grid.times[-1])
    plateaus = _plateaus(grid, chain)
    paid = fixed_payments(grid)
    reward = chain.reward[plateaus]
    rate = chain.rate[plateaus]
    if grid.is_stationary:
        ends = np.r_[paid, np.zeros(int(chain.lost.any()))] if ((rate == 0) & (reward == 0)).any() else []
        places = np.union1d(divide(reward, rate)[rate > 0], ends)[:_MOST_ATOMS]
        return places, np.zeros(len(places), int)
    final = grid.final()
    at_the_end = _common(final, 1 if len(final.laws.low) == 1 else 3 * len(final.laws.low) / min(grid.mesh.shape))
    pairs = [
        (place, node)
        for which, node in enumerate(plateaus)
        for place in np.union1d(at_the_end, paid[_is_close(rate[which] * paid, reward[which])])
    ][:_MOST_ATOMS]
    return np.array([place for place, _ in pairs]), np.array([node for _, node in pairs], int)


def _on_dates(grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each atom that an ending at an instant makes: its time, its place then, and a node on its plateau."""
    found: list[tuple[float, float, int]] = []
    for t in grid.times[1:][grid.is_instant]:
        if len(found) < _MOST_ATOMS and (dated := grid.date_map(t)) and dated.ending.weights.nnz:
            # A fixed amount is paid from many nodes.
            counts = np.bincount(dated.ending.weights.indices, minlength=len(dated.ending.laws.low))
            fixed = dated.ending.laws.low[counts > (2 if grid.problem.dimension == 1 else 2 * max(grid.mesh.shape)), 0]
            plateaus = _plateaus(grid, grid.chain(grid.times[0]))[:1]
            found += [(t, place, node) for place in fixed[: 2 * (len(fixed) <= 2)] for node in plateaus]
    times, places, plateaus = np.reshape(found, (-1, 3)).T
    return times, places, plateaus.astype(int)


def _plateaus(grid: Grid, chain: Chain) -> np.ndarray:
    """A node for each of the commonest pairs of reward and discount that hold over a whole cell."""
    mesh = grid.mesh
    pairs = np.c_[chain.reward, chain.rate]
    is_flat = chain.is_free.copy()
    for unit in np.eye(len(mesh.axes), dtype=int):
        for offset in (unit, -unit):
            beside = mesh.number(np.clip(mesh.indices + offset, 0, np.array(mesh.shape) - 1))
            is_flat &= (pairs[beside] == pairs).all(-1) & chain.is_free[beside]
    _, first, counts = np.unique(pairs[is_flat], axis=0, return_index=True, return_counts=True)
    return np.flatnonzero(is_flat)[first[np.argsort(-counts)[:_MOST_PLATEAUS]]]


def _common(ending: Ending, least: float) -> np.ndarray:
    """The amounts that at least so many of an ending's laws pay as atoms, commonest first."""
    laws = ending.laws
    is_atom = (laws.low == laws.high) & (laws.mass > 0)
    amounts, index, counts = np.unique(laws.low[is_atom], return_inverse=True, return_counts=True)
    masses = np.bincount(index, laws.mass[is_atom], len(amounts))
    lone_draw = 1 / laws.low.shape[-1] if laws.low.shape[-1] > 1 else 0
    order = np.argsort(-masses)
    return amounts[order][((counts >= least) & (masses > 1.5 * lone_draw))[order]][:_MOST_ATOMS]


def _forever(chain: Chain) -> np.ndarray:
    """The rate at which a discounted path is taken never to leave its plateau."""
    is_outward = np.array([chain.table.drift < 0, chain.table.drift > 0])
    return (_NEVER * chain.rate + (chain.escape * is_outward).sum((0, 2))) * (chain.rate > 0)


def _mass_at(ending: Ending, place: float) -> np.ndarray:
    laws = ending.laws
    return ending.weights @ (laws.mass * (laws.low == laws.high) * _is_close(laws.low, place)).sum(-1)


def _is_close(one: np.ndarray, other: np.ndarray | float) -> np.ndarray:
    return abs(one - other) <= _ROUNDING * (abs(one) + np.abs(other))
