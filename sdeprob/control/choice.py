"""Choosing how to find the best policy: on a grid where the model fits one, and otherwise by training a network."""

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import LONG_SECONDS, progress_bar
from sdeprob.errors import ModelError, warn
from sdeprob.laws.statistics import CVaR
from sdeprob.pde.dates import unsupported_dates
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.feedback import Policy
from sdeprob.problem.problem import FullProblem

MOST_EFFORT = 100  # for a network, where effort multiplies the iterations
MOST_EFFORT_ON_A_GRID = 4  # where it multiplies both the steps and the nodes along every axis
MOST_LISTED = 256  # actions, each of which is tried at every node


def best_policy(
    model: Declaration,
    start: Float[np.ndarray, " d"],
    over: Float[np.ndarray, "2 d"] | None,
    objective: CVaR | None,
    effort: float,
    key: Array,
    progress: bool | None,
) -> Policy:
    """Returns the best policy for a model that has none. The arguments are those of `Model.optimize_policy`."""
    # `optimize_policy` imports this module for a stopping problem too, which needs neither of these.
    from sdeprob.control.network import best_network
    from sdeprob.control.on_a_grid import best_on_a_grid

    if objective is not None and not isinstance(objective, CVaR):
        raise ValueError(f"objective must be sp.CVaR(alpha), or left out for the mean; got {objective!r}.")
    if model.horizon is not None and model.horizon == model.t0:
        raise ModelError("horizon equals t0, so no action matters: give a later horizon.")
    if isinstance(model.actions, np.ndarray) and len(model.actions) > MOST_LISTED:
        raise ModelError(f"actions lists {len(model.actions)}, and the limit is {MOST_LISTED}: use sp.Interval.")

    problem = build_problem(model)
    fits_a_grid = _fits_a_grid(model, problem)
    most_effort = MOST_EFFORT_ON_A_GRID if fits_a_grid else MOST_EFFORT
    if effort > most_effort:
        raise ValueError(f"effort is {effort:g}, and the limit for this model is {most_effort}.")

    is_long = problem.dimension > 1 or objective is not None
    with progress_bar("optimize_policy", LONG_SECONDS if is_long else 0.0, progress) as bar:
        if fits_a_grid:
            policy, warning = best_on_a_grid(model, start, over, objective, effort, bar.update)
        else:
            policy, warning = best_network(model, start, over, objective, effort, bar.update, key)
    if warning:
        warn(warning)
    return policy


def _fits_a_grid(model: Declaration, problem: FullProblem) -> bool:
    """Returns whether policy iteration on a grid can take the model.

    The dimension counts any running extreme. `problem.priors` holds the uncertain parameters.
    """
    most_dimensions = 1 if model.jumps else 2
    if problem.dimension > most_dimensions or problem.priors or unsupported_dates(problem):
        return False
    # A mesh would unwrap a periodic component, whereas paths read the policy at the wrapped state.
    return not problem.layout.periods
