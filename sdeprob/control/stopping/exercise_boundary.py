"""Placing the exercise boundary between the nodes of a mesh, and tabulating the signed distance to it.

A distance is measured in the widths of the rule's lattice, and is positive where the rule stops.
"""

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage
from scipy.spatial import KDTree

from sdeprob.control.stopping.tables import Lattice
from sdeprob.pde.mesh import Mesh

_FAR = 10.0  # the largest distance to an exercise boundary; it also stands for having none
_SMOOTHING = 0.8  # the standard deviation, in nodes, of the filter that smooths an exercise boundary on a plane
_INNER_LEVEL = 0.85  # the smoothed share of stopping nodes a third of a cell inside a straight boundary's first nodes
_DEEPEST_VERTEX = 3  # cells, by which a boundary may lie within the nodes that stop
_LATTICE_SMOOTHING = 2.0  # the standard deviation, in the lattice's nodes, of a filter on the distances on a plane
_CELL_PARTS = 32  # into which a cell is cut, to find where a reward jumps within it


def distances_on_a_line(
    mesh: Mesh,
    lattice: Lattice,
    stops: Bool[np.ndarray, " node"],
    premium: Float[np.ndarray, " node"],
    jumping_reward: Callable[[np.ndarray], np.ndarray] | None,
) -> Float[np.ndarray, " point"]:
    """Returns the distance from each point of the lattice to the exercise boundary, in one dimension.

    Args:
        stops: Marks the nodes that stop.
        premium: The value less the reward for stopping.
        jumping_reward: Gives that reward at some states, if it may jump.
    """
    (nodes,) = mesh.axes
    places = []
    for cell in np.flatnonzero(np.diff(stops)).tolist():
        inner, outwards = (cell, 1) if stops[cell] else (cell + 1, -1)
        jump = None if jumping_reward is None else _inside_a_jump(jumping_reward, nodes[inner + outwards], nodes[inner])
        places.append(_smooth_contact(nodes, stops, premium, inner, outwards) if jump is None else jump)
    if not places:
        return np.full(lattice.count, _FAR if stops[0] else -_FAR)
    points = lattice.points[:, 0]
    is_stopping = stops[0] ^ (np.searchsorted(np.sort(places), points) % 2 == 1)
    distances = abs(points[:, None] - places).min(1) / lattice.width[0]
    return np.where(is_stopping, 1, -1) * np.minimum(distances, _FAR)


def _smooth_contact(nodes: np.ndarray, stops: np.ndarray, premium: np.ndarray, inner: int, outwards: int) -> float:
    """Returns the boundary beside the node `inner`, which stops, in the direction in which the next node goes on.

    Where the value meets the reward smoothly, the premium is a parabola whose vertex is the boundary. It is fitted
    to three nodes, past the first that goes on, whose value operator splitting disturbs. If the vertex is far from
    `inner`, the reward has a kink, and the middle of the cell is taken.
    """
    middle = (nodes[inner] + nodes[inner + outwards]) / 2
    behind, *three = inner + outwards * np.array([-1, 2, 3, 4])
    if not (0 <= behind < len(nodes) and 0 <= three[-1] < len(nodes)) or not stops[behind] or stops[three].any():
        return middle
    if not np.isfinite(premium[three]).all():
        return middle
    offsets = (nodes[three] - nodes[inner]) / (nodes[inner + outwards] - nodes[inner])  # in cells, outwards
    curvature, slope, _ = np.polyfit(offsets, premium[three], 2)
    if not -2 * curvature < slope < 2 * curvature * _DEEPEST_VERTEX:
        return middle
    vertex = -slope / (2 * curvature)
    passed = inner - outwards * np.arange(math.ceil(1 - vertex))
    if not stops[passed.clip(0, len(nodes) - 1)].all():  # the region that stops is too thin to hold the vertex
        return middle
    return nodes[inner] + vertex * (nodes[inner + outwards] - nodes[inner])


def _inside_a_jump(reward: Callable[[np.ndarray], np.ndarray], outer: float, inner: float) -> float | None:
    """Returns a place just past where the reward jumps up on the way from `outer` to `inner`, if it does.

    A path that stopped short of that place would be paid the lower amount.
    """
    part = (inner - outer) / _CELL_PARTS
    places = outer + part * np.arange(_CELL_PARTS + 2)
    with np.errstate(invalid="ignore"):  # a reward that is not defined is minus infinity
        rises = np.nan_to_num(np.diff(reward(places[:, None])), nan=0.0, posinf=np.inf)
    highest = rises.argmax()
    is_a_jump = rises[highest] > 0 and rises[highest] >= abs(rises).sum() / 2
    return places[highest + 1] + part if is_a_jump else None


def distances_on_a_plane(
    mesh: Mesh, lattice: Lattice, stops: Bool[np.ndarray, " node"], may_jump: bool = False
) -> Float[np.ndarray, " point"]:
    """Returns the distance from each point of the lattice to the boundary of the mesh's nodes that stop.

    If the reward `may_jump`, the boundary is put a little inside those nodes, so that a path which meets it is paid.
    """
    # The boundary is where this crosses 0. Without the filter, its staircase would give it a wrong direction.
    smoothed = ndimage.gaussian_filter(1.0 * stops.reshape(mesh.shape), _SMOOTHING, mode="nearest")
    level = smoothed - (_INNER_LEVEL if may_jump else 0.5)
    points = lattice.points
    sign = np.where(mesh.interpolation(points, 2) @ level.ravel() > 0, 1, -1)
    boundary = _zero_crossings(mesh, level)
    if not len(boundary):
        return _FAR * sign
    distances, _ = KDTree(boundary / lattice.width).query(points / lattice.width)
    # Further out than the cap, the lattice's cells are too wide for a slope to mean anything.
    signed = (sign * np.minimum(distances, _FAR)).reshape(lattice.count, lattice.count)
    # Paths cross between steps by a chance that depends on the slope. A rough slope makes them cross too often, by an
    # amount that shorter steps hardly reduce, and so do not reveal. Far from the boundary the slope does not matter.
    nearness = np.exp(-(signed**2))
    return (signed + nearness * (_smoothed(signed) - signed)).ravel()


def _smoothed(table: Float[np.ndarray, "row column"]) -> Float[np.ndarray, "row column"]:
    """Returns the table smoothed, plus what that removed smoothed again, which leaves a quadratic as it is."""
    margin = math.ceil(4 * _LATTICE_SMOOTHING)
    padded = np.pad(table, margin, "reflect", reflect_type="odd")  # which continues the slope at the edges
    once = ndimage.gaussian_filter(padded, _LATTICE_SMOOTHING)
    twice = once + ndimage.gaussian_filter(padded - once, _LATTICE_SMOOTHING)
    return twice[margin:-margin, margin:-margin]


def _zero_crossings(mesh: Mesh, level: Float[np.ndarray, "..."]) -> Float[np.ndarray, "crossing d"]:
    """Returns the points between neighbouring nodes at which `level`, interpolated linearly, changes its sign."""
    points = mesh.points.reshape(*mesh.shape, -1)
    crossings = []
    for axis in range(len(mesh.shape)):
        levels = np.moveaxis(level, axis, 0)
        places = np.moveaxis(points, axis, 0)
        is_crossed = (levels[1:] > 0) != (levels[:-1] > 0)
        share = levels[:-1][is_crossed] / (levels[:-1] - levels[1:])[is_crossed]
        crossings.append(places[:-1][is_crossed] + share[:, None] * np.diff(places, axis=0)[is_crossed])
    return np.concatenate(crossings)
