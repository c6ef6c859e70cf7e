"""What happens at one instant, as a map between the nodes of a mesh: payments, updates and endings.

The map is found by quadrature. Points from each node's cell are taken through the events that are due, and are split
wherever a payment or an update is random. Each weighted point that results is called an outcome.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from sdeprob._runtime.arrays import ArrayLike
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import point_masses
from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.payouts import DRAWS_PER_OUTCOME, SAMPLES, Ending, drawn_states, floored, jump_outcomes, payout
from sdeprob.pde.starts import place
from sdeprob.problem.parts import Payment
from sdeprob.problem.problem import FullProblem, coefficients_in

MOST_RANDOM_PARTS = 2  # payments and updates on one date, each of which multiplies the number of outcomes

# An update is smooth over a cell if the mean of the cell's landings is within this share of their width from where the
# node itself lands.
_MOST_BEND = 0.05
_EDGE_ROUNDING = 1e-9  # a landing that is beyond an edge by less than this share of a cell is on it


@dataclass(frozen=True, eq=False)
class DateMap:
    """What an instant does to the paths. Those that go on are sorted into terms, each of one node and one amount paid.

    Attributes:
        source: The node that each term comes from.
        amounts: What each term is paid.
        links: A `[term, node]` matrix of the chance of each term, shared among the nodes around where it lands.
        ending: The paths that end, with all that the date pays them.
        overrun: The chance of landing beyond the lower or the upper cut edge of each axis, times the number of cells by
            which it is beyond. That number counts as at least 1.
    """

    source: Int[np.ndarray, " term"]
    amounts: Float[np.ndarray, " term"]
    links: sparse.csr_array
    ending: Ending
    overrun: Float[np.ndarray, "2 node d"]

    @cached_property
    def chances(self) -> Float[np.ndarray, " term"]:
        """The chance of each term, from its own node."""
        return self.links.sum(1)

    @cached_property
    def by_node(self) -> sparse.csr_array:
        """The `[node, term]` matrix that adds up each node's terms."""
        terms, nodes = self.links.shape
        return sparse.csr_array((np.ones(terms), (self.source, np.arange(terms))), (nodes, terms))

    def mean(self, later: Float[np.ndarray, " node"]) -> Float[np.ndarray, " node"]:
        """Returns the mean return just before the instant, from the mean return just after it."""
        return self.by_node @ (self.links @ later + self.chances * self.amounts) + self.ending.mean()

    def variance(
        self,
        mean: Float[np.ndarray, " node"],
        later_mean: Float[np.ndarray, " node"],
        later_variance: Float[np.ndarray, " node"],
    ) -> Float[np.ndarray, " node"]:
        """Returns the variance of the return just before the instant, by the law of total variance.

        `mean` is the mean return just before it, and the other two are the moments just after it.
        """
        links = self.links.tocoo()
        sources = self.source[links.row]
        change_in_mean = later_mean[links.col] + self.amounts[links.row] - mean[sources]
        squares = later_variance[links.col] + change_in_mean**2
        return np.bincount(sources, links.data * squares, len(mean)) + self.ending.mean_square_from(mean)


class Instant(NamedTuple):
    """A time at which dates are due, or at which a boundary may jump.

    Attributes:
        t: The time itself.
        after: A slightly later time, at which coefficients have the values that follow the instant.
        due: For each of `problem.schedules`, the positions in it of the dates that are due.
    """

    t: float
    after: float
    due: tuple[range, ...]


class Resolution(NamedTuple):
    """The size of the quadrature for a date. It grows with the mesh, so that halving the mesh shows its error too.

    Attributes:
        samples: The points along each axis of a cell.
        draws: The values that each random payment or update takes.
        terms: About the most terms that one node can have. It is only an estimate, for the cost model of `HJB`.
    """

    samples: int
    draws: int
    terms: int

    @classmethod
    def of(cls, problem: FullProblem, nodes: int) -> "Resolution":
        """Returns the size for a mesh whose longest axis has so many nodes.

        The numbers are a compromise between accuracy and cost. With one random part there are about as many draws as
        nodes or twice that, and with two each gets a quarter as many as there are nodes.
        """
        rewards = [dated.reward for dated in problem.dated]
        random_parts = len(_random_parts(problem))
        # If only the nodes were read, a level would move to the edge of a cell, and the law of a payment that depends
        # on the state would be a set of atoms. If nothing is random, the path from a node is at that node, and so the
        # node alone is read.
        state_matters = bool(problem.absorbers) or any(payment.draw.reads("x") for payment in problem.payments)
        needs_samples = problem.is_random and state_matters
        reward_varies_in_cell = needs_samples and any(reward.draw.reads("x") for reward in rewards)

        # The samples and the draws of all the random parts multiply, so each gets fewer where there are several.
        if reward_varies_in_cell and random_parts:
            samples = 2
        elif needs_samples:
            samples = SAMPLES[problem.dimension]
        else:
            samples = 1
        if random_parts >= 2:
            draws = nodes // (3 * random_parts - 2)
        elif reward_varies_in_cell:
            draws = nodes
        else:
            draws = 2 * nodes

        # A term is one amount paid, so only the rewards add terms. An update changes only where a term lands.
        terms = draws ** sum(reward.is_random for reward in rewards)
        if reward_varies_in_cell:
            terms *= samples
        return cls(samples, draws, terms)


class _DateOutcomes(NamedTuple):
    """Weighted points on their way through an instant.

    The first outcome of each node begins at the node itself, and has no weight. It only shows where the node lands,
    for `_landing_with_their_nodes`. The others begin across the node's cell.

    Attributes:
        node: The node that the outcome comes from.
        weight: Its chance, from that node.
        x: The state that it has reached.
        paid: What it has been paid so far.
    """

    node: Int[np.ndarray, " outcome"]
    weight: Float[np.ndarray, " outcome"]
    x: Float[np.ndarray, "outcome d"]
    paid: Float[np.ndarray, " outcome"]

    @classmethod
    def across_cells(cls, mesh: Mesh, samples_per_axis: int) -> "_DateOutcomes":
        """Returns the outcomes before anything has happened."""
        samples = mesh.samples(samples_per_axis)
        per_node = len(samples) // mesh.size
        nodes = np.arange(mesh.size)
        weights = np.r_[np.zeros(mesh.size), np.full(len(samples), 1 / per_node)]
        return cls(np.r_[nodes, nodes.repeat(per_node)], weights, np.r_[mesh.points, samples], np.zeros(len(weights)))

    def take(self, rows: np.ndarray) -> "_DateOutcomes":
        """Returns the outcomes that these indices, or this mask, select."""
        return _DateOutcomes(*(array[rows] for array in self))


def unsupported_dates(problem: FullProblem) -> str | None:
    """Returns the reason why a grid cannot take the problem's dates or running extremes, or `None` if it can."""
    random_parts = len(_random_parts(problem))
    # A grid marches back through the dates from a last time, which is the horizon or follows from the discount.
    if problem.schedules and problem.is_open_ended:
        return "dates on a grid need a horizon or a discount"
    # `_split_by` works from the quantiles of a scalar, which a random update of two components does not have. A random
    # payment does have them, so its refusal here is not forced by the method.
    if random_parts and problem.dimension > 1:
        return "a grid takes random payments and updates in one dimension only"
    if random_parts > MOST_RANDOM_PARTS:
        return f"a grid takes up to {MOST_RANDOM_PARTS} random payments and updates"
    # `extreme_axis` places its nodes by the values that the extreme follows at `t0`.
    if any(track.of.reads("t") for track in problem.tracks):
        return "a running extreme on a grid cannot depend on t"
    return None


def is_same_on_each_date(problem: FullProblem) -> bool:
    """Returns whether nothing that acts at an instant depends on the time, or on which date it is.

    If so, a grid builds one map for all the dates. The *mark* that a dated payment may read is the date's index.
    """
    coefficients = coefficients_in((problem.dated, problem.absorbers, problem.reflectors))
    return not any(coefficient.reads("t", "mark") for coefficient in coefficients)


def date_map(
    problem: FullProblem, mesh: Mesh, instant: Instant, is_cut: Bool[np.ndarray, "2 d"], *, monotone: bool
) -> DateMap:
    """Returns what an instant does to the paths from each node. A `monotone` map has no negative chances."""
    resolution = Resolution.of(problem, max(mesh.shape))
    outcomes = _DateOutcomes.across_cells(mesh, resolution.samples)
    outcomes, has_random_update = _after_the_events(problem, instant, outcomes, resolution.draws)
    outcomes = _made_finite(mesh, instant.t, outcomes)
    outcomes, absorbed_by = _after_the_boundaries(problem, instant, outcomes)
    # After a random update, a node has no single landing to which its cell's outcomes could be moved.
    if not has_random_update:
        outcomes = _landing_with_their_nodes(outcomes, absorbed_by, mesh.size)

    has_weight = outcomes.weight > 0
    ending = _ending(problem, mesh, instant.t, outcomes.take(has_weight), absorbed_by[has_weight], resolution.draws)
    going_on = outcomes.take(has_weight & (absorbed_by < 0))
    source, amounts, links = _terms(problem, mesh, going_on, monotone)
    return DateMap(source, amounts, links, ending, _overrun(mesh, going_on, is_cut))


def _random_parts(problem: FullProblem) -> list[Payment]:
    """Returns the random payments and updates of the dates, each as often as it may act at one instant."""
    parts = []
    for dated in problem.dated:
        random = [part for part in (dated.reward, dated.update) if part is not None and part.is_random]
        parts += random * dated.schedule.repeats
    return parts


def _after_the_events(
    problem: FullProblem, instant: Instant, outcomes: _DateOutcomes, draws: int
) -> tuple[_DateOutcomes, bool]:
    """Returns the outcomes after the rewards and the updates that are due, and whether any update was random."""
    has_random_update = False
    # `instant.due` goes on with the absorbers' schedules. A reward is paid from the state before its own update.
    for dated, positions in zip(problem.dated, instant.due, strict=False):
        for date_index in map(dated.schedule.index, positions):
            outcomes, amounts = _split_by(problem, dated.reward, outcomes, instant.t, draws, date_index)
            outcomes = outcomes._replace(paid=outcomes.paid + amounts)
            if dated.update is None:
                continue
            if dated.update.is_random:
                has_random_update = True
                outcomes, values = _split_by(problem, dated.update, outcomes, instant.t, draws, date_index)
                states = values[:, None]  # a random update is taken in one dimension only
            else:
                states = drawn_states(problem, dated.update, instant.t, outcomes.x, date_index)
            outcomes = outcomes._replace(x=floored(problem, states))
    return outcomes, has_random_update


def _made_finite(mesh: Mesh, t: float, outcomes: _DateOutcomes) -> _DateOutcomes:
    """Returns the outcomes, with those that are not finite left unpaid at their nodes.

    This is allowed only for nodes on an edge, which may be a wall that paths never reach, such as 0 under a logarithm.
    """
    has_failed = ~(np.isfinite(outcomes.paid) & np.isfinite(outcomes.x).all(-1))
    is_edge = ((mesh.indices == 0) | (mesh.indices == np.array(mesh.shape) - 1)).any(-1)
    if not is_edge[outcomes.node[has_failed]].all():
        raise SolverError(f"A reward or an update is not finite at t = {t:g}, in a state that the grid needs.")
    x = np.where(has_failed[:, None], mesh.points[outcomes.node], outcomes.x)
    paid = np.where(has_failed, 0, outcomes.paid)
    return outcomes._replace(x=x, paid=paid)


def _after_the_boundaries(
    problem: FullProblem, instant: Instant, outcomes: _DateOutcomes
) -> tuple[_DateOutcomes, Int[np.ndarray, " outcome"]]:
    """Returns the outcomes after reflection, and for each the index of the first absorber that ends it, or -1.

    Boundaries that are always watched are read just after the instant, since they may jump at it. An absorber that is
    watched on dates is read at the instant itself, after reflection, and only if it is due. Of several absorbers that
    end an outcome, the first is the one with the lowest index, whichever way it is watched.
    """
    placed = place(problem, outcomes.x, np.full(len(outcomes.x), instant.after), has_horizon=False)
    outcomes = outcomes._replace(x=placed.points, paid=outcomes.paid + placed.paid)
    absorbed_by = placed.ending

    watched_on_dates = [index for index, absorber in enumerate(problem.absorbers) if absorber.schedule is not None]
    if not watched_on_dates:
        return outcomes, absorbed_by
    excess = tabulate(problem, instant.t, outcomes.x).on_dates
    # In `instant.due`, the schedules of these absorbers follow those of `problem.dated`.
    for index, positions in zip(watched_on_dates, instant.due[len(problem.dated) :], strict=True):
        if positions:
            comes_first = (absorbed_by < 0) | (absorbed_by > index)
            absorbed_by = np.where((excess[:, index] > 0) & comes_first, index, absorbed_by)
    return outcomes, absorbed_by


def _ending(
    problem: FullProblem,
    mesh: Mesh,
    t: float,
    outcomes: _DateOutcomes,
    absorbed_by: Int[np.ndarray, " outcome"],
    draws: int,
) -> Ending:
    """Returns the ending of the absorbed outcomes, which pays what the date paid and what the absorber pays."""
    groups = [outcomes.take(np.zeros(0, int))]  # an empty group, in case nothing is absorbed
    for index in np.unique(absorbed_by[absorbed_by >= 0]):
        payment = problem.absorbers[index].payment
        group, amounts = _split_by(problem, payment, outcomes.take(absorbed_by == index), t, draws)
        groups.append(group._replace(paid=group.paid + amounts))
    ended = _DateOutcomes(*map(np.concatenate, zip(*groups, strict=True)))
    if not np.isfinite(ended.paid).all():
        raise SolverError(f"What an ending pays is not finite at t = {t:g}, in a state that the grid needs.")

    # An `Ending` needs at least one law, even if no node leads to it.
    amounts, columns = np.unique(ended.paid if len(ended.paid) else [0.0], return_inverse=True)
    weights = sparse.csr_array((ended.weight, (ended.node, columns[: len(ended.node)])), (mesh.size, len(amounts)))
    return Ending(weights, point_masses(amounts))


def _split_by(
    problem: FullProblem,
    payment: Payment,
    outcomes: _DateOutcomes,
    t: float,
    draws: int,
    date_index: ArrayLike | None = None,
) -> tuple[_DateOutcomes, Float[np.ndarray, " outcome"]]:
    """Splits each outcome among about `draws` values of a payment, and returns the new outcomes and their values.

    A payment that is not random has one value, and so splits nothing. The new outcomes of one old outcome are adjacent,
    and share its weight by their chances.
    """
    count = len(outcomes.x)
    points = outcomes.x if payment.draw.reads("x") else outcomes.x[:1]
    marks = None if date_index is None else np.full(len(points), date_index)
    laws = payout(problem, payment, t, points, DRAWS_PER_OUTCOME * draws, marks)
    values, chances = (np.broadcast_to(array, (count, array.shape[1])) for array in jump_outcomes(laws, draws))
    split = outcomes.take(np.arange(count).repeat(values.shape[1]))
    return split._replace(weight=split.weight * chances.ravel()), values.ravel()


def _landing_with_their_nodes(
    outcomes: _DateOutcomes, absorbed_by: Int[np.ndarray, " outcome"], nodes: int
) -> _DateOutcomes:
    """Moves the outcomes of each cell to where its node lands, if the instant acts smoothly on the whole cell.

    Landings from across a cell would blur the state a little on every date, so they are kept only where they must be:
    in a cell that is partly absorbed, or in which the update jumps or bends sharply.

    Only the states are moved, so each outcome keeps what it was paid at its own point of the cell.
    """
    # The first outcome of each node is the one that began at the node itself. See `_DateOutcomes`.
    first_of_node = np.unique(outcomes.node, return_index=True)[1]
    node_landing = outcomes.x[first_of_node][outcomes.node]
    ends_differently = absorbed_by != absorbed_by[first_of_node][outcomes.node]
    is_smooth = np.bincount(outcomes.node, ends_differently, nodes) == 0
    # The test is made for each component. A linear update lands a cell's points about evenly on both sides of the
    # node's landing, so their mean offset is near 0. One that jumps or bends moves that mean to one side.
    for offsets in (outcomes.x - node_landing).T:
        mean_offset = np.bincount(outcomes.node, outcomes.weight * offsets, nodes)
        # Evenly spread points are on average a quarter of their width from their middle.
        width = np.bincount(outcomes.node, outcomes.weight * (4 * abs(offsets)), nodes)
        is_smooth &= abs(mean_offset) <= _MOST_BEND * width
    is_moved = is_smooth[outcomes.node] & (absorbed_by < 0)
    return outcomes._replace(x=np.where(is_moved[:, None], node_landing, outcomes.x))


def _terms(
    problem: FullProblem, mesh: Mesh, going_on: _DateOutcomes, monotone: bool
) -> tuple[Int[np.ndarray, " term"], Float[np.ndarray, " term"], sparse.csr_array]:
    """Groups the outcomes that go on by node and amount, and returns the `source`, `amounts` and `links` of a map."""
    if not len(going_on.node):
        return going_on.node, going_on.paid, sparse.csr_array((0, mesh.size))
    terms, term_of_outcome = _distinct_rows(np.c_[going_on.node, going_on.paid])
    landings, landing_of_outcome = _distinct_rows(going_on.x)
    chances = sparse.csr_array((going_on.weight, (term_of_outcome, landing_of_outcome)), (len(terms), len(landings)))
    # Linear weights are never negative, and cubic ones are more accurate. With no noise, a solution can jump at a
    # break.
    to_nodes = mesh.interpolation(landings, 2 if monotone else 4, one_sided=problem.noise is None)
    to_nodes.eliminate_zeros()
    return terms[:, 0].astype(int), terms[:, 1], chances @ to_nodes


def _distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, Int[np.ndarray, " row"]]:
    """Returns the distinct rows of an array with one or two columns, and the index of each row among them."""
    # As complex numbers they are sorted far sooner than by `np.unique(rows, axis=0)`.
    _, first, inverse = np.unique(rows[:, 0] + 1j * rows[:, -1], return_index=True, return_inverse=True)
    return rows[first], inverse


def _overrun(mesh: Mesh, going_on: _DateOutcomes, is_cut: Bool[np.ndarray, "2 d"]) -> Float[np.ndarray, "2 node d"]:
    """Returns `DateMap.overrun`: how often, and by how many cells, the outcomes land beyond each cut edge."""
    overrun = np.zeros((2, mesh.size, len(mesh.axes)))
    for axis, (nodes, landings) in enumerate(zip(mesh.axes, going_on.x.T, strict=True)):
        cells_below = (nodes[0] - landings) / np.diff(nodes)[0]
        cells_above = (landings - nodes[-1]) / np.diff(nodes)[-1]
        for side, cells in enumerate((cells_below, cells_above)):
            if is_cut[side, axis]:
                # A count of at least 1 lets the pilot use this for the number of escapes as well as for their length.
                counted = np.where(cells > _EDGE_ROUNDING, np.maximum(cells, 1), 0)
                overrun[side, :, axis] = np.bincount(going_on.node, going_on.weight * counted, mesh.size)
    return overrun
