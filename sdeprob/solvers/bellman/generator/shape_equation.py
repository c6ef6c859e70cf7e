"""The basis of the *shape*, which is the law of the standardised return, and the terms of its equation at the nodes.

The shape changes slowly with the state, so it has a smaller basis and fewer nodes than the moments.
"""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, divide, namespace, root
from sdeprob._runtime.host_or_compiled import held_constant, host_or_compiled, recomputed, scan, solver_of
from sdeprob.solvers.bellman.basis import PLACING_STATES, BasisMotion, Ridges, ScatteredBasis, steepness_for
from sdeprob.solvers.bellman.generator.galerkin import Collocation, least_penalty, over_nodes
from sdeprob.solvers.bellman.generator.jumps import Landings
from sdeprob.solvers.bellman.generator.operator import MOST_SHIFT, SCALES, GeneratorOperator, StandardisedJumps
from sdeprob.solvers.bellman.generator.tables import ModelTables, TabulatedModel, operator_reads_time
from sdeprob.solvers.bellman.ito import ItoProcess, Values, arcsinh, joined
from sdeprob.solvers.bellman.nodes import ScatteredNodes

_RELATIVE_STEEPNESS = 1.2  # of the ridges, beside those of the moments, since a shape may have fronts
_MOST_RESOLVED_DIMENSIONS = 3  # in more, the ridges stay as steep as they are in this many
_LEAST_SUMMARY_SPREAD = 0.02  # of a moment's size; a summary that hardly varies would only magnify its own errors
_SUMMARY_SCALE = 1.3  # of a summary among the ridges' inputs, where a coordinate has 1; saved fields depend on it
_PENALTY = 1e-6  # on the squared weights of the basis

_LEAST_VARIANCE = 0.01  # of the mean variance over the nodes; below that, the variance's errors would decide the shape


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

    def __call__(self, x: Float[Array, "*batch d"]) -> Float[Array, "*batch shape_function"]:
        """Returns the value of each function."""
        ridge_values = self.ridges(self._inputs(x, self.basis.combined(x, self.summaries.T)))
        return joined([namespace(ridge_values).ones_like(ridge_values[..., :1]), ridge_values])

    def _inputs(self, x: Values, summaries: Values) -> Values:
        """Returns the warped coordinates of a state, followed by its mean and its variance, warped likewise."""
        return joined([self.basis.coordinates.warped(x), arcsinh(summaries - self.shift) * _SUMMARY_SCALE])


class _ShapeMotion:
    """How the functions of a `ShapeBasis` move with the state."""

    def __init__(self, functions: ShapeBasis, state: ItoProcess):
        self._ridges = functions.ridges
        self._inputs = functions._inputs(state, BasisMotion(functions.basis, state).combined(functions.summaries.T))
        self._ridge_values = functions.ridges(self._inputs.value)
        self.values = _after_a_constant(self._ridge_values, 1.0)

    def drifts(self) -> Float[Array, "node function"]:
        return _after_a_constant(self._ridges.drifts(self._inputs, self._ridge_values), 0.0)

    def slopes(self) -> Float[Array, "node motion function"]:
        slopes = (self._inputs.loadings @ self._ridges.directions) * (1 - self._ridge_values**2)[:, None]
        return _after_a_constant(slopes, 0.0)


def _after_a_constant(table: Array, constant: float) -> Array:
    return joined([namespace(table).full_like(table[..., :1], constant), table])


@partial(host_or_compiled, static_argnames="count")
def placed_shape_basis(
    basis: ScatteredBasis, states: Float[Array, "node d"], moments: Float[Array, "time 2 function"], count: int
) -> ShapeBasis:
    """Returns a basis of `count` functions that suits these states, and the moments at the first time."""
    xp = namespace(states, moments)
    states = states[:PLACING_STATES]
    first_moments = held_constant(moments[0])
    motion = BasisMotion(basis, ItoProcess.of_gradients(states))
    at_states = motion.values @ first_moments.T
    centre = at_states.mean(0)
    typical_variance = centre[1]
    sizes = xp.array([root(typical_variance), xp.abs(typical_variance)])  # in the units of a mean and of a variance
    spread = xp.abs(at_states - centre).mean(0) + _LEAST_SUMMARY_SPREAD * sizes
    unplaced = ShapeBasis(basis, divide(first_moments, spread[:, None]), divide(centre, spread), basis.ridges)

    inputs = unplaced._inputs(states, divide(at_states, spread))
    variance_slopes = basis.coordinates.warped_gradients(states, motion.loadings(first_moments[1:].T)[..., 0])
    steepness = _RELATIVE_STEEPNESS * steepness_for(count, min(states.shape[1], _MOST_RESOLVED_DIMENSIONS))
    ridges = Ridges.drawn(inputs, variance_slopes, count - 1, steepness)
    return ShapeBasis(basis, unplaced.summaries, unplaced.shift, ridges)


class _GeneratorTables(NamedTuple):
    """The generator's action on the orthonormal basis `ψ` at one time. `landed` has `ψ` where the jumps land."""

    generated: Float[Array, "node function"]
    slopes: Float[Array, "node motion function"]
    jump_rates: Float[Array, "node draw"]
    landed: Float[Array, "node draw function"]


class StepCoefficients(NamedTuple):
    """What the moments give to the equation in each step in time. `operator.py` defines them."""

    v: Float[Array, "*step node motion"]
    w: Float[Array, "*step node motion"]
    shifts: Float[Array, "*step node draw"]
    scales: Float[Array, "*step node draw"]


class ShapeEquation(NamedTuple):
    """All that the shape's equation needs of the model, tabulated for a basis `ψ` that is orthonormal over the nodes.

    Attributes:
        values: `ψ` at the nodes.
        test: The matrix that projects values at the nodes onto `ψ`.
        whitening: The matrix that takes weights on `ψ` to weights on the `ShapeBasis`.
        generator: Its tables, or if it depends on time, what is needed to tabulate it at any time.
        coefficients: Those of each step in time. A stationary problem has one step.
        damping: The rates at which weights decay. They are near 0 except for functions that the nodes hardly see.
        moments: The mean and the variance at the nodes, at the first time.
        rate: The discount rate of the nodes' measure.
    """

    values: Float[Array, "node function"]
    test: Float[Array, "function node"]
    whitening: Float[Array, "any_function function"]
    generator: _GeneratorTables | tuple[Collocation, ShapeBasis]
    coefficients: StepCoefficients
    damping: Float[Array, "function function"]
    moments: Float[Array, "2 node"]
    rate: Float[Array, ""]

    def operator(self, t: ArrayLike, coefficients: StepCoefficients) -> GeneratorOperator:
        """Returns the operator of the step in time that has these coefficients."""
        tables = self.generator
        if not isinstance(tables, _GeneratorTables):
            points, functions = tables
            tables = _generator_tables(points, functions, _thinned_tables(points, t), self.values, self.whitening)
        v, w, shifts, scales = coefficients
        jumps = StandardisedJumps(tables.jump_rates, shifts, scales, tables.landed) if shifts.shape[-1] else None
        return GeneratorOperator(self.values, self.test, tables.generated, tables.slopes, v, w, jumps)


@partial(host_or_compiled, static_argnames="count")
def shape_equation(
    model: TabulatedModel,
    functions: ShapeBasis,
    nodes: ScatteredNodes,
    moments: Float[Array, "time 2 function"],
    times: Float[Array, " time"] | None,
    count: int,
) -> ShapeEquation:
    """Returns the shape's equation on the first `count` of the functions, given the moments."""
    points = Collocation.on(model, nodes.states, functions.basis.coordinates.weight(nodes.states))
    raw_values = functions(nodes.states)
    whitening = _whitening(raw_values, points.weights, count)
    values = raw_values @ whitening
    test = values.T * points.weights
    # The penalty leaves `⟨ψ, ψ⟩` short of the identity in just those directions that the nodes hardly see.
    damping = nodes.rate * (np.eye(count) - test @ values)
    at_nodes = functions.basis(nodes.states)

    def in_one_step(_: None, time_and_moments: tuple[Array, Array]) -> tuple[None, StepCoefficients]:
        t, weights = time_and_moments
        of_the_step = _coefficients(points, functions.basis, at_nodes, _thinned_tables(points, t), weights[None])
        return None, jax.tree.map(lambda array: array[0], of_the_step)

    # Each step takes the moments at its earlier end, where its implicit equation holds. So those at the last time,
    # whose variance is 0, are never used.
    by_step = moments if times is None else moments[:-1]
    generator: _GeneratorTables | tuple[Collocation, ShapeBasis] = (points, functions)
    if times is not None and operator_reads_time(model.problem):
        _, coefficients = scan(recomputed(in_one_step), None, (just_inside_steps(times), by_step))
    else:
        tables = _thinned_tables(points, model.problem.t0)
        coefficients = _coefficients(points, functions.basis, at_nodes, tables, by_step)
        generator = _generator_tables(points, functions, tables, values, whitening)
    return ShapeEquation(values, test, whitening, generator, coefficients, damping, moments[0] @ at_nodes.T, nodes.rate)


def just_inside_steps(times: Float[Array, " time"]) -> Float[Array, " step"]:
    """Returns a time just after the start of each step, since a coefficient may switch exactly at its start."""
    return times[:-1] + (times[1:] - times[:-1]) / 64


def _thinned_tables(points: Collocation, t: ArrayLike) -> ModelTables:
    """Returns the tables with one set of landings, which has a few of each kind of jump, or has none.

    A few are enough, since `Z` keeps its variance of 1 whichever they are.
    """
    tables = points.tables(t)
    none = Landings(tables.states[:, None][:, :0], tables.states[:, :0], tables.states[:, :0])
    fields = zip(none, *(jumps.thinned() for jumps in tables.landings), strict=True)
    xp = namespace(tables)
    return tables._replace(landings=(Landings(*(xp.concatenate(field, 1) for field in fields)),))


def _coefficients(
    points: Collocation,
    basis: ScatteredBasis,
    at_nodes: Float[Array, "node function"],
    tables: ModelTables,
    moments: Float[Array, "step 2 function"],
) -> StepCoefficients:
    """Returns the coefficients of steps that all have these tables. The steps are on the last axis until the end."""
    xp = namespace(tables, moments)
    steps = len(moments)
    weights = xp.concatenate([moments[:, 0], moments[:, 1]]).T
    least_variances = _LEAST_VARIANCE * points.weights @ xp.abs(at_nodes @ weights[:, steps:])

    def mean_and_deviation(values: Array) -> tuple[Array, Array]:
        # A fitted variance may be near 0 or negative. This floor is smooth, so that `v` and `w` stay differentiable.
        return values[..., :steps], root(root(values[..., steps:] ** 2 + least_variances**2))

    def of_batch(tables: ModelTables) -> StepCoefficients:
        motion = BasisMotion(basis, points.model.state(tables))
        mean, deviation = mean_and_deviation((motion.values @ weights)[:, None])
        loadings = motion.loadings(weights)
        (jumps,) = tables.landings
        landed_mean, landed_deviation = mean_and_deviation(basis.combined(jumps.states, weights))
        return StepCoefficients(
            v=divide(loadings[..., :steps], deviation),
            w=divide(loadings[..., steps:], 2 * deviation**2),
            shifts=divide(jumps.rewards[..., None] + landed_mean - mean, deviation).clip(-MOST_SHIFT, MOST_SHIFT),
            scales=divide(landed_deviation, deviation).clip(*SCALES),
        )

    return StepCoefficients(*(xp.moveaxis(array, -1, 0) for array in over_nodes(of_batch, tables, basis.count)))


def _whitening(
    values: Float[Array, "node any_function"], node_weights: Float[Array, " node"], count: int
) -> Float[Array, "any_function function"]:
    """Returns the matrix that takes the first `count` functions to orthonormal ones, but for a small penalty.

    It is the inverse of the Gram matrix's Cholesky factor.
    """
    xp = namespace(values)
    kept = xp.nan_to_num(values[:, :count])
    gram = (kept.T * node_weights) @ kept + max(_PENALTY, least_penalty()) * np.eye(count)
    inverse = solver_of(xp.linalg.cholesky(gram))(xp.eye(count)).T
    return xp.pad(inverse, ((0, values.shape[1] - count), (0, 0)))


def _generator_tables(
    points: Collocation,
    functions: ShapeBasis,
    tables: ModelTables,
    values: Float[Array, "node function"],
    whitening: Float[Array, "any_function function"],
) -> _GeneratorTables:
    """Returns the tables for the orthonormal basis, which is `functions` times `whitening`."""

    def of_batch(tables: ModelTables) -> _GeneratorTables:
        motion = _ShapeMotion(functions, points.model.state(tables))
        (jumps,) = tables.landings
        landed = functions(jumps.states) @ whitening
        return _GeneratorTables(motion.drifts() @ whitening, motion.slopes() @ whitening, jumps.rates, landed)

    generator = over_nodes(of_batch, tables, functions.basis.count)
    if not tables.walls:
        return generator
    # The walls' term is known only as a projection, so it is added as the function that has that projection.
    projected = whitening.T @ points.reflection(partial(_ShapeMotion, functions), tables).generator @ whitening
    return generator._replace(generated=generator.generated + values @ projected)
