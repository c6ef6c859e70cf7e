"""A running extreme as the second axis of a mesh.

The solution has no slope in the extreme where the state meets it, since there the extreme moves at once. So a node
whose extreme is short of its state takes the value of its mirror image, which is of second order in the mesh.

Both functions multiply values by the extreme's sign, so that a running minimum is treated as a running maximum.
"""

import numpy as np
from jaxtyping import Float
from scipy import sparse

from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.mesh import Mesh
from sdeprob.problem.problem import FullProblem

_SPARE = 3  # nodes beyond the furthest extreme that the state's axis reaches
_SAME_KNOT = 1e-6  # values that differ by less than this share of a cell give one knot
_ROUNDING = 1e-9  # of the axis's length: an extreme that is short of its state by less than this has met it


def extreme_axis(
    problem: FullProblem, states: Float[np.ndarray, " node"], starts: Float[np.ndarray, "start 2"]
) -> Float[np.ndarray, " node"]:
    """Returns the nodes of the running extreme's axis, given those of the state's axis.

    There are equally many. They are spaced like the values that the extreme follows at the state's nodes.

    The line on which the extreme meets its state then passes close to nodes. The last `_SPARE` nodes lie beyond every
    such value, so that `mirror_images` has two nodes to interpolate between even there.
    """
    sign = problem.tracks[0].sign
    values = sign * tabulate(problem, problem.t0, states[:, None]).watched[:, 0]
    values = values[np.isfinite(values)]
    # This is a typical gap between values. The median is 0 if the value is mostly flat, and the range if it is
    # constant.
    cell = np.median(abs(np.diff(values))) or np.ptp(values) / len(values) or 1.0

    # A running maximum never falls below where it starts, unless an update resets it.
    least = (sign * starts[:, 1]).min()
    if any(dated.update for dated in problem.dated):
        least = min(least, values.min())
    # The knots are `least` and the distinct values above it. One within half a cell of it would make a thin cell.
    higher = np.unique(values[values > least + cell / 2])
    knots = np.r_[least, higher[np.diff(higher, prepend=least) > _SAME_KNOT * cell]]

    # The first spare node is one more knot, and the others follow it at even distances.
    last_gap = np.diff(knots)[-1] if len(knots) > 1 else cell
    knots = np.r_[knots, knots[-1] + last_gap]
    nodes = np.interp(np.linspace(0, len(knots) - 1, len(states) - _SPARE + 1), np.arange(len(knots)), knots)
    spare = nodes[-1] + np.diff(nodes)[-1] * np.arange(1, _SPARE)
    return np.sort(sign * np.r_[nodes, spare])


def mirror_images(mesh: Mesh, watched: Float[np.ndarray, " node"], sign: int, *, monotone: bool) -> sparse.csr_array:
    """Returns the `[node, node]` matrix that reads the solution at the mirror image of each node that needs one.

    `watched` is the value that the extreme follows, at each node. If a node's extreme is short of that by some
    distance, its image has the same state and an extreme that is beyond it by that distance. The solution is even in
    the distance, so it is interpolated between two nodes linearly in the squared distance. Other nodes get empty rows.

    For example, for a running maximum of the state, the node with the state 5 and the maximum 4.8 has its image at the
    maximum 5.2. A node also gets an empty row if fewer than two nodes of the extreme's axis reach its `watched` value.
    """
    count = mesh.shape[1]
    # For a minimum the axis is negated and reversed, so that it still increases. `unsigned_index` undoes the reversal.
    axis = sign * mesh.axes[1][::sign]
    extremes = sign * mesh.points[:, 1]
    values = sign * watched
    # A node is valid if its extreme is not short of its state. An image is read from two valid nodes.
    first_valid = np.searchsorted(axis, values - _ROUNDING * np.ptp(axis))
    has_two_valid = first_valid < count - 1
    short = np.flatnonzero((extremes < axis[np.minimum(first_valid, count - 1)]) & has_two_valid)

    mirror = values[short]
    distance = mirror - extremes[short]
    near = np.clip(np.searchsorted(axis, mirror + distance) - 1, first_valid[short], count - 2)
    near_square = (axis[near] - mirror) ** 2
    far_square = (axis[near + 1] - mirror) ** 2
    # The weight is negative if the image is nearer than the first valid node. A monotone chain cannot allow that.
    far_weight = np.clip((distance**2 - near_square) / (far_square - near_square), 0 if monotone else -1, 1)

    unsigned_index = np.arange(count)[::sign]
    # These are node numbers, as in `Mesh.number`, with the axes `[near or far, short node]`.
    columns = mesh.indices[short, 0] * count + unsigned_index[[near, near + 1]]
    weights = np.r_[1 - far_weight, far_weight]
    return sparse.csr_array((weights, (np.tile(short, 2), columns.ravel())), (mesh.size, mesh.size))
