"""The atoms of the return, each from a linear equation of its own.

A plateau is a set of states in which the reward rate and the discount rate are both constant. A path has a return that
is known in advance if it stays on a plateau, and then meets a fixed payment or never ends. The chance `m` of that
solves the backward equation of the chain on the plateau, with `m = 0` off it.

For example, with no reward and no discount, a barrier that pays 1 makes an atom at 1, whose mass is the chance of
reaching that barrier. `HJB` needs the atoms because its polynomials smear them (see `with_atoms` in
`solvers/hjb/cdfs.py`).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, divide
from sdeprob.pde.chain import Chain
from sdeprob.pde.dates import DateMap
from sdeprob.pde.marching import Factors, Grid
from sdeprob.pde.payouts import Ending

_MOST_PLATEAUS = 4  # that are searched for atoms
_MOST_ATOMS = 32  # of those that begin at the last time, and about as many again of those that begin on dates
_MOST_AMOUNTS_ON_A_DATE = 2  # an ending on a date makes atoms only if it pays at most this many fixed amounts
_ROUNDING = 1e-11  # two amounts that differ by less than this share are the same
_NEVER = 1e-9  # times the discount rate: a path that outlasts a clock of this rate counts as never ending
_KILLING = 1e12  # times a node's other rates: a path off the plateau is killed at this rate, which makes `m` vanish


class Atoms(NamedTuple):
    """The returns that have a probability of their own, and that probability from each node."""

    places: Float[np.ndarray, "time atom"]
    masses: Float[np.ndarray, "time node atom"]


def find_atoms(grid: Grid) -> Atoms:
    """Returns the atoms of the return, at `grid.kept_times`."""
    equations = _AtomEquations(grid)
    if not len(equations.places):
        times = len(grid.kept_times)
        return Atoms(np.zeros((times, 0)), np.zeros((times, grid.mesh.size, 0)))
    kept = grid.march(equations.final_values(), equations.resolve, equations.cross)
    # The axes are `[time, node + 1, atom]`, and the last row holds the places.
    return Atoms(kept[:, -1], kept[:, :-1])


def fixed_payments(grid: Grid) -> Float[np.ndarray, " amount"]:
    """Returns the amounts that absorbers pay with a probability of their own, in increasing order.

    The return's CDF may jump at these, so they are the candidates for atoms and get edges on the return's axis.
    Where paths diffuse into an absorber, a payment that reads `t` is left out, since it differs with the time of
    ending. An ending by jumps is read at the first time, and counts only if it has a few values in all, since many
    values are the quadrature of a continuous law.
    """
    chain = grid.chain(grid.times[0])
    amounts = [np.zeros(0)]
    # `chain.endings` goes on with the endings by jumps, which are read below.
    for absorber, ending in zip(grid.problem.absorbers, chain.endings, strict=False):
        if ending.weights.nnz and not absorber.payment.draw.reads("t"):
            # On a plane the boundary is a curve, and an amount has to be paid along a fair part of it.
            least_laws = 1 if grid.problem.dimension == 1 else len(ending.laws.low) / 8
            amounts.append(_common_amounts(ending, least_laws))
    if chain.jumps:
        few_valued = [ending for ending in chain.jumps.endings if ending.laws.low.size <= _MOST_PLATEAUS]
        amounts += [_common_amounts(ending, 1) for ending in few_valued]
    return np.unique(np.concatenate(amounts))


class _AtomEquations:
    """The backward equations of all the candidate atoms, in the form that `Grid.march` takes.

    The values have a column for each atom. That holds the atom's mass from each node, and then in a last row its place,
    which moves in time as the return of a path that stays on the plateau.

    Attributes:
        places: Where each atom is when it begins. The first ones begin at the last time, and the rest on dates.
    """

    def __init__(self, grid: Grid):
        undated_places, undated_plateaus = _atoms_at_the_last_time(grid)
        self._dates, dated_places, dated_plateaus = _atoms_on_dates(grid)
        self.places = np.r_[undated_places, dated_places]
        self._grid = grid
        self._first_dated = len(undated_places)
        self._plateau_nodes = np.r_[undated_plateaus, dated_plateaus]
        self._factors = [Factors() for _ in self.places]

    def final_values(self) -> Float[np.ndarray, "node+1 atom"]:
        """Returns the values at the last time, when an atom that begins on a date has no mass yet."""
        final = self._grid.final()
        columns = []
        for atom, place in enumerate(self.places):
            masses = _mass_at(final, place) if atom < self._first_dated else np.zeros(self._grid.mesh.size)
            columns.append(np.r_[masses, place])
        return np.array(columns).T

    def resolve(self, t: float, shift: float, values: np.ndarray) -> np.ndarray:
        """Solves one implicit stage, as a `marching.Resolvent` does.

        The place `z` of an atom follows `-dz/dt = r - β z`, with the reward rate `r` and the discount rate `β` at the
        node that `_plateaus` chose for it. A path keeps the return `z` at every node whose own `r - β z` is the same,
        so here all such nodes count as the plateau. On them, the atom's mass `m` solves

            -dm/dt = L m          the moves of the chain, whose rates of ending are on the diagonal of `L`
                   + paid         the rate of ending with a payment of exactly `z`
                   + lost         the rate of ending unpaid, `Chain.lost`, which counts only if `z` is 0
                   + c (1 - m)    where `c` is `_rate_of_never_ending`, or 0 if the problem is not stationary.

        The last two both stand for paths that never end, and no problem has both. `lost` is for a problem with no
        discount, where such a path is paid nothing more. `c` is for one with a discount, where it is paid `r / β`.
        Off the plateau there is no source, and a very high rate of killing holds `m` at 0.
        """
        chain = self._grid.chain(t)
        # A jump that pays changes the return, so it takes the path out of the atom.
        generator = chain.unpaid
        never_ending = _rate_of_never_ending(chain) if self._grid.is_stationary else np.zeros(self._grid.mesh.size)
        # A path leaves a node that is not free at once, so it earns nothing there unless a wall pays for the push.
        is_passed_through = ~chain.is_free & (chain.pushing == 0)
        solved = np.empty_like(values)
        for atom, node in enumerate(self._plateau_nodes):
            place = values[-1, atom]
            speed = 0.0
            # The shift is 0 only in a stationary problem. There the places never move, the plateau is wherever
            # `r = β z`, and `node` is a dummy that is not read.
            if shift:
                place = (shift * place + chain.reward[node]) / (shift + chain.rate[node])
                speed = chain.reward[node] - chain.rate[node] * place
            on_plateau = _is_close(chain.reward, chain.rate * place + speed) | is_passed_through

            source = shift * values[:-1, atom]
            if atom < self._first_dated:
                # Paths that end between dates feed only the atoms that begin at the last time. One that begins on a
                # date can have the same place, as when a barrier and a date both pay 1 with no reward or discount.
                # `with_atoms` adds up the masses at a place, so feeding both would count those paths twice.
                # `_is_close` is relative, so against 0 it would be this same exact test.
                ending_unpaid = chain.lost if place == 0 else 0.0
                ending_paid = sum(_mass_at(ending, place) for ending in chain.endings)
                source += never_ending + ending_unpaid + ending_paid
            killing = _KILLING * (abs(chain.generator.diagonal()) + shift + chain.rate) * ~on_plateau
            solved[:-1, atom] = self._factors[atom].solve(
                generator, shift + never_ending + killing, source * on_plateau
            )
            solved[-1, atom] = place
        return solved

    def cross(self, t: float, date: DateMap, values: np.ndarray) -> np.ndarray:
        """Takes the values back through a date, as a `marching.Crosser` does.

        An atom has one place for all nodes, so it can follow only one of the amounts that the date pays. It moves by
        the commonest, whose chance summed over the nodes is greatest, and keeps the paths that are paid just that. The
        other paths stay in the smeared part of the law. The atoms that begin on this date get the mass of the paths
        that it ends. A *term* is a pair of a node and an amount, as in `DateMap`.
        """
        # The extra amount of 0, with next to no chance, is the commonest if no path goes on.
        amounts, amount_of_term = np.unique(np.r_[date.amounts, 0.0], return_inverse=True)
        commonest = np.bincount(amount_of_term, np.r_[date.chances, 1e-9]).argmax()
        pays_commonest = amount_of_term[:-1] == commonest
        masses = date.by_node @ (pays_commonest[:, None] * (date.links @ values[:-1]))
        crossed = np.r_[masses, values[-1:] + amounts[commonest]]
        for atom in self._first_dated + np.flatnonzero(self._dates == t):
            crossed[:-1, atom] = _mass_at(date.ending, self.places[atom])
            crossed[-1, atom] = self.places[atom]
        return crossed


def _atoms_at_the_last_time(grid: Grid) -> tuple[Float[np.ndarray, " atom"], Int[np.ndarray, " atom"]]:
    """Returns the places at which atoms may lie at the last time, and for each a node on its plateau.

    These are only candidates. One that is no atom gets no mass from its equation, and costs only the solves.
    """
    chain = grid.chain(grid.times[-1])
    plateaus = _plateaus(grid, chain)
    payments = fixed_payments(grid)
    rewards = chain.reward[plateaus]
    rates = chain.rate[plateaus]

    if grid.is_stationary:
        # Staying on a discounted plateau for ever is worth `r / β`. A payment is the whole return only after a plateau
        # with neither reward nor discount. These places never move, so the node does not matter.
        places = np.unique(divide(rewards, rates)[rates > 0])
        if ((rates == 0) & (rewards == 0)).any():
            # A path that the chain ends unpaid has the return 0 there.
            unpaid = [0.0] if chain.lost.any() else []
            places = np.union1d(places, np.r_[payments, unpaid])
        places = places[:_MOST_ATOMS]
        return places, np.zeros(len(places), int)

    final = grid.final()
    laws = len(final.laws.low)
    # An amount that depends on the state has to be paid over about three cells along an axis. There is then a law for
    # each sample point, and one cell along the shortest axis holds `laws / min(shape)` of them.
    terminal_amounts = _common_amounts(final, 1 if laws == 1 else 3 * laws / min(grid.mesh.shape))
    atom_places: list[float] = []
    atom_nodes: list[int] = []
    for node, reward, rate in zip(plateaus, rewards, rates, strict=True):
        # An absorber pays at a random time, which leaves the return the same only if the payment is `r / β`.
        timeless_payments = payments[_is_close(rate * payments, reward)]
        for place in np.union1d(terminal_amounts, timeless_payments):
            atom_places.append(place)
            atom_nodes.append(node)
    return np.array(atom_places[:_MOST_ATOMS]), np.array(atom_nodes[:_MOST_ATOMS], int)


def _atoms_on_dates(
    grid: Grid,
) -> tuple[Float[np.ndarray, " atom"], Float[np.ndarray, " atom"], Int[np.ndarray, " atom"]]:
    """Returns the atoms that endings on dates make: the date of each, its place then, and a node on its plateau."""
    # An amount is a fixed one if more than this many nodes pay it. On a plane that is two whole rows of nodes, since a
    # payment that varies with one component alone is the same all along a row.
    few_nodes = 2 if grid.problem.dimension == 1 else 2 * max(grid.mesh.shape)
    atoms: list[tuple[float, float, int]] = []
    for t in grid.times[1:][grid.is_instant]:
        if len(atoms) >= _MOST_ATOMS:
            break
        date = grid.date_map(t)
        if date is None or not date.ending.weights.nnz:
            continue
        # The laws of a date's ending are point masses, one for each amount, and each is a column of `weights`.
        paying_nodes = np.bincount(date.ending.weights.indices, minlength=len(date.ending.laws.low))
        fixed_amounts = date.ending.laws.low[paying_nodes > few_nodes, 0]
        largest_plateau = _plateaus(grid, grid.chain(grid.times[0]))[:1]
        # Each atom costs a linear solve in every stage, so only the largest plateau is tried, and only for a few
        # amounts.
        if len(fixed_amounts) <= _MOST_AMOUNTS_ON_A_DATE:
            atoms += [(t, amount, node) for amount in fixed_amounts for node in largest_plateau]
    dates, places, nodes = np.reshape(atoms, (-1, 3)).T
    return dates, places, nodes.astype(int)


def _plateaus(grid: Grid, chain: Chain) -> Int[np.ndarray, " plateau"]:
    """Returns one node from each of the largest plateaus, beginning with the largest.

    A node is on a plateau if all its neighbours have the same reward rate and discount rate as it has.

    The neighbours must be free as well. The size of a plateau is its number of nodes, and the rates are compared
    exactly.
    """
    mesh = grid.mesh
    pairs = np.c_[chain.reward, chain.rate]
    is_flat = chain.is_free.copy()
    for unit in np.eye(len(mesh.axes), dtype=int):
        for offset in (unit, -unit):
            neighbours = mesh.number(np.clip(mesh.indices + offset, 0, np.array(mesh.shape) - 1))
            is_flat &= (pairs[neighbours] == pairs).all(-1) & chain.is_free[neighbours]
    _, first_nodes, sizes = np.unique(pairs[is_flat], axis=0, return_index=True, return_counts=True)
    largest = np.argsort(-sizes)[:_MOST_PLATEAUS]
    return np.flatnonzero(is_flat)[first_nodes[largest]]


def _common_amounts(ending: Ending, least_laws: float) -> Float[np.ndarray, " amount"]:
    """Returns the amounts that are atoms of at least so many of an ending's laws, beginning with the heaviest.

    An ending whose payment reads the state has a law for each point, and each may be a point mass. `least_laws` tells
    an amount that is paid over a whole stretch of states from one that only a single point pays.
    """
    laws = ending.laws
    is_atom = (laws.low == laws.high) & (laws.mass > 0)
    amounts, amount_of_atom, counts = np.unique(laws.low[is_atom], return_inverse=True, return_counts=True)
    masses = np.bincount(amount_of_atom, laws.mass[is_atom], len(amounts))
    # In a law that was made from draws, each draw looks like an atom. A true one weighs more than a single draw.
    cells = laws.low.shape[-1]
    mass_of_a_draw = 1 / cells if cells > 1 else 0
    is_common = (counts >= least_laws) & (masses > 1.5 * mass_of_a_draw)
    order = np.argsort(-masses)
    return amounts[order][is_common[order]][:_MOST_ATOMS]


def _rate_of_never_ending(chain: Chain) -> Float[np.ndarray, " node"]:
    """Returns the rate at which a discounted path is taken to stay on its plateau for ever.

    It does so once it has lasted very long, or when its drift takes it out through a cut edge of the mesh.
    """
    # The axes are those of `chain.escape`: `[side, node, d]`.
    drifts_outwards = np.array([chain.table.drift < 0, chain.table.drift > 0])
    drifting_off = (chain.escape * drifts_outwards).sum((0, 2))
    return (_NEVER * chain.rate + drifting_off) * (chain.rate > 0)


def _mass_at(ending: Ending, place: float) -> Float[np.ndarray, " node"]:
    """Returns, for each node, the rate or the chance of being paid exactly this amount by an ending."""
    laws = ending.laws
    is_that_atom = (laws.low == laws.high) & _is_close(laws.low, place)
    return ending.weights @ (laws.mass * is_that_atom).sum(-1)


def _is_close(first: Array, second: np.ndarray | float) -> np.ndarray:
    """Returns whether amounts are equal but for rounding."""
    return np.abs(first - second) <= _ROUNDING * (np.abs(first) + np.abs(second))
