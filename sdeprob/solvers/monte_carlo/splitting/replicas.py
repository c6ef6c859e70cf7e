"""One replica: an independent run through all the stages, whose weights estimate every tail chance without bias."""

from typing import NamedTuple

import numpy as np

from sdeprob._runtime.threads import stop_if_abandoned
from sdeprob.errors import SolverError
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.splitting.importance import StageRecords
from sdeprob.solvers.monte_carlo.splitting.stages import Steering, advanced, started


class StagePlan(NamedTuple):
    """What all the replicas of a run share."""

    simulation: Simulation
    scheme: Scheme
    start: np.ndarray
    stops: np.ndarray  # of the stages, in pairs of steps
    paths: int  # in one replica
    levels: int  # 2 with coarse paths

    @property
    def times(self) -> np.ndarray:
        return np.asarray(self.simulation.grid.elapsed(2 * self.stops))


class Replica(NamedTuple):
    outcomes: list[np.ndarray]  # for each level
    weights: list[np.ndarray]
    so_far: np.ndarray  # after each stage: the chance of the event, if paths were cut there
    unfinished: float
    transitions: list[StageRecords]


def replica(course: StagePlan, guide: Steering, number: int, *, records: bool = False) -> Replica:
    key = np.random.SeedSequence([*course.simulation.noise.key, number]).generate_state(2)
    simulation = course.simulation._replace(noise=NoiseSource(key))
    population = started(simulation, guide.event, course.start, course.paths, course.levels)
    ended = []
    so_far = np.zeros(len(course.stops))
    transitions = []
    counted = 0.0
    for stage, stop in enumerate(course.stops):
        stop_if_abandoned()
        earlier = population
        pairs = (course.stops[stage - 1] if stage else 0, stop)
        population, (parent, before, after) = advanced(simulation, guide, earlier, stage, pairs, course.scheme)
        outcome = population.outcome
        ending = population.state.ending
        weights = np.exp(after)
        is_over = (ending >= 0) | (stop == course.stops[-1])
        if np.isnan(weights[0]).any() or np.isnan(outcome[0, weights[0] > 1e-6 * guide.least]).any():
            raise SolverError(
                "Paths on their way to the rare event became NaN. If a component cannot go below 0, declare it in "
                "nonnegative. Otherwise check where the coefficients are defined, or raise steps."
            )
        is_met = outcome[0] > guide.event.level
        so_far[stage:] = counted + weights[0] @ is_met
        counted += weights[0] @ (is_met & is_over[0])
        is_kept = is_over & (weights > 0) & np.isfinite(outcome)
        ended.append([(outcome[level, own], weights[level, own]) for level, own in enumerate(is_kept)])
        if records:
            with np.errstate(invalid="ignore"):
                ratio = after[0] - before[0]
                result = np.where(is_over[0], outcome[0], np.nan)
            seen = np.asarray(earlier.features)[0][:, parent], np.asarray(population.features)[0]
            transitions.append(StageRecords(parent, seen[0], ratio, seen[1], result))
        if not (weights * ~is_over).any():
            break
    outcomes, masses = (
        [np.concatenate([one[level][part] for one in ended]) for level in range(course.levels)] for part in (0, 1)
    )
    return Replica(outcomes, masses, so_far, float(weights[0] @ (ending[0] < 0)), transitions)
