"""Finding the best stopping rule, and bounding the best value from both sides.

The rule comes from a grid where one applies, and otherwise from regression. Its own value on fresh paths is a lower
bound on the best value, and duality gives an upper one. A wide gap between the two draws a warning, unless
regression can close the one that a grid has left.

A *right* is one `Stop` of the model, as `problem.py` describes.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt32

from sdeprob._runtime.arrays import KeyData
from sdeprob._runtime.progress import LONG_SECONDS, OnProgress, progress_bar, scaled
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.solving import Outcome
from sdeprob.control.choice import MOST_EFFORT_ON_A_GRID
from sdeprob.control.stopping.backward_induction import on_a_grid
from sdeprob.control.stopping.bounds import upper_bound
from sdeprob.control.stopping.problem import SolvedRule, StoppingProblem
from sdeprob.control.stopping.regression import by_regression
from sdeprob.errors import ModelError, warn
from sdeprob.laws.statistics import CVaR, Mean
from sdeprob.problem.build import build_problem
from sdeprob.problem.contracts import contract_of
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.stopping import Optimality, StoppingRule, with_rule
from sdeprob.simulation.time_grid import FIRST_PAIRS
from sdeprob.solvers import choice
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.errors import TIME_STEP

_MOST_EFFORT_BY_REGRESSION = 16  # effort multiplies its paths, and for a right to stop at any time its dates too
_MOST_COMPONENTS = 128  # of the state, with its running extremes
_VALUE_TOL = 0.003  # the tolerance of the rule's own value, as a share of the return's spread
_VALUE_BUDGET = 3.0  # the nominal seconds for finding that value, at an effort of 1
_MOST_DUAL_STEPS = 4 * FIRST_PAIRS  # over the whole span, for the nested paths of the upper bound
_WIDEST_GAP = 0.02  # between the bounds, as a share of the value or of the spread, whichever is larger


class _FoundRule(NamedTuple):
    """A rule, and how good it is.

    Attributes:
        reported: A row for the lower bound and one for the upper, each with its bar.
        shortfall: How far the rule's mean return may be below the best.
        is_narrow: Whether the two bounds are close together.
    """

    solved: SolvedRule
    reported: Float[np.ndarray, "2 2"]
    shortfall: float
    is_narrow: bool


def best_rule(
    model: Declaration,
    start: Float[np.ndarray, " d"],
    over: Float[np.ndarray, "2 d"] | None,
    objective: CVaR | None,
    effort: float,
    key: KeyData,
    progress: bool | None,
) -> StoppingRule:
    """Returns the best rule, with its bounds, for a model that has none. The arguments are as in `optimize_policy`."""
    if objective is not None:
        raise ValueError("A Stop is optimized for the mean: leave objective out.")
    if model.horizon is not None and model.horizon == model.t0:
        raise ModelError("horizon equals t0, so there is nothing to decide: give a later horizon.")
    fitting_key, valuing_key = split_key(key)
    stopping = StoppingProblem.of(model, build_problem(model), start, fitting_key)
    _check_problem(stopping)
    fits_a_grid = _fits_a_grid(stopping)
    most_effort = MOST_EFFORT_ON_A_GRID if fits_a_grid else _MOST_EFFORT_BY_REGRESSION
    if effort > most_effort:
        raise ValueError(f"effort is {effort:g}, and the limit for this model is {most_effort}.")

    found = _found(stopping, fits_a_grid, over, valuing_key, effort, progress)
    # A grid loses an exercise region that is as thin as a ridge of the reward, whereas a rule on dates needs no region.
    if fits_a_grid and not found.is_narrow and stopping.is_anytime.any():
        by_dates = _found(stopping, False, over, valuing_key, min(effort, _MOST_EFFORT_BY_REGRESSION), progress)
        found = min(found, by_dates, key=lambda attempt: attempt.shortfall)
    if not found.is_narrow:
        (lower, lower_bar), (upper, upper_bar) = found.reported
        warn(
            f"The rule is worth {lower:.4g} ± {lower_bar:.2g}, and the bound on any rule is "
            f"{upper:.4g} ± {upper_bar:.2g}, so it may be well short of the best. Raise effort."
        )
    contract = contract_of(model)
    assert contract is not None
    shortfall = np.asarray(found.shortfall)
    optimality = Optimality(contract, over, np.asarray(effort), key, found.solved.covered, found.reported, shortfall)
    return dataclasses.replace(found.solved.rule, optimality=optimality)


def _found(
    stopping: StoppingProblem,
    on_grid: bool,
    over: Float[np.ndarray, "2 d"] | None,
    valuing_key: KeyData,
    effort: float,
    progress: bool | None,
) -> _FoundRule:
    """Finds a rule by one method, and bounds the best value from both sides."""
    with progress_bar("optimize_policy", LONG_SECONDS, progress) as bar:
        # Finding the rule and the upper bound each count as two fifths of the work, and valuing the rule as the rest.
        report = scaled(bar.update, 0.4)
        solved = solved_rule(stopping, on_grid, over, effort, report)
        valuation = _valued(stopping, solved.rule, valuing_key, effort)
        bar.update(0.2)
        dual_steps = min(valuation.sizes.steps, _MOST_DUAL_STEPS)
        dual = upper_bound(stopping, solved, dual_steps, effort, report)

    # `valuation.as_returns` would warn of a missed tolerance. That only widens the bar, which is reported anyway.
    returns = valuation.solution.as_returns(valuation.task, valuation.solver, shape=())
    lower, lower_bar = returns.summary().loc["mean"]
    spread = float(returns._law.scale())
    # The upper bound's paths have a bias from their steps too, which is taken to be that of the valuation's paths.
    upper_bar = dual.bar + valuation.solution.worst(TIME_STEP) * spread
    if solved.grid_value is None:
        assert dual.gap is not None
        shortfall = max(dual.gap, 0.0)
    else:
        value, error = solved.grid_value()
        # On dates, the value's error costs the rule only its square. A right at any time may lose all of it, and its
        # bound also leans on the grid's value between the times at which it looks.
        shortfall = error if stopping.is_anytime.any() else 0.0
        upper_bar += shortfall
        # Such a rule is usually far nearer to the best than paths can show, so they count only if it is clearly short.
        if value - error > lower + lower_bar:
            shortfall = value + error - lower + lower_bar

    # An upper bound that lies far below the lower one is a sign of error too.
    gap = abs(dual.value - lower) - lower_bar - upper_bar
    is_narrow = gap <= _WIDEST_GAP * max(abs(lower), spread)  # this is false for NaN too
    return _FoundRule(solved, np.array([[lower, lower_bar], [dual.value, upper_bar]]), shortfall, is_narrow)


def split_key(key: KeyData) -> UInt32[np.ndarray, "2 word"]:
    """Returns the keys for fitting a rule and for valuing it. On the same paths, its value would be biased upwards."""
    return np.random.SeedSequence(list(key)).generate_state(4).reshape(2, 2)


def solved_rule(
    stopping: StoppingProblem, on_grid: bool, over: Float[np.ndarray, "2 d"] | None, effort: float, report: OnProgress
) -> SolvedRule:
    """Returns the best rule from a grid or from regression, with no bounds yet."""
    if on_grid:
        return on_a_grid(stopping, over, effort, report)
    return by_regression(stopping, over, _regression_steps(stopping), effort, report)


def _check_problem(stopping: StoppingProblem) -> None:
    """Refuses a problem in which no right can ever be used, or whose state has too many components."""
    if not (stopping.is_anytime.any() or stopping.is_due.any()):
        raise ModelError("No date of the Stop lies after t0 and up to the horizon: change its at or every.")
    dimension = stopping.task.problem.dimension
    if dimension > _MOST_COMPONENTS:
        raise ModelError(f"The state has {dimension} components, and with a Stop the limit is {_MOST_COMPONENTS}.")


def _fits_a_grid(stopping: StoppingProblem) -> bool:
    """Returns whether `HJB` takes the problem's mean, and the state moves at random and has no periodic component."""
    problem = stopping.task.problem
    task_of_the_mean = stopping.task._replace(problem=stopping.dated, target=Mean())
    is_taken_by_hjb = isinstance(choice.estimator_or_reason(HJB(), task_of_the_mean), Estimator)
    return is_taken_by_hjb and not problem.layout.periods and problem.moves_at_random


def _regression_steps(stopping: StoppingProblem) -> int:
    """Returns the time steps of the regression's paths over the whole span: half those of Monte Carlo's first run."""
    estimator = MonteCarlo(paths=1).estimator(stopping.task._replace(problem=stopping.dated))
    first_steps = estimator.first(np.inf).steps or 0
    return first_steps // 2


def _valued(stopping: StoppingProblem, rule: StoppingRule, key: KeyData, effort: float) -> Outcome:
    """Returns the Monte Carlo run that finds the mean return under this rule.

    No rule is worth more than the best one, so that mean is the lower bound.
    """
    problem = build_problem(with_rule(stopping.model, rule))
    task = stopping.task._replace(problem=problem, tol=_VALUE_TOL, key=key, target=Mean())
    return choice.solve(MonteCarlo(), task, effort * _VALUE_BUDGET, progress=False)
