"""Repairing a policy near the artificial edges of its mesh.

A mesh sends paths back from its edge, and the best policy on the mesh makes use of that. So the nodes that an edge
misleads are dropped, and the policy is extrapolated from those that remain.
"""

import numpy as np
from jaxtyping import Float
from scipy import sparse

from sdeprob._runtime.arrays import divide
from sdeprob.control.action_set import ActionSet
from sdeprob.control.policy_iteration import PolicyValues
from sdeprob.control.problem import ControlProblem
from sdeprob.control.state_grid import StateGrid
from sdeprob.pde.marching import factorised
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.mesh_builder import OUTWARD
from sdeprob.problem.tracing import Point

_MISLEADING = 2e-3  # the share of the values' slope that an edge may cause at a node that is kept
_LEAST_DISCOUNT = 1e-6  # a rate, times the lifetime, that keeps a stationary problem's matrix from being singular
_FAR = 1e3  # the distance over which a trend is extrapolated, in widths of the mesh
_MOST_BEND = 0.25  # the relative difference between two successive slopes of a trend that counts as steady
_LEAST_TREND = 0.02  # the relative change of an action that counts as a trend


def trusted_nodes(
    control: ControlProblem, solution: PolicyValues, state_grid: StateGrid, needed: Float[np.ndarray, "2 d"]
) -> tuple[slice, ...]:
    """Returns, for each axis, the range of nodes at which no artificial edge changes the slope of the values.

    The nodes within the box `needed` are always kept. An edge flattens the values by adding a multiple of its boundary
    layer, which is the value of a reward that is paid only on that edge. With the generator `L` of a policy, it solves
    `(β + added discount - L) layer = 1` on the edge, and the same with 0 elsewhere.

    The values and the policy are those of the first time step, and the one range serves the tables of all steps.
    """
    mesh = control.mesh
    best_codes = solution.codes[0]
    # One stationary solve gives each layer. In a problem that runs in time, a discount at the rate of one over the
    # lifetime stands for the limited time in which paths can reach the edge.
    added_discount = (_LEAST_DISCOUNT if control.is_stationary else 1) / state_grid.lifetime
    dropped = np.zeros(needed.shape, int)
    # The best policy may shun an edge as well as seek it, so the actions from halfway to the edge are tried too.
    for codes in (best_codes, _held_from_halfway(mesh, best_codes, needed)):
        chain = control.chain(codes, control.times[:2].mean())
        discount = np.maximum(chain.rate, 0) + added_discount
        factors = factorised(sparse.diags_array(discount) - chain.generator)
        for side, axis in np.argwhere(state_grid.is_artificial):
            is_on_edge = mesh.indices[:, axis] == (mesh.shape[axis] - 1 if side else 0)
            layer = factors.solve(is_on_edge.astype(float))
            misled = _count_misled(mesh, side, axis, needed, solution.values[0], layer)
            dropped[side, axis] = max(dropped[side, axis], misled)
    return tuple(slice(low, size - high) for (low, high), size in zip(dropped.T, mesh.shape, strict=True))


def _held_from_halfway(
    mesh: Mesh, codes: Float[np.ndarray, "node code"], needed: Float[np.ndarray, "2 d"]
) -> Float[np.ndarray, "node code"]:
    """Returns the codes, held constant outwards from the nodes that are halfway from the needed box to each edge."""
    lowest = []
    highest = []
    for nodes, ends in zip(mesh.axes, needed.T, strict=True):
        low, high = np.searchsorted(nodes, ends)
        lowest.append(low // 2)
        highest.append((high + len(nodes) - 1) // 2)
    return codes[mesh.number(np.clip(mesh.indices, lowest, highest))]


def _count_misled(
    mesh: Mesh,
    side: int,
    axis: int,
    needed: Float[np.ndarray, "2 d"],
    values: Float[np.ndarray, " node"],
    layer: Float[np.ndarray, " node"],
) -> int:
    """Returns how many nodes, counted inwards from one edge, have a slope that the edge's boundary layer distorts.

    `side` is 0 for the low edge and 1 for the high one. The count stops short of the needed box.

    The values are taken to be `true values + k * layer`. The edge sends paths back, so their slope is 0 there, which
    gives `|k| = true slope / layer's slope` at the edge. A node is trusted if `|k|` times the layer's slope is below
    `_MISLEADING` times the values' slope. Only the line of nodes through the centre of the needed box is examined.
    """
    nodes = mesh.axes[axis]
    from_edge = np.s_[::-1] if side else np.s_[:]
    value_slopes = _slopes(mesh, axis, needed.mean(0), values)[from_edge]
    layer_slopes = _slopes(mesh, axis, needed.mean(0), layer)[from_edge]
    # At the edge the layer cancels the true slope, for which the largest in the outer tenth of the nodes stands.
    true_slope = value_slopes[: max(len(nodes) // 10, 4)].max()
    distortion = layer_slopes * divide(true_slope, layer_slopes[:2].max())

    is_outside = (nodes - needed[side, axis]) * OUTWARD[side] > 0
    # One node beyond the box is kept, so that every state in the box lies between two nodes.
    most_dropped = max(is_outside.sum() - 1, 0)
    is_trusted = (distortion < _MISLEADING * value_slopes)[:most_dropped]
    # This is the index of the first trusted node, or `most_dropped` if there is none.
    return int(np.argmax(np.r_[is_trusted, True]))


def _slopes(
    mesh: Mesh, axis: int, through: Float[np.ndarray, " d"], values: Float[np.ndarray, " node"]
) -> Float[np.ndarray, " cell"]:
    """Returns the absolute slopes of the values along an axis, on the line of nodes that is nearest to a point."""
    line: list[int | slice] = [abs(nodes - place).argmin() for nodes, place in zip(mesh.axes, through, strict=True)]
    line[axis] = slice(None)
    on_line = values.reshape(mesh.shape)[*line]
    return abs(np.diff(on_line) / np.diff(mesh.axes[axis]))


def extrapolated(
    axes: tuple[np.ndarray, ...], codes: Float[np.ndarray, "... code"], state_grid: StateGrid, action_set: ActionSet
) -> tuple[tuple[np.ndarray, ...], Float[np.ndarray, "... code"]]:
    """Returns the axes and an interval's table of codes, with one more node far beyond each artificial edge.

    Out to that node an action keeps its trend if that is steady, and otherwise its value at the edge. The trend is read
    at three nodes: at the edge, and at 1/3 and 2/3 of the way from it to the middle of the core. It is steady if the
    two slopes between those nearly agree, and the action changes by a share of itself that is not negligible.

    A table is constant beyond its last node, so the far node is what lets an action such as a linear feedback go on
    growing. `codes` has an axis for each of `axes`, then one for the time steps if there are any, and last the code.
    """
    start = Point(state_grid.probes[0].t0, state_grid.start)
    low = np.ravel(action_set.action(np.zeros(codes.shape[-1]), start))
    high = np.ravel(action_set.action(np.ones(codes.shape[-1]), start))
    wider_axes = list(axes)
    for side, axis in np.argwhere(state_grid.is_artificial):
        nodes = wider_axes[axis]
        edge = -1 if side else 0
        places = np.linspace(nodes[edge], state_grid.core[:, axis].mean(), 4)[:3]
        sampled = abs(nodes[:, None] - places).argmin(0)
        # With too few nodes to read a trend, the table stays constant beyond this edge.
        if len(set(sampled)) < 3:
            continue

        by_node = np.moveaxis(codes, axis, 0)
        # The transposes put the axis of the two slopes last for the division, and then first again.
        outer_slope, inner_slope = (np.diff(by_node[sampled], axis=0).T / np.diff(nodes[sampled])).T
        # A change is judged beside the action itself, since a code's size depends on the interval's width.
        at_edge, further_in, _ = low + (high - low) * by_node[sampled]
        is_straight = abs(outer_slope - inner_slope) < _MOST_BEND * abs(outer_slope)
        is_changing = abs(at_edge - further_in) > _LEAST_TREND * abs(at_edge)
        trend = np.where(is_straight & is_changing, outer_slope, 0)

        reach = OUTWARD[side] * _FAR * np.ptp(axes[axis])
        position = len(nodes) if side else 0
        wider_axes[axis] = np.insert(nodes, position, nodes[edge] + reach)
        by_node = np.insert(by_node, position, by_node[edge] + reach * trend, axis=0)
        codes = np.moveaxis(by_node, 0, axis)
    return tuple(wider_axes), codes
