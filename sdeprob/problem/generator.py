"""The generator `L f = b·∇f + ½ tr(σσᵀ ∇²f)`, by forward-mode autodiff."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sdeprob.arrays import Array, as_float
from sdeprob.errors import ModelError
from sdeprob.problem.binding import evaluate
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.problem import Problem
from sdeprob.problem.scope import state_scope
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function


def apply_generator(problem: Problem, function: Callable[[Array], Array], point: Point) -> Array:
    """`L function` at a point. It takes one second derivative per Brownian motion, and no Hessian."""

    def slope(x: Array, direction: Array) -> Array:
        return jax.jvp(function, (x,), (direction,))[1]

    def curvature(direction: Array) -> Array:
        return jax.jvp(lambda x: slope(x, direction), (point.x,), (direction,))[1]

    inside = problem.floored(point)
    transport = slope(point.x, problem.drift(inside))
    if problem.noise is None:
        return transport
    return transport + jax.vmap(curvature, in_axes=1)(problem.noise.matrix(inside)).sum(0) / 2


def generator_of(model: Declaration, problem: Problem, f: Any) -> Callable[..., Array]:
    """`L f` as a function of states in the user's form, with any leading batch axes."""
    if not callable(f):
        raise ModelError(f"f must be a function of the state; got {f!r}.")
    require_markov(problem, "generator")

    def at_one_state(flat: Array, t: Array) -> Array:
        def function(x: Array) -> Array:
            return jnp.asarray(as_float(evaluate("f", Function(f), state_scope(model, Point(t, x)))))

        return apply_generator(problem, function, Point(t, flat))

    def generator(x: Any, t: Any = model.t0) -> Array:
        flat = jnp.asarray(problem.layout.flatten_batch("x", x))
        times = jnp.broadcast_to(jnp.asarray(t, float), flat.shape[:-1])
        results = jax.vmap(at_one_state)(flat.reshape(-1, problem.dimension), times.reshape(-1))
        return results.reshape(flat.shape[:-1] + results.shape[1:])

    return generator


def require_markov(problem: Problem, purpose: str) -> None:
    """Refuse dynamics that depend on more than the time and the state."""
    dynamics = [problem.declared_drift] + ([] if problem.noise is None else [problem.noise.amplitude])
    if any(coefficient.reads("accrued", "discount") for coefficient in dynamics):
        raise ModelError(
            f"{purpose} needs dynamics that depend on t and x alone, but policy reads accrued or discount. "
            "Make them components of the state."
        )
