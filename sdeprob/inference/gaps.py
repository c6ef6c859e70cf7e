"""The gaps between observations, cut into pieces at the switches and pulses within them.

A switch is a time at which a coefficient changes abruptly, and a pulse is a brief but smooth feature in time. A step of
the moments' equations reads the coefficients only at its middle, so it would misplace the one and could miss the other.

The edges of a gap are its start, the times at which it is cut, and its end. All gaps have as many edges as the one
that has most, so a gap with fewer pieces repeats its end.
"""

import dataclasses
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline, find_timeline

MOST_PIECES = 2**22  # the limit on the number of gaps, times the pieces of the gap that has most


def motion_timeline(
    problem: FullProblem, times: Float[np.ndarray, " row"], states: Float[np.ndarray, "row d"]
) -> Timeline:
    """Returns the timeline of the drift and the diffusion, with each uncertain parameter at its typical value."""
    return _timeline_of(problem, ("declared_drift", "noise"), times, states)


def edges_of(
    problem: FullProblem,
    times: Float[np.ndarray, " row"],
    states: Float[np.ndarray, "row d"],
    is_first: Bool[np.ndarray, " row"],
) -> Float[np.ndarray, "row edge"]:
    """Returns the edges of the gap before each row.

    The first row of a series has no such gap. It gets the edges of the first gap in the data, as a placeholder.
    """
    timeline = motion_timeline(problem, times, states)
    times_by_series = np.split(times, np.flatnonzero(is_first)[1:])
    edges_by_series = [gap_edges(timeline, series_times) for series_times in times_by_series if len(series_times) > 1]
    most = max(edges.shape[1] for edges in edges_by_series)
    padded = [np.pad(edges, ((0, 0), (0, most - edges.shape[1])), "edge") for edges in edges_by_series]
    gap_of_row = np.where(is_first, 0, (~is_first).cumsum() - 1)
    return np.concatenate(padded)[gap_of_row]


def gap_edges(timeline: Timeline, times: Float[np.ndarray, " row"]) -> Float[np.ndarray, "gap edge"]:
    """Returns the edges of each gap between two neighbouring times of one series.

    With the times `[0, 1, 2]` and a switch at 0.4, they are `[[0, 0.4, 1], [1, 2, 2]]`. The times must increase.
    """
    cuts, gap_of_cut = _cuts(timeline, times)
    cuts_in_gap = np.bincount(gap_of_cut, minlength=1)
    pieces = cuts_in_gap.max() + 1
    if pieces > 1 and pieces * (len(times) - 1) > MOST_PIECES:
        raise ValueError(
            f"The gap in states after t = {times[cuts_in_gap.argmax()]:g} holds {pieces - 1:,} switches, and that "
            f"times the number of rows may be at most {MOST_PIECES:,}: fit the rows on one side of it."
        )
    # Every edge after the start is first set to the gap's end, and the cuts then overwrite the earliest of those. The
    # cuts are sorted, so `searchsorted` finds the first cut of each one's gap.
    edges = np.c_[times[:-1], np.repeat(times[1:, None], pieces, 1)]
    rank_in_gap = np.arange(len(cuts)) - np.searchsorted(gap_of_cut, gap_of_cut)
    edges[gap_of_cut, 1 + rank_in_gap] = cuts
    return edges


def barrier_switches_in_a_gap(
    problem: FullProblem, times: Float[np.ndarray, " row"], states: Float[np.ndarray, "row d"]
) -> bool:
    """Returns whether an absorbing boundary switches between two observations, where the likelihood cannot see it."""

    def payments(problem: FullProblem) -> list[Any]:
        return [absorber.payment for absorber in problem.absorbers]

    # A switch in what a boundary pays does not matter to the likelihood.
    unpaid = eqx.tree_at(payments, problem, replace_fn=lambda _: None)
    timeline = _timeline_of(unpaid, ("absorbers",), times, states)
    return gap_edges(timeline, np.unique(times)).shape[1] > 2  # a gap that is not cut has two edges


def _cuts(timeline: Timeline, times: Float[np.ndarray, " row"]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the times of the timeline at which a gap must be cut, in order, and the index of each one's gap."""
    timeline = timeline.only((timeline.times > times[0]) & (timeline.times < times[-1]))
    # `only` keeps the timeline's own two ends in any case. They are no cuts, but give every candidate two neighbours.
    candidates = timeline.times[1:-1]
    gap = np.searchsorted(times, candidates) - 1
    # A breakpoint that is within rounding of an observation needs no cut, since a gap ends there already.
    is_inside = np.minimum(candidates - times[gap], times[gap + 1] - candidates) > timeline.side_offset
    # A smooth feature that is wider than its gap needs no edge there. Its width is taken as the distance to the nearer
    # neighbouring breakpoint. A sharp breakpoint, which is a switch or a kink, is cut whatever that distance is.
    spacings = np.diff(timeline.times)
    is_narrow = np.minimum(spacings[1:], spacings[:-1]) < np.diff(times)[gap]
    is_cut = is_inside & (timeline.is_sharp[1:-1] | is_narrow)
    return candidates[is_cut], gap[is_cut]


def _timeline_of(problem: FullProblem, fields: tuple[str, ...], times: np.ndarray, states: np.ndarray) -> Timeline:
    """Returns the timeline, over the span of the data, of only the coefficients in these fields of the problem."""
    # `free_motion` drops most coefficients, and these are dropped too unless asked for, so that they add no cuts.
    removed: dict[str, Any] = {"declared_drift": None, "noise": None, "reward": None, "tracks": ()}
    kept = {name: getattr(problem, name) for name in fields}
    reduced = dataclasses.replace(problem.free_motion(), **(removed | kept))
    return find_timeline(reduced.restarted(times.min()), times.max(), states)
