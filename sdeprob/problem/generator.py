"""The generator `L f = b·∇f + ½ tr(σσᵀ ∇²f) + Σ rate E[f(x + size) - f(x)]`, by forward-mode autodiff."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from sdeprob._runtime.arrays import Array, as_float, divide
from sdeprob._runtime.casts import own_casts
from sdeprob._runtime.entry import public_function
from sdeprob.errors import ModelError
from sdeprob.problem.binding import evaluate
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.events import refuse_custom_events
from sdeprob.problem.expectations import jump_sizes
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.scope import given, untracked_scope
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function


def slope_and_curvature(function: Callable[[Any], Array], x: Any, direction: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the first and the second derivative of `function(x + s direction)` in `s`, at `s = 0`."""

    def slope_at(point: Any) -> jax.Array:
        _, slope = jax.jvp(function, (point,), (direction,))
        return slope

    return jax.jvp(slope_at, (x,), (direction,))


def apply_generator(problem: FullProblem, function: Callable[[Any], Array], point: Point) -> jax.Array:
    """Returns `L function` at a point. The function takes a flat state, and may return an array of any shape.

    The trace is the sum of the second derivatives along the columns of `σ`. So this takes one such derivative for each
    Brownian motion, and forms no Hessian.
    """
    floored = problem.floored(point)  # the coefficients are read here, and the function at the point itself
    _, total = jax.jvp(function, (point.x,), (problem.drift(floored),))
    if problem.noise is not None:
        along_columns = jax.vmap(partial(slope_and_curvature, function, point.x), in_axes=1)
        _, curvatures = along_columns(problem.noise.matrix(floored))
        total += curvatures.sum(0) / 2
    for jump in problem.jumps:
        sizes, probabilities = jump_sizes(jump, floored)
        destinations = point.x + jax.vmap(jump.displacement, in_axes=(0, None))(sizes, len(point.x))
        rate = jump.rate(floored)
        changes = jax.vmap(function)(destinations) - function(point.x)
        total += rate * jnp.tensordot(probabilities, changes, axes=1)
    return total


def generator_of(model: Declaration, problem: FullProblem, f: object) -> Callable[..., jax.Array]:
    """Returns `L f` as a function of `(x, t)`, where `x` has the user's form, with any leading batch axes."""
    require_markov(problem, "generator")
    function = _as_function_of_point(model, "f", f)

    @jax.jit
    def at_one_state(x: jax.Array, t: jax.Array) -> jax.Array:
        return apply_generator(problem, lambda x: function(Point(t, x)), Point(t, x))

    @public_function
    def generator(x: Any, t: Any = model.t0) -> jax.Array:
        return _over_batch(problem, at_one_state, x, t)

    return generator


def quantile_residual_of(model: Declaration, problem: FullProblem, q: object) -> Callable[..., jax.Array]:
    """Returns, as a function of `(x, u, t)`, the residual of a candidate `q` for the return's quantile at level `u`.

    The residual is `∂q/∂t + L q + r - βq - ½ ∂/∂u (D / (∂q/∂u))`, where `r` is the reward, `β` the discount rate and
    `D = |σᵀ∇q|²`. It is 0 for the true quantile function, as `docs/methods.md` explains. The candidate should
    increase with `u`: where `∂q/∂u` is not positive, the last term is taken to be 0.
    """
    require_markov(problem, "quantile_residual")
    if problem.jumps:
        raise ModelError("quantile_residual needs a model with no jumps: with them, quantiles have no local equation.")
    if problem.tracks:
        raise ModelError("quantile_residual needs a model with no track: with one, the state does not fix the law.")
    if "u" in model.params or "u" in problem.layout.keys:
        raise ModelError("quantile_residual gives q its level as u, which clashes with a key of the model: rename it.")
    quantile = _as_function_of_point(model, "q", q)
    # The first of these two derivatives is itself a `Point`, whose `t` is `∂q/∂t` and whose `x` is `∇q`.
    derivatives = jax.grad(lambda point, u: quantile(point, u=u), argnums=(0, 1))

    @jax.jit
    def at_one_state(x: jax.Array, t: jax.Array, u: jax.Array) -> jax.Array:
        point = Point(t, x)
        floored = problem.floored(point)

        def flux(u: jax.Array) -> Array:
            """Returns `D / (∂q/∂u)`."""
            by_point, by_level = derivatives(point, u)
            loading = 0.0 if problem.noise is None else by_point.x @ problem.noise.matrix(floored)
            return divide(jnp.sum(loading**2), by_level)

        by_point, _ = derivatives(point, u)
        generated = apply_generator(problem, lambda x: quantile(Point(t, x), u=u), point)
        linear_terms = by_point.t + generated + problem.reward(floored) - problem.rate(floored) * quantile(point, u=u)
        return linear_terms - jax.grad(flux)(u) / 2

    @public_function
    def residual(x: Any, u: Any, t: Any = model.t0) -> jax.Array:
        return _over_batch(problem, at_one_state, x, t, u)

    return residual


def require_markov(problem: FullProblem, purpose: str) -> None:
    """Refuses dynamics that depend on more than the time and the state. `purpose` names what needs that."""
    refuse_custom_events(purpose, problem.custom_events)
    dynamics = [problem.declared_drift]
    if problem.noise is not None:
        dynamics.append(problem.noise.amplitude)
    for jump in problem.jumps:
        dynamics += [jump.rate, jump.size.draw]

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


def _as_function_of_point(model: Declaration, argument: str, function: object) -> Callable[..., jax.Array]:
    """Returns a user's function as a function of a `Point`. Its keywords are further names that the user's may take."""
    if not callable(function):
        raise ModelError(f"{argument} must be a function of the state; got {function!r}.")

    model = model._with_params(model._resolved_params)

    def at_point(point: Point, **further_names: Array) -> jax.Array:
        scope = {**untracked_scope(model, point), **given(further_names)}
        with own_casts():
            result = evaluate(argument, Function(function), scope)
        return jnp.asarray(as_float(result))

    return at_point


def _over_batch(problem: FullProblem, function: Callable[..., jax.Array], x: Any, *scalars: Any) -> jax.Array:
    """Applies a function of one flat state and some scalars to batches of them, whose batch axes are broadcast."""
    states = jnp.asarray(problem.layout.flatten_batch("x", x))
    size = states.shape[-1]
    arrays = [jnp.asarray(scalar, float) for scalar in scalars]
    batch = jnp.broadcast_shapes(states.shape[:-1], *(array.shape for array in arrays))
    state_rows = jnp.broadcast_to(states, (*batch, size)).reshape(-1, size)
    scalar_rows = [jnp.broadcast_to(array, batch).reshape(-1) for array in arrays]
    results = jax.vmap(function)(state_rows, *scalar_rows)
    return results.reshape(batch + results.shape[1:])
