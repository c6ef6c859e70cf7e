"""The search for a rare event from one start.

Pilot runs first explore with no importance function, until they meet the event. The importance function is learned
from them, and then once more from pilot runs that it has steered. Only the replicas after that enter the estimate, so
they are independent, and their scatter gives the error.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import OnProgress
from sdeprob._runtime.threads import in_threads
from sdeprob.accuracy.error_rules import bias_and_chance, geometric_tail, richardson_factor
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import ErrorSource, Task
from sdeprob.laws.statistics import STANDARD_ERRORS
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.costs import chunk_size, step_seconds
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.orders import has_exact_steps, has_order_two
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.tilting import is_steered
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, SAMPLING, TIME_STEP
from sdeprob.solvers.monte_carlo.planning import plan_simulation
from sdeprob.solvers.monte_carlo.sizing import span_of
from sdeprob.solvers.monte_carlo.splitting.event import MOST_COMPONENTS, RareEvent, leading_count
from sdeprob.solvers.monte_carlo.splitting.importance import ImportanceFunction, learn_importance
from sdeprob.solvers.monte_carlo.splitting.replicas import Replica, StagePlan, run_replica
from sdeprob.solvers.monte_carlo.splitting.stages import Steering, start_paths
from sdeprob.solvers.monte_carlo.tail_histogram import TailHistogram, knots_of, upper_quantiles

LEAST_CHANCE = 1e-13  # below which the chance of exceeding is lost in the rounding of 1

ROUTES = ErrorSource(
    "missed routes",
    "paths",
    "A few replicas disagree with the rest, so the run may have missed a route to the event. Raise budget.",
)
NOT_MET = ErrorSource(
    "no path met it",
    advice=f"The event may be impossible, rarer than {LEAST_CHANCE:g}, or due to one draw that cannot be steered.",
)
UNSTEERED = ErrorSource(
    "draws that are not steered",
    advice="The run may have missed a route through a far draw of a prior, of x0, of a payment, or of a jump whose "
    "distribution has no quantile function. If none of those can cause the event, trust the other errors.",
)
BARS_IF_NOT_MET = dict.fromkeys((SAMPLING, TIME_STEP, HORIZON_CUT, ROUTES, UNSTEERED), 0.0) | {NOT_MET: math.inf}

_FEWEST_STAGES = 48
_MOST_STAGES = 192
_REPLICA_PATHS = 2048
_REPLICA_PATHS_WITH_JUMPS = 512  # since such paths are long, and a tilt makes each worth many

_PILOTS = 4  # replicas in each round of pilot runs
_MOST_EXPLORING_ROUNDS = 4  # after which the event counts as not met
_EXPLORING = 0.1  # the share of the copies that explore, once there is an importance function
_LEAST_EXPLORED = 1e-3  # of the event's chance: a range of states with less weight is explored less

_WINDOW = 1.5  # the ratio of the times between which the fading of a cut is measured
_PILOT_EXCESS = 4  # the pilot runs' chance over the final one, from which a route counts as lost
_ORDINARY_HITS = 10  # ordinary paths that would meet the event, from which no draw needs steering

_TIME_UNIT = 1e-7  # nominal seconds, in which these costs of one path are given
_STAGE_COST = 4  # to resample and to tilt it
_COMPONENT_COST = 0.1  # in each stage, for each component that is a feature
_JUMP_TILT_COST = 40  # in each stage, for each kind of jump


def paths_in_a_replica(task: Task) -> int:
    """Returns the number of paths in one replica, which is at most one of XLA's chunks."""
    return min(chunk_size(task.problem), _REPLICA_PATHS_WITH_JUMPS if task.problem.jumps else _REPLICA_PATHS)


def wanted_stages(drift_rate: float, span: float) -> float:
    """Returns two stages for each of the drift's time scales, within limits, so that no state is forgotten in one."""
    return np.clip(2 * drift_rate * span, _FEWEST_STAGES, _MOST_STAGES)


def _stage_count(task: Task, sizes: Sizes) -> int:
    """Returns the number of stages at these sizes. Each needs at least one pair of steps."""
    wanted = wanted_stages(rates_at(task.problem, task.starts).drift, span_of(task.problem, sizes.until))
    return min(int(wanted), max(sizes.steps // 2, 1))


def _level_count(problem: FullProblem) -> int:
    """Returns 2 for fine and coarse paths, or 1 if the steps are exact."""
    return 1 if has_exact_steps(problem) else 2


def seconds_of_a_path(task: Task, sizes: Sizes, scheme: Scheme) -> float:
    """Returns the nominal time of one path of a replica: that of its stages, its steps and its jumps."""
    problem = task.problem
    components = min(problem.dimension, MOST_COMPONENTS)
    in_a_stage = _TIME_UNIT * (_STAGE_COST + _COMPONENT_COST * components + _JUMP_TILT_COST * len(problem.jumps))
    jumps = rates_at(problem, task.starts).jumps * span_of(problem, sizes.until)
    jumping = _TIME_UNIT * (2 * _level_count(problem) - 1) * jumps
    stepping = 2 * sizes.steps * step_seconds(problem, scheme) + jumping
    return _stage_count(task, sizes) * in_a_stage + stepping


def _has_unsteered_draws(problem: FullProblem) -> bool:
    """Returns whether a path has randomness that no tilt reaches."""
    has_random_payment = any(payment.is_random for payment in problem.payments)
    is_uncertain = bool(problem.priors) or problem.start is not None
    return is_uncertain or has_random_payment or not all(map(is_steered, problem.jumps))


class Measurement(NamedTuple):
    """The replicas of one search at some sizes. It has no `tail` and no `knots` if no pilot run has met the event."""

    search: "Search"
    sizes: Sizes
    tail: TailHistogram | None = None
    knots: Float[np.ndarray, " bin"] | None = None


class Search:
    """The search from one start. It keeps its pilot runs, its importance functions and its replicas for later calls.

    Args:
        task: The task of that start alone.
        first_knot: The outcome from which the tail is measured.
        tail_chance: For a quantile or a CVaR, the chance beyond it. The event's threshold is then not known, and is
            moved to the latest estimate of that quantile after each round of pilot runs.
    """

    def __init__(
        self, task: Task, scheme: Scheme, event: RareEvent, first_knot: float, tail_chance: float | None = None
    ):
        self.task = task
        self.scheme = scheme
        self.event = event
        self._first_knot = first_knot
        self._tail_chance = tail_chance
        self._replicas_run = 0
        # The first two have a key for all the sizes but `paths`, and the third for each cut.
        self._exploring_pilots: dict[Sizes, list[Replica]] = {}
        self._histograms: dict[Sizes, list[TailHistogram]] = {}
        self._steering_and_knots: dict[float | None, tuple[Steering, np.ndarray]] = {}

    def explore(self, sizes: Sizes) -> tuple[float, float]:
        """Returns the chance that one round of exploring finds, and how much more may come after the cut."""
        pilots = self._explored(sizes, most_rounds=1)
        chance_by_stage = np.array([pilot.found.chance_by_stage for pilot in pilots])
        return self._chance(pilots), self._chance_after_the_cut(sizes, chance_by_stage)

    def measure(self, sizes: Sizes, report: OnProgress) -> Measurement:
        """Runs replicas until, with those of earlier calls, there are as many as the sizes ask for."""
        plan = self._plan(sizes)
        # The importance function depends on the time that is left, so each cut needs its own. Other steps can reuse it,
        # since a poor one adds no bias.
        if sizes.until not in self._steering_and_knots:
            pilots = self._explored(sizes, _MOST_EXPLORING_ROUNDS)
            if not self._chance(pilots):
                return Measurement(self, sizes)
            self._steering_and_knots[sizes.until] = self._learn(plan, pilots)
        steering, knots = self._steering_and_knots[sizes.until]

        histograms = self._histograms.setdefault(sizes.replace(paths=None), [])
        missing = max(sizes.paths // plan.paths, 2) - len(histograms)  # a scatter takes two
        new_histograms = []
        for replica in self._new_replicas(plan, steering, missing):
            report(1 / missing)
            new_histograms.append(TailHistogram.of(replica.found, knots))
        histograms.extend(new_histograms)
        return Measurement(self, sizes, TailHistogram.joined(histograms), knots)

    def bars(
        self,
        sizes: Sizes,
        tail: TailHistogram,
        values: Float[np.ndarray, "replica level"],
        chances: Float[np.ndarray, "replica level"],
    ) -> dict[ErrorSource, float]:
        """Returns the error bars of the mean of the fine `values`, in their own units.

        The values are each replica's estimates of an expectation over the event, and `chances` those of its chance.
        Errors that are known only as shares of the chance are taken to be the same shares of the value.

        For a probability the two arrays are the same. For a CVaR the values are the expected excess over the quantile,
        divided by the tail's share. There must be at least two replicas.
        """
        problem = self.task.problem
        chance = chances[:, 0].mean()
        if not chance:
            return dict(BARS_IF_NOT_MET)
        count = len(values)
        fine = values[:, 0]
        value = fine.mean()
        standard_error = fine.std(ddof=1) / math.sqrt(count) * (1 + 3 / count)  # widened, as for Student's t
        # The user's `atol` or `rtol` bounds three standard errors, and `tol` only two. The 2 is
        # `_STANDARD_ERRORS_IN_TOL` of `accuracy/solution.py`.
        standard_errors = STANDARD_ERRORS if self.task.bound else 2

        # The last level is the coarse one. With exact steps it is the fine one itself, and the bias is 0.
        step_biases = (values[:, -1] - fine) * richardson_factor(2 if has_order_two(problem) else 1)
        # The part of the change that noise explains counts as sampling error, so that it buys replicas and not steps.
        step_bias, noise_of_bias = bias_and_chance(step_biases.mean(), step_biases.std(ddof=1) / math.sqrt(count))
        share_after_cut = float(divide(self._chance_after_the_cut(sizes, tail.chance_by_stage), chance))
        # Draws that cannot be steered matter only if ordinary paths, as many as these, would not have met the event.
        # Nothing then measures what they add, so the bar is the whole value.
        may_miss_a_route = _has_unsteered_draws(problem) and chance * sizes.paths < _ORDINARY_HITS
        return {
            SAMPLING: noise_of_bias + standard_errors * standard_error,
            TIME_STEP: step_bias,
            HORIZON_CUT: value * share_after_cut,
            ROUTES: outlier_bar(fine) + value * self._share_lost_since_the_pilots(sizes.until, chance),
            UNSTEERED: value if may_miss_a_route else 0.0,
            NOT_MET: 0.0,
        }

    def _plan(self, sizes: Sizes) -> StagePlan:
        """Returns the plan of replicas at these sizes. Their noise is independent, and has no Sobol points."""
        task = self.task
        path_plan = plan_simulation(task, sizes)
        bounds = np.rint(np.linspace(0, path_plan.pairs, _stage_count(task, sizes) + 1)).astype(int)
        stops = np.unique(bounds)[1:]
        simulation = path_plan.simulation._replace(noise=NoiseSource(task.key), save_pairs=np.zeros(0, np.int32))
        levels = _level_count(task.problem)
        return StagePlan(simulation, self.scheme, task.starts[0], stops, paths_in_a_replica(task), levels)

    def _new_replicas(
        self, plan: StagePlan, steering: Steering, count: int, *, is_pilot: bool = False
    ) -> Iterator[Replica]:
        """Returns so many replicas, each with noise that no other has had. They are run as they are read."""
        numbers = range(self._replicas_run, self._replicas_run + count)
        self._replicas_run += len(numbers)
        return in_threads(partial(run_replica, plan, steering, is_pilot=is_pilot), numbers)

    def _explored(self, sizes: Sizes, most_rounds: int) -> list[Replica]:
        """Returns the exploring pilot runs at these sizes. It adds rounds of them until one meets the event."""
        pilots = self._exploring_pilots.setdefault(sizes.replace(paths=None), [])
        while not pilots or (len(pilots) < most_rounds * _PILOTS and not self._chance(pilots)):
            plan = self._plan(sizes)
            pilots += list(self._new_replicas(plan, self._pure_exploration(plan), _PILOTS, is_pilot=True))
            # A quantile can be estimated only once some path has a finite outcome.
            if any(len(pilot.found.outcomes[0]) for pilot in pilots):
                self._update_threshold(pilots)
        return pilots

    def _pure_exploration(self, plan: StagePlan) -> Steering:
        """Returns the steering under which every copy explores."""
        # These paths only show the number of features.
        at_start = start_paths(plan.simulation, self.event, plan.start, plan.paths, levels=1)
        importance = ImportanceFunction.constant(features=at_start.features.shape[1])
        return Steering(self.event, importance, exploring=np.asarray(1.0), least_chance=np.asarray(LEAST_CHANCE))

    def _learn(self, plan: StagePlan, explored: list[Replica]) -> tuple[Steering, Float[np.ndarray, " bin"]]:
        """Returns the steering and the knots of the final replicas, from these exploring pilot runs and steered ones.

        The second importance function learns from paths that the first has steered, and so where most paths will be.
        """
        first_steering = self._trained_steering(explored[-_PILOTS:], self._tail_chance or self._chance(explored))
        steered = list(self._new_replicas(plan, first_steering, _PILOTS, is_pilot=True))
        self._update_threshold(steered)

        # The chance is known if a quantile is sought. Otherwise the steered runs estimate it best, if they met the
        # event.
        chance = self._tail_chance or self._chance(steered) or self._chance(explored)
        # Some exploring runs stay in the data, so that routes which the first function missed are not forgotten.
        steering = self._trained_steering(explored[-_PILOTS // 2 :] + steered, chance)
        threshold = float(self.event.threshold)
        return steering, knots_of(
            [pilot.found for pilot in explored + steered], min(self._first_knot, threshold), threshold
        )

    def _trained_steering(self, pilots: list[Replica], chance: float) -> Steering:
        """Returns steering by the importance function that these pilot runs give, for an event of about this chance."""
        chance = max(chance, LEAST_CHANCE)
        transitions = [pilot.transitions for pilot in pilots]
        threshold = float(self.event.threshold)
        importance = learn_importance(transitions, threshold, min(chance, 1), leading_count(self.task.problem))
        return Steering(self.event, importance, np.asarray(_EXPLORING), np.asarray(_LEAST_EXPLORED * chance))

    def _update_threshold(self, pilots: list[Replica]) -> None:
        """If a quantile is sought, moves the threshold to just below these runs' estimate, in case that is an atom."""
        if self._tail_chance:
            quantile = upper_quantiles([pilot.found for pilot in pilots], np.array([self._tail_chance]))[0]
            self.event = self.event._replace(threshold=np.asarray(np.nextafter(quantile, -np.inf)))

    def _chance(self, replicas: list[Replica]) -> float:
        """Returns the mean of these replicas' estimates of the event's chance."""
        return float(np.mean([replica.found.chance_above(self.event.threshold) for replica in replicas]))

    def _chance_after_the_cut(self, sizes: Sizes, chance_by_stage: Float[np.ndarray, "replica stage"]) -> float:
        """Returns how much the chance may still change after the cut.

        Its changes over the last two windows of time are carried on as a geometric series. Each window is longer than
        the one before by the same factor, so this also holds for changes that fade as a power of the time.
        """
        if self.task.problem.horizon is not None:
            return 0.0
        times = self._plan(sizes).times
        window_ends = times[-1] / _WINDOW ** np.array([2, 1, 0])
        # The three times bound the two windows, so `changes` has the axes `(replica, window)`.
        changes = np.diff([np.interp(window_ends, times, chances) for chances in chance_by_stage])
        earlier, later = abs(changes.mean(0))
        # Resampling alone moves the chance of a return among the paths that go on, so that noise is taken off.
        last_changes = changes[:, 1]
        # The chance of an ending can only rise. For a return, a fall in any replica is the sign of such noise.
        if self.event.endings is None and last_changes.min() < 0:
            later = max(later - 2 * last_changes.std() / math.sqrt(len(changes)), 0)
        return float(later * geometric_tail(later, earlier))

    def _share_lost_since_the_pilots(self, until: float | None, chance: float) -> float:
        """Returns the exploring pilot runs' median chance over this final one if it is far larger, and otherwise 0.

        The importance function has then steered the paths away from a route that exploring had found.
        """
        pilot_chances = [
            pilot.found.chance_above(self.event.threshold)
            for sizes, pilots in self._exploring_pilots.items()
            if sizes.until == until
            for pilot in pilots
        ]
        median = np.median(pilot_chances)
        return float(divide(median, chance)) if median > _PILOT_EXCESS * chance else 0.0


def outlier_bar(values: Float[np.ndarray, " replica"]) -> float:
    """Returns twice what the largest replica adds to the mean, if it makes much of the variance, and otherwise 0.

    A rarer and larger replica may then not have come yet. The fewer the replicas, the larger is the share it must make.
    """
    count = len(values)
    mean = values.mean()
    squares = (values - mean) ** 2
    # The share is a rule of thumb. It is above 1 for up to six replicas, so that so few never count as having an
    # outlier.
    dominates = squares[values.argmax()] > squares.sum() * (0.4 + 4 / count)
    return 2 * (values.max() - mean) / count * dominates
