"""Linear feedbacks that stabilise the plant near its start, from the Riccati equation of its linearisation.

Under a constant action an unstable plant runs away, and its paths say little about the states that matter. So training
starts from one of these, if its simulated return is better.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.linalg import solve_continuous_are

from sdeprob._runtime.arrays import Array
from sdeprob.control.task import ACTION, ControlTask

_MOST_COMPONENTS = 256  # of a state, since the Riccati equation costs their cube
_TRIMS = 3  # Newton's steps towards the action that holds the start still
_LEAST_COST = 1e-6  # the share of the largest eigenvalue of a cost, to which its others are raised
_ACTION_COSTS = (1.0, 100.0)  # of half an interval, beside a cost of 1 for a unit of each component


class Feedback(NamedTuple):
    """The flat action `at_start + slope @ (x - start)`."""

    at_start: Float[np.ndarray, " action"]
    slope: Float[np.ndarray, "action d"]


class _Expansion(NamedTuple):
    """The drift to first order and the cost to second, in the state and the action. The cost is minus the gain."""

    drift: Float[Array, " d"]
    by_state: Float[Array, "d d"]
    by_action: Float[Array, "d action"]
    cost_slopes: tuple[Float[Array, " d"], Float[Array, " action"]]
    cost_curvatures: tuple[Float[Array, "d d"], Float[Array, "action action"]]


def regulators(
    task: ControlTask, low: Float[np.ndarray, " action"], high: Float[np.ndarray, " action"], discount_rate: float
) -> list[Feedback]:
    """Returns the best feedback for the model's own cost, and some that only hold the start. Any may be missing.

    The latter serve where the reward says nothing near the start, as when only a crash is paid for.
    """
    if len(task.start) > _MOST_COMPONENTS:
        return []
    expand = jax.jit(lambda action: _expansion(task, action))
    action = (low + high) / 2
    for _ in range(_TRIMS):
        expansion = jax.device_get(expand(action))
        if not all(np.isfinite(part).all() for part in jax.tree.leaves(expansion)):
            return []
        expanded_at = action
        action = np.clip(action - np.linalg.pinv(expansion.by_action) @ expansion.drift, low, high)

    own_costs = (_positive(expansion.cost_curvatures[0]), _positive(expansion.cost_curvatures[1]))
    problems = [(expansion._replace(cost_curvatures=own_costs), discount_rate)]
    no_slopes = (np.zeros_like(task.start), np.zeros_like(action))
    for cost in _ACTION_COSTS:
        costs = (np.eye(len(task.start)), cost * np.diag(4 / np.maximum(high - low, np.finfo(np.float32).tiny) ** 2))
        problems.append((expansion._replace(cost_slopes=no_slopes, cost_curvatures=costs), 0.0))
    solved = (_best_feedback(expanded_at, *problem) for problem in problems)
    return [feedback for feedback in solved if feedback is not None]


def _expansion(task: ControlTask, action: Float[Array, " action"]) -> _Expansion:
    """Returns the derivatives at the start, under this action."""
    first = task.first_point

    def drift_and_cost(x: Array, action: Array) -> tuple[Array, Array]:
        problem = task.open_problem.given({ACTION: action.reshape(task.action_shape)})
        point = first._replace(x=x)
        return problem.drift(point), -task.objective.sense * problem.reward(point)

    def slopes(x: Array, action: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        return jax.jacfwd(drift_and_cost, (0, 1))(x, action)

    x = jnp.asarray(first.x)
    (by_state, by_action), cost_slopes = slopes(x, action)
    curvatures = jax.jacfwd(lambda *arguments: slopes(*arguments)[1], (0, 1))(x, action)
    drift, _ = drift_and_cost(x, action)
    return _Expansion(drift, by_state, by_action, cost_slopes, (curvatures[0][0], curvatures[1][1]))


def _positive(matrix: Float[Array, "n n"]) -> Float[np.ndarray, "n n"]:
    """Returns the nearest symmetric matrix that is positive definite, unless no eigenvalue is positive."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, _LEAST_COST * max(values.max(), 0))) @ vectors.T


def _best_feedback(action: Float[np.ndarray, " action"], local: _Expansion, discount_rate: float) -> Feedback | None:
    """Solves the discounted regulator, or returns `None` if it has no stabilising solution.

    Let the drift be `c + A x + B u` and the cost `q·x + r·u + (xᵀQx + uᵀRu) / 2`, in deviations from the start and from
    `action`. The cost to go is `p·x + xᵀPx / 2`, where `P` solves Riccati's equation for `A - β / 2`. With
    `K = R⁻¹BᵀP`, the best action is `u = -K x - R⁻¹(r + Bᵀp)`, and `(β - (A - BK)ᵀ) p = q + P c - Kᵀr`.
    """
    state_slope, action_slope = local.cost_slopes
    state_cost, action_cost = local.cost_curvatures
    identity = np.eye(len(local.drift))
    try:
        discounted = local.by_state - discount_rate / 2 * identity
        quadratic = solve_continuous_are(discounted, local.by_action, state_cost, action_cost)
        gain = np.linalg.solve(action_cost, local.by_action.T @ quadratic)
        closed_loop = local.by_state - local.by_action @ gain
        forcing = state_slope + quadratic @ local.drift - gain.T @ action_slope
        linear = np.linalg.solve(discount_rate * identity - closed_loop.T, forcing)
    except (np.linalg.LinAlgError, ValueError):
        return None
    return Feedback(action - np.linalg.solve(action_cost, action_slope + local.by_action.T @ linear), -gain)
