"""The generator `L f = b·∇f + ½ tr(σσᵀ ∇²f) + Σ rate E[f(x + size) - f(x)]`, by forward-mode autodiff."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sdeprob._runtime.arrays import Array, as_float, divide
from sdeprob.errors import ModelError
from sdeprob.problem.binding import evaluate
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.events import refuse_custom_events
from sdeprob.problem.expectations import jump_sizes
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.scope import given, untracked_scope
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function


def apply_generator(problem: FullProblem, function: Callable[[Array], Array], point: Point) -> Array:
    """`L function` at a point. It takes one second derivative per Brownian motion, and no Hessian."""

    def slope(x: Array, direction: Array) -> Array:
        return jax.jvp(function, (x,), (direction,))[1]

    def curvature(direction: Array) -> Array:
        return jax.jvp(lambda x: slope(x, direction), (point.x,), (direction,))[1]

    inside = problem.floored(point)
    total = slope(point.x, problem.drift(inside))
    if problem.noise is not None:
        total += jax.vmap(curvature, in_axes=1)(problem.noise.matrix(inside)).sum(0) / 2
    for jump in problem.jumps:
        sizes, chances = jump_sizes(jump, inside)
        landed = point.x + jax.vmap(jump.displacement, (0, None))(sizes, len(point.x))
        total += jump.rate(inside) * jnp.tensordot(chances, jax.vmap(function)(landed) - function(point.x), 1)
    return total


def generator_of(model: Declaration, problem: FullProblem, f: Any) -> Callable[..., Array]:
    """`L f` as a function of states in the user's form, with any leading batch axes."""
    require_markov(problem, "generator")
    function = _bound(model, "f", f)

    @jax.jit
    def at_one_state(x: Array, t: Array) -> Array:
        return apply_generator(problem, lambda x: function(Point(t, x)), Point(t, x))

    def generator(x: Any, t: Any = model.t0) -> Array:
        return _at_each(problem, at_one_state, x, t)

    return generator


def quantile_residual_of(model: Declaration, problem: FullProblem, q: Any) -> Callable[..., Array]:
    """`∂q/∂t + L q + r - βq - ½ ∂/∂u (D / (∂q/∂u))`, with `D = |σᵀ∇q|²`."""
    require_markov(problem, "quantile_residual")
    if problem.jumps:
        raise ModelError("quantile_residual needs a model with no jumps: with them, quantiles have no local equation.")
    if problem.tracks:
        raise ModelError("quantile_residual needs a model with no track: with one, the state does not fix the law.")
    if "u" in (*model.params, *problem.layout.keys):
        raise ModelError("quantile_residual gives q its level as u, which clashes with a key of the model: rename it.")
    quantile = _bound(model, "q", q)

    @jax.jit
    def at_one_state(x: Array, t: Array, u: Array) -> Array:
        point = Point(t, x)
        inside = problem.floored(point)
        slopes = jax.grad(lambda point, u: quantile(point, u=u), (0, 1))

        def flux(u: Array) -> Array:
            by_point, by_level = slopes(point, u)
            loads = 0.0 if problem.noise is None else by_point.x @ problem.noise.matrix(inside)
            return divide(jnp.sum(loads**2), by_level)

        motion = slopes(point, u)[0].t + apply_generator(problem, lambda x: quantile(Point(t, x), u=u), point)
        return motion + problem.reward(inside) - problem.rate(inside) * quantile(point, u=u) - jax.grad(flux)(u) / 2

    def residual(x: Any, u: Any, t: Any = model.t0) -> Array:
        return _at_each(problem, at_one_state, x, t, u)

    return residual


def require_markov(problem: FullProblem, purpose: str) -> None:
    """Refuse dynamics that depend on more than the time and the state."""
    refuse_custom_events(purpose, problem.custom_events)
    dynamics = [problem.declared_drift, *(part for jump in problem.jumps for part in (jump.rate, jump.size.draw))]
    dynamics += [] if problem.noise is None else [problem.noise.amplitude]
    if any(coefficient.reads("accrued", "discount") for coefficient in dynamics):
        raise ModelError(
            f"{purpose} needs dynamics that depend on t and x alone, but policy reads accrued or discount. "
            "Make them components of the state."
        )
    if any(coefficient.reads("tracked") for coefficient in dynamics):
        raise ModelError(f"{purpose} needs dynamics that depend on t and x alone, but they read a name in track.")
    if problem.priors:
        raise ModelError(
            f"{purpose} needs one value for each parameter: fix {', '.join(problem.priors)} with replace(params=...)."
        )


def _bound(model: Declaration, argument: str, function: Any) -> Callable[..., Array]:
    if not callable(function):
        raise ModelError(f"{argument} must be a function of the state; got {function!r}.")

    def at(point: Point, **names: Array) -> Array:
        scope = {**untracked_scope(model, point), **given(names)}
        return jnp.asarray(as_float(evaluate(argument, Function(function), scope)))

    return at


def _at_each(problem: FullProblem, function: Callable[..., Array], x: Any, *numbers: Any) -> Array:
    """A function of one flat state and some numbers, with the batch axes of all of them broadcast."""
    flat = jnp.asarray(problem.layout.flatten_batch("x", x))
    arrays = [jnp.asarray(one, float) for one in numbers]
    batch = jnp.broadcast_shapes(flat.shape[:-1], *(array.shape for array in arrays))
    states = jnp.broadcast_to(flat, (*batch, flat.shape[-1])).reshape(-1, flat.shape[-1])
    results = jax.vmap(function)(states, *(jnp.broadcast_to(array, batch).reshape(-1) for array in arrays))
    return results.reshape(batch + results.shape[1:])
