"""A problem at one time, as a Markov chain on a mesh."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from sdeprob.pde import stencils
from sdeprob.pde.coefficients import CoefficientTable, not_finite, tabulate
from sdeprob.pde.extremes import mirror_images
from sdeprob.pde.jump_operator import JumpOperator, JumpPayments, build_jump_operator
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.payouts import SAMPLES, Ending, payout
from sdeprob.problem.parts import Payment
from sdeprob.problem.problem import FullProblem

# times the fastest rate
_AT_ONCE = 1e9
_MIRRORED = 1e5


class Chain(NamedTuple):
    """A Markov reward process in continuous time. A node beyond an absorbing boundary ends at once."""

    generator: sparse.csr_array  # a row sums to minus the rate of ending
    reward: np.ndarray
    pushing: np.ndarray  # the part of the reward that reflection pays, which grows as the mesh gets finer
    rate: np.ndarray  # of discount
    endings: list[Ending]  # one for each absorber, and then those by jumps
    is_free: np.ndarray  # whether a path can be at the node
    escape: np.ndarray  # [side, node, axis]: the rate of running into a cut edge of the mesh
    lost: np.ndarray  # the rate of ending unpaid, which stands for never ending
    fidelity: np.ndarray  # as in `stencils.Rates`
    table: CoefficientTable
    jumps: JumpOperator | None

    @property
    def payments(self) -> JumpPayments | None:
        return self.jumps.payments if self.jumps else None

    @property
    def unpaid(self) -> sparse.csr_array:
        """The generator, were every jump that pays to end the path."""
        return self.generator - self.jumps.paying if self.jumps and self.jumps.paying.nnz else self.generator


def build_chain(problem: FullProblem, mesh: Mesh, t: float, is_cut: np.ndarray, *, monotone: bool) -> Chain:
    """The chain at time `t`. `is_cut[side, axis]` marks the edges that the true state can pass."""
    table = _cell_table(problem, mesh, t)
    domain, absorbed, walls = _domain(problem, mesh, table)
    mirrors = None
    if problem.tracks:
        mirrors = mirror_images(mesh, table.watched[:, 0], problem.tracks[0].sign, monotone=monotone)
        mirrors = sparse.diags_array(1.0 * (absorbed < 0)) @ mirrors
        domain = domain._replace(is_free=domain.is_free & (mirrors.sum(1) == 0))
    if not table.is_finite[domain.is_free].all():
        raise not_finite(problem, mesh.points[domain.is_free & ~table.is_finite][0], "A coefficient")
    drift, covariance = (np.where(domain.is_free, array.T, 0).T for array in (table.drift, table.covariance))
    reward, rate = (np.where(table.is_finite, array, 0) for array in (table.reward, table.rate))
    local = stencils.rates(domain, drift, covariance, monotone=monotone)
    arms = local.arms
    nodes = np.arange(mesh.size)
    pushing = np.zeros(mesh.size)
    jumping = np.where(domain.is_free[:, None], table.jumping, 0)
    fastest = max(*(abs(speed).max() for _, speed in arms), abs(rate).max(), jumping.max(initial=0)) or 1.0

    for which, side, axis in walls:
        inward = np.eye(problem.dimension, dtype=int)[axis] * (1 - 2 * side)
        is_outside = (inward[axis] * (domain.last[side, axis] - mesh.indices[:, axis]) > 0) & (absorbed < 0)
        index = mesh.indices + inward * is_outside[:, None]
        step = mesh.at(index) - mesh.points
        arms.append(
            (stencils.Arm(mesh.number(index), step, np.full(mesh.size, -1), ~is_outside), 1e3 * fastest * is_outside)
        )
        pushed = local.push[side, :, axis] + arms[-1][1] * abs(step[:, axis])
        pushing += np.where(pushed > 0, pushed * table.push_reward[:, which], 0)
        is_cut = is_cut & ~((np.arange(2) == side)[:, None] & (inward != 0))

    edge_cells = np.array([np.diff(axis)[[0, -1]] for axis in mesh.axes]).T
    escape = local.push * (is_cut / edge_cells)[:, None]
    target, speed, absorber = (
        np.concatenate(part) for part in zip(*((arm.target, speed, arm.absorber) for arm, speed in arms), strict=True)
    )
    source = np.tile(nodes, len(arms))
    stays = (absorber < 0) & (speed != 0)
    leaving = np.bincount(source, speed, mesh.size) + _AT_ONCE * fastest * (absorbed >= 0)
    jumps = build_jump_operator(problem, mesh, t, jumping, is_cut, monotone=monotone) if problem.jumps else None
    if jumps:
        leaving += jumps.leaving
        escape += jumps.escape[..., None]
    # With nothing else to end it, a path sent back from a cut would always find a boundary.
    lost = (escape.sum((0, 2)) + fastest * ((leaving == 0) & (reward == 0))) * problem.is_open_ended
    leaving += lost
    generator = sparse.csr_array(
        (np.r_[speed[stays], -leaving], (np.r_[source[stays], nodes], np.r_[target[stays], nodes])), (mesh.size,) * 2
    )

    if mirrors is not None:
        generator += _MIRRORED * fastest * (mirrors - sparse.diags_array(mirrors.sum(1)))

    endings = []
    steps = np.concatenate([arm.step for arm, _ in arms])
    for which, boundary in enumerate(problem.absorbers):
        crossing = (absorber == which) & (speed != 0)
        beyond = np.flatnonzero(absorbed == which)
        endings.append(
            _ending(
                problem,
                boundary.payment,
                mesh,
                t,
                np.r_[source[crossing], beyond],
                np.r_[speed[crossing], np.full(len(beyond), _AT_ONCE * fastest)],
                np.r_[mesh.points[source[crossing]] + steps[crossing], mesh.points[beyond]],
            )
        )
    if jumps:
        generator = generator + jumps.rates
        endings = endings + jumps.endings
    return Chain(
        generator, reward + pushing, pushing, rate, endings, domain.is_free, escape, lost, local.fidelity, table, jumps
    )


def final_ending(problem: FullProblem, mesh: Mesh, t: float, payment: Payment | None, is_free: np.ndarray) -> Ending:
    """What the horizon pays, spread over each node's cell: at the nodes alone, its law would be a comb."""
    count = SAMPLES[problem.dimension] if problem.noise is not None else 1
    points = mesh.samples(count)
    each = len(points) // mesh.size
    nodes = np.repeat(np.arange(mesh.size), each)
    return _ending(problem, payment, mesh, t, nodes, np.full(len(points), 1 / each), points, is_free[nodes])


def _ending(
    problem: FullProblem,
    payment: Payment | None,
    mesh: Mesh,
    t: float,
    nodes: np.ndarray,
    weights: np.ndarray,
    points: np.ndarray,
    matters: np.ndarray | None = None,
) -> Ending:
    laws = payout(problem, payment if len(nodes) else None, t, points, draws=min(256 * max(mesh.shape), 2**17))
    is_finite = np.isfinite(laws.low).all(-1)
    if not is_finite.all():
        if (failed := ~is_finite & (weights <= weights.min() * _AT_ONCE**0.5 if matters is None else matters)).any():
            raise not_finite(problem, points[failed.argmax()], "What an ending pays")
        laws = laws.map(lambda array: np.where(is_finite[:, None], array, array[is_finite.argmax()]))
    columns = np.arange(len(nodes)) % len(laws.low)
    return Ending(sparse.csr_array((weights, (nodes, columns)), (mesh.size, len(laws.low))), laws)


def _cell_table(problem: FullProblem, mesh: Mesh, t: float) -> CoefficientTable:
    """The coefficients at the nodes, with those that may jump averaged over each cell."""
    table = tabulate(problem, t, mesh.points)
    coefficients = {"reward": problem.reward, "rate": problem.discount_rate, "drift": problem.declared_drift}
    rough = [name for name, traced in coefficients.items() if traced and traced.may_jump and traced.reads("x")]
    if problem.noise is None or not (rough or problem.noise.amplitude.may_jump):
        return table
    samples = tabulate(problem, t, mesh.samples(SAMPLES[problem.dimension]))
    # Paths linger where the noise is weak.
    weight = 1 / np.maximum(samples.variance.sum(-1), 1e-100) if problem.noise.amplitude.may_jump else 1.0
    weight = (weight * samples.is_finite * (samples.excess <= 0).all(-1)).reshape(mesh.size, -1)
    is_seen = weight.sum(-1) > 0
    weight /= np.where(is_seen, weight.sum(-1), 1)[:, None]

    def averaged(values: np.ndarray, at_nodes: np.ndarray) -> np.ndarray:
        changes = np.nan_to_num(values.reshape(*weight.shape, -1) - at_nodes.reshape(mesh.size, 1, -1))
        return at_nodes + (weight[..., None] * changes).sum(1).reshape(at_nodes.shape)

    table = table._replace(**{name: averaged(getattr(samples, name), getattr(table, name)) for name in rough})
    if problem.noise.amplitude.may_jump and problem.dimension == 1:
        table = table._replace(loading=np.sqrt(averaged(samples.variance, table.variance))[..., None])
    return table


def _domain(
    problem: FullProblem, mesh: Mesh, table: CoefficientTable
) -> tuple[stencils.Domain, np.ndarray, list[tuple[int, int, int]]]:
    """The domain; the absorber that ends each node, or -1; and the index, side and axis of each reflector in it."""
    last = np.array([[0] * problem.dimension, np.array(mesh.shape) - 1])
    gap = np.zeros((2, problem.dimension))
    walls = {}
    positions = table.levels[0, len(problem.levels) - len(problem.reflectors) :]
    for which, (reflector, position) in enumerate(zip(problem.reflectors, positions, strict=True)):
        axis = reflector.level.component
        side = (reflector.level.sign + 1) // 2
        sign = reflector.level.sign
        nodes = mesh.axes[axis]
        within = sign * (position - nodes) >= -stencils.ON_BOUNDARY * np.gradient(nodes)
        index = np.flatnonzero(within)[-side] if within.any() else (len(nodes) - 1) * (1 - side)
        distance = max(sign * (position - nodes[index]), 0)
        is_nearest = (sign * index, distance) <= (
            sign * last[side, axis],
            gap[side, axis] if (side, axis) in walls else np.inf,
        )
        if distance <= 2 * np.gradient(nodes)[index] and is_nearest:
            last[side, axis] = index
            gap[side, axis] = distance
            walls[side, axis] = which

    excess = table.excess.reshape(*mesh.shape, -1)
    slope = sum(abs(np.gradient(excess, axis=axis)) for axis in range(problem.dimension))
    slack = stencils.ON_BOUNDARY * np.reshape(slope, table.excess.shape)
    is_beyond = (table.excess > slack) | ((table.excess >= -slack) & table.outward)
    absorbed = np.where(is_beyond.any(-1), np.c_[is_beyond, np.ones(mesh.size, bool)].argmax(-1), -1)
    is_free = (absorbed < 0) & ((mesh.indices >= last[0]) & (mesh.indices <= last[1])).all(-1)
    listed = [(which, side, axis) for (side, axis), which in walls.items()]
    return stencils.Domain(mesh, table.excess, is_free, last, gap), absorbed, listed
