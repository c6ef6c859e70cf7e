"""Sparing the steps of paths that have ended.

All paths are walked to a first stop, those still going there to a second, and so on. A path's number fixes its
noise, so each round starts afresh in the same compiled program, and results are those of one whole walk.
"""

import numpy as np

from sdeprob.paths.kernel import Walk

_CANDIDATES = 24
_SET_UP = 12  # the cost of starting and reading a path, in pairs of steps


def plan_stops(walk: Walk, ends: np.ndarray, paths: int, width: int) -> list[int]:
    """The cheapest stops, in pairs of steps, for so many `paths` that run `width` at a time.

    `ends` are the times after which a sample of them ended. The last stop is the last mark.
    """
    last = int(walk.marks[-1])
    stops = np.unique(np.ceil(np.geomspace(1, last, _CANDIDATES)).clip(max=last).astype(int))
    going = (ends > np.asarray(walk.clock(2.0 * stops))[:, None]).mean(1) * paths
    # One more path than the sample suggests, since a round costs as much for one as for `width`.
    rounds = np.append(-(-paths // width), (going + 1) // width + 1)
    plans: list[tuple[float, list[int]]] = [(0.0, [])]
    for stop in stops.tolist():
        options = zip(plans, rounds, strict=False)
        plans.append(min((cost + count * (_SET_UP + stop), [*plan, stop]) for (cost, plan), count in options))
    return plans[-1][1]
