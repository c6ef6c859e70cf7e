"""Places on each axis that a mesh must respect: where the state cannot go, and where a coefficient jumps."""

from collections.abc import Callable

import numpy as np

from sdeprob.pde.coefficients import CoefficientTable, tabulate
from sdeprob.pde.payouts import payout
from sdeprob.problem.parts import Level
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline

_LOOKS = 1024
_ZOOMS = 4
_MOST_BREAKS = 8

Line = Callable[[np.ndarray], CoefficientTable]  # the coefficients at places along one axis


def line_through(problem: FullProblem, point: np.ndarray, axis: int, t: float) -> Line:
    return lambda places: tabulate(problem, t, np.where(np.arange(len(point)) == axis, places[:, None], point))


def declared_walls(problem: FullProblem, start: np.ndarray, timeline: Timeline) -> tuple[np.ndarray, list[np.ndarray]]:
    """`[side, axis]`: the furthest that levels let the state go; and for each axis, where its levels begin.

    Those that are watched on dates hold nothing back, and only count among the second.
    """
    walls = np.array([[-np.inf], [np.inf]]).repeat(problem.dimension, 1)
    edges = timeline.times
    within = np.linspace(
        edges[:-1] + timeline.side_offset, edges[1:] - timeline.side_offset, 1 + max(256 // timeline.pieces, 2)
    )
    times = within.T.ravel()
    positions = tabulate(problem, times, np.tile(start, (len(times), 1))).levels
    for level, track in zip(problem.levels, positions.T, strict=True):
        side = (level.sign + 1) // 2
        furthest = (level.sign * track).max() + 0.05 * np.ptp(track)  # it may peak between the times seen
        walls[side, level.component] = level.sign * min(furthest, level.sign * walls[side, level.component])
    axes = np.array([level.component for level in problem.levels])
    levels = [positions[0, axes == axis] for axis in range(problem.dimension)]
    dates = edges[timeline.is_date]
    for which, absorber in enumerate(problem.absorbers):
        if isinstance(dated := absorber.excess, Level) and absorber.schedule is not None and len(dates):
            excess = tabulate(problem, dates, np.zeros((len(dates), problem.dimension))).on_dates[:, which]
            levels[dated.component] = np.r_[levels[dated.component], np.unique(-dated.sign * excess)[:_MOST_BREAKS]]
    return walls, levels


def natural_wall(line: Line, axis: int, inner: float, outer: float) -> float:
    """The first place from `inner` to `outer` where the noise vanishes or a coefficient stops being finite.

    It is infinite if there is none.
    """
    reference = line(np.array([inner])).loading[0, axis]

    def is_stopped(places: np.ndarray) -> np.ndarray:
        table = line(places)
        return ~table.is_livable | ((table.loading[:, axis] @ reference <= 0) & reference.any())

    return first_place(is_stopped, inner, outer)


def first_place(holds: Callable[[np.ndarray], np.ndarray], inner: float, outer: float) -> float:
    """The first place after `inner`, on the way to `outer`, where a condition holds; or an infinite one."""
    places = np.linspace(inner, outer, _LOOKS - 2)
    if inner * outer < 0:
        places = np.sort(np.r_[places, 0])[:: 1 if outer > inner else -1]
    for _ in range(_ZOOMS):
        if not (found := holds(places[1:])).any():
            return np.inf * np.sign(outer - inner)
        bracket = places[found.argmax() :][:2]
        places = np.linspace(bracket[0], bracket[1], _LOOKS)
    return _roundest(*bracket)


def breaks(problem: FullProblem, line: Line, nodes: np.ndarray) -> list[float]:
    """Where along the nodes a coefficient jumps, or an absorbing region begins."""
    has_region = len(problem.levels) < len(problem.barriers) + len(problem.reflectors)
    if not ((has_region and problem.dimension == 1) or any(one.may_jump for one in problem.coefficients)):
        return []

    def changes(places: np.ndarray) -> np.ndarray:
        table = line(places)
        is_beyond = (table.excess > 0) & (problem.dimension == 1)
        return np.nan_to_num(
            abs(np.diff(np.c_[table.drift, table.variance, table.reward, table.rate, table.jumping, is_beyond].T))
        )

    places = np.interp(np.linspace(0, len(nodes) - 1, _LOOKS), np.arange(len(nodes)), nodes)
    across = changes(places)
    beside = np.pad(across, ((0, 0), (1, 1)), "reflect")
    columns, cells = np.nonzero(across > 4 * np.maximum(beside[:, 2:], beside[:, :-2]) + 1e-9 * across.max(-1)[:, None])
    found = []
    for cell, column in list(dict(zip(cells, columns, strict=True)).items())[:_MOST_BREAKS]:
        bracket = places[cell : cell + 2]
        for _ in range(_ZOOMS - 1):
            closer = np.linspace(bracket[0], bracket[1], _LOOKS)
            sizes = changes(closer)[column]
            bracket = closer[sizes.argmax() :][:2]
        if sizes.max() > across[column, cell] / 2:
            found.append(_roundest(*bracket))
    return found


def orbit(problem: FullProblem, starts: np.ndarray) -> np.ndarray:
    """The few states that jumps alone switch between, if that is all that the state does."""
    is_moved = problem.noise is not None or any(dated.update for dated in problem.dated)
    if not problem.jumps or is_moved or problem.dimension > 1 or any(jump.size.is_random for jump in problem.jumps):
        return np.zeros(0)
    states = np.unique(starts)
    while len(states) <= _MOST_BREAKS:
        table = tabulate(problem, problem.t0, states[:, None])
        sizes = [payout(problem, jump.size, problem.t0, states[:, None], 1).low[:, 0] for jump in problem.jumps]
        landed = [states + np.where(rate > 0, size, 0) for rate, size in zip(table.jumping.T, sizes, strict=True)]
        reached = np.union1d(states, landed)
        reached = reached[np.diff(reached, prepend=-np.inf) > 1e-12 * np.ptp(reached)]
        if table.drift.any() or len(reached) == len(states):
            return states[: 0 if table.drift.any() else None]
        states = reached
    return np.zeros(0)


def _roundest(one: float, other: float) -> float:
    """The number with the fewest digits between two close ones."""
    low = min(one, other)
    high = max(one, other)
    candidates = (0.0, *(float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18)))
    return next(value for value in candidates if low <= value <= high)
