"""A running extreme as the second axis of a mesh.

The solution has no slope in the extreme where the state meets it, since there the extreme moves at once. So a node
whose extreme is short of its state takes the value of its mirror image, which is of second order in the mesh.
"""

import numpy as np
from scipy import sparse

from sdeprob.pde.coefficients import tabulate
from sdeprob.pde.mesh import Mesh
from sdeprob.problem.problem import FullProblem

_SPARE = 3  # nodes beyond the furthest extreme that the state's axis reaches


def extreme_axis(problem: FullProblem, states: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """As many nodes as the state's axis has, spaced as the values that it gives are."""
    sign = problem.tracks[0].sign
    values = sign * tabulate(problem, problem.t0, states[:, None]).watched[:, 0]
    values = values[np.isfinite(values)]
    is_reset = any(dated.update for dated in problem.dated)
    least = min((sign * starts[:, 1]).min(), values.min() if is_reset else np.inf)
    cell = np.median(abs(np.diff(values))) or np.ptp(values) / len(values) or 1.0
    ahead = np.unique(values[values > least + cell / 2])
    knots = np.r_[least, ahead[np.diff(ahead, prepend=least) > 1e-6 * cell]]
    knots = np.r_[knots, knots[-1] + (np.diff(knots)[-1] if len(knots) > 1 else cell)]
    nodes = np.interp(np.linspace(0, len(knots) - 1, len(states) - _SPARE + 1), np.arange(len(knots)), knots)
    return np.sort(sign * np.r_[nodes, nodes[-1] + np.diff(nodes)[-1] * np.arange(1, _SPARE)])


def mirror_images(mesh: Mesh, watched: np.ndarray, sign: int, *, monotone: bool) -> sparse.csr_array:
    """`[node, node]`: weights that are linear in the squared distance, for each node that is short of its state."""
    count = mesh.shape[1]
    order = np.arange(count)[::sign]
    nodes = sign * mesh.axes[1][::sign]
    own = sign * watched
    first = np.searchsorted(nodes, own - 1e-9 * np.ptp(nodes))
    short = np.flatnonzero((sign * mesh.points[:, 1] < nodes[np.minimum(first, count - 1)]) & (first < count - 1))
    own, distance = own[short], own[short] - sign * mesh.points[short, 1]
    near = np.clip(np.searchsorted(nodes, own + distance) - 1, first[short], count - 2)
    inner = (nodes[near] - own) ** 2
    outer = (nodes[near + 1] - own) ** 2
    share = np.clip((distance**2 - inner) / (outer - inner), 0 if monotone else -1, 1)
    columns = mesh.indices[short, 0] * count + order[[near, near + 1]]
    return sparse.csr_array((np.r_[1 - share, share], (np.tile(short, 2), columns.ravel())), (mesh.size,) * 2)
