"""Choosing the methods for a table of sensitivities, and trying them in turn."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sdeprob.accuracy.refinement import try_in_turn
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import ErrorSource, Task
from sdeprob.accuracy.solving import Outcome
from sdeprob.analysis.sensitivities import pathwise
from sdeprob.analysis.sensitivities.differences import BUMP, SensitivityTask, by_differences
from sdeprob.analysis.sensitivities.inputs import TIME, Bumps, Input, Setting
from sdeprob.analysis.sensitivities.rows import Row
from sdeprob.analysis.sensitivities.valuations import OnAGrid, OnPaths
from sdeprob.errors import warn
from sdeprob.laws.statistics import Mean, Probability
from sdeprob.laws.targets import Bound
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers import choice
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.hjb.mean import MeanEstimator
from sdeprob.solvers.monte_carlo import MonteCarlo

if TYPE_CHECKING:
    import pandas as pd

Method = Callable[[SensitivityTask, list[Input], float], tuple[list[Row], float]]
_PILOT_TOL = 0.05
_PILOT_SHARE = 0.1
_LEAST_SHARE = 0.2  # of the budget, that is left after a pilot run which has overrun its own share
_MOST_NAMED = 6  # rows, in a warning
_OF_THE_RETURN = ErrorSource("the return itself")


class _Progress(NamedTuple):
    """Whether every row is settled after one method's turn, and the nominal time of that turn."""

    converged: bool
    seconds: float


def find_sensitivities(
    model: Declaration, task: Task, inputs: list[Input], order: int, bound: Bound, budget: float, progress: bool | None
) -> "pd.DataFrame":
    """For the task's target."""
    pilot = choice.solve(MonteCarlo(), task._replace(target=None, tol=_PILOT_TOL), _PILOT_SHARE * budget, False)
    question = _question(model, task, pilot, order, bound, progress)
    left = max(budget - pilot.seconds, _LEAST_SHARE * budget)
    zero = Row(np.zeros(order), {BUMP: np.zeros(order)}, np.zeros(order), "unread")
    rows = {
        one: zero
        for one in inputs
        if one.place == 0 and np.ndim(question.bumps.array(one.owner)) == 0 and question.bumps.has_no_effect(one)
    }

    def waiting(among: list[Input]) -> list[Input]:
        return [number for number in among if number not in rows or rows[number].is_open(bound).any()]

    def attempt(method: Method, takes: Callable[[Input], bool], budget: float) -> _Progress | None:
        """Improves the rows that are still open, of those that the method takes."""
        numbers = waiting(list(filter(takes, inputs)))
        if not numbers:
            return None
        found, seconds = method(question, numbers, budget)
        for number, row in zip(numbers, found, strict=True):
            row = row if row.method == OnAGrid.name else _doubted(row, pilot)
            rows[number] = min([row, rows.get(number, row)], key=lambda row: row.shares(bound).max())
        return _Progress(not waiting(inputs), seconds)

    _, failures = try_in_turn([partial(attempt, *method) for method in _methods(task, pilot.sizes, order)], left)
    if len(rows) < len(inputs):
        raise failures[max(failures)]
    return _table({one.label: rows[one] for one in inputs}, bound, pilot)


def _question(
    model: Declaration, task: Task, pilot: Outcome, order: int, bound: Bound, progress: bool | None
) -> SensitivityTask:
    problem = task.problem
    law = pilot.solution.law
    target = task.target or Mean()
    span = pilot.sizes.until if problem.horizon is None else float(problem.horizon - problem.t0)
    rates = rates_at(problem, task.starts)
    lifetime = 1 / max(1 / (span or 1.0), rates.discount, 2 * rates.drift)
    is_chance = isinstance(target, Probability)
    rare = 1.0 if is_chance else float(law.high.max() - law.low.min()) / target._share * _may_hide_a_change(problem)
    bumps = Bumps(model, Setting(problem, task.starts[0]))
    return SensitivityTask(
        bumps, order, bound, float(target._scale(law)[0]), lifetime, rare * problem.is_random, progress
    )


def _may_hide_a_change(problem: FullProblem) -> bool:
    is_piecewise = any(one.is_piecewise for one in problem.coefficients)
    return bool(is_piecewise or problem.absorbers or problem.reflectors or problem.jumps or problem.custom_events)


def _methods(task: Task, pilot: Sizes, order: int) -> list[tuple[Method, Callable[[Input], bool]]]:
    """Each with the inputs that it takes. In one or two dimensions a grid is far sharper than differences of paths."""
    paths = OnPaths(task, pilot)
    is_mean = task.target == Mean()
    methods: list[tuple[Method, Callable[[Input], bool]]] = []
    if is_mean and order == 1 and pathwise.is_sound(task.problem):
        methods.append((partial(pathwise.by_paths, paths), lambda one: one.owner != TIME))
    if is_mean and isinstance(grid := choice.estimator_or_reason(HJB(), task), MeanEstimator):
        methods.append((partial(by_differences, OnAGrid(grid)), lambda one: True))
    return [*methods, (partial(by_differences, paths), lambda one: True)]


def _doubted(row: Row, pilot: Outcome) -> Row:
    """Paths that miss much of the return itself, in a heavy tail or a rare outcome, miss as much of its change."""
    missed = [error.max() for source, error in pilot.solution.errors.items() if source.size not in ("steps", "until")]
    if sum(missed) < 0.5 and "may be infinite" not in (pilot.warning or ""):
        return row
    return row._replace(errors=row.errors | {_OF_THE_RETURN: np.full(len(row.value), np.inf)})


def _table(rows: dict[str, Row], bound: Bound, pilot: Outcome) -> "pd.DataFrame":
    import pandas as pd

    columns = ["value", "error", "second", "second_error"]
    numbers = [np.c_[row.value, row.bar].ravel() for row in rows.values()]
    table = pd.DataFrame(numbers, pd.Index(list(rows), name="wrt"), columns[: len(numbers[0])])
    missed = [
        _miss(label, row, at, bound, pilot)
        for label, row in rows.items()
        for at in np.flatnonzero(row.shares(bound) > 1).tolist()
    ]
    table.attrs = {"converged": not missed, "methods": {label: row.method for label, row in rows.items()}}
    if missed:
        more = f" So did {len(missed) - _MOST_NAMED} more." * (len(missed) > _MOST_NAMED)
        warn(f"sensitivities missed {bound}. {' '.join(missed[:_MOST_NAMED])}{more}")
    return table


def _miss(label: str, row: Row, at: int, bound: Bound, pilot: Outcome) -> str:
    largest: Any = max(row.errors, key=lambda source: row.errors[source][at])
    advice = "Raise budget, rtol or atol."
    if largest is _OF_THE_RETURN:
        advice = str(pilot.warning)
    elif largest is BUMP:
        advice = "Raise budget. If that does not settle it, there may be no derivative here."
    elif bound.may_be_share_of_zero(row.value[at], row.bar[at], row.size[at]):
        advice = "It cannot be told from 0, of which no rtol can be met: give atol."
    found = f"{row.value[at]:.3g} ± {row.bar[at]:.2g} ({largest.label})"
    return f"The {['first', 'second'][at]} derivative in {label} is {found}. {advice}"
