"""On a grid, a component that keeps time is an axis like any other, and a short window in it can fall between nodes."""

import numpy as np

from sdeprob.grid.mesh import Mesh
from sdeprob.grid.payouts import SAMPLES
from sdeprob.problem.problem import FullProblem
from sdeprob.timing.clocks import find_clocks
from sdeprob.timing.timeline import find_timeline


def follows_the_clocks(problem: FullProblem, mesh: Mesh, trial: Mesh) -> bool:
    """Whether every window and pulse in such a component is wide enough for the samples of a cell to meet it.

    Beyond the mesh, it is the `trial` mesh that had to meet it, since that decided where the mesh ends.
    """
    corners = trial.points[[0, -1], : problem.layout.size]
    if (clocks := find_clocks(problem, corners.mean(0, keepdims=True))) is None:
        return True
    for axis in np.flatnonzero(clocks.is_clock):
        speed, nodes, wider = clocks.velocity[axis], mesh.axes[axis], trial.axes[axis]
        start = np.where(np.arange(corners.shape[1]) == axis, corners[int(speed < 0)], corners.mean(0))[None]
        end = problem.t0 + np.ptp(wider) / abs(speed) if speed else problem.horizon or problem.t0
        own, plain = (find_timeline(problem.between_dates(), end, start, with_clocks=on) for on in (True, False))
        places = start[0, axis] + speed * (np.setdiff1d(own.times, plain.times) - problem.t0)
        cells = [np.interp(places[1:], each, np.gradient(each)) for each in (nodes, wider)]
        cell = np.where((nodes[0] < places[1:]) & (places[1:] < nodes[-1]), *cells)
        is_inner = (speed == 0) | ((wider[1] < places[1:]) & (places[1:] < wider[-2]))  # a root at an edge is harmless
        if (is_inner & (abs(np.diff(places)) < cell / SAMPLES[problem.dimension])).any():
            return False
    return True
