"""A model's own jumps on a line of nodes: where they land, what they pay, and the paths that they end.

The integral over a jump's size becomes a sum over some sizes, and the solution at each landing is interpolated from the
nodes around it. What the jump pays is likewise summed over some amounts.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import linalg, sparse

from sdeprob.errors import SolverError
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction, point_masses
from sdeprob.pde.mesh import Mesh, stencil
from sdeprob.pde.payouts import DRAWS_PER_OUTCOME, MOST_DRAWS, Ending, jump_outcomes, payout
from sdeprob.pde.starts import ended_laws, place
from sdeprob.problem.parts import Jump
from sdeprob.problem.problem import FullProblem

MOST_SIZES = 384  # in the sum over the sizes of one kind of jump
MOST_AMOUNTS = 128  # in the common list of amounts that one kind of jump pays
_ABSORBER_DRAWS = 4096  # of what an absorber pays to a path that jumps into it
_ENDING_CELLS = 2**12  # over all the laws of one ending, as far as `_LEAST_CELLS` allows
_LEAST_CELLS = 32  # of the law of what the absorber pays at one landing


class Landing(NamedTuple):
    """The jumps of one kind after which a path goes on.

    Attributes:
        rates: The rate of each size of jump from each node.
        weights: A `[node * size, node]` matrix that interpolates at the landing of each such jump.
        amounts: The amounts that each such jump may pay. An axis on which they do not depend may have length 1.
        chances: The chance of each amount.
    """

    rates: Float[np.ndarray, "node size"]
    weights: sparse.csr_array
    amounts: Float[np.ndarray, "#node #size amount"]
    chances: Float[np.ndarray, "#node #size amount"]

    def matrix(self, factor: np.ndarray | float = 1.0) -> sparse.csr_array:
        """Returns the rates from node to node, each times the mean of a `factor` that has a value for each amount."""
        nodes, sizes = self.rates.shape
        rates = (self.rates * (self.chances * factor).sum(-1)).ravel()
        # Each node's row holds the rates of its own sizes.
        row_starts = np.arange(nodes + 1) * sizes
        return sparse.csr_array((rates, np.arange(rates.size), row_starts)) @ self.weights


class JumpPayments(NamedTuple):
    """The jumps that pay, as a sum of terms that each move the state and, independently, draw an amount.

    A solver can then apply a term in two parts: one shift of the return's law that is the same at all nodes, and one
    sparse product over the nodes. A jump that always pays 1 is one term. One that pays its own size, of 1 or 2, is two.

    Attributes:
        links: A `[node, term * node]` matrix of the rates from node to node, for one term after another.
        chances: The chance of each amount in each term.
        amounts: The amounts.
    """

    links: sparse.csr_array
    chances: Float[np.ndarray, "term amount"]
    amounts: Float[np.ndarray, " amount"]


@dataclass(frozen=True)
class JumpOperator:
    """All the kinds of jump, at one time.

    Attributes:
        landings: For each kind, the jumps after which a path goes on.
        leaving: The total rate of jumps from each node.
        escape: The rate of jumping past the lower and the upper edge, if that edge is a cut.
        overrun: That rate, times the number of the edge's cells by which the jump would pass it.
        endings: The endings by jumps into an absorber.
    """

    landings: list[Landing]
    leaving: Float[np.ndarray, " node"]
    escape: Float[np.ndarray, "2 node"]
    overrun: Float[np.ndarray, "2 node"]
    endings: list[Ending]

    @cached_property
    def rates(self) -> sparse.csr_array:
        """The rates of jumping from node to node."""
        return sum(landing.matrix() for landing in self.landings)

    @cached_property
    def paying(self) -> sparse.csr_array:
        """The part of `rates` that pays an amount other than 0."""
        return sum(landing.matrix(landing.amounts != 0) for landing in self.landings)

    @cached_property
    def income(self) -> sparse.csr_array:
        """The `rates`, each times the mean amount that it pays."""
        return sum(landing.matrix(landing.amounts) for landing in self.landings)

    @cached_property
    def extremes(self) -> Float[np.ndarray, " 2"]:
        """The least and the greatest of 0 and the amounts that a jump can pay."""
        possible = [(landing.amounts * (landing.rates > 0)[..., None]).ravel() for landing in self.landings]
        return np.quantile(np.concatenate([[0.0], *possible]), [0, 1])

    @cached_property
    def payments(self) -> JumpPayments | None:
        """The jumps of all kinds that pay, or `None` if none does.

        The kinds are laid side by side, so each term has chances only for the amounts of its own kind.
        """
        paying = [landing for landing in self.landings if (landing.amounts * landing.rates[..., None]).any()]
        if not paying:
            return None
        links, chances, amounts = zip(*map(_payments, paying), strict=True)
        return JumpPayments(sparse.hstack(links, "csr"), linalg.block_diag(*chances), np.concatenate(amounts))

    def variance_rate(self, mean: Float[np.ndarray, " node"]) -> Float[np.ndarray, " node"]:
        """Returns the rate at which the jumps that go on add to the variance of the return, given its mean.

        That is the sum over the jumps of `rate (amount + mean[landing] - mean[node])²`.
        """
        total = np.zeros(len(mean))
        for landing in self.landings:
            change = (landing.weights @ mean).reshape(landing.rates.shape) - mean[:, None]
            mean_square = (landing.chances * (landing.amounts + change[..., None]) ** 2).sum(-1)
            total += (landing.rates * mean_square).sum(-1)
        return total


class _JumpQuadrature(NamedTuple):
    """The sizes of one kind of jump from each node, and the amounts that each size pays, with their chances."""

    sizes: Float[np.ndarray, "node size"]
    size_chances: Float[np.ndarray, "node size"]
    amounts: Float[np.ndarray, "#node #size amount"]
    amount_chances: Float[np.ndarray, "#node #size amount"]


def build_jump_operator(
    problem: FullProblem,
    mesh: Mesh,
    t: float,
    rates: Float[np.ndarray, "node kind"],
    is_cut: Bool[np.ndarray, "2 1"],
    *,
    monotone: bool,
) -> JumpOperator:
    """Returns the problem's jumps at time `t`, given the rate of each kind at each node.

    A jump past a cut edge lands on that edge. In a problem with neither a horizon nor a discount it is left out, and
    the chain ends the path instead. If `monotone`, landings are interpolated linearly, so that no rate is negative.
    """
    (nodes,) = mesh.axes
    is_valid = np.isfinite(rates) & (rates >= 0)
    if not is_valid.all():
        where = nodes[(~is_valid).any(-1).argmax()]
        raise SolverError(f"A rate of jumps is negative or not finite at {where:.3g}: keep it at 0 or more there.")

    landings = []
    endings = []
    escape = np.zeros((2, mesh.size))
    overrun = np.zeros((2, mesh.size))
    for jump, rate in zip(problem.jumps, rates.T, strict=True):
        quadrature = _quadrature(problem, jump, mesh, t, rate > 0)
        size_rates = rate[:, None] * quadrature.size_chances
        targets = nodes[:, None] + quadrature.sizes
        placed = place(problem, targets.reshape(-1, 1), np.full(targets.size, t), has_horizon=False)
        # Each has the axes `[node, size]`. A reflector brings a landing back to its level, and may pay for that push.
        landed, paid_for_push, absorbed_by = (array.reshape(targets.shape) for array in placed)

        for absorber in np.unique(absorbed_by[(absorbed_by >= 0) & (size_rates > 0)]):
            is_ended = (absorbed_by == absorber) & (size_rates > 0)
            endings.append(_ending(problem, int(absorber), t, is_ended, size_rates, targets, quadrature))
        size_rates = size_rates * (absorbed_by < 0)

        # This is the distance past each cut edge, with the axes `[side, node, size]`.
        past_cut = np.maximum([nodes[0] - landed, landed - nodes[-1]], 0) * is_cut[:, :, None]
        escape += (size_rates * (past_cut > 0)).sum(-1)
        overrun += (size_rates * past_cut).sum(-1) / np.diff(nodes)[[0, -1], None]
        if problem.is_open_ended:
            size_rates = size_rates * ~past_cut.any(0)

        # The interpolation reads a landing beyond the mesh at the nearer edge. With no noise to smooth it, a solution
        # can jump at a break, so each side of one is read on its own.
        weights = mesh.interpolation(landed.reshape(-1, 1), 2 if monotone else 4, one_sided=problem.noise is None)
        amounts = quadrature.amounts
        if paid_for_push.any():
            amounts = amounts + paid_for_push[..., None]
        landings.append(Landing(size_rates, weights, amounts, quadrature.amount_chances))

    leaving = rates.sum(-1)
    if problem.is_open_ended:
        # The chain adds these escapes back as its rate `lost`, so they would otherwise count twice.
        leaving = leaving - escape.sum(0)
    return JumpOperator(landings, leaving, escape, overrun, endings)


def _quadrature(
    problem: FullProblem, jump: Jump, mesh: Mesh, t: float, can_jump: Bool[np.ndarray, " node"]
) -> _JumpQuadrature:
    """Returns the sizes and the amounts of one kind of jump.

    Their numbers grow with the mesh, so that halving the mesh shows their error too.

    `GridWork.jump_terms`, in `solvers/grid_estimator.py`, forecasts those numbers for the cost models.
    """
    count = min(2 * mesh.size, MOST_SIZES)
    # The jump may be undefined at a node where its rate is 0, so another node stands in for that one.
    points = mesh.points[np.where(can_jump, np.arange(mesh.size), can_jump.argmax())]
    size_laws = payout(problem, jump.size, t, points, min(DRAWS_PER_OUTCOME * count, MOST_DRAWS))
    # The mark is the jump's size, which its reward may read.
    reward_varies = jump.reward.draw.reads("x", "mark")
    if jump.size.is_random and jump.reward.is_random and (reward_varies or problem.reflectors):
        # Each size from each node will have amounts of its own, from the reward or from a reflector's push. Their
        # array has `nodes * count²` entries, so this makes it a sixteenth as large.
        count //= 4
    # What follows a jump changes abruptly at a level, so no cell of sizes may straddle one.
    sizes, size_chances = jump_outcomes(size_laws, count, np.concatenate(mesh.breaks) - points)

    draws = min(DRAWS_PER_OUTCOME * count, MOST_DRAWS)
    if reward_varies:
        reward_laws = payout(problem, jump.reward, t, np.repeat(points, sizes.shape[1], 0), draws, sizes.ravel())
        shape = sizes.shape
    else:
        reward_laws = payout(problem, jump.reward, t, points[:1], draws, np.zeros(1))
        shape = (1, 1)
    amounts, amount_chances = (array.reshape(*shape, -1) for array in jump_outcomes(reward_laws, count))
    if not (np.isfinite(sizes).all() and np.isfinite(amounts).all()):
        raise SolverError("The size or the reward of a jump is not finite at a state that the grid needs.")
    return _JumpQuadrature(sizes, size_chances, amounts, amount_chances)


def _ending(
    problem: FullProblem,
    absorber: int,
    t: float,
    is_ended: Bool[np.ndarray, "node size"],
    size_rates: Float[np.ndarray, "node size"],
    targets: Float[np.ndarray, "node size"],
    quadrature: _JumpQuadrature,
) -> Ending:
    """Returns the ending by the jumps that `is_ended` marks, all of which land in this absorber.

    Such a jump pays its own amount and, independently, what the absorber pays at the jump's target.
    """
    points = targets[is_ended][:, None]
    if not problem.absorbers[absorber].payment.draw.reads("x"):
        points = points[:1]
    # The result has a value for each landing, cell and amount, so the cells get fewer as the other two grow.
    cells = max(_ENDING_CELLS // len(points) // quadrature.amounts.shape[-1], _LEAST_CELLS)
    absorber_laws = rebinned(ended_laws(problem, absorber, t, points, _ABSORBER_DRAWS), cells)

    if quadrature.amounts.shape[:2] == (1, 1):
        amounts = quadrature.amounts[0]
        chances = quadrature.amount_chances[0]
    else:
        amounts = quadrature.amounts[is_ended]
        chances = np.broadcast_to(quadrature.amount_chances, quadrature.amounts.shape)[is_ended]

    # Every cell of the absorber's law is paired with every amount. The axes are `[row, cell, amount]`, with a row for
    # each jump that ends, or one for all.
    totals, masses = np.broadcast_arrays(
        absorber_laws.middle[..., None] + amounts[:, None], absorber_laws.mass[..., None] * chances[:, None]
    )
    laws, law_of_row = _discrete_laws(totals.reshape(len(totals), -1), masses.reshape(len(totals), -1))
    sources = np.nonzero(is_ended)[0]
    entries = (size_rates[is_ended], (sources, np.broadcast_to(law_of_row, sources.shape)))
    return Ending(sparse.csr_array(entries, (len(size_rates), len(laws.low))), laws)


def _discrete_laws(
    values: Float[np.ndarray, "row value"], masses: Float[np.ndarray, "row value"]
) -> tuple[QuantileFunction, Int[np.ndarray, " row"]]:
    """Returns the laws that put these masses on these values, and the index of each row's law among them.

    Rows of a single value share a law if their values are equal.
    """
    if values.shape[1] == 1:
        distinct, law_of_row = np.unique(values.ravel(), return_inverse=True)
        return point_masses(distinct), law_of_row
    order = np.argsort(values)
    ordered = np.take_along_axis(values, order, -1)
    levels = np.cumsum(np.take_along_axis(masses, order, -1), -1)
    return QuantileFunction(np.pad(levels, ((0, 0), (1, 0))), ordered, ordered), np.arange(len(values))


def _payments(landing: Landing) -> JumpPayments:
    """Returns the jumps of one kind that pay, as terms in which the move and the amount are independent.

    If the amounts depend on neither the node nor the size, one term is enough. Otherwise there is a term for each entry
    of a common list of amounts, and each amount is shared between the nearest two entries, which keeps its mean.
    """
    amounts = landing.amounts
    is_paid = amounts != 0
    if amounts.shape[:2] == (1, 1):
        # An amount of 0 stays with the jumps that do not pay, so the chances are those given that something is paid.
        chances = (landing.chances * is_paid)[0]
        return JumpPayments(landing.matrix(is_paid), chances / chances.sum(), amounts.ravel())

    nodes, sizes = landing.rates.shape
    rates = landing.rates[..., None] * landing.chances * is_paid
    node, size, slot = np.nonzero(rates)
    paid = amounts[node, size, slot]
    distinct = np.unique(paid)
    # The common amounts are evenly spread in rank, so they are densest where the amounts are, and include both
    # extremes.
    evenly_ranked = np.linspace(0, len(distinct) - 1, min(nodes, MOST_AMOUNTS)).round().astype(int)
    common = distinct[np.unique(evenly_ranked)]
    terms, shares = stencil(common, np.zeros(0), paid, 2)

    # This matrix has a row for each pair of a node and a term, and a column for each pair of a node and a size.
    entries = (rates[node, size, slot][:, None] * shares).ravel()
    rows = (node[:, None] * len(common) + terms).ravel()
    columns = np.repeat(node * sizes + size, 2)
    by_term = sparse.csr_array((entries, (rows, columns)), (nodes * len(common), nodes * sizes))
    # The reshape goes from `[node * term, landing node]` to `[node, term * landing node]`. Each term pays its own entry
    # of `common` for certain, so the chances are the identity.
    return JumpPayments((by_term @ landing.weights).reshape(nodes, -1), np.eye(len(common)), common)
