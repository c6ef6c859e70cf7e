"""A target that is far out in the law of the return: when it needs splitting, and the law that its tail then makes."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import no_progress
from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.laws.quantiles import QuantileFunction, concatenated
from sdeprob.laws.statistics import CVaR, Probability, Quantile
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.errors import SAMPLING
from sdeprob.solvers.monte_carlo.estimator import PathEstimator
from sdeprob.solvers.monte_carlo.splitting.estimator import FAR, MOST_STARTS, stacked
from sdeprob.solvers.monte_carlo.splitting.event import RareEvent
from sdeprob.solvers.monte_carlo.splitting.search import BARS_IF_NOT_MET, Measurement, Search
from sdeprob.solvers.monte_carlo.splitting.tails import bridged, spliced

_COMMON = 0.02  # a chance above which ordinary paths always serve
_FARTHEST = 1e-4  # a chance below which they never do
_SPLICED = 0.005  # the share of the ordinary paths' law that the tail replaces


def needs_splitting(plain: PathEstimator, splitting: bool | None, budget: float) -> bool:
    """Tells whether ordinary paths would be too many for the task's target. `splitting` is the user's own choice."""
    task = plain.task
    target = task.target
    if not isinstance(target, Probability | Quantile | CVaR):
        return False
    if splitting is False or not task.problem.moves_at_random or (plain.fixed.paths and not splitting):
        return False
    if splitting or target._share < _FARTHEST:
        return True
    if len(task.starts) > MOST_STARTS or plain.unsupported():
        return False
    if not isinstance(target, Probability):
        return target._share < FAR and plain.forecast() > budget / 3
    trial = plain.first(budget / 8)
    solution = plain.run(trial, no_progress)
    if solution.failure:
        return False
    # A chance that no path has met counts as that of one path.
    scale = target._scale(solution.law)
    chance = scale + 1 / trial.paths
    value = target._of(solution.law) + 1 / trial.paths
    value = np.where(scale > 0, value, np.rint(value))
    allowed = task.bound.allowed(value, 0.0) if task.bound else 1.5 * task.tol * scale
    # Three standard errors are within what is allowed with 9 chance / allowed² paths.
    is_too_slow = 9 * chance * plain.seconds_afresh(trial) / trial.paths > budget / 3 * allowed**2
    return bool(((chance < _COMMON) & is_too_slow).any())


class FarTarget(NamedTuple):
    """The `RareTarget` of `evaluate_returns`. A lower tail is searched for as the upper one of the negated return."""

    statistic: Probability | Quantile | CVaR

    def search(self, task: Task, scheme: Scheme, ordinary: Solution, start: int) -> Search:
        statistic = self.statistic
        law = ordinary.law.map(itemgetter(start))
        share = None
        if isinstance(statistic, Probability):
            is_upper = law.sf(np.array([statistic._level]))[0] < 0.5
            level = statistic._level if is_upper else np.nextafter(-statistic._level, -np.inf)
        else:
            is_upper = statistic.tail == "upper" if isinstance(statistic, CVaR) else statistic.u > 0.5
            level = np.inf  # the search finds it
            share = statistic._share
        replaced = max(_SPLICED, min(4 * (share or 0), 0.9))
        first_knot = (law if is_upper else law.negated()).quantile(np.array([1 - replaced]))[0]
        event = RareEvent(np.asarray(1.0 if is_upper else -1.0), np.asarray(level))
        return Search(task, scheme, event, share, first_knot)

    def solution(self, task: Task, ordinary: Solution, measurements: list[Measurement]) -> Solution:
        laws = []
        bars = []
        for start, measurement in enumerate(measurements):
            law, own_bars = self._law_and_bars(ordinary.law.map(itemgetter(start)), measurement)
            laws.append(law.map(lambda array: array[None]))
            bars.append(own_bars)
        law = concatenated(laws)
        errors = stacked(bars)
        # The ordinary paths' biases belong to their own cells.
        middles = law.edges[:, :-1] + law.mass / 2
        rows = zip(ordinary.law.edges, middles, strict=True)
        cells = np.array([np.searchsorted(edges[1:-1], levels) for edges, levels in rows])
        shifts = {source: np.take_along_axis(shift, cells[:, None], -1) for source, shift in ordinary.shifts().items()}
        return Solution(
            law,
            {SAMPLING: 0 * errors[SAMPLING]},
            lambda: shifts,
            sample=ordinary.sample,
            by_draw=ordinary.by_draw,
            parts=ordinary.parts,
            unfinished=ordinary.unfinished,
            of_the_target=errors,
        )

    def _law_and_bars(
        self, body: QuantileFunction, measurement: Measurement
    ) -> tuple[QuantileFunction, dict[ErrorSource, float]]:
        """Returns the ordinary paths' law from one start with the measured tail in place of its own, and the bars."""
        statistic = self.statistic
        search, sizes, tail, knots = measurement
        if tail is None or knots is None:
            return body, dict(BARS_IF_NOT_MET)
        share = statistic._share
        is_upper = search.event.sign > 0
        body = body if is_upper else body.negated()
        if isinstance(statistic, Probability):
            target_knot = (knots < search.event.level).sum()
        else:
            chances_beyond = tail.masses[:, 0, ::-1].mean(0).cumsum()
            target_knot = (chances_beyond > 1.5 * share).sum() - 1
        law = spliced(body, knots[0], *bridged(body, tail, knots, max(target_knot, 0)))
        if isinstance(statistic, Probability):
            level = float(search.event.level)
            chances, excess = tail.beyond(knots, level)
        else:
            level = law.quantile(np.array([1 - share]))[0]
            chances, excess = tail.beyond(knots, np.nextafter(level, -np.inf))
        chance = chances[:, 0].mean()
        bars = search.bars(sizes, tail, excess / share if isinstance(statistic, CVaR) else chances, chances)
        if isinstance(statistic, Quantile) and chance:
            # The bars are those of the chance. The quantile's is how far it moves when the chance does by so much.
            doubt = sum(bars.values()) / chance
            shares = np.clip(share * np.array([1 + doubt, max(1 - doubt, 0.1)]), 0, 1)
            moved = abs(law.quantile(1 - shares) - level).max()
            bars = {source: float(moved * divide(bar / chance, doubt)) for source, bar in bars.items()}
        return law if is_upper else law.negated(), bars
