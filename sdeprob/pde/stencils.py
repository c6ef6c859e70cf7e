"""Finite-difference stencils, written as the rates of jumps between nodes that reproduce a drift and a covariance.

An arm of a stencil is the jump from each node to one of its neighbours. An arm that meets an absorbing boundary is
shortened to end on it, and one that meets a reflecting level or the edge of the mesh is blocked.

In this module a *jump* is a move of the Markov chain from node to node. The model's own jumps are in
`jump_operator.py`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import divide
from sdeprob.pde.mesh import Mesh

ON_BOUNDARY = 1e-9  # a node within this share of a cell from a boundary counts as being on it

_MOST_CELL_RATIO = 3  # where three cells in a row differ by more than this factor, negative rates can be unstable
_LENGTH_PENALTY = 1e-6  # for each node that a diagonal arm spans, so that the shortest of those that suit is chosen


class StencilArm(NamedTuple):
    """One jump from each node.

    Attributes:
        target: The number of the node that it leads to.
        step: Its displacement, which stops at an absorbing boundary if one is in the way.
        absorber: The index of that boundary, or -1 if there is none.
        is_blocked: Whether a reflecting level or the edge of the mesh is in the way.
    """

    target: Int[np.ndarray, " node"]
    step: Float[np.ndarray, "node d"]
    absorber: Int[np.ndarray, " node"]
    is_blocked: Bool[np.ndarray, " node"]


ArmWithRate = tuple[StencilArm, np.ndarray]  # an arm, and the rate of its jump from each node


class Domain(NamedTuple):
    """The part of a mesh in which jumps may go. Arrays of shape `(2, d)` are for the lower and the upper side.

    Attributes:
        excess: How far each node is beyond each absorbing boundary. It is negative inside.
        is_free: Whether a node is neither absorbed nor beyond a reflecting level.
        outermost: The indices of the outermost nodes within the reflecting levels.
        gap: The distances from those nodes to the levels.
    """

    mesh: Mesh
    excess: Float[np.ndarray, "node absorber"]
    is_free: Bool[np.ndarray, " node"]
    outermost: Int[np.ndarray, "2 d"]
    gap: Float[np.ndarray, "2 d"]

    def arm(self, offset: Int[np.ndarray, "*node d"]) -> StencilArm:
        """Returns the arm that adds `offset` to each node's indices, as far as the boundaries allow.

        Only `step` is shortened by an absorber: `target` is still the node on or beyond it. If several absorbers are in
        the way, the nearest counts. A blocked arm is never absorbed.
        """
        wanted = self.mesh.indices + offset
        allowed = np.clip(wanted, self.outermost[0], self.outermost[1])
        target = self.mesh.number(allowed)
        step = self.mesh.at(allowed) - self.mesh.points
        is_blocked = (allowed != wanted).any(-1)

        # The excess is taken to be linear along the step, and a boundary is where it is 0. The axes are
        # `(node, absorber)`. A node beyond a boundary is taken to be on it, so that no share is negative.
        here = np.minimum(self.excess, 0)
        there = self.excess[target]
        # The target is beyond the boundary, or short of it by at most `ON_BOUNDARY` of the node's own distance. The
        # second test leaves out a step that runs along the boundary, where both are 0.
        crosses = (there >= ON_BOUNDARY * here) & (there > here) & ~is_blocked[:, None]
        shares = np.where(crosses, divide(-here, there - here), np.inf)
        # A last column, past the end of the step, gives each row a minimum even if there is no absorber.
        shares = np.c_[shares, np.full(len(target), 2.0)]
        absorber = np.where(crosses.any(-1), shares.argmin(-1), -1)
        # A step keeps a small length even from a node on the boundary, since its rate is divided by that length.
        share = np.clip(shares.min(-1), ON_BOUNDARY, 1)
        return StencilArm(target, step * share[:, None], absorber, is_blocked)


class StencilRates(NamedTuple):
    """The jumps that stand for a diffusion.

    Attributes:
        arms: The arms, each with its rate.
        push: The mean speed at which a blocked side pushes the state back, for the lower and the upper side.
        fidelity: The model's variance over that of the jumps, both measured in cells. It is below 1 where diffusion
            had to be added.
    """

    arms: list[ArmWithRate]
    push: Float[np.ndarray, "2 node d"]
    fidelity: Float[np.ndarray, " node"]


def rates(
    domain: Domain, drift: Float[np.ndarray, "node d"], covariance: Float[np.ndarray, "node d d"], *, monotone: bool
) -> StencilRates:
    """Returns jumps whose first two moments are the drift and the covariance, which is of second order in the mesh.

    Along an axis with drift `μ` and variance `v`, where the arms have the lengths `down` and `up`, their rates are
    `(v - μ up) / (down (down + up))` and `(v + μ down) / (up (down + up))`. They solve

        up rate_up - down rate_down = μ,    up² rate_up + down² rate_down = v.

    Only a mesh with two axes gets diagonal jumps. On any other, the covariance between components is ignored.

    Strong drift or correlation makes some rates negative. If `monotone`, the least diffusion that avoids this is added,
    and diagonal jumps reach further. If not, negative rates are allowed away from boundaries, and an upwind third
    difference makes the drift stable and of third order. Diffusion is then added only where that difference is not
    taken: at the nodes that `_upwind_correction` leaves out, and along an axis with no drift at any node.
    """
    nodes, dimension = drift.shape
    arms = []

    # The diagonal jumps carry the covariance. The drift and the variance that they leave over are for the axes.
    axial_drift = drift.copy()
    axial_variance = np.einsum("nii->ni", covariance).copy()
    if dimension == 2 and covariance[:, 0, 1].any():
        for arm, rate in _diagonal_arms(domain, covariance, monotone):
            axial_drift -= rate[:, None] * arm.step
            axial_variance -= rate[:, None] * arm.step**2
            arms.append((arm, rate))

    push = np.zeros((2, nodes, dimension))
    model_variance = np.zeros(nodes)
    added_variance = np.zeros(nodes)
    for axis, unit in enumerate(np.eye(dimension, dtype=int)):
        pair = (domain.arm(-unit), domain.arm(unit))
        down, up = _arm_lengths(domain, pair, axis)
        mu = axial_drift[:, axis]
        variance = axial_variance[:, axis]
        added = np.maximum(np.maximum(mu * up, -mu * down) - variance, 0)  # the least that leaves no rate negative
        if not monotone and mu.any():
            upwind_arms, is_upwinded = _upwind_correction(domain, pair, axis, mu)
            arms += upwind_arms
            # A node that has the upwind correction is stable without added diffusion.
            added *= ~is_upwinded

        # A speed is the rate of a jump times its length. That of a blocked arm is what the wall pushes back.
        speeds = (divide(variance + added - mu * up, down + up), divide(variance + added + mu * down, down + up))
        for side, (arm, length, speed) in enumerate(zip(pair, (down, up), speeds, strict=True)):
            arms.append((arm, divide(speed, length) * ~arm.is_blocked))
            push[side, :, axis] = np.maximum(speed, 0) * arm.is_blocked * domain.is_free
        # The variances are measured in cells, so that axes with different units can be added.
        model_variance += divide(covariance[:, axis, axis], (down + up) ** 2)
        added_variance += divide(added, (down + up) ** 2)

    free_arms = [(arm, rate * domain.is_free) for arm, rate in arms]
    return StencilRates(free_arms, push, divide(model_variance, model_variance + added_variance))


def _arm_lengths(domain: Domain, pair: tuple[StencilArm, StencilArm], axis: int) -> list[Float[np.ndarray, " node"]]:
    """Returns the lengths of the downward and the upward arm along an axis.

    A blocked arm leads to the node's mirror image in the wall, which is twice as far away as the wall.
    """
    return [
        np.where(arm.is_blocked, 2 * domain.gap[side, axis], abs(arm.step[:, axis])) for side, arm in enumerate(pair)
    ]


def _upwind_correction(
    domain: Domain, pair: tuple[StencilArm, StencilArm], axis: int, drift: Float[np.ndarray, " node"]
) -> tuple[list[ArmWithRate], Bool[np.ndarray, " node"]]:
    """Returns the jumps that cancel the central difference's leading error in the drift, and the nodes that get them.

    That error is `drift down up f''' / 6`, and `f''' / 6` is the third divided difference. It is taken over the node,
    the pair of arms and a third arm that reaches two nodes in the direction of the drift. That is the upwind side,
    since the value at a node comes from where paths go next.

    The difference needs `f` to be smooth over those nodes. So a node gets none if it or a neighbour is one of
    `mesh.breaks`, or if an arm meets a boundary. Nor does it if the three cells differ by `_MOST_CELL_RATIO` or more.
    """
    mesh = domain.mesh
    down, up = _arm_lengths(domain, pair, axis)
    unit = np.eye(len(mesh.axes), dtype=int)[axis]
    far = domain.arm(np.where(drift > 0, 2, -2)[:, None] * unit)

    is_clear = ~np.isin(mesh.axes[axis], mesh.breaks[axis])[mesh.indices[:, axis]]
    for arm in pair:
        is_clear &= ~np.isin(mesh.points[arm.target, axis], mesh.breaks[axis])
    for arm in (*pair, far):
        is_clear &= ~arm.is_blocked & (arm.absorber < 0) & domain.is_free[arm.target]
    far_cell = abs(far.step[:, axis]) - np.where(drift > 0, up, down)
    cells = np.array([down, up, far_cell])
    is_clear &= cells.max(0) < _MOST_CELL_RATIO * cells.min(0)
    return _third_difference((*pair, far), axis, -drift * up * down * is_clear), is_clear


def _third_difference(arms: tuple[StencilArm, ...], axis: int, weight: Float[np.ndarray, " node"]) -> list[ArmWithRate]:
    """Returns the rates that make `weight` times the divided difference over each node and its three arms' targets.

    For steps `a`, `b` and `c`, the rate of the first arm is `weight / (a (a - b) (a - c))`, and likewise for the rest.
    """
    steps = [arm.step[:, axis] for arm in arms]
    terms = []
    for index, arm in enumerate(arms):
        product = steps[index] * (steps[index] - steps[index - 1]) * (steps[index] - steps[index - 2])
        # This is `weight / product` for a product of either sign, and 0 where two targets coincide.
        terms.append((arm, divide(weight * product, product**2)))
    return terms


def _diagonal_arms(domain: Domain, covariance: Float[np.ndarray, "node 2 2"], monotone: bool) -> Iterator[ArmWithRate]:
    """Yields the two opposite diagonal jumps that carry the covariance of the two components.

    An arm whose step spans a rectangle of area `A` gets the rate `|covariance| / (√A (√A + √B))`, where `B` is the
    area for the opposite arm.

    The two rates then give the covariance exactly. On an even mesh they are equal, and add no drift. The diagonal rises
    if the correlation is positive and falls if not, so that its rates are never negative.
    """
    cross = covariance[:, 0, 1]
    offset = _monotone_offsets(domain, covariance) if monotone else np.ones((len(cross), 2), int)
    offset[:, 1] *= np.where(cross < 0, -1, 1)
    forward = domain.arm(offset)
    backward = domain.arm(-offset)
    forward_area = abs(forward.step.prod(-1))
    backward_area = abs(backward.step.prod(-1))
    # At a wall the mixed derivative vanishes.
    carried = abs(cross) * ~(forward.is_blocked | backward.is_blocked)
    for arm, area in ((forward, forward_area), (backward, backward_area)):
        yield arm, divide(carried, np.sqrt(area) * (np.sqrt(forward_area) + np.sqrt(backward_area)))


def _monotone_offsets(domain: Domain, covariance: Float[np.ndarray, "node 2 2"]) -> Int[np.ndarray, "node 2"]:
    """Returns, for each node, how many nodes along each axis its diagonal arms span.

    A diagonal step `(h₀, h₁)` takes the variance `|covariance| h₀ / h₁` from the first axis, and `|covariance| h₁ / h₀`
    from the second. The shortest step is chosen that takes from neither more than it has, or else the nearest to that.
    """
    mesh = domain.mesh
    # The reach in nodes grows as the root of their number. So a finer mesh has more directions, and still shorter arms.
    longest = max(round(np.sqrt(min(mesh.shape)) / 2), 1)
    candidates = np.indices((longest, longest)).reshape(2, -1).T + 1
    first_cell, second_cell = (np.gradient(axis)[index] for axis, index in zip(mesh.axes, mesh.indices.T, strict=True))
    # This is `h₀ / h₁`. From here on the axes are `(node, candidate)`.
    aspect = (first_cell / second_cell)[:, None] * candidates[:, 0] / candidates[:, 1]
    cross = abs(covariance[:, 0, 1, None])
    share_of_first = divide(cross * aspect, covariance[:, 0, 0, None])
    share_of_second = divide(cross / aspect, covariance[:, 1, 1, None])
    share_taken = np.maximum(share_of_first, share_of_second)
    # All steps that take no more than there is tie at 1, so the small penalty picks the shortest of them.
    cost = np.maximum(share_taken, 1) + _LENGTH_PENALTY * candidates.sum(-1)

    nodes_to_wall = np.minimum(mesh.indices - domain.outermost[0], domain.outermost[1] - mesh.indices)
    # A blocked arm carries no covariance, so an arm must end within the walls. The shortest is always allowed.
    fits = (candidates <= np.maximum(nodes_to_wall, 1)[:, None]).all(-1)
    return candidates[np.where(fits, cost, np.inf).argmin(-1)]
