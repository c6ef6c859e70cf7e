"""The gaps between observations, cut at the switches and pulses within them."""

import dataclasses
from typing import Any

import equinox as eqx
import numpy as np

from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline, find_timeline

MOST_PIECES = 2**22  # gaps, times the pieces of the gap that has most


def motion_timeline(problem: FullProblem, times: np.ndarray, states: np.ndarray) -> Timeline:
    """Of the drift and the diffusion, with each uncertain parameter at its typical value."""
    return _timeline_of(problem, ("declared_drift", "noise"), times, states)


def edges_of(problem: FullProblem, times: np.ndarray, states: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """`[row, edge]`: those of the gap before each row. The first row of a series has that of the first real gap."""
    timeline = motion_timeline(problem, times, states)
    own = np.split(times, np.flatnonzero(is_first)[1:])
    each = [gap_edges(timeline, one) for one in own if len(one) > 1]
    most = max(one.shape[1] for one in each)
    gaps = np.concatenate([np.pad(one, ((0, 0), (0, most - one.shape[1])), "edge") for one in each])
    return gaps[np.maximum((~is_first).cumsum() - 1, 0) * ~is_first]


def gap_edges(timeline: Timeline, times: np.ndarray) -> np.ndarray:
    """`[gap, edge]`: from each observation's time to the next. A gap with fewer pieces repeats its end."""
    timeline = timeline.only((timeline.times > times[0]) & (timeline.times < times[-1]))
    inner = timeline.times[1:-1]
    lengths = np.diff(timeline.times)
    gap = np.searchsorted(times, inner) - 1
    is_inside = np.minimum(inner - times[gap], times[gap + 1] - inner) > timeline.side_offset
    # A smooth feature that is wider than its gap needs no edge there.
    is_needed = timeline.is_sharp[1:-1] | (np.minimum(lengths[1:], lengths[:-1]) < np.diff(times)[gap])
    inner = inner[is_inside & is_needed]
    gap = gap[is_inside & is_needed]
    most = np.bincount(gap, minlength=1).max() + 1
    if most > 1 and most * (len(times) - 1) > MOST_PIECES:
        first = times[np.bincount(gap).argmax()]
        raise ValueError(
            f"The gap in states after t = {first:g} holds {most - 1:,} switches, and that times the number of rows "
            f"may be at most {MOST_PIECES:,}: fit the rows on one side of it."
        )
    edges = np.c_[times[:-1], np.repeat(times[1:, None], most, 1)]
    edges[gap, 1 + np.arange(len(gap)) - np.searchsorted(gap, gap)] = inner
    return edges


def hides_a_barrier(problem: FullProblem, times: np.ndarray, states: np.ndarray) -> bool:
    """Whether an absorbing boundary switches between two observations, where the likelihood cannot see it."""
    unpaid = eqx.tree_at(lambda problem: [one.payment for one in problem.absorbers], problem, replace_fn=lambda _: None)
    return gap_edges(_timeline_of(unpaid, ("absorbers",), times, states), np.unique(times)).shape[1] > 2


def _timeline_of(problem: FullProblem, parts: tuple[str, ...], times: np.ndarray, states: np.ndarray) -> Timeline:
    others: dict[str, Any] = {"declared_drift": None, "noise": None, "reward": None, "tracks": ()}
    alone = dataclasses.replace(problem.free_motion(), **others | {name: getattr(problem, name) for name in parts})
    return find_timeline(alone.restarted(times.min()), times.max(), states)
