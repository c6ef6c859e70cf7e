"""The law of the standardised return. It changes slowly with the state, and has a smaller basis of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, root
from sdeprob._runtime.compiling import jit_linear_algebra
from sdeprob.problem.problem import FullProblem
from sdeprob.solvers.bellman.basis import Ridges, ScatteredBasis, slopes_of, steepness_for
from sdeprob.solvers.bellman.generator.galerkin import Collocation, moves_in_time, penalty
from sdeprob.solvers.bellman.generator.moments import collocation, gradients_of
from sdeprob.solvers.bellman.generator.operator import GeneratorOperator, Representation, Weights
from sdeprob.solvers.bellman.nodes import Nodes
from sdeprob.solvers.iteration import anderson, differentiable_fixed_point

_LEAST_VARIANCE = 0.01  # of the mean one, below which its errors would decide the shape
# beside the moments' ridges, since a shape may have fronts; on their weights
_STEEPER = 1.2
_PENALTY = 1e-6
_FASTEST = 16  # times `1 / step`: at such a rate the shape is at its local balance, and more only adds stiffness
_MOST_RATIO = 2.4  # of two steps in time, up to which BDF2 is stable


class ShapeBasis(eqx.Module):
    """1, and ridges whose summaries are the mean and the variance."""

    basis: ScatteredBasis
    summaries: Float[Array, "2 function"]
    shift: Float[Array, " 2"]
    ridges: Ridges

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " function"]:
        return jnp.append(1.0, self.ridges(self.inputs(x)))

    def inputs(self, x: Array) -> Array:
        return jnp.append(
            self.basis.coordinates.warped(x), 1.3 * jnp.arcsinh(self.summaries @ self.basis(x) - self.shift)
        )


class Shapes(NamedTuple):
    weights: Float[Array, "time function value"]
    history: Float[Array, "iteration function value"]
    records: Any


@partial(jit_linear_algebra, static_argnames="count", is_small=True)
def placed_shape_basis(basis: ScatteredBasis, states: Array, moments: Array, count: int) -> ShapeBasis:
    states = states[:1024]
    moments = jax.lax.stop_gradient(moments[0])
    values = jax.vmap(basis)(states) @ moments.T
    centre = values.mean(0)
    # A summary that hardly varies would only magnify its own errors.
    spread = abs(values - centre).mean(0) + 0.02 * jnp.array([root(centre[1]), abs(centre[1])])
    shape = ShapeBasis(basis, divide(moments, spread[:, None]), divide(centre, spread), Ridges(None, None))
    slopes = slopes_of(lambda x: moments[1] @ basis(x), basis.coordinates, states)
    steepness = _STEEPER * steepness_for(count, min(states.shape[1], 3))
    return eqx.tree_at(
        lambda one: one.ridges, shape, Ridges.drawn(jax.vmap(shape.inputs)(states), slopes, count - 1, steepness)
    )


class Tables(NamedTuple):
    """All that the shape's equation needs of the model, on an orthonormal basis."""

    operator: GeneratorOperator  # with `v` and `w` for every time, and no term for `w` in `generated`
    whitening: Float[Array, "function function"]  # from that basis' weights to those of the `ShapeBasis`
    damping: Float[Array, "function function"]  # of the functions that the nodes hardly see
    moments: Float[Array, "2 node"]
    rate: Float[Array, ""]
    changing: tuple[Collocation, ShapeBasis] | None  # to tabulate the generator again, if it depends on time


@jit_linear_algebra
def tabulate(
    problem: FullProblem, functions: ShapeBasis, nodes: Nodes, moments: Array, times: Array | None, is_coarse: Array
) -> Tables:
    points = collocation(problem, functions.basis.coordinates, nodes.states, is_coarse)
    raw = jax.vmap(functions)(nodes.states)
    (wide, gradient) = gradients_of(functions.basis, nodes.states)
    count = raw.shape[1]
    kept = jnp.where(is_coarse & (np.arange(count) >= count // 2), 0.0, 1.0)
    identity = np.eye(count)
    gram = (raw * kept).T * points.weights @ (raw * kept) + max(_PENALTY, penalty()) * identity
    whitening = kept[:, None] * solve_triangular(jnp.linalg.cholesky(gram), identity, lower=True).T
    values = raw @ whitening
    test = values.T * points.weights

    @jax.checkpoint
    def loadings(row: tuple[Array, Array]) -> Array:
        t, moments = row
        variance = wide @ moments[1]
        variance = root(variance**2 + (_LEAST_VARIANCE * points.weights @ abs(variance)) ** 2)[:, None]
        both = jax.vmap(lambda weights: points.loadings(gradient(weights), t))(moments)
        return divide(both, jnp.stack([root(variance), 2 * variance]))

    read_at = problem.t0[None] if times is None else _just_after(times)
    v, w = jax.lax.map(loadings, (read_at, moments[: len(read_at)])).swapaxes(0, 1)
    changing = (points, functions) if moves_in_time(problem) else None
    generated = slopes = None
    if not changing:
        generated, slopes = _motion(points, functions, values, whitening, problem.t0)
    damping = nodes.rate * (identity - test @ values)
    return Tables(
        GeneratorOperator(values, test, generated, slopes, v, w),
        whitening,
        damping,
        moments[0] @ wide.T,
        nodes.rate,
        changing,
    )


def _motion(
    points: Collocation, functions: ShapeBasis, values: Array, whitening: Array, t: Array
) -> tuple[Array, Array]:
    generated = points.generated(functions, t) @ whitening
    if points.problem.reflectors:
        generated += values @ (whitening.T @ points.walls(functions, t)[0] @ whitening)
    return generated, points.slopes(functions, t) @ whitening


def _just_after(times: Array) -> Array:
    """Coefficients are read inside each step, since one may switch at its end."""
    return times[:-1] + jnp.diff(times) / 64


@partial(jit_linear_algebra, static_argnames="steps")
def solve_shapes(tables: Tables, times: Array | None, representation: Representation, steps: int) -> Shapes:
    """With no times it takes so many steps towards the stationary law. Otherwise it marches back by BDF2."""
    (values, test, *fixed, all_v, all_w), whitening, damping, (mean, variance), rate, changing = tables
    count = len(whitening)

    def backup_at(t: Array, v: Array, w: Array, length: Array, target: Weights | None) -> Callable[[Weights], Any]:
        """A move of each state's law, carried back to the basis implicitly. It also drifts to any `target`."""
        generated, slopes = _motion(*changing, values, whitening, t) if changing else fixed
        slowing = jax.lax.rsqrt(jnp.maximum(length * (v**2 + w**2).sum(1, keepdims=True) / 2 / _FASTEST, 1))
        generated += (slopes * (slowing * w)[..., None]).sum(1)
        operator = GeneratorOperator(values, test, generated, slopes, slowing * v, slowing * w)
        move = representation.mover(operator, length)
        carry_back = jnp.linalg.inv(np.eye(count) - length * (test @ generated - damping))

        def backup(weights: Weights) -> tuple[Weights, Any]:
            moved, record = move(weights, None if target is None else (target - weights) / length)
            change = carry_back @ (moved - length * damping @ weights)
            return weights + change, (weights, record)

        return backup

    if times is None:
        first = jax.lax.stop_gradient(test @ representation.initial(mean, root(variance)))
        backup = backup_at(None, all_v[0], all_w[0], representation.length / rate, None)
        weights, (history, records) = differentiable_fixed_point(backup, first, steps)
        return Shapes(whitening @ weights[None], whitening @ history, records)

    def back(carry: Any, t: Array, length: Array, v: Array, w: Array) -> Any:
        later, latest, before, _ = carry
        ratio = jnp.where(length < _MOST_RATIO * before, divide(length, before), 0)
        target = later + ratio**2 / (1 + 2 * ratio) * (later - latest)
        span = length * (1 + ratio) / (1 + 2 * ratio)
        weights, records = anderson(backup_at(t, v, w, span, target), later, representation.sweeps)
        return weights, later, length, jax.tree.map(lambda array: array[-1], records[1])

    @jax.checkpoint
    def step(carry: Any, row: tuple[Array, ...]) -> tuple[Any, Any]:
        carry = jax.lax.cond(row[1] > 0, back, lambda carry, *_: carry, carry, *row)
        return carry, (carry[0], carry[3])

    last = jnp.zeros((count, len(representation.readout.matrix)))
    rows = (_just_after(times), jnp.diff(times), all_v, all_w)
    carry = (last, last, 0 * times[0], representation.blank_record)
    weights, records = jax.lax.scan(step, carry, rows, reverse=True)[1]
    weights = whitening @ jnp.concatenate([weights, last[None]])
    return Shapes(weights, weights[::-1], jax.tree.map(lambda array: array[::-1], records))
