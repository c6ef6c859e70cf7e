"""The chance of one ending, however rare, and the law of its time."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob.accuracy.solution import ErrorSource, Exits, Solution, Task
from sdeprob.laws.quantiles import QuantileFunction, concatenated, point_masses, relative, wasserstein
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.errors import SAMPLING
from sdeprob.solvers.monte_carlo.splitting.estimator import stacked
from sdeprob.solvers.monte_carlo.splitting.event import RareEvent
from sdeprob.solvers.monte_carlo.splitting.search import BARS_IF_NOT_MET, Measurement, Search
from sdeprob.solvers.monte_carlo.splitting.tails import Tail


class RareEnding(NamedTuple):
    """The `RareTarget` of `exit_times`. The other endings come from ordinary paths.

    Attributes:
        column: This ending's place in `Exits`.
    """

    column: int

    def search(self, task: Task, scheme: Scheme, ordinary: Solution, start: int) -> Search:
        problem = task.problem
        columns = [*(problem.endings.index(absorber.name) for absorber in problem.absorbers), len(problem.endings)]
        event = RareEvent(np.asarray(1.0), np.asarray(-1.0), np.array(columns) == self.column)
        return Search(task, scheme, event, None, -1.0)

    def solution(self, task: Task, ordinary: Solution, measurements: list[Measurement]) -> Solution:
        assert task.bound is not None and task.bound.rtol is not None and ordinary.exits is not None
        chances, bars_of_each, laws, errors = zip(*map(_from_one_start, measurements), strict=True)
        chance = np.array(chances)
        bars = stacked(list(bars_of_each))
        law = concatenated(laws)
        exits = self._joined(ordinary.exits, chance, np.sum([*bars.values()], 0), law, np.array(errors))
        unit = task.bound.rtol * chance / task.tol
        unit = np.where(unit > 0, unit, 1.0)
        return Solution(law, {source: bar / unit for source, bar in bars.items()}, error_unit=unit, exits=exits)

    def _joined(
        self, exits: Exits, chance: np.ndarray, bar: np.ndarray, law: QuantileFunction, error: np.ndarray
    ) -> Exits:
        """Returns the ordinary paths' exits with this ending's in its column. The other chances are scaled to fit."""
        is_rare = np.arange(exits.chances.shape[1]) == self.column
        rest = exits.chances * ~is_rare
        other_chances = divide(rest, rest.sum(-1, keepdims=True)) * np.maximum(1 - chance, 0)[:, None]
        other_bars = exits.bars + abs(other_chances - exits.chances)
        if len(is_rare) == 2:  # the one other ending is then known as well as this one
            other_chances = 1 - chance[:, None]
            other_bars = bar[:, None]
        columns = [exits.laws.map(itemgetter(np.s_[:, column])) for column in range(len(is_rare))]
        columns[self.column] = law
        laws = concatenated(columns).map(lambda array: array.reshape(len(is_rare), len(chance), -1).swapaxes(0, 1))
        # So many independent paths would give the law of the time with this error.
        count = np.where(chance > 0, np.clip(divide(2.0, error**2, 1.0), 1, 2**24), 0).astype(int)

        def beside(rare: np.ndarray, others: np.ndarray) -> np.ndarray:
            return np.where(is_rare, rare[:, None], others)

        bars = np.minimum(beside(bar, other_bars), 1)
        return Exits(
            beside(chance, other_chances), bars, beside(count, exits.counts), laws, beside(error, exits.errors)
        )


def _from_one_start(measurement: Measurement) -> tuple[float, dict[ErrorSource, float], QuantileFunction, float]:
    """Returns the ending's chance, the bars of that, the law of its time, and the error of that law."""
    search, sizes, tail, knots = measurement
    chances = np.zeros((1, 1)) if tail is None or knots is None else tail.beyond(knots, -1.0)[0]
    chance = chances[:, 0].mean()
    if tail is None or knots is None or not chance:
        return 0.0, dict(BARS_IF_NOT_MET), point_masses(np.zeros(1)), 0.0
    bars = search.bars(sizes, tail, chances, chances)
    law = _law_of_the_time(tail, knots)
    halves = [_law_of_the_time(Tail(*(array[first::2] for array in tail)), knots) for first in (0, 1)]
    biases = sum(bars.values()) - bars[SAMPLING]
    return chance, bars, law, relative(wasserstein(*halves), law.scale())[0] + 2 * biases / chance


def _law_of_the_time(tail: Tail, knots: np.ndarray) -> QuantileFunction:
    masses, low, high = tail.cells(knots)
    if not len(masses):
        return point_masses(np.zeros(1))
    totals = np.r_[0, masses.cumsum()]
    return QuantileFunction(totals[None] / totals[-1], low[None], high[None])
