"""A problem at one time, as a Markov chain on a mesh.

This is the Markov chain approximation of a diffusion: the nodes are the states, and the rates between them are a
finite-difference form of the model's generator. Unless the chain is `monotone`, some rates may be negative. A *cut* is
an edge of the mesh that the true state can pass. It reflects the chain, or ends the path unpaid if there is neither a
horizon nor a discount. The pilot measures the error of that.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from sdeprob.pde import stencils
from sdeprob.pde.coefficients import CoefficientTable, not_finite, tabulate
from sdeprob.pde.extremes import mirror_images
from sdeprob.pde.jump_operator import JumpOperator, JumpPayments, build_jump_operator
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.payouts import MOST_DRAWS, SAMPLES, Ending, payout
from sdeprob.problem.parts import Payment
from sdeprob.problem.problem import FullProblem

# What a path does at once, the chain does at a high rate. These are multiples of the fastest of its other rates.
_AT_ONCE = 1e9  # ending, from a node beyond an absorbing boundary
_MIRRORED = 1e5  # moving to the mirror image, from a node whose running extreme is short of its state
_PUSHED_BACK = 1e3  # moving one node inwards, from a node beyond a reflecting level

_DRAWS_PER_NODE = 256  # of a random payment, for each node of the longest axis
_WALL_REACH = 2  # a reflecting level counts only if it is within this many cells of a node


class Chain(NamedTuple):
    """A Markov reward process in continuous time. A node beyond an absorbing boundary ends at once.

    Attributes:
        generator: The rates from node to node. A row sums to minus the rate of ending.
        reward: The reward rate.
        pushing: The part of the reward rate that reflection pays, which grows as the mesh gets finer.
        rate: The discount rate.
        endings: One for each absorber, and then those that jumps bring.
        is_free: Whether a path can be at the node.
        escape: The rate of running into the lower and the upper edge of each axis, if the true state can pass it.
        lost: The rate of ending unpaid, which stands for never ending.
        fidelity: The model's variance over the chain's, as in `stencils.StencilRates`.
        table: The coefficients that the chain was built from.
        jumps: The model's own jumps, if it has any. Their rates are part of `generator`.
    """

    generator: sparse.csr_array
    reward: Float[np.ndarray, " node"]
    pushing: Float[np.ndarray, " node"]
    rate: Float[np.ndarray, " node"]
    endings: list[Ending]
    is_free: Bool[np.ndarray, " node"]
    escape: Float[np.ndarray, "2 node d"]
    lost: Float[np.ndarray, " node"]
    fidelity: Float[np.ndarray, " node"]
    table: CoefficientTable
    jumps: JumpOperator | None

    @property
    def payments(self) -> JumpPayments | None:
        """The jumps that pay, if there are any."""
        return self.jumps.payments if self.jumps else None

    @property
    def unpaid(self) -> sparse.csr_array:
        """The generator that the chain would have if every jump that pays ended the path.

        The jumps that pay still leave their nodes, but land nowhere. An equation for the return's law adds their
        landings itself, shifted by what they pay.
        """
        if self.jumps and self.jumps.paying.nnz:
            return self.generator - self.jumps.paying
        return self.generator


class _ReflectingWall(NamedTuple):
    """A reflecting level that bounds the mesh."""

    reflector: int  # its index in `problem.reflectors`
    side: int  # 0 for the lower side and 1 for the upper side
    axis: int


class _LocalMoves(NamedTuple):
    """The arms of all the nodes in one list. The other fields are those of `stencils.StencilArm`."""

    source: Int[np.ndarray, " move"]
    rate: Float[np.ndarray, " move"]
    target: Int[np.ndarray, " move"]
    step: Float[np.ndarray, "move d"]
    absorber: Int[np.ndarray, " move"]

    @classmethod
    def of(cls, arms: list[stencils.ArmWithRate]) -> "_LocalMoves":
        columns = [(np.arange(len(rate)), rate, arm.target, arm.step, arm.absorber) for arm, rate in arms]
        return cls(*map(np.concatenate, zip(*columns, strict=True)))

    def generator(self, leaving: Float[np.ndarray, " node"]) -> sparse.csr_array:
        """Returns the matrix of the moves that are not absorbed, with minus the rates of `leaving` on its diagonal."""
        nodes = np.arange(len(leaving))
        goes_on = (self.absorber < 0) & (self.rate != 0)
        entries = np.r_[self.rate[goes_on], -leaving]
        rows = np.r_[self.source[goes_on], nodes]
        columns = np.r_[self.target[goes_on], nodes]
        return sparse.csr_array((entries, (rows, columns)), (len(nodes), len(nodes)))


def build_chain(
    problem: FullProblem, mesh: Mesh, t: float, is_cut: Bool[np.ndarray, "2 d"], *, monotone: bool
) -> Chain:
    """Returns the chain that approximates the problem at time `t`.

    Args:
        is_cut: For the lower and the upper edge of each axis, whether the true state can pass it.
        monotone: Whether to give up accuracy so that no rate is negative. See `stencils.rates`.
    """
    table = _cell_table(problem, mesh, t)
    absorbed_by = _absorbed_by(mesh, table)
    domain, walls = _domain(problem, mesh, table, absorbed_by)
    mirrors = None
    if problem.tracks:
        mirrors = mirror_images(mesh, table.watched[:, 0], problem.tracks[0].sign, monotone=monotone)
        # An absorbed node ends and is not mirrored. A node that is mirrored is left at once, so no path can be at it.
        mirrors = sparse.diags_array((absorbed_by < 0).astype(float)) @ mirrors
        domain = domain._replace(is_free=domain.is_free & (mirrors.sum(1) == 0))
    is_free = domain.is_free
    if not table.is_finite[is_free].all():
        raise not_finite(problem, mesh.points[is_free & ~table.is_finite][0], "A coefficient")

    # The diffusion and the reflecting walls give moves between nearby nodes.
    # Coefficients need not be finite at the nodes that are not free, so they are set to 0 there.
    drift, covariance = (np.where(is_free, array.T, 0).T for array in (table.drift, table.covariance))
    reward, discount_rate = (np.where(table.is_finite, array, 0) for array in (table.reward, table.rate))
    jump_rates = np.where(is_free[:, None], table.jumping, 0)
    local = stencils.rates(domain, drift, covariance, monotone=monotone)
    # `fastest` is the unit of the rates that stand for acting at once. It is 1 if the chain has no rates at all.
    fastest_arm = max(abs(rate).max() for _, rate in local.arms)
    fastest = max(fastest_arm, abs(discount_rate).max(), jump_rates.max(initial=0)) or 1.0
    inward_arms, pushing = _reflection(domain, walls, absorbed_by, local.push, table.push_reward, fastest)
    moves = _LocalMoves.of(local.arms + inward_arms)
    # This is the total rate out of each node. A move that is absorbed counts here and lands on no node, so the
    # generator's row sums to minus the rate of ending.
    leaving = np.bincount(moves.source, moves.rate, mesh.size) + _AT_ONCE * fastest * (absorbed_by >= 0)

    # Paths run into the cut edges by diffusing and by jumping, except where a wall reflects them first.
    is_cut = np.array(is_cut)
    for wall in walls:
        is_cut[wall.side, wall.axis] = False
    edge_cells = np.array([np.diff(axis)[[0, -1]] for axis in mesh.axes]).T
    # A speed of pushing, over the width of the edge's cell, is the rate of the moves that the edge blocks. The axes
    # of `escape` are `[side, node, d]`.
    escape = local.push * (is_cut / edge_cells)[:, None]
    jumps = build_jump_operator(problem, mesh, t, jump_rates, is_cut, monotone=monotone) if problem.jumps else None
    if jumps:
        leaving += jumps.leaving
        escape += jumps.escape[..., None]  # a grid takes jumps in one dimension only

    lost = np.zeros(mesh.size)
    if problem.is_open_ended:
        # With nothing else to end it, a path sent back from a cut would always find a boundary. So it ends unpaid, as
        # does a path that neither moves nor earns, whose row of zeros would make the generator singular.
        lost = escape.sum((0, 2)) + fastest * ((leaving == 0) & (reward == 0))

    generator = moves.generator(leaving + lost)
    if mirrors is not None:
        # A node that needs a mirror image moves to it so fast that it takes the image's value. See `extremes.py`.
        generator += _MIRRORED * fastest * (mirrors - sparse.diags_array(mirrors.sum(1)))
    endings = _absorber_endings(problem, mesh, t, moves, absorbed_by, fastest)
    if jumps:
        generator = generator + jumps.rates
        endings = endings + jumps.endings
    return Chain(
        generator=generator,
        reward=reward + pushing,
        pushing=pushing,
        rate=discount_rate,
        endings=endings,
        is_free=is_free,
        escape=escape,
        lost=lost,
        fidelity=local.fidelity,
        table=table,
        jumps=jumps,
    )


def final_ending(
    problem: FullProblem, mesh: Mesh, t: float, payment: Payment | None, is_free: Bool[np.ndarray, " node"]
) -> Ending:
    """Returns the ending by which the horizon pays.

    With noise, the payment is sampled across each node's cell. Read at the nodes alone, its law would be a set of
    atoms.

    Without noise, the path from a node is at that node, and so the node alone is read. A `payment` of `None` pays 0.
    """
    points = mesh.samples(SAMPLES[problem.dimension] if problem.noise is not None else 1)
    per_node = len(points) // mesh.size
    nodes = np.repeat(np.arange(mesh.size), per_node)
    return _ending(problem, payment, mesh, t, nodes, np.full(len(points), 1 / per_node), points, is_free[nodes])


def _reflection(
    domain: stencils.Domain,
    walls: list[_ReflectingWall],
    absorbed_by: Int[np.ndarray, " node"],
    push: Float[np.ndarray, "2 node d"],
    push_reward: Float[np.ndarray, "node reflector"],
    fastest: float,
) -> tuple[list[stencils.ArmWithRate], Float[np.ndarray, " node"]]:
    """Returns the arms that bring a path back from beyond each wall, and the rate at which the walls pay for pushing.

    `push` is the speed at which the walls push at the nodes within them.

    A path beyond a wall moves inwards one node at a time, at a high rate. A wall pays `push_reward` for each unit of
    distance, so it pays at that times the speed of pushing, which is `push` plus the speed of those moves.
    """
    mesh = domain.mesh
    arms = []
    pushing = np.zeros(mesh.size)
    for reflector, side, axis in walls:
        inward = np.zeros(len(mesh.axes), int)
        inward[axis] = -1 if side else 1
        # The mesh covers every position of a moving wall, so at any one time some nodes may be beyond it.
        nodes_beyond = inward[axis] * (domain.outermost[side, axis] - mesh.indices[:, axis])
        is_outside = (nodes_beyond > 0) & (absorbed_by < 0)
        target = mesh.indices + inward * is_outside[:, None]
        step = mesh.at(target) - mesh.points
        rate = _PUSHED_BACK * fastest * is_outside
        # This arm meets no absorber, and is blocked at the nodes that are not beyond the wall.
        arms.append((stencils.StencilArm(mesh.number(target), step, np.full(mesh.size, -1), ~is_outside), rate))
        speed = push[side, :, axis] + rate * abs(step[:, axis])
        # The reward need not be finite where nothing is pushed.
        pushing += np.where(speed > 0, speed * push_reward[:, reflector], 0)
    return arms, pushing


def _absorber_endings(
    problem: FullProblem,
    mesh: Mesh,
    t: float,
    moves: _LocalMoves,
    absorbed_by: Int[np.ndarray, " node"],
    fastest: float,
) -> list[Ending]:
    """Returns the ending at each absorber: by the moves that meet it, and at once from the nodes beyond it."""
    endings = []
    for index, absorber in enumerate(problem.absorbers):
        meets = (moves.absorber == index) & (moves.rate != 0)
        beyond = np.flatnonzero(absorbed_by == index)
        nodes = np.r_[moves.source[meets], beyond]
        rates = np.r_[moves.rate[meets], np.full(len(beyond), _AT_ONCE * fastest)]
        # A move's step stops on the boundary, so the payment is read there. A node beyond it is paid where it is.
        points = np.r_[mesh.points[moves.source[meets]] + moves.step[meets], mesh.points[beyond]]
        endings.append(_ending(problem, absorber.payment, mesh, t, nodes, rates, points))
    return endings


def _ending(
    problem: FullProblem,
    payment: Payment | None,
    mesh: Mesh,
    t: float,
    nodes: Int[np.ndarray, " way"],
    weights: Float[np.ndarray, " way"],
    points: Float[np.ndarray, "way d"],
    must_be_finite: Bool[np.ndarray, " way"] | None = None,
) -> Ending:
    """Returns the ending in which `nodes[i]` is paid the payment at `points[i]`, at the rate or chance `weights[i]`.

    A payment that is not finite is an error where it `must_be_finite`. Elsewhere a finite one stands in for it. By
    default, only the nodes that end at once are excused, since they are beyond the boundary.
    """
    draws = min(_DRAWS_PER_NODE * max(mesh.shape), MOST_DRAWS)
    laws = payout(problem, payment if len(nodes) else None, t, points, draws)
    is_finite = np.asarray(np.isfinite(laws.low).all(-1))
    if not is_finite.all():
        if must_be_finite is None:
            # Ending at once has about `_AT_ONCE` times the rate of a move, so the root of that separates the two kinds.
            must_be_finite = weights <= weights.min() * _AT_ONCE**0.5
        has_failed = ~is_finite & must_be_finite
        if has_failed.any():
            raise not_finite(problem, points[has_failed.argmax()], "What an ending pays")
        # The first finite law stands in, since a NaN at one node would spread to others in a linear solve.
        laws = laws.map(lambda array: np.where(is_finite[:, None], array, array[is_finite.argmax()]))
    columns = np.arange(len(nodes)) % len(laws.low)  # there is a law for each point, or one for all
    return Ending(sparse.csr_array((weights, (nodes, columns)), (mesh.size, len(laws.low))), laws)


def _cell_table(problem: FullProblem, mesh: Mesh, t: float) -> CoefficientTable:
    """Returns the coefficients at the nodes. With noise, those that may jump are averaged over each node's cell.

    A coefficient that was read at the nodes alone would have its discontinuity moved to the edge of a cell, which is an
    error of first order. The average leaves out samples that are absorbed or not finite.

    This applies to the reward rate, the discount rate and the drift, and in one dimension to the variance. The rates of
    jumps, and the noise on a plane, are read at the nodes.
    """
    table = tabulate(problem, t, mesh.points)
    if problem.noise is None:
        return table
    coefficients = {"reward": problem.reward, "rate": problem.discount_rate, "drift": problem.declared_drift}
    rough = [name for name, traced in coefficients.items() if traced and traced.may_jump and traced.reads("x")]
    is_noise_rough = problem.noise.amplitude.may_jump
    if not (rough or is_noise_rough):
        return table

    samples = tabulate(problem, t, mesh.samples(SAMPLES[problem.dimension]))
    # The time that a diffusion spends near a point goes as `1 / σ²`, so that is the weight of a sample. The variance's
    # own average is then its harmonic mean. `weights` has the axes `[node, sample]`.
    time_spent = 1 / np.maximum(samples.variance.sum(-1), 1e-100) if is_noise_rough else 1.0
    is_inside = (samples.excess <= 0).all(-1)
    weights = (time_spent * samples.is_finite * is_inside).reshape(mesh.size, -1)
    totals = weights.sum(-1)
    weights /= np.where(totals > 0, totals, 1)[:, None]

    def averaged(at_samples: np.ndarray, at_nodes: np.ndarray) -> np.ndarray:
        # The axes are `[node, sample, component]`. Averaging the differences from the node keeps a constant exact, as
        # the search for plateaus in `atoms.py` needs, and keeps the node's value if no sample has any weight.
        changes = np.nan_to_num(at_samples.reshape(*weights.shape, -1) - at_nodes.reshape(mesh.size, 1, -1))
        return at_nodes + (weights[..., None] * changes).sum(1).reshape(at_nodes.shape)

    table = table._replace(**{name: averaged(getattr(samples, name), getattr(table, name)) for name in rough})
    if is_noise_rough and problem.dimension == 1:
        table = table._replace(loading=np.sqrt(averaged(samples.variance, table.variance))[..., None])
    return table


def _absorbed_by(mesh: Mesh, table: CoefficientTable) -> Int[np.ndarray, " node"]:
    """Returns, for each node, the index of the first absorber that ends a path there at once, or -1.

    A node that is on a boundary, to within rounding, is absorbed only if a path there would cross.
    """
    excess = table.excess.reshape(*mesh.shape, -1)
    change_per_cell = sum(abs(np.gradient(excess, axis=axis)) for axis in range(len(mesh.axes)))
    rounding = stencils.ON_BOUNDARY * np.reshape(change_per_cell, table.excess.shape)
    is_beyond = (table.excess > rounding) | ((table.excess >= -rounding) & table.outward)
    # The extra column gives each row a maximum even if there is no absorber.
    first = np.c_[is_beyond, np.ones(mesh.size, bool)].argmax(-1)
    return np.where(is_beyond.any(-1), first, -1)


def _domain(
    problem: FullProblem, mesh: Mesh, table: CoefficientTable, absorbed_by: Int[np.ndarray, " node"]
) -> tuple[stencils.Domain, list[_ReflectingWall]]:
    """Returns the part of the mesh in which paths move, and the reflecting levels that bound it.

    Of several levels on one side of an axis, the innermost counts. One that is far outside the mesh does not.
    """
    outermost = np.array([[0] * problem.dimension, np.array(mesh.shape) - 1])
    gap = np.zeros((2, problem.dimension))
    walls: dict[tuple[int, int], _ReflectingWall] = {}
    # The reflectors' levels come last, and a level's position is the same in every row.
    positions = table.levels[0, len(problem.levels) - len(problem.reflectors) :]
    for index, (reflector, position) in enumerate(zip(problem.reflectors, positions, strict=True)):
        axis = reflector.level.component
        sign = reflector.level.sign
        side = (sign + 1) // 2
        node, distance = _last_node_within(mesh.axes[axis], position, sign)
        gap_so_far = gap[side, axis] if (side, axis) in walls else np.inf
        # The pairs are compared by the node first, and for the same node by the distance from it to the level.
        is_innermost = (sign * node, distance) <= (sign * outermost[side, axis], gap_so_far)
        if is_innermost and distance <= _WALL_REACH * np.gradient(mesh.axes[axis])[node]:
            outermost[side, axis] = node
            gap[side, axis] = distance
            walls[side, axis] = _ReflectingWall(index, side, axis)

    is_within_walls = ((mesh.indices >= outermost[0]) & (mesh.indices <= outermost[1])).all(-1)
    domain = stencils.Domain(mesh, table.excess, (absorbed_by < 0) & is_within_walls, outermost, gap)
    return domain, list(walls.values())


def _last_node_within(nodes: Float[np.ndarray, " node"], level: float, sign: int) -> tuple[int, float]:
    """Returns the index of the outermost node that is not beyond a level, and its distance from the level.

    `sign` is 1 for an upper level and -1 for a lower one. If all the nodes are beyond it, the nearest is taken.
    """
    distances = sign * (level - nodes)
    within = np.flatnonzero(distances >= -stencils.ON_BOUNDARY * np.gradient(nodes))
    index = within.max(initial=0) if sign > 0 else within.min(initial=len(nodes) - 1)
    return index, max(distances[index], 0)
