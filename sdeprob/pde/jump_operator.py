"""A model's own jumps on a line of nodes: where they land, what they pay, and the paths that they end."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from sdeprob.errors import SolverError
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction, point_masses
from sdeprob.pde.mesh import Mesh, stencil
from sdeprob.pde.payouts import Ending, jump_outcomes, payout
from sdeprob.pde.starts import ended_laws, place
from sdeprob.problem.parts import Jump
from sdeprob.problem.problem import FullProblem

_MOST_SIZES = 384
_MOST_AMOUNTS = 128


class Landing(NamedTuple):
    """The jumps of one kind after which a path goes on. Arrays have axes `[node, size]`, which may be of length 1."""

    rates: np.ndarray
    weights: sparse.csr_array  # from each pair, to the nodes around its landing
    amounts: np.ndarray  # with a last axis for a random payment
    chances: np.ndarray

    def matrix(self, factor: np.ndarray | float = 1.0) -> sparse.csr_array:
        """Rates from node to node, each times the mean of a factor over the amounts."""
        nodes, sizes = self.rates.shape
        rates = (self.rates * (self.chances * factor).sum(-1)).ravel()
        return sparse.csr_array((rates, np.arange(rates.size), np.arange(nodes + 1) * sizes)) @ self.weights


class JumpPayments(NamedTuple):
    """The jumps that pay, as a sum of terms that each move the state and, independently, draw an amount."""

    links: sparse.csr_array  # [node, term * node]
    chances: np.ndarray  # [term, amount]
    amounts: np.ndarray


@dataclass(frozen=True)
class JumpOperator:
    """All kinds of jump, at one time.

    Attributes:
        leaving: The total rate at each node.
        escape: `[side, node]`: the rate of passing a cut edge.
        overrun: That rate, times how many of the edge's cells further the jump would go.
        endings: By jumps into an absorber.
    """

    landings: list[Landing]
    leaving: np.ndarray
    escape: np.ndarray
    overrun: np.ndarray
    endings: list[Ending]

    @cached_property
    def rates(self) -> sparse.csr_array:
        return sum(landing.matrix() for landing in self.landings)

    @cached_property
    def paying(self) -> sparse.csr_array:
        """The part of `rates` that pays."""
        return sum(landing.matrix(landing.amounts != 0) for landing in self.landings)

    @cached_property
    def income(self) -> sparse.csr_array:
        return sum(landing.matrix(landing.amounts) for landing in self.landings)

    @cached_property
    def extremes(self) -> np.ndarray:
        """The least and the greatest amount, or 0."""
        paid = [(landing.amounts * (landing.rates > 0)[..., None]).ravel() for landing in self.landings]
        return np.quantile(np.concatenate([[0.0], *paid]), [0, 1])

    def surprise(self, values: np.ndarray) -> np.ndarray:
        """For each node, the rate of `(amount + values[there] - values[here])²`."""
        total = np.zeros(len(values))
        for landing in self.landings:
            change = (landing.weights @ values).reshape(landing.rates.shape) - values[:, None]
            total += (landing.rates * (landing.chances * (landing.amounts + change[..., None]) ** 2).sum(-1)).sum(-1)
        return total

    @cached_property
    def payments(self) -> JumpPayments | None:
        terms = [_payments(landing) for landing in self.landings if (landing.amounts * landing.rates[..., None]).any()]
        if not terms:
            return None
        links, chances, amounts = zip(*terms, strict=True)
        return JumpPayments(sparse.hstack(links, "csr"), linalg.block_diag(*chances), np.concatenate(amounts))


def build_jump_operator(
    problem: FullProblem, mesh: Mesh, t: float, rates: np.ndarray, is_cut: np.ndarray, *, monotone: bool
) -> JumpOperator:
    """The sums over sizes and amounts get finer with the mesh, so that halving it shows their error too."""
    (nodes,) = mesh.axes
    if not (np.isfinite(rates) & (rates >= 0)).all():
        where = nodes[(~np.isfinite(rates) | (rates < 0)).any(-1).argmax()]
        raise SolverError(f"A rate of jumps is negative or not finite at {where:.3g}: keep it at 0 or more there.")
    landings = []
    endings = []
    escape = np.zeros((2, mesh.size))
    overrun = np.zeros((2, mesh.size))
    for jump, rate in zip(problem.jumps, rates.T, strict=True):
        sizes, shares, amounts, chances = _outcomes(problem, jump, mesh, t, rate > 0)
        flow = rate[:, None] * shares
        ends = nodes[:, None] + sizes
        placed = place(problem, ends.reshape(-1, 1), np.full(ends.size, t), has_horizon=False)
        landed, pushed, ending = (array.reshape(ends.shape) for array in placed)
        for which in np.unique(ending[(ending >= 0) & (flow > 0)]):
            is_ended = (ending == which) & (flow > 0)
            endings.append(_ending(problem, int(which), t, is_ended, flow, ends, amounts, chances))
        flow = flow * (ending < 0)
        beyond = np.maximum([nodes[0] - landed, landed - nodes[-1]], 0) * is_cut[:, :, None]
        escape += (flow * (beyond > 0)).sum(-1)
        overrun += (flow * beyond).sum(-1) / np.diff(nodes)[[0, -1], None]
        flow = flow * ~(beyond.any(0) & problem.is_open_ended)
        weights = mesh.interpolation(landed.reshape(-1, 1), 2 if monotone else 4, one_sided=problem.noise is None)
        landings.append(Landing(flow, weights, amounts + pushed[..., None] if pushed.any() else amounts, chances))
    return JumpOperator(landings, rates.sum(-1) - problem.is_open_ended * escape.sum(0), escape, overrun, endings)


def _outcomes(problem: FullProblem, jump: Jump, mesh: Mesh, t: float, is_used: np.ndarray) -> list[np.ndarray]:
    """Sizes with their chances, and for each the amounts with theirs."""
    count = min(2 * mesh.size, _MOST_SIZES)
    is_entangled = jump.reward.draw.reads("x", "mark")
    points = mesh.points[np.where(is_used, np.arange(mesh.size), is_used.argmax())]
    laws = payout(problem, jump.size, t, points, draws=min(64 * count, 2**17))
    if jump.size.is_random and jump.reward.is_random and (is_entangled or problem.reflectors):
        count //= 4
    # What follows a jump changes abruptly at a level, so no cell of sizes straddles one.
    sizes, shares = jump_outcomes(laws, count, np.concatenate(mesh.breaks) - points)
    rows, given = (np.repeat(points, sizes.shape[1], 0), sizes.ravel()) if is_entangled else (points[:1], np.zeros(1))
    paid = payout(problem, jump.reward, t, rows, draws=min(64 * count, 2**17), marks=given)
    shape = (*sizes.shape, -1) if is_entangled else (1, 1, -1)
    amounts, chances = (array.reshape(shape) for array in jump_outcomes(paid, count))
    if not (np.isfinite(sizes).all() and np.isfinite(amounts).all()):
        raise SolverError("The size or the reward of a jump is not finite at a state that the grid needs.")
    return [sizes, shares, amounts, chances]


def _ending(
    problem: FullProblem,
    which: int,
    t: float,
    is_ended: np.ndarray,
    flow: np.ndarray,
    ends: np.ndarray,
    amounts: np.ndarray,
    chances: np.ndarray,
) -> Ending:
    """It pays the jump's own amount, and the absorber's at the overshoot."""
    points = ends[is_ended][: None if problem.absorbers[which].payment.draw.reads("x") else 1, None]
    laws = rebinned(ended_laws(problem, which, t, points, 4096), max(2**12 // len(points) // amounts.shape[-1], 32))
    amounts, chances = (
        array[0] if amounts.shape[:2] == (1, 1) else np.broadcast_to(array, amounts.shape)[is_ended]
        for array in (amounts, chances)
    )
    sums, masses = np.broadcast_arrays(
        laws.middle[..., None] + amounts[:, None], laws.mass[..., None] * chances[:, None]
    )
    sums, masses = sums.reshape(len(sums), -1), masses.reshape(len(sums), -1)
    if sums.shape[1] == 1:
        distinct, columns = np.unique(sums.ravel(), return_inverse=True)
        laws = point_masses(distinct)
    else:
        order = np.argsort(sums)
        columns = np.arange(len(sums))
        sums = np.take_along_axis(sums, order, -1)
        edges = np.cumsum(np.take_along_axis(masses, order, -1), -1)
        laws = QuantileFunction(np.pad(edges, ((0, 0), (1, 0))), sums, sums)
    rows = np.nonzero(is_ended)[0]
    links = (flow[is_ended], (rows, np.broadcast_to(columns, rows.shape)))
    return Ending(sparse.csr_array(links, (len(flow), len(laws.low))), laws)


def _payments(landing: Landing) -> JumpPayments:
    """Amounts that depend on the node or the size are shared between the nearest two of a common list."""
    amounts = landing.amounts
    nodes = len(landing.rates)
    if amounts.shape[:2] == (1, 1):
        chances = (landing.chances * (amounts != 0))[0]
        return JumpPayments(landing.matrix(amounts != 0), chances / chances.sum(), amounts.ravel())
    rates = landing.rates[..., None] * landing.chances * (amounts != 0)
    node, size, _ = where = np.nonzero(rates)
    distinct = np.unique(amounts[where])
    common = distinct[np.unique(np.linspace(0, len(distinct) - 1, min(nodes, _MOST_AMOUNTS)).round().astype(int))]
    index, shares = stencil(common, np.zeros(0), amounts[where], 2)
    pairs = (node[:, None] * len(common) + index).ravel(), np.repeat(node * rates.shape[1] + size, 2)
    split = sparse.csr_array(
        ((rates[where][:, None] * shares).ravel(), pairs), (nodes * len(common), landing.rates.size)
    )
    return JumpPayments((split @ landing.weights).reshape(nodes, -1), np.eye(len(common)), common)
