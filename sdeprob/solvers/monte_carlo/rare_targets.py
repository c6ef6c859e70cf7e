"""A rare target by steered paths, which begin from the likeliest routes to it and can choose any random input.

That serves where the event has a few routes that are fixed in time. Where a path may take very long over it, as in
perpetual ruin, no fixed shift of the normals does, and `splitting/` takes the target instead.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import divide
from sdeprob.accuracy.sizes import resized
from sdeprob.accuracy.solution import ErrorSource, Exits, Solution, Task
from sdeprob.accuracy.solving import Outcome, missed_tolerance
from sdeprob.laws.quantiles import QuantileFunction, concatenated
from sdeprob.laws.statistics import STANDARD_ERRORS, CVaR, Probability, Quantile
from sdeprob.laws.targets import Bound
from sdeprob.solvers.monte_carlo.errors import SAMPLING
from sdeprob.solvers.monte_carlo.estimator import PathEstimator
from sdeprob.solvers.monte_carlo.splitting.endings import with_a_rare_ending, with_column
from sdeprob.solvers.monte_carlo.splitting.estimator import MOST_STARTS, ordinary_paths
from sdeprob.solvers.monte_carlo.steering.outcomes import tail_of_returns
from sdeprob.solvers.monte_carlo.steering.paths import PathEnds
from sdeprob.solvers.monte_carlo.steering.sampler import Accuracy, TailSampler, WeightedPaths
from sdeprob.solvers.monte_carlo.steering.splicing import Tail, bars_of, law_with, measured_tail, with_tails

_ELITE = 0.1  # of the paths, to which the mixture is fitted while too few reach the event
_FEWEST_HITS = 0.02  # of the paths, from which it is fitted to those that do
_LADDER_SHARE = 0.25  # which is large, so that the tail is known all the way from the body to the target
_SAMPLING_SHARE = 0.7  # of the budget
_AFFORDABLE_SHARE = 0.4  # of the budget, that the first paths must promise to need at most
_AIM = 0.9  # of the bar that is allowed
_FEWEST_ENDINGS = 16  # of the ordinary paths, below which an ending is measured although it is no target
_RARE_ENDING_RTOL = 0.1  # for the chance of such an ending
_BEFORE_ANY_TIME = -1.0  # which the time of every ending passes


@dataclasses.dataclass(eq=False)
class _Event:
    """This `Goal` is that a path's outcome is above a threshold.

    Attributes:
        sign: The factor of the return in the outcome.
        share: For a quantile or a CVaR, the chance beyond it. The threshold then follows the latest estimate.
        weighs_excess: Whether an outcome counts for more the further beyond the threshold it is, as in a CVaR.
        endings: If given, the outcome is the time of one of these absorbers, where -1 is the horizon.
    """

    sign: int
    threshold: float
    share: float | None = None
    weighs_excess: bool = False
    endings: list[int] | None = None
    ladder_share: float = _LADDER_SHARE

    def __post_init__(self) -> None:
        self._mean_excess = np.inf

    @property
    def is_fixed(self) -> bool:
        return self.share is None

    def outcomes(self, ends: PathEnds) -> Float[np.ndarray, " path"]:
        if self.endings is None:
            return np.where(np.isfinite(ends.value), self.sign * ends.value, -np.inf)
        return np.where(np.isin(np.maximum(ends.ending, -1), self.endings), ends.elapsed, -np.inf)

    def effects(self, ends: PathEnds) -> Float[np.ndarray, " path"]:
        excess = self.outcomes(ends) - self.threshold
        return (excess > 0) * (1 + np.maximum(excess, 0) / self._mean_excess)

    def stages(self, ends: PathEnds, weights: Float[np.ndarray, " path"]) -> tuple[np.ndarray, bool]:
        outcomes = self.outcomes(ends)
        if self.share is not None:
            self.threshold = _just_below_the_quantile(outcomes, weights, self.share)
        is_hit = outcomes > self.threshold
        if self.weighs_excess and is_hit.any():
            self._mean_excess = np.average(outcomes[is_hit] - self.threshold, weights=weights[is_hit]) or np.inf
        is_elite = outcomes > np.quantile(outcomes, 1 - _ELITE, method="lower")
        if is_hit.mean() > _FEWEST_HITS or not is_elite.any() or self.endings is not None:
            return self.effects(ends), True
        return 1.0 * is_elite, False


def _just_below_the_quantile(outcomes: np.ndarray, weights: np.ndarray, chance: float) -> float:
    """Returns a threshold that weighted paths pass with this chance. An atom at the quantile lies above it."""
    from_the_top = np.argsort(-outcomes)
    rank = int(np.searchsorted(weights[from_the_top].cumsum(), chance * len(weights)))
    return float(np.nextafter(outcomes[from_the_top[min(rank, len(weights) - 1)]], -np.inf))


def steered_target(plain: PathEstimator, budget: float, column: int | None = None) -> Outcome | None:
    """Returns the outcome for the task's rare target, or `None` if splitting is likely to do better.

    Args:
        column: For `exit_times`, the place in `Exits` of the ending that is the target.
    """
    task = plain.task
    problem = task.problem
    can_split = problem.moves_at_random
    if len(task.starts) > MOST_STARTS or plain.unsupported() or (can_split and problem.is_open_ended):
        return None
    ordinary = ordinary_paths(plain, budget / 8)
    rare = plain.rare_outcomes(ordinary.sizes.until, budget)
    samplers = []
    judges = []
    for start in range(len(task.starts)):
        event = _event(task, ordinary.solution.law.map(itemgetter(start)), column)
        is_known = event.share is None and event.endings is None
        search = rare.search(start, (event.sign * event.threshold, event.sign) if is_known else None)
        if can_split and not search.paths.steered.inputs.is_whole:
            return None
        sampler = TailSampler(search, event, rare.rng(start)).fit()
        judge = partial(_accuracy, task, ordinary.solution, start, event)
        if can_split and not _is_promising(sampler, judge, budget / len(task.starts)):
            return None
        samplers.append(sampler)
        judges.append(judge)

    share = _SAMPLING_SHARE * budget / len(samplers)
    measured = [
        sampler.measure(judge, share) if sampler.has_routes else Accuracy(np.inf, 0.0)
        for sampler, judge in zip(samplers, judges, strict=True)
    ]
    solution = _solution(task, ordinary.solution, samplers, measured, column)
    solver = resized(plain.given, {"steps": plain.fixed.steps})
    warning = (
        None if (solution.error <= task.tol).all() else missed_tolerance(task, solver, solution, _advice(solution))
    )
    return Outcome(task, solver, ordinary.sizes, solution, rare.seconds, warning)


def with_rare_endings(plain: PathEstimator, outcome: Outcome, budget: float) -> Exits:
    """Returns the exits of ordinary paths, with each ending that too few of them met measured by steered paths.

    An ending that those cannot measure either keeps the chance and the bar that the ordinary paths give it.
    """
    exits = outcome.solution.exits
    assert exits is not None
    task = plain.task._replace(bound=Bound(0.0, _RARE_ENDING_RTOL))
    rare = plain.rare_outcomes(outcome.sizes.until, budget)
    is_rare = exits.counts < _FEWEST_ENDINGS
    share = _SAMPLING_SHARE * budget / max(is_rare.sum(), 1)
    for column in np.flatnonzero(is_rare.any(0)).tolist():
        chances = exits.chances[:, column].copy()
        bars = exits.bars[:, column].copy()
        law_errors = exits.errors[:, column].copy()
        laws = [exits.laws.map(itemgetter(np.s_[start : start + 1, column])) for start in range(len(chances))]
        for start in np.flatnonzero(is_rare[:, column]).tolist():
            if rare.seconds > budget:
                break
            event = _event(task, laws[start], column)
            sampler = rare.sampler(start, event).fit()
            if not sampler.has_routes or sampler.doubt:
                continue
            tail = sampler.measure(partial(_accuracy, task, outcome.solution, start, event), share).value
            if isinstance(tail, Tail) and not sampler.doubt and _bar_of_the_chance(tail) < bars[start]:
                chances[start] = tail.chances[0]
                bars[start] = _bar_of_the_chance(tail)
                laws[start] = _law_of_the_time(tail)
                law_errors[start] = _error_of_the_time(tail)
        if (bars < exits.bars[:, column]).any():
            exits = with_column(exits, column, chances, bars, concatenated(laws), law_errors)
    return exits


def _event(task: Task, law: QuantileFunction, column: int | None) -> _Event:
    """Returns the event that decides the target, for a start whose ordinary paths give this law."""
    problem = task.problem
    target = task.target
    if column is not None:
        columns = [problem.endings.index(absorber.name) for absorber in problem.absorbers]
        absorbers = [index for index, own in enumerate(columns) if own == column]
        return _Event(1, _BEFORE_ANY_TIME, endings=absorbers or [-1], ladder_share=0.1)
    if isinstance(target, Probability):
        # The event is the rarer side of the level. The lower one includes the level itself.
        if law.sf(np.array([target._level]))[0] < 0.5:
            return _Event(1, target._level)
        return _Event(-1, float(np.nextafter(-target._level, -np.inf)))
    assert isinstance(target, Quantile | CVaR)
    is_upper = target.tail == "upper" if isinstance(target, CVaR) else target.u > 0.5
    return _Event(1 if is_upper else -1, np.inf, target._share, weighs_excess=isinstance(target, CVaR))


def _is_promising(sampler: TailSampler, judge: Callable[[WeightedPaths], Accuracy], budget: float) -> bool:
    if not sampler.has_routes or sampler.doubt:
        return False
    return sampler.seconds_for(judge(sampler.first_paths()).noise) < _AFFORDABLE_SHARE * budget


def _accuracy(task: Task, ordinary: Solution, start: int, event: _Event, paths: WeightedPaths) -> Accuracy:
    """Returns the tail that these paths give from one start, and the target's bar over what is allowed."""
    if event.endings is not None:
        assert task.bound is not None
        fine, coarse = event.outcomes(paths.fine), event.outcomes(paths.coarse)
        tail = measured_tail(task.problem, paths, [fine, coarse, fine], 1, _BEFORE_ANY_TIME, 1, _BEFORE_ANY_TIME)
        if tail is None:
            return Accuracy(np.inf, 0.0)
        allowed = _AIM * float(task.bound.allowed(tail.chances[0], 0.0))
        return Accuracy(STANDARD_ERRORS * tail.noise[0] / allowed, tail.bias[0] / allowed, tail)

    target = task.target
    assert target is not None and ordinary.sample is not None
    body = ordinary.law.map(itemgetter(start))
    threshold = event.threshold
    if event.share is not None:  # the tail must begin well short of a quantile, whose place is only estimated
        threshold = min(_just_below_the_quantile(event.outcomes(paths.fine), paths.weights, 4 * event.share), threshold)
    tail = tail_of_returns(task.problem, paths, body, event.sign, ordinary.sample.count, threshold)
    if tail is None or not (event.outcomes(paths.fine) > event.threshold).any():
        return Accuracy(np.inf, 0.0)
    law = law_with(body, [tail])
    whole = target._tail_bar(law, bars_of(law, [tail]))
    bias = target._tail_bar(law, bars_of(law, [tail], noise=0))
    allowed = _AIM * float(task.bound.allowed(target._of(law), whole) if task.bound else task.tol * target._scale(law))
    return Accuracy(float(divide(max(whole - bias, 0), allowed)), float(divide(bias, allowed)), tail)


_NOT_MET = ErrorSource("no path met it", advice="The event may be impossible, or rarer than 1e-15.")


def _solution(
    task: Task, ordinary: Solution, samplers: list[TailSampler], measured: list[Accuracy], column: int | None
) -> Solution:
    """Returns the ordinary paths' solution with the measured tails, and with the errors of the target."""
    tails: list[Tail | None] = [accuracy.value for accuracy in measured]  # type: ignore[misc]
    is_unmet = np.array([tail is None for tail in tails])
    steered = ErrorSource("steered paths", "", "Raise budget or tol.")
    unmeasured = {_NOT_MET: np.where(is_unmet, np.inf, 0.0)}
    if doubts := [sampler for sampler in samplers if sampler.doubt]:
        source = ErrorSource("missed routes", "", f"The event comes through {doubts[0].place}. {doubts[0].doubt}")
        unmeasured[source] = np.array([np.inf if sampler.doubt else 0.0 for sampler in samplers])

    if column is None:
        assert task.target is not None
        solution = with_tails(ordinary, [[] if tail is None else [tail] for tail in tails])
        assert solution.sample is not None and solution.sample.tails is not None
        bars = {steered: task.target._tail_bar(solution.law, solution.sample.tails)} | unmeasured
        # The ordinary paths' own errors do not reach the target.
        solution = solution._replace(errors={SAMPLING: np.zeros(len(tails))}, target_errors=bars, details=None)
        return solution.for_target(task)

    chances = np.array([0.0 if tail is None else tail.chances[0] for tail in tails])
    of_chances = np.array([0.0 if tail is None else _bar_of_the_chance(tail) for tail in tails])
    laws = concatenated([_law_of_the_time(tail) for tail in tails])
    law_errors = np.array([0.0 if tail is None else _error_of_the_time(tail) for tail in tails])
    return with_a_rare_ending(task, ordinary, column, chances, {steered: of_chances, **unmeasured}, laws, law_errors)


def _bar_of_the_chance(tail: Tail) -> float:
    return float(STANDARD_ERRORS * tail.noise[0] + tail.bias[0])


def _law_of_the_time(tail: Tail | None) -> QuantileFunction:
    """Returns the law of an ending's time given that it happens, as a batch of one. If it never did, that is 0."""
    masses, low, high = (np.ones(1), np.zeros(1), np.zeros(1)) if tail is None else tail.cells
    totals = np.r_[0, masses.cumsum()]
    return QuantileFunction(totals[None] / totals[-1], low[None], high[None])


def _error_of_the_time(tail: Tail) -> float:
    """Returns the error of that law, over its scale. The relative errors of the chances stand in for it."""
    return float(2 * (tail.noise + tail.bias).max() / tail.chances[0])


def _advice(solution: Solution) -> str:
    return str(max(solution.errors, key=solution.worst).advice)
