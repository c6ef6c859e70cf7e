"""The rare event from one start: exploring, learning where it comes from, and then measuring it."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import OnProgress
from sdeprob._runtime.threads import in_threads
from sdeprob.accuracy.error_rules import bias_and_chance, geometric_tail, richardson_factor
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import ErrorSource, Task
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
from sdeprob.solvers.monte_carlo.splitting.event import RareEvent, leading
from sdeprob.solvers.monte_carlo.splitting.importance import Importance, learned
from sdeprob.solvers.monte_carlo.splitting.replicas import Replica, StagePlan, replica
from sdeprob.solvers.monte_carlo.splitting.stages import Steering, started
from sdeprob.solvers.monte_carlo.splitting.tails import Tail, knots_of, weighted_levels

ROUTES = ErrorSource(
    "missed routes",
    "paths",
    "A few replicas disagree with the rest, so the run may have missed a route to the event. Raise budget.",
)
LEAST_CHANCE = 1e-13  # below which the chance of exceeding is lost in the rounding of 1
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
FEWEST_REPLICAS = 16
FEWEST_STAGES = 48
MOST_STAGES = 192
# replicas in each round before the measurement, and rounds that may explore
_SCOUTS = 4
_TRIES = 4
_EXPLORING = 0.1  # the share of the copies, once there is an importance function
_WINDOW = 1.5  # the ratio of the times between which the fading of a cut is measured


def paths_in_a_replica(task: Task) -> int:
    """Paths with jumps are long, and a tilt makes each worth many."""
    return min(chunk_size(task.problem), 512 if task.problem.jumps else 2048)


def stage_count(task: Task, sizes: Sizes) -> int:
    """A state must not forget where it was within one."""
    wanted = 2 * rates_at(task.problem, task.starts).drift * span_of(task.problem, sizes.until)
    return min(int(np.clip(wanted, FEWEST_STAGES, MOST_STAGES)), max(sizes.steps // 2, 1))


def seconds_of_a_path(task: Task, sizes: Sizes, scheme: Scheme) -> float:
    problem = task.problem
    levels = 2 - has_exact_steps(task.problem)
    jumps = rates_at(problem, task.starts).jumps * span_of(problem, sizes.until)
    guiding = 1e-7 * (4 + 0.1 * min(problem.dimension, 64) + 40 * len(problem.jumps))
    stepping = 2 * sizes.steps * step_seconds(problem, scheme) + 1e-7 * (2 * levels - 1) * jumps
    return stage_count(task, sizes) * guiding + stepping


def _has_unsteered_draws(problem: FullProblem) -> bool:
    has_random_payment = any(payment.is_random for payment in problem.payments)
    is_uncertain = bool(problem.priors) or problem.start is not None
    return is_uncertain or has_random_payment or not all(map(is_steered, problem.jumps))


class Measurement(NamedTuple):
    """The replicas of one search at some sizes. It has no tail and no knots if no path has met the event."""

    search: "Search"
    sizes: Sizes
    tail: Tail | None = None
    knots: np.ndarray | None = None


class Search:
    """For a far quantile the level is not known, and `share` is the chance beyond it."""

    def __init__(self, task: Task, scheme: Scheme, event: RareEvent, share: float | None, first: float):
        self.task = task
        self.scheme = scheme
        self.event = event
        self._share = share
        self._first = first
        self._explored: dict[Sizes, list[Replica]] = {}
        self._guided: dict[float | None, tuple[Steering, np.ndarray]] = {}
        self._tails: dict[Sizes, list[Tail]] = {}
        self._drawn = 0

    def explore(self, sizes: Sizes, rounds: int = 1) -> tuple[float, float]:
        """The chance that it finds, and how much more may come after the cut."""
        found = self._explored.setdefault(sizes.replace(paths=None), [])
        while not found or (len(found) < rounds * _SCOUTS and not self._chance(found)):
            course = self._course(sizes)
            found += self._replicas(course, self._unguided(course), _SCOUTS, lambda one: one, records=True)
            if self._share and sum(len(one.outcomes[0]) for one in found):
                self._aim_at_the_quantile(found)
        so_far = np.array([one.so_far for one in found])
        return self._chance(found), self._cut(sizes, so_far)

    def measure(self, sizes: Sizes, report: OnProgress) -> Measurement:
        """Runs replicas until there are as many as the sizes ask for, with those of earlier calls."""
        course = self._course(sizes)
        own = sizes.replace(paths=None)
        if sizes.until not in self._guided:
            if not self.explore(sizes, _TRIES)[0]:
                return Measurement(self, sizes)
            self._guided[sizes.until] = self._learn(course, self._explored[own])
        (guide, knots) = self._guided[sizes.until]
        tails = self._tails.setdefault(own, [])
        count = max(sizes.paths // course.paths, 2) - len(tails)

        def counted(one: Replica) -> Tail:
            report(1 / count)
            return Tail.of(one, knots)

        tails += self._replicas(course, guide, count, counted)
        return Measurement(self, sizes, Tail(*map(np.array, zip(*tails, strict=True))), knots)

    def bars(self, sizes: Sizes, tail: Tail, values: np.ndarray, chances: np.ndarray) -> dict[ErrorSource, float]:
        """Returns the error bars of the mean of `values[replica, level]`, given the chances of the same event."""
        count = len(values)
        fine = values[:, 0]
        chance = chances[:, 0].mean()
        if not chance:
            return dict(BARS_IF_NOT_MET)
        value = fine.mean()
        noise = fine.std(ddof=1) / math.sqrt(count) * (1 + 3 / count)
        change = (values[:, -1] - fine) * richardson_factor(2 if has_order_two(self.task.problem) else 1)
        stepping, by_chance = bias_and_chance(change.mean(), change.std(ddof=1) / math.sqrt(count))
        # Where one replica makes most of the variance, a rarer and larger one may not have come.
        squares = (fine - value) ** 2
        lopsided = 2 * (fine.max() - value) / count * (squares[fine.argmax()] > squares.sum() * (0.4 + 4 / count))
        explored = [
            self._chance([one]) for own, found in self._explored.items() if own.until == sizes.until for one in found
        ]
        unexplained = divide(np.median(explored), chance) if np.median(explored) > 4 * chance else 0.0
        standard_errors = 3 if self.task.bound else 2
        # Draws that cannot be steered matter only if ordinary paths, as many as these, would not have met the event.
        may_miss_a_route = _has_unsteered_draws(self.task.problem) and chance * sizes.paths < 10
        return {
            SAMPLING: by_chance + standard_errors * noise,
            TIME_STEP: stepping,
            HORIZON_CUT: value * float(divide(self._cut(sizes, tail.so_far), chance)),
            ROUTES: lopsided + value * float(unexplained),
            UNSTEERED: value if may_miss_a_route else 0.0,
            NOT_MET: 0.0,
        }

    def _learn(self, course: StagePlan, explored: list[Replica]) -> tuple[Steering, np.ndarray]:
        """The second round learns from paths that the first has guided, and so where most paths will be."""
        guide = self._unguided(course)
        found = explored[-_SCOUTS:]
        for seen in (explored, None):
            chance = max(self._share or self._chance(seen or found) or self._chance(explored), LEAST_CHANCE)
            records = [one.transitions for one in (found if seen else explored[-_SCOUTS // 2 :] + found)]
            importance = learned(records, float(self.event.level), min(chance, 1), leading(self.task.problem))
            guide = Steering(self.event, importance, np.asarray(_EXPLORING), np.asarray(1e-3 * chance))
            if seen:
                found = self._replicas(course, guide, _SCOUTS, lambda one: one, records=True)
                if self._share:
                    self._aim_at_the_quantile(found)
        return guide, knots_of(explored + found, min(self._first, float(self.event.level)), float(self.event.level))

    def _aim_at_the_quantile(self, found: list[Replica]) -> None:
        """Just below it, in case it is an atom."""
        level = weighted_levels(found, np.array([self._share]))[0]
        self.event = self.event._replace(level=np.asarray(np.nextafter(level, -np.inf)))

    def _chance(self, found: list[Replica]) -> float:
        return float(np.mean([one.weights[0] @ (one.outcomes[0] > self.event.level) for one in found]))

    def _cut(self, sizes: Sizes, so_far: np.ndarray) -> float:
        """The changes over the last two windows of time, carried on as a geometric series, which bounds a power's."""
        if self.task.problem.horizon is not None:
            return 0.0
        times = self._course(sizes).times
        at = np.array([np.interp(times[-1] / _WINDOW ** np.array([2, 1, 0]), times, one) for one in so_far])
        changes = np.diff(at)
        earlier, later = abs(changes.mean(0))
        if self.event.endings is None:  # resampling alone moves the chance among the paths that go on
            later = max(later - 2 * changes[:, 1].std() / math.sqrt(len(at)), 0) if changes[:, 1].min() < 0 else later
        return float(later * geometric_tail(later, earlier))

    def _course(self, sizes: Sizes) -> StagePlan:
        task = self.task
        plan = plan_simulation(self.task, sizes)
        stops = np.unique(np.rint(np.linspace(0, plan.pairs, stage_count(task, sizes) + 1)).astype(int))[1:]
        simulation = plan.simulation._replace(noise=NoiseSource(task.key), save_pairs=np.zeros(0, np.int32))
        levels = 2 - has_exact_steps(task.problem)
        return StagePlan(simulation, self.scheme, task.starts[0], stops, paths_in_a_replica(task), levels)

    def _unguided(self, course: StagePlan) -> Steering:
        feature_count = started(course.simulation, self.event, course.start, course.paths, 1).features.shape[1] - 1
        return Steering(self.event, Importance.blank(feature_count), np.asarray(1.0), np.asarray(LEAST_CHANCE))

    def _replicas(
        self, course: StagePlan, guide: Steering, count: int, kept: Callable, *, records: bool = False
    ) -> list:
        numbers = range(self._drawn, self._drawn + count)
        self._drawn = self._drawn + max(count, 0)
        return list(map(kept, in_threads(partial(replica, course, guide, records=records), numbers)))
