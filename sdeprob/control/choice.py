"""Choosing how to find the best policy: on a grid where the model fits one, and otherwise by training one."""

import dataclasses
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import LONG_SECONDS, progress_bar
from sdeprob.control.actor import Objective
from sdeprob.control.comparison import Comparison, KeptPolicy, compared
from sdeprob.control.task import ControlTask
from sdeprob.errors import ModelError, warn
from sdeprob.laws.statistics import CVaR
from sdeprob.pde.dates import unsupported_dates
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.problem.values import Function

MOST_EFFORT = 100  # for a network, where effort multiplies the iterations
MOST_EFFORT_ON_A_GRID = 4  # where it multiplies both the steps and the nodes along every axis
_MOST_GRID_DATES = 8  # on which a grid of two dimensions chooses a continuous action
MOST_LISTED = 256  # actions, each of which is tried at every node


def best_policy(
    model: Declaration,
    problem: FullProblem,
    start: Float[np.ndarray, " d"],
    over: Float[np.ndarray, "2 d"] | None,
    objective: CVaR | None,
    effort: float,
    key: Array,
    progress: bool | None,
) -> Any:
    """Returns the best policy that is found, or the model's own if that is as good.

    The arguments are those of `Model.optimize_policy`. `problem` is the model's, with no policy if it declares actions.
    """
    # `optimize_policy` imports this module for a stopping problem too, which needs none of these.
    from sdeprob.control.on_a_grid import best_on_a_grid
    from sdeprob.control.training.loop import has_trainable_module, trained_policy

    goal = Objective.of(objective)
    # A CVaR is that of the return from the one start, so only the mean counts over a region.
    task = ControlTask(model, goal, start, over if objective is None else None, problem)
    has_a_module = has_trainable_module(task)
    if model.actions is None and not has_a_module:
        raise ModelError(
            "There is nothing to choose: give actions=[...] or actions=sp.Interval(low, high), or an Equinox module "
            "as policy."
        )
    if model.horizon is not None and model.horizon == model.t0:
        raise ModelError("horizon equals t0, so no action matters: give a later horizon.")
    if isinstance(model.actions, np.ndarray) and len(model.actions) > MOST_LISTED:
        raise ModelError(f"actions lists {len(model.actions)}, and the limit is {MOST_LISTED}: use sp.Interval.")

    if has_a_module:  # it may have switches in time of its own
        task = dataclasses.replace(task, timed=build_problem(model))
    fits_a_grid = not has_a_module and _fits_a_grid(task)
    most_effort = MOST_EFFORT_ON_A_GRID if fits_a_grid else MOST_EFFORT
    if effort > most_effort:
        raise ValueError(f"effort is {effort:g}, and the limit for this model is {most_effort}.")

    rng = np.random.default_rng(key)
    policy: Any  # the library's own, or a user's module
    is_long = problem.dimension > 1 or objective is not None or not fits_a_grid
    with progress_bar("optimize_policy", LONG_SECONDS if is_long else 0.0, progress) as bar:
        if fits_a_grid:
            policy, warning = best_on_a_grid(model._with_policy(None), start, over, objective, effort, bar.update)
        else:
            policy, warning = trained_policy(task, effort, bar.update, rng)
    if model.policy is not None:
        comparison = compared(task, Function(policy), rng)
        # A grid's policy that takes the same actions on every path still adds the states that those never visit.
        is_an_extension = fits_a_grid and comparison.error == 0 and not comparison.is_worse
        if not (comparison.is_better or is_an_extension):
            # A grid's policy is the best but for its mesh, and may win on outcomes that no path reached.
            keeps_the_old = comparison.is_worse or not fits_a_grid
            warning = _no_improvement(comparison, goal, keeps_the_old)
            if keeps_the_old:
                policy = model.policy if isinstance(model.policy, eqx.Module) else KeptPolicy.of(task, policy.view)
    if warning:
        warn(warning)
    return policy


def _no_improvement(comparison: Comparison, objective: Objective, keeps_the_old: bool) -> str:
    old = objective.sense * comparison.old
    new = objective.sense * comparison.new
    outcome = "so the model keeps its own" if keeps_the_old else "so either will do, and the model takes the new one"
    return (
        f"optimize_policy could not improve on the model's policy. On fresh paths that gives {old:.4g}, and the new "
        f"one {new:.4g}, to within {comparison.error:.2g}, {outcome}. If it is not the best already, raise effort."
    )


def _fits_a_grid(task: ControlTask) -> bool:
    """Returns whether policy iteration on a grid can take the model.

    The dimension counts any running extreme. `problem.priors` holds the uncertain parameters.
    """
    problem = task.timed
    most_dimensions = 1 if task.model.jumps else 2
    if problem.dimension > most_dimensions or problem.priors or unsupported_dates(problem):
        return False
    # On each date a grid searches an interval at every node, which in two dimensions takes many seconds.
    if problem.dimension > 1 and not task.has_listed_actions and _dates_with_a_choice(task) > _MOST_GRID_DATES:
        return False
    # A mesh would unwrap a periodic component, whereas paths read the policy at the wrapped state.
    return not problem.layout.periods


def _dates_with_a_choice(task: ControlTask) -> float:
    """Returns the number of dates on which the action matters."""
    problem = task.timed
    if not (problem.dated and task.reads_action(task.open_problem.dated)):
        return 0
    if problem.horizon is None:
        return np.inf
    return find_timeline(problem, problem.horizon, task.start[None]).is_date.sum()
