"""Places on each axis that a mesh must respect: where the state cannot go, and where a coefficient jumps.

A *level* is a bound on one component, such as that of `Absorb(above=1)`. In this module, to *jump* mostly means to be
discontinuous in the state. Only `regimes` is about the model's own jumps.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import ArrayLike
from sdeprob.pde.coefficients import CoefficientTable, tabulate
from sdeprob.pde.payouts import payout
from sdeprob.problem.parts import Level
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline

_SCAN_POINTS = 1024  # the places at which one scan of a range reads the coefficients
_SCANS = 4  # each within the bracket that the one before found, which leaves about 1e-12 of the range
_MOST_BREAKS = 8  # of each kind, on one axis
_LEVEL_TIMES = 256  # about how many times over the whole timeline a moving level is read
_LEVEL_MARGIN = 0.05  # of the range of a moving level, since it may peak between the times at which it is read
_JUMP_RATIO = 4  # a change in a coefficient may be a jump if it is this many times the changes beside it

# A function from places along one axis to the coefficients there.
Line = Callable[[np.ndarray], CoefficientTable]


def line_through(problem: FullProblem, point: Float[np.ndarray, " d"], axis: int, t: ArrayLike) -> Line:
    """Returns the coefficients at time `t` as a function of one component, with the others held as in `point`."""

    def line(places: np.ndarray) -> CoefficientTable:
        points = np.where(np.arange(len(point)) == axis, places[:, None], point)
        return tabulate(problem, t, points)

    return line


def declared_walls(
    problem: FullProblem, start: Float[np.ndarray, " d"], timeline: Timeline
) -> tuple[Float[np.ndarray, "2 d"], list[np.ndarray]]:
    """Returns the walls that the problem's levels make, and for each axis the first positions of its levels.

    A wall is the furthest that the state can ever go on the lower or the upper side of an axis, and is infinite if
    nothing holds the state back. A level that is watched on dates makes no wall, but its positions on those dates are
    listed, up to the lowest `_MOST_BREAKS`. `MeshBuilder` keeps the listed positions as breakpoints, and `Region` stops
    its edges at the walls.
    """
    # Each piece of time is read from just after its start to just before its end, since a level may switch at those.
    times_per_piece = 1 + max(_LEVEL_TIMES // timeline.pieces, 2)
    piece_starts = timeline.times[:-1] + timeline.side_offset
    piece_ends = timeline.times[1:] - timeline.side_offset
    times = np.linspace(piece_starts, piece_ends, times_per_piece).T.ravel()
    positions = tabulate(problem, times, np.tile(start, (len(times), 1))).levels

    walls = np.array([[-np.inf], [np.inf]]).repeat(problem.dimension, 1)
    for level, history in zip(problem.levels, positions.T, strict=True):
        # A moving level confines paths only at its outermost position. Of several levels on a side, the innermost
        # counts.
        # The sign is -1 for a lower level and 1 for an upper one, so a position times it is measured outwards.
        side = (level.sign + 1) // 2
        furthest = (level.sign * history).max() + _LEVEL_MARGIN * np.ptp(history)
        walls[side, level.component] = level.sign * min(furthest, level.sign * walls[side, level.component])

    axis_of_level = np.array([level.component for level in problem.levels])
    levels = [positions[0, axis_of_level == axis] for axis in range(problem.dimension)]
    dates = timeline.times[timeline.is_date]
    for index, absorber in enumerate(problem.absorbers):
        bound = absorber.excess
        if isinstance(bound, Level) and absorber.schedule is not None and len(dates):
            # The excess is `sign (x - position)`, so its value at the origin tells the position.
            excess = tabulate(problem, dates, np.zeros((len(dates), problem.dimension))).on_dates[:, index]
            on_dates = np.unique(-bound.sign * excess)[:_MOST_BREAKS]
            levels[bound.component] = np.r_[levels[bound.component], on_dates]
    return walls, levels


def natural_wall(line: Line, axis: int, inner: float, outer: float) -> float:
    """Returns the first place from `inner` to `outer` where the noise vanishes or a coefficient stops being finite.

    The result is infinite if there is no such place.

    An example is 0 for geometric Brownian motion. Paths may be unable to pass such a place although no boundary is
    declared there, so `Region` pauses its edge at it.
    """
    inner_noise = line(np.array([inner])).loading[0, axis]

    def is_wall(places: np.ndarray) -> np.ndarray:
        table = line(places)
        # Noise that has turned against its direction at `inner` has vanished on the way.
        has_vanished = (table.loading[:, axis] @ inner_noise <= 0) & inner_noise.any()
        return ~table.is_livable | has_vanished

    return first_place(is_wall, inner, outer)


def first_place(holds: Callable[[np.ndarray], np.ndarray], inner: float, outer: float) -> float:
    """Returns the first place after `inner`, on the way to `outer`, where a condition holds.

    If there is none, the result is infinite, in the direction of `outer`.

    The first scan reads evenly spaced places, and can miss a condition that holds only between two of them. Each later
    scan narrows the bracket that the one before found.
    """
    places = np.linspace(inner, outer, _SCAN_POINTS - 2)
    if inner * outer < 0:  # the condition may hold at 0 alone
        places = np.sort(np.r_[places, 0])
        if outer < inner:
            places = places[::-1]
    for _ in range(_SCANS):
        is_met = holds(places[1:])
        if not is_met.any():
            return np.inf * np.sign(outer - inner)
        before = places[is_met.argmax()]
        after = places[is_met.argmax() + 1]
        places = np.linspace(before, after, _SCAN_POINTS)
    # A model's own constants are usually round numbers, such as 0, and this recovers them exactly from the bracket.
    return _roundest(before, after)


def discontinuities(problem: FullProblem, line: Line, nodes: Float[np.ndarray, " node"]) -> list[float]:
    """Returns the places between these nodes where a coefficient jumps, or in one dimension an absorbing set begins.

    A mesh puts a node on each, so that no interpolation reaches across it. An absorbing set is an absorber that is
    given by a condition, and not by a level whose position is known.

    Only the first `_MOST_BREAKS` suspect cells are examined. Two jumps of about the same size in neighbouring cells of
    the first scan hide each other, and are both missed.
    """
    has_absorbing_set = len(problem.levels) < len(problem.barriers) + len(problem.reflectors)
    may_jump = any(coefficient.may_jump for coefficient in problem.coefficients)
    if not (may_jump or (has_absorbing_set and problem.dimension == 1)):
        return []

    def changes(places: np.ndarray) -> Float[np.ndarray, "quantity place-1"]:
        """Returns the size of each quantity's change from each place to the next."""
        table = line(places)
        is_absorbed = (table.excess > 0) & (problem.dimension == 1)
        quantities = np.c_[table.drift, table.variance, table.reward, table.rate, table.jumping, is_absorbed].T
        return np.nan_to_num(abs(np.diff(quantities)))

    # The first scan finds the cells in which some quantity changes far more than in the cells beside them. Its places
    # are spaced like the nodes, so it is finest where the mesh is.
    places = np.interp(np.linspace(0, len(nodes) - 1, _SCAN_POINTS), np.arange(len(nodes)), nodes)
    across = changes(places)
    padded = np.pad(across, ((0, 0), (1, 1)), "reflect")
    beside = np.maximum(padded[:, 2:], padded[:, :-2])
    rounding = 1e-9 * across.max(-1)[:, None]
    quantities, cells = np.nonzero(across > _JUMP_RATIO * beside + rounding)
    # Where several quantities jump in one cell, any one of them is enough to find the place.
    quantity_by_cell = dict(zip(cells, quantities, strict=True))

    # The other scans narrow each cell down. A jump keeps its size as they do so, and a steep slope does not.
    jumps = []
    for cell, quantity in list(quantity_by_cell.items())[:_MOST_BREAKS]:
        low, high = places[cell : cell + 2]
        for _ in range(_SCANS - 1):
            closer = np.linspace(low, high, _SCAN_POINTS)
            sizes = changes(closer)[quantity]
            low, high = closer[sizes.argmax() :][:2]
        if sizes.max() > across[quantity, cell] / 2:
            jumps.append(_roundest(low, high))
    return jumps


def regimes(problem: FullProblem, starts: Float[np.ndarray, "start d"]) -> Float[np.ndarray, " regime"]:
    """Returns the states that paths can reach, if these are few and jumps of fixed sizes are all that moves the state.

    For any other problem it returns no states.

    An example is a state that switches between 0 and 1. Each such state gets a node, so that a jump lands exactly on a
    node and needs no interpolation. The set is found by adding the jumps' landings until no new one appears.
    """
    no_states = np.zeros(0)
    moves_otherwise = problem.noise is not None or any(dated.update for dated in problem.dated)
    has_random_size = any(jump.size.is_random for jump in problem.jumps)
    if not problem.jumps or moves_otherwise or problem.dimension > 1 or has_random_size:
        return no_states
    states = np.unique(starts)
    while len(states) <= _MOST_BREAKS:
        table = tabulate(problem, problem.t0, states[:, None])
        if table.drift.any():
            return no_states
        reached = states
        for jump, rate in zip(problem.jumps, table.jumping.T, strict=True):
            size = payout(problem, jump.size, problem.t0, states[:, None], 1).low[:, 0]
            reached = np.union1d(reached, states + np.where(rate > 0, size, 0))
        differs_beyond_rounding = np.diff(reached, prepend=-np.inf) > 1e-12 * np.ptp(reached)
        reached = reached[differs_beyond_rounding]
        if len(reached) == len(states):
            return states
        states = reached
    return no_states


def _roundest(first: float, second: float) -> float:
    """Returns the number with the fewest decimal digits between two close ones."""
    low = min(first, second)
    high = max(first, second)
    middle = (low + high) / 2
    roundings = [float(f"{middle:.{digits}g}") for digits in range(1, 18)]  # 17 digits give any float64 exactly
    return next(value for value in (0.0, *roundings) if low <= value <= high)
