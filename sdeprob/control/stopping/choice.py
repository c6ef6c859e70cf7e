"""Choosing between the grid and regression, and valuing the rule from both sides."""

import dataclasses
from typing import Any

import equinox as eqx
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import progress_bar, scaled
from sdeprob.control.stopping.backward_induction import on_a_grid
from sdeprob.control.stopping.bounds import upper_bound
from sdeprob.control.stopping.problem import StoppingProblem
from sdeprob.control.stopping.regression import by_regression
from sdeprob.errors import ModelError, warn
from sdeprob.laws.statistics import Mean
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.stopping import StoppingRule
from sdeprob.problem.values import Function
from sdeprob.solvers import choice
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.errors import TIME_STEP

MOST_EFFORT = 16
MOST_EFFORT_ON_A_GRID = 4
MOST_COMPONENTS = 128
# for the rule's own value
_TOL = 0.003
_SECONDS = 3.0
_WIDEST_GAP = 0.02  # of the value or of the spread, whichever is larger


def best_rule(
    model: Declaration,
    start: np.ndarray,
    over: np.ndarray | None,
    objective: Any,
    effort: float,
    key: Array,
    progress: bool | None,
) -> StoppingRule:
    if objective is not None:
        raise ValueError("A Stop is optimized for the mean: leave objective out.")
    if model.horizon is not None and model.horizon == model.t0:
        raise ModelError("horizon equals t0, so there is nothing to decide: give a later horizon.")
    streams = np.random.SeedSequence(list(key)).generate_state(4).reshape(2, 2)
    stopping = StoppingProblem.of(model, start, streams[0])
    task = stopping.task
    plain = stopping.task.problem
    if not (stopping.is_anytime.any() or stopping.is_due.any()):
        raise ModelError("No date of the Stop lies after t0 and up to the horizon: change its at or every.")
    if plain.dimension > MOST_COMPONENTS:
        raise ModelError(f"The state has {plain.dimension} components, and with a Stop the limit is {MOST_COMPONENTS}.")
    grid = choice.estimator_or_reason(HJB(), task._replace(problem=stopping.dated, target=Mean()))
    fits_a_grid = not isinstance(grid, str) and not plain.layout.periods and plain.moves_at_random
    if effort > (most := MOST_EFFORT_ON_A_GRID if fits_a_grid else MOST_EFFORT):
        raise ValueError(f"effort is {effort:g}, and the limit for this model is {most}.")

    with progress_bar("optimize_policy", 5.0, progress) as bar:
        if fits_a_grid:
            solved = on_a_grid(stopping, over, effort, scaled(bar.update, 0.4))
        else:
            steps = MonteCarlo(paths=1).estimator(task._replace(problem=stopping.dated)).first(np.inf).steps
            solved = by_regression(stopping, over, (steps or 0) // 2, effort, scaled(bar.update, 0.4))
        ruled = eqx.tree_at(lambda model: model.policy, model, Function(solved.rule), is_leaf=lambda node: node is None)
        own = task._replace(problem=build_problem(ruled), tol=_TOL, key=streams[1], target=Mean())
        outcome = choice.solve(MonteCarlo(), own, effort * _SECONDS, False)
        bar.update(0.2)
        upper, upper_bar = upper_bound(stopping, solved, min(outcome.sizes.steps, 92), effort, scaled(bar.update, 0.4))

    lower = outcome.solution.as_returns(own, outcome.solver, ())
    (value, lower_bar) = lower.summary().loc["mean"]
    spread = float(lower._law.scale())
    upper_bar += outcome.solution.worst(TIME_STEP) * spread
    if not abs(upper - value) - lower_bar - upper_bar <= _WIDEST_GAP * max(abs(value), spread):
        warn(
            f"The rule is worth {value:.4g} ± {lower_bar:.2g}, and the bound on any rule is "
            f"{upper:.4g} ± {upper_bar:.2g}, so it may be well short of the best. Raise effort."
        )
    return dataclasses.replace(solved.rule, reported=np.array([[value, lower_bar], [upper, upper_bar]]))
