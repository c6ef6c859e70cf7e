"""Choosing between the grid and the network."""

from typing import Any

import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import progress_bar
from sdeprob.errors import ModelError, warn
from sdeprob.laws.statistics import CVaR
from sdeprob.pde.dates import unsupported_dates
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.feedback import Policy

MOST_EFFORT = 100
MOST_EFFORT_ON_A_GRID = 4
MOST_LISTED = 256


def best_policy(
    model: Declaration,
    start: np.ndarray,
    over: np.ndarray | None,
    objective: Any,
    effort: float,
    key: Array,
    progress: bool | None,
) -> Policy:
    from sdeprob.control.network import best_network
    from sdeprob.control.on_a_grid import best_on_a_grid

    if objective is not None and not isinstance(objective, CVaR):
        raise ValueError(f"objective must be sp.CVaR(alpha), or left out for the mean; got {objective!r}.")
    if model.horizon is not None and model.horizon == model.t0:
        raise ModelError("horizon equals t0, so no action matters: give a later horizon.")
    if isinstance(model.actions, np.ndarray) and len(model.actions) > MOST_LISTED:
        raise ModelError(f"actions lists {len(model.actions)}, and the limit is {MOST_LISTED}: use sp.Interval.")
    problem = build_problem(model)
    fits_a_grid = problem.dimension <= (1 if model.jumps else 2) and not (problem.priors or unsupported_dates(problem))
    fits_a_grid &= not problem.layout.periods  # a mesh would be unwrapped, and the policy is read wrapped
    if effort > (most := MOST_EFFORT_ON_A_GRID if fits_a_grid else MOST_EFFORT):
        raise ValueError(f"effort is {effort:g}, and the limit for this model is {most}.")
    with progress_bar("optimize_policy", 5.0 * (problem.dimension > 1 or objective is not None), progress) as bar:
        if fits_a_grid:
            policy, warning = best_on_a_grid(model, start, over, objective, effort, bar.update)
        else:
            policy, warning = best_network(model, start, over, objective, effort, bar.update, key)
    if warning:
        warn(warning)
    return policy
