"""One replica: an independent run through all the stages, whose weights estimate every tail chance without bias."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.threads import stop_if_abandoned
from sdeprob.errors import SolverError
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.planning import independent_key
from sdeprob.solvers.monte_carlo.splitting.importance import StageTransitions
from sdeprob.solvers.monte_carlo.splitting.stages import StageResult, Steering, WeightedPaths, run_stage, start_paths
from sdeprob.solvers.monte_carlo.tail_histogram import WeightedOutcomes

_NEGLIGIBLE_WEIGHT = 1e-6  # of the least chance that is explored: a path with less may become NaN, and is dropped
_MOST_LOG_RATIO = 50  # of one stage's likelihood ratio in training, so that the targets stay finite


class StagePlan(NamedTuple):
    """What all the replicas of a run share.

    Attributes:
        stops: The number of pairs of steps at the end of each stage.
        paths: The number of paths in one replica.
        levels: 2 if there are coarse paths, and 1 if the steps are exact.
    """

    simulation: Simulation
    scheme: Scheme
    start: Float[Array, " d"]
    stops: Int[np.ndarray, " stage"]
    paths: int
    levels: int

    @property
    def times(self) -> Float[np.ndarray, " stage"]:
        """The time elapsed at the end of each stage."""
        return np.asarray(self.simulation.grid.elapsed(2 * self.stops))


class Replica(NamedTuple):
    """What one replica found, and if it is a pilot run, what each of its stages did."""

    found: WeightedOutcomes
    transitions: list[StageTransitions]


def run_replica(plan: StagePlan, steering: Steering, number: int, *, is_pilot: bool = False) -> Replica:
    """Returns the replica with this number, which fixes its noise. A pilot run keeps its transitions for training."""
    noise = NoiseSource(independent_key(plan.simulation.noise.key, number))
    simulation = plan.simulation._replace(noise=noise)
    paths = start_paths(simulation, steering.event, plan.start, plan.paths, plan.levels)
    outcomes_by_level: list[list[np.ndarray]] = [[] for _ in range(plan.levels)]
    weights_by_level: list[list[np.ndarray]] = [[] for _ in range(plan.levels)]
    transitions = []
    chance_by_stage = np.zeros(len(plan.stops))
    chance_of_finished = 0.0  # the weight of the fine paths that have met the event, and are finished

    for stage, stop in enumerate(plan.stops):
        stop_if_abandoned()
        begin = plan.stops[stage - 1] if stage else 0
        result = run_stage(simulation, steering, paths, stage, (begin, stop), plan.scheme)
        # These have the axes `(level, path)`, and level 0 has the fine paths. A path that ended in an earlier stage has
        # no weight, and so is not counted twice. After the last stage, every path counts as finished.
        outcomes = np.asarray(result.paths.outcome)
        weights = np.exp(result.log_weight_after)
        is_finished = np.asarray(result.paths.state.ending >= 0) | (stop == plan.stops[-1])
        _refuse_nan(outcomes[0], weights[0], steering)

        # A path that goes on counts here with the outcome that it would have if it were cut now.
        is_met = outcomes[0] > steering.event.threshold
        # The later stages are filled too, in case every path finishes and the loop ends early.
        chance_by_stage[stage:] = chance_of_finished + weights[0] @ is_met
        chance_of_finished += weights[0] @ (is_met & is_finished[0])
        # An ending that is no part of the event has the outcome -∞, and passes no threshold, so it need not be kept.
        is_counted = is_finished & (weights > 0) & np.isfinite(outcomes)
        for level in range(plan.levels):
            outcomes_by_level[level].append(outcomes[level, is_counted[level]])
            weights_by_level[level].append(weights[level, is_counted[level]])
        if is_pilot:
            transitions.append(_transitions(paths, result, is_finished[0]))

        paths = result.paths
        if not (weights * ~is_finished).any():
            break

    all_outcomes = [np.concatenate(pieces) for pieces in outcomes_by_level]
    all_weights = [np.concatenate(pieces) for pieces in weights_by_level]
    return Replica(WeightedOutcomes(all_outcomes, all_weights, chance_by_stage), transitions)


def _refuse_nan(outcomes: Float[np.ndarray, " path"], weights: Float[np.ndarray, " path"], steering: Steering) -> None:
    """Raises an error if any weight is NaN, or the outcome of any path whose weight matters.

    Exploring drives some paths to extreme states, where a coefficient may be undefined. Their weights are too small to
    change the estimate, so they do not stop the run.
    """
    matters = weights > _NEGLIGIBLE_WEIGHT * steering.least_chance
    if np.isnan(weights).any() or np.isnan(outcomes[matters]).any():
        raise SolverError(
            "Paths on their way to the rare event became NaN. If a component cannot go below 0, declare it in "
            "nonnegative. Otherwise check where the coefficients are defined, or raise steps."
        )


def _transitions(
    earlier: WeightedPaths, result: StageResult, is_finished: Bool[np.ndarray, " path"]
) -> StageTransitions:
    """Returns what the fine paths did in the stage that began with the `earlier` paths."""
    with np.errstate(invalid="ignore"):  # a path with no weight gives NaN, which counts as a ratio of 0
        # Both weights are from after the resampling, so their ratio is that of the tilt alone.
        log_ratio = result.log_weight_after[0] - result.log_weight_before[0]
    return StageTransitions(
        parent=result.parent,
        before=np.asarray(earlier.features)[0][:, result.parent],
        likelihood_ratio=np.exp(np.nan_to_num(log_ratio, nan=-np.inf).clip(max=_MOST_LOG_RATIO)),
        after=np.asarray(result.paths.features)[0],
        outcome=np.where(is_finished, np.asarray(result.paths.outcome)[0], np.nan),
    )
