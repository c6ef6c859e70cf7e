"""A recurrence `x[k + 1] = f(x[k], inputs[k])`, whose gradient costs little more than its value.

JAX differentiates a loop one turn at a time, and for a small state XLA then spends its time on starting tiny kernels.
Here the derivatives of all steps are computed at once, along the known path. Only the linear recurrence

    dx[k + 1] = (∂f/∂x) dx[k] + df

remains in a loop, where `df` is the change that comes from the inputs. `benchmarks/README.md` times both ways.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Float

from sdeprob._runtime.arrays import Array

# It is called as `step(shared, state, step_inputs)`, and must close over no traced value.
Step: TypeAlias = Callable[[Any, Array, Any], Array]

MOST_WITH_JACOBIANS = 16  # numbers in a state, beyond which its Jacobians cost more than they save


def recurrence(step: Step, shared: Any, first: Float[Array, " d"], inputs: Any) -> Float[jax.Array, "step d"]:
    """Returns the state after each step. The arrays in `inputs` have the steps on their first axis."""
    if len(first) > MOST_WITH_JACOBIANS:
        return _in_a_loop(jax.checkpoint(step, prevent_cse=False), shared, first, inputs)
    return _with_jacobians(step, shared, first, inputs)


def _in_a_loop(step: Step, shared: Any, first: Array, inputs: Any) -> jax.Array:
    def advance(state: Array, step_inputs: Any) -> tuple[Array, Array]:
        state = step(shared, state, step_inputs)
        return state, state

    return jnp.asarray(jax.lax.scan(advance, first, inputs)[1])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_jacobians(step: Step, shared: Any, first: Array, inputs: Any) -> jax.Array:
    return _in_a_loop(step, shared, first, inputs)


@_with_jacobians.defjvp
def _jvp(step: Step, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    shared, first, inputs = primals
    shared_tangent, first_tangent, inputs_tangent = tangents
    states = _with_jacobians(step, *primals)
    before = jnp.concatenate([first[None], states[:-1]])
    jacobians = jax.vmap(jax.jacfwd(step, 1), (None, 0, 0))(shared, before, inputs)

    def all_steps(shared: Any, inputs: Any) -> Array:
        return jax.vmap(step, (None, 0, 0))(shared, before, inputs)

    def linear_step(_: None, tangent: Array, step_inputs: tuple[Array, Array]) -> Array:
        jacobian, change = step_inputs
        return (jacobian * tangent).sum(1) + change

    _, changes = jax.jvp(all_steps, (shared, inputs), (shared_tangent, inputs_tangent))
    return states, _in_a_loop(linear_step, None, first_tangent, (jacobians, changes))
