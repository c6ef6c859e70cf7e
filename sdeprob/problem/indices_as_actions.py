"""Refusing a policy that gives the index of a listed action, as an agent does, where the action itself is needed.

A policy may give an action that is not listed. So only whole numbers that all look like indices are refused.
"""

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.binding import evaluate
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.lookups import states_around
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.scope import policy_scope

_DISTANCES = (1e-2, 1e2)  # the range of distances from the start at which the policy is tried, relative to 1 + |start|


def check_policy_gives_actions(model: Declaration, problem: FullProblem, start: Array) -> None:
    """Raises an error if the policy gives several integers, which all index `actions` and are not all among them."""
    actions = model.actions
    if model._policy is None or not isinstance(actions, np.ndarray) or is_traced(problem, start):
        return

    def decision(x: Array) -> Array:
        chosen = evaluate("policy", model._policy, policy_scope(model, problem.point(problem.t0, x)))
        return jnp.zeros(()) if values.is_distribution(chosen) else jnp.asarray(chosen)

    if not jnp.issubdtype(jax.eval_shape(decision, start).dtype, jnp.integer):
        return
    decisions = jax.jit(jax.vmap(decision))(states_around(start, *_DISTANCES))
    if is_traced(decisions):
        return
    given = np.unique(decisions)
    unlisted = np.setdiff1d(given, actions)
    if len(given) > 1 and len(unlisted) and np.isin(given, np.arange(len(actions))).all():
        raise ModelError(
            f"policy gives {unlisted[0]}, which is not in actions. If that is an index, give "
            "jnp.asarray(actions)[index]. If it is meant as an action, give it as a float."
        )
