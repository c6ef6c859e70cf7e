"""Jump rates between nodes that reproduce a drift and a covariance."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob.pde.mesh import Mesh

ON_BOUNDARY = 1e-9  # of a cell
_SMOOTH = 3  # where three cells in a row differ by more than this factor, negative rates can be unstable


class Arm(NamedTuple):
    """A jump from each node."""

    target: np.ndarray
    step: np.ndarray  # as far as the boundary, if one is in the way
    absorber: np.ndarray  # that boundary, or -1
    is_blocked: np.ndarray  # by a reflecting level, or the mesh's edge


class Domain(NamedTuple):
    """Where jumps may go. Arrays of shape `(2, d)` hold the lower and the upper side."""

    mesh: Mesh
    excess: np.ndarray  # [node, absorber]
    is_free: np.ndarray  # neither absorbed, nor beyond a reflecting level
    last: np.ndarray  # the outermost indices within the reflecting levels
    gap: np.ndarray  # from those nodes to the levels

    def arm(self, offset: np.ndarray) -> Arm:
        wanted = self.mesh.indices + offset
        index = np.clip(wanted, *self.last)
        target = self.mesh.number(index)
        step = self.mesh.at(index) - self.mesh.points
        is_blocked = (index != wanted).any(-1)
        here = np.minimum(self.excess, 0)
        there = self.excess[target]
        crosses = (there >= ON_BOUNDARY * here) & (there > here) & ~is_blocked[:, None]
        shares = np.c_[np.where(crosses, divide(-here, there - here), np.inf), np.full(len(target), 2.0)]
        first = shares.argmin(-1)
        share = np.clip(shares.min(-1), ON_BOUNDARY, 1)
        return Arm(target, step * share[:, None], np.where(crosses.any(-1), first, -1), is_blocked)


class Rates(NamedTuple):
    arms: list[tuple[Arm, np.ndarray]]  # with their rates
    push: np.ndarray  # [side, node, axis]: how fast a blocked side pushes back
    fidelity: np.ndarray  # [node]: the model's variance over the jumps', in cells


def rates(domain: Domain, drift: np.ndarray, covariance: np.ndarray, *, monotone: bool) -> Rates:
    """Rates whose first two moments are the model's, which is of second order in the mesh.

    Strong drift or correlation needs negative rates for that. If `monotone`, the least diffusion
    that avoids them is added, and diagonal jumps reach further. If not, negative rates are allowed
    away from boundaries, and an upwind third difference makes the drift stable and of third order.
    """
    mesh = domain.mesh
    dimension = drift.shape[1]
    drift = drift.copy()
    variance = np.einsum("nii->ni", covariance).copy()
    units = np.eye(dimension, dtype=int)
    arms = []
    if dimension == 2 and covariance[:, 0, 1].any():
        for arm, rate in _diagonal(domain, covariance, monotone):
            drift -= rate[:, None] * arm.step
            variance -= rate[:, None] * arm.step**2
            arms.append((arm, rate))

    push = np.zeros((2, *drift.shape))
    true = np.zeros(mesh.size)
    added = np.zeros(mesh.size)
    for axis, unit in enumerate(units):
        pair = domain.arm(-unit), domain.arm(unit)
        # A wall acts as the mirror image of the node, so it is twice its distance away.
        down, up = (
            np.where(arm.is_blocked, 2 * domain.gap[side, axis], abs(arm.step[:, axis]))
            for side, arm in enumerate(pair)
        )
        along = drift[:, axis]
        wanted = variance[:, axis]
        lacking = np.maximum(np.maximum(along * up, -along * down) - wanted, 0)
        if not monotone and along.any():
            far = domain.arm(np.where(along > 0, 2, -2)[:, None] * unit)
            is_clear = ~np.isin(mesh.axes[axis], mesh.breaks[axis])[mesh.indices[:, axis]]
            for arm in pair:
                is_clear &= ~np.isin(mesh.points[arm.target, axis], mesh.breaks[axis])
            for arm in (*pair, far):
                is_clear &= ~arm.is_blocked & (arm.absorber < 0) & domain.is_free[arm.target]
            sizes = np.array([down, up, abs(far.step[:, axis]) - np.where(along > 0, up, down)])
            is_clear &= sizes.max(0) < _SMOOTH * sizes.min(0)
            arms += _third_difference((*pair, far), axis, -along * up * down * is_clear)
            lacking *= ~is_clear
        fluxes = (wanted + lacking - along * up, wanted + lacking + along * down)
        for side, (arm, length) in enumerate(zip(pair, (down, up), strict=True)):
            flux = divide(fluxes[side], down + up)
            arms.append((arm, divide(flux, length) * ~arm.is_blocked))
            push[side, :, axis] = np.maximum(flux, 0) * arm.is_blocked * domain.is_free
        true += divide(covariance[:, axis, axis], (down + up) ** 2)
        added += divide(lacking, (down + up) ** 2)
    return Rates([(arm, rate * domain.is_free) for arm, rate in arms], push, divide(true, true + added))


def _diagonal(domain: Domain, covariance: np.ndarray, monotone: bool) -> Iterator[tuple[Arm, np.ndarray]]:
    """The two opposite jumps that carry the covariance."""
    cross = covariance[:, 0, 1]
    offset = _reach(domain, covariance) if monotone else np.ones((len(cross), 2), int)
    offset[:, 1] *= np.where(cross < 0, -1, 1)
    pair = domain.arm(offset), domain.arm(-offset)
    first, second = (abs(arm.step.prod(-1)) for arm in pair)
    # At a wall the mixed derivative vanishes.
    total = abs(cross) * ~(pair[0].is_blocked | pair[1].is_blocked)
    for arm, area in zip(pair, (first, second), strict=True):
        yield arm, divide(total, np.sqrt(area) * (np.sqrt(first) + np.sqrt(second)))


def _reach(domain: Domain, covariance: np.ndarray) -> np.ndarray:
    """The shortest diagonal that takes from neither axis more variance than it has, or the nearest to that."""
    mesh = domain.mesh
    longest = max(round(np.sqrt(min(mesh.shape)) / 2), 1)
    offsets = np.indices((longest, longest)).reshape(2, -1).T + 1
    cell = np.stack([np.gradient(axis)[index] for axis, index in zip(mesh.axes, mesh.indices.T, strict=True)], -1)
    slope = (cell[:, 0] / cell[:, 1])[:, None] * offsets[:, 0] / offsets[:, 1]
    cross = abs(covariance[:, 0, 1, None])
    taken = np.maximum(
        divide(cross * slope, covariance[:, 0, 0, None]), divide(cross / slope, covariance[:, 1, 1, None])
    )
    space = np.maximum(np.minimum(mesh.indices - domain.last[0], domain.last[1] - mesh.indices), 1)
    fits = (offsets <= space[:, None]).all(-1)
    return offsets[np.where(fits, np.maximum(taken, 1) + 1e-6 * offsets.sum(-1), np.inf).argmin(-1)]


def _third_difference(arms: tuple[Arm, ...], axis: int, weight: np.ndarray) -> list[tuple[Arm, np.ndarray]]:
    """`weight` times the divided difference over each node and its three targets."""
    steps = [arm.step[:, axis] for arm in arms]
    terms = []
    for which, arm in enumerate(arms):
        product = steps[which] * (steps[which] - steps[which - 1]) * (steps[which] - steps[which - 2])
        terms.append((arm, divide(weight * product, product**2)))
    return terms
