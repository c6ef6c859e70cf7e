"""Choosing the methods for a table of sensitivities, and trying them in turn.

A pilot run first finds the law of the return, which sets the scales and the first sizes. Each method then works on the
inputs whose derivatives still miss the bound, and each input keeps the best result that any method gave.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sdeprob.accuracy import solving
from sdeprob.accuracy.refinement import try_in_turn
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import UNSEEN, ErrorSource, Task
from sdeprob.accuracy.solving import Outcome
from sdeprob.analysis.sensitivities import pathwise
from sdeprob.analysis.sensitivities.derivatives import Derivatives, SensitivityRequest
from sdeprob.analysis.sensitivities.differences import BUMP, by_differences
from sdeprob.analysis.sensitivities.inputs import TIME, BumpableModel, Input, Scenario
from sdeprob.analysis.sensitivities.moving_rule import RULE, with_a_moving_rule
from sdeprob.analysis.sensitivities.steep_steps import find_steep_steps, with_steps_as_jumps
from sdeprob.analysis.sensitivities.valuations import GridValuation, ObstacleValuation, PathValuation, StoppingSolver
from sdeprob.errors import SolverError, warn
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.laws.statistics import CVaR, Mean, Probability, measured_tails
from sdeprob.laws.targets import Bound, Target
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.stopping import with_rule
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers import choice
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.hjb.mean import MeanEstimator
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.sizing import span_of

if TYPE_CHECKING:
    import pandas as pd

_PILOT_TOL = 0.05
_PILOT_SHARE = 0.1  # of the budget
_LEAST_SHARE_LEFT = 0.2  # of the budget, for the methods, even after a pilot run that has overrun its own share
_UNRESOLVED_ERROR = 0.5  # of the spread: if the pilot run's paths miss so much, none of their derivatives is trusted
_HELD_RULE_SHARE = 0.4  # of the bound and of the budget, for derivatives to which a rule's movement is then added
_PATHS_THAT_SHOW = 2  # that must meet an outcome, for their scatter to show it
_GRID_CHECK_SECONDS = 2.0  # nominal
_MOST_NAMED_MISSES = 6  # in a warning
_UNRESOLVED_RETURN = ErrorSource("the return itself")


class _SensitivityMethod(NamedTuple):
    """One way to find derivatives.

    Attributes:
        find: Takes the request, some inputs and a budget. It returns their derivatives, and the seconds that it spent.
        takes_time: Whether `t0` may be among those inputs.
    """

    find: Callable[[SensitivityRequest, list[Input], float], tuple[list[Derivatives], float]]
    takes_time: bool = True


class _SensitivityAttempt(NamedTuple):
    """What `try_in_turn` is told after one method has had its turn."""

    converged: bool  # whether no input needs any more work
    seconds: float  # the nominal time of that turn


def find_sensitivities(
    model: Declaration,
    task: Task,
    inputs: list[Input],
    order: int,
    bound: Bound,
    budget: float,
    progress: bool | None,
    stopping: StoppingSolver | None,
) -> "pd.DataFrame":
    """Returns the result of `Model.sensitivities`: the derivatives of the task's target in each input.

    `stopping` is given if the model has the best rule for a `Stop`, which must then move with the inputs.
    """
    statistic = task.target or Mean()
    pilot = choice.solve(MonteCarlo(), task._replace(target=None, tol=_PILOT_TOL), _PILOT_SHARE * budget, False)
    steps = find_steep_steps(task)
    problem = with_steps_as_jumps(task.problem, steps.arguments)
    task = task._replace(problem=problem)
    request = SensitivityRequest(
        model=BumpableModel(model, Scenario(problem, task.starts[0]), steps.arguments),
        order=order,
        bound=bound,
        statistic_scale=float(statistic._scale(pilot.solution.law)[0]),
        time_scale=_time_scale(task, pilot.sizes),
        rare_effect=_rare_effect(problem, statistic, _within_reach(pilot, pilot.sizes.paths), steps.largest_payment),
        missed_by=partial(_missed_by, pilot, statistic),
        progress=progress,
    )
    budget_left = max(budget - pilot.seconds, _LEAST_SHARE_LEFT * budget)
    if stopping is None:
        best = _best_derivatives(_methods(task, pilot, request), request, inputs, pilot, budget_left)
    elif stopping.has_a_grid and statistic == Mean():
        best = _from_the_obstacle_problem(stopping, request, inputs, pilot, budget_left)
    else:
        best = _from_moving_the_rule(stopping, task, request, inputs, pilot, budget_left)
    return _table({wrt.label: best[wrt] for wrt in inputs}, bound, pilot)


def _from_the_obstacle_problem(
    stopping: StoppingSolver, request: SensitivityRequest, inputs: list[Input], pilot: Outcome, budget: float
) -> dict[Input, Derivatives]:
    """Returns the derivatives of the best mean, from its own equation. No rule enters them."""
    ruled = request.model
    bare = with_rule(ruled.model, None)
    model = BumpableModel(bare, ruled.scenario_of(bare), ruled.steep)
    method = _SensitivityMethod(partial(by_differences, ObstacleValuation(stopping, model.base.problem)))
    return _best_derivatives([method], request._replace(model=model), inputs, pilot, budget)


def _from_moving_the_rule(
    stopping: StoppingSolver,
    task: Task,
    request: SensitivityRequest,
    inputs: list[Input],
    pilot: Outcome,
    budget: float,
) -> dict[Input, Derivatives]:
    """Returns the derivatives with the rule held fixed, plus what its movement adds to them."""
    bound = request.bound
    with_room = request._replace(bound=Bound(_HELD_RULE_SHARE * bound.atol, _HELD_RULE_SHARE * bound.rtol))
    methods = _methods(task, pilot, request)
    held = _best_derivatives(methods, with_room, inputs, pilot, _HELD_RULE_SHARE * budget)

    shortfall = float(stopping.optimality.shortfall)
    if task.target != Mean():
        # The mean's shortfall is of second order in the boundary's error, and any other statistic's is of first order.
        relative_shortfall = float(relative(shortfall, pilot.solution.law.scale()[0]))
        shortfall = request.statistic_scale * min(relative_shortfall, 1) ** 0.5
    valuation = PathValuation(task, pilot.sizes)
    return with_a_moving_rule(held, request, stopping, valuation, shortfall, (1 - _HELD_RULE_SHARE) * budget)


def _time_scale(task: Task, pilot_sizes: Sizes) -> float:
    """Returns the shortest of the span for which paths are followed, `1 / discount rate`, and `1 / (2 drift rate)`.

    The last is the time in which the variance of a mean-reverting state settles.
    """
    span = span_of(task.problem, pilot_sizes.until) or 1.0
    rates = rates_at(task.problem, task.starts)
    return 1 / max(1 / span, rates.discount, 2 * rates.drift)


def _rare_effect(problem: FullProblem, statistic: Target, pilot_law: QuantileFunction, highest_step: float) -> float:
    """Returns `SensitivityRequest.rare_effect`.

    It sets a least error bar, for the case that a bump matters only on paths too rare to have been drawn. One path
    changes the count behind a probability by 1. Any other statistic it may change by the range of the returns, over the
    share of paths that decide that statistic, which is `alpha` for a CVaR. But that needs a model with an event or a
    piecewise coefficient, which only some paths meet. In a smooth model a bump shows on the paths that were drawn.

    The range is at least the `highest_step` of a payment, which the pilot run may not have reached.
    """
    if not problem.is_random:
        return 0.0
    if isinstance(statistic, Probability):
        return 1.0
    has_events = problem.absorbers or problem.reflectors or problem.jumps or problem.custom_events
    if not (has_events or any(coefficient.is_piecewise for coefficient in problem.coefficients)):
        return 0.0
    return max(float(pilot_law.high.max() - pilot_law.low.min()), highest_step) / statistic._share


def _within_reach(pilot: Outcome, paths: int) -> QuantileFunction:
    """Returns the pilot run's law, clipped where its measured tails go beyond what so many paths meet."""
    law = pilot.solution.law
    if not measured_tails(pilot.solution.sample):
        return law
    chance = min(_PATHS_THAT_SHOW / paths, 0.5)
    low, high = law.quantile(law.for_each_law([chance, 1 - chance]))[0]
    return law._replace(low=np.clip(law.low, low, high), high=np.clip(law.high, low, high))


def _missed_by(pilot: Outcome, statistic: Target, paths: int) -> float:
    """Returns `SensitivityRequest.missed_by`. The two tails are added, since their changes need not cancel."""
    if not measured_tails(pilot.solution.sample) or not isinstance(statistic, Mean | CVaR):
        return 0.0
    law = pilot.solution.law
    return float((law.mass * np.abs(law.middle - _within_reach(pilot, paths).middle)).sum()) / statistic._share


def _methods(task: Task, pilot: Outcome, request: SensitivityRequest) -> list[_SensitivityMethod]:
    """Returns the methods that apply, in the order in which to try them.

    Pathwise derivatives are the cheapest. In one or two dimensions a grid is far sharper than differences of paths,
    which come last and take everything.
    """
    on_paths = PathValuation(task, pilot.sizes)
    methods = []
    if task.target == Mean():
        if request.order == 1 and not request.model.steep and pathwise.is_sound(task.problem):
            methods.append(_SensitivityMethod(partial(pathwise.by_paths, on_paths), takes_time=False))
        grid_estimator = choice.estimator_or_reason(HJB(), task)
        if isinstance(grid_estimator, MeanEstimator) and _has_the_rare_outcomes(grid_estimator, pilot):
            methods.append(_SensitivityMethod(partial(by_differences, GridValuation(grid_estimator))))
    methods.append(_SensitivityMethod(partial(by_differences, on_paths)))
    return methods


def _has_the_rare_outcomes(grid: MeanEstimator, pilot: Outcome) -> bool:
    """Returns whether a grid's mean agrees with the pilot run's, if that has measured tails. It may pass over them."""
    if not measured_tails(pilot.solution.sample):
        return True
    law = pilot.solution.law
    try:
        on_the_grid = solving.solve(grid, _GRID_CHECK_SECONDS, False).solution.law
    except SolverError:
        return False
    return bool(np.abs(on_the_grid.mean() - law.mean()) <= 2 * pilot.solution.error * law.scale())


def _best_derivatives(
    methods: list[_SensitivityMethod], request: SensitivityRequest, inputs: list[Input], pilot: Outcome, budget: float
) -> dict[Input, Derivatives]:
    """Tries the methods in turn, and returns each input's derivatives with the least excess over the bound.

    An *excess* is an error bar over the largest that the bound allows. An input that the model never reads gets exact
    zeros, and no method works on it.
    """
    bound = request.bound
    zeros = np.zeros(request.order)
    exactly_zero = Derivatives(zeros, {BUMP: zeros}, natural_sizes=zeros, method="unread")
    best = {wrt: exactly_zero for wrt in inputs if request.model.is_unread(wrt)}

    def needs_work(wrt: Input) -> bool:
        return wrt not in best or bool(best[wrt].needs_work(bound).any())

    def attempt(method: _SensitivityMethod, budget: float) -> _SensitivityAttempt | None:
        """Lets the method improve the inputs that it takes and that need work. It returns `None` if there are none."""
        waiting = [wrt for wrt in inputs if needs_work(wrt) and (method.takes_time or wrt.array_name != TIME)]
        if not waiting:
            return None
        results, seconds = method.find(request, waiting, budget)
        for wrt, found in zip(waiting, results, strict=True):
            is_from_paths = found.method not in (GridValuation.name, ObstacleValuation.name)
            # The paths' own bars cannot show what all of them miss. An infinite bar lets any result from a grid win,
            # and otherwise makes `_table` warn.
            if is_from_paths and _misses_much_of_the_return(pilot):
                found = found._replace(errors=found.errors | {_UNRESOLVED_RETURN: np.full(request.order, np.inf)})
            if wrt not in best or found.excess(bound).max() <= best[wrt].excess(bound).max():
                best[wrt] = found
        return _SensitivityAttempt(converged=not any(map(needs_work, inputs)), seconds=seconds)

    _, failures = try_in_turn([partial(attempt, method) for method in methods], budget)
    if len(best) < len(inputs):
        # The last method takes every input, so its error says why one has no result.
        raise failures[max(failures)]
    return best


def _misses_much_of_the_return(pilot: Outcome) -> bool:
    """Returns whether paths miss a heavy tail or a rare outcome of the return. They then miss as much of its change."""
    errors = pilot.solution.errors
    # The errors of the time step and of the cut are left out, since each method measures and mends its own.
    missed = sum(error.max() for source, error in errors.items() if source.size not in ("steps", "until"))
    # The phrase must agree with the warnings in `solvers/monte_carlo/estimator.py`.
    is_resolved = missed < _UNRESOLVED_ERROR and "may be infinite" not in (pilot.warning or "")
    return not is_resolved


def _table(rows: dict[str, Derivatives], bound: Bound, pilot: Outcome) -> "pd.DataFrame":
    """Returns the user's table, with a row for each label, and warns of every derivative that missed the bound."""
    import pandas as pd

    numbers = [np.c_[row.values, row.bars].ravel() for row in rows.values()]  # each value is followed by its bar
    columns = ["value", "error", "second", "second_error"][: len(numbers[0])]
    table = pd.DataFrame(numbers, index=pd.Index(list(rows), name="wrt"), columns=columns)

    misses = []
    for label, row in rows.items():
        for index in np.flatnonzero(row.excess(bound) > 1).tolist():
            misses.append(_miss_text(label, row, index, bound, pilot))
    table.attrs = {"converged": not misses, "methods": {label: row.method for label, row in rows.items()}}
    if misses:
        named = " ".join(misses[:_MOST_NAMED_MISSES])
        unnamed_count = len(misses) - _MOST_NAMED_MISSES
        others = f" So did {unnamed_count} more." if unnamed_count > 0 else ""
        warn(f"sensitivities missed {bound}. {named}{others}")
    return table


def _miss_text(label: str, row: Derivatives, index: int, bound: Bound, pilot: Outcome) -> str:
    """Returns what a warning says of a row's first derivative (`index` 0) or its second: its value, and what to do."""
    value = row.values[index]
    bar = row.bars[index]
    largest_source = max(row.errors, key=lambda source: row.errors[source][index])
    if largest_source is _UNRESOLVED_RETURN:
        advice = str(pilot.warning)
    elif largest_source is UNSEEN and measured_tails(pilot.solution.sample):
        advice = (
            "A rare outcome matters to it. Take the difference of two calls of evaluate_returns, which measures that."
        )
    elif largest_source is RULE:
        advice = str(RULE.advice)
    elif largest_source is BUMP:
        advice = "Raise budget. If that does not settle it, there may be no derivative here."
    elif bound.may_be_share_of_zero(value, bar, row.natural_sizes[index]):
        advice = "It cannot be told from 0, of which no rtol can be met: give atol."
    else:
        advice = "Raise budget, rtol or atol."
    ordinal = "second" if index else "first"
    return f"The {ordinal} derivative in {label} is {value:.3g} ± {bar:.2g} ({largest_source.label}). {advice}"
