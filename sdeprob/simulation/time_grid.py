"""Time grids, as functions from a step's index to the time elapsed. No clock is ever accumulated.

Steps come in pairs, and a coarse path takes each pair as one step. Every breakpoint ends a pair, so both land on it.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, divide, last_not_above, namespace
from sdeprob.problem.parts import OneSidedLimit
from sdeprob.problem.time.timeline import Timeline

FIRST_PAIRS = 23  # a prime, so that no round period hides between the steps of both paths
_SMALLEST_TABLE = 256  # tables grow sixteenfold, so that other dates seldom compile anything


class Breakpoints(NamedTuple):
    """As in a `Timeline`. `passed` is `None` with no date and no switch, so that nothing is compiled for them."""

    times: Array
    passed: Array
    side_offset: Array
    velocity: Array | None


class Due(NamedTuple):
    """The dates at one breakpoint. For each schedule: the position of the first, and how many there are."""

    t: Array
    first: Array
    count: Array


class TimeGrid(NamedTuple):
    """Pieces of time, in each of which the steps grow geometrically. Unused pieces are empty, and come last.

    Attributes:
        edges: The time elapsed at the ends of the pieces.
        indices: The number of steps before each edge.
        log_growth: Of the step's length over each piece.
        breakpoints: `None` if nothing depends on time.
        is_coarse: 1 to take each pair as one step.
    """

    edges: Array
    indices: Array
    log_growth: Array
    breakpoints: Breakpoints | None = None
    is_coarse: Array | None = None

    @classmethod
    def graded(cls, span: Array, steps: Array, growth: float = 1.0) -> "TimeGrid":
        """One piece, whose last step is about `growth` times its first."""
        xp = namespace(span, steps)
        return cls(xp.array([0, span], float), xp.array([0, steps], np.int32), np.log([float(growth)]))

    @classmethod
    def over(cls, timeline: Timeline, steps: int, growth: float = 1.0) -> "TimeGrid":
        """So many steps in all, or if that is too few, two in each piece."""
        if not timeline.side_offset:
            return cls.graded(np.ptp(timeline.times), steps, growth)
        return cls.of(timeline, shared_pairs(timeline, -(-steps // 2), growth), growth)

    @classmethod
    def of(cls, timeline: Timeline, pairs: np.ndarray, growth: float = 1.0, room: int | None = None) -> "TimeGrid":
        """With so many pairs in each piece, and if `room` is given, tables of one form and that size."""
        is_fixed = room is not None
        room = room or _SMALLEST_TABLE * 16 ** max(math.ceil(math.log(len(pairs) / _SMALLEST_TABLE, 16)), 0)

        def padded(array: np.ndarray) -> np.ndarray:
            return np.pad(array, [(0, room - len(pairs))] + [(0, 0)] * (array.ndim - 1), "edge")

        times = padded(timeline.times)
        indices = padded(np.r_[0, 2 * np.cumsum(pairs)].astype(np.int32))
        passed = padded(timeline.passed) if timeline.is_sharp.any() or is_fixed else None
        table = Breakpoints(times, passed, np.asarray(timeline.side_offset), timeline.velocity)
        log_growth = padded(math.log(growth) * graded_shares(timeline, growth))
        return cls(times - times[0], indices, log_growth, table if timeline.side_offset else None)

    @property
    def pairs(self) -> Array:
        return (self.indices[-1] + 1) // 2

    def piece(self, index: Array) -> Array:
        """The one that holds the step with this index, or the last that has any."""
        xp = namespace(self, index)
        if len(self.log_growth) == 1:
            return 0
        index = xp.minimum(index, xp.maximum(self.indices[-1] - 1, 0))
        if xp is np:
            return np.searchsorted(self.indices[1:-1], index, "right")
        return last_not_above(jnp.asarray(self.indices)[:-1], index)

    def elapsed(self, index: Array, piece: Array = None) -> Array:
        """The time after so many steps."""
        xp = namespace(self, index)
        piece = self.piece(index) if piece is None else piece
        edges = xp.asarray(self.edges)
        indices = xp.asarray(self.indices)
        rate = xp.asarray(self.log_growth)[piece]
        taken = xp.asarray(index) - indices[piece]
        count = indices[piece + 1] - indices[piece]
        # Both reciprocals are the same for all the paths in a piece, which then need no division of their own.
        share = taken.astype(float) * divide(1.0, count.astype(float))
        within = xp.where(rate > 0, xp.expm1(rate * xp.minimum(share, 1)) * divide(1.0, xp.expm1(rate)), share)
        return xp.where(taken < count, edges[piece] + (edges[piece + 1] - edges[piece]) * within, edges[piece + 1])

    def times_of_pair(self, pair: Array, piece: Array) -> tuple[Array, Array, Array]:
        """Returns the time elapsed at the start, in the middle and at the end of a pair of steps in this piece."""
        start, middle, end = self.elapsed(2 * pair + np.arange(3, dtype=np.int32), piece)
        return start, middle, end

    @property
    def side_offset(self) -> OneSidedLimit | None:
        return (
            None if self.breakpoints is None else OneSidedLimit(self.breakpoints.side_offset, self.breakpoints.velocity)
        )

    def step_after(self, pairs: Array) -> tuple[Array, Array]:
        """The start and the length of the step that follows so many pairs, or of the last."""
        index = jnp.minimum(2 * pairs, self.indices[-1] - 1)
        early, late = self.elapsed(index + np.arange(2), self.piece(index))
        return early, late - early

    def due(self, piece: Array) -> Due:
        """At the end of a piece."""
        times, passed = jnp.asarray(self.breakpoints.times), jnp.asarray(self.breakpoints.passed)  # type: ignore[union-attr]
        return Due(times[piece + 1], passed[piece], passed[piece + 1] - passed[piece])


def piece_weights(timeline: Timeline, growth: float = 1.0, fewest: float = FIRST_PAIRS) -> np.ndarray:
    """Each piece's share of the steps. A short one counts as `1 / fewest`, so that refining shows its error too."""
    return np.maximum(graded_shares(timeline, growth), 1 / fewest)


def shared_pairs(timeline: Timeline, pairs: int, growth: float) -> np.ndarray:
    """For each piece, at least one of so many pairs. Short pieces get equally many, so a pulse has even steps."""
    weights = piece_weights(timeline, growth)
    total = max(pairs, timeline.pieces)
    wanted = weights * total / weights.sum()
    is_short = weights < 1.001 / FIRST_PAIRS
    counts = np.where(is_short, np.maximum(np.rint(wanted), 1), 1)
    if (total - counts[is_short].sum()) < max(wanted[~is_short].sum() / 2, (~is_short).sum()):
        counts = np.where(is_short, np.maximum(np.floor(wanted), 1), 1)
    further = np.cumsum(np.where(is_short, 0, np.maximum(wanted - 1, 1e-9)) if (~is_short).any() else weights)
    return counts + np.diff(np.rint((total - counts.sum()) * further / further[-1]), prepend=0)


def graded_shares(timeline: Timeline, growth: float) -> np.ndarray:
    """The share that each piece would have of steps that grow over the whole span."""
    if timeline.pieces == 1:
        return np.ones(1)
    even = divide(timeline.times - timeline.times[0], np.ptp(timeline.times), np.linspace(0, 1, len(timeline.times)))
    return np.diff(np.log1p(even * (growth - 1)) / math.log(growth) if growth > 1 else even)
