"""A mesh sends paths back from its edge, and the best policy on it makes use of that. Those nodes are dropped."""

from typing import Any

import numpy as np
from scipy import sparse

from sdeprob._runtime.arrays import divide
from sdeprob.control.action_set import ActionSet
from sdeprob.control.policy_iteration import PolicyValues
from sdeprob.control.problem import ControlProblem
from sdeprob.control.state_grid import StateGrid
from sdeprob.pde.marching import factorised
from sdeprob.pde.mesh import Mesh
from sdeprob.problem.tracing import Point

_MISLEADING = 2e-3  # the share of the values' slope that an edge may cause
_FAR = 1e3  # widths of the mesh, over which a trend is carried on
Kept = tuple[slice, ...]


def sound_nodes(control: ControlProblem, solution: PolicyValues, state_grid: StateGrid, needed: np.ndarray) -> Kept:
    """For each axis, those at which no edge changes the slope of the values, and all within `needed[side, axis]`."""
    mesh = control.mesh
    codes = solution.codes[0]
    dropped = np.zeros(needed.shape, int)
    # The policy may shun an edge as well as seek it, so the one from halfway to it is tried too.
    halfway = [
        np.add(np.searchsorted(nodes, ends), [0, len(nodes) - 1]) // 2
        for nodes, ends in zip(mesh.axes, needed.T, strict=True)
    ]
    inside = codes[mesh.number(np.clip(mesh.indices, *np.transpose(halfway)))]
    for chain in (control.chain(one, control.times[:2].mean()) for one in (codes, inside)):
        fading = np.maximum(chain.rate, 0) + (1e-6 if len(control.times) == 1 else 1) / state_grid.lifetime
        factors = factorised(sparse.diags_array(fading) - chain.generator)
        for side, axis in np.argwhere(state_grid.is_artificial):
            nodes = mesh.axes[axis]
            inwards = np.s_[::-1] if side else np.s_[:]
            # An edge flattens the values by adding a multiple of the solution that is paid only there.
            mode = factors.solve(1.0 * (mesh.indices[:, axis] == side * (len(nodes) - 1)))
            own, caused = (_slopes(mesh, axis, needed.mean(0), one)[inwards] for one in (solution.values[0], mode))
            caused = caused * divide(own[: max(len(nodes) // 10, 4)].max(), caused[:2].max())
            outside = max(((nodes - needed[side, axis]) * (2 * side - 1) > 0).sum() - 1, 0)
            first = np.argmax(np.r_[(caused < _MISLEADING * own)[:outside], True])
            dropped[side, axis] = max(dropped[side, axis], first)
    return tuple(slice(low, size - high) for (low, high), size in zip(dropped.T, mesh.shape, strict=True))


def _slopes(mesh: Mesh, axis: int, through: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Their sizes, along one line of the mesh."""
    line: list[Any] = [abs(nodes - place).argmin() for nodes, place in zip(mesh.axes, through, strict=True)]
    line[axis] = slice(None)
    return abs(np.diff(values.reshape(mesh.shape)[*line]) / np.diff(mesh.axes[axis]))


def carried_on(
    axes: tuple[np.ndarray, ...], codes: np.ndarray, state_grid: StateGrid, action_set: ActionSet
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """With a node far beyond each artificial edge, out to which an action keeps a steady trend, or else its value."""
    wider = list(axes)
    start = Point(state_grid.probes[0].t0, state_grid.start)
    low, high = (np.ravel(action_set.action(np.full(codes.shape[-1], share), start)) for share in (0.0, 1.0))
    for side, axis in np.argwhere(state_grid.is_artificial):
        nodes = wider[axis]
        lines = np.moveaxis(codes, axis, 0)
        end = -side
        places = np.linspace(nodes[end], state_grid.core[:, axis].mean(), 4)[:3]
        near = abs(nodes[:, None] - places).argmin(0)
        if len(set(near)) < 3:
            continue
        outer, inner = (np.diff(lines[near], axis=0).T / np.diff(nodes[near])).T
        actions = low + (high - low) * lines[near]
        is_steady = (abs(outer - inner) < abs(outer) / 4) & (abs(actions[0] - actions[1]) > 0.02 * abs(actions[0]))
        reach = (2 * side - 1) * _FAR * np.ptp(axes[axis])
        far = lines[end] + reach * outer * is_steady
        wider[axis] = np.insert(nodes, side * len(nodes), nodes[end] + reach)
        codes = np.moveaxis(np.insert(lines, side * len(nodes), far, axis=0), 0, axis)
    return tuple(wider), codes
