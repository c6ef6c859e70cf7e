"""Solving for the *shape*: the law of the standardised return, whose equation is in `operator.py`.

The shape changes slowly with the state, so it has a smaller basis and fewer nodes than the moments. One *backup* moves
the law at each node by the solver's own step, and carries that move back to the basis implicitly. A stationary shape is
the backup's fixed point. In time, a few backups solve each step of the backward differentiation formula BDF2.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float, PyTree

from sdeprob._runtime.arrays import Array, ArrayLike, divide, root
from sdeprob._runtime.compiling import jit_linear_algebra
from sdeprob.problem.problem import FullProblem
from sdeprob.solvers.bellman.basis import PLACING_STATES, Ridges, ScatteredBasis, steepness_for, warped_gradients
from sdeprob.solvers.bellman.generator.galerkin import Collocation, least_penalty, operator_reads_time
from sdeprob.solvers.bellman.generator.moments import values_and_gradient_map
from sdeprob.solvers.bellman.generator.operator import GeneratorOperator, ShapeRepresentation
from sdeprob.solvers.bellman.nodes import ScatteredNodes
from sdeprob.solvers.iteration import anderson, differentiable_fixed_point

_RELATIVE_STEEPNESS = 1.2  # of the ridges, beside those of the moments, since a shape may have fronts
_MOST_RESOLVED_DIMENSIONS = 3  # in more, the ridges stay as steep as they are in this many
_LEAST_SUMMARY_SPREAD = 0.02  # of a moment's size; a summary that hardly varies would only magnify its own errors
_SUMMARY_SCALE = 1.3  # of a summary among the ridges' inputs, where a coordinate has 1; saved fields depend on it
_PENALTY = 1e-6  # on the squared weights of the basis

_LEAST_VARIANCE = 0.01  # of the mean variance over the nodes; below that, the variance's errors would decide the shape
_FASTEST_RATE = 16  # times `1 / step`: at such a rate the shape is at its local balance, and more only adds stiffness
_MOST_STEP_RATIO = 2.4  # of a step in time to the one before, up to which BDF2 is stable


class ShapeBasis(eqx.Module):
    """The constant 1, and then ridges whose two summaries are the mean and the variance of the return.

    Its field names and its formula are part of the format of a saved field.

    Attributes:
        basis: That of the moments.
        summaries: The weights on `basis` of the mean and of the variance, each over its spread among the nodes.
        shift: The average of each of those over the nodes.
    """

    basis: ScatteredBasis
    summaries: Float[Array, "2 function"]
    shift: Float[Array, " 2"]
    ridges: Ridges

    def __call__(self, x: Float[Array, " d"]) -> Float[jax.Array, " shape_function"]:
        """Returns the value of each function at one state."""
        return jnp.append(1.0, self.ridges(_ridge_inputs(self.basis, self.summaries, self.shift, x)))


def _ridge_inputs(
    basis: ScatteredBasis, summaries: Float[Array, "2 function"], shift: Float[Array, " 2"], x: Float[Array, " d"]
) -> Float[jax.Array, " input"]:
    """Returns the warped coordinates of a state, followed by its mean and its variance, centred and warped likewise."""
    centred = summaries @ basis(x) - shift
    return jnp.append(basis.coordinates.warped(x), _SUMMARY_SCALE * jnp.arcsinh(centred))


@partial(jit_linear_algebra, static_argnames="count", is_small=True)
def placed_shape_basis(
    basis: ScatteredBasis, states: Float[jax.Array, "node d"], moments: Float[jax.Array, "time 2 function"], count: int
) -> ShapeBasis:
    """Returns a basis of `count` functions that suits these states, and the moments at the first time."""
    states = states[:PLACING_STATES]
    first_moments = jax.lax.stop_gradient(moments[0])
    at_states = jax.vmap(basis)(states) @ first_moments.T
    centre = at_states.mean(0)
    typical_variance = centre[1]
    sizes = jnp.array([root(typical_variance), jnp.abs(typical_variance)])  # in the units of a mean and of a variance
    spread = jnp.abs(at_states - centre).mean(0) + _LEAST_SUMMARY_SPREAD * sizes
    summaries = divide(first_moments, spread[:, None])
    shift = divide(centre, spread)

    inputs = jax.vmap(partial(_ridge_inputs, basis, summaries, shift))(states)
    variance_slopes = warped_gradients(lambda x: first_moments[1] @ basis(x), basis.coordinates, states)
    steepness = _RELATIVE_STEEPNESS * steepness_for(count, min(states.shape[1], _MOST_RESOLVED_DIMENSIONS))
    return ShapeBasis(basis, summaries, shift, Ridges.drawn(inputs, variance_slopes, count - 1, steepness))


class _GeneratorTables(NamedTuple):
    """The generator's action on the orthonormal basis `ψ` at one time."""

    generated: Float[jax.Array, "node function"]  # `L ψ`, with the terms of any reflection
    slopes: Float[jax.Array, "node motion function"]  # `σᵀ∇ψ`


class ShapeEquation(NamedTuple):
    """All that the shape's equation needs of the model, tabulated for a basis `ψ` that is orthonormal over the nodes.

    Attributes:
        values: `ψ` at the nodes.
        test: The matrix that projects values at the nodes onto `ψ`.
        whitening: The matrix that takes weights on `ψ` to weights on the `ShapeBasis`.
        generator: Its tables, or if it depends on time, what is needed to tabulate it at any time.
        v: `σᵀ∇V / s` for each step in time. A stationary problem has one step.
        w: `σᵀ∇s / s` for each step in time.
        damping: The rates at which weights decay. They are near 0 except for functions that the nodes hardly see.
        moments: The mean and the variance at the nodes, at the first time.
        rate: The discount rate of the nodes' measure.
    """

    values: Float[jax.Array, "node function"]
    test: Float[jax.Array, "function node"]
    whitening: Float[jax.Array, "function function"]
    generator: _GeneratorTables | tuple[Collocation, ShapeBasis]
    v: Float[jax.Array, "step node motion"]
    w: Float[jax.Array, "step node motion"]
    damping: Float[Array, "function function"]
    moments: Float[jax.Array, "2 node"]
    rate: Float[Array, ""]

    def generator_at(self, t: ArrayLike) -> _GeneratorTables:
        """Returns the generator's tables at this time."""
        if isinstance(self.generator, _GeneratorTables):
            return self.generator
        points, functions = self.generator
        return _tabulate_generator(points, functions, self.values, self.whitening, t)


@jit_linear_algebra
def shape_equation(
    problem: FullProblem,
    functions: ShapeBasis,
    nodes: ScatteredNodes,
    moments: Float[jax.Array, "time 2 function"],
    times: Float[jax.Array, " time"] | None,
    is_coarse: Bool[Array, ""],
) -> ShapeEquation:
    """Returns the shape's equation, given the moments. A coarse level uses half of the nodes and functions."""
    points = Collocation.on(problem, functions.basis.coordinates, nodes.states, is_coarse)
    raw_values = jax.vmap(functions)(nodes.states)
    whitening = _whitening(raw_values, points.weights, is_coarse)
    values = raw_values @ whitening
    test = values.T * points.weights
    # The penalty leaves `⟨ψ, ψ⟩` short of the identity in just those directions that the nodes hardly see.
    damping = nodes.rate * (np.eye(len(whitening)) - test @ values)
    moment_basis_values, gradient_of = values_and_gradient_map(functions.basis, nodes.states)

    @jax.checkpoint
    def v_and_w(time_and_moments: tuple[jax.Array, jax.Array]) -> Array:
        """Returns `σᵀ∇V / s` and `σᵀ∇s / s`, which is `σᵀ∇s² / (2 s²)`, stacked."""
        t, weights = time_and_moments
        fitted_variance = moment_basis_values @ weights[1]
        least_variance = (_LEAST_VARIANCE * points.weights) @ jnp.abs(fitted_variance)
        # A fitted variance may be near 0 or negative. This floor is smooth, so that `v` and `w` stay differentiable.
        variance = root(fitted_variance**2 + least_variance**2)[:, None]
        loadings = jax.vmap(lambda moment: points.loadings(gradient_of(moment), t))(weights)
        return divide(loadings, jnp.stack([root(variance), 2 * variance]))

    step_times = problem.t0[None] if times is None else _just_inside_steps(times)
    # Each step takes the moments at its earlier end, where its implicit equation holds. So those at the last time,
    # whose variance is 0, are never used.
    # The axes go from `[step, 2, node, motion]` to `[2, step, node, motion]`.
    v, w = jax.lax.map(v_and_w, (step_times, moments[: len(step_times)])).swapaxes(0, 1)

    generator: _GeneratorTables | tuple[Collocation, ShapeBasis] = (points, functions)
    if not operator_reads_time(problem):
        generator = _tabulate_generator(points, functions, values, whitening, problem.t0)
    first_moments = moments[0] @ moment_basis_values.T
    return ShapeEquation(values, test, whitening, generator, v, w, damping, first_moments, nodes.rate)


def _whitening(
    values: Float[jax.Array, "node function"], node_weights: Float[Array, " node"], is_coarse: Bool[Array, ""]
) -> Float[jax.Array, "function function"]:
    """Returns the matrix `W` for which `values @ W` is orthonormal over the nodes, but for a small penalty.

    It is the inverse of the Gram matrix's Cholesky factor. On a coarse level it drops the later half of the functions.

    That factor is triangular, so the earlier orthonormal functions do not involve the dropped ones.
    """
    count = values.shape[1]
    identity = np.eye(count)
    kept = jnp.where(jnp.logical_and(is_coarse, np.arange(count) >= count // 2), 0.0, 1.0)
    kept_values = values * kept
    gram = (kept_values.T * node_weights) @ kept_values + max(_PENALTY, least_penalty()) * identity
    return kept[:, None] * solve_triangular(jnp.linalg.cholesky(gram), identity, lower=True).T


def _tabulate_generator(
    points: Collocation,
    functions: ShapeBasis,
    values: Float[jax.Array, "node function"],
    whitening: Float[jax.Array, "function function"],
    t: ArrayLike,
) -> _GeneratorTables:
    """Returns the tables at time `t` for the orthonormal basis, which is `functions` times `whitening`."""
    generated = points.generated(functions, t) @ whitening
    if points.problem.reflectors:
        # The walls' term is known only as a projection, so it is added as the function that has that projection.
        projected = whitening.T @ points.reflection(functions, t).generator @ whitening
        generated += values @ projected
    return _GeneratorTables(generated, points.slopes(functions, t) @ whitening)


def _just_inside_steps(times: Float[jax.Array, " time"]) -> Float[jax.Array, " step"]:
    """Returns a time just after the start of each step, since a coefficient may switch exactly at its start."""
    return times[:-1] + jnp.diff(times) / 64


class ShapeSolution(NamedTuple):
    """The weights of the shape on a `ShapeBasis`, and how they were reached.

    Attributes:
        weights: Those at each time. A stationary solution has one time.
        history: Those before each backup. If time matters, those at each time from the last back to the first.
        records: What the representation recorded of each backup, or of the last backup of each step in time.
    """

    weights: Float[Array, "time function value"]
    history: Float[Array, "iteration function value"]
    records: PyTree


@partial(jit_linear_algebra, static_argnames="steps")
def solve_shapes(
    equation: ShapeEquation, times: Float[jax.Array, " time"] | None, representation: ShapeRepresentation, steps: int
) -> ShapeSolution:
    """Returns the shape at each of the times, or with none, the stationary shape after `steps` backups."""
    if times is None:
        return _stationary_shape(equation, representation, steps)
    return _shapes_in_time(equation, representation, times)


class _BackupStep(NamedTuple):
    """The time over which a backup moves the laws, and the coefficients that hold during it."""

    t: ArrayLike  # at which the generator is read
    length: Float[Array, ""]
    v: Float[jax.Array, "node motion"]
    w: Float[jax.Array, "node motion"]


def _backup(
    equation: ShapeEquation, representation: ShapeRepresentation, step: _BackupStep, target: jax.Array | None
) -> Callable[[jax.Array], tuple[jax.Array, tuple[jax.Array, PyTree]]]:
    """Returns the backup of the weights `c`. Its record is the weights that it was given, and the move's own record.

    With the step's length `h`, the damping `R` and the projection `A` of `L + w·σᵀ∇`, the backup is

        c + (I - h (A - R))⁻¹ (move(c) - h R c).

    There `move(c)` is the change that the solver's own step makes, projected onto the basis. So the backup is implicit
    in the terms that link the nodes, which are stiff. Its fixed point solves `move(c) = h R c`: the inverse affects
    only whether and how fast that is reached. With a `target`, the move has the further drift `(target - c) / h`, and
    the fixed point is one implicit Euler step from the target. `operator.py` defines `κ`, `v` and `w`.
    """
    length = step.length
    tables = equation.generator_at(step.t)
    local_stiffness = length * (step.v**2 + step.w**2).sum(1, keepdims=True) / 2  # `h κ`
    # `κ` is quadratic in `v` and `w`, so this factor on both caps `h κ` at `_FASTEST_RATE`.
    slowing = jax.lax.rsqrt(jnp.maximum(local_stiffness / _FASTEST_RATE, 1))
    v = slowing * step.v
    w = slowing * step.w
    generated = tables.generated + (tables.slopes * w[..., None]).sum(1)
    move = representation.mover(
        GeneratorOperator(equation.values, equation.test, generated, tables.slopes, v, w), length
    )
    linear_part = equation.test @ generated - equation.damping
    implicit = jnp.linalg.inv(np.eye(len(linear_part)) - length * linear_part)

    def backup(weights: jax.Array) -> tuple[jax.Array, tuple[jax.Array, PyTree]]:
        drift = None if target is None else (target - weights) / length
        moved, record = move(weights, drift)
        change = implicit @ (moved - (length * equation.damping) @ weights)
        return weights + change, (weights, record)

    return backup


def _stationary_shape(equation: ShapeEquation, representation: ShapeRepresentation, steps: int) -> ShapeSolution:
    """Returns the fixed point of the backup, as far as so many accelerated backups find it."""
    mean, variance = equation.moments
    # The fixed point does not depend on the first weights, and a stationary generator does not depend on `t`.
    first = jax.lax.stop_gradient(equation.test @ representation.initial(mean, root(variance)))
    step = _BackupStep(t=0.0, length=representation.length / equation.rate, v=equation.v[0], w=equation.w[0])
    backup = _backup(equation, representation, step, target=None)
    weights, (history, records) = differentiable_fixed_point(backup, first, steps)
    return ShapeSolution(equation.whitening @ weights[None], equation.whitening @ history, records)


class _Bdf2State(NamedTuple):
    """What the march back in time keeps from one step to the next."""

    weights: Float[jax.Array, "function value"]
    weights_before: Float[jax.Array, "function value"]  # from which the last step started
    last_length: Float[Array, ""]  # of that step, or 0 before the first
    record: PyTree  # of that step's last backup


def _shapes_in_time(
    equation: ShapeEquation, representation: ShapeRepresentation, times: Float[jax.Array, " time"]
) -> ShapeSolution:
    """Returns the shape at each time, by BDF2 back from a Gaussian at the last time. A step may have the length 0.

    For `dc/dτ = f(c)`, a step of length `h` that is `ω` times as long as the one before solves

        c' = c + ω² / (1 + 2ω) (c - c_before) + h (1 + ω) / (1 + 2ω) f(c').

    That is an implicit Euler step, of the length `h (1 + ω) / (1 + 2ω)`, from the sum of the first two terms. So that
    sum is the `target` of `_backup`. The time `τ` runs backwards, and weights of 0 stand for a standard Gaussian.
    """

    def step_back(state: _Bdf2State, step: _BackupStep) -> _Bdf2State:
        # The ratio 0 gives implicit Euler, which takes the first step, and any that is too long for BDF2.
        is_stable = step.length < _MOST_STEP_RATIO * state.last_length
        ratio = jnp.where(is_stable, divide(step.length, state.last_length), 0)
        target = state.weights + ratio**2 / (1 + 2 * ratio) * (state.weights - state.weights_before)
        implicit_step = step._replace(length=step.length * (1 + ratio) / (1 + 2 * ratio))
        backup = _backup(equation, representation, implicit_step, target)
        weights, (_, records) = anderson(backup, state.weights, representation.sweeps)
        last_record = jax.tree.map(lambda array: array[-1], records)
        return _Bdf2State(weights, state.weights, step.length, last_record)

    @jax.checkpoint
    def step_unless_empty(state: _Bdf2State, step: _BackupStep) -> tuple[_Bdf2State, tuple[jax.Array, PyTree]]:
        state = jax.lax.cond(step.length > 0, step_back, lambda state, _: state, state, step)
        return state, (state.weights, state.record)

    # At the last time the variance is 0, and the return has no shape. A Gaussian stands in for it, and is soon
    # forgotten, since `κ` is large while the variance is small.
    gaussian = jnp.zeros((len(equation.whitening), len(representation.readout.matrix)))
    final = _Bdf2State(gaussian, gaussian, 0 * times[0], representation.blank_record)
    steps = _BackupStep(_just_inside_steps(times), jnp.diff(times), equation.v, equation.w)
    _, (earlier, records) = jax.lax.scan(step_unless_empty, final, steps, reverse=True)
    weights = equation.whitening @ jnp.concatenate([earlier, gaussian[None]])
    return ShapeSolution(weights, weights[::-1], jax.tree.map(lambda array: array[::-1], records))
