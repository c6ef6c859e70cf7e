"""The gaps between observations, cut into pieces at the switches, the pulses and the changes of inputs within them.

A switch is a time at which a coefficient changes abruptly, and a pulse is a brief but smooth feature in time. A step of
the moments' equations reads the coefficients only at its middle, so it would misplace the one and could miss the other.

The edges of a gap are its start, the times at which it is cut, and its end. All gaps have as many edges as the one
that has most, so a gap with fewer pieces repeats its end.
"""

import dataclasses
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.inference.inputs import Inputs
from sdeprob.inference.observations import Observations
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline, find_timeline

MOST_PIECES = 2**22  # the limit on the number of gaps, times the pieces of the gap that has most
_MOST_TIMELINES = 64  # distinct inputs for each of which the switches are searched for
_SAMPLED_TIMELINES = 8  # of the inputs, if there are more


def motion_timeline(
    problem: FullProblem, times: Float[np.ndarray, " row"], states: Float[np.ndarray, "row d"]
) -> Timeline:
    """Returns the timeline of the drift and the diffusion, with each uncertain parameter at its typical value."""
    return _timeline_of(problem, ("declared_drift", "noise"), times, states)


def edges_of(
    problem: FullProblem, observed: Observations, states: Float[np.ndarray, "row d"]
) -> Float[np.ndarray, "row edge"]:
    """Returns the edges of the gap before each row.

    The first row of a series has no such gap. It gets the edges of the first gap in the data, as a placeholder.
    """
    is_first = observed.is_first
    timelines = _timelines_by_input(problem, observed, states)
    edges_by_series = []
    for series, times in zip(observed.series[is_first], _times_by_series(observed), strict=True):
        if len(times) > 1:
            inputs = observed.inputs.of_series(series)
            own = (
                [timelines[row] for row in set(map(tuple, inputs.table)) if row in timelines]
                if len(timelines) > 1
                else []
            )
            is_complete = len(own) == len(np.unique(inputs.table, axis=0)) > 0
            cuts = [cuts_of(timeline, times) for timeline in (own if is_complete else timelines.values())]
            edges_by_series.append(gap_edges(np.concatenate([*cuts, _changes_between(inputs, times)]), times))
    most = max(edges.shape[1] for edges in edges_by_series)
    padded = [np.pad(edges, ((0, 0), (0, most - edges.shape[1])), "edge") for edges in edges_by_series]
    gap_of_row = np.where(is_first, 0, (~is_first).cumsum() - 1)
    return np.concatenate(padded)[gap_of_row]


def inputs_by_piece(
    observed: Observations, edges: Float[np.ndarray, "row edge"]
) -> dict[str, Float[Array, "piece ... row"]]:
    """Returns the value of each input in each piece of the gaps that have these edges."""
    # A piece of length 0 repeats its gap's end, where the next row's inputs begin. It changes nothing.
    by_row = observed.inputs.at(observed.series, (edges[:, 1:] + edges[:, :-1]) / 2)
    return {name: np.moveaxis(values, 0, -1) for name, values in by_row.items()}


def _times_by_series(observed: Observations) -> list[Float[np.ndarray, " row"]]:
    return np.split(observed.times, np.flatnonzero(observed.is_first)[1:])


def _changes_between(inputs: Inputs, times: Float[np.ndarray, " row"]) -> np.ndarray:
    """Returns the times at which an input changes within a gap, which are those of rows with no state."""
    changes = np.setdiff1d(inputs.changes, times)
    return changes[(changes > times[0]) & (changes < times[-1])]


def _timelines_by_input(
    problem: FullProblem, observed: Observations, states: Float[np.ndarray, "row d"]
) -> dict[tuple[float, ...], Timeline]:
    """Returns the motion's timeline under each distinct row of inputs, since an input may move a switch.

    If there are many such rows, a few stand for them all. That is refused if their switches differ.
    """
    inputs = observed.inputs
    if not inputs.values or not problem.free_motion().changes_in_time:
        return {(): motion_timeline(problem, observed.times, states)}
    table = inputs.table
    _, rows = np.unique(table, axis=0, return_index=True)
    are_many = len(rows) > _MOST_TIMELINES
    if are_many:
        rows = rows[np.linspace(0, len(rows) - 1, _SAMPLED_TIMELINES).astype(int)]
    timelines = {}
    for row in rows:
        given = problem.given({name: values[row] for name, values in inputs.values.items()})
        timelines[tuple(table[row])] = motion_timeline(given, observed.times, states)
    switches = {tuple(timeline.times[timeline.is_sharp].astype(np.float32)) for timeline in timelines.values()}
    if are_many and len(switches) > _SAMPLED_TIMELINES // 2:
        raise ValueError(
            f"The columns {list(inputs.values)} of states move a switch in time, and may then have at most "
            f"{_MOST_TIMELINES} different values. Give the switch as a column instead, with a row at each change."
        )
    return timelines


def gap_edges(cuts: Float[np.ndarray, " cut"], times: Float[np.ndarray, " row"]) -> Float[np.ndarray, "gap edge"]:
    """Returns the edges of each gap between two neighbouring times of one series.

    With the times `[0, 1, 2]` and a cut at 0.4, they are `[[0, 0.4, 1], [1, 2, 2]]`. The times must increase.
    """
    cuts = np.unique(cuts)
    gap_of_cut = np.searchsorted(times, cuts) - 1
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


def barrier_switches_in_a_gap(problem: FullProblem, observed: Observations, states: Float[np.ndarray, "row d"]) -> bool:
    """Returns whether an absorbing boundary switches between two observations, where the likelihood cannot see it."""

    def payments(problem: FullProblem) -> list[Any]:
        return [absorber.payment for absorber in problem.absorbers]

    # A switch in what a boundary pays does not matter to the likelihood.
    unpaid = eqx.tree_at(payments, problem, replace_fn=lambda _: None)
    timeline = _timeline_of(unpaid, ("absorbers",), observed.times, states)
    # Each series has gaps of its own. Another's observation at the switch does not help it.
    return any(len(cuts_of(timeline, times)) for times in _times_by_series(observed) if len(times) > 1)


def cuts_of(timeline: Timeline, times: Float[np.ndarray, " row"]) -> Float[np.ndarray, " cut"]:
    """Returns the times of the timeline at which a gap must be cut."""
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
    return candidates[is_cut]


def _timeline_of(problem: FullProblem, fields: tuple[str, ...], times: np.ndarray, states: np.ndarray) -> Timeline:
    """Returns the timeline, over the span of the data, of only the coefficients in these fields of the problem."""
    # `free_motion` drops most coefficients, and these are dropped too unless asked for, so that they add no cuts.
    removed: dict[str, Any] = {"declared_drift": None, "noise": None, "reward": None, "tracks": ()}
    kept = {name: getattr(problem, name) for name in fields}
    reduced = dataclasses.replace(problem.free_motion(), **(removed | kept))
    return find_timeline(reduced.restarted(times.min()), times.max(), states)
