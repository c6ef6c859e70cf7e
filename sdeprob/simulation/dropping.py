"""Sparing the steps of paths that have ended.

All paths are taken to a first stop, those still going there to a second, and so on. A path's number fixes its
noise, so each round starts afresh in the same compiled program, and results are those of one whole run.
"""

from collections.abc import Callable

import numpy as np

from sdeprob.simulation.engine import Simulation

_CANDIDATES = 24
_SET_UP = 12  # the cost of starting and saving a path, in pairs of steps


def in_rounds(simulation: Simulation, paths: int, width: int, run_to: Callable[[int, np.ndarray], np.ndarray]) -> None:
    """Take every path to its end, or to the last save time. `width` of them run at a time.

    `run_to(stop, lanes)` simulates some of them, and gives the times after which they ended, which may be infinite.
    """
    going, stops = np.arange(paths, dtype=np.uint32), [int(simulation.save_pairs[-1])]
    if simulation.problem.absorbers and paths > 3 * width:
        sample = going[:: (paths // width - 1) | 1][:width]  # an odd stride visits every scramble
        going = np.delete(going, sample)
        stops = plan_stops(simulation, run_to(stops[0], sample), len(going), width)
    for stop in stops[:-1]:
        going = going[run_to(stop, going) == np.inf]
    run_to(stops[-1], going)


def plan_stops(simulation: Simulation, ends: np.ndarray, paths: int, width: int) -> list[int]:
    """The cheapest stops, in pairs of steps, for so many `paths` that run `width` at a time.

    `ends` are the times after which a sample of them ended. The last stop is the last save time.
    """
    last = int(simulation.save_pairs[-1])
    stops = np.unique(np.ceil(np.geomspace(1, last, _CANDIDATES)).clip(max=last).astype(int))
    going = (ends > simulation.grid.elapsed(2 * stops)[:, None]).mean(1) * paths
    # One more path than the sample suggests, since a round costs as much for one as for `width`.
    rounds = np.append(-(-paths // width), (going + 1) // width + 1)
    plans: list[tuple[float, list[int]]] = [(0.0, [])]
    for stop in stops.tolist():
        options = zip(plans, rounds, strict=False)
        plans.append(min((cost + count * (_SET_UP + stop), [*plan, stop]) for (cost, plan), count in options))
    return plans[-1][1]
