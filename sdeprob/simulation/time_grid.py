"""Time grids, as functions from a step's index to the time elapsed. No clock is ever accumulated.

Steps come in pairs, and a coarse path takes each pair as one step. The breakpoints of a `Timeline` cut the time into
*pieces*. Every piece holds whole pairs, so both the fine and the coarse path land on every breakpoint.

A breakpoint is a *date* of one of the model's schedules, a *switch* at which a coefficient is discontinuous in time, a
kink, or the edge of a smooth pulse. Steps may grow over the span, since under a discount late errors count for less.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, ArrayLike, divide, last_not_above, namespace
from sdeprob.problem.parts import OneSidedLimit
from sdeprob.problem.time.timeline import Timeline

FIRST_PAIRS = 23  # of steps in a first run: a prime, so that no round period hides between the steps of both paths

_SMALLEST_TABLE = 256  # pieces, to which a grid's arrays are padded
_TABLE_GROWTH = 16  # the factor from one padded size to the next, so that other dates seldom compile anything
_SHORT_WEIGHT = 1.001 / FIRST_PAIRS  # the least weight that `piece_weights` gives by default, with room for rounding
_LEAST_CLAIM = 1e-9  # pairs, which keeps the sum of the claims in `shared_pairs` above 0


class Breakpoints(NamedTuple):
    """The fields of a `Timeline` that a path reads.

    `passed` is `None` if there is no date and no switch, so that nothing is compiled for them.
    """

    times: Float[Array, " edge"]
    passed: Int[Array, "edge schedule"] | None
    side_offset: Float[Array, ""]
    velocity: Float[Array, " d"] | None


class Due(NamedTuple):
    """The dates that fall on one breakpoint.

    Attributes:
        t: The time of the breakpoint.
        first: For each schedule, the position of the first of these dates among all of its dates.
        count: For each schedule, how many of its dates fall here.
    """

    t: Float[Array, ""]
    first: Int[Array, " schedule"]
    count: Int[Array, " schedule"]  # type: ignore[assignment]  # it hides `tuple.count`


class TimeGrid(NamedTuple):
    """Pieces of time, in each of which the steps grow geometrically. Unused pieces are empty, and come last.

    Attributes:
        edges: The time elapsed at the ends of the pieces.
        indices: The number of steps before each edge.
        log_growth: The logarithm of the factor by which the steps grow over each piece.
        breakpoints: What happens at the edges, or `None` if nothing depends on time.
        is_coarse: 1 to take each pair as one step, and 0 or `None` to take it as two.
    """

    edges: Float[Array, " piece+1"]
    indices: Int[Array, " piece+1"]
    log_growth: Float[Array, " piece"]
    breakpoints: Breakpoints | None = None
    is_coarse: Array | np.integer | int | None = None

    @classmethod
    def graded(cls, span: ArrayLike, steps: ArrayLike, growth: float = 1.0) -> "TimeGrid":
        """Returns a grid of one piece, whose last step is about `growth` times as long as its first."""
        xp = namespace(span, steps)
        return cls(xp.array([0, span], float), xp.array([0, steps], np.int32), np.log([float(growth)]))

    @classmethod
    def over(cls, timeline: Timeline, steps: int, growth: float = 1.0) -> "TimeGrid":
        """Returns a grid on the timeline with so many steps in all, or if that is too few, with two in each piece."""
        if not timeline.side_offset:  # nothing depends on time
            return cls.graded(np.ptp(timeline.times), steps, growth)
        pairs = -(-steps // 2)
        return cls.of(timeline, shared_pairs(timeline, pairs, growth), growth)

    @classmethod
    def of(cls, timeline: Timeline, pairs: np.ndarray, growth: float = 1.0, room: int | None = None) -> "TimeGrid":
        """Returns the grid that has so many pairs of steps in each piece of the timeline.

        `growth` is the factor by which the steps grow over the whole span. Each piece takes its `graded_shares` of the
        logarithm of that.

        If `room` is given, the arrays are padded to that many pieces and `passed` is always there, so that the grid's
        form is known beforehand.
        """
        needs_passed = room is not None or timeline.is_sharp.any()
        empty_pieces = (_table_size(len(pairs)) if room is None else room) - len(pairs)

        def padded(array: np.ndarray) -> np.ndarray:
            """Repeats the last row for each empty piece."""
            return np.pad(array, [(0, empty_pieces)] + [(0, 0)] * (array.ndim - 1), "edge")

        times = padded(timeline.times)
        indices = padded(np.r_[0, 2 * np.cumsum(pairs)].astype(np.int32))
        log_growth = padded(math.log(growth) * graded_shares(timeline, growth))
        breakpoints = None
        if timeline.side_offset:  # which is 0 if nothing depends on time
            passed = padded(timeline.passed) if needs_passed else None
            # JAX remembers the precision to which it has cast an array, and one timeline serves grids in both.
            velocity = None if timeline.velocity is None else np.array(timeline.velocity)
            breakpoints = Breakpoints(times, passed, np.asarray(timeline.side_offset), velocity)
        return cls(times - times[0], indices, log_growth, breakpoints)

    @property
    def pairs(self) -> Int[Array, ""]:
        """The number of pairs of steps in the whole grid."""
        return (self.indices[-1] + 1) // 2

    @property
    def side_offset(self) -> OneSidedLimit | None:
        """How far inside a step the coefficients are read, or `None` if nothing depends on time."""
        if self.breakpoints is None:
            return None
        return OneSidedLimit(self.breakpoints.side_offset, self.breakpoints.velocity)

    def piece(self, index: ArrayLike) -> Array | int:
        """Returns the piece that holds the step with this index. Past the end, it is the last piece that has steps."""
        if len(self.log_growth) == 1:
            return 0
        xp = namespace(self, index)
        last_step = xp.maximum(self.indices[-1] - 1, 0)
        within_grid = xp.minimum(index, last_step)
        if xp is np:
            return np.searchsorted(self.indices[1:-1], within_grid, "right")
        return last_not_above(jnp.asarray(self.indices)[:-1], within_grid)

    def elapsed(self, index: ArrayLike, piece: Array | int | None = None) -> Array:
        """Returns the time elapsed after so many steps. A caller that knows their piece can spare the search for it.

        After the share `s` of a piece's steps, the share `(exp(g s) - 1) / (exp(g) - 1)` of its time has passed, where
        `g` is its `log_growth`.
        """
        xp = namespace(self, index)
        if piece is None:
            piece = self.piece(index)
        edges = xp.asarray(self.edges)
        indices = xp.asarray(self.indices)
        log_growth = xp.asarray(self.log_growth)[piece]
        steps_taken = xp.asarray(index) - indices[piece]
        steps_in_piece = indices[piece + 1] - indices[piece]
        # Both reciprocals are the same for all the paths in a piece, which then need no division of their own.
        step_share = steps_taken.astype(float) * divide(1.0, steps_in_piece.astype(float))
        is_graded = log_growth > 0
        # The `minimum` keeps the exponential finite for an index past the piece's end.
        graded_share = xp.expm1(log_growth * xp.minimum(step_share, 1)) * divide(1.0, xp.expm1(log_growth))
        time_share = xp.where(is_graded, graded_share, step_share)
        is_within_piece = steps_taken < steps_in_piece
        time_within_piece = edges[piece] + (edges[piece + 1] - edges[piece]) * time_share
        # The piece's end is given as it is stored, so that a path lands on a breakpoint with no rounding.
        return xp.where(is_within_piece, time_within_piece, edges[piece + 1])

    def times_of_pair(self, pair: Array, piece: Array | int) -> tuple[Array, Array, Array]:
        """Returns the time elapsed at the start, in the middle and at the end of a pair of steps in this piece."""
        start, middle, end = self.elapsed(2 * pair + np.arange(3, dtype=np.int32), piece)
        return start, middle, end

    def step_after(self, pairs: Array | int) -> tuple[Array, Array]:
        """Returns the start and the length of the step that follows so many pairs, or at the end, of the last step.

        `Stepper.in_step` takes these, so that at the start or at a breakpoint the coefficients are read on the side
        where the path goes on.
        """
        index = jnp.minimum(2 * pairs, self.indices[-1] - 1)
        start, end = self.elapsed(index + np.arange(2), self.piece(index))
        return start, end - start

    def due(self, piece: Array | int) -> Due:
        """Returns the dates that fall on the end of a piece. The grid must have dates or switches."""
        assert self.breakpoints is not None and self.breakpoints.passed is not None
        times = jnp.asarray(self.breakpoints.times)
        passed = jnp.asarray(self.breakpoints.passed)
        return Due(t=times[piece + 1], first=passed[piece], count=passed[piece + 1] - passed[piece])


def _table_size(pieces: int) -> int:
    """Returns the least of the usual padded sizes that holds so many pieces.

    The sizes are 256, 4,096, 65,536 and so on. Compiled code depends on the shapes of a grid's arrays, so models with
    different numbers of dates can then share it.
    """
    enlargements = max(math.ceil(math.log(pieces / _SMALLEST_TABLE, _TABLE_GROWTH)), 0)
    return _SMALLEST_TABLE * _TABLE_GROWTH**enlargements


def graded_shares(timeline: Timeline, growth: float) -> Float[np.ndarray, " piece"]:
    """Returns each piece's share of the steps, if they ignored the breakpoints and grew by `growth` over the span.

    The share `u` of the time is then reached after the share `log(1 + u (growth - 1)) / log(growth)` of the steps.
    """
    if timeline.pieces == 1:
        return np.ones(1)
    if_span_is_zero = np.linspace(0, 1, len(timeline.times))
    time_shares = divide(timeline.times - timeline.times[0], np.ptp(timeline.times), if_span_is_zero)
    if growth > 1:
        return np.diff(np.log1p(time_shares * (growth - 1)) / math.log(growth))
    return np.diff(time_shares)


def piece_weights(timeline: Timeline, growth: float = 1.0, fewest: float = FIRST_PAIRS) -> Float[np.ndarray, " piece"]:
    """Returns each piece's share of the steps, but at least `1 / fewest`, so the shares may add up to more than 1.

    A short piece then gets more steps as the grid is refined, and so refining shows its error too.
    """
    return np.maximum(graded_shares(timeline, growth), 1 / fewest)


def shared_pairs(timeline: Timeline, pairs: int, growth: float) -> Float[np.ndarray, " piece"]:
    """Divides so many pairs of steps among the pieces by their weights, and returns the whole number that each gets.

    Each piece gets at least one, so the total exceeds `pairs` if the pieces do. A piece is *short* if it has the least
    weight that `piece_weights` gives. Short pieces get equally many, so that a pulse has even steps. If all the pieces
    are short, they also share what is left over, and their counts may differ by one.
    """
    weights = piece_weights(timeline, growth)
    total = max(pairs, timeline.pieces)
    wanted = weights * total / weights.sum()
    is_short = weights < _SHORT_WEIGHT
    is_long = ~is_short

    # Short pieces are served first. Their counts are rounded down if the long pieces would otherwise be left with
    # under half of what they want, or with under one pair each.
    counts = np.where(is_short, np.maximum(np.rint(wanted), 1), 1)
    left_for_long = total - counts[is_short].sum()
    if left_for_long < max(wanted[is_long].sum() / 2, is_long.sum()):
        counts = np.where(is_short, np.maximum(np.floor(wanted), 1), 1)

    # The rest go to the long pieces, or if there is none, to all. Rounding their running sum keeps the total exact.
    # A long piece has one pair already, so it claims one less than it wants.
    claims = np.where(is_short, 0, np.maximum(wanted - 1, _LEAST_CLAIM)) if is_long.any() else weights
    running_claims = np.cumsum(claims)
    running_counts = np.rint((total - counts.sum()) * running_claims / running_claims[-1])
    return counts + np.diff(running_counts, prepend=0)
