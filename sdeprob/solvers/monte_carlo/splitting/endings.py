"""The chance of one ending, however rare, and the law of its time."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import divide
from sdeprob.accuracy.solution import Errors, ErrorSource, Exits, Solution, Task
from sdeprob.laws.quantiles import QuantileFunction, concatenated, point_masses, relative, wasserstein
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.errors import SAMPLING
from sdeprob.solvers.monte_carlo.splitting.estimator import stacked_bars
from sdeprob.solvers.monte_carlo.splitting.event import RareEvent
from sdeprob.solvers.monte_carlo.splitting.search import BARS_IF_NOT_MET, Measurement, Search
from sdeprob.solvers.monte_carlo.tail_histogram import TailHistogram

_BEFORE_ANY_TIME = -1.0  # the event's threshold: the outcome is the time of the ending, so every one passes this
_MOST_EQUIVALENT_PATHS = 2**24


class _MeasuredEnding(NamedTuple):
    """The rare ending from one start.

    Attributes:
        chance: Its chance.
        bars: The error bars of that chance.
        law: The law of its time, as a batch of one.
        law_error: The error of that law, over its scale.
    """

    chance: float
    bars: dict[ErrorSource, float]
    law: QuantileFunction
    law_error: float


class RareEnding(NamedTuple):
    """The `RareTarget` of `exit_times`. The other endings come from ordinary paths.

    Attributes:
        column: This ending's place in `Exits`.
    """

    column: int

    def search(self, task: Task, scheme: Scheme, ordinary: Solution, start: int) -> Search:
        """Returns the search for paths that meet any absorber with this ending's name, or that reach the horizon."""
        problem = task.problem
        absorber_columns = [problem.endings.index(absorber.name) for absorber in problem.absorbers]
        horizon_column = len(problem.endings)
        counts_as_event = np.array([*absorber_columns, horizon_column]) == self.column
        event = RareEvent(sign=np.asarray(1.0), threshold=np.asarray(_BEFORE_ANY_TIME), endings=counts_as_event)
        return Search(task, scheme, event, first_knot=_BEFORE_ANY_TIME)

    def solution(self, task: Task, ordinary: Solution, measurements: list[Measurement]) -> Solution:
        endings = [_measured_ending(measurement) for measurement in measurements]
        chance = np.array([ending.chance for ending in endings])
        bars = stacked_bars([ending.bars for ending in endings])
        law = concatenated([ending.law for ending in endings])
        law_error = np.array([ending.law_error for ending in endings])
        return with_a_rare_ending(task, ordinary, self.column, chance, bars, law, law_error)


def with_a_rare_ending(
    task: Task,
    ordinary: Solution,
    column: int,
    chance: Float[np.ndarray, " start"],
    bars: Errors,
    law: QuantileFunction,
    law_error: Float[np.ndarray, " start"],
) -> Solution:
    """Returns a solution whose `exits` have this chance and this law of the time in one column.

    Its errors are the chance's bars, scaled so that `tol` stands for `rtol`.
    """
    assert task.bound is not None and ordinary.exits is not None
    exits = with_column(ordinary.exits, column, chance, np.sum([*bars.values()], 0), law, law_error)
    unit = task.bound.rtol * chance / task.tol
    # A chance of 0 allows no error under `rtol`. A unit of 1 keeps its infinite bar, and avoids 0 / 0 in the others.
    unit = np.where(unit > 0, unit, 1.0)
    return Solution(law, {source: bar / unit for source, bar in bars.items()}, error_unit=unit, exits=exits)


def with_column(
    ordinary: Exits,
    rare_column: int,
    chance: Float[np.ndarray, " start"],
    bar: Float[np.ndarray, " start"],
    law: QuantileFunction,
    law_error: Float[np.ndarray, " start"],
) -> Exits:
    """Returns the ordinary paths' exits with this ending's in its column. The other chances are scaled to fit."""
    starts, columns = ordinary.chances.shape
    is_rare = np.arange(columns) == rare_column
    if columns == 2:  # the one other ending is then known as well as this one
        other_chances = 1 - chance[:, None]
        other_bars = bar[:, None]
    else:
        unscaled = ordinary.chances * ~is_rare
        other_chances = divide(unscaled, unscaled.sum(-1, keepdims=True)) * np.maximum(1 - chance, 0)[:, None]
        # The scaling is not measured, so all that it moves a chance by counts as error.
        other_bars = ordinary.bars + abs(other_chances - ordinary.chances)

    laws_by_column = [ordinary.laws.map(itemgetter(np.s_[:, column])) for column in range(columns)]
    laws_by_column[rare_column] = law
    # The concatenated batch is in the order `(ending, start)`, and `Exits` has `(start, ending)`.
    laws = concatenated(laws_by_column).map(lambda array: array.reshape(columns, starts, -1).swapaxes(0, 1))
    # In place of a count of paths it has the number of independent ones that would give its law with this error,
    # taking the error of `n` such paths to be `√(2 / n)`. The replicas' own paths are weighted, and are no count.
    equivalent_paths = np.clip(divide(2.0, law_error**2, 1.0), 1, _MOST_EQUIVALENT_PATHS)
    count = np.where(chance > 0, equivalent_paths, 0).astype(int)

    def in_column(rare: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.where(is_rare, rare[:, None], others)

    return Exits(
        chances=in_column(chance, other_chances),
        bars=np.minimum(in_column(bar, other_bars), 1),
        counts=in_column(count, ordinary.counts),
        laws=laws,
        errors=in_column(law_error, ordinary.errors),
    )


def _measured_ending(measurement: Measurement) -> _MeasuredEnding:
    """Returns what the replicas from one start show of the ending.

    The error of the law of its time is the distance between the laws from two halves of the replicas, plus twice the
    relative bias of the chance. The law's own bias is not measured, so that of the chance stands in for it.
    """
    search, sizes, tail, knots = measurement
    not_met = _MeasuredEnding(0.0, dict(BARS_IF_NOT_MET), point_masses(np.zeros(1)), 0.0)
    if tail is None or knots is None:
        return not_met
    # `chances` has the axes `(replica, level)`, and level 0 is that of the fine paths.
    chances, _ = tail.beyond(knots, _BEFORE_ANY_TIME)
    chance = chances[:, 0].mean()
    if not chance:
        return not_met

    bars = search.bars(sizes, tail, chances, chances)
    law = _law_of_the_time(tail, knots)
    from_even_replicas = _law_of_the_time(tail.of_replicas(np.s_[0::2]), knots)
    from_odd_replicas = _law_of_the_time(tail.of_replicas(np.s_[1::2]), knots)
    noise = relative(wasserstein(from_even_replicas, from_odd_replicas), law.scale())[0]
    biases = sum(bars.values()) - bars[SAMPLING]
    return _MeasuredEnding(chance, bars, law, noise + 2 * biases / chance)


def _law_of_the_time(tail: TailHistogram, knots: Float[np.ndarray, " bin"]) -> QuantileFunction:
    """Returns the law of the ending's time given that it happens, as a batch of one. If it never did, that is 0."""
    masses, low, high = tail.cells(knots)
    if not len(masses):
        return point_masses(np.zeros(1))
    totals = np.r_[0, masses.cumsum()]
    return QuantileFunction(totals[None] / totals[-1], low[None], high[None])
