"""The chance of one ending, however rare, and the law of its time."""

from operator import itemgetter

import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.solution import Solution, Task
from sdeprob.laws.quantiles import QuantileFunction, concatenated, point_masses, relative, wasserstein
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.errors import SAMPLING
from sdeprob.solvers.monte_carlo.exits import ExitEstimator, Exits
from sdeprob.solvers.monte_carlo.planning import Sizes
from sdeprob.solvers.monte_carlo.splitting.aim import Aim
from sdeprob.solvers.monte_carlo.splitting.estimator import RareEstimator, stacked
from sdeprob.solvers.monte_carlo.splitting.tails import Tail

_BODY_TOL = 0.03


class EndingEstimator(RareEstimator):
    """The other endings come from ordinary paths. `column` is this one's place in `Exits`."""

    exits: Exits

    def __init__(self, given: MonteCarlo, task: Task, column: int):
        super().__init__(given, task)
        self._column = column

    def prepare(self, budget: float) -> None:
        task = self.task
        problem = self.task.problem
        self._ordinary = ExitEstimator(self._plain(), task._replace(bound=None, tol=max(task.tol, _BODY_TOL)))
        self.body = self._ordinary.solve(budget, False)
        columns = [*(problem.endings.index(one.name) for one in problem.absorbers), len(problem.endings)]
        aim = Aim(np.asarray(1.0), np.asarray(-1.0), np.array(columns) == self._column)
        self.searches = [self._search(start, aim, None, -1.0) for start in range(len(task.starts))]

    def run(self, solver: MonteCarlo, report: OnProgress) -> Solution:
        rows = []
        for search, found in zip(self.searches, self._measured(solver, report), strict=True):
            chances = np.zeros((1, 1)) if found is None else found[0].beyond(found[1], -1.0)[0]
            if not (chance := chances[:, 0].mean()):
                rows.append((0.0, self._bars(None, 0.0, solver), point_masses(np.zeros(1)), 0.0))
                continue
            tail, knots = found
            bars = self._bars(search.read(Sizes.of(solver), tail, chances, chances), chance, solver)
            law, *halves = (_law(Tail(*(one[part] for one in tail)), knots) for part in np.s_[:, ::2, 1::2])
            error = relative(wasserstein(*halves), law.scale())[0] + 2 * (sum(bars.values()) - bars[SAMPLING]) / chance
            rows.append((chance, bars, law, error))
        chances, each, laws, errors = map(list, zip(*rows, strict=True))
        bars = stacked(each)
        law = concatenated(laws)
        task = self.task
        self.exits = self._with(np.array(chances), np.sum([*bars.values()], 0), law, np.array(errors))
        unit = task.bound.rtol * np.array(chances) / task.tol  # type: ignore[union-attr]
        unit = np.where(unit > 0, unit, 1.0)
        return Solution(law, {source: bar / unit for source, bar in bars.items()}, error_unit=unit)

    def _with(self, chance: np.ndarray, bar: np.ndarray, law: QuantileFunction, error: np.ndarray) -> Exits:
        """The other chances are scaled, so that all add up to 1."""
        exits = self._ordinary.exits
        is_own = np.arange(self._ordinary.exits.chances.shape[1]) == self._column
        rest = exits.chances * ~is_own
        others = divide(rest, rest.sum(-1, keepdims=True)) * np.maximum(1 - chance, 0)[:, None]
        bars = exits.bars + abs(others - exits.chances)
        if len(is_own) == 2:
            others = 1 - chance[:, None]
            bars = bar[:, None]
        columns = [law if own else exits.laws.map(itemgetter(np.s_[:, at])) for at, own in enumerate(is_own)]
        laws = concatenated(columns).map(lambda array: array.reshape(len(is_own), len(chance), -1).swapaxes(0, 1))
        count = np.where(chance > 0, np.clip(divide(2.0, error**2, 1.0), 1, 2**24), 0).astype(int)
        pairs = (
            (chance, others),
            (np.minimum(bar, 1), np.minimum(bars, 1)),
            (count, exits.counts),
            (error, exits.errors),
        )
        chances, bars, counts, errors = (np.where(is_own, own[:, None], ordinary) for own, ordinary in pairs)
        return Exits(chances, bars, counts, laws, errors)


def _law(tail: Tail, knots: np.ndarray) -> QuantileFunction:
    masses, low, high = tail.cells(knots)
    if not len(masses):
        return point_masses(np.zeros(1))
    totals = np.r_[0, masses.cumsum()]
    return QuantileFunction(totals[None] / totals[-1], low[None], high[None])
