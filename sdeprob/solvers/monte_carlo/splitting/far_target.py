"""A target that is far out in the law of the return: when it needs splitting, and the law that its tail then makes."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import no_progress
from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import STANDARD_ERRORS, CVaR, Probability, Quantile
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.errors import SAMPLING
from sdeprob.solvers.monte_carlo.estimator import PathEstimator
from sdeprob.solvers.monte_carlo.splitting.estimator import FAR, MOST_STARTS, stacked_bars
from sdeprob.solvers.monte_carlo.splitting.event import RareEvent
from sdeprob.solvers.monte_carlo.splitting.search import BARS_IF_NOT_MET, Measurement, Search
from sdeprob.solvers.monte_carlo.steering.splicing import Tail, mean_and_error, with_tails
from sdeprob.solvers.monte_carlo.tail_histogram import TailCells, TailHistogram, smoothed_cells, spliced

_COMMON = 0.02  # a chance above which ordinary paths always serve
_FARTHEST = 1e-4  # a chance below which they never do
_LEAST_REPLACED = 0.005  # of the ordinary paths' law, that the measured tail replaces
_MOST_REPLACED = 0.9  # the same; between those limits it is four times the target's own share


def is_rare_target(plain: PathEstimator, splitting: bool | None, budget: float) -> bool:
    """Returns whether the task's target is too rare for ordinary paths. `splitting` is the user's own choice.

    By default it is if the target is far out and ordinary paths would need over a third of the budget.
    """
    task = plain.task
    target = task.target
    if not isinstance(target, Probability | Quantile | CVaR) or not task.problem.is_random:
        return False
    if splitting is not None:
        return splitting
    # A number of paths that the user gave is taken to ask for ordinary ones.
    if plain.fixed.paths:
        return False
    # Ordinary paths cannot serve here, even if splitting will then refuse the task and say why.
    # `_share` is the chance beyond a quantile or a CVaR. That of a `Probability` takes a trial run to find.
    if target._share < _FARTHEST:
        return True
    if len(task.starts) > MOST_STARTS or plain.unsupported():
        return False
    if isinstance(target, Probability):
        return _is_too_rare(plain, target, budget)
    return target._share < FAR and plain.forecast() > budget / 3


def _is_too_rare(plain: PathEstimator, target: Probability, budget: float) -> bool:
    """Returns whether a trial run shows that ordinary paths would need over a third of the budget for this chance."""
    task = plain.task
    trial = plain.first(budget / 8)
    solution = plain.run(trial, no_progress)
    if solution.failure:
        return False
    # The chance of one more path is added, so that an event which no path has met still has one.
    lesser_chance = target._scale(solution.law)  # of the event and of its complement
    rare_chance = lesser_chance + 1 / trial.paths
    value = target._of(solution.law) + 1 / trial.paths
    # If all paths fell on one side, the value goes back to 0 or 1, so that `rtol` is no share of the added chance.
    value = np.where(lesser_chance > 0, value, np.rint(value))
    # `allowed` is for three standard errors, which is what the user's `atol` or `rtol` bounds. `tol` bounds two of
    # them, as a share of the lesser chance, and so is multiplied by 3 / 2.
    allowed = task.bound.allowed(value, 0.0) if task.bound else 1.5 * task.tol * lesser_chance
    # Three standard errors are within what is allowed with 9 chance / allowed² paths. `allowed` may be 0, so the test
    # multiplies by it and does not divide.
    seconds_times_allowed_squared = STANDARD_ERRORS**2 * rare_chance * plain.seconds_afresh(trial) / trial.paths
    is_too_slow = seconds_times_allowed_squared > budget / 3 * allowed**2
    return bool(((rare_chance < _COMMON) & is_too_slow).any())


class FarTarget(NamedTuple):
    """The `RareTarget` of `evaluate_returns`. A lower tail is searched for as the upper one of the negated return."""

    statistic: Probability | Quantile | CVaR

    def search(self, task: Task, scheme: Scheme, ordinary: Solution, start: int) -> Search:
        """Returns the search for the tail that holds the statistic, from where the ordinary paths' law grows thin.

        `task` has this one start alone. `ordinary` has all the starts, and `start` is the index of this one there.

        The measured tail later replaces the share `replaced` of the ordinary law. If that share were much smaller, the
        two would be joined where few ordinary paths lie. If it were much larger, the replicas would have to give
        outcomes far short of the target, where their weights are noisy (see `smoothed_cells`).
        """
        statistic = self.statistic
        law = ordinary.law.map(itemgetter(start))
        if isinstance(statistic, Probability):
            # The search is for the rarer side of the level, whichever side was asked for. The other is its complement.
            is_upper = bool(law.sf(np.array([statistic._level]))[0] < 0.5)
            # The lower tail includes the level itself, so its threshold lies just short of that.
            threshold = statistic._level if is_upper else np.nextafter(-statistic._level, -np.inf)
            tail_chance = None
            replaced = _LEAST_REPLACED
        else:
            is_upper = statistic.tail == "upper" if isinstance(statistic, CVaR) else statistic.u > 0.5
            threshold = np.inf  # the search finds it
            tail_chance = statistic._share
            # The factor of 4 is a rule of thumb, which puts the quantile well inside the measured tail.
            replaced = max(_LEAST_REPLACED, min(4 * tail_chance, _MOST_REPLACED))
        law_of_outcome = law if is_upper else law.negated()
        # Knots are the edges of the measured tail's bins (`tail_histogram.py`). The first is this outcome, unless the
        # threshold is lower, in which case `Search` begins them at the threshold.
        first_knot = float(law_of_outcome.quantile(np.array([1 - replaced]))[0])
        event = RareEvent(sign=np.asarray(1.0 if is_upper else -1.0), threshold=np.asarray(threshold))
        return Search(task, scheme, event, first_knot, tail_chance)

    def solution(self, task: Task, ordinary: Solution, measurements: list[Measurement]) -> Solution:
        """Returns the ordinary paths' solution with the measured tails spliced on, and with the target's own bars."""
        tails = []
        bars = []
        for start, measurement in enumerate(measurements):
            its_tails, its_bars = self._tails_and_bars(ordinary.law.map(itemgetter(start)), measurement)
            tails.append(its_tails)
            bars.append(its_bars)
        target_bars = stacked_bars(bars)
        # `for_target` puts the target's bars in the place of these errors.
        errors = {SAMPLING: 0 * target_bars[SAMPLING]}
        return with_tails(ordinary, tails)._replace(errors=errors, target_errors=target_bars, details=None)

    def _tails_and_bars(
        self, ordinary_law: QuantileFunction, measurement: Measurement
    ) -> tuple[list[Tail], dict[ErrorSource, float]]:
        """Returns the tail that was measured from one start, if any was, and the target's bars."""
        statistic = self.statistic
        search, sizes, tail, knots = measurement
        if tail is None or knots is None:
            return [], dict(BARS_IF_NOT_MET)
        # Here, laws are those of the outcome, whose upper tail is the one that was measured.
        is_upper = search.event.sign > 0
        body = ordinary_law if is_upper else ordinary_law.negated()

        # Only the cells below the knot with this index may be smoothed, so the target keeps its measured value.
        def cells_up_to(target_knot: int) -> TailCells:
            return smoothed_cells(body, tail, knots, max(target_knot, 0))

        if isinstance(statistic, Probability):
            threshold = float(search.event.threshold)
            cells = cells_up_to((knots < threshold).sum())
            chances, _ = tail.beyond(knots, threshold)
            bars = search.bars(sizes, tail, chances, chances)
        else:
            share = statistic._share
            # The target's knot is the last with a chance well above the target's, so smoothing stops short of it. These
            # chances run from the last knot to the first, which does not change the count.
            chances_above_knots = tail.masses[:, 0, ::-1].mean(0).cumsum()
            cells = cells_up_to((chances_above_knots > 1.5 * share).sum() - 1)
            law = spliced(body, knots[0], *cells)
            quantile = float(law.quantile(np.array([1 - share]))[0])
            # The threshold lies just below the quantile, so that an atom there counts as part of the tail.
            chances, excess = tail.beyond(knots, np.nextafter(quantile, -np.inf))
            if isinstance(statistic, CVaR):
                # A CVaR is the quantile, plus the expected excess over it divided by the share.
                bars = search.bars(sizes, tail, excess / share, chances)
            else:
                chance_bars = search.bars(sizes, tail, chances, chances)
                bars = _quantile_bars(law, share, quantile, chances[:, 0].mean(), chance_bars)
        return [_with_bars(1 if is_upper else -1, cells, tail, knots)], bars


def _with_bars(sign: int, cells: TailCells, histogram: TailHistogram, knots: np.ndarray) -> Tail:
    """Returns the tail that has these cells, with the errors that the replicas show at each knot.

    Where the cells were interpolated, their distance from what was measured counts as a bias.
    """
    above = histogram.masses[..., ::-1].cumsum(-1)[..., ::-1]  # the axes are `(replica, level, knot)`
    measured, noise = mean_and_error(above[:, 0])
    of_cells = np.r_[cells.masses[::-1].cumsum()[::-1], 0][np.searchsorted(cells.high, knots, "right")]
    bias = np.abs(of_cells - measured) + np.abs(above[:, -1].mean(0) - measured)
    return Tail(sign, knots[0], cells, of_cells, noise, bias)


def _quantile_bars(
    law: QuantileFunction, share: float, quantile: float, chance: float, chance_bars: dict[ErrorSource, float]
) -> dict[ErrorSource, float]:
    """Returns the bars of the quantile that has this share of the law above it, from those of the measured chance.

    Together they are how far the quantile moves when the share changes by the chance's relative bar, either way.
    """
    # With a chance of 0 the bars are `BARS_IF_NOT_MET`, which hold in any unit.
    if not chance:
        return chance_bars
    relative_bar = sum(chance_bars.values()) / chance
    # The floor keeps the smaller share positive if the bar is as large as the chance itself.
    shares = np.clip(share * np.array([1 + relative_bar, max(1 - relative_bar, 0.1)]), 0, 1)
    move = np.abs(law.quantile(1 - shares) - quantile).max()
    # Each source gets the same part of the move as it has of the chance's bar.
    return {source: float(move * divide(bar / chance, relative_bar)) for source, bar in chance_bars.items()}
