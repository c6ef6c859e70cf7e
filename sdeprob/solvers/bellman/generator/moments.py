"""The mean and the variance of the return, from `(β - L - ∂/∂t) V = r` and `(2β - L - ∂/∂t) Var = |σᵀ∇V|²`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide
from sdeprob._runtime.compiling import jit_linear_algebra
from sdeprob.pde.sdirk import GAMMA, sdirk2_step
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.solvers.bellman.basis import Coordinates, ScatteredBasis, polynomial_count, polynomials
from sdeprob.solvers.bellman.generator.galerkin import Collocation, moves_in_time, penalty
from sdeprob.solvers.bellman.nodes import Nodes

_LEAST_SQUARES = 0.4


def collocation(problem: FullProblem, coordinates: Coordinates, states: Array, is_coarse: Array = False) -> Collocation:
    """A coarse level has every other node."""
    weights = jax.vmap(coordinates.weight)(states) * jnp.where(is_coarse, np.arange(len(states)) % 2, 1)
    return Collocation(problem, states, weights / weights.sum())


@partial(jit_linear_algebra, static_argnames="count", is_small=True)
def placed_basis(problem: FullProblem, nodes: Nodes, count: int) -> ScatteredBasis:
    """Its pilot is the mean on polynomials alone, as if the horizon came at a random time."""
    problem, coordinates = jax.lax.stop_gradient(problem), Coordinates.of(nodes.states, problem.layout.periods)
    size = polynomial_count(len(coordinates.centre), count)
    points = collocation(problem, coordinates, nodes.states[: max(8 * size, 1024)])
    functions = partial(polynomials, coordinates, size)
    values = jax.vmap(functions)(points.states)
    income = points.at(problem.reward, problem.t0)
    if problem.terminal is not None:
        income += nodes.rate * _final(points, problem.horizon)
    test = values.T * points.weights
    (wall, pushes) = points.walls(functions, problem.t0)
    matrix = test @ (nodes.rate * values - points.generated(functions, problem.t0)) - wall
    pilot = jnp.linalg.solve(matrix + 1e-5 * nodes.rate * jnp.eye(size), test @ income + pushes)
    return ScatteredBasis.around(coordinates, jnp.nan_to_num(pilot, posinf=0, neginf=0), nodes.states, count)


def gradients_of(basis: ScatteredBasis, states: Array) -> tuple[Array, Callable[[Array], Array]]:
    """The basis at the states, and a map from weights to the gradient there of the function that they make."""
    values, backward = jax.vjp(jax.vmap(basis), states)
    return values, lambda weights: backward(jnp.broadcast_to(weights, values.shape))[0]


@jit_linear_algebra
def solve_moments(
    problem: FullProblem, basis: ScatteredBasis, nodes: Nodes, times: Array | None, is_coarse: Array
) -> Float[Array, "time 2 function"]:
    """The weights of the mean and of the variance at each of the times. With none they are stationary."""
    points = collocation(problem, basis.coordinates, nodes.states, is_coarse)
    kept = basis.kept(is_coarse)
    values, gradient = gradients_of(basis, nodes.states)
    test = (values * kept).T * points.weights
    ridge = penalty() * jnp.eye(basis.count)
    gram = test @ values * kept

    def matrices(t: Array) -> Array:
        """Of the mean's equation, and of the variance's."""
        wall = points.walls(basis, t)[0] * jnp.outer(kept, kept)
        generator = test @ points.generated(basis, t) * kept + wall - nodes.rate * ridge
        if problem.has_constant_discount:
            discount = problem.rate(Point(t, nodes.states[0])) * gram
        else:
            discount = test * points.at(problem.rate, t) @ values * kept
        return jnp.stack([discount - generator, 2 * discount - generator])

    def income(t: Array) -> Array:
        return test @ points.at(problem.reward, t) + points.walls(basis, t)[1] * kept

    def risk(mean: Array, t: Array) -> Array:
        return test @ (points.loadings(gradient(mean), t) ** 2).sum(1)

    if times is None:
        t = problem.t0
        discounted = points.at(problem.rate, problem.t0)[:, None] * values * kept
        image = discounted - points.generated(basis, t) * kept
        (wall, pushes) = points.walls(basis, t)
        # With some least squares in the test functions, a few stray nodes cannot make the system nearly singular.
        test += _LEAST_SQUARES / nodes.rate * image.T * points.weights
        matrix = test @ image - wall * jnp.outer(kept, kept) + nodes.rate * ridge
        mean = jnp.linalg.solve(matrix, test @ points.at(problem.reward, t) + pushes * kept)
        return jnp.stack([mean, jnp.linalg.solve(matrix + test @ discounted, risk(mean, t))])[None]

    mass = gram + ridge
    fixed = None if moves_in_time(problem) else matrices(problem.t0)

    def factored(t: Array, length: Array) -> list[tuple[Array, Array]]:
        return [lu_factor(mass + GAMMA * length * one) for one in (matrices(t) if fixed is None else fixed)]

    even = None if problem.changes_in_time else factored(problem.t0, jnp.diff(times).max())

    def back(later: Array, t: Array, length: Array) -> Array:
        """With the coefficients of the step's middle."""
        factors = even or factored(t, length)
        paid = income(t)

        def stage(start: Array) -> Array:
            mean = lu_solve(factors[0], mass @ start[0] + GAMMA * length * paid)
            return jnp.stack([mean, lu_solve(factors[1], mass @ start[1] + GAMMA * length * risk(mean, t))])

        return sdirk2_step(lambda _, source: stage(source), later)

    @jax.checkpoint
    def step(later: Array, span: tuple[Array, Array]) -> tuple[Array, Array]:
        length = span[1] - span[0]
        return (jax.lax.cond(length > 0, back, lambda later, *_: later, later, span[0] + length / 2, length),) * 2

    last = jnp.outer(np.array([1, 0]), jnp.linalg.solve(mass, test @ _final(points, times[-1])))
    return jnp.concatenate([jax.lax.scan(step, last, (times[:-1], times[1:]), reverse=True)[1], last[None]])


def _final(points: Collocation, t: Array) -> Array:
    """With no horizon, the last reward goes on for ever."""
    problem = points.problem
    if problem.horizon is None:
        return divide(points.at(problem.reward, t), points.at(problem.rate, t))
    if (terminal := problem.terminal) is None:
        return jnp.zeros(len(points.states))
    return points.at(lambda point: terminal.draw(point, np.zeros(2, np.uint32)), t)
