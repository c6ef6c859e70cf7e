"""A box of states that grows until it holds the paths."""

import numpy as np

from sdeprob.grid import breakpoints
from sdeprob.grid.coefficients import tabulate
from sdeprob.grid.payouts import payout
from sdeprob.problem.problem import FullProblem

OUTWARD = np.array([-1, 1])
_LARGEST = 1e60


class Region:
    """Arrays have axes `[side, axis]`.

    An edge stops for good at a declared level. It pauses at a natural wall, such as 0 for geometric
    Brownian motion, and passes that only if paths are then seen to push against it.
    """

    def __init__(self, problem: FullProblem, starts: np.ndarray, lifetime: float):
        self._problem, self.centre = problem, starts[len(starts) // 2]
        self.edges = np.array([starts.min(0), starts.max(0)])
        reach = reach_from(problem, starts, lifetime)
        reach = np.where(reach > 0, reach, np.maximum(abs(self.centre), reach.max() or 1))
        self._growth = np.tile(np.maximum(reach, 1e-9 * abs(self.centre)), (2, 1))
        self._natural = np.outer(OUTWARD, np.full(problem.dimension, np.inf))
        self.poles = self._natural.copy()  # walls where a coefficient is infinite: approached, never reached
        self._natural[0, list(problem.nonnegative)] = 0

    def grow(self, sides: np.ndarray, declared: np.ndarray) -> np.ndarray:
        """Move these sides outwards, and say which did move."""
        before = self.edges.copy()
        for side, axis in zip(*np.nonzero(sides & (abs(self.edges) < _LARGEST)), strict=True):
            sign, inner = OUTWARD[side], self.edges[side, axis]
            outer = sign * min(sign * inner + self._growth[side, axis], sign * declared[side, axis])
            line = breakpoints.line_through(self._problem, self.centre, axis, self._problem.t0)
            if np.isinf(self._natural[side, axis]) and outer != inner:
                self._natural[side, axis] = breakpoints.natural_wall(line, axis, inner, outer)
            wall = self._natural[side, axis]
            if sign * outer >= sign * wall:
                outer = wall
                if not line(np.array([wall])).is_livable[0]:
                    self.poles[side, axis], outer = wall, wall + (inner - wall) / 16
            self.edges[side, axis] = outer
        self.edges[1] += self._growth[1] * (self.edges[0] == self.edges[1])
        has_moved = self.edges != before
        self._growth = np.where(has_moved, np.maximum(3 * self._growth, np.ptp(self.edges, axis=0) / 2), self._growth)
        return has_moved

    def pass_walls(self, sides: np.ndarray) -> None:
        """Give up the natural walls that these sides rest on."""
        self._natural = np.where(sides & (self.edges == self._natural), 2 * _LARGEST * OUTWARD[:, None], self._natural)


def reach_from(problem: FullProblem, starts: np.ndarray, lifetime: float) -> np.ndarray:
    """Roughly how far each component would move in this time, were the coefficients those at the starts."""
    table = tabulate(problem, problem.t0, starts)
    reach = np.nan_to_num(np.sqrt(table.variance * lifetime) + abs(table.drift) * lifetime, posinf=0).max(0)
    for jump, rate in zip(problem.jumps, table.jumping.max(0), strict=True):
        sizes = payout(problem, jump.size, problem.t0, starts[None, len(starts) // 2], 64)
        reach += np.nan_to_num(abs(sizes.median()) + sizes.spread()) * np.fmax(rate * lifetime, 1) ** 0.5
    return reach
