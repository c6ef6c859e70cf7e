"""What happens at one instant, as a map between the nodes of a mesh: payments, updates and endings."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import point_masses
from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.payouts import SAMPLES, Ending, drawn_states, jump_outcomes, payout
from sdeprob.pde.starts import place
from sdeprob.problem.parts import Payment
from sdeprob.problem.problem import FullProblem, coefficients_in

MOST_RANDOM_PARTS = 2
_BENT = 0.05  # of a cell's landings: how far their mean may be from its node's own, if the map is smooth there


@dataclass(frozen=True, eq=False)
class DateMap:
    """Paths that go on are sorted into terms, each of one node and one amount paid.

    Attributes:
        source: The node of each term.
        links: `[term, node]`: the chance of that term, shared among the nodes around where it lands.
        ending: Of the paths that end, with all that the date pays them.
        overrun: `[side, node, axis]`: the chance of landing beyond a cut edge, times at least one, in cells.
    """

    source: np.ndarray
    amounts: np.ndarray
    links: sparse.csr_array
    ending: Ending
    overrun: np.ndarray

    @cached_property
    def chances(self) -> np.ndarray:
        return self.links.sum(1)

    @cached_property
    def by_node(self) -> sparse.csr_array:
        """Adds up each node's terms."""
        terms = len(self.source)
        return sparse.csr_array((np.ones(terms), (self.source, np.arange(terms))), (self.links.shape[1], terms))

    def mean(self, later: np.ndarray) -> np.ndarray:
        return self.by_node @ (self.links @ later + self.chances * self.amounts) + self.ending.mean()

    def variance(self, mean: np.ndarray, later_mean: np.ndarray, later_variance: np.ndarray) -> np.ndarray:
        links = self.links.tocoo()
        nodes = self.source[links.row]
        squares = later_variance[links.col] + (later_mean[links.col] + self.amounts[links.row] - mean[nodes]) ** 2
        return np.bincount(nodes, links.data * squares, len(mean)) + self.ending.mean_square_from(mean)


class Instant(NamedTuple):
    """One instant: its time, a time just within what follows, and the positions of each schedule's dates at it."""

    t: float
    after: float
    due: tuple[range, ...]


class _Outcomes(NamedTuple):
    """Each node has one of no weight that starts at the node itself; the others start across its cell."""

    node: np.ndarray
    weight: np.ndarray
    x: np.ndarray
    paid: np.ndarray

    def take(self, rows: np.ndarray) -> "_Outcomes":
        return _Outcomes(*(array[rows] for array in self))


def unsupported_dates(problem: FullProblem) -> str | None:
    """Why a grid cannot take the dates or the running extremes."""
    random = len(_random_parts(problem))
    reasons = {
        "dates on a grid need a horizon or a discount": problem.schedules and problem.is_open_ended,
        "a grid takes random payments and updates in one dimension only": random and problem.dimension > 1,
        f"a grid takes up to {MOST_RANDOM_PARTS} random payments and updates": random > MOST_RANDOM_PARTS,
        "a running extreme on a grid cannot depend on t": any(track.of.reads("t") for track in problem.tracks),
    }
    return next((unsupported for unsupported, applies in reasons.items() if applies), None)


def is_same_on_each_date(problem: FullProblem) -> bool:
    parts = coefficients_in((problem.dated, problem.absorbers, problem.reflectors))
    return not any(one.reads("t", "mark") for one in parts)


class Resolution(NamedTuple):
    """It grows with the mesh, so that halving that shows its error too."""

    samples: int  # along each axis of a cell
    draws: int  # of each random part
    terms: int  # of one node, at most

    @classmethod
    def of(cls, problem: FullProblem, nodes: int) -> "Resolution":
        """Read at the nodes alone, a level would move to a cell's edge, and the law of a payment would be a comb."""
        rewards = [dated.reward for dated in problem.dated]
        random = _random_parts(problem)
        is_spread = problem.is_random and (problem.absorbers or any(one.draw.reads("x") for one in problem.payments))
        is_varied = is_spread and any(reward.draw.reads("x") for reward in rewards)
        samples = 2 if is_varied and random else SAMPLES[problem.dimension] if is_spread else 1
        draws = 2 * nodes if len(random) < 2 and not is_varied else nodes // max(3 * len(random) - 2, 1)
        return cls(samples, draws, (samples if is_varied else 1) * draws ** sum(one.is_random for one in rewards))


def date_map(problem: FullProblem, mesh: Mesh, instant: Instant, is_cut: np.ndarray, *, monotone: bool) -> DateMap:
    sampled, count, _ = Resolution.of(problem, max(mesh.shape))
    samples = mesh.samples(sampled)
    each = len(samples) // mesh.size
    nodes = np.arange(mesh.size)
    weights = np.r_[np.zeros(mesh.size), np.full(len(samples), 1 / each)]
    now = _Outcomes(np.r_[nodes, nodes.repeat(each)], weights, np.r_[mesh.points, samples], 0 * weights)
    now, is_scattered = _after_the_events(problem, mesh, instant, now, count)
    now, ending = _after_the_boundaries(problem, instant, now)
    if not is_scattered:
        now = _from_the_nodes_where_smooth(now, ending, mesh.size)
    going = now.take((ending < 0) & (now.weight > 0))
    paid = _ending(problem, mesh, instant.t, now.take(now.weight > 0), ending[now.weight > 0], count)
    return DateMap(*_terms(problem, mesh, going, monotone), paid, _overrun(mesh, going, is_cut))


def _random_parts(problem: FullProblem) -> list[Payment]:
    """As often as each may act on one date."""
    parts = [one for dated in problem.dated for one in (dated.reward, dated.update) * dated.schedule.repeats]
    return [one for one in parts if one and one.is_random]


def _after_the_events(
    problem: FullProblem, mesh: Mesh, instant: Instant, now: _Outcomes, count: int
) -> tuple[_Outcomes, bool]:
    """And whether an update was random."""
    is_scattered = False
    for dated, positions in zip(problem.dated, instant.due, strict=False):
        for index in map(dated.schedule.index, positions):
            now, amounts = _drawn(problem, dated.reward, now, instant.t, count, index)
            now = now._replace(paid=now.paid + amounts)
            if dated.update is not None and dated.update.is_random:
                (now, states) = _drawn(problem, dated.update, now, instant.t, count, index)
                is_scattered = True
                now = now._replace(x=_floored(problem, states[:, None]))
            elif dated.update is not None:
                now = now._replace(x=_floored(problem, drawn_states(problem, dated.update, instant.t, now.x, index)))
    is_lost = ~(np.isfinite(now.paid) & np.isfinite(now.x).all(-1))
    # An edge may be a wall that paths never reach, such as 0 under a logarithm.
    is_edge = ((mesh.indices == 0) | (mesh.indices == np.array(mesh.shape) - 1)).any(-1)
    if not is_edge[now.node[is_lost]].all():
        raise SolverError(f"A reward or an update is not finite at t = {instant.t:g}, in a state that the grid needs.")
    x = np.where(is_lost[:, None], mesh.points[now.node], now.x)
    paid = np.where(is_lost, 0, now.paid)
    return now._replace(x=x, paid=paid), is_scattered


def _after_the_boundaries(problem: FullProblem, instant: Instant, now: _Outcomes) -> tuple[_Outcomes, np.ndarray]:
    """And the absorber that ends each outcome, or -1."""
    placed = place(problem, now.x, np.full(len(now.x), instant.after), has_horizon=False)
    now = now._replace(x=placed.points, paid=now.paid + placed.paid)
    ending = placed.ending
    watched = [which for which, absorber in enumerate(problem.absorbers) if absorber.schedule is not None]
    excess = tabulate(problem, instant.t, now.x).on_dates if watched else None
    for which, positions in zip(watched, instant.due[len(problem.dated) :], strict=True):
        if positions and excess is not None:
            ending = np.where((excess[:, which] > 0) & ((ending < 0) | (ending > which)), which, ending)
    return now, ending


def _ending(problem: FullProblem, mesh: Mesh, t: float, now: _Outcomes, ending: np.ndarray, count: int) -> Ending:
    ended = [now.take(np.zeros(0, int))]
    for which in np.unique(ending[ending >= 0]):
        own, amounts = _drawn(problem, problem.absorbers[which].payment, now.take(ending == which), t, count)
        ended.append(own._replace(paid=own.paid + amounts))
    node, weight, _, paid = map(np.concatenate, zip(*ended, strict=True))
    if not np.isfinite(paid).all():
        raise SolverError(f"What an ending pays is not finite at t = {t:g}, in a state that the grid needs.")
    amounts, column = np.unique(paid if len(paid) else [0.0], return_inverse=True)
    weights = sparse.csr_array((weight, (node, column[: len(node)])), (mesh.size, len(amounts)))
    return Ending(weights, point_masses(amounts))


def _drawn(
    problem: FullProblem, payment: Payment, now: _Outcomes, t: float, count: int, index: int | None = None
) -> tuple[_Outcomes, np.ndarray]:
    """Each outcome split by the values of a payment, and those values."""
    points = now.x if payment.draw.reads("x") else now.x[:1]
    laws = payout(problem, payment, t, points, 64 * count, None if index is None else np.full(len(points), index))
    values, chances = (np.broadcast_to(one, (len(now.x), one.shape[1])) for one in jump_outcomes(laws, count))
    split = now.take(np.arange(len(now.x)).repeat(values.shape[1]))
    return split._replace(weight=split.weight * chances.ravel()), values.ravel()


def _floored(problem: FullProblem, states: np.ndarray) -> np.ndarray:
    return np.where(np.isin(np.arange(problem.dimension), problem.nonnegative), np.maximum(states, 0), states)


def _from_the_nodes_where_smooth(now: _Outcomes, ending: np.ndarray, size: int) -> _Outcomes:
    """Landings from across a cell would blur the state a little on every date, so they serve only where they must."""
    first = np.unique(now.node, return_index=True)[1]
    away = now.x - now.x[first][now.node]
    is_smooth = np.bincount(now.node, ending != ending[first][now.node], size) == 0
    for column in away.T:
        mean, width = (np.bincount(now.node, now.weight * values, size) for values in (column, 4 * abs(column)))
        is_smooth &= abs(mean) <= _BENT * width
    return now._replace(x=np.where((is_smooth[now.node] & (ending < 0))[:, None], now.x[first][now.node], now.x))


def _terms(
    problem: FullProblem, mesh: Mesh, going: _Outcomes, monotone: bool
) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    if not len(going.node):
        return going.node, going.paid, sparse.csr_array((0, mesh.size))
    (pairs, term), (landings, landing) = (_distinct(rows) for rows in (np.c_[going.node, going.paid], going.x))
    chances = sparse.csr_array((going.weight, (term, landing)), (len(pairs), len(landings)))
    spread = mesh.interpolation(landings, 2 if monotone else 4, one_sided=problem.noise is None)
    spread.eliminate_zeros()
    return pairs[:, 0].astype(int), pairs[:, 1], chances @ spread


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For one or two columns. As complex numbers they sort far sooner than as rows."""
    _, first, index = np.unique(rows[:, 0] + 1j * rows[:, -1], return_index=True, return_inverse=True)
    return rows[first], index


def _overrun(mesh: Mesh, going: _Outcomes, is_cut: np.ndarray) -> np.ndarray:
    overrun = np.zeros((2, mesh.size, len(mesh.axes)))
    for axis, (nodes, places) in enumerate(zip(mesh.axes, going.x.T, strict=True)):
        for side, cells in enumerate(
            ((nodes[0] - places) / np.diff(nodes)[0], (places - nodes[-1]) / np.diff(nodes)[-1])
        ):
            beyond = np.where(cells > 1e-9, np.maximum(cells, 1), 0) * is_cut[side, axis]
            overrun[side, :, axis] = np.bincount(going.node, going.weight * beyond, mesh.size)
    return overrun
